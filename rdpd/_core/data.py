"""The data of a model whose rows are exchangeable, and how they are read and checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rdpd._core.weights import WeightSums, check_weight_type, compute_weight_unit
from rdpd._design.dense import check_column_count
from rdpd._design.matrix import DesignMatrix
from rdpd._families.base import Family, Parameter
from rdpd._families.categorical import Categorical
from rdpd._families.multivariate import MultivariateNormal
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error, emit_warnings, format_items
from rdpd._utils.validation import (
    InputArray,
    align_inputs,
    build_no_rows_error,
    check_weights,
    describe_empty_columns,
    diagnose_similar_labels,
    read_labels,
    read_matrix,
    read_vector,
)

MAX_CLASSES = 50
MAX_VARIABLES = 20  # of a multivariate normal, which then has 230 parameters
MAX_TRIALS = 1e12


@dataclass(frozen=True)
class Rows:
    """The `PredictionRows` of independent observations, in the user's units."""

    row_count: int
    matrices: Mapping[str, Array]  # by the name of the argument
    offset: Array | None = None
    trials: Array | None = None
    index: Any = None
    is_fitted: bool = True  # False for new rows

    def __len__(self) -> int:
        return self.row_count

    def take(self, span: slice) -> Self:
        offset, trials = (None if vector is None else vector[span] for vector in (self.offset, self.trials))
        matrices = {name: matrix[span] for name, matrix in self.matrices.items()}
        return type(self)(len(range(self.row_count)[span]), matrices, offset, trials, None, self.is_fitted)


@dataclass(frozen=True)
class RowData:
    """The `Dataset` of independent observations."""

    family: Family  # completed from the data: by the classes, or the number of variables or of trials
    y: Array
    rows: Rows
    frequencies: Array | None
    groups: Array | None
    dropped: int
    outcomes: Sequence[Any] | None
    group_labels: Sequence[Any] = ()
    weight_type: str | None = None  # as the user gave it
    weight_unit: float | None = None  # for sampling weights, the user's weights over `frequencies`
    # By argument; a model's constructor adds them. "X" is the first linear predictor's, or else a lone intercept.
    designs: dict[str, DesignMatrix] = field(default_factory=dict)

    is_partitioned = False

    @property
    def row_count(self) -> int:
        return self.rows.row_count

    @property
    def index(self) -> Any:
        return self.rows.index

    @property
    def has_sampling_weights(self) -> bool:
        return self.weight_unit is not None


def read_design(X: Any, label: str) -> InputArray:
    """Read a matrix of covariates. One with too many columns is refused before any of it is copied."""
    shape: Sequence[int] = getattr(X, "shape", ())
    if len(shape) == 2:
        check_column_count(shape[1])
    return read_matrix(X, label)


def read_vectors(vectors: Mapping[str, Any], row_count: int) -> list[InputArray]:
    """Read those of the weights, offset and trials that are not None. One number serves for every row."""
    return [
        read_vector(np.full(row_count, vector) if np.isscalar(vector) else vector, name)
        for name, vector in vectors.items()
        if vector is not None
    ]


def check_trials(family: Family, trials: Array | None, row_names: Sequence[Any]) -> None:
    if trials is None and family.has_trials:
        raise ValueError(
            "The binom family needs trials=, the number of trials in each row. For 0/1 data, use bernoulli."
        )
    if trials is None:
        return
    if not family.has_trials:
        raise ValueError(f"trials is for the binom family, not {family.name}.")
    invalid_indices = np.flatnonzero((trials < 1) | (trials > MAX_TRIALS) | (trials != np.rint(trials)))
    if invalid_indices.size:
        raise ValueError(
            f"trials must be whole numbers from 1 to {MAX_TRIALS:g}; got {format_items(trials[invalid_indices], 4)} in "
            f"rows {format_items([row_names[i] for i in invalid_indices[:4].tolist()])}. Drop rows without trials."
        )


def check_arguments(required: Collection[str], given: Collection[str], optional: Collection[str] = ()) -> None:
    """Check that new rows come with the arguments that the fitted rows had."""
    if absent := [name for name in required if name not in given]:
        raise ValueError(f"The model was fitted with {format_items(absent)}, so new rows need that too.")
    if unexpected := sorted(set(given) - {*required, *optional}):
        raise TypeError(f"The model has no use for {format_items(unexpected)} in new rows.")


def read_response(family: Family, y: Any) -> tuple[InputArray, list[Any] | None]:
    """Return the response and, if it consists of classes, their labels."""
    if isinstance(family, Categorical):
        return read_labels(y, "y")
    return (read_matrix if isinstance(family, MultivariateNormal) else read_vector)(y, "y"), None


