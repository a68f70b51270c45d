cdef class RowEvaluator(GramAccumulator):
    """Computes per-row quantities at one point, and the sums for a sandwich covariance. Per-row arrays are padded.

    A `table` holds a matrix over the linear predictors for each level, and `levels` holds each row's index into it.
    """

    cdef void copy_block(self, double* out, const double* buffers, Py_ssize_t buffer_count) noexcept nogil:
        """Copy `buffers` to the current block's columns of `out`, of shape (buffer_count, padded rows)."""
        cdef Py_ssize_t k
        for k in range(buffer_count):
            memcpy(
                out + k * self.objective.padded_row_count + self.workspace.block.start_row, buffers + k * BLOCK,
                sizeof(double) * self.workspace.block.row_count,
            )

    def compute_eta(self):
        """Return eta, of shape (linear_predictor_count, objective.padded_row_count)."""
        result = np.empty((self.linear_predictor_count, self.objective.padded_row_count))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t block_index
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, False)
                self.copy_block(&out[0, 0], self.workspace.block.eta, self.linear_predictor_count)
        return result

    def compute_first_eta(self):
        """Return the first row's eta, of shape (linear_predictor_count,)."""
        self.load_block(0, False)
        return np.array([self.workspace.block.eta[k * BLOCK] for k in range(self.linear_predictor_count)])

    def compute_log_density(self):
        """Return each row's log density."""
        result = np.empty(self.objective.padded_row_count)
        cdef double[::1] out = result
        cdef Py_ssize_t block_index
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, False)
                self.objective.family.compute_log_density(&self.workspace.block)
                self.copy_block(&out[0], self.workspace.block.log_density, 1)
        return result

    def compute_eta_and_log_density(self):
        """Return the results of `compute_eta` and `compute_log_density` from one pass over the rows."""
        cdef Py_ssize_t block_index, predictor_count = self.linear_predictor_count
        result = np.empty((predictor_count + 1, self.objective.padded_row_count))
        cdef double[:, ::1] out = result
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, False)
                self.copy_block(&out[0, 0], self.workspace.block.eta, predictor_count)
                self.objective.family.compute_log_density(&self.workspace.block)
                self.copy_block(&out[predictor_count, 0], self.workspace.block.log_density, 1)
        return result[:predictor_count], result[predictor_count]

    def compute_scores(self):
        """Return the derivatives of each row's log density with respect to eta, in the shape of eta."""
        result = np.empty((self.linear_predictor_count, self.objective.padded_row_count))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t block_index
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, True)
                self.objective.family.compute_log_density(&self.workspace.block)
                self.copy_block(&out[0, 0], self.workspace.block.score, self.linear_predictor_count)
        return result

    def compute_integral(self):
        """Return each row's integral of f^(1 + alpha)."""
        result = np.empty(self.objective.padded_row_count)
        cdef double[::1] out = result
        cdef Py_ssize_t block_index, row_count
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                row_count = self.load_block(block_index, False)
                if self.objective.is_integral_shared:
                    self.objective.compute_first_integral(&self.workspace.block)
                    fill(self.workspace.block.integral, self.workspace.block.integral[0], row_count)
                else:
                    self.objective.family.compute_integral(&self.workspace.block)
                self.copy_block(&out[0], self.workspace.block.integral, 1)
        return result

    def compute_eta_gradients(self):
        """Return the derivatives of each row's weighted q with respect to eta, in the shape of eta."""
        result = np.empty((self.linear_predictor_count, self.objective.padded_row_count))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t block_index
        cdef double unused_value = 0
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, True)
                self.objective.add_block_value(&self.workspace, &unused_value)
                self.copy_block(&out[0, 0], self.workspace.eta_gradient, self.linear_predictor_count)
        return result

    def compute_jacobian(self, Py_ssize_t predictor_index):
        """Return the indices of a linear predictor's parameters, and its derivatives with respect to them.

        The derivatives have shape (len(indices), objective.padded_row_count).
        """
        cdef Py_ssize_t start = self.term_offsets[predictor_index]
        cdef Py_ssize_t stop = self.term_offsets[predictor_index + 1]
        result = np.empty((stop - start, self.objective.padded_row_count))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t block_index, t
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, True)
                for t in range(start, stop):
                    self.copy_block(&out[t - start, 0], self.workspace.jacobian[t], 1)
        return np.array(self.objective.predictor.parameter_indices[start:stop]), result

    def compute_gradients(self, const Py_ssize_t[::1] groups, Py_ssize_t group_count):
        """Return the gradient of the weighted q summed within each group, of shape (group_count, dimension).

        `groups` holds each row's group index and is not padded.
        """
        result = np.zeros((group_count, self.objective.dimension))
        cdef double[:, ::1] out = result
        cdef const Py_ssize_t[::1] indices = self.objective.predictor.parameter_indices
        cdef Py_ssize_t block_index, i, k, t
        cdef double unused_value = 0
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, True)
                self.objective.add_block_value(&self.workspace, &unused_value)
                for i in range(min(<Py_ssize_t>BLOCK, groups.shape[0] - block_index * BLOCK)):
                    for k in range(self.linear_predictor_count):
                        for t in range(self.term_offsets[k], self.term_offsets[k + 1]):
                            out[groups[block_index * BLOCK + i], indices[t]] += (
                                self.workspace.eta_gradient[k * BLOCK + i] * self.workspace.jacobian[t][i]
                            )
        return result

    cdef void gather_weighted(
        self, double* out, const double[:, :, ::1] table, const int[::1] levels, Py_ssize_t k, Py_ssize_t m,
        const double* weights,
    ) noexcept nogil:
        """Fill `out` with weights[i] * table[level, k, m] for each row i of the current block."""
        cdef Py_ssize_t i
        if table.shape[0] == 1:
            for i in range(self.workspace.block.row_count):
                out[i] = weights[i] * table[0, k, m]
        else:
            for i in range(self.workspace.block.row_count):
                out[i] = weights[i] * table[levels[self.workspace.block.start_row + i], k, m]

    cdef double[:, ::1] compute_table_gram(
        self, const double[:, :, ::1] table, const int[::1] levels, const double[::1] weights
    ):
        """Return the upper triangle, over the terms, of the weighted sum of D' table D."""
        cdef double[:, ::1] total = np.zeros((self.term_count, self.term_count))
        cdef Py_ssize_t block_index, k, m
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, True)
                for k in range(self.linear_predictor_count):
                    for m in range(k, self.linear_predictor_count):
                        self.gather_weighted(self.get_entry(k, m), table, levels, k, m, &weights[block_index * BLOCK])
                self.add_block_gram(&total[0, 0])
        return total

    def compute_expected_matrices(self, tables, levels, weights):
        """Return the weighted sum of D' table D for each of `tables` and the corresponding array in `weights`."""
        if len(tables[0]) > 1 or any([table_weights is not weights[0] for table_weights in weights]):
            return [
                self.to_parameter_matrix(self.compute_table_gram(table, levels, table_weights))
                for table, table_weights in zip(tables, weights)
            ]
        # With one level and shared weights, one pass over the rows suffices for all tables.
        gram = self.compute_table_gram(np.ones_like(tables[0]), levels, weights[0])
        term_counts = np.diff(self.objective.predictor.term_offsets)
        predictor_indices = np.arange(self.linear_predictor_count).repeat(term_counts)
        return [
            self.to_parameter_matrix(table[0].take(predictor_indices, 0).take(predictor_indices, 1) * gram.base)
            for table in tables
        ]

    cdef double[:, ::1] compute_whitening_matrix(self, const double[:, :] matrix):
        """Return a block-diagonal matrix over the terms, followed by three rows of zeros for `combine_four`.

        Each block is the inverse lower Cholesky factor of one linear predictor's submatrix of `matrix`, which is a
        positive semidefinite matrix over the parameters. A singular submatrix gets the smallest ridge, in factors of
        100, with which it can be factored. That leaves the leverage of a row in its column space unchanged.
        """
        cdef double[:, ::1] whitening = np.zeros((self.term_count + 3, self.term_count))
        cdef const Py_ssize_t[::1] indices = self.objective.predictor.parameter_indices
        cdef Py_ssize_t k, s, t, start
        cdef int order, info, stride = self.term_count
        cdef double ridge, max_diagonal
        for k in range(self.linear_predictor_count):
            start = self.term_offsets[k]
            order = self.term_offsets[k + 1] - start
            if not order:
                continue
            max_diagonal = 1e-200
            for s in range(start, start + order):
                max_diagonal = max(max_diagonal, matrix[indices[s], indices[s]])
            ridge = 0
            while True:
                for s in range(start, start + order):
                    for t in range(start, s + 1):
                        whitening[s, t] = matrix[indices[s], indices[t]]
                    whitening[s, s] += ridge * max_diagonal
                dpotrf(b"U", &order, &whitening[start, start], &stride, &info)
                if info == 0:
                    dtrtri(b"U", b"N", &order, &whitening[start, start], &stride, &info)
                if info == 0:
                    break
                ridge = max(100 * ridge, 1e-14)
                if ridge > 10:
                    raise ValueError(
                        f"The information matrix of linear predictor {k} is not positive semidefinite (LAPACK info="
                        f"{info}). Use a simpler model, or remove the extreme values."
                    )
        return whitening

    cdef void compute_squared_norms(
        self, double* out, Py_ssize_t predictor_index, const double[:, ::1] whitening
    ) noexcept nogil:
        """Fill `out` with the squared norm of each row's whitened derivatives of linear predictor `predictor_index`."""
        cdef double zeros[4]
        cdef double* z = self.matrix_buffers
        cdef Py_ssize_t start = self.term_offsets[predictor_index]
        cdef Py_ssize_t stop = self.term_offsets[predictor_index + 1]
        cdef Py_ssize_t row_count = self.workspace.block.row_count
        cdef Py_ssize_t i, j, s = start
        fill(out, 0, row_count)
        fill(zeros, 0, 4)
        while s < stop:
            combine_four(
                z, BLOCK, zeros, &whitening[s, start], self.term_count, self.workspace.jacobian + start, 0,
                min(s + 4, stop) - start, row_count,
            )
            for j in range(min(stop - s, 4)):
                for i in range(row_count):
                    out[i] += z[j * BLOCK + i] * z[j * BLOCK + i]
            s += 4

    def compute_unit_leverage(self, const double[:, :] sensitivity):
        """Return d' J^-1 d for each row.

        d is the row's gradient of linear predictor 0, and J is that linear predictor's submatrix of `sensitivity`.
        """
        result = np.empty(self.objective.padded_row_count)
        cdef double[::1] out = result
        cdef double[:, ::1] whitening = self.compute_whitening_matrix(sensitivity)
        cdef Py_ssize_t block_index
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                self.load_block(block_index, True)
                self.compute_squared_norms(&out[block_index * BLOCK], 0, whitening)
        return result

    def compute_variability(
        self, const double[::1] outer_weights, const double[:, :] sensitivity, const double[:, :, ::1] row_sensitivity,
        const double[:, :, ::1] row_variability, const int[::1] levels, const double[::1] weights,
    ):
        """Return the sum over rows of outer_weights * g g' + weights * leverage * E[g g'], for each row's gradient g.

        E[g g'] is D' row_variability D. Leverage is computed separately for each linear predictor, from the total
        `sensitivity` and its table `row_sensitivity`.
        """
        cdef double[:, ::1] total = np.zeros((self.term_count, self.term_count))
        cdef double[:, ::1] whitening = self.compute_whitening_matrix(sensitivity)
        cdef const double* eta_gradient = self.workspace.eta_gradient
        # The block's output buffers are reused as scratch after `add_block_value`.
        cdef double* leverage = self.workspace.block.score
        cdef double* weighted_gradient = self.workspace.block.log_density
        cdef double* scratch = self.workspace.block.integral
        cdef double* entry
        cdef double unused_value = 0
        cdef Py_ssize_t block_index, i, k, m, row_count
        with nogil:
            for block_index in range(self.objective.count_blocks()):
                row_count = self.load_block(block_index, True)
                self.objective.add_block_value(&self.workspace, &unused_value)
                for k in range(self.linear_predictor_count):
                    self.compute_squared_norms(scratch, k, whitening)
                    self.gather_weighted(leverage + k * BLOCK, row_sensitivity, levels, k, k, scratch)
                for k in range(self.linear_predictor_count):
                    multiply(
                        weighted_gradient, eta_gradient + k * BLOCK, &outer_weights[block_index * BLOCK], row_count
                    )
                    for m in range(k, self.linear_predictor_count):
                        entry = self.get_entry(k, m)
                        multiply(entry, weighted_gradient, eta_gradient + m * BLOCK, row_count)
                        self.gather_weighted(scratch, row_variability, levels, k, m, &weights[block_index * BLOCK])
                        for i in range(row_count):
                            entry[i] += min(leverage[k * BLOCK + i], leverage[m * BLOCK + i]) * scratch[i]
                self.add_block_gram(&total[0, 0])
        return self.to_parameter_matrix(total)
