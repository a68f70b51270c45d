"""Log densities that are composed of other densities, or defined by a few matrices."""

from libc.math cimport INFINITY, sqrt
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dgemm

from rdpd._kernels.interfaces cimport Density, allocate, release

import numpy as np

cdef enum:
    TILE_SIZE = 128  # points per tile; small enough that temporaries stay in cache


cdef void add_matrix_product(
    double* out, const double* left, const double[:, ::1] right, Py_ssize_t row_count, bint is_transposed
) noexcept nogil:
    """Add `left @ right` to `out`, or `left @ right.T` if `is_transposed`. All matrices are row-major."""
    cdef int m = row_count
    cdef int n = right.shape[0] if is_transposed else right.shape[1]
    cdef int k = right.shape[1] if is_transposed else right.shape[0]
    cdef int stride = right.shape[1]
    cdef double one = 1
    cdef char* operation = b"T" if is_transposed else b"N"
    dgemm(operation, b"N", &n, &m, &k, &one, <double*>&right[0, 0], &stride, <double*>left, &k, &one, out, &n)


cdef inline double compute_inner_product(const double* a, const double* b, Py_ssize_t length) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(length):
        total += a[i] * b[i]
    return total


cdef to_contiguous(array):
    return np.ascontiguousarray(array, np.float64)


cdef void transform_points(
    double* out, const double* points, Py_ssize_t point_count, const double[::1] shift, const double[:, ::1] matrix
) noexcept nogil:
    """Write `shift + matrix @ x` to `out` for each row x of `points`."""
    cdef Py_ssize_t i, j
    cdef Py_ssize_t d = shift.shape[0]
    for i in range(point_count):
        for j in range(d):
            out[i * d + j] = shift[j]
    add_matrix_product(out, points, matrix, point_count, True)


def apply_affine(points, shift, matrix):
    """Return `shift + matrix @ x` along the last axis of `points`. NumPy broadcasts slowly over such a short axis."""
    if points.ndim != 2 or not len(points):
        return points @ matrix.T + shift
    cdef const double[:, ::1] x = to_contiguous(points)
    cdef const double[:, ::1] matrix_view = to_contiguous(matrix)
    cdef const double[::1] shift_view = to_contiguous(shift)
    if x.shape[1] != matrix_view.shape[1] or shift_view.shape[0] != matrix_view.shape[0]:
        raise ValueError(
            f"matrix must have shape (len(shift), points.shape[-1]) = {(len(shift), points.shape[1])}; "
            f"got {np.shape(matrix)}."
        )
    result = np.empty((x.shape[0], matrix_view.shape[0]))
    cdef double[:, ::1] out = result
    transform_points(&out[0, 0], &x[0, 0], x.shape[0], shift_view, matrix_view)
    return result


def compute_squared_norms(const double[:, ::1] points):
    """Return the squared Euclidean norm of each row of `points`."""
    result = np.empty(points.shape[0])
    cdef double[::1] out = result
    cdef Py_ssize_t i
    for i in range(points.shape[0]):
        out[i] = compute_inner_product(&points[i, 0], &points[i, 0], points.shape[1])
    return result


cdef class TiledDensity(Density):
    """Base class of densities that evaluate up to TILE_SIZE points at a time. Subclasses override `accumulate_tile`."""

    cdef Py_ssize_t workspace_size  # doubles per point; the workspace is zeroed before each tile

    cdef int accumulate_tile(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients, double* workspace
    ) except -1 nogil:
        return 0

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t tile_size
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t d = self.dimension
        cdef double* workspace = allocate(min(point_count, <Py_ssize_t>TILE_SIZE) * self.workspace_size)
        try:
            while start < point_count:
                tile_size = min(point_count - start, <Py_ssize_t>TILE_SIZE)
                memset(workspace, 0, sizeof(double) * tile_size * self.workspace_size)
                self.accumulate_tile(
                    points + start * d, tile_size, values + start,
                    NULL if gradients == NULL else gradients + start * d, workspace,
                )
                start += tile_size
        finally:
            release(workspace)
        return 0


cdef class Sum(Density):
    """The sum of two or more log densities of equal dimension."""

    cdef Density first, second

    def __init__(self, Density first, Density second, *others):
        self.first = first
        self.second = Sum(second, *others) if others else second
        self.dimension = first.dimension
        self.cost_ns = first.cost_ns + self.second.cost_ns
        if second.dimension != first.dimension:
            raise ValueError(f"The densities must have equal dimension; got {first.dimension} and {second.dimension}.")

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        self.first.accumulate(points, point_count, values, gradients)
        return self.second.accumulate(points, point_count, values, gradients)

    def compute_curvature(self, point):
        """Return the value, the gradient and the negative Hessian at `point`."""
        return tuple([a + b for a, b in zip(self.first.compute_curvature(point), self.second.compute_curvature(point))])


