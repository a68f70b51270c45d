"""A common interface to SciPy distributions and samples, for computing expectations."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rdpd._families.divergence import FrozenDistribution
from rdpd._families.scipy_adapter import to_frozen
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.validation import align_inputs, read_vector
from rdpd.misspec import _quadrature as quadrature

EXTREME_TAIL_PROBABILITIES = np.array([1e-15, 1e-12, 1e-9, 1e-7, 1e-5, 1e-4])
TAIL_PROBABILITIES = np.array([1e-3, 0.01, 0.04, 0.1, 0.17, 0.25, 0.33, 0.42])
MAX_SUPPORT_POINTS = 4_000_000
NEGLIGIBLE_LOG_DENSITY = np.log(1e-15)
NEGLIGIBLE_LOG_MASS = -37  # a probability below the machine epsilon
KIND_NAMES = {False: "continuous", True: "discrete"}  # by is_discrete


def is_distribution(value: Any) -> bool:
    """Return whether `value` has a log density or log mass function."""
    return hasattr(value, "logpdf") or hasattr(value, "logpmf")


class Distribution:
    """A frozen scipy.stats distribution, or any object with its `logpdf` or `logpmf`, `support`, `ppf` and `isf`.

    `source` is the object as it was passed, and `argument_name` names it in error messages.
    """

    def __init__(self, source: Any, argument_name: str) -> None:
        self.source = source
        # A distribution without shape parameters, such as a histogram, may be passed unfrozen.
        frozen = source() if getattr(source, "numargs", None) == 0 else to_frozen(source, argument_name)
        if not (is_distribution(frozen) and hasattr(frozen, "support")) or hasattr(frozen, "numargs"):
            raise TypeError(
                f"{argument_name} must be a frozen univariate scipy.stats distribution, such as norm(0, 1); got "
                f"{frozen!r}."
            )
        support = np.array(frozen.support(), np.float64)
        if support.shape != (2,) or np.isnan(support).any():
            raise ValueError(
                f"{argument_name} must be one distribution with valid, scalar arguments; its support is {support}."
            )
        self.support = (float(support[0]), float(support[1]))
        self._frozen = frozen
        self._evaluator = FrozenDistribution(frozen) if hasattr(frozen, "dist") else None
        self.is_discrete = not hasattr(getattr(frozen, "dist", frozen), "logpdf")

    def compute_log_density(self, y: Array) -> Array:
        """Return the log density, or the log mass if the distribution is discrete, at `y`."""
        if self._evaluator:
            return np.asarray(self._evaluator.compute_log_density(y))
        return np.asarray(self._frozen.logpmf(y) if self.is_discrete else self._frozen.logpdf(y))

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return the inverse of the distribution function at `probabilities`."""
        return np.asarray(self._frozen.ppf(probabilities), np.float64)

    def draw_sample(self, row_count: int, rng: np.random.Generator) -> Array:
        """Return `row_count` independent observations."""
        return np.asarray(self._frozen.rvs(size=row_count, random_state=rng), np.float64)

    @cached_property
    def _median_and_iqr(self) -> tuple[float, float]:
        lower, median, upper = self.compute_quantiles(np.array([0.25, 0.5, 0.75]))
        return median, upper - lower

    @cached_property
    def breakpoints(self) -> Array:
        """Points that locate the density's mass, and those at which it may be nondifferentiable or discontinuous."""
        if hasattr(self._frozen, "atoms"):
            atoms = self._frozen.atoms
            step = self._frozen.scales.min()
            groups = [atoms[:1000], np.unique(np.rint(atoms / step)[:, None] + np.arange(-3, 4)) * step]
        else:
            groups = [self.compute_quantiles(TAIL_PROBABILITIES), self.compute_quantiles(1 - TAIL_PROBABILITIES)]
            # The extreme quantiles are optional, and SciPy's root finding for them can fail.
            with contextlib.suppress(RuntimeError, ValueError):
                groups += [
                    self.compute_quantiles(EXTREME_TAIL_PROBABILITIES),
                    self.compute_quantiles(1 - EXTREME_TAIL_PROBABILITIES),
                ]
        if self._evaluator:
            groups += [[self._evaluator.arguments["loc"]], getattr(self._frozen.dist, "_hbins", [])]
        points = np.concatenate([*groups, self.support, self._median_and_iqr[:1]])
        return points[np.isfinite(points)]

    def _build_panel_edges(self, breakpoints: Sequence[Array]) -> Array:
        return quadrature.add_tail_edges(
            np.concatenate([self.breakpoints, *breakpoints]), *self._median_and_iqr, self.support
        )

    @cached_property
    def _mass_table(self) -> tuple[Array, Array]:
        """A discrete distribution's values and their log probabilities."""
        lower, upper = self.support
        listed_values = getattr(getattr(self._frozen, "dist", None), "xk", None)
        if listed_values is not None:
            y = np.asarray(listed_values + (lower - listed_values[0]), np.float64)
            return y, self.compute_log_density(y)
        median, iqr = self._median_and_iqr
        half_width = 32 * iqr + 256
        while 2 * half_width < MAX_SUPPORT_POINTS:
            y = np.arange(max(lower, median - half_width), min(upper, median + half_width) + 1)
            log_mass = self.compute_log_density(y)
            cutoff_log_mass = max(log_mass[0] if y[0] > lower else -np.inf, log_mass[-1] if y[-1] < upper else -np.inf)
            if cutoff_log_mass < NEGLIGIBLE_LOG_MASS:
                return y[log_mass > -np.inf], log_mass[log_mass > -np.inf]
            half_width *= 4
        raise ValueError(
            f"A discrete distribution is limited to {MAX_SUPPORT_POINTS:,} values with non-negligible probability."
        )

    def build_quadrature_rule(self, breakpoints: Sequence[Array] = ()) -> tuple[Array, Array]:
        """Return nodes and probabilities for expectations of functions that are smooth between `breakpoints`."""
        if self.is_discrete:
            y, log_mass = self._mass_table
            weights = np.exp(log_mass)
        else:
            y, weights = quadrature.build_gauss_rule(self._build_panel_edges(breakpoints))
            weights *= np.exp(self.compute_log_density(y))
        is_used = (weights > 1e-18) & np.isfinite(weights)
        return y[is_used], weights[is_used] / weights[is_used].sum()

    def integrate(self, integrand: Callable[[Array, Array], Array], breakpoints: Sequence[Array] = ()) -> float:
        """Return the integral, or the sum if discrete, of ``integrand(y, log_density)`` over the support.

        For an expectation, `integrand` must itself multiply by the density, which lets it do so on the log scale.
        """
        log_scale = 0.0 if self.is_discrete else np.log(self._median_and_iqr[1])

        def compute_terms(y: Array, log_density: Array) -> Array:
            values = integrand(y, log_density)
            # SciPy's log densities underflow in the extreme tails, which must not count as an infinite divergence.
            is_negligible = log_density + log_scale < NEGLIGIBLE_LOG_DENSITY
            is_underflow = ~np.isfinite(values) & (values != np.inf) & is_negligible
            return np.where(is_underflow | ~np.isfinite(log_density), 0, values)

        if self.is_discrete:
            return float(compute_terms(*self._mass_table).sum())
        edges = self._build_panel_edges(breakpoints)
        median, iqr = self._median_and_iqr
        integrals = quadrature.integrate_panels(lambda y: compute_terms(y, self.compute_log_density(y)), edges)
        total = integrals.sum()
        # Each panel's doubling, numbered so that the outermost is 0 and the one before it is -1.
        doublings = np.ceil(
            np.log2(np.abs((edges[1:] + edges[:-1]) / 2 - median) / iqr) - quadrature.TAIL_DOUBLING_COUNT
        )
        for is_in_tail, endpoint in zip([edges[1:] <= median, edges[:-1] >= median], self.support):
            if not np.isfinite(endpoint):
                last, previous = (integrals[is_in_tail & (doublings == index)].sum() for index in (0, -1))
                total += quadrature.extrapolate_tail(last, previous, np.abs(integrals).sum() + 1e-3)
        return float(total)

    def compute_power_integral(self, alpha: float) -> float:
        """Return the integral of the density to the power 1 + `alpha`."""
        return self.integrate(lambda _, log_f: np.exp((1 + alpha) * log_f)) if alpha else 1.0


