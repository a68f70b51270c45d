"""A model's rows followed by new ones, as the arguments of a constructor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rdpd._core.data import RowData, check_arguments, check_values, read_vectors
from rdpd._families.categorical import Categorical
from rdpd._families.multivariate import MultivariateNormal
from rdpd._utils.arrays import Array
from rdpd._utils.validation import align_inputs, match_columns, read_labels, read_vector

type ColumnNames = Mapping[str, Sequence[str] | None]  # by argument


def join_rows(data: RowData, column_names: ColumnNames, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Return the joined arguments, and the number of new rows dropped. Messages count from the first new row."""
    given = {name: value for name, value in arguments.items() if value is not None}
    missing = given.pop("missing", "raise")
    if data.rows.trials is not None and not np.ptp(data.rows.trials):
        given.setdefault("trials", data.rows.trials[0])
    vectors = {"y": data.y, "offset": data.rows.offset, "trials": data.rows.trials, "groups": data.groups}
    old = {**data.rows.matrices, **{name: values for name, values in vectors.items() if values is not None}}
    check_arguments(old, given, ["weights"])
    labels = {"groups": data.group_labels} if "groups" in old else {}
    if isinstance(data.family, Categorical):
        labels["y"] = data.family.labels
    elif isinstance(data.family, MultivariateNormal):
        column_names = {"y": data.outcomes if isinstance(data.outcomes, list) else None}
    numeric_vectors = {name: given.get(name) for name in ("weights", "offset", "trials")}
    inputs = []
    new_labels = {}
    for name in (name for name in old if name not in numeric_vectors):
        value = [given[name]] if np.isscalar(given[name]) else given[name]
        if name in labels:
            item, new_labels[name] = read_labels(value, name)
        elif name in column_names:
            item = match_columns(value, column_names[name], old[name].shape[1], name)
        else:
            item = read_vector(value, name)
        inputs.append(item)
    given_count = len(inputs[0].values)
    aligned, new_index, row_names = align_inputs(inputs + read_vectors(numeric_vectors, given_count), missing)
    check_values(data.family, aligned, row_names)
    new = {name: item.values for name, item in aligned.items()}
    if "weights" in new or data.frequencies is not None:
        old["weights"] = (
            np.ones(len(data.y)) if data.frequencies is None else data.frequencies * (data.weight_unit or 1)
        )
        new.setdefault("weights", np.ones(len(row_names)))
    for name in labels:
        old[name] = _decode_labels(old[name], labels[name])
        new[name] = _decode_labels(new[name], new_labels[name])
    joined: dict[str, Any] = {name: np.concatenate([old[name], new[name]]) for name in old}
    index = None if data.index is None or new_index is None else data.index.append(new_index)
    _restore_labels(joined, column_names, index, labels.get("y"))
    return joined | {"weight_type": data.weight_type}, given_count - len(row_names)


def _decode_labels(codes: Array, labels: Sequence[Any]) -> Array:
    return np.fromiter(labels, object, len(labels))[codes.astype(np.intp)]


def _restore_labels(
    arguments: dict[str, Any], column_names: ColumnNames, index: Any, classes: Sequence[Any] | None
) -> None:
    """Give `arguments`, in place, their column names, the order of the `classes` and the `index`."""
    if index is not None or classes:
        import pandas as pd

        y = arguments["y"]
        y = pd.Categorical(y, list(dict.fromkeys([*classes, *y]))) if classes else y
        if index is not None:
            y = pd.Series(y, index) if y.ndim == 1 else pd.DataFrame(y, index, list(column_names["y"] or ()) or None)
        arguments["y"] = y
    for name, names in column_names.items():
        if names and isinstance(arguments[name], np.ndarray):
            arguments[name] = dict(zip(names, arguments[name].T))
