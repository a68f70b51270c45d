"""Robust detection and decomposition of a seasonal pattern, without a fitted model. Missing values are NaN."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rdpd._models.series.robust_scores import compute_robust_scores, compute_robust_spread, estimate_scale_drift
from rdpd._utils.arrays import Array

MIN_PERIOD = 3
MIN_CYCLE_COUNT = 3
MAX_SEARCH_LENGTH = 5000  # values, or 20 cycles if that is more
CLIPPING_LIMIT = 4.0  # in robust sds
MIN_PHASE_SCORE = 4.5  # in standard errors of a phase's median
MIN_RECENT_PHASE_SCORE = 7.0  # the same for a pattern that only the last cycles show
MIN_LEVEL_WINDOW_LENGTH = 7
WINDOW_CYCLE_COUNT = 5
MIN_SHIFT_SCORE = 4.0  # in robust sds of the seasonal differences


class Decomposition(NamedTuple):
    """Three arrays whose sum is the series."""

    level: Array
    pattern: Array
    residuals: Array


def _compute_nan_medians(values: Array) -> Array:
    """Return the medians along the first axis of the `values` that are not NaN; 0 where there are none."""
    ordered = np.sort(values, 0)
    counts = np.count_nonzero(~np.isnan(values), 0)[None]
    middle_values = np.take_along_axis(ordered, np.concatenate([(counts - 1) // 2, counts // 2]), 0)
    return np.nan_to_num(middle_values.mean(0))


def _split_cycles(values: Array, period: int) -> Array:
    """Return `values` shaped (cycles, `period`), padded with NaN."""
    return np.append(values, np.full(-len(values) % period, np.nan)).reshape(-1, period)


def _compute_level(values: Array, period: int) -> Array:
    """Return the running median of the observed `values` over at least one cycle."""
    from scipy import ndimage

    window_length = max(period | 1, MIN_LEVEL_WINDOW_LENGTH)
    times = np.flatnonzero(~np.isnan(values))
    return np.interp(np.arange(len(values)), times, ndimage.median_filter(values[times], window_length, mode="mirror"))


def _compute_phase_offsets(cycles: Array, min_score: float = MIN_PHASE_SCORE) -> Array:
    """Return each phase's median in `cycles` if it differs significantly from 0, and otherwise 0."""
    medians = _compute_nan_medians(cycles)
    counts = np.count_nonzero(~np.isnan(cycles), 0)
    standard_errors = 1.25 * compute_robust_spread((cycles - medians).ravel()) / np.sqrt(counts.clip(1))
    return np.where((np.abs(medians) > min_score * standard_errors) & (counts >= MIN_CYCLE_COUNT), medians, 0)


def standardize_phases(residuals: Array, period: int) -> Array:
    """Return `residuals` without the bias, and the excess spread, of any phase in which that is significant."""
    cycles = _split_cycles(residuals, period)
    cycles = cycles - _compute_phase_offsets(cycles)
    counts = np.count_nonzero(~np.isnan(cycles), 0)
    ratios = 1.4826 * _compute_nan_medians(np.abs(cycles)) / compute_robust_spread(cycles.ravel())
    is_significant = (ratios > 1 + MIN_PHASE_SCORE / np.sqrt(counts.clip(1))) & (counts >= MIN_CYCLE_COUNT)
    return (cycles / np.where(is_significant, ratios, 1)).ravel()[: len(residuals)]


def _score_period(deviations: Array, period: int) -> float:
    """Return the penalized gain from a mean for every phase, or for one, of the standardized `deviations`."""
    gains = np.bincount(np.arange(len(deviations)) % period, deviations) ** 2 * period / len(deviations)
    return float(max(gains.sum() - 2 * (period - 1), gains.max() - 4 * np.log(period)))


def find_period(values: Array, lag_orders: Sequence[int]) -> int | None:
    """Return the one of `lag_orders` at which `values` have a seasonal pattern, or None."""
    periods = [lag for lag in lag_orders if MIN_PERIOD <= lag <= len(values) / MIN_CYCLE_COUNT]
    if not periods:
        return None
    is_observed = ~np.isnan(values)
    values = values[: np.flatnonzero(is_observed)[-1] + 1][-max(MAX_SEARCH_LENGTH, 20 * periods[-1]) :]
    deviations = np.nan_to_num(values - _compute_level(values, periods[-1]))
    log_scales = estimate_scale_drift(deviations, deviations != 0, is_seasonal=False)
    scales = 1.0 if log_scales is None else np.exp(log_scales)
    deviations /= scales
    # Clipping at the size of the rarest possible peak keeps larger outliers from hiding it.
    peak_size = np.quantile(np.abs(deviations), 1 - 1 / periods[-1], method="higher")
    if not (limit := min(CLIPPING_LIMIT * compute_robust_spread(deviations), peak_size)):
        return None
    deviations = deviations.clip(-limit, limit) / limit
    deviations = (deviations - deviations.mean()) / (deviations.std() or 1)
    gain, period = max((_score_period(deviations, period), period) for period in periods)
    if gain <= 0:
        return None
    cycles = _split_cycles((values - _compute_level(values, period)) / scales, period)
    recent_offsets = _compute_phase_offsets(cycles[-WINDOW_CYCLE_COUNT - 1 :], MIN_RECENT_PHASE_SCORE)
    return period if _compute_phase_offsets(cycles).any() or recent_offsets.any() else None


def decompose_series(values: Array, period: int) -> Decomposition:
    """Split `values` by running medians: over one cycle for the level, and over nearby cycles for each phase."""
    # The level is estimated again without the pattern, whose peaks would use up the median's resistance to outliers.
    typical_pattern = _compute_nan_medians(_split_cycles(values - _compute_level(values, period), period))
    level = _compute_level(values - np.resize(typical_pattern, len(values)), period)
    deviations = values - level
    cycles = _split_cycles(deviations, period)
    window_length = min(WINDOW_CYCLE_COUNT, len(cycles))
    starts = (np.arange(len(cycles)) - window_length // 2).clip(0, len(cycles) - window_length)
    pattern = _compute_nan_medians(cycles[starts + np.arange(window_length)[:, None]]).ravel()[: len(values)]
    return Decomposition(level, pattern, deviations - pattern)


def score_against_pattern(values: Array, period: int) -> tuple[Array, Array]:
    """Return the level plus the pattern of `values`, and each one's distance from that in robust sds; 0 if missing."""
    level, pattern, residuals = decompose_series(values, period)
    is_observed = ~np.isnan(values)
    if (log_scales := estimate_scale_drift(residuals, is_observed, is_seasonal=True)) is not None:
        residuals *= np.exp(-log_scales)
    scores = np.zeros(len(values))
    scores[is_observed] = compute_robust_scores(standardize_phases(residuals, period)[is_observed])
    return level + pattern, scores


def compute_level_shifts(cleaned: Array, period: int) -> Array:
    """Return each outlying seasonal difference of `cleaned` (without NaN) less the median one; 0 at other times."""
    differences = cleaned[period:] - cleaned[:-period]
    is_shifted = compute_robust_scores(differences) > MIN_SHIFT_SCORE
    return np.append(np.zeros(period), np.where(is_shifted, differences - np.median(differences), 0))
