"""The alpha-likelihood: the sum over rows of q = expm1(alpha log f) / alpha - I / (1 + alpha).

f is a row's density at its response, and I is the integral of f^(1 + alpha).
"""

from libc.math cimport M_LOG2E, sqrt
from libc.string cimport memcpy
from scipy.linalg.cython_lapack cimport dpotrf, dtrtri

from rdpd._kernels.interfaces cimport BLOCK, GROUP, PAD, Block, Density, Family, Predictor, allocate, release
from rdpd._kernels.simd.sums cimport add_dots, add_products, combine_four, dot, fill, multiply, compute_sum
from rdpd._kernels.simd.vecmath cimport exp, expm1
from rdpd._kernels.simd.vector cimport WIDTH, ZERO, Vector, fast_exp2, sum_lanes

import numpy as np

cdef enum:
    UNBUFFERED_BLOCK = 2048  # rows per block when no per-row buffer is required
    MAX_TILE_POINTS = 64  # points that share one read of a block of rows
    MAX_STATE_SIZE = 1 << 18  # doubles of predictor state for all points of a tile
# Summing f^alpha instead of f^alpha - 1 multiplies the rounding error by 1 / alpha.
cdef double MIN_POWER_SUM_ALPHA = 0.01


cdef struct Workspace:
    Block block
    Py_ssize_t rows_per_block
    double* memory  # the allocation that contains all other buffers
    double* states
    double* predictor_workspace
    double* weighted_power  # weighted f^alpha; also used as scratch
    double* eta_gradient  # weighted dq / d(eta), a buffer for each linear predictor
    double* term_sums
    const double** jacobian  # by term, the address of the derivatives of eta


