"""The exact asymmetric Laplace log likelihood of a linear model, from only the rows whose residual can change sign."""

from libc.math cimport exp, sqrt
from libc.string cimport memcpy

from rdpd._kernels.interfaces cimport BLOCK, PAD, Density, allocate, release
from rdpd._kernels.simd.sums cimport add_dots, add_gram, combine, combine_four, dot, fill
from rdpd._kernels.simd.vecmath cimport at_least

import numpy as np

cdef enum:
    TILE_SIZE = 64  # points that share one read of a block of rows


def compute_weighted_gram(const double[:, :] columns, const double[::1] weights):
    """Return `(columns * weights) @ columns.T`. Each `columns[j]` must be contiguous, but needs no padding."""
    cdef Py_ssize_t j, k, block_size, padded_size
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t p = columns.shape[0]
    cdef Py_ssize_t row_count = weights.shape[0]
    if columns.shape[1] != row_count or (row_count > 1 and columns.strides[1] != 8):
        raise ValueError(
            f"The last axis of columns must be contiguous and have length len(weights) = {row_count}; "
            f"got length {columns.shape[1]} and a stride of {columns.strides[1]} bytes."
        )
    result = np.zeros((p, p))
    cdef double[:, ::1] out = result
    cdef double* workspace = allocate((p + 1) * (BLOCK + 1))
    # Padded copies of one block of each column, followed by that of the weights.
    cdef const double** copies = <const double**>(workspace + (p + 1) * BLOCK)
    with nogil:
        while start < row_count:
            block_size = min(<Py_ssize_t>BLOCK, row_count - start)
            padded_size = (block_size + PAD - 1) // PAD * PAD
            for j in range(p + 1):
                copies[j] = workspace + j * BLOCK
                memcpy(
                    workspace + j * BLOCK, &columns[j, start] if j < p else &weights[start], sizeof(double) * block_size
                )
                fill(workspace + j * BLOCK + block_size, 0, padded_size - block_size)
            add_gram(&out[0, 0], copies[p], copies, p, padded_size)
            start += block_size
        for j in range(p):
            for k in range(j):
                out[j, k] = out[k, j]
    release(workspace)
    return result


