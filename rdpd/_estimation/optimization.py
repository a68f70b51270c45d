"""The MDPDE: the local maximum of the sum of q that is nearest a robust initial point."""

import itertools
import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

import numpy as np

from rdpd._core.likelihood import SMOOTHING_WIDTHS, Likelihood, LinearKernelPredictor
from rdpd._core.problem import Problem
from rdpd._estimation.covariance import Sandwich, build_degenerate_fit_error, compute_sandwich
from rdpd._estimation.expectations import Expectations, compute_expectations
from rdpd._estimation.screening import ScreeningRule
from rdpd._kernels.densities import Polynomial, Sum
from rdpd._kernels.interfaces import Density
from rdpd._kernels.newton import maximize_newton
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning, RdpdWarning, RootWarning, format_items

RIDGE_SD = 3.0  # in theta, along directions that the data do not determine
MIN_OPTIMUM_DISTANCE = 0.5  # in the maximum norm of theta, for two optima to count as distinct


@dataclass(frozen=True)
class FitState:
    """The point estimate of a problem, with the expected information matrices at that point."""

    problem: Problem
    point: Array
    expectations: Expectations
    _: KW_ONLY
    screening_rule: ScreeningRule | None = None  # the source of the inlier weights, if the rows were screened
    warnings: tuple[RdpdWarning, ...] = ()

    @property
    def alpha(self) -> float:
        """The requested alpha. It differs from `problem.likelihood.alpha`, which is 0, for a quasi-likelihood."""
        return self.problem.screening_alpha or self.problem.likelihood.alpha

    @cached_property
    def sandwich(self) -> Sandwich:
        """The sandwich covariance of `point`."""
        return compute_sandwich(self.problem, self.point, self.expectations)

    def compute_expansion(self, is_complete: bool) -> tuple[float, Array, Array, Array]:
        """Return the objective's value and first three derivatives at `point`.

        `sandwich` is cached from the same derivatives, which saves a pass over the data.
        """
        expansion = self.problem.likelihood.build_objective().compute_expansion(self.point, is_complete)
        if "sandwich" not in vars(self):
            vars(self)["sandwich"] = compute_sandwich(self.problem, self.point, self.expectations, expansion[:3])
        return expansion


def maximize_likelihood(
    likelihood: Likelihood,
    point: Array,
    problem: Problem,
    ridge: Array | None = None,
    coarse_tolerance: bool = False,
    log_prior: Density | None = None,
) -> tuple[Array, float, bool]:
    """Return the maximum nearest `point` within the bounds of `problem`, its value, and whether it converged.

    The objective is the sum of q, minus a quadratic penalty whose Hessian is `ridge`, plus `log_prior`, a density of
    theta on the scale of q.
    """
    # A Newton iteration squares the error if the Hessian is exact, as for a linear predictor, and else only reduces it.
    tolerance = 1e-4 if isinstance(likelihood.predictor, LinearKernelPredictor) else 1e-8
    widths = SMOOTHING_WIDTHS[:1] if coarse_tolerance else SMOOTHING_WIDTHS
    stages = [{"smoothing_width": width} for width in widths] if likelihood.family.is_nonsmooth else [{}]
    limit = problem.max_displacement
    lower = problem.lower if limit is None else np.maximum(problem.lower, problem.initial_point - limit)
    upper = problem.upper if limit is None else np.minimum(problem.upper, problem.initial_point + limit)
    for options in stages:
        objective = likelihood.build_objective(None, **options)
        if ridge is not None:
            objective = Sum(objective, Polynomial(0, np.zeros(len(point)), ridge))
        if log_prior is not None:
            objective = Sum(objective, log_prior)
        step_tolerance = min(3e-2 if coarse_tolerance else tolerance, 0.1 * options.get("smoothing_width", 1))
        point, value, has_converged = maximize_newton(
            objective.compute_curvature,
            point,
            lower,
            upper,
            step_tolerance,
            30 if coarse_tolerance else 200,
            step_tolerance**2 * likelihood.row_count,
            objective.compute_gradients if likelihood.row_count > 2000 and not options else None,
        )
    return point, value, has_converged


def fit_unscreened(problem: Problem) -> FitState:
    """Return the fit of all rows, with warnings about any alternative optimum."""
    state = find_optimum(problem)
    return replace(state, warnings=state.warnings + diagnose_optimum(state, find_alternative_optimum(state)))


