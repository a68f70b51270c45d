"""Densities of location mixtures, and their sampler."""

from libc.math cimport INFINITY, copysign, fabs, sqrt
from libc.string cimport memcpy

from rdpd._kernels.interfaces cimport BLOCK, PAD, Block, Family
from rdpd._kernels.simd.sums cimport dot, fill
from rdpd._kernels.simd.vecmath cimport at_least, at_most, clip, exp, log, log1p

import numpy as np

from rdpd._kernels.interfaces import allocate_aligned

# Log ratios of densities are clipped here, so that weighted sums of the ratios cannot overflow.
cdef double MAX_LOG_RATIO = 600


# The cells of a lookup table have equal width in sign(z) * sqrt(log1p(|z|)).
cdef enum:
    CELLS_PER_UNIT = 1024
    CELLS_PER_SIDE = 3840  # covers |z| up to 1e6


def get_table_layout():
    """Return the number of lookup table cells per unit, and on each side of 0."""
    return CELLS_PER_UNIT, CELLS_PER_SIDE


cdef inline Py_ssize_t get_padded_size(Py_ssize_t length) noexcept nogil:
    return (length + PAD - 1) // PAD * PAD


cdef class Component:
    """Evaluates a location-scale `family` with fixed `shapes`, one block at a time. It is not thread-safe.

    The optional `lookup_table` holds the four coefficients of a cubic approximation to the standard log density for
    each cell, or NaN for cells in which `family` must be called.
    """

    cdef Family family
    cdef Block block
    cdef double[:, ::1] buffers
    cdef unsigned char[::1] is_varying  # by linear predictor; all false
    cdef double* z  # the standardized values of the current block
    cdef const double[:, ::1] lookup_table

    def __init__(self, Family family, shapes, lookup_table=None):
        cdef Py_ssize_t linear_predictor_count = family.linear_predictor_count
        buffers = allocate_aligned(2 + 2 * linear_predictor_count + family.scratch_buffer_count, BLOCK)
        buffers[:] = 0
        buffers[3:1 + linear_predictor_count] = np.reshape(shapes, (-1, 1))
        self.family = family
        self.lookup_table = lookup_table
        self.buffers = buffers
        self.is_varying = np.zeros(linear_predictor_count, np.uint8)
        self.z = &self.buffers[0, 0]
        self.block.y = self.z
        self.block.eta = &self.buffers[1, 0]
        self.block.score = &self.buffers[1 + linear_predictor_count, 0]
        self.block.scratch = &self.buffers[1 + 2 * linear_predictor_count, 0]
        self.block.is_varying = &self.is_varying[0]

    cdef int evaluate_standard(self, Py_ssize_t block_size, double* out) except -1 nogil:
        """Write the standard log density at `z` to `out`, which must be padded."""
        self.block.row_count = get_padded_size(block_size)
        self.block.log_density = out
        fill(self.z + block_size, self.z[0], self.block.row_count - block_size)
        if self.lookup_table is not None and self.interpolate_block():
            return 0
        return self.family.compute_log_density(&self.block)

    cdef bint interpolate_block(self) noexcept nogil:
        """Fill the outputs of `block` from `lookup_table`. Return False if the table does not cover every `z`."""
        cdef double* out = self.block.log_density
        cdef const double* z = self.z
        cdef const double* c
        cdef double u, jacobian  # the position within a cell, and the derivative of log1p(|z|) with respect to it
        cdef Py_ssize_t i, cell
        for i in range(self.block.row_count):
            out[i] = copysign(sqrt(log1p(fabs(z[i]))), z[i]) * <double>CELLS_PER_UNIT + <double>CELLS_PER_SIDE
        for i in range(self.block.row_count):
            if not 0 <= out[i] < 2 * CELLS_PER_SIDE:
                return False
            cell = <Py_ssize_t>out[i]
            c = &self.lookup_table[cell, 0]
            u = out[i] - cell
            jacobian = (
                at_least(fabs(out[i] - <double>CELLS_PER_SIDE), 0.5) * 2 / <double>(CELLS_PER_UNIT * CELLS_PER_UNIT)
            )
            out[i] = ((c[3] * u + c[2]) * u + c[1]) * u + c[0]
            if out[i] != out[i]:
                return False
            if self.block.requires_score:
                self.block.score[i] = -((3 * c[3] * u + 2 * c[2]) * u + c[1]) / (jacobian * (1 + fabs(z[i])))
        return True

    cdef int evaluate_block(
        self, const double* y, Py_ssize_t block_size, double loc, double scale, double* out
    ) except -1 nogil:
        """Write the standard log density at `(y - loc) / scale` to `out`, without the term `-log(scale)`."""
        cdef double* z = self.z
        cdef double inverse_scale = 1 / scale
        cdef Py_ssize_t i
        for i in range(block_size):
            z[i] = clip((y[i] - loc) * inverse_scale, 1e100)
        return self.evaluate_standard(block_size, out)

    def compute_log_density_table(self, const double[::1] y, const double[::1] atoms, double scale):
        """Return the log density of each `y` under each atom, with shape (len(atoms), len(y))."""
        cdef Py_ssize_t k, block_index, start
        cdef Py_ssize_t n = y.shape[0]
        result = np.empty((atoms.shape[0], get_padded_size(n)))
        cdef double[:, ::1] out = result
        with nogil:
            for k in range(atoms.shape[0]):
                for block_index in range((n + BLOCK - 1) // BLOCK):
                    start = block_index * BLOCK
                    self.evaluate_block(&y[start], min(<Py_ssize_t>BLOCK, n - start), atoms[k], scale, &out[k, start])
        result[:, :n] -= log(scale)
        return result[:, :n]

    def compute_mean_ratios(
        self, const double[::1] y, const double[::1] weights, const double[::1] log_reference, const double[::1] atoms,
        double scale,
    ):
        """Return `sum(weights * density(y) / exp(log_reference))` for the density of each of `atoms`."""
        result = np.zeros(atoms.shape[0])
        cdef double[::1] out = result
        cdef double[BLOCK] terms
        cdef double[BLOCK] padded_weights
        cdef double log_scale = log(scale)
        cdef const double* block_log_reference
        cdef Py_ssize_t i, k, block_size, padded_size
        cdef Py_ssize_t start = 0
        with nogil:
            while start < y.shape[0]:
                block_size = min(<Py_ssize_t>BLOCK, y.shape[0] - start)
                padded_size = get_padded_size(block_size)
                block_log_reference = &log_reference[start]
                for i in range(padded_size):
                    padded_weights[i] = weights[start + i] if i < block_size else 0
                for k in range(atoms.shape[0]):
                    self.evaluate_block(&y[start], block_size, atoms[k], scale, terms)
                    for i in range(block_size):
                        terms[i] = exp(at_most(terms[i] - block_log_reference[i] - log_scale, MAX_LOG_RATIO))
                    fill(&terms[0] + block_size, 0, padded_size - block_size)
                    out[k] += dot(terms, padded_weights, padded_size)
                start += block_size
        return result

    def compute_mixture_log_densities(
        self, const double[::1] y, const double[:, ::1] atoms, const double[:, ::1] masses, const double[::1] scales
    ):
        """Return the log density of each `y` under each mixture, with shape (len(atoms), len(y)).

        Mixture m is defined by `atoms[m]`, `masses[m]` and `scales[m]`. Atoms with zero mass are skipped.
        """
        result = np.empty((atoms.shape[0], y.shape[0]))
        cdef double[:, ::1] out = result
        cdef double[BLOCK] terms
        cdef double[BLOCK] maxima  # `maxima` and `totals` are the state of a streaming log-sum-exp
        cdef double[BLOCK] totals
        cdef double log_factor, term, ratio
        cdef Py_ssize_t i, k, m, block_size
        cdef Py_ssize_t start = 0
        with nogil:
            while start < y.shape[0]:
                block_size = min(<Py_ssize_t>BLOCK, y.shape[0] - start)
                for m in range(atoms.shape[0]):
                    fill(maxima, -1e300, block_size)
                    fill(totals, 0, block_size)
                    for k in range(atoms.shape[1]):
                        if masses[m, k] <= 0:
                            continue
                        self.evaluate_block(&y[start], block_size, atoms[m, k], scales[m], terms)
                        log_factor = log(masses[m, k]) - log(scales[m])
                        for i in range(block_size):
                            term = terms[i] + log_factor
                            ratio = exp(at_most(term, maxima[i]) - at_least(term, maxima[i]))
                            totals[i] = totals[i] * ratio + 1 if term > maxima[i] else totals[i] + ratio
                            maxima[i] = at_least(term, maxima[i])
                    for i in range(block_size):
                        out[m, start + i] = maxima[i] + log(totals[i])
                start += block_size
        return result


include "dirichlet_process.pxi"
include "binned_mixture.pxi"
include "surrogate_transition.pxi"
