"""The steps that constructors share to turn covariates into terms, designs and a predictor."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rdpd._core.data import Rows, read_fixed
from rdpd._core.terms import ParameterBlock, Term, TermPredictor, append_block
from rdpd._design.covariate_outliers import COVARIATE_SCREENING_THRESHOLD, diagnose_missing_codes
from rdpd._design.dense import DenseDesign
from rdpd._families.base import Family
from rdpd._utils.exceptions import DataWarning, format_items
from rdpd._utils.validation import InputArray

MAX_PARAMETERS = 5000  # their Hessian takes 0.2 GB


def build_linear_term(matrix: InputArray) -> Term:
    return Term(matrix.label, matrix.columns or [f"x{j}" for j in range(matrix.values.shape[1])])


def check_has_coefficients(term: Term, has_intercept: bool) -> None:
    if not (term.names or has_intercept):
        raise ValueError("X has no columns and intercept is False, which leaves no coefficient to estimate.")


def build_design(terms: Sequence[Term], has_intercept: bool, rows: Rows) -> tuple[DenseDesign, list[DataWarning]]:
    """Return the joint design of `terms`, and warnings about the first term's columns, which the user measured."""
    covariates = terms[0].build_columns(rows)
    X = np.hstack([covariates, *(term.build_columns(rows) for term in terms[1:])]) if terms[1:] else covariates
    design = DenseDesign(X, has_intercept, covariates.shape[1])
    has_extreme_values = design.max_magnitude > COVARIATE_SCREENING_THRESHOLD
    return design, list(diagnose_missing_codes(covariates, terms[0].names)) if has_extreme_values else []


def diagnose_aliased(design: DenseDesign, names: Sequence[str]) -> Iterator[DataWarning]:
    """Yield a warning if columns of `design`, whose coefficients have `names`, are linearly dependent."""
    if design.aliased_indices:
        aliased_names = [name for name, is_aliased in zip(names, design.aliased_mask) if is_aliased]
        is_wide = design.column_count > design.row_count
        yield DataWarning(
            f"{'There are more columns than rows' if is_wide else 'Some columns are aliased'}: "
            f"{format_items(aliased_names)} are linearly dependent, so the data don't determine their coefficients, "
            f"whose intervals are wide. Predictions are not affected. Drop {len(design.aliased_indices)} of them."
        )


def build_predictor(
    family: Family,
    blocks: list[ParameterBlock],
    fixed: Mapping[str, float] | None,
    column_names: Mapping[str, Sequence[str] | None],
    scale_term: Term | None = None,
) -> TermPredictor:
    """Complete `blocks` with the family's other parameters. Each is fixed, a scalar, or predicted by `scale_term`."""
    used_indices = {block.parameter.predictor_index for block in blocks}
    parameters = [parameter for parameter in family.parameters if parameter.predictor_index not in used_indices]
    fixed_values = read_fixed(family, fixed, parameters)
    if scale_term and (1 not in family.dispersion_indices or 1 in fixed_values):
        raise ValueError(f"scale_X needs a free scale or shape to predict, which this {family.name} model lacks.")
    for parameter in parameters:
        if scale_term and parameter.predictor_index == 1:
            append_block(blocks, parameter, [scale_term], has_intercept=True, prefix=f"{parameter.name}:")
        elif parameter.predictor_index not in fixed_values:
            is_name_taken = any(parameter.name in block.names for block in blocks)
            append_block(blocks, parameter, prefix=f"{family.name}_" if is_name_taken else "")
    names = [name for block in blocks for name in block.names]
    if len(names) > MAX_PARAMETERS:
        raise ValueError(
            f"A model is limited to {MAX_PARAMETERS:,} parameters; got {len(names):,}. Drop columns or classes."
        )
    if len(set(names)) < len(names):
        duplicates = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(
            f"{format_items(duplicates)} would name two parameters, one of them the model's own. Rename yours."
        )
    return TermPredictor(family, blocks, fixed_values, column_names)
