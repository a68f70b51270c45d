"""The regression S-estimator with Tukey's bisquare loss, which minimizes a robust scale of the residuals."""

from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from scipy.linalg.cython_lapack cimport dposv

from rdpd._kernels.interfaces cimport BLOCK
from rdpd._kernels.simd.sums cimport add_gram, combine, dot, fill, multiply
from rdpd._kernels.simd.vecmath cimport at_most

import numpy as np

cdef double TUNING_CONSTANT = 1.547645  # gives a breakdown point of 1/2, and consistency for the sd of a normal


cdef class SEstimateSearch:
    """A search for the S-estimate by subsampling and iteratively reweighted least squares.

    `table` has one padded row per whitened column, followed by one for y. `weights` have mean 1 over the first
    `row_count` entries, and are 0 in the padding. `rank` is the total weight that can always be fitted exactly.
    `min_scale` is a lower bound on the scale.
    """

    cdef const double[:, ::1] table
    cdef const double[::1] weights
    cdef size_t[::1] column_addresses, block_addresses
    cdef double[::1] residuals, row_workspace, column_workspace
    cdef double[:, ::1] matrix_workspace
    cdef Py_ssize_t[::1] row_permutation, pivots
    cdef Py_ssize_t row_count, padded_size, p
    cdef double rank, target_loss, min_scale
    cdef uint64_t random_state

    def __init__(self, table, weights, Py_ssize_t row_count, double rank, double min_scale):
        cdef Py_ssize_t j
        self.table = table
        self.weights = weights
        self.row_count = row_count
        self.rank = rank
        self.min_scale = min_scale
        self.p = self.table.shape[0] - 1
        self.padded_size = self.table.shape[1]
        self.column_addresses, self.block_addresses = np.empty((2, self.p + 1), np.uintp)
        for j in range(self.p + 1):
            self.column_addresses[j] = <size_t>&self.table[j, 0]
        self.residuals, self.row_workspace = np.empty((2, self.padded_size))
        self.column_workspace = np.empty(self.p + 1)
        self.matrix_workspace = np.empty((self.p + 1, self.p + 1))
        self.row_permutation = np.arange(row_count)
        self.pivots = np.empty(self.p, np.intp)
        # Half of the total weight may be outliers, after excluding the rows that can always be fitted exactly.
        self.target_loss = 0.5 * np.add.reduce(weights) * max(1 - rank / row_count, 0.5 / row_count)

    cdef void update_residuals(self, const double* coefficients) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.p):
            self.column_workspace[j] = -coefficients[j]
        self.column_workspace[self.p] = 1
        combine(
            &self.residuals[0], 0, &self.column_workspace[0], <const double**>&self.column_addresses[0], 0, self.p + 1,
            self.padded_size,
        )

    cdef double compute_relative_loss(self, double scale) noexcept nogil:
        """Return the loss of `residuals` divided by `target_loss`. It is below 1 if their scale is below `scale`."""
        cdef double u
        cdef double factor = 1 / (TUNING_CONSTANT * scale)
        cdef Py_ssize_t i
        for i in range(self.padded_size):
            u = at_most(fabs(self.residuals[i] * factor), 1.0)
            u *= u
            self.row_workspace[i] = u * (3 - u * (3 - u))
        return dot(&self.row_workspace[0], &self.weights[0], self.padded_size) / self.target_loss

    cdef double solve_scale(self, double initial_scale, double tolerance) noexcept nogil:
        """Return the scale at which the relative loss is 1, by geometric bracketing and then false position."""
        cdef double scale, excess
        cdef double low = initial_scale
        cdef double high = initial_scale
        cdef double low_excess = self.compute_relative_loss(initial_scale) - 1
        cdef double high_excess = low_excess
        cdef double factor = 1.2
        while high_excess > 0 and high < 1e290:
            low = high
            low_excess = high_excess
            high *= factor
            factor = at_most(factor * factor, 1e8)
            high_excess = self.compute_relative_loss(high) - 1
        while low_excess <= 0:
            if low <= self.min_scale:
                return self.min_scale
            high = low
            high_excess = low_excess
            low = max(low / factor, self.min_scale)
            factor = at_most(factor * factor, 1e8)
            low_excess = self.compute_relative_loss(low) - 1
        for _ in range(100):
            if high > 2 * low:
                scale = sqrt(low) * sqrt(high)
            else:
                scale = low + (high - low) * low_excess / (low_excess - high_excess)
            excess = self.compute_relative_loss(scale) - 1
            if fabs(excess) < tolerance and high <= 2 * low:
                break
            if excess > 0:
                low = scale
                low_excess = excess
            else:
                high = scale
                high_excess = excess
        return scale

    cdef void solve_least_squares(self, double* coefficients, const double* weights) noexcept nogil:
        """Update `coefficients` and their `residuals` to the least-squares fit with `weights`.

        A small ridge on the step leaves unidentified directions unchanged.
        """
        cdef int info
        cdef int one = 1
        cdef int p = self.p
        cdef int stride = self.p + 1
        cdef Py_ssize_t j
        cdef Py_ssize_t start = 0
        cdef double trace = 1e-300
        fill(&self.matrix_workspace[0, 0], 0, stride * stride)
        while start < self.padded_size:
            for j in range(p):
                self.block_addresses[j] = <size_t>&self.table[j, start]
            self.block_addresses[p] = <size_t>&self.residuals[start]
            add_gram(
                &self.matrix_workspace[0, 0], weights + start, <const double**>&self.block_addresses[0], stride,
                min(<Py_ssize_t>BLOCK, self.padded_size - start),
            )
            start += BLOCK
        for j in range(p):
            trace += at_most(self.matrix_workspace[j, j], self.padded_size)
        for j in range(p):
            self.matrix_workspace[j, j] += 1e-12 * (trace + self.matrix_workspace[j, j])
            self.column_workspace[j] = self.matrix_workspace[j, p]
        dposv(b"L", &p, &one, &self.matrix_workspace[0, 0], &stride, &self.column_workspace[0], &p, &info)
        if info == 0:
            for j in range(p):
                coefficients[j] += self.column_workspace[j]
        self.update_residuals(coefficients)

    cdef double refine_fit(self, double* coefficients, double scale, int max_iterations) noexcept nogil:
        """Update `coefficients` by reweighted least squares, which never increases `scale`. Return the new scale."""
        cdef double u, factor, previous_scale
        cdef Py_ssize_t i
        self.update_residuals(coefficients)
        for _ in range(max_iterations):
            factor = 1 / (TUNING_CONSTANT * scale)
            previous_scale = scale
            for i in range(self.padded_size):
                u = at_most(fabs(self.residuals[i] * factor), 1.0)
                self.row_workspace[i] = self.weights[i] * (1 - u * u) * (1 - u * u)
            self.solve_least_squares(coefficients, &self.row_workspace[0])
            scale = self.solve_scale(scale, 1e-3)
            if scale > 0.998 * previous_scale:
                break
        return scale

    cdef Py_ssize_t draw_index(self, Py_ssize_t limit) noexcept nogil:
        """Return a pseudo-random index below `limit`. The seed is fixed, so a fit depends only on the data."""
        self.random_state = self.random_state * 6364136223846793005ULL + 1442695040888963407ULL
        return <Py_ssize_t>(((self.random_state >> 32) * <uint64_t>limit) >> 32)

    cdef void fit_random_subsample(self, double* coefficients) noexcept nogil:
        """Write to `coefficients` the exact fit of up to p random rows, by Gaussian elimination.

        A row that is linearly dependent on the preceding ones is skipped (Koller and Stahel's nonsingular subsampling).
        """
        cdef Py_ssize_t i, j, k, pivot
        cdef Py_ssize_t rank = 0
        cdef Py_ssize_t p = self.p
        cdef double* row
        cdef const double* reduced_row
        cdef double factor, row_norm, coefficient
        for i in range(self.row_count):
            if rank == p:
                break
            k = i + self.draw_index(self.row_count - i)
            self.row_permutation[i], self.row_permutation[k] = self.row_permutation[k], self.row_permutation[i]
            row = &self.matrix_workspace[rank, 0]
            for j in range(p + 1):
                row[j] = self.table[j, self.row_permutation[i]]
            row_norm = 0
            for j in range(p):
                row_norm += fabs(row[j])
            for k in range(rank):
                factor = row[self.pivots[k]]
                reduced_row = &self.matrix_workspace[k, 0]
                for j in range(p + 1):
                    row[j] -= factor * reduced_row[j]
            pivot = 0
            for j in range(p):
                if fabs(row[j]) > fabs(row[pivot]):
                    pivot = j
            if fabs(row[pivot]) > 1e-8 * row_norm:
                factor = 1 / row[pivot]
                for j in range(p + 1):
                    row[j] *= factor
                self.pivots[rank] = pivot
                rank += 1
        fill(coefficients, 0, p)
        for k in range(rank - 1, -1, -1):
            coefficient = self.matrix_workspace[k, p]
            for j in range(p):
                coefficient -= self.matrix_workspace[k, j] * coefficients[j]
            coefficients[self.pivots[k]] = coefficient

    def compute_trimmed_spread(self, const double[::1] coefficients, double scale):
        """Return the sd of the residuals below `2.5 * scale`. Unlike the S-scale, it is not inflated by outliers."""
        cdef double sum_of_squares = 0
        cdef double total_weight = 0
        cdef Py_ssize_t i
        self.update_residuals(&coefficients[0])
        for i in range(self.row_count):
            if fabs(self.residuals[i]) < 2.5 * scale:
                sum_of_squares += self.weights[i] * self.residuals[i] * self.residuals[i]
                total_weight += self.weights[i]
        return sqrt(sum_of_squares / max(total_weight - self.rank, 1))

    def fit_least_squares(self):
        """Return the weighted least-squares coefficients, and the root mean square of their residuals."""
        result = np.zeros(self.p)
        cdef double[::1] coefficients = result
        self.update_residuals(&coefficients[0])
        self.solve_least_squares(&coefficients[0], &self.weights[0])
        multiply(&self.row_workspace[0], &self.residuals[0], &self.weights[0], self.padded_size)
        return result, sqrt(dot(&self.row_workspace[0], &self.residuals[0], self.padded_size) / self.row_count)

    def find_optima(
        self, const double[:, ::1] subset_weights, Py_ssize_t subsample_count, Py_ssize_t retained_count,
        double initial_scale,
    ):
        """Return the coefficients and the scales of the refined candidate fits.

        The candidates are the `retained_count` best exact fits of `subsample_count` random subsamples, followed by the
        least-squares fit for each row of `subset_weights`.
        """
        cdef Py_ssize_t j
        cdef Py_ssize_t worst_index = 0
        cdef Py_ssize_t candidate_count = retained_count + subset_weights.shape[0]
        coefficient_array = np.zeros((candidate_count + 1, self.p))
        scale_array = np.full(candidate_count, INFINITY)
        cdef double[:, ::1] coefficients = coefficient_array
        cdef double[::1] scales = scale_array
        cdef double* subsample_coefficients = &coefficients[candidate_count, 0]
        cdef double worst_scale
        cdef double best_scale = INFINITY
        with nogil:
            for _ in range(subsample_count):
                self.fit_random_subsample(subsample_coefficients)
                self.update_residuals(subsample_coefficients)
                worst_scale = scales[worst_index]
                if worst_scale == INFINITY or self.compute_relative_loss(worst_scale) < 1:
                    scales[worst_index] = self.solve_scale(
                        initial_scale if worst_scale == INFINITY else worst_scale, 2e-2
                    )
                    memcpy(&coefficients[worst_index, 0], subsample_coefficients, sizeof(double) * self.p)
                    for j in range(retained_count):
                        if scales[j] > scales[worst_index]:
                            worst_index = j
            for j in range(retained_count, candidate_count):
                self.update_residuals(&coefficients[j, 0])
                self.solve_least_squares(&coefficients[j, 0], &subset_weights[j - retained_count, 0])
                scales[j] = self.solve_scale(initial_scale, 2e-2)
            for j in range(candidate_count):
                if scales[j] < INFINITY:
                    scales[j] = self.refine_fit(&coefficients[j, 0], scales[j], 3)
                    best_scale = at_most(best_scale, scales[j])
            for j in range(candidate_count):
                if scales[j] < 1.1 * best_scale:
                    scales[j] = self.refine_fit(&coefficients[j, 0], scales[j], 20)
        return coefficient_array[:candidate_count], scale_array
