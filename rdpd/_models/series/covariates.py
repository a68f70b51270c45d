"""Validation of the covariates of a series, for its fitted times and for later ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rdpd._models.series.data import SeriesData
from rdpd._models.series.timeline import (
    check_complete,
    check_future_dates,
    join_series,
    read_series,
    reindex_values,
    to_sequence,
)
from rdpd._utils.arrays import Array
from rdpd._utils.validation import InputArray, align_inputs, get_index, match_columns, read_matrix, read_vector


def read_covariates(X: Any, y: Any, series: InputArray, missing: str) -> InputArray:
    """Return a user's `X` with a row for each time of `series`, which was read from `y`; no columns if `X` is None."""
    if X is None:
        return InputArray("X", np.empty((len(series.values), 0)))
    X = read_matrix(X, "X")
    check_complete(X, missing)
    given = read_vector(y, "y")
    _check_alignment(given, X)
    return reindex_values(X._replace(index=given.index), series.index)


def _check_alignment(y: InputArray, X: InputArray) -> None:
    """Check that `y` and `X`, which may have missing values, have the same rows."""
    align_inputs([each._replace(values=np.nan_to_num(each.values)) for each in (y, X)])


def _match_covariates(data: SeriesData, column_names: Sequence[str] | None, row_count: int, X: Any) -> InputArray:
    if not len(data.covariates):
        if X is not None:
            raise TypeError("The model was fitted without covariates, so it has no use for X.")
        return InputArray("X", np.empty((row_count, 0)))
    if X is None:
        raise TypeError(f"The model has covariates, so X must give them for the {row_count} future times.")
    X = match_columns(X, column_names, len(data.covariates), "X")
    if len(X.values) != row_count:
        raise ValueError(f"X has {len(X.values)} rows, but must have one for each of the {row_count} future times.")
    return X


def read_future_covariates(data: SeriesData, column_names: Sequence[str] | None, step_count: int, X: Any) -> Array:
    """Return a user's `X` for a forecast, shaped (covariates, steps)."""
    X = _match_covariates(data, column_names, step_count, X)
    check_complete(X)
    align_inputs([X])
    check_future_dates(data.series.index, X.index)
    return X.values.T


def extend_series(data: SeriesData, column_names: Sequence[str] | None, y: Any, X: Any) -> tuple[InputArray, Array]:
    """Return the series and covariates of `data`, followed by a user's new `y` and `X`. Missing values are NaN."""
    new = read_vector(to_sequence(y), "y")
    X = _match_covariates(data, column_names, len(new.values), X)
    check_complete(X, data.missing)
    _check_alignment(new, X)
    joined = join_series(data.series, y, new.values)
    series = read_series(joined, "y", missing=data.missing, has_missing_option=True)
    covariates = data.covariates
    if data.is_covariate_missing is not None:
        covariates = np.where(data.is_covariate_missing, np.nan, covariates)
    all_rows = np.vstack([np.zeros((data.order, len(covariates))), covariates.T, X.values])
    X = reindex_values(InputArray("X", all_rows, index=get_index(joined)), series.index)
    return series, X.values[data.order :].T
