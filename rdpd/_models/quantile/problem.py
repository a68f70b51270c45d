"""The asymmetric Laplace working likelihood of one quantile, and its `Problem`."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.data import RowData, Rows
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import TermPredictor
from rdpd._design.dense import DenseDesign
from rdpd._estimation.check_loss.initialization import build_quantile_fit, fit_quantile_coefficients
from rdpd._estimation.check_loss.screening import find_inliers
from rdpd._estimation.check_loss.solver import compute_check_loss
from rdpd._estimation.check_loss.state import QuantileProblem
from rdpd._estimation.initialization import InitialFit
from rdpd._estimation.linear_problem import build_linear_problem, fit_initial_coefficients
from rdpd._families.base import LinearPredictors
from rdpd._families.coordinates import Coordinates
from rdpd._families.location_scale import AsymmetricLaplace
from rdpd._models.nonlinear.problem import build_nonlinear_problem, fit_initial_function, get_first_term
from rdpd._models.nonlinear.term import FunctionTerm
from rdpd._models.smooth.additive import get_spline_terms
from rdpd._models.smooth.problem import (
    build_row_orders,
    build_smooth_problem,
    find_rounding_step,
    get_frequencies,
    rewhiten_design,
)
from rdpd._priors.smoothness import SmoothnessPrior
from rdpd._utils.arrays import Array

MAX_INITIAL_RESIDUAL = 4.0  # spreads from a high-breakdown fit, within which rows enter the initial fit at alpha > 0


class WorkingLaplace(AsymmetricLaplace):
    """The family whose prediction is its location, which is the quantile."""

    mean_is_location = True

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return eta[0]


@dataclass(frozen=True)
class QuantilePredictor(TermPredictor):
    """The family has a fixed kappa and SciPy's scale, which is the user's over sqrt(tau (1 - tau))."""

    quantile: Any = 0.5  # a number, or a tuple of them from which `select_quantile` takes one
    log_scale_ratio: float = 0.0  # of the user's scale to the family's

    def compute_linear_predictors(self, psi: Array, rows: Rows, coordinates: Coordinates) -> LinearPredictors:
        eta = super().compute_linear_predictors(psi, rows, coordinates)
        return eta if 1 in self.fixed else [eta[0], eta[1] - self.log_scale_ratio, eta[2]]


def select_quantile(spec: ModelSpec, tau: float) -> ModelSpec:
    """Return the specification of the single quantile `tau`."""
    log_scale_ratio = 0.5 * math.log(tau * (1 - tau))
    fixed = {**spec.predictor.fixed, 2: 0.5 * math.log(tau / (1 - tau))}
    if 1 in fixed:
        fixed[1] += spec.predictor.log_scale_ratio - log_scale_ratio
    return replace(spec, predictor=replace(spec.predictor, fixed=fixed, quantile=tau, log_scale_ratio=log_scale_ratio))


def _fit_initial_quantile(
    predictor: QuantilePredictor,
    data: RowData,
    t: Array,
    alpha: float,
    is_pilot: bool,
    uses_check_loss: bool,
    coefficients: Array | None = None,
    smoothness: SmoothnessPrior = QuantileProblem.smoothness,
) -> InitialFit:
    """Return the check-loss fit; unless `uses_check_loss`, of the rows near a high-breakdown fit.

    A model with spline terms passes the `coefficients` that it has fitted under `smoothness`.
    """
    design = data.designs["X"]
    weights = get_frequencies(data)
    min_spread = 0.0
    warnings: tuple[Any, ...] = ()
    if coefficients is None and not uses_check_loss:
        robust_fit = fit_initial_coefficients(predictor, data, t, alpha)
        if is_pilot or robust_fit.is_exact:
            return robust_fit._replace(least_squares_fit=None, is_exact=robust_fit.is_exact and not is_pilot)
        residuals = t - design.compute_matvec(robust_fit.coefficients)
        weights = weights * (np.abs(residuals) < MAX_INITIAL_RESIDUAL * robust_fit.spread)
        min_spread = robust_fit.min_spread
    if coefficients is None:
        coefficients, warnings = fit_quantile_coefficients(design, t, weights, predictor.quantile)
    effective_df = smoothness.count_effective_coefficients(design.rank)
    fit = build_quantile_fit(design, t, weights, predictor.quantile, coefficients, effective_df, is_pilot)
    min_spread = fit.min_spread if uses_check_loss else min(fit.spread, min_spread or fit.spread / 4)
    return fit._replace(min_spread=min_spread, warnings=warnings + fit.warnings)


def _fit_function_by_check_loss(spec: ModelSpec, data: RowData, alpha: float) -> Array:
    """Return a function's parameters by exact fits of its tangent plane with backtracking, from a robust fit."""
    term = get_first_term(spec)
    X = data.rows.matrices["X"]
    weights = get_frequencies(data)
    point = fit_initial_function(spec, data, 0.5)
    for _ in range(200):
        residuals = data.y - term.compute_eta(X, point[None])[0]
        design = DenseDesign(term.compute_jacobian(X, point), False)
        # The problem's own fit of the last tangent plane reports any failure to converge.
        step = design.to_user @ fit_quantile_coefficients(design, residuals, weights, spec.predictor.quantile)[0]
        # Clipping changes no difference in loss, but keeps an extreme value from rounding the differences away.
        limit = 1e6 * np.quantile(np.abs(residuals), 0.75)
        candidates = point + np.append(0, 0.3 ** np.arange(12))[:, None] * step
        errors = data.y - residuals + residuals.clip(-limit, limit) - term.compute_eta(X, candidates)
        losses = np.nan_to_num(compute_check_loss(errors, spec.predictor.quantile) @ weights, nan=np.inf)
        point = candidates[losses.argmin()]
        if losses.min() >= losses[0] * (1 - 1e-13):
            break
    return point


