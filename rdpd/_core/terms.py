"""Terms, and the predictor that adds them up for each of a family's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rdpd._core.data import RowData, Rows, check_arguments, check_trials, read_vectors
from rdpd._families.base import Family, LinearPredictors, Parameter
from rdpd._families.coordinates import Coordinates
from rdpd._utils.arrays import Array
from rdpd._utils.validation import align_inputs, match_columns


@dataclass(frozen=True)
class Term:
    """A summand of a linear predictor. This base class is linear in the columns of one argument, such as X."""

    argument: str
    names: Sequence[str]  # of its coefficients

    is_penalized: ClassVar[bool] = False  # `Problem.smoothness` holds their prior, so the key "coef" omits them

    def build_columns(self, rows: Rows) -> Array:
        """Return the term's design, of shape (len(rows), len(names))."""
        return rows.matrices[self.argument]

    def evaluate(self, coefficients: Array, rows: Rows) -> Array:
        """Return the term's values, of shape (len(coefficients), len(rows)). Each row's values are contiguous."""
        return (self.build_columns(rows) @ coefficients.T).T


class ParameterBlock(NamedTuple):
    """The parameters of one linear predictor: an optional intercept and each term's coefficients, or else a scalar."""

    parameter: Parameter
    span: slice  # in theta and psi
    names: Sequence[str]
    terms: Sequence[Term] = ()
    has_intercept: bool = False

    @property
    def argument(self) -> str:
        """The key of the block's design in `RowData.designs`; empty for a scalar."""
        return self.terms[0].argument if self.terms else ""

    def evaluate(self, values: Array, rows: Rows) -> Array:
        """Return the linear predictor for a batch of the block's parameters, of shape (len(values), len(rows))."""
        total = values
        start = int(self.has_intercept)
        for index, term in enumerate(self.terms):
            term_values = term.evaluate(values[:, start : start + len(term.names)], rows)
            total = np.add(total, term_values, out=total) if index else term_values
            start += len(term.names)
        return np.add(total, values[:, :1], out=total) if self.has_intercept else total


def append_block(
    blocks: list[ParameterBlock],
    parameter: Parameter,
    terms: Sequence[Term] = (),
    has_intercept: bool = False,
    prefix: str = "",
) -> None:
    """Append the block of `terms`, or without terms that of the scalar `parameter`. `prefix` precedes each name."""
    names = [name for term in terms for name in term.names] if terms else [parameter.name]
    names = [prefix + name for name in (["Intercept", *names] if has_intercept else names)]
    start = blocks[-1].span.stop if blocks else 0
    blocks.append(ParameterBlock(parameter, slice(start, start + len(names)), names, terms, has_intercept))


@dataclass(frozen=True)
class TermPredictor:
    """The `Predictor` of independent rows: each linear predictor is fixed, a scalar, or a sum of terms."""

    family: Family
    blocks: Sequence[ParameterBlock]  # in the order of the parameters
    fixed: Mapping[int, float]  # the values of the other linear predictors, by index
    column_names: Mapping[str, Sequence[str] | None] = field(default_factory=dict)  # by matrix argument
    formulas: Any = None  # the `Formulas` that turn a data frame into arguments, if the model came from them

    def read_rows(self, data: RowData, state: Any, arguments: Mapping[str, Any]) -> Rows:
        fitted_rows = data.rows
        given = dict(arguments)
        if not given:
            return fitted_rows
        if not self.column_names:
            raise TypeError("An IID model has no covariates to predict from. Call predict() without arguments.")
        if self.formulas and "X" in given:
            given = self.formulas.read_prediction_arguments(given.pop("X"), given)
        if fitted_rows.trials is not None and np.ptp(fitted_rows.trials) == 0:
            given.setdefault("trials", float(fitted_rows.trials[0]))
        vector_names = [name for name in ("offset", "trials") if getattr(fitted_rows, name) is not None]
        check_arguments([*fitted_rows.matrices, *vector_names], given)
        matrices = [
            match_columns(given.pop(name), self.column_names[name], matrix.shape[1], name)
            for name, matrix in fitted_rows.matrices.items()
        ]
        inputs, index, row_names = align_inputs(matrices + read_vectors(given, len(matrices[0].values)))
        values = {name: item.values for name, item in inputs.items()}
        trials = values.pop("trials", None)
        check_trials(self.family, trials, row_names)
        offset = values.pop("offset", None)
        return Rows(len(row_names), values, offset, trials, index, is_fitted=False)

    def compute_linear_predictors(self, psi: Array, rows: Rows, coordinates: Coordinates) -> LinearPredictors:
        eta: dict[int, Any] = dict(self.fixed)
        for block in self.blocks:
            eta[block.parameter.predictor_index] = block.evaluate(psi[:, block.span] / block.parameter.sign, rows)
        if rows.offset is not None:
            eta[0] = eta[0] + rows.offset
        return self.family.apply_link([eta[index] for index in range(len(eta))])
