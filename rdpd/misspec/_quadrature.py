"""Quadrature on the real line, for integrands with nondifferentiable points, jumps, poles and heavy tails.

With `scipy.integrate.cubature` a projection takes 1.8 times as long, and with `tanhsinh` 2.0 times.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre

from rdpd._utils.arrays import Array

GAUSS_RULE = legendre.leggauss(8)
_LOBATTO_NODES = np.concatenate([[-1], legendre.Legendre.basis(8).deriv().roots().real, [1]])
# The Lobatto rule has nodes at a panel's endpoints, so every jump lies between two nodes. The nodes are moved inward
# by 1e-13, to avoid a pole at an endpoint.
LOBATTO_RULE = _LOBATTO_NODES * (1 - 1e-13), 2 / (72 * legendre.Legendre.basis(8)(_LOBATTO_NODES) ** 2)
PANEL_TOLERANCE = 1e-13  # relative to the integral of the absolute value
MAX_PANELS = 20_000
MAX_DEPTH = 60  # bisections of one panel
TAIL_DOUBLING_COUNT = 40  # beyond 2**40 times the spread, rounding error dominates differences of log densities


def _map_rule_to_panels(rule: tuple[Array, Array], lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the nodes and weights of `rule` on each panel, with one row per panel."""
    half_width = (upper - lower)[:, None] / 2
    return lower[:, None] + half_width * (1 + rule[0]), half_width * rule[1]


def build_gauss_rule(edges: Array) -> tuple[Array, Array]:
    """Return the one-dimensional nodes and weights of the composite Gauss rule on the panels between `edges`."""
    nodes, weights = _map_rule_to_panels(GAUSS_RULE, edges[:-1], edges[1:])
    return nodes.ravel(), weights.ravel()


def add_tail_edges(edges: Array, center: float, spread: float, support: tuple[float, float]) -> Array:
    """Return `edges`, sorted and extended by panels that double in width toward each end of `support`."""
    offsets = spread * 2.0 ** np.arange(-1, TAIL_DOUBLING_COUNT + 1)
    edges = np.unique(np.concatenate([edges, support, center - offsets, center + offsets]))
    return edges[(edges >= max(support[0], center - offsets[-1])) & (edges <= min(support[1], center + offsets[-1]))]


# SciPy 1.18's cubature and tanhsinh are not used: both return NaN for a divergent integral, which must be infinite
# here, and on convergent integrals both typically take twice the CPU time, and up to five times.
def integrate_panels(function: Callable[[Array], Array], edges: Array) -> Array:
    """Return the integral of `function` between each pair of consecutive `edges`, by adaptive bisection."""

    def estimate_integrals(lower: Array, upper: Array) -> Array:
        nodes, weights = _map_rule_to_panels(LOBATTO_RULE, lower, upper)
        nodes = nodes.clip(np.nextafter(lower, upper)[:, None], np.nextafter(upper, lower)[:, None])
        return (function(nodes.ravel()).reshape(nodes.shape) * weights).sum(1)

    lower = edges[:-1]
    upper = edges[1:]
    panel_indices = np.arange(len(lower))  # of the original panel that contains each subpanel
    coarse = estimate_integrals(lower, upper)
    totals = np.zeros(len(lower))
    for depth in range(MAX_DEPTH + 1):
        midpoints = lower + (upper - lower) / 2
        lower = np.concatenate([lower, midpoints])
        upper = np.concatenate([midpoints, upper])
        halves = estimate_integrals(lower, upper)
        refined = halves.reshape(2, -1).sum(0)
        tolerance = PANEL_TOLERANCE * (np.abs(totals).sum() + np.abs(refined).sum()) + 1e-17
        is_active = (np.abs(refined - coarse) > tolerance) & (depth < MAX_DEPTH and len(coarse) < MAX_PANELS)
        np.add.at(totals, panel_indices[~is_active], refined[~is_active])
        if not is_active.any():
            break
        is_active = np.tile(is_active, 2)
        lower = lower[is_active]
        upper = upper[is_active]
        coarse = halves[is_active]
        panel_indices = np.tile(panel_indices, 2)[is_active]
    return totals


def extrapolate_tail(last: float, previous: float, magnitude: float) -> float:
    """Return the integral beyond the last doubling panel, assuming a power law; infinite if the tail does not decay.

    `last` and `previous` are the integrals over the last two doublings. The result is 0 if `last` is negligible
    relative to `magnitude`.
    """
    if not abs(last) > 1e-12 * magnitude or not np.isfinite(last):
        return 0.0
    return last * last / (previous - last) if abs(last) < 0.99 * abs(previous) else np.copysign(np.inf, last)
