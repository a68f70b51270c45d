"""Natural cubic splines, as a straight line plus curves whose roughness is a weighted sum of squared coefficients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rdpd._design.covariate_outliers import MIN_GAP_RATIO
from rdpd._design.dense import MAX_COLUMNS
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.exceptions import build_unknown_name_error

MAX_KNOTS = 300
MAX_DEDUPLICATED_ROWS = 20_000
MIN_KNOT_SPACING = 1e-7  # interquartile ranges; with less, the roughness is lost to rounding
MAX_KNOT_DISTANCE = 30.0  # interquartile ranges from the median; values beyond it lie where the curve is linear
MAX_TAIL_KNOT_DISTANCE = 1000.0  # replaces MAX_KNOT_DISTANCE in a heavy tail without gaps


def _find_max_knot_distance(x: Array) -> float:
    """Return the magnitude from which the standardized values `x` are too isolated for knots."""
    magnitudes = np.sort(np.abs(x[np.abs(x) > MAX_KNOT_DISTANCE / MIN_GAP_RATIO]))
    previous = np.append(0, magnitudes[:-1])
    is_isolated = (magnitudes >= MAX_KNOT_DISTANCE) & (magnitudes / MIN_GAP_RATIO > previous)
    return float(magnitudes[is_isolated].min(initial=MAX_TAIL_KNOT_DISTANCE))


@dataclass(frozen=True)
class Spline:
    """A basis of curves that are orthonormal over the data, orthogonal to lines, and ordered from the smoothest."""

    column_index: int
    center: float
    unit: float
    curves: Any  # a vector-valued `scipy.interpolate.PPoly` of (x - center) / unit, whose breakpoints are the knots
    roughness: Array  # the square root of each curve's integrated squared second derivative, relative to the first's
    sample: Array  # the standardized values over which the curves are orthonormal

    @classmethod
    def from_values(cls, column_index: int, distinct_values: Array, max_knot_count: int) -> Self:
        """Return the basis whose knots are at quantiles of the sorted `distinct_values`."""
        low, center, high = distinct_values[np.array([1, 2, 3]) * len(distinct_values) // 4]
        x = (distinct_values - center) / (high - low)
        x = x[np.abs(x) < _find_max_knot_distance(x)]
        knots = x[np.rint(np.linspace(0, len(x) - 1, max_knot_count)).astype(np.intp)]
        sample = x[select_stratified_indices(len(x), 2000)]
        return cls._from_knots(column_index, float(center), float(high - low), knots, sample)

    @classmethod
    def _from_knots(cls, column_index: int, center: float, unit: float, knots: Array, sample: Array) -> Self:
        from scipy.interpolate import CubicSpline, PPoly

        first, last = knots[[0, -1]]
        knots = knots[np.diff(knots, prepend=-np.inf) > MIN_KNOT_SPACING]
        if len(knots) < 3:
            knots = np.linspace(first, last, 3)
        cardinal = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
        columns = cardinal(np.union1d(sample, knots))
        whitening = np.linalg.inv(np.linalg.qr(columns / math.sqrt(len(columns)), mode="r"))
        widths = np.diff(knots)
        differences = np.diff(np.diff(np.eye(len(knots)), axis=0) / widths[:, None], axis=0)
        gram = np.diag((widths[1:] + widths[:-1]) / 3) + np.diag(widths[1:-1] / 6, 1) + np.diag(widths[1:-1] / 6, -1)
        # The SVD of the penalty's square root keeps twice the range that the penalty's own eigenvalues would.
        penalty_factor = np.linalg.solve(np.linalg.cholesky(gram), differences)
        _, roughness, axes = np.linalg.svd(penalty_factor @ whitening, full_matrices=False)
        knot_values = whitening @ axes[::-1].T
        curves = PPoly(cardinal.c @ (knot_values * np.where(knot_values[-1] < 0, -1, 1)), knots)
        relative_roughness = np.minimum(roughness[::-1] / roughness[-1], 1e6)
        return cls(column_index, center, unit, curves, relative_roughness, sample)

    def standardize(self, X: Array) -> Array:
        """Return the spline's column of `X` in the units of the knots."""
        return (X[:, self.column_index] - self.center) / self.unit

    def is_within_knots(self, X: Array) -> Array:
        """Return which rows of `X` lie between the outer knots."""
        x = self.standardize(X)
        return np.asarray((self.curves.x[0] - MIN_KNOT_SPACING <= x) & (x <= self.curves.x[-1] + MIN_KNOT_SPACING))

    def insert_knots(self, knots: Array) -> Self:
        """Return the basis with the additional `knots`, which are standardized."""
        if not len(knots):
            return self
        return self._from_knots(
            self.column_index, self.center, self.unit, np.union1d(self.curves.x, knots), self.sample
        )

    def evaluate(self, X: Array) -> Array:
        """Return the curves at the rows of `X`, shaped (rows, curves). They are linear beyond the outer knots."""
        x = self.standardize(X)
        clipped = x.clip(self.curves.x[0], self.curves.x[-1])
        values = self.curves(clipped)
        # Very far out only the linear term continues, or one row would make the columns nearly collinear.
        excess = (x - clipped).clip(-MAX_KNOT_DISTANCE, MAX_KNOT_DISTANCE)
        values[excess != 0] += excess[excess != 0, None] * self.curves(clipped[excess != 0], 1)
        return values


