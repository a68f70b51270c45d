"""The mass outside a ball for a posterior that can be tabulated: on candidates, or on one parameter."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.coordinates import Coordinates
from rdpd._models.mixture.priors import truncate_prior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.validation import read_numbers
from rdpd.misspec import _quadrature as quadrature
from rdpd.misspec._candidates import CandidateSpace
from rdpd.misspec._distributions import compute_alpha_terms
from rdpd.misspec._outcome import Outcome, build_distance_function
from rdpd.misspec._parametric import ParametricSpace
from rdpd.misspec._state import ProjectionState

DEFAULT_PRIOR_SD = 10.0  # on an unbounded parameter, in standardized coordinates


@dataclass(frozen=True)
class PosteriorTable:
    """The terms of a posterior on finitely many members or quadrature nodes, with one array element for each."""

    compute_log_densities: Callable[[Array], Iterable[Array]]  # yields each member's log density at y
    log_prior: Array
    power_integrals: Array
    distances: Array
    radius: float
    alpha: float

    def __call__(self, y: Array, rng: np.random.Generator) -> Outcome:
        """Return the outcome for the sample `y`. Sums are on the log scale, so they do not underflow."""
        values, counts = np.unique(y, return_counts=True)
        data_terms = [counts @ compute_alpha_terms(log_f, self.alpha) for log_f in self.compute_log_densities(values)]
        log_mass = self.log_prior + data_terms - len(y) * self.power_integrals / (1 + self.alpha)
        log_normalizer = special.logsumexp(log_mass)
        if not np.isfinite(log_normalizer):
            raise ValueError("The data are impossible under every member of the model that has positive prior mass.")
        log_mass -= log_normalizer
        masses = np.exp(log_mass)
        log_mass_outside = special.logsumexp(np.where(self.distances > self.radius, log_mass, -np.inf))
        return min(float(log_mass_outside), 0.0), float(masses[masses > 0] @ self.distances[masses > 0])


def tabulate_candidates(
    state: ProjectionState, space: CandidateSpace, radius: float, distance: str, prior: Any
) -> PosteriorTable:
    """Return the table on the members of `space`, whose prior masses are `prior`, or equal if it is None."""
    members = space.members
    masses = np.ones(len(members)) if prior is None else read_numbers(prior, "prior")
    if masses.shape != (len(members),) or not ((masses >= 0).all() and 0 < masses.sum() < np.inf):
        raise ValueError(
            f"prior must give a mass of 0 or more to each of the {len(members)} candidates; got {prior!r}."
        )
    if distance == "params":
        distances = [np.abs(member.params - state.params).max() for member in members]
    else:
        compute_distance = state.compute_l1 if distance == "l1" else state.compute_weighted_l1
        distances = [compute_distance(member.distribution) for member in members]
    return PosteriorTable(
        compute_log_densities=lambda y: (member.distribution.compute_log_density(y) for member in members),
        log_prior=np.log(masses),
        power_integrals=np.array([member.distribution.compute_power_integral(state.alpha) for member in members]),
        distances=np.array(distances),
        radius=radius,
        alpha=state.alpha,
    )


def tabulate_one_parameter(
    state: ProjectionState, space: ParametricSpace, radius: float, distance: str, prior: Any
) -> PosteriorTable:
    """Return the table on quadrature nodes for the only free parameter of `space`."""
    if isinstance(prior, Mapping):
        for name in prior:
            if name not in space.names:
                raise build_unknown_name_error("parameter in the prior", name, space.names)
        prior = prior.get(space.names[0])
    y, compute_density_distance = build_distance_function(state, distance)

    def compute_distances(nodes: Array) -> Array:
        if distance == "params":
            return np.abs(space.compute_params(nodes[:, None])[:, 0] - state.params[0])
        return np.array([compute_density_distance(space.compute_log_density(y, point)) for point in nodes[:, None]])

    center = space.standardize_params(state.params)[0]
    edges = _refine_at_ball_boundary(_build_panel_edges(space, center, prior), compute_distances, radius)
    nodes, weights = quadrature.build_gauss_rule(edges)
    log_prior = _compute_log_prior(space, nodes, center, prior)
    return PosteriorTable(
        compute_log_densities=lambda y: (space.compute_log_density(y, point) for point in nodes[:, None]),
        log_prior=np.where(log_prior < np.inf, log_prior, -np.inf) + np.log(weights),
        power_integrals=np.array([space.compute_power_integral(state.alpha, point) for point in nodes[:, None]]),
        distances=compute_distances(nodes),
        radius=radius,
        alpha=state.alpha,
    )


def _build_graded_edges(centers: Any) -> Array:
    """Return each of `centers`, and points on both sides of it at distances that double from 2**-14 to 2**7."""
    offsets = 2 ** np.arange(-14.0, 8)
    return np.add.outer(centers, [0, *offsets, *-offsets]).ravel()


def _build_panel_edges(space: ParametricSpace, center: float, prior: Any) -> Array:
    """Return edges that resolve `prior`, and are graded toward `center`, where the posterior concentrates."""
    lower, upper = space.search_bounds[0]
    prior_edges = np.empty(0)
    if prior is not None:
        truncated_prior = truncate_prior(space.names[0], prior, space.bounds[space.names[0]])
        quantiles = truncated_prior.compute_quantiles(
            np.r_[0, 1e-9, 1e-5, np.linspace(0.01, 0.99, 9), 1 - 1e-5, 1 - 1e-9, 1]
        )
        prior_edges = np.sort([space.standardize_params(params)[0] for params in quantiles[:, None]])
        lower = max(lower, prior_edges[0])
        upper = min(upper, prior_edges[-1])
    edges = np.concatenate([_build_graded_edges(center), prior_edges, [lower, upper]]).clip(lower, upper)
    return np.unique(edges[np.isfinite(edges)])


def _refine_at_ball_boundary(edges: Array, compute_distances: Callable[[Array], Array], radius: float) -> Array:
    """Return `edges` with more edges graded toward the ball's boundary, where the mass outside it concentrates."""
    from scipy import optimize

    boundary_points = [
        optimize.brentq(
            lambda node: np.arctan(compute_distances(np.array([node]))[0] - radius),
            edges[index],
            edges[index + 1],
            xtol=1e-14,
        )
        for index in np.flatnonzero(np.diff(compute_distances(edges) > radius))
    ]
    return np.unique(np.concatenate([edges, _build_graded_edges(boundary_points)]).clip(edges[0], edges[-1]))


def _compute_log_prior(space: ParametricSpace, nodes: Array, center: float, prior: Any) -> Array:
    """Return the log prior density at `nodes` in standardized coordinates, up to a constant.

    If `prior` is None, it is uniform on the natural scale between finite bounds, and otherwise normal around `center`.
    """
    (parameter,) = space.free_parameters
    if prior is None and not np.isfinite(space.bounds[parameter.name]).all():
        return -(((nodes - center) / DEFAULT_PRIOR_SD) ** 2) / 2
    eta = space.compute_eta(nodes[:, None])[parameter.predictor_index]
    coordinates = Coordinates([parameter.name], np.zeros(1), np.eye(1), [parameter.transform])
    log_jacobian = np.log(np.abs(coordinates.compute_jacobian(parameter.sign * eta[:, None])[:, 0, 0]))
    return log_jacobian if prior is None else log_jacobian + prior.logpdf(parameter.from_linear_predictor(eta))