cdef class Affine(TiledDensity):
    """The log density `weight * inner(shift + matrix @ x)`."""

    cdef Density inner
    cdef const double[::1] shift
    cdef const double[:, ::1] matrix
    cdef double weight

    def __init__(self, Density inner, shift, matrix, double weight=1):
        self.inner = inner
        self.shift = to_contiguous(shift)
        self.matrix = to_contiguous(matrix)
        self.weight = weight
        self.dimension = self.matrix.shape[1]
        self.workspace_size = 2 * inner.dimension + 1
        self.cost_ns = inner.cost_ns + 0.1 * self.dimension * inner.dimension
        if not self.shift.shape[0] == self.matrix.shape[0] == inner.dimension:
            raise ValueError(
                f"len(shift) and len(matrix) must equal inner.dimension = {inner.dimension}; "
                f"got {self.shift.shape[0]} and {self.matrix.shape[0]}."
            )

    cdef int accumulate_tile(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients, double* workspace
    ) except -1 nogil:
        cdef Py_ssize_t i
        cdef Py_ssize_t d = self.inner.dimension
        cdef double* inner_gradients = workspace + point_count * d
        cdef double* inner_values = inner_gradients + point_count * d
        transform_points(workspace, points, point_count, self.shift, self.matrix)
        self.inner.accumulate(workspace, point_count, inner_values, NULL if gradients == NULL else inner_gradients)
        for i in range(point_count):
            values[i] += self.weight * inner_values[i]
        if gradients != NULL:
            for i in range(point_count * d):
                inner_gradients[i] *= self.weight
            add_matrix_product(gradients, inner_gradients, self.matrix, point_count, False)
        return 0

    def compute_curvature(self, point):
        """Return the value, the gradient and the negative Hessian at `point`."""
        matrix = np.asarray(self.matrix)
        value, gradient, hessian = self.inner.compute_curvature(matrix @ point + self.shift)
        return self.weight * value, self.weight * gradient @ matrix, self.weight * matrix.T @ hessian @ matrix


cdef class Polynomial(TiledDensity):
    """The log density `constant + slope @ x - x @ precision @ x / 2`."""

    cdef double constant
    cdef const double[::1] slope
    cdef const double[:, ::1] precision
    cdef bint has_quadratic_term

    def __init__(self, double constant, slope, precision):
        self.constant = constant
        self.slope = to_contiguous(slope)
        self.precision = to_contiguous(precision)
        self.dimension = self.slope.shape[0]
        self.workspace_size = self.dimension
        self.has_quadratic_term = np.count_nonzero(precision) > 0
        cdef double quadratic_cost = 0.1 * self.dimension if self.has_quadratic_term else 0
        self.cost_ns = self.dimension * (1 + quadratic_cost)

    cdef int accumulate_tile(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients, double* workspace
    ) except -1 nogil:
        cdef Py_ssize_t row, j
        cdef Py_ssize_t d = self.dimension
        cdef double total
        if self.has_quadratic_term:
            add_matrix_product(workspace, points, self.precision, point_count, False)
        for row in range(point_count):
            total = self.constant
            for j in range(d):
                total += points[row * d + j] * (self.slope[j] - 0.5 * workspace[row * d + j])
            values[row] += total
        if gradients != NULL:
            for row in range(point_count):
                for j in range(d):
                    gradients[row * d + j] += self.slope[j] - workspace[row * d + j]
        return 0


cdef class SoftEllipsoidConstraint(Density):
    """A log density that is 0 where `sqrt(x @ metric @ x) < radius`, and Gaussian with sd `softness` outside."""

    cdef const double[:, ::1] metric
    cdef double radius, softness
    cdef double inscribed_squared_radius  # of a ball that the ellipsoid contains

    def __init__(self, metric, double radius, double softness):
        self.metric = to_contiguous(metric)
        self.radius = radius
        self.softness = softness
        self.dimension = len(metric)
        self.cost_ns = len(metric)
        self.inscribed_squared_radius = radius * radius / (np.abs(metric).sum(1).max() + 1e-300)

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t row, j
        cdef Py_ssize_t d = self.dimension
        cdef const double* x
        cdef double distance, excess
        cdef double* metric_product = allocate(d)
        for row in range(point_count):
            x = points + row * d
            if compute_inner_product(x, x, d) <= self.inscribed_squared_radius:
                continue
            memset(metric_product, 0, sizeof(double) * d)
            add_matrix_product(metric_product, x, self.metric, 1, False)
            distance = sqrt(compute_inner_product(x, metric_product, d))
            excess = (distance - self.radius) / self.softness
            if excess > 0:
                values[row] -= 0.5 * excess * excess
                if gradients != NULL:
                    for j in range(d):
                        gradients[row * d + j] -= excess / (self.softness * distance) * metric_product[j]
        release(metric_product)
        return 0


cdef class Box(Density):
    """A log density that is 0 where `lower <= x <= upper`, and -inf elsewhere."""

    cdef const double[::1] lower, upper

    def __init__(self, lower, upper):
        self.lower = to_contiguous(lower)
        self.upper = to_contiguous(upper)
        self.dimension = len(lower)
        self.cost_ns = len(lower)

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        cdef Py_ssize_t row, j
        cdef Py_ssize_t d = self.dimension
        for row in range(point_count):
            for j in range(d):
                if not self.lower[j] <= points[row * d + j] <= self.upper[j]:
                    values[row] = -INFINITY
        return 0


cdef class Callback(Density):
    """A log density given by a Python `function` that maps shape (point_count, dimension) to (point_count,).

    Gradients are central differences, which are evaluated in the same call as the values.
    """

    cdef object function

    def __init__(self, function, Py_ssize_t dimension):
        self.function = function
        self.dimension = dimension
        self.cost_ns = 200

    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        with gil:
            self.call_function(np.array(<const double[:point_count, :self.dimension]>points), values, gradients)
        return 0

    cdef call_function(self, points, double* values, double* gradients):
        cdef Py_ssize_t row, j
        cdef Py_ssize_t d = self.dimension
        steps = np.zeros((1, d)) if gradients == NULL else 1e-5 * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)])
        batch = (points[:, None] + steps).reshape(-1, d)
        cdef const double[:, ::1] results = to_contiguous(self.function(batch)).reshape(len(points), len(steps))
        cdef double difference
        for row in range(results.shape[0]):
            values[row] += results[row, 0]
            if gradients != NULL:
                for j in range(d):
                    difference = results[row, 1 + j] - results[row, 1 + d + j]
                    gradients[row * d + j] += difference / 2e-5 if -INFINITY < difference < INFINITY else 0
