"""One side of a formula: its factors, encoded by formulaic, with checks for inputs that it silently mishandles."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor

from rdpd._design.dense import MAX_COLUMNS
from rdpd._design.expression import Context, EvaluatedFactor, Expression
from rdpd._design.factor_values import FactorColumns
from rdpd._design.formula_syntax import build_formula
from rdpd._design.table import Table, is_numeric
from rdpd._utils.arrays import Array
from rdpd._utils.containers import is_plain_number, read_column
from rdpd._utils.exceptions import format_items
from rdpd._utils.validation import find_similar_labels, read_matrix

# Any sign, currency and separators, and the parentheses or trailing minus that accountants use for negative numbers.
NUMBER_PATTERN = re.compile(r"[-+−–($€£¥\s]*[.,]?\d[\d.,'\s]*(e[-+]?\d+|[.,]\d+-)?[)%$€£\s]*", re.IGNORECASE)
DATE_PATTERN = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4})([ T].*)?")


@dataclass(frozen=True)
class FormulaSide:
    """The terms that produce one model argument. Once fitted, they encode new rows as they did the fitted ones."""

    formula: Any  # a SimpleFormula
    expressions: Mapping[str, Expression]  # the distinct factors of the terms, without literals, by label
    numeric_names: Sequence[str] = ()  # the columns that were numeric in the fit
    column_names: Sequence[str] | None = None  # None until the side is encoded
    spec: Any = None  # formulaic's ModelSpec, with the levels; None if every term is a numeric column

    @classmethod
    def from_terms(cls, formula: Any) -> Self:
        factors = (factor for term in formula for factor in term.factors if factor.eval_method.value != "literal")
        return cls(formula, {factor.expr: Expression.parse(factor) for factor in dict.fromkeys(factors)})

    @property
    def variable_names(self) -> list[str]:
        """The names that the terms read from the data or the caller, other than those of functions."""
        return [name for expression in self.expressions.values() for name in expression.variable_names.values()]

    @property
    def function_names(self) -> list[str]:
        return [name for expression in self.expressions.values() for name in expression.function_names]

    @property
    def has_intercept(self) -> bool:
        return any(str(term) == "1" for term in self.formula)

    @property
    def term_indices(self) -> Mapping[Any, Sequence[int]]:
        """The indices in `column_names` of each term's columns."""
        return self.spec.term_indices if self.spec else {term: [j] for j, term in enumerate(self.formula)}

    @property
    def has_only_main_effects(self) -> bool:
        """Whether each term other than the intercept is one factor."""
        terms = [term.factors for term in self.formula if str(term) != "1"]
        return all(len(factors) == 1 and factors[0].expr in self.expressions for factors in terms)

    def evaluate_factors(self, table: Table, context: Context) -> tuple[dict[str, EvaluatedFactor], Self]:
        """Return each factor's values in `table`, and this side, with its expressions fitted unless they were."""
        if all(expression.is_fitted for expression in self.expressions.values()):
            return {label: expression.evaluate(table, context) for label, expression in self.expressions.items()}, self
        expressions = {}
        factors = {}
        for label, expression in self.expressions.items():
            expressions[label], factors[label] = expression.fit(table, context)
        fitted = replace(self, expressions=expressions)
        columns = {name: table.columns[name] for name in fitted.variable_names if name in table.columns}
        numeric_names = [name for name, values in columns.items() if values.ndim == 1 and is_numeric(values)]
        return factors, replace(fitted, numeric_names=numeric_names)

    def convert_numeric_columns(self, table: Table) -> Table:
        """Return `table` with numbers in each column that was numeric in the fit. Raise TypeError if one has others."""
        columns = dict(table.columns)
        for name in self.numeric_names:
            if isinstance(columns[name], pd.Categorical):
                columns[name] = read_column(np.asarray(columns[name]), f"Column {name!r}")
            if not is_numeric(columns[name]) and len(values := pd.Series(columns[name]).dropna().unique()):
                raise TypeError(
                    f"Column {name!r} must be numeric, as in the fit; got {format_items(values, 3)}. Convert it."
                )
        return table._replace(columns=columns)

    def encode(self, factors: Mapping[str, FactorColumns], row_count: int) -> tuple[Array, list[str], Self]:
        """Return the matrix of complete `factors` and its column names, without the intercept, and the fitted side."""
        intercept_names = ["Intercept"] if self.has_intercept else []
        is_fitted = self.column_names is not None
        if is_fitted and not row_count:  # the dtypes of empty columns are arbitrary
            names = list(self.column_names or ())[len(intercept_names) :]
            return np.empty((0, len(names))), names, self
        if self.spec is None and self.has_only_main_effects and all(map(self._is_numeric_column, factors.items())):
            spec = None
            names = list(factors)
            values = np.array([factor.vector for factor in factors.values()], float).reshape(len(names), row_count).T
        else:
            matrix, spec = self._build_model_matrix(factors, row_count)
            names = [str(name) for name in matrix.columns[len(intercept_names) :]]
            values = read_matrix(matrix, "the formula").values[:, len(intercept_names) :]
        return values, names, self if is_fitted else replace(self, column_names=intercept_names + names, spec=spec)

    def _is_numeric_column(self, item: tuple[str, FactorColumns]) -> bool:
        label, factor = item
        return self.expressions[label].code is None and factor.vector is not None and factor.is_numeric

    def _build_model_matrix(self, factors: Mapping[str, FactorColumns], row_count: int) -> tuple[pd.DataFrame, Any]:
        if self.spec:
            _check_levels(self.spec, factors)
        else:
            self._check_factors(factors)
        # The factors are already evaluated, so formulaic looks each up by its label.
        context = {label: factor.to_formulaic(f"The term {label!r}") for label, factor in factors.items()}
        formula = self.spec or build_formula(
            [Factor(factor.expr, eval_method="lookup") if factor.expr in factors else factor for factor in term.factors]
            for term in self.formula
        )
        try:
            with np.errstate(all="ignore"):
                rows = pd.DataFrame(index=pd.RangeIndex(row_count))
                matrix = formula.get_model_matrix(rows, context=context, na_action="ignore")
        except (FormulaicError, DataMismatchWarning, ValueError) as error:
            raise ValueError(f"The formula can't be evaluated on these data. {error}") from error
        if not self.spec:  # a factor's explicit levels may omit some of its values
            computed_factors = {label: factor for label, factor in factors.items() if factor.metadata is not None}
            _check_levels(matrix.model_spec, computed_factors)
        return pd.DataFrame(matrix, copy=False), matrix.model_spec

    def _check_factors(self, factors: Mapping[str, FactorColumns]) -> None:
        """Check the factors' names, types and numbers of levels, before formulaic allocates their columns."""
        level_counts = {}
        for label, factor in factors.items():
            if label == "Intercept":
                raise ValueError("'Intercept' would name two parameters, one of them the model's own. Rename yours.")
            if factor.is_numeric or factor.vector is None:
                continue
            levels = pd.unique(factor.vector)
            level_counts[label] = len(levels)
            if self.expressions[label].code is None:
                _check_implicit_factor(levels, label)
        column_counts = {
            term: math.prod(max(level_counts.get(factor.expr, 2) - 1, 1) for factor in term.factors)
            for term in self.formula
        }
        if sum(column_counts.values()) > MAX_COLUMNS:
            largest_term = max(column_counts, key=column_counts.__getitem__)
            raise ValueError(
                f"A design is limited to {MAX_COLUMNS:,} columns; the term {str(largest_term)!r} alone has "
                f"{column_counts[largest_term]:,} or more. Merge its levels, or drop terms."
            )