def _find_distinct_values(smooth: Any, X: Array, names: Sequence[str]) -> dict[int, Array]:
    """Return the sorted distinct values of each column that `smooth` selects, by the column's index."""
    is_flag = smooth is None or isinstance(smooth, bool | np.bool_)
    if is_flag:
        smooth = names if smooth else []
    distinct_values = {}
    for name in [smooth] if np.ndim(smooth) == 0 else smooth:
        is_index = isinstance(name, int | np.integer) and 0 <= name < len(names)
        if not is_index and name not in names:
            raise build_unknown_name_error("column to smooth", name, names)
        index = int(name) if is_index else names.index(name)
        values = np.unique(X[:, index])
        values = values[np.diff(values, prepend=-np.inf) > 1e-13 * np.abs(values)]  # the rest differ by rounding error
        if len(values) >= 3:
            distinct_values[index] = values
        elif not is_flag:
            raise ValueError(
                f"A smooth term needs at least 3 distinct values; column {names[index]!r} has {len(values)}. "
                "Leave it linear."
            )
    return distinct_values


def read_splines(smooth: Any, knots: Any, X: Array, y: Array, names: Sequence[str]) -> list[Spline]:
    """Return a basis for each column of `X` that `smooth` names or indexes; True means all with 3 distinct values."""
    if knots is not None and not (isinstance(knots, int | np.integer) and 3 <= knots <= MAX_KNOTS):
        raise ValueError(f"knots must be a whole number from 3 to {MAX_KNOTS}; got {knots!r}.")
    distinct_values = _find_distinct_values(smooth, X, names)
    term_count = len(distinct_values)
    if not term_count:
        return []
    max_curve_count = (MAX_COLUMNS - 1 - len(names)) // term_count  # a term has 2 fewer curves than knots
    if (knots or 3) - 2 > max_curve_count:
        raise ValueError(
            f"A design is limited to {MAX_COLUMNS:,} columns; got {len(names):,}, and {term_count:,} smooth terms "
            f"that add {(knots or 3) - 2} each. Smooth fewer columns, or use fewer knots."
        )
    # One coefficient interpolates all the duplicates of a row, so they count as one.
    row_count = len(np.unique(np.c_[X, y], axis=0)) if len(X) < MAX_DEDUPLICATED_ROWS else len(X)
    splines = []
    for index, values in sorted(distinct_values.items()):
        # The prior, not the number of knots, sets the smoothness; more rows can resolve more detail.
        default_count = min(10 * len(values) ** (1 / 6), 60, 2 + max(row_count - len(names), 0) / 5 / term_count)
        knot_count = knots or min(max(round(default_count), 3), 2 + max_curve_count)
        splines.append(Spline.from_values(index, values, int(knot_count)))
    return splines
