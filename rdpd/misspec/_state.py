"""The value object that describes a projection to the other modules of this package."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rdpd._utils.arrays import Array
from rdpd.misspec._candidates import CandidateSpace
from rdpd.misspec._distributions import KIND_NAMES, Distribution
from rdpd.misspec._mixtures import MixtureSpace
from rdpd.misspec._parametric import ParametricSpace

type ModelSpace = CandidateSpace | ParametricSpace | MixtureSpace


def compute_weighted_l1_terms(log_weight: Array, log_ratio: Array) -> Array:
    """Return weight * |ratio - 1|, without overflow in the ratio."""
    return np.exp(log_weight + np.maximum(log_ratio, 0)) * -np.expm1(-np.abs(log_ratio))


@dataclass(frozen=True, eq=False)
class ProjectionState:
    """The member f* of `space` that minimizes the divergence at `alpha` from `truth`, which is written f0.

    `optimum` is the distribution of f*, and `names` and `params` are its free parameters.
    """

    truth: Distribution
    space: ModelSpace
    alpha: float
    optimum: Distribution
    names: list[str]
    params: Array

    def format_params(self) -> str:
        """Return the parameters of f* as text."""
        return ", ".join(f"{name}={value:.7g}" for name, value in zip(self.names, self.params))

    def integrate_log_ratio(
        self, integrand: Callable[[Array, Array], Array], f: Distribution, base: Distribution | None = None
    ) -> float:
        """Return the integral of ``integrand(log base, log(f / f*))`` over the support of `base`, by default f0."""
        if f.is_discrete != self.optimum.is_discrete:
            raise ValueError(f"f must be {KIND_NAMES[self.optimum.is_discrete]}, as the model is.")
        base = base or self.truth

        def compute_terms(y: Array, log_base: Array) -> Array:
            log_f = f.compute_log_density(y)
            log_optimum = self.optimum.compute_log_density(y)
            return integrand(log_base, np.where(log_f == log_optimum, 0, log_f - log_optimum))

        return base.integrate(compute_terms, [] if base.is_discrete else [f.breakpoints, self.optimum.breakpoints])

    def compute_affinity(self, f: Distribution, power: float) -> float:
        """Return E0 (f / f*)^power."""
        return self.integrate_log_ratio(
            lambda log_truth, log_ratio: np.exp(log_truth + (power * log_ratio if power else 0)), f
        )

    def compute_weighted_l1(self, f: Distribution) -> float:
        """Return E0 |f / f* - 1|."""
        return self.integrate_log_ratio(compute_weighted_l1_terms, f)

    def compute_l1(self, f: Distribution) -> float:
        """Return the integral of |f - f*|, as twice the integral of the positive part of f* - f."""
        return -2 * self.integrate_log_ratio(
            lambda log_optimum, log_ratio: np.exp(log_optimum) * np.expm1(log_ratio.clip(max=0)), f, self.optimum
        )
