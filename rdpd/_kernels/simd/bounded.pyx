"""Continuous families on the positive half-line or the unit interval.

A dispersion is -log(shape) / 2, which is approximately the log of the working response's standard deviation.
"""

from libc.math cimport INFINITY

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.special cimport (
    LOG_2PI, compute_full_log_density, count_distinct_rows, digamma, exponentiate_eta, log_gamma, log_minus_digamma,
    stirling_error,
)
from rdpd._kernels.simd.sums cimport fill
from rdpd._kernels.simd.vecmath cimport at_least, at_most, clip, exp, expm1, log1p


cdef inline void compute_gamma_rows(Block* block, double shape, double shift, bint has_log_jacobian) noexcept nogil:
    """Fill `block.log_density` without its term in `shape` alone, for a log mean of eta + shift. Omit the scores."""
    cdef double log_ratio
    cdef Py_ssize_t i
    for i in range(block.row_count):
        block.scratch[i] = at_most(block.y[i] - block.eta[i] - shift, 200.0)
    for i in range(block.row_count):
        log_ratio = block.scratch[i]
        block.log_density[i] = shape * (log_ratio - expm1(log_ratio))
    if has_log_jacobian:
        for i in range(block.row_count):
            block.log_density[i] -= block.y[i]


cdef class Gamma(Family):
    """The gamma family. The response is log y; the density is that of y if `has_log_jacobian`, and otherwise of log y.

    Linear predictor 0 is the log mean if `is_mean_parameterized`, and otherwise the log scale. If `has_shape`, linear
    predictor 1 is the dispersion; otherwise the shape is 1.
    """

    cdef bint has_log_jacobian, is_mean_parameterized, has_shape

    def __init__(self, double alpha, bint has_log_jacobian, bint is_mean_parameterized, bint has_shape=True):
        self.alpha = alpha
        self.has_log_jacobian = has_log_jacobian
        self.is_mean_parameterized = is_mean_parameterized
        self.has_shape = has_shape
        self.linear_predictor_count = 2 if has_shape else 1
        self.scratch_buffer_count = 4
        self.location_predictor_count = 0 if has_log_jacobian else 1
        self.requires_central_differences = has_shape and not is_mean_parameterized

    cdef Py_ssize_t compute_shapes(self, Block* block, double* shape, double* log_shape) noexcept nogil:
        """Fill `shape` and `log_shape` for the distinct rows, and return their number."""
        cdef Py_ssize_t i, distinct_count = count_distinct_rows(block, 1) if self.has_shape else 1
        for i in range(distinct_count):
            log_shape[i] = clip(-2 * block.eta[BLOCK + i], 100.0) if self.has_shape else 0.0
            shape[i] = exp(log_shape[i])
        return distinct_count

    cdef void broadcast_scratch(self, Block* block, Py_ssize_t distinct_count) noexcept nogil:
        """Copy the first entry of each scratch buffer to every row if `distinct_count` is 1."""
        cdef Py_ssize_t k
        if distinct_count == 1:
            for k in range(self.scratch_buffer_count):
                fill(block.scratch + k * BLOCK, block.scratch[k * BLOCK], block.row_count)

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        return compute_full_log_density(self, block)

    cdef int compute_partial_log_density(self, Block* block) except -1 nogil:
        cdef double* shape = block.scratch
        cdef double* log_shape = shape + BLOCK
        cdef double* log_peak = shape + 2 * BLOCK  # the maximum log density of log y
        cdef double* log_peak_derivative = shape + 3 * BLOCK  # with respect to `log_shape`
        cdef double* out = block.log_density
        cdef double* score = block.score
        cdef const double* y = block.y
        cdef const double* eta = block.eta
        cdef double log_ratio  # log(y / mean)
        cdef double jacobian_factor = 1.0 if self.has_log_jacobian else 0.0
        # The log mean is eta + shape_factor * log_shape.
        cdef double shape_factor = 0.0 if self.is_mean_parameterized else 1.0
        cdef Py_ssize_t i, distinct_count = self.compute_shapes(block, shape, log_shape)
        for i in range(distinct_count):
            log_peak[i] = 0.5 * (log_shape[i] - LOG_2PI) - stirling_error(shape[i])
            log_peak_derivative[i] = shape[i] * log_minus_digamma(shape[i]) if block.requires_score else 0.0
        if distinct_count == 1 and not block.requires_score:
            block.shared_log_density += log_peak[0]
            compute_gamma_rows(block, shape[0], shape_factor * log_shape[0], self.has_log_jacobian)
            return 0
        self.broadcast_scratch(block, distinct_count)
        for i in range(block.row_count):
            log_ratio = at_most(y[i] - eta[i] - shape_factor * log_shape[i], 200.0)
            score[i] = shape[i] * expm1(log_ratio)
            out[i] = shape[i] * log_ratio - score[i]
        if block.requires_score and self.has_shape:
            for i in range(block.row_count):
                score[BLOCK + i] = -2 * (out[i] + log_peak_derivative[i] + shape_factor * score[i])
        for i in range(block.row_count):
            out[i] += log_peak[i] - jacobian_factor * y[i]
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* shape = block.scratch
        cdef double* log_shape = shape + BLOCK
        cdef double* log_integral = shape + 2 * BLOCK  # where linear predictor 0 is 0
        cdef double* derivative = shape + 3 * BLOCK  # of `log_integral` with respect to `log_shape`
        cdef double* out = block.integral
        cdef double m, log_ratio, alpha = self.alpha
        cdef double b = 1 + alpha
        cdef double tilt = alpha if self.has_log_jacobian else 0.0
        cdef double mean_tilt = tilt if self.is_mean_parameterized else 0.0
        cdef double constant = tilt - 0.5 * (log1p(alpha) + alpha * LOG_2PI)
        cdef double exponent = 0.5 * alpha - (0.0 if self.is_mean_parameterized else tilt)
        cdef Py_ssize_t i, distinct_count = self.compute_shapes(block, shape, log_shape)
        # Gamma(m) / (Gamma(shape)^b b^m) is evaluated by Stirling's formula, to avoid cancellation at a large shape.
        for i in range(distinct_count):
            m = at_least(b * shape[i] - tilt, 1e-300)
            log_ratio = log1p(at_least(-tilt / (b * shape[i]), -1 + 1e-16))
            log_integral[i] = (m - 0.5) * log_ratio + exponent * log_shape[i] + constant
            log_integral[i] += stirling_error(m) - b * stirling_error(shape[i])
            log_integral[i] = log_integral[i] if m > 1e-300 else INFINITY
            derivative[i] = b * shape[i] * (log_ratio - log_minus_digamma(m) + log_minus_digamma(shape[i])) + mean_tilt
        self.broadcast_scratch(block, distinct_count)
        for i in range(block.row_count):
            out[i] = exp(log_integral[i] - tilt * block.eta[i]) if log_integral[i] < INFINITY else INFINITY
        if block.requires_score:
            for i in range(block.row_count):
                block.integral_score[i] = -tilt * out[i]
            if self.has_shape:
                for i in range(block.row_count):
                    block.integral_score[BLOCK + i] = -2 * derivative[i] * out[i]
        return 0


