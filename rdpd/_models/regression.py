"""Regression: a linear predictor for a family's first parameter, and optionally one for its dispersion."""

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from rdpd._core.data import RowData, read_design, read_rows
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import ParameterBlock, append_block
from rdpd._design.dense import DenseDesign
from rdpd._estimation.linear_problem import build_linear_problem
from rdpd._families.base import Family, Parameter
from rdpd._families.bounded import PROPORTION_LINKS
from rdpd._families.categorical import Categorical
from rdpd._families.registry import find_family
from rdpd._models.blocks import (
    build_design,
    build_linear_term,
    build_predictor,
    check_has_coefficients,
    diagnose_aliased,
)
from rdpd._models.row_model import RowModel
from rdpd._strategy import FitStrategy
from rdpd._utils.execution import execution_context
from rdpd._utils.lazy import has_dask_collection

ROW_OPTIONS = ("weights", "weight_type", "offset", "trials", "groups", "missing")
LINEAR_STRATEGY = FitStrategy(build_linear_problem)


def find_regression_family(family: Any, link: str | None, has_trials: bool) -> Family:
    """Return the family, with its link, that a user's arguments mean. As in R, a binomial without trials is 0 or 1."""
    if isinstance(family, str) and family in PROPORTION_LINKS and link in (None, family):
        return find_regression_family("binom", family, has_trials)
    found = find_family(family)
    return (find_family("bernoulli") if found.has_trials and not has_trials else found).for_regression(link)


