"""A family's density at many points for many draws, and its average over the draws."""

from libc.math cimport INFINITY
from libc.string cimport memcpy

from rdpd._kernels.interfaces cimport BLOCK, PAD, Block, Family, allocate, release
from rdpd._kernels.simd.sums cimport fill
from rdpd._kernels.simd.vecmath cimport at_least, exp, log

import numpy as np

MAX_POINTS = BLOCK
cdef double MIN_LOG_DENSITY = -1e200  # replaces log(0) = -inf, whose differences would be NaN


def compute_log_densities(Family family, const double[:, ::1] responses, Py_ssize_t point_count, eta):
    """Return the log density of each point for each draw, of shape (draw_count, point_count).

    `eta` has an array of shape (draw_count, 1) or (draw_count, point_count) for each linear predictor.
    """
    cdef Py_ssize_t predictor_count = family.linear_predictor_count
    cdef Py_ssize_t draw_count = len(eta[0])
    cdef Py_ssize_t padded_count = (point_count + PAD - 1) // PAD * PAD
    if not 0 < padded_count <= min(<Py_ssize_t>BLOCK, responses.shape[1]):
        raise ValueError(
            f"point_count must be between 1 and {MAX_POINTS}, and responses must be padded to {padded_count} columns; "
            f"got {point_count} and {responses.shape[1]}."
        )
    if len(eta) != predictor_count:
        raise ValueError(f"eta must have family.linear_predictor_count = {predictor_count} arrays; got {len(eta)}.")
    arrays = [np.ascontiguousarray(values, np.float64) for values in eta]
    for array in arrays:
        if array.shape not in ((draw_count, 1), (draw_count, point_count)):
            raise ValueError(
                f"Each array of eta must have shape ({draw_count}, 1) or ({draw_count}, {point_count}); "
                f"got {array.shape}."
            )
    cdef const size_t[::1] addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
    cdef const unsigned char[::1] is_varying = np.array([array.shape[1] > 1 for array in arrays], np.uint8)
    result = np.empty((draw_count, point_count))
    cdef double[:, ::1] out = result
    cdef const double* source
    cdef Py_ssize_t i, j, k
    cdef Block block
    cdef double* memory = allocate((2 * predictor_count + 1 + family.scratch_buffer_count) * BLOCK)
    block.eta = memory
    block.score = memory + predictor_count * BLOCK
    block.log_density = memory + 2 * predictor_count * BLOCK
    block.scratch = block.log_density + BLOCK
    block.start_row = 0
    block.row_count = padded_count
    block.requires_score = False
    block.is_varying = &is_varying[0]
    block.y = &responses[0, 0]
    block.y_stride = responses.shape[1]
    try:
        with nogil:
            for j in range(draw_count):
                for k in range(predictor_count):
                    source = <const double*>addresses[k]
                    if is_varying[k]:
                        memcpy(block.eta + k * BLOCK, source + j * point_count, sizeof(double) * point_count)
                        fill(block.eta + k * BLOCK + point_count, source[j * point_count], padded_count - point_count)
                    else:
                        fill(block.eta + k * BLOCK, source[j], padded_count)
                family.compute_log_density(&block)
                for i in range(point_count):
                    out[j, i] = block.log_density[i] if block.log_density[i] > MIN_LOG_DENSITY else MIN_LOG_DENSITY
    finally:
        release(memory)
    return result


def compute_log_power_mean(const double[:, ::1] log_values, const double[::1] weights, double power):
    """Return log(sum(weights * values^power)) / power for each column of `log_values`."""
    cdef Py_ssize_t i, j, column_count = log_values.shape[1]
    result = np.zeros(column_count)
    cdef double[::1] total = result
    cdef double[::1] column_max = np.full(column_count, -INFINITY)
    with nogil:
        for j in range(log_values.shape[0]):
            for i in range(column_count):
                column_max[i] = at_least(column_max[i], log_values[j, i])
        for j in range(log_values.shape[0]):
            for i in range(column_count):
                total[i] += weights[j] * exp(power * (log_values[j, i] - column_max[i]))
        for i in range(column_count):
            total[i] = column_max[i] + log(total[i]) / power
    return result
