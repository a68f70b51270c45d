"""Continuous families on the positive half-line or the unit interval.

Their divergence can be that of y, as published, or that of t = log y or logit y. The first weights rows by a power of
their scale, and has infinite variance where the density has a strong pole, so safeguards choose the second there.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors, Parameter, build_sinh_nodes
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd import bounded as kernels
from rdpd._kernels.simd import location_scale
from rdpd._kernels.simd.links import Link
from rdpd._utils.arrays import Array

LOG_SCALE = Parameter("scale", 0, Transform.EXP, jeffreys=(0, 1))
PROPORTION_LINKS = {"logit": None, "probit": Link.PROBIT, "cloglog": Link.CLOGLOG}


def compute_expit(log_odds: Any) -> Array:
    """Return ``scipy.special.expit(log_odds)``, at a quarter of its cost."""
    return 1 / (1 + np.exp(np.minimum(-log_odds, 709)))


@dataclass(frozen=True)
class TransformedFamily(Family):
    """A family whose working response t is log y or logit y."""

    of_y: bool = True  # whether the divergence is that of y rather than t

    def compute_boundary_exponent(self, eta: LinearPredictors) -> Any:
        """Return the k for which the density of y behaves like y^(k - 1) at the boundary of its support."""
        return math.inf

    def apply_safeguards(self, alpha: float, initial_eta: Sequence[float], fixed: Mapping[int, float]) -> Self:
        # Below this exponent the scores have no fourth moment, so even the sandwich covariance is unstable.
        has_strong_pole = self.compute_boundary_exponent(initial_eta) < 4 * alpha / (1 + 4 * alpha)
        has_free_dispersion = not set(self.dispersion_indices) <= set(fixed)
        return replace(self, of_y=not (self.is_regression or (has_strong_pole and has_free_dispersion)))

    def compute_log_jacobian(self, t: Array) -> Array:
        """Return log(dy / dt)."""
        return t

    def compute_working_mode_and_scale(self, eta: LinearPredictors) -> tuple[Any, Any]:
        """Return the mode of the density of t, and approximately its sd."""
        return eta[0], np.exp(eta[1])

    def compute_natural_mode(self, eta: LinearPredictors) -> Array:
        """Return the mode of the density of y, as a value of t. It is valid where that density is bounded."""
        raise NotImplementedError

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        if not self.of_y:
            return self.compute_working_mode_and_scale(eta)[0]
        is_bounded = self.compute_boundary_exponent(eta) >= 1
        mode = self.compute_natural_mode(eta)
        if np.all(is_bounded):
            return mode
        return np.where(is_bounded, mode, self.to_working(self.build_distribution(eta).median()))

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, Array]:
        t, log_weights = build_sinh_nodes(*np.broadcast_arrays(*self.compute_working_mode_and_scale(eta)))
        return t, log_weights + self.compute_log_jacobian(t) if self.of_y else log_weights

    def compute_log_peak(self, node_log_density: Array, eta: Array, trials: Array | None) -> Array:
        return self.evaluate(0, self.compute_working_mode_and_scale(eta)[0], eta).compute_log_density()[: eta.shape[1]]


class PositiveFamily(TransformedFamily):
    """A family on the positive half-line, with t = log y."""

    links = {"log": None}
    support = "positive"
    is_logarithmic = True
    dispersion_indices: Sequence[int] = (1,)

    def contains(self, y: Array, trials: Array | None) -> Array:
        return y > 0

    def to_working(self, y: Array) -> Array:
        return np.log(np.maximum(y, 1e-300))

    def to_natural(self, t: Array) -> Array:
        return np.exp(t)


class LogNormal(PositiveFamily):
    name = "lognorm"
    aliases = ("lognormal",)
    parameters = (Parameter("s", 1, Transform.EXP, jeffreys=(0, 1)), LOG_SCALE)

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return location_scale.Normal(alpha, self.of_y)

    def apply_safeguards(self, alpha: float, initial_eta: Sequence[float], fixed: Mapping[int, float]) -> Self:
        # The divergence of y gives most weight to values alpha * s sds below the median. For large s there are none.
        return replace(self, of_y=not self.is_regression and alpha * math.exp(initial_eta[1]) < 0.75)

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return np.exp(eta[0] + np.exp(2 * eta[1]) / 2)

    def compute_natural_mode(self, eta: LinearPredictors) -> Array:
        return eta[0] - np.exp(2 * eta[1])


class Weibull(PositiveFamily):
    name = "weibull_min"
    aliases = ("weibull",)
    parameters = (Parameter("c", 1, Transform.EXP, -1, jeffreys=(0, 1)), LOG_SCALE)

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return location_scale.Gumbel(alpha, 1, self.of_y)

    def compute_boundary_exponent(self, eta: LinearPredictors) -> Any:
        return np.exp(-eta[1])

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        # t has a left Gumbel distribution, whose standard median is -0.3665 and normalized MAD 1.137.
        log_scale = fixed.get(1, math.log(spread / 1.137))
        return [[center + 0.3665 * math.exp(log_scale), log_scale]]

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return np.exp(eta[0] + special.gammaln(1 + np.exp(eta[1])))

    def compute_natural_mode(self, eta: LinearPredictors) -> Array:
        return eta[0] + np.exp(eta[1]) * np.log(np.maximum(1 - np.exp(eta[1]), 1e-30))


class Gamma(PositiveFamily):
    """eta[0] is the log mean in a regression, and otherwise the log scale. The boundary exponent is the shape."""

    name = "gamma"
    parameters: Sequence[Parameter] = (Parameter("a", 1, Transform.EXP, -2), LOG_SCALE)
    has_variance_function = True

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return kernels.Gamma(alpha, self.of_y, self.is_regression, len(self.parameters) == 2)

    def compute_boundary_exponent(self, eta: LinearPredictors) -> Any:
        return np.exp(-2 * eta[1])

    def linearize(self, t: Array, trials: Array | None) -> Array:
        return np.maximum(t, np.median(t) - 30)

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        if 0 in fixed and not self.is_regression:
            return [[fixed[0], -0.5 * np.logaddexp(center - fixed[0], -1.1)]]
        # The MAD of log y is near 1 / sqrt(a) for a large shape, and 0.7 / a for a small one.
        shape = math.exp(-2 * fixed[1]) if 1 in fixed else 1 / spread**2 + 0.6 / (spread + 1 / spread)
        log_scale = center - math.log(special.gammaincinv(shape, 0.5) + 1e-300)
        return [[log_scale + math.log(shape) if self.is_regression else log_scale, -0.5 * math.log(shape)]]

    def to_arguments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, Any]:
        shape = self.compute_boundary_exponent(eta)
        return {"a": shape, "scale": self.compute_mean(eta) / shape}

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return np.exp(self.compute_working_mode_and_scale(eta)[0])

    def get_variance_coefficients(self, eta: LinearPredictors, trials: Array | None) -> tuple[Any, Any]:
        return 0.0, 1 / self.compute_boundary_exponent(eta)

    def compute_working_mode_and_scale(self, eta: LinearPredictors) -> tuple[Any, Any]:
        shape = self.compute_boundary_exponent(eta)
        return eta[0] if self.is_regression else eta[0] + np.log(shape), shape**-0.5

    def compute_natural_mode(self, eta: LinearPredictors) -> Array:
        mode_to_mean_ratio = np.maximum(1 - 1 / self.compute_boundary_exponent(eta), 1e-30)
        return self.compute_working_mode_and_scale(eta)[0] + np.log(mode_to_mean_ratio)


class Exponential(Gamma):
    name = "expon"
    aliases = ("exponential",)
    parameters = (LOG_SCALE,)
    dispersion_indices = ()
    support = "0 or more"

    def contains(self, y: Array, trials: Array | None) -> Array:
        return y >= 0

    def compute_boundary_exponent(self, eta: LinearPredictors) -> Any:
        return 1.0

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        return [[center + 0.3665]]

    def to_arguments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, Any]:
        return {"scale": np.exp(eta[0])}


class Pareto(PositiveFamily):
    name = "pareto"
    kernel_class = kernels.Pareto
    parameters = (Parameter("b", 1, Transform.EXP, -1, jeffreys=(0, 1)), LOG_SCALE)
    links = {}
    has_parameter_dependent_support = True
    is_heavy_tailed = True

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        return [[center - spread, math.log(spread / 0.7135)]]

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, Array]:
        log_excess = eta[1, :, None] + np.linspace(-14, 4, 64)
        t = eta[0, :, None] + np.exp(log_excess)
        return t, log_excess + t

    def compute_natural_mode(self, eta: LinearPredictors) -> Array:
        return eta[0]


class Beta(TransformedFamily):
    """The parameters are the mean and precision in a regression, and otherwise the shapes a and b. t is logit y."""

    name = "beta"
    links = PROPORTION_LINKS
    support = "strictly between 0 and 1"

    @property
    def parameters(self) -> Sequence[Parameter]:  # type: ignore[override]
        if self.is_regression:
            return Parameter("mean", 0, Transform.EXPIT), Parameter("precision", 1, Transform.EXP, -2)
        return Parameter("a", 0, Transform.EXP, -2), Parameter("b", 1, Transform.EXP, -2)

    @property
    def dispersion_indices(self) -> Sequence[int]:  # type: ignore[override]
        return (1,) if self.is_regression else (0, 1)

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return kernels.Beta(alpha, self.of_y, self.is_regression)

    def contains(self, y: Array, trials: Array | None) -> Array:
        return (y > 0) & (y < 1)

    def to_working(self, y: Array) -> Array:
        return special.logit(y)

    def to_natural(self, t: Array) -> Array:
        return special.expit(t)

    def build_kernel_columns(self, t: Array, trials: Array | None) -> Sequence[Array]:
        return special.log_expit(t), special.log_expit(-t)

    def compute_log_jacobian(self, t: Array) -> Array:
        return np.add(*self.build_kernel_columns(t, None))

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        # The variance of logit y is about 1 / a + 1 / b.
        log_a, log_b = np.logaddexp(0, [center, -center]) + math.log(1 / spread**2 + 0.1 / spread)
        if self.is_regression:
            return [[center, -0.5 * np.logaddexp(log_a, log_b)]]
        return [
            [fixed[1] - center / 2 if 1 in fixed else -log_a / 2, fixed[0] + center / 2 if 0 in fixed else -log_b / 2]
        ]

    def to_arguments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, Any]:
        if not self.is_regression:
            return super().to_arguments(eta, trials)
        precision = np.exp(-2 * eta[1])
        return {"a": precision * special.expit(eta[0]), "b": precision * special.expit(-eta[0])}

    def compute_boundary_exponent(self, eta: LinearPredictors) -> Any:
        return np.minimum(*self.to_arguments(eta, None).values())

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return compute_expit(eta[0] if self.is_regression else self.compute_working_mode_and_scale(eta)[0])

    def compute_working_mode_and_scale(self, eta: LinearPredictors) -> tuple[Any, Any]:
        a, b = self.to_arguments(eta, None).values()
        return np.log(a / b), np.sqrt(1 / a + 1 / b)

    def compute_natural_mode(self, eta: LinearPredictors) -> Array:
        a, b = self.to_arguments(eta, None).values()
        return np.log(np.maximum(a - 1, 1e-30) / np.maximum(b - 1, 1e-30))
