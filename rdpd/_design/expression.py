"""One factor of a formula: its evaluation on all rows of the data, and what it must retain to evaluate new rows."""

import ast
import copy
import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from rdpd._design.factor_values import FactorColumns
from rdpd._design.formula_syntax import substitute_aliases
from rdpd._design.row_dependence import compute_tolerance, is_row_wise
from rdpd._design.table import Table, is_numeric, take_rows
from rdpd._utils.arrays import Array
from rdpd._utils.containers import get_index

NESTED_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
ARRAY_TYPES = (np.ndarray, pd.Series, pd.DataFrame, pd.Index, pd.api.extensions.ExtensionArray)

type Context = Mapping[str, Any]  # the caller's variables
type State = Mapping[str, Any]  # of formulaic's stateful transforms, such as center


def _ignore_missing_values(transform: Any) -> Any:
    """Return a stateful `transform` that learns its state without the NaN values, such as the first of a lag."""

    @functools.wraps(transform)
    def apply_transform(data: Any, *args: Any, _state: Any = None, **kwargs: Any) -> Any:
        if not _state and np.ndim(data) == 1 and (is_missing := pd.isna(np.asarray(data))).any():
            transform(np.asarray(data)[~is_missing], *args, _state=_state, **kwargs)
        return transform(data, *args, _state=_state, **kwargs)

    return apply_transform


PREDEFINED_NAMES = {
    name: _ignore_missing_values(value) if hasattr(value, "__is_stateful_transform__") else value
    for name, value in TRANSFORMS.items()
}


class EvaluatedFactor(NamedTuple):
    """A factor in the rows of a table where it is not missing."""

    values: FactorColumns
    is_present: Array  # for each row of the table

    def select_rows(self, mask: Array) -> FactorColumns:
        """Return the values in the rows of the table that `mask` selects, in all of which they must be present."""
        return self.values.take(mask[self.is_present])


class Inputs(NamedTuple):
    """Some rows of the columns that an expression reads."""

    columns: Mapping[str, Any]
    row_count: int
    index: Any = None  # the data's pandas index, if these are all of its rows

    @property
    def integer_names(self) -> list[str]:
        """The names of the integer and Boolean columns."""
        return [name for name, values in self.columns.items() if values.ndim == 1 and values.dtype.kind in "biu"]

    def convert_integers(self, dtype: Any) -> "Inputs":
        converted = {name: self.columns[name].astype(dtype) for name in self.integer_names}
        return self._replace(columns={**self.columns, **converted})

    def take(self, selection: Array) -> "Inputs":
        row_count = int(selection.sum()) if selection.dtype == bool else len(selection)
        columns = {name: take_rows(values, selection) for name, values in self.columns.items()}
        return Inputs(columns, row_count, self.index if selection.dtype == bool and selection.all() else None)


