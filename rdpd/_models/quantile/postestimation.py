"""The weights, outlier flags and predictions of a quantile model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from rdpd._core.data import Rows
from rdpd._estimation.check_loss.density import ZERO_TOLERANCE, compute_weighted_quantiles
from rdpd._models.quantile.arguments import MIN_TAIL
from rdpd._models.quantile.problem import select_quantile
from rdpd._models.quantile.strategy import QUANTILE_STRATEGY, MultiQuantileFit
from rdpd._models.smooth.bands import compute_band, describe_smooth_terms
from rdpd._postestimation.diagnostics import DEFAULT_OUTLIER_RATE, compute_row_weights, describe_outliers
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.methods import PostEstimation
from rdpd._postestimation.posterior_terms import compute_log_priors
from rdpd._postestimation.prediction import compute_pointwise_log_densities, predict_means
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning, emit_warnings
from rdpd._utils.labeling import attach_index


def _get_inlier_mask(fitted: FittedModel) -> Array | None:
    return fitted.state.problem.is_inlier  # type: ignore[attr-defined]


def _compute_residuals(fitted: FittedModel) -> tuple[Array, Array]:
    """Return the residuals in working units, and the rows' density weights."""
    likelihood = fitted.state.problem.likelihood
    residuals = likelihood.t - likelihood.compute_linear_predictors(fitted.central_theta)[0]
    return residuals, fitted.state.expectations.density_weights[: likelihood.row_count]


def compute_weights(fitted: FittedModel) -> Any:
    """Return each row's weight in the fit, which is 0 or 1 if the rows were screened."""
    is_inlier = _get_inlier_mask(fitted)
    return (
        compute_row_weights(fitted) if is_inlier is None else attach_index(is_inlier.astype(float), fitted.data.index)
    )


def compute_fraction_below(fitted: FittedModel) -> float:
    """Return the weighted fraction of the rows below the fit. Without safeguards, alpha moves it from the quantile."""
    residuals, weights = _compute_residuals(fitted)
    indicators = np.where(np.abs(residuals) < ZERO_TOLERANCE, fitted.spec.predictor.quantile, residuals < 0)
    return float(np.average(indicators, weights=weights))


def flag_outliers(fitted: FittedModel, rate: float = DEFAULT_OUTLIER_RATE) -> Any:
    """Return whether each row was excluded, or has a residual whose tail probability is below `rate`.

    The working likelihood does not describe the tails, so each is taken as exponential beyond the residuals' quartile.
    """
    residuals, weights = _compute_residuals(fitted)
    quantiles = compute_weighted_quantiles(residuals, weights, [0.1, 0.25, 0.75, 0.9])
    lower_gap, interquartile_range, upper_gap = np.diff(quantiles)
    gaps = np.maximum([lower_gap, upper_gap], max(interquartile_range / 4, ZERO_TOLERANCE))
    lower, upper = quantiles[1:3] + math.log(0.5 / rate) / math.log(2.5) * gaps * [-1, 1]
    is_flagged = (residuals < lower) | (residuals > upper)
    is_inlier = _get_inlier_mask(fitted)
    return attach_index(is_flagged if is_inlier is None else is_flagged | ~is_inlier, fitted.data.index)


def describe_fit(fitted: FittedModel) -> list[str]:
    if _get_inlier_mask(fitted) is not None:
        return [describe_outliers(fitted, flag_outliers(fitted)), *describe_smooth_terms(fitted)]
    lines = [f"{compute_fraction_below(fitted):.1%} of the inliers lie below the fit"] if fitted.alpha else []
    return lines + describe_smooth_terms(fitted)


def predict_quantiles(fitted: FittedModel, /, clean: bool = True, **arguments: Any) -> Any:
    if not clean:
        raise TypeError("clean=False matches the total of y, which a quantile doesn't estimate. Use Regression.")
    return predict_means(fitted, **arguments)


