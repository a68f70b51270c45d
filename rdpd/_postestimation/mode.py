"""The joint mode of a posterior's density in the user's parameters."""

from dataclasses import replace

import numpy as np

from rdpd._core.target import Target, find_modes
from rdpd._families.coordinates import Coordinates
from rdpd._kernels.densities import Affine
from rdpd._priors.marginal import read_prior
from rdpd._samplers.enumeration import ConditionalTargets
from rdpd._samplers.posterior import PosteriorSamples
from rdpd._utils.arrays import Array

TOLERANCE = 1e-6  # in posterior sds
MAX_LOG_MASS_DEFICIT = 15  # an atom this far below the likeliest can't hold the mode


def find_posterior_mode(samples: PosteriorSamples) -> tuple[Array, Array]:
    """Return the mode as the user's parameters and as psi."""
    coordinates = samples.posterior_spec.state.problem.coordinates
    if samples.enumeration is None:
        target = samples.posterior_spec.build_target()
        jacobian = _build_log_jacobian(coordinates, target, list(coordinates.names))
        target = replace(target, log_prior_terms=[*target.log_prior_terms, jacobian])
        centers = [mode.center for mode in target.modes]
        point = _select_highest_mode(replace(target, modes=find_modes(target, centers, centers[0], TOLERANCE)))[1]
        psi = coordinates.to_psi(target.to_theta(point))
        return coordinates.from_psi(psi), psi
    conditionals = ConditionalTargets(samples.posterior_spec)
    log_posterior = samples.enumeration.log_posterior
    atom = int(log_posterior.argmax())
    point = conditionals.points[atom]
    if not samples.enumeration.is_complete:
        continuous_names = [name for j, name in enumerate(coordinates.names) if j not in conditionals.indices]
        jacobian = _build_log_jacobian(coordinates, conditionals.target, continuous_names)
        candidates = []
        for k in np.flatnonzero(log_posterior > log_posterior.max() - MAX_LOG_MASS_DEFICIT).tolist():
            if conditional := conditionals.build_target(k, jacobian, TOLERANCE):
                log_density, point = _select_highest_mode(conditional)
                point = conditionals.embed_points(k, point[None])[0]
                candidates.append((log_density + conditionals.log_masses[k], k, point))
        _, atom, point = max(candidates, key=lambda candidate: candidate[0])
    psi = coordinates.to_psi(conditionals.target.to_theta(point))
    values = coordinates.from_psi(psi)
    values[conditionals.indices] = conditionals.atoms.values[atom]
    return values, psi


def _build_log_jacobian(coordinates: Coordinates, target: Target, names: list[str]) -> Affine:
    """Return the term that turns a log density of psi into one of the named parameters."""
    density = read_prior(dict.fromkeys(names, "flat"), coordinates).build_density()
    return Affine(density, coordinates.to_psi(target.origin), coordinates.matrix @ target.basis_matrix, -1)


def _select_highest_mode(target: Target) -> tuple[float, Array]:
    centers = np.array([mode.center for mode in target.modes])
    log_densities = target.build_density().compute_values(centers)
    return log_densities.max(), centers[log_densities.argmax()]