@dataclass(frozen=True)
class Expression:
    """A column's name or a Python expression in columns. `fit` sets the fields from `is_fitted` on."""

    label: str  # as the formula spells it
    code: str | None  # None for a name
    variable_names: Mapping[str, str]  # by their identifiers in `code`
    function_names: Sequence[str] = ()
    is_fitted: bool = False
    statistics: Mapping[str, Any] = field(default_factory=dict)  # values such as x.mean(), by identifier in `code`
    state: State = field(default_factory=dict)
    categorical_dtypes: Mapping[str, Any] = field(default_factory=dict)  # by column
    time_units: Mapping[str, str] = field(default_factory=dict)  # such as "us", by column
    is_row_wise: bool = True  # whether, given `statistics` and `state`, a row's value depends on that row alone

    @classmethod
    def parse(cls, factor: Any) -> Self:
        """Return the expression of one of formulaic's factors."""
        if factor.eval_method.value == "lookup":
            return cls(factor.expr, None, {factor.expr: factor.expr})
        code, names = substitute_aliases(factor.expr)
        try:
            nodes = list(ast.walk(ast.parse(code.strip(), mode="eval")))
        except SyntaxError as error:
            raise ValueError(f"{factor.expr!r} is neither a column's name nor an expression in columns.") from error
        calls = {node.func: node.args for node in nodes if isinstance(node, ast.Call)}
        local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local_names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        variable_names = {}
        function_names = []
        for node in nodes:
            match node:
                case ast.Call(ast.Name("Q"), [ast.Constant(name)]):  # Q("a b") reads the column a b
                    variable_names[str(name)] = str(name)
                case ast.Name(identifier) if node in calls:
                    function_names.append(identifier)
                case ast.Name(identifier) if identifier not in local_names:
                    variable_names[identifier] = names.get(identifier, identifier)
                case ast.BinOp(_, ast.BitXor(), ast.Constant(exponent)) if not isinstance(exponent, bool):
                    raise ValueError(
                        f"In {factor.expr!r}, ^ is Python's exclusive or. For a power, write "
                        f"{factor.expr.replace(' ^ ', '**').replace('^', '**')}."
                    )
        return cls(factor.expr, code.strip(), variable_names, function_names)

    @property
    def depends_on_other_rows(self) -> bool:
        """Whether the fitted values used a statistic of a column, or other rows in any other way."""
        return bool(self.statistics) or any(self.state.values()) or not self.is_row_wise

    def fit(self, table: Table, context: Context) -> tuple[Self, EvaluatedFactor]:
        """Return the expression fitted to every row of `table`, and its values there."""
        fitted = self._extract_statistics(table, context)
        inputs = fitted.get_inputs(table)
        dtypes = {name: values.dtype for name, values in inputs.columns.items() if isinstance(values, pd.Categorical)}
        time_units = {name: values.unit for name, values in inputs.columns.items() if _is_time(values)}
        fitted = replace(fitted, is_fitted=True, categorical_dtypes=dtypes, time_units=time_units)
        is_complete = table.find_complete_rows(inputs.columns)
        complete_inputs = inputs.take(is_complete)
        if self.code is None and inputs.columns:
            return fitted, _drop_missing(self.compute_values(complete_inputs, context)[0], is_complete)
        # Incomplete rows are left out at first, so that integers stay integers and no function receives a NaN.
        values, state = fitted.compute_values(complete_inputs, context)
        fitted = replace(fitted, state=state)
        if _is_row_wise(fitted, complete_inputs, context, values):
            return fitted, _drop_missing(values, is_complete)
        if not is_complete.all():
            values, is_complete = _evaluate_incomplete_rows(fitted, inputs, context, is_complete)
        return replace(fitted, is_row_wise=False), _drop_missing(values, is_complete)

    def evaluate(self, table: Table, context: Context) -> EvaluatedFactor:
        """Return the values of the fitted expression for the new rows in `table`."""
        if not self.is_row_wise:
            raise ValueError(
                f"The term {self.label!r} can't be evaluated on new rows, because its value in a row depends on the "
                "other rows. Compute it as a column of both the fitted and the new data. For the fitted rows, call "
                "predict() without data."
            )
        inputs = self.get_inputs(table)
        is_complete = table.find_complete_rows(inputs.columns)
        if not is_complete.any():  # a function may reject empty columns
            return EvaluatedFactor(FactorColumns({None: np.empty(0)}), is_complete)
        return _drop_missing(self.compute_values(inputs.take(is_complete), context)[0], is_complete)

    def get_inputs(self, table: Table) -> Inputs:
        """Return the columns of `table` that the expression reads, with the fitted category order and time unit."""
        columns = {name: table.columns[name] for name in self.variable_names.values() if name in table.columns}
        for name, dtype in self.categorical_dtypes.items():
            new_levels = [
                level for level in pd.Series(columns[name]).dropna().unique() if level not in dtype.categories
            ]
            levels = [*dtype.categories, *new_levels] if new_levels else dtype.categories
            columns[name] = pd.Categorical(columns[name], levels, dtype.ordered)
        for name, unit in self.time_units.items():
            if _is_time(columns[name]):  # astype("int64") counts in the column's unit
                columns[name] = columns[name].as_unit(unit)
        return Inputs(columns, table.row_count, table.index)

    def _extract_statistics(self, table: Table, context: Context) -> Self:
        """Return the expression with each subexpression that summarizes columns replaced by its value in `table`."""
        if self.code is None:
            return self
        statistics: dict[str, Any] = {}

        def replace_statistic(node: Any) -> Any:
            names = table.columns.keys() & set(map(self.variable_names.get, _get_identifiers(node)))
            if not names or isinstance(node, NESTED_SCOPES):
                return node
            if isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
                inputs = Inputs({name: table.columns[name] for name in names}, table.row_count)
                inputs = inputs.take(table.find_complete_rows(names))
                with suppress(ValueError):  # the evaluation of the whole expression reports the error
                    value = self._compute_statistic(ast.unparse(node), inputs, context)
                    if value is not None:
                        identifier = f"_statistic{len(statistics)}_"
                        statistics[identifier] = value
                        return ast.Name(identifier)
            return _replace_children(node, replace_statistic)

        root = ast.parse(self.code, mode="eval").body
        original_identifiers = _get_identifiers(root)
        root = _replace_children(root, replace_statistic)
        # New rows need not have a column that only a statistic reads.
        unused_identifiers = original_identifiers - _get_identifiers(root)
        variable_names = {key: name for key, name in self.variable_names.items() if key not in unused_identifiers}
        return replace(self, code=ast.unparse(root), statistics=statistics, variable_names=variable_names)

    def _compute_statistic(self, code: str, inputs: Inputs, context: Context) -> Any:
        """Return the value of `code` if it is a scalar or an array of fixed size, such as quantiles; else None."""
        value = self._run_code(code, inputs, context)[0]

        def compute_for_doubled_rows() -> Any:
            return self._run_code(code, inputs.take(np.arange(inputs.row_count).repeat(2)), context)[0]

        # The number of rows is typically the length of an array, which must follow the new rows.
        if type(value) is int and value == inputs.row_count and compute_for_doubled_rows() != value:
            return None
        if isinstance(value, np.number | int | float) and inputs.row_count:  # checked for integer overflow
            checked_value = replace(self, code=code).compute_values(inputs, context)[0].columns[None][0]
            return checked_value if isinstance(value, np.number) else checked_value.item()
        if pd.api.types.is_scalar(value):
            return value
        if not _is_summary_array(value, inputs.row_count) or np.shape(compute_for_doubled_rows()) != np.shape(value):
            return None
        if inputs.integer_names and is_numeric(np.asarray(value)):
            with suppress(ValueError):  # the expression needs integers
                float_value = self._run_code(code, inputs.convert_integers(np.float64), context)[0]
                if not np.allclose(value, float_value, atol=0, equal_nan=True):  # the integers overflowed
                    return float_value
        return value

    def _run_code(self, code: str, inputs: Inputs, context: Context) -> tuple[Any, State]:
        """Return the result of `code`, and a copy of the state to which its transforms have added what they learned."""
        columns = {
            name: pd.Series(values, dtype=values.dtype, copy=True) if values.ndim == 1 else values
            for name, values in inputs.columns.items()
        }
        variables = {**context, **columns}
        scope = {identifier: variables[name] for identifier, name in self.variable_names.items() if name in variables}
        scope = {**PREDEFINED_NAMES, "Q": variables.__getitem__, **context, **scope, **self.statistics}
        state = copy.deepcopy(dict(self.state))
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(code, scope, None, state, None), state
        except Exception as error:  # the user's expression may raise anything
            remedy = ' Give an offset as an option, such as offset="np.log(years)".' if "offset(" in code else ""
            raise ValueError(f"The term {self.label!r} can't be evaluated on these data: {error!r}.{remedy}") from error

    def compute_values(self, inputs: Inputs, context: Context) -> tuple[FactorColumns, State]:
        """Return the values for `inputs` and the state. Integers are replaced by floats if they would overflow."""
        label = f"The term {self.label!r}"
        if self.code is None:
            values = inputs.columns[self.label] if inputs.columns else context[self.label]
            if inputs.columns and values.ndim == 1:
                return FactorColumns({None: values}), self.state
            return FactorColumns.from_result(values, inputs.row_count, label), self.state
        code = self.code

        def compute_with_dtype(dtype: Any) -> tuple[FactorColumns, State]:
            result, state = self._run_code(code, inputs.convert_integers(dtype) if dtype else inputs, context)
            _check_row_order(get_index(result), inputs.index, label)
            return FactorColumns.from_result(result, inputs.row_count, label), state

        if not inputs.integer_names:
            return compute_with_dtype(None)
        try:
            values, state = compute_with_dtype(None)
        except ValueError:
            with suppress(ValueError):  # NumPy has no negative powers of integers
                return compute_with_dtype(np.float64)
            raise
        if not values.is_numeric:
            return values, state
        try:
            float_values, float_state = compute_with_dtype(np.float64)
        except ValueError:  # the expression needs integers, for example as indices
            return values, state
        if not float_values.is_numeric or values.compare_rows(float_values).all():
            return values, state
        # The floats may be the wrong ones, as in the parity of a large identifier. Python's integers are exact.
        with suppress(ValueError):
            if values.compare_rows(compute_with_dtype(object)[0]).all():
                return values, state
        return float_values, float_state


