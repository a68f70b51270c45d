"""The interface through which estimation reads a design matrix."""

from typing import Protocol, Self

from rdpd._utils.arrays import Array


class DesignMatrix(Protocol):
    """A standardized design matrix Z of shape (row_count, column_count)."""

    row_count: int
    column_count: int
    to_user: Array  # the matrix that maps coefficients of Z to the user's coefficients
    constant: Array | None  # the coefficients that add 1 to every row, if there are any
    aliased_indices: list[int]  # columns that depend linearly on earlier ones, and are 0 in Z
    is_discrete: Array  # whether each covariate is heavily tied
    columns: Array  # the storage that the kernel predictor reads

    @property
    def rank(self) -> int:
        """The number of columns that are not aliased."""

    @property
    def pilot_indices(self) -> Array:
        """The indices of a bounded subsample of rows, on which to search for an initial point."""

    def compute_matvec(self, coefficients: Array) -> Array:
        """Return Z @ coefficients."""

    def compute_rmatvec(self, values: Array) -> Array:
        """Return Z.T @ values."""

    def compute_gram(self, weights: Array | None) -> Array:
        """Return Z.T @ diag(weights) @ Z."""

    def take_rows(self, indices: Array) -> Array:
        """Return Z[indices].T as a dense array."""

    def unwhiten_continuous(self, columns: Array) -> Array:
        """Return the continuous covariates before whitening, for a padded result of `take_rows`."""

    def transform_rows(self, X: Array | None, row_count: int) -> Self:
        """Return the design of new rows `X`, standardized as these were."""

    def get_covariate_inlier_mask(self, y: Array, only_extreme: bool = False) -> Array | None:
        """Return which rows are not covariate outliers, or None if there are no outliers."""

    def check_range(self, alpha: float) -> None:
        """Raise ValueError if some values are too extreme for a fit at `alpha`."""
