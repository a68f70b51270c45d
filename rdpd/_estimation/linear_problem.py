"""The `Problem` of a model whose linear predictors are sums of terms: its working units, initial point and bounds."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.layout import Layout
from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import FreeScale, Problem
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import Term, TermPredictor
from rdpd._core.weights import check_effective_size
from rdpd._design.dense import DenseDesign
from rdpd._estimation.heteroscedasticity import standardize_by_fitted_scale
from rdpd._estimation.initialization import (
    InitialFit,
    compute_initial_residuals,
    find_exact_fit,
    find_lattice_step,
    fit_least_squares,
    fit_s_estimator,
)
from rdpd._estimation.labels import initialize_classes
from rdpd._estimation.likelihood_factory import LikelihoodFactory
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning, describe_exact_fit

LINK_SCALE_RATIO = 1.6  # about the ratio of the log odds to a probit or cloglog predictor; only an initial fit uses it
MIN_SKEWED_SPREAD = 0.01  # of an exact fit; a smaller spread implies a shape of 1e20, which is beyond the kernels

# Fits the first linear predictor, given the predictor, the data, the linearized response and alpha.
type Initializer = Callable[[TermPredictor, RowData, Array, float], InitialFit]


def fit_initial_coefficients(predictor: TermPredictor, data: RowData, linearized: Array, alpha: float) -> InitialFit:
    """Return the S-estimate, or least squares for maximum likelihood in a family with light tails."""
    family = predictor.family
    design = data.designs["X"]
    step = _find_rounding_step(predictor, data) if family.dispersion_indices else 0.0
    if 0 in predictor.fixed and family.is_equivariant:
        design = DenseDesign(np.zeros((data.row_count, 1)), False)
        linearized = linearized - predictor.fixed[0]
    fit = fit_s_estimator if alpha or family.is_heavy_tailed else fit_least_squares
    initial_fit = fit(design, linearized, data.frequencies, step)
    if initial_fit.is_exact and not family.is_equivariant and initial_fit.min_spread < MIN_SKEWED_SPREAD:
        return initial_fit._replace(spread=MIN_SKEWED_SPREAD, min_spread=MIN_SKEWED_SPREAD)
    return initial_fit


def _find_rounding_step(predictor: TermPredictor, data: RowData) -> float:
    """Return the step to which y was rounded, on the working scale at its median; 0 if rounding causes no ties."""
    indices = data.designs["X"].pilot_indices
    if data.frequencies is not None:
        indices = np.append(indices, indices[data.frequencies[indices] > 1])
    ordered = np.sort(data.y[indices])
    if not (step := find_lattice_step(ordered)):
        return 0.0
    median = ordered[len(ordered) // 2]
    neighbors = predictor.family.to_working(median + np.array([-step, step]))
    return float(np.nanmin(np.abs(neighbors - predictor.family.to_working(median))))


def build_linear_problem(
    spec: ModelSpec[TermPredictor],
    data: RowData,
    alpha: float,
    safeguards: bool,
    initializer: Initializer = fit_initial_coefficients,
) -> Problem:
    design = data.designs["X"]
    design.check_range(alpha)
    if data.has_sampling_weights and spec.family.dispersion_indices:
        check_effective_size(data.frequencies, design.rank)
    layout = Layout(spec.predictor.blocks, spec.predictor.fixed, spec.family, data.designs)
    factory = LikelihoodFactory(layout, excludes_covariate_outliers=bool(safeguards and alpha))
    t = spec.family.to_working(data.y)
    linearized = spec.family.linearize(t, data.rows.trials)
    if linearized is None:
        return _build_class_problem(factory, data, alpha, safeguards)
    if spec.family.link is not None:
        linearized = linearized / LINK_SCALE_RATIO
    if data.rows.offset is not None:
        linearized = linearized - data.rows.offset
    initial_fit = initializer(spec.predictor, data, linearized, alpha)
    problem = _build_initialized_problem(factory, data, alpha, safeguards, t, linearized, initial_fit)
    for block in layout.blocks:
        if block.argument == "scale_X" and len(block.names) > 1 and safeguards and alpha:
            problem = standardize_by_fitted_scale(problem, block.span, data.designs["scale_X"])
    return problem


def _describe_problem(layout: Layout, data: RowData, screening_alpha: float) -> Callable[..., Problem]:
    """Return the constructor of `Problem`, given the fields that don't depend on the initial point."""
    return functools.partial(
        Problem,
        coordinates=layout.build_coordinates(),
        groups=data.groups,
        has_factors=True in data.designs["X"].is_discrete.tolist(),
        aliased_count=layout.aliased_count,
        screening_alpha=screening_alpha,
        has_free_mean=layout.family.has_variance_function and 0 not in layout.fixed,
    )


