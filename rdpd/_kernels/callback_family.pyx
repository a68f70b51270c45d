"""A family that is evaluated by Python callbacks."""

from rdpd._kernels.interfaces cimport BLOCK, Block, Family

import functools

import numpy as np


cdef class CallbackFamily(Family):
    """Evaluates `log_density(t, eta)` and `integral(eta)`, and obtains their scores by central differences.

    `eta` is a list with an array for each linear predictor; the arrays broadcast together.
    """

    cdef object log_density_callback, integral_callback

    def __init__(
        self, double alpha, Py_ssize_t linear_predictor_count, Py_ssize_t location_predictor_count, log_density,
        integral,
    ):
        self.alpha = alpha
        self.linear_predictor_count = linear_predictor_count
        self.location_predictor_count = location_predictor_count
        self.log_density_callback = log_density
        self.integral_callback = integral
        self.block_cost_ns = 1e5

    cdef evaluate_callback(self, callback, Block* block, double* values, double* scores):
        """Fill `values` with `callback(eta)` and, if `block.requires_score`, `scores` with its derivatives."""
        cdef Py_ssize_t i, k, predictor_count = self.linear_predictor_count
        steps = np.zeros((predictor_count, 1))
        if block.requires_score:
            steps = 1e-5 * np.hstack([steps, np.eye(predictor_count), -np.eye(predictor_count)])
        eta = [
            np.array(<double[:block.row_count if block.is_varying[k] else 1]>(block.eta + k * BLOCK))
            + steps[k, :, None]
            for k in range(predictor_count)
        ]
        cdef const double[:, :] results = np.broadcast_to(callback(eta), (steps.shape[1], block.row_count))
        cdef double score
        for i in range(block.row_count):
            values[i] = results[0, i]
            if block.requires_score:
                for k in range(predictor_count):
                    score = (results[1 + k, i] - results[1 + predictor_count + k, i]) / 2e-5
                    # The difference is out of range if a step crossed the boundary of the support.
                    scores[k * BLOCK + i] = score if -1e100 < score < 1e100 else 0

    cdef evaluate_log_density_callback(self, Block* block):
        t = np.array(<double[:block.row_count]><double*>block.y)
        self.evaluate_callback(functools.partial(self.log_density_callback, t), block, block.log_density, block.score)

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        with gil:
            self.evaluate_log_density_callback(block)
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        with gil:
            self.evaluate_callback(self.integral_callback, block, block.integral, block.integral_score)
        return 0
