"""Families whose response is a class label."""

from libc.math cimport M_LOG2E, copysign, fabs

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.sums cimport dot, fill
from rdpd._kernels.simd.vecmath cimport at_least, at_most, exp, log, log1p
from rdpd._kernels.simd.vector cimport WIDTH, Vector, fast_exp2


cdef inline void compute_decay(
    double* out, double rate, const double* x, Py_ssize_t length, bint use_fast_exp
) noexcept nogil:
    """Fill `out` with exp(-rate x). `out` may alias `x`."""
    cdef Py_ssize_t i
    if use_fast_exp:
        for i in range(length // WIDTH):
            (<Vector*>out)[i] = fast_exp2(-M_LOG2E * rate * (<const Vector*>x)[i])
    else:
        for i in range(length):
            out[i] = exp(-rate * x[i])


cdef class Bernoulli(Family):
    """The Bernoulli family. The linear predictor is the log odds.

    The work is split into short loops, which run faster than one loop with a long dependency chain.
    """

    def __init__(self, double alpha):
        self.alpha = alpha
        self.linear_predictor_count = 1
        self.scratch_buffer_count = 4
        self.has_fused_kernel = True
        self.has_fused_integral = True

    cdef void compute_probabilities(self, Block* block, bint requires_powers, bint use_fast_exp=False) noexcept nogil:
        """Fill scratch buffers 0 and 1 with the odds of the less probable class and -log p for the more probable one.

        If `requires_powers`, also fill buffers 2 and 3 with odds^alpha and p^alpha, and fill `block.integral`.
        """
        cdef double* odds = block.scratch
        cdef double* log_normalizer = odds + BLOCK
        cdef double* odds_power = odds + 2 * BLOCK  # holds |eta| until the powers are computed
        cdef double* probability_power = odds + 3 * BLOCK
        cdef Py_ssize_t i, row_count = block.row_count
        for i in range(row_count):
            odds_power[i] = fabs(block.eta[i])
        compute_decay(odds, 1, odds_power, row_count, use_fast_exp)
        for i in range(row_count):
            log_normalizer[i] = log1p(odds[i])
        if requires_powers:
            compute_decay(odds_power, self.alpha, odds_power, row_count, use_fast_exp)
            compute_decay(probability_power, self.alpha, log_normalizer, row_count, use_fast_exp)
            for i in range(row_count):
                block.integral[i] = probability_power[i] * (1 + odds[i] * odds_power[i]) / (1 + odds[i])

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef const double* y = block.y
        cdef const double* eta = block.eta
        cdef const double* odds = block.scratch
        cdef const double* log_normalizer = odds + BLOCK
        cdef Py_ssize_t i
        self.compute_probabilities(block, False)
        for i in range(block.row_count):
            block.log_density[i] = at_most((2 * y[i] - 1) * eta[i], 0.0) - log_normalizer[i]
        if block.requires_score:
            for i in range(block.row_count):
                block.score[i] = (2 * y[i] - 1) * (odds[i] if (2 * y[i] - 1) * eta[i] > 0 else 1.0) / (1 + odds[i])
        return 0

    cdef double compute_power_sum(self, Block* block, const double* weights) noexcept nogil:
        cdef double* powers = block.scratch
        cdef const double* odds_power = powers + 2 * BLOCK
        cdef const double* probability_power = powers + 3 * BLOCK
        cdef Py_ssize_t i
        self.compute_probabilities(block, True, True)
        for i in range(block.row_count):
            powers[i] = probability_power[i] * (1.0 if (2 * block.y[i] - 1) * block.eta[i] > 0 else odds_power[i])
        return dot(powers, weights, block.row_count)

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef const double* odds = block.scratch
        cdef const double* odds_power = odds + 2 * BLOCK
        cdef const double* probability_power = odds + 3 * BLOCK
        cdef double b = 1 + self.alpha
        cdef Py_ssize_t i
        self.compute_probabilities(block, True)
        if block.requires_score:
            for i in range(block.row_count):
                block.integral_score[i] = (
                    copysign(b, block.eta[i]) * probability_power[i] * odds[i] * (1 - odds_power[i])
                    / ((1 + odds[i]) * (1 + odds[i]))
                )
        return 0


cdef class Categorical(Family):
    """The categorical family. The response is a class index; eta[k] is the log odds of class k + 1 against class 0."""

    def __init__(self, double alpha, Py_ssize_t class_count):
        self.alpha = alpha
        self.linear_predictor_count = class_count - 1
        self.scratch_buffer_count = 2
        self.block_cost_ns = class_count * BLOCK

    cdef void compute_log_sum_exp(self, Block* block, double factor, double* out) noexcept nogil:
        """Fill `out` with the log of the sum over classes of exp(factor * log odds)."""
        cdef double* max_eta = block.scratch
        cdef const double* eta = block.eta
        cdef Py_ssize_t i, k, row_count = block.row_count
        fill(max_eta, 0, row_count)
        for k in range(self.linear_predictor_count):
            for i in range(row_count):
                max_eta[i] = at_least(max_eta[i], eta[k * BLOCK + i])
        for i in range(row_count):
            out[i] = exp(-factor * max_eta[i])
        for k in range(self.linear_predictor_count):
            for i in range(row_count):
                out[i] += exp(factor * (eta[k * BLOCK + i] - max_eta[i]))
        for i in range(row_count):
            out[i] = log(out[i]) + factor * max_eta[i]

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef double* log_normalizer = block.scratch + BLOCK
        cdef double* out = block.log_density
        cdef const double* y = block.y
        cdef const double* eta
        cdef double label
        cdef Py_ssize_t i, k
        self.compute_log_sum_exp(block, 1, log_normalizer)
        for i in range(block.row_count):
            out[i] = -log_normalizer[i]
        for k in range(self.linear_predictor_count):
            eta = block.eta + k * BLOCK
            label = k + 1
            for i in range(block.row_count):
                out[i] += eta[i] * (1.0 if y[i] == label else 0.0)
            if block.requires_score:
                for i in range(block.row_count):
                    block.score[k * BLOCK + i] = (1.0 if y[i] == label else 0.0) - exp(eta[i] - log_normalizer[i])
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* log_normalizer = block.scratch + BLOCK
        cdef double* out = block.integral
        cdef double log_p, b = 1 + self.alpha
        cdef Py_ssize_t i, k
        self.compute_log_sum_exp(block, 1, log_normalizer)
        self.compute_log_sum_exp(block, b, out)
        for i in range(block.row_count):
            out[i] = exp(at_most(out[i] - b * log_normalizer[i], 0.0))
        if block.requires_score:
            for k in range(self.linear_predictor_count):
                for i in range(block.row_count):
                    log_p = block.eta[k * BLOCK + i] - log_normalizer[i]
                    block.integral_score[k * BLOCK + i] = b * (exp(b * log_p) - exp(log_p) * out[i])
        return 0
