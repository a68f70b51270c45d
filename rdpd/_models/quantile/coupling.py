"""The dependence between the fits of several quantiles to the same rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rdpd._postestimation.fitted_model import FittedModel
from rdpd._priors.marginal import Prior
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_eigendecomposition, compute_matrix_power


def compute_score_correlations(quantiles: Sequence[float]) -> Array:
    low = np.minimum.outer(quantiles, quantiles)
    high = np.maximum.outer(quantiles, quantiles)
    return np.sqrt(low * (1 - high) / (high * (1 - low)))


def compute_joint_covariance(fits: Sequence[FittedModel]) -> Array:
    """Return the covariance of all the estimates. Their coefficients are correlated as their scores are."""
    to_user = fits[0].state.problem.design.to_user  # type: ignore[attr-defined]
    dimension = len(fits[0].names)
    factors = np.zeros((len(fits) * dimension, len(to_user)))
    for index, fitted in enumerate(fits):
        # In whitened coordinates the symmetric square root of a sandwich is the inverse of its sensitivity.
        whitened = np.linalg.solve(to_user, fitted.covariance_factor[: len(to_user)])
        unit = np.abs(whitened).max()
        square_root = compute_matrix_power((whitened / unit) @ (whitened / unit).T, 0.5)
        factors[index * dimension : index * dimension + len(to_user)] = unit * to_user @ square_root
    correlations = compute_score_correlations([fitted.spec.predictor.quantile for fitted in fits])
    covariance = factors @ factors.T * np.kron(correlations, np.ones((dimension, dimension)))
    for start, fitted in zip(range(0, len(factors), dimension), fits):
        covariance[start : start + dimension, start : start + dimension] = (
            fitted.covariance_factor @ fitted.covariance_factor.T
        )
    return covariance


def couple_posteriors(fits: Sequence[FittedModel]) -> Sequence[FittedModel]:
    """Return `fits` with coefficients that keep their mean and covariance, but are correlated as estimates are.

    The correlations multiply along sorted quantiles, so each is mixed only with the one below it.
    """
    coefficient_count = fits[0].spec.predictor.blocks[0].span.stop
    # An uncalibrated product of likelihoods is independent, and mixing would move draws off a discrete prior.
    is_independent = any(not fit.samples.options.calibrate or fit.samples.posterior_spec.prior.discrete for fit in fits)
    if is_independent or len(fits[0].samples.theta) <= 2 * coefficient_count:
        return fits
    coupled_fits = list(fits)
    quantiles = [fitted.spec.predictor.quantile for fitted in fits]
    correlations = compute_score_correlations(quantiles)
    previous = None
    for index in np.argsort(quantiles).tolist():
        samples = fits[index].samples
        theta = samples.theta.copy()
        mean = theta[:, :coefficient_count].mean(0)
        centered = theta[:, :coefficient_count] - mean
        covariance = centered.T @ centered / len(theta)
        scores = centered @ compute_matrix_power(covariance, -0.5)
        data_factor = _compute_data_factor(fits[index], coefficient_count)
        if previous:
            previous_index, previous_scores, previous_data_factor = previous
            cross = correlations[previous_index, index] * previous_data_factor @ data_factor
            scores = previous_scores @ cross + scores @ compute_matrix_power(np.eye(len(cross)) - cross.T @ cross, 0.5)
            scores = scores @ compute_matrix_power(scores.T @ scores / len(theta), -0.5)
            theta[:, :coefficient_count] = mean + scores @ compute_matrix_power(covariance, 0.5)
            theta = np.where(_is_in_support(samples.posterior_spec.prior, theta)[:, None], theta, samples.theta)
            coupled_samples = replace(samples, theta=theta, values=fits[index].coordinates.to_user(theta))
            coupled_fits[index] = replace(fits[index], samples=coupled_samples)
        previous = index, scores, data_factor
    return coupled_fits


def _compute_data_factor(fitted: FittedModel, coefficient_count: int) -> Array:
    """Return the square root of the fraction of the coefficients' precision that comes from the data, not the prior.

    Only that fraction is correlated between quantiles. It is a symmetric matrix over the whitened coefficients.
    """
    prior = fitted.samples.posterior_spec.prior
    if not prior.specified_indices:
        return np.eye(coefficient_count)
    precision = np.diag(prior.get_marginal_field("spread") ** -2.0)
    if prior.joint_log_density:
        psi = prior.coordinates.to_psi(fitted.samples.theta.mean(0))
        precision = np.nan_to_num(prior.build_density().compute_curvature(psi)[2])
    error_factor = fitted.state.sandwich.compute_error_factor()[:coefficient_count]
    to_psi = prior.coordinates.matrix[:, :coefficient_count] @ compute_matrix_power(error_factor @ error_factor.T, 0.5)
    values, vectors = compute_eigendecomposition(to_psi.T @ precision @ to_psi)
    return (vectors / np.sqrt(1 + values.clip(0))) @ vectors.T


def _is_in_support(prior: Prior, theta: Array) -> Array:
    psi = prior.coordinates.to_psi(theta)
    is_in_bounds = ((psi >= prior.get_marginal_field("lower")) & (psi <= prior.get_marginal_field("upper"))).all(1)
    return is_in_bounds & (prior.build_density().compute_values(psi) > -np.inf)
