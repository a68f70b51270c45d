"""Wald intervals and tests, from the estimate and its sandwich covariance."""

from typing import Any

import numpy as np
from scipy import special

from rdpd._estimation.screening import compute_residual_df
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.wald import WaldTest, compute_wald_test, read_hypothesis
from rdpd._utils.arrays import Array

MAX_POINT_COUNT = 20_000  # puts the Monte Carlo error of a 95% interval's end under 2% of a standard error


def _get_residual_df(fitted: FittedModel) -> float:
    problem = fitted.state.problem
    if problem.groups is not None:  # the covariance already allows for their number
        return np.inf
    alpha = fitted.alpha if problem.scale else 0.0
    return compute_residual_df(fitted.state.sandwich.unit_count, len(fitted.state.point), alpha)


def run_wald_test(fitted: FittedModel, hypothesis: Any, value: Any) -> WaldTest:
    estimate = fitted.coordinates.to_user(fitted.state.point)
    matrix, value = read_hypothesis(hypothesis, value, fitted.names)
    unit_count = fitted.state.sandwich.unit_count
    return compute_wald_test(matrix, value, estimate, fitted.covariance_factor, _get_residual_df(fitted), unit_count)


def compute_wald_intervals(fitted: FittedModel, level: float) -> Array:
    """Return intervals of shape (parameters, 2) that are symmetric in psi, with Student's quantile."""
    problem = fitted.state.problem
    factor = fitted.psi_covariance_factor
    quantile = special.stdtrit(_get_residual_df(fitted), (1 + level) / 2)
    if not problem.coordinates.joint_transform:
        limits = fitted.prediction_psi + quantile * np.array([[-1], [1]]) * np.hypot.reduce(np.abs(factor), 1)
        return np.sort(problem.coordinates.from_psi(limits.clip(*problem.compute_domain())), axis=0).T
    # Parameters that constrain each other take the quantiles of a normal in psi, within its bounds.
    point_count = min(MAX_POINT_COUNT, 50 * MAX_POINT_COUNT // len(factor) + len(factor))
    z = np.random.default_rng(0).standard_normal((point_count, len(factor)))
    z *= quantile / special.ndtri((1 + level) / 2)
    psi = fitted.prediction_psi + np.vstack([z, -z]) @ factor.T
    values = problem.coordinates.from_psi(psi.clip(*problem.coordinates.to_psi_bounds(problem.lower, problem.upper)))
    return np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=0).T
