"""A bounded subsample of all the partitions, on which the in-memory code finds an initial point and working units."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rdpd._core.data import MAX_CLASSES
from rdpd._core.weights import WeightSums, check_weight_type, compute_weight_unit
from rdpd._dask.partitions import Blocks, Partitions
from rdpd._dask.reader import MATRIX_NAMES, VECTOR_NAMES, Reader
from rdpd._design.dense import DenseDesign
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.exceptions import format_items
from rdpd._utils.lazy import build_dask_error
from rdpd._utils.validation import build_no_rows_error

BASE_ROW_COUNT = 20_000
ROWS_PER_COLUMN = 15  # also what a rare level needs for a robust initial fit
MAX_SEARCH_PASSES = 4


class PartitionSummary(NamedTuple):
    given_count: int  # of rows, before any are dropped
    row_count: int = 0
    weight_sums: WeightSums = WeightSums()
    columns: Mapping[str, Any] = {}  # by argument: the number of columns, and their names
    # Rows that the subsample needs, or the family would be set up wrongly: the range of y, every class, and the most
    # trials. Each key has a value to maximize and the index of the row that does.
    required_rows: Mapping[Any, tuple[float, int]] = {}


@dataclass(frozen=True)
class Source:
    """All the rows: where they are, and how to read them."""

    partitions: Partitions
    reader: Reader
    row_counts: Sequence[int]  # by partition
    total_weight: float  # the sum of the frequencies
    dropped: int

    @property
    def first_indices(self) -> Array:
        """The index, among all the rows, of each partition's first."""
        return np.cumsum([0, *self.row_counts[:-1]])


def draw_subsample(
    partitions: Partitions, reader: Reader, has_intercept: bool, weight_type: str | None
) -> tuple[Source, dict[str, Any]]:
    """Check every row, and return some as a model's arguments. Only rare levels make them depend on the partitions."""
    check_weight_type(weight_type)
    summaries = partitions.collect_results(functools.partial(_summarize_partition, reader))
    row_counts = [summary.row_count for summary in summaries]
    row_count = sum(row_counts)
    given_count = sum(summary.given_count for summary in summaries)
    if not row_count:
        first, *others = partitions.collect_results(reader.find_empty_columns)
        raise build_no_rows_error(given_count, [column for column in first if all(column in other for other in others)])
    columns = next(summary.columns for summary in summaries if summary.row_count)
    required_rows: dict[Any, tuple[float, int]] = {}
    for summary, first_index in zip(summaries, np.cumsum([0, *row_counts])):
        if summary.row_count and summary.columns != columns:
            raise ValueError("The partitions differ in their columns. Give each the same ones, in the same order.")
        for key, (value, index) in summary.required_rows.items():
            if key not in required_rows or value > required_rows[key][0]:
                required_rows[key] = value, first_index + index
    if classes := [key[1] for key in required_rows if key[0] == "class"]:
        reader = replace(reader, classes=_sort_classes(classes, partitions.collections.get("y")))
    weight_sums = functools.reduce(WeightSums.add, (summary.weight_sums for summary in summaries))
    reader = replace(reader, weight_unit=compute_weight_unit(weight_sums, weight_type, row_count))
    total_weight = weight_sums.total / (reader.weight_unit or 1)
    source = Source(partitions, reader, row_counts, total_weight, given_count - row_count)
    subsample_size = BASE_ROW_COUNT + ROWS_PER_COLUMN * sum(column_count for column_count, _ in columns.values())
    indices = select_stratified_indices(row_count, subsample_size)
    indices = np.union1d(indices, [index for _, index in required_rows.values()]).astype(np.intp)
    for _ in range(MAX_SEARCH_PASSES):
        arrays = _gather_rows(source, indices)
        rare_indices = _find_rare_rows(source, arrays, has_intercept) if len(indices) < row_count else indices
        if np.isin(rare_indices, indices).all():
            return source, _restore_names(arrays, columns, reader.classes)
        indices = np.union1d(indices, rare_indices)
    raise build_dask_error(
        "A design with so many rare patterns", "no small subsample spans it", "Merge the rarest levels"
    )


