"""A dense design matrix, centered and whitened so that estimation is invariant to each column's units and origin."""

import copy
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import lapack

from rdpd._design.covariate_outliers import (
    COVARIATE_SCREENING_THRESHOLD,
    EXTREME_COVARIATE_THRESHOLD,
    compute_gap_limits,
    find_leverage_outliers,
    get_max_outlier_count,
)
from rdpd._kernels.interfaces import allocate_aligned
from rdpd._kernels.simd.design import (
    MIN_SPREAD,
    compute_medians_and_spreads,
    compute_squared_row_norms,
    multiply_lower_triangular,
    standardize,
)
from rdpd._utils.arrays import Array, allocate_padded_matrix, select_stratified_indices
from rdpd._utils.linear_algebra import invert_triangular, solve_triangular

MAX_COLUMNS = 2000
# A column is aliased if regression on the preceding columns leaves less than this fraction of its sum of squares.
# Rounding error alone leaves 1e-15.
ALIASING_TOLERANCE = 1e-13


def check_column_count(column_count: int) -> None:
    """Raise ValueError if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(f"A design is limited to {MAX_COLUMNS:,} columns; got {column_count:,}. Drop or combine some.")


class DenseDesign:
    """A `DesignMatrix` whose `columns` array has one padded row for each coefficient.

    A column that depends linearly on earlier ones becomes zero, and its coefficient moves along the null space. The
    first `covariate_count` columns of `X` were measured, and so are screened for outliers; the others were derived.
    """

    def __init__(self, X: Array, intercept: bool, covariate_count: int = 0) -> None:
        offset = int(intercept)  # the design's index of the first column of X
        self.row_count = len(X)
        self.column_count = offset + X.shape[1]
        check_column_count(self.column_count)
        self.center, self._spread, self.is_discrete = _compute_centers_and_spreads(X)
        constant_indices = np.isinf(self._spread).nonzero()[0].tolist()
        # Without an intercept, a nonzero constant column of X absorbs the centering.
        intercept_index = 0 if intercept else next((j for j in constant_indices if self.center[j]), None)
        self._scaling = np.eye(self.column_count)  # maps coefficients of the standardized columns to the user's
        if intercept_index is None:
            self._spread = np.hypot(np.where(np.isinf(self._spread), 1, self._spread), self.center)
            self.center = np.zeros_like(self.center)
        else:
            intercept_value = 1.0 if intercept else self.center[intercept_index]
            for j in constant_indices:
                self._spread[j] = abs(self.center[j]) or 1
            if not intercept:
                self.center[intercept_index] = 0
                self._spread[intercept_index] = intercept_value
            self._scaling[intercept_index, offset:] -= self.center / intercept_value
        self._scaling[:, offset:] /= self._spread
        self.columns, gram, self.max_magnitude = self._standardize_rows(X)
        self._whitening, self.aliased_indices = _compute_whitening(gram / self.row_count)
        self.to_user = self._scaling @ self._whitening
        self.constant: Array | None = None
        if intercept_index is not None:
            self.constant = solve_triangular(self._whitening, np.eye(self.column_count)[intercept_index])
        self._gap_limits = np.full(self.column_count, np.inf)
        if self.max_magnitude > COVARIATE_SCREENING_THRESHOLD:
            covariates = slice(offset, offset + covariate_count)
            self._gap_limits[covariates] = compute_gap_limits(self.columns[covariates], self.row_count)
        self.isolated_mask = self._find_isolated_rows(self.columns[:, : self.row_count], self.max_magnitude)
        self._whiten_in_place(self.columns)

    def _standardize_rows(self, X: Array) -> tuple[Array, Array, float]:
        """Return the centered and scaled columns for `X` in padded form, their Gram matrix and maximum magnitude."""
        columns = allocate_padded_matrix(self.column_count, len(X))
        gram, max_magnitude = standardize(X, self.center, self._spread, columns)
        return columns, gram, max_magnitude

    def _find_isolated_rows(self, columns: Array, max_magnitude: float) -> Array | None:
        """Return which rows exceed a column's gap limit, or None. `columns` must not be whitened, which mixes them."""
        if max_magnitude <= COVARIATE_SCREENING_THRESHOLD or np.isinf(self._gap_limits).all():
            return None
        has_limit = np.isfinite(self._gap_limits)
        return np.asarray((np.abs(columns[has_limit]) > self._gap_limits[has_limit, None]).any(0))

    def _whiten_in_place(self, columns: Array) -> None:
        lower = self._whitening.T.copy()
        for j in self.aliased_indices:
            lower[j] = 0
        multiply_lower_triangular(columns, lower)

    def compute_matvec(self, coefficients: Array) -> Array:
        return coefficients @ self.columns[:, : self.row_count]

    def compute_rmatvec(self, values: Array) -> Array:
        return self.columns[:, : self.row_count] @ values

    def compute_gram(self, weights: Array | None) -> Array:
        columns = self.columns[:, : self.row_count]
        return (columns if weights is None else columns * weights) @ columns.T

    def take_rows(self, indices: Array) -> Array:
        return self.columns.take(indices, 1)

    def unwhiten_continuous(self, columns: Array) -> Array:
        """Return the continuous columns as they were before whitening, for a padded subset of `columns`."""
        indices = np.flatnonzero(~self.is_discrete) + (self.column_count - len(self.is_discrete))
        unwhitening = invert_triangular(self._whitening).T[indices]
        return np.matmul(unwhitening, columns, out=allocate_aligned(len(indices), columns.shape[1]))

    @property
    def aliased_mask(self) -> Array:
        """Whether each of the user's coefficients moves along the null space."""
        null_basis = self._whitening[:, self.aliased_indices]
        null_basis = np.where(np.abs(null_basis) > 1e-6, null_basis, 0)  # smaller elements are rounding error
        return np.any(np.abs(self._scaling @ null_basis) > 1e-6 * np.abs(self._scaling) @ np.abs(null_basis), axis=1)

    def transform_rows(self, X: Array | None, row_count: int) -> Self:
        """Return the design of new rows `X`, standardized as these were. `X` is None for an intercept-only design."""
        design = copy.copy(self)
        vars(design).pop("pilot_indices", None)  # cached for the original rows
        design.row_count = row_count
        design.columns, _, design.max_magnitude = self._standardize_rows(np.empty((row_count, 0)) if X is None else X)
        design.isolated_mask = self._find_isolated_rows(design.columns[:, :row_count], design.max_magnitude)
        self._whiten_in_place(design.columns)
        return design

    def find_dependence_violations(self, X: Array) -> Array:
        """Return, for each aliased column, which new rows `X` violate its linear dependence on earlier columns."""
        columns = self._standardize_rows(X)[0][:, : len(X)]
        null_basis = self._whitening[:, self.aliased_indices].T
        return np.abs(null_basis @ columns) > 1e-5 * (1 + np.abs(null_basis) @ np.abs(columns))

    @property
    def is_clipped(self) -> bool:
        """Whether standardization clipped a value at 1e50 spreads."""
        return self.max_magnitude >= 1e50

    def get_covariate_inlier_mask(self, y: Array, only_extreme: bool = False) -> Array | None:
        """Return which rows are not covariate outliers, or None if there are no outliers."""
        if self.isolated_mask is None and self.max_magnitude < EXTREME_COVARIATE_THRESHOLD:
            return None
        is_outlier = (
            np.zeros(self.row_count, bool)
            if self.isolated_mask is None or only_extreme
            else find_leverage_outliers(self.isolated_mask, y)
        )
        if self.max_magnitude >= EXTREME_COVARIATE_THRESHOLD:
            is_extreme = np.abs(self.columns[:, : self.row_count]).max(0) >= EXTREME_COVARIATE_THRESHOLD
            if is_extreme.sum() <= get_max_outlier_count(self.row_count):
                is_outlier |= is_extreme
        return ~is_outlier if is_outlier.any() else None

    def check_range(self, alpha: float) -> None:
        if self.is_clipped and not alpha:
            raise ValueError(
                "X has values over 1e50 times its spread, too extreme for alpha=0. Remove them, or use alpha > 0."
            )

    @property
    def rank(self) -> int:
        return self.column_count - len(self.aliased_indices)

    @cached_property
    def pilot_indices(self) -> Array:
        """The indices of a bounded subsample of rows, on which to search for an initial point."""
        indices = select_stratified_indices(
            self.row_count, min(max(self.row_count // 100, 200), 2000) + 15 * self.column_count
        )
        if len(indices) == self.row_count or not self.is_discrete.any():
            return indices
        # A level with m rows has leverage 1/m, so the golden-ratio sequence selects about 15 rows of every level.
        leverage = compute_squared_row_norms(self.columns)[: self.row_count] / self.row_count
        return np.union1d(indices, np.flatnonzero(np.arange(self.row_count) * 0.6180339887498949 % 1 < 15 * leverage))


def _compute_centers_and_spreads(X: Array) -> tuple[Array, Array, Array]:
    """Return each column's robust center and spread, from a subsample of rows, and whether it is heavily tied.

    The spread of a constant column is inf.
    """
    sorted_columns = (X if len(X) <= 255 else X[select_stratified_indices(len(X), 255)]).T.copy()
    sorted_columns.sort()
    center, spread, is_discrete, tied_indices = compute_medians_and_spreads(sorted_columns)
    for j in tied_indices:
        distances = np.abs(X[:, j] - center[j])
        distances = distances[distances > 1e-14 * abs(center[j])]
        spread[j] = max(np.median(distances), MIN_SPREAD) if len(distances) else np.inf
    return center, spread, is_discrete


def _compute_whitening(gram: Array) -> tuple[Array, list[int]]:
    """Return an upper triangular W and the indices of the aliased columns. Only the upper triangle of `gram` is read.

    W' gram W is the identity, except that it is 0 for the aliased columns.
    """
    factor, error_code = lapack.dpotrf(gram)
    if not error_code and (factor.diagonal() ** 2 > 1e3 * ALIASING_TOLERANCE * gram.diagonal()).all():
        return invert_triangular(factor), []
    gram = np.triu(gram) + np.triu(gram, 1).T
    whitening = np.eye(len(gram))
    basis = np.zeros_like(gram)
    aliased_indices = []
    for j, vector in enumerate(whitening.T):
        for _ in range(2):  # Gram-Schmidt needs a second pass to keep its accuracy
            vector -= basis[:, :j] @ (basis[:, :j].T @ (gram @ vector))
        squared_norm = vector @ gram @ vector
        if squared_norm > ALIASING_TOLERANCE * (vector * vector) @ gram.diagonal():
            vector /= np.sqrt(squared_norm)
            basis[:, j] = vector
        else:
            aliased_indices.append(j)
    return whitening, aliased_indices
