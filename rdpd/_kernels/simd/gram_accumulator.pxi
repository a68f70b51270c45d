cdef class GramAccumulator:
    """Iterates over an objective's blocks of rows at one point, and accumulates matrices of the form D' M D.

    D is the Jacobian of a row's eta with respect to the parameters. M is a symmetric matrix over the linear predictors.
    """

    cdef Objective objective
    cdef Workspace workspace
    cdef const double[::1] point
    cdef Py_ssize_t linear_predictor_count, term_count
    cdef const Py_ssize_t* term_offsets
    cdef double* matrix_buffers  # a buffer for each M[k, m] with m >= k; at least four buffers

    def __init__(self, Objective objective, point):
        padded_point = np.zeros(objective.dimension + 1)  # never empty, so that it has an address
        padded_point[:objective.dimension] = point
        self.objective = objective
        self.point = padded_point
        self.linear_predictor_count = objective.family.linear_predictor_count
        self.term_count = objective.predictor.term_count
        self.term_offsets = &objective.predictor.term_offsets[0]
        objective.allocate_workspace(&self.workspace, 1)
        self.matrix_buffers = allocate(max(self.linear_predictor_count * self.linear_predictor_count, 4) * BLOCK)

    def __dealloc__(self):
        if self.workspace.memory != NULL:
            release(self.workspace.memory)
        if self.matrix_buffers != NULL:
            release(self.matrix_buffers)

    cdef Py_ssize_t load_block(self, Py_ssize_t block_index, bint requires_score) except -1 nogil:
        """Compute a block's eta and, if `requires_score`, its Jacobian. Return its row count."""
        self.workspace.block.requires_score = requires_score
        if block_index == 0:
            self.objective.predictor.initialize_states(&self.point[0], 1, self.workspace.states, requires_score)
        self.objective.load_block(&self.workspace, block_index, &self.point[0], self.workspace.states)
        self.objective.broadcast_constant_eta(&self.workspace.block)
        return self.workspace.block.row_count

    cdef double* get_entry(self, Py_ssize_t k, Py_ssize_t m) noexcept nogil:
        """Return the buffer that holds M[k, m] for each row."""
        return self.matrix_buffers + (k * self.linear_predictor_count + m) * BLOCK

    cdef void add_block_gram(self, double* out, Py_ssize_t min_term=0, bint skip_first_entry=False) noexcept nogil:
        """Add the block's D' M D to the upper triangle of `out`, a matrix over the terms, from row `min_term` on.

        If `skip_first_entry`, M[0, 0] is treated as 0.
        """
        cdef const double** jacobian = self.workspace.jacobian
        cdef Py_ssize_t k, m, s, t, row_count = self.workspace.block.row_count
        for k in range(self.linear_predictor_count):
            s = max(min_term, self.term_offsets[k])
            for m in range(1 if k == 0 and skip_first_entry else k, self.linear_predictor_count):
                t = max(s, self.term_offsets[m])
                if s >= self.term_offsets[k + 1] or t >= self.term_offsets[m + 1]:
                    continue
                if k < m and self.term_offsets[m + 1] == t + 1:
                    # Linear predictor m has a single term, as a constant scale does, so it is cheaper to weight that.
                    multiply(self.workspace.weighted_power, self.get_entry(k, m), jacobian[t], row_count)
                    self.add_column(out + t, self.workspace.weighted_power, s, self.term_offsets[k + 1])
                else:
                    add_products(
                        out + s * self.term_count + t, self.term_count, self.get_entry(k, m), jacobian + s,
                        self.term_offsets[k + 1] - s, jacobian + t, self.term_offsets[m + 1] - t, row_count,
                    )

    cdef void add_column(self, double* out, const double* weights, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Add the inner product of `weights` and term t's derivatives to out[t * term_count], for start <= t < stop."""
        cdef double* sums = self.workspace.term_sums
        cdef Py_ssize_t t
        fill(sums, 0, stop - start)
        add_dots(sums, weights, self.workspace.jacobian + start, stop - start, self.workspace.block.row_count)
        for t in range(start, stop):
            out[t * self.term_count] += sums[t - start]

    cdef to_parameter_matrix(self, const double[:, ::1] upper):
        """Return the symmetric matrix over the parameters, given the `upper` triangle of that over the terms."""
        result = np.zeros((self.objective.dimension, self.objective.dimension))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t s, t
        cdef const Py_ssize_t[::1] indices = self.objective.predictor.parameter_indices
        for s in range(self.term_count):
            for t in range(self.term_count):
                out[indices[s], indices[t]] += upper[min(s, t), max(s, t)]
        return result
