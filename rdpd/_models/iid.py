"""Independent observations from one distribution."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rdpd._core.data import read_rows
from rdpd._core.spec import ModelSpec
from rdpd._design.dense import DenseDesign
from rdpd._estimation.multivariate_problem import MultivariatePredictor, build_multivariate_problem
from rdpd._families.multivariate import MultivariateNormal
from rdpd._families.registry import find_family
from rdpd._models.blocks import build_predictor
from rdpd._models.regression import LINEAR_STRATEGY
from rdpd._models.row_model import RowModel
from rdpd._strategy import FitStrategy
from rdpd._utils.execution import execution_context
from rdpd._utils.lazy import has_dask_collection


class IID(RowModel):
    """Independent observations from one distribution.

    Parameters
    ----------
    y : array_like of shape (rows,) or (rows, variables)
        The observations: a vector, or a matrix for ``"multivariate_normal"``.
    family : str or scipy.stats distribution
        A scipy.stats name or distribution, or a familiar alias such as ``"normal"``.
    fixed : dict, optional
        Known parameters by SciPy's names, such as ``{"scale": 1}``.
    weights : array_like of shape (rows,), optional
        As in `Regression`.
    weight_type : {"frequency", "sampling"}, optional
        As in `Regression`.
    trials : int or array_like of shape (rows,), optional
        For the binomial family. ``fixed={"n": ...}`` does the same.
    groups : array_like of shape (rows,), optional
        Cluster labels; uncertainty then allows for dependence within a cluster.
    missing : {"raise", "drop"}
        ``"drop"`` leaves out rows with a missing value, and counts them in `dropped`.

    References
    ----------
    Ghosh and Basu (2016). Robust Bayes estimation using the density power divergence. Annals of the Institute of
    Statistical Mathematics 68, 413-437.

    Examples
    --------
    >>> import rdpd
    >>> estimate = rdpd.IID([3, 1, 2, 4, 2, 3, 1, 2, 90], "poisson").fit()
    >>> estimate.outliers().nonzero()
    (array([8]),)
    """

    def __init__(
        self,
        y: Any,
        family: Any = "norm",
        fixed: Mapping[str, float] | None = None,
        *,
        weights: Any = None,
        weight_type: str | None = None,
        trials: Any = None,
        groups: Any = None,
        missing: str = "raise",
    ) -> None:
        family = find_family(family)
        if isinstance(fixed, Mapping):
            fixed = dict(fixed)
            trials = fixed.pop("n", trials) if family.has_trials else trials
            if all(parameter.name != "loc" for parameter in family.parameters) and fixed.get("loc") == 0:
                del fixed["loc"]  # which users of SciPy's fit are used to writing
        construct = functools.partial(type(self), family=family, fixed=fixed)
        if has_dask_collection(y, weights, trials, groups):
            from rdpd._dask.strategy import build_components

            arguments = {"y": y, "weights": weights, "trials": trials, "groups": groups}
            super().__init__(construct, **build_components(construct, arguments, family, missing, weight_type))
            return
        with execution_context():
            data = read_rows(family, y, [], missing, groups, weight_type, weights=weights, trials=trials)
            data.designs["X"] = DenseDesign(np.empty((data.row_count, 0)), intercept=True)
        predictor = build_predictor(data.family, [], fixed, {})
        if isinstance(data.family, MultivariateNormal):
            default_alpha = data.family.match_efficiency(ModelSpec.default_alpha)
            spec = ModelSpec(data.family, MultivariatePredictor(data.family, (), {}), data.outcomes, default_alpha)
            super().__init__(construct, spec, data, FitStrategy(build_multivariate_problem), dropped=data.dropped)
        elif predictor.blocks:
            super().__init__(
                construct, ModelSpec(data.family, predictor, data.outcomes), data, LINEAR_STRATEGY, dropped=data.dropped
            )
        else:
            raise ValueError("fixed sets every parameter, which leaves nothing to estimate.")
