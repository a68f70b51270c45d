"""Each row's leave-one-out tail probability under a fit, as a normal score, and the resulting inlier weight."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor
from rdpd._estimation.expectations import Expectations, RowMoments, compute_row_moments, has_confounded_predictors
from rdpd._estimation.scatter import compute_taper_weights
from rdpd._families.base import LinearPredictors
from rdpd._families.multivariate import MultivariateNormal
from rdpd._families.overdispersion import Overdispersed
from rdpd._kernels.simd.links import apply_link
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_eigendecomposition, compute_matrix_power

# A row is rejected below a threshold on its tail probability, and has full weight above TAPER_RATIO times that.
TAPER_RATIO = 10.0
MAX_THRESHOLD = 1e-3  # the default rate of `outliers`
EXPECTED_FALSE_REJECTIONS = 0.005  # among all rows of a clean sample
# A quasi-likelihood has no bound on a row's influence, so its threshold is this over the square root of the row count.
# Truncating a heavy tail there biases the mean by about 0.2 standard errors at any sample size.
QUASI_THRESHOLD = 0.006
FALSE_DISCOVERY_RATE = 0.012  # among the rows in the window
WINDOW_KNOTS = (0.1, 0.2, 1.0, 1.3)  # of a trapezoidal window, as multiples of the threshold
THRESHOLD_ITERATION_COUNT = 5
# A row's drop is its log density below the mode. No row within MIN_DROP is downweighted, and none at all unless some
# row exceeds REMOTE_DROP.
MIN_DROP = 3.0
REMOTE_DROP = 5.0
MIN_LEVERAGE = 0.05  # if every row has less, leaving one out changes its normal score by under 2.5%
HIGH_LEVERAGE = 0.3  # above it, a row's residual depends mainly on whether the fit includes that row
MAX_LEVERAGE = 0.99
EXTREME_MEAN_PENALTY = 0.7  # raises a score of 2 to about the threshold
MIN_RESIDUAL_DF = 4.0
UNDERFLOW_SCORE = 37.0  # the normal score of the smallest tail probability in double precision


class HeldOut(NamedTuple):
    """The first linear predictor of each row under the fit without that row."""

    shift: Array  # from its fitted value
    variance: Array
    leverage: Array


@dataclass(frozen=True)
class ScreeningRule:
    """Scores rows against the fit at `point`, each independently, so that it applies to any partition of the data."""

    point: Array
    threshold: float  # the tail probability below which a row is rejected
    size: float  # the number of inliers in the fit
    residual_df: float  # of the fitted scale; inf if tail probabilities treat the scale as known
    scale_correction: float  # the ratio of that scale to an unbiased estimate
    sensitivity: Array | None  # the fit's J; None if every leverage is negligible
    precision: Array | None = None  # the inverse of the fit's covariance, if that is not proportional to J
    max_leverage: float = 0.0
    has_extrapolation_error: bool = False  # whether the fit's error counts in the score of a row that the fit ignores
    has_zero_inflation: bool = False  # whether zeros are exempt from screening
    scale_ratios: Array | None = None  # of each row's own scale to the fitted one; restricts the rule to those rows

    def compute_weights(self, scores: Array) -> Array:
        """Return the inlier weight, in [0, 1], for each of the normal `scores`."""
        min_score = to_score(TAPER_RATIO * self.threshold)
        weights = np.ones(len(scores))
        indices = np.flatnonzero(scores > min_score)
        weights[indices] = compute_taper_weights(scores[indices], min_score, to_score(self.threshold))
        return weights

    def compute_scores(self, likelihood: Likelihood, moments: RowMoments | None = None, *, lazy: bool = True) -> Array:
        """Return the normal score of the two-sided tail probability of each row of `likelihood`.

        `moments` are computed if they are None. If `lazy`, rows too near the mode to be downweighted get a score of 0.
        """
        row_count = likelihood.row_count
        row_terms = likelihood.build_objective().evaluate_rows(self.point)
        moments = moments or compute_row_moments(likelihood, row_terms)
        eta, log_density = row_terms.compute_eta_and_log_density()
        drops = (moments.get_by_row(moments.by_level.log_peak) - log_density)[:row_count]
        is_candidate = self._select_candidates(likelihood, drops) if lazy else np.ones(row_count, bool)
        scores = np.zeros(row_count)
        if self.max_leverage < HIGH_LEVERAGE and not is_candidate.any():
            return scores
        held_out = self.compute_held_out(likelihood, moments, log_density)
        if held_out:
            is_candidate |= held_out.leverage > HIGH_LEVERAGE
        if self.has_zero_inflation:
            is_candidate &= ~likelihood.is_zero
        indices = np.flatnonzero(is_candidate)
        if len(indices):
            scores[indices] = self._compute_scores_at(likelihood, eta, indices, drops[indices], held_out)
        return scores

    def _select_candidates(self, likelihood: Likelihood, drops: Array) -> Array:
        """Return the mask of rows that could be downweighted, given the `drops` in log density below the mode."""
        if likelihood.family.has_separate_tails:
            return np.ones(len(drops), bool)
        family = likelihood.overdispersed
        if family is None:
            has_remote_row = drops.max() > REMOTE_DROP * (1 - min(self.max_leverage, HIGH_LEVERAGE))
            return drops > (MIN_DROP if has_remote_row else np.inf)
        eta = likelihood.compute_linear_predictors(self.point)
        y = family.to_natural(likelihood.t)
        mean = family.compute_mean(eta, likelihood.trials)
        is_candidate = ((y - mean) ** 2 > 4 * family.compute_variance(eta, likelihood.trials)) | (10 * y < mean)
        is_candidate |= _compute_extreme_mean_weights(family, likelihood.t, eta, likelihood.trials) > 0
        if likelihood.trials is not None:
            is_candidate |= 10 * (likelihood.trials - y) < likelihood.trials - mean
        return is_candidate

    def compute_held_out(self, likelihood: Likelihood, moments: RowMoments, log_density: Array) -> HeldOut | None:
        """Return each row's leave-one-out fit by one Newton step from `point`; None if every leverage is negligible."""
        if self.sensitivity is None:
            return None
        row_count = likelihood.row_count
        row_terms = likelihood.unscreened.build_objective().evaluate_rows(self.point)
        unit_leverage = row_terms.compute_unit_leverage(self.sensitivity)
        information = moments.information
        nominal_leverage = (information * unit_leverage)[:row_count]
        if self.precision is None:
            variance_ratios = moments.get_by_row(moments.by_level.variability[:, 0, 0]) / information
            variance = (variance_ratios * unit_leverage)[:row_count]
        else:
            variance = row_terms.compute_unit_leverage(self.precision)[:row_count]
        copies = np.maximum(likelihood.copies[:row_count], 1)
        shift = (row_terms.compute_eta_gradients()[0] * unit_leverage)[:row_count] / -copies
        if likelihood.inlier_weights is not None:
            inlier_weights = likelihood.inlier_weights
        elif likelihood.alpha:
            inlier_weights = np.ones(row_count)
        else:
            # A partition has no inlier weights, so its rows are first screened without their leverage.
            inlier_weights = self.compute_weights(replace(self, sensitivity=None).compute_scores(likelihood, moments))
        shift = np.where(inlier_weights > 0, shift * inlier_weights, 0)
        # The fraction of its nominal information that each row supplies.
        relative_power = np.exp(likelihood.alpha * log_density) / moments.get_by_row(moments.by_level.power)
        information_fractions = inlier_weights * np.fmin(relative_power[:row_count], 1)
        # Near the mode, the curvature of q is above its mean, both for this row and for others in the same direction.
        shift /= np.fmax((1 + likelihood.alpha) * relative_power[:row_count], 1)
        if self.max_leverage > HIGH_LEVERAGE and not self.has_extrapolation_error:
            variance[(information_fractions < 0.1) & (nominal_leverage > HIGH_LEVERAGE)] = 0
        leverage = information_fractions * likelihood.unscreened.weights[:row_count] / copies * nominal_leverage
        leverage = np.fmin(np.fmax(leverage, 0), MAX_LEVERAGE)
        return HeldOut(shift / (1 - leverage), np.fmax(variance, 0) / (1 - leverage), leverage)

    def _compute_scores_at(
        self, likelihood: Likelihood, eta: Array, indices: Array, drops: Array, held_out: HeldOut | None
    ) -> Array:
        """Return the normal scores of the rows at `indices`, whose log densities are `drops` below the mode."""
        family = likelihood.family
        t = likelihood.t[indices]
        trials = None if likelihood.trials is None else likelihood.trials[indices]
        unlinked_eta = select_channels(likelihood, eta, indices, held_out)
        linked_eta = family.apply_link(unlinked_eta)
        if isinstance(family, MultivariateNormal):
            return to_score(family.compute_hotelling_tail(t, linked_eta, self.size))
        scores = (likelihood.overdispersed or family).compute_normal_scores(t, linked_eta, trials)
        scores = np.where(scores < np.inf, scores, np.fmax(np.sqrt(2 * drops), UNDERFLOW_SCORE))
        if held_out and (linearized := family.linearize(likelihood.t, likelihood.trials)) is not None:
            # The variances of the response and of the fit add, on the scale of the linear predictor.
            link_slope = 1.0 if family.link is None else apply_link(family.link, unlinked_eta[0])[1]
            distances = (linearized[indices] - linked_eta[0]) / link_slope
            scores = np.fmin(scores, (scores**-2.0 + held_out.variance[indices] / distances**2) ** -0.5)
        if likelihood.overdispersed:
            extreme_mean_weights = _compute_extreme_mean_weights(likelihood.overdispersed, t, linked_eta, trials)
            scores = scores * (1 + EXTREME_MEAN_PENALTY * extreme_mean_weights)
        if self.scale_ratios is not None:
            scores = scores / self.scale_ratios[indices]
        if self.residual_df == np.inf:
            return scores
        # The normal score of Student's t, accurate to 3% for at least 4 degrees of freedom.
        return np.sqrt((self.residual_df - 0.5) * np.log1p(scores**2 * (self.scale_correction**2 / self.residual_df)))


