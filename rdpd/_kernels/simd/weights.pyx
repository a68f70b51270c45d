"""Importance weights and their diagnostics."""

from libc.math cimport INFINITY, ceil, sqrt

from rdpd._kernels.simd.vecmath cimport exp, log, log1p

import numpy as np


def normalize(const double[::1] log_weights):
    """Return the weights scaled to sum to 1, their effective sample size, and `log(mean(exp(log_weights)))`."""
    cdef Py_ssize_t i
    cdef Py_ssize_t n = log_weights.shape[0]
    result = np.empty(n)
    cdef double[::1] weights = result
    cdef double max_log_weight = -INFINITY
    cdef double total = 0
    cdef double sum_of_squares = 0
    with nogil:
        for i in range(n):
            max_log_weight = max(max_log_weight, log_weights[i])
        for i in range(n):
            weights[i] = exp(log_weights[i] - max_log_weight)
        for i in range(n):
            total += weights[i]
            sum_of_squares += weights[i] * weights[i]
        for i in range(n):
            weights[i] /= total
    return result, total * total / sum_of_squares, max_log_weight + log(total / n)


cdef double compute_mean_log1p(double b, const double[::1] x, double[::1] workspace) noexcept nogil:
    """Return `mean(log1p(b * x))`."""
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(x.shape[0]):
        workspace[i] = log1p(b * x[i])
    for i in range(x.shape[0]):
        total += workspace[i]
    return total / x.shape[0]


def estimate_pareto_shape(const double[::1] excesses):
    """Return Zhang and Stephens's estimate of a generalized Pareto shape, from sorted `excesses` over a threshold.

    It is shrunk toward 1/2 by ten pseudo-observations, as in Pareto-smoothed importance sampling.
    """
    cdef Py_ssize_t j
    cdef Py_ssize_t n = excesses.shape[0]
    cdef Py_ssize_t grid_size = 30 + <Py_ssize_t>sqrt(n)
    cdef double[::1] workspace = np.empty(n)
    cdef double[::1] grid = np.empty(grid_size)  # of b = shape / scale
    cdef double[::1] profile_log_likelihood = np.empty(grid_size)
    cdef double quartile = excesses[<Py_ssize_t>(n / 4.0 + 0.5) - 1]
    cdef double shape
    with nogil:
        for j in range(grid_size):
            grid[j] = (sqrt(grid_size / (j + 0.5)) - 1) / (3 * quartile) - 1 / excesses[n - 1]
            shape = compute_mean_log1p(grid[j], excesses, workspace)
            profile_log_likelihood[j] = n * (log(grid[j] / shape) - shape - 1) if shape else -INFINITY
    cdef double[::1] grid_weights = normalize(profile_log_likelihood)[0]
    cdef double b = 0
    for j in range(grid_size):
        b += grid_weights[j] * grid[j]
    return (n * compute_mean_log1p(b, excesses, workspace) + 5) / (n + 10)


def resample(const double[::1] weights, Py_ssize_t draw_count, double offset):
    """Return `draw_count` indices by systematic resampling, for normalized `weights` and a uniform `offset` in [0, 1).

    Duplicates are adjacent, so autocorrelation measures the effective sample size that they lose.
    """
    result = np.zeros(draw_count + 1, np.intp)
    cdef Py_ssize_t[::1] indices = result
    cdef Py_ssize_t i, j, first_position
    cdef Py_ssize_t last = weights.shape[0] - 1
    cdef double cumulative_weight = 0
    with nogil:
        while last and weights[last] == 0:
            last -= 1
        # Write each index at its first position and take a running maximum, so that no branch depends on a weight.
        for j in range(last):
            cumulative_weight += weights[j]
            first_position = <Py_ssize_t>min(
                max(ceil(cumulative_weight * draw_count - offset), 0.0), <double>draw_count
            )
            indices[first_position] = j + 1
        for i in range(1, draw_count):
            indices[i] = max(indices[i], indices[i - 1])
    return result[:draw_count]
