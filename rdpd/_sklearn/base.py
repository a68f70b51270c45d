"""The base class of the scikit-learn estimators, which converts scikit-learn's inputs to those of a model."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, column_or_1d, validate_data

from rdpd._core.data import read_design, read_vectors
from rdpd._design.dense import check_column_count
from rdpd._utils.arrays import Array, hash_rows
from rdpd._utils.validation import (
    InputArray,
    align_inputs,
    check_weights,
    get_column_keys,
    has_columns,
    match_columns,
    read_labels,
    read_vector,
)


def find_distinct_rows(X: Array, y: Array) -> tuple[Array, Array]:
    """Return the first index of each distinct row and the inverse indices, as `numpy.unique` does.

    The order of the distinct rows depends only on their values.
    """
    hashes = hash_rows(X, y)  # many times faster than sorting by every column
    order = hashes.argsort()
    hashes = hashes[order]
    tie_indices = np.flatnonzero(hashes[1:] == hashes[:-1])
    left = order[tie_indices]
    right = order[tie_indices + 1]
    is_first = np.ones(len(y), bool)
    is_first[tie_indices + 1] = (y[left] != y[right]) | (X[left] != X[right]).any(1)
    inverse_indices = np.empty(len(y), np.intp)
    inverse_indices[order] = is_first.cumsum() - 1
    return np.minimum.reduceat(order, np.flatnonzero(is_first)) if len(tie_indices) else order, inverse_indices


def _to_dense(X: Any) -> Any:
    """Return `X`, as an array if it is sparse."""
    if not sparse.issparse(X):
        return X
    check_column_count(X.shape[-1])
    return X.toarray()


def _read_features(X: Any, estimator: BaseEstimator, min_row_count: int) -> InputArray:
    """Read `X` as the models do, after the checks whose errors scikit-learn's protocol fixes."""
    options = {"ensure_all_finite": False, "ensure_min_samples": min_row_count, "estimator": estimator}
    if not has_columns(X):
        check_array(X, dtype=None, **options)  # rejects a vector and complex numbers
    try:
        matrix = read_design(X, "X")
    except TypeError:
        # The protocol requires NumPy's TypeError for an object that is neither a number nor text.
        if not has_columns(X):
            with contextlib.suppress(ValueError):
                np.asarray(X, np.float64)
        raise
    check_array(matrix.values, **options)
    return matrix


def _attach_column_keys(X: Any, matrix: InputArray) -> Any:
    """Return `matrix`, which was read from `X`, in a container whose feature names scikit-learn can read."""
    return pd.DataFrame(matrix.values, columns=get_column_keys(X), copy=False) if has_columns(X) else matrix.values


def _read_random_state(random_state: Any) -> Any:
    """Return the `rng` of `sample`. As in scikit-learn, None means the global state that `numpy.random.seed` sets."""
    if random_state is None or random_state is np.random or isinstance(random_state, np.random.RandomState):
        return check_random_state(random_state).randint(2**31 - 1)
    return random_state


