"""The weight and outlier flag of every time of a series, including the leading values."""

from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._estimation.scatter import compute_taper_weights
from rdpd._estimation.screening import to_score
from rdpd._models.series.outlier_filter import ADDITIVE_OUTLIER_THRESHOLD, TAPER_LIMITS, OutlierFilter
from rdpd._postestimation.diagnostics import DEFAULT_OUTLIER_RATE, describe_dispersion
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._utils.arrays import Array
from rdpd._utils.labeling import attach_index


def _get_filter(fitted: FittedModel) -> OutlierFilter | None:
    """Return the filter of the lags, if the fit used one."""
    if not fitted.data.order or fitted.state.problem.likelihood.prescreening_weights is None:
        return None
    predictor = fitted.spec.predictor
    return OutlierFilter(predictor, fitted.data, predictor.get_scale_drift(fitted.state))


def compute_series_weights(fitted: FittedModel) -> Any:
    """Return each time's weight: near 0 for an outlier or a missing value, and for a value that has one as a lag."""
    data = fitted.data
    leading_weights = np.ones(data.order)
    if outlier_filter := _get_filter(fitted):
        leading_weights = compute_taper_weights(outlier_filter.score_leading_values()[0], *TAPER_LIMITS)
    row_weights = fitted.state.problem.likelihood.compute_row_weights(fitted.central_theta)
    if data.frequencies is not None:
        row_weights = np.where(data.frequencies > 0, row_weights, 0)
    return attach_index(np.concatenate([leading_weights, row_weights]) * ~data.is_missing, data.series.index)


def _flag_improbable_rows(fitted: FittedModel, rate: float) -> Array:
    """Return whether each row has a tail probability below `rate`, given the lags that the fit used."""
    likelihood = fitted.state.problem.likelihood
    if rule := fitted.state.screening_rule:
        return replace(rule, point=fitted.state.point).compute_scores(likelihood, lazy=False) > to_score(rate)
    eta = likelihood.compute_linear_predictors(fitted.central_theta)
    return likelihood.family.compute_tail_probability(likelihood.t, eta, likelihood.trials) < rate


def flag_series_outliers(fitted: FittedModel, rate: float = DEFAULT_OUTLIER_RATE) -> Any:
    """Return whether each value is rejected or has a tail probability below `rate`, unless imputed lags explain it."""
    data = fitted.data
    likelihood = fitted.state.problem.likelihood
    inlier_weights = np.ones(data.row_count) if likelihood.inlier_weights is None else likelihood.inlier_weights
    is_complete = data.is_complete
    leading_flags = np.zeros(data.order, bool)
    row_flags = (_flag_improbable_rows(fitted, rate) | (inlier_weights == 0)) & is_complete
    if outlier_filter := _get_filter(fitted):
        psi = fitted.coordinates.to_psi(fitted.central_theta[None])
        filtered = outlier_filter.filter_series(psi)
        leading_flags = filtered.scores[: data.order] > max(ADDITIVE_OUTLIER_THRESHOLD, to_score(rate))
        has_imputed_lag = np.any(data.get_lags(filtered.imputed != data.y), axis=0)
        conditional = outlier_filter.predict_rows(psi, filtered.imputed, outlier_filter.compute_scale_offsets(psi))
        is_improbable = outlier_filter.compute_tails(conditional) < rate
        row_flags = np.where(is_complete, row_flags & (is_improbable | ~has_imputed_lag), is_improbable)
        is_remote = filtered.scores[data.order :] > to_score(rate)
        if data.period:  # the filter allows for each phase's bias and spread
            row_flags &= is_remote
        has_valid_inputs = is_complete & (likelihood.prescreening_weights == 1)
        row_flags |= has_valid_inputs & ((inlier_weights == 0) | is_remote & (inlier_weights < 1))
    return attach_index(np.concatenate([leading_flags, row_flags]) & ~data.is_missing, data.series.index)


def describe_series_fit(fitted: FittedModel) -> list[str]:
    """Return the count of flagged values for a printed summary; no line if the rows were not screened."""
    if not fitted.state.screening_rule and fitted.state.problem.likelihood.inlier_weights is None:
        return []
    observed_count = np.count_nonzero(~fitted.data.is_missing)
    lines = [f"Flagged as outliers: {np.sum(flag_series_outliers(fitted)):,} of {observed_count:,} values"]
    if (log_scales := fitted.spec.predictor.get_scale_drift(fitted.state)) is not None:
        first, last = np.exp(log_scales[[0, -1]])
        lines.append(f"The errors' scale drifts from {first:.2g} to {last:.2g} times scale; forecasts use the latter")
    return lines + describe_dispersion(fitted)
