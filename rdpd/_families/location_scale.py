"""Location-scale families on the real line."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors, Moments, Parameter, build_chain_rule_factor, build_sinh_nodes
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd import location_scale as kernels
from rdpd._utils.arrays import Array

LOC = Parameter("loc", 0, jeffreys=(1, 1))
SCALE = Parameter("scale", 1, Transform.EXP, jeffreys=(0, 1))


class LocationScaleFamily(Family):
    """eta[0] is the location, eta[1] is the log scale, and any further linear predictor is a shape."""

    parameters: Sequence[Parameter] = (LOC, SCALE)
    links: Mapping[str, Any] = {"identity": None}
    dispersion_indices = (1,)
    is_equivariant = True
    mean_is_location = True
    initial_shapes: tuple[float, ...] = ()  # as linear predictors
    # The median and MAD at location 0, scale 1 and `initial_shapes`. The MAD is normalized to equal a normal's sd.
    standard_median = 0.0
    standard_spread = 1.0

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        log_scale = fixed.get(1, math.log(spread / self.standard_spread))
        return [[center - self.standard_median * math.exp(log_scale), log_scale, *self.initial_shapes]]

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return eta[0]

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, Array]:
        return build_sinh_nodes(eta[0], np.exp(eta[1]))

    def compute_moments(self, alpha: float, eta: Array, trials: Array | None) -> Moments:
        """Return the moments at each column of `eta`, by rescaling those at location 0 and scale 1."""
        standard = _compute_standard_moments(self, alpha, tuple(eta[2:, 0]))
        power = np.exp(-alpha * eta[1])
        factor = build_chain_rule_factor(np.exp(-eta[1]), len(eta)) * power[:, None, None]
        return Moments(
            standard.sensitivity * factor,
            standard.variability * factor * power[:, None, None],
            standard.power * power,
            standard.log_peak - eta[1],
        )


@functools.lru_cache(maxsize=256)
def _compute_standard_moments(family: LocationScaleFamily, alpha: float, shapes: tuple[float, ...]) -> Moments:
    return Family.compute_moments(family, alpha, np.array([0, 0, *shapes], np.float64)[:, None], None)


class Normal(LocationScaleFamily):
    name = "norm"
    aliases = ("normal", "gaussian")
    kernel_class = kernels.Normal

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return 2 * special.ndtr(-self.compute_normal_scores(t, eta, trials))

    def compute_normal_scores(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.abs(t - eta[0]) * np.exp(-eta[1])


class Logistic(LocationScaleFamily):
    name = "logistic"
    kernel_class = kernels.Logistic
    standard_spread = 1.629


class Cauchy(LocationScaleFamily):
    name = "cauchy"
    kernel_class = kernels.Cauchy
    is_heavy_tailed = True
    standard_spread = 1.483


class StudentT(LocationScaleFamily):
    name = "t"
    aliases = ("student_t", "student")
    kernel_class = kernels.StudentT
    parameters = (Parameter("df", 2, Transform.RECIPROCAL, bounds=(1e-3, 5.0)), LOC, SCALE)
    is_heavy_tailed = True
    initial_shapes = (0.2,)
    standard_spread = 1.078


class Laplace(LocationScaleFamily):
    name = "laplace"
    is_nonsmooth = True
    standard_spread = 1.028

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return kernels.Laplace(alpha, is_skewed=bool(self.initial_shapes), **options)


class AsymmetricLaplace(Laplace):
    name = "laplace_asymmetric"
    aliases = ("asymmetric_laplace",)
    parameters = (Parameter("kappa", 2, Transform.EXP, bounds=(-4.0, 4.0)), LOC, SCALE)
    mean_is_location = False
    initial_shapes = (0.0,)

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return eta[0] - 2 * np.exp(eta[1]) * np.sinh(eta[2])


class GumbelLeft(LocationScaleFamily):
    name = "gumbel_l"
    mean_is_location = False
    standard_median = -0.3665
    standard_spread = 1.137
    sign = 1.0  # -1 reflects the distribution about its location

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return kernels.Gumbel(alpha, self.sign)

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return eta[0] - self.sign * np.euler_gamma * np.exp(eta[1])


class GumbelRight(GumbelLeft):
    name = "gumbel_r"
    aliases = ("gumbel",)
    standard_median = 0.3665
    sign = -1.0
