# One SIMD register of doubles. Compilers do not reorder a sum to vectorize it, so sums use this type explicitly.

cdef extern from *:
    """
    #ifdef _MSC_VER
    typedef double rdpd_vector;
    #define rdpd_scale_where(x, k, mask) ((mask) ? ldexp(x, (int)((k) - 6755399441055744.0)) : 0.0)
    #else
    typedef double rdpd_vector __attribute__((vector_size(8 * VECTOR_WIDTH), aligned(8), may_alias));
    typedef unsigned long long rdpd_bits __attribute__((vector_size(8 * VECTOR_WIDTH)));
    #define rdpd_scale_where(x, k, mask) ((rdpd_vector)(((rdpd_bits)(x) + ((rdpd_bits)(k) << 52)) & (rdpd_bits)(mask)))
    #endif
    #if VECTOR_WIDTH == 8 && !defined(_MSC_VER)
    #include <immintrin.h>
    #define rdpd_sum_lanes _mm512_reduce_add_pd
    static inline rdpd_vector rdpd_pin_to_register(rdpd_vector v) { __asm__("" : "+v"(v)); return v; }
    #define rdpd_reduce_argument(x) _mm512_reduce_pd(x, 4 << 4 | _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)
    static inline rdpd_vector rdpd_lookup_exp2(rdpd_vector x, double factor) {
        const __m512d low = {1, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916, 1.189207115002721,
            1.241857812073484, 1.2968395546510096, 1.3542555469368927};
        const __m512d high = {1.4142135623730951, 1.4768261459394993, 1.5422108254079407, 1.6104903319492543,
            1.681792830507429, 1.7562521603732995, 1.8340080864093424, 1.9152065613971474};
        /* Adding 1.5 * 2^48 leaves floor(16 x) in the low bits. */
        __m512d bits = _mm512_add_round_pd(x, _mm512_set1_pd(0x1.8p48), _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
        return _mm512_scalef_pd(_mm512_permutex2var_pd(factor * low, (__m512i)bits, factor * high), x);
    }
    #else
    #define rdpd_reduce_argument(x) (x)
    #define rdpd_lookup_exp2(x, factor) (x)
    #define rdpd_pin_to_register(v) (v)
    static inline double rdpd_sum_lanes(rdpd_vector v) {
        const double* x = (const double*)&v;
        return sizeof v == 8 ? x[0] : sizeof v == 16 ? x[0] + x[1] : (x[0] + x[2]) + (x[1] + x[3]);
    }
    #endif
    """
    ctypedef double Vector "rdpd_vector"
    const Py_ssize_t WIDTH "((Py_ssize_t)(sizeof(rdpd_vector) / 8))"
    const Vector ZERO "((rdpd_vector){0})"

    double sum_lanes "rdpd_sum_lanes"(Vector v) noexcept nogil
    # Return `v` unchanged. Without this, GCC reloads a value for each use, and loads outnumber arithmetic instructions.
    Vector pin_to_register "rdpd_pin_to_register"(Vector v) noexcept nogil
    # Return x * 2^k where `mask` is true and 0 elsewhere, given shifted_k = k + 1.5 * 2^52.
    Vector scale_where "rdpd_scale_where"(Vector x, Vector shifted_k, bint mask) noexcept nogil
    # The next two require WIDTH = 8, where a table of 16 values fits in registers.
    # Return factor * 2^(floor(16 x) / 16).
    Vector lookup_exp2 "rdpd_lookup_exp2"(Vector x, double factor) noexcept nogil
    # Return x - floor(16 x) / 16.
    Vector reduce_argument "rdpd_reduce_argument"(Vector x) noexcept nogil


cdef inline Vector fast_exp2(Vector x) noexcept nogil:
    """Return 2^x for x < 1000, at no more than half the cost of `exp`. Its error of 6e-11 suffices for sampling."""
    cdef Vector p, r, shifted
    # Chebyshev fits on 0 <= r < 1/16, and on |r| <= 1/2.
    if WIDTH == 8:
        r = reduce_argument(x)
        p = (((r + 5.6458385429119105) * r + 24.440791277831888) * r + 70.52114059287621) * r + 101.74050010830067
        # Folding the leading coefficient into the table saves one multiplication.
        return lookup_exp2(x, 0.009828927506136186) * p
    shifted = 6755399441055744.0 + x
    r = (6755399441055744.0 - shifted) + x
    p = ((1.5303700711365693e-05 * r + 0.00015469729214118296) * r + 0.0013333478473685416) * r
    p = (((p + 0.009618025613318034) * r + 0.055504109063258665) * r + 0.24022651213498092) * r
    p = (p + 0.6931471805568324) * r + 0.9999999999595618
    return scale_where(p, shifted, shifted > 6755399441055744.0 - 900)
