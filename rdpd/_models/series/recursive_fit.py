"""Optimization of a recursion, whose objective has a ridge where the dependence is weak."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.covariance import build_degenerate_fit_error
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import RIDGE_SD, FitState, fit_unscreened
from rdpd._kernels.interfaces import Density
from rdpd._kernels.newton import maximize_newton
from rdpd._models.series.weak_dependence import is_weakly_dependent
from rdpd._utils.arrays import Array

# Of a step in theta.
TOLERANCE = 1e-8
SCREENED_TOLERANCE = 5e-3  # a screened fit is repeated until its weights converge
INITIAL_TOLERANCE = 3e-2
# Of the inlier weights: their mean change, and a limit on about the resulting change in standard errors.
MEAN_WEIGHT_TOLERANCE = 1e-4
MAX_WEIGHT_TOLERANCE = 1e-2

# Maps theta to a residual r and its gradient. The objective is reduced by r^2 / 2.
type Penalty = Callable[[Array], tuple[float, Array]]


def compute_weight_tolerance(problem: Problem) -> float:
    """Return the `tolerance` for `refit_until_converged`. It is looser than its default, as each refit is costly."""
    return min(MEAN_WEIGHT_TOLERANCE * math.sqrt(problem.likelihood.row_count), MAX_WEIGHT_TOLERANCE)


def _subtract_penalty(compute_curvature: Callable[..., Any], penalty: Penalty | None, point: Array) -> Any:
    value, gradient, hessian = compute_curvature(point)
    if penalty is None:
        return value, gradient, hessian
    residual, slopes = penalty(point)
    return value - residual**2 / 2, gradient - residual * slopes, hessian + np.outer(slopes, slopes)


def refine_optimum(
    problem: Problem, point: Array, tolerance: float, penalty: Penalty | None = None
) -> tuple[Array, bool]:
    """Return the optimum nearest `point`, and whether the iteration converged.

    Gauss-Newton steps are cheap but converge slowly where the dependence is weak, so full Newton steps follow them.
    """
    objective = problem.likelihood.build_objective()
    bounds = problem.lower, problem.upper
    compute_curvature = functools.partial(_subtract_penalty, objective.compute_curvature, penalty)
    point, _, has_converged = maximize_newton(compute_curvature, point, *bounds, tolerance, 25)
    if not has_converged:
        compute_full_curvature = functools.partial(Density.compute_curvature, objective)
        compute_curvature = functools.partial(_subtract_penalty, compute_full_curvature, penalty)
        point, _, has_converged = maximize_newton(compute_curvature, point, *bounds, max(tolerance, 1e-7), 200)
    return point, has_converged


def optimize_recursion(problem: Problem, point: Array, penalty: Penalty | None = None) -> FitState:
    """Return the optimum nearest `point`. Weak dependence leaves a ridge of optima, of which any is accepted."""
    tolerance = SCREENED_TOLERANCE if problem.screening_alpha else TOLERANCE
    point, has_converged = refine_optimum(problem, point, tolerance, penalty)
    expectations = compute_expectations(problem.likelihood, point)
    if not np.isfinite(expectations.sensitivity.sum() + expectations.variability.sum()):
        raise build_degenerate_fit_error()
    hessians = []
    if (directions := expectations.find_undetermined_directions(False)) is not None:
        hessians.append(directions @ directions.T / RIDGE_SD**2 / expectations.learning_rate)
    if penalty:
        slopes = penalty(point)[1]
        hessians.append(np.outer(slopes, slopes))
    state = FitState(problem, point, expectations._replace(ridge=np.sum(hessians, 0) if hessians else None))
    return state if (has_converged and directions is None) or is_weakly_dependent(state) else fit_unscreened(problem)
