"""A density as a mixture of shifted copies of one density."""

import numbers
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from rdpd._core.data import read_rows
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import TermPredictor
from rdpd._models.base import Model
from rdpd._models.mixture.component import check_extreme_values, read_bounds, read_component
from rdpd._models.mixture.postestimation import MIXTURE_POSTESTIMATION
from rdpd._models.mixture.results import MixtureEstimate, MixturePosterior
from rdpd._models.mixture.strategy import MixtureStrategy
from rdpd._samplers.posterior import SampleOptions
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.labeling import attach_index

MAX_DRAWS = 1_000_000


def check_count(value: Any, argument: str, max_value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= max_value:
        raise ValueError(f"{argument} must be an integer from 1 to {max_value:,}; got {value!r}.")


class Mixture(Model):
    """Independent observations from a location mixture, whose mixing distribution is unrestricted.

    `fit` gives the nonparametric maximum likelihood estimate, and `sample` a Dirichlet-process posterior. For both,
    alpha must be 0.

    Parameters
    ----------
    y : array_like of shape (rows,)
        The observations.
    family : str or scipy.stats distribution
        The components' family: any with a location on the whole line.
    fixed : dict, optional
        The family's shapes by SciPy's names, such as ``{"df": 4}``.
    bounds : pair of float, optional
        The interval ``(lower, upper)`` in which the components' locations lie. Either end may be None.
    scale : float, optional
        The components' common scale. By default `sample` gives it a prior and `fit` cross-validates it.
    missing : {"raise", "drop"}
        ``"drop"`` omits missing values and counts them in `dropped`.

    References
    ----------
    Kiefer and Wolfowitz (1956). Consistency of the maximum likelihood estimator in the presence of infinitely many
    incidental parameters. Annals of Mathematical Statistics 27, 887-906.

    Wang (2007). On fast computation of the non-parametric maximum likelihood estimate of a mixing distribution. Journal
    of the Royal Statistical Society B 69, 185-198.

    Examples
    --------
    >>> import rdpd
    >>> estimate = rdpd.Mixture([-3.5, -3, -2.5, 4], scale=1).fit()
    >>> estimate.atoms.round(2), estimate.masses.round(2)
    (array([-3.,  4.]), array([0.75, 0.25]))
    """

    def __init__(
        self,
        y: Any,
        family: Any = "norm",
        fixed: Mapping[str, float] | None = None,
        *,
        bounds: Any = None,
        scale: float | None = None,
        missing: str = "raise",
    ) -> None:
        self.component, self.scale = read_component(family, fixed)
        if scale is not None:
            if self.scale is not None:
                raise ValueError("The scale is given twice, as scale= and in fixed. Leave one out.")
            if not (isinstance(scale, numbers.Real) and 0 < scale < np.inf):
                raise ValueError(f"scale must be a positive number, or None to estimate it; got {scale!r}.")
            self.scale = float(scale)
        self.bounds = read_bounds(bounds)
        data = read_rows(self.component.family, y, [], missing)
        check_extreme_values(data.y, self.scale, "y")
        self.y = data.y
        self.name = str(getattr(y, "name", None) or "y")
        self._missing = missing
        self._construct = partial(
            type(self), family=data.family, fixed=dict(fixed or {}), bounds=self.bounds, scale=scale, missing=missing
        )
        super().__init__(
            ModelSpec(data.family, TermPredictor(data.family, (), {}), default_alpha=0.0),
            data,
            MixtureStrategy(self.component, self.scale, self.bounds),
            MIXTURE_POSTESTIMATION,
            result_types=(MixtureEstimate, MixturePosterior),
            dropped=data.dropped,
        )

    def append_rows(self, y: Any) -> Self:  # type: ignore[override]
        """Build the same model of more observations.

        Parameters
        ----------
        y : array_like of shape (rows,)
            The new observations.

        Returns
        -------
        Mixture
            The model of the old observations followed by the new.
        """
        data = read_rows(self.family, y, [], self._missing)
        index = None if self.index is None or data.index is None else self.index.append(data.index)
        model: Any = self._construct(attach_index(np.concatenate([self.y, data.y]), index))
        model.dropped = self.dropped + data.dropped
        model.name = self.name
        return model

    def sample(
        self,
        alpha: float | str | None = None,
        prior: Any = None,
        *,
        calibrate: bool = True,
        method: str = "auto",
        safeguards: bool = True,
        draws: int = 4000,
        thin: int | None = None,
        rng: Any = None,
        threads: int | None = None,
    ) -> Any:
        """Draw from the posterior under a Dirichlet-process prior on the mixing distribution.

        Parameters
        ----------
        alpha : float, optional
            It must be 0.
        prior : dict, optional
            Frozen scipy.stats distributions. ``"loc"`` is the base distribution, truncated to the bounds; by default
            it is uniform between finite bounds, and otherwise a t(3) that spans the data. ``"concentration"``, which
            may be a number, is gamma with shape 2 and mean 1. ``"scale"`` is log-uniform.
        calibrate, safeguards : bool
            They have no effect, since this is an ordinary posterior.
        method : {"auto", "mcmc"}
            The two are the same.
        draws : int
            The total over all chains.
        thin : int, optional
            Sweeps through the rows for each draw. By default from 10 for few rows to 1 for many; more if the scale is
            unknown, if few draws are requested, or if the chains disagree.
        rng : int or numpy.random.Generator, optional
            A seed or generator.
        threads : int, optional
            The default is every core, up to one for each chain. The draws don't depend on it.

        Returns
        -------
        MixturePosterior
            Draws of the mixing distribution, and of the quantities that don't depend on the components' labels.

        Examples
        --------
        >>> import rdpd
        >>> posterior = rdpd.Mixture([-3.5, -3, -2.5, 4], scale=1).sample(rng=0)
        >>> posterior.names
        ['loc_mean', 'loc_sd', 'concentration', 'clusters']
        """
        if method not in ("auto", "mcmc"):
            raise build_unknown_name_error("method for a mixture", method, ["auto", "mcmc"])
        check_count(draws, "draws", MAX_DRAWS)
        if thin is not None:
            check_count(thin, "thin", 1000)
        prior = dict(prior) if isinstance(prior, Mapping) else prior  # `update` must not see later changes to it
        options = SampleOptions(
            alpha, prior, calibrate=True, safeguards=False, draw_count=draws, method=method, thin=thin
        )
        return self._sample(options, rng, threads)