def _build_additive_problem(
    spec: ModelSpec, data: RowData, alpha: float, safeguards: bool, is_pilot: bool, uses_check_loss: bool
) -> QuantileProblem:
    """Return the problem of linear and spline terms, or of a function's tangent plane."""
    initializer = functools.partial(_fit_initial_quantile, is_pilot=is_pilot, uses_check_loss=uses_check_loss)
    if get_spline_terms(spec.predictor):
        tau = spec.predictor.quantile
        problem = build_smooth_problem(
            spec, data, alpha, safeguards, initializer, tau, is_pilot, screens_boundaries=is_pilot
        )
    else:
        problem = build_linear_problem(spec, data, alpha, safeguards, initializer)
    shift = problem.coordinates.shift.copy()
    shift[data.designs["X"].column_count :] += spec.predictor.log_scale_ratio
    fields: dict[str, Any] = vars(problem) | {"coordinates": replace(problem.coordinates, shift=shift)}
    rounding_step = find_rounding_step(data) / math.exp(problem.log_unit)
    return QuantileProblem(**fields, tau=spec.predictor.quantile, design=data.designs["X"], rounding_step=rounding_step)


def _build_problem(spec: ModelSpec, data: RowData, alpha: float, safeguards: bool, is_pilot: bool) -> Any:
    """Return the `QuantileProblem` of the rows as `data` weights them."""
    uses_check_loss = not alpha or (safeguards and not is_pilot)
    build_additive = functools.partial(_build_additive_problem, is_pilot=is_pilot, uses_check_loss=uses_check_loss)
    if not isinstance(get_first_term(spec), FunctionTerm):
        return build_additive(spec, data if alpha else rewhiten_design(data), alpha, safeguards)
    fit_function = _fit_function_by_check_loss if uses_check_loss else fit_initial_function
    return build_nonlinear_problem(spec, data, alpha, safeguards, fit_function, build_additive)


def build_median_problem(spec: ModelSpec, data: RowData, alpha: float, safeguards: bool) -> QuantileProblem:
    """Return the problem of a pilot fit of the median, where the divergence has no bias."""
    return _build_problem(select_quantile(spec, 0.5), data, alpha, safeguards, is_pilot=True)


def build_quantile_problem(spec: ModelSpec, data: RowData, alpha: float, safeguards: bool) -> QuantileProblem:
    """Return the problem of one quantile; with `safeguards` at `alpha` > 0, of the inliers of the median."""
    if not (alpha and safeguards):
        return _build_problem(spec, data, alpha, safeguards, is_pilot=False)
    median_problem = build_median_problem(spec, data, alpha, False)
    is_inlier = find_inliers(median_problem, build_row_orders(spec, data))
    if (is_covariate_inlier := median_problem.design.get_covariate_inlier_mask(data.y)) is not None:
        is_inlier &= is_covariate_inlier
    inlier_data = replace(data, frequencies=get_frequencies(data) * is_inlier)
    return replace(_build_problem(spec, inlier_data, alpha, safeguards, is_pilot=False), is_inlier=is_inlier)
