"""Multistart minimization of the divergence from the truth over a parametric family."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.exceptions import DataWarning
from rdpd._utils.execution import Executor
from rdpd.misspec._candidates import SearchResult, compute_expected_alpha_likelihood, find_best_indices
from rdpd.misspec._distributions import Distribution, EmpiricalDistribution, compute_alpha_terms
from rdpd.misspec._parametric import SEARCH_LIMIT, ParametricSpace

MAX_COARSE_NODES = 4000  # the coarse search subsamples a sample with more distinct values

type Loss = Callable[[Array], float]
type Transform = Callable[[Array], Array]


def search_family(space: ParametricSpace, truth: Distribution, alpha: float, executor: Executor) -> SearchResult:
    """Return the members of `space` that minimize the divergence from `truth`, sorted by parameters, and warnings.

    A coarse search from each initial point uses a fixed quadrature rule. The best optima are refined with adaptive
    quadrature.
    """
    from scipy import optimize

    family = space.family
    y, weights = truth.build_quadrature_rule()
    if isinstance(truth, EmpiricalDistribution):
        # With alpha > 0, a value outside the support of a continuous family is an outlier rather than an error.
        if not alpha or family.is_discrete:
            trials = None if space.trials is None else space.trials.repeat(len(y))
            family.check_support(y, trials, "truth, once sorted,", range(len(y)))
        if len(y) > MAX_COARSE_NODES:
            y = truth.values[select_stratified_indices(len(truth.values), MAX_COARSE_NODES)]
            weights = np.full(MAX_COARSE_NODES, 1 / MAX_COARSE_NODES)

    def compute_exact_expectation(function: Transform, point: Array) -> float:
        has_breakpoint = family.links or family.has_parameter_dependent_support
        breakpoints = [family.to_natural(np.array(space.compute_eta(point)[:1]))] if has_breakpoint else []
        return truth.integrate(lambda y, log_truth: np.exp(log_truth) * function(y), breakpoints)

    coarse_loss = _build_loss(space, alpha, lambda function, _: float(weights @ function(y)))
    exact_loss = _build_loss(space, alpha, compute_exact_expectation)

    def minimize_coarse_loss(initial_point: Array) -> Any:
        optimum = optimize.minimize(coarse_loss, initial_point, method="L-BFGS-B", bounds=space.search_bounds.tolist())
        # Gradients are unreliable at a nondifferentiable point or at the boundary of the support.
        if family.is_nonsmooth or family.has_parameter_dependent_support:
            return _minimize_nelder_mead(coarse_loss, optimum.x, space.search_bounds, step=0.1, tolerance=1e-4)
        return optimum

    def refine_optimum(point: Array) -> Array:
        point = _minimize_nelder_mead(exact_loss, point, space.search_bounds, step=1e-3, tolerance=1e-7).x
        return _minimize_nelder_mead(exact_loss, point, space.search_bounds, step=1e-5, tolerance=1e-9).x

    optima = executor.map(minimize_coarse_loss, list(np.unique(space.initial_points, axis=0)), "Projecting")
    optima.sort(key=lambda optimum: optimum.fun)
    # On a sample the alpha-likelihood can be unbounded, as the density degenerates to a point mass on a few values.
    optima = [optimum for optimum in optima if not _is_divergent(space, optimum.x)] or optima
    points = _drop_duplicates([optimum.x for optimum in optima if optimum.fun < optima[0].fun + 1e-3], 1e-2)
    points = _drop_duplicates(sorted(executor.map(refine_optimum, points, "Projecting"), key=exact_loss), 1e-4)
    points.sort(key=lambda point: tuple(space.compute_params(point)))
    members = [space.build_member(point) for point in points]
    scores = [compute_expected_alpha_likelihood(truth, member.distribution, alpha) for member in members]
    best_indices = find_best_indices(members, scores, alpha)
    if _is_divergent(space, points[best_indices[0]]):
        warning = DataWarning(
            f"No member of the {space.name} family is closest: the divergence decreases toward the boundary of the "
            f"parameter space, where the search stopped.{_describe_ties(truth)} Set bounds=, or choose another family."
        )
        return [members[best_indices[0]]], [warning]
    return [members[index] for index in best_indices], []


def _build_loss(space: ParametricSpace, alpha: float, compute_expectation: Callable[[Transform, Array], float]) -> Loss:
    """Return a function of a point: arcsinh of the negative expected alpha-likelihood, invariant to the units of y."""
    power_integral = space.compute_power_integral(alpha, np.zeros(len(space.names)))
    log_scale = float(-np.log(power_integral) / alpha if alpha else np.log(space.scales.max()))
    log_scale = log_scale if np.isfinite(log_scale) else 0.0

    def compute_loss(point: Array) -> float:
        value = compute_expectation(
            lambda y: compute_alpha_terms(space.compute_log_density(y, point) + log_scale, alpha), point
        )
        value -= np.exp(alpha * log_scale) * space.compute_power_integral(alpha, point) / (1 + alpha)
        return float(np.arcsinh(-value)) if np.isfinite(value) else 1e3

    return compute_loss


def _minimize_nelder_mead(loss: Loss, point: Array, bounds: Array, step: float, tolerance: float) -> Any:
    """Return SciPy's result of minimizing `loss` from a simplex at `point` with edges of length `step`."""
    from scipy import optimize

    inward_steps = np.where(point + step <= bounds[:, 1], step, -step)
    simplex = np.vstack([point, point + np.diag(inward_steps)]).clip(*bounds.T)
    options: Any = {"initial_simplex": simplex, "xatol": tolerance, "fatol": 1e-9, "maxfev": 400 * len(point)}
    return optimize.minimize(loss, point, method="Nelder-Mead", bounds=bounds.tolist(), options=options)


def _is_divergent(space: ParametricSpace, point: Array) -> bool:
    """Return whether `point` exceeds half of SEARCH_LIMIT in a direction in which only a default limit applies."""
    has_default_limit = np.isfinite(space.search_bounds) & space.is_unbounded
    return bool((has_default_limit & (point[:, None] * [-1, 1] > SEARCH_LIMIT / 2)).any())


def _drop_duplicates(points: Sequence[Array], tolerance: float) -> list[Array]:
    """Return `points` without those that are within `tolerance` of an earlier retained point in every coordinate."""
    distinct_points: list[Array] = []
    for point in points:
        if all(np.abs(point - other).max() > tolerance for other in distinct_points):
            distinct_points.append(point)
    return distinct_points


def _describe_ties(truth: Distribution) -> str:
    """Return a sentence that names a frequent value of a sample, at which a density can degenerate, or ""."""
    if not isinstance(truth, EmpiricalDistribution):
        return ""
    values, counts = np.unique(truth.values, return_counts=True)
    if counts.max() < max(2, counts.sum() / 10):
        return ""
    return f" Of the {counts.sum():,} values, {counts.max():,} are ties, all equal to {values[counts.argmax()]:g}."