def _predict_with_errors(fitted: FittedModel, rows: Rows) -> tuple[Array, Array]:
    """Return an estimate's predictions at `rows`, and their standard errors."""
    psi = fitted.prediction_psi
    curves = fitted.compute_linear_predictors(np.vstack([psi, psi + fitted.psi_covariance_factor.T]), rows)[0]
    return curves[0], np.hypot.reduce(np.abs(curves[1:] - curves[0]), 0)


def _predict_with_excess_errors(fitted: FittedModel, rows: Rows) -> tuple[Array, Array]:
    """Return predictions, and the component of each one's standard error that exceeds a typical fitted row's."""
    subset = fitted.data.rows.take(slice(0, None, fitted.data.row_count // 500 + 1))
    typical_error = np.median(_predict_with_errors(fitted, subset)[1])
    predictions, errors = _predict_with_errors(fitted, rows)
    return predictions, np.sqrt((errors - typical_error).clip(0)) * np.sqrt(errors + typical_error)


def predict_intervals(fitted: FittedModel, /, level: float, kind: str, **arguments: Any) -> Any:
    """Return labeled intervals for the fitted quantile if `kind` is "mean", and otherwise for an observation.

    One quantile does not determine the others, so for an observation the two at the interval's limits are fitted.
    """
    if kind == "mean":
        return compute_band(fitted, level, **arguments)
    problem = fitted.state.problem
    # A fit lies inside its quantile by about (tau - 1/2) * coefficients / rows.
    leverage = problem.smoothness.count_effective_coefficients(len(fitted.names)) / problem.likelihood.counts.sum()
    tail = max((1 - level * (1 + leverage)) / 2, (1 - level) / 10, MIN_TAIL)
    if 1 - level < leverage:
        message = f"Too few rows lie beyond a {level:.0%} interval to estimate its limits. Use a lower level."
        emit_warnings([DataWarning(message)])
    rows = fitted.read_rows(arguments)
    specs = [select_quantile(fitted.spec, tau) for tau in (tail, 1 - tail)]
    fits = [QUANTILE_STRATEGY.fit(spec, fitted.data, fitted.alpha, True) for spec in specs]
    # Their data warnings would name quantiles that the user did not request.
    emit_warnings(warning for fit in fits for warning in fit.warnings if not isinstance(warning, DataWarning))
    predictions, errors = np.stack([_predict_with_excess_errors(fit, rows) for fit in fits], -1)
    limits = np.sort(predictions)
    half_widths = np.diff(limits) / 2
    margins = np.hypot(half_widths, errors.max(1, keepdims=True) * special.ndtri((1 + level) / 2)) - half_widths
    return attach_index(limits + margins * [-1, 1], rows.index, ["lower", "upper"])


def compute_joint_log_densities(fitted: MultiQuantileFit) -> Array:
    """Return each row's log density under each quantile's working likelihood, shaped (draws, rows, quantiles)."""
    return np.stack([compute_pointwise_log_densities(member) for member in fitted.coupled_members], -1)


def compute_joint_log_priors(fitted: MultiQuantileFit) -> dict[str, Array]:
    """Return the factors of every quantile's prior, with the quantile as a prefix of each name."""
    return {
        f"{member.spec.predictor.quantile:g}:{name}": log_prior
        for member in fitted.coupled_members
        for name, log_prior in compute_log_priors(member).items()
    }


QUANTILE_POSTESTIMATION = PostEstimation(
    compute_weights,
    flag_outliers,
    describe_fit,
    draw_replicates=None,  # the working likelihood does not model the distribution of the response
    predict=predict_quantiles,
    predict_interval=predict_intervals,
    band=compute_band,
    share_below=compute_fraction_below,
)
MULTI_QUANTILE_POSTESTIMATION = replace(
    QUANTILE_POSTESTIMATION,
    compute_log_densities=compute_joint_log_densities,
    compute_log_priors=compute_joint_log_priors,
)
