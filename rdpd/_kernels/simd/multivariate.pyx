"""The multivariate normal family."""

from rdpd._kernels.interfaces cimport BLOCK, Block, Family
from rdpd._kernels.simd.special cimport LOG_2PI
from rdpd._kernels.simd.sums cimport fill
from rdpd._kernels.simd.vecmath cimport clip, exp, log1p


cdef class MultivariateNormal(Family):
    """The family in which z = L (y - mean) is standard normal, for a lower triangular L.

    The linear predictors are the mean, -log(diag(L)), and the strict lower triangle of L in row-major order.
    `compute_log_density` reads only the first row of each.
    """

    cdef Py_ssize_t response_count

    def __init__(self, double alpha, Py_ssize_t response_count):
        self.alpha = alpha
        self.response_count = response_count
        self.location_predictor_count = response_count
        self.linear_predictor_count = response_count * (response_count + 3) // 2
        self.scratch_buffer_count = response_count + 1

    cdef double compute_log_peak(self, Block* block, Py_ssize_t row_index) noexcept nogil:
        """Return the log density at the mean for row `row_index`."""
        cdef double total = -0.5 * self.response_count * LOG_2PI
        cdef Py_ssize_t j
        for j in range(self.response_count):
            total -= block.eta[(self.response_count + j) * BLOCK + row_index]
        return total

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef Py_ssize_t m = self.response_count
        cdef Py_ssize_t i, j, k, predictor_index, row_count = block.row_count
        cdef double* z = block.scratch + m * BLOCK
        cdef double* out = block.log_density
        cdef double* score = block.score
        cdef double* centered
        cdef double mean, diagonal, off_diagonal
        fill(out, self.compute_log_peak(block, 0), row_count)
        for j in range(m):
            centered = block.scratch + j * BLOCK
            mean = block.eta[j * BLOCK]
            diagonal = exp(clip(-block.eta[(m + j) * BLOCK], 100.0))
            for i in range(row_count):
                centered[i] = block.y[j * block.y_stride + i] - mean
                z[i] = diagonal * centered[i]
            predictor_index = 2 * m + j * (j - 1) // 2  # of L[j, 0]
            for k in range(j):
                off_diagonal = block.eta[(predictor_index + k) * BLOCK]
                for i in range(row_count):
                    z[i] += off_diagonal * block.scratch[k * BLOCK + i]
            for i in range(row_count):
                out[i] -= 0.5 * z[i] * z[i]
            if not block.requires_score:
                continue
            for i in range(row_count):
                score[j * BLOCK + i] = diagonal * z[i]
                score[(m + j) * BLOCK + i] = diagonal * z[i] * centered[i] - 1
            for k in range(j):
                off_diagonal = block.eta[(predictor_index + k) * BLOCK]
                for i in range(row_count):
                    score[k * BLOCK + i] += off_diagonal * z[i]
                for i in range(row_count):
                    score[(predictor_index + k) * BLOCK + i] = -z[i] * block.scratch[k * BLOCK + i]
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef Py_ssize_t i, k, m = self.response_count
        for i in range(block.row_count):
            block.integral[i] = exp(self.alpha * self.compute_log_peak(block, i) - 0.5 * m * log1p(self.alpha))
            if block.requires_score:
                for k in range(self.linear_predictor_count):
                    block.integral_score[k * BLOCK + i] = -self.alpha * block.integral[i] if m <= k < 2 * m else 0.0
        return 0
