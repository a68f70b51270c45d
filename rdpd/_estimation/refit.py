"""Alternation of screening with refits on the inliers."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._estimation.dispersion import MAX_MISFIT, apply_quasi_weights, compute_misfit, estimate_overdispersion
from rdpd._estimation.optimization import FitState, find_optimum, maximize_likelihood
from rdpd._estimation.screening import HIGH_LEVERAGE, ScreeningRule, adapt_threshold, build_rule
from rdpd._utils.arrays import Array

MAX_ITERATIONS = 30
# The total change in weight over the square root of the row count, which is about the change in standard errors.
WEIGHT_TOLERANCE = 3e-4
MAX_LINEAR_CHANGE = 0.3  # in the same units; above it, Fisher scoring steps are not attempted
MIN_LINEAR_ROW_COUNT = 1000  # with fewer rows, a refit costs little more than scoring steps
MAX_SCORING_STEPS = 2
MAX_LINEAR_ERROR = 0.005  # in standard errors
POINT_TOLERANCE = 1e-6  # in theta
MAX_READMITTED_SCORE = 2.0  # the normal score within which the fit's error explains a row of high leverage


def _refit_problem(problem: Problem, point: Array, ridge: Array | None) -> FitState:
    if problem.likelihood.overdispersed:
        likelihood, point = fit_quasi_mean(problem.likelihood, point, problem, ridge)
        problem = replace(problem, likelihood=likelihood)
    return find_optimum(problem, point)


def refit_until_converged(
    state: FitState,
    has_zero_inflation: bool = False,
    *,
    refit: Callable[[Problem, Array, Array | None], FitState] = _refit_problem,
    tolerance: float | None = None,
    min_threshold: float = 0.0,
    adjust_rule: Callable[[ScreeningRule, FitState], ScreeningRule] | None = None,
) -> FitState:
    """Screen and refit `state` until the weights converge, so that the result does not depend on the initial point.

    If `has_zero_inflation`, no zero is rejected. `refit` takes the screened problem, an initial point and the last
    ridge. `tolerance` replaces WEIGHT_TOLERANCE, and `min_threshold` is a lower bound on the rule's threshold.
    `adjust_rule` adapts the screening rule of each fit.
    """
    problem = state.problem
    counts = problem.likelihood.counts[: problem.likelihood.row_count]
    # A row's influence on a quasi-likelihood is unbounded, so a change in its weight matters more.
    tolerance = tolerance or WEIGHT_TOLERANCE * (0.03 if problem.likelihood.overdispersed else 1)
    for iteration in range(MAX_ITERATIONS):
        likelihood = state.problem.likelihood
        rule = build_rule(likelihood, state.point, state.expectations, problem.scale is not None, has_zero_inflation)
        if adjust_rule:
            rule = adjust_rule(rule, state)
        scores = rule.compute_scores(likelihood, state.expectations.row_moments)
        # The overdispersed family is only approximate, so an excess of rows in its tail is no evidence of outliers.
        threshold = adapt_threshold(scores, counts) if likelihood.alpha else 0.0
        rule = replace(rule, threshold=max(rule.threshold, threshold, min_threshold))
        weights = rule.compute_weights(scores)
        if not counts @ weights > min(len(state.point), counts.sum() / 2):
            weights = np.ones(likelihood.row_count)
        point = state.point
        if iteration == 0 and likelihood.alpha:
            weights, point = _readmit_leverage_rows(state, rule, weights)
        previous_weights = 1.0 if likelihood.inlier_weights is None else likelihood.inlier_weights
        is_current = (
            point is state.point
            and state.expectations.density_weights is likelihood.weights
            and (iteration > 0 or not likelihood.overdispersed)  # the first dispersion is a truncated estimate
        )
        change = counts @ np.abs(weights - previous_weights) / math.sqrt(counts.sum()) if is_current else np.inf
        if change < tolerance:
            break
        if change < MAX_LINEAR_CHANGE and rule.sensitivity is None and (updated := _update_by_scoring(state, weights)):
            return replace(updated, screening_rule=rule)
        # A fit that the quasi-likelihood fit will replace need not converge.
        is_replaceable = iteration == 2 and likelihood.alpha and problem.has_free_mean
        if is_replaceable and compute_misfit(state.problem, state.point) > 3 * MAX_MISFIT:
            break
        screened = replace(
            problem, likelihood=likelihood.with_inlier_weights(weights), smoothness=state.problem.smoothness
        )
        state = refit(screened, point, state.expectations.ridge)
    return replace(state, screening_rule=rule)


def fit_quasi_mean(
    likelihood: Likelihood, point: Array, problem: Problem, ridge: Array | None
) -> tuple[Likelihood, Array]:
    """Return `likelihood` with the quasi-weights and dispersion at its own optimum near `point`, and that optimum."""
    point = maximize_likelihood(likelihood, point, problem, ridge)[0]
    for _ in range(MAX_ITERATIONS):
        weighted = apply_quasi_weights(likelihood, point)
        if weighted is likelihood:
            break
        likelihood = weighted
        previous_point = point
        point = maximize_likelihood(likelihood, point, problem, ridge)[0]
        if np.abs(point - previous_point).max() < POINT_TOLERANCE:
            break
    return replace(likelihood, overdispersed=estimate_overdispersion(likelihood, point)), point


def _update_by_scoring(state: FitState, weights: Array) -> FitState | None:
    """Return the fit for slightly changed inlier `weights` by Fisher scoring, or None if that is too inaccurate."""
    expectations = state.expectations
    likelihood = state.problem.likelihood
    if not expectations.is_stationary or likelihood.overdispersed or likelihood.row_count < MIN_LINEAR_ROW_COUNT:
        return None
    likelihood = likelihood.with_inlier_weights(weights)
    point = state.point
    for _ in range(MAX_SCORING_STEPS):
        gradient = likelihood.build_objective().compute_gradients(point[None])[1][0]
        step = np.linalg.solve(expectations.sensitivity, gradient)
        distance = math.sqrt(abs(expectations.learning_rate * step @ gradient))  # in standard errors
        # The weights of rows within the taper would change again.
        if not 20 * likelihood.taper_fraction * distance < MAX_LINEAR_ERROR:
            return None
        point = (point + step).clip(state.problem.lower, state.problem.upper)
        if 0.1 * distance < MAX_LINEAR_ERROR:  # the model's J has a relative error of about 0.1
            expectations = expectations._replace(density_weights=likelihood.weights)
            return FitState(replace(state.problem, likelihood=likelihood), point, expectations, warnings=state.warnings)
    return None


def _readmit_leverage_rows(state: FitState, rule: ScreeningRule, weights: Array) -> tuple[Array, Array]:
    """Return the weights and initial point of a refit that includes any rejected row which the fit's error explains.

    Such a row has high leverage and is consistent with the others, so the optimum that fits it is preferred.
    """
    likelihood = state.problem.likelihood
    if rule.max_leverage < HIGH_LEVERAGE or weights.min() > 0.5:
        return weights, state.point
    scores = replace(rule, has_extrapolation_error=True).compute_scores(likelihood, state.expectations.row_moments)
    is_readmitted = (weights <= 0.5) & (scores < MAX_READMITTED_SCORE)
    if not is_readmitted.any():
        return weights, state.point
    weights = np.where(is_readmitted, 1.0, weights)
    ordinary = replace(likelihood, alpha=0.0, inlier_weights=weights)
    ridge = state.expectations.ridge
    return weights, maximize_likelihood(ordinary, state.point, state.problem, ridge, coarse_tolerance=True)[0]
