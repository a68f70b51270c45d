"""Results for several quantiles at once."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rdpd._models.quantile.coupling import compute_joint_covariance
from rdpd._models.quantile.strategy import MultiQuantileFit
from rdpd._output.data_plots import plot_fit, plot_weights
from rdpd._output.inference_data import to_arviz
from rdpd._output.parameter_plots import plot_intervals
from rdpd._postestimation.diagnostics import DEFAULT_OUTLIER_RATE
from rdpd._postestimation.draw_summary import DrawSummary
from rdpd._results.draws import STATISTICS, Selector, select_draws
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import UnsupportedError, build_unknown_name_error, format_items
from rdpd._utils.execution import execution_context
from rdpd._utils.labeling import attach_index
from rdpd._utils.probability import check_probability

if TYPE_CHECKING:
    import pandas as pd


class MultiQuantileResult:
    """Results for several quantiles. ``result[0.9]`` is one of them; arrays of parameters run through them in turn.

    Parameters
    ----------
    model : Model
        The model of all the quantiles.
    results : list of Estimate or Posterior
        The result for each quantile.
    """

    def __init__(self, model: Any, results: Sequence[Any]) -> None:
        self.model = model
        self.quantiles = model.quantile
        self.alpha = results[0].alpha
        self.fitted = MultiQuantileFit.from_members(model.spec, [result.fitted for result in results])
        self._results = results

    @property
    def names(self) -> list[str]:
        """list of str: The parameters' names, each prefixed by its quantile."""
        return [f"{tau:g}:{name}" for tau, result in zip(self.quantiles, self._results) for name in result.names]

    def __getitem__(self, quantile: Any) -> Any:
        for tau, result in zip(self.quantiles, self):
            if isinstance(quantile, float | np.floating) and math.isclose(tau, quantile, rel_tol=1e-7):
                return result
        raise ValueError(f"No result for quantile {quantile!r}. Choose from {format_items(self.quantiles, 30)}.")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in dir(self._results[0]):
            raise UnsupportedError(f"{name} works on one quantile at a time, such as result[{self.quantiles[-1]:g}].")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def weights(self) -> Any:
        """ndarray of shape (rows,): Each row's largest weight in any of the fits."""
        return attach_index(np.max([result.weights for result in self], 0), self.model.index)

    def outliers(self, rate: float = DEFAULT_OUTLIER_RATE) -> Any:
        """Flag the rows that every quantile's fit flags.

        Parameters
        ----------
        rate : float
            The largest fraction of clean rows that would be flagged.

        Returns
        -------
        ndarray of bool, shape (rows,)
            The flags.
        """
        return attach_index(np.all([result.outliers(rate) for result in self], 0), self.model.index)

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Tabulate the parameters of all the quantiles.

        Parameters
        ----------
        level : float
            The probability of the intervals.

        Returns
        -------
        DataFrame with a row for each parameter
            Each quantile's `summary`.
        """
        import pandas as pd

        return pd.concat([result.summary(level) for result in self]).set_axis(self.names)

    def predict(self, X: Any = None, **data: Any) -> Any:
        """Predict every quantile. Where fits cross their values are sorted, which can only reduce the error.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            New rows, given as the model takes them. The default is the fitted rows.
        **data
            The new rows' other arguments, such as `offset`.

        Returns
        -------
        ndarray of shape (rows, quantiles)
            The predictions.
        """
        predictions = [result.predict(X, **data) for result in self]
        return attach_index(self._sort_quantiles(predictions), getattr(predictions[0], "index", None), self.quantiles)

    def band(self, X: Any = None, level: float = 0.95, **options: Any) -> Array:
        """Compute each quantile's `band`, sorted as the predictions are.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            As in `predict`.
        level : float
            The probability with which each quantile's limits hold.
        **options
            `simultaneous`, and the new rows' other arguments.

        Returns
        -------
        ndarray of shape (rows, quantiles, 2)
            The lower and upper limits.
        """
        return self._sort_quantiles([result.band(X, level, **options) for result in self])

    plot_intervals = plot_intervals
    plot_fit = plot_fit
    plot_weights = plot_weights

    def _sort_quantiles(self, values: Sequence[Any]) -> Array:
        return np.sort(np.stack(values, 1), 1)[:, np.argsort(np.argsort(self.quantiles))]

    def _repr_html_(self) -> str:
        return "".join(result._repr_html_() for result in self)  # noqa: SLF001

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self))


class MultiQuantileEstimate(MultiQuantileResult):
    """The estimates of several quantiles."""

    @property
    def params(self) -> Array:
        """ndarray of shape (parameters,): The estimates."""
        return np.concatenate([result.params for result in self])

    @property
    def se(self) -> Array:
        """ndarray of shape (parameters,): The sandwich standard errors."""
        return np.concatenate([result.se for result in self])

    @property
    def cov(self) -> Array:
        """ndarray of shape (parameters, parameters): The joint covariance, in which the scales are uncorrelated."""
        with execution_context():
            return compute_joint_covariance(self.fitted.members)

    def interval(self, level: float = 0.95) -> Array:
        """Compute each quantile's Wald intervals.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        ndarray of shape (parameters, 2)
            The lower and upper limits.
        """
        return np.concatenate([result.interval(level) for result in self])


class MultiQuantilePosterior(MultiQuantileResult):
    """The posteriors of several quantiles.

    ``posterior[0.9]`` has that quantile's own draws. `draws` and ``posterior["0.9:x"]`` are joint ones, for contrasts.
    """

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.names:
            raise build_unknown_name_error("parameter", key, self.names)
        member_index, index = divmod(self.names.index(key), len(self.fitted.names))
        return self.fitted.coupled_members[member_index].samples.values.reshape(self._results[0].draws.shape)[
            ..., index
        ]

    @property
    def draws(self) -> Array:
        """ndarray of shape (chains, draws, parameters): The joint draws."""
        shape = self._results[0].draws.shape
        return np.concatenate([member.samples.values.reshape(shape) for member in self.fitted.coupled_members], -1)

    @property
    def method(self) -> str:
        """str: The samplers that made the draws, separated by commas if they differ."""
        return ", ".join(dict.fromkeys(result.method for result in self))

    def predict_interval(self, X: Any = None, level: float = 0.95, kind: str = "observation", **data: Any) -> Any:
        """Compute intervals for a new observation, or each quantile's `band`.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            As in `predict`.
        level : float
            The probability of each interval.
        kind : {"observation", "mean"}
            ``"mean"`` gives `band`.
        **data
            As in `predict`.

        Returns
        -------
        ndarray of shape (rows, 2) or (rows, quantiles, 2)
            The lower and upper limits.
        """
        return (
            self.band(X, level, **data) if kind == "mean" else self._results[0].predict_interval(X, level, kind, **data)
        )

    def update(self, *data: Any, rng: Any = None, threads: int | None = None, **named: Any) -> Self:
        """Condition every quantile's posterior on more rows.

        Parameters
        ----------
        *data, rng, threads, **named
            As in `Posterior.update`.

        Returns
        -------
        MultiQuantilePosterior
            The posteriors given all the rows.
        """
        rng = np.random.default_rng(rng)
        results = [result.update(*data, rng=rng, threads=threads, **named) for result in self]
        return type(self)(self.model.append_rows(*data, **named), results)

    to_arviz = to_arviz

    def _summarize(self, statistic: str, of: Selector = None, **options: Any) -> Array:
        """Return the `statistic` of the joint draws of `of` or, by default, of each quantile's own parameters."""
        if of is None:
            return np.concatenate([getattr(result, statistic)(**options) for result in self])
        values = select_draws(of, self.names, self.draws.reshape(-1, len(self.names)))
        return STATISTICS[statistic](DrawSummary(values, None), **options)

    def interval(self, level: float = 0.95, of: Selector = None, kind: str = "equal-tailed") -> Array:
        """Compute credible intervals.

        Parameters
        ----------
        level, of, kind
            As in `Posterior.interval`, with names such as ``"0.9:x"``.

        Returns
        -------
        ndarray
            The limits along the last axis; by default, of shape (parameters, 2).
        """
        check_probability(level, "level")
        return self._summarize("interval", of, level=level, kind=kind)

    def mean(self, of: Selector = None) -> Array:
        """Compute the posterior mean.

        Parameters
        ----------
        of : str, list of str or callable, optional
            As in `Posterior.mean`, with names such as ``"0.9:x"``.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        return self._summarize("mean", of)

    def median(self, of: Selector = None) -> Array:
        """Compute the posterior median.

        Parameters
        ----------
        of : str, list of str or callable, optional
            As in `Posterior.mean`, with names such as ``"0.9:x"``.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        return self._summarize("median", of)

    def std(self, of: Selector = None) -> Array:
        """Compute the posterior standard deviation.

        Parameters
        ----------
        of : str, list of str or callable, optional
            As in `Posterior.mean`, with names such as ``"0.9:x"``.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        return self._summarize("std", of)

    def mode(self) -> Array:
        """Find each quantile's posterior mode.

        Returns
        -------
        ndarray of shape (parameters,)
            The modes.
        """
        return self._summarize("mode")

    def ess(self) -> Array:
        """Estimate the effective sample sizes.

        Returns
        -------
        ndarray of shape (parameters,)
            Those of each quantile's own draws.
        """
        return self._summarize("ess")

    def rhat(self) -> Array:
        """Compute the potential scale reduction factors.

        Returns
        -------
        ndarray of shape (parameters,)
            Those of each quantile's own draws.
        """
        return self._summarize("rhat")