cdef class CollapsedLikelihood(Density):
    """The log density `constant - observation_count * u - exp(-u) * loss(step)` at points (step, u), where

        loss(step) = base_loss - negative_gradient @ step + sum(weights * max(0, step @ columns - margins)).

    A row's loss is linear in the step until its residual changes sign. Rows are sorted by `crossing_distances`, the
    norm of the shortest step that changes that sign. `typical_step_norm` is used only to estimate `cost`.
    """

    cdef const double[:, ::1] columns
    cdef const double[::1] margins, weights, crossing_distances, negative_gradient
    cdef size_t[::1] column_addresses
    cdef double base_loss, observation_count, constant
    cdef Py_ssize_t workspace_stride  # doubles per point: one block of rows, followed by p column pointers

    def __init__(
        self, columns, margins, weights, crossing_distances, negative_gradient, double base_loss,
        double observation_count, double constant, double typical_step_norm,
    ):
        self.columns = columns
        self.margins = margins
        self.weights = weights
        self.crossing_distances = crossing_distances
        self.negative_gradient = negative_gradient
        self.base_loss = base_loss
        self.observation_count = observation_count
        self.constant = constant
        cdef Py_ssize_t j
        cdef Py_ssize_t p = self.columns.shape[0]
        cdef Py_ssize_t padded_size = (len(crossing_distances) + PAD - 1) // PAD * PAD
        if min(self.columns.shape[1], len(margins), len(weights)) < padded_size:
            raise ValueError(
                f"columns, margins and weights must be padded to length {padded_size}; "
                f"got {self.columns.shape[1]}, {len(margins)} and {len(weights)}."
            )
        if len(negative_gradient) != p:
            raise ValueError(f"negative_gradient must have length len(columns) = {p}; got {len(negative_gradient)}.")
        self.column_addresses = np.empty(p, np.uintp)
        for j in range(p):
            self.column_addresses[j] = <size_t>&self.columns[j, 0]
        self.workspace_stride = BLOCK + (p + PAD - 1) // PAD * PAD
        self.dimension = p + 1
        self.cost_ns = 40 + self.count_active_rows(typical_step_norm) * (0.15 + 0.035 * p)

    cdef Py_ssize_t count_active_rows(self, double step_norm) noexcept nogil:
        """Return the number of rows with a crossing distance of at most `step_norm`, rounded up to the padding."""
        cdef Py_ssize_t middle
        cdef Py_ssize_t low = 0
        cdef Py_ssize_t high = (self.crossing_distances.shape[0] + PAD - 1) // PAD
        while low < high:
            middle = (low + high) // 2
            if self.crossing_distances[middle * PAD] > step_norm:
                high = middle
            else:
                low = middle + 1
        return low * PAD

    cdef double compute_hinge_loss(
        self, double* workspace, Py_ssize_t start, Py_ssize_t block_size, double* gradient
    ) noexcept nogil:
        """Return the nonlinear term of the loss over one block, and add its gradient to `gradient` unless that is NULL.

        On entry, `workspace` holds `step @ columns` for the block. It is overwritten.
        """
        cdef const double** block_columns = <const double**>(workspace + BLOCK)
        cdef const double* margins = &self.margins[start]
        cdef const double* weights = &self.weights[start]
        cdef Py_ssize_t i
        cdef Py_ssize_t p = self.dimension - 1
        for i in range(block_size):
            workspace[i] = at_least(workspace[i] - margins[i], 0.0)
        cdef double total = dot(workspace, weights, block_size)
        if gradient != NULL:
            for i in range(block_size):
                workspace[i] = weights[i] * (workspace[i] > 0)  # A product keeps the loop branch-free.
            for i in range(p):
                block_columns[i] = &self.columns[i, start]
            add_dots(gradient, workspace, block_columns, p, block_size)
        return total

    cdef void add_hinge_losses(
        self, const double* points, Py_ssize_t point_count, Py_ssize_t start, Py_ssize_t block_size, double* workspace,
        double* losses, double* loss_gradients,
    ) noexcept nogil:
        """Add one block's nonlinear terms for up to four `points` to `losses` and, unless NULL, `loss_gradients`."""
        cdef const double** columns = <const double**>&self.column_addresses[0]
        cdef Py_ssize_t k
        cdef Py_ssize_t p = self.dimension - 1
        cdef Py_ssize_t stride = self.workspace_stride
        cdef double[4] zeros = [0, 0, 0, 0]
        if point_count == 4:
            combine_four(workspace, stride, zeros, points, p + 1, columns, start, p, block_size)
        for k in range(point_count):
            if point_count < 4:
                combine(workspace + k * stride, 0, points + k * (p + 1), columns, start, p, block_size)
            losses[k] += self.compute_hinge_loss(
                workspace + k * stride, start, block_size, NULL if loss_gradients == NULL else loss_gradients + k * p
            )

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t j, k, group, tile_size, row_start, max_row_count
        cdef Py_ssize_t tile_start = 0
        cdef Py_ssize_t d = self.dimension
        cdef Py_ssize_t p = d - 1
        cdef Py_ssize_t row_counts[TILE_SIZE]  # active rows of each group of four points
        cdef double losses[TILE_SIZE]
        cdef double squared_norm, precision
        cdef const double* x
        cdef double* workspace = allocate(4 * self.workspace_stride + min(point_count, <Py_ssize_t>TILE_SIZE) * p)
        cdef double* loss_gradients = workspace + 4 * self.workspace_stride
        while tile_start < point_count:
            tile_size = min(point_count - tile_start, <Py_ssize_t>TILE_SIZE)
            max_row_count = 0
            for k in range(tile_size):
                x = points + (tile_start + k) * d
                squared_norm = 0
                losses[k] = self.base_loss
                for j in range(p):
                    squared_norm += x[j] * x[j]
                    losses[k] -= self.negative_gradient[j] * x[j]
                    loss_gradients[k * p + j] = -self.negative_gradient[j]
                group = k // 4
                row_counts[group] = max(self.count_active_rows(sqrt(squared_norm)), row_counts[group] if k % 4 else 0)
                max_row_count = max(max_row_count, row_counts[group])
            row_start = 0
            while row_start < max_row_count:
                for group in range((tile_size + 3) // 4):
                    if row_start < row_counts[group]:
                        self.add_hinge_losses(
                            points + (tile_start + 4 * group) * d, min(tile_size - 4 * group, 4), row_start,
                            min(row_counts[group] - row_start, <Py_ssize_t>BLOCK), workspace, losses + 4 * group,
                            NULL if gradients == NULL else loss_gradients + 4 * group * p,
                        )
                row_start += BLOCK
            for k in range(tile_size):
                x = points + (tile_start + k) * d
                precision = exp(-x[p])
                values[tile_start + k] += self.constant - self.observation_count * x[p] - precision * losses[k]
                if gradients != NULL:
                    for j in range(p):
                        gradients[(tile_start + k) * d + j] -= precision * loss_gradients[k * p + j]
                    gradients[(tile_start + k) * d + p] += precision * losses[k] - self.observation_count
            tile_start += tile_size
        release(workspace)
        return 0
