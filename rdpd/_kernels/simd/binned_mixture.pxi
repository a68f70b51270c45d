# A surrogate for a mixture's likelihood, which replaces each bin of rows by two points of equal mean and variance.

cdef enum:
    MAX_FREE_ATOMS = 128  # in a surrogate transition

cdef double MIN_DENSITY = 1e-280


cdef struct Measure:
    Py_ssize_t atom_count
    double scale
    double[MAX_FREE_ATOMS] atoms
    double[MAX_FREE_ATOMS] weights  # unnormalized, in units of rows


cdef struct MeasureGradient:
    double log_scale
    double[MAX_FREE_ATOMS] atoms
    double[MAX_FREE_ATOMS] weights


cdef class BinnedMixture:
    """The binned likelihood of a Measure. `bin_indices` has one entry per row, and `bin_centers` one per bin."""

    cdef Component component
    cdef const Py_ssize_t[::1] bin_indices
    cdef const double[::1] bin_centers
    cdef double[:, ::1] moments  # by bin: the sums of powers 0, 1 and 2 of the offsets from its center
    cdef Py_ssize_t padded_size  # of the arrays by point
    cdef double row_count
    # Arrays by point:
    cdef double[::1] points, point_weights, mixture_density, workspace
    cdef double[::1] scale_derivatives  # of the sum of the weighted standard densities, with respect to the log scale
    # Arrays by atom and point:
    cdef double[:, ::1] densities  # has two extra rows for proposed atoms
    cdef double[:, ::1] location_derivatives  # of `densities`, with respect to atom / scale

    def __init__(self, Component component, bin_indices, bin_centers):
        cdef Py_ssize_t capacity = get_padded_size(2 * len(bin_centers))
        self.component = component
        self.bin_indices = bin_indices.astype(np.intp)
        self.bin_centers = bin_centers
        self.moments = np.empty((len(bin_centers), 3))
        self.points, self.point_weights, self.mixture_density, self.workspace, self.scale_derivatives = (
            allocate_aligned(5, capacity)
        )
        self.densities = allocate_aligned(MAX_FREE_ATOMS + 2, capacity)
        self.location_derivatives = allocate_aligned(MAX_FREE_ATOMS, capacity)

    cdef void bin_rows(self, const double* y, const Py_ssize_t* indices, Py_ssize_t row_count) noexcept nogil:
        """Set `points` and `point_weights` to represent `y`, the responses of the rows `indices`."""
        cdef Py_ssize_t i, b
        cdef Py_ssize_t point_count = 0
        cdef double offset, mean, sd, bin_size
        fill(&self.moments[0, 0], 0, 3 * self.moments.shape[0])
        for i in range(row_count):
            b = self.bin_indices[indices[i]]
            offset = y[i] - self.bin_centers[b]
            self.moments[b, 0] += 1
            self.moments[b, 1] += offset
            self.moments[b, 2] += offset * offset
        for b in range(self.moments.shape[0]):
            bin_size = self.moments[b, 0]
            if bin_size == 1:
                self.points[point_count] = self.bin_centers[b] + self.moments[b, 1]
                self.point_weights[point_count] = 1
                point_count += 1
            elif bin_size:
                mean = self.moments[b, 1] / bin_size
                sd = sqrt(at_least(self.moments[b, 2] / bin_size - mean * mean, 0))
                self.points[point_count] = self.bin_centers[b] + mean - sd
                self.points[point_count + 1] = self.bin_centers[b] + mean + sd
                self.point_weights[point_count] = bin_size / 2
                self.point_weights[point_count + 1] = bin_size / 2
                point_count += 2
        self.padded_size = get_padded_size(point_count)
        self.row_count = row_count
        for i in range(point_count, self.padded_size):
            self.points[i] = self.points[0]
            self.point_weights[i] = 0

    cdef int evaluate_atom(
        self, Py_ssize_t k, double atom, double scale, double weight, bint has_derivatives
    ) except -1 nogil:
        """Set `densities[k]`. If `has_derivatives`, set `location_derivatives[k]` and add to `scale_derivatives`."""
        cdef const double* z = self.component.z
        cdef const double* score = self.component.block.score
        cdef double* out
        cdef double* location_derivatives
        cdef double* scale_derivatives
        cdef Py_ssize_t i, block_size
        cdef Py_ssize_t start = 0
        self.component.block.requires_score = has_derivatives
        while start < self.padded_size:
            block_size = min(<Py_ssize_t>BLOCK, self.padded_size - start)
            out = &self.densities[k, start]
            self.component.evaluate_block(&self.points[start], block_size, atom, scale, out)
            # The lower bound prevents subnormal products, which are slow.
            for i in range(block_size):
                out[i] = exp(at_least(out[i], -600))
            if has_derivatives:
                location_derivatives = &self.location_derivatives[k, start]
                scale_derivatives = &self.scale_derivatives[start]
                for i in range(block_size):
                    location_derivatives[i] = out[i] * score[i]
                for i in range(block_size):
                    scale_derivatives[i] += weight * location_derivatives[i] * z[i]
            start += block_size
        self.component.block.requires_score = False
        return 0

    cdef void add_atom_density(self, double* out, Py_ssize_t k, double weight) noexcept nogil:
        """Add `weight * densities[k]` to `out`."""
        cdef const double* density = &self.densities[k, 0]
        cdef Py_ssize_t i
        for i in range(self.padded_size):
            out[i] += weight * density[i]

    cdef void copy_atom_density(self, Py_ssize_t destination, Py_ssize_t source) noexcept nogil:
        if destination != source:
            memcpy(&self.densities[destination, 0], &self.densities[source, 0], self.padded_size * sizeof(double))

    cdef void update_mixture_density(self, const Measure* measure) noexcept nogil:
        """Set `mixture_density` from `densities` and the weights of `measure`."""
        cdef Py_ssize_t k
        fill(&self.mixture_density[0], 0, self.padded_size)
        for k in range(measure.atom_count):
            self.add_atom_density(&self.mixture_density[0], k, measure.weights[k])

    cdef int evaluate_measure(self, const Measure* measure, MeasureGradient* gradient) except -1 nogil:
        """Set the densities for `measure` and, unless `gradient` is NULL, the gradient of its log likelihood."""
        cdef double* ratios = &self.workspace[0]
        cdef const double* point_weights = &self.point_weights[0]
        cdef const double* mixture_density = &self.mixture_density[0]
        cdef Py_ssize_t i, k
        fill(&self.scale_derivatives[0], 0, self.padded_size)
        for k in range(measure.atom_count):
            self.evaluate_atom(k, measure.atoms[k], measure.scale, measure.weights[k], gradient != NULL)
        self.update_mixture_density(measure)
        if gradient == NULL:
            return 0
        for i in range(self.padded_size):
            ratios[i] = point_weights[i] / mixture_density[i]
        for k in range(measure.atom_count):
            gradient.weights[k] = dot(ratios, &self.densities[k, 0], self.padded_size)
            gradient.atoms[k] = (
                dot(ratios, &self.location_derivatives[k, 0], self.padded_size) * measure.weights[k] / measure.scale
            )
        gradient.log_scale = dot(ratios, &self.scale_derivatives[0], self.padded_size) - self.row_count
        return 0

    cdef double* copy_mixture_density(self) noexcept nogil:
        """Copy `mixture_density` to `workspace`, and return the copy, which the caller may modify."""
        memcpy(&self.workspace[0], &self.mixture_density[0], self.padded_size * sizeof(double))
        return &self.workspace[0]

    cdef double compute_log_likelihood(self, double* density, double scale) noexcept nogil:
        """Return the log likelihood for the mixture `density` at `points`. This overwrites `density`."""
        cdef Py_ssize_t i
        for i in range(self.padded_size):
            density[i] = log(at_least(density[i], MIN_DENSITY))
        return dot(density, &self.point_weights[0], self.padded_size) - self.row_count * log(scale)
