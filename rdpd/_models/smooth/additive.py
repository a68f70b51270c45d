"""The arguments of models whose location is a sum of linear and smooth terms."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rdpd._core.data import RowData, Rows, read_rows
from rdpd._core.terms import ParameterBlock, Term, TermPredictor, append_block
from rdpd._design.dense import DenseDesign
from rdpd._design.splines import Spline, read_splines
from rdpd._families.base import Family, Parameter
from rdpd._models.blocks import (
    build_design,
    build_linear_term,
    build_predictor,
    check_has_coefficients,
    diagnose_aliased,
)
from rdpd._models.row_model import RowModel
from rdpd._models.smooth.knots import refine_knots
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning, format_items
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_matrix


@dataclass(frozen=True)
class SplineTerm(Term):
    """The nonlinear component of a smooth function of one column. Its slope is in the linear term."""

    column_name: str
    spline: Spline
    has_detail: bool  # whether the data have a feature that needed additional knots

    is_penalized = True

    @property
    def roughness(self) -> Array:
        """The relative 1 / sd of each coefficient under the term's Gaussian prior."""
        return self.spline.roughness

    def build_columns(self, rows: Rows) -> Array:
        return self.spline.evaluate(rows.matrices[self.argument])


def get_spline_terms(predictor: TermPredictor) -> list[SplineTerm]:
    return [term for term in predictor.blocks[0].terms if isinstance(term, SplineTerm)]


def read_additive_model(
    family: Family,
    X: Any,
    y: Any,
    smooth: Any,
    knots: int | None,
    intercept: bool,
    fixed: Mapping[str, float] | None,
    **row_options: Any,
) -> tuple[TermPredictor, RowData, list[DataWarning]]:
    """Return the predictor, the data and warnings about them; `row_options` are those of `read_rows`.

    The coefficients are the intercept, a slope for every column, and then the curves of each smooth column.
    """
    matrix = read_matrix(X, "X")
    terms = [build_linear_term(matrix)]
    check_has_coefficients(terms[0], intercept)
    names = terms[0].names
    with execution_context():
        data = read_rows(family.for_regression(None), y, [matrix], **row_options)
        X = data.rows.matrices["X"]
        selection: Any = slice(None) if data.frequencies is None or data.frequencies.all() else data.frequencies > 0
        splines = read_splines(smooth, knots, X[selection], data.y[selection], names)
        detail_flags = [False] * len(splines)
        if splines and knots is None:
            t = data.y if data.rows.offset is None else data.y - data.rows.offset
            splines, detail_flags = refine_knots(splines, X[selection], t[selection])
        for spline, has_detail in zip(splines, detail_flags):
            name = names[spline.column_index]
            label = name if name.startswith("s(") else f"s({name})"
            curve_names = [f"{label}[{k + 1}]" for k in range(len(spline.roughness))]
            terms.append(SplineTerm("X", curve_names, name, spline, has_detail))
        blocks: list[ParameterBlock] = []
        append_block(blocks, Parameter("", 0), terms, intercept)
        design, warnings = build_design(terms, intercept, data.rows)
        data.designs["X"] = design
        # Only the linear columns can be undetermined: the prior determines the curves even where the data don't.
        warnings += diagnose_aliased(DenseDesign(X, intercept) if terms[1:] else design, blocks[0].names)
    return build_predictor(data.family, blocks, fixed, {"X": matrix.columns}), data, warnings


def mark_smooth(column: Any) -> Any:
    """Return `column`. This is `s` in a formula, where the resulting name marks the column as smooth."""
    return column


class AdditiveModel(RowModel):
    """A model whose constructor takes `X`, `y` and `smooth`."""

    @classmethod
    def from_formula(cls, formula: str, data: Any, *settings: Any, **options: Any) -> Self:
        """Build the model from a formula and a data frame.

        A formula is evaluated as Python, with the caller's variables, so it must come from someone you trust.

        Parameters
        ----------
        formula : str
            A formulaic formula in which ``s(x)`` is a smooth term, such as ``"y ~ s(x) + z"``.
        data : data frame or dict
            The columns.
        *settings
            The constructor's positional arguments after `y`: the `quantile` of a quantile regression.
        **options
            The constructor's other arguments, except `smooth`. `weights`, `offset` and `groups` may name columns of
            `data`.

        Returns
        -------
        SmoothRegression or QuantileRegression
            The model. Its results take new rows as a data frame.

        Examples
        --------
        >>> import rdpd
        >>> rdpd.SmoothRegression.from_formula("food ~ s(income)", rdpd.datasets.engel()).smooth_terms
        ['s(income)']
        """
        from rdpd._design.formula import read_formulas

        if "smooth" in options:
            raise TypeError('smooth can\'t be given with a formula. Mark its smooth terms, as in "y ~ s(x) + z".')
        caller = sys._getframe(1)
        variables = caller.f_globals | dict(caller.f_locals) | {"s": mark_smooth}
        formulas, arguments, dropped = read_formulas(formula, None, data, options, variables)
        smooth = _find_smooth_columns(formulas.specs["X"])
        return cls._from_arguments(
            formulas, dropped, arguments.pop("X"), arguments.pop("y"), *settings, smooth=smooth, **arguments
        )


def _find_smooth_columns(side: Any) -> list[str]:
    """Return the names of the columns that `s` marks in `side`, the right side of a formula."""
    smooth_names = []
    for term, indices in side.term_indices.items():
        if any(factor.expr.startswith("s(") for factor in term.factors):
            contrasts = side.spec.factor_contrasts.get(term.factors[0])
            if len(term.factors) == 1 and contrasts:
                raise ValueError(
                    f"s() takes one numeric column, but in {term} it holds {format_items(list(contrasts.levels), 4)}. "
                    "Convert it to numbers, or use it as a factor without s()."
                )
            if [side.column_names[j] for j in indices] != [term.factors[0].expr]:
                raise ValueError(f"s() takes one numeric column and can't be in an interaction; got {term}.")
            smooth_names.append(term.factors[0].expr)
    return smooth_names
