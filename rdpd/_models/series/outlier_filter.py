"""The safeguard of models in which a value depends on a fixed number of lags.

An additive outlier corrupts its own row, which the divergence rejects, and then the rows that have it as a lag, which
bias the fit toward independence. Those rows get the least weight of their lags. A value is scored against its own
prediction, not against the whole series, so a trend loses no efficiency; and after skew is removed, so a long tail
loses little.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rdpd._core.problem import Problem
from rdpd._estimation.initialization import find_lattice_step
from rdpd._estimation.optimization import maximize_likelihood
from rdpd._estimation.scatter import compute_taper_weights
from rdpd._families.base import LinearPredictors
from rdpd._models.series.data import SeriesData
from rdpd._models.series.predictor import ConditionalParameters
from rdpd._models.series.robust_scores import MAX_SAMPLE_SIZE, compute_robust_scores, compute_robust_spread
from rdpd._models.series.seasonality import decompose_series, score_against_pattern, standardize_phases
from rdpd._utils.arrays import Array, select_stratified_indices

TAPER_LIMITS = (3.0, 4.0)  # the scores, in sds, between which a weight falls from 1 to 0
ADDITIVE_OUTLIER_THRESHOLD = 3.5
MAX_RUN_LENGTH = 8  # of consecutive outliers that are imputed
MIN_RESIDUAL_SPREAD = 0.01  # in units of the scale, so that rounding error is no outlier where the fit is exact
MIN_OVERFIT_FACTOR = 0.5
PATTERN_TOLERANCE = 0.2  # the relative sd of the first cycle's seasonal pattern about that of the following cycles


def add_scale_offsets(eta: LinearPredictors, offsets: Array | float | None) -> LinearPredictors:
    """Return the linear predictors `eta` of a location-scale family, with any `offsets` added to the log scale."""
    return eta if offsets is None else [eta[0], eta[1] + offsets, *eta[2:]]


class FilteredSeries(NamedTuple):
    """Arrays with an element for each time."""

    scores: Array  # distances from the prediction in sds: the lesser of those from the observed and the imputed lags
    imputed: Array  # the series with each outlier and missing value replaced by its prediction
    confirms_lags: Array  # whether only the observed lags explain the value, so that they are no outliers


@dataclass(frozen=True)
class OutlierFilter:
    """Finds and imputes the additive outliers of `data`. Each `psi` is shaped (1, parameters)."""

    predictor: Any  # a `LaggedPredictor`
    data: SeriesData
    log_scales: Array | None = None  # the fitted drift in the log scale, which stays at its last value for later rows

    def compute_scale_offsets(self, psi: Array) -> Array | None:
        """Return what each row's log scale gains from drift and from missing inputs; None if there is neither."""
        offsets = None
        if self.log_scales is not None:
            offsets = np.pad(self.log_scales, (0, self.data.row_count - len(self.log_scales)), "edge")
        if self.data.frequencies is None or not self.predictor.family.is_equivariant:
            return offsets
        return np.log(self.predictor.compute_variance_ratios(psi, self.data)) / 2 + (0 if offsets is None else offsets)

    def predict_rows(self, psi: Array, values: Array, scale_offsets: Array | None = None) -> ConditionalParameters:
        """Return each row's distribution, given the lags in `values`, with `scale_offsets` added to its log scale."""
        eta, trials = self.predictor.compute_transition(
            psi.T[:, :, None], self.data.get_lags(values), self.data.covariates
        )
        shape = 1, self.data.row_count
        eta = [np.broadcast_to(each, shape)[0] for each in eta]
        trials = None if trials is None else np.broadcast_to(trials, shape)[0]
        return add_scale_offsets(eta, scale_offsets), trials

    def _compute_modes(self, conditional: ConditionalParameters) -> Array:
        family = self.predictor.family
        return self.predictor.reflect_values(family.to_natural(family.compute_mode(*conditional)))

    def _compute_imputations(self, conditional: ConditionalParameters) -> Array:
        """Return the predictions of missing values. Across a gap, a skewed family's modes would drift from its mean."""
        family = self.predictor.family
        modes = self._compute_modes(conditional)
        if family.is_equivariant:
            return modes
        means = family.compute_mean(*conditional)
        return np.where(np.isfinite(means), np.rint(means) if family.is_discrete else means, modes)

    @cached_property
    def _gap_sd_ratios(self) -> Array:
        """Each row's sd given imputed lags over that given observed lags, for a family with no scale to adjust."""
        return np.sqrt(1.0 + np.max(self.data.get_lags(self.data.gap_lengths), axis=0))

    def impute_missing(self, psi: Array, values: Array) -> Array:
        """Return `values` with each missing one replaced by its prediction, or a leading one by a typical value."""
        data = self.data
        if not data.is_missing.any():
            return values
        values = values.copy()
        np.copyto(values[: data.order], self._leading_estimates[1], where=data.is_missing[: data.order])
        for times in data.imputation_batches:
            lags = [values[times - lag] for lag in data.lag_orders]
            covariates = data.covariates[:, times - data.order]
            conditional = self.predictor.compute_transition(psi.T[:, :, None], lags, covariates)
            values[times] = np.ravel(self._compute_imputations(conditional))
        return values

    def compute_tails(self, conditional: ConditionalParameters) -> Array:
        """Return the tail probability of each row's response."""
        t = self.predictor.family.to_working(self.data.y[self.data.order :])
        tails = np.nan_to_num(self.predictor.family.compute_tail_probability(t, *conditional))
        if self.predictor.family.is_equivariant or self.data.frequencies is None:
            return tails
        return 2 * special.ndtr(special.ndtri(tails / 2) / self._gap_sd_ratios)

    def _compute_residuals(self, conditional: ConditionalParameters) -> Array:
        """Return each row's residual in units of its scale, in a location-scale family; NaN for a missing value."""
        location, log_scale = conditional[0][:2]
        responses = self.data.series.values[self.data.order :]
        return (self.predictor.family.to_working(responses) - location) * np.exp(-log_scale)

    @cached_property
    def _rounding_step(self) -> float:
        """The step to which the values were rounded, or 0."""
        return find_lattice_step(np.sort(self.data.y[select_stratified_indices(len(self.data.y), MAX_SAMPLE_SIZE)]))

    @cached_property
    def _overfit_factor(self) -> float:
        """The approximate sd of a residual in the fit over that of a rejected row, which must not confirm itself."""
        data = self.data
        row_count = data.row_count if data.frequencies is None else data.frequencies.sum()
        return max(1 - (len(data.lag_orders) + len(data.covariates)) / max(row_count, 1), MIN_OVERFIT_FACTOR)

    def _compute_min_spread(self, conditional: ConditionalParameters) -> float:
        """Return the lower bound on the residuals' robust spread, which ties would otherwise shrink toward 0."""
        relative_step = self._rounding_step and self._rounding_step * np.exp(-np.median(conditional[0][1]))
        return float(np.clip(relative_step / 2, MIN_RESIDUAL_SPREAD, 1))

    def _score_rows(self, conditional: ConditionalParameters) -> Array:
        is_observed = ~self.data.is_missing[self.data.order :]
        if not self.predictor.family.is_equivariant:
            t = self.predictor.family.to_working(self.data.y[self.data.order :])
            scores = np.fmin(self.predictor.family.compute_normal_scores(t, *conditional), np.inf)
            return np.where(is_observed, scores / self._gap_sd_ratios, 0)
        residuals = self._compute_residuals(conditional)
        if self.data.period:  # an error that recurs in every cycle is no outlier
            residuals = standardize_phases(residuals, self.data.period)
        residuals = residuals[is_observed]
        scores = np.zeros(self.data.row_count)
        scores[is_observed] = np.minimum(
            compute_robust_scores(residuals), np.abs(residuals) / self._compute_min_spread(conditional)
        )
        return scores * self._overfit_factor

    def _score_observed_lags(self, observed: ConditionalParameters, imputed: ConditionalParameters) -> Array:
        """Return the rows' scores given the `observed` lags, relative to the spread given the `imputed` ones.

        With many lags, outliers corrupt enough rows to inflate even a robust spread.
        """
        if not self.predictor.family.is_equivariant:
            return self._score_rows(observed)
        spread = max(compute_robust_spread(self._compute_residuals(imputed)), self._compute_min_spread(imputed))
        return np.abs(np.nan_to_num(self._compute_residuals(observed))) / spread * self._overfit_factor

    @cached_property
    def _pattern(self) -> tuple[Array, Array]:
        """The seasonal smooth of the series, and whether each value is far from it. Without a period, none is."""
        if not self.data.period:
            return self.data.y, np.zeros(len(self.data.y), bool)
        smoothed, scores = score_against_pattern(self.data.series.values, self.data.period)
        return smoothed, scores > TAPER_LIMITS[1]

    def replace_outliers(self, is_outlier: Array, replacements: Array) -> Array:
        """Return the series with `replacements` where `is_outlier`, unless they are further from a seasonal pattern.

        Such a replacement was predicted from a faulty lag or covariate, and would corrupt the later rows.
        """
        if self.data.period:
            smoothed = self._pattern[0]
            is_outlier = is_outlier & (np.abs(replacements - smoothed) < np.abs(self.data.y - smoothed))
        return np.where(is_outlier, replacements, self.data.y)

    @cached_property
    def _leading_estimates(self) -> tuple[Array, Array | float]:
        data = self.data
        if data.period:
            length = data.is_missing.argmin() + data.order + max(4 * data.period, 40)
            decomposition = decompose_series(data.series.values[:length], data.period)
            pattern = decomposition.pattern[: data.order]
            spread: Any = np.hypot(compute_robust_spread(decomposition.residuals), PATTERN_TOLERANCE * pattern)
            center: Any = decomposition.level[: data.order] + pattern
        else:
            observed = data.y[~data.is_missing]
            neighbors = observed[: 2 * data.order + 9]
            center = float(np.sort(neighbors)[len(neighbors) // 2])
            spread = max(compute_robust_spread(neighbors - center), compute_robust_spread(np.diff(observed[:200])))
        scores = np.abs(data.y[: data.order] - center) / (1.5 * spread)
        return np.where(data.is_missing[: data.order], 0, scores), center

    def score_leading_values(self) -> tuple[Array, Array | float]:
        """Return the scores of the values that have no prediction, and the estimates from their neighbors."""
        return self._leading_estimates

    def filter_series(self, psi: Array) -> FilteredSeries:
        """Score and impute the series. Each pass over all the times resolves one more value of each run of outliers."""
        data = self.data
        leading_scores, center = self.score_leading_values()
        scale_offsets = self.compute_scale_offsets(psi)
        imputed = self.impute_missing(psi, data.y)
        observed = conditional = self.predict_rows(psi, imputed, scale_offsets)
        smoothed, is_off_pattern = self._pattern
        cleaned = np.where(is_off_pattern, smoothed, data.y)
        # Two outliers one period apart must not confirm each other. Covariates can explain a value off the pattern.
        can_confirm = ~is_off_pattern[data.order :] | bool(len(data.covariates))
        for _ in range(MAX_RUN_LENGTH + len(data.lag_orders)):
            if (is_replaced := cleaned != data.y).any() or conditional is not observed:
                imputed = self.impute_missing(psi, cleaned)
                conditional = self.predict_rows(psi, imputed, scale_offsets)
            scores = np.concatenate([leading_scores, self._score_rows(conditional)])
            observed_scores = scores.copy()
            if is_replaced.any():
                is_rescored = np.any(data.get_lags(is_replaced), axis=0) & can_confirm
                row_scores = self._score_observed_lags(observed, conditional)
                np.copyto(observed_scores[data.order :], row_scores, where=is_rescored)
            is_outlier = np.minimum(observed_scores, scores) > ADDITIVE_OUTLIER_THRESHOLD
            modes = np.concatenate([np.full(data.order, center), self._compute_modes(conditional)])
            updated = self.replace_outliers(is_outlier, modes)
            if np.array_equal(updated, cleaned):
                break
            cleaned = updated
        confirms_lags = (observed_scores <= ADDITIVE_OUTLIER_THRESHOLD) & (scores > TAPER_LIMITS[1])
        return FilteredSeries(np.fmin(observed_scores, scores), imputed, confirms_lags)

    def find_unconfirmed(self, filtered: FilteredSeries) -> list[Array]:
        """Return, for k from 0 to the order, a mask of the values that are still imputed after k more values."""
        is_imputed = self.data.is_missing | (np.arange(len(self.data.y)) < self.data.order)
        masks = [(filtered.scores > TAPER_LIMITS[1]) & (filtered.imputed != self.data.y) | is_imputed]
        for k in range(1, self.data.order + 1):
            is_confirmed = np.append(filtered.confirms_lags[k:], np.zeros(k, bool)) & (k in self.data.lag_orders)
            masks.append(masks[-1] & ~is_confirmed | self.data.is_missing)
        return masks

    def select_lags(self, filtered: FilteredSeries) -> list[Array]:
        """Return each row's lags, with an outlier imputed unless a value before that row has confirmed it."""
        masks = self.find_unconfirmed(filtered)
        series_by_lag = (np.where(masks[k - 1], filtered.imputed, self.data.y) for k in self.data.lag_orders)
        return [self.data.get_lags(values)[index] for index, values in enumerate(series_by_lag)]

    def compute_lag_weights(self, scores: Array) -> Array:
        """Return each row's weight, from the largest of the `scores` of its lags."""
        return compute_taper_weights(np.max(self.data.get_lags(scores), axis=0), *TAPER_LIMITS)

    def apply_safeguard(self, problem: Problem, covariate_weights: Array | None = None) -> Problem:
        """Return `problem` with its rows weighted by their lags, times any `covariate_weights`.

        Outliers among the lags can bias even a high-breakdown initial point, so it is refined before a second scoring.
        """

        def weight_rows(point: Array) -> Problem:
            weights = self.compute_lag_weights(self.filter_series(problem.coordinates.to_psi(point[None])).scores)
            if weights @ problem.likelihood.counts[: len(weights)] < 2 * len(point):
                weights = np.ones(self.data.row_count)  # too few rows would remain to identify outliers
            weights = weights if covariate_weights is None else weights * covariate_weights
            likelihood = replace(problem.likelihood, prescreening_weights=weights)
            return replace(problem, likelihood=likelihood, initial_point=point)

        first = weight_rows(problem.initial_point)
        if first.likelihood.effective_counts.sum() > first.likelihood.counts.sum() - 0.5:
            return first
        return weight_rows(maximize_likelihood(first.likelihood, first.initial_point, first, coarse_tolerance=True)[0])