def _compute_extreme_mean_weights(
    family: Overdispersed, t: Array, eta: LinearPredictors, trials: Array | None
) -> Array:
    """Return the degree, in [0, 1], to which each response `t` is below a mean far above those of the other rows.

    Under a skewed family such a row is only mildly improbable, yet it has the leverage to shrink the slopes to 0. It
    therefore needs a lower score than other rows to be an inlier.
    """
    mean = family.compute_mean(eta, trials)
    excess = family.compute_variance(eta, trials) / mean / family.max_variance_ratio
    return np.where(family.to_natural(t) < mean, 1 - compute_taper_weights(excess, 1, 2), 0)


def to_score(tail_probability: Any) -> Any:
    """Return the normal score of a two-sided `tail_probability`."""
    return -special.ndtri(tail_probability / 2)


def compute_taper_slopes(weights: Array) -> Array:
    """Return the derivative of each of the inlier `weights` by the log of its tail probability, to first order."""
    positions = 0.5 - np.sin(np.arcsin(1 - 2 * weights) / 3)  # the inverse of the smoothstep
    return np.where((weights > 0) & (weights < 1), 6 * positions * (1 - positions) / math.log(TAPER_RATIO), 0)


def select_channels(likelihood: Likelihood, eta: Array, indices: Array, held_out: HeldOut | None) -> list[Any]:
    """Return the leave-one-out linear predictors of the rows at `indices`, with a scalar for each constant one."""
    selected = [
        values[indices] if is_varying else values[0] for values, is_varying in zip(eta, likelihood.predictor.varies)
    ]
    if held_out:
        selected[0] = selected[0] + held_out.shift[indices]
    return selected


