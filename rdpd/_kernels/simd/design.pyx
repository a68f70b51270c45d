"""Centering, scaling and whitening of a design matrix, which is stored transposed, with padded columns."""

from libc.math cimport fabs

from rdpd._kernels.interfaces cimport BLOCK, PAD
from rdpd._kernels.simd.sums cimport add_gram, combine, combine_four, fill
from rdpd._kernels.simd.vecmath cimport at_least, clip

import numpy as np

# Standardized values are clipped here: large enough to remain outliers, and small enough that cubes do not overflow.
cdef double MAX_MAGNITUDE = 1e50
# A row with a standardized value above this is downweighted in the Gram matrix, as if scaled down to the threshold.
cdef double DOWNWEIGHTING_THRESHOLD = 10
cdef double MIN_MAGNITUDE = 1e-305  # keeps reciprocals from overflowing
MIN_SPREAD = MIN_MAGNITUDE


cdef size_t[::1] get_column_addresses(const double[:, ::1] columns):
    cdef size_t[::1] result = np.empty(columns.shape[0], np.uintp)
    cdef Py_ssize_t j
    for j in range(columns.shape[0]):
        result[j] = <size_t>&columns[j, 0]
    return result


def sample_strata(long long row_count, long long stratum_count):
    """Return one row index from each of `stratum_count` equal ranges of rows, by a golden-ratio sequence."""
    result = np.empty(stratum_count, np.intp)
    cdef Py_ssize_t[::1] indices = result
    cdef long long j, end
    cdef long long start = 0
    cdef double phase
    for j in range(stratum_count):
        end = (j + 1) * row_count // stratum_count
        phase = j * j * 0.6180339887498949
        indices[j] = start + <long long>((phase - <long long>phase) * (end - start))
        start = end
    return result


def is_all_within(matrix, double limit):
    """Return whether no entry of `matrix` is NaN or above `limit` in magnitude, in one pass in memory order."""
    if matrix.flags.c_contiguous:
        matrix = matrix.reshape(1, -1)
    cdef const double[:, :] values = matrix if matrix.strides[1] == 8 and matrix.shape[1] > 1 else matrix.T
    cdef Py_ssize_t i, j
    cdef Py_ssize_t violation_count = 0
    cdef bint is_contiguous = values.strides[1] == 8
    cdef const double* row
    if values.shape[1] == 0:
        return True
    with nogil:
        for i in range(values.shape[0]):
            row = &values[i, 0]
            if is_contiguous:
                for j in range(values.shape[1]):
                    violation_count += not fabs(row[j]) <= limit
            else:
                for j in range(values.shape[1]):
                    violation_count += not fabs(values[i, j]) <= limit
    return violation_count == 0


