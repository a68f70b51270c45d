"""Nonparametric normal regression."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import TermPredictor
from rdpd._estimation.check_loss.density import compute_weighted_quantiles
from rdpd._estimation.check_loss.initialization import estimate_response_units
from rdpd._estimation.initialization import InitialFit, build_floored_fit, compute_resolution
from rdpd._estimation.linear_problem import build_linear_problem
from rdpd._families.location_scale import Normal
from rdpd._models.smooth.additive import AdditiveModel, get_spline_terms, read_additive_model
from rdpd._models.smooth.bands import compute_band, describe_smooth_terms
from rdpd._models.smooth.pipeline import SmoothProblem, optimize_smooth_problem
from rdpd._models.smooth.problem import (
    build_row_orders,
    build_smooth_problem,
    find_rounding_step,
    get_frequencies,
    rewhiten_design,
)
from rdpd._postestimation.diagnostics import describe_screening
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.methods import PostEstimation
from rdpd._priors.smoothness import SmoothnessPrior
from rdpd._strategy import FitStrategy, optimize_problem
from rdpd._utils.arrays import Array


def _build_median_fit(
    predictor: TermPredictor, data: RowData, t: Array, alpha: float, coefficients: Array, smoothness: SmoothnessPrior
) -> InitialFit:
    """Return the smooth median's `coefficients` with the spread of its residuals."""
    design = data.designs["X"]
    weights = get_frequencies(data)
    sizes = np.abs(t - design.compute_matvec(coefficients))
    if alpha:
        effective_df = design.column_count - smoothness.coefficient_count + sum(smoothness.effective_df)
        interpolated_fraction = min(effective_df / weights.sum(), 0.5)
        spread = 1.4826 * float(compute_weighted_quantiles(sizes, weights, [0.5 + interpolated_fraction / 2])[0])
    else:
        max_size = sizes[weights > 0].max() + 1e-300
        spread = max_size * np.sqrt(weights @ (sizes / max_size).clip(max=1) ** 2 / weights.sum())
    min_spread = 1e4 * compute_resolution(*estimate_response_units(design, t))
    return build_floored_fit(coefficients, spread, min_spread, find_rounding_step(data) if alpha else 0.0, None)


def build_normal_problem(spec: ModelSpec, data: RowData, alpha: float, safeguards: bool) -> Problem:
    """Return the problem, initialized by a smooth median: a high-breakdown fit could ignore a whole range of x."""
    data = data if alpha else rewhiten_design(data)
    terms = get_spline_terms(spec.predictor)
    if not terms:
        return build_linear_problem(spec, data, alpha, safeguards)
    problem = build_smooth_problem(
        spec,
        data,
        alpha,
        safeguards,
        _build_median_fit,
        0.5,
        is_pilot=True,
        screens_boundaries=alpha > 0 and safeguards,
    )
    if not problem.screening_alpha:
        return problem
    is_within_knots = np.all([term.spline.is_within_knots(data.rows.matrices["X"]) for term in terms], 0)
    return SmoothProblem(**vars(problem), row_orders=build_row_orders(spec, data), is_beyond_knots=~is_within_knots)


def _describe_fit(fitted: FittedModel) -> list[str]:
    return [*describe_screening(fitted), *describe_smooth_terms(fitted)]


class SmoothRegression(AdditiveModel):
    """Normal regression on a sum of smooth functions of the covariates.

    Each is a natural cubic spline, under a prior on its roughness whose strength is estimated from the data. Results
    have `band`, for pointwise and simultaneous bands, and `edf`.

    Parameters
    ----------
    X : array_like or data frame of shape (rows, columns)
        The covariates.
    y : array_like of shape (rows,)
        The response.
    smooth : bool, str, int or list
        The names or indices of the columns to smooth; the rest are linear. True selects every column that has at
        least 3 distinct values.
    knots : int, optional
        The number in each term. The default grows with the number of distinct values, up to 60, with more where the
        covariate is sparse or the curve has a narrow feature.
    intercept, fixed, weights, weight_type, offset, groups, missing
        As in `Regression`.

    References
    ----------
    Wood and Fasiolo (2017). A generalized Fellner-Schall method for smoothing parameter optimization with application
    to Tweedie location, scale and shape models. Biometrics 73, 1071-1081.

    Examples
    --------
    >>> import numpy as np
    >>> import rdpd
    >>> x = np.linspace(0, 4, 400)
    >>> y = x**2 + 0.3 * np.random.default_rng(0).standard_normal(400)
    >>> y[::20] += 10
    >>> rdpd.SmoothRegression(x, y).fit().predict([1, 2, 3]).round()
    array([1., 4., 9.])
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        smooth: Any = True,
        *,
        knots: int | None = None,
        intercept: bool = True,
        fixed: Mapping[str, float] | None = None,
        weights: Any = None,
        weight_type: str | None = None,
        offset: Any = None,
        groups: Any = None,
        missing: str = "raise",
    ) -> None:
        row_options = {"weights": weights, "weight_type": weight_type, "offset": offset, "groups": groups}
        predictor, data, warnings = read_additive_model(
            Normal(), X, y, smooth, knots, bool(intercept), fixed, missing=missing, **row_options
        )
        terms = get_spline_terms(predictor)
        self.smooth_terms = [term.column_name for term in terms]
        construct = functools.partial(
            type(self),
            smooth=[term.spline.column_index for term in terms],
            knots=knots,
            intercept=intercept,
            fixed=copy.copy(fixed),
        )
        super().__init__(
            construct,
            ModelSpec(data.family, predictor, is_mean_linear=True),
            data,
            FitStrategy(build_normal_problem, optimize_smooth_problem if terms else optimize_problem),
            PostEstimation(describe_fit=_describe_fit, band=compute_band),
            dropped=data.dropped,
            warnings=warnings,
        )