def build_rule(
    likelihood: Likelihood, point: Array, expectations: Expectations, has_scale: bool, has_zero_inflation: bool = False
) -> ScreeningRule:
    """Return the screening rule for the fit at `point`, with the threshold for an isolated outlier."""
    inlier_count = max(float(likelihood.effective_counts.sum()), 1.0)
    residual_df = np.inf
    if (has_scale or likelihood.overdispersed) and not likelihood.family.is_heavy_tailed:
        residual_df = max(compute_residual_df(inlier_count, len(point), likelihood.alpha), MIN_RESIDUAL_DF)
    sensitivity = expectations.penalized_sensitivity
    max_leverage = 0.0
    if (
        likelihood.predictor.varies[0]
        and not has_confounded_predictors(likelihood, expectations.moments)
        and likelihood.family.linearize(likelihood.t, likelihood.trials) is not None
    ):
        max_leverage = _compute_max_leverage(likelihood, point, expectations.row_moments, sensitivity)
    total_count = float(likelihood.counts.sum())
    threshold = (
        QUASI_THRESHOLD / math.sqrt(total_count)
        if likelihood.overdispersed
        else EXPECTED_FALSE_REJECTIONS / total_count
    )
    precision = None
    if likelihood.overdispersed and max_leverage > MIN_LEVERAGE:
        precision = sensitivity @ compute_matrix_power(expectations.penalized_variability, -1) @ sensitivity
    return ScreeningRule(
        point,
        threshold=min(threshold, MAX_THRESHOLD),
        size=inlier_count,
        residual_df=residual_df,
        # A fit of many coefficients underestimates the scale, and a robust fit more so; set by simulation.
        scale_correction=compute_scale_shrinkage(inlier_count, len(point)) ** (1 + 3 * min(likelihood.alpha, 0.7)),
        sensitivity=sensitivity if max_leverage > MIN_LEVERAGE else None,
        precision=precision,
        max_leverage=max_leverage,
        has_extrapolation_error=not likelihood.alpha,
        has_zero_inflation=has_zero_inflation,
    )