def compute_medians_and_spreads(const double[:, ::1] sorted_columns):
    """Return robust statistics of each `sorted_columns[j]`.

    They are the medians, the MADs scaled to estimate a normal sd, whether a quartile equals the median, and a list of
    the indices j whose MAD is only rounding error.
    """
    cdef Py_ssize_t j, left, right
    cdef Py_ssize_t column_count = sorted_columns.shape[0]
    cdef Py_ssize_t last = sorted_columns.shape[1] - 1
    result = np.empty((2, column_count))
    is_discrete = np.empty(column_count, bool)
    tied_indices = []
    cdef double[:, ::1] out = result
    cdef const double* x
    cdef double median, deviation
    for j in range(column_count):
        x = &sorted_columns[j, 0]
        median = x[last // 2]
        left = last // 2 - 1
        right = last // 2 + 1
        deviation = 0
        # Merge the absolute deviations on the two sides of the median in increasing order, up to their median.
        for _ in range(last - last // 2):
            if right > last or (left >= 0 and median - x[left] < x[right] - median):
                deviation = median - x[left]
                left -= 1
            else:
                deviation = x[right] - median
                right += 1
        out[0, j] = median if fabs(median) >= MIN_MAGNITUDE else 0
        out[1, j] = max(1.48 * deviation, MIN_MAGNITUDE)
        is_discrete[j] = x[last // 4] == median or median == x[last - last // 4]
        if 1.48 * deviation <= 1e-14 * fabs(median):
            tied_indices.append(j)
    return result[0], result[1], is_discrete, tied_indices


def standardize(const double[:, :] X, const double[::1] center, const double[::1] spread, double[:, ::1] out):
    """Write the transpose of `(X - center) / spread` to the last rows of `out`, and ones to any preceding rows.

    Return the upper triangle of the Gram matrix, and the largest magnitude written, limited to the range from
    DOWNWEIGHTING_THRESHOLD to MAX_MAGNITUDE.
    """
    cdef Py_ssize_t i, j, tile, block_size, padded_size
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t row_count = X.shape[0]
    cdef Py_ssize_t p = out.shape[0]
    cdef Py_ssize_t intercept_count = p - X.shape[1]
    gram = np.zeros((p, p))
    cdef double[:, ::1] gram_view = gram
    cdef size_t[::1] column_addresses = get_column_addresses(out)
    cdef double row_maxima[BLOCK]
    cdef double* row_weights = row_maxima  # computed in place
    cdef double column_center, inverse_spread
    cdef double max_magnitude = 0
    cdef double* column
    with nogil:
        while start < row_count:
            block_size = min(<Py_ssize_t>BLOCK, row_count - start)
            padded_size = (block_size + PAD - 1) // PAD * PAD
            fill(row_maxima, DOWNWEIGHTING_THRESHOLD, padded_size)
            # Transpose PAD rows at a time, so that X is read in memory order.
            for tile in range((block_size + PAD - 1) // PAD):
                for j in range(intercept_count, p):
                    column = &out[j, start]
                    for i in range(tile * PAD, min(tile * PAD + PAD, block_size)):
                        column[i] = X[start + i, j - intercept_count]
            for j in range(p):
                column = &out[j, start]
                column_addresses[j] = <size_t>column
                if start + block_size == row_count:
                    fill(column + block_size, 0, out.shape[1] - row_count)
                if j < intercept_count:
                    fill(column, 1, block_size)
                    continue
                column_center = center[j - intercept_count]
                inverse_spread = 1 / spread[j - intercept_count]
                for i in range(padded_size):
                    column[i] = (
                        clip((column[i] - column_center) * inverse_spread, MAX_MAGNITUDE) if i < block_size else 0.0
                    )
                    row_maxima[i] = at_least(row_maxima[i], fabs(column[i]))
            for i in range(padded_size):
                max_magnitude = at_least(max_magnitude, row_maxima[i])
            for i in range(padded_size):
                row_weights[i] = DOWNWEIGHTING_THRESHOLD * DOWNWEIGHTING_THRESHOLD / (row_maxima[i] * row_maxima[i])
            add_gram(&gram_view[0, 0], row_weights, <const double**>&column_addresses[0], p, padded_size)
            start += block_size
    return gram, max_magnitude


def multiply_lower_triangular(double[:, ::1] design, const double[:, ::1] lower):
    """Overwrite `design` with `lower @ design`, where `lower` is lower triangular."""
    cdef size_t[::1] column_addresses = get_column_addresses(design)
    cdef const double** columns = <const double**>&column_addresses[0]
    cdef Py_ssize_t j, block_size
    cdef Py_ssize_t start = 0
    cdef double[4] zeros = [0, 0, 0, 0]
    with nogil:
        while start < design.shape[1]:
            block_size = min(<Py_ssize_t>BLOCK, design.shape[1] - start)
            j = design.shape[0]
            while j >= 4:
                j -= 4
                combine_four(
                    &design[j, start], design.shape[1], zeros, &lower[j, 0], lower.shape[1], columns, start, j + 4,
                    block_size,
                )
            for j in range(j - 1, -1, -1):
                combine(&design[j, start], 0, &lower[j, 0], columns, start, j + 1, block_size)
            start += block_size


def compute_squared_row_norms(const double[:, ::1] design):
    """Return the squared Euclidean norm of each data row `design[:, i]`."""
    result = np.zeros(design.shape[1])
    cdef double[::1] out = result
    cdef Py_ssize_t i, j, block_size
    cdef Py_ssize_t start = 0
    cdef double* totals
    cdef const double* column
    with nogil:
        while start < design.shape[1]:
            block_size = min(<Py_ssize_t>BLOCK, design.shape[1] - start)
            totals = &out[start]
            for j in range(design.shape[0]):
                column = &design[j, start]
                for i in range(block_size):
                    totals[i] += column[i] * column[i]
            start += block_size
    return result
