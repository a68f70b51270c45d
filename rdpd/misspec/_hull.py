"""The maximum affinity over the convex hull of a set of densities."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rdpd._models.mixture.simplex import Criterion, update_masses
from rdpd._utils.arrays import Array
from rdpd.misspec._candidates import read_distributions
from rdpd.misspec._distributions import Distribution
from rdpd.misspec._parametric import ParametricSpace
from rdpd.misspec._state import ProjectionState

type Tangent = Callable[[Array], float]  # from log(f / f*) at the nodes to the affinity's tangent term at f


def _maximize_affinity(
    weights: Array, log_ratios: Array, power: float, maximize_tangent: Callable[[Tangent, int], float] | None = None
) -> float:
    """Return an upper bound, tight to about 1e-9, on the affinity of any mixture of the tabulated densities.

    `log_ratios` holds log(f / f*) with a row per density and a column per node of the truth, whose probabilities are
    `weights`. The affinity is concave in f, so a mixture can exceed every member, and its tangent at any mixture bounds
    it. For a continuum of members, ``maximize_tangent(tangent, index)`` returns the maximum of `tangent` over all
    members, starting the search at the member in row `index`.
    """
    is_supported = np.isfinite(log_ratios).any(0)
    if not is_supported.any():
        return 0.0
    log_ratios = log_ratios[:, is_supported]
    criterion = Criterion(weights[is_supported], power)
    # The initial active set is a few members whose mixture has positive density at every node.
    active_indices = np.unique(log_ratios.argmax(0))
    masses = np.full(len(active_indices), 1 / len(active_indices))
    for _ in range(200):
        log_max = log_ratios[active_indices].max(0)
        log_f = log_max + np.log(masses @ np.exp(log_ratios[active_indices] - log_max))
        gradient = criterion.compute_gradient(log_f)
        tangents = np.exp(np.minimum(log_ratios - log_f, 600)) @ gradient
        if tangents.max() < gradient.sum() * (1 + 1e-10):
            break
        new_indices = np.setdiff1d(np.argsort(tangents)[-3:], active_indices)
        active_indices = np.concatenate([active_indices, new_indices])
        masses, gain = update_masses(
            criterion, log_ratios[active_indices], log_f, np.pad(masses, (0, len(new_indices)))
        )
        if not gain:
            break
        active_indices = active_indices[masses > 0]
        masses = masses[masses > 0]
    max_tangent = tangents.max()
    if maximize_tangent:
        for index in {int(tangents.argmax()), *active_indices[masses > 1e-3].tolist()}:
            local_max = maximize_tangent(lambda log_ratio: gradient @ np.exp(log_ratio[is_supported] - log_f), index)
            max_tangent = max(max_tangent, local_max)
    return float((1 - power) * gradient.sum() + power * max_tangent)


def _build_quadrature_rule(state: ProjectionState, densities: Sequence[Distribution]) -> tuple[Array, Array, Array]:
    """Return nodes and probabilities of the truth that resolve f* and `densities`, and log f* at the nodes."""
    breakpoints = [] if state.truth.is_discrete else [f.breakpoints for f in [state.optimum, *densities]]
    y, weights = state.truth.build_quadrature_rule(breakpoints)
    return y, weights, state.optimum.compute_log_density(y)


def _build_grid(box: Array, point_count: int) -> Array:
    """Return about `point_count` points on a regular grid over `box`, including its corners."""
    points_per_axis = max(2, round(point_count ** (1 / len(box))))
    return np.array(list(itertools.product(*(np.linspace(lower, upper, points_per_axis) for lower, upper in box))))


def maximize_affinity_over_list(state: ProjectionState, region: Any, power: float) -> float:
    """Return the maximum affinity of any mixture of the SciPy distributions in `region`."""
    densities = read_distributions(state.truth, region, "region")
    # A fixed rule cannot detect that an integral diverges, or that its mass lies in an extreme tail of the truth, so
    # each member is also integrated adaptively.
    member_max = max(state.compute_affinity(f, power) for f in densities)
    if len(densities) == 1 or member_max == np.inf:
        return member_max
    y, weights, log_optimum = _build_quadrature_rule(state, densities[:: len(densities) // 50 + 1])
    log_ratios = np.array([f.compute_log_density(y) for f in densities]) - log_optimum
    return max(member_max, _maximize_affinity(weights, log_ratios, power))


def maximize_affinity_over_box(state: ProjectionState, region: Any, power: float) -> float:
    """Return the maximum affinity of any mixture of the family's members within the parameter bounds `region`."""
    from scipy import optimize

    space = state.space
    if not isinstance(space, ParametricSpace):
        raise TypeError(f"region must be a list of frozen distributions, as the model is not a family; got {region!r}.")
    box = space.standardize_box(space.read_box(region, "region"))
    if not np.isfinite(box).all():
        raise ValueError(f"region must bound each of {space.names} on both sides, inside its range; got {region!r}.")
    corner_max = max(
        state.compute_affinity(space.build_member(corner).distribution, power)
        for corner in _build_grid(box, 2 ** len(box))
    )
    if corner_max == np.inf:
        return corner_max
    y, weights, log_optimum = _build_quadrature_rule(
        state, [space.build_member(point).distribution for point in _build_grid(box, 9)]
    )
    points = _build_grid(box, 600)

    def maximize_tangent(tangent: Tangent, index: int) -> float:
        return -optimize.minimize(
            lambda point: -tangent(space.compute_log_density(y, point) - log_optimum),
            points[index],
            bounds=box.tolist(),
        ).fun

    log_ratios = np.array([space.compute_log_density(y, point) for point in points]) - log_optimum
    return max(corner_max, _maximize_affinity(weights, log_ratios, power, maximize_tangent))
