"""The `Problem` of an additive model, whose initial fit and smoothness prior come from a smooth quantile."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import lapack

from rdpd._core.data import RowData
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._design.splines import MAX_KNOT_DISTANCE
from rdpd._estimation.check_loss.density import compute_weighted_quantiles
from rdpd._estimation.check_loss.initialization import standardize_response
from rdpd._estimation.check_loss.penalized import minimize_penalized_check_loss
from rdpd._estimation.covariance import build_degenerate_fit_error
from rdpd._estimation.initialization import InitialFit, find_lattice_step
from rdpd._estimation.linear_problem import build_linear_problem
from rdpd._estimation.local_misfit import RowOrder
from rdpd._models.smooth.additive import SplineTerm, get_spline_terms
from rdpd._models.smooth.boundary import find_boundary_outliers
from rdpd._priors.smoothness import SmoothnessPrior
from rdpd._utils.arrays import Array, allocate_padded_matrix, select_stratified_indices

PILOT_ROW_COUNT = 4000
DETAIL_SD_RATIO = 1000.0


def get_frequencies(data: RowData) -> Array:
    return np.ones(data.row_count) if data.frequencies is None else data.frequencies


def find_rounding_step(data: RowData) -> float:
    """Return the step to which the response was rounded, or 0."""
    return find_lattice_step(np.sort(data.y[select_stratified_indices(data.row_count, 400)]))


def build_row_orders(spec: ModelSpec, data: RowData) -> list[RowOrder]:
    """Return the order of the rows along the covariate of each spline term."""
    return [
        RowOrder.from_spline(term.spline, data.rows.matrices["X"], data.y, get_frequencies(data) > 0)
        for term in get_spline_terms(spec.predictor)
    ]


def rewhiten_design(data: RowData) -> RowData:
    """Return `data` with its design whitened on all the rows.

    A design is whitened without its covariate outliers, which leaves it ill-conditioned for a fit that follows them.
    """
    design: Any = data.designs["X"]
    if design.is_clipped or max(design.columns.max(), -design.columns.min()) < 100 * math.sqrt(design.row_count):
        return data
    padding = np.eye(design.column_count)[design.aliased_indices]
    factor = np.linalg.qr(np.vstack([design.columns.T / math.sqrt(design.row_count), padding]), mode="r")
    inverse, is_singular = lapack.dtrtri(factor)
    if is_singular:
        raise build_degenerate_fit_error()
    design = copy.copy(design)
    design.columns = np.matmul(inverse.T, design.columns, out=allocate_padded_matrix(len(inverse), design.row_count))
    design.to_user = design.to_user @ inverse
    design.constant = None if design.constant is None else factor @ design.constant
    return replace(data, designs={"X": design})


def _select_pilot_indices(terms: list[SplineTerm], data: RowData, indices: Array) -> Array:
    """Return a subset of `indices` without extreme covariates, since the check loss follows leverage points."""
    subset = indices[select_stratified_indices(len(indices), PILOT_ROW_COUNT)]
    indices = np.intersect1d(indices, np.union1d(subset, data.designs["X"].pilot_indices))
    X = data.rows.matrices["X"][indices]
    low, median, high = np.quantile(X, [0.25, 0.5, 0.75], axis=0)
    is_extreme = (np.abs(X - median) > MAX_KNOT_DISTANCE * (high - low)) & (low < median) & (median < high)
    for term in terms:
        is_extreme[:, term.spline.column_index] &= ~term.spline.is_within_knots(X)
    is_extreme = is_extreme.any(1)
    return indices if is_extreme.mean() > 0.4 else indices[~is_extreme]


def _fit_smooth_quantile(
    terms: list[SplineTerm], data: RowData, tau: float, is_pilot: bool
) -> tuple[Array, SmoothnessPrior]:
    """Return the whitened coefficients and their prior; if `is_pilot`, coarsely and from a subset of the rows."""
    design = data.designs["X"]
    weights = get_frequencies(data)
    t = data.y if data.rows.offset is None else data.y - data.rows.offset
    # The estimate of the prior's strength depends on its initial units, so they must be those of the rows repeated.
    center = 0.0 if design.constant is None else float(compute_weighted_quantiles(t, weights, [0.5])[0])
    off_center_weights = weights * (t != center)
    unit = abs(center) or 1.0
    if off_center_weights.any():
        unit = float(compute_weighted_quantiles(np.abs(t - center), off_center_weights, [0.5])[0])
    t, origin = standardize_response(design, t, center, unit)
    indices = _select_pilot_indices(terms, data, np.flatnonzero(weights)) if is_pilot else np.flatnonzero(weights)
    # The estimate has a local optimum that smooths a narrow feature away, which a weak initial prior avoids.
    roughness = np.concatenate([term.roughness / (DETAIL_SD_RATIO if term.has_detail else 1) for term in terms])
    ends = np.cumsum([design.column_count - len(roughness), *(len(term.names) for term in terms)]).tolist()
    prior = SmoothnessPrior(
        [*map(slice, ends, ends[1:])], np.append(np.zeros(ends[0]), roughness / 3), [3.0] * len(terms)
    )
    rounding_step = find_rounding_step(data) / unit
    point, prior = minimize_penalized_check_loss(
        design.take_rows(indices), t[indices], weights[indices], tau, rounding_step, design.to_user, prior, is_pilot
    )
    return origin + unit * point, prior._replace(sqrt_precision=prior.sqrt_precision / unit)


def _find_boundary_outliers(spec: ModelSpec, data: RowData, coefficients: Array) -> Array:
    """Return which rows are outliers at an end of any spline term, given the whitened `coefficients` of the others."""
    design = data.designs["X"]
    X = data.rows.matrices["X"]
    t = data.y if data.rows.offset is None else data.y - data.rows.offset
    terms = get_spline_terms(spec.predictor)
    ends = np.cumsum(
        [design.column_count - sum(len(term.names) for term in terms), *(len(term.names) for term in terms)]
    )
    user_coefficients = design.to_user @ coefficients
    residuals = t - design.compute_matvec(coefficients)
    is_outlier = np.zeros(data.row_count, bool)
    for term, order, start, stop in zip(terms, build_row_orders(spec, data), ends, ends[1:]):
        x = X[:, term.spline.column_index]
        slope = user_coefficients[ends[0] - X.shape[1] + term.spline.column_index]
        partial_residuals = residuals + slope * x + term.spline.evaluate(X) @ user_coefficients[start:stop]
        is_outlier |= find_boundary_outliers(order, x, partial_residuals, data.y)
    return is_outlier


def build_smooth_problem(
    spec: ModelSpec,
    data: RowData,
    alpha: float,
    safeguards: bool,
    initializer: Callable[..., InitialFit],
    tau: float,
    is_pilot: bool,
    screens_boundaries: bool,
) -> Problem:
    """Return the problem of a model that has spline terms.

    `initializer` is an `Initializer` that also takes the `coefficients` and `smoothness` of the smooth quantile `tau`.
    If `screens_boundaries`, that quantile and the likelihood exclude the outliers at the ends of each term.
    """
    data.designs["X"].check_range(alpha)
    terms = get_spline_terms(spec.predictor)
    coefficients, smoothness = _fit_smooth_quantile(terms, data, tau, is_pilot)
    is_outlier = _find_boundary_outliers(spec, data, coefficients) if screens_boundaries else np.zeros(0, bool)
    if is_outlier.any():
        inlier_data = replace(data, frequencies=get_frequencies(data) * ~is_outlier)
        coefficients, smoothness = _fit_smooth_quantile(terms, inlier_data, tau, is_pilot)
    initializer = functools.partial(initializer, coefficients=coefficients, smoothness=smoothness)
    problem = build_linear_problem(spec, data, alpha, safeguards, initializer)
    if is_outlier.any():
        likelihood = replace(problem.likelihood, prescreening_weights=problem.likelihood.retention * ~is_outlier)
        problem = replace(problem, likelihood=likelihood)
    # Splines can interpolate any few rows, so no exact fit is sought.
    return replace(problem, smoothness=smoothness, scale=problem.scale and problem.scale._replace(find_exact_fit=None))