def _sort_classes(classes: list[Any], y: Any) -> list[Any]:
    """Return `classes` in the order of a categorical's categories, if they are known, and otherwise sorted."""
    dtype = getattr(y, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and set(classes) <= set(dtype.categories):
        return [label for label in dtype.categories.tolist() if label in classes]
    return pd.factorize(np.array(classes, object), sort=True)[1].tolist()


def _summarize_partition(reader: Reader, blocks: Blocks) -> PartitionSummary:
    given_count = len(next(iter(blocks.values())))
    data, column_names = reader.read_with_names(blocks)
    if data is None:
        return PartitionSummary(given_count)
    required_rows: dict[Any, tuple[float, int]] = {}
    if data.outcomes is not None:
        codes, indices = np.unique(data.y, return_index=True)
        if len(codes) > MAX_CLASSES:
            raise ValueError(f"y must have from 2 to {MAX_CLASSES} classes; got {format_items(data.outcomes)}.")
        required_rows = {("class", data.outcomes[int(code)]): (0, int(index)) for code, index in zip(codes, indices)}
    elif data.y.ndim == 1:
        criteria = {"max": data.y, "min": -data.y, "trials": data.rows.trials}
        required_rows = {(key,): (x.max(), int(x.argmax())) for key, x in criteria.items() if x is not None}
    weight_sums = WeightSums.from_weights(np.ones(data.row_count) if data.frequencies is None else data.frequencies)
    column_counts = {name: matrix.shape[1] for name, matrix in data.rows.matrices.items()}
    columns = {name: (column_counts.get(name, 0), names) for name, names in column_names.items()}
    return PartitionSummary(given_count, data.row_count, weight_sums, columns, required_rows)


def check_row_count(expected: int, actual: int) -> None:
    if actual != expected:
        raise ValueError(f"{expected} rows became {actual} when read again. The data must not change between passes.")


def _take_rows(reader: Reader, row_count: int, indices: Array, blocks: Blocks) -> dict[str, Array] | None:
    data = reader(blocks)
    check_row_count(row_count, data.row_count if data else 0)
    if data is None:
        return None
    vectors = dict(zip(VECTOR_NAMES, [data.frequencies, data.rows.offset, data.rows.trials]))
    arrays = {"y": data.y, **data.rows.matrices, **vectors}
    return {name: array[indices] for name, array in arrays.items() if array is not None}


def _gather_rows(source: Source, indices: Array) -> dict[str, Array]:
    """Return the arguments' values at sorted `indices` among all the rows."""
    by_partition = np.split(indices, indices.searchsorted(source.first_indices[1:]))
    tasks = [
        functools.partial(_take_rows, source.reader, row_count, partition_indices - first_index)
        for row_count, partition_indices, first_index in zip(source.row_counts, by_partition, source.first_indices)
    ]
    chunks = [chunk for chunk in source.partitions.collect_results(tasks) if chunk]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _find_rare_rows(source: Source, arrays: Mapping[str, Array], has_intercept: bool) -> Array:
    """Return rows of the levels of which the subsample has too few, or none, which would look like aliased columns."""
    criteria = {}
    for name, X in arrays.items():
        if name in MATRIX_NAMES and X.shape[1]:
            design = DenseDesign(X, has_intercept or name != "X")
            medians = np.median(X, 0)
            sparse_indices = np.flatnonzero(np.count_nonzero(medians != X, 0) < ROWS_PER_COLUMN)
            if len(sparse_indices) or design.aliased_indices:
                criteria[name] = design.transform_rows(X[:1], 1), sparse_indices, medians
    if not criteria:
        return np.zeros(0, np.intp)
    matches = source.partitions.collect_results(functools.partial(_match_rare_patterns, source.reader, criteria))
    by_partition = [
        [first + indices for indices in found] for found, first in zip(matches, source.first_indices) if found
    ]
    return np.concatenate([_limit_rare_rows(np.concatenate(by_pattern)) for by_pattern in zip(*by_partition)])


def _limit_rare_rows(indices: Array) -> Array:
    return indices[select_stratified_indices(len(indices), 2 * ROWS_PER_COLUMN)]


def _match_rare_patterns(
    reader: Reader, criteria: Mapping[str, tuple[DenseDesign, Array, Array]], blocks: Blocks
) -> list[Array]:
    """Return some rows for each sparse column that they are nonzero in, and for each dependence that they violate."""
    if (data := reader(blocks)) is None:
        return []
    masks: list[Array] = []
    for name, (design, sparse_indices, medians) in criteria.items():
        X = data.rows.matrices[name]
        masks += [*(X[:, sparse_indices] != medians[sparse_indices]).T, *design.find_dependence_violations(X)]
    return [_limit_rare_rows(np.flatnonzero(mask)) for mask in masks]


def _restore_names(arrays: Mapping[str, Array], columns: Mapping[str, Any], classes: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(arrays)
    for name, (_, names) in columns.items():
        if names:
            arguments[name] = dict(zip(names, arrays[name].reshape(-1, len(names)).T))
    if classes is not None:
        arguments["y"] = pd.Series(pd.Categorical.from_codes(arrays["y"].astype(np.intp), pd.Index(list(classes))))
    return arguments
