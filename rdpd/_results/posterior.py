"""The result of `sample`."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from rdpd._output.data_plots import plot_predictive
from rdpd._output.inference_data import to_arviz
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.prediction import predict_distribution
from rdpd._postestimation.predictive import LOSSES, Predictive
from rdpd._results.draws import Draws
from rdpd._results.path import AlphaPath
from rdpd._samplers.marginal_likelihood import check_marginal_defined, integrate_target
from rdpd._utils.exceptions import SamplingWarning, build_unknown_name_error, emit_warnings
from rdpd._utils.execution import execution_context
from rdpd._utils.probability import check_probability
from rdpd._utils.validation import read_alpha

INTERVAL_KINDS = ("observation", "mean")
DEFAULT_ALPHAS = tuple(np.arange(11) / 10)


def collect_sampling_warnings(fitted: FittedModel) -> list[Any]:
    """Return the warnings of the fit, and one more if its draws are not trusted."""
    problem = fitted.samples.diagnostics.problem
    return [*fitted.warnings, *([SamplingWarning(f"These draws can't be trusted. {problem}")] if problem else [])]


class Posterior(Draws):
    """Equally weighted draws from a posterior. A model's `sample` returns it.

    ``posterior[name]`` is one parameter's draws, shaped (chains, draws).

    Parameters
    ----------
    model : Model
        The model that was sampled.
    fitted : FittedModel
        Its specification, data, fitted state and draws.

    Examples
    --------
    >>> import rdpd
    >>> posterior = rdpd.IID(rdpd.datasets.newcomb()).sample(rng=0)
    >>> posterior.draws.shape
    (4, 1000, 2)
    >>> posterior.interval(0.95, "loc").round()
    array([26., 29.])
    """

    def predictive(self, X: Any = None, loss: str = "squared", *, clean: bool = False, **data: Any) -> Predictive:
        """Build the distribution of a new observation.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            As in `predict`.
        loss : {"squared", "absolute", "hellinger", "zero-one"}
            ``"squared"`` averages the model's density over the posterior (the ERPDE); ``"absolute"`` takes its median
            (ARPDE); ``"hellinger"`` the square of its mean root (HRPDE); ``"zero-one"`` its value at the mode (MRPDE).
        clean : bool
            Whether to calibrate the distribution on the inliers' own residuals, as `predict_interval` does.
        **data
            As in `predict`.

        Returns
        -------
        Predictive
            Of shape (rows,), or () if all the fitted rows have the same distribution.
        """
        if isinstance(X, str):
            return self.predictive(None, X, clean=clean, **data)
        if loss not in LOSSES:
            raise build_unknown_name_error("loss", loss, LOSSES)
        with execution_context():
            return predict_distribution(self.fitted, loss, clean, X=X, **data)

    def predict_interval(self, X: Any = None, level: float = 0.95, kind: str = "observation", **data: Any) -> Any:
        """Compute equal-tailed prediction intervals.

        Parameters
        ----------
        X : array_like of shape (rows, columns), optional
            As in `predict`.
        level : float
            The probability of each interval.
        kind : {"observation", "mean"}
            Whether they are for a new clean observation, or for what `predict` gives. A quantile regression finds the
            former by fitting the two quantiles at the interval's ends.
        **data
            As in `predict`.

        Returns
        -------
        ndarray of shape (rows, 2) or (rows, outcomes, 2)
            The lower and upper limits.
        """
        check_probability(level, "level")
        if kind not in INTERVAL_KINDS:
            raise build_unknown_name_error("kind", kind, INTERVAL_KINDS)
        return self._evaluate_rows(self.model.postestimation.predict_interval, {"X": X, **data}, level=level, kind=kind)

    def update(self, *data: Any, rng: Any = None, threads: int | None = None, **named: Any) -> Self:
        """Condition on more rows, with this posterior's alpha, prior and settings.

        The draws are reused by importance weights if these are sound, which `method` reports as ``"reweighting"``.

        Parameters
        ----------
        *data
            The new rows, as the model's constructor or `from_formula` takes its data.
        rng : int or numpy.random.Generator, optional
            A seed or generator.
        threads : int, optional
            The default is every core.
        **named
            The new rows' other arguments.

        Returns
        -------
        Posterior
            The posterior given all the rows.
        """
        return self._resample(self.model.append_rows(*data, **named), self.alpha, rng, threads)

    def path(
        self, alphas: Iterable[float] = DEFAULT_ALPHAS, *, rng: Any = None, threads: int | None = None
    ) -> AlphaPath:
        """Sample the posterior at several values of alpha, reusing draws as `update` does.

        Parameters
        ----------
        alphas : iterable of float
            The values. The default is 0 to 1 in steps of 0.1.
        rng : int or numpy.random.Generator, optional
            A seed or generator.
        threads : int, optional
            The default is every core.

        Returns
        -------
        AlphaPath
            The posteriors, by alpha.
        """
        values = {read_alpha(alpha) for alpha in alphas} if np.iterable(alphas) else set()
        if not values:
            raise TypeError(f"alphas must list one or more numbers, such as [0.1, 0.5]; got {alphas!r}.")
        rng = np.random.default_rng(rng)
        posteriors = {self.alpha: self}
        # Proceeding outward from this alpha keeps each step short.
        remaining = sorted(values - {self.alpha}, key=lambda alpha: abs(alpha - self.alpha))
        with execution_context(threads) as executor:
            for alpha in executor.track_progress(remaining, len(remaining), "Following alpha"):
                nearest = min(posteriors.values(), key=lambda posterior: abs(posterior.alpha - alpha))
                posteriors[alpha] = Posterior._resample(nearest, self.model, alpha, rng, threads)
        return AlphaPath({alpha: posteriors[alpha] for alpha in sorted(values)})

    def log_marginal(self) -> float:
        """Compute the log of the integral of prior x exp(sum of q).

        It needs ``calibrate=False`` and a proper prior for every parameter.

        Returns
        -------
        float
            At alpha = 0, the ordinary log marginal likelihood. Above 0 it is no density of the data and depends on
            their units; only its differences between models are meaningful.
        """
        samples = self.fitted.samples
        check_marginal_defined(samples.posterior_spec)
        if samples.log_integral is None:
            with execution_context(None) as executor:
                integral = integrate_target(samples.posterior_spec.build_target(), np.random.default_rng(0), executor)
            samples.log_integral = integral.log_integral
            if integral.diagnostics.problem:
                message = (
                    "The marginal may be too low: its importance weights are uneven (Pareto k "
                    f"{integral.diagnostics.pareto_k:.2f}). State tighter priors."
                )
                emit_warnings([SamplingWarning(message)])
        # At alpha = 0, q is the log density less 1.
        return float(samples.log_integral + (0 if self.alpha else self.fitted.state.problem.likelihood.weights.sum()))

    to_arviz = to_arviz
    plot_predictive = plot_predictive

    def _resample(self, model: Any, alpha: float, rng: Any, threads: int | None) -> Self:
        """Return the posterior of `model` at `alpha`, with this one's prior, settings and number of draws."""
        method = "laplace" if self.method == "laplace" else "auto"
        options = self.fitted.samples.options._replace(alpha=alpha, method=method)
        with execution_context(threads) as executor:
            fitted = model.strategy.sample(
                model.spec, model.data, options, np.random.default_rng(rng), executor, self.fitted
            )
        emit_warnings(collect_sampling_warnings(fitted))
        return type(self)(model, fitted)
