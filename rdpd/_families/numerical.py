"""Sums and integrals over any scipy.stats distribution in standard form, with location 0 and scale 1.

scipy.integrate is not used, for three reasons. Fits need the nodes themselves, for moments, modes and quartiles. For
one integral, `tanhsinh` takes 5 to 20 times as long and `nsum` 2 to 200 times, and a fit needs one at every value of
the shapes. And `tanhsinh` returns a finite value for a divergent integral and has a relative error of 1e-3 at a strong
pole, while `nsum` misses the mass of a count distribution with a large mean.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from rdpd._utils.arrays import Array

MAX_TERMS = 1 << 22

# The nodes, their log density and their log weights.
QuadratureRule = tuple[Array, Array, Array]


def get_shape_names(dist: Any) -> list[str]:
    """Return the names of the shape parameters of `dist`, in SciPy's order."""
    return (dist.shapes or "").replace(",", " ").split()


def _build_interval_rule(
    dist: Any, shapes: Sequence[float], lower: float, upper: float, nodes_per_unit: int
) -> QuadratureRule:
    """Return a double exponential rule on the interval from `lower` to `upper`, at least one of which is finite."""
    steps = np.arange(-6.5 * nodes_per_unit, 6.5 * nodes_per_unit + 1) / nodes_per_unit
    center = 0.0
    width = 1.0
    for _ in range(4):
        u = center + width * np.sinh(steps)
        if np.isfinite(upper - lower):
            nodes = lower + (upper - lower) * special.expit(u)
            log_jacobian = np.log(upper - lower) + special.log_expit(u) + special.log_expit(-u)
        else:
            nodes = lower + np.exp(u) if np.isfinite(lower) else upper - np.exp(u)
            log_jacobian = u
        log_weights = log_jacobian + np.log(width * np.cosh(steps) / nodes_per_unit)
        log_density = dist.logpdf(nodes, *shapes)
        log_density[~np.isfinite(log_density) | (nodes <= lower) | (nodes >= upper)] = -np.inf
        mass = np.exp(log_density + log_weights)
        # Recenter and narrow the rule until no node has more than 1.5 / nodes_per_unit of the mass.
        if not mass.max() > 1.5 / nodes_per_unit * mass.sum():
            break
        center = u[mass.argmax()]
        width = width * np.cosh(steps[mass.argmax()]) / 8
    return nodes, log_density, log_weights


def _build_rules(dist: Any, shapes: Sequence[float], nodes_per_unit: int) -> list[QuadratureRule]:
    """Return quadrature rules that together cover the support of `dist`."""
    lower, upper = dist.support(*shapes)
    if hasattr(dist, "logpdf"):
        # If a standard distribution has a nondifferentiable point or a pole, it is at 0.
        points = np.unique([0.0, *(dist.compute_breakpoints(*shapes) if hasattr(dist, "compute_breakpoints") else ())])
        breakpoints = [lower, *points[(lower < points) & (points < upper)], upper]
        return [_build_interval_rule(dist, shapes, *pair, nodes_per_unit) for pair in itertools.pairwise(breakpoints)]
    radius = 64
    while True:
        nodes = np.arange(max(lower, -radius), min(upper, max(lower, 0) + radius) + 1, dtype=np.float64)
        log_density = dist.logpmf(nodes, *shapes)
        mass = np.exp(log_density)
        has_negligible_tail = mass.sum() > 0.9 and mass[-1] < 1e-3 / nodes_per_unit**5
        if radius >= MAX_TERMS or not mass.sum() < 1 - 1e-13 or has_negligible_tail:
            return [(nodes, log_density, np.zeros_like(nodes))]
        radius *= 4


def build_standard_nodes(dist: Any, shapes: Sequence[float]) -> QuadratureRule:
    """Return a rule for the whole support of `dist`, without the nodes whose density underflows."""
    nodes, log_density, log_weights = map(np.concatenate, zip(*_build_rules(dist, shapes, 16)))
    return nodes[log_density > -700], log_density[log_density > -700], log_weights[log_density > -700]


def compute_standard_integral(
    dist: Any, shapes: Sequence[float], alpha: float, is_logarithmic: bool = False, nodes_per_unit: int = 16
) -> float:
    """Return the integral of f^(1 + alpha): inf if it diverges, and NaN for invalid `shapes`.

    f is the density of log x if `is_logarithmic` is true, and otherwise that of x.
    """
    if np.isnan(dist.support(*shapes)[0]):
        return np.nan
    total = 0.0
    for nodes, log_density, log_weights in _build_rules(dist, shapes, nodes_per_unit):
        log_terms = (1 + alpha) * log_density + log_weights + (alpha * np.log(nodes) if is_logarithmic else 0)
        log_terms = log_terms[np.isfinite(log_terms)]
        if hasattr(dist, "logpdf") and len(log_terms) > 4 * nodes_per_unit:
            # Terms that still increase toward an endpoint of the support mean that the integral diverges there.
            for terms_from_endpoint in log_terms, log_terms[::-1]:
                if terms_from_endpoint[0] >= max(terms_from_endpoint[nodes_per_unit // 2], log_terms.max() - 3):
                    return np.inf
        total += np.exp(log_terms).sum()
    return total
