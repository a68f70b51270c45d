"""Robust spreads and scores of a series' residuals, and the drift of that spread over time."""

import math

import numpy as np

from rdpd._estimation.scatter import symmetrize_columns
from rdpd._utils.arrays import Array, select_stratified_indices

MAX_SAMPLE_SIZE = 2000
MIN_BLOCK_LENGTH = 20
MAX_BLOCK_COUNT = 6
WINSORIZING_LIMIT = 3.0  # in robust sds
MIN_LOG_SCALE_RANGE = 0.2  # a smaller drift changes the coverage of a 90% interval by under 4%
# The evidence, in standard errors, for a drift in the scale. Seasonal series are often multiplicative, so need less.
MIN_DRIFT_SCORE = 4.0
MIN_SEASONAL_DRIFT_SCORE = 1.5
MAX_SLOPE_SCORE = 3.0  # in standard errors, by which an extrapolated slope may exceed that of the outermost blocks


def compute_robust_spread(deviations: Array) -> float:
    """Return the median magnitude of the nonzero `deviations`, scaled to be a normal distribution's sd."""
    magnitudes = np.abs(deviations[select_stratified_indices(len(deviations), MAX_SAMPLE_SIZE)])
    magnitudes = magnitudes[magnitudes > 0]
    return 1.4826 * float(np.median(magnitudes)) if len(magnitudes) else 1.0


def compute_robust_scores(values: Array) -> Array:
    """Return each value's distance from the median in robust sds, after skew is removed."""
    values = symmetrize_columns(values.clip(-1e150, 1e150)[:, None])[:, 0]
    deviations = values - np.median(values[select_stratified_indices(len(values), MAX_SAMPLE_SIZE)])
    return np.abs(deviations) / compute_robust_spread(deviations)


def _compute_log_spread(deviations: Array) -> float:
    """Return the log of a winsorized root mean square of `deviations`, which is more efficient than their median."""
    spread = compute_robust_spread(deviations)
    scores = np.abs(deviations) / spread
    squares = scores[scores < 2 * WINSORIZING_LIMIT].clip(max=WINSORIZING_LIMIT) ** 2
    return math.log(spread) + math.log(squares.mean() or 1) / 2


def estimate_scale_drift(residuals: Array, is_valid: Array, is_seasonal: bool) -> Array | None:
    """Return each row's log scale less the mean, from the `residuals` that `is_valid` selects.

    Return None unless the rank correlation of their magnitudes with time is significant.
    """
    times = np.flatnonzero(is_valid)
    times = times[select_stratified_indices(len(times), MAX_SAMPLE_SIZE)]
    if len(times) < 2 * MIN_BLOCK_LENGTH:
        return None
    magnitudes = np.abs(residuals[times])
    ranks = np.sort(magnitudes).searchsorted(magnitudes) / len(times)
    score = 12 * (ranks @ np.linspace(-0.5, 0.5, len(times))) / math.sqrt(len(times))
    if not abs(score) > (MIN_SEASONAL_DRIFT_SCORE if is_seasonal else MIN_DRIFT_SCORE):
        return None
    blocks = np.array_split(times, min(len(times) // MIN_BLOCK_LENGTH, MAX_BLOCK_COUNT))
    knots = np.array([block.mean() for block in blocks])
    log_spreads = np.array([_compute_log_spread(residuals[block]) for block in blocks])
    if np.ptp(log_spreads) < MIN_LOG_SCALE_RANGE:
        return None
    # The log scale is linear between the blocks' centers, and continues beyond them at its mean slope, unless the
    # outermost two blocks contradict that, as they do after a step.
    slope = np.polyfit(knots, log_spreads, 1)[0]
    excess_changes = np.sign(slope) * (slope * np.diff(knots) - np.diff(log_spreads))[[0, -1]]
    first_slope, last_slope = np.where(excess_changes * math.sqrt(len(blocks[-1])) > MAX_SLOPE_SCORE, 0, slope)
    all_times = np.arange(len(residuals)).clip(times[0], times[-1])
    log_scales = np.interp(all_times, knots, log_spreads)
    log_scales += first_slope * (all_times - knots[0]).clip(max=0) + last_slope * (all_times - knots[-1]).clip(min=0)
    return log_scales - log_scales[times].mean()
