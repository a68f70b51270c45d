"""The result of `project`: the closest member of a model, and the paper's measures of distance from it."""

import numbers
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rdpd._models.mixture.results import format_atom_cells
from rdpd._output.tables import format_text_table
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_numbers
from rdpd.misspec._candidates import compute_expected_alpha_likelihood
from rdpd.misspec._distributions import Distribution, EmpiricalDistribution, is_distribution
from rdpd.misspec._hull import maximize_affinity_over_box, maximize_affinity_over_list
from rdpd.misspec._mixtures import MixtureSpace
from rdpd.misspec._state import ProjectionState

MIN_POWER = 1e-300  # not 0, where the affinity is discontinuous if f is 0 on part of the support of the truth


class LeastAffinity(NamedTuple):
    """The infimum `value` of the affinity, and the `power` at which it is attained or approached."""

    value: float
    power: float


def _check_power(power: Any) -> None:
    if not (isinstance(power, numbers.Real) and 0 <= float(power) <= 1):
        raise ValueError(f"power must be a number from 0 to 1; got {power!r}.")


class Projection:
    """The member f* of a model that is closest to the true distribution f0, as returned by `project`.

    E0 denotes the expectation under f0, and K the Kullback-Leibler divergence.

    Attributes
    ----------
    distribution : frozen distribution
        The distribution f*.
    names : list of str
        The names of the free parameters.
    params : ndarray of shape (len(names),)
        The free parameters of f*. For a list of distributions this is its index in the list; for a mixture, the atoms
        followed by the masses.
    alpha : float
        The tuning parameter of the divergence that was minimized.
    ties : list of Projection
        A projection for each other member that is equally close. The posterior need not converge to any one of them.
    """

    def __init__(self, state: ProjectionState, tied_states: Sequence[ProjectionState] = ()) -> None:
        self._state = state
        self.distribution = state.optimum.source
        self.names = list(state.names)
        self.params = state.params
        self.alpha = state.alpha
        self.ties = [Projection(tied_state) for tied_state in tied_states]

    @cached_property
    @execution_context()
    def cross_entropy(self) -> float:
        """The cross-entropy -E0 log f*, as a float."""
        return -compute_expected_alpha_likelihood(self._state.truth, self._state.optimum, 0)

    @execution_context()
    def _compute_divergence(self, alpha: float) -> float:
        truth = self._state.truth
        if isinstance(truth, EmpiricalDistribution) and not self._state.optimum.is_discrete:
            return np.nan
        if not alpha:
            negative_entropy = truth.integrate(lambda _, log_truth: np.exp(log_truth) * log_truth)
            return max(negative_entropy + self.cross_entropy, 0.0)
        alpha_likelihood = compute_expected_alpha_likelihood(truth, self._state.optimum, alpha)
        return max(truth.compute_power_integral(alpha) / alpha - (1 + alpha) * alpha_likelihood, 0.0)

    @cached_property
    def kl(self) -> float:
        """The Kullback-Leibler divergence K(f0, f*), as a float.

        It is NaN for a sample from a continuous distribution, whose entropy is unknown; see `cross_entropy`.
        """
        return self._compute_divergence(0)

    @cached_property
    def divergence(self) -> float:
        """The minimized density power divergence of f* from f0, as a float. It equals `kl` at alpha = 0."""
        return self._compute_divergence(self.alpha)

    @execution_context()
    def excess_kl(self, f: Any) -> float:
        """Return K*(f0, f) = K(f0, f) - K(f0, f*).

        Parameters
        ----------
        f : frozen scipy.stats distribution
            The density to compare with f*.

        Returns
        -------
        float
            The expected decrease, per observation, in the log odds of `f` against f*.
        """
        return -self._state.integrate_log_ratio(
            lambda log_truth, log_ratio: np.exp(log_truth) * log_ratio, Distribution(f, "f")
        )

    @execution_context()
    def affinity(self, f: Any, power: float = 0.5) -> float:
        """Return the affinity h*(f0, f) = E0 (f / f*)^power.

        Parameters
        ----------
        f : frozen scipy.stats distribution
            The density to compare with f*.
        power : float, default 0.5
            The exponent, from 0 to 1. The paper calls it alpha.

        Returns
        -------
        float
            The affinity, which is infinite if the integral diverges.
        """
        _check_power(power)
        return self._state.compute_affinity(Distribution(f, "f"), power)

    @execution_context()
    def least_affinity(self, f: Any) -> LeastAffinity:
        """Return the infimum of `affinity` over powers from 0 to 1.

        Parameters
        ----------
        f : frozen scipy.stats distribution
            The density to compare with f*.

        Returns
        -------
        LeastAffinity
            A named tuple of floats: the infimum `value`, and the `power` at which it is attained or approached.
        """
        from scipy import optimize

        state = self._state
        density = Distribution(f, "f")

        def compute_slope(power: float) -> float:
            """Return the arctangent of the derivative of the affinity at `power`, which is always finite."""

            def compute_terms(log_truth: Array, log_ratio: Array) -> Array:
                return np.where(log_ratio > -np.inf, np.exp(log_truth + power * log_ratio) * log_ratio, 0)

            return float(np.arctan(np.nan_to_num(state.integrate_log_ratio(compute_terms, density), nan=np.inf)))

        # The affinity is convex in the power.
        if compute_slope(MIN_POWER) >= -1e-14:
            return LeastAffinity(min(state.compute_affinity(density, MIN_POWER), 1.0), 0.0)
        power = 1.0 if compute_slope(1) <= 0 else optimize.brentq(compute_slope, MIN_POWER, 1, xtol=1e-11)
        # The slope may jump to infinity rather than pass through 0, so a slightly smaller power is also evaluated.
        value = min(state.compute_affinity(density, power), state.compute_affinity(density, max(power - 1e-10, 0)))
        return LeastAffinity(value, power)

    @execution_context()
    def weighted_l1(self, f: Any) -> float:
        """Return the L1 distance between `f` and f* under the measure f0 / f*, in which the posterior concentrates.

        Parameters
        ----------
        f : frozen scipy.stats distribution
            The density to compare with f*.

        Returns
        -------
        float
            E0 |f / f* - 1|, which is infinite if the integral diverges.
        """
        return self._state.compute_weighted_l1(Distribution(f, "f"))

    @execution_context()
    def l1(self, f: Any) -> float:
        """Return the ordinary L1 distance between `f` and f*, in which the posterior need not concentrate.

        Parameters
        ----------
        f : frozen scipy.stats distribution
            The density to compare with f*.

        Returns
        -------
        float
            The integral of |f - f*|, from 0 to 2.
        """
        return self._state.compute_l1(Distribution(f, "f"))

    @execution_context()
    def bound(self, region: Any, n: Any = 1, power: float = 0.5) -> Any:
        """Return Proposition 3's bound on the marginal likelihood of a region, relative to the likelihood of f*.

        For `n` observations and any prior on `region`, (sup h*)^n bounds
        E0 (marginal likelihood of the region / likelihood of f*)^power. The proposition requires a convex set, so the
        supremum is over all mixtures of the region's members.

        Parameters
        ----------
        region : list of frozen distributions, dict or tuple
            The members or, for a family, finite parameter bounds in the form that `project` takes.
        n : int or array_like, default 1
            One or more sample sizes.
        power : float, default 0.5
            The exponent of the affinity h*, from 0 to 1.

        Returns
        -------
        float or ndarray with the shape of `n`
            The bound. A value of 1 or more is uninformative.
        """
        _check_power(power)
        sample_sizes = read_numbers(n, "n")
        if not (sample_sizes >= 0).all():
            raise ValueError(f"n must be one or more nonnegative sample sizes; got {n!r}.")
        is_list = isinstance(region, Sequence | np.ndarray) and (not len(region) or is_distribution(region[0]))
        maximize_affinity = maximize_affinity_over_list if is_list else maximize_affinity_over_box
        max_affinity = maximize_affinity(self._state, region, power)
        return ((max_affinity if power else 1.0) ** sample_sizes)[()]

    def __repr__(self) -> str:
        if np.isnan(self.divergence):
            distance = f"cross-entropy {self.cross_entropy:.6g}"
        else:
            distance = f"{'divergence' if self.alpha else 'KL'} {self.divergence:.6g}"
        space = self._state.space
        heading = f"Projection on {space.name}, alpha={self.alpha:g}; {distance}"
        if isinstance(space, MixtureSpace):
            return format_text_table(heading, format_atom_cells(self.distribution))
        tie_lines = [f"tied with {get_projection_state(tie).format_params()}" for tie in self.ties]
        return "\n".join([heading, self._state.format_params(), *tie_lines])


def get_projection_state(projection: Projection) -> ProjectionState:
    """Return the state of `projection`. This is a function so that the state stays out of the public interface."""
    return projection._state  # noqa: SLF001
