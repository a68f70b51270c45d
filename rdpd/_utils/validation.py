"""Conversion of arrays, lists and data frames to validated float64 arrays. The user's objects are never modified."""

import numbers
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rdpd._kernels.simd.design import is_all_within
from rdpd._utils.arrays import Array
from rdpd._utils.containers import MAX_MAGNITUDE, Column, get_column_keys, has_columns, read_column
from rdpd._utils.containers import get_index as get_index
from rdpd._utils.containers import is_missing as is_missing
from rdpd._utils.containers import read_numbers as read_numbers
from rdpd._utils.exceptions import DataWarning, build_unknown_name_error, format_items
from rdpd._utils.lazy import has_dask_collection

MAX_ALPHA = 10.0


class InputArray(NamedTuple):
    """One argument of a model: a vector, or a matrix with a row for each observation. Missing values are NaN."""

    label: str  # the argument's name in messages
    values: Array
    columns: list[str] | None = None  # the column names
    index: Any = None  # the pandas index
    row_names: Any = None  # identifiers of the rows in messages; by default their index or position

    def describe_column(self, column_index: int) -> str:
        """Return the phrase that identifies a column in a message."""
        if self.values.ndim == 1:
            return f"{self.label} ({self.columns[0]!r})" if self.columns else self.label
        return f"column {self.columns[column_index] if self.columns else column_index!r} of {self.label}"

    def take(self, selection: Any) -> "InputArray":
        """Return the rows in `selection`, which is a slice, a mask or an array of indices."""
        index = None if self.index is None else self.index[selection]
        return InputArray(self.label, self.values[selection], self.columns, index)


def read_alpha(alpha: Any) -> float:
    """Return `alpha` as a float, after checking its type and range."""
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
        raise TypeError(f"alpha must be a number, such as 0.5; got {alpha!r}.")
    if not 0 <= float(alpha) <= MAX_ALPHA:
        raise ValueError(f"alpha must be from 0 to {MAX_ALPHA:g}, and is rarely useful above 1; got {alpha!r}.")
    # Below 1e-100, alpha has no effect in double precision, and its products would underflow.
    return float(alpha) if float(alpha) > 1e-100 else 0.0


def check_in_memory(data: Any, label: str) -> None:
    """Raise TypeError if `data` is a Dask collection."""
    if has_dask_collection(data):
        raise TypeError(f"{label} is a Dask collection, but this model needs its rows in memory. Call its compute().")


def read_matrix(data: Any, label: str) -> InputArray:
    """Return `data` as a matrix with a row for each observation. A vector becomes one column."""
    if isinstance(data, InputArray):
        return data._replace(label=label)
    if has_columns(data):
        return _read_columns(data, label)
    name = getattr(data, "name", None)
    values = read_numbers(data, f"column {name!r} of {label}" if name else label)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{label} must have a row for each observation, in 1 or 2 dimensions; got shape {values.shape}."
        )
    return InputArray(
        label, values[:, None] if values.ndim == 1 else values, [str(name)] if name else None, get_index(data)
    )


def _read_columns(data: Any, label: str) -> InputArray:
    """Return a data frame or a mapping of columns as a matrix."""
    check_in_memory(data, label)
    keys = get_column_keys(data)
    names = [str(key) for key in keys]
    index = get_index(data)
    if len(set(names)) < len(names):
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"{label} has more than one column named {format_items(duplicates)}. Rename or drop them.")
    if index is not None and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in data.dtypes):
        values = np.asarray(data, np.float64)  # without a copy if the frame is one float64 block
    else:
        columns = {f"column {name!r} of {label}": data[key] for key, name in zip(keys, names)}
        if index is None:
            index = check_indexes({column_label: get_index(column) for column_label, column in columns.items()})
        vectors = [np.atleast_1d(read_numbers(column, column_label)) for column_label, column in columns.items()]
        shapes = sorted({vector.shape for vector in vectors})
        if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            raise ValueError(f"The columns of {label} must be vectors of one length; got {format_items(shapes)}.")
        values = np.array(vectors).T if vectors else np.empty((len(data), 0))
    return InputArray(label, values, None if keys == list(range(len(keys))) else names, index)


def read_vector(data: Any, label: str) -> InputArray:
    """Return `data`, which is a vector or a single column, as a vector."""
    matrix = read_matrix(data, label)
    if matrix.values.shape[1] != 1:
        raise ValueError(f"{label} must be a vector or a single column; got shape {matrix.values.shape}.")
    return matrix._replace(values=matrix.values[:, 0])