class Regression(RowModel):
    """Regression of `y` on the columns of `X`.

    Parameters
    ----------
    X : array_like or data frame of shape (rows, columns)
        The covariates. A frame's columns name the coefficients.
    y : array_like of shape (rows,)
        The response.
    family : str or scipy.stats distribution
        A scipy.stats name or distribution, or a familiar alias such as ``"normal"``, ``"binomial"`` or
        ``"multinomial"``.
    intercept : bool
        Whether to add one.
    link : {"probit", "cloglog"}, optional
        For proportions. The default is the identity for location families, the log for counts and positive data, and
        the logit for proportions.
    fixed : dict, optional
        Known parameters of the family, such as ``{"scale": 1}``.
    weights : array_like of shape (rows,), optional
        The weight of each row.
    weight_type : {"frequency", "sampling"}, optional
        With ``"frequency"``, a weight is the number of observations that its row stands for. With ``"sampling"``, each
        row is one observation and only the weights' ratios matter. By default, whole numbers are frequencies.
    offset : float or array_like of shape (rows,), optional
        Added to the linear predictor.
    trials : int or array_like of shape (rows,), optional
        For the binomial family, whose `y` counts successes.
    groups : array_like of shape (rows,), optional
        Cluster labels; uncertainty then allows for dependence within a cluster.
    scale_X : array_like or data frame of shape (rows, columns), optional
        Covariates of a second linear predictor, with an intercept, for the log of the scale or shape.
    missing : {"raise", "drop"}
        ``"drop"`` leaves out rows with a missing value, and counts them in `dropped`.

    References
    ----------
    Ghosh and Basu (2013). Robust estimation for independent non-homogeneous observations using density power
    divergence with applications to linear regression. Electronic Journal of Statistics 7, 2420-2456.

    Examples
    --------
    >>> import numpy as np
    >>> import rdpd
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((1000, 1))
    >>> y = 1 + 2 * X[:, 0] + rng.standard_normal(1000)
    >>> y[:100] += 20
    >>> rdpd.Regression(X, y).sample(rng=0).mean().round()
    array([1., 2., 1.])
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        family: Any = "norm",
        *,
        intercept: bool = True,
        link: str | None = None,
        fixed: Mapping[str, float] | None = None,
        weights: Any = None,
        weight_type: str | None = None,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        scale_X: Any = None,
        missing: str = "raise",
    ) -> None:
        intercept = bool(intercept)
        construct = functools.partial(type(self), family=family, intercept=intercept, link=link, fixed=copy.copy(fixed))
        family = find_regression_family(family, link, trials is not None)
        vectors = {"weights": weights, "offset": offset, "trials": trials}
        if has_dask_collection(X, y, scale_X, groups, *vectors.values()):
            from rdpd._dask.strategy import build_components

            arguments = {"X": X, "y": y, "scale_X": scale_X, "groups": groups, **vectors}
            super().__init__(
                construct, **build_components(construct, arguments, family, missing, weight_type, intercept)
            )
            return
        matrices = [read_design(X, "X"), *([] if scale_X is None else [read_design(scale_X, "scale_X")])]
        term, *scale_terms = map(build_linear_term, matrices)
        check_has_coefficients(term, intercept)
        with execution_context():
            data = read_rows(family, y, matrices, missing, groups, weight_type, **vectors)
            blocks: list[ParameterBlock] = []
            for index, prefix in enumerate(_get_name_prefixes(data)):
                append_block(blocks, Parameter("", index), [term], intercept, prefix)
            column_names = {matrix.label: matrix.columns for matrix in matrices}
            predictor = build_predictor(data.family, blocks, fixed, column_names, *scale_terms)
            design, warnings = build_design([term], intercept, data.rows)
            warnings += diagnose_aliased(design, ["Intercept", *term.names] if intercept else term.names)
            data.designs["X"] = design
            for block in predictor.blocks:
                if block.argument == "scale_X":
                    data.designs["scale_X"] = design = DenseDesign(data.rows.matrices["scale_X"], True)
                    warnings += diagnose_aliased(design, block.names)
        spec = ModelSpec(data.family, predictor, data.outcomes, is_mean_linear=data.family.mean_is_location)
        super().__init__(construct, spec, data, LINEAR_STRATEGY, dropped=data.dropped, warnings=warnings)

    @classmethod
    def from_formula(
        cls, formula: str, data: Any, family: Any = "norm", *, scale: str | None = None, **options: Any
    ) -> Self:
        """Build a regression from a formula and a data frame.

        A formula is evaluated as Python, with the caller's variables, so it must come from someone you trust.

        Parameters
        ----------
        formula : str
            A formulaic formula, such as ``"y ~ x + C(g)"``.
        data : data frame or dict
            The columns.
        family : str or scipy.stats distribution
            As in `Regression`.
        scale : str, optional
            A one-sided formula for the log of the scale or shape.
        **options
            As in `Regression`. `weights`, `offset`, `trials` and `groups` may name columns of `data`, or be expressions
            in them such as ``"np.log(years)"``.

        Returns
        -------
        Regression
            The model. Its results take new rows as a data frame.

        Examples
        --------
        >>> import rdpd
        >>> model = rdpd.Regression.from_formula("log_light ~ log_temperature", rdpd.datasets.stars())
        >>> model.fit().names
        ['Intercept', 'log_temperature', 'scale']
        """
        from rdpd._design.formula import read_formulas

        caller = sys._getframe(1)
        variables = caller.f_globals | dict(caller.f_locals)
        if has_dask_collection(data):
            return cls._from_partitioned_formula(formula, data, family, scale, options, variables)
        formulas, arguments, dropped = read_formulas(formula, scale, data, options, variables)
        return cls._from_arguments(formulas, dropped, family=family, **arguments)

    @classmethod
    def _from_partitioned_formula(
        cls, formula: str, data: Any, family: Any, scale: str | None, options: Mapping[str, Any], variables: Any
    ) -> Self:
        from rdpd._dask.formula import read_partitioned_formulas
        from rdpd._dask.strategy import build_components

        formulas, frame, expand = read_partitioned_formulas(formula, scale, data, options, variables)
        intercept = formulas.specs["X"].has_intercept
        settings = {name: value for name, value in options.items() if name not in ROW_OPTIONS}
        construct = functools.partial(cls._from_arguments, formulas, 0, family=family, intercept=intercept, **settings)
        family = find_regression_family(family, options.get("link"), options.get("trials") is not None)
        arguments = {"data": frame, "groups": options.get("groups")}
        missing = options.get("missing", "raise")
        components = build_components(
            construct, arguments, family, missing, options.get("weight_type"), intercept, expand
        )
        model = cls.__new__(cls)  # its arguments exist only partition by partition, so __init__ can't take them
        RowModel.__init__(model, construct, **components)
        return model


def _get_name_prefixes(data: RowData) -> list[str]:
    """Return a prefix for the names of each linear predictor in X, after checking that the family suits the data."""
    if data.family.name == "logistic" and np.isin(data.y, (0, 1)).all():
        raise ValueError(
            'y is all 0 or 1, but family="logistic" is a continuous response with logistic errors. '
            'For logistic regression, use family="bernoulli".'
        )
    if not isinstance(data.family, Categorical):
        return [""]
    if data.rows.offset is not None:
        raise ValueError("The categorical family has a predictor for each class, so one offset is ambiguous.")
    return [f"{label}:" for label in data.family.labels[1:]]
