"""Posteriors on the check loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor, take_padded
from rdpd._core.target import Mode, NonsmoothDensity, Target, multiply_by_prior
from rdpd._estimation.calibration import DEFAULT_PRIOR_RADIUS, compute_default_prior_metric
from rdpd._estimation.check_loss.solver import compute_check_loss
from rdpd._estimation.check_loss.state import CheckLossState, extend_diagonal
from rdpd._estimation.posterior_spec import PosteriorSpec, build_default_target
from rdpd._estimation.uncalibrated import build_uncalibrated_target
from rdpd._kernels.densities import Affine, Polynomial, SoftEllipsoidConstraint, Sum
from rdpd._kernels.interfaces import Density
from rdpd._kernels.simd.check_loss import CollapsedLikelihood
from rdpd._priors.marginal import Prior
from rdpd._utils.arrays import Array, pad_weights
from rdpd._utils.linear_algebra import compute_matrix_power

# With few rows in the tail, the loss's linear segments spread draws more than its curvature says; set by simulation.
EXCESS_SPREAD = 1.3
SORTING_RADIUS = 4.0  # times a typical step; rows beyond it are almost never visited, so they are left unsorted
MAX_RESIDUAL = 1e6  # spreads; no draw moves this far, and a larger residual would round away the changes in the others


@dataclass(frozen=True, kw_only=True)
class CompiledLikelihood(Likelihood):
    """A likelihood whose compiled objective is given."""

    density: Density

    def build_objective(self, density_weights: Array | None = None, **options: Any) -> Any:
        return self.density


def build_quantile_target(posterior_spec: PosteriorSpec, surrogate_draw_count: int) -> Target:
    """Return the posterior on the check loss, or on the divergence if that is what the state minimizes."""
    state = posterior_spec.state
    if not isinstance(state, CheckLossState):
        return build_default_target(posterior_spec, surrogate_draw_count)
    if posterior_spec.calibrate:
        return _build_calibrated_target(state, posterior_spec.prior)
    return _build_working_target(state, state.problem.smoothness.add_to(posterior_spec.prior))


def _build_collapsed_likelihood(state: CheckLossState, typical_step: float, loss_at_estimate: float) -> Density:
    """Return the sum of q at (a step from the estimated coefficients, the log scale).

    Rows are sorted by the length of the step that changes their residual's sign; the rest sum to one linear term.
    """
    tau = state.problem.tau
    score_sd = math.sqrt(tau * (1 - tau))
    weights = state.weights / score_sd
    sizes = np.abs(state.residuals)
    row_norms = np.sqrt(np.einsum("ij,ij->j", state.columns, state.columns) + 1e-300)
    distances = np.minimum(sizes / row_norms, SORTING_RADIUS * typical_step)
    is_near = distances < SORTING_RADIUS * typical_step
    order = np.concatenate([np.flatnonzero(is_near)[np.argsort(distances[is_near])], np.flatnonzero(~is_near)])
    signed_columns = take_padded(state.columns, order)
    signed_columns[:, : len(order)] *= np.where(state.residuals[order] > 0, 1.0, -1.0)
    return CollapsedLikelihood(
        signed_columns,
        take_padded(sizes, order),
        pad_weights(weights[order], len(order)),
        distances[order],
        state.columns @ (weights * ((state.residuals > 0) + (tau - 1))),
        loss_at_estimate / score_sd,
        state.weights.sum(),
        state.weights.sum() * (math.log(score_sd) - 1),
        typical_step,
    )


def _build_calibrated_target(state: CheckLossState, prior: Prior) -> Target:
    """Return prior x exp(-learning rate * check loss), rescaled about the estimate to the sandwich's curvature."""
    problem = state.problem
    curvature = state.curvature
    column_count = len(state.columns)
    origin = np.zeros(len(state.point))
    # At sampling coordinates x, the loss sees a step of to_loss @ x, and the user the estimate + basis_matrix @ x.
    to_loss = np.zeros((column_count, len(origin)))
    to_loss[:, :column_count] = curvature.basis_matrix @ compute_matrix_power(curvature.sensitivity, -0.5)
    error_factor = curvature.basis_matrix @ compute_matrix_power(curvature.covariance, 0.5)
    has_full_prior = set(problem.coordinates.coefficient_indices) <= set(prior.specified_indices)
    precision = to_loss.T @ (state.penalty_hessian + (0 if has_full_prior else state.null_ridge)) @ to_loss
    precision[column_count:, column_count:] = 1  # the log scale is independent of the coefficients
    information = state.weights.sum() * problem.tau * (1 - problem.tau)
    density = Polynomial(0, origin, precision + curvature.learning_rate * to_loss.T @ curvature.hessian @ to_loss)
    if not curvature.is_degenerate:
        if isinstance(problem.likelihood.predictor, LinearKernelPredictor):
            objective = _build_collapsed_likelihood(state, float(np.linalg.norm(to_loss)), 0.0)
            shift = np.zeros(column_count + 1)
        else:
            t = problem.likelihood.t.clip(-MAX_RESIDUAL, MAX_RESIDUAL)
            objective = replace(problem.likelihood, t=t).build_objective()
            shift = np.append(state.point[:column_count], origin[column_count:])
        matrix = np.vstack([to_loss, origin])[: len(shift)]
        loss = Affine(objective, shift, matrix, curvature.learning_rate * math.sqrt(problem.tau * (1 - problem.tau)))
        penalty = Polynomial(0, -state.penalty_gradient[:column_count] @ to_loss, precision)
        density = NonsmoothDensity(Sum(loss, penalty), density)
        if not problem.smoothness.spans:  # a smooth fit needs the excess spread to cover its bias
            error_factor /= 1 + EXCESS_SPREAD / (information + 2)
    basis_matrix = extend_diagonal(error_factor, state.sandwich.basis_matrix[-1, -1], len(origin))
    metric = compute_default_prior_metric(prior, state.point, basis_matrix)
    constraint = SoftEllipsoidConstraint(metric, math.sqrt(len(origin)) + DEFAULT_PRIOR_RADIUS, 0.5)
    unbounded = np.full(len(origin), np.inf)
    tail_df = 1e3 if curvature.is_degenerate else min(4 + information / 4, 1e3)
    modes = [Mode(origin, np.eye(len(origin)))]
    target = Target(density, [constraint], -unbounded, unbounded, modes, tail_df, state.point, basis_matrix)
    return multiply_by_prior(target, prior, -unbounded, unbounded)


