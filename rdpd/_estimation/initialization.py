"""Initial regression fits: a high-breakdown S-estimate, and least squares."""

import math
from typing import NamedTuple

import numpy as np

from rdpd._design.matrix import DesignMatrix
from rdpd._kernels.simd.s_estimate import SEstimateSearch
from rdpd._kernels.simd.skewness import SkewnessSearch
from rdpd._utils.arrays import Array, allocate_padded_matrix, pad_weights
from rdpd._utils.exceptions import RdpdWarning

MAX_STANDARDIZED_VALUE = 1e100  # in units of the spread; the square of a larger residual could overflow
MAX_SCALE_RATIO = 1.4  # to the minimum S-scale, for a fit to be a candidate


class InitialFit(NamedTuple):
    """Initial regression coefficients, with the residual scale and its lower bound."""

    coefficients: Array  # of the whitened design
    spread: float  # of the residuals; positive, and at least the lattice step of the response
    min_spread: float  # the lower bound on the spread in later optimization
    is_exact: bool = False  # whether most rows have a residual of 0
    trimmed_spread: float = 0.0  # the spread of the rows with small residuals
    least_squares_fit: "InitialFit | None" = None  # least squares on the same rows
    warnings: tuple[RdpdWarning, ...] = ()


def estimate_center_and_spread(sorted_values: Array, has_intercept: bool) -> tuple[float, float]:
    """Return the median of `sorted_values` (0 unless `has_intercept`) and their median nonzero distance from it."""
    center = float(sorted_values[len(sorted_values) // 2]) if has_intercept else 0.0
    distances = np.sort(np.abs(sorted_values - center))
    distances = distances[distances.searchsorted(0, "right") :]
    return center, float(distances[(len(distances) - 1) // 2]) if len(distances) else abs(center) or 1.0


def find_lattice_step(sorted_values: Array) -> float:
    """Return the step to which `sorted_values` were rounded, or 0. Rounding matters only if there are ties."""
    gaps = sorted_values[1:] - sorted_values[:-1]
    steps = np.sort(gaps[gaps > 0])
    # Two distinct values form a lattice only if neither is a single outlier.
    if len(steps) in (0, len(gaps)) or (len(steps) == 1 and (gaps[0] or gaps[-1])):
        return 0.0
    for step in steps[0], steps[len(steps) // 2]:
        multiples = (sorted_values - sorted_values[len(sorted_values) // 2]) / step
        is_in_range = np.abs(multiples) < 1e4
        is_on_lattice = is_in_range & (np.abs(multiples - np.rint(multiples)) < 1e-3)
        has_majority = is_on_lattice.sum() >= 0.9 * is_in_range.sum() >= 0.45 * len(sorted_values)
        if has_majority and np.ptp(multiples[is_on_lattice]) > 0.5:
            return float(step)
    return 0.0


def build_floored_fit(
    coefficients: Array, spread: float, resolution: float, lattice_step: float, saturated_spread: float | None
) -> InitialFit:
    """Return a fit whose `spread` is at least `resolution` and `lattice_step`.

    `saturated_spread` replaces `spread` if no residual degrees of freedom remain, and is otherwise None.
    """
    if saturated_spread:
        return InitialFit(coefficients, saturated_spread, saturated_spread, is_exact=True)
    if spread <= resolution:
        return InitialFit(coefficients, max(resolution, lattice_step), max(resolution, lattice_step / 2), is_exact=True)
    return InitialFit(coefficients, max(spread, lattice_step), max(spread / 4, lattice_step / 2))


def compute_resolution(center: float, spread: float) -> float:
    """Return the size below which a residual is rounding error, for data with this `center` and `spread`."""
    return max(1e-10 * spread, 1e-14 * abs(center), 1e-305)


def fit_s_estimator(design: DesignMatrix, t: Array, frequencies: Array | None, lattice_step: float = 0.0) -> InitialFit:
    """Return an S-estimate on the pilot rows. Its spread is at least `lattice_step`, to which `t` was rounded."""
    indices = design.pilot_indices
    if frequencies is not None and not frequencies[indices].all():
        nonzero_indices = np.flatnonzero(frequencies)
        indices = np.unique(nonzero_indices[nonzero_indices.searchsorted(indices).clip(max=len(nonzero_indices) - 1)])
    row_count = len(indices)
    center, spread = estimate_center_and_spread(np.sort(t[indices]), design.constant is not None)
    table = allocate_padded_matrix(design.column_count + 1, row_count)  # the design, and then the response
    table[:-1, :row_count] = design.take_rows(indices)
    table[-1, :row_count] = ((t[indices] - center) / spread).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
    table[:, row_count:] = 0
    weights = pad_weights(1.0 if frequencies is None else frequencies[indices] / frequencies[indices].mean(), row_count)

    # With many columns a random subsample is rarely free of outliers, so central halves of the rows are tried as well.
    squares = table * table
    distances = np.array([squares[-1], squares.sum(0)])
    if not design.is_discrete.all():
        distances = np.vstack(
            [distances, *SkewnessSearch(design.unwhiten_continuous(table[:-1]), row_count).find_projections()]
        )
    half_index = min((row_count + design.column_count) // 2, row_count) - 1
    is_central = distances <= np.partition(distances[:, :row_count], half_index)[:, half_index, None]
    subsets = np.vstack([weights * is_central, weights])
    min_scale = compute_resolution(center, spread) / spread
    observation_count = _count_observations(row_count, None if frequencies is None else frequencies[indices])
    search = SEstimateSearch(table, weights, row_count, design.rank * row_count / observation_count, min_scale)
    fits, scales = search.find_optima(subsets, _compute_subsample_count(design.rank, design.row_count), 5, 1.0)
    trimmed_spreads = np.array([search.compute_trimmed_spread(fit, scale) for fit, scale in zip(fits, scales)])
    residual_df = observation_count - design.rank
    best_index = _select_fit(scales, trimmed_spreads, residual_df) if scales.min() > min_scale else scales.argmin()
    least_squares_coefficients, least_squares_scale = search.fit_least_squares()

    initial_fit = build_floored_fit(
        _unstandardize_coefficients(design, fits[best_index], center, spread),
        spread * scales[best_index],
        spread * min_scale,
        lattice_step,
        spread if residual_df <= 0 else None,
    )
    return initial_fit._replace(
        trimmed_spread=0.0 if initial_fit.is_exact else spread * trimmed_spreads[best_index],
        least_squares_fit=InitialFit(
            _unstandardize_coefficients(design, least_squares_coefficients, center, spread),
            max(spread * least_squares_scale, initial_fit.min_spread),
            initial_fit.min_spread,
        ),
    )


def _unstandardize_coefficients(design: DesignMatrix, coefficients: Array, center: float, unit: float) -> Array:
    """Return the coefficients for t, given the `coefficients` for (t - `center`) / `unit`."""
    return unit * coefficients + (0 if design.constant is None else center * design.constant)


def _select_fit(scales: Array, trimmed_spreads: Array, residual_df: float) -> int:
    """Return the index of the minimum of the S-estimates' `scales`, unless another has a clearly lower trimmed spread.

    Outliers inflate the S-scale of the correct fit, by half when they are a quarter of the rows. A fit that
    accommodates a cluster of leverage points can then have the lower scale, but it has the larger trimmed spread.
    """
    min_index = int(scales.argmin())
    losses = np.where(scales < MAX_SCALE_RATIO * scales[min_index], np.log(scales * trimmed_spreads**2), np.inf)
    return int(losses.argmin()) if losses.min() < losses[min_index] - 3 / math.sqrt(max(residual_df, 1)) else min_index


def compute_initial_residuals(design: DesignMatrix, t: Array, weights: Array) -> tuple[Array, float]:
    """Return the residuals of a linearized response `t` from its S-estimate under `weights`, and their spread."""
    initial_fit = fit_s_estimator(design, t, weights)
    return t - design.compute_matvec(initial_fit.coefficients), initial_fit.trimmed_spread or initial_fit.spread


def _count_observations(row_count: int, frequencies: Array | None) -> float:
    return row_count if frequencies is None else max(float(np.count_nonzero(frequencies)), frequencies.sum())


def _compute_subsample_count(rank: int, row_count: int) -> int:
    """Return the number of random subsamples to try, limited so that they do not dominate the cost of the fit.

    Without the limit, one is free of outliers with probability 1 - 1e-4 when 30% of the rows are outliers.
    """
    required_count = math.log(1e-4) / math.log1p(-(0.7 ** min(max(rank, 1), 50)))
    max_count = (80 + row_count / 1000) * min(1, (20 / max(rank, 1)) ** 2)
    return math.ceil(min(required_count, max_count, 2000))


def fit_least_squares(
    design: DesignMatrix, t: Array, frequencies: Array | None, lattice_step: float = 0.0
) -> InitialFit:
    """Return the least-squares fit of `t` on all rows. `lattice_step` is the step to which `t` was rounded."""
    inverse_gram = np.linalg.pinv(design.compute_gram(frequencies), 1e-15, hermitian=True)
    center, spread = estimate_center_and_spread(np.sort(t[design.pilot_indices]), design.constant is not None)
    unit = max(np.abs(t - center).max(), spread)
    residuals = (t - center) / unit
    coefficients = np.zeros(design.column_count)
    for _ in range(2):  # the second pass removes the rounding error of the first
        step = inverse_gram @ design.compute_rmatvec(residuals if frequencies is None else frequencies * residuals)
        coefficients += step
        residuals -= design.compute_matvec(step)
    rms = unit * math.sqrt(np.average(residuals**2, weights=frequencies))
    resolution = compute_resolution(center, spread)
    initial_fit = build_floored_fit(
        _unstandardize_coefficients(design, coefficients, center, unit),
        rms,
        resolution,
        # Maximum likelihood does not collapse on ties, so a lattice matters only if the fit is exact.
        lattice_step if rms <= resolution else 0.0,
        spread if _count_observations(design.row_count, frequencies) <= design.rank else None,
    )
    return initial_fit if initial_fit.is_exact else initial_fit._replace(min_spread=max(resolution, 1e-8 * rms))


def find_exact_fit(design: DesignMatrix, t: Array, frequencies: Array | None) -> tuple[float, Array]:
    """Return the largest fraction of rows found on one hyperplane, and its coefficients.

    The candidates are the most frequent value of `t`, and the hyperplanes through random subsamples.
    """
    indices = design.pilot_indices
    subsample_count = int(np.clip(3e5 / (len(indices) + design.column_count**3), 1, 3000))
    subsamples = np.random.default_rng(0).choice(indices, (subsample_count, design.column_count))
    planes = (np.linalg.pinv(design.take_rows(subsamples).transpose(1, 2, 0)) @ t[subsamples][..., None])[..., 0]
    if design.constant is not None:
        values, tie_counts = np.unique(t, return_counts=True)
        planes = np.vstack([values[tie_counts.argmax()] * design.constant, planes])
    tolerance = 1e-11 * (np.median(np.abs(t)) + 1e-300)
    plane = planes[(np.abs(planes @ design.take_rows(indices) - t[indices]) <= tolerance).sum(1).argmax()]
    fraction = float(np.average(np.abs(design.compute_matvec(plane) - t) <= tolerance, weights=frequencies))
    return max(fraction, design.rank / design.row_count) if frequencies is None else fraction, plane