@dataclass(eq=False, repr=False, kw_only=True)
class PosteriorEstimator(BaseEstimator):
    """The parameters, input validation and sampling that every estimator shares."""

    alpha: float | str = 0.5
    fit_intercept: bool = True
    prior: Any = None
    draws: int = 4000
    n_jobs: int | None = None
    random_state: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _read_training_data(
        self, X: Any, y: Any, sample_weight: Any, is_numeric: bool
    ) -> tuple[InputArray, Array, Array | None]:
        """Return the validated features, response and weights. Class labels are returned unencoded."""
        X = _to_dense(X)
        matrix = _read_features(X, self, 2)
        # This sets n_features_in_ and feature_names_in_.
        validate_data(self, _attach_column_keys(X, matrix), y, skip_check_array=True)
        y_values = column_or_1d(np.asarray(y), warn=True)
        response = read_vector(y, "y") if is_numeric else read_labels(y, "y")[0]
        weights = read_vectors({"sample_weight": sample_weight}, len(y_values))
        _, _, row_names = align_inputs([matrix, response, *weights])
        if weights:
            check_weights(weights[0], row_names)
            if not weights[0].values.any():
                raise ValueError("Every sample_weight is zero. At least one must be positive.")
        matrix = matrix._replace(row_names=None if isinstance(row_names, range) else row_names)
        return matrix, response.values if is_numeric else y_values, weights[0].values if weights else None

    def _sample_posterior(
        self, build_model: Callable[..., Any], X: InputArray, y: Array, weights: Array | None, labels: Any = None
    ) -> None:
        """Set `posterior_`. If `labels` is given, `y` holds indices into it.

        Rows are merged and sorted, so that an integer weight gives exactly the draws that copies of its row would.
        """
        selection: Any = slice(None) if weights is None or weights.all() else np.flatnonzero(weights)
        indices, inverse_indices = find_distinct_rows(X.values[selection], y[selection])
        if weights is not None and (weights != np.rint(weights)).any():
            # Rows with sampling weights are not merged, since summed weights would misstate their variance.
            indices = inverse_indices = np.arange(len(inverse_indices))
        frequencies = np.bincount(inverse_indices, None if weights is None else weights[selection])
        indices = indices if isinstance(selection, slice) else selection[indices]
        row_names = None if X.row_names is None else X.row_names[indices]
        model = build_model(
            InputArray("X", X.values.take(indices, 0), X.columns, pd.Index(indices, copy=False), row_names),
            y[indices] if labels is None else labels[y[indices].astype(np.intp)],
            intercept=self.fit_intercept,
            weights=None if (frequencies == 1).all() else frequencies,
        )
        rng = _read_random_state(self.random_state)
        thread_count = effective_n_jobs(self.n_jobs)
        self.posterior_ = model.sample(self.alpha, prior=self.prior, draws=self.draws, rng=rng, threads=thread_count)
        self.alpha_ = self.posterior_.alpha
        self._columns = X.columns
        self._row_mapping = (len(y), selection, inverse_indices)
        for cached_name in "weights_", "outliers_":
            self.__dict__.pop(cached_name, None)

    @cached_property
    def weights_(self) -> Array:
        """The weight of each row of `X` in the fit: ndarray of float, shape (n_samples,)."""
        check_is_fitted(self, "posterior_")
        return self._expand_to_input_rows(self.posterior_.weights.to_numpy())

    @cached_property
    def outliers_(self) -> Array:
        """Whether each row of `X` is flagged as an outlier: ndarray of bool, shape (n_samples,)."""
        check_is_fitted(self, "posterior_")
        return self._expand_to_input_rows(self.posterior_.outliers().to_numpy())

    def _expand_to_input_rows(self, values: Array) -> Array:
        """Map `values` from the merged rows to the rows of `X`. A row whose `sample_weight` is 0 gets 0."""
        row_count, selection, inverse_indices = self._row_mapping
        expanded = np.zeros(row_count, values.dtype)
        expanded[selection] = values[inverse_indices]
        return expanded

    def _compute_coefficients(self, linear_predictor_count: int) -> Array:
        """Return the posterior means with a row for each linear predictor. Column 0 is the intercept, or else 0."""
        column_count = self.n_features_in_ + bool(self.fit_intercept)
        means = self.posterior_.mean()[: linear_predictor_count * column_count].reshape(-1, column_count)
        return means if self.fit_intercept else np.pad(means, [(0, 0), (1, 0)])

    def _read_new_rows(self, X: Any) -> Array:
        """Return the validated `X`, with its columns in the fitted order. Call it before reading `posterior_`."""
        check_is_fitted(self, "posterior_")
        X = _to_dense(X)
        if has_columns(X) and (self._columns or not any(isinstance(key, str) for key in get_column_keys(X))):
            matrix = match_columns(X, self._columns, self.n_features_in_, "X")
        else:
            matrix = _read_features(X, self, 1)
            validate_data(self, _attach_column_keys(X, matrix), reset=False, skip_check_array=True)
        align_inputs([matrix])
        return matrix.values
