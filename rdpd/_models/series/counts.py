"""The data of a series of counts, and the filter that keeps its outliers out of a recursion."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rdpd._estimation.scatter import compute_taper_weights
from rdpd._families.counts import Poisson
from rdpd._models.series.outlier_filter import TAPER_LIMITS, compute_robust_spread
from rdpd._models.series.recursive import RecursiveData
from rdpd._models.series.timeline import check_length, read_series
from rdpd._utils.arrays import Array
from rdpd._utils.validation import InputArray

MEDIAN_WINDOW_LENGTH = 5
AGREEMENT_LIMITS = (2.0, 3.0)  # in sds from the pilot mean; the filter's maximum shrinkage rises from 0 to 1


class SeriesPoisson(Poisson):
    unbounded_cause = "The counts are too few, or vary too little about their trend"


class CountFilter(NamedTuple):
    """The distribution under which a recursion identifies outlying counts."""

    dispersion: float = 0.0  # the variance is mean + dispersion * mean^2
    has_zero_inflation: bool = False  # whether zeros are exempt


@dataclass(frozen=True, kw_only=True)
class CountData(RecursiveData):
    pilot_factors: Array  # a robust estimate of the factor by which the covariates multiply each mean

    @cached_property
    def adjusted_counts(self) -> Array:
        """The observed counts, divided by `pilot_factors`."""
        return (self.y / self.pilot_factors)[~self.is_missing]

    @cached_property
    def level(self) -> float:
        """A robust mean of `adjusted_counts`."""
        counts = self.adjusted_counts
        return max(float(np.average(counts, weights=_compute_inlier_weights(counts))), 1 / len(counts))

    @cached_property
    def pilot_means(self) -> Array:
        """A prediction of each count without a recursion, from the median of the previous 5 observed counts."""
        counts = self.adjusted_counts
        padded = np.concatenate([np.full(MEDIAN_WINDOW_LENGTH, np.median(counts[:MEDIAN_WINDOW_LENGTH])), counts[:-1]])
        windows = np.lib.stride_tricks.sliding_window_view(padded, MEDIAN_WINDOW_LENGTH)
        means = self.y.copy()
        means[~self.is_missing] = np.sort(windows)[:, MEDIAN_WINDOW_LENGTH // 2] * self.pilot_factors[~self.is_missing]
        return means

    @cached_property
    def pilot_residuals(self) -> Array:
        """Each count's absolute distance from `pilot_means` on the Anscombe scale, where a Poisson sd is 1."""
        return 2 * np.abs(np.sqrt(self.y + 0.375) - np.sqrt(self.pilot_means + 0.375))

    def compute_pilot_scores(self, count_filter: CountFilter) -> Array:
        """Return `pilot_residuals` in sds of `count_filter`, or 0 for a count that it exempts."""
        scores = self.pilot_residuals / np.sqrt(1 + count_filter.dispersion * (self.pilot_means + 0.375))
        return np.where(self.y == 0, 0, scores) if count_filter.has_zero_inflation else scores

    def compute_max_shrinkage(self, count_filter: CountFilter | None) -> Array:
        """Return an upper bound in [0, 1] on each count's shrinkage toward its mean; 0 without a filter.

        It is 0 near the median of the previous counts, so that a level shift is not rejected indefinitely.
        """
        if count_filter is None:
            return np.zeros(self.row_count)
        return 1 - compute_taper_weights(self.compute_pilot_scores(count_filter), *AGREEMENT_LIMITS)

    @cached_property
    def _robust_presample_weights(self) -> Array:
        return self.build_backcast_weights(_compute_inlier_weights(self.adjusted_counts[: len(self.head_indices)]))

    def get_presample_weights(self, is_guarded: bool) -> Array:
        """Return the weights of the first times in the count that precedes the series."""
        return self._robust_presample_weights if is_guarded else self.build_backcast_weights(1.0)

    def compute_backcast(self, is_guarded: bool) -> float:
        weights = self.get_presample_weights(is_guarded)
        return max(float(weights @ self.y[: len(weights)]), 1 / self.row_count)


def read_counts(y: Any, missing: str = "raise") -> CountData:
    """Return the data of the counts `y`, without covariates."""
    return build_count_data(read_series(y, "y", missing=missing, has_missing_option=True), missing)


def build_count_data(series: InputArray, missing: str) -> CountData:
    """Return the data of `series`, after checking that it holds counts."""
    is_observed = ~np.isnan(series.values)
    check_length(series.take(is_observed), 8, "PoissonAR")
    counts = np.where(is_observed, series.values, 0)
    SeriesPoisson().check_support(counts, None, "y", range(len(counts)) if series.index is None else series.index)
    if not counts.any():
        raise ValueError("The counts in y are all zero, so they have no mean to model.")
    return CountData(series, covariates=np.empty((0, len(counts))), missing=missing, pilot_factors=np.ones(len(counts)))


def _compute_inlier_weights(counts: Array) -> Array:
    """Return weights that fall with each count's distance from the median, on the Anscombe scale."""
    deviations = 2 * (np.sqrt(counts + 0.375) - np.sqrt(np.median(counts) + 0.375))
    return compute_taper_weights(np.abs(deviations) / max(compute_robust_spread(deviations), 1), *TAPER_LIMITS)