def _check_row_order(index: Any, data_index: Any, label: str) -> None:
    """Raise ValueError if a result's `index` is a permutation of its inputs' index, which is 0, 1, ..."""
    if index is None or index.equals(data_index):  # a pandas object of the caller's has the data's index
        return
    positions = index.get_level_values(-1)
    if positions.dtype.kind != "i" or positions.is_monotonic_increasing:
        return
    if np.array_equal(np.sort(positions), np.arange(len(positions))):
        raise ValueError(
            f"{label} has its rows in another order than the data, as groupby's rolling and apply give. Append "
            ".sort_index(level=-1) to restore the data's order, or .to_numpy() to pair the rows by position."
        )


def _is_time(values: Any) -> bool:
    return isinstance(values, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray)


def _is_summary_array(value: Any, row_count: int) -> bool:
    """Return whether `value` is an array of scalars that has neither a value for each row nor the rows' shape."""
    if isinstance(value, list | tuple):
        if not all(pd.api.types.is_scalar(item) and not (type(item) is int and item == row_count) for item in value):
            return False
    elif not isinstance(value, ARRAY_TYPES):
        return False
    return row_count not in np.shape(value)


def _get_identifiers(root: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}


def _replace_children(node: Any, replace_node: Any) -> Any:
    """Replace each child of the syntax tree `node` by `replace_node(child)`, in place, and return `node`."""
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            value[:] = [replace_node(item) if isinstance(item, ast.AST) else item for item in value]
        elif isinstance(value, ast.AST):
            setattr(node, name, replace_node(value))
    return node


