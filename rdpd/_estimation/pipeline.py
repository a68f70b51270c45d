"""The default fit of independent rows: screen them under a robust fit, then refit on the inliers."""

import math
from dataclasses import replace

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.optimization import (
    FitState,
    diagnose_optimum,
    find_alternative_optimum,
    find_optimum,
    maximize_likelihood,
    refine_initial_point,
)
from rdpd._estimation.quasi_likelihood import fit_quasi_likelihood, refit_if_misspecified
from rdpd._estimation.refit import refit_until_converged
from rdpd._estimation.screening import build_rule
from rdpd._families.categorical import ClassFamily
from rdpd._utils.arrays import Array

MAX_SEPARABLE_ROWS_PER_PARAMETER = 100  # with more, a few rows do not determine whether the classes are separated
MAX_RESTORED_LEVERAGE = 0.4  # a rejected row with more leverage would determine the fit alone
MAX_OVERFIT_ROWS_PER_COEFFICIENT = 7
MIN_OVERFIT_COEFFICIENT_COUNT = 8
MIN_SCREENING_DF = 20
MAX_LOG_SCALE_DROP = 0.2
MAX_DEVIANCE_GAIN = 15.0  # from dropping one row; the chi-squared quantile at 1e-4, since the worst row is selected


def fit_inliers(problem: Problem) -> FitState:
    """Return the minimum divergence fit of the inliers, or their quasi-likelihood fit if they reject the family."""
    initial_point = refine_initial_point(problem)
    try:
        state = refit_until_converged(find_optimum(exclude_remote_rows(problem, initial_point), initial_point))
    except ValueError:
        # Large overdispersed counts can all have probability 0 under the specified family.
        if problem.has_free_mean:
            return fit_quasi_likelihood(problem)
        raise
    if problem.has_free_mean and (quasi_state := refit_if_misspecified(problem, state)):
        return quasi_state
    if ordinary_state := _refit_if_separated(problem, state):
        return ordinary_state
    if _is_overfitted(problem, state):
        ordinary = replace(state.problem.likelihood, alpha=0.0)
        state = find_optimum(replace(state.problem, likelihood=ordinary), state.point)
        return replace(state, screening_rule=build_rule(ordinary, state.point, state.expectations, has_scale=True))
    unscreened = FitState(problem, state.point, state.expectations)
    alternative = find_alternative_optimum(unscreened)
    if alternative is not None and np.all(state.problem.likelihood.retention):
        # No row is an outlier, so there is no reason to prefer the lower optimum.
        return refit_until_converged(find_optimum(problem, alternative))
    warnings = diagnose_optimum(unscreened, alternative, " Check which rows outliers() flags.")
    return replace(state, warnings=state.warnings + warnings) if warnings else state


def _is_overfitted(problem: Problem, state: FitState) -> bool:
    """Return whether `state` has too few inliers for the divergence, which then favors rows that it can fit closely.

    The fitted scale can fall to half the true scale. With many coefficients that is typical; with few it is detected as
    a drop from the scale before screening.
    """
    if problem.scale is None or problem.max_displacement is not None or problem.support_bound_index is not None:
        return False
    likelihood = state.problem.likelihood
    coefficient_count = len(problem.coordinates.coefficient_indices) - problem.aliased_count
    inlier_count = likelihood.effective_counts.sum()
    if coefficient_count >= MIN_OVERFIT_COEFFICIENT_COUNT:
        return bool(
            coefficient_count + MIN_SCREENING_DF <= inlier_count < MAX_OVERFIT_ROWS_PER_COEFFICIENT * coefficient_count
        )
    if likelihood.inlier_weights is None or inlier_count > 2 * MAX_OVERFIT_ROWS_PER_COEFFICIENT * len(state.point):
        return False
    unscreened_point = maximize_likelihood(problem.likelihood, problem.initial_point, problem)[0]
    # Outliers inflate the unscreened scale by about half their fraction of the rows.
    max_drop = MAX_LOG_SCALE_DROP + 1 - inlier_count / likelihood.counts.sum()
    return bool(state.point[problem.scale.index] < unscreened_point[problem.scale.index] - max_drop)


def exclude_remote_rows(problem: Problem, point: Array) -> Problem:
    """Return `problem` without the rows that screening at `point` would very probably reject, to save a refit."""
    likelihood = problem.likelihood
    if problem.support_bound_index is not None or likelihood.t.ndim > 1:
        return problem
    log_density = likelihood.build_objective().evaluate_rows(point).compute_log_density()[: likelihood.row_count]
    subsample = np.sort(log_density[:: likelihood.row_count // 256 + 1])
    is_inlier = log_density > subsample[len(subsample) // 2] - max(8.5, 1 + math.log(likelihood.row_count))
    if is_inlier.all() or not is_inlier @ likelihood.effective_counts > likelihood.counts.sum() / 2:
        return problem
    return replace(problem, likelihood=likelihood.with_inlier_weights(is_inlier.astype(float)))


def _refit_if_separated(problem: Problem, state: FitState) -> FitState | None:
    """Return the maximum likelihood fit if `state` separates the classes by rejecting plausible labels, or else None.

    In a small sample, dropping one or two rows often gives slopes so large that their labels have probability near 0.
    """
    likelihood = state.problem.likelihood
    if not isinstance(likelihood.family, ClassFamily):
        return None
    rejected_count = problem.likelihood.effective_counts.sum() - likelihood.effective_counts.sum()
    is_large_sample = likelihood.counts.sum() > MAX_SEPARABLE_ROWS_PER_PARAMETER * len(state.point)
    if is_large_sample or not (rejected_count or state.warnings):
        return None
    ordinary = replace(problem.likelihood, alpha=0.0)
    ordinary_state = find_optimum(replace(problem, likelihood=ordinary))
    if ordinary_state.warnings:
        return None
    if rejected_count:
        if _compute_leverage(ordinary_state)[likelihood.retention < 1].max() > MAX_RESTORED_LEVERAGE:
            return None
        # At alpha = 0, q is the log density minus 1.
        gain = maximize_likelihood(replace(likelihood, alpha=0.0), state.point, problem, coarse_tolerance=True)[1]
        gain -= ordinary.build_objective().compute_values([ordinary_state.point])[0]
        if 2 * (gain - rejected_count) > MAX_DEVIANCE_GAIN * max(rejected_count, 1):
            return None
    return refit_until_converged(ordinary_state)


def _compute_leverage(state: FitState) -> Array:
    row_terms = state.problem.likelihood.build_objective().evaluate_rows(state.point)
    unit_leverage = row_terms.compute_unit_leverage(state.expectations.sensitivity)
    return (state.expectations.row_moments.information * unit_leverage)[: state.problem.likelihood.row_count]
