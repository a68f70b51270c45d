cdef class DerivativeAccumulator(GramAccumulator):
    """Computes second and third derivatives by finite differences of dq / d(eta), so families supply only a score."""

    cdef double* center  # dq / d(eta) at the point
    cdef double* forward  # [k, m]: dq / d(eta[m]) with steps[k] added to eta[k]
    cdef double* backward  # [k, m]: dq / d(eta[m]) with steps[k] subtracted from eta[k]
    cdef double* saved_eta
    cdef double* eta_third_derivatives  # [b, c]: see `compute_eta_third_derivative`
    cdef double[::1] steps

    cdef void choose_steps(self, double relative_step) noexcept nogil:
        """Set `steps` to `relative_step` times the length scale of a row's density, as estimated from the scores."""
        cdef Block* block = &self.workspace.block
        cdef Py_ssize_t k, row_count = block.row_count
        cdef const double* power = self.workspace.weighted_power
        cdef double* integral = block.log_density  # reused for the weighted integral
        if self.objective.is_integral_shared:
            fill(block.integral, block.integral[0], row_count)
        multiply(integral, block.integral, &self.objective.integral_weights[block.start_row], row_count)
        cdef double weight = dot(power, power, row_count) + dot(integral, integral, row_count) + 1e-300
        cdef const double* gradient
        for k in range(self.linear_predictor_count):
            gradient = self.workspace.eta_gradient + k * BLOCK
            self.steps[k] = relative_step / min(max(1, sqrt(2 * dot(gradient, gradient, row_count) / weight)), 1e6)

    cdef bint has_terms(self, Py_ssize_t predictor_index) noexcept nogil:
        return self.term_offsets[predictor_index + 1] > self.term_offsets[predictor_index]

    cdef int compute_perturbed_gradient(
        self, Py_ssize_t k, double step, Py_ssize_t m, double second_step, double* out
    ) except -1 nogil:
        """Fill `out` with dq / d(eta) after adding `step` to eta[k] and, if m != k, `second_step` to eta[m]."""
        cdef double* eta = self.workspace.block.eta
        cdef double unused_value = 0
        cdef Py_ssize_t i, row_count = self.workspace.block.row_count
        for i in range(row_count):
            eta[k * BLOCK + i] += step
        if m != k:
            for i in range(row_count):
                eta[m * BLOCK + i] += second_step
        self.workspace.eta_gradient = out
        self.objective.add_block_value(&self.workspace, &unused_value)
        self.workspace.eta_gradient = self.center
        memcpy(eta + k * BLOCK, self.saved_eta + k * BLOCK, sizeof(double) * row_count)
        if m != k:
            memcpy(eta + m * BLOCK, self.saved_eta + m * BLOCK, sizeof(double) * row_count)
        return 0

    cdef int add_negative_hessian(self, double* out, bint is_central) except -1 nogil:
        """Add the block's negative Hessian to the upper triangle of `out`, a matrix over the terms."""
        cdef Py_ssize_t i, k, m, eta_size = self.linear_predictor_count * BLOCK
        cdef const double* baseline
        cdef double* entry
        cdef double scale
        memcpy(self.saved_eta, self.workspace.block.eta, sizeof(double) * eta_size)
        for k in range(self.linear_predictor_count):
            if not self.has_terms(k):
                continue
            self.compute_perturbed_gradient(k, self.steps[k], k, 0, self.forward + k * eta_size)
            if is_central:
                self.compute_perturbed_gradient(k, -self.steps[k], k, 0, self.backward + k * eta_size)
            baseline = self.backward + k * eta_size if is_central else self.center
            scale = (0.5 if is_central else 1.0) / self.steps[k]
            for m in range(k, self.linear_predictor_count):
                entry = self.get_entry(k, m)
                for i in range(self.workspace.block.row_count):
                    entry[i] = scale * (baseline[m * BLOCK + i] - self.forward[k * eta_size + m * BLOCK + i])
        self.add_block_gram(out)
        return 0

    cdef int compute_eta_third_derivative(self, Py_ssize_t a, Py_ssize_t b, Py_ssize_t c) except -1 nogil:
        """Set eta_third_derivatives[b, c] to each row's derivative with respect to linear predictors a <= b <= c."""
        cdef Py_ssize_t i, eta_size = self.linear_predictor_count * BLOCK
        cdef Py_ssize_t offset = (c if a == b else a) * BLOCK  # of the component of dq / d(eta) that is differenced
        cdef double* out = self.eta_third_derivatives + b * eta_size + c * BLOCK
        cdef double scale = 1 / (self.steps[b] * self.steps[b])
        if a == b or b == c:
            for i in range(self.workspace.block.row_count):
                out[i] = scale * (
                    self.forward[b * eta_size + offset + i] + self.backward[b * eta_size + offset + i]
                    - 2 * self.center[offset + i]
                )
            return 0
        self.compute_perturbed_gradient(b, self.steps[b], c, self.steps[c], self.matrix_buffers)
        scale = 1 / (self.steps[b] * self.steps[c])
        for i in range(self.workspace.block.row_count):
            out[i] = scale * (
                self.matrix_buffers[offset + i] - self.forward[b * eta_size + offset + i]
                - self.forward[c * eta_size + offset + i] + self.center[offset + i]
            )
        return 0

    cdef int add_third_derivatives(self, double* out, bint is_dense) except -1 nogil:
        """Add the block's third derivatives to out[r, s, t] for terms r <= s <= t. Call `add_negative_hessian` first.

        Unless `is_dense`, those among linear predictor 0's terms other than its first are omitted.
        """
        cdef Py_ssize_t a, b, c, t, predictor_count = self.linear_predictor_count
        cdef bint skip_first_entry
        for a in range(predictor_count):
            for b in range(a, predictor_count):
                for c in range(b, predictor_count):
                    if self.has_terms(a) and self.has_terms(b) and self.has_terms(c):
                        self.compute_eta_third_derivative(a, b, c)
            for t in range(self.term_offsets[a], self.term_offsets[a + 1]):
                skip_first_entry = not is_dense and a == 0 and t != 0
                for b in range(a, predictor_count):
                    for c in range(1 if b == 0 and skip_first_entry else b, predictor_count):
                        if self.has_terms(b) and self.has_terms(c):
                            multiply(
                                self.get_entry(b, c), self.eta_third_derivatives + (b * predictor_count + c) * BLOCK,
                                self.workspace.jacobian[t], self.workspace.block.row_count,
                            )
                self.add_block_gram(out + t * self.term_count * self.term_count, t, skip_first_entry)
        return 0

    cdef to_parameter_tensor(self, const double[:, :, ::1] upper):
        """Return the symmetric tensor over the parameters, given upper[r, s, t] for terms r <= s <= t."""
        cdef Py_ssize_t r, s, t, low, high, d = self.objective.dimension
        result = np.zeros((d, d, d))
        cdef double[:, :, ::1] out = result
        cdef const Py_ssize_t[::1] indices = self.objective.predictor.parameter_indices
        for r in range(self.term_count):
            for s in range(self.term_count):
                for t in range(self.term_count):
                    low = min(r, s, t)
                    high = max(r, s, t)
                    out[indices[r], indices[s], indices[t]] += upper[low, r + s + t - low - high, high]
        return result

    cdef compute_derivatives(self, int order, steps, bint is_dense):
        """Return the value, the gradient, the negative Hessian and, if `order` is 3, the third derivatives."""
        cdef Py_ssize_t predictor_count = self.linear_predictor_count
        cdef bint has_fixed_steps = steps is not None
        cdef bint is_central = has_fixed_steps or order == 3 or self.objective.family.requires_central_differences
        self.steps = np.array(steps, np.float64) if has_fixed_steps else np.empty(predictor_count)
        gradient = np.zeros(self.objective.dimension)
        cdef double[::1] gradient_view = gradient
        cdef double[:, ::1] negative_hessian = np.zeros((self.term_count, self.term_count))
        cdef double[:, :, ::1] third_derivatives = np.zeros((self.term_count,) * 3) if order == 3 else None
        cdef double value = 0
        cdef Py_ssize_t block_index, eta_size = predictor_count * BLOCK
        self.center = self.workspace.eta_gradient
        self.saved_eta = allocate((1 + (3 if is_central else 1) * predictor_count) * eta_size)
        self.forward = self.saved_eta + eta_size
        self.backward = self.forward + predictor_count * eta_size
        self.eta_third_derivatives = self.backward + predictor_count * eta_size
        try:
            with nogil:
                for block_index in range(self.objective.count_blocks()):
                    self.load_block(block_index, True)
                    self.objective.add_block_value(&self.workspace, &value)
                    self.objective.add_block_gradient(&self.workspace, &gradient_view[0])
                    if not has_fixed_steps:
                        self.choose_steps(2e-4 if is_central else 1e-6)
                    self.add_negative_hessian(&negative_hessian[0, 0], is_central)
                    if order == 3:
                        self.add_third_derivatives(&third_derivatives[0, 0, 0], is_dense)
        finally:
            release(self.saved_eta)
        result = value, gradient, self.to_parameter_matrix(negative_hessian)
        return (*result, self.to_parameter_tensor(third_derivatives)) if order == 3 else result
