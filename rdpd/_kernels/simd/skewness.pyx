"""Projection pursuit for a cluster of outlying rows in X.

With many columns, nearly every random subsample contains a row of such a cluster, and whitening masks it from
distance-based detection. It still makes one projection skewed, and it inflates the variance of the unwhitened columns
along that projection.
"""

from libc.math cimport sqrt
from scipy.linalg.cython_lapack cimport dsyev

from rdpd._kernels.interfaces cimport BLOCK, PAD
from rdpd._kernels.simd.sums cimport add_dots, add_gram, combine, dot, fill, multiply, compute_sum
from rdpd._kernels.simd.vecmath cimport at_least, at_most, clip

import numpy as np

from rdpd._kernels.interfaces import allocate_aligned

cdef double MAX_SCORE = 3.0  # projections are clipped at this many sds, so that single rows do not dominate
cdef double MIN_SKEWNESS = 0.55  # an outlying cluster of 5% to 35% of the rows exceeds this
cdef enum:
    ITERATIONS_PER_SUBSPACE = 3
    MAX_PROJECTIONS = 9  # one per subspace; their dimension triples, and a design has at most 2,000 columns


cdef class SkewnessSearch:
    """A search for skewed projections of `row_count` data rows.

    `table` has one padded row per standardized but unwhitened column. It is overwritten.
    """

    cdef double[:, ::1] components  # whitened principal components, in order of decreasing variance
    cdef size_t[::1] column_addresses
    cdef double[::1] direction
    cdef Py_ssize_t row_count, padded_size, rank

    def __init__(self, double[:, ::1] table, Py_ssize_t row_count):
        cdef int column_count = table.shape[0]
        cdef int workspace_size = 8 * column_count
        cdef int info = 0
        cdef Py_ssize_t i, j
        cdef Py_ssize_t start = 0
        self.row_count = row_count
        self.padded_size = (row_count + PAD - 1) // PAD * PAD
        self.components = allocate_aligned(column_count, table.shape[1])
        self.column_addresses = np.empty(column_count, np.uintp)
        self.direction = np.empty(column_count)
        cdef const double** columns = <const double**>&self.column_addresses[0]
        cdef double[:, ::1] axes = np.zeros((column_count, column_count))  # the Gram matrix, then its eigenvectors
        cdef double[::1] eigenvalues = np.empty(column_count)
        cdef double[::1] workspace = np.empty(workspace_size)
        cdef double* ones = &self.components[0, 0]
        cdef double mean
        fill(ones, 1, self.padded_size)
        for j in range(column_count):
            fill(&table[j, 0] + row_count, 0, self.padded_size - row_count)
            for i in range(row_count):
                table[j, i] = clip(table[j, i], 1e3)
            mean = compute_sum(&table[j, 0], self.padded_size) / row_count
            for i in range(row_count):
                table[j, i] -= mean
        while start < self.padded_size:
            self.set_column_addresses(table, start)
            add_gram(&axes[0, 0], ones, columns, column_count, min(self.padded_size - start, BLOCK))
            start += BLOCK
        dsyev(
            b"V", b"L", &column_count, &axes[0, 0], &column_count, &eigenvalues[0], &workspace[0], &workspace_size,
            &info,
        )
        self.set_column_addresses(table, 0)
        for j in range(column_count - 1, -1, -1):
            if info != 0 or not eigenvalues[j] > 1e-10 * eigenvalues[column_count - 1]:
                break
            for i in range(column_count):
                axes[j, i] *= sqrt(row_count / eigenvalues[j])
            combine(&self.components[self.rank, 0], 0, &axes[j, 0], columns, 0, column_count, self.padded_size)
            self.rank += 1
        self.set_column_addresses(self.components, 0)

    cdef void set_column_addresses(self, double[:, ::1] table, Py_ssize_t start) noexcept:
        cdef Py_ssize_t j
        for j in range(table.shape[0]):
            self.column_addresses[j] = <size_t>&table[j, start]

    cdef void update_projection(self, double* projection, double* weights, Py_ssize_t dimension) noexcept nogil:
        """Run one power iteration in the leading `dimension` components.

        Write to `projection` the scores along the weighted sum of the rows, and update `weights` from them.
        """
        cdef const double** columns = <const double**>&self.column_addresses[0]
        cdef double squared_norm = 1e-300
        cdef Py_ssize_t i
        fill(&self.direction[0], 0, dimension)
        add_dots(&self.direction[0], weights, columns, dimension, self.padded_size)
        for i in range(dimension):
            squared_norm += self.direction[i] * self.direction[i]
        for i in range(dimension):
            self.direction[i] /= sqrt(squared_norm)
        combine(projection, 0, &self.direction[0], columns, 0, dimension, self.padded_size)
        for i in range(self.padded_size):
            projection[i] = clip(projection[i], MAX_SCORE)
            weights[i] = at_least(projection[i], 0.0) * projection[i]

    cdef void initialize_weights(self, double* weights, Py_ssize_t dimension) noexcept nogil:
        """Set `weights` to the rows' clipped squared norms in the leading `dimension` components."""
        cdef Py_ssize_t i, j
        fill(weights, 0, self.padded_size)
        for j in range(dimension):
            for i in range(self.padded_size):
                weights[i] += self.components[j, i] * self.components[j, i]
        for i in range(self.padded_size):
            weights[i] = at_most(weights[i], MAX_SCORE * MAX_SCORE + 2 * dimension)

    def find_projections(self):
        """Return the projections in which a cluster has the highest values, with shape (projections, padded rows).

        Skewness has many local maxima in the full space, so power iteration runs in growing subspaces of the leading
        components. Each subspace refines the existing projections, and adds one toward its rows of large norm.
        """
        result = allocate_aligned(MAX_PROJECTIONS + 1, self.components.shape[1])
        cdef double[:, ::1] projections = result
        cdef double* weights = &projections[MAX_PROJECTIONS, 0]
        cdef Py_ssize_t j
        cdef Py_ssize_t projection_count = 0
        cdef Py_ssize_t dimension = 0
        with nogil:
            while dimension < self.rank:
                dimension = min(max(3 * dimension, 1), self.rank)
                projection_count += 1
                for j in range(projection_count):
                    if j < projection_count - 1:
                        multiply(weights, &projections[j, 0], &projections[j, 0], self.padded_size)
                    else:
                        self.initialize_weights(weights, dimension)
                    for _ in range(ITERATIONS_PER_SUBSPACE if dimension > 1 else 1):
                        self.update_projection(&projections[j, 0], weights, dimension)
        selected_indices = []
        for j in range(projection_count):
            multiply(weights, &projections[j, 0], &projections[j, 0], self.padded_size)
            if dot(weights, &projections[j, 0], self.padded_size) > MIN_SKEWNESS * self.row_count:
                selected_indices.append(j)
        return result[selected_indices]
