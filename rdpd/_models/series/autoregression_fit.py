"""The problem and the fit of an autoregression, with safeguards for a drifting scale and for seasonal peaks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._design.dense import DenseDesign
from rdpd._estimation.linear_problem import build_linear_problem, fit_initial_coefficients
from rdpd._estimation.optimization import FitState, find_optimum, maximize_likelihood
from rdpd._estimation.scatter import compute_taper_weights
from rdpd._estimation.screening import EXPECTED_FALSE_REJECTIONS, MAX_THRESHOLD, TAPER_RATIO, build_rule, to_score
from rdpd._models.series.data import SeriesData
from rdpd._models.series.outlier_filter import TAPER_LIMITS, OutlierFilter
from rdpd._models.series.robust_scores import estimate_scale_drift
from rdpd._models.series.seasonality import compute_level_shifts, score_against_pattern
from rdpd._strategy import optimize_problem
from rdpd._utils.arrays import Array, pad_columns

# With this many lags, outliers are imputed if leaving out the rows that follow them would retain too few.
MIN_IMPUTED_LAG_COUNT = 8
MIN_RETAINED_FRACTION = 0.75
MAX_ITERATIONS = 6
WEIGHT_TOLERANCE = 0.05
MAX_EXCESS_GROWTH = 0.02  # per step, that the rows after a level shift may add to the largest root


def build_autoregression_problem(spec: ModelSpec, data: SeriesData, alpha: float, safeguards: bool) -> Problem:
    if data.period and alpha and safeguards:
        return _build_seasonal_problem(spec.predictor, data, alpha)
    problem = build_linear_problem(data.regression.spec, data.regression.data, alpha, safeguards)
    if not (alpha and safeguards):
        return problem
    covariate_weights = problem.likelihood.prescreening_weights
    outlier_filter = OutlierFilter(spec.predictor, data)
    problem = outlier_filter.apply_safeguard(problem, covariate_weights)
    likelihood = problem.likelihood
    if np.all(likelihood.retention):
        residuals = _compute_residuals(problem, problem.initial_point)
    else:  # some rows have an outlier among their lags
        filtered = outlier_filter.filter_series(problem.coordinates.to_psi(problem.initial_point[None]))
        retained_fraction = likelihood.effective_counts.sum() / likelihood.counts.sum()
        if len(data.lag_orders) >= MIN_IMPUTED_LAG_COUNT and retained_fraction < MIN_RETAINED_FRACTION:
            is_outlier = (filtered.scores > TAPER_LIMITS[1]) | data.is_missing
            return _build_screened_problem(spec.predictor, data, alpha, is_outlier, filtered.imputed)
        residuals = filtered.scores[data.order :]
    if (log_scales := _estimate_drift(problem, residuals, is_seasonal=False)) is None:
        return problem
    problem = _apply_drift(problem, log_scales)
    problem = replace(problem, initial_point=_refine_point(problem))
    return OutlierFilter(spec.predictor, data, log_scales).apply_safeguard(problem, covariate_weights)


def fit_autoregression(problem: Problem) -> FitState:
    """Return the default fit; for a problem that is already screened, the inliers' maximum likelihood."""
    if problem.likelihood.inlier_weights is None:
        return optimize_problem(problem)
    state = find_optimum(problem)
    rule = build_rule(problem.likelihood, state.point, state.expectations, problem.scale is not None)
    return replace(state, screening_rule=rule)


def _refine_point(problem: Problem) -> Array:
    return maximize_likelihood(problem.likelihood, problem.initial_point, problem, coarse_tolerance=True)[0]


def _compute_residuals(problem: Problem, point: Array) -> Array:
    return problem.likelihood.t - problem.likelihood.compute_linear_predictors(point)[0]


def _estimate_drift(problem: Problem, residuals: Array, is_seasonal: bool) -> Array | None:
    """Return each row's log scale less the mean, or None if the `residuals` have a constant scale."""
    if problem.scale is None or problem.warnings:  # the scale is fixed, or the fit is exact
        return None
    return estimate_scale_drift(residuals, problem.likelihood.counts[: len(residuals)] > 0, is_seasonal)


def _apply_drift(problem: Problem, log_scales: Array) -> Problem:
    """Return `problem` with `log_scales` added to the log scale, and each row measured in its own scale."""
    predictor: Any = problem.likelihood.predictor
    location, scale, *shapes = predictor.blocks
    scale = scale._replace(offset=scale.offset + pad_columns(log_scales)[0])
    predictor = replace(predictor, blocks=[location, scale, *shapes])
    return replace(problem, likelihood=replace(problem.likelihood, predictor=predictor, log_units=log_scales))


