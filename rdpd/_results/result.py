"""The methods that estimates and posteriors share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from rdpd._output.data_plots import plot_fit, plot_forecast, plot_weights
from rdpd._output.parameter_plots import plot_intervals
from rdpd._output.tables import format_cells, format_html_table, format_text_table
from rdpd._postestimation.confidence import run_wald_test
from rdpd._postestimation.diagnostics import DEFAULT_OUTLIER_RATE, compute_influence
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.wald import WaldTest
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import UnsupportedError
from rdpd._utils.execution import execution_context
from rdpd._utils.lazy import build_dask_error, has_dask_collection
from rdpd._utils.probability import check_probability

if TYPE_CHECKING:
    import pandas as pd


class Result(ABC):
    """The base of `Estimate` and `Posterior`.

    Values for each row are pandas objects if the rows came with an index, and lazy collections for Dask data.

    Parameters
    ----------
    model : Model
        The model that was fitted.
    fitted : FittedModel
        Its specification, data and fitted state.
    """

    def __init__(self, model: Any, fitted: FittedModel) -> None:
        self.model = model
        self.fitted = fitted

    @property
    def names(self) -> list[str]:
        """list of str: The parameters' names, in the order of every array of them."""
        return self.fitted.names

    @property
    def alpha(self) -> float:
        """float: The alpha of the fit."""
        return self.fitted.alpha

    @property
    def weights(self) -> Any:
        """ndarray of shape (rows,): Each row's weight in the fit: near 1 if it is typical, near 0 for an outlier.

        In a series, a missing value has weight 0, as can a value that has one or an outlier among its lags.
        """
        return self._evaluate_rows(self.model.postestimation.compute_weights)

    @property
    def dispersion(self) -> float | None:
        """float or None: For counts and gamma responses, the inliers' variance as a multiple of the family's."""
        with execution_context():
            return self.fitted.dispersion

    @property
    def edf(self) -> dict[str, float]:
        """dict: The effective degrees of freedom of each smooth term, by name. A straight line has 1."""
        term_dfs = self.fitted.state.problem.smoothness.effective_df
        return {name: 1 + df for name, df in zip(getattr(self.model, "smooth_terms", ()), term_dfs)}

    @property
    def share_below(self) -> float:
        """float: For one quantile, the fraction of the inliers below the fit."""
        with execution_context():
            return self._get_method("share_below")(self.fitted)

    def outliers(self, rate: float = DEFAULT_OUTLIER_RATE) -> Any:
        """Flag the rows that the fit rejects, and any others that are far out.

        Parameters
        ----------
        rate : float
            The largest fraction of clean rows that would be flagged as far out.

        Returns
        -------
        ndarray of bool, shape (rows,)
            The flags. A value of a series is judged given its past, and is not flagged for following an outlier.
        """
        check_probability(rate, "rate")
        return self._evaluate_rows(self.model.postestimation.flag_outliers, rate=rate)

    def influence(self) -> Any:
        """Approximate how far each row moves the estimate.

        Returns
        -------
        ndarray of shape (rows, parameters)
            The estimate less the estimate without the row, to first order.
        """
        return self._evaluate_rows(compute_influence)

    def wald_test(self, hypothesis: Any, value: Any = 0.0) -> WaldTest:
        """Test linear restrictions on the parameters, by the estimate and its sandwich covariance. No prior enters.

        Parameters
        ----------
        hypothesis : str, list of str, dict or array_like of shape (restrictions, parameters)
            A name or a list of names, each to equal `value`; a dict from names to values; equations such as
            ``"a = 2 * b, c = 1"``; or a matrix R, for R @ params = `value`.
        value : float or array_like of shape (restrictions,)
            The right side of the restrictions.

        Returns
        -------
        WaldTest
            The `statistic`, its `pvalue` and its `df`.
        """
        with execution_context():
            return run_wald_test(self.fitted, hypothesis, value)

    def predict(self, X: Any = None, *, clean: bool = True, **data: Any) -> Any:
        """Predict the mean response, or for a quantile regression the quantile.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            New rows, given as the model takes them. The default is the fitted rows.
        clean : bool
            True describes the inliers, and where their errors are skewed, the center of their bulk. False corrects
            the level so that the fitted rows' total matches that of y, outliers included.
        **data
            The new rows' other arguments, such as `offset` or `trials`, or the next values `y` of a series.

        Returns
        -------
        ndarray of shape (rows,) or (rows, outcomes)
            The predictions. For classes, they are the probabilities.
        """
        if self.fitted.data.is_partitioned and not clean:
            raise build_dask_error(
                "clean=False", "it compares the totals of all the rows", "Rescale predict() by y's total"
            )
        is_lazy = has_dask_collection(X, *data.values())
        return self._evaluate_rows(self.model.postestimation.predict, {"X": X, **data}, is_lazy, clean=clean)

    def band(self, X: Any = None, level: float = 0.95, *, simultaneous: bool = False, **data: Any) -> Any:
        """Compute limits for the curve that `predict` gives, in a smooth or quantile regression.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            As in `predict`.
        level : float
            The probability with which the limits hold.
        simultaneous : bool
            Whether they hold at all the rows at once. The band is then a ball in the sup norm, with each row's
            distance measured in its own sds.
        **data
            As in `predict`.

        Returns
        -------
        ndarray of shape (rows, 2)
            The lower and upper limits.
        """
        check_probability(level, "level")
        return self._evaluate_rows(self._get_method("band"), {"X": X, **data}, level=level, simultaneous=simultaneous)

    def forecast(self, steps: int = 1, level: float = 0.95, *, rng: Any = 0, **future: Any) -> "pd.DataFrame":
        """Forecast the next values of a series.

        A posterior's intervals include the uncertainty of the parameters; an estimate's take them as known.

        Parameters
        ----------
        steps : int
            How far ahead.
        level : float
            The probability that each value falls in its interval.
        rng : int or numpy.random.Generator
            For the simulated paths. The default is fixed, so a forecast repeats.
        **future
            ``X``, a row for each step, for a model with covariates; ``dt`` for a diffusion.

        Returns
        -------
        DataFrame with a row for each step
            The ``mean``, and the ``lower`` and ``upper`` limits; for a `MarkovChain`, of each state's probability.
            Its index continues a regular one, and otherwise numbers the steps from 1.
        """
        check_probability(level, "level")
        with execution_context():
            return self._get_method("forecast")(self.fitted, steps=steps, level=level, rng=rng, **future)

    @abstractmethod
    def interval(self, level: float = 0.95) -> Array:
        """Return an interval for each parameter, shaped (parameters, 2)."""

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Tabulate the parameters.

        Parameters
        ----------
        level : float
            The probability of the intervals.

        Returns
        -------
        DataFrame with a row for each parameter
            The estimate and its standard error, or the posterior mean and sd; the interval; and for a posterior,
            `ess` and `rhat`.
        """
        import pandas as pd

        return pd.DataFrame(self._compute_columns(level), index=self.names)

    plot_intervals = plot_intervals
    plot_fit = plot_fit
    plot_weights = plot_weights
    plot_forecast = plot_forecast

    def _get_method(self, name: str) -> Callable[..., Any]:
        """Return the model's function for a feature that only some models have."""
        if (function := getattr(self.model.postestimation, name)) is None:
            raise UnsupportedError(f"{name} is not available for the results of {self.model!r}.")
        return function

    def _evaluate_rows(
        self, function: Callable[..., Any], arguments: Mapping[str, Any] = {}, is_lazy: bool = False, **options: Any
    ) -> Any:
        """Return `function` of the fit and of new rows' `arguments`; by partition for Dask data, or if `is_lazy`."""
        function = functools.partial(function, **options)
        if self.fitted.data.is_partitioned or is_lazy:
            from rdpd._dask.results import evaluate_lazily

            return evaluate_lazily(self.fitted, function, arguments)
        with execution_context():
            return function(self.fitted, **arguments)

    @abstractmethod
    def _compute_columns(self, level: float) -> dict[str, Array]:
        """Return the summary's columns, by title."""

    def _compute_interval_columns(self, level: float) -> dict[str, Array]:
        return dict(zip([f"{50 * (1 - level):.4g}%", f"{50 * (1 + level):.4g}%"], self.interval(level).T))

    def _format_title(self) -> str:
        return f"{type(self).__name__} for {self.model!r}, alpha={self.alpha:g}"

    def _format_table(self, formatter: Callable[[str, list[list[str]]], str]) -> str:
        with execution_context():
            heading = "\n".join([self._format_title(), *self.model.postestimation.describe_fit(self.fitted)])
            return formatter(heading, format_cells(self.names, self._compute_columns(0.95)))

    def _repr_html_(self) -> str:
        return self._format_table(format_html_table)

    def __repr__(self) -> str:
        return self._format_table(format_text_table)
