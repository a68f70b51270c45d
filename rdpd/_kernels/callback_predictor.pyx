"""A predictor whose leading linear predictors are a Python function of its leading parameters."""

from libc.string cimport memcpy

from rdpd._kernels.interfaces cimport BLOCK, PAD, Block, Predictor

import threading

import numpy as np

cdef double DIFFERENCE_STEP = 1e-5  # in theta; about the cube root of machine epsilon, as a central difference requires


cdef class CallbackPredictor(Predictor):
    """Tabulates `callback` over all rows for a batch of points, and reads blocks of rows from the tables.

    `callback` maps a batch of the first `input_count` parameters to a list of linear predictors, one for each entry of
    `is_varying`. Each must broadcast to (point_count, row_count).

    `trailing_predictor` computes any further linear predictors. It must have no state, and no terms in those that
    `callback` computes. `batching` multiplies the number of points per call, for a `callback` with a high fixed cost.
    """

    cdef object callback
    cdef object thread_storage  # owns each thread's latest tables, to which that thread's states point
    cdef Predictor trailing_predictor
    cdef Py_ssize_t input_count, output_count, row_count, padded_row_count

    def __init__(
        self, callback, Py_ssize_t input_count, is_varying, Py_ssize_t row_count, Predictor trailing_predictor=None,
        Py_ssize_t batching=1,
    ):
        self.callback = callback
        self.thread_storage = threading.local()
        self.trailing_predictor = trailing_predictor
        self.input_count = input_count
        self.output_count = len(is_varying)
        self.row_count = row_count
        self.padded_row_count = (row_count + PAD - 1) // PAD * PAD
        parameter_indices = [range(input_count)] * self.output_count
        if trailing_predictor is None:
            self.declare_terms(input_count, parameter_indices, is_varying)
        else:
            trailing_indices, is_trailing_varying = trailing_predictor.get_declared_terms()
            self.declare_terms(
                trailing_predictor.dimension,
                parameter_indices + trailing_indices[self.output_count:],
                [*is_varying, *is_trailing_varying[self.output_count:]],
            )
        # Callers limit the total size of the states, so an inflated `state_size` limits the size of the tables.
        self.state_size = max(2, self.padded_row_count * self.output_count * (1 + input_count) // batching)
        self.row_cost_ns = 10

    cdef build_tables(self, const double* points, Py_ssize_t point_count, double* states, bint requires_jacobian):
        """Evaluate `callback` at `points`, and store each point's table address and layer count in its state.

        Layer 0 holds eta; if `requires_jacobian`, layer 1 + j holds its derivative with respect to parameter j.
        """
        cdef Py_ssize_t j, k, d = self.input_count
        cdef Py_ssize_t layer_count = 1 + d if requires_jacobian else 1
        batch = np.array(<double[:point_count, :self.dimension]><double*>points)[:, None, :d]
        if requires_jacobian:
            batch = batch + DIFFERENCE_STEP * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)])
        batch = batch.reshape(-1, d)
        tables = np.empty((point_count, self.output_count, layer_count, self.padded_row_count))
        self.thread_storage.tables = tables
        for k, eta in enumerate(self.callback(batch)):
            width = self.row_count if self.is_varying[k] or requires_jacobian else 1
            if np.shape(eta) != (len(batch), self.row_count):
                eta = np.broadcast_to(eta, (len(batch), self.row_count))
            values = eta[:, :width].reshape(point_count, -1, width)
            tables[:, k, 0, :width] = values[:, 0]
            if requires_jacobian:
                derivatives = tables[:, k, 1:, :width]
                np.divide(values[:, 1:1 + d] - values[:, 1 + d:], 2 * DIFFERENCE_STEP, out=derivatives)
                derivatives[~np.isfinite(derivatives)] = 0  # a step left the domain of `callback`
        tables[..., self.row_count:] = tables[..., self.row_count - 1:self.row_count]
        cdef double[:, :, :, ::1] view = tables
        for j in range(point_count):
            (<double**>(states + j * self.state_size))[0] = &view[j, 0, 0, 0]
            states[j * self.state_size + 1] = layer_count

    cdef int initialize_states(
        self, const double* points, Py_ssize_t point_count, double* states, bint requires_jacobian
    ) except -1 nogil:
        with gil:
            self.build_tables(points, point_count, states, requires_jacobian)
        return 0

    cdef void compute_eta(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil:
        cdef const double* table
        cdef Py_ssize_t j, k
        if self.trailing_predictor is not None:
            self.trailing_predictor.compute_eta(
                point, NULL, block, NULL if jacobian == NULL else jacobian + self.output_count * self.input_count,
                workspace,
            )
        for k in range(self.output_count):
            table = (<double**>state)[0] + k * <Py_ssize_t>state[1] * self.padded_row_count
            if self.is_varying[k]:
                memcpy(block.eta + k * BLOCK, table + block.start_row, sizeof(double) * block.row_count)
            else:
                block.eta[k * BLOCK] = table[0]
            if jacobian != NULL:
                for j in range(self.input_count):
                    jacobian[k * self.input_count + j] = table + (1 + j) * self.padded_row_count + block.start_row
