"""The terms of a posterior's log density at its draws: the priors, and the generalized likelihood."""

from dataclasses import replace

import numpy as np

from rdpd._core.target import Target
from rdpd._families.coordinates import TRANSFORM_DERIVATIVES, Coordinates
from rdpd._kernels.marginals import Transform
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._priors.marginal import Prior
from rdpd._samplers.enumeration import ConditionalTargets
from rdpd._samplers.posterior import PosteriorSamples
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

DEFAULT_PRIOR_NAME = "default prior"  # of all the parameters that the user's prior omits
JOINT_PRIOR_NAME = "joint prior"
DISCRETE_PRIOR_NAME = "discrete prior"
TARGET_FREE_METHODS = ("exact", "gibbs")  # they draw from an ordinary posterior without evaluating a `Target`


def has_target(fitted: FittedModel) -> bool:
    """Return whether the draws came from the density that their `posterior_spec` builds."""
    return fitted.samples.diagnostics.method not in TARGET_FREE_METHODS


def compute_log_priors(fitted: FittedModel) -> dict[str, Array]:
    """Return each independent factor of the prior at each draw, as a log density of the user's parameters.

    The default prior is unnormalized. For parameters that a joint transform couples, it is a density of psi.
    """
    samples = fitted.samples
    prior = samples.posterior_spec.prior
    coordinates = fitted.coordinates
    log_priors = {coordinates.names[j]: compute_marginal_log_prior(prior, j, samples.values) for j in prior.marginals}
    if prior.joint_log_density:
        user_prior = replace(prior, coordinates=_build_identity_coordinates(fitted.names))
        log_priors[JOINT_PRIOR_NAME] = user_prior.build_density().compute_values(samples.values)
    if samples.enumeration:
        log_priors[DISCRETE_PRIOR_NAME] = _get_log_masses(samples)
    default_indices = sorted(set(range(len(coordinates.names))) - set(prior.specified_indices))
    if default_indices:
        log_priors[DEFAULT_PRIOR_NAME] = _compute_default_log_prior(samples, default_indices)
    return log_priors


def compute_marginal_log_prior(prior: Prior, index: int, values: Array) -> Array:
    """Return the log density of the marginal of `prior` at `index`, for the user's `values` of all its parameters."""
    marginal = prior.marginals[index]
    marginal = replace(marginal, kernel_arguments=(Transform.IDENTITY, *marginal.kernel_arguments[1:]))
    density = Prior(_build_identity_coordinates([prior.coordinates.names[index]]), {0: marginal}).build_density()
    return density.compute_values(values[:, [index]])


def compute_target_terms(fitted: FittedModel, executor: Executor) -> tuple[Array, Array]:
    """Return the generalized log likelihood and the log posterior density of psi at each draw, up to constants."""
    target, points = _build_target(fitted.samples)
    log_likelihood = executor.compute_values(target.likelihood, points)
    log_posterior = log_likelihood + sum(term.compute_values(points) for term in target.log_prior_terms)
    if fitted.samples.enumeration:
        log_posterior += _get_log_masses(fitted.samples)
    return log_likelihood, log_posterior


def _build_identity_coordinates(names: list[str]) -> Coordinates:
    return Coordinates(names, np.zeros(len(names)), np.eye(len(names)), [Transform.IDENTITY] * len(names))


def _build_target(samples: PosteriorSamples) -> tuple[Target, Array]:
    """Return the target, with a flat prior in place of a discrete one, and the draws in its coordinates."""
    posterior_spec = samples.posterior_spec
    target = ConditionalTargets(posterior_spec).target if samples.enumeration else posterior_spec.build_target()
    return target, np.ascontiguousarray(np.linalg.solve(target.basis_matrix, (samples.theta - target.origin).T).T)


def _get_log_masses(samples: PosteriorSamples) -> Array:
    """Return the log prior mass of each draw's atom."""
    atoms = samples.enumeration.prior  # type: ignore[union-attr]
    values = np.vstack([atoms.values, samples.values[:, atoms.indices]])
    codes = np.unique(values, axis=0, return_inverse=True)[1]
    log_masses = np.full(len(values), -np.inf)
    np.logaddexp.at(log_masses, codes[: len(atoms.values)], atoms.log_masses)
    return log_masses[codes[len(atoms.values) :]]


def _compute_default_log_prior(samples: PosteriorSamples, indices: list[int]) -> Array:
    """Return the log prior of the parameters at `indices`: the target's prior terms less the user's."""
    prior = samples.posterior_spec.prior
    coordinates = prior.coordinates
    target, points = _build_target(samples)
    log_prior = sum((term.compute_values(points) for term in target.log_prior_terms), np.zeros(len(points)))
    if prior.marginals:
        log_prior -= prior.build_density().compute_values(coordinates.to_psi(samples.theta))
    if not coordinates.joint_transform:
        for j in indices:
            log_prior -= np.log(np.abs(TRANSFORM_DERIVATIVES[coordinates.transforms[j]](samples.values[:, j])))
    return log_prior
