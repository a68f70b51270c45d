"""Access to the columns of any container: NumPy, masked arrays, lists, dicts and, through narwhals, data frames."""

import numbers
import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from rdpd._utils.arrays import Array

MAX_MAGNITUDE = 1e302  # so that sums and the endpoints of intervals don't overflow
NUMBER_TYPES = (numbers.Real, Decimal, np.bool_)

type Column = Any  # a NumPy array, or a pandas array if NumPy lacks the dtype; see `read_column`


def is_missing(value: Any) -> bool:
    """Return whether the scalar `value` is None, NaN, NA, NaT or masked."""
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant") or value != value


def get_index(data: Any) -> Any:
    """Return the pandas index of `data`, or None if it is not a pandas object."""
    return data.index if hasattr(data, "iloc") else None


def has_columns(data: Any) -> bool:
    """Return whether `data` is a data frame or a mapping of columns."""
    # The type is checked first, since a lazy frame would resolve its schema to compute the attribute.
    return isinstance(data, Mapping) or hasattr(type(data), "columns") or hasattr(data, "columns")


def get_column_keys(data: Any) -> list[Any]:
    """Return the keys of a data frame or a mapping of columns; `data[key]` is a column."""
    if isinstance(data, Mapping):
        return list(data)
    if hasattr(data, "iloc"):  # unlike narwhals, pandas and Dask allow duplicate names among the unused columns
        return list(data.columns)
    import narwhals.stable.v2 as nw

    frame = nw.from_native(_convert_to_chunked(data), pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"The data are a {type(data).__name__}, whose rows are not computed yet. Call its collect().")
    return list(frame.columns)


def _convert_to_chunked(data: Any) -> Any:
    """Return Arrow `data` as a table or a chunked array, the forms that narwhals supports; other `data` unchanged."""
    if (pa := sys.modules.get("pyarrow")) is None:
        return data
    if hasattr(getattr(data, "dtype", None), "pyarrow_dtype"):  # a pandas column with an Arrow type
        data = pa.array(data)
    if isinstance(data, pa.RecordBatch):
        return pa.table(data)
    return pa.chunked_array([data]) if isinstance(data, pa.Array) else data


