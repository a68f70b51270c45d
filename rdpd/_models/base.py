"""The base class that implements `fit` and `sample`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from rdpd._core.spec import ModelSpec
from rdpd._postestimation.methods import PostEstimation
from rdpd._results.estimate import Estimate
from rdpd._results.posterior import Posterior, collect_sampling_warnings
from rdpd._samplers.methods import METHODS
from rdpd._samplers.posterior import SampleOptions
from rdpd._strategy import Strategy
from rdpd._utils.exceptions import RdpdWarning, build_unknown_name_error, emit_warnings
from rdpd._utils.execution import execution_context

DEFAULT_POSTESTIMATION = PostEstimation()


class Model(ABC):
    """The base of every model. A subclass's constructor reads the user's data and chooses these components.

    Parameters
    ----------
    spec : ModelSpec
        The family and the predictor.
    data : Dataset
        The rows.
    strategy : Strategy
        How to fit and sample.
    postestimation : PostEstimation
        How results weight, flag and predict rows.
    result_types : tuple of two types
        The classes of the results of `fit` and `sample`.
    dropped : int
        The number of rows that were left out for a missing value.
    warnings : iterable of RdpdWarning
        Diagnostics of the data, to emit.
    """

    def __init__(
        self,
        spec: ModelSpec,
        data: Any,
        strategy: Strategy,
        postestimation: PostEstimation = DEFAULT_POSTESTIMATION,
        *,
        result_types: tuple[type[Estimate], type[Posterior]] = (Estimate, Posterior),
        dropped: int = 0,
        warnings: Iterable[RdpdWarning] = (),
    ) -> None:
        self.spec = spec
        self.data = data
        self.strategy = strategy
        self.postestimation = postestimation
        self.family = spec.family
        self.outcomes = spec.outcomes
        self.default_alpha = spec.default_alpha
        self.rows = data.row_count
        self.index = data.index
        self.dropped = dropped
        self._estimate_type, self._posterior_type = result_types
        emit_warnings(warnings)

    @abstractmethod
    def append_rows(self, *data: Any, **named: Any) -> Self:
        """Return the same model of more rows, which are given as the constructor or `from_formula` takes its data."""

    def fit(self, alpha: float | str | None = None, *, safeguards: bool = True) -> Estimate:
        """Find the minimum density power divergence estimate, from a high-breakdown initial point.

        Parameters
        ----------
        alpha : float, "auto" or "hyvarinen", optional
            0 gives maximum likelihood; larger values trade efficiency for robustness. The default is `default_alpha`.
            ``"auto"`` picks the value with the least estimated mean squared error, and ``"hyvarinen"`` the one with the
            best Hyvärinen score.
        safeguards : bool
            Whether to screen the rows and refit on the inliers. False gives the published estimate.

        Returns
        -------
        Estimate
            The estimate and its sandwich covariance.

        References
        ----------
        Basu, Harris, Hjort and Jones (1998). Robust and efficient estimation by minimising a density power divergence.
        Biometrika 85, 549-559.

        Examples
        --------
        >>> import rdpd
        >>> rdpd.IID(rdpd.datasets.newcomb()).fit(0.5, safeguards=False).params.round(4)
        array([27.5223,  4.9001])
        """
        with execution_context():
            fitted = self.strategy.fit(self.spec, self.data, alpha, safeguards)
        emit_warnings(fitted.warnings)
        return self._estimate_type(self, fitted)

    def sample(
        self,
        alpha: float | str | None = None,
        prior: Any = None,
        *,
        calibrate: bool = True,
        draws: int = 4000,
        method: str = "auto",
        rng: Any = None,
        threads: int | None = None,
        safeguards: bool = True,
    ) -> Posterior:
        """Draw from the robust posterior.

        Parameters
        ----------
        alpha : float, "auto" or "hyvarinen", optional
            As in `fit`.
        prior : dict or callable, optional
            A dict from parameter names, or ``"coef"`` for every coefficient, to frozen scipy.stats distributions,
            random variables such as ``Normal()``, ``"flat"`` or ``"jeffreys"``; or a function that gives the joint log
            prior of a batch of parameters.
            A discrete distribution or a ``{value: mass}`` dict is enumerated; a tuple of names may key a joint one.
            Parameters that are left out get a weak default.
        calibrate : bool
            True gives intervals that cover as stated, in any units. False gives Ghosh and Basu's posterior exactly,
            without safeguards.
        draws : int
            The total over all chains.
        method : {"auto", "importance", "mcmc", "quadrature", "laplace"}
            The sampler. ``"quadrature"`` takes up to 3 parameters.
        rng : int or numpy.random.Generator, optional
            A seed or generator.
        threads : int, optional
            The default is every core. The draws don't depend on it.
        safeguards : bool
            As in `fit`.

        Returns
        -------
        Posterior
            Draws of shape (chains, draws / chains, parameters).

        References
        ----------
        Ghosh and Basu (2016). Robust Bayes estimation using the density power divergence. Annals of the Institute of
        Statistical Mathematics 68, 413-437.

        Examples
        --------
        >>> import rdpd
        >>> from scipy import stats
        >>> posterior = rdpd.IID(rdpd.datasets.newcomb()).sample(prior={"loc": stats.norm(30, 10)}, rng=0)
        >>> posterior.mean().round()
        array([28.,  5.])
        """
        prior = dict(prior) if isinstance(prior, Mapping) else prior  # `update` must not see later changes to it
        return self._sample(SampleOptions(alpha, prior, calibrate, safeguards, draws, method), rng, threads)

    def _sample(self, options: SampleOptions, rng: Any, threads: int | None) -> Posterior:
        if options.method not in METHODS:
            raise build_unknown_name_error("method", options.method, METHODS)
        if not isinstance(options.draw_count, int | np.integer) or options.draw_count < 1:
            raise ValueError(f"draws must be a positive integer; got {options.draw_count!r}.")
        options = options._replace(draw_count=int(options.draw_count))
        with execution_context(threads) as executor:
            fitted = self.strategy.sample(self.spec, self.data, options, np.random.default_rng(rng), executor)
        emit_warnings(collect_sampling_warnings(fitted))
        return self._posterior_type(self, fitted)

    def __repr__(self) -> str:
        dropped = f", {self.dropped} dropped" if self.dropped else ""
        return f"{type(self).__name__}({self.family.name}, {self.rows} rows{dropped})"
