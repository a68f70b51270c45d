"""A predictor whose eta is linear in the parameters."""

from rdpd._kernels.interfaces cimport BLOCK, GROUP, Block, Predictor
from rdpd._kernels.simd.sums cimport combine, combine_four, fill

import numpy as np

cdef double ONES[BLOCK]
fill(ONES, 1, BLOCK)


cdef class LinearPredictor(Predictor):
    """Computes each linear predictor as an offset plus a range of consecutive parameters times a design matrix.

    `predictor_blocks` has a tuple (parameter indices, design, offset) for each linear predictor. The design has a
    padded row for each parameter; if it is None, the single parameter is added unchanged. The offset is a number or a
    padded array.
    """

    cdef object predictor_blocks  # owns the arrays that `addresses` points to
    cdef size_t[::1] addresses  # of each term's design row, then of each linear predictor's offset; 0 if constant
    cdef double[::1] constant_offsets

    def __init__(self, Py_ssize_t dimension, predictor_blocks):
        cdef const double[:, ::1] design_view
        cdef const double[::1] offset_view
        cdef Py_ssize_t t, k
        self.predictor_blocks = predictor_blocks
        self.declare_terms(
            dimension,
            [indices for indices, _, _ in predictor_blocks],
            [design is not None or isinstance(offset, np.ndarray) for _, design, offset in predictor_blocks],
        )
        self.addresses = np.zeros(self.term_count + self.linear_predictor_count, np.uintp)
        self.constant_offsets = np.zeros(self.linear_predictor_count)
        for k, (_, design, offset) in enumerate(predictor_blocks):
            if design is not None:
                design_view = design
                for t in range(design_view.shape[0]):
                    self.addresses[self.term_offsets[k] + t] = <size_t>&design_view[t, 0]
            if isinstance(offset, np.ndarray):
                offset_view = offset
                self.addresses[self.term_count + k] = <size_t>&offset_view[0]
            else:
                self.constant_offsets[k] = offset

    cdef void compute_eta(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil:
        cdef const double** design = <const double**>&self.addresses[0]
        cdef Py_ssize_t t
        self.compute_group_eta(point, 1, state, block, workspace)
        if jacobian != NULL:
            for t in range(self.term_count):
                jacobian[t] = <const double*>&ONES[0] if design[t] == NULL else design[t] + block.start_row

    cdef void compute_group_eta(
        self, const double* points, Py_ssize_t point_count, double* states, Block* block, double* workspace
    ) noexcept nogil:
        cdef const double** design = <const double**>&self.addresses[0]
        cdef const double* offset
        cdef const double* coefficients
        cdef double* eta
        cdef double constants[GROUP]
        cdef bint is_scalar_term
        cdef Py_ssize_t d = self.dimension
        cdef Py_ssize_t eta_size = self.linear_predictor_count * BLOCK
        cdef Py_ssize_t i, j, k, first_term, term_count, column_count
        for k in range(self.linear_predictor_count):
            eta = block.eta + k * BLOCK
            offset = design[self.term_count + k]
            first_term = self.term_offsets[k]
            term_count = self.term_offsets[k + 1] - first_term
            coefficients = points + self.parameter_indices[first_term] if term_count else points
            is_scalar_term = term_count != 0 and design[first_term] == NULL
            for j in range(point_count):
                constants[j] = self.constant_offsets[k] + (coefficients[j * d] if is_scalar_term else 0)
                eta[j * eta_size] = constants[j]
            if not self.is_varying[k]:
                continue
            column_count = 0 if is_scalar_term else term_count
            if point_count == GROUP:
                combine_four(
                    eta, eta_size, constants, coefficients, d, design + first_term, block.start_row, column_count,
                    block.row_count,
                )
            for j in range(point_count):
                if point_count < GROUP:
                    combine(
                        eta + j * eta_size, constants[j], coefficients + j * d, design + first_term, block.start_row,
                        column_count, block.row_count,
                    )
                if offset != NULL:
                    for i in range(block.row_count):
                        eta[j * eta_size + i] += offset[block.start_row + i]
