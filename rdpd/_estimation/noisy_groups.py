"""Groups of rows, indicated by the design, whose spread is far larger than the fitted scale.

The fit ignores most rows of such a group and converges to a random cluster of the others, whose residuals do not
reflect the error in the group's effect. That variance is therefore computed from the spread of the entire group.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from rdpd._core.likelihood import Likelihood
from rdpd._estimation.expectations import Expectations
from rdpd._utils.arrays import Array, pad_weights

MAX_MEAN_WEIGHT = 0.8  # of a direction's rows, relative to that of all rows; above it the direction is not examined
# Of the changes in the fitted values along a direction: 1 for a group indicator, and 0.6 for a normal covariate.
MIN_UNIFORMITY = 0.85
MIN_SPREAD_RATIO = 1.7  # of the group's spread to the fitted scale; below it, the sandwich needs no correction
WINDHAM_POWER = 0.3  # the power of the normal density that weights the rows in the estimate of their spread


class NoisyGroup(NamedTuple):
    """The direction in theta of one overdispersed group, and the variance along it."""

    step: Array  # changes the fitted values of this group only
    contrast: Array  # satisfies contrast @ step == 1
    variance_ratio: float  # of the contrast's variance to its variance under the model


@functools.singledispatch
def find_noisy_groups(likelihood: Likelihood, point: Array, expectations: Expectations) -> list[NoisyGroup]:
    """Return the groups whose spread is far larger than the scale at `point`."""
    unscreened = likelihood.unscreened
    row_count = likelihood.row_count
    row_terms = unscreened.build_objective().evaluate_rows(point)
    log_peak = expectations.row_moments.get_by_row(expectations.moments.log_peak)
    relative_powers = np.exp(likelihood.alpha * (row_terms.compute_log_density() - log_peak))
    effective_weights = pad_weights(unscreened.weights[:row_count] * relative_powers[:row_count], row_count)
    total, effective = row_terms.compute_expected_matrices(
        [expectations.moments.sensitivity] * 2, expectations.levels, [unscreened.weights, effective_weights]
    )
    indices = row_terms.compute_jacobian(0)[0]
    submatrix = np.ix_(indices, indices)
    # The ridge handles aliased columns, which then count as fully weighted.
    ridge = 1e-10 * total[submatrix].trace() * np.eye(len(indices))
    mean_weights, vectors = linalg.eigh(effective[submatrix] + ridge, total[submatrix] + ridge)
    groups = []
    for vector in vectors.T[mean_weights < MAX_MEAN_WEIGHT * mean_weights.max()]:
        step = np.zeros(len(point))
        step[indices] = vector
        if inflation := _compute_variance_inflation(unscreened, point, expectations, step):
            # The model's K counts only the inliers, whose fraction of the information is step @ J @ step.
            groups.append(NoisyGroup(step, total @ step, inflation * (step @ expectations.sensitivity @ step)))
    return groups


def _compute_variance_inflation(likelihood: Likelihood, point: Array, expectations: Expectations, step: Array) -> float:
    """Return the factor on the variance along `step`, or 0 unless `step` shifts a clearly overdispersed group."""
    alpha = likelihood.alpha
    counts = likelihood.counts[: likelihood.row_count]
    fitted = likelihood.compute_linear_predictors(point)[0]
    shifts = np.abs(likelihood.compute_linear_predictors(point + 1e-4 * step)[0] - fitted)
    shifts = np.where(likelihood.effective_counts > 0, shifts, 0)
    membership = (shifts / (shifts.max() + 1e-300)) ** 2
    weights = counts * membership
    if not (weights @ membership) ** 2 > MIN_UNIFORMITY * weights.sum() * (weights @ membership**2):
        return 0.0
    information = expectations.row_moments.get_by_row(
        (1 + alpha) * expectations.moments.sensitivity[:, 0, 0] / expectations.moments.power
    )
    information = information[: len(counts)] if np.ndim(information) else information
    squares = np.minimum(np.abs(likelihood.t - fitted) * np.sqrt(information), 1e4) ** 2
    spread_ratio, tilted_weights = _estimate_spread(squares, weights)
    effective_row_count = tilted_weights.sum() ** 2 / (
        tilted_weights @ (tilted_weights / np.maximum(counts, 1e-300)) + 1e-300
    )
    if not (spread_ratio > MIN_SPREAD_RATIO and math.log(spread_ratio) * math.sqrt(effective_row_count) > 2):
        return 0.0
    # The asymptotic variance of the location, when the data have `spread_ratio` times the scale that the fit assumes.
    sensitivity = ((1 + alpha) / (1 + alpha * spread_ratio**2)) ** 1.5
    variability = spread_ratio**2 * ((1 + 2 * alpha) / (1 + 2 * alpha * spread_ratio**2)) ** 1.5
    # With few rows, no cluster can be as distant as the asymptotic variance implies; the cap was set by simulation.
    return min(variability / sensitivity**2, 0.6 * spread_ratio**2 * weights.sum() ** 0.55)


def _estimate_spread(squares: Array, weights: Array) -> tuple[float, Array]:
    """Return Windham's scale, which ignores remote outliers, and its final weights, from the residuals' `squares`."""
    variance = max(2.2 * np.quantile(squares, 0.55, weights=weights, method="inverted_cdf"), 2.0)
    for _ in range(30):
        tilted_weights = weights * np.exp(-0.5 * WINDHAM_POWER / variance * squares)
        previous_variance = variance
        variance = (1 + WINDHAM_POWER) * (tilted_weights @ squares) / (tilted_weights.sum() + 1e-300) + 1e-300
        if abs(variance - previous_variance) < 0.01 * previous_variance:
            break
    return math.sqrt(variance), tilted_weights
