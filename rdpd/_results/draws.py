"""The summaries of a posterior's draws."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rdpd._postestimation.draw_summary import DrawSummary, estimate_monte_carlo_error
from rdpd._priors.marginal import call_with_parameters
from rdpd._results.result import Result
from rdpd._samplers.convergence import compute_ess, compute_rhat
from rdpd._samplers.samples import Diagnostics, get_chain_count
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.execution import execution_context
from rdpd._utils.probability import check_probability

if TYPE_CHECKING:
    import pandas as pd

STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": DrawSummary.compute_mean,
    "median": DrawSummary.compute_median,
    "std": DrawSummary.compute_sd,
    "mode": DrawSummary.compute_mode,
    "interval": DrawSummary.compute_interval,
    "estimate": DrawSummary.minimize_loss,
    "probability": DrawSummary.compute_mean,
}

# A parameter's name, a list of names, or a function of the parameters that its arguments name or of a mapping.
type Selector = str | list[str] | Callable[..., Any] | None


def select_draws(of: Selector, names: list[str], values: Array) -> Array:
    """Return the quantity `of` at each draw; `values` is shaped (draws, parameters)."""
    if of is None:
        return values
    if not callable(of):
        requested = list(of) if isinstance(of, list | tuple) else [of]
        if unknown := [name for name in requested if name not in names]:
            raise build_unknown_name_error("parameter", unknown[0], names)
        return values[:, names.index(of) if isinstance(of, str) else [names.index(name) for name in requested]]
    results = np.asarray(call_with_parameters(of, names, values.copy()), np.float64)
    if results.shape[:1] != (len(values),):
        raise ValueError(
            f"The function gets arrays of {len(values)} draws, and must return a value for each along its first "
            f"axis; got shape {results.shape}. Use NumPy's functions, and np.column_stack for several results."
        )
    if nan_count := int(np.isnan(results).sum()):
        raise ValueError(f"The function returned NaN {nan_count} times. It must be defined at every draw.")
    return results


class Draws(Result):
    """The methods of a `Posterior` that summarize its draws."""

    @property
    def draws(self) -> Array:
        """ndarray of shape (chains, draws, parameters): The equally weighted draws."""
        values = self.fitted.samples.values
        return values.reshape(get_chain_count(len(values)), -1, values.shape[1])

    @property
    def diagnostics(self) -> Diagnostics:
        """Diagnostics: How the draws were made, and whether they can be trusted."""
        return self.fitted.samples.diagnostics

    @property
    def method(self) -> str:
        """str: The sampler that made the draws."""
        return self.diagnostics.method

    def __getitem__(self, name: str) -> Array:
        if name not in self.names:
            raise build_unknown_name_error("parameter", name, self.names)
        return self.draws[..., self.names.index(name)]

    def _summarize(self, of: Selector) -> DrawSummary:
        """Return the distribution of the quantity `of`, which is exact if every parameter is discrete."""
        enumeration = self.fitted.samples.enumeration
        if not (enumeration and enumeration.is_complete):
            return DrawSummary(select_draws(of, self.names, self.fitted.samples.values), None)
        masses = np.exp(enumeration.log_posterior)
        return DrawSummary(select_draws(of, self.names, enumeration.prior.values[masses > 0]), masses[masses > 0])

    def mean(self, of: Selector = None) -> Array:
        """Compute the posterior mean: the Bayes estimator under squared loss, or ERPE.

        Parameters
        ----------
        of : str, list of str or callable, optional
            What to summarize: a parameter's name, a list of names, or a function that takes arrays of the parameters,
            as in ``lambda loc, scale: scale / loc`` or ``lambda p: p["x"] / p["Intercept"]``. The default is all.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        return self._summarize(of).compute_mean()

    def median(self, of: Selector = None) -> Array:
        """Compute the posterior median: the Bayes estimator under absolute loss.

        Parameters
        ----------
        of : str, list of str or callable, optional
            As in `mean`.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        return self._summarize(of).compute_median()

    def std(self, of: Selector = None) -> Array:
        """Compute the posterior standard deviation.

        Parameters
        ----------
        of : str, list of str or callable, optional
            As in `mean`.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        return self._summarize(of).compute_sd()

    def mode(self, of: Selector = None) -> Array:
        """Find the maximum of the joint density of the parameters, in their own units: the MRPE.

        Parameters
        ----------
        of : str, list of str or callable, optional
            As in `mean`. With it, the result is the mode of that quantity's own density, estimated from the draws.

        Returns
        -------
        ndarray
            Shaped like one draw of `of`; by default, (parameters,).
        """
        with execution_context():
            return self.fitted.map_estimate[0].copy() if of is None else self._summarize(of).compute_mode()

    def estimate(self, loss: Callable[[Array, Any], Any], of: Selector = None, actions: Any = None) -> Any:
        """Find the action that minimizes the posterior expected loss.

        Parameters
        ----------
        loss : callable
            ``loss(values, action)``, where `values` has a row for each draw. Losses along further axes are added up.
        of : str, list of str or callable, optional
            As in `mean`.
        actions : list, optional
            Actions of any kind to choose from. By default the action is numeric.

        Returns
        -------
        ndarray or object
            The best action: one of `actions`, or an array shaped like one draw of `of`.
        """
        with execution_context():
            return self._summarize(of).minimize_loss(loss, actions)

    def probability(self, event: Callable[..., Any]) -> Any:
        """Compute the posterior probability of an event.

        Parameters
        ----------
        event : callable
            A function of the parameters, as for `of` in `mean`, that gives True or False.

        Returns
        -------
        float or ndarray
            The probability, shaped like the event at one draw.
        """
        summary = self._summarize(event) if callable(event) else None
        if summary is None or not np.isin(summary.values, [0, 1]).all():
            raise TypeError("event must be a function that gives True or False, such as lambda loc: loc > 0.")
        return summary.compute_mean()

    def interval(self, level: float = 0.95, of: Selector = None, kind: str = "equal-tailed") -> Array:
        """Compute credible intervals.

        Parameters
        ----------
        level : float
            Their posterior probability.
        of : str, list of str or callable, optional
            As in `mean`.
        kind : {"equal-tailed", "hdi"}
            ``"hdi"`` gives the shortest intervals.

        Returns
        -------
        ndarray
            The limits along the last axis; by default, of shape (parameters, 2).
        """
        check_probability(level, "level")
        return self._summarize(of).compute_interval(level, kind)

    def mcse(self, statistic: str = "mean", of: Selector = None, **options: Any) -> Array:
        """Estimate the Monte Carlo standard error of a summary.

        Parameters
        ----------
        statistic : {"mean", "median", "std", "mode", "interval", "estimate", "probability"}
            The method that gives the summary.
        of : str, list of str or callable, optional
            As in `mean`.
        **options
            That method's other arguments.

        Returns
        -------
        ndarray
            Shaped like the summary; 0 where that is found without the draws.
        """
        if statistic not in STATISTICS:
            raise build_unknown_name_error("statistic", statistic, STATISTICS)
        check_probability(options.get("level", 0.95), "level")
        summary = self._summarize(options.pop("event", of))
        with execution_context():
            if summary.masses is not None or (statistic == "mode" and of is None):
                return 0 * np.abs(STATISTICS[statistic](summary, **options))
            return estimate_monte_carlo_error(lambda batch: STATISTICS[statistic](batch, **options), summary.values)

    def ess(self) -> Array:
        """Estimate the effective sample sizes.

        Returns
        -------
        ndarray of shape (parameters,)
            The number of independent draws that would estimate each mean as well as these do.
        """
        return compute_ess(self.draws)

    def rhat(self) -> Array:
        """Compute the potential scale reduction factors.

        Returns
        -------
        ndarray of shape (parameters,)
            Values near 1 if the chains agree.
        """
        return compute_rhat(self.draws)

    def mass_table(self, delta: float | None = None) -> "pd.DataFrame":
        """Tabulate the values of a discrete prior, the likeliest first.

        Parameters
        ----------
        delta : float, optional
            Keep only the approximate maximum posterior estimates, whose mass is at least exp(-n delta) times the
            greatest, for n observations.

        Returns
        -------
        DataFrame with a row for each value
            The ``prior`` and ``posterior`` masses.
        """
        import pandas as pd

        if (enumeration := self.fitted.samples.enumeration) is None:
            raise ValueError("mass_table() needs a discrete prior, such as prior={'loc': {0: 0.5, 1: 0.5}}.")
        if not (delta is None or delta >= 0):
            raise ValueError(f"delta must be 0 or more; got {delta!r}.")
        log_posterior = enumeration.log_posterior
        order = np.argsort(-log_posterior, kind="stable")
        if delta is not None:
            max_deficit = self.fitted.state.problem.likelihood.counts.sum() * delta
            order = order[log_posterior[order] >= log_posterior.max() - max_deficit]
        names = [self.names[j] for j in enumeration.prior.indices]
        index = pd.DataFrame(enumeration.prior.values[order], columns=names).set_index(names).index
        masses = {"prior": np.exp(enumeration.prior.log_masses[order]), "posterior": np.exp(log_posterior[order])}
        return pd.DataFrame(masses, index)

    def _compute_columns(self, level: float) -> dict[str, Array]:
        interval_columns = self._compute_interval_columns(level)
        return {"mean": self.mean(), "sd": self.std(), **interval_columns, "ess": self.ess(), "rhat": self.rhat()}

    def _format_title(self) -> str:
        options = self.fitted.samples.options
        calibration = "" if options.calibrate else ", not calibrated"
        problem = "" if self.diagnostics.trusted else f"\nNot to be trusted: {self.diagnostics.problem}"
        return f"{super()._format_title()}{calibration}; {options.draw_count} draws by {self.method}{problem}"