def _build_seasonal_problem(predictor: Any, data: SeriesData, alpha: float) -> Problem:
    """Return the screened problem, initialized without the cycle after a level shift if those rows make it explosive.

    Their lags span the shift, so they have high leverage, and the fit's own residuals don't reveal them.
    """
    is_outlier, smoothed, is_shifted = _screen_by_pattern(predictor, data, alpha)

    def compute_max_root(problem: Problem) -> float:
        return max(1, predictor.compute_max_root(problem.coordinates.to_psi(problem.initial_point), data))

    problem = _build_screened_problem(predictor, data, alpha, is_outlier, smoothed)
    if not is_shifted.any() or (max_root := compute_max_root(problem)) < 1 + MAX_EXCESS_GROWTH:
        return problem
    alternative = _build_screened_problem(predictor, data, alpha, is_outlier, smoothed, is_shifted)
    return alternative if max_root > compute_max_root(alternative) + MAX_EXCESS_GROWTH else problem


def _screen_by_pattern(predictor: Any, data: Any, alpha: float) -> tuple[Array, Array, Array]:
    """Return the outliers from the seasonal pattern plus the effects of X, that sum, and the times after a level shift.

    Missing values count as outliers.
    """
    effects = np.zeros(len(data.y))
    if len(data.covariates):
        problem = build_linear_problem(data.regression.spec, data.regression.data, alpha, True)
        psi = problem.coordinates.to_psi(problem.initial_point)
        effects[data.order :] = predictor.get_covariate_coefficients(psi, data) @ data.covariates
    smoothed, scores = score_against_pattern(data.series.values - effects, data.period)
    is_outlier = (scores > TAPER_LIMITS[1]) | data.is_missing
    shifts = compute_level_shifts(np.where(is_outlier, smoothed, data.y - effects), data.period)
    return is_outlier, smoothed + effects, shifts != 0


def _weight_covariates(data: SeriesData) -> Array:
    """Return 0 for each row with an outlying covariate, and otherwise 1. A peak in a lag is no such outlier."""
    design = DenseDesign(data.covariates.T, True, len(data.covariates))
    is_inlier = design.get_covariate_inlier_mask(data.y[data.order :])
    return np.ones(data.row_count) if is_inlier is None else is_inlier.astype(np.float64)


def _build_imputed_problem(predictor: Any, data: SeriesData, lags: Sequence[Array], cleaned: Array) -> Problem:
    """Return the likelihood problem of the regression on `lags`, initialized on the `cleaned` series."""
    regression = predictor.build_regression(data, lags)

    def fit_cleaned_response(terms: Any, rows: Any, *_: Any) -> Any:
        return fit_initial_coefficients(terms, rows, cleaned[data.order :], 0.0)

    return build_linear_problem(regression.spec, regression.data, 0.0, False, fit_cleaned_response)


def _build_screened_problem(
    predictor: Any, data: SeriesData, alpha: float, is_outlier: Array, smoothed: Array, is_shifted: Array | bool = False
) -> Problem:
    """Return the inliers' likelihood problem, with outliers imputed in the lags, so that their later rows are kept.

    The first imputation is `smoothed` where `is_outlier`. The divergence is not used: it can have no optimum that fits
    a rare seasonal peak, since an autoregression shrinks the peak toward the level. The first fit also omits the rows
    where `is_shifted`.
    """
    cleaned = np.where(is_outlier, smoothed, data.y)
    outlier_filter = OutlierFilter(predictor, data)
    lags = data.get_lags(np.where(data.is_missing, smoothed, outlier_filter.replace_outliers(is_outlier, smoothed)))
    inlier_weights = 1.0 - (is_outlier | is_shifted)[data.order :]
    input_weights = covariate_weights = _weight_covariates(data)
    threshold = min(EXPECTED_FALSE_REJECTIONS / data.row_count, MAX_THRESHOLD)
    for iteration in range(MAX_ITERATIONS):
        problem = _build_imputed_problem(predictor, data, lags, cleaned)
        likelihood = replace(problem.likelihood, prescreening_weights=input_weights, inlier_weights=inlier_weights)
        problem = replace(problem, likelihood=likelihood, screening_alpha=alpha)
        problem = replace(problem, initial_point=_refine_point(problem))
        log_scales = _estimate_drift(problem, _compute_residuals(problem, problem.initial_point), bool(data.period))
        problem = problem if log_scales is None else _apply_drift(problem, log_scales)
        outlier_filter = OutlierFilter(predictor, data, log_scales)
        filtered = outlier_filter.filter_series(problem.coordinates.to_psi(_refine_point(problem)[None]))
        scores = filtered.scores[data.order :]
        previous_weights = inlier_weights
        inlier_weights = compute_taper_weights(scores, to_score(TAPER_RATIO * threshold), to_score(threshold))
        has_first_imputation = iteration == 0 and is_outlier.any()
        if np.abs(inlier_weights - previous_weights).max() < WEIGHT_TOLERANCE and not has_first_imputation:
            break
        # A row that confirms an imputed lag is an inlier, but that lag doesn't explain it.
        input_weights = covariate_weights * ~filtered.confirms_lags[data.order :]
        lags = outlier_filter.select_lags(filtered)
    return problem
