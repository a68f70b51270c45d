"""The density of the residuals at the fitted quantile, which determines that quantile's variance."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from rdpd._utils.arrays import Array, select_stratified_indices

ZERO_TOLERANCE = 1e-7  # a smaller residual, in units of the residuals' spread, counts as 0
MAX_SORTED_COUNT = 20_000
BANDWIDTH_FACTOR = 1.1  # Hall and Sheather's bandwidth is for a uniform kernel; set by simulation for Epanechnikov's


def compute_weighted_quantiles(values: Array, weights: Array, levels: Array | list[float]) -> Array:
    """Return the quantiles of `values` repeated `weights` times, from at most `MAX_SORTED_COUNT` of them."""
    if len(values) > MAX_SORTED_COUNT:
        indices = select_stratified_indices(len(values), MAX_SORTED_COUNT)
        if weights[indices].any():
            return compute_weighted_quantiles(values[indices], weights[indices], levels)
    probabilities = np.minimum(np.maximum(levels, 1e-12), 1) * (1 - 1e-12)
    has_max_weight = weights == weights.max()
    if np.count_nonzero(has_max_weight) != np.count_nonzero(weights):
        return np.quantile(values, probabilities, weights=weights, method="inverted_cdf")
    # Equal weights need no argsort, and this path is in every unweighted fit.
    ordered = np.sort(values[has_max_weight])
    return ordered[(probabilities * len(ordered)).astype(np.intp)]


class LocalDensity(NamedTuple):
    pooled: float
    by_row: Array  # a kernel estimate from each row alone; very noisy, but unbiased
    window_fraction: float  # of the rows, that the kernel in effect averages over
    has_ties: bool  # many more residuals are 0 than the coefficients account for


def estimate_local_density(
    residuals: Array,
    weights: Array,
    tau: float,
    effective_df: float,
    rounding_step: float,
    is_smooth: bool,
    tolerance: float = ZERO_TOLERANCE,
) -> LocalDensity:
    """Return the density at 0 of `residuals`, whose spread is about 1, from a fit with `effective_df` coefficients.

    A rounded response can't show a density above 1 / `rounding_step`, however closely a fit follows its plateaus.
    """
    total = float(weights.sum())
    is_zero = np.abs(residuals) < tolerance
    zero_count = float(weights @ is_zero)
    has_ties = zero_count - effective_df > max(2 * effective_df, 0.5 * math.sqrt(total * tau * (1 - tau)))
    # A fit interpolates as many rows as it has coefficients, whatever the density there. Their errors were near 0, so
    # excluding them widens intervals as much as including them narrows them: they count half.
    # Under a smooth fit they don't count, since a higher density raises `effective_df`, which interpolates more rows.
    # A row may have duplicates, so only the excess over 3 rows for each coefficient is taken for true ties.
    interpolated_count = 3 * effective_df if is_smooth else effective_df / 2
    retention = np.where(is_zero, max(1 - interpolated_count / (zero_count + 1e-300), 0), 1.0)
    retained_count = float(weights @ retention)
    if retained_count < 1 or zero_count > total - 1e-9:
        return LocalDensity(1.0, np.ones(len(residuals)), 1.0, True)
    # Hall and Sheather's (1988) bandwidth, in probability.
    z = float(special.ndtri(tau))
    bandwidth = (1.96**2 * 1.5 * math.exp(-z * z) / (2 * math.pi) / (2 * z * z + 1) / retained_count) ** (1 / 3)
    bandwidth = max(min(BANDWIDTH_FACTOR * bandwidth, 0.8 * min(tau, 1 - tau)), 2 / retained_count)
    levels = [(tau - bandwidth) * retained_count / total, 1 - (1 - tau - bandwidth) * retained_count / total]
    widths = np.maximum(compute_weighted_quantiles(residuals, weights, levels) * [-1, 1], 0).tolist()
    if has_ties or sum(widths) < tolerance:
        widths = np.maximum(widths, np.abs(residuals[~is_zero & (weights > 0)]).min()).tolist()
    # Epanechnikov's kernel, with a width for each side: one width would average a long tail with the denser side.
    lower_width, upper_width = (max(width, sum(widths) / 20, 0.75 * rounding_step) for width in widths)
    by_row = retention * (1 - np.square(residuals / np.where(residuals < 0, lower_width, upper_width) / 1.001)).clip(0)
    by_row *= 1.5 / (lower_width + upper_width)
    # With too few rows in the tail, the quantile lies beyond the data, where the density is lower than among them.
    tail_factor = min(1, max(total * min(tau, 1 - tau) / max(effective_df, 2), 1e-3) ** 0.5)
    pooled = float(weights @ by_row) / retained_count * tail_factor
    return LocalDensity(pooled, by_row * (total / retained_count), min(bandwidth * 5 / 3, 1.0), has_ties)
