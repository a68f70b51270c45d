# Given the labels of n rows, the conditional sd of the atoms and the scale is of order 1 / sqrt(n), although the data
# may barely distinguish one wide component from several narrow ones. A surrogate transition updates the atoms and the
# scale with the labels marginalized out.
#
# The Dirichlet process is a normalized gamma process: a Poisson process of atoms with intensity
# concentration * base(atom) * exp(-weight) / weight. Given the partition, a cluster's weight is gamma distributed with
# the cluster's size as shape. Finitely many atoms have a weight above 1. These atoms and their rows are called free;
# the other rows keep their atoms. The free atoms take many reversible steps under a binned likelihood. One Metropolis
# test with the exact likelihood then accepts or rejects the whole sequence, so binning does not change the posterior.

from libc.math cimport atan2


cdef class SurrogateTransitionChain(Chain):
    """A Chain with periodic surrogate transitions, whose settings are in `config`. `arguments` are those of Chain."""

    cdef BinnedMixture surrogate
    cdef Density surrogate_base  # the base distribution, or a compiled approximation to it
    cdef Measure measure  # of the free atoms
    cdef double surrogate_log_likelihood  # of `measure`
    cdef double atom_unit  # approximately the sd of a component
    cdef double min_weight  # of an atom that takes part in a trajectory
    cdef double step_size
    cdef Py_ssize_t sweeps_per_transition, trajectory_count, mean_step_count, split_merge_count
    cdef Py_ssize_t adaptation_sweep_count, completed_sweep_count
    cdef Py_ssize_t[::1] proposed_labels  # by free row: an index into `measure`
    cdef double[:, ::1] block_terms  # by free atom and row of the current block

    def __init__(self, config, *arguments):
        Chain.__init__(self, *arguments)
        self.surrogate = BinnedMixture(self.component, config.bins, config.centers)
        self.surrogate_base = config.base
        self.atom_unit = config.atom_unit
        self.min_weight = config.min_weight
        self.sweeps_per_transition = config.sweeps_per_transition
        self.trajectory_count = config.trajectory_count
        self.mean_step_count = config.mean_step_count
        self.split_merge_count = config.split_merge_count
        self.adaptation_sweep_count = config.adaptation_sweep_count
        self.step_size = 0.5
        self.proposed_labels = np.empty(self.row_count, np.intp)
        self.block_terms = allocate_aligned(MAX_FREE_ATOMS, CLUSTER_STRIDE)
        # An accepted transition appends the free atoms before it removes the empty clusters.
        extended_capacity = self.capacity + MAX_FREE_ATOMS
        self.atoms = np.resize(self.atoms, extended_capacity)
        self.cluster_sizes = np.bincount(self.row_labels, minlength=extended_capacity).astype(np.float64)
        self.proposed_atoms, self.cluster_workspace = np.zeros((2, extended_capacity))
        self.compacted_labels = np.empty(extended_capacity, np.intp)

    cdef double compute_surrogate_log_base(self, double atom) except? 1 nogil:
        return evaluate_log_prior(self.surrogate_base, atom, self.atom_bounds)

    cdef int split_or_merge_free_atoms(self) except -1 nogil:
        """Propose to split one free atom or to merge two, under the surrogate likelihood.

        A split preserves the total weight and the mean. Its `fraction` is uniform in log odds, as under the prior. Only
        atoms above a random `weight_threshold` are eligible, so that many small atoms do not dominate the proposals.
        """
        cdef Measure* measure = &self.measure
        cdef bint is_split = self.draw_uniform() < 0.5
        cdef double weight_threshold = exp(self.draw_uniform() * log(at_least(self.surrogate.row_count / 16, 2)))
        cdef Py_ssize_t[MAX_FREE_ATOMS] eligible_indices
        cdef Py_ssize_t k, a, b
        cdef Py_ssize_t eligible_count = 0
        cdef double weight, fraction, separation, separation_sd, center, left, right
        cdef double max_log_odds, log_ratio, log_likelihood
        cdef volatile double left_offset  # prevents a fused multiply-add, so that splits and merges round it alike
        cdef double sign = 1 if is_split else -1
        cdef double* density
        for k in range(measure.atom_count):  # branch-free selection
            eligible_indices[eligible_count] = k
            eligible_count += measure.weights[k] > weight_threshold
        # The number of atoms in the merged state, and the number of eligible atoms in the split state.
        cdef Py_ssize_t merged_count = measure.atom_count if is_split else measure.atom_count - 1
        cdef Py_ssize_t split_eligible_count = eligible_count + 1 if is_split else eligible_count
        if split_eligible_count < 2 or merged_count == MAX_FREE_ATOMS:
            return 0

        k = self.draw_index(eligible_count)
        a = eligible_indices[k]
        if is_split:
            b = merged_count
            weight = measure.weights[a]
        else:
            b = eligible_indices[(k + 1 + self.draw_index(eligible_count - 1)) % eligible_count]
            weight = measure.weights[a] + measure.weights[b]
        if weight <= 2 * weight_threshold:
            return 0
        max_log_odds = log(weight / weight_threshold - 1)
        if is_split:
            fraction = 1 / (1 + exp(max_log_odds * (2 * self.draw_uniform() - 1)))
        else:
            fraction = measure.weights[a] / weight
        # The variance that a split adds must be within the sampling error of the rows' variance.
        separation_sd = self.width * measure.scale * at_most(1.5 / sqrt(fraction * (1 - fraction) * sqrt(weight)), 2)
        separation = separation_sd * self.draw_normal() if is_split else measure.atoms[b] - measure.atoms[a]
        if fabs(separation) > 4 * separation_sd:
            return 0
        left_offset = (1 - fraction) * separation
        if is_split:
            center = measure.atoms[a]
            left = center - left_offset
            right = center + fraction * separation
        else:
            left = measure.atoms[a]
            right = measure.atoms[b]
            center = left + left_offset

        # `log_ratio` is the log acceptance ratio of the split, excluding the likelihood.
        log_ratio = (
            self.compute_surrogate_log_base(left) + self.compute_surrogate_log_base(right)
            - self.compute_surrogate_log_base(center)
        )
        log_ratio += (separation / separation_sd) * (separation / separation_sd) / 2
        log_ratio += log(self.concentration * 2 * max_log_odds * separation_sd * sqrt(2 * M_PI) / split_eligible_count)
        if not fabs(log_ratio) < INFINITY:
            return 0
        # Row MAX_FREE_ATOMS of the surrogate's densities holds the proposed replacement of atom `a`.
        density = self.surrogate.copy_mixture_density()
        self.surrogate.add_atom_density(density, a, -measure.weights[a])
        self.surrogate.evaluate_atom(MAX_FREE_ATOMS, left if is_split else center, measure.scale, 0, False)
        self.surrogate.add_atom_density(density, MAX_FREE_ATOMS, fraction * weight if is_split else weight)
        if is_split:
            self.surrogate.evaluate_atom(b, right, measure.scale, 0, False)
        self.surrogate.add_atom_density(density, b, (1 - fraction) * weight if is_split else -measure.weights[b])
        log_likelihood = self.surrogate.compute_log_likelihood(density, measure.scale)
        if not log(self.draw_uniform()) < sign * log_ratio + log_likelihood - self.surrogate_log_likelihood:
            return 0

        self.surrogate.copy_atom_density(a, MAX_FREE_ATOMS)
        if is_split:
            measure.atoms[a] = left
            measure.weights[a] = fraction * weight
            measure.atoms[b] = right
            measure.weights[b] = (1 - fraction) * weight
            measure.atom_count += 1
        else:
            measure.atoms[a] = center
            measure.weights[a] = weight
            measure.atoms[b] = measure.atoms[merged_count]
            measure.weights[b] = measure.weights[merged_count]
            self.surrogate.copy_atom_density(b, merged_count)
            measure.atom_count -= 1
        self.surrogate_log_likelihood = log_likelihood
        self.surrogate.update_mixture_density(measure)
        return 0

    cdef double compute_log_prior(self, const Measure* measure) except? 1 nogil:
        """Return the log prior density of `measure` in the coordinates of `run_trajectory`."""
        cdef double total = 0
        cdef Py_ssize_t k
        if self.scale_prior is not None:
            total = evaluate_log_prior(self.scale_prior, log(measure.scale), self.log_scale_bounds)
        for k in range(measure.atom_count):
            total += self.compute_surrogate_log_base(measure.atoms[k]) - measure.weights[k] - log(measure.weights[k])
        return total

    cdef int run_trajectory(self) except -1 nogil:
        """Update the scale, and the atoms and weights above `min_weight`, by one Hamiltonian Monte Carlo transition.

        Each atom is a point in a plane, with radius 2 sqrt(weight) and angle atom / (2 atom_unit). In these coordinates
        labeled rows give unit information in every direction, so one step size suits atoms of any weight. A step that
        would violate a bound reverses the momentum instead, which conserves energy.
        """
        cdef Measure proposal = self.measure
        cdef MeasureGradient gradient
        cdef double[MAX_FREE_ATOMS] unused_values
        cdef double[MAX_FREE_ATOMS] radial_momenta
        cdef double[MAX_FREE_ATOMS] tangential_momenta
        cdef double step = self.step_size * (0.4 + 0.8 * self.draw_uniform())
        cdef double sqrt_scale_information = sqrt(2 * self.surrogate.row_count)
        cdef double scale_momentum = self.draw_normal() if self.scale_prior is not None else 0
        cdef double log_ratio = (
            scale_momentum * scale_momentum / 2 - self.surrogate_log_likelihood - self.compute_log_prior(&proposal)
        )
        cdef Py_ssize_t step_count = 1 + self.mean_step_count // 2 + self.draw_index(self.mean_step_count)
        cdef double momentum_step, radius, x, y, new_radius, new_atom, new_weight, log_scale, log_likelihood
        cdef Py_ssize_t k, step_index
        for k in range(proposal.atom_count):
            radial_momenta[k] = 0
            tangential_momenta[k] = 0
            unused_values[k] = 0
            if proposal.weights[k] > self.min_weight:
                radial_momenta[k] = self.draw_normal()
                tangential_momenta[k] = self.draw_normal()
                log_ratio += (radial_momenta[k] * radial_momenta[k] + tangential_momenta[k] * tangential_momenta[k]) / 2

        for step_index in range(step_count + 1):
            self.surrogate.evaluate_measure(&proposal, &gradient)
            self.surrogate_base.accumulate(proposal.atoms, proposal.atom_count, unused_values, gradient.atoms)
            momentum_step = step if 0 < step_index < step_count else step / 2
            for k in range(proposal.atom_count):
                if not proposal.weights[k] > self.min_weight:
                    continue
                radius = 2 * sqrt(proposal.weights[k])
                radial_momenta[k] += momentum_step * ((gradient.weights[k] - 1) * radius / 2 - 2 / radius)
                tangential_momenta[k] += momentum_step * gradient.atoms[k] * 2 * self.atom_unit / radius
                if step_index == step_count:
                    continue
                x = radius + step * radial_momenta[k]
                y = step * tangential_momenta[k]
                new_radius = sqrt(x * x + y * y)
                new_atom = proposal.atoms[k] + 2 * self.atom_unit * atan2(y, x)
                new_weight = new_radius * new_radius / 4
                if new_weight > self.min_weight and self.atom_bounds[0] <= new_atom <= self.atom_bounds[1]:
                    radial_momenta[k] = (x * radial_momenta[k] + y * tangential_momenta[k]) / new_radius
                    tangential_momenta[k] *= radius / new_radius
                    proposal.atoms[k] = new_atom
                    proposal.weights[k] = new_weight
                else:
                    radial_momenta[k] = -radial_momenta[k]
                    tangential_momenta[k] = -tangential_momenta[k]
            if self.scale_prior is not None:
                scale_momentum += momentum_step * gradient.log_scale / sqrt_scale_information
                log_scale = log(proposal.scale) + step * scale_momentum / sqrt_scale_information
                if step_index < step_count and self.log_scale_bounds[0] <= log_scale <= self.log_scale_bounds[1]:
                    proposal.scale = exp(log_scale)
                else:
                    scale_momentum = -scale_momentum

        log_likelihood = self.surrogate.compute_log_likelihood(self.surrogate.copy_mixture_density(), proposal.scale)
        log_ratio += log_likelihood + self.compute_log_prior(&proposal) - scale_momentum * scale_momentum / 2
        for k in range(proposal.atom_count):
            log_ratio -= (radial_momenta[k] * radial_momenta[k] + tangential_momenta[k] * tangential_momenta[k]) / 2
        cdef bint is_accepted = log(self.draw_uniform()) < log_ratio
        if is_accepted:
            self.measure = proposal
            self.surrogate_log_likelihood = log_likelihood
        else:
            self.surrogate.evaluate_measure(&self.measure, NULL)
        if self.completed_sweep_count < self.adaptation_sweep_count:  # The target acceptance rate is 0.75.
            self.step_size = at_least(at_most(self.step_size * exp(0.05 * (is_accepted - 0.75)), 2), 0.02)
        return 0

    cdef double compute_exact_log_likelihood(self, Py_ssize_t free_row_count, bint is_proposal) except? 1 nogil:
        """Return the log likelihood of `measure`, plus the log ratio of `base` to `surrogate_base` at its atoms.

        `selected_y` must hold the responses of the free rows, followed by the residuals of the other rows. If
        `is_proposal`, also draw `proposed_labels` given `measure`.
        """
        cdef double[BLOCK] workspace
        cdef double[BLOCK] totals
        cdef double* terms
        cdef Py_ssize_t* labels
        cdef double weight
        cdef double result = -self.row_count * log(self.measure.scale)
        cdef Py_ssize_t i, k, block_size
        cdef Py_ssize_t start = 0
        for k in range(self.measure.atom_count):
            result += (
                self.compute_log_base(self.measure.atoms[k]) - self.compute_surrogate_log_base(self.measure.atoms[k])
            )
        while start < free_row_count:
            block_size = min(<Py_ssize_t>BLOCK, free_row_count - start)
            # Log-sum-exp over the atoms: `workspace` holds the maxima, and `block_terms` the cumulative sums.
            fill(workspace, -1e300, block_size)
            fill(totals, 0, block_size)
            for k in range(self.measure.atom_count):
                terms = &self.block_terms[k, 0]
                self.component.evaluate_block(
                    &self.selected_y[start], block_size, self.measure.atoms[k], self.measure.scale, terms
                )
                for i in range(block_size):
                    workspace[i] = at_least(terms[i], workspace[i])
            for k in range(self.measure.atom_count):
                terms = &self.block_terms[k, 0]
                weight = self.measure.weights[k]
                for i in range(block_size):
                    totals[i] += weight * exp(at_least(terms[i] - workspace[i], -600))
                    terms[i] = totals[i]
            for i in range(block_size):
                workspace[i] += log(totals[i])
            for i in range(block_size):
                result += workspace[i]
            if is_proposal:
                # Inverse-cdf sampling: `workspace` counts the cumulative sums below a uniform threshold.
                for i in range(block_size):
                    totals[i] *= self.draw_uniform()
                    workspace[i] = 0
                for k in range(self.measure.atom_count - 1):
                    terms = &self.block_terms[k, 0]
                    for i in range(block_size):
                        workspace[i] += 1.0 if terms[i] < totals[i] else 0.0
                labels = &self.proposed_labels[start]
                for i in range(block_size):
                    labels[i] = <Py_ssize_t>workspace[i]
            start += block_size
        while start < self.row_count:
            block_size = min(<Py_ssize_t>BLOCK, self.row_count - start)
            self.component.evaluate_block(&self.selected_y[start], block_size, 0, self.measure.scale, workspace)
            for i in range(block_size):
                result += workspace[i]
            start += block_size
        return result

    cdef bint append_free_atom(self, double atom, double weight) noexcept nogil:
        """Append `atom` to `measure`. Return False if that already has MAX_FREE_ATOMS atoms."""
        if self.measure.atom_count == MAX_FREE_ATOMS:
            return False
        self.measure.atoms[self.measure.atom_count] = atom
        self.measure.weights[self.measure.atom_count] = weight
        self.measure.atom_count += 1
        return True

    cdef Py_ssize_t select_free_rows(self) except -1 nogil:
        """Draw the clusters' weights into `cluster_workspace`, and set `measure`, `selected_indices` and `selected_y`.

        Return the number of free rows, or 0 if there are more than MAX_FREE_ATOMS free atoms.
        """
        cdef double weight
        cdef double arrival_time = -log(self.draw_uniform())
        cdef Py_ssize_t i, k
        cdef Py_ssize_t free_row_count = 0
        cdef Py_ssize_t residual_start = self.row_count
        self.measure.atom_count = 0
        self.measure.scale = self.scale
        for k in range(self.cluster_count):
            weight = self.draw_gamma(self.cluster_sizes[k])
            self.cluster_workspace[k] = weight
            if weight > 1 and not self.append_free_atom(self.atoms[k], weight):
                return 0
        # Draw the free atoms without rows, by thinning a Poisson process of intensity concentration * exp(-weight).
        while arrival_time < self.concentration * exp(-1):
            weight = 1 - log(self.draw_uniform())
            if self.draw_uniform() * weight < 1 and not self.append_free_atom(self.draw_atom(), weight):
                return 0
            arrival_time -= log(self.draw_uniform())
        for i in range(self.row_count):
            if self.cluster_workspace[self.row_labels[i]] > 1:
                self.selected_indices[free_row_count] = i
                self.selected_y[free_row_count] = self.y[i]
                free_row_count += 1
            else:
                residual_start -= 1
                self.selected_y[residual_start] = self.y[i] - self.atoms[self.row_labels[i]]
        return free_row_count

    cdef int run_surrogate_transition(self) except -1 nogil:
        cdef Py_ssize_t i, k
        cdef Py_ssize_t free_row_count = self.select_free_rows()
        if not free_row_count:
            return 0
        self.surrogate.bin_rows(&self.selected_y[0], &self.selected_indices[0], free_row_count)
        self.surrogate.evaluate_measure(&self.measure, NULL)
        self.surrogate_log_likelihood = self.surrogate.compute_log_likelihood(
            self.surrogate.copy_mixture_density(), self.scale
        )
        cdef double initial_error = (
            self.compute_exact_log_likelihood(free_row_count, False) - self.surrogate_log_likelihood
        )
        # The sequence of moves is palindromic, so their composition is reversible.
        for k in range(self.trajectory_count + 1):
            if k > 0:
                self.run_trajectory()
            for _ in range(self.split_merge_count):
                self.split_or_merge_free_atoms()
        if not log(self.draw_uniform()) < (
            self.compute_exact_log_likelihood(free_row_count, True) - self.surrogate_log_likelihood - initial_error
        ):
            return 0

        # Replace the clusters of the free rows by the atoms of `measure`.
        for k in range(self.cluster_count):
            if self.cluster_workspace[k] > 1:
                self.cluster_sizes[k] = 0
        for k in range(self.measure.atom_count):
            self.atoms[self.cluster_count + k] = self.measure.atoms[k]
            self.cluster_sizes[self.cluster_count + k] = 0
        for i in range(free_row_count):
            k = self.cluster_count + self.proposed_labels[i]
            self.row_labels[self.selected_indices[i]] = k
            self.cluster_sizes[k] += 1
        self.cluster_count += self.measure.atom_count
        self.scale = self.measure.scale
        self.remove_empty_clusters()
        if self.cluster_count > self.capacity:
            raise OverflowError("The number of clusters exceeds capacity.")
        return 0

    cdef int update_labels(self) except -1 nogil:
        Chain.update_labels(self)
        self.completed_sweep_count += 1
        if self.completed_sweep_count % self.sweeps_per_transition == 0:
            self.run_surrogate_transition()
        return 0
