"""Selection of alpha from the data. All candidates use the same working units, so the user's units have no effect."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import MIN_OPTIMUM_DISTANCE, RIDGE_SD, FitState, fit_unscreened, maximize_likelihood
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

ALPHA_RULES = ("auto", "hyvarinen")
# The minimum is not 0, which would disable the robust initial point and the safeguards to gain 0.1% in efficiency.
ALPHA_CANDIDATES = (1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05, 0.02)
PILOT_ITERATION_COUNT = 2  # iterating to convergence lets moderate outliers bias the pilot estimate


def choose_alpha(problem: Problem, rule: str, executor: Executor) -> float:
    """Return the best of ALPHA_CANDIDATES by `rule`, one of ALPHA_RULES. `problem` has the largest candidate."""
    family = problem.likelihood.family
    if rule == "hyvarinen" and (family.is_discrete or family.has_parameter_dependent_support):
        raise ValueError(
            f'alpha="hyvarinen" requires a density that is smooth in y, and that of family {family.name!r} is not. '
            'Use alpha="auto".'
        )
    candidates = executor.track_progress(ALPHA_CANDIDATES, len(ALPHA_CANDIDATES), "Choosing alpha")
    states = [state for state in (_fit_candidate(problem, alpha) for alpha in candidates) if state is not None]
    if not states:
        return 0.5  # The data determine no fit, and the fit at this alpha will report the reason.
    scores = (
        _compute_warwick_jones_errors(states)
        if rule == "auto"
        else [_compute_hyvarinen_score(state, states[0]) for state in states]
    )
    ranked = [states[index] for index in np.argsort(scores, kind="stable")]
    return next((state for state in ranked if not _has_higher_optimum(state)), ranked[0]).problem.likelihood.alpha


def _has_higher_optimum(state: FitState) -> bool:
    """Return whether an optimum that fits the outliers is higher, so that only the initial point excludes them."""
    problem = state.problem
    if problem.least_squares_initial_point is None or problem.support_bound_index is not None:
        return False
    alternative, value, _ = maximize_likelihood(
        problem.likelihood, problem.least_squares_initial_point, problem, coarse_tolerance=True
    )
    return (
        np.abs(alternative - state.point).max() > MIN_OPTIMUM_DISTANCE
        and value > problem.likelihood.build_objective().compute_values([state.point])[0]
    )


def _fit_candidate(problem: Problem, alpha: float) -> FitState | None:
    """Return the fit at `alpha`, or None if it is degenerate. Diagnostics are left to the fit at the selected alpha."""
    likelihood = replace(problem.likelihood, alpha=alpha)
    problem = replace(problem, likelihood=likelihood)
    if problem.support_bound_index is not None:
        return fit_unscreened(problem)
    point, value, has_converged = maximize_likelihood(likelihood, problem.initial_point, problem)
    if not np.isfinite(value) or problem.has_collapsed_scale(point):
        return None
    expectations = compute_expectations(likelihood, point)
    directions = expectations.find_undetermined_directions(likelihood.family.is_equivariant)
    if directions is None:
        return FitState(problem, point, expectations) if has_converged else None
    if directions.shape[1] > problem.aliased_count:
        return None
    ridge = directions @ directions.T / RIDGE_SD**2 / expectations.learning_rate
    return FitState(problem, point, expectations._replace(ridge=ridge))


def _compute_warwick_jones_errors(states: Sequence[FitState]) -> Array:
    """Return each fit's squared distance from a pilot estimate plus its variance, in the first fit's J metric."""
    metric = states[0].expectations.sensitivity
    points = np.array([state.point for state in states])
    variances = np.array([np.vdot(metric, state.sandwich.compute_theta_covariance()) for state in states])
    pilot_index = 0
    for _ in range(PILOT_ITERATION_COUNT):
        biases = points - points[pilot_index]
        errors = np.nan_to_num(((biases @ metric) * biases).sum(1) + variances, nan=np.inf)
        pilot_index = int(errors.argmin())
    return errors


def _compute_hyvarinen_score(state: FitState, pilot: FitState) -> float:
    """Return the sum over rows of 2 E[q'' + q'^2] - E[q']^2.

    Derivatives are by y, in units of the spread of `pilot`. Expectations are over the sigma points of `state`.
    """
    likelihood = state.problem.likelihood
    variable_count = likelihood.t[0].size
    # In this unit, the pilot's density has the power integral of a standard normal.
    pilot_alpha = pilot.problem.likelihood.alpha
    total_power = pilot.expectations.compute_weighted_total(pilot.expectations.moments.power)
    log_power = math.log(total_power / pilot.expectations.density_weights.sum())
    log_unit = -(log_power + variable_count / 2 * math.log1p(pilot_alpha)) / pilot_alpha
    log_unit -= variable_count / 2 * math.log(math.tau)
    # Only a wide finite difference captures the curvature at a nondifferentiable point.
    step = 0.25 if likelihood.family.is_nonsmooth else 1e-3
    offsets = math.sqrt(len(state.point)) * state.sandwich.compute_error_factor().T
    sigma_points = np.clip(state.point + np.vstack([offsets, -offsets]), state.problem.lower, state.problem.upper)
    axes = np.eye(variable_count).reshape(variable_count, *likelihood.t.shape[1:])
    row_scores = np.zeros(likelihood.row_count)
    for shift in axes * step * math.exp(log_unit / variable_count):
        objectives = [replace(likelihood, t=likelihood.t + sign * shift).build_objective() for sign in (-1, 0, 1)]
        mean_slope = np.zeros(likelihood.row_count)
        for point in sigma_points:
            log_densities = (objective.evaluate_rows(point).compute_log_density() for objective in objectives)
            left, middle, right = (
                np.expm1(likelihood.alpha * (log_density[: likelihood.row_count] + log_unit)) / likelihood.alpha
                for log_density in log_densities
            )
            slope = (right - left) / (2 * step)
            row_scores += 2 * ((left - 2 * middle + right) / step**2 + slope**2) / len(sigma_points)
            mean_slope += slope / len(sigma_points)
        row_scores -= mean_slope**2
    return float(row_scores @ likelihood.weights[: likelihood.row_count])
