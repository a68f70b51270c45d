"""The bias and the scale of the residuals near each row, where they are significantly larger than elsewhere.

Outliers are scattered among ordinary rows. If two thirds of the consecutive rows along a covariate have large
residuals, the cause is instead a feature that the fit has smoothed away, or a higher variance.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from rdpd._design.splines import Spline
from rdpd._utils.arrays import Array

MIN_WINDOW_SIZE = 3
MAX_MEDIAN_WINDOW_SIZE = 9
RELATIVE_BIAS_ERROR = 0.4  # a running median clips the top of a peak
MIN_SCALE_WINDOW_SIZE = 11
WINDOW_GROWTH = 1.6
MAX_WINDOW_FRACTION = 0.4  # of the rows
EXPECTED_FALSE_WINDOWS = 0.005  # of each size, if the residuals are exchangeable
MIN_GAP_SIZE = 2.5  # in scales; a smaller residual is noise
# The ratio between consecutive sorted sizes of the residuals in a feature is at most MAX_GAP_RATIO, and at most
# MAX_PLATEAU_GAP_RATIO if the sizes above the gap differ by less than MAX_PLATEAU_RATIO.
MAX_GAP_RATIO = 6.0
MAX_PLATEAU_GAP_RATIO = 2.5
MAX_PLATEAU_RATIO = 1.5
# A run of residuals whose signs are random is corrupt, and not merely noisier, if its median size is above this.
MAX_NOISY_RUN_SIZE = 20.0
MIN_SIGN_CHANGE_RATE = 0.25
MIN_SIGN_CHANGE_COUNT = 3  # a step has fewer
MEDIAN_SIZE = 0.6745  # of a standard normal variable
NOISE_FACTOR = 1.5  # equates the lower tertiles of min(|z|, |z - z'|) and |z|, for standard normal z and z'
MAX_NOISE = 3.0  # in local scales
NOISE_LIMIT = 1e5  # in common scales; the square of a larger value would cause rounding errors in a running sum
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class RowOrder(NamedTuple):
    """The distinct rows in the order of one covariate, and the sizes of the windows of consecutive rows to examine."""

    indices: Array
    positions: Array  # for every row, that of its nearest row in `indices`
    window_sizes: Sequence[int]

    @classmethod
    def from_spline(cls, spline: Spline, X: Array, y: Array, is_used: Array | bool = True) -> Self:
        """Return the order along the covariate of `spline` of the rows that are within its knots and `is_used`."""
        is_used = spline.is_within_knots(X) & is_used
        pairs = X[:, spline.column_index] + 1j * y  # complex numbers sort by x and then by y
        distinct, first_indices = np.unique(pairs[is_used], return_index=True)
        # Ties in x are interleaved, or their largest responses would be consecutive.
        permutation = np.argsort(distinct.real + 1j * (np.arange(len(distinct)) * GOLDEN_RATIO % 1), kind="stable")
        positions = np.argsort(permutation)[distinct.searchsorted(pairs).clip(max=len(distinct) - 1)]
        # A spline can't follow a feature that is much narrower than the interval between its knots.
        size = max(MIN_WINDOW_SIZE, len(distinct) / len(spline.roughness) / 4)
        window_sizes = []
        while size < MAX_WINDOW_FRACTION * len(distinct):
            window_sizes.append(int(size) | 1)
            size *= WINDOW_GROWTH
        return cls(np.flatnonzero(is_used)[first_indices[permutation]], positions, window_sizes)


class LocalMisfit(NamedTuple):
    """What each row's neighbors explain of its residual, in units of the common scale."""

    biases: Array  # the local median of the residuals where that is significant, and elsewhere 0
    scales: Array  # at least 1
    selections: list[Array]  # for each covariate and window size, the mask of the centers of the biased windows

    def compute_scale_ratios(self, residuals: Array) -> Array:
        """Return the divisor of each of `residuals` that standardizes its distance from the bias, if that is nearer."""
        sizes = np.abs(residuals)
        return np.maximum(sizes / np.maximum(np.abs(residuals - self.biases) / self.scales, 1), self.scales)


class _WindowTest:
    """A rank test for windows of high `sizes`, which therefore holds at any fraction of scattered outliers."""

    def __init__(self, sizes: Array) -> None:
        self.sizes = sizes
        self._sorted_sizes = np.sort(sizes)

    def compute_tertiles(self, window_size: int, false_count: float) -> Array:
        """Return the lower tertile of each window relative to that of all sizes, or 0 unless it is significant.

        `false_count` windows are expected to be significant by chance.
        """
        from scipy import ndimage

        count = len(self.sizes)
        rank = (window_size - 1) // 3
        level = (rank + 1) / (window_size + 1)
        max_level = special.betaincinv(rank + 1, window_size - rank, 1 - false_count / count)
        max_level = level + (max_level - level) * math.sqrt(1 - window_size / count)  # for sampling without replacement
        is_high = self.sizes > self._sorted_sizes[int(max_level * count) - 1]
        totals = np.append(0, is_high.cumsum())
        centers = np.flatnonzero(totals[window_size:] - totals[:-window_size] >= window_size - rank) + window_size // 2
        tertiles = np.zeros(count)
        if len(centers):
            typical = max(self._sorted_sizes[int(level * count)], special.ndtri(0.5 + level / 2))
            tertiles[centers] = ndimage.rank_filter(self.sizes, rank, window_size)[centers] / typical
        return tertiles


