"""Detection, from its behavior, of a function whose value in one row depends on the other rows."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np

from rdpd._utils.arrays import Array

SUBSET_ROW_COUNT = 64  # of the largest subset on which a function is evaluated again
RELATIVE_TOLERANCE = 1e-9


def _select_subset(row_count: int) -> Array:
    """Return irregularly spaced indices in descending order, which changes every statistic, position and neighbor."""
    return np.unique((np.linspace(0, 1, SUBSET_ROW_COUNT) ** 2 * (row_count - 1)).astype(np.intp))[::-1]


def compute_tolerance(columns: Iterable[Array]) -> float:
    """Return the absolute rounding error to allow in `columns`, whose values near 0 may come from cancellation."""
    magnitudes = np.abs(np.concatenate([[0.0], *(column[_select_subset(len(column))] for column in columns)]))
    magnitudes = magnitudes[(magnitudes > 0) & np.isfinite(magnitudes)]
    return RELATIVE_TOLERANCE * float(np.median(magnitudes)) if magnitudes.size else 0.0


def compare_numbers(left: Array, right: Array, tolerance: float) -> Array:
    """Return which values are equal up to rounding error, or are both NaN."""
    with np.errstate(all="ignore"):
        return np.isclose(left, right, RELATIVE_TOLERANCE, tolerance, equal_nan=True)


def is_row_wise(is_reproduced: Callable[[Array], bool], row_count: int, sort_keys: Iterable[Array]) -> bool:
    """Return whether a function gives each row the same value in subsets of the rows as in all `row_count` of them.

    `is_reproduced(indices)` evaluates the function on those rows alone, and compares. `sort_keys` are numeric columns,
    such as the function's inputs and output, whose extreme rows are tested too: clipping affects only those.
    """
    extreme_indices = {int(select(np.nan_to_num(keys))) for keys in sort_keys for select in (np.argmin, np.argmax)}
    # Each extreme row is doubled, since a row-wise function may squeeze a single row to a scalar.
    subsets = [_select_subset(row_count), *(np.array([index, index]) for index in sorted(extreme_indices))]
    try:
        with warnings.catch_warnings(action="ignore"):  # such as those of a variance of identical values
            return all(map(is_reproduced, subsets))
    except Exception:  # whatever a user's function raises when it lacks the other rows
        return False
