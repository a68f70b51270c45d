# Branch-free special functions for positive arguments, and helpers for linear predictors that may be constant.

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.sums cimport fill
from rdpd._kernels.simd.vecmath cimport at_most, clip, exp, log


cdef extern from *:
    const double LOG_2PI "1.8378770664093453"


cdef inline double stirling_series(double x) noexcept nogil:
    """Return log gamma(x) minus Stirling's formula, accurate to 1e-16 for x >= 8."""
    cdef double r = 1 / x
    cdef double u = r * r
    return r * (1.0 / 12 - u * (1.0 / 360 - u * (1.0 / 1260 - u * (1.0 / 1680 - u * (
        1.0 / 1188 - u * (691.0 / 360360 - u * (1.0 / 156 - u * (3617.0 / 122400))))))))


cdef inline double rising_factorial_8(double x) noexcept nogil:
    """Return x (x + 1) ... (x + 7)."""
    cdef double u = x * (x + 7)
    return u * (u + 6) * (u + 10) * (u + 12)


cdef inline double stirling_error(double x) noexcept nogil:
    """Return log gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2, without cancellation at large x."""
    cdef double z = at_most(x, 8.0)
    cdef double shift_correction = (z + 7.5) * log(z + 8) - (z - 0.5) * log(z) - 8 - log(rising_factorial_8(z))
    return stirling_series(x + 8 if x < 8 else x) + (shift_correction if x < 8 else 0.0)


cdef inline double log_gamma(double x) noexcept nogil:
    cdef double z = x + 8 if x < 8 else x
    cdef double product = rising_factorial_8(at_most(x, 8.0)) if x < 8 else 1.0
    return (z - 0.5) * log(z) - z + 0.9189385332046728 + stirling_series(z) - log(product)


cdef inline double digamma_series(double x) noexcept nogil:
    """Return log x - digamma(x), accurate to 1e-15 for x >= 8."""
    cdef double r = 1 / x
    cdef double u = r * r
    return 0.5 * r + u * (1.0 / 12 - u * (1.0 / 120 - u * (1.0 / 252 - u * (1.0 / 240 - u * (
        1.0 / 132 - u * (691.0 / 32760 - u * (1.0 / 12)))))))


cdef inline double reciprocal_sum_8(double x) noexcept nogil:
    """Return 1 / x + ... + 1 / (x + 7)."""
    cdef double v = x * (x + 7)
    cdef double a = v * (v + 6)
    cdef double b = (v + 10) * (v + 12)
    return (2 * x + 7) * ((2 * v + 6) * b + (2 * v + 22) * a) / (a * b)


cdef inline double log_minus_digamma(double x) noexcept nogil:
    """Return log x - digamma(x), without cancellation at large x."""
    cdef double z = at_most(x, 8.0)
    cdef double shift_correction = log(z / (z + 8)) + reciprocal_sum_8(z)
    return digamma_series(x + 8 if x < 8 else x) + (shift_correction if x < 8 else 0.0)


cdef inline double digamma(double x) noexcept nogil:
    cdef double z = x + 8 if x < 8 else x
    return log(z) - digamma_series(z) - (reciprocal_sum_8(at_most(x, 8.0)) if x < 8 else 0.0)


cdef inline double scaled_normal_tail(double x) noexcept nogil:
    """Return exp(x^2 / 2) P(Z > x) for a standard normal Z and x >= 0, accurate to 1e-15."""
    # A Chebyshev fit of (x + 5) times the result as a polynomial in t. Two dependency chains halve the latency.
    cdef double reciprocal = 1 / (x + 5)
    cdef double t = (x - 5) * reciprocal
    cdef double u = t * t
    cdef double odd = (5.392100173813092e-10 * u - 5.202503225073669e-09) * u + 3.6240290289274555e-08
    odd = ((odd * u - 3.3160315902959126e-07) * u + 3.978326243548298e-06) * u - 4.976197383820408e-05
    odd = ((odd * u + 0.0005448988931801902) * u - 0.0029933767497392827) * u - 0.06911863870764244
    odd = (odd * u - 0.3135331566712685) * u - 0.665382502890057
    cdef double even = (4.947336669726478e-09 * u - 5.711796434987178e-08) * u + 4.1962366223156837e-07
    even = ((even * u - 2.757305876450297e-06) * u + 1.6674640405053982e-05) * u - 5.937344603000179e-05
    even = ((even * u - 0.0007978698884942293) * u + 0.02079506686107183) * u + 0.16502036616646917
    even = (even * u + 0.4953056159700742) * u + 0.7691930497500625
    return (odd * t + even) * reciprocal


cdef inline int compute_full_log_density(Family family, Block* block) except -1 nogil:
    """Implement `compute_log_density` for a `family` that overrides `compute_partial_log_density`."""
    cdef Py_ssize_t i
    block.shared_log_density = 0
    family.compute_partial_log_density(block)
    cdef double shared_log_density = block.shared_log_density
    if shared_log_density != 0:
        for i in range(block.row_count):
            block.log_density[i] += shared_log_density
    return 0


cdef inline Py_ssize_t count_distinct_rows(Block* block, Py_ssize_t predictor_index) noexcept nogil:
    """Return the number of rows on which to evaluate a function of one linear predictor: 1 if that is constant."""
    return block.row_count if block.is_varying[predictor_index] else 1


cdef inline void broadcast_if_constant(Block* block, Py_ssize_t predictor_index, double* values) noexcept nogil:
    """Copy values[0] to every row of `values` if linear predictor `predictor_index` is constant."""
    if not block.is_varying[predictor_index]:
        fill(values, values[0], block.row_count)


cdef inline void exponentiate_eta(Block* block, Py_ssize_t predictor_index, double factor, double* out) noexcept nogil:
    """Fill `out` with exp(factor * eta), clipped so that it can be multiplied by data and squared without overflow."""
    cdef const double* eta = block.eta + predictor_index * BLOCK
    cdef Py_ssize_t i
    for i in range(count_distinct_rows(block, predictor_index)):
        out[i] = exp(clip(factor * eta[i], 100.0))
    broadcast_if_constant(block, predictor_index, out)