def _drop_missing(values: FactorColumns, is_evaluated: Array) -> EvaluatedFactor:
    """Return `values`, which belong to the rows `is_evaluated` of a table, without the missing ones."""
    is_valid = ~values.find_missing_rows()
    is_present = is_evaluated.copy()
    is_present[is_evaluated] = is_valid
    return EvaluatedFactor(values.take(is_valid), is_present)


def _is_row_wise(expression: Expression, inputs: Inputs, context: Context, values: FactorColumns) -> bool:
    """Return whether `expression` reproduces its `values` for `inputs` when it is evaluated on subsets of the rows."""
    if not inputs.row_count:
        return True
    tolerance = compute_tolerance(np.asarray(column, float) for column in values.columns.values() if is_numeric(column))

    def is_reproduced(indices: Array) -> bool:
        subset_values = expression.compute_values(inputs.take(indices), context)[0]
        return bool(values.take(indices).compare_rows(subset_values, tolerance).all())

    columns = [column for column in [*inputs.columns.values(), *list(values.columns.values())[:1]] if column.ndim == 1]
    sort_keys = [np.asarray(column, float) if is_numeric(column) else pd.factorize(column)[0] for column in columns]
    return is_row_wise(is_reproduced, inputs.row_count, sort_keys)


def _evaluate_incomplete_rows(
    expression: Expression, inputs: Inputs, context: Context, is_complete: Array
) -> tuple[FactorColumns, Array]:
    """Evaluate an `expression` that reads other rows on all `inputs`; return the valid values and the mask of them.

    An incomplete row is valid if imputing its missing values doesn't change it. That holds for a lag, but not for a
    comparison, which turns NaN into False.
    """
    inputs = inputs.take(np.ones(inputs.row_count, bool))
    values = expression.compute_values(inputs, context)[0]
    is_unchanged = np.ones(inputs.row_count, bool)
    for quantile in 0, 0.5, 1:
        columns = {name: _impute_quantile(column, quantile) for name, column in inputs.columns.items()}
        is_unchanged &= values.compare_rows(expression.compute_values(inputs._replace(columns=columns), context)[0])
    is_valid = is_complete | is_unchanged
    return values.take(is_valid), is_valid


def _impute_quantile(column: Any, quantile: float) -> Any:
    """Return `column` with its missing values replaced by a `quantile` of its distinct values."""
    if column.ndim > 1:
        return column
    codes, levels = pd.factorize(column, sort=True)
    return levels[np.where(codes < 0, int(quantile * (len(levels) - 1)), codes)]
