"""Conversion of a formula and a data frame to a model's arguments, for the fitted rows and for new rows."""

import builtins
import importlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from rdpd._design.expression import EvaluatedFactor
from rdpd._design.formula_side import FormulaSide
from rdpd._design.formula_syntax import parse_option, parse_sides
from rdpd._design.table import Table, count_rows, get_column_names, read_table, take_rows
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error, format_items
from rdpd._utils.validation import (
    InputArray,
    build_missing_values_error,
    build_no_rows_error,
    check_indexes,
    check_missing_option,
    read_matrix,
    read_named_column,
)

MATRIX_ARGUMENTS = ("X", "scale_X")
ROW_ARGUMENTS = ("weights", "offset", "trials", "groups")

type FactorsByArgument = Mapping[str, Mapping[str, EvaluatedFactor]]  # and then by the factor's label


class _ModuleName(str):
    """The name of a module, which unlike the module can be pickled."""


@dataclass(frozen=True)
class Formulas:
    """The fitted formulas of a model, with the variables that are needed to evaluate them on new data."""

    specs: Mapping[str, FormulaSide]  # by the model argument that each produces
    columns: Collection[str]  # the referenced names that have a value for each row
    context: Mapping[str, Any]  # the other referenced variables of the caller

    def read_prediction_arguments(self, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments for a prediction. Offset and trials are omitted if `data` lacks their columns."""
        column_names = set(get_column_names(data))
        available = [key for key in ("offset", "trials") if column_names.issuperset(self._get_required_columns([key]))]
        return self._evaluate_new_data(data, options, [*MATRIX_ARGUMENTS, *available], None)[0]

    def read_new_data(self, data: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Return every argument for `data`, including the response, and the number of incomplete rows dropped."""
        return self._evaluate_new_data(data, options, self.specs, options.get("missing", "raise"))

    def _get_required_columns(self, keys: Collection[str]) -> list[str]:
        return get_used_columns({key: side for key, side in self.specs.items() if key in keys}, self.columns)

    def _evaluate_new_data(
        self, data: Any, options: Mapping[str, Any], requested_keys: Collection[str], missing: str | None
    ) -> tuple[dict[str, Any], int]:
        """Return the requested arguments and the number of rows dropped. `options` override the fitted formulas."""
        column_names = get_column_names(data)
        options = {key: value for key, value in options.items() if value is not None}
        specs = {key: side for key, side in self.specs.items() if key in requested_keys and key not in options}
        required_names = self._get_required_columns(specs)
        option_specs = _parse_row_options(options, column_names)
        if missing_names := [name for name in required_names if name not in column_names]:
            raise ValueError(f"The new data lack the column {format_items(missing_names)}, which the formula uses.")
        context = {
            name: importlib.import_module(value) if isinstance(value, _ModuleName) else value
            for name, value in self.context.items()
        }
        _check_names(option_specs, column_names, context)
        table = read_table(data, [*required_names, *get_used_columns(option_specs, column_names)], {})
        _check_missing_columns(table, missing)
        for key in specs.keys() & MATRIX_ARGUMENTS:
            table = specs[key].convert_numeric_columns(table)
        factors, specs = _evaluate_factors(specs | option_specs, table, context)
        is_complete = _find_complete_rows(factors, table, missing)
        return _build_arguments(specs, factors, table, is_complete, options)[0], int((~is_complete).sum())


def parse_formulas(
    formula: str, scale: str | None, options: Mapping[str, Any], columns: Collection[str]
) -> dict[str, FormulaSide]:
    """Return the parsed `formula`, `scale` and string `options`, by the model argument that each produces."""
    if "intercept" in options:
        raise TypeError('A formula decides the intercept itself: write "y ~ x - 1" to leave it out.')
    if not isinstance(formula, str) or not isinstance(scale, str | None):
        raise TypeError(
            f'formula must be text, such as "y ~ x + z", and so must scale; got a {type(formula).__name__} and a '
            f"{type(scale).__name__}."
        )
    sides = parse_sides(formula, columns)
    scale_sides = parse_sides(scale, columns) if scale else []
    if len(sides) != 2 or len(scale_sides) != bool(scale):
        raise ValueError(f'formula must look like "y ~ x + z", and scale like "~ z"; got {formula!r} and {scale!r}.')
    specs = {key: FormulaSide.from_terms(side) for key, side in zip(("y", *MATRIX_ARGUMENTS), sides + scale_sides)}
    if scale and not specs["scale_X"].has_intercept:
        raise ValueError(f"scale must keep its intercept; got {scale!r}.")
    return specs | _parse_row_options(options, columns)


def get_used_columns(specs: Mapping[str, FormulaSide], columns: Collection[str]) -> list[str]:
    """Return those of `columns` that `specs` reference, in order of first use."""
    column_set = set(columns)
    names = dict.fromkeys(name for side in specs.values() for name in side.variable_names)
    return [name for name in names if name in column_set]


def read_formulas(
    formula: str, scale: str | None, data: Any, options: Mapping[str, Any], variables: Mapping[str, Any]
) -> tuple[Formulas, dict[str, Any], int]:
    """Return the fitted formulas, the model's arguments, and the number of incomplete rows dropped.

    `variables` is the caller's namespace.
    """
    column_names = get_column_names(data)
    specs = parse_formulas(formula, scale, options, column_names)
    # A column takes precedence over a variable, and a variable shadows a function such as C only if it is callable.
    names = [name for side in specs.values() for name in side.function_names if callable(variables.get(name))]
    names += {name for side in specs.values() for name in side.variable_names}.difference(column_names)
    context = {name: variables[name] for name in names if name in variables}
    _check_names(specs, column_names, context)
    # A variable with a value for each row must be aligned with the rows, and is not stored for new data.
    row_count = count_rows(data)
    row_variables = {name: value for name, value in context.items() if _get_length(value) == row_count}
    context = {name: value for name, value in context.items() if name not in row_variables}
    used_columns = get_used_columns(specs, [*column_names, *row_variables])
    table = read_table(data, used_columns, row_variables)
    missing = options.get("missing", "raise")
    _check_missing_columns(table, missing)
    empty_columns = [f"column {name!r}" for name, mask in table.missing_masks.items() if mask.all()]
    if empty_columns or not table.row_count:
        raise build_no_rows_error(table.row_count, empty_columns)
    factors, specs = _evaluate_factors(specs, table, context)
    is_complete = _find_complete_rows(factors, table, missing)
    if not is_complete.any():
        empty_terms = [label for side in factors.values() for label in side if not side[label].is_present.any()]
        raise build_no_rows_error(table.row_count, [f"the term {label!r}" for label in empty_terms])
    arguments, specs = _build_arguments(specs, factors, table, is_complete, options)
    context |= {name: _ModuleName(value.__name__) for name, value in context.items() if isinstance(value, ModuleType)}
    formulas = Formulas(specs, used_columns, context)
    return formulas, arguments | {"intercept": specs["X"].has_intercept}, int((~is_complete).sum())


def _get_length(value: Any) -> int | None:
    """Return the number of rows in a list, an array, a series or a data frame, and None for any other `value`."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return shape[0] if shape else None
    is_arrow_array = hasattr(value, "null_count") and hasattr(type(value), "__len__")
    return len(value) if isinstance(value, list) or is_arrow_array else None


def _parse_row_options(options: Mapping[str, Any], columns: Collection[str]) -> dict[str, FormulaSide]:
    """Return the parsed form of each of `ROW_ARGUMENTS` that `options` gives as a string."""
    keys = [key for key in ROW_ARGUMENTS if isinstance(options.get(key), str)]
    return {key: FormulaSide.from_terms(parse_option(options[key], columns)) for key in keys}


def _check_names(specs: Mapping[str, FormulaSide], columns: Collection[str], context: Mapping[str, Any]) -> None:
    """Raise ValueError if `specs` read a name that is not a column, a variable of `context` or predefined."""
    known_names = {*columns, *context}
    for expression in (expression for side in specs.values() for expression in side.expressions.values()):
        for name in expression.variable_names.values():
            is_predefined = expression.code is not None and (name in TRANSFORMS or hasattr(builtins, name))
            if not (is_predefined or name in known_names):
                raise build_unknown_name_error("column", name, columns)


def _check_missing_columns(table: Table, missing: str | None) -> None:
    """Raise ValueError if a column of `table` has a missing value, unless `missing` is "drop"."""
    check_missing_option(missing)
    if missing != "drop" and table.missing_masks:
        name, mask = next(iter(table.missing_masks.items()))
        raise build_missing_values_error(f"column {name!r}", np.asarray(table.row_names)[mask], missing)


def _evaluate_factors(
    specs: Mapping[str, FormulaSide], table: Table, context: Mapping[str, Any]
) -> tuple[FactorsByArgument, dict[str, FormulaSide]]:
    """Return the factors of `specs` on every row of `table`, and `specs` with their expressions fitted."""
    factors = {}
    fitted_specs = {}
    for key, side in specs.items():
        factors[key], fitted_specs[key] = side.evaluate_factors(table, context)
    return factors, fitted_specs


def _find_complete_rows(factors: FactorsByArgument, table: Table, missing: str | None) -> Array:
    """Return which rows have a value of every factor. Raise ValueError if one doesn't, unless `missing` is "drop"."""
    is_complete = np.ones(table.row_count, bool)
    for label, factor in (item for side_factors in factors.values() for item in side_factors.items()):
        if missing != "drop" and not factor.is_present.all():
            row_names = np.asarray(table.row_names)[~factor.is_present]
            raise build_missing_values_error(f"the term {label!r}", row_names, missing)
        is_complete &= factor.is_present
    return is_complete


def _select_complete_rows(value: Any, key: str, table: Table, is_complete: Array) -> Any:
    """Return the rows `is_complete` of the option `key`, whose `value` is a scalar or has every row of `table`."""
    if value is None or np.isscalar(value):
        return value
    if key == "groups":
        labels, _, index = read_named_column(value, key)
        row_count = len(labels)
    else:
        matrix = read_matrix(value, key)
        index = matrix.index
        row_count = len(matrix.values)
    if row_count != table.row_count:
        raise ValueError(f"data has {table.row_count} rows, but {key} has {row_count}. They must match.")
    check_indexes({"data": table.index, key: index})
    if key != "groups":
        return matrix.take(is_complete)
    labels = take_rows(labels, is_complete)
    return labels if index is None else pd.Series(labels, index[is_complete])


def _build_arguments(
    specs: Mapping[str, FormulaSide],
    factors: FactorsByArgument,
    table: Table,
    is_complete: Array,
    options: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, FormulaSide]]:
    """Return the model's arguments for the rows `is_complete` of `table`, and the fitted form of `specs`."""
    index, row_names = table.index, table.row_names
    if not is_complete.all():
        index = None if index is None else index[is_complete]
        row_names = np.asarray(row_names)[is_complete]
    arguments = dict(options)
    fitted_specs = dict(specs)
    for key in options.keys() & {*ROW_ARGUMENTS, "scale_X"} - specs.keys():
        arguments[key] = _select_complete_rows(options[key], key, table, is_complete)
    for key, side in specs.items():
        complete_factors = {label: factor.select_rows(is_complete) for label, factor in factors[key].items()}
        vectors = [factor.vector for factor in complete_factors.values() if factor.vector is not None]
        if key not in MATRIX_ARGUMENTS and len(side.formula) == len(vectors) == 1 and side.has_only_main_effects:
            names = list(complete_factors)
            values = vectors[0]  # not converted to numbers, since it may hold labels
        else:
            matrix, names, fitted_specs[key] = side.encode(complete_factors, len(row_names))
            if key in MATRIX_ARGUMENTS:
                arguments[key] = InputArray(key, matrix, names or None, index, row_names)
                continue
            if len(names) != 1:
                label = "The formula's left side" if key == "y" else key
                raise ValueError(f"{label} must give one column; got {format_items(names)}.")
            values = matrix[:, 0]
        arguments[key] = {names[0]: values} if index is None else pd.Series(values, index, name=names[0])
    return arguments, fitted_specs
