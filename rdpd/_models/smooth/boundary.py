"""Outliers at the ends of a covariate, which have no rows beyond them to keep a spline from interpolating them."""

import math
import statistics

import numpy as np

from rdpd._estimation.local_misfit import MEDIAN_SIZE, RowOrder
from rdpd._utils.arrays import Array, select_stratified_indices

MAX_BOUNDARY_ROW_COUNT = 30  # at each end
MAX_BOUNDARY_FRACTION = 0.125
MIN_ROW_COUNT = 16
MAX_INTERIOR_ROW_COUNT = 2000
LOCAL_ROW_COUNT = 5
MAX_NOISE_SCORE = 5.0
MAX_GROWTH_RATIO = 10.0  # of a step to the previous row's excess over the interior's range; more across a gap in x


def find_boundary_outliers(order: RowOrder, x: Array, partial_residuals: Array, y: Array) -> Array:
    """Return which rows near an end of `x` differ from the preceding rows by more than the curve explains.

    `partial_residuals` are the responses `y` minus the model's other terms.
    """
    row_count = len(order.indices)
    is_outlier = np.zeros(row_count, bool)
    if row_count < MIN_ROW_COUNT:
        return is_outlier[order.positions]
    boundary_count = min(int(MAX_BOUNDARY_FRACTION * row_count), MAX_BOUNDARY_ROW_COUNT)
    ordered_x = x[order.indices]
    values = partial_residuals[order.indices]
    noise_sd = float(np.median(np.abs(np.diff(values)))) / MEDIAN_SIZE / math.sqrt(2)
    if noise_sd > 0:
        sample = select_stratified_indices(row_count, MAX_INTERIOR_ROW_COUNT)
        thirds = [sample[: len(sample) // 3], sample[-len(sample) // 3 :]]
        run, rise = np.diff([np.median([ordered_x[third], values[third]], axis=1) for third in thirds], axis=0)[0]
        # A linear trend would hide an outlier, but removing one can turn a flat tail into a steep one.
        for slope in (0, rise / run if run else 0):
            detrended = values - slope * ordered_x
            interior_range = _estimate_curve_range(detrended[boundary_count:-boundary_count])
            for direction in (slice(None), slice(None, None, -1)):
                end = np.arange(row_count)[direction][-boundary_count - LOCAL_ROW_COUNT :]
                is_supported = _find_supported_values(detrended[end], y[order.indices[end]], noise_sd)
                is_outlier[end] |= _find_detached_values(
                    ordered_x[end], detrended[end], is_supported, interior_range, noise_sd
                )
    indices = order.indices[order.positions]
    return np.asarray(is_outlier[order.positions] & (x == x[indices]) & (y == y[indices]))


def _estimate_curve_range(values: Array) -> tuple[float, float]:
    """Return the range of the running median of `values`, without its extremes, which may be clusters of outliers."""
    from scipy import ndimage

    medians = np.sort(ndimage.median_filter(values, 2 * LOCAL_ROW_COUNT - 1, mode="mirror"))
    return float(medians[len(medians) // 50]), float(medians[-1 - len(medians) // 50])


def _find_detached_values(
    x: Array, values: Array, is_supported: Array, interior_range: tuple[float, float], noise_sd: float
) -> Array:
    """Return which `values`, ordered outward, differ too much from the preceding accepted values.

    A step can be as large as the curve's range plus noise and the local trend, or larger where the curve diverges.
    """
    low, high = interior_range
    is_detached = np.zeros(len(values), bool)
    accepted = list(range(LOCAL_ROW_COUNT))
    tolerance = high - low + MAX_NOISE_SCORE * noise_sd
    for index in range(LOCAL_ROW_COUNT, len(values)):
        previous = accepted[-1]
        if not is_supported[index] and abs(values[index] - values[previous]) > tolerance:
            recent = accepted[-LOCAL_ROW_COUNT:]
            level = statistics.median(values[recent])
            gap_ratio = (x[index] - x[previous]) / (x[previous] - x[recent[0]] or math.inf)
            trend_error = np.ptp(values[recent]) * gap_ratio
            # Before the last row, a diverging curve is monotone, so that its values are supported.
            growth_ratio = MAX_GROWTH_RATIO * (max(gap_ratio, 1) ** 2 if x[index] == x[-1] else 1)
            lower = min(level, values[previous]) - growth_ratio * max(low - tolerance / 2 - values[previous], 0)
            upper = max(level, values[previous]) + growth_ratio * max(values[previous] - high - tolerance / 2, 0)
            is_detached[index] = max(lower - values[index], values[index] - upper) > tolerance + trend_error
        if not is_detached[index]:
            accepted.append(index)
    return is_detached


def _find_supported_values(values: Array, y: Array, noise_sd: float) -> Array:
    """Return which `values` lie between the adjacent ones, or near one as after a step.

    An adjacent row with the same `y` doesn't count, since both may hold an error code.
    """
    steps = np.diff(values) * (y[1:] != y[:-1])
    distances = np.abs(values[1:] - np.median(values[:LOCAL_ROW_COUNT]))
    is_near = (np.abs(steps) < np.maximum(MAX_NOISE_SCORE * noise_sd, distances / 2)) & (y[1:] != y[:-1])
    is_supported = np.append(is_near, False) | np.append(False, is_near)
    is_supported[1:-1] |= np.sign(steps[1:]) * np.sign(steps[:-1]) > 0
    return is_supported
