"""The posterior under a discrete prior: exact over its atoms, with continuous parameters sampled given each atom."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from rdpd._core.target import DefensiveComponent, Target, find_modes
from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._families.base import TRANSFORMS
from rdpd._families.coordinates import Coordinates
from rdpd._kernels.densities import Affine
from rdpd._kernels.interfaces import Density
from rdpd._priors.discrete import Atoms, Countable
from rdpd._priors.marginal import Marginal
from rdpd._samplers.marginal_likelihood import integrate_target
from rdpd._samplers.methods import draw_samples
from rdpd._samplers.samples import Diagnostics
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.execution import Executor

MAX_ATOMS = 2_000_000
MAX_CONDITIONAL_TARGETS = 5_000  # limit on atoms if some parameters are continuous, so that each atom needs a sampler
MAX_LOG_MASS_GAP = 30.0  # an atom whose Laplace log mass is further below the maximum keeps that approximation


class Enumeration(NamedTuple):
    """The posterior masses of a discrete prior's atoms."""

    prior: Atoms  # joint over all the discrete parameters
    log_posterior: Array  # shape (atoms,)
    psi: Array  # shape (atoms, discrete parameters)
    is_complete: bool  # every parameter is discrete


class EnumerationResult(NamedTuple):
    """An enumeration and the draws from it."""

    theta: Array
    diagnostics: Diagnostics
    log_integral: float
    enumeration: Enumeration
    chosen: Array  # the atom index of each draw


class ConditionalTargets:
    """The targets of the continuous parameters, conditional on each atom of the discrete prior.

    `target` is the joint target under a flat prior on the discrete parameters, each of which has its own axis.
    `points` holds each atom in its coordinates, with the continuous coordinates set to 0.
    """

    def __init__(self, posterior_spec: PosteriorSpec) -> None:
        coordinates = posterior_spec.state.problem.coordinates
        self.atoms = _list_joint_atoms(posterior_spec)
        self.indices = list(self.atoms.indices)
        self.psi = _convert_atoms_to_psi(coordinates, self.atoms, coordinates.to_psi(posterior_spec.state.point))
        # `multiply_by_prior` gives a parameter its own axis only if the parameter has a finite bound.
        flat_marginals = {
            j: Marginal(lower=min_psi - 1 - 1e-6 * abs(min_psi), center=min_psi, is_proper=True)
            for j, min_psi in zip(self.indices, self.psi.min(0))
        }
        continuous_prior = replace(
            posterior_spec.prior, marginals={**posterior_spec.prior.marginals, **flat_marginals}, discrete=()
        )
        self.target = target = replace(posterior_spec, prior=continuous_prior).build_target()
        self.to_psi = coordinates.matrix @ target.basis_matrix
        self.discrete_axes = axes = np.abs(self.to_psi[self.indices]).argmax(1)
        self.continuous_axes = np.setdiff1d(np.arange(target.dimension), axes)
        axis_scales = self.to_psi[self.indices, axes]
        self.points = np.zeros((len(self.psi), target.dimension))
        self.points[:, axes] = (self.psi - coordinates.to_psi(target.origin)[self.indices]) / axis_scales
        self.log_jacobian = float(np.log(np.abs(axis_scales)).sum())
        is_in_bounds = ((self.points >= target.lower) & (self.points <= target.upper))[:, axes].all(1)
        self.log_masses = np.where(is_in_bounds, self.atoms.log_masses - self.log_jacobian, -np.inf)

    def embed_points(self, atom_index: int, points: Array) -> Array:
        """Return the joint coordinates of `points`, which are points of the conditional target of `atom_index`."""
        joint_points = np.tile(self.points[atom_index], (len(points), 1))
        joint_points[:, self.continuous_axes] = points
        return joint_points

    def build_target(
        self, atom_index: int, extra_term: Density | None = None, tolerance: float = 1e-2
    ) -> Target | None:
        """Return the conditional target of `atom_index` multiplied by `extra_term`, or None if it has no mass."""
        if self.log_masses[atom_index] == -np.inf:
            return None
        axes = self.continuous_axes
        point = self.points[atom_index]
        embedding = np.eye(self.target.dimension)[:, axes]
        terms = [*self.target.log_prior_terms, *([] if extra_term is None else [extra_term])]
        conditional = Target(
            likelihood=Affine(self.target.likelihood, point, embedding),
            log_prior_terms=[Affine(term, point, embedding) for term in terms],
            lower=self.target.lower[axes],
            upper=self.target.upper[axes],
            modes=[],
            tail_df=self.target.tail_df,
            origin=np.zeros(len(axes)),
            basis_matrix=np.eye(len(axes)),
            defensive_component=self._build_defensive_component(atom_index),
            is_continuous=self.target.is_continuous,
        )
        # The initial points are the conditional means of the joint modes' normal approximations.
        initial_points = []
        for mode in self.target.modes:
            covariance = mode.factor @ mode.factor[self.discrete_axes].T
            weights = np.linalg.solve(covariance[self.discrete_axes], (point - mode.center)[self.discrete_axes])
            initial_points.append((mode.center + covariance @ weights)[axes])
        try:
            modes = find_modes(conditional, initial_points, self.target.modes[0].center[axes], tolerance)
        except ValueError:  # the density is zero near every initial point
            return None
        return replace(conditional, modes=modes)

    def _build_defensive_component(self, atom_index: int) -> DefensiveComponent | None:
        """Return the joint target's defensive component, if it has one, conditioned on `atom_index`."""
        if (joint := self.target.defensive_component) is None:
            return None
        from_psi = np.linalg.inv(self.to_psi)[:, self.indices]

        def draw_points(draw_count: int, rng: np.random.Generator) -> Array:
            points = joint.sample(draw_count, rng)
            shifts = (self.points[atom_index] - points) @ self.to_psi[self.indices].T @ from_psi.T
            return (points + shifts)[:, self.continuous_axes]

        return DefensiveComponent(
            draw_points, lambda points: joint.log_density(self.embed_points(atom_index, points)) - self.log_jacobian
        )


