"""Quantile regression: linear, smooth, or on a user's function."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from rdpd._core.data import RowData
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import TermPredictor
from rdpd._models.nonlinear.model import bind_constructor, read_function_model
from rdpd._models.quantile.arguments import read_fixed_scale, read_quantile
from rdpd._models.quantile.multi_quantile_results import MultiQuantileEstimate, MultiQuantilePosterior
from rdpd._models.quantile.postestimation import MULTI_QUANTILE_POSTESTIMATION, QUANTILE_POSTESTIMATION
from rdpd._models.quantile.problem import QuantilePredictor, WorkingLaplace, select_quantile
from rdpd._models.quantile.strategy import QUANTILE_STRATEGY, MultiQuantileFit, MultiQuantileStrategy
from rdpd._models.row_model import RowModel
from rdpd._models.smooth.additive import AdditiveModel, get_spline_terms, read_additive_model
from rdpd._results.estimate import Estimate
from rdpd._results.posterior import Posterior
from rdpd._utils.exceptions import RdpdWarning


def _build_spec(predictor: TermPredictor, quantile: Any, is_mean_linear: bool) -> ModelSpec:
    quantile_predictor = QuantilePredictor(**vars(predictor), quantile=quantile)
    spec = ModelSpec(predictor.family, quantile_predictor, default_alpha=0.0, is_mean_linear=is_mean_linear)
    return spec if isinstance(quantile, tuple) else select_quantile(spec, quantile)


class QuantileModel(RowModel):
    """A model of one quantile or several. `construct` builds it for other rows, given them and `quantile`."""

    def __init__(
        self,
        spec: ModelSpec,
        data: RowData,
        construct: Callable[..., Any],
        dropped: int,
        warnings: Iterable[RdpdWarning] = (),
    ) -> None:
        self.quantile = spec.predictor.quantile
        self.smooth_terms = [term.column_name for term in get_spline_terms(spec.predictor)]
        components: dict[str, Any] = {"strategy": QUANTILE_STRATEGY, "postestimation": QUANTILE_POSTESTIMATION}
        if isinstance(self.quantile, tuple):
            components = {
                "strategy": MultiQuantileStrategy(),
                "postestimation": MULTI_QUANTILE_POSTESTIMATION,
                "result_types": (QuantileModel._build_multi_quantile_result,) * 2,
            }
        construct = functools.partial(construct, quantile=self.quantile)
        super().__init__(construct, spec, data, **components, dropped=dropped, warnings=warnings)

    @classmethod
    def _from_components(cls, spec: ModelSpec, data: RowData, construct: Callable[..., Any], dropped: int) -> Self:
        """Return a model of rows that are already read, which a subclass's constructor would read again."""
        model = object.__new__(cls)
        QuantileModel.__init__(model, spec, data, construct, dropped)
        return model

    def _build_multi_quantile_result(self, fitted: MultiQuantileFit) -> Any:
        """Return the result of `fitted`, in which each quantile has an ordinary result and a model of its own."""
        result_type = Posterior if fitted.samples else Estimate
        results = [
            result_type(self._from_components(member.spec, self.data, self._construct, self.dropped), member)
            for member in fitted.members
        ]
        return (MultiQuantilePosterior if fitted.samples else MultiQuantileEstimate)(self, results)

    def __repr__(self) -> str:
        dropped = f", {self.dropped} dropped" if self.dropped else ""
        return f"QuantileRegression(quantile={self.quantile}, {self.rows} rows{dropped})"


