"""A formula on a Dask frame. It is fitted once, on rows that cover every level, and then applied to each partition."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from rdpd._dask.partitions import Blocks, Partitions, count_passes
from rdpd._design.dense import MAX_COLUMNS
from rdpd._design.formula import ROW_ARGUMENTS, Formulas, get_used_columns, parse_formulas, read_formulas
from rdpd._design.table import get_column_names
from rdpd._utils.arrays import select_stratified_indices
from rdpd._utils.lazy import build_dask_error

SAMPLE_ROW_COUNT = 2000  # besides one row for each level


def read_partitioned_formulas(
    formula: str, scale: str | None, data: Any, options: Mapping[str, Any], variables: Mapping[str, Any]
) -> tuple[Formulas, Any, Callable[[Blocks], Blocks | None]]:
    """Return the fitted formulas, the columns of `data` that they use, and a function from a partition to arguments."""
    if not hasattr(data, "columns"):
        raise TypeError(f"A formula needs a data frame; got a Dask {type(data).__name__}.")
    row_options = {key: options[key] for key in ROW_ARGUMENTS if options.get(key) is not None}
    if array_options := [key for key, value in row_options.items() if not np.isscalar(value)]:
        raise TypeError(f"With a Dask frame, {array_options[0]} must be the name of one of its columns.")
    if "scale_X" in options:
        raise TypeError('With a Dask frame, give the covariates of the scale as a formula, such as scale="~ z".')
    column_names = get_column_names(data)
    used_names = get_used_columns(parse_formulas(formula, scale, options, column_names), column_names)
    # Optimized here, as one collection, so that only these columns are read.
    frame = data[[key for key in data.columns if str(key) in used_names]].optimize()
    coded_names = sum(re.findall(r"\bC\(\s*(?:`([^`]*)`|([\w.]+))", f"{formula} {scale}"), ())
    factors = [key for key in frame.columns if frame.dtypes[key].kind not in "iufmM" or str(key) in coded_names]
    partitions = Partitions({"data": frame})
    missing = options.get("missing", "raise")
    task = functools.partial(_sample_rows_covering_levels, factors, missing, SAMPLE_ROW_COUNT // len(partitions) + 2)
    with count_passes():
        sample = pd.concat(partitions.collect_results(task))
    formulas = read_formulas(formula, scale, sample, options, variables)[0]
    _check_independent_rows(formulas)
    constants = {key: value for key, value in row_options.items() if not isinstance(value, str)}
    expand = functools.partial(_expand_partition, formulas, {**constants, "missing": missing})
    return formulas, frame, expand


def _sample_rows_covering_levels(factors: list[str], missing: str, row_count: int, blocks: Blocks) -> pd.DataFrame:
    frame = blocks["data"].dropna() if missing == "drop" else blocks["data"]
    if frame.empty and len(blocks["data"]):
        # One value of each column, so that a column is empty in the sample only if it is empty in every partition.
        return blocks["data"].iloc[np.unique(blocks["data"].notna().to_numpy().argmax(0))]
    is_selected = np.zeros(len(frame), bool)
    is_selected[select_stratified_indices(len(frame), row_count)] = True
    for name in factors:
        is_first = ~frame[name].duplicated().to_numpy()
        if is_first.sum() > MAX_COLUMNS:
            raise ValueError(f"A factor is limited to {MAX_COLUMNS:,} levels; column {name!r} has more.")
        is_selected |= is_first
    return frame[is_selected]


def _expand_partition(formulas: Formulas, options: Mapping[str, Any], blocks: Blocks) -> Blocks | None:
    frame = blocks["data"].dropna() if options["missing"] == "drop" else blocks["data"]
    return formulas.read_new_data(frame, options)[0] if len(frame) else None


def _check_independent_rows(formulas: Formulas) -> None:
    """Refuse a term that learns from the data, or whose value in a row depends on other rows."""
    for expression in (expression for side in formulas.specs.values() for expression in side.expressions.values()):
        if expression.depends_on_other_rows:
            raise build_dask_error(
                f"The term {expression.label!r}",
                "it depends on other rows, so it would differ from partition to partition",
                "Make it a column with Dask, or write its constants out, as in I(x - 3.5)",
            )