cdef class Pareto(Family):
    """The Pareto family. The response is log y, and the linear predictors are log(scale) and -log(shape)."""

    def __init__(self, double alpha):
        self.alpha = alpha
        self.linear_predictor_count = 2
        self.scratch_buffer_count = 1

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef double* shape = block.scratch
        cdef const double* y = block.y
        cdef const double* eta = block.eta
        cdef double z
        cdef Py_ssize_t i
        exponentiate_eta(block, 1, -1, shape)
        for i in range(block.row_count):
            z = y[i] - eta[i]
            block.log_density[i] = -eta[BLOCK + i] - shape[i] * z - y[i] if z > -1e-13 else -1e200
        if block.requires_score:
            for i in range(block.row_count):
                block.score[i] = shape[i]
                block.score[BLOCK + i] = shape[i] * (y[i] - eta[i]) - 1
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* shape = block.scratch
        cdef double integral, alpha = self.alpha
        cdef double b = 1 + alpha
        cdef Py_ssize_t i
        exponentiate_eta(block, 1, -1, shape)
        for i in range(block.row_count):
            integral = exp(-alpha * block.eta[i] - b * block.eta[BLOCK + i]) / (b * shape[i] + alpha)
            block.integral[i] = integral
            block.integral_score[i] = -alpha * integral
            block.integral_score[BLOCK + i] = integral * b * (shape[i] / (b * shape[i] + alpha) - 1)
        return 0


