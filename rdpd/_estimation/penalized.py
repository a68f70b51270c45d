"""The optimum of the likelihood times the Gaussian prior of a model's terms, whose strength can be learned."""

from dataclasses import replace

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.expectations import MIN_INFORMATION, compute_expectations
from rdpd._estimation.optimization import RIDGE_SD, FitState, maximize_likelihood
from rdpd._kernels.densities import Polynomial
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_eigendecomposition

MAX_ITERATIONS = 50


def build_null_space_ridge(precision: Array) -> Array:
    """Return the precision of a weak prior along the directions that `precision` leaves undetermined."""
    values, vectors = compute_eigendecomposition(precision)
    directions = vectors[:, values < MIN_INFORMATION]
    return directions @ directions.T / RIDGE_SD**2


def fit_penalized(problem: Problem, initial_point: Array | None = None, learns_prior: bool = True) -> FitState:
    """Maximize under `problem.smoothness`, alternating with updates of that prior's strength if `learns_prior`.

    `initial_point` defaults to the problem's. The returned state's problem holds the final prior.
    """
    likelihood = problem.likelihood
    smoothness = problem.smoothness
    point = problem.initial_point if initial_point is None else initial_point
    coefficient_count = len(smoothness.sqrt_precision)
    coefficients = slice(coefficient_count)
    expectations = compute_expectations(likelihood, point)
    is_converged = not learns_prior
    if learns_prior:  # the initial prior can be far too tight for a scale that outliers inflate
        leading_indices = [span.start for span in smoothness.spans]
        tightness = np.abs(smoothness.standardize(problem.coordinates.matrix)[leading_indices]).max()
        factor = min(1, 10 * likelihood.row_count / tightness)
        smoothness = smoothness._replace(sqrt_precision=smoothness.sqrt_precision * factor)
    for _ in range(MAX_ITERATIONS):
        hessian, gradient = smoothness.compute_penalty(problem.coordinates, np.zeros(len(point)))
        null_ridge = build_null_space_ridge(expectations.learning_rate * expectations.sensitivity + hessian)
        if not likelihood.family.is_nonsmooth:
            # As in restricted maximum likelihood, each effective coefficient costs the scale a row, or it would shrink.
            effective_count = smoothness.count_effective_coefficients(coefficient_count)
            gradient[coefficient_count:] -= min(effective_count, expectations.density_weights.sum() / 2)
        rate = expectations.learning_rate
        log_prior = Polynomial(0, -gradient / rate, (hessian + null_ridge) / rate)
        point = maximize_likelihood(likelihood, point, problem, log_prior=log_prior)[0]
        expectations = compute_expectations(likelihood, point)
        if is_converged:
            break
        information = (expectations.learning_rate * expectations.sensitivity + null_ridge)[coefficients, coefficients]
        matrix = problem.coordinates.matrix[coefficients, coefficients]
        mode = np.linalg.solve(matrix, problem.coordinates.to_psi(point)[coefficients])
        updated = smoothness.update_smoothing_parameters(matrix, information, mode)
        is_converged = updated.is_close_to(smoothness)
        smoothness = updated
    ridge = (hessian + null_ridge) / expectations.learning_rate
    return FitState(replace(problem, smoothness=smoothness), point, expectations._replace(ridge=ridge))
