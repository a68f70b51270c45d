"""A cubic polynomial as a log density, vectorized across points."""

from rdpd._kernels.interfaces cimport PAD, Density, allocate, release
from rdpd._kernels.simd.sums cimport combine_four, fill

import numpy as np

cdef enum:
    TILE_SIZE = 128  # points per tile


cdef inline void add_elementwise_product(
    double* out, const double* a, const double* b, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        out[i] += a[i] * b[i]


cdef inline double get_symmetry_divisor(Py_ssize_t i, Py_ssize_t j, Py_ssize_t k) noexcept nogil:
    """Return 6 divided by the number of distinct permutations of the indices `i <= j <= k`."""
    if i == k:
        return 6
    if i == j or j == k:
        return 2
    return 1


cdef class Cubic(Density):
    """The log density `slope @ x - x @ precision @ x / 2 + third_derivatives[x, x, x] / 6`.

    It is evaluated as a sum of quadratics over i <= j <= k. The first axis of `third_derivatives` may be shorter than
    the dimension; entries whose three indices are all beyond its length are 0.
    """

    # Coefficients by slice. Slice 0 holds the terms of degree 1 and 2, and slice i + 1 the quadratic that multiplies
    # x[i]. Each slice is padded with three rows of zeros for `combine_four`.
    cdef double[:, ::1] linear
    cdef double[:, :, ::1] quadratic  # upper triangular

    def __init__(self, const double[:] slope, const double[:, :] precision, const double[:, :, :] third_derivatives):
        cdef Py_ssize_t i, j, k
        cdef Py_ssize_t d = precision.shape[0]
        cdef Py_ssize_t slice_count = third_derivatives.shape[0]
        self.dimension = d
        self.cost_ns = 0.02 * d * d * (slice_count + 5)
        self.linear = np.zeros((1 + slice_count, d + 3))
        self.quadratic = np.zeros((1 + slice_count, d + 3, d))
        for i in range(d):
            self.linear[0, i] = slope[i]
            for j in range(i, d):
                self.quadratic[0, i, j] = -precision[i, j] * (0.5 if i == j else 1.0)
                if i < slice_count:
                    for k in range(j, d):
                        self.quadratic[1 + i, j, k] = third_derivatives[i, j, k] / get_symmetry_divisor(i, j, k)

    cdef void accumulate_slice(
        self, Py_ssize_t slice_index, const double** x, const double* factor, Py_ssize_t padded_size, double* values,
        double* gradients,
    ) noexcept nogil:
        """Add `factor` times one slice's quadratic in the coordinates `x` to `values`, for one tile of points.

        `values` is followed by six rows of workspace. Unless NULL, `gradients` has one row per coordinate.
        """
        cdef double* outer_sum = values + TILE_SIZE
        cdef double* scaled_x = values + 2 * TILE_SIZE
        cdef double* inner_sums = values + 3 * TILE_SIZE
        cdef Py_ssize_t i, j, k
        cdef Py_ssize_t d = self.dimension
        cdef Py_ssize_t start = max(slice_index - 1, 0)
        fill(outer_sum, 0, padded_size)
        while start < d:
            combine_four(
                inner_sums, TILE_SIZE, &self.linear[slice_index, start], &self.quadratic[slice_index, start, start], d,
                x + start, 0, d - start, padded_size,
            )
            for j in range(start, min(start + 4, d)):
                add_elementwise_product(outer_sum, x[j], inner_sums + (j - start) * TILE_SIZE, padded_size)
                if gradients == NULL:
                    continue
                add_elementwise_product(
                    gradients + j * TILE_SIZE, factor, inner_sums + (j - start) * TILE_SIZE, padded_size
                )
                for i in range(padded_size):
                    scaled_x[i] = factor[i] * x[j][i]
                for k in range(j, d):
                    for i in range(padded_size):
                        gradients[k * TILE_SIZE + i] += self.quadratic[slice_index, j, k] * scaled_x[i]
            start += 4
        add_elementwise_product(values, factor, outer_sum, padded_size)
        if gradients != NULL and slice_index > 0:
            for i in range(padded_size):
                gradients[(slice_index - 1) * TILE_SIZE + i] += outer_sum[i]

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t i, j, tile_size, padded_size
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t d = self.dimension
        cdef double* tile_values = allocate((8 + 2 * d) * TILE_SIZE + d)
        cdef double* ones = tile_values + 7 * TILE_SIZE
        cdef double* columns = ones + TILE_SIZE
        cdef double* tile_gradients = columns + d * TILE_SIZE
        cdef const double** x = <const double**>(tile_gradients + d * TILE_SIZE)
        fill(ones, 1, TILE_SIZE)
        while start < point_count:
            tile_size = min(point_count - start, <Py_ssize_t>TILE_SIZE)
            padded_size = (tile_size + PAD - 1) // PAD * PAD
            for j in range(d):
                x[j] = columns + j * TILE_SIZE
                for i in range(tile_size):
                    columns[j * TILE_SIZE + i] = points[(start + i) * d + j]
                fill(columns + j * TILE_SIZE + tile_size, 0, padded_size - tile_size)
            if gradients != NULL:
                fill(tile_gradients, 0, d * TILE_SIZE)
            fill(tile_values, 0, padded_size)
            for j in range(self.quadratic.shape[0]):
                self.accumulate_slice(
                    j, x, x[j - 1] if j else ones, padded_size, tile_values,
                    NULL if gradients == NULL else tile_gradients,
                )
            for i in range(tile_size):
                values[start + i] += tile_values[i]
                if gradients != NULL:
                    for j in range(d):
                        gradients[(start + i) * d + j] += tile_gradients[j * TILE_SIZE + i]
            start += tile_size
        release(tile_values)
        return 0