def _build_class_problem(factory: LikelihoodFactory, data: RowData, alpha: float, safeguards: bool) -> Problem:
    """Return the problem of a response that is a class or a few trials, which has no linearized form."""
    layout = factory.layout
    lower, upper = layout.get_bounds()
    problem = _describe_problem(layout, data, alpha if safeguards else 0.0)(
        factory.build_likelihood(alpha, data, data.y), initial_point=np.zeros(len(lower)), lower=lower, upper=upper
    )
    is_linear_in_X = any(type(term) is Term for term in layout.blocks[0].terms)
    X = data.rows.matrices["X"] if alpha and is_linear_in_X else None
    initial_point, label_rule = initialize_classes(problem, X, data.designs["X"])
    if label_rule and safeguards:
        likelihood = factory._replace(label_rule=label_rule).build_likelihood(alpha, data, data.y)
        return replace(problem, likelihood=likelihood, initial_point=initial_point)
    return replace(problem, initial_point=initial_point)


def _build_initialized_problem(
    factory: LikelihoodFactory,
    data: RowData,
    alpha: float,
    safeguards: bool,
    t: Array,
    linearized: Array,
    initial_fit: InitialFit,
) -> Problem:
    """Return the problem in working units that `initial_fit` of the `linearized` response determines."""
    layout = factory.layout
    family = layout.family
    design = data.designs["X"]
    propose = functools.partial(_propose_initial_values, layout)
    candidates = propose(initial_fit.coefficients, initial_fit.spread)
    coefficients, eta = candidates[0]
    if safeguards and alpha:
        family = family.apply_safeguards(alpha, eta, layout.fixed)
    if family.is_equivariant:
        layout = Layout(layout.blocks, layout.fixed, family, layout.designs, coefficients, math.exp(eta[1]))
        log_unit = eta[1]
    else:
        layout = replace(layout, family=family)
        log_unit = float(np.median(t[design.pilot_indices])) if family.is_logarithmic else 0.0
    likelihood = factory._replace(layout=layout, log_unit=log_unit).build_likelihood(alpha, data, t)
    if family.has_parameter_dependent_support or (family.is_equivariant and len(candidates) == 1):
        initial_point = layout.to_theta(coefficients, eta)
    else:
        initial_point = _select_initial_point(likelihood, layout, propose, initial_fit)
    lower, upper = layout.get_bounds()
    if family.is_circular and (angle_index := layout.get_index(0)) is not None:
        lower[angle_index], upper[angle_index] = initial_point[angle_index] + np.array([-math.pi, math.pi])
    scale = _bound_dispersions(layout, data, linearized, initial_fit, initial_point, lower)
    least_squares = initial_fit.least_squares_fit
    least_squares_point = None
    if alpha and least_squares and least_squares.spread < 1e6 * initial_fit.spread and family.is_compiled:
        least_squares_point = layout.to_theta(*propose(least_squares.coefficients, least_squares.spread)[0])
    warnings = initial_fit.warnings
    if scale and initial_fit.is_exact:
        warnings += (_diagnose_exact_fit(layout, data, linearized, initial_fit),)
    return _describe_problem(layout, data, alpha if safeguards else 0.0)(
        likelihood,
        initial_point=initial_point,
        lower=lower,
        upper=upper,
        least_squares_initial_point=least_squares_point,
        pilot_indices=design.pilot_indices if len(design.pilot_indices) < data.row_count / 2 else None,
        scale=scale,
        log_unit=log_unit,
        support_bound_index=layout.get_index(0) if family.has_parameter_dependent_support else None,
        compute_initial_residuals=functools.partial(compute_initial_residuals, design, linearized),
        warnings=warnings,
    )


