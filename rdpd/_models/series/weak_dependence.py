"""The default posterior of a recursion that the data hardly support, as in white noise.

With no weight on the last value, the persistence is unidentified, and with no persistence so is that weight. The
posterior therefore lies along two edges of its box, and no sandwich at one point describes it. The likelihood is
instead raised to the power that calibrates the recursion's level, and proposals are placed along both edges.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._core.target import Target, find_modes, multiply_by_prior
from rdpd._estimation.calibration import TRUNCATION_RADIUS, compute_tail_df
from rdpd._estimation.covariance import compute_observed_variability
from rdpd._estimation.optimization import FitState
from rdpd._estimation.posterior_spec import PosteriorSpec, build_default_target
from rdpd._kernels.densities import Affine, Polynomial, SoftEllipsoidConstraint
from rdpd._kernels.newton import maximize_newton
from rdpd._utils.arrays import Array

MAX_WEAK_GAIN = 6.0  # in log likelihood over a constant; beyond it the edges hold a negligible mass
# The centers of proposals: a fraction, a position from the least persistence to the greatest, and an sd for each.
ANCHORS = [
    *((fraction, 0.0, fraction / 1.5, 0.15 / (1 + 10 * fraction)) for fraction in (0.1, 0.3, 0.7)),
    *((0.05, position, 0.2, 0.08) for position in (0.05, 0.15, 0.3, 0.5, 0.7, 0.9)),
]


def _get_indices(state: FitState) -> range:
    """Return the indices in theta of log omega, a / (a + b), and log(1 - a - b)."""
    recursion: Any = state.problem.likelihood.predictor
    return range(recursion.omega_index, recursion.omega_index + 3)


def _fit_constant(state: FitState) -> tuple[Array, float]:
    """Return the best theta without dependence, and the objective's value there."""
    omega, fraction, gap = _get_indices(state)
    point, lower, upper = np.array([state.point, state.problem.lower, state.problem.upper])
    point[fraction] = upper[fraction] = lower[fraction]
    point[omega] = point[gap] = lower[gap] = upper[gap]  # as at theta = 0, the level is the data's typical one
    objective = state.problem.likelihood.build_objective()
    return maximize_newton(objective.compute_curvature, point, lower, upper, 1e-2, 20)[:2]


def _compute_learning_rates(state: FitState) -> Array:
    """Return, for each element of theta, the likelihood's power at which its curvature equals its score's variance."""
    expectations = state.expectations
    sensitivity = expectations.sensitivity + (0 if expectations.ridge is None else expectations.ridge)
    observed = compute_observed_variability(state.problem.likelihood, state.point, expectations, sensitivity)
    variability = (1 - state.sandwich.shrinkage) * observed + state.sandwich.shrinkage * expectations.variability
    return (expectations.sensitivity.diagonal() + 1e-300) / (variability.diagonal() + 1e-300)


def is_weakly_dependent(state: FitState) -> bool:
    gain = state.problem.likelihood.build_objective().compute_values([state.point])[0] - _fit_constant(state)[1]
    return bool(_compute_learning_rates(state)[_get_indices(state)[0]] * gain < MAX_WEAK_GAIN)


def build_recursive_target(posterior_spec: PosteriorSpec, surrogate_draw_count: int) -> Target:
    """Return the default target, unless it is calibrated and the dependence is weak."""
    state = posterior_spec.state
    if not (posterior_spec.calibrate and is_weakly_dependent(state)):
        return build_default_target(posterior_spec, surrogate_draw_count)
    problem = state.problem
    rates = _compute_learning_rates(state)
    omega, _, gap = indices = _get_indices(state)
    is_recursive = np.isin(range(len(rates)), indices)
    scaling = np.diag(np.sqrt(np.where(is_recursive, 1, rates / rates[omega])))
    origin = np.where(is_recursive, _fit_constant(state)[0], state.point)
    objective = problem.likelihood.build_objective(state.expectations.density_weights)
    # Far from the data the alpha-likelihood flattens, so the level and the other parameters are truncated.
    identity = np.eye(len(origin))
    truncated = np.vstack([identity[~is_recursive], (identity[omega] - identity[gap]) / 2])
    target = Target(
        Affine(objective, origin, scaling, rates[omega]),
        [SoftEllipsoidConstraint(truncated.T @ truncated, TRUNCATION_RADIUS, 0.3)],
        np.full(len(origin), -np.inf),
        np.full(len(origin), np.inf),
        [],
        compute_tail_df(state),
        origin,
        identity,
    )
    psi_bounds = problem.coordinates.to_psi_bounds(problem.lower, problem.upper)
    target = multiply_by_prior(target, posterior_spec.prior, *psi_bounds)
    modes = list(target.modes) if posterior_spec.prior.specified_indices else []
    widths = (problem.upper - problem.lower)[indices[1:]]
    for fraction, position, *sds in ANCHORS:
        step = np.array([-position * widths[1], fraction * widths[0], -position * widths[1]]) @ identity[indices]
        center = np.linalg.solve(target.basis_matrix, step)
        axes = target.basis_matrix[indices[1:]] / (widths * sds)[:, None]
        anchor = Affine(Polynomial(0, np.zeros(2), np.eye(2)), -axes @ center, axes)
        modes += find_modes(replace(target, log_prior_terms=[*target.log_prior_terms, anchor]), [center], center)
    return replace(target, modes=sorted(modes, key=lambda mode: -mode.log_mass))