cdef class Objective(Density):
    """The weighted sum of q over the rows, as a log density of the predictor's parameters.

    `density_weights` multiply the first term of q and `integral_weights` the second. Both must be 0 in the padding.
    """

    cdef readonly Family family
    cdef readonly Predictor predictor
    cdef readonly Py_ssize_t padded_row_count  # rounded up to a multiple of PAD
    cdef const double[:, ::1] responses
    cdef const double[::1] density_weights
    cdef const double[::1] integral_weights
    cdef double[::1] block_weights  # the sum of `integral_weights` in each block
    cdef const unsigned char[::1] all_varying_flags  # a `Block.is_varying` that is true for every linear predictor
    cdef double alpha
    cdef double total_density_weight
    cdef double total_integral_weight
    cdef bint use_fused_kernel
    cdef bint is_integral_shared  # all rows have the same integral

    def __init__(
        self, Family family, Predictor predictor, Py_ssize_t row_count, responses, density_weights, integral_weights
    ):
        self.family = family
        self.predictor = predictor
        self.alpha = family.alpha
        self.responses = responses
        self.density_weights = density_weights
        self.integral_weights = integral_weights
        self.padded_row_count = (row_count + PAD - 1) // PAD * PAD
        cdef Py_ssize_t predictor_count = family.linear_predictor_count
        if predictor.linear_predictor_count != predictor_count:
            raise ValueError(
                f"predictor must have family.linear_predictor_count = {predictor_count} linear predictors; "
                f"got {predictor.linear_predictor_count}."
            )
        cdef Py_ssize_t min_length = min(
            self.responses.shape[1], self.density_weights.shape[0], self.integral_weights.shape[0]
        )
        if min_length < self.padded_row_count:
            raise ValueError(
                f"responses, density_weights and integral_weights must be padded to length {self.padded_row_count}; "
                f"got {min_length}."
            )
        self.dimension = predictor.dimension
        self.all_varying_flags = b"\1" * predictor_count
        row_cost_ns = 0.5 * predictor_count + 0.03 * predictor.term_count + predictor.row_cost_ns
        self.cost_ns = 30 + self.padded_row_count * row_cost_ns
        self.cost_ns += family.block_cost_ns * (1 + self.count_blocks())
        self.block_weights = np.empty(self.count_blocks())
        cdef Py_ssize_t block_index, block_row_count, k
        for block_index in range(self.count_blocks()):
            block_row_count = min(<Py_ssize_t>BLOCK, self.padded_row_count - block_index * BLOCK)
            self.block_weights[block_index] = compute_sum(&self.integral_weights[block_index * BLOCK], block_row_count)
            self.total_integral_weight += self.block_weights[block_index]
            self.total_density_weight += compute_sum(&self.density_weights[block_index * BLOCK], block_row_count)
        self.is_integral_shared = family.location_predictor_count >= 0
        for k in range(max(family.location_predictor_count, 0), predictor_count):
            self.is_integral_shared &= not predictor.is_varying[k]
        self.is_integral_shared |= self.alpha == 0
        self.use_fused_kernel = (
            family.has_fused_kernel
            and self.alpha >= MIN_POWER_SUM_ALPHA
            and self.is_integral_shared != family.has_fused_integral
        )

    cdef int allocate_workspace(self, Workspace* workspace, Py_ssize_t point_count) except -1 nogil:
        """Initialize `workspace` for `point_count` points at a time. The caller must release `workspace.memory`."""
        cdef Py_ssize_t eta_size = self.family.linear_predictor_count * BLOCK
        cdef Py_ssize_t term_count = self.predictor.term_count
        cdef Py_ssize_t scratch_size = self.family.scratch_buffer_count * BLOCK
        cdef Py_ssize_t predictor_workspace_size = self.predictor.workspace_buffer_count * BLOCK
        cdef Py_ssize_t group_size = min(point_count, <Py_ssize_t>GROUP)
        workspace.memory = allocate(
            (3 + group_size) * eta_size + 3 * BLOCK + scratch_size + predictor_workspace_size + 2 * term_count
            + point_count * self.predictor.state_size
        )
        workspace.rows_per_block = BLOCK
        workspace.block.eta = workspace.memory
        workspace.block.log_density = workspace.block.eta + group_size * eta_size
        workspace.weighted_power = workspace.block.log_density + BLOCK
        workspace.block.scratch = workspace.weighted_power + BLOCK
        workspace.block.score = workspace.block.scratch + scratch_size
        workspace.block.integral = workspace.block.score + eta_size
        workspace.block.integral_score = workspace.block.integral + BLOCK
        workspace.eta_gradient = workspace.block.integral_score + eta_size
        workspace.predictor_workspace = workspace.eta_gradient + eta_size
        workspace.term_sums = workspace.predictor_workspace + predictor_workspace_size
        workspace.jacobian = <const double**>(workspace.term_sums + term_count)
        workspace.states = workspace.term_sums + 2 * term_count
        workspace.block.y_stride = self.responses.shape[1]
        workspace.block.is_varying = &self.predictor.is_varying[0]
        return 0

    cdef void select_block(self, Workspace* workspace, Py_ssize_t block_index) noexcept nogil:
        workspace.block.start_row = block_index * workspace.rows_per_block
        workspace.block.row_count = min(workspace.rows_per_block, self.padded_row_count - workspace.block.start_row)
        workspace.block.y = &self.responses[0, workspace.block.start_row]

    cdef void load_block(
        self, Workspace* workspace, Py_ssize_t block_index, const double* point, double* state
    ) noexcept nogil:
        """Select a block, and compute its eta at `point` and, if it requires scores, its Jacobian."""
        cdef const double** jacobian = workspace.jacobian if workspace.block.requires_score else NULL
        self.select_block(workspace, block_index)
        self.predictor.compute_eta(point, state, &workspace.block, jacobian, workspace.predictor_workspace)

    cdef void broadcast_constant_eta(self, Block* block) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.family.linear_predictor_count):
            if not block.is_varying[k]:
                fill(block.eta + k * BLOCK, block.eta[k * BLOCK], block.row_count)

    cdef Py_ssize_t count_blocks(self) noexcept nogil:
        return (self.padded_row_count + BLOCK - 1) // BLOCK

    cdef int compute_first_integral(self, Block* block) except -1 nogil:
        """Fill `block.integral` and `block.integral_score` for the first row only."""
        cdef Py_ssize_t k, row_count = block.row_count
        if self.alpha == 0:
            block.integral[0] = 1
            for k in range(self.family.linear_predictor_count):
                block.integral_score[k * BLOCK] = 0
            return 0
        block.row_count = 1
        self.family.compute_integral(block)
        block.row_count = row_count
        return 0

    cdef double compute_power_sum(self, Block* block, const double* weights) except? -1 nogil:
        """Return the weighted sum of f^alpha over `block`, to the accuracy of `fast_exp2`."""
        if self.use_fused_kernel:
            return self.family.compute_power_sum(block, weights)
        self.broadcast_constant_eta(block)
        block.shared_log_density = 0
        self.family.compute_partial_log_density(block)
        cdef const Vector* x = <const Vector*>block.log_density
        cdef const Vector* w = <const Vector*>weights
        cdef Vector even_sum = ZERO
        cdef Vector odd_sum = ZERO
        cdef double factor = self.alpha * M_LOG2E
        cdef double shift = factor * block.shared_log_density
        cdef Py_ssize_t i
        for i in range(0, block.row_count // WIDTH, 2):
            even_sum += w[i] * fast_exp2(factor * x[i] + shift)
            odd_sum += w[i + 1] * fast_exp2(factor * x[i + 1] + shift)
        return sum_lanes(even_sum + odd_sum)

    cdef int compute_density_terms(self, Workspace* workspace) except -1 nogil:
        """Fill `block.log_density` with expm1(alpha log f), or at alpha = 0 with log f, the limit of that over alpha.

        If the block requires scores, also fill `workspace.weighted_power`.
        """
        cdef const double* weights = &self.density_weights[workspace.block.start_row]
        cdef double* terms = workspace.block.log_density
        cdef double* weighted_power = workspace.weighted_power
        cdef double log_power, alpha = self.alpha
        cdef Py_ssize_t i, row_count = workspace.block.row_count
        self.broadcast_constant_eta(&workspace.block)
        self.family.compute_log_density(&workspace.block)
        if alpha == 0:
            memcpy(weighted_power, weights, sizeof(double) * row_count)
        elif workspace.block.requires_score:
            for i in range(row_count):
                log_power = alpha * terms[i]
                terms[i] = expm1(log_power)
                weighted_power[i] = weights[i] * exp(log_power)
        else:
            for i in range(row_count):
                terms[i] = expm1(alpha * terms[i])
        return 0

    cdef int add_block_value(self, Workspace* workspace, double* value) except -1 nogil:
        """Add the block's weighted sum of q to value[0].

        If the block requires scores, also fill `workspace.eta_gradient`. Otherwise a shared integral is omitted.
        """
        cdef Block* block = &workspace.block
        cdef const double* integral_weights = &self.integral_weights[block.start_row]
        cdef const double* density_weights = &self.density_weights[block.start_row]
        cdef double density_sum, shared_gradient, integral_factor = 1 / (1 + self.alpha)
        cdef const double* weighted_power = workspace.weighted_power
        cdef const double* score
        cdef const double* integral_score
        cdef double* out
        cdef Py_ssize_t i, k
        if self.alpha >= MIN_POWER_SUM_ALPHA and not block.requires_score:
            density_sum = self.compute_power_sum(block, density_weights)
            density_sum -= self.total_density_weight if block.start_row == 0 else 0
        else:
            self.compute_density_terms(workspace)
            density_sum = dot(block.log_density, density_weights, block.row_count)
        value[0] += density_sum / (self.alpha or 1.0)
        if self.is_integral_shared and not block.requires_score:
            return 0
        if self.is_integral_shared:
            self.compute_first_integral(block)
            value[0] -= integral_factor * block.integral[0] * self.block_weights[block.start_row // BLOCK]
        else:
            if block.requires_score or not self.use_fused_kernel:
                self.family.compute_integral(block)
            value[0] -= integral_factor * dot(block.integral, integral_weights, block.row_count)
        if not block.requires_score:
            return 0
        for k in range(self.family.linear_predictor_count):
            out = workspace.eta_gradient + k * BLOCK
            score = block.score + k * BLOCK
            integral_score = block.integral_score + k * BLOCK
            if self.is_integral_shared:
                shared_gradient = integral_factor * integral_score[0]
                for i in range(block.row_count):
                    out[i] = weighted_power[i] * score[i] - shared_gradient * integral_weights[i]
            else:
                for i in range(block.row_count):
                    out[i] = weighted_power[i] * score[i] - integral_factor * integral_score[i] * integral_weights[i]
        return 0

    cdef void add_block_gradient(self, Workspace* workspace, double* gradient) noexcept nogil:
        """Add the block's gradient with respect to the parameters to `gradient`. Call `add_block_value` first."""
        cdef Py_ssize_t k, t, first_term
        fill(workspace.term_sums, 0, self.predictor.term_count)
        for k in range(self.family.linear_predictor_count):
            first_term = self.predictor.term_offsets[k]
            add_dots(
                workspace.term_sums + first_term, workspace.eta_gradient + k * BLOCK, workspace.jacobian + first_term,
                self.predictor.term_offsets[k + 1] - first_term, workspace.block.row_count,
            )
        for t in range(self.predictor.term_count):
            gradient[self.predictor.parameter_indices[t]] += workspace.term_sums[t]

    cdef int add_values(
        self, Workspace* workspace, const double* points, Py_ssize_t point_count, double* values
    ) except -1 nogil:
        """Add the objective at each of up to MAX_TILE_POINTS `points` to `values`."""
        cdef Block* block = &workspace.block
        cdef double* group_eta = block.eta
        cdef double* first_row_eta = workspace.eta_gradient  # laid out as a block with one row for each point
        cdef Py_ssize_t block_index, j, k, group_start, group_size, predictor_count = self.family.linear_predictor_count
        for block_index in range((self.padded_row_count + workspace.rows_per_block - 1) // workspace.rows_per_block):
            self.select_block(workspace, block_index)
            group_start = 0
            while group_start < point_count:
                group_size = min(point_count - group_start, <Py_ssize_t>GROUP)
                self.predictor.compute_group_eta(
                    points + group_start * self.dimension, group_size,
                    workspace.states + group_start * self.predictor.state_size, block, workspace.predictor_workspace,
                )
                for j in range(group_start, group_start + group_size):
                    block.eta = group_eta + (j - group_start) * predictor_count * BLOCK
                    if block_index == 0:
                        for k in range(predictor_count):
                            first_row_eta[k * BLOCK + j] = block.eta[k * BLOCK]
                    self.add_block_value(workspace, values + j)
                block.eta = group_eta
                group_start += group_size
        if self.is_integral_shared:
            self.subtract_shared_integrals(block[0], first_row_eta, point_count, values)
        return 0

    cdef int subtract_shared_integrals(
        self, Block block, double* eta, Py_ssize_t point_count, double* values
    ) except -1 nogil:
        """Subtract each point's integral term from `values`, where `eta` has one row for each point.

        One vectorized call covers all points; a call per point would cost as much as 100 rows.
        """
        cdef Py_ssize_t j
        block.eta = eta
        block.row_count = point_count
        block.is_varying = &self.all_varying_flags[0]
        if self.alpha:
            self.family.compute_integral(&block)
        for j in range(point_count):
            values[j] -= self.total_integral_weight * (block.integral[j] / (1 + self.alpha) if self.alpha else 1.0)
        return 0

    cdef int add_values_and_gradients(
        self, Workspace* workspace, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t block_index, j, d = self.dimension
        for block_index in range(self.count_blocks()):
            for j in range(point_count):
                self.load_block(
                    workspace, block_index, points + j * d, workspace.states + j * self.predictor.state_size
                )
                self.add_block_value(workspace, values + j)
                self.add_block_gradient(workspace, gradients + j * d)
        return 0

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Workspace workspace
        cdef Py_ssize_t d = self.dimension
        cdef Py_ssize_t tile_size, start = 0
        cdef Py_ssize_t max_tile_size = max(
            1, min(point_count, <Py_ssize_t>MAX_TILE_POINTS, MAX_STATE_SIZE // (self.predictor.state_size + 1))
        )
        self.allocate_workspace(&workspace, max_tile_size)
        workspace.block.requires_score = gradients != NULL
        if self.use_fused_kernel and gradients == NULL and not self.predictor.is_varying[0]:
            workspace.rows_per_block = UNBUFFERED_BLOCK
        try:
            while start < point_count:
                tile_size = min(max_tile_size, point_count - start)
                self.predictor.initialize_states(points + start * d, tile_size, workspace.states, gradients != NULL)
                if gradients == NULL:
                    self.add_values(&workspace, points + start * d, tile_size, values + start)
                else:
                    self.add_values_and_gradients(
                        &workspace, points + start * d, tile_size, values + start, gradients + start * d
                    )
                start += tile_size
        finally:
            release(workspace.memory)
        return 0

    def compute_curvature(self, point, steps=None):
        """Return the value, the gradient and the negative Hessian at `point`.

        If eta is not linear in the parameters, the Hessian omits a term whose expectation is 0. `steps`, if given, has
        one entry for each linear predictor, and the Hessian is a central difference with those half-widths.
        """
        return DerivativeAccumulator(self, point).compute_derivatives(2, steps, True)

    def compute_expansion(self, point, bint is_dense=True):
        """Return the results of `compute_curvature` and the third derivatives; eta must be linear in the parameters.

        Unless `is_dense`, the third derivatives among linear predictor 0's parameters other than its first are 0.
        """
        return DerivativeAccumulator(self, point).compute_derivatives(3, None, is_dense)

    def evaluate_rows(self, point):
        """Return a `RowEvaluator`, which computes per-row quantities at `point`."""
        return RowEvaluator(self, point)


include "gram_accumulator.pxi"
include "derivatives.pxi"
include "rows.pxi"
