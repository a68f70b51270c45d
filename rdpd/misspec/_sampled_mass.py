"""The mass outside a ball, estimated as a fraction of posterior draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rdpd._models.iid import IID
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd.misspec._mixtures import MixtureSpace
from rdpd.misspec._outcome import (
    MAX_MEASURED_DRAWS,
    Outcome,
    OutcomeFunction,
    build_distance_function,
    summarize_distances,
)
from rdpd.misspec._parametric import ParametricSpace
from rdpd.misspec._state import ProjectionState

MIN_DRAWS_IN_BOUNDS = 20


def build_mixture_sampler(
    state: ProjectionState, space: MixtureSpace, radius: float, distance: str, options: dict[str, Any]
) -> OutcomeFunction:
    """Return a function that samples the mixture's posterior with `options` and summarizes its draws."""
    nodes, compute_distances = build_distance_function(state, distance)
    options = {"threads": 1} | options

    def sample_outcome(y: Array, rng: np.random.Generator) -> Outcome:
        draws = space.build_model(y).sample(rng=rng, **options).fitted.samples.mixtures
        log_f = space.component.build_kernel().compute_mixture_log_densities(
            nodes, *draws.select_mixtures(MAX_MEASURED_DRAWS)
        )
        return summarize_distances(compute_distances(log_f), radius)

    return sample_outcome


def build_family_sampler(
    state: ProjectionState, space: ParametricSpace, radius: float, distance: str, options: dict[str, Any]
) -> OutcomeFunction:
    """Return a function that samples the family's posterior with `options` and summarizes its draws within bounds."""
    nodes, compute_distances = build_distance_function(state, distance)
    lower_bounds, upper_bounds = np.array(list(space.bounds.values())).T
    options = {"threads": 1, "calibrate": False} | options
    if isinstance(options.get("prior"), Mapping | None):
        from scipy import stats

        uniform_priors = {
            name: stats.uniform(lower, upper - lower)
            for name, (lower, upper) in space.bounds.items()
            if np.isfinite([lower, upper]).all()
        }
        options["prior"] = uniform_priors | dict(options.get("prior") or {})

    def sample_outcome(y: Array, rng: np.random.Generator) -> Outcome:
        posterior = IID(y, space.family, space.fixed).sample(state.alpha, rng=rng, **options)
        draws = posterior.draws.reshape(-1, len(space.names))
        draws = draws[((draws >= lower_bounds) & (draws <= upper_bounds)).all(1)]
        if len(draws) < MIN_DRAWS_IN_BOUNDS:
            raise ValueError(
                f"Only {len(draws)} draws fall within the projection's bounds; at least {MIN_DRAWS_IN_BOUNDS} are "
                "required. Give a prior that lies within the bounds."
            )
        if distance == "params":
            return summarize_distances(np.abs(draws - state.params).max(1), radius)
        draws = draws[select_stratified_indices(len(draws), MAX_MEASURED_DRAWS)]
        log_f = np.array([space.compute_log_density(nodes, space.standardize_params(params)) for params in draws])
        return summarize_distances(compute_distances(log_f), radius)

    return sample_outcome
