"""Families of the form y = location + scale * z.

The linear predictors are the location, the log scale and, if the family has one, a shape.
"""

from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_PI, copysign, fabs, sqrt

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.special cimport (
    LOG_2PI, broadcast_if_constant, compute_full_log_density, count_distinct_rows, digamma, exponentiate_eta, log_gamma,
    stirling_error,
)
from rdpd._kernels.simd.sums cimport fill
from rdpd._kernels.simd.vecmath cimport at_least, at_most, clip, exp, log, log1p, unclipped_exp
from rdpd._kernels.simd.vector cimport WIDTH, ZERO, Vector, fast_exp2, sum_lanes


cdef class LocationScale(Family):
    """Base class whose subclasses implement the density of z.

    If `has_log_jacobian`, the response is log y but the density is that of y.
    """

    cdef bint has_log_jacobian

    def __init__(self, double alpha, bint has_log_jacobian=False, bint has_shape=False):
        self.alpha = alpha
        self.has_log_jacobian = has_log_jacobian
        self.linear_predictor_count = 3 if has_shape else 2
        self.scratch_buffer_count = 5
        self.location_predictor_count = 0 if has_log_jacobian else 1

    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        """Fill `log_density` with log f(z).

        If `block.requires_score`, fill `score` with -d log f / dz, and the shape's buffer of `block.score`.
        """

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        """Fill `log_integral` with the log of the integral of f(z)^(1 + alpha) exp(-tilt z).

        Fill `derivative` with its derivative with respect to `tilt`, and the shape's buffer of `block.integral_score`
        with that with respect to the shape. `tilt` is 0 unless `has_log_jacobian`.
        """

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        return compute_full_log_density(self, block)

    cdef int compute_partial_log_density(self, Block* block) except -1 nogil:
        cdef double* z = block.scratch
        cdef double* inverse_scale = block.scratch + BLOCK
        cdef double* out = block.log_density
        cdef double* score = block.score
        cdef const double* y = block.y
        cdef const double* eta = block.eta
        cdef double shared_inverse_scale
        cdef Py_ssize_t i, row_count = block.row_count
        if block.is_varying[1] or block.requires_score:
            exponentiate_eta(block, 1, -1, inverse_scale)
            for i in range(row_count):
                z[i] = (y[i] - eta[i]) * inverse_scale[i]
        else:
            shared_inverse_scale = exp(clip(-eta[BLOCK], 100.0))
            for i in range(row_count):
                z[i] = (y[i] - eta[i]) * shared_inverse_scale
        self.compute_standard_log_density(block, z, out, score)
        if block.is_varying[1]:
            for i in range(row_count):
                out[i] -= eta[BLOCK + i]
        else:
            block.shared_log_density -= eta[BLOCK]
        if self.has_log_jacobian:
            for i in range(row_count):
                out[i] -= y[i]
        if block.requires_score:
            for i in range(row_count):
                score[BLOCK + i] = score[i] * z[i] - 1
                score[i] *= inverse_scale[i]
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* tilt = block.scratch
        cdef double* out = block.integral
        cdef double* score = block.integral_score
        cdef const double* eta = block.eta
        cdef double alpha = self.alpha
        cdef double jacobian_power = alpha if self.has_log_jacobian else 0.0
        cdef Py_ssize_t i, row_count = block.row_count
        exponentiate_eta(block, 1, 1, tilt)
        for i in range(row_count):
            tilt[i] *= jacobian_power
        self.compute_log_integral(block, tilt, out, score)
        for i in range(row_count):
            out[i] = exp(out[i] - alpha * eta[BLOCK + i] - jacobian_power * eta[i]) if out[i] < INFINITY else INFINITY
        if block.requires_score:
            for i in range(row_count):
                score[BLOCK + i] = out[i] * (score[i] * tilt[i] - alpha)
                score[i] = -jacobian_power * out[i]
            if self.linear_predictor_count > 2:
                for i in range(row_count):
                    score[2 * BLOCK + i] *= out[i]
        return 0


cdef inline double fast_exp(double x) noexcept nogil:
    cdef Vector result = fast_exp2(ZERO + M_LOG2E * x)
    return (<double*>&result)[0]


