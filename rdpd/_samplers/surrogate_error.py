"""Estimation of a surrogate's error from exact evaluations of the likelihood at a stratified subset of the draws."""

import numpy as np

from rdpd._core.target import Target
from rdpd._kernels.densities import compute_squared_norms
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

# Boundaries of strata, as fractions of the sorted draws. One draw of each stratum is evaluated exactly.
RADIAL_STRATA = np.concatenate([[0], np.geomspace(2e-4, 0.1, 8), np.linspace(0.1, 1, 17)[1:]])  # outermost draw first
LOWER_TAIL_STRATA = np.array([0, 0.001, 0.005, 0.025, 0.12])
DIRECTIONAL_STRATA = np.concatenate([LOWER_TAIL_STRATA, 1 - LOWER_TAIL_STRATA[::-1]])  # sorted along one direction
DIRECTIONAL_INFLATION = 1.25  # so few strata underestimate the sd of a quartic
MIN_POINT_COUNT = 50
MAX_POINTWISE_ERROR = 0.25  # at any evaluated draw, regardless of its distance from the mode


def estimate_surrogate_error(target: Target, points: Array, executor: Executor) -> float:
    """Return the sd over `points` of the error of `target.surrogate` in the log density.

    This is approximately the maximum bias of a posterior mean, in posterior sds.
    """
    mode = target.modes[0]
    if len(points) < MIN_POINT_COUNT:  # the errors at a few points have no spread, however large they are
        noise = np.random.default_rng(0).standard_normal((MIN_POINT_COUNT, target.dimension))
        extra_points = mode.center + noise @ mode.factor.T
        points = np.vstack([points, extra_points[target.contains(extra_points)]])
    z = points if mode.is_standard else (points - mode.center) @ np.linalg.inv(mode.factor).T
    radial_error = _estimate_stratified_error(target, points, -compute_squared_norms(z), RADIAL_STRATA, executor)
    # In high dimensions, the outermost draws are rarely extreme along any one direction.
    directional_errors = [
        DIRECTIONAL_INFLATION * _estimate_stratified_error(target, points, points @ v, DIRECTIONAL_STRATA, executor)
        for v in target.weak_directions
    ]
    return max([radial_error, *directional_errors])


def _estimate_stratified_error(
    target: Target, points: Array, sort_keys: Array, strata: Array, executor: Executor
) -> float:
    """Return the sd of the error from the middle point of each stratum, or inf if any error is too large."""
    assert target.surrogate is not None
    order = np.argsort(sort_keys.astype(np.float32))
    subset = points[order[((strata[1:] + strata[:-1]) / 2 * len(points)).astype(np.intp)]]
    errors = executor.compute_values(target.likelihood, subset) - target.surrogate.compute_values(subset)
    probabilities = np.diff(strata)
    errors -= probabilities @ errors
    return float(np.sqrt(probabilities @ errors**2)) if np.abs(errors).max() < MAX_POINTWISE_ERROR else np.inf