def _wrap_series(data: Any) -> Any:
    """Return `data` as a narwhals series, or None if it is not a series or NumPy represents it without loss."""
    if isinstance(getattr(data, "dtype", None), np.dtype) or not hasattr(data, "to_numpy") or has_columns(data):
        return None
    import narwhals.stable.v2 as nw

    if (pd := sys.modules.get("pandas")) and isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        data = pd.Series(data, copy=False)  # narwhals doesn't support a bare pandas array or index
    series = nw.from_native(_convert_to_chunked(data), series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return None
    return series.cast(nw.Float64) if series.dtype in (nw.Decimal, nw.Int128, nw.UInt128) else series


def _is_categorical(series: Any) -> bool:
    import narwhals.stable.v2 as nw

    return series.dtype in (nw.Categorical, nw.Enum)


def _build_non_numeric_error(label: str, description: str) -> TypeError:
    if "y" in label.split():
        remedy = 'For classes, use family="multinomial", or compare with one label to get 0 and 1'
    else:
        remedy = "Convert it, or code its categories with from_formula or a one-hot encoder"
    return TypeError(f"{label} {description}, but must be numeric. {remedy}.")


def read_numbers(data: Any, label: str) -> Array:
    """Return `data` as a float64 array of the same shape, with NaN for missing values. `label` names it in errors."""
    if (series := _wrap_series(data)) is not None:
        if _is_categorical(series):
            raise _build_non_numeric_error(label, "is categorical")
        data = series.to_numpy()
    if hasattr(data, "toarray"):
        raise TypeError(f"{label} is sparse, but must be dense. Call its toarray().")
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{label} must be rectangular; its rows differ in length.") from error
    mask = np.ma.getmaskarray(data) if isinstance(data, np.ma.MaskedArray) else None
    if array.dtype.kind in "biuf":
        array = array.astype(np.float64, copy=False)
        return array if mask is None else np.where(mask, np.nan, array)
    if array.dtype.kind not in "OUST":
        raise TypeError(f"{label} has type {array.dtype}, but must hold real numbers. Convert it first.")
    # The object dtype stops one string in a list from converting its numbers to strings too.
    objects = np.asarray(data, object)
    return _convert_objects(objects if mask is None else np.where(mask, np.nan, objects), label)


def is_plain_number(text: str) -> bool:
    """Return whether `text` is a number that any parser accepts, and so not the reason that its column is text."""
    return bool(re.fullmatch(r"-?[0-9]+\.?[0-9]*", text))


def _convert_objects(objects: Array, label: str) -> Array:
    """Return an array of Python numbers and missing values as float64."""
    result = np.full(objects.size, np.nan)
    values = objects.ravel().tolist()
    for i, value in enumerate(values):
        if isinstance(value, int):
            # The clipped value still fails `check_size`, but doesn't overflow a float.
            result[i] = max(min(value, 10 * MAX_MAGNITUDE), -10 * MAX_MAGNITUDE)
        elif isinstance(value, NUMBER_TYPES):
            result[i] = float(value)
        elif isinstance(value, str | bytes) or np.ndim(value) or not is_missing(value):
            index = next((k for k, text in enumerate(values) if isinstance(text, str) and not is_plain_number(text)), i)
            kind = "text" if isinstance(values[index], str | bytes) else f"a {type(value).__name__}"
            location = f" in column {index % objects.shape[1]}" if objects.ndim == 2 else ""
            raise _build_non_numeric_error(label, f"holds {kind}, such as {values[index]!r}{location}")
    return result.reshape(objects.shape)


def read_column(data: Any, label: str) -> Column:
    """Return the vector `data`, which may hold numbers, text, categories or times, in a form common to all containers.

    Numbers have 64 bits. Categories keep their order, and times their zone. `pandas.isna` finds the missing values;
    integers and Booleans that have some get a nullable dtype.
    """
    import pandas as pd

    dtype = getattr(data, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype | pd.DatetimeTZDtype):
        return pd.array(data, copy=False)
    if isinstance(dtype, pd.StringDtype):  # its missing value becomes NaN, so that a comparison gives plain Booleans
        return pd.array(data, "str", copy=False)
    if (series := _wrap_series(data)) is not None:
        is_present = ~series.is_null().to_numpy()
        values = _convert_series(series, is_present, label)
    else:
        array = np.asarray(data, None if hasattr(data, "shape") else object)
        array = array[:, 0] if array.shape[1:] == (1,) else np.atleast_1d(array)
        if array.ndim != 1:
            raise ValueError(f"{label} must be a vector or a single column; got shape {array.shape}.")
        is_present = ~pd.isna(array) if array.dtype.kind == "O" else np.ones(len(array), bool)
        if isinstance(data, np.ma.MaskedArray):
            is_present &= ~np.ma.getmaskarray(data).ravel()
        values = _normalize_dtype(array if is_present.all() else array[is_present], label)
    if is_present.all():
        return values
    indices = np.where(is_present, is_present.cumsum() - 1, -1)
    return pd.api.extensions.take(pd.array(values) if values.dtype.kind in "biu" else values, indices, allow_fill=True)


def _convert_series(series: Any, is_present: Array, label: str) -> Column:
    """Return the rows `is_present` of a narwhals `series`. Its `to_pandas` would need pyarrow, which is optional."""
    import narwhals.stable.v2 as nw
    import pandas as pd

    # With nulls, integers would become floats. Text is filtered afterwards, since pyarrow can't filter string views.
    values = series.to_numpy()[is_present] if series.dtype == nw.String else series.drop_nulls().to_numpy()
    if _is_categorical(series):
        # The categories of a polars Categorical are shared between columns, and their order has no meaning.
        has_order = series.dtype == nw.Enum or not series.implementation.is_polars()
        levels = series.cat.get_categories().drop_nulls().to_numpy() if has_order else None
        return pd.Categorical(values, levels, ordered=has_order and nw.is_ordered_categorical(series))
    if time_zone := getattr(series.dtype, "time_zone", None):
        return pd.array(values).tz_localize("UTC").tz_convert(time_zone)
    return _normalize_dtype(values, label)


def _normalize_dtype(values: Array, label: str) -> Column:
    """Return `values`, in which no object is missing, with the widest dtype of their kind."""
    import pandas as pd

    if values.dtype.kind == "O":
        inferred_kind = pd.api.types.infer_dtype(values)
        if inferred_kind in ("string", "empty"):
            return values
        if inferred_kind == "date":
            return pd.to_datetime(values).array
        inferred = pd.Series(values, dtype=object).infer_objects()
        if inferred.dtype.kind == "O" and all(isinstance(value, NUMBER_TYPES) for value in values):
            return _convert_objects(values, label)
        if not isinstance(inferred.dtype, np.dtype):
            return inferred.array
        values = inferred.to_numpy()
    match values.dtype.kind:
        case "f":
            return values.astype(np.float64, copy=False)
        case "i" | "u":
            return values.astype(np.int64 if values.max(initial=0) < 2**63 else np.uint64, copy=False)
        case "m" | "M":
            return pd.Series(values).array
        case "S" | "T" | "U":
            return values.astype(object)
    return values
