"""The default fit of a diffusion whose steps are skewed, because their variance depends on the state.

The normal divergence estimates the center of the bulk of such steps, not their mean, and that bias in the drift does
not shrink with the step length. So the rows are screened with tails that allow for the skew, and the inliers are fitted
by normal quasi-likelihood, which is consistent whenever the conditional mean and variance are right.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import FitState, find_optimum, maximize_likelihood
from rdpd._estimation.refit import refit_until_converged
from rdpd._estimation.screening import MAX_THRESHOLD, QUASI_THRESHOLD, build_rule
from rdpd._families.base import LinearPredictors
from rdpd._families.location_scale import Normal
from rdpd._models.series.outlier_filter import OutlierFilter
from rdpd._utils.arrays import Array

MAX_REBUILDS = 8
# In theta. A rebuild after a smaller step would change only the rows' weights, and the estimate by a negligible amount.
REBUILD_TOLERANCE = 0.1


def compute_skewed_scores(ratios: Array, variations: Array, exponent: float) -> Array:
    """Return the normal scores of values that are `ratios` times their means, with sds `variations` times their means.

    The diffusion is the value to the power `exponent`, so the power 1 - `exponent` of a short step is normal. A long
    step is more skewed, so the upper tail takes two thirds of that power. At an exponent of 1 the tails are log-normal,
    and at 0.5 the upper one is Wilson and Hilferty's approximation of a gamma distribution's.
    """
    is_upper = ratios > 1
    powers = (1 - is_upper / 3) * max(1 - exponent, 1e-6)
    convexity = 2 * exponent - 1
    variances = np.log1p(convexity * variations**2) / convexity if convexity else variations**2
    deviations = np.expm1(powers * np.log(np.maximum(ratios, 1e-300))) / powers + (1 - powers) * variances / 2
    return np.maximum(deviations * is_upper, -deviations) / np.sqrt(variances)


@dataclass(frozen=True)
class SkewedStepFamily(Normal):
    """A normal quasi-likelihood with a diffusion's tails. t is measured from where the diffusion vanishes."""

    exponent: float = 0.5  # of abs(t) in the diffusion

    has_separate_tails = True

    def compute_normal_scores(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return compute_skewed_scores(t / eta[0], np.exp(eta[1]) / np.abs(eta[0]), self.exponent)


def fit_skewed_steps(
    problem: Problem, outlier_filter: OutlierFilter, rebuild_problem: Callable[[Problem], Problem] | None = None
) -> FitState:
    """Return the quasi-likelihood fit of the inliers, starting from the divergence fit of `problem`.

    `rebuild_problem` recomputes the parts of a problem that depend on its initial point.
    """
    point = maximize_likelihood(problem.likelihood, problem.initial_point, problem, coarse_tolerance=True)[0]
    threshold = min(QUASI_THRESHOLD / math.sqrt(problem.likelihood.counts.sum()), MAX_THRESHOLD)
    weights: dict[str, Any] = {}
    if problem.screening_alpha:
        expectations = compute_expectations(problem.likelihood, point)
        rule = build_rule(problem.likelihood, point, expectations, problem.scale is not None)
        rule = replace(rule, threshold=threshold)
        weights["inlier_weights"] = rule.compute_weights(
            rule.compute_scores(problem.likelihood, expectations.row_moments)
        )
        weights["prescreening_weights"] = problem.likelihood.prescreening_weights
    for iteration in range(MAX_REBUILDS):
        problem = replace(problem, initial_point=point)
        problem = rebuild_problem(problem) if rebuild_problem else problem
        if problem.screening_alpha and iteration:
            scores = outlier_filter.filter_series(problem.coordinates.to_psi(point[None])).scores
            weights["prescreening_weights"] = outlier_filter.compute_lag_weights(scores)
        state = find_optimum(replace(problem, likelihood=replace(problem.likelihood, alpha=0.0, **weights)), point)
        if problem.screening_alpha:
            state = refit_until_converged(state, min_threshold=threshold)
            weights["inlier_weights"] = state.problem.likelihood.inlier_weights
        if np.abs(state.point - point).max() < REBUILD_TOLERANCE:
            break
        point = state.point
    return state
