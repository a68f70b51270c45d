"""One partition's rows, read and checked by the rules for data in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdpd._core.data import RowData, Rows, check_values, read_design, read_response, read_vectors
from rdpd._dask.partitions import Blocks
from rdpd._families.base import Family
from rdpd._utils.validation import InputArray, align_inputs, describe_empty_columns

MATRIX_NAMES = ("X", "scale_X")
VECTOR_NAMES = ("weights", "offset", "trials")


@dataclass(frozen=True)
class Reader:
    """Unlike a whole sample, a partition may be empty, hold one class or have little weight."""

    family: Family
    missing: str
    classes: Sequence[Any] | None = None  # of the whole sample, once they are known
    expand: Callable[[Blocks], Blocks | None] | None = None  # from a formula's frame to the model's arguments
    weight_unit: float | None = None  # of the whole sample's sampling weights, once it is known

    def __call__(self, blocks: Blocks) -> RowData | None:
        """Return the partition's data; None if no row is left."""
        return self.read_with_names(blocks)[0]

    def read_with_names(self, blocks: Blocks) -> tuple[RowData | None, dict[str, Any]]:
        """Return the partition's data, and the names of each argument's columns."""
        arguments = self.expand(blocks) if self.expand else blocks
        if arguments is None or not any(len(value) for value in arguments.values() if not np.isscalar(value)):
            return None, {}
        matrices, response, vectors, classes = self._read_arguments(arguments)
        inputs, index, row_names = align_inputs([*matrices, response, *vectors], self.missing)
        if not len(row_names):
            return None, {}
        check_values(self.family, inputs, row_names)
        values = {name: item.values for name, item in inputs.items()}
        y, weights, offset, trials = (values.pop(name, None) for name in ("y", *VECTOR_NAMES))
        assert y is not None
        if classes is not None and self.classes is not None:  # an unknown label occurs only in dropped rows
            codes = np.array([self.classes.index(label) if label in self.classes else -1 for label in classes], float)
            y = codes[y.astype(np.intp)]
        weight_unit = None if weights is None else self.weight_unit
        frequencies = weights / weight_unit if weights is not None and weight_unit else weights
        rows = Rows(len(y), values, offset, trials, index)
        data = RowData(self.family, y, rows, frequencies, None, 0, self.classes or classes, weight_unit=weight_unit)
        return data, {item.label: item.columns for item in [*matrices, response]}

    def find_empty_columns(self, blocks: Blocks) -> list[str]:
        """Return a phrase for each column of the arguments that has no value in the partition."""
        if self.expand:  # a formula's empty columns are reported when it is fitted
            return []
        matrices, response, vectors, _ = self._read_arguments(blocks)
        return describe_empty_columns([*matrices, response, *vectors])

    def _read_arguments(self, arguments: Blocks) -> tuple[list[InputArray], InputArray, list[InputArray], Any]:
        """Return the matrices, the response, the other vectors, and the response's classes or None."""
        matrices = [read_design(arguments[name], name) for name in MATRIX_NAMES if name in arguments]
        response, classes = read_response(self.family, arguments["y"])
        vectors = read_vectors({name: arguments.get(name) for name in VECTOR_NAMES}, len(response.values))
        return matrices, response, vectors, classes
