"""Independent priors from common families, as densities of the unconstrained parameters."""

from libc.math cimport copysign, exp, fabs, log, log1p

from rdpd._kernels.interfaces cimport Density

import numpy as np


cpdef enum Transform:
    IDENTITY
    EXP
    EXPIT
    RECIPROCAL


cpdef enum Shape:
    FLAT
    NORMAL
    STUDENT
    LAPLACE
    LOGNORMAL
    GAMMA
    INVERSE_GAMMA
    BETA


cdef inline (double, double) evaluate_standard_density(int shape, double z, double a, double b) noexcept nogil:
    """Return the unnormalized log density at `z`, for shape parameters `a` and `b`, and its derivative."""
    cdef double log_z
    if shape == NORMAL:
        return -0.5 * z * z, -z
    if shape == STUDENT:
        return -0.5 * (a + 1) * log1p(z * z / a), -(a + 1) * z / (a + z * z)
    if shape == LAPLACE:
        return -fabs(z), -copysign(1, z)
    if shape == LOGNORMAL:
        log_z = log(z)
        return -log_z - 0.5 * log_z * log_z / (a * a), -(1 + log_z / (a * a)) / z
    if shape == GAMMA:
        return (a - 1) * log(z) - b * z, (a - 1) / z - b
    if shape == INVERSE_GAMMA:
        return -(a + 1) * log(z) - 1 / z, (1 / z - a - 1) / z
    if shape == BETA:
        return (a - 1) * log(z) + (b - 1) * log1p(-z), (a - 1) / z - (b - 1) / (1 - z)
    return 0, 0


cdef class Marginals(Density):
    """Independent priors, with one row (transform, shape, location, scale, a, b) of `table` per parameter.

    The caller adds the normalizing constants and enforces the supports.
    """

    cdef const double[:, ::1] table

    def __init__(self, table):
        self.table = np.array(table, np.float64)
        self.dimension = len(table)
        self.cost_ns = 10 * len(table)

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t row, j
        cdef Py_ssize_t d = self.dimension
        cdef const double* spec
        cdef double x, value, jacobian, log_jacobian, log_jacobian_derivative, log_density, derivative
        for row in range(point_count):
            for j in range(d):
                x = points[row * d + j]
                spec = &self.table[j, 0]
                if <int>spec[0] == EXP:
                    value = exp(x)
                    jacobian = value
                    log_jacobian = x
                    log_jacobian_derivative = 1
                elif <int>spec[0] == EXPIT:
                    value = 1 / (1 + exp(-x))
                    jacobian = value * (1 - value)
                    log_jacobian = -fabs(x) - 2 * log1p(exp(-fabs(x)))
                    log_jacobian_derivative = 1 - 2 * value
                elif <int>spec[0] == RECIPROCAL:
                    value = 1 / x
                    jacobian = -value * value
                    log_jacobian = -2 * log(x)
                    log_jacobian_derivative = -2 * value
                else:
                    value = x
                    jacobian = 1
                    log_jacobian = 0
                    log_jacobian_derivative = 0
                log_density, derivative = evaluate_standard_density(
                    <int>spec[1], (value - spec[2]) / spec[3], spec[4], spec[5]
                )
                values[row] += log_density + log_jacobian
                if gradients != NULL:
                    gradients[row * d + j] += derivative * jacobian / spec[3] + log_jacobian_derivative
        return 0
