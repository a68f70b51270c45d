# The three kernel interfaces. A Predictor maps parameters to linear predictors, a Family maps linear predictors to
# densities, and a Density is the only interface that a sampler uses.
#
# A linear predictor is one of a row's distribution parameters on an unconstrained scale, such as the location or the
# log scale. `eta` holds the values of the linear predictors. A buffer is an array of BLOCK doubles.

cdef enum:
    BLOCK = 256  # rows per block: a dozen buffers fit in the L1 cache
    GROUP = 4  # points whose linear predictors are computed together
    PAD = 16  # per-row arrays are padded to a multiple of this, so that loops have no scalar remainder


cdef struct Block:
    # `eta`, `score` and `integral_score` hold linear predictor k at offset k * BLOCK.
    Py_ssize_t start_row
    Py_ssize_t row_count
    const double* y  # response column r is at y + r * y_stride
    Py_ssize_t y_stride
    double* eta  # filled for every row, even if a linear predictor is constant
    const unsigned char* is_varying  # by linear predictor; lets a family evaluate functions of a constant one once
    bint requires_score
    double* log_density
    double shared_log_density  # see `Family.compute_partial_log_density`
    double* score  # derivatives of `log_density` with respect to eta
    double* integral
    double* integral_score  # derivatives of `integral` with respect to eta
    double* scratch  # `Family.scratch_buffer_count` buffers for the family's own use


cdef class Family:
    cdef readonly Py_ssize_t linear_predictor_count
    cdef readonly Py_ssize_t scratch_buffer_count
    cdef readonly double alpha
    cdef readonly bint has_fused_kernel  # `compute_power_sum` is implemented
    cdef readonly bint has_fused_integral  # `compute_power_sum` also fills `block.integral`
    # The linear predictors are so correlated that forward differences of the score give an inaccurate Hessian.
    cdef readonly bint requires_central_differences
    cdef readonly double block_cost_ns  # time per block, or 0 if the family is inexpensive
    # The number of leading linear predictors that the integral is independent of; -1 if it depends on `block.y`.
    cdef readonly Py_ssize_t location_predictor_count

    # Fill `block.log_density` and, if `block.requires_score`, `block.score`. Both are finite inside the support.
    cdef int compute_log_density(self, Block* block) except -1 nogil
    # As `compute_log_density`, but a term common to all rows may be added to `block.shared_log_density` instead.
    cdef int compute_partial_log_density(self, Block* block) except -1 nogil
    # Return the weighted sum of f^alpha. Samplers use this fused kernel when only linear predictor 0 varies.
    # A constant linear predictor holds only its first entry, and if none varies `block.row_count` may exceed BLOCK.
    # It is called when all rows share the integral or, if `has_fused_integral`, when they do not.
    cdef double compute_power_sum(self, Block* block, const double* weights) noexcept nogil
    # Fill `block.integral` with the integral of f^(1 + alpha) and, if `block.requires_score`, `block.integral_score`.
    # It is never called at alpha = 0.
    cdef int compute_integral(self, Block* block) except -1 nogil


cdef class Predictor:
    # A term is a (linear predictor, parameter) pair whose derivative is not zero. Terms are sorted by linear predictor.
    cdef readonly Py_ssize_t dimension
    cdef readonly Py_ssize_t linear_predictor_count
    cdef readonly Py_ssize_t term_count
    cdef readonly Py_ssize_t state_size  # doubles of state that each point carries from one block to the next
    cdef readonly Py_ssize_t workspace_buffer_count  # buffers that `compute_eta` requires in `workspace`
    cdef readonly double row_cost_ns  # time per row, or 0 if the predictor is inexpensive
    cdef Py_ssize_t[::1] term_offsets  # index of each linear predictor's first term, followed by `term_count`
    cdef Py_ssize_t[::1] parameter_indices  # by term
    cdef unsigned char[::1] is_varying  # by linear predictor

    # Initialize `states` for `point_count` points. Blocks must then be evaluated in row order.
    cdef int initialize_states(
        self, const double* points, Py_ssize_t point_count, double* states, bint requires_jacobian
    ) except -1 nogil
    # Fill `block.eta`; a constant linear predictor requires only its first entry. Unless `jacobian` is NULL, set
    # jacobian[t] to the address of term t's derivatives, which may be stored in `workspace`.
    cdef void compute_eta(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil
    # As `compute_eta` without derivatives, for up to GROUP points, whose results are consecutive from `block.eta`.
    cdef void compute_group_eta(
        self, const double* points, Py_ssize_t point_count, double* states, Block* block, double* workspace
    ) noexcept nogil


cdef class Density:
    cdef readonly Py_ssize_t dimension
    cdef readonly double cost_ns  # approximate time per point

    # Add the log density at `point_count` points to `values` and, unless `gradients` is NULL, its gradient to that.
    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil


cdef double* allocate(Py_ssize_t double_count) except NULL nogil
cdef void release(double* memory) noexcept nogil
