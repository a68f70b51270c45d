# A marginal sampler for a Dirichlet-process location mixture with any component density and any base distribution.
#
# Labels are updated by Neal's algorithm 8 with Favaro and Teh's reuse of the empty clusters, so that the densities of a
# block of rows can be precomputed in vectorized loops. Split-merge moves change large clusters in a single step.

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport M_PI, cos

from rdpd._kernels.interfaces cimport Density
from rdpd._kernels.simd.special cimport log_gamma


cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void* state
        double (*next_double)(void* state) noexcept nogil

cdef enum:
    AUXILIARY_COUNT = 2  # empty clusters to which each row may be assigned
    CLUSTER_STRIDE = 264  # between clusters' densities; a stride of BLOCK would map them all to two cache sets


cdef inline double evaluate_log_prior(Density prior, double x, (double, double) bounds) except? 1 nogil:
    """Return the log density of the univariate `prior` at `x`, or -inf outside `bounds`."""
    cdef double value = 0
    if not bounds[0] <= x <= bounds[1]:
        return -INFINITY
    prior.accumulate(&x, 1, &value, NULL)
    return value


cdef class Chain:
    """A Markov chain over the `labels` of `y`, the `atoms`, the scale and the concentration.

    `width` is the approximate sd of `component` at unit scale, and `capacity` is the maximum number of clusters.
    `base` is (log density of an atom, lower bound, upper bound, draw_atoms), where `draw_atoms(draw_count)` samples the
    base distribution. `scale` and `concentration` are each (initial value, prior, bounds), where the prior and its
    bounds apply to the logarithm, and the prior is None for a known value.
    """

    cdef Component component
    cdef object generator  # owns the memory of `bit_generator`
    cdef object draw_atoms
    cdef bitgen_t* bit_generator
    cdef Density base, scale_prior, concentration_prior
    cdef double scale, concentration, width
    cdef (double, double) atom_bounds, log_scale_bounds, log_concentration_bounds
    cdef Py_ssize_t row_count, cluster_count, capacity
    # Arrays by row:
    cdef const double[::1] y
    cdef Py_ssize_t[::1] row_labels
    cdef double[::1] log_densities  # the standard log density under the row's cluster
    cdef double[::1] row_workspace
    cdef Py_ssize_t[::1] selected_indices  # the rows that take part in a move
    cdef double[::1] selected_y
    # Arrays by cluster:
    cdef double[::1] atoms, cluster_sizes, proposed_atoms, cluster_workspace
    cdef Py_ssize_t[::1] compacted_labels
    cdef double[:, ::1] density_ratios  # by cluster and row of the current block
    cdef Py_ssize_t[AUXILIARY_COUNT] auxiliary_labels
    # Draws from the base distribution, of which the first `buffered_atom_count` are unused:
    cdef double[::1] atom_buffer
    cdef Py_ssize_t buffered_atom_count

    def __init__(
        self, Component component, double width, y, labels, atoms, Py_ssize_t capacity, base, scale, concentration,
        generator,
    ):
        self.component = component
        self.width = width
        self.y = y
        self.row_count = len(y)
        self.generator = generator
        self.bit_generator = <bitgen_t*>PyCapsule_GetPointer(generator.bit_generator.capsule, "BitGenerator")
        self.base, lower, upper, self.draw_atoms = base
        self.atom_bounds = (lower, upper)
        self.scale, self.scale_prior, self.log_scale_bounds = scale
        self.concentration, self.concentration_prior, self.log_concentration_bounds = concentration
        self.cluster_count = len(atoms)
        self.capacity = capacity + AUXILIARY_COUNT
        self.row_labels = labels.astype(np.intp)
        self.selected_indices = np.empty(self.row_count, np.intp)
        self.compacted_labels = np.empty(self.capacity, np.intp)
        self.log_densities, self.row_workspace, self.selected_y = np.zeros((3, self.row_count + PAD))
        self.atoms = np.resize(atoms, self.capacity)
        self.cluster_sizes = np.bincount(labels, minlength=self.capacity).astype(np.float64)
        self.proposed_atoms, self.cluster_workspace = np.zeros((2, self.capacity))
        self.density_ratios = allocate_aligned(self.capacity, CLUSTER_STRIDE)
        self.compute_log_densities(self.atoms, self.scale, self.log_densities)

    cdef inline double draw_uniform(self) noexcept nogil:
        """Return a uniform variate in (0, 1]."""
        return 1 - self.bit_generator.next_double(self.bit_generator.state)

    cdef double draw_normal(self) noexcept nogil:
        cdef double radius = sqrt(-2 * log(self.draw_uniform()))
        return radius * cos(2 * M_PI * self.draw_uniform())

    cdef Py_ssize_t draw_index(self, Py_ssize_t limit) noexcept nogil:
        """Return a uniform index below `limit`."""
        return <Py_ssize_t>((1 - self.draw_uniform()) * limit)

    cdef double draw_gamma(self, double shape) noexcept nogil:
        """Return a gamma variate with `shape >= 1`, by Marsaglia and Tsang's method."""
        cdef double x, v
        cdef double d = shape - 1.0 / 3
        while True:
            x = self.draw_normal()
            v = 1 + x / sqrt(9 * d)
            v = v * v * v
            if v > 0 and log(self.draw_uniform()) < x * x / 2 + d - d * v + d * log(v):
                return d * v

    cdef double draw_atom(self) except? 1 nogil:
        """Return a draw from the base distribution."""
        if not self.buffered_atom_count:
            with gil:
                self.atom_buffer = self.draw_atoms(16384)
                self.buffered_atom_count = self.atom_buffer.shape[0]
        self.buffered_atom_count -= 1
        return self.atom_buffer[self.buffered_atom_count]

    cdef double compute_log_base(self, double atom) except? 1 nogil:
        return evaluate_log_prior(self.base, atom, self.atom_bounds)

    cdef int compute_log_densities(self, double[::1] atoms, double scale, double[::1] out) except -1 nogil:
        """Write to `out` the standard log density of each row under the atom of its cluster."""
        cdef Py_ssize_t i, block_size
        cdef Py_ssize_t start = 0
        cdef double* z = self.component.z
        cdef double inverse_scale = 1 / scale
        while start < self.row_count:
            block_size = min(<Py_ssize_t>BLOCK, self.row_count - start)
            for i in range(block_size):
                z[i] = self.y[start + i] - atoms[self.row_labels[start + i]]
            for i in range(block_size):
                z[i] = clip(z[i] * inverse_scale, 1e100)
            self.component.evaluate_standard(block_size, &out[start])
            start += block_size
        return 0

    cdef Py_ssize_t allocate_cluster(self) except -1 nogil:
        """Return the label of an empty cluster, appending one if necessary."""
        cdef Py_ssize_t k
        for k in range(self.cluster_count):
            if self.cluster_sizes[k] == 0:
                return k
        if self.cluster_count >= self.capacity:
            raise OverflowError("The number of clusters exceeds capacity.")
        self.cluster_count += 1
        return self.cluster_count - 1

    cdef int update_density_ratios(self, Py_ssize_t k, Py_ssize_t start, Py_ssize_t block_size) except -1 nogil:
        """Set `density_ratios[k]` to a block's densities under cluster `k`, divided by `exp(log_densities)`."""
        cdef double* out = &self.density_ratios[k, 0]
        cdef const double* log_densities = &self.log_densities[start]
        cdef Py_ssize_t i
        self.component.evaluate_block(&self.y[start], block_size, self.atoms[k], self.scale, out)
        for i in range(block_size):
            out[i] = exp(at_most(out[i] - log_densities[i], MAX_LOG_RATIO))
        return 0

    cdef Py_ssize_t create_auxiliary_cluster(self, Py_ssize_t j) except -1 nogil:
        """Set `auxiliary_labels[j]` to an empty cluster with an atom from the base distribution. Return its label."""
        cdef Py_ssize_t k = self.allocate_cluster()
        self.atoms[k] = self.draw_atom()
        self.cluster_sizes[k] = self.concentration / <double>AUXILIARY_COUNT
        self.auxiliary_labels[j] = k
        return k

    cdef int update_block_labels(self, Py_ssize_t start, Py_ssize_t block_size) except -1 nogil:
        """Draw the label of each row of one block from its conditional distribution."""
        cdef double* masses = &self.cluster_sizes[0]
        cdef double* cumulative_masses = &self.cluster_workspace[0]
        cdef const double* density_ratios = &self.density_ratios[0, 0]
        cdef double total, threshold
        cdef Py_ssize_t i, j, k, old_label, new_label
        for j in range(AUXILIARY_COUNT):
            self.create_auxiliary_cluster(j)
        for k in range(self.cluster_count):
            self.update_density_ratios(k, start, block_size)
        for i in range(block_size):
            old_label = self.row_labels[start + i]
            masses[old_label] -= 1
            if masses[old_label] == 0:
                # The emptied cluster replaces a random auxiliary cluster.
                j = self.draw_index(AUXILIARY_COUNT)
                masses[self.auxiliary_labels[j]] = 0
                masses[old_label] = self.concentration / <double>AUXILIARY_COUNT
                self.auxiliary_labels[j] = old_label
            total = 0
            for k in range(self.cluster_count):
                total += masses[k] * density_ratios[k * CLUSTER_STRIDE + i]
                cumulative_masses[k] = total
            threshold = total * self.draw_uniform()
            new_label = 0
            for k in range(self.cluster_count):
                new_label += cumulative_masses[k] < threshold
            self.row_labels[start + i] = new_label
            masses[new_label] += 1
            for j in range(AUXILIARY_COUNT):
                if new_label == self.auxiliary_labels[j]:
                    masses[new_label] = 1
                    self.update_density_ratios(self.create_auxiliary_cluster(j), start, block_size)
        for j in range(AUXILIARY_COUNT):
            masses[self.auxiliary_labels[j]] = 0
        return 0

    cdef void remove_empty_clusters(self) noexcept nogil:
        cdef Py_ssize_t i, k
        cdef Py_ssize_t nonempty_count = 0
        for k in range(self.cluster_count):
            self.compacted_labels[k] = nonempty_count
            self.atoms[nonempty_count] = self.atoms[k]
            self.cluster_sizes[nonempty_count] = self.cluster_sizes[k]
            nonempty_count += self.cluster_sizes[k] > 0
        self.cluster_count = nonempty_count
        for i in range(self.row_count):
            self.row_labels[i] = self.compacted_labels[self.row_labels[i]]

    cdef int update_atoms(self, double exponent) except -1 nogil:
        """Take a random-walk Metropolis step for each atom, with an sd proportional to `cluster_size**-exponent`."""
        cdef Py_ssize_t i, k
        cdef double step_size
        cdef double max_step_size = (self.atom_bounds[1] - self.atom_bounds[0]) / 2
        # `cluster_workspace` accumulates the log acceptance ratio minus the log of a uniform variate.
        for k in range(self.cluster_count):
            step_size = 2.4 * self.width * self.scale * exp(-exponent * log(self.cluster_sizes[k]))
            self.proposed_atoms[k] = self.atoms[k] + self.draw_normal() * at_most(step_size, max_step_size)
            self.cluster_workspace[k] = (
                self.compute_log_base(self.proposed_atoms[k]) - self.compute_log_base(self.atoms[k])
                - log(self.draw_uniform())
            )
        self.compute_log_densities(self.proposed_atoms, self.scale, self.row_workspace)
        for i in range(self.row_count):
            self.cluster_workspace[self.row_labels[i]] += self.row_workspace[i] - self.log_densities[i]
        for k in range(self.cluster_count):
            if self.cluster_workspace[k] > 0:
                self.atoms[k] = self.proposed_atoms[k]
        for i in range(self.row_count):
            self.log_densities[i] = (
                self.row_workspace[i] if self.cluster_workspace[self.row_labels[i]] > 0 else self.log_densities[i]
            )
        return 0

    cdef int update_scale(self) except -1 nogil:
        """Take a random-walk Metropolis step for the log scale."""
        cdef double log_scale = log(self.scale)
        cdef double step = self.draw_normal() * 1.7 / sqrt(self.row_count)
        cdef double log_ratio = -self.row_count * step
        cdef Py_ssize_t i
        log_ratio += (
            evaluate_log_prior(self.scale_prior, log_scale + step, self.log_scale_bounds)
            - evaluate_log_prior(self.scale_prior, log_scale, self.log_scale_bounds)
        )
        self.compute_log_densities(self.atoms, self.scale * exp(step), self.row_workspace)
        for i in range(self.row_count):
            log_ratio += self.row_workspace[i] - self.log_densities[i]
        if log(self.draw_uniform()) < log_ratio:
            self.scale *= exp(step)
            for i in range(self.row_count):
                self.log_densities[i] = self.row_workspace[i]
        return 0

    cdef double compute_concentration_log_density(self, double x) except? 1 nogil:
        """Return the conditional log density of `x`, the log concentration, up to a constant."""
        return (
            evaluate_log_prior(self.concentration_prior, x, self.log_concentration_bounds)
            + self.cluster_count * x + log_gamma(exp(x)) - log_gamma(exp(x) + self.row_count)
        )

    cdef int update_concentration(self) except -1 nogil:
        """Take a random-walk Metropolis step for the log concentration."""
        cdef double current = log(self.concentration)
        cdef double proposal = current + self.draw_normal() * 2 / sqrt(self.cluster_count + 1)
        if log(self.draw_uniform()) < (
            self.compute_concentration_log_density(proposal) - self.compute_concentration_log_density(current)
        ):
            self.concentration = exp(proposal)
        return 0

    cdef int split_or_merge_clusters(self) except -1 nogil:
        """Draw two anchor rows, and propose to split their common cluster or to merge their two clusters.

        A split of the atom `center` draws a `fraction` and a `separation`, and preserves the mean. The other rows are
        assigned to the two sides independently, so their assignments are marginalized out of the acceptance ratio.
        Given the assignments, `fraction` has a beta distribution.
        """
        cdef Py_ssize_t left_anchor = self.draw_index(self.row_count)
        cdef Py_ssize_t right_anchor = (left_anchor + 1 + self.draw_index(self.row_count - 1)) % self.row_count
        cdef Py_ssize_t a = self.row_labels[left_anchor]
        cdef Py_ssize_t b = self.row_labels[right_anchor]
        cdef bint is_split = a == b
        cdef Py_ssize_t i, block_size
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t selected_count = 2
        cdef double separation_sd = 2 * self.width * self.scale * exp(-2 * self.draw_uniform())
        cdef double fraction, separation, center, left, right, log_odds, log_ratio, maximum
        cdef double[BLOCK] left_terms
        cdef double[BLOCK] right_terms
        cdef double[BLOCK] merged_terms
        if is_split:
            fraction = 1 - self.draw_uniform()
            separation = separation_sd * self.draw_normal()
            center = self.atoms[a]
            left = center - (1 - fraction) * separation
            right = center + fraction * separation
        else:
            fraction = self.draw_gamma(self.cluster_sizes[a])
            fraction /= fraction + self.draw_gamma(self.cluster_sizes[b])
            left = self.atoms[a]
            right = self.atoms[b]
            separation = right - left
            center = fraction * left + (1 - fraction) * right

        # `log_ratio` is the log acceptance ratio of the split, and its negative is that of the merge.
        log_ratio = (
            log(self.concentration) + self.compute_log_base(left) + self.compute_log_base(right)
            - self.compute_log_base(center)
        )
        log_ratio += (
            (separation / separation_sd) * (separation / separation_sd) / 2 + log(separation_sd * sqrt(2 * M_PI))
        )
        if not -INFINITY < log_ratio < 700:
            return 0
        self.selected_indices[0] = left_anchor
        self.selected_indices[1] = right_anchor
        for i in range(self.row_count):
            if ((self.row_labels[i] == a) | (self.row_labels[i] == b)) & (i != left_anchor) & (i != right_anchor):
                self.selected_indices[selected_count] = i
                selected_count += 1
        for i in range(selected_count):
            self.selected_y[i] = self.y[self.selected_indices[i]]
        log_odds = log(fraction) - log(1 - fraction)
        while start < selected_count:
            block_size = min(<Py_ssize_t>BLOCK, selected_count - start)
            self.component.evaluate_block(&self.selected_y[start], block_size, left, self.scale, left_terms)
            self.component.evaluate_block(&self.selected_y[start], block_size, right, self.scale, right_terms)
            self.component.evaluate_block(&self.selected_y[start], block_size, center, self.scale, merged_terms)
            if start == 0:  # The side of each anchor is fixed.
                right_terms[0] = -1e300
                left_terms[1] = -1e300
            # `merged_terms` becomes each row's term of `log_ratio`, and `left_terms` its probability of the left side.
            for i in range(block_size):
                maximum = at_least(left_terms[i] + log_odds, right_terms[i])
                left_terms[i] = exp(left_terms[i] + log_odds - maximum)
                right_terms[i] = exp(right_terms[i] - maximum) + left_terms[i]
                merged_terms[i] = maximum - merged_terms[i] + log(right_terms[i])
                left_terms[i] /= right_terms[i]
            for i in range(block_size):
                log_ratio += merged_terms[i]
                self.row_workspace[start + i] = left_terms[i]
            start += block_size
        log_ratio += (selected_count - 2) * log(1 - fraction) - log_odds
        if not log(self.draw_uniform()) < (log_ratio if is_split else -log_ratio):
            return 0

        if is_split:
            b = self.allocate_cluster()
            self.atoms[a] = left
            self.atoms[b] = right
            self.cluster_sizes[b] = 0
            for i in range(selected_count):
                if self.draw_uniform() > self.row_workspace[i]:
                    self.row_labels[self.selected_indices[i]] = b
                    self.cluster_sizes[b] += 1
            self.cluster_sizes[a] -= self.cluster_sizes[b]
        else:
            for i in range(selected_count):
                self.row_labels[self.selected_indices[i]] = a
            self.atoms[a] = center
            self.cluster_sizes[a] = selected_count
            self.cluster_sizes[b] = 0
        return 0

    cdef int update_labels(self) except -1 nogil:
        cdef Py_ssize_t start = 0
        while start < self.row_count:
            self.update_block_labels(start, min(<Py_ssize_t>BLOCK, self.row_count - start))
            start += BLOCK
        if self.row_count > 1:
            self.split_or_merge_clusters()
        self.remove_empty_clusters()
        return 0

    cdef int run_sweep(self) except -1 nogil:
        self.update_labels()
        self.compute_log_densities(self.atoms, self.scale, self.log_densities)
        # The conditional sd of an atom is of order 1 / cluster_size at a bound, and 1 / sqrt(cluster_size) elsewhere.
        self.update_atoms(0.5 if self.draw_uniform() < 0.7 else 0.5 + self.draw_uniform() / 2)
        if self.scale_prior is not None:
            self.update_scale()
        if self.concentration_prior is not None:
            self.update_concentration()
        return 0

    def advance(self, Py_ssize_t sweep_count):
        """Run `sweep_count` sweeps, and return the atoms, the cluster sizes, the scale and the concentration.

        Raise OverflowError if the number of clusters exceeds `capacity`.
        """
        with nogil:
            for _ in range(sweep_count):
                self.run_sweep()
        return (
            np.array(self.atoms[:self.cluster_count]), np.array(self.cluster_sizes[:self.cluster_count]), self.scale,
            self.concentration,
        )

    def get_labels(self):
        """Return a copy of each row's cluster label."""
        return np.array(self.row_labels)