def _select_pilot_likelihood(problem: Problem) -> Likelihood:
    return problem.likelihood if problem.pilot_indices is None else problem.likelihood.take(problem.pilot_indices)


def refine_initial_point(problem: Problem) -> Array:
    """Return the initial point of `problem`, optimized on the pilot rows if there are any."""
    if problem.pilot_indices is None or problem.support_bound_index is not None:
        return problem.initial_point
    refined, _, has_converged = maximize_likelihood(
        _select_pilot_likelihood(problem), problem.initial_point, problem, coarse_tolerance=True
    )
    # A subset of counts can contain so few events that its optimum is distant or infinite.
    is_usable = not problem.likelihood.family.is_discrete or (
        has_converged and np.abs(refined - problem.initial_point).max() < 3
    )
    return refined if is_usable else problem.initial_point


def find_optimum(problem: Problem, initial_point: Array | None = None) -> FitState:
    """Return the optimum nearest `initial_point` (by default the problem's), with warnings recorded but not issued."""
    likelihood = problem.likelihood
    if problem.support_bound_index is not None:
        return _fit_support_bound(problem, problem.support_bound_index)
    if initial_point is None:
        initial_point = refine_initial_point(problem)
    point, _, has_converged = maximize_likelihood(likelihood, initial_point, problem)
    scale = problem.scale
    if scale and point[scale.index] <= problem.lower[scale.index] < scale.fallback:
        # The scale collapsed before reaching any optimum, as happens when there are few rows per coefficient.
        lower = problem.lower.copy()
        lower[scale.index] = scale.fallback
        point, _, has_converged = maximize_likelihood(likelihood, problem.initial_point, replace(problem, lower=lower))
    expectations = compute_expectations(likelihood, point)
    warnings: list[RdpdWarning] = []
    directions = expectations.find_undetermined_directions(likelihood.family.is_equivariant)
    if directions is not None:
        projection = directions @ directions.T
        if directions.shape[1] > problem.aliased_count:
            warnings.append(_build_undetermined_warning(problem, directions))
            # Separation makes every coefficient diverge, so `directions` is unreliable and all are penalized.
            indices = list(problem.coordinates.coefficient_indices) if likelihood.family.is_discrete else []
            projection[indices] = projection[:, indices] = 0
            projection[indices, indices] = 1
        ridge = projection / RIDGE_SD**2 / compute_expectations(likelihood, problem.initial_point).learning_rate
        point, _, has_converged = maximize_likelihood(likelihood, problem.initial_point, problem, ridge)
        expectations = compute_expectations(likelihood, point)._replace(ridge=ridge)
    if not np.isfinite(point.sum() + expectations.sensitivity.sum() + expectations.variability.sum()):
        raise build_degenerate_fit_error()
    if not has_converged:
        warnings.append(
            RootWarning(
                f"Newton optimization did not converge (alpha={likelihood.alpha:g}, {len(point)} parameters). "
                "Reduce alpha or the number of parameters."
            )
        )
    return FitState(problem, point, expectations, warnings=tuple(warnings))


def diagnose_optimum(state: FitState, alternative: Array | None, advice: str = "") -> tuple[RdpdWarning, ...]:
    """Return a warning if `state` is far from the robust initial point, or else if there is an `alternative` optimum.

    `advice` is appended to the second kind of warning.
    """
    problem = state.problem
    if state.expectations.is_stationary and _exceeds_displacement_threshold(problem, state.point):
        message = (
            "The estimating equations have no root near the robust starting point "
            f"({_format_parameters(problem, problem.initial_point)}). The nearest root "
            f"({_format_parameters(problem, state.point)}) may be biased by outliers. "
            f"Try a larger value than alpha={problem.likelihood.alpha:g}."
        )
    elif alternative is not None:
        message = (
            "The estimating equations have two roots. The estimate is the one nearest the robust initial point "
            f"({_format_parameters(problem, state.point)}); the one nearest the least-squares initial point "
            f"({_format_parameters(problem, alternative)}) has a higher objective value.{advice}"
        )
    else:
        return ()
    return (RootWarning(message),)


