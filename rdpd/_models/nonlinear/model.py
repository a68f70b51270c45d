"""The model of a regression on a user's mean function."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rdpd._core.data import RowData, read_rows
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import ParameterBlock, TermPredictor, append_block
from rdpd._design.dense import DenseDesign
from rdpd._families.base import Family, Parameter
from rdpd._families.categorical import Categorical
from rdpd._families.registry import find_family
from rdpd._models.blocks import build_predictor
from rdpd._models.nonlinear.problem import build_nonlinear_problem
from rdpd._models.nonlinear.term import FunctionTerm
from rdpd._models.row_model import RowModel
from rdpd._strategy import FitStrategy
from rdpd._utils.execution import execution_context
from rdpd._utils.user_function import UserFunction, check_used, read_start
from rdpd._utils.validation import read_matrix


def read_function_model(
    X: Any,
    y: Any,
    function: Callable[..., Any],
    start: Mapping[str, float],
    family: Family,
    fixed: Mapping[str, float] | None,
    **row_options: Any,
) -> tuple[TermPredictor, RowData]:
    """Return the predictor and the data of a user's `function`; `row_options` are those of `read_rows`."""
    matrix = read_matrix(X, "X")
    names, initial_point = read_start(start)
    check_used(names, UserFunction(function, "mean", 1, names))
    transform = next(parameter.transform for parameter in family.parameters if parameter.predictor_index == 0)
    term = FunctionTerm("X", names, function, initial_point, transform, matrix.columns, _is_vector(X))
    with execution_context():
        # The fit reads X again later, so it must not see the user's changes to it.
        data = read_rows(family, y, [matrix._replace(values=matrix.values.copy())], **row_options)
        term = term.detect_vectorization(data.rows.matrices["X"])
        term = term.detect_row_dependence(data.rows.matrices["X"])
        data.designs["X"] = DenseDesign(term.build_columns(data.rows), False)
    blocks: list[ParameterBlock] = []
    append_block(blocks, Parameter("", 0), [term])
    return build_predictor(data.family, blocks, fixed, {"X": matrix.columns}), data


def _is_vector(X: Any) -> bool:
    return not isinstance(X, Mapping) and np.ndim(X) == 1


def bind_constructor(model_type: Callable[..., Any], X: Any, **options: Any) -> Callable[..., Any]:
    """Return the constructor for `append_rows`, which must pass a vector if the user's `X` was one."""
    constructor = functools.partial(model_type, **options)
    return functools.partial(_construct_from_vector, constructor) if _is_vector(X) else constructor


def _construct_from_vector(constructor: Callable[..., Any], X: Any, **data: Any) -> Any:
    return constructor(X=read_matrix(X, "X").values[:, 0], **data)


class Nonlinear(RowModel):
    """Regression whose mean is any function of the covariates and some parameters.

    Parameters
    ----------
    X : array_like or data frame of shape (rows,) or (rows, columns)
        The covariates.
    y : array_like of shape (rows,)
        The response.
    mean : callable
        ``mean(X, a, b, ...)`` gives each row's mean in plain NumPy; no gradient is needed. It is the location for a
        location family, the probability of success for a binary one, and SciPy's scale for the Weibull and log-normal.
        `X` is a vector if it was given as one; a data frame's columns are ``X["name"]``.
    start : dict
        Approximate values of the parameters, by the names of `mean`'s arguments.
    family, fixed, weights, weight_type, trials, groups, missing
        As in `Regression`.

    References
    ----------
    Ghosh and Basu (2013). Robust estimation for independent non-homogeneous observations using density power
    divergence with applications to linear regression. Electronic Journal of Statistics 7, 2420-2456.

    Examples
    --------
    >>> import numpy as np
    >>> import rdpd
    >>> x = np.linspace(0.2, 10, 400)
    >>> y = 20 * x / (2 + x) + np.random.default_rng(0).standard_normal(400)
    >>> model = rdpd.Nonlinear(x, y, lambda x, top, half: top * x / (half + x), {"top": 10, "half": 1})
    >>> model.fit().params.round()
    array([20.,  2.,  1.])
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        mean: Callable[..., Any],
        start: Mapping[str, float],
        family: Any = "norm",
        *,
        fixed: Mapping[str, float] | None = None,
        weights: Any = None,
        weight_type: str | None = None,
        trials: Any = None,
        groups: Any = None,
        missing: str = "raise",
    ) -> None:
        found = find_family(family).for_regression(None)
        if isinstance(found, Categorical):
            raise ValueError("The categorical family has no single mean. Use Regression.")
        row_options = {"weights": weights, "weight_type": weight_type, "trials": trials, "groups": groups}
        predictor, data = read_function_model(X, y, mean, start, found, fixed, missing=missing, **row_options)
        construct = bind_constructor(type(self), X, mean=mean, start=dict(start), family=family, fixed=copy.copy(fixed))
        spec = ModelSpec(data.family, predictor)
        super().__init__(construct, spec, data, FitStrategy(build_nonlinear_problem), dropped=data.dropped)
