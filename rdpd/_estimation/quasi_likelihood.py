"""The quasi-likelihood fit of counts and amounts whose inliers do not follow the specified family."""

from dataclasses import replace

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.dispersion import (
    MAX_MISFIT,
    compute_misfit,
    estimate_overdispersion,
    is_concentrated_in_level,
    is_zero_inflated,
)
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import FitState, find_optimum, maximize_likelihood
from rdpd._estimation.refit import fit_quasi_mean, refit_until_converged
from rdpd._estimation.screening import HIGH_LEVERAGE

MAX_REJECTED_FRACTION = 0.15  # of the rows; above it they are also screened under the overdispersed family
MAX_FITTED_DIFFERENCE = 2.0  # in standard errors; under the family, the difference has an sd of about 0.5
MAX_INITIAL_SQUARE = 50.0  # of a Pearson residual
INITIAL_CUTOFF = 2.2  # in sds from the high-breakdown fit, within which rows enter the first quasi-likelihood fit


def refit_if_misspecified(problem: Problem, state: FitState) -> FitState | None:
    """Return the quasi-likelihood fit of `problem`, or None if the specified family fits the inliers of `state`."""
    if problem.has_collapsed_scale(state.point):
        return None  # an exact fit leaves no residuals to test
    if compute_misfit(state.problem, state.point) > MAX_MISFIT or _has_underfitted_leverage_rows(state):
        return fit_quasi_likelihood(problem)
    likelihood = state.problem.likelihood
    total_count = likelihood.counts.sum()
    rejected_count = total_count - likelihood.effective_counts.sum()
    is_rejected = likelihood.effective_counts < 0.5 * likelihood.counts[: likelihood.row_count]
    if rejected_count < MAX_REJECTED_FRACTION * total_count and not is_concentrated_in_level(problem, is_rejected):
        return None
    # Under strong overdispersion a random cluster of the rows can pass the tests. True outliers remain rejected.
    quasi_state = fit_quasi_likelihood(problem)
    quasi_rejected_count = total_count - quasi_state.problem.likelihood.effective_counts.sum()
    return quasi_state if quasi_rejected_count < rejected_count / 2 else None


def _has_underfitted_leverage_rows(state: FitState) -> bool:
    """Return whether some inlier's fitted value in `state` is far from that of maximum likelihood on the inliers.

    The divergence downweights a count with a large mean, so a row of high leverage can be given one at little cost.
    """
    rule = state.screening_rule
    if rule is None or rule.max_leverage < HIGH_LEVERAGE / 3 or state.expectations.ridge is not None:
        return False
    ordinary = replace(state.problem.likelihood, alpha=0.0)
    point = maximize_likelihood(ordinary, state.point, state.problem)[0]
    row_terms = ordinary.build_objective().evaluate_rows(point)
    variances = row_terms.compute_unit_leverage(compute_expectations(ordinary, point).sensitivity)
    differences = row_terms.compute_eta()[0] - ordinary.build_objective().evaluate_rows(state.point).compute_eta()[0]
    is_underfitted = (differences**2 > MAX_FITTED_DIFFERENCE**2 * variances)[: ordinary.row_count]
    return bool((is_underfitted & (ordinary.retention > 0)).any())


def fit_quasi_likelihood(problem: Problem) -> FitState:
    """Return the quasi-likelihood fit of the inliers, which estimates their mean consistently for any distribution."""
    likelihood = replace(problem.likelihood, alpha=0.0)
    problem = replace(problem, likelihood=likelihood, max_displacement=None)
    has_zero_inflation = is_zero_inflated(problem, likelihood.is_zero)
    is_exempt = likelihood.is_zero & has_zero_inflation
    weights = np.ones(likelihood.row_count)
    counts = np.where(is_exempt, 0, likelihood.counts[: likelihood.row_count])
    if problem.compute_initial_residuals and counts.any():
        residuals, spread = problem.compute_initial_residuals(counts)
        # Ties can make the spread of counts 0, but the log of a count y has an sd of at least about 1 / sqrt(y).
        y = likelihood.t if likelihood.trials is None else np.minimum(likelihood.t, likelihood.trials - likelihood.t)
        sds = np.maximum(spread, 1 / np.sqrt(np.abs(y) + 0.5)) if likelihood.family.is_discrete else spread
        weights[(np.abs(residuals) > INITIAL_CUTOFF * sds) & ~is_exempt] = 0
    state = find_optimum(replace(problem, likelihood=likelihood.with_inlier_weights(weights)))
    likelihood, point = fit_quasi_mean(state.problem.likelihood, state.point, problem, state.expectations.ridge)
    # Without the cap, an outlier within INITIAL_CUTOFF could inflate the dispersion enough to mask the others.
    likelihood = replace(likelihood, overdispersed=estimate_overdispersion(likelihood, point, MAX_INITIAL_SQUARE))
    return refit_until_converged(find_optimum(replace(problem, likelihood=likelihood), point), has_zero_inflation)