class QuantileRegression(QuantileModel, AdditiveModel):
    """Regression of a quantile of `y` on the columns of `X`.

    The parameters are the coefficients and `scale`, the sigma of the working likelihood
    ``tau (1 - tau) / sigma * exp(-check(r / sigma))``. Results have `band`, for limits on the fitted quantile.

    Parameters
    ----------
    X : array_like or data frame of shape (rows, columns)
        The covariates.
    y : array_like of shape (rows,)
        The response.
    quantile : float or list of float
        Between 0 and 1. With a list, predictions never cross, and ``result[0.9]`` is the result for one quantile. A
        prior's key then applies to every quantile, or to one if written as ``"0.9:income"``.
    smooth, knots
        As in `SmoothRegression`, but by default every column is linear.
    intercept : bool
        Whether to add one.
    fixed : dict, optional
        ``{"scale": value}`` fixes the scale, which matters only with ``calibrate=False`` or ``safeguards=False``.
    weights, weight_type, offset, groups, missing
        As in `Regression`.

    Notes
    -----
    `alpha` defaults to 0, where `fit` gives the exact minimum of the check loss. With `alpha` > 0, rows far from a
    robust fit of the median are excluded; ``safeguards=False`` instead gives the minimum density power divergence
    estimate, which is biased toward the median. ``sample(calibrate=False)`` gives the ordinary posterior on the
    asymmetric Laplace likelihood, whose intervals don't have their nominal coverage.

    References
    ----------
    Koenker and Bassett (1978). Regression quantiles. Econometrica 46, 33-50.

    Portnoy and Koenker (1997). The Gaussian hare and the Laplacian tortoise: computability of squared-error versus
    absolute-error estimators. Statistical Science 12, 279-300.

    Examples
    --------
    >>> import rdpd
    >>> engel = rdpd.datasets.engel()
    >>> rdpd.QuantileRegression(engel[["income"]], engel["food"], 0.95).fit().params[:2].round(2)
    array([64.1 ,  0.71])
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        quantile: Any = 0.5,
        *,
        smooth: Any = None,
        knots: int | None = None,
        intercept: bool = True,
        fixed: Mapping[str, float] | None = None,
        weights: Any = None,
        weight_type: str | None = None,
        offset: Any = None,
        groups: Any = None,
        missing: str = "raise",
    ) -> None:
        quantile = read_quantile(quantile)
        row_options = {"weights": weights, "weight_type": weight_type, "offset": offset, "groups": groups}
        predictor, data, warnings = read_additive_model(
            WorkingLaplace(),
            X,
            y,
            smooth,
            knots,
            bool(intercept),
            read_fixed_scale(fixed),
            missing=missing,
            **row_options,
        )
        smooth = [term.spline.column_index for term in get_spline_terms(predictor)]
        construct = functools.partial(
            type(self), smooth=smooth, knots=knots, intercept=intercept, fixed=copy.copy(fixed)
        )
        super().__init__(_build_spec(predictor, quantile, True), data, construct, data.dropped, warnings)

    @classmethod
    def from_function(
        cls,
        X: Any,
        y: Any,
        function: Callable[..., Any],
        start: Mapping[str, float],
        quantile: Any = 0.5,
        *,
        fixed: Mapping[str, float] | None = None,
        weights: Any = None,
        weight_type: str | None = None,
        groups: Any = None,
        missing: str = "raise",
    ) -> QuantileModel:
        """Build the model whose quantile is any function of the covariates and some parameters.

        Parameters
        ----------
        X : array_like or data frame of shape (rows,) or (rows, columns)
            The covariates.
        y : array_like of shape (rows,)
            The response.
        function : callable
            ``function(X, a, b, ...)`` gives each row's quantile, and is written as the `mean` of `Nonlinear` is.
        start : dict
            Approximate values of the parameters, by the names of `function`'s arguments.
        quantile, fixed, weights, weight_type, groups, missing
            As in `QuantileRegression`.

        Returns
        -------
        Model
            The model, whose fit is the local minimum that is reached from `start`.

        Examples
        --------
        >>> import numpy as np
        >>> import rdpd
        >>> x = np.linspace(0.2, 10, 400)
        >>> y = 20 * x / (2 + x) + 0.3 * np.random.default_rng(0).standard_normal(400)
        >>> model = rdpd.QuantileRegression.from_function(x, y, lambda x, a, b: a * x / (b + x), {"a": 10, "b": 1})
        >>> model.fit().params[:2].round()
        array([20.,  2.])
        """
        quantile = read_quantile(quantile)
        family = WorkingLaplace().for_regression(None)
        row_options = {"weights": weights, "weight_type": weight_type, "groups": groups, "missing": missing}
        predictor, data = read_function_model(X, y, function, start, family, read_fixed_scale(fixed), **row_options)
        construct = bind_constructor(cls.from_function, X, function=function, start=dict(start), fixed=copy.copy(fixed))
        return cls._from_components(_build_spec(predictor, quantile, False), data, construct, data.dropped)
