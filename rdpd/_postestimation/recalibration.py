"""Predictive distributions that are recalibrated on the quantiles of the inliers' leave-one-out residuals."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rdpd._core.likelihood import Likelihood
from rdpd._estimation.expectations import compute_row_moments
from rdpd._estimation.screening import MAX_THRESHOLD, ScreeningRule, compute_scale_shrinkage, select_channels, to_score
from rdpd._families.categorical import ClassFamily
from rdpd._postestimation.predictive import Predictive
from rdpd._postestimation.predictive_mixture import PredictiveMixture
from rdpd._utils.arrays import Array, select_stratified_indices

KNOTS = special.ndtri([0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.995])
MAX_ROW_COUNT = 20_000  # gives the coverage of a 90% interval a standard error of 0.2%
MAX_SCORE = 7.5  # above it, a normal probability rounds to 1
HALF_WEIGHT_ROW_COUNT = 1.0  # with this many rows beyond a knot, its residual quantile has weight 0.5
# The mean squared deviation of the residual quantiles from KNOTS, in standard errors, at which the weight of the
# correction starts to increase from 0, and at which it reaches 1.
DEVIATION_RANGE = (1.0, 2.0)


class ScoreMap(NamedTuple):
    """A monotone map between the normal scores of the recalibrated cdf and those of the model's cdf."""

    values: Array  # the model's scores at KNOTS; the map is linear between the knots, and a shift outside them

    def to_model(self, scores: Any) -> Array:
        return scores + np.interp(scores, KNOTS, self.values - KNOTS)

    def from_model(self, scores: Any) -> Array:
        return scores + np.interp(scores, self.values, KNOTS - self.values)

    def compute_log_density_ratio(self, model_scores: Array) -> Array:
        """Return log(recalibrated density / model density) at `model_scores`."""
        model_scores = model_scores.clip(-MAX_SCORE, MAX_SCORE)
        slopes = np.concatenate([[1], np.diff(KNOTS) / np.diff(self.values), [1]])
        log_slopes = np.log(slopes[self.values.searchsorted(model_scores)])
        return log_slopes + (model_scores**2 - self.from_model(model_scores) ** 2) / 2


def fit_score_map(likelihood: Likelihood, rule: ScreeningRule, point: Array) -> ScoreMap | None:
    """Fit a map to the inliers' leave-one-out residuals at `point`.

    Return None if the response has no quantiles, or if the residuals are consistent with the family.
    """
    if isinstance(likelihood.family, ClassFamily) or likelihood.family.is_circular or likelihood.t.ndim > 1:
        return None
    rule = replace(rule, point=point)
    # Flagged rows are excluded, even if their weight is positive.
    is_inlier = (rule.compute_scores(likelihood) < to_score(MAX_THRESHOLD)) & (likelihood.retention > 0)
    indices = np.flatnonzero(is_inlier & (likelihood.counts[: likelihood.row_count] != 0))
    indices = indices[select_stratified_indices(len(indices), MAX_ROW_COUNT)]
    if not len(indices):
        return None
    weights = likelihood.counts[indices]
    lower, upper = _compute_residual_probabilities(likelihood, rule, indices)
    widths = np.maximum(upper - lower, 1e-300)
    probabilities = special.ndtr(KNOTS)
    # A discrete response's residual is uniform over its step of the cdf, so the quantiles are found by bisection.
    quantiles = np.zeros(len(KNOTS))
    for step in MAX_SCORE / 2 ** np.arange(1, 14):
        fractions = ((special.ndtr(quantiles)[:, None] - lower) / widths).clip(0, 1) @ weights / weights.sum()
        quantiles += np.where(fractions < probabilities, step, -step)
    tail_row_counts = weights.sum() * np.minimum(probabilities, 1 - probabilities)
    reliability = tail_row_counts / (tail_row_counts + HALF_WEIGHT_ROW_COUNT)
    variances = probabilities * (1 - probabilities) / weights.sum() * (2 * np.pi * np.exp(KNOTS**2))
    deviation = np.average((quantiles - KNOTS) ** 2 / variances, weights=reliability)
    if deviation <= DEVIATION_RANGE[0]:
        return None
    values = KNOTS + np.interp(deviation, DEVIATION_RANGE, (0, 1)) * reliability * (quantiles - KNOTS)
    return ScoreMap(np.maximum.accumulate(values - 1e-3 * KNOTS) + 1e-3 * KNOTS)  # with a slope of at least 1e-3


