"""The calibrated posterior, prior * exp(w Q(estimate + C (theta - estimate))).

Q is the sum of q, w is the learning rate, and C is chosen so that the curvature matches the sandwich covariance.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from rdpd._core.cubic import find_weak_directions, plan_expansion
from rdpd._core.likelihood import Likelihood
from rdpd._core.target import Mode, Target, attach_smooth_surrogate, multiply_by_prior
from rdpd._estimation.covariance import MIN_CURVATURE, compute_nonsmooth_inflation, compute_observed_curvature
from rdpd._estimation.expectations import Expectations, compute_expectations
from rdpd._estimation.optimization import FitState
from rdpd._kernels.densities import Affine, Polynomial, SoftEllipsoidConstraint, Sum
from rdpd._kernels.interfaces import Density
from rdpd._priors.marginal import Prior
from rdpd._utils.arrays import Array, pad_weights
from rdpd._utils.exceptions import CalibrationWarning
from rdpd._utils.linear_algebra import compute_eigendecomposition

# The posterior is softly truncated where the fitted values move by this many sds of the data, in root mean square.
TRUNCATION_RADIUS = 3.0
MAX_TRUNCATED_FRACTION = 0.05  # of the draws, above which a warning is given
# A discrete row's q is bounded, so the sum is flat for large coefficients. This fraction of the sum is replaced by its
# quadratic approximation.
QUADRATIC_FRACTION = 0.5
MIN_SCREENING_DF = 15  # with fewer residual degrees of freedom, screening retains rows that the divergence ignores
# The default prior is flat up to this many posterior sds beyond the typical distance of a draw from the estimate.
DEFAULT_PRIOR_RADIUS = 5.0


def build_calibrated_target(
    state: FitState, prior: Prior, expansion_draw_count: int = 0, is_approximation_allowed: bool = True
) -> Target:
    """Return the calibrated posterior of `state` under `prior`.

    The target includes a cubic surrogate if one could be accurate and would save time over `expansion_draw_count`
    draws. If `is_approximation_allowed`, its third derivatives may be incomplete or computed from a subsample.
    """
    problem = state.problem
    dimension = len(state.point)
    likelihood, expectations, rare_curvature = _exclude_density_terms(state)
    # Rows that the fit ignores have no density term, or the posterior would put mass on the optimum that fits them.
    objective = likelihood.build_objective(expectations.density_weights)
    is_fitted_objective = state.screening_rule and expectations is state.expectations
    plan = plan_expansion(likelihood, dimension, expansion_draw_count, is_approximation_allowed)
    if plan and plan.row_indices is None:
        value, gradient, hessian, third_derivatives = (
            state.compute_expansion(not plan.slopes)
            if is_fitted_objective
            else objective.compute_expansion(state.point, not plan.slopes)
        )
    else:
        derivatives = state.sandwich.derivatives if is_fitted_objective else None
        value, gradient, hessian = derivatives or compute_observed_curvature(
            objective, likelihood, state.point, expectations
        )
        third_derivatives = plan and plan.compute_third_derivatives(
            likelihood, expectations.density_weights, state.point
        )
    if not expectations.is_regular:
        objective = likelihood.build_objective()
        gradient = np.zeros(dimension)
        hessian = expectations.sensitivity

    sandwich = state.sandwich
    learning_rate = expectations.learning_rate
    ridge = expectations.ridge
    observed, axes = compute_eigendecomposition(
        sandwich.basis_matrix.T @ (hessian + rare_curvature + (0 if ridge is None else ridge)) @ sandwich.basis_matrix
    )
    floored = np.maximum(observed, MIN_CURVATURE)
    curvatures = (1 - sandwich.shrinkage) * floored + sandwich.shrinkage
    # At sampling coordinates x, the likelihood is evaluated at estimate + likelihood_basis @ x, and the reported theta
    # is estimate + basis_matrix @ x.
    axis_scales = compute_nonsmooth_inflation(likelihood, dimension) / np.sqrt(learning_rate * curvatures)
    likelihood_basis = sandwich.basis_matrix @ (axes * axis_scales) @ axes.T
    variances, directions = compute_eigendecomposition(sandwich.compute_covariance(2))
    basis_matrix = sandwich.basis_matrix @ (directions * np.sqrt(np.abs(variances))) @ directions.T

    # A quadratic correction keeps the mode at the estimate despite the rejected rows, and supplies missing curvature.
    hessian_correction = (axes * ((floored - observed) / curvatures)) @ axes.T
    hessian_correction += learning_rate * likelihood_basis.T @ rare_curvature @ likelihood_basis
    # At an active bound the gradient is informative, so its component along that bound's axis is retained.
    is_at_bound = (state.point <= problem.lower) | (state.point >= problem.upper)
    gradient_correction = learning_rate * gradient[is_at_bound] @ basis_matrix[is_at_bound]
    coefficient_indices = problem.coordinates.coefficient_indices
    if ridge is None:
        fraction = QUADRATIC_FRACTION if likelihood.alpha and likelihood.family.is_discrete else 0
        hessian_correction = (1 - fraction) * hessian_correction + fraction * (axes * (floored / curvatures)) @ axes.T
        learning_rate *= 1 - fraction
    elif coefficient_indices and set(coefficient_indices) <= set(prior.specified_indices):
        # The specified priors replace the ridge.
        gradient_correction += learning_rate * state.point @ ridge @ likelihood_basis
    else:
        hessian_correction += learning_rate * likelihood_basis.T @ ridge @ likelihood_basis
    correction = Polynomial(
        -learning_rate * value, gradient_correction - learning_rate * gradient @ likelihood_basis, hessian_correction
    )

    surrogate = None
    if plan:
        precision = learning_rate * likelihood_basis.T @ hessian @ likelihood_basis + hessian_correction
        surrogate = plan.build_density(
            gradient_correction, precision, learning_rate * third_derivatives, likelihood_basis
        )
    objective = attach_smooth_surrogate(likelihood, objective, expectations.density_weights)
    target = Target(
        Sum(Affine(objective, state.point, likelihood_basis, learning_rate), correction),
        _build_soft_constraints(state, prior, basis_matrix),
        np.full(dimension, -np.inf),
        np.full(dimension, np.inf),
        [Mode(np.zeros(dimension), np.eye(dimension), is_standard=True)],
        compute_tail_df(state),
        state.point,
        basis_matrix,
        is_continuous=expectations.is_regular,
        is_smooth=expectations.is_regular and not likelihood.family.is_nonsmooth,
        surrogate=surrogate,
        refine=(
            functools.partial(build_calibrated_target, state, prior, expansion_draw_count, False)
            if plan and not plan.is_complete
            else None
        ),
        weak_directions=(
            find_weak_directions(likelihood, expectations.density_weights, likelihood_basis, expansion_draw_count)
            if plan
            else ()
        ),
    )
    return multiply_by_prior(target, prior, *problem.coordinates.to_psi_bounds(problem.lower, problem.upper))


def _exclude_density_terms(state: FitState) -> tuple[Likelihood, Expectations, Array]:
    """Return the likelihood and expectations to sample from, and the J of rare rows that a quadratic must supply."""
    likelihood = state.problem.likelihood
    expectations = state.expectations
    rare_curvature = np.zeros_like(expectations.sensitivity)
    rule = state.screening_rule
    rare_rows = state.sandwich.rare_rows if rule and likelihood.alpha and state.problem.has_factors else None
    if rare_rows and rare_rows.fractions is not None:
        # The q of a few rows is flat beyond one or two sds, so it is replaced by its quadratic approximation.
        inlier_weights = 1.0 if likelihood.inlier_weights is None else likelihood.inlier_weights
        likelihood = likelihood.with_inlier_weights(inlier_weights * (1 - rare_rows.fractions))
        expectations = expectations._replace(density_weights=likelihood.weights)
        rare_curvature = rare_rows.sensitivity
    if rule and rule.residual_df < MIN_SCREENING_DF:
        is_inlier = compute_expectations(likelihood.unscreened, state.point).density_weights > 0
        weights = (expectations.density_weights * is_inlier)[: likelihood.row_count]
        expectations = expectations._replace(density_weights=pad_weights(weights, likelihood.row_count))
    return likelihood, expectations, rare_curvature


def _build_soft_constraints(state: FitState, prior: Prior, basis_matrix: Array) -> list[Density]:
    """Return the default prior and any truncation, as densities of x where theta = estimate + `basis_matrix` @ x."""
    dimension = len(state.point)
    radius = math.sqrt(dimension) + DEFAULT_PRIOR_RADIUS
    constraints = [SoftEllipsoidConstraint(compute_default_prior_metric(prior, state.point, basis_matrix), radius, 0.5)]
    if state.problem.likelihood.alpha and state.expectations.is_regular:
        metric = basis_matrix.T @ compute_truncation_metric(state) @ basis_matrix
        # The truncation is redundant if the default prior confines the posterior well inside it.
        if prior.specified_indices or metric.trace() * (radius + 4) ** 2 > TRUNCATION_RADIUS**2:
            width = min(0.3, 0.5 * math.sqrt(metric.trace() / dimension) + 1e-9)
            constraints.append(SoftEllipsoidConstraint(metric, TRUNCATION_RADIUS, width))
    return constraints


def compute_tail_df(state: FitState) -> float:
    """Return the degrees of freedom of a Student t proposal whose tails are heavy enough for the posterior."""
    return max(4.0, state.expectations.density_weights.sum() / 4) if state.expectations.is_regular else 4.0


def compute_truncation_metric(state: FitState) -> Array:
    """Return the information matrix of an average inlier, in theta."""
    total_power = state.expectations.compute_weighted_total(state.expectations.moments.power)
    return (1 + state.problem.likelihood.alpha) * state.expectations.sensitivity / (total_power + 1e-300)


def diagnose_truncation(state: FitState, prior: Prior, theta: Array) -> Iterator[CalibrationWarning]:
    """Yield a warning if `prior` moves the draws `theta` to the limits that keep the posterior robust."""
    problem = state.problem
    if not prior.specified_indices or not problem.likelihood.alpha or not state.expectations.is_regular:
        return
    steps = theta - state.point
    is_truncated = ((steps @ compute_truncation_metric(state)) * steps).sum(1) > TRUNCATION_RADIUS**2
    if problem.scale and not problem.has_collapsed_scale(state.point):
        log_scales = theta[:, problem.scale.index]
        is_truncated |= log_scales - problem.lower[problem.scale.index] < 0.25 * log_scales.std()
    if is_truncated.mean() > MAX_TRUNCATED_FRACTION:
        yield CalibrationWarning(
            f"The prior conflicts with the data: {is_truncated.mean():.0%} of draws (threshold "
            f"{MAX_TRUNCATED_FRACTION:.0%}) exceed the truncation radius of {TRUNCATION_RADIUS:g} standard deviations "
            "or are near the lower bound on scale, so the posterior is truncated. Check the units of prior."
        )


def compute_default_prior_metric(prior: Prior, point: Array, basis_matrix: Array) -> Array:
    """Return the metric of the default prior in x, where theta = `point` + `basis_matrix` @ x.

    It measures the distance of the parameters without a specified prior from their conditional mode given the others.
    """
    if not prior.specified_indices:
        return np.eye(len(basis_matrix))
    jacobian = prior.coordinates.matrix @ basis_matrix
    if prior.coordinates.joint_transform:
        jacobian = prior.coordinates.compute_jacobian(prior.coordinates.to_psi(point)) @ jacobian
    specified_directions = np.linalg.qr(jacobian[prior.specified_indices].T)[0]
    return np.eye(len(basis_matrix)) - specified_directions @ specified_directions.T
