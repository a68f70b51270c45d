"""The values of one factor of a formula, before formulaic encodes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.utils.cast import as_columns

from rdpd._design.row_dependence import compare_numbers
from rdpd._design.table import is_numeric, take_rows
from rdpd._utils.arrays import Array
from rdpd._utils.containers import Column, read_column, read_numbers


@dataclass(frozen=True)
class FactorColumns:
    """One column with the key None, or several numeric columns, such as those of a spline basis."""

    columns: Mapping[Any, Column]
    metadata: Any = None  # formulaic's, from a transform such as C

    @classmethod
    def from_result(cls, result: Any, row_count: int, label: str) -> Self:
        """Read the `result` of an expression that was evaluated on `row_count` rows. A scalar serves for every row."""
        metadata = getattr(result, "__formulaic_metadata__", None)
        values = _unwrap(result)
        if isinstance(values, dict) or getattr(values, "ndim", 1) > 1:
            columns = {key: read_numbers(_unwrap(column), label) for key, column in as_columns(result).items()}
        else:
            columns = {None: read_column(np.full(row_count, values) if np.isscalar(values) else values, label)}
        for column in columns.values():
            if column.shape != (row_count,):
                raise ValueError(
                    f"{label} has shape {column.shape}, but must have a value for each of {row_count} rows."
                )
        return cls(columns, metadata)

    @property
    def vector(self) -> Column | None:
        """The column, or None if there are several."""
        return self.columns.get(None)

    @property
    def is_categorical(self) -> bool:
        if self.metadata is not None and self.metadata.kind.value == "categorical":
            return True
        return self.vector is not None and self.vector.dtype.kind == "O"

    @property
    def is_numeric(self) -> bool:
        return not self.is_categorical and all(map(is_numeric, self.columns.values()))

    def take(self, selection: Array) -> Self:
        return replace(self, columns={key: take_rows(column, selection) for key, column in self.columns.items()})

    def find_missing_rows(self) -> Array:
        return np.any([pd.isna(column) for column in self.columns.values()], axis=0)

    def compare_rows(self, other: "FactorColumns", tolerance: float = 0.0) -> Array:
        """Return which rows equal those of `other` up to rounding error. Missing values equal each other."""
        is_equal = np.full(len(next(iter(self.columns.values()))), self.columns.keys() == other.columns.keys())
        for key in self.columns.keys() & other.columns.keys():
            left, right = self.columns[key], other.columns[key]
            if is_numeric(left) and is_numeric(right):
                is_equal &= compare_numbers(read_numbers(left, "left"), read_numbers(right, "right"), tolerance)
            else:
                codes = pd.factorize(np.concatenate([np.asarray(left, object), np.asarray(right, object)]))[0]
                is_equal &= codes[: len(left)] == codes[len(left) :]
        return is_equal

    def to_formulaic(self, label: str) -> Any:
        """Return complete columns in the form that formulaic encodes. Numbers are floats, so no product overflows."""
        values: Any
        if (vector := self.vector) is None:
            values = dict(self.columns)
        elif not self.is_categorical:
            values = read_numbers(vector, label)
        elif isinstance(vector, pd.Categorical):
            values = pd.Series(vector.remove_unused_categories())  # which would give columns of zeros
        else:
            is_object = vector.dtype.kind == "O" and vector.dtype != "str"  # formulaic takes periods for numbers
            values = pd.Series(vector, dtype=object if is_object else None)
        return values if self.metadata is None else FactorValues(values, metadata=self.metadata)


def _unwrap(values: Any) -> Any:
    return values.__wrapped__ if isinstance(values, FactorValues) else values
