"""Overdispersed count and gamma families, with one dispersion parameter that leaves the mean unchanged."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors
from rdpd._families.scipy_adapter import freeze_distribution
from rdpd._utils.arrays import Array

MIN_EXCESS_VARIANCE = 1e-7  # relative to the variance; below it, SciPy's log pmf is mostly rounding error
MAX_CORRELATION = 0.99  # between the trials of a beta-binomial row
# Quadrature nodes in sds of a beta variable's logit. The sinh spacing covers its exponential tails.
LOGIT_QUADRATURE_STEPS = np.linspace(-3.2, 3.2, 25)


class VarianceTerms(NamedTuple):
    """Per-row moments. With dispersion phi, the overdispersed family has variance `base` + phi * `excess`."""

    mean: Array
    variance: Array  # under the specified family
    base: Array
    excess: Array


def compute_variance_terms(family: Family, eta: LinearPredictors, trials: Array | None) -> VarianceTerms:
    """Return the moments for a family that defines `get_variance_coefficients`."""
    mean = np.minimum(family.compute_mean(eta, trials), 1e100)
    linear, quadratic = family.get_variance_coefficients(eta, trials)
    variance = np.maximum(mean * (linear + quadratic * mean), 1e-100)
    if trials is not None:
        return VarianceTerms(mean, variance, variance, variance * (trials - 1))
    if family.is_discrete:
        shifted_mean = np.maximum(mean - family.min_count, 1e-100)
        return VarianceTerms(mean, variance, shifted_mean, shifted_mean**2)
    return VarianceTerms(mean, variance, np.zeros_like(variance), variance)


@dataclass(frozen=True, kw_only=True)
class Overdispersed(Family):
    """The negative binomial, beta-binomial or gamma distribution with the mean and linear predictors of `stated`.

    It has no kernel, so it is used for screening and prediction but is never fitted.
    """

    specified_family: Family
    dispersion: float  # phi of `VarianceTerms`
    # A row whose ratio of variance to mean exceeds this gets less weight in a fit than a Poisson count.
    max_variance_ratio: float = np.inf

    def __post_init__(self) -> None:
        delegated_attributes = (
            "name",
            "is_discrete",
            "is_logarithmic",
            "has_trials",
            "compute_mean",
            "compute_mode",
            "from_arguments",
            "contains",
            "to_working",
            "to_natural",
        )
        self.__dict__.update({name: getattr(self.specified_family, name) for name in delegated_attributes})

    def compute_variance(self, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the variance of y."""
        terms = compute_variance_terms(self.specified_family, eta, trials)
        return terms.base + self.dispersion * terms.excess

    def build_distribution(self, eta: LinearPredictors, trials: Array | None = None) -> Any:
        from scipy import stats

        terms = compute_variance_terms(self.specified_family, eta, trials)
        if trials is not None:
            precision = 1 / np.clip(self.dispersion, MIN_EXCESS_VARIANCE / np.sqrt(trials), MAX_CORRELATION) - 1
            log_odds = np.clip(eta[0], -300, 300)
            return BetaBinomial(trials, precision * special.expit(log_odds), precision * special.expit(-log_odds))
        if self.is_discrete:
            excess_ratio = np.maximum(self.dispersion * terms.base, MIN_EXCESS_VARIANCE)
            arguments = {
                "n": terms.base / excess_ratio,
                "p": 1 / (1 + excess_ratio),
                "loc": self.specified_family.min_count,
            }
            return freeze_distribution(stats.nbinom, arguments)
        scale = self.dispersion * terms.variance / terms.mean
        return freeze_distribution(stats.gamma, {"a": terms.mean / scale, "scale": scale})

    def compute_log_densities(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        distribution = self.build_distribution(eta, trials)
        values = distribution.logpmf(t) if self.is_discrete else distribution.logpdf(self.to_natural(t))
        return np.ascontiguousarray(np.nan_to_num(values, nan=-1e200, neginf=-1e200))

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the tail probability: for a gamma, at least that of a log-normal with the same mean and variance."""
        tail_probability = super().compute_tail_probability(t, eta, trials)
        if self.is_discrete:
            return tail_probability
        mean = self.compute_mean(eta, trials)
        log_variance = np.log1p(self.compute_variance(eta, trials) / mean**2)
        scores = (t - np.log(mean) + log_variance / 2) / np.sqrt(log_variance)
        return np.fmax(tail_probability, 2 * special.ndtr(-np.abs(scores)))


class BetaBinomial(NamedTuple):
    """The methods of a frozen scipy.stats.betabinom that rdpd calls. SciPy's cdf costs O(trials), this one O(1)."""

    trials: Any
    a: Any
    b: Any

    def cdf(self, y: Any) -> Array:
        successes = np.floor(y)
        clipped = successes.clip(0, self.trials - 1)
        # Y <= y if and only if the success probability is below a Beta(y + 1, trials - y) order statistic.
        values = compare_betas(self.a, self.b, clipped + 1, self.trials - clipped)
        return np.where(successes < 0, 0.0, np.where(successes >= self.trials, 1.0, values))

    def sf(self, y: Any) -> Array:
        return BetaBinomial(self.trials, self.b, self.a).cdf(self.trials - np.floor(y) - 1)

    def ppf(self, probability: Any) -> Array:
        """Return an initial point for a quantile search. It omits the binomial variance, but is exact at 0 and 1."""
        values = np.rint(self.trials * special.betaincinv(self.a, self.b, probability))
        return np.where(np.equal(probability, 0), -1.0, values)

    def isf(self, probability: Any) -> Array:
        return self.ppf(1 - probability)

    def logpmf(self, y: Any) -> Array:
        from scipy import stats

        return stats.betabinom.logpmf(y, *self)

    def std(self) -> Array:
        precision = self.a + self.b
        return np.sqrt(self.trials * self.a * self.b * (precision + self.trials) / (precision**2 * (precision + 1)))

    def rvs(self, size: Any, random_state: np.random.Generator) -> Array:
        return random_state.binomial(self.trials, random_state.beta(self.a, self.b, size))


def compare_betas(first_a: Any, first_b: Any, second_a: Any, second_b: Any) -> Array:
    """Return P(first < second) for independent beta variables, by quadrature over the one with the narrower logit."""
    # P(first < second) = P(1 - second < 1 - first).
    is_swapped = 1 / first_a + 1 / first_b < 1 / second_a + 1 / second_b
    shapes = first_a, first_b, second_a, second_b
    wide_a, wide_b, a, b = (np.where(is_swapped, *pair) for pair in zip(shapes[::-1], shapes))
    mode = np.log(a / b)
    sd = np.sqrt(1 / a + 1 / b)
    weighted_sum = 0.0
    total_weight = 0.0
    for step in LOGIT_QUADRATURE_STEPS:
        offset = sd * np.sinh(step)
        log_density = -a * np.log1p(np.expm1(-offset) * b / (a + b)) - b * np.log1p(np.expm1(offset) * a / (a + b))
        weight = np.cosh(step) * np.exp(log_density)
        weighted_sum += weight * special.betainc(wide_a, wide_b, special.expit(mode + offset))
        total_weight += weight
    return np.asarray(weighted_sum / total_weight)