def _convert_atoms_to_psi(coordinates: Coordinates, atoms: Atoms, psi_estimate: Array) -> Array:
    """Return the elements of psi that correspond to `atoms.values`, with the same shape."""
    indices = list(atoms.indices)
    probes = psi_estimate + 1e-3 * np.outer([0, 1], 1 + np.abs(psi_estimate))
    is_tied = (coordinates.from_psi(probes) != replace(coordinates, joint_transform=None).from_psi(probes)).any(0)
    if not is_tied[indices].any():
        return np.column_stack([TRANSFORMS[coordinates.transforms[j]][1](x) for j, x in zip(indices, atoms.values.T)])
    if len(indices) < len(coordinates.names):
        raise ValueError(
            f"In this model {format_items([coordinates.names[j] for j in indices if is_tied[j]])} is tied to other "
            "parameters by a joint constraint, so its prior can be discrete only if every parameter's prior is. "
            "Specify a discrete prior for each parameter, or use a continuous prior."
        )
    # Invert the joint transform by Newton's method, halving an atom's step size until its error decreases.
    scales = np.abs(coordinates.compute_jacobian(psi_estimate) @ coordinates.matrix).sum(1) + 1e-6 * abs(atoms.values)
    psi = np.tile(psi_estimate, (len(atoms.values), 1))
    step_sizes = np.ones((len(psi), 1))
    for _ in range(200):
        errors = (atoms.values - coordinates.from_psi(psi)) / scales
        error_norms = np.hypot.reduce(np.abs(errors), 1)
        if error_norms.max() < 1e-10:
            return psi
        jacobians = np.nan_to_num(coordinates.compute_jacobian(psi) / scales[..., None], posinf=0, neginf=0)
        trial_psi = psi + step_sizes * (np.linalg.pinv(jacobians) @ errors[..., None])[..., 0]
        trial_errors = (atoms.values - coordinates.from_psi(trial_psi)) / scales
        is_improved = (np.hypot.reduce(np.abs(trial_errors), 1) < error_norms)[:, None]
        psi = np.where(is_improved, trial_psi, psi)
        step_sizes = np.where(is_improved, np.minimum(2 * step_sizes, 1), step_sizes / 2)
    infeasible = dict(zip(coordinates.names, atoms.values[error_norms.argmax()].tolist()))
    raise ValueError(f"prior has mass at the values {infeasible}, which break this model's constraints. Remove them.")


def _list_joint_atoms(posterior_spec: PosteriorSpec) -> Atoms:
    """Return the Cartesian product of the atoms of the independent discrete priors."""
    state = posterior_spec.state
    priors = posterior_spec.prior.discrete
    coordinates = state.problem.coordinates
    indices = [j for prior in priors for j in prior.indices]
    psi = coordinates.to_psi(state.point)
    max_atom_count = MAX_ATOMS if len(indices) == len(psi) else MAX_CONDITIONAL_TARGETS
    jacobian = coordinates.compute_jacobian(psi) @ coordinates.matrix
    radii = 10 * np.sqrt(((jacobian @ state.sandwich.compute_theta_covariance()) * jacobian).sum(1))
    # The countable priors divide equally the factor of `max_atom_count` that the finite priors leave.
    finite_atom_count = math.prod(len(prior.values) for prior in priors if isinstance(prior, Atoms))
    countable_prior_count = sum(isinstance(prior, Countable) for prior in priors)
    max_count_per_prior = max(int((max_atom_count / finite_atom_count) ** (1 / max(countable_prior_count, 1))), 8) - 2
    factors = [
        prior
        if isinstance(prior, Atoms)
        else prior.list_atoms(coordinates, coordinates.from_psi(psi), radii, max_count_per_prior)
        for prior in priors
    ]
    shape = [len(factor.values) for factor in factors]
    if math.prod(shape) > max_atom_count:
        raise ValueError(
            f"A discrete prior is limited to {MAX_ATOMS:,} combinations of values, or {MAX_CONDITIONAL_TARGETS:,} if "
            f"some parameters are continuous; got {math.prod(shape):,}. Use fewer values, or a continuous prior."
        )
    atom_indices = np.indices(shape).reshape(len(shape), -1)
    values = np.hstack([factor.values[index] for factor, index in zip(factors, atom_indices)])
    log_masses = np.sum([factor.log_masses[index] for factor, index in zip(factors, atom_indices)], 0)
    return Atoms(sorted(indices), values[:, np.argsort(indices)], log_masses, sum(f.omitted_mass for f in factors))