# Offsets of the buffers in the scratch memory of `Beta`.
cdef enum:
    SHAPE_A = 0
    SHAPE_B = BLOCK
    SHAPE_SUM = 2 * BLOCK
    LOG_NORMALIZER = 3 * BLOCK
    A_DERIVATIVE = 4 * BLOCK  # of LOG_NORMALIZER or of the log density, with respect to a
    B_DERIVATIVE = 5 * BLOCK
    GAMMA_ARGUMENT = 6 * BLOCK
    GAMMA_TERM = 7 * BLOCK


cdef class Beta(Family):
    """The beta family with shapes a and b. The response columns are log y and log(1 - y).

    The density is that of y if `has_log_jacobian`, and otherwise of logit(y). If `is_mean_parameterized`, the linear
    predictors are the logit of the mean and the dispersion of a + b; otherwise they are the dispersions of a and b.
    """

    cdef bint has_log_jacobian, is_mean_parameterized

    def __init__(self, double alpha, bint has_log_jacobian, bint is_mean_parameterized):
        self.alpha = alpha
        self.has_log_jacobian = has_log_jacobian
        self.is_mean_parameterized = is_mean_parameterized
        self.linear_predictor_count = 2
        self.scratch_buffer_count = 8
        self.requires_central_differences = not is_mean_parameterized
        self.block_cost_ns = 8 * BLOCK if is_mean_parameterized else 0

    cdef Py_ssize_t compute_shapes(self, Block* block) noexcept nogil:
        """Fill SHAPE_A, SHAPE_B and SHAPE_SUM, and return the number of distinct rows."""
        cdef double* a = block.scratch + SHAPE_A
        cdef double* b = block.scratch + SHAPE_B
        cdef double* shape_sum = block.scratch + SHAPE_SUM
        cdef double odds
        cdef Py_ssize_t i
        if self.is_mean_parameterized:
            exponentiate_eta(block, 1, -2, shape_sum)
            for i in range(block.row_count):
                odds = exp(clip(block.eta[i], 100.0))
                b[i] = shape_sum[i] / (1 + odds)
                a[i] = b[i] * odds
        else:
            exponentiate_eta(block, 0, -2, a)
            exponentiate_eta(block, 1, -2, b)
            for i in range(block.row_count):
                shape_sum[i] = a[i] + b[i]
        return block.row_count if block.is_varying[0] or block.is_varying[1] else 1

    cdef void add_log_beta(
        self, Block* block, Py_ssize_t row_count, double factor, double shift, double weight
    ) noexcept nogil:
        """Add weight * log B(factor a - shift, factor b - shift) to the first `row_count` rows of LOG_NORMALIZER.

        If `block.requires_score`, add its derivatives to A_DERIVATIVE and B_DERIVATIVE.
        """
        cdef double* scratch = block.scratch
        cdef double* argument = scratch + GAMMA_ARGUMENT
        cdef double* term = scratch + GAMMA_TERM
        cdef Py_ssize_t i, k, distinct_count
        for k in range(3):  # SHAPE_A, SHAPE_B and SHAPE_SUM
            distinct_count = count_distinct_rows(block, 1) if k == 2 and self.is_mean_parameterized else row_count
            if k == 2:
                shift = 2 * shift
                weight = -weight
            for i in range(distinct_count):
                argument[i] = at_least(factor * scratch[k * BLOCK + i] - shift, 1e-300)
            for i in range(distinct_count):
                term[i] = weight * log_gamma(argument[i])
            fill(term + 1, term[0], row_count - distinct_count)
            for i in range(row_count):
                scratch[LOG_NORMALIZER + i] += term[i]
            if not block.requires_score:
                continue
            for i in range(distinct_count):
                term[i] = weight * factor * digamma(argument[i])
            fill(term + 1, term[0], row_count - distinct_count)
            if k != 1:
                for i in range(row_count):
                    scratch[A_DERIVATIVE + i] += term[i]
            if k != 0:
                for i in range(row_count):
                    scratch[B_DERIVATIVE + i] += term[i]

    cdef void compute_log_normalizer(self, Block* block, double power, double shift) noexcept nogil:
        """Fill LOG_NORMALIZER, A_DERIVATIVE and B_DERIVATIVE.

        LOG_NORMALIZER is -log B(a, b) if `power` is 0, and otherwise the log of the integral of f^power, which is
        log B(power a - shift, power b - shift) - power log B(a, b).
        """
        cdef double* outputs = block.scratch + LOG_NORMALIZER  # three consecutive buffers
        cdef Py_ssize_t k, distinct_count = self.compute_shapes(block)
        for k in range(3):
            fill(outputs + k * BLOCK, 0, distinct_count)
        self.add_log_beta(block, distinct_count, 1, 0, -(power or 1.0))
        if power:
            self.add_log_beta(block, distinct_count, power, shift, 1)
        for k in range(3):
            fill(outputs + k * BLOCK + 1, outputs[k * BLOCK], block.row_count - distinct_count)

    cdef void apply_chain_rule(self, Block* block, double* out) noexcept nogil:
        """Fill `out` with the derivatives with respect to eta, given A_DERIVATIVE and B_DERIVATIVE."""
        cdef const double* scratch = block.scratch
        cdef double a, b, a_derivative, b_derivative
        cdef Py_ssize_t i
        for i in range(block.row_count):
            a = scratch[SHAPE_A + i]
            b = scratch[SHAPE_B + i]
            a_derivative = scratch[A_DERIVATIVE + i]
            b_derivative = scratch[B_DERIVATIVE + i]
            if self.is_mean_parameterized:
                out[i] = a * b / (a + b) * (a_derivative - b_derivative)
                out[BLOCK + i] = -2 * (a * a_derivative + b * b_derivative)
            else:
                out[i] = -2 * a * a_derivative
                out[BLOCK + i] = -2 * b * b_derivative

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef double* scratch = block.scratch
        cdef const double* log_y = block.y
        cdef const double* log_complement = block.y + block.y_stride
        cdef double shift = 1.0 if self.has_log_jacobian else 0.0
        cdef Py_ssize_t i
        self.compute_log_normalizer(block, 0, 0)
        for i in range(block.row_count):
            block.log_density[i] = (
                (scratch[SHAPE_A + i] - shift) * log_y[i] + (scratch[SHAPE_B + i] - shift) * log_complement[i]
                + scratch[LOG_NORMALIZER + i]
            )
        if block.requires_score:
            for i in range(block.row_count):
                scratch[A_DERIVATIVE + i] += log_y[i]
                scratch[B_DERIVATIVE + i] += log_complement[i]
            self.apply_chain_rule(block, block.score)
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef const double* scratch = block.scratch
        cdef double* out = block.integral
        cdef double min_shape, power = 1 + self.alpha
        cdef double shift = self.alpha if self.has_log_jacobian else 0.0
        cdef Py_ssize_t i
        self.compute_log_normalizer(block, power, shift)
        for i in range(block.row_count):
            min_shape = at_most(scratch[SHAPE_A + i], scratch[SHAPE_B + i])
            out[i] = exp(scratch[LOG_NORMALIZER + i]) if power * min_shape > shift else INFINITY
        if block.requires_score:
            self.apply_chain_rule(block, block.integral_score)
            for i in range(block.row_count):
                block.integral_score[i] *= out[i]
                block.integral_score[BLOCK + i] *= out[i]
        return 0
