"""The summary of one posterior: its mass outside a ball around f*, and its mean distance from f*."""

from collections.abc import Callable

import numpy as np

from rdpd._utils.arrays import Array
from rdpd.misspec._state import ProjectionState, compute_weighted_l1_terms

MAX_MEASURED_DRAWS = 1000  # the maximum number of draws used when each distance requires an integral or a prediction

type Outcome = tuple[float, float]  # the log of the mass outside the ball, and the posterior mean of the distance
type OutcomeFunction = Callable[[Array, np.random.Generator], Outcome]  # of a sample y and a random generator


def summarize_distances(distances: Array, radius: float) -> Outcome:
    """Return the outcome of equally weighted draws at the given `distances` from f*."""
    fraction_outside = np.mean(distances > radius)
    return float(np.log(fraction_outside)) if fraction_outside else -np.inf, float(distances.mean())


def build_distance_function(state: ProjectionState, distance: str) -> tuple[Array, Callable[[Array], Array]]:
    """Return nodes, and a function from log f at those nodes to the `distance` of f from f*, accurate to about 1e-4."""
    base = state.truth if distance == "weighted_l1" else state.optimum
    y, weights = base.build_quadrature_rule([] if base.is_discrete else [base.compute_quantiles(np.arange(1, 64) / 64)])
    log_optimum = state.optimum.compute_log_density(y)
    if distance == "l1":
        return y, lambda log_f: -2 * np.expm1((log_f - log_optimum).clip(max=0)) @ weights
    log_weights = np.log(weights)
    return y, lambda log_f: compute_weighted_l1_terms(log_weights, log_f - log_optimum).sum(-1)
