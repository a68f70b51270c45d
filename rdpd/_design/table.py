"""The columns that a formula reads from a data frame or a dict. Unlike a model's arguments, they may hold text."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rdpd._utils.arrays import Array
from rdpd._utils.containers import Column, get_column_keys, get_index, has_columns, read_column, read_numbers
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.validation import check_in_memory, check_indexes


class Table(NamedTuple):
    """Every row of the columns that a formula reads, including the incomplete rows."""

    columns: Mapping[str, Column]  # a caller's variable may also be a matrix or a DataFrame
    missing_masks: Mapping[str, Array]  # of the columns that have missing values
    index: Any  # the pandas index, or None if the data had none
    row_count: int

    @property
    def row_names(self) -> Any:
        """The identifiers of the rows in messages."""
        return range(self.row_count) if self.index is None else self.index

    def find_complete_rows(self, names: Iterable[str]) -> Array:
        """Return which rows have a value in each of the columns `names`."""
        is_complete = np.ones(self.row_count, bool)
        for name in self.missing_masks.keys() & names:
            is_complete &= ~self.missing_masks[name]
        return is_complete


def get_column_names(data: Any) -> list[str]:
    """Return the column names of `data`, which must be a data frame or a dict."""
    if not has_columns(data):
        raise TypeError(f"A formula needs a data frame or a dict of columns; got {type(data).__name__}.")
    return [str(key) for key in get_column_keys(data)]


def count_rows(data: Any) -> int:
    """Return the number of rows in a data frame or a dict of columns."""
    return np.size(next(iter(data.values()), ())) if isinstance(data, Mapping) else len(data)


def is_numeric(values: Column) -> bool:
    return values.dtype.kind in "biuf"


def take_rows(values: Any, selection: Array) -> Any:
    """Return the rows of a column, matrix or DataFrame in `selection`, which is a mask or an array of indices.

    A nullable dtype becomes a NumPy dtype, which is float64 if a selected value is missing.
    """
    if isinstance(values, pd.DataFrame):
        return values.iloc[selection].reset_index(drop=True)
    if selection.dtype != bool or not selection.all():
        values = values[selection]
    if isinstance(values, np.ndarray) or not is_numeric(values):
        return values
    return values.to_numpy(np.float64, na_value=np.nan) if values.isna().any() else values.to_numpy()


def read_table(data: Any, names: Iterable[str], external_columns: Mapping[str, Any]) -> Table:
    """Return the columns `names`, each read from `external_columns` if there, else from `data`."""
    check_in_memory(data, "data")
    keys = {str(key): key for key in get_column_keys(data)}
    inputs = {}
    for name in names:
        if name not in keys and name not in external_columns:
            raise build_unknown_name_error("column", name, keys)
        inputs[name] = external_columns[name] if name in external_columns else data[keys[name]]
        if isinstance(inputs[name], Mapping):  # from row labels to values, as DataFrame.to_dict gives
            inputs[name] = pd.Series(inputs[name])
        elif name not in external_columns and has_columns(inputs[name]):
            raise ValueError(f"data has more than one column named {name!r}. Rename or drop them.")
    index = check_indexes({"data": get_index(data)} | {repr(name): get_index(inputs[name]) for name in inputs})
    columns = {name: _read_variable(values, f"Column {name!r}") for name, values in inputs.items()}
    row_count = len(next(iter(columns.values()))) if columns else count_rows(data)
    for name, values in columns.items():
        if len(values) != row_count:
            raise ValueError(f"Column {name!r} has {len(values)} rows, but others have {row_count}. They must match.")
    masks = {name: pd.isna(values) for name, values in columns.items() if values.ndim == 1}
    return Table(columns, {name: mask for name, mask in masks.items() if mask.any()}, index, row_count)


def _read_variable(values: Any, label: str) -> Any:
    """Return `values` as a column or, if they have two dimensions, as a DataFrame or a float64 matrix."""
    if has_columns(values):
        return pd.DataFrame({key: read_column(values[key], label) for key in get_column_keys(values)})
    return read_numbers(values, label) if getattr(values, "ndim", 1) > 1 else read_column(values, label)
