"""The exact minimum of the check loss: gradient steps, then a simplex on the rows whose residuals are then small.

The other residuals keep their signs, as Portnoy and Koenker (1997) proposed; any that changes sign joins the simplex.
"""

import math

import numpy as np
from scipy.linalg import lapack

from rdpd._core.likelihood import take_padded
from rdpd._kernels.simd.simplex import Simplex, compute_negative_gradient
from rdpd._utils.arrays import Array, pad_columns, pad_weights

JITTER = 1e-11  # of the typical residual: breaks ties, on which a simplex can stall, and is removed at the end
ACTIVE_ROWS_PER_COEFFICIENT = 15  # when the gradient is 0


def compute_check_loss(residuals: Array, tau: float) -> Array:
    return residuals * (tau - (residuals < 0))


def minimize_check_loss(padded: Array, t: Array, weights: Array, tau: float) -> tuple[Array, bool]:
    """Return the coefficients of the `padded` columns, and whether the simplex converged.

    The columns should be about orthonormal, and the spread of `t` about 1. Of several minima the lowest fit is
    returned, as in the usual definition of a quantile.
    """
    columns = padded[:, : len(t)]
    weights = weights / weights.mean()
    tau -= min(1e-6 / len(t), 1e-3 * tau)
    coefficients, active_count = _descend_gradient(padded, pad_columns(t)[0], pad_weights(weights, len(t)), tau, len(t))
    residuals = t - coefficients @ columns
    is_active = np.zeros(len(t), bool)
    distances = np.abs(residuals) / np.sqrt(np.einsum("ij,ij->j", columns, columns) + 1e-300)
    while True:
        is_active |= active_count >= len(t) or distances <= np.partition(distances, active_count)[active_count]
        indices = np.flatnonzero(is_active)
        is_positive = residuals > 0
        slopes = weights * (is_positive + (tau - 1))
        slopes[indices] = 0
        jittered = pad_columns(residuals[indices] + JITTER * (indices * 0.6180339887498949 % 1 - 0.5))[0]
        counts = pad_weights(weights[indices], len(indices))
        simplex = Simplex(take_padded(padded, indices), jittered, counts, len(indices), tau, columns @ slopes, 1e-9)
        is_converged = simplex.solve()
        if is_converged or active_count >= len(t):
            coefficients = coefficients + simplex.step
            residuals = t - coefficients @ columns
            has_changed_sign = ((residuals > 0) != is_positive) & ~is_active
            if not has_changed_sign.any():
                break
            is_active |= has_changed_sign
        active_count = math.ceil(active_count * (1.2 if is_converged else 3))
    basis = indices[simplex.basis[simplex.basis >= 0]]
    if len(basis) == len(columns):
        *_, correction, is_singular = lapack.dgesv(columns[:, basis].T, residuals[basis])
        if not is_singular:
            return coefficients + correction, is_converged
    return coefficients + np.linalg.lstsq(columns[:, basis].T, residuals[basis])[0], is_converged


def _descend_gradient(columns: Array, t: Array, weights: Array, tau: float, row_count: int) -> tuple[Array, int]:
    """Return the best of Barzilai and Borwein's iterates, and about how many rows lie between it and the minimum."""
    step_size = 1 / row_count
    stall_count = 0
    min_square = math.inf  # of the gradient's norm
    point = best_point = columns @ (weights * t.clip(-6, 6)) / row_count  # about least squares
    direction = compute_negative_gradient(columns, t, weights, tau, point)
    for _ in range(100):
        square = direction @ direction
        stall_count = 0 if square <= 0.8 * min_square else stall_count + 1
        if square < min_square:
            best_point = point
            min_square = square
        has_stalled = stall_count > (4 if min_square < row_count else 25)
        if min_square < 25 * len(columns) or has_stalled or not math.isfinite(square):
            break
        point = point + step_size * direction
        previous, direction = direction, compute_negative_gradient(columns, t, weights, tau, point)
        step_size /= max(1 - previous @ direction / square, 0.25)
    # A step that cancels the gradient passes about |gradient| * |x| rows, whatever their density.
    active_count = 3 * math.sqrt(min_square * len(columns)) + ACTIVE_ROWS_PER_COEFFICIENT * len(columns) + 50
    return best_point, int(min(active_count, row_count))
