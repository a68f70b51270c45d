"""Sums over the nonnegative integers at a cost that is independent of the mean, and spline tables of those sums."""

import numpy as np
from scipy import special

from rdpd._utils.arrays import Array

BLEND_WIDTH = 0.3  # in log y, of the transition from the sum to the integral


@np.errstate(divide="ignore")
def build_count_nodes(mean: Array, variance: Array, max_count: Array | float, node_count: int) -> tuple[Array, Array]:
    """Return nodes and log weights for summing a smooth function over 0, ..., `max_count`, with a row for each `mean`.

    Small counts are summed directly. Above them the sum equals an integral to near rounding error, which is computed on
    a grid in log y. The error is about 1e-7 for a `node_count` of 128, and below 1e-12 for 512.
    """
    mean = mean[:, None]
    variance = variance[:, None]
    max_count = np.reshape(max_count, (-1, 1))
    upper = np.minimum(mean + 9 * np.sqrt(variance) + 36 * variance / mean + 12, max_count)
    integers = np.arange(min(node_count, upper.max() + 1), dtype=np.float64) + 0 * mean
    direct_nodes = np.minimum(integers, max_count)
    direct_log_weights = np.where(integers <= max_count, 0, -np.inf)
    if upper.max() < node_count:
        return direct_nodes, direct_log_weights
    direct_count = int(0.44 * node_count)
    blend_center = np.log(direct_count) - 5.1 * BLEND_WIDTH
    relative_sd = np.sqrt(variance) / mean
    log_lower = np.maximum(np.log(mean) - 9 * relative_sd * (1 + 3 * relative_sd), blend_center - 5.1 * BLEND_WIDTH)
    step = (np.log(upper) - log_lower) / (node_count - direct_count - 1)
    log_grid = log_lower + step * np.arange(node_count - direct_count)
    nodes = np.hstack([direct_nodes[:, :direct_count], np.minimum(np.exp(log_grid), max_count)])
    signs = np.where(np.arange(node_count) < direct_count, 1, -1)
    blend_weights = special.erfc((np.log(nodes) - blend_center) / BLEND_WIDTH * signs) / 2
    log_weights = np.log(blend_weights) + np.hstack([direct_log_weights[:, :direct_count], log_grid + np.log(step)])
    is_direct = upper < node_count
    return np.where(is_direct, direct_nodes, nodes), np.where(is_direct, direct_log_weights, log_weights)


def compute_spline_coefficients(values: Array, axis: int) -> Array:
    """Return cubic B-spline coefficients for `values` on a uniform grid. `axis` loses two elements at each end."""
    values = np.moveaxis(values, axis, 0)
    differences = np.diff(values, 2, axis=0)
    return np.moveaxis(values[2:-2] - differences[1:-1] / 6 + np.diff(differences, 2, axis=0) / 36, 0, axis)


def build_spline_grid(lower: float, upper: float, knots_per_unit: int) -> Array:
    """Return the evaluation points that give spline coefficients from `lower` to at least `upper`."""
    return lower + np.arange(-2, int((upper - lower) * knots_per_unit) + 4) / knots_per_unit