def _compute_max_leverage(likelihood: Likelihood, point: Array, moments: RowMoments, sensitivity: Array) -> float:
    """Return the maximum leverage of any row, or a cheap upper bound if that is below MIN_LEVERAGE."""
    row_count = likelihood.row_count
    objective = likelihood.build_objective()
    information = moments.information
    if likelihood.score_scales is not None:
        information = information * likelihood.score_scales[: objective.padded_row_count]
    predictor = likelihood.predictor
    if isinstance(predictor, LinearKernelPredictor) and row_count * MIN_LEVERAGE > 2 * len(point):
        if predictor.blocks[0].design is None:
            return 0.0
        indices = list(predictor.blocks[0].parameter_indices)
        min_eigenvalue = compute_eigendecomposition(sensitivity[indices][:, indices])[0][0]
        max_row_information = (information * predictor.squared_row_norms[: objective.padded_row_count])[
            :row_count
        ].max()
        if max_row_information < MIN_LEVERAGE * min_eigenvalue:
            return max_row_information / min_eigenvalue
    leverage = information * objective.evaluate_rows(point).compute_unit_leverage(sensitivity)
    return float(np.fmax.reduce(leverage[:row_count], initial=0))


def compute_scale_shrinkage(observation_count: float, dimension: int) -> float:
    """Return the ratio of a maximum likelihood scale to the unbiased estimate, for `dimension` parameters in all."""
    return math.sqrt(max(1 - (dimension - 1) / observation_count, 0.25))


def compute_residual_df(observation_count: float, dimension: float, alpha: float) -> float:
    """Return the degrees of freedom of a scale that is estimated at `alpha` among `dimension` parameters.

    A robust fit of few rows can favor some of them, which makes its scale noisy. The constants were set by simulation.
    """
    lost_count = (70 if dimension > 2 else 10) * min(alpha, 0.7)
    return max((observation_count - dimension) * observation_count / (observation_count + lost_count), 1)


def adapt_threshold(scores: Array, counts: Array) -> float:
    """Return the highest threshold just below which there are far more rows than a clean sample would have.

    `scores` and `counts` are the rows' normal scores and frequencies. This is Benjamini and Hochberg's rule within a
    window, so that very remote outliers do not raise the threshold for ordinary rows. It detects a group of outliers in
    a heavy tail, where each alone is plausible. The window is trapezoidal, so that the result is continuous in the fit.
    """
    total_count = counts.sum()
    min_threshold = min(EXPECTED_FALSE_REJECTIONS / total_count, MAX_THRESHOLD)
    lower, upper = to_score(np.array([MAX_THRESHOLD * WINDOW_KNOTS[-1], min_threshold * WINDOW_KNOTS[0]]))
    indices = np.flatnonzero((scores > lower) & (scores < upper))
    tail_probabilities = 2 * special.ndtr(-scores[indices])
    threshold = MAX_THRESHOLD
    for _ in range(THRESHOLD_ITERATION_COUNT):
        # A row does not count as its own neighbor.
        neighbor_count = counts[indices] @ np.interp(tail_probabilities / threshold, WINDOW_KNOTS, (0, 1, 1, 0)) - 1
        if neighbor_count <= 0:
            return min_threshold
        threshold = min(min_threshold + FALSE_DISCOVERY_RATE * neighbor_count / total_count, MAX_THRESHOLD)
    return threshold