def read_named_column(data: Any, label: str) -> tuple[Column, str | None, Any]:
    """Return the values, the name and the pandas index of `data`, which is a vector or a single column of any type."""
    if not has_columns(data):
        name = getattr(data, "name", None)
    elif len(keys := get_column_keys(data)) == 1:
        name = keys[0]
        data = data[name]
    else:
        raise ValueError(f"{label} must be a vector or a single column; got the columns {format_items(keys)}.")
    if np.isscalar(data):
        raise ValueError(f"{label} must be a vector or a single column; got {data!r}.")
    return read_column(data, label), str(name) if name else None, get_index(data)


def read_labels(data: Any, label: str) -> tuple[InputArray, list[Any]]:
    """Return `data` encoded as 0, 1, ..., and its levels in that order: a categorical's own order, or sorted."""
    import pandas as pd

    values, name, index = read_named_column(data, label)
    codes, levels = pd.factorize(values, sort=True)
    # Infinite values are not encoded, so that `align_inputs` rejects them. The code of a missing value is -1.
    encoding = np.array(
        [*(level if level in (np.inf, -np.inf) else k for k, level in enumerate(levels.tolist())), np.nan]
    )
    return InputArray(label, encoding[codes], [name] if name else None, index), levels.tolist()


def find_similar_labels(labels: Iterable[Any]) -> list[str]:
    """Return the first group of distinct `labels` that differ only in case, whitespace or Unicode form, if any."""
    groups = defaultdict(list)
    for label in labels:
        if isinstance(label, str):
            text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
            # Unprintable characters include the zero-width space and the byte-order mark.
            groups[text if text.isprintable() else "".join(filter(str.isprintable, text))].append(label)
    return next((group for group in groups.values() if len(group) > 1), [])


def diagnose_similar_labels(labels: Iterable[Any], argument: str) -> list[DataWarning]:
    """Return a warning if some of the `labels` of `argument` appear to be spellings of one label."""
    if not (similar := find_similar_labels(labels)):
        return []
    return [
        DataWarning(
            f"{argument} has the labels {format_items(similar)}, which differ only in case, whitespace or Unicode "
            "form. They are treated as distinct; if they are one label, give them one spelling."
        )
    ]


def check_indexes(indexes: Mapping[str, Any]) -> Any:
    """Return the common pandas index in `indexes`, which maps labels to an index or None. Raise if two differ."""
    labels = [label for label, index in indexes.items() if index is not None]
    for label in labels[1:]:
        if not indexes[label].equals(indexes[labels[0]]):
            raise ValueError(
                f"{labels[0]} and {label} have different indexes, so their rows may not correspond. Align them, or "
                "pass plain arrays to pair rows by position."
            )
    return indexes[labels[0]] if labels else None


def check_missing_option(missing: str | None) -> None:
    """Raise ValueError unless `missing` is a valid option. None means that the caller has no such option."""
    if missing not in ("raise", "drop", None):
        raise build_unknown_name_error("missing", missing, ["raise", "drop"])


def build_missing_values_error(location: str, row_names: Any, missing: str | None) -> ValueError:
    """Return the error for missing values in the rows `row_names` of the column that `location` describes."""
    option = ' with missing="drop"' if missing else ""
    # A quoted name that ends in a parenthesis is a computed term of a formula.
    hint = " A term is also NaN where it is undefined, as the log of a negative number is." if ")'" in location else ""
    return ValueError(
        f"Missing values in {location}, in rows {format_items(row_names)}.{hint} "
        f"Fill in each NaN, or drop the rows{option}."
    )


def build_no_rows_error(input_row_count: int, empty_columns: Sequence[str] = ()) -> ValueError:
    """Return the error for data with no complete rows. `empty_columns` describes the columns that have no values."""
    if not input_row_count:
        return ValueError("There are no rows of data.")
    if not empty_columns:
        return ValueError("Every row has a missing value.")
    others = f" and {len(empty_columns) - 4} more" if len(empty_columns) > 4 else ""
    return ValueError(
        f"Every row has a missing value: there are no values in {', '.join(empty_columns[:4])}{others}. "
        "Remove each empty column from the model."
    )