def _check_implicit_factor(levels: Any, name: str) -> None:
    """Raise if the `levels` of a column that is not in C() are unlikely to be meant as the levels of a factor."""
    quoted_name = name if name.isidentifier() else f"`{name}`"
    if levels.dtype.kind in "mM":
        raise TypeError(
            f"Column {name!r} holds times. Convert it to a number, such as days since a date or "
            f"I({quoted_name}.dt.year)."
        )
    values = [] if isinstance(levels, pd.Categorical) else [str(value) for value in levels[:MAX_COLUMNS]]
    for pattern, kind in (DATE_PATTERN, "dates"), (NUMBER_PATTERN, "numbers"):
        if sum(bool(pattern.fullmatch(value)) for value in values) > len(values) / 2:
            examples = [value for value in values if not is_plain_number(value)]
            raise ValueError(
                f"Column {name!r} looks like {kind} stored as text, such as {format_items(examples or values, 4)}. "
                f"Convert it to numbers, or write C({quoted_name}) to use it as a factor."
            )
    if blank := [level for level in levels[:MAX_COLUMNS] if isinstance(level, str) and not level.strip()]:
        raise ValueError(
            f"Column {name!r} has the blank label {format_items(blank)}. Replace it with a missing value, or write "
            f"C({quoted_name}) to use it as a level."
        )
    if similar := find_similar_labels(levels[:MAX_COLUMNS]):
        raise ValueError(
            f"Column {name!r} has the labels {format_items(similar)}, which differ only in case, whitespace or "
            f"Unicode form. Give them one spelling, or write C({quoted_name}) to use them as distinct levels."
        )


def _check_levels(spec: Any, factors: Mapping[str, FactorColumns]) -> None:
    """Raise ValueError for a level that `spec` lacks, which formulaic would encode as the reference level."""
    for label, factor in factors.items():
        fitted_levels = list(spec.encoder_state.get(label, (None, {}))[1].get("categories", ()))
        if not fitted_levels or factor.vector is None:
            continue
        if unseen_levels := [level for level in pd.unique(factor.vector) if level not in fitted_levels]:
            match = re.fullmatch(r"C\((?:`([^`]*)`|(\w+))(?:,.*)?\)", label)
            name = match[1] or match[2] if match else label
            raise ValueError(
                f"Column {name!r} has the level {format_items(unseen_levels)}, which the fit didn't see. "
                f"Its levels are {format_items(fitted_levels, 30)}."
            )