def _fit_support_bound(problem: Problem, bound_index: int) -> FitState:
    """Return the fit of a family whose support has the lower endpoint `theta[bound_index]`.

    The sum of q increases with the endpoint and drops at each response that it passes, so its maximum is at a response.
    """
    likelihood = problem.likelihood
    assert isinstance(likelihood.predictor, LinearKernelPredictor)
    responses = likelihood.t[likelihood.effective_counts > 0]
    all_candidates = np.unique(responses[responses <= np.median(responses)]) - likelihood.predictor.blocks[0].offset
    point = problem.initial_point
    for _ in range(4):
        candidates = all_candidates
        while True:  # a coarse-to-fine grid search, with at most 100 candidates in each grid
            stride = math.ceil(len(candidates) / 100)
            points = np.tile(point, (len(candidates[::stride]), 1))
            points[:, bound_index] = candidates[::stride]
            best_index = int(likelihood.build_objective().compute_values(points).argmax())
            if stride == 1:
                break
            candidates = candidates[max(best_index - 1, 0) * stride : (best_index + 1) * stride + 1]
        constrained = replace(problem, lower=problem.lower.copy(), upper=problem.upper.copy())
        constrained.lower[bound_index] = constrained.upper[bound_index] = candidates[best_index]
        point = maximize_likelihood(likelihood, points[best_index], constrained)[0]
    return FitState(problem, point, compute_expectations(likelihood, point, bound_index))


def _build_undetermined_warning(problem: Problem, directions: Array) -> DataWarning:
    """Return a warning that names the parameters with a large component along the columns of `directions`."""
    matrix = problem.coordinates.matrix
    fractions = np.linalg.norm(matrix @ directions, axis=1) / np.linalg.norm(matrix, axis=1)
    names = list(itertools.compress(problem.coordinates.names, fractions >= min(0.1, fractions.max() / 2)))
    cause = problem.likelihood.family.unbounded_cause
    if hasattr(problem.likelihood.predictor, "shift"):
        cause += ", or a value in start is wrong by orders of magnitude"
    return DataWarning(
        f"The data don't bound {format_items(names)}. {cause}. A weak ridge penalty keeps the result finite; "
        "specify a prior, or drop the columns involved."
    )


def _format_parameters(problem: Problem, point: Array) -> str:
    """Return `point` as comma-separated `name=value` pairs, in the user's units."""
    return ", ".join(
        f"{name}={value:.4g}" for name, value in zip(problem.coordinates.names, problem.coordinates.to_user(point))
    )


def _exceeds_displacement_threshold(problem: Problem, point: Array) -> bool:
    """Return whether the fitted values at `point` are further from the initial point than its own error explains."""
    likelihood = problem.likelihood
    if likelihood.alpha < 0.25 or not likelihood.family.is_equivariant or any(likelihood.predictor.varies[1:]):
        return False
    step = (point - problem.initial_point)[list(problem.coordinates.coefficient_indices)]
    row_count = likelihood.row_count if problem.pilot_indices is None else len(problem.pilot_indices)
    return bool(step @ step > 0.4 + 20 * len(step) / row_count)


def find_alternative_optimum(state: FitState) -> Array | None:
    """Return the optimum nearest the least-squares initial point, if it is distinct from and higher than `state`.

    With remote leverage points the wrong optimum can be higher, so its value alone is no reason to prefer it.
    """
    problem = state.problem
    if problem.least_squares_initial_point is None or not state.expectations.is_stationary:
        return None
    pilot = _select_pilot_likelihood(problem)
    alternative, pilot_value, _ = maximize_likelihood(
        pilot, problem.least_squares_initial_point, problem, coarse_tolerance=True
    )
    if np.abs(alternative - state.point).max() < MIN_OPTIMUM_DISTANCE:
        return None
    # Each row's q has a range of about 1 / alpha, so an optimum that is lower by this margin on the pilot rows cannot
    # be higher on all rows.
    margin = 2 * math.sqrt(pilot.counts @ pilot.counts) / pilot.alpha
    if pilot_value < pilot.build_objective().compute_values([state.point])[0] - margin:
        return None
    alternative, value, has_converged = maximize_likelihood(problem.likelihood, alternative, problem)
    is_interior = np.all((alternative > problem.lower) & (alternative < problem.upper))
    if not (has_converged and is_interior and np.abs(alternative - state.point).max() > MIN_OPTIMUM_DISTANCE):
        return None
    # `state` may have been fitted to the inliers alone, and is then not exactly an optimum for all rows.
    nearest, nearest_value, _ = maximize_likelihood(problem.likelihood, state.point, problem)
    return alternative if value > nearest_value and np.abs(alternative - nearest).max() > MIN_OPTIMUM_DISTANCE else None
