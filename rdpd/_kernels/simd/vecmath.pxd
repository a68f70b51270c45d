# Branch-free elementary functions, which the compiler vectorizes inside any plain loop. Each is accurate to 2 ULP.

from libc.math cimport copysign, fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy


cdef inline uint64_t to_bits(double x) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, 8)
    return bits


cdef inline double from_bits(uint64_t bits) noexcept nogil:
    cdef double x
    memcpy(&x, &bits, 8)
    return x


cdef inline double at_most(double x, double limit) noexcept nogil:
    return limit if limit < x else x


cdef inline double at_least(double x, double limit) noexcept nogil:
    return limit if limit > x else x


cdef inline double clip(double x, double limit) noexcept nogil:
    """Return `x` restricted to [-limit, limit]."""
    return copysign(at_most(fabs(x), limit), x)


cdef struct ExpDecomposition:
    # exp(x) = power * (1 + reduced_expm1), where `power` is a power of 2.
    double power
    double reduced_expm1


cdef inline ExpDecomposition decompose_exp(double x) noexcept nogil:
    """Decompose exp(x) for |x| <= 709. At x = -709, `power` is exactly 0."""
    cdef ExpDecomposition result
    # Adding 1.5 * 2^52 rounds to an integer in the low bits; the extra 1023 is the exponent's bias.
    cdef double shifted = x * 1.4426950408889634 + 6755399441056767.0
    cdef double k = shifted - 6755399441056767.0
    cdef double r = (x - k * 0.6931471803691238) - k * 1.9082149292705877e-10
    cdef double r2 = r * r
    # A Chebyshev fit of (expm1(r) - r) / r^2 on |r| <= log(2) / 2, in two dependency chains to halve the latency.
    cdef double even = (
        ((2.7620088445409746e-07 * r2 + 2.4801521295954376e-05) * r2 + 0.0013888888917213717) * r2
        + 0.04166666666662413
    ) * r2 + 0.5000000000000001
    cdef double odd = (
        ((2.510038549551032e-08 * r2 + 2.7557268459997064e-06) * r2 + 0.00019841269863053618) * r2
        + 0.008333333333330062
    ) * r2 + 0.16666666666666669
    result.reduced_expm1 = (odd * r + even) * r2 + r
    result.power = from_bits(to_bits(shifted) << 52)
    return result


cdef inline double unclipped_exp(double x) noexcept nogil:
    """Return exp(x) without clipping `x`, which must satisfy |x| <= 709."""
    cdef ExpDecomposition e = decompose_exp(x)
    return e.power * e.reduced_expm1 + e.power


cdef inline double exp(double x) noexcept nogil:
    """Return exp(x), saturating near 1e308 instead of overflowing."""
    return unclipped_exp(clip(x, 709.0))


cdef inline double expm1(double x) noexcept nogil:
    cdef ExpDecomposition e = decompose_exp(clip(x, 709.0))
    return e.power * e.reduced_expm1 + (e.power - 1.0)


cdef inline double log(double x) noexcept nogil:
    """Return log(x) for a positive normal number `x`. The result at 0 is about -709."""
    # Shift so that the mantissa is in [sqrt(1/2), sqrt(2)).
    cdef uint64_t bits = to_bits(x) + 0x00095F6200000000ULL
    cdef double k = from_bits((bits >> 52) | 0x4330000000000000ULL) - 4503599627371519.0
    cdef double f = from_bits((bits & 0x000FFFFFFFFFFFFFULL) + 0x3FE6A09E00000000ULL) - 1.0
    cdef double s = f / (2.0 + f)
    cdef double u = s * s
    # A Chebyshev fit of (2 atanh(s) / s - 2) / s^2.
    cdef double series = (
        ((((0.14616576421644387 * u + 0.15331711346672997) * u + 0.18182889433757515) * u + 0.22222211130560726) * u
         + 0.28571428626001427) * u + 0.3999999999989945
    ) * u + 0.666666666666667
    return k * 0.6931471803691238 + (f - (s * (f - u * series) - k * 1.9082149292705877e-10))


cdef inline double log1p(double x) noexcept nogil:
    cdef double u = 1.0 + x
    # The rounding error of u matters only near u = 1, where 2 - u approximates 1 / u.
    return log(u) + (x - (u - 1.0)) * (2.0 - at_most(u, 2.0))