def _build_working_target(state: CheckLossState, prior: Prior) -> Target:
    """Return the ordinary posterior on the asymmetric Laplace likelihood."""
    likelihood = state.problem.likelihood
    tau = state.problem.tau
    column_count = len(state.columns)
    precision = state.curvature.hessian / state.sigma
    objective = likelihood.build_objective()
    if isinstance(likelihood.predictor, LinearKernelPredictor):
        typical_step = math.sqrt(np.trace(np.linalg.pinv(precision, hermitian=True)))
        loss = state.weights @ compute_check_loss(state.residuals, tau)
        collapsed = _build_collapsed_likelihood(state, typical_step, loss)
        fixed_log_scale = math.log(state.sigma / math.sqrt(tau * (1 - tau))) if len(state.point) == column_count else 0
        shift = np.append(-state.point[:column_count], fixed_log_scale)
        objective = Affine(collapsed, shift, np.eye(column_count + 1, len(state.point)))
    value = objective.compute_values([state.point])[0]
    quadratic = Polynomial(
        value, state.penalty_gradient, extend_diagonal(precision, state.weights.sum(), len(state.point))
    )
    density = NonsmoothDensity(objective, Affine(quadratic, -state.point, np.eye(len(state.point))))
    compiled = CompiledLikelihood(
        likelihood.family, 0.0, likelihood.predictor, likelihood.t, None, state.weights, density=density
    )
    return build_uncalibrated_target(replace(state, problem=replace(state.problem, likelihood=compiled)), prior)
