"""The samplers' view of a posterior: a density on a box, in coordinates where the main mode is near standard normal."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._kernels.densities import Affine, Box, Sum, apply_affine
from rdpd._kernels.interfaces import Density
from rdpd._kernels.newton import maximize_newton
from rdpd._priors.marginal import Prior
from rdpd._utils.arrays import Array

# In sds beyond a draw's typical distance from the mode. Under the default prior no draw reaches a more distant bound.
MAX_BOUND_DISTANCE = 8.0


class Mode(NamedTuple):
    """A local maximum of a density, with its normal approximation."""

    center: Array
    factor: Array  # the covariance is factor @ factor.T
    log_mass: float = 0.0
    is_standard: bool = False  # the center is 0 and the factor is the identity, so whitening can be skipped

    def compute_distance(self, point: Array) -> float:
        """Return the Mahalanobis distance of `point` from the center."""
        return float(np.linalg.norm(np.linalg.solve(self.factor, point - self.center)))


class DefensiveComponent(NamedTuple):
    """A diffuse proposal component that covers the posterior mass away from the modes."""

    sample: Callable[[int, np.random.Generator], Array]
    log_density: Callable[[Array], Array]


class NonsmoothDensity(Affine):
    """The density `exact`, whose pointwise Hessian is uninformative, with the curvature of `smooth_surrogate`."""

    def __init__(self, exact: Density, smooth_surrogate: Density) -> None:
        super().__init__(exact, np.zeros(exact.dimension), np.eye(exact.dimension))
        self.compute_curvature = smooth_surrogate.compute_curvature


@dataclass(frozen=True)
class Target:
    """An unnormalized log density of x between `lower` and `upper`: `likelihood` plus `log_prior_terms`."""

    likelihood: Density
    log_prior_terms: Sequence[Density]  # priors and soft constraints
    lower: Array
    upper: Array
    modes: Sequence[Mode]  # in decreasing order of mass
    tail_df: float  # degrees of freedom of a Student t proposal whose tails are heavy enough
    origin: Array
    basis_matrix: Array  # theta = origin + basis_matrix @ x
    defensive_component: DefensiveComponent | None = None
    is_continuous: bool = True
    is_smooth: bool = False  # the likelihood is differentiable everywhere, so a polynomial may approximate it
    surrogate: Density | None = None  # a cheap approximation of `likelihood`, whose error must be checked
    refine: Callable[[], "Target"] | None = None  # returns the same target with a more accurate surrogate
    weak_directions: Sequence[Array] = ()  # along which the surrogate's error is likely to be largest

    @property
    def dimension(self) -> int:
        return len(self.origin)

    @property
    def is_bounded(self) -> bool:
        return max(self.lower.tolist()) > -np.inf or min(self.upper.tolist()) < np.inf

    def contains(self, points: Array) -> Array:
        """Return whether each of `points` is within the bounds."""
        return ((points >= self.lower) & (points <= self.upper)).all(1)

    def build_smooth_density(self) -> Density:
        """Return the log density without the bounds."""
        return Sum(self.likelihood, *self.log_prior_terms) if self.log_prior_terms else self.likelihood

    def build_density(self) -> Density:
        """Return the log density, which is -inf outside the bounds."""
        density = self.build_smooth_density()
        return Sum(density, Box(self.lower, self.upper)) if self.is_bounded else density

    def to_theta(self, points: Array) -> Array:
        return apply_affine(points, self.origin, self.basis_matrix)


def attach_smooth_surrogate(
    likelihood: Likelihood, objective: Density, density_weights: Array | None = None
) -> Density:
    """Return `objective`, with the curvature of a smoothed objective if the family of `likelihood` is nonsmooth."""
    if not likelihood.family.is_nonsmooth:
        return objective
    smoothing_width = min(1.5 * math.sqrt(objective.dimension / likelihood.counts.sum()), 0.3)
    return NonsmoothDensity(objective, likelihood.build_objective(density_weights, smoothing_width=smoothing_width))


def multiply_by_prior(
    target: Target, prior: Prior, lower: Array, upper: Array, initial_points: Sequence[Array] = ()
) -> Target:
    """Multiply the unbounded `target` by `prior`, and restrict psi to lie between `lower` and `upper`.

    `initial_points` are values of theta near other modes. The coordinates change so that each bound is perpendicular
    to an axis, where every sampler can enforce it exactly.
    """
    component_targets = []
    for component_prior in prior.split_mixtures():
        with contextlib.suppress(ValueError):  # the component has no mass between `lower` and `upper`
            component_targets.append(multiply_by_prior(target, component_prior, lower, upper, initial_points))
    dimension = target.dimension
    psi = prior.coordinates.to_psi(target.origin)
    to_psi = prior.coordinates.matrix @ target.basis_matrix
    to_old = np.eye(dimension)  # old x = to_old @ new x
    if prior.specified_indices:
        lower = np.maximum(lower, prior.get_marginal_field("lower"))
        upper = np.minimum(upper, prior.get_marginal_field("upper"))
        if (lower >= upper).any():
            name = prior.coordinates.names[int(np.argmax(lower >= upper))]
            raise ValueError(f"The prior for {name!r} has no mass in the range that the data allow. Widen the prior.")
        is_bounded = np.isfinite(lower) | np.isfinite(upper)
        prior_sds = prior.get_marginal_field("spread")
        # QR replaces a Cholesky factorization, since a prior can be 1e10 times narrower than the likelihood.
        to_old = np.linalg.inv(np.linalg.qr(np.vstack([to_old, to_psi / prior_sds[:, None]]), mode="r"))
    else:
        max_distances = (MAX_BOUND_DISTANCE + dimension**0.5) * np.hypot.reduce(to_psi, 1)
        is_bounded = np.minimum(psi - lower, upper - psi) < max_distances
        if not is_bounded.any():
            return target
    # The bounded elements of psi become the first axes, and an orthonormal basis of their complement the others.
    axes = (to_psi @ to_old)[is_bounded]
    sds = np.hypot.reduce(axes, 1)
    axes /= sds[:, None]
    to_aligned = np.vstack([axes, np.linalg.qr(axes.T, mode="complete")[0].T[len(axes) :]])
    to_old = to_old @ np.linalg.inv(to_aligned)
    change_basis = partial(Affine, shift=np.zeros(dimension), matrix=to_old)
    unbounded = np.full(dimension - len(axes), np.inf)
    target = replace(
        target,
        likelihood=change_basis(target.likelihood),
        surrogate=target.surrogate and change_basis(target.surrogate),
        weak_directions=[direction @ to_old for direction in target.weak_directions],
        log_prior_terms=[change_basis(term) for term in target.log_prior_terms],
        lower=np.concatenate([(lower - psi)[is_bounded] / sds, -unbounded]),
        upper=np.concatenate([(upper - psi)[is_bounded] / sds, unbounded]),
        modes=[Mode(np.zeros(dimension), to_aligned)],
        basis_matrix=target.basis_matrix @ to_old,
    )
    if not prior.specified_indices:
        return target
    to_psi = to_psi @ to_old
    target = replace(target, log_prior_terms=[*target.log_prior_terms, Affine(prior.build_density(), psi, to_psi)])
    if component_targets:
        return replace(target, modes=_collect_modes(target, component_targets))
    prior_center = np.linalg.solve(
        to_psi, np.where(np.isfinite(prior_sds), prior.get_marginal_field("center") - psi, 0)
    )
    points = [np.linalg.solve(target.basis_matrix, theta - target.origin) for theta in initial_points]
    return replace(target, modes=find_modes(target, [np.zeros(dimension), *points], prior_center))


def _collect_modes(target: Target, component_targets: Sequence[Target]) -> list[Mode]:
    """Return the modes of nonnegligible mass of `component_targets`, in the coordinates of their sum `target`."""
    modes = []
    for component in component_targets:
        matrix = np.linalg.solve(target.basis_matrix, component.basis_matrix)
        log_jacobian = np.linalg.slogdet(matrix)[1]
        modes += [Mode(matrix @ m.center, matrix @ m.factor, m.log_mass + log_jacobian) for m in component.modes]
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - 12]


def find_modes(
    target: Target, initial_points: Sequence[Array], fallback_point: Array, tolerance: float = 1e-2
) -> list[Mode]:
    """Return the distinct modes of nonnegligible mass found from `initial_points`, in decreasing order of mass.

    `fallback_point` is also an initial point if its density is higher than that of the first one.
    """
    density = replace(target, likelihood=target.surrogate or target.likelihood).build_smooth_density()
    # A prior's density can be zero or infinite exactly on its bound.
    margin = np.minimum(1e-3, 1e-3 * (target.upper - target.lower))
    lower = target.lower + margin
    upper = target.upper - margin
    first_value, fallback_value = density.compute_values(np.clip([initial_points[0], fallback_point], lower, upper))
    modes: list[Mode] = []
    for initial_point in [*initial_points, fallback_point] if fallback_value > first_value else initial_points:
        center = maximize_newton(density.compute_curvature, initial_point, lower, upper, tolerance, 100)[0]
        if any(mode.compute_distance(center) < 1 for mode in modes):
            continue
        value, gradient, hessian = density.compute_curvature(center)
        if not np.isfinite(value + hessian.sum()):
            continue
        # At an active bound the density decays exponentially, at the rate of the gradient.
        is_active = (center <= lower) | (center >= upper)
        precision = hessian + np.diag(np.where(is_active, gradient**2, 0) + 4 / (upper - lower) ** 2)
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        eigenvalues = np.where(eigenvalues > 1e-12, eigenvalues, 1.0)
        modes.append(Mode(center, eigenvectors / np.sqrt(eigenvalues), value - 0.5 * np.log(eigenvalues).sum()))
    if not modes:
        raise ValueError("The density of prior is zero or undefined everywhere near the estimate. Check its support.")
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - 20]