class EmpiricalDistribution(Distribution):
    """The empirical distribution of a sample, whose sorted observations are `values`."""

    is_discrete = True

    def __init__(self, sample: Any, argument_name: str) -> None:
        data = read_vector(sample, argument_name)
        missing_indices = np.flatnonzero(np.isnan(data.values))
        if missing_indices.size:
            labels = format_items(missing_indices if data.index is None else data.index[missing_indices])
            raise ValueError(f"Missing values in {data.describe_column(0)}, in rows {labels}. Impute or drop them.")
        align_inputs([data])
        if not len(data.values):
            raise ValueError(f"{argument_name} has no values.")
        self.values = np.sort(data.values)
        self.support = (self.values[0], self.values[-1])

    @cached_property
    def _mass_table(self) -> tuple[Array, Array]:
        y, counts = np.unique(self.values, return_counts=True)
        return y, np.log(counts / len(self.values))

    def compute_quantiles(self, probabilities: Array) -> Array:
        return np.quantile(self.values, probabilities, method="inverted_cdf")

    def draw_sample(self, row_count: int, rng: np.random.Generator) -> Array:
        return rng.choice(self.values, row_count)


def read_truth(truth: Any) -> Distribution:
    """Return the distribution given by the `truth` argument, which is a SciPy distribution or a sample."""
    if is_distribution(truth) or np.ndim(truth) == 0:
        return Distribution(truth, "truth")
    return EmpiricalDistribution(truth, "truth")


def check_same_measure(truth: Distribution, is_discrete: bool, model_description: str) -> None:
    """Raise ValueError unless the densities of `truth` and the model are with respect to the same measure."""
    if not isinstance(truth, EmpiricalDistribution) and truth.is_discrete != is_discrete:
        raise ValueError(
            f"truth is {KIND_NAMES[truth.is_discrete]}, but {model_description} is {KIND_NAMES[is_discrete]}. "
            "They must match."
        )


def compute_alpha_terms(log_f: Array, alpha: float) -> Array:
    """Return the data-dependent term of the alpha-likelihood: (f^alpha - 1) / alpha, or log f at alpha = 0."""
    return np.expm1(alpha * log_f) / alpha if alpha else log_f
