"""The default fit of a smooth normal regression: screen the rows against a local scale, then refit on the inliers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.local_misfit import LocalMisfit, RowOrder, estimate_local_misfit
from rdpd._estimation.optimization import FitState
from rdpd._estimation.penalized import fit_penalized
from rdpd._estimation.refit import refit_until_converged
from rdpd._estimation.screening import MIN_RESIDUAL_DF, ScreeningRule, build_rule, compute_residual_df
from rdpd._utils.arrays import Array

MIN_NEGLECTED_SCORE = 2.5  # the normal score at which a row has a fifth of the full weight, at alpha = 0.5
MIN_EXPLAINED_RATIO = 1.5  # of a row's score to its score given its local scale and the fit's error
MAX_EXPLAINED_SCORE = 3.0
MONOTONE_ITERATION = 4  # from which no row's scale decreases


@dataclass(frozen=True, kw_only=True)
class SmoothProblem(Problem):
    """A `Problem` with what screening needs to know about its spline terms."""

    row_orders: Sequence[RowOrder]
    is_beyond_knots: Array  # by row


def optimize_smooth_problem(problem: Problem) -> FitState:
    """Return the penalized fit of all rows, or of the inliers if `problem` is a `SmoothProblem`.

    The divergence neglects the rows of a feature that the curve misses, which moves the curve further from them. If it
    neglects rows that their neighbors or the fit's error explain, the inliers therefore get maximum likelihood.
    """
    state = fit_penalized(problem)
    if not isinstance(problem, SmoothProblem):
        return state
    rule = build_rule(problem.likelihood, state.point, state.expectations, problem.scale is not None)
    rule = _correct_for_penalty(rule, state)
    scores = replace(rule, sensitivity=None).compute_scores(problem.likelihood, lazy=False)
    # The curve is linear beyond the knots, so its error there would excuse any leverage point.
    is_leverage_point = problem.is_beyond_knots & (rule.compute_weights(scores) == 0)
    if is_leverage_point.any():
        likelihood = replace(problem.likelihood, prescreening_weights=problem.likelihood.retention * ~is_leverage_point)
        state = fit_penalized(replace(state.problem, likelihood=likelihood), state.point)
    likelihood = state.problem.likelihood
    residuals, scale = _compute_residuals(state)
    misfit = estimate_local_misfit(residuals / scale, problem.row_orders)
    wide_rule = replace(rule, scale_ratios=misfit.compute_scale_ratios(residuals / scale), has_extrapolation_error=True)
    wide_scores = wide_rule.compute_scores(likelihood, lazy=False)
    is_neglected = (scores > MIN_NEGLECTED_SCORE) & (likelihood.effective_counts > 0)
    is_explained = wide_scores < np.minimum(scores / MIN_EXPLAINED_RATIO, MAX_EXPLAINED_SCORE)
    if not (is_neglected & is_explained).any():
        return refit_until_converged(state, refit=_refit_penalized, adjust_rule=_correct_for_penalty)
    ordinary = replace(likelihood, alpha=0.0, inlier_weights=wide_rule.compute_weights(wide_scores))
    state = fit_penalized(replace(state.problem, likelihood=ordinary), state.point)
    return refit_until_converged(state, refit=_refit_penalized, adjust_rule=_MisfitAdjuster(scale, misfit))


def _refit_penalized(problem: Problem, point: Array, ridge: Array | None) -> FitState:
    return fit_penalized(problem, point)


def _compute_residuals(state: FitState) -> tuple[Array, float]:
    """Return the residuals and the fitted scale, in working units."""
    likelihood = state.problem.likelihood
    location, log_scale = likelihood.compute_linear_predictors(state.point)
    return likelihood.t - location, math.exp(log_scale)


def _correct_for_penalty(rule: ScreeningRule, state: FitState) -> ScreeningRule:
    """Return `rule` for the effective number of coefficients, which the fitted scale already allows for."""
    problem = state.problem
    if problem.scale is None:
        return replace(rule, scale_correction=1.0)
    dimension = problem.smoothness.count_effective_coefficients(len(state.point))
    residual_df = compute_residual_df(rule.size, dimension, problem.screening_alpha)
    return replace(rule, residual_df=max(residual_df, MIN_RESIDUAL_DF), scale_correction=1.0)


@dataclass
class _MisfitAdjuster:
    """Gives each screening rule local scales in place of the maximum likelihood scale, which any misfit inflates."""

    scale: float  # of the divergence fit
    initial_misfit: LocalMisfit
    row_scales: Array | float = 0.0
    call_count: int = 0

    def __call__(self, rule: ScreeningRule, state: FitState) -> ScreeningRule:
        problem: Any = state.problem
        residuals, fitted_scale = _compute_residuals(state)
        residuals /= self.scale
        misfit = estimate_local_misfit(residuals, problem.row_orders, self.initial_misfit)
        row_scales = self.scale * misfit.compute_scale_ratios(residuals)
        self.call_count += 1
        # A row's neighbors may explain it only while it is rejected, so the weights could otherwise cycle.
        self.row_scales = (
            row_scales if self.call_count < MONOTONE_ITERATION else np.maximum(row_scales, self.row_scales)
        )
        return replace(_correct_for_penalty(rule, state), scale_ratios=self.row_scales / fitted_scale)
