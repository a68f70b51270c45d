"""The effect of outliers on the predictions of a fit without screening."""

import numpy as np

from rdpd._estimation.optimization import FitState
from rdpd._kernels.densities import Polynomial, Sum
from rdpd._kernels.newton import maximize_newton
from rdpd._utils.arrays import Array


def compute_contamination_correction(state: FitState) -> Array:
    """Return the shift from the estimate to the theta that describes the inliers alone.

    Outliers have no density but keep their integral, which inflates the scale. The correction fits c * f in place of f,
    where c is the fraction of inliers. For the normal, that gives the variance (1 + alpha) sum(w r^2) / sum(w).
    """
    problem = state.problem
    likelihood = problem.likelihood
    point = state.point
    if not likelihood.alpha or not state.expectations.is_regular:
        return np.zeros(len(point))
    rows = slice(likelihood.row_count)
    for _ in range(20):
        row_terms = likelihood.build_objective().evaluate_rows(point)
        powers = np.exp(likelihood.alpha * row_terms.compute_log_density()[rows])
        inlier_fraction = np.average(powers / row_terms.compute_integral()[rows], weights=likelihood.weights[rows])
        if not inlier_fraction < 1:
            break
        objective = likelihood.build_objective(likelihood.weights / max(inlier_fraction, 0.5))
        if state.expectations.ridge is not None:
            objective = Sum(objective, Polynomial(0, np.zeros(len(point)), state.expectations.ridge))
        previous_point = point
        point = maximize_newton(objective.compute_curvature, point, problem.lower, problem.upper, 1e-2, 10)[0]
        if np.abs(point - previous_point).max() < 2e-3:
            break
    return point - state.point