def _is_corrupt_run(residuals: Array) -> bool:
    change_count = np.count_nonzero(np.diff(residuals > 0))
    has_random_signs = change_count >= max(MIN_SIGN_CHANGE_RATE * len(residuals), MIN_SIGN_CHANGE_COUNT)
    return bool(has_random_signs and np.median(np.abs(residuals)) > MAX_NOISY_RUN_SIZE)


def _find_detached_rows(residuals: Array, is_selected: Array, window_size: int) -> Array:
    """Return which rows are above a gap in the sizes of `residuals` around a run of selected windows, or corrupt.

    A peak has intermediate residuals on its flanks. A run of error codes has none.
    """
    sizes = np.abs(residuals)
    is_detached = np.zeros(len(sizes), bool)
    # Each run extends to the nearest ordinary rows, since the selected windows may hold only the top of a peak.
    is_in_run = is_selected | (sizes > MIN_GAP_SIZE)
    runs = np.flatnonzero(np.diff(is_in_run, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in runs[np.unique(runs[:, 1].searchsorted(np.flatnonzero(is_selected), "right"))]:
        region = slice(max(start - 2 * window_size, 0), stop + 2 * window_size)
        levels = np.sort(np.append(sizes[region], 0)).clip(MIN_GAP_SIZE)
        upper_quartiles = levels[(np.arange(1, len(levels)) + 3 * len(levels)) // 4]  # of the levels above each gap
        is_plateau = upper_quartiles < MAX_PLATEAU_RATIO * levels[1:]
        is_gap = levels[1:] > np.where(is_plateau, MAX_PLATEAU_GAP_RATIO, MAX_GAP_RATIO) * levels[:-1]
        is_detached[region] |= sizes[region] > levels[:-1][is_gap].min(initial=np.inf)
        is_detached[start:stop] |= _is_corrupt_run(residuals[start:stop])
    return is_detached


def _estimate_biases(residuals: Array, is_selected: Array, window_size: int) -> Array:
    """Return the running median of the ordered `residuals` within the selected windows, and 0 outside them."""
    from scipy import ndimage

    medians = ndimage.median_filter(residuals, min(window_size, MAX_MEDIAN_WINDOW_SIZE), mode="mirror")
    return medians * ndimage.maximum_filter1d(is_selected, window_size)


def _estimate_scales(noise: Array, initial_scales: Array, window_size: int) -> Array:
    """Return the largest truncated root mean square of `noise` among the windows that contain each position.

    `initial_scales` is 0 except at the centers of the selected windows. A chance cluster of outliers raises it, but
    not the result.
    """
    from scipy import ndimage

    is_kept = noise < MAX_NOISE * ndimage.maximum_filter1d(initial_scales, window_size)
    squares = np.where(is_kept, np.minimum(noise, NOISE_LIMIT), 0) ** 2
    kept_fractions = ndimage.uniform_filter1d(is_kept, window_size, output=float)
    variances = ndimage.uniform_filter1d(squares, window_size) / np.maximum(kept_fractions, 1 / window_size)
    return np.sqrt(ndimage.maximum_filter1d(np.where(initial_scales > 0, variances, 0), window_size).clip(0))


def estimate_local_misfit(
    residuals: Array, row_orders: Sequence[RowOrder], previous: LocalMisfit | None = None
) -> LocalMisfit:
    """Return each row's bias and scale, from the significant windows that contain it.

    `residuals` are in units of a robust estimate of their common scale. The biased windows of `previous` remain so. The
    noise's scale can't exceed the one in `previous`, or outliers that enter a refit would raise it and admit others.
    """
    from scipy import ndimage

    biases = np.zeros(len(residuals))
    bias_errors = np.zeros(len(residuals))
    scales = np.ones(len(residuals))
    selections: list[Array] = []
    for order in row_orders:
        ordered = residuals[order.indices]
        size_test = _WindowTest(np.abs(ordered))
        for window_size in order.window_sizes:
            is_significant = size_test.compute_tertiles(window_size, EXPECTED_FALSE_WINDOWS) > 0
            if is_significant.any():
                ordered[_find_detached_rows(ordered, is_significant, window_size)] = 0
                size_test.sizes = np.abs(ordered)
                is_significant = size_test.compute_tertiles(window_size, EXPECTED_FALSE_WINDOWS) > 0
            is_selected = is_significant | previous.selections[len(selections)] if previous else is_significant
            selections.append(is_selected)
            if is_selected.any():
                medians = _estimate_biases(ordered, is_selected, window_size)
                candidates = medians[order.positions]
                biases = np.where(np.abs(residuals - candidates) < np.abs(residuals - biases), candidates, biases)
                nearby_biases = ndimage.maximum_filter1d(np.abs(medians), 5)[order.positions]
                bias_errors = np.maximum(bias_errors, RELATIVE_BIAS_ERROR * nearby_biases)
        # A difference cancels a smooth bias, and the minimum keeps an outlier from affecting the next row.
        noise_test = _WindowTest(NOISE_FACTOR * np.minimum(size_test.sizes, np.abs(np.diff(ordered, prepend=0))))
        for window_size in (size for size in order.window_sizes if size >= MIN_SCALE_WINDOW_SIZE):
            # By chance, a wide window's scale is only slightly high, so it needs less evidence.
            false_count = EXPECTED_FALSE_WINDOWS * min(window_size / MIN_SCALE_WINDOW_SIZE, 6) ** 3
            tertiles = noise_test.compute_tertiles(window_size, false_count)
            if tertiles.any():
                scales = np.maximum(scales, _estimate_scales(noise_test.sizes, tertiles, window_size)[order.positions])
    if previous:
        scales = np.minimum(scales, previous.scales)
    return LocalMisfit(biases, np.maximum(scales, bias_errors), selections)