def enumerate_posterior(
    posterior_spec: PosteriorSpec, method: str, draw_count: int, rng: np.random.Generator, executor: Executor
) -> EnumerationResult:
    """Return each atom's posterior mass and `draw_count` draws; `method` samples any continuous parameters."""
    conditionals = ConditionalTargets(posterior_spec)
    is_complete = not len(conditionals.continuous_axes)
    if is_complete:
        log_densities = executor.compute_values(conditionals.target.build_smooth_density(), conditionals.points)
        log_joint = conditionals.log_masses + log_densities
        problem = None
    else:
        log_joint, points_by_atom, problem = _sample_conditionals(conditionals, method, draw_count, rng, executor)
    log_integral = special.logsumexp(log_joint)
    if not np.isfinite(log_integral):
        raise ValueError("The posterior density is zero at every value of prior. Add values nearer the estimate.")
    enumeration = Enumeration(conditionals.atoms, log_joint - log_integral, conditionals.psi, is_complete)
    atom_indices = rng.choice(len(log_joint), draw_count, p=special.softmax(enumeration.log_posterior))
    points = conditionals.points[atom_indices]
    for atom_index in [] if is_complete else np.unique(atom_indices).tolist():
        indices = np.flatnonzero(atom_indices == atom_index)
        pool = points_by_atom[atom_index]
        selected = pool[rng.choice(len(pool), len(indices), replace=len(indices) > len(pool))]
        points[indices] = conditionals.embed_points(atom_index, selected)
    diagnostics = Diagnostics(
        "enumeration", _diagnose_truncation(enumeration.log_posterior, enumeration.prior) or problem
    )
    return EnumerationResult(conditionals.target.to_theta(points), diagnostics, log_integral, enumeration, atom_indices)


def _diagnose_truncation(log_posterior: Array, atoms: Atoms) -> str | None:
    """Return a message if the values omitted from `atoms` may have a posterior mass above 1e-4."""
    # The likelihood at the outermost atoms of low prior mass approximates the likelihood beyond them.
    is_outermost = ((atoms.values == atoms.values.max(0)) | (atoms.values == atoms.values.min(0))).any(1)
    is_in_tail = is_outermost & (atoms.log_masses <= np.median(atoms.log_masses[is_outermost]))
    mass = atoms.omitted_mass and atoms.omitted_mass * np.exp((log_posterior - atoms.log_masses)[is_in_tail].max())
    if mass > 1e-4:
        return f"The support of prior was truncated; the omitted values may have posterior mass {min(mass, 1):.2g}."
    return None


def _sample_conditionals(
    conditionals: ConditionalTargets, method: str, draw_count: int, rng: np.random.Generator, executor: Executor
) -> tuple[Array, dict[int, Array], str | None]:
    """Return each atom's log joint mass, its draws of the continuous parameters, and any diagnostic message."""
    atom_count = len(conditionals.points)
    targets = list(
        map(conditionals.build_target, executor.track_progress(range(atom_count), atom_count, "Enumerating"))
    )
    laplace_log_masses = [
        special.logsumexp([mode.log_mass for mode in target.modes]) if target else -np.inf for target in targets
    ]
    log_joint = (
        conditionals.log_masses + laplace_log_masses + len(conditionals.continuous_axes) / 2 * math.log(math.tau)
    )
    # A target with a defensive component has mass away from its modes, which the Laplace approximation omits.
    is_diffuse = conditionals.target.defensive_component is not None
    max_gap = np.inf if is_diffuse else MAX_LOG_MASS_GAP
    draw_fractions = np.ones(atom_count) if is_diffuse else special.softmax(log_joint)
    points_by_atom = {}
    problems = {}
    is_pending = np.array([target is not None for target in targets])
    # Exact integrals can lower the maximum, which brings more atoms within `max_gap` of it.
    while indices := np.flatnonzero(is_pending & (log_joint > log_joint.max() - max_gap)).tolist():
        is_pending[indices] = False
        for index in executor.track_progress(indices, len(indices), "Sampling"):
            target = targets[index]
            assert target is not None
            atom_draw_count = 4 * int(min(draw_count / 4 + 1, draw_count * draw_fractions[index] + 50))
            samples = draw_samples(target, method, atom_draw_count, rng, executor)
            points_by_atom[index] = samples.points
            integral = integrate_target(target, rng, executor) if samples.log_integral is None else samples
            log_joint[index] = conditionals.log_masses[index] + integral.log_integral
            problems[index] = samples.diagnostics.problem or integral.diagnostics.problem
    is_relevant = log_joint > log_joint.max() - 7
    return log_joint, points_by_atom, next((text for i, text in problems.items() if text and is_relevant[i]), None)