def _suggest_counts(family: Family, y: Array) -> str:
    """Return the remedy for a response `y` that appears to hold rates or proportions in place of counts, or ""."""
    if (y < 0).any() or (y == np.rint(y)).all():
        return ""
    if family.name in ("poisson", "nbinom"):
        return (
            " If they are rates, give the counts (rate times exposure) as y, and the log of the exposure as offset= "
            "of a Regression, not the exposure as weights=."
        )
    if family.name in ("bernoulli", "binom") and (y <= 1).all():
        return (
            ' If they are proportions, use family="binom" with the counts of successes as y, and the totals as '
            "trials=, not as weights=."
        )
    return ""


def check_values(family: Family, inputs: Mapping[str, InputArray], row_names: Sequence[Any]) -> None:
    """Check the conditions that each row must satisfy on its own."""
    trials = inputs["trials"].values if "trials" in inputs else None
    check_trials(family, trials, row_names)
    if not isinstance(family, Categorical):
        try:
            family.check_support(inputs["y"].values, trials, inputs["y"].describe_column(0), row_names)
        except ValueError as error:
            raise ValueError(f"{error}{_suggest_counts(family, inputs['y'].values)}") from None
    if "weights" in inputs:
        check_weights(inputs["weights"], row_names)


def _compact_codes(codes: Array, labels: Sequence[Any]) -> tuple[Array, list[Any]]:
    """Return codes and labels without those labels that no row has."""
    present, codes = np.unique(codes, return_inverse=True)
    return codes, [labels[int(code)] for code in present]


def read_rows(
    family: Family,
    y: Any,
    matrices: Sequence[InputArray],
    missing: str = "raise",
    groups: Any = None,
    weight_type: str | None = None,
    **vectors: Any,
) -> RowData:
    """Read, align and check a model's arguments; `vectors` are its weights, offset and trials."""
    check_weight_type(weight_type)
    outcomes: Sequence[Any] | None
    response, outcomes = read_response(family, y)
    arguments = [*matrices, response, *read_vectors(vectors, len(response.values))]
    group_labels: list[Any] = []
    if groups is not None:
        group_codes, group_labels = read_labels(groups, "groups")
        arguments.append(group_codes)
    inputs, index, row_names = align_inputs(arguments, missing)
    if not len(row_names):
        raise build_no_rows_error(len(response.values), describe_empty_columns(arguments))
    check_values(family, inputs, row_names)
    y = inputs["y"].values.copy()
    offset, trials, frequencies = (
        inputs[name].values.copy() if name in inputs else None for name in ("offset", "trials", "weights")
    )
    if outcomes is not None:
        y[:], outcomes = _compact_codes(y, outcomes)
        if not 2 <= len(outcomes) <= MAX_CLASSES:
            raise ValueError(
                f"y must have from 2 to {MAX_CLASSES} classes; got {len(outcomes)}: {format_items(outcomes)}."
            )
        emit_warnings(diagnose_similar_labels(outcomes, "y"))
        family = replace(family, labels=tuple(outcomes))  # type: ignore[call-arg]
    elif isinstance(family, MultivariateNormal):
        if not 1 <= y.shape[1] <= MAX_VARIABLES:
            raise ValueError(f"y must have from 1 to {MAX_VARIABLES} columns; got {y.shape[1]}.")
        family = replace(family, size=y.shape[1])
        outcomes = response.columns or range(y.shape[1])
    weight_unit = None
    if frequencies is not None:
        weight_unit = compute_weight_unit(WeightSums.from_weights(frequencies), weight_type, len(frequencies))
        frequencies /= weight_unit or 1
    if groups is not None:
        groups, group_labels = _compact_codes(inputs["groups"].values, group_labels)
        if len(group_labels) < 2:
            raise ValueError("groups has one label, but uncertainty between clusters needs at least two.")
        emit_warnings(diagnose_similar_labels(group_labels, "groups"))
    rows = Rows(len(y), {matrix.label: inputs[matrix.label].values for matrix in matrices}, offset, trials, index)
    family = family if trials is None else family.for_trials(trials)
    dropped = len(response.values) - len(y)
    return RowData(family, y, rows, frequencies, groups, dropped, outcomes, group_labels, weight_type, weight_unit)


def read_fixed(family: Family, fixed: Mapping[str, float] | None, parameters: Sequence[Parameter]) -> dict[int, float]:
    """Return the values of the linear predictors that `fixed` sets, by index. It may name any of `parameters`."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError(f"fixed must be a dict from parameter names to numbers; got {fixed!r}.")
    by_name = {parameter.name: parameter for parameter in parameters}
    eta = {}
    for name, value in (fixed or {}).items():
        if name not in by_name:
            raise build_unknown_name_error(f"fixed parameter of the {family.name} family", name, by_name)
        if np.ndim(value):
            raise ValueError(f"fixed: {name} must be one number; got {value!r}.")
        by_name[name].check_value(value, "fixed")
        eta[by_name[name].predictor_index] = float(by_name[name].to_linear_predictor(value))
    if integer_names := [name for name, p in by_name.items() if p.is_integer and p.predictor_index not in eta]:
        raise ValueError(
            f"{format_items(integer_names)} of the {family.name} family must be whole, so can't be estimated. "
            "Set fixed=."
        )
    return eta
