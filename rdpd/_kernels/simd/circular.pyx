"""Families whose response is an angle."""

from libc.math cimport cos, sin
from scipy.special.cython_special cimport i0e, i1e

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.special cimport LOG_2PI, broadcast_if_constant, count_distinct_rows, exponentiate_eta
from rdpd._kernels.simd.vecmath cimport exp, log


cdef class VonMises(Family):
    """The von Mises family. The response columns are the cosine and sine of the angle.

    The linear predictors are the mean direction and -log(kappa) / 2.
    """

    def __init__(self, double alpha):
        self.alpha = alpha
        self.linear_predictor_count = 2
        self.scratch_buffer_count = 5
        self.location_predictor_count = 1

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef double* kappa = block.scratch
        cdef double* cos_mean = kappa + BLOCK
        cdef double* sin_mean = kappa + 2 * BLOCK
        cdef double* log_peak = kappa + 3 * BLOCK  # the log density at the mean direction
        cdef double* log_peak_derivative = kappa + 4 * BLOCK  # with respect to log(kappa)
        cdef const double* cos_y = block.y
        cdef const double* sin_y = block.y + block.y_stride
        cdef double* out = block.log_density
        cdef double direction
        cdef Py_ssize_t i
        exponentiate_eta(block, 1, -2, kappa)
        for i in range(count_distinct_rows(block, 0)):
            direction = block.eta[i]
            cos_mean[i] = cos(direction)
            sin_mean[i] = sin(direction)
        for i in range(count_distinct_rows(block, 1)):
            log_peak[i] = -LOG_2PI - log(i0e(kappa[i]))
            log_peak_derivative[i] = kappa[i] * (1 - i1e(kappa[i]) / i0e(kappa[i])) if block.requires_score else 0
        broadcast_if_constant(block, 0, cos_mean)
        broadcast_if_constant(block, 0, sin_mean)
        broadcast_if_constant(block, 1, log_peak)
        # Half the squared chord length equals 1 - cos(y - mean), and is free of cancellation.
        for i in range(block.row_count):
            out[i] = -0.5 * kappa[i] * (
                (cos_y[i] - cos_mean[i]) * (cos_y[i] - cos_mean[i])
                + (sin_y[i] - sin_mean[i]) * (sin_y[i] - sin_mean[i])
            )
        if block.requires_score:
            broadcast_if_constant(block, 1, log_peak_derivative)
            for i in range(block.row_count):
                block.score[i] = kappa[i] * (sin_y[i] * cos_mean[i] - cos_y[i] * sin_mean[i])
                block.score[BLOCK + i] = -2 * (out[i] + log_peak_derivative[i])
        for i in range(block.row_count):
            out[i] += log_peak[i]
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* kappa = block.scratch
        cdef double normalizer, power_normalizer, b = 1 + self.alpha
        cdef Py_ssize_t i
        exponentiate_eta(block, 1, -2, kappa)
        for i in range(block.row_count):
            normalizer = i0e(kappa[i])
            power_normalizer = i0e(b * kappa[i])
            block.integral[i] = power_normalizer * exp(-b * log(normalizer) - self.alpha * LOG_2PI)
            if block.requires_score:
                block.integral_score[i] = 0
                block.integral_score[BLOCK + i] = -2 * b * kappa[i] * block.integral[i] * (
                    i1e(b * kappa[i]) / power_normalizer - i1e(kappa[i]) / normalizer
                )
        return 0
