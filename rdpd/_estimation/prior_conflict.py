"""The posterior under a prior that moves the fit far from the estimate.

The calibrated posterior is valid in a neighborhood of the estimate. Outside it, the divergence would treat every row as
an outlier, and the scale would not reflect the residuals. The inliers are already known, so their ordinary likelihood
is used instead, calibrated at the posterior's own mode.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rdpd._core.target import Target, attach_smooth_surrogate, multiply_by_prior
from rdpd._estimation.calibration import compute_tail_df, compute_truncation_metric
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import FitState
from rdpd._kernels.densities import Affine, Polynomial, Sum
from rdpd._kernels.interfaces import Density
from rdpd._priors.marginal import Prior
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_matrix_power

MIN_EXCESS_DISTANCE = 4.0  # in standard errors, beyond the typical distance of a draw from the estimate
MIN_FITTED_SHIFT = 0.2  # in sds of the data, as a root mean square; a smaller shift changes the scale by under 2%


class PriorConflict(NamedTuple):
    """The posterior mode under a conflicting prior, and the calibration at that mode."""

    distance: float  # of the mode from the estimate, in standard errors
    mode: Array
    learning_rate: float  # multiplies the log likelihood, so that its weight against the prior matches the sandwich
    likelihood_basis: Array  # maps a step in standard errors to the step at which the likelihood is evaluated


def find_prior_conflict(state: FitState, prior: Prior) -> PriorConflict | None:
    """Return the conflict if `state` was screened and a continuous `prior` moves the mode far from it, or else None."""
    if not (state.screening_rule and prior.specified_indices and state.expectations.is_regular) or prior.discrete:
        return None
    dimension = len(state.point)
    error_factor = state.sandwich.compute_error_factor()
    step = _find_mode(state, prior, Polynomial(0, np.zeros(dimension), np.eye(dimension))) - state.point
    standard_step = np.linalg.solve(error_factor, step)
    distance = float(np.linalg.norm(standard_step))
    if (
        distance < math.sqrt(dimension) + MIN_EXCESS_DISTANCE
        or step @ compute_truncation_metric(state) @ step < MIN_FITTED_SHIFT**2
    ):
        return None
    sensitivity = compute_expectations(replace(state.problem.likelihood, alpha=0.0), state.point).sensitivity
    information = error_factor.T @ (sensitivity + _get_ridge(state)) @ error_factor
    learning_rate = distance**2 / (standard_step @ information @ standard_step)
    likelihood = Affine(_build_ordinary_objective(state), state.point, error_factor, learning_rate)
    mode = _find_mode(state, prior, likelihood, [state.point + step])
    return PriorConflict(
        distance=float(np.linalg.norm(np.linalg.solve(error_factor, mode - state.point))),
        mode=mode,
        learning_rate=learning_rate,
        likelihood_basis=error_factor @ compute_matrix_power(learning_rate * information, -0.5),
    )


def build_conflict_target(state: FitState, prior: Prior, conflict: PriorConflict) -> Target:
    """Return the posterior under `prior` from the inliers' ordinary likelihood, calibrated at `conflict.mode`."""
    objective = _build_ordinary_objective(state)
    error_factor = state.sandwich.compute_error_factor()
    value, gradient, _ = objective.compute_curvature(conflict.mode)
    # The linear term restores the gradient that the change of basis distorts, which preserves the mode.
    gradient_correction = conflict.learning_rate * gradient @ (error_factor - conflict.likelihood_basis)
    likelihood = Sum(
        Affine(objective, conflict.mode, conflict.likelihood_basis, conflict.learning_rate),
        Polynomial(-conflict.learning_rate * value, gradient_correction, np.zeros_like(error_factor)),
    )
    return _build_posterior_target(state, prior, likelihood, conflict.mode)


def _get_ridge(state: FitState) -> Array:
    ridge = state.expectations.ridge
    return np.zeros_like(state.expectations.sensitivity) if ridge is None else ridge


def _build_ordinary_objective(state: FitState) -> Density:
    """Return the objective of the inliers of `state` at alpha = 0, with any ridge penalty."""
    likelihood = replace(state.problem.likelihood, alpha=0.0)
    penalty = Polynomial(0, np.zeros(len(state.point)), _get_ridge(state))
    return Sum(attach_smooth_surrogate(likelihood, likelihood.build_objective()), penalty)


def _build_posterior_target(
    state: FitState, prior: Prior, likelihood: Density, origin: Array, initial_points: Sequence[Array] = ()
) -> Target:
    """Return the product of `prior` and `likelihood`, a density of the step from `origin` in standard errors."""
    problem = state.problem
    target = Target(
        likelihood,
        [],
        np.full(len(origin), -np.inf),
        np.full(len(origin), np.inf),
        [],
        compute_tail_df(state),
        origin,
        state.sandwich.compute_error_factor(),
        is_smooth=not problem.likelihood.family.is_nonsmooth,
    )
    lower, upper = problem.coordinates.to_psi_bounds(problem.lower, problem.upper)
    return multiply_by_prior(target, prior, lower, upper, initial_points)


def _find_mode(state: FitState, prior: Prior, likelihood: Density, initial_points: Sequence[Array] = ()) -> Array:
    target = _build_posterior_target(state, prior, likelihood, state.point, initial_points)
    return target.to_theta(target.modes[0].center)
