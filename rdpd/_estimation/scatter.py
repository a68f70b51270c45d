"""A high-breakdown center and covariance, and the Mahalanobis distances that they define."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import lapack

from rdpd._kernels.densities import apply_affine, compute_squared_norms
from rdpd._utils.arrays import Array, select_by_hash, select_stratified_indices
from rdpd._utils.linear_algebra import invert_triangular


class Scatter(NamedTuple):
    """A center and a covariance, which is stored as its inverse Cholesky factor."""

    center: Array
    whitening: Array  # upper triangular: (x - center) @ whitening has identity covariance

    def compute_squared_distances(self, X: Array) -> Array:
        """Return the squared Mahalanobis distance of each row of `X`."""
        distances = compute_squared_norms(apply_affine(X, -self.center @ self.whitening, self.whitening.T))
        return np.fmin(distances, np.inf)  # NaN comes only from overflow


def compute_taper_weights(values: Array, lower: float, upper: float) -> Array:
    """Return a smoothstep weight for each of `values`, which decreases from 1 at `lower` to 0 at `upper`."""
    positions = ((values - lower) / (upper - lower)).clip(0, 1)
    return 1 - positions * positions * (3 - 2 * positions)


def _fit_sample_scatter(X: Array) -> Scatter | None:
    """Return the sample mean and covariance of the rows of `X`, or None if the covariance is singular."""
    center = X.mean(0)
    centered = X - center
    covariance = centered.T @ centered / (len(X) - 1)
    cholesky_factor, error_code = lapack.dpotrf(covariance)
    if error_code or not (cholesky_factor.diagonal() ** 2 > 1e-10 * covariance.diagonal()).all():
        return None
    return Scatter(center, invert_triangular(cholesky_factor))


def fit_robust_scatter(X: Array) -> Scatter | None:
    """Return a reweighted minimum covariance determinant estimate from a subsample of `X` of bounded size.

    Return None if most rows lie on one hyperplane.
    """
    X = X[select_by_hash(X, X[:, 0], 300 + 20 * X.shape[1])]
    row_count, column_count = X.shape
    sorted_columns = np.sort(X, axis=0)
    center = sorted_columns[row_count // 2]
    spread = sorted_columns[row_count - 1 - row_count // 4] - sorted_columns[row_count // 4]
    if row_count <= column_count + 1 or not spread.all():
        return None
    standardized = ((X - center) / spread).clip(-1e50, 1e50)
    half_count = (row_count + column_count + 1) // 2
    distances = np.einsum("ij,ij->i", standardized, standardized)
    for _ in range(3):
        scatter = _fit_sample_scatter(standardized[np.argpartition(distances, half_count - 1)[:half_count]])
        if scatter is None:
            return None
        distances = scatter.compute_squared_distances(standardized)
    # The shape estimated from half the rows is noisy, so the cutoff is increased in two steps.
    for tail_probability in 0.025, 0.005:
        median = np.partition(distances, row_count // 2)[row_count // 2]
        cutoff = special.chdtri(column_count, tail_probability) * median / special.chdtri(column_count, 0.5)
        scatter = _fit_sample_scatter(standardized[distances <= cutoff * (1 + 2 * column_count / row_count)])
        if scatter is None:
            return None
        distances = scatter.compute_squared_distances(standardized)
    assert scatter is not None
    consistency_factor = np.sqrt(special.chdtr(column_count + 2, special.chdtri(column_count, 0.005)) / 0.995)
    return Scatter(center + spread * scatter.center, consistency_factor * scatter.whitening / spread[:, None])


def symmetrize_columns(X: Array) -> Array:
    """Return `X` with a shifted log of each clearly skewed column, so that its long tail is not taken for outliers."""
    sorted_columns = np.sort(X[select_stratified_indices(len(X), 500)], axis=0)
    row_count = len(sorted_columns)
    lower, median, upper = sorted_columns[
        [int(0.15 * row_count), row_count // 2, row_count - 1 - int(0.15 * row_count)]
    ]
    skewness = (upper + lower - 2 * median) / (upper - lower)
    skewed_indices = np.flatnonzero((np.abs(skewness) > 0.1 + 2.5 / np.sqrt(row_count)) & (np.abs(skewness) < 1))
    X = X.copy() if len(skewed_indices) else X
    for index in skewed_indices:
        short_side, long_side = sorted([median[index] - lower[index], upper[index] - median[index]])
        difference = long_side - short_side
        shifted = np.sign(skewness[index]) * (X[:, index] - median[index]) + short_side * long_side / difference
        # Below the shifted quantile on the short side, the log is extrapolated linearly.
        knot = short_side * short_side / difference
        X[:, index] = np.log(np.maximum(shifted, knot)) + np.minimum(shifted / knot - 1, 0)
    return X
