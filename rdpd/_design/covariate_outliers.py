"""Detection of rows with an outlying covariate.

If such a row is consistent with a slope near 0, it forces the estimate there, and its residual doesn't reveal it.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning

COVARIATE_SCREENING_THRESHOLD = 20.0  # in spreads of a covariate
MIN_GAP_RATIO = 5.0  # between consecutive magnitudes; a heavy tail rarely has a ratio this large
EXTREME_COVARIATE_THRESHOLD = 1e4  # in spreads; above it, rounding error can dominate derivatives
MISSING_CODE_PATTERN = re.compile(r"-?99+(\.9+)?")


def get_max_outlier_count(row_count: int) -> int:
    """Return the maximum number of rows that may be classified as covariate outliers.

    A larger count is treated as part of the column's distribution, as when most of its values are near 0.
    """
    return 2 + row_count // 50


def compute_gap_limits(columns: Array, row_count: int) -> Array:
    """Return, for each of the standardized `columns`, the magnitude above which values are isolated, or inf."""
    limits = np.full(len(columns), np.inf)
    min_magnitude = COVARIATE_SCREENING_THRESHOLD / MIN_GAP_RATIO
    for j in np.flatnonzero(np.maximum(columns.max(1), -columns.min(1)) > COVARIATE_SCREENING_THRESHOLD):
        magnitudes = np.abs(columns[j])
        # A sparse column's spread is estimated from its nonzero values, so at most a fifth of those may be outliers.
        max_count = min(get_max_outlier_count(row_count), int(np.count_nonzero(magnitudes)) // 5)
        largest = np.append(np.sort(magnitudes[magnitudes > min_magnitude])[::-1], min_magnitude)[: max_count + 1]
        if (gap_indices := np.flatnonzero(largest[:-1] > MIN_GAP_RATIO * largest[1:])).size:
            limits[j] = MIN_GAP_RATIO * largest[gap_indices[-1] + 1]
    return limits


def find_leverage_outliers(isolated_mask: Array, y: Array) -> Array:
    """Return which rows are in `isolated_mask` and have a response within the range of the other rows.

    An isolated row outside that range is either a response outlier or evidence of a trend.
    """
    other_responses = y[~isolated_mask]
    return isolated_mask & (y >= other_responses.min(initial=np.inf)) & (y <= other_responses.max(initial=-np.inf))


def diagnose_missing_codes(X: Array, names: Sequence[str]) -> Iterator[DataWarning]:
    """Yield a warning for each isolated value such as 999 that occurs in too many rows of `X` to be screened out."""
    for column, name in zip(X.T, names):
        for value in {column.min(), column.max()}:
            code_count = np.count_nonzero(column == value) if MISSING_CODE_PATTERN.fullmatch(f"{value:.12g}") else 0
            if get_max_outlier_count(len(X)) < code_count < len(X) / 2:
                low, high = np.quantile(column[column != value], [0, 1])
                if min(abs(value - low), abs(value - high)) > MIN_GAP_RATIO * (high - low) > 0:
                    yield DataWarning(
                        f"{name!r} is {value:.12g} in {code_count} rows, and otherwise {low:.3g} to {high:.3g}. Those "
                        'rows determine its slope. If that is a code for missing values, use NaN and missing="drop".'
                    )
