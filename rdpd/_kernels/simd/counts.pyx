"""Families whose response is a count."""

from libc.math cimport M_LOG2E, copysign, fabs

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.special cimport broadcast_if_constant, count_distinct_rows, log_minus_digamma, stirling_error
from rdpd._kernels.simd.vecmath cimport at_least, at_most, clip, exp, expm1, log, log1p
from rdpd._kernels.simd.vector cimport WIDTH, ZERO, Vector, fast_exp2, sum_lanes

import numpy as np


def compute_stirling_errors(const double[::1] counts):
    """Return log(y!) - (y log y - y) for each y in `counts`, with 0 at y = 0."""
    result = np.empty(counts.shape[0])
    cdef double[::1] out = result
    cdef double y
    cdef Py_ssize_t i
    with nogil:
        for i in range(counts.shape[0]):
            y = at_least(counts[i], 1e-3)
            out[i] = stirling_error(y) + 0.5 * log(y) + 0.9189385332046728 if counts[i] > 0 else 0.0
    return result


cdef class Geometric(Family):
    """The geometric family. The linear predictor is the log odds of success."""

    def __init__(self, double alpha):
        self.alpha = alpha
        self.linear_predictor_count = 1
        self.scratch_buffer_count = 2
        self.has_fused_kernel = True

    cdef void compute_log_probabilities(
        self, Block* block, Py_ssize_t row_count, double* log_p, double* log_q
    ) noexcept nogil:
        """Fill `log_p` and `log_q` with the log probabilities of success and failure for the first `row_count` rows."""
        cdef double eta, log_normalizer
        cdef Py_ssize_t i
        for i in range(row_count):
            eta = block.eta[i]
            log_normalizer = log1p(exp(-fabs(eta)))
            log_p[i] = at_most(eta, 0.0) - log_normalizer
            log_q[i] = at_most(-eta, 0.0) - log_normalizer

    cdef double compute_power_sum(self, Block* block, const double* weights) noexcept nogil:
        cdef double log_p, log_q
        cdef Vector total = ZERO
        cdef Py_ssize_t i
        self.compute_log_probabilities(block, 1, &log_p, &log_q)
        cdef double factor = self.alpha * M_LOG2E * log_q
        cdef double shift = self.alpha * M_LOG2E * log_p
        for i in range(block.row_count // WIDTH):
            total += (<const Vector*>weights)[i] * fast_exp2(((<const Vector*>block.y)[i] - 1) * factor + shift)
        return sum_lanes(total)

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef double* log_p = block.scratch
        cdef double* log_q = block.scratch + BLOCK
        cdef Py_ssize_t i
        self.compute_log_probabilities(block, count_distinct_rows(block, 0), log_p, log_q)
        broadcast_if_constant(block, 0, log_p)
        broadcast_if_constant(block, 0, log_q)
        for i in range(block.row_count):
            block.log_density[i] = log_p[i] + (block.y[i] - 1) * log_q[i]
        if block.requires_score:
            for i in range(block.row_count):
                block.score[i] = 1 - block.y[i] * exp(log_p[i])
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* log_p = block.scratch
        cdef double* log_q = block.scratch + BLOCK
        cdef double denominator, b = 1 + self.alpha
        cdef Py_ssize_t i
        self.compute_log_probabilities(block, block.row_count, log_p, log_q)
        for i in range(block.row_count):
            denominator = 1e-300 - expm1(b * log_q[i])
            block.integral[i] = exp(b * log_p[i]) / denominator
            block.integral_score[i] = b * block.integral[i] * (1 - exp(log_p[i]) / denominator)
        return 0


include "tabulated_counts.pxi"