def describe_empty_columns(arguments: Iterable[InputArray]) -> list[str]:
    """Return a phrase for each column of `arguments` in which every value is missing."""
    return [
        data.describe_column(j) for data in arguments for j in np.flatnonzero(np.isnan(data.values).all(0)).tolist()
    ]


def check_size(data: InputArray) -> None:
    """Raise ValueError if a finite value of `data` exceeds `MAX_MAGNITUDE` in absolute value."""
    if np.abs(data.values[np.isfinite(data.values)]).max(initial=0) > MAX_MAGNITUDE:
        raise ValueError(f"Values are limited to {MAX_MAGNITUDE:g} in size; {data.label} has larger ones. Rescale it.")


def _find_incomplete_rows(data: InputArray, row_names: Any, missing: str | None) -> Array:
    """Return which rows have a NaN. Raise ValueError for infinite values, and for NaN unless `missing` is "drop"."""
    check_size(data)
    values = data.values.reshape(len(data.values), -1)
    is_invalid = np.isinf(values) if missing == "drop" else ~np.isfinite(values)
    if not is_invalid.any():
        return np.isnan(values).any(1)
    column_index = int(is_invalid.any(0).argmax())
    location = data.describe_column(column_index)
    is_infinite = np.isinf(values[:, column_index])
    if is_infinite.any():
        raise ValueError(
            f"Infinite values in {location}, in rows {format_items(np.asarray(row_names)[is_infinite])}. "
            "Correct each inf, or drop the rows."
        )
    raise build_missing_values_error(location, np.asarray(row_names)[is_invalid[:, column_index]], missing)


def align_inputs(
    arguments: Sequence[InputArray], missing: str | None = None
) -> tuple[dict[str, InputArray], Any, Sequence[Any]]:
    """Check that `arguments` have the same rows and are finite, and drop incomplete rows if `missing` is "drop".

    `missing` is None where users have no such option. Return the arguments by label, their pandas index or None, and
    the identifiers of the rows in messages.
    """
    check_missing_option(missing)
    row_count = len(arguments[0].values)
    for data in arguments:
        if len(data.values) != row_count:
            raise ValueError(
                f"{arguments[0].label} has {row_count} rows, but {data.label} has {len(data.values)}. They must match."
            )
    index = check_indexes({data.label: data.index for data in arguments})
    row_names: Any = next(names for names in (arguments[0].row_names, index, range(row_count)) if names is not None)
    incomplete_masks = [
        _find_incomplete_rows(data, row_names, missing)
        for data in arguments
        if row_count and not is_all_within(data.values.reshape(row_count, -1), MAX_MAGNITUDE)
    ]
    if incomplete_masks:
        is_complete = ~np.any(incomplete_masks, axis=0)
        arguments = [data.take(is_complete) for data in arguments]
        index = None if index is None else index[is_complete]
        row_names = np.asarray(row_names)[is_complete]
    return {data.label: data for data in arguments}, index, row_names


def check_weights(weights: InputArray, row_names: Sequence[Any]) -> None:
    """Raise ValueError if any of `weights` is negative."""
    if (indices := np.flatnonzero(weights.values < 0)).size:
        raise ValueError(
            f"{weights.label} must not be negative; got {format_items(weights.values[indices], 4)} in rows "
            f"{format_items([row_names[i] for i in indices[:4].tolist()])}. Use 0 to exclude a row."
        )


def match_columns(data: Any, column_names: Sequence[str] | None, column_count: int, label: str) -> InputArray:
    """Return new rows `data` with the fitted column order: by name if both have names, and otherwise by position."""
    if has_columns(data) and not isinstance(data, InputArray):
        keys = get_column_keys(data)
        if column_names:
            keys_by_name = {str(key): key for key in keys}
            if missing_names := [name for name in column_names if name not in keys_by_name]:
                raise ValueError(
                    f"{label} lacks the column {format_items(missing_names)}, which the model was fitted with."
                )
            required_keys = [keys_by_name[name] for name in column_names]
        else:  # the keys 0, 1, ... are column positions
            required_keys = sorted(keys) if set(keys) == set(range(column_count)) else keys
        if required_keys != keys:
            data = {key: data[key] for key in required_keys} if get_index(data) is None else data[required_keys]
    matrix = read_matrix(data, label)
    if matrix.values.shape[1] != column_count:
        raise ValueError(
            f"{label} has {matrix.values.shape[1]} columns, but the model was fitted with {column_count}. "
            "Give a row for each observation."
        )
    return matrix