cdef inline Vector gaussian_exp2(Vector z) noexcept nogil:
    """Return 2^(-z^2)."""
    return fast_exp2(ZERO - z * z)  # the argument compiles to one fused multiply-add


cdef class Normal(LocationScale):
    cdef double z_factor  # f(z)^alpha is proportional to gaussian_exp2(z_factor * z)

    def __init__(self, double alpha, bint has_log_jacobian=False):
        super().__init__(alpha, has_log_jacobian)
        self.has_fused_kernel = not has_log_jacobian
        self.z_factor = sqrt(0.5 * M_LOG2E * alpha)

    cdef double compute_power_sum(self, Block* block, const double* weights) noexcept nogil:
        cdef double factor = self.z_factor * fast_exp(clip(-block.eta[BLOCK], 100.0))
        cdef double max_power = fast_exp(at_most(-self.alpha * (block.eta[BLOCK] + 0.5 * LOG_2PI), 690.0))
        cdef double shift = block.eta[0] * factor
        cdef const Vector* y = <const Vector*>block.y
        cdef const Vector* w = <const Vector*>weights
        cdef const Vector* eta = <const Vector*>block.eta
        cdef Vector even_sum = ZERO
        cdef Vector odd_sum = ZERO
        cdef Py_ssize_t i
        if block.is_varying[0]:
            for i in range(0, block.row_count // WIDTH, 2):
                even_sum += w[i] * gaussian_exp2((y[i] - eta[i]) * factor)
                odd_sum += w[i + 1] * gaussian_exp2((y[i + 1] - eta[i + 1]) * factor)
        else:
            for i in range(0, block.row_count // WIDTH, 2):
                even_sum += w[i] * gaussian_exp2(y[i] * factor - shift)
                odd_sum += w[i + 1] * gaussian_exp2(y[i + 1] * factor - shift)
        return max_power * sum_lanes(even_sum + odd_sum)

    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(block.row_count):
            log_density[i] = -0.5 * z[i] * z[i] - 0.5 * LOG_2PI
        if block.requires_score:
            for i in range(block.row_count):
                score[i] = z[i]

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        cdef double variance = 1 / (1 + self.alpha)  # of the normalized f^(1 + alpha)
        cdef double constant = -self.alpha * 0.5 * LOG_2PI - 0.5 * log1p(self.alpha)
        cdef Py_ssize_t i
        for i in range(block.row_count):
            log_integral[i] = constant + 0.5 * variance * tilt[i] * tilt[i]
            derivative[i] = variance * tilt[i]


cdef class Logistic(LocationScale):
    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(block.row_count):
            score[i] = exp(-fabs(z[i]))
        for i in range(block.row_count):
            log_density[i] = -fabs(z[i]) - 2 * log(1 + score[i])
        if block.requires_score:
            for i in range(block.row_count):
                score[i] = copysign((1 - score[i]) / (1 + score[i]), z[i])

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        fill(log_integral, 2 * log_gamma(1 + self.alpha) - log_gamma(2 + 2 * self.alpha), block.row_count)
        fill(derivative, 0, block.row_count)


cdef class Gumbel(LocationScale):
    """The Gumbel family: left-skewed, like the log of a Weibull variable, if `sign` is 1, and right-skewed if -1."""

    cdef double sign

    def __init__(self, double alpha, double sign, bint has_log_jacobian=False):
        super().__init__(alpha, has_log_jacobian)
        self.sign = sign

    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        cdef double sign = self.sign
        cdef Py_ssize_t i
        for i in range(block.row_count):
            log_density[i] = at_most(sign * z[i], 200.0) - unclipped_exp(clip(sign * z[i], 200.0))
        if block.requires_score:
            for i in range(block.row_count):
                score[i] = sign * (unclipped_exp(clip(sign * z[i], 200.0)) - 1)

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        cdef double m, log_b = log1p(self.alpha)
        cdef Py_ssize_t i
        for i in range(count_distinct_rows(block, 1) if self.has_log_jacobian else 1):
            m = 1 + self.alpha - self.sign * tilt[i]
            log_integral[i] = log_gamma(m) - m * log_b if m > 0 else INFINITY
            derivative[i] = self.sign * (log_b - digamma(m))
        if not (self.has_log_jacobian and block.is_varying[1]):
            fill(log_integral, log_integral[0], block.row_count)
            fill(derivative, derivative[0], block.row_count)


cdef inline void compute_laplace_rows(
    Block* block, const double* z, const double* skew_terms, Py_ssize_t stride, double smoothing_width, bint is_skewed
) noexcept nogil:
    """Fill the standard log density and scores, given the `skew_terms` from `Laplace.compute_skew_terms`.

    This is inlined with a `stride` of 0 or 1, so that constant `skew_terms` are read once.
    """
    cdef const double* cosh = skew_terms
    cdef const double* sinh = skew_terms + BLOCK
    cdef const double* log_normalizer = skew_terms + 2 * BLOCK
    cdef double* out = block.log_density
    cdef double* score = block.score
    cdef double magnitude
    cdef Py_ssize_t i, j
    for i in range(block.row_count):
        j = i * stride
        magnitude = sqrt(z[i] * z[i] + smoothing_width * smoothing_width) if smoothing_width else fabs(z[i])
        out[i] = log_normalizer[j] - cosh[j] * magnitude - sinh[j] * z[i]
    if block.requires_score:
        for i in range(block.row_count):
            j = i * stride
            magnitude = sqrt(z[i] * z[i] + smoothing_width * smoothing_width)
            score[i] = cosh[j] * z[i] / (magnitude + 1e-300) + sinh[j]
            if is_skewed:
                score[2 * BLOCK + i] = -sinh[j] * magnitude - cosh[j] * z[i] - sinh[j] / cosh[j]


cdef class Laplace(LocationScale):
    """The Laplace family. If `is_skewed`, the shape is the log of SciPy's kappa.

    `smoothing_width` is the width in z over which the nondifferentiable point at z = 0 is smoothed.
    """

    cdef double smoothing_width

    def __init__(self, double alpha, bint is_skewed=False, double smoothing_width=0):
        super().__init__(alpha, has_shape=is_skewed)
        self.smoothing_width = smoothing_width

    cdef Py_ssize_t compute_skew_terms(self, Block* block, double* out) noexcept nogil:
        """Fill three buffers of `out` with cosh(shape), sinh(shape) and the log normalizing constant.

        Only distinct rows are filled; return their number.
        """
        cdef double* cosh = out
        cdef double* sinh = out + BLOCK
        cdef double* log_normalizer = out + 2 * BLOCK
        if self.linear_predictor_count == 2:
            cosh[0] = 1
            sinh[0] = 0
            log_normalizer[0] = -M_LN2
            return 1
        cdef double kappa
        cdef Py_ssize_t i, distinct_count = count_distinct_rows(block, 2)
        for i in range(distinct_count):
            kappa = exp(clip(block.eta[2 * BLOCK + i], 30.0))
            cosh[i] = 0.5 * (kappa + 1 / kappa)
            sinh[i] = 0.5 * (kappa - 1 / kappa)
            log_normalizer[i] = -log(2 * cosh[i])
        return distinct_count

    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        cdef double* skew_terms = block.scratch + 2 * BLOCK
        if self.compute_skew_terms(block, skew_terms) > 1:
            compute_laplace_rows(block, z, skew_terms, 1, self.smoothing_width, self.linear_predictor_count > 2)
        else:
            compute_laplace_rows(block, z, skew_terms, 0, self.smoothing_width, self.linear_predictor_count > 2)

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        cdef double* skew_terms = block.scratch + 2 * BLOCK
        cdef Py_ssize_t distinct_count = self.compute_skew_terms(block, skew_terms)
        cdef Py_ssize_t i, j, stride = 1 if distinct_count > 1 else 0
        cdef double alpha = self.alpha
        cdef double log_b = log1p(alpha)
        for i in range(block.row_count):
            j = i * stride
            log_integral[i] = alpha * skew_terms[2 * BLOCK + j] - log_b
            derivative[i] = 0
            if self.linear_predictor_count > 2:
                block.integral_score[2 * BLOCK + i] = -alpha * skew_terms[BLOCK + j] / skew_terms[j]


cdef inline double log_gamma_ratio(double x) noexcept nogil:
    """Return log(gamma(x + 1/2) / (gamma(x) sqrt(x))), without cancellation at large x."""
    return x * log1p(0.5 / x) - 0.5 + stirling_error(x + 0.5) - stirling_error(x)


cdef inline double log_gamma_ratio_derivative(double x) noexcept nogil:
    cdef double u = 1 / (x * x)
    if x < 30:
        return digamma(x + 0.5) - digamma(x) - 0.5 / x
    return u * (1.0 / 8 - u * (1.0 / 64 - u * (1.0 / 128 - u * 17.0 / 2048)))


cdef class StudentT(LocationScale):
    """Student's t family. The shape is 1 / df, in which the log likelihood is nearly quadratic.

    Calibration can make the shape slightly negative. The density is then that of the normal limit at 0.
    """

    def __init__(self, double alpha):
        super().__init__(alpha, has_shape=True)

    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        cdef const double* shape = block.eta + 2 * BLOCK
        cdef double* shape_score = block.score + 2 * BLOCK
        cdef double* log_base = block.scratch + 2 * BLOCK  # log(1 + z^2 / df)
        cdef double* df = block.scratch + 3 * BLOCK
        cdef double inverse_df, exponent
        cdef Py_ssize_t i
        for i in range(count_distinct_rows(block, 2)):
            df[i] = 1 / at_least(shape[i], 1e-18)
            log_density[i] = log_gamma_ratio(0.5 * df[i]) - 0.5 * LOG_2PI
            shape_score[i] = log_gamma_ratio_derivative(0.5 * df[i]) if block.requires_score else 0
        # For df < 1000 the rounding error of 1 + z^2 / df is negligible, so log can replace log1p.
        if df[0] < 1000 and not (block.is_varying[2] or block.requires_score):
            block.shared_log_density += log_density[0]
            inverse_df = 1 / df[0]
            exponent = -0.5 * (df[0] + 1)
            for i in range(block.row_count):
                log_density[i] = exponent * log(1 + inverse_df * z[i] * z[i])
            return
        broadcast_if_constant(block, 2, df)
        broadcast_if_constant(block, 2, log_density)
        for i in range(block.row_count):
            log_base[i] = log1p(at_least(shape[i], 1e-18) * z[i] * z[i])
        for i in range(block.row_count):
            log_density[i] -= 0.5 * (df[i] + 1) * log_base[i]
        if block.requires_score:
            broadcast_if_constant(block, 2, shape_score)
            for i in range(block.row_count):
                score[i] = (df[i] + 1) * z[i] / (df[i] + z[i] * z[i])
            for i in range(block.row_count):
                shape_score[i] = (0.5 * df[i] if shape[i] > 0 else 0.0) * (
                    df[i] * (log_base[i] - shape_score[i]) - score[i] * z[i]
                )

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        cdef const double* shape = block.eta + 2 * BLOCK
        cdef double* shape_score = block.integral_score + 2 * BLOCK
        cdef double alpha = self.alpha
        cdef double x, m, b = 1 + alpha
        cdef Py_ssize_t i
        for i in range(count_distinct_rows(block, 2)):
            x = 0.5 / at_least(shape[i], 1e-18)
            m = b * x + 0.5 * alpha
            log_integral[i] = b * log_gamma_ratio(x) - log_gamma_ratio(m) - 0.5 * log(m / x) - alpha * 0.5 * LOG_2PI
            if block.requires_score:
                shape_score[i] = (2 * x * x if shape[i] > 0 else 0.0) * (
                    b * (log_gamma_ratio_derivative(m) - log_gamma_ratio_derivative(x)) - 0.25 * alpha / (m * x)
                )
        broadcast_if_constant(block, 2, log_integral)
        broadcast_if_constant(block, 2, shape_score)
        fill(derivative, 0, block.row_count)


cdef class Cauchy(LocationScale):
    cdef void compute_standard_log_density(
        self, Block* block, const double* z, double* log_density, double* score
    ) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(block.row_count):
            log_density[i] = -log(M_PI * (1 + z[i] * z[i]))
        if block.requires_score:
            for i in range(block.row_count):
                score[i] = 2 * z[i] / (1 + z[i] * z[i])

    cdef void compute_log_integral(
        self, Block* block, const double* tilt, double* log_integral, double* derivative
    ) noexcept nogil:
        cdef double alpha = self.alpha
        fill(log_integral, log_gamma(alpha + 0.5) - log_gamma(alpha + 1) - (alpha + 0.5) * log(M_PI), block.row_count)
        fill(derivative, 0, block.row_count)
