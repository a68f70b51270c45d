"""Knots in addition to those at quantiles: where a covariate is sparse, and where the curve has finer detail."""

import itertools
from typing import Any

import numpy as np

from rdpd._design.dense import MAX_COLUMNS
from rdpd._design.splines import MAX_KNOT_DISTANCE, Spline
from rdpd._estimation.initialization import estimate_center_and_spread
from rdpd._estimation.local_misfit import MEDIAN_SIZE, LocalMisfit, RowOrder, estimate_local_misfit
from rdpd._utils.arrays import Array, select_stratified_indices

MAX_ROW_COUNT = 4000
MIN_ROWS_PER_COEFFICIENT = 3
MAX_WIDTH_RATIO = 2.0  # of an interval between knots to the mean interval
MAX_BISECTIONS = 4
MIN_BISECTED_VALUE_COUNT = 2  # distinct values inside an interval
MIN_BIAS = 1.5  # in units of the common scale
MIN_BIASED_FRACTION = 0.2  # of an interval's rows; chance clusters of outliers bias fewer
ITERATION_COUNT = 4
MAX_STANDARDIZED_RESPONSE = 1e6
MIN_SIZE = 1e-9  # of a standardized residual; a smaller one is rounding error


def refine_knots(splines: list[Spline], X: Array, t: Array) -> tuple[list[Spline], list[bool]]:
    """Return `splines` with more knots, and whether each needed any because a robust fit of `t` has a local bias."""
    order = RowOrder.from_spline(splines[0], X, t)
    indices = order.indices[select_stratified_indices(len(order.indices), MAX_ROW_COUNT)]
    X = X[indices]
    max_curve_count = min(len(X) // MIN_ROWS_PER_COEFFICIENT, MAX_COLUMNS) - 1 - X.shape[1]
    if sum(len(spline.roughness) for spline in splines) >= max_curve_count:
        return splines, [False] * len(splines)
    t = _standardize_values(t[indices], MAX_STANDARDIZED_RESPONSE)
    linear_columns = [np.ones(len(t)), *(_standardize_values(column, 2 * MAX_KNOT_DISTANCE) for column in X.T)]

    def insert_knots(knots: list[Array]) -> list[Spline]:
        curve_count = sum(len(spline.roughness) for spline in splines) + sum(map(len, knots))
        return splines if curve_count > max_curve_count else list(map(Spline.insert_knots, splines, knots))

    splines = initial_splines = insert_knots([_find_sparse_knots(spline) for spline in splines])
    orders = [RowOrder.from_spline(spline, X, t) for spline in splines]
    # The initial fit has only the smoothest curves, since all of them could follow a run of outliers at an end.
    smoothest_curves = [spline.evaluate(X)[:, : len(spline.roughness) // 3] for spline in splines]
    t = _compute_robust_residuals(np.column_stack([*linear_columns, *smoothest_curves]), t, weight_power=1)
    misfits: list[Any] = [None] * len(splines)
    for _ in range(MAX_BISECTIONS):
        columns = np.column_stack([*linear_columns, *(spline.evaluate(X) for spline in splines)])
        residuals = _compute_robust_residuals(columns, t, weight_power=2)
        misfits = [estimate_local_misfit(residuals, [order], misfit) for order, misfit in zip(orders, misfits)]
        refined = insert_knots([_find_misfit_knots(spline, X, misfit) for spline, misfit in zip(splines, misfits)])
        if all(new is old for new, old in zip(refined, splines)):
            break
        splines = refined
    return splines, [new is not old for new, old in zip(splines, initial_splines)]


def _standardize_values(values: Array, limit: float) -> Array:
    center, spread = estimate_center_and_spread(np.sort(values), True)
    return ((values - center) / spread).clip(-limit, limit)


def _find_sparse_knots(spline: Spline) -> Array:
    """Return values of the covariate that divide each wide interval between knots about evenly."""
    knots = spline.curves.x
    max_width = MAX_WIDTH_RATIO * np.diff(knots).mean()
    new_knots: list[float] = []
    for start, stop in itertools.pairwise(knots):
        if stop - start > max_width:
            for value in spline.sample[(spline.sample > start) & (spline.sample < stop - max_width / 4)]:
                if value > max([start, *new_knots[-1:]]) + max_width / 2:
                    new_knots.append(value)
    return np.array(new_knots)


def _compute_robust_residuals(columns: Array, t: Array, weight_power: int) -> Array:
    """Return the residuals of reweighted least squares from a fit of 0, in units of their scale, as `t` must be.

    A `weight_power` of 1 gives Huber's weights. With 2, remote rows have no influence.
    """
    ridge = 1e-10 * np.eye(columns.shape[1])
    residuals = t
    scale = 1.0
    for _ in range(ITERATION_COUNT):
        weighted = columns.T / np.maximum(np.abs(residuals) / scale, 1) ** weight_power
        gram = weighted @ columns
        residuals = residuals - columns @ np.linalg.solve(gram + gram.trace() * ridge, weighted @ residuals)
        scale = max(float(np.median(np.abs(residuals))) / MEDIAN_SIZE, MIN_SIZE)
    return residuals / scale


def _find_misfit_knots(spline: Spline, X: Array, misfit: LocalMisfit) -> Array:
    """Return the median value in each knot interval where the residuals have a bias, and in the adjacent ones."""
    x = spline.standardize(X)
    knots = spline.curves.x
    new_knots = []
    intervals = knots[1:-1].searchsorted(x)
    is_biased = np.abs(misfit.biases) > MIN_BIAS
    is_widely_biased = np.bincount(intervals, is_biased) > MIN_BIASED_FRACTION * np.bincount(intervals)
    indices = intervals[is_widely_biased[intervals] & is_biased & (np.abs(misfit.biases) > misfit.scales)]
    for index in np.unique(np.add.outer(indices, [-1, 0, 1]).clip(0, len(knots) - 2)):
        values = np.unique(x[(x > knots[index]) & (x < knots[index + 1])])
        if len(values) >= MIN_BISECTED_VALUE_COUNT:
            new_knots.append(values[len(values) // 2])
    return np.array(new_knots)
