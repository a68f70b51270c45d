"""The steps from a mixture's data to its maximum likelihood estimate or its draws."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from rdpd._core.spec import ModelSpec
from rdpd._models.mixture.component import Bounds, Component
from rdpd._models.mixture.density import MixtureDensity, MixturePredictive
from rdpd._models.mixture.npmle import fit_npmle
from rdpd._models.mixture.priors import MixturePrior, read_mixture_prior
from rdpd._models.mixture.sampler import MixtureDraws, draw_mixtures
from rdpd._models.mixture.scale import cross_validate_scale
from rdpd._postestimation.fitted_model import PREDICTION_DRAW_COUNT, FittedModel
from rdpd._samplers.posterior import SampleOptions
from rdpd._samplers.samples import Diagnostics
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import RootWarning, UnsupportedError
from rdpd._utils.execution import Executor
from rdpd._utils.validation import read_alpha


def _raise_nonparametric_error(_: object) -> NoReturn:
    raise UnsupportedError(
        "This operation needs a parametric model. A mixture's number of atoms depends on the data, so they have no "
        "standard errors. The draws of sample() give the uncertainty of the density and of the mixing distribution."
    )


@dataclass(frozen=True, eq=False)
class MixtureState:
    """A mixture's counterpart of `FitState`. The members that only a parametric model has raise UnsupportedError."""

    names: list[str]
    distribution: MixtureDensity  # the estimate, or the posterior predictive
    gap: float = np.nan  # for an estimate, an upper bound on the maximum log likelihood less its own

    alpha = 0.0
    screening_rule = None
    problem = sandwich = property(_raise_nonparametric_error)


@dataclass(frozen=True, eq=False)
class MixtureSamples:
    """A mixture's counterpart of `PosteriorSamples`."""

    options: SampleOptions
    values: Array  # of the quantities that don't depend on the components' labels, shaped (draws, quantities)
    diagnostics: Diagnostics
    mixtures: MixtureDraws
    prior: MixturePrior

    enumeration = None
    posterior_spec = property(_raise_nonparametric_error)


@dataclass(frozen=True, eq=False)
class FittedMixture(FittedModel):
    """A fitted mixture, whose parameters are named by the fit and have no working coordinates."""

    state: Any  # a `MixtureState`

    @property
    def names(self) -> list[str]:
        return list(self.state.names)


def build_atom_names(atom_count: int) -> list[str]:
    """Return the names of the locations of `atom_count` atoms, followed by those of their masses."""
    return [f"{prefix}{index}" for prefix in ("loc", "mass") for index in range(atom_count)]


def _check_alpha(alpha: Any) -> None:
    if alpha is not None and read_alpha(alpha):
        raise ValueError(
            f"A mixture's alpha must be 0; got {alpha!r}. It assigns outliers their own components, and its results' "
            "outliers() flags them. To downweight them instead, use IID."
        )


@dataclass(frozen=True)
class MixtureStrategy:
    """The `Strategy` of mixtures of `component` with atoms within `bounds`. `scale` is None if it is unknown."""

    component: Component
    scale: float | None
    bounds: Bounds

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedModel:
        """Return Kiefer and Wolfowitz's nonparametric maximum likelihood estimate. `safeguards` has no effect."""
        _check_alpha(alpha)
        scale = self.scale or cross_validate_scale(data.y, self.component, self.bounds, Executor(1))
        atoms, masses, row_gap = fit_npmle(data.y, self.component, scale, self.bounds, Executor(1))
        state = MixtureState(
            build_atom_names(len(atoms)) + ([] if self.scale else ["scale"]),
            MixtureDensity.from_common_scale(self.component, atoms, masses, scale),
            row_gap * data.row_count,
        )
        warning = RootWarning(f"The optimizer stopped with a log likelihood up to {state.gap:.2g} below the maximum.")
        is_converged = state.gap < max(0.1, 1e-5 * data.row_count)
        return FittedMixture(spec, data, state, warnings=() if is_converged else (warning,))

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        """Return the Dirichlet-process posterior. It always runs new chains, so `previous` has no effect."""
        _check_alpha(options.alpha)
        prior = read_mixture_prior(options.prior, data.y, self.component, self.scale, self.bounds)
        draws, problem = draw_mixtures(data.y, self.component, prior, options.draw_count, options.thin, rng, executor)
        center = np.median(data.y)
        means = center + (draws.masses * (draws.atoms - center)).sum(1)
        columns = {
            "loc_mean": means,
            "loc_sd": np.hypot.reduce(np.sqrt(draws.masses) * (draws.atoms - means[:, None]), 1),
            "scale": draws.scales,
            "concentration": draws.concentrations,
            "clusters": np.count_nonzero(draws.cluster_sizes, axis=1),
        }
        # A hyperparameter that the prior fixes is omitted.
        names = [name for name in columns if not isinstance(getattr(prior, name, None), float)]
        values = np.column_stack([columns[name] for name in names])
        predictive = MixturePredictive.from_draws(self.component, *draws.select_mixtures(PREDICTION_DRAW_COUNT))
        samples = MixtureSamples(options, values, Diagnostics("gibbs", problem), draws, prior)
        return FittedMixture(spec, data, MixtureState(names, predictive), samples)
