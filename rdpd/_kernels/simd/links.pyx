"""Noncanonical links, as maps from linear predictor 0 to the scale that the family's kernel expects."""

from libc.math cimport copysign, fabs
from libc.string cimport memcpy

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.special cimport scaled_normal_tail
from rdpd._kernels.simd.vecmath cimport at_most, clip, exp, expm1, log

import numpy as np


cpdef enum Link:
    # Both map to the log odds.
    PROBIT
    CLOGLOG


cdef void apply_link_in_place(Link link, double* eta, double* derivative, Py_ssize_t length) noexcept nogil:
    """Replace `eta` by the log odds, and fill `derivative` with the derivative of that map."""
    cdef double x, probability, rate
    cdef Py_ssize_t i
    if link == PROBIT:
        for i in range(length):
            derivative[i] = scaled_normal_tail(at_most(fabs(eta[i]), 1e50))
        for i in range(length):
            x = at_most(fabs(eta[i]), 1e50)
            probability = derivative[i] * exp(-0.5 * x * x)
            eta[i] = copysign(log((1 - probability) / derivative[i]) + 0.5 * x * x, eta[i])
            derivative[i] = 0.3989422804014327 / (derivative[i] * (1 - probability))
    else:
        for i in range(length):
            x = clip(eta[i], 100.0)
            rate = exp(x)
            probability = -expm1(-rate)
            eta[i] = rate + log(probability) + at_most(eta[i] - x, 0.0)
            derivative[i] = rate / probability


def apply_link(Link link, values):
    """Return the log odds that `link` assigns to `values`, and their derivatives with respect to `values`."""
    log_odds = np.array(values, np.float64, order="K")
    derivatives = np.empty_like(log_odds)
    cdef double[::1] flat_log_odds = log_odds.ravel("K")
    cdef double[::1] flat_derivatives = derivatives.ravel("K")
    if flat_log_odds.shape[0]:
        apply_link_in_place(link, &flat_log_odds[0], &flat_derivatives[0], flat_log_odds.shape[0])
    return log_odds, derivatives


cdef class LinkedFamily(Family):
    """Applies `link` to linear predictor 0 before evaluating `inner`, so that eta stays linear in the parameters."""

    cdef Family inner
    cdef Link link

    def __init__(self, Family inner, Link link):
        self.inner = inner
        self.link = link
        self.alpha = inner.alpha
        self.linear_predictor_count = inner.linear_predictor_count
        self.has_fused_kernel = inner.has_fused_kernel
        self.has_fused_integral = inner.has_fused_integral
        self.requires_central_differences = inner.requires_central_differences
        self.location_predictor_count = inner.location_predictor_count
        self.block_cost_ns = inner.block_cost_ns + 2 * BLOCK
        self.scratch_buffer_count = inner.scratch_buffer_count + inner.linear_predictor_count + 1

    cdef Block build_inner_block(self, Block* block) noexcept nogil:
        """Return a copy of `block` with the link applied, and store the link's derivative in scratch buffer 0."""
        cdef Block inner_block = block[0]
        cdef Py_ssize_t k
        inner_block.eta = block.scratch + BLOCK
        inner_block.scratch = block.scratch + (self.linear_predictor_count + 1) * BLOCK
        for k in range(self.linear_predictor_count):
            memcpy(inner_block.eta + k * BLOCK, block.eta + k * BLOCK, sizeof(double) * block.row_count)
        apply_link_in_place(self.link, inner_block.eta, block.scratch, block.row_count)
        return inner_block

    cdef void apply_chain_rule(self, Block* block, double* score) noexcept nogil:
        cdef Py_ssize_t i
        if block.requires_score:
            for i in range(block.row_count):
                score[i] *= block.scratch[i]

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef Block inner_block = self.build_inner_block(block)
        self.inner.compute_log_density(&inner_block)
        self.apply_chain_rule(block, block.score)
        return 0

    cdef double compute_power_sum(self, Block* block, const double* weights) noexcept nogil:
        cdef Block inner_block = self.build_inner_block(block)
        return self.inner.compute_power_sum(&inner_block, weights)

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef Block inner_block = self.build_inner_block(block)
        self.inner.compute_integral(&inner_block)
        self.apply_chain_rule(block, block.integral_score)
        return 0
