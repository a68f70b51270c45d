"""The Dirichlet process's base distribution and concentration, and the prior on the scale."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rdpd._families.coordinates import Coordinates
from rdpd._families.scipy_adapter import to_frozen
from rdpd._kernels.marginals import Transform
from rdpd._models.mixture.component import Bounds, Component
from rdpd._models.mixture.scale import compute_scale_range
from rdpd._priors.marginal import Prior, read_prior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error

PRIOR_NAMES = ("loc", "scale", "concentration")


@dataclass(frozen=True)
class TruncatedPrior:
    """One parameter's prior between bounds. For a positive parameter, `prior` is the density of its logarithm."""

    distribution: Any  # frozen, and not truncated
    prior: Prior
    bounds: Bounds
    cdf_lower: float  # at the bounds
    cdf_upper: float

    def compute_quantiles(self, probabilities: Any) -> Array:
        untruncated_probabilities = self.cdf_lower + (self.cdf_upper - self.cdf_lower) * probabilities
        return self.distribution.ppf(untruncated_probabilities).clip(*self.bounds)

    def draw_values(self, draw_count: int, rng: np.random.Generator) -> Array:
        if self.cdf_lower == 0 and self.cdf_upper == 1:
            return np.asarray(self.distribution.rvs(draw_count, random_state=rng), np.float64)
        return self.compute_quantiles(rng.random(draw_count))


class MixturePrior(NamedTuple):
    """The priors of a Dirichlet-process mixture. A float is a fixed value."""

    base: TruncatedPrior
    scale: TruncatedPrior | float
    concentration: TruncatedPrior | float


def truncate_prior(name: str, distribution: Any, bounds: Bounds) -> TruncatedPrior:
    """Return `distribution` restricted to `bounds`, as the prior of `name`, which is positive unless it is "loc"."""
    distribution = to_frozen(distribution, f"The prior for {name!r}")
    if not hasattr(distribution, "dist"):
        alternative = "" if name == "loc" else " or a positive number"
        raise TypeError(
            f"The prior for {name!r} must be a frozen scipy.stats distribution{alternative}; got {distribution!r}."
        )
    transform = Transform.IDENTITY if name == "loc" else Transform.EXP
    prior = read_prior({name: distribution}, Coordinates([name], np.zeros(1), np.eye(1), [transform]))
    cdf_lower, cdf_upper = distribution.cdf(bounds)
    if not cdf_upper - cdf_lower > 1e-9:
        raise ValueError(
            f"The prior for {name!r} has almost no mass between {bounds[0]:g} and {bounds[1]:g}, where it must lie. "
            "Check its units."
        )
    marginal = replace(prior.marginals[0], constant=prior.marginals[0].constant - np.log(cdf_upper - cdf_lower))
    support = tuple(np.clip(bounds, *distribution.support()))
    return TruncatedPrior(distribution, replace(prior, marginals={0: marginal}), support, cdf_lower, cdf_upper)


def _read_positive_prior(name: str, value: Any, lower_bound: float) -> TruncatedPrior | float:
    if not isinstance(value, numbers.Real):
        return truncate_prior(name, value, (lower_bound, np.inf))
    if not 0 < float(value) < np.inf:
        raise ValueError(f"prior: {name} must be a positive number or a distribution; got {value!r}.")
    return float(value)


def read_mixture_prior(prior: Any, y: Array, component: Component, scale: float | None, bounds: Bounds) -> MixturePrior:
    """Validate a user's `prior`, and complete it with defaults that depend on `y`. `scale` is None if it is unknown."""
    from scipy import stats

    if not isinstance(prior, Mapping | None):
        raise TypeError(f"prior must be a dict with keys among {list(PRIOR_NAMES)}; got {prior!r}.")
    priors = {"concentration": stats.gamma(2, scale=0.5), **(prior or {})}
    if unknown_names := [name for name in priors if name not in PRIOR_NAMES]:
        raise build_unknown_name_error("parameter in the prior", unknown_names[0], PRIOR_NAMES)
    min_scale = 0.0
    if scale is None:
        min_scale, scale, max_scale = compute_scale_range(y, component, bounds)
        priors.setdefault("scale", stats.loguniform(min_scale, max_scale))
    elif priors.setdefault("scale", scale) is not scale:
        raise ValueError(f"The prior names 'scale', but the model fixes it at {scale:g}. Leave one of them out.")
    if "loc" not in priors and np.isfinite(bounds).all():
        priors["loc"] = stats.uniform(bounds[0], bounds[1] - bounds[0])
    elif "loc" not in priors:
        # Heavy tails allow an outlier to have its own component.
        locations = component.compute_locations(y, scale, bounds)
        lower, upper = np.quantile(locations, [0.1, 0.9], method="nearest")
        priors["loc"] = stats.t(3, np.median(locations), max((upper - lower) / 2, scale * component.width))
    return MixturePrior(
        truncate_prior("loc", priors["loc"], bounds),
        _read_positive_prior("scale", priors["scale"], min_scale),
        _read_positive_prior("concentration", priors["concentration"], 0.0),
    )
