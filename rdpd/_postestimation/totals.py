"""Predictions whose total matches that of all the fitted rows, outliers included."""

import numpy as np

from rdpd._families.base import Family
from rdpd._families.bounded import Beta
from rdpd._families.categorical import Categorical, ClassFamily
from rdpd._utils.arrays import Array

MAX_ITERATIONS = 1000


def match_totals(
    family: Family, predictions: Array, fitted: Array, y: Array, weights: Array, trials: tuple[Array, Array] | None
) -> Array:
    """Return `predictions` with the correction that gives `fitted` the weighted total of `y`.

    The correction is an odds ratio for proportions, a ratio for counts and positive responses, and otherwise a shift.
    `trials` holds the numbers of trials of the predicted rows and of the fitted rows.
    """
    if family.is_circular:
        raise TypeError("clean=False matches totals, which are undefined for angles. Use clean=True.")
    if isinstance(family, Categorical):
        totals = np.bincount(y.astype(np.intp), weights, fitted.shape[1])
        return _scale_odds(predictions, _fit_odds_ratios(fitted, totals, weights))
    if isinstance(family, ClassFamily | Beta) or trials:
        new_trials, fitted_trials = trials or (1.0, 1.0)
        totals = np.array([weights @ (fitted_trials - y), weights @ y])
        ratios = _fit_odds_ratios(_add_complement(fitted / fitted_trials), totals, weights * fitted_trials)
        return new_trials * _scale_odds(_add_complement(predictions / new_trials), ratios)[:, 1]
    # A rejected covariate outlier can have an extreme fitted value, which would dominate the correction.
    y_range = np.ptp(y, axis=0)
    fitted = fitted.clip(y.min(0) - y_range, y.max(0) + y_range)
    if family.is_discrete or family.is_logarithmic:
        return predictions * (weights @ y / (weights @ fitted))
    return predictions + weights @ (y - fitted) / weights.sum()


def _add_complement(probabilities: Array) -> Array:
    return np.column_stack([1 - probabilities, probabilities])


def _scale_odds(probabilities: Array, ratios: Array) -> Array:
    """Multiply each column of `probabilities` by its element of `ratios`, and renormalize the rows."""
    scaled = np.maximum(probabilities, 1e-200) * ratios
    return scaled / scaled.sum(1, keepdims=True)


def _fit_odds_ratios(probabilities: Array, totals: Array, weights: Array) -> Array:
    """Return one odds ratio per class that gives `probabilities` the weighted `totals` (iterative scaling)."""
    ratios = np.ones(len(totals))
    for _ in range(MAX_ITERATIONS):
        multipliers = (totals + 1e-100) / (weights @ _scale_odds(probabilities, ratios) + 1e-100)
        ratios *= multipliers
        if np.abs(multipliers - 1).max() < 1e-10:
            break
    return ratios