def _propose_initial_values(layout: Layout, coefficients: Array, spread: float) -> list[tuple[Array, list[float]]]:
    """Return candidate pairs of whitened coefficients and typical linear predictors, for a fit and its `spread`."""
    constant = layout.designs["X"].constant
    constant = np.zeros_like(coefficients) if constant is None else constant
    center = float(coefficients @ constant / (constant @ constant + 1e-300))
    return [
        (coefficients + (eta[0] - center) * constant, [layout.fixed.get(k, value) for k, value in enumerate(eta)])
        for eta in layout.family.propose_initial_values(center, spread, layout.fixed)
    ]


def _select_initial_point(
    likelihood: Likelihood, layout: Layout, propose: Callable[..., list], initial_fit: InitialFit
) -> Array:
    """Return the candidate with the highest objective. Too large a spread can make the integral diverge."""
    for spread in initial_fit.spread * 0.6 ** np.arange(16):
        points = np.array([layout.to_theta(*candidate) for candidate in propose(initial_fit.coefficients, spread)])
        values = likelihood.build_objective().compute_values(points)
        if values.max() > -np.inf:
            return points[values.argmax()]
    raise ValueError(
        f"For the {layout.family.name} family with these fixed parameters, the integral of f^(1 + alpha) diverges or "
        f"is undefined at alpha={likelihood.alpha:g}. Use a smaller alpha, or other fixed values."
    )


def _bound_dispersions(
    layout: Layout, data: RowData, linearized: Array, initial_fit: InitialFit, initial_point: Array, lower: Array
) -> FreeScale | None:
    """Raise the free dispersions' bounds in `lower`, in place, and describe the first of them."""
    indices = [j for j in map(layout.get_index, layout.family.dispersion_indices) if j is not None]
    if not indices:
        return None
    # Outliers inflate a skewed family's initial shape, so its bound is lower by 1.
    margin = 0 if layout.family.is_equivariant or initial_fit.is_exact else 1
    log_ratio = math.log(initial_fit.min_spread) - math.log(initial_fit.spread)
    lower[indices] = initial_point[indices] + log_ratio - margin
    search = None
    if layout.family.is_equivariant:
        search = functools.partial(_find_exact_point, layout, linearized, data.frequencies, initial_point)
    index = indices[0]
    trimmed_ratio = initial_fit.trimmed_spread / initial_fit.spread
    reference = initial_point[index] + math.log(trimmed_ratio) if trimmed_ratio > 0 else -math.inf
    return FreeScale(index, lower[index] if initial_fit.is_exact else initial_point[index], reference, search)


def _diagnose_exact_fit(layout: Layout, data: RowData, linearized: Array, initial_fit: InitialFit) -> DataWarning:
    design = data.designs["X"]
    fitted = layout.fixed.get(0, design.compute_matvec(initial_fit.coefficients))
    exact_responses = data.y[np.abs(linearized - fitted) < 1.9 * initial_fit.min_spread]
    cause = describe_exact_fit(exact_responses, data.row_count, design.column_count, design.rank)
    return DataWarning(
        f"{cause}. The scale is held at or above a floor, so intervals reflect that floor and not the data."
    )


def _find_exact_point(
    layout: Layout, linearized: Array, frequencies: Array | None, initial_point: Array
) -> tuple[float, Array]:
    """Return the largest fraction of the rows that can be fitted exactly, and a theta that fits them."""
    if 0 in layout.fixed:
        return float(np.average(linearized == layout.fixed[0], weights=frequencies)), initial_point
    fraction, coefficients = find_exact_fit(layout.designs["X"], linearized, frequencies)
    point = initial_point.copy()
    span = next(block.span for block in layout.blocks if block.parameter.predictor_index == 0)
    point[span] = (coefficients - layout.origin) / layout.unit
    return fraction, point
