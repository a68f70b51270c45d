"""Base classes for the interfaces declared in `interfaces.pxd`."""

from libc.math cimport INFINITY, NAN, isnan
from libc.stdlib cimport free, malloc

import numpy as np

PADDING = PAD


cdef double* allocate(Py_ssize_t double_count) except NULL nogil:
    """Return memory aligned to a cache line, to be freed by `release`. Unaligned AVX-512 loads take twice as long."""
    cdef char* allocation = <char*>malloc(8 * double_count + 72)
    if allocation == NULL:
        with gil:
            raise MemoryError
    cdef char** aligned = <char**>((<size_t>allocation + 71) & ~(<size_t>63))
    (aligned - 1)[0] = allocation
    return <double*>aligned


cdef void release(double* memory) noexcept nogil:
    free((<char**>memory - 1)[0])


def allocate_aligned(Py_ssize_t row_count, Py_ssize_t column_count):
    """Return an uninitialized matrix of shape (row_count, column_count) that is aligned to a cache line."""
    allocation = np.empty(row_count * column_count + 8)
    cdef double[::1] view = allocation
    cdef Py_ssize_t offset = (-<size_t>&view[0] & 63) // 8
    return allocation[offset:offset + row_count * column_count].reshape(row_count, column_count)


cdef class Family:
    cdef int compute_log_density(self, Block* block) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int compute_partial_log_density(self, Block* block) except -1 nogil:
        return self.compute_log_density(block)

    cdef double compute_power_sum(self, Block* block, const double* weights) noexcept nogil:
        return NAN

    cdef int compute_integral(self, Block* block) except -1 nogil:
        with gil:
            raise NotImplementedError


cdef class Predictor:
    def declare_terms(self, Py_ssize_t dimension, parameter_indices, is_varying):
        """Record, for each linear predictor, the indices of its parameters and whether it varies between rows."""
        term_offsets = [0]
        flat_indices = []
        for indices in parameter_indices:
            flat_indices.extend(indices)
            term_offsets.append(len(flat_indices))
        self.dimension = dimension
        self.linear_predictor_count = len(parameter_indices)
        self.term_count = len(flat_indices)
        self.term_offsets = np.array(term_offsets, np.intp)
        self.parameter_indices = np.array(flat_indices, np.intp)
        self.is_varying = np.array(is_varying, np.uint8)

    def get_declared_terms(self):
        """Return the `parameter_indices` and `is_varying` that were passed to `declare_terms`, as lists."""
        offsets = list(self.term_offsets)
        flat_indices = list(self.parameter_indices)
        return [flat_indices[start:stop] for start, stop in zip(offsets, offsets[1:])], list(self.is_varying)

    def get_first_free_index(self):
        """Return the index of the first linear predictor that has a term, or of the last one if none has."""
        cdef Py_ssize_t k = 0
        while k + 1 < self.linear_predictor_count and self.term_offsets[k + 1] == 0:
            k += 1
        return k

    cdef int initialize_states(
        self, const double* points, Py_ssize_t point_count, double* states, bint requires_jacobian
    ) except -1 nogil:
        return 0

    cdef void compute_eta(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil:
        pass

    cdef void compute_group_eta(
        self, const double* points, Py_ssize_t point_count, double* states, Block* block, double* workspace
    ) noexcept nogil:
        cdef Block point_block = block[0]
        cdef Py_ssize_t j
        for j in range(point_count):
            point_block.eta = block.eta + j * self.linear_predictor_count * BLOCK
            self.compute_eta(points + j * self.dimension, states + j * self.state_size, &point_block, NULL, workspace)


cdef class Density:
    cdef int accumulate(
        self, const double* points, Py_ssize_t point_count, double* values, double* gradients
    ) except -1 nogil:
        with gil:
            raise NotImplementedError

    def compute_values(self, points):
        """Return the log density at each row of `points`, with -inf where it is undefined."""
        return evaluate_density(self, points, None)

    def compute_gradients(self, points):
        """Return the log density and its gradient at each row of `points`."""
        gradients = np.zeros((len(points), self.dimension))
        return evaluate_density(self, points, gradients), gradients

    def compute_curvature(self, point):
        """Return the log density, its gradient and its negative Hessian (by central differences) at `point`."""
        cdef Py_ssize_t d = self.dimension
        steps = 1e-5 * np.eye(d)
        values, gradients = self.compute_gradients(np.vstack([point, point + steps, point - steps]))
        difference = (gradients[1 + d:] - gradients[1:1 + d]) / 4e-5
        return values[0], gradients[0], difference + difference.T


cdef evaluate_density(Density density, points, double[:, ::1] gradients):
    """Return the log density at each row of `points`, and add its gradient to `gradients` unless that is None."""
    cdef const double[:, ::1] x = np.ascontiguousarray(points, np.float64)
    if x.shape[1] != density.dimension:
        raise ValueError(f"points must have dimension = {density.dimension} columns; got {x.shape[1]}.")
    result = np.zeros(x.shape[0])
    cdef double[::1] values = result
    cdef double* gradient_pointer = NULL if gradients is None else &gradients[0, 0]
    cdef Py_ssize_t i
    with nogil:
        if x.shape[0]:
            density.accumulate(&x[0, 0], x.shape[0], &values[0], gradient_pointer)
        for i in range(x.shape[0]):
            if isnan(values[i]):
                values[i] = -INFINITY
    return result
