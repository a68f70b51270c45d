"""A user's mean function as a term: how it is called, checked and differenced."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rdpd._core.data import Rows
from rdpd._core.terms import Term
from rdpd._design.covariate_outliers import COVARIATE_SCREENING_THRESHOLD, get_max_outlier_count
from rdpd._design.row_dependence import compare_numbers, compute_tolerance, is_row_wise
from rdpd._families.base import TRANSFORMS
from rdpd._kernels.marginals import Transform
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error, format_items


class NamedColumns(np.ndarray):
    """A matrix whose columns can also be read by name, so that a mean function reads a data frame as ``X["dose"]``."""

    names: Sequence[str] = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise build_unknown_name_error("column of X", key, self.names)
        return np.asarray(self)[(slice(None), self.names.index(key)) if isinstance(key, str) else key]

    def __getattr__(self, name: str) -> Any:
        if name in self.names:
            return self[name]
        raise AttributeError(name)


@dataclass(frozen=True)
class FunctionTerm(Term):
    """A linear predictor that is a user's function of X and of the parameters that `names` lists."""

    function: Callable[..., Any]  # gives the mean
    initial_point: Array
    transform: Transform  # from the linear predictor to the mean
    column_names: Sequence[str] | None
    is_vector: bool  # the user gave X as one
    is_vectorized: bool = False  # `function` gives a row for each set of parameters, when these come as columns
    required_row_count: int | None = None  # the number of fitted rows, if a row's mean depends on the other rows

    def build_columns(self, rows: Rows) -> Array:
        """Return the design of the tangent plane at the initial point."""
        return self.compute_jacobian(rows.matrices["X"], self.initial_point)

    def evaluate(self, coefficients: Array, rows: Rows) -> Array:
        X = rows.matrices["X"]
        if self.required_row_count and not (rows.is_fitted and len(X) == self.required_row_count):
            raise ValueError(
                "mean can't be evaluated on new rows or a subset of the rows, because its value in a row depends on "
                "the other rows, as X - X.mean() does. Write such a statistic as a constant, or make it a column of X."
            )
        eta = self.compute_eta(X, coefficients)
        if not (rows.is_fitted or np.isfinite(eta.sum())):
            invalid_rows = X[(~np.isfinite(self._compute_means(X, coefficients)) | np.isnan(eta)).any(0)]
            if invalid_rows.size:
                values = format_items(invalid_rows[:, 0] if X.shape[1] == 1 else invalid_rows.tolist(), 3)
                raise ValueError(
                    f"The fitted function is undefined or infinite at X = {values}. Predict only where it has a value."
                )
        return eta

    def _call_function(self, X: Array, values: Any) -> Array:
        view: Any = X[:, 0] if self.is_vector else X.view(NamedColumns if self.column_names else np.ndarray)
        if isinstance(view, NamedColumns):
            view.names = self.column_names or ()
        view.flags.writeable = False
        return np.asarray(self.function(view, **dict(zip(self.names, values))), np.float64)

    def _compute_means(self, X: Array, points: Array) -> Array:
        if self.is_vectorized:
            return np.broadcast_to(self._call_function(X, points.T[:, :, None]), (len(points), len(X)))
        means = np.full((len(points), len(X)), np.nan)
        for index, point in enumerate(points):
            with contextlib.suppress(ArithmeticError, ValueError):  # the math module raises where NumPy gives NaN
                means[index] = self._call_function(X, point).reshape(-1)
        return means

    def compute_eta(self, X: Array, points: Array) -> Array:
        """Return the linear predictor, shaped (len(points), len(X))."""
        return TRANSFORMS[self.transform][1](self._compute_means(X, points))

    def check_finite(self, X: Array, allows_outliers: bool) -> None:
        """Check the initial point. With `allows_outliers`, a few rows that are extreme in X may overflow."""
        eta = self.compute_eta(X, self.initial_point[None])[0]
        invalid_indices = np.flatnonzero(~np.isfinite(eta))
        if allows_outliers and 0 < len(invalid_indices) <= get_max_outlier_count(len(X)):
            limits = COVARIATE_SCREENING_THRESHOLD * np.quantile(np.abs(X), 0.75, 0, method="lower")
            is_outlier = (np.abs(X[invalid_indices]) > limits).any(1) & np.isinf(eta[invalid_indices])
            invalid_indices = invalid_indices[~is_outlier]
        if invalid_indices.size:
            lower, upper = TRANSFORMS[self.transform][2]
            raise ValueError(
                f"At start, mean must be finite and between {lower} and {upper}; it is not in rows "
                f"{format_items(invalid_indices)}. Change start, or correct X in those rows."
            )

    def detect_vectorization(self, X: Array) -> Self:
        """Check the function on `X`, and return a term that calls it on whole batches if that gives the same values."""
        shape = self._call_function(X, self.initial_point).shape
        if shape not in ((), (len(X),), (len(X), 1)):
            raise ValueError(f"mean must return one value for each of the {len(X)} rows; got shape {shape}.")
        self.check_finite(X, allows_outliers=True)
        points = self.initial_point + np.outer([0, 1, 2], 1e-3 * np.abs(self.initial_point) + 1e-6)
        vectorized = replace(self, is_vectorized=True)
        with contextlib.suppress(Exception):  # whatever a function that was written for scalars raises on arrays
            if np.allclose(vectorized.compute_eta(X, points), self.compute_eta(X, points), 1e-12, 0, equal_nan=True):
                return vectorized
        return self

    def detect_row_dependence(self, X: Array) -> Self:
        """Return a term that refuses any rows but `X` if the mean in one row depends on the other rows."""
        point = 1.01 * self.initial_point + 0.01 * (self.initial_point == 0)  # a coefficient of 0 would hide its term
        means = self._compute_means(X, point[None])[0]
        tolerance = compute_tolerance([means])

        def is_reproduced(indices: Array) -> bool:
            return bool(compare_numbers(self._compute_means(X[indices], point[None]), means[indices], tolerance).all())

        return self if is_row_wise(is_reproduced, len(X), [*X.T, means]) else replace(self, required_row_count=len(X))

    def compute_jacobian(self, X: Array, point: Array, magnitudes: Array | None = None) -> Array:
        """Return central differences, shaped (len(X), len(point)).

        Steps are in proportion to `point`, or to `magnitudes` where it is so near 0 that rounding hides their effect.
        """
        steps = np.diag(1e-6 * np.where(point == 0, 1, np.abs(point)))
        forward = self.compute_eta(X, point + steps)
        differences = forward - self.compute_eta(X, point - steps)
        if magnitudes is not None:
            long_steps = np.diag(1e-6 * np.where(magnitudes == 0, 1, np.abs(magnitudes)))
            is_lost = (np.abs(differences) <= 1e-12 * np.abs(forward)).all(1) & (long_steps > steps).diagonal()
            if is_lost.any():
                steps[is_lost] = long_steps[is_lost]
                forward = self.compute_eta(X, point + steps[is_lost])
                differences[is_lost] = forward - self.compute_eta(X, point - steps[is_lost])
        return np.nan_to_num(differences.T / (2 * steps.diagonal()))