def _compute_residual_probabilities(likelihood: Likelihood, rule: ScreeningRule, indices: Array) -> list[Array]:
    """Return P(Y < y) and P(Y <= y) for the rows at `indices`, each under the fit without that row."""
    row_values = likelihood.build_objective().evaluate_rows(rule.point)
    unlinked_eta, log_density = row_values.compute_eta_and_log_density()
    held_out = rule.compute_held_out(likelihood, compute_row_moments(likelihood, row_values), log_density)
    family = likelihood.overdispersed or likelihood.family
    eta = likelihood.family.apply_link(select_channels(likelihood, unlinked_eta, indices, held_out))
    distribution = family.build_distribution(eta, None if likelihood.trials is None else likelihood.trials[indices])
    y = family.to_natural(likelihood.t[indices])
    upper = distribution.cdf(y)
    lower = distribution.cdf(y - 1) if family.is_discrete else upper
    # The predictive distribution includes the estimation error, so that error is removed from the residuals.
    factors = compute_scale_shrinkage(rule.size, len(rule.point)) if rule.residual_df < np.inf else 1.0
    factors = factors * (np.sqrt(1 - held_out.leverage[indices]) if held_out else 1)
    return [special.ndtr(factors * special.ndtri(np.nan_to_num(cdf, nan=0.5))) for cdf in (lower, upper)]


def _transform_probabilities(score_function: Callable[[Array], Array], probabilities: Array, is_upper: bool) -> Array:
    """Apply `score_function` to the normal scores of lower-tail or, if `is_upper`, upper-tail `probabilities`."""
    sign = -1 if is_upper else 1
    return special.ndtr(sign * score_function(sign * special.ndtri(probabilities)))


class RecalibratedPredictive(Predictive):
    """A `Predictive` whose cdf is transformed to match the quantiles of the inliers' leave-one-out residuals."""

    def __init__(self, mixture: PredictiveMixture, loss: str, shape: tuple[int, ...], score_map: ScoreMap) -> None:
        super().__init__(mixture, loss, shape)
        self._score_map = score_map

    def _compute_tail_probability(self, y: Array, indices: Array, is_upper: bool) -> Array:
        model_probabilities = super()._compute_tail_probability(y, indices, is_upper)
        return _transform_probabilities(self._score_map.from_model, model_probabilities, is_upper)

    def _compute_quantile(self, q: Array, indices: Array, is_upper: bool) -> Array:
        return super()._compute_quantile(
            _transform_probabilities(self._score_map.to_model, q, is_upper), indices, is_upper
        )

    def _compute_log_density(self, y: Array, indices: Array) -> Array:
        model_log_density = super()._compute_log_density(y, indices)
        model_scores = special.ndtri(super()._compute_tail_probability(y, indices, False))
        log_density = model_log_density + self._score_map.compute_log_density_ratio(model_scores)
        if not self._family.is_discrete:
            return log_density
        # In the extreme tails, rounding error dominates a difference of the cdf, so the density ratio is used.
        masses = self._compute_tail_probability(y, indices, False) - self._compute_tail_probability(
            y - 1, indices, False
        )
        return np.where((masses > 1e-9) & (model_log_density > -np.inf), np.log(masses), log_density)

    def _draw_values(self, uniforms: Array, indices: Array, rng: np.random.Generator) -> Array:
        return self._compute_quantile(uniforms, indices, False)
