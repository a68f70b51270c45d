"""The transitions of the built-in diffusions.

In each, the mean of a step is the drift at its start times an effective step length, and the drift is linear in psi.
The last element of psi is the log of a factor in every step's sd. With equal steps, the fit is thus a regression.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors
from rdpd._families.bounded import Gamma, LogNormal, PositiveFamily
from rdpd._families.location_scale import Normal
from rdpd._models.series.diffusion_data import DiffusionData
from rdpd._models.series.diffusion_predictor import DiffusionPredictor
from rdpd._models.series.outlier_filter import compute_robust_spread
from rdpd._models.series.skewed_steps import SkewedStepFamily, compute_skewed_scores
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.exceptions import build_unknown_name_error, format_items

POWERS = {"ou": 0.0, "cir": 0.5, "gbm": 1.0}  # of X in the diffusion
MIN_REVERSION = 0.01  # speed times the duration of the series; data can't distinguish less from 0
MIN_CORRELATION = 1e-3  # across the shortest step; data can't distinguish less from 0


@dataclass(frozen=True)
class Reversion:
    """The units of the drift (unit * psi[1] - psi[0] * (X - origin)) / duration, in which psi has none."""

    origin: float
    unit: float
    duration: float


@dataclass(frozen=True)
class ProcessPredictor(DiffusionPredictor):
    """The Euler step of a built-in process, and the base class of the exact transitions."""

    name: str
    reversion: Any  # a `Reversion`, or None for "gbm"

    likelihood_family: ClassVar[Family] = Normal()

    @property
    def is_positive(self) -> bool:
        return bool(POWERS[self.name])

    @property
    def max_reversion(self) -> float:
        """The upper bound on psi[0] of a reverting process."""
        return math.inf

    def has_linear_mean(self, dt: Array) -> bool:
        """Return whether the effective lengths of the steps `dt` are independent of psi."""
        return True

    def propose_psi(self, data: DiffusionData) -> Array:
        """Return a psi at which to compute the effective steps and the noise scales before there is a fit."""
        return np.zeros(3 if self.reversion else 2)

    def transform_values(self, x: Array) -> Array:
        """Return the values `x` on the scale of the steps."""
        return x

    def compute_log_jacobians(self, x: Array) -> Array | float:
        """Return the log of the derivative of `x` with respect to its transform."""
        return 0.0

    def build_drift_columns(self, x: Array) -> list[Any]:
        """Return the drift's derivative at `x` with respect to each of its elements of psi."""
        if not (reversion := self.reversion):
            return [x]
        return [(reversion.origin - x) / reversion.duration, reversion.unit / reversion.duration]

    def compute_effective_steps(self, psi: Array, dt: Array) -> Array:
        """Return the ratio of each step's mean to the drift at its start."""
        return dt

    def compute_noise_scales(self, psi: Array, x: Array, dt: Array) -> Array:
        """Return the sd of each step, divided by exp(psi[-1])."""
        return x ** POWERS[self.name] * np.sqrt(dt) if self.is_positive else np.sqrt(dt)

    def compute_mean_and_log_sd(self, psi: Array, x: Array, dt: Array) -> list[Array]:
        """Return those of the transformed value at a time `dt` after `x`."""
        drift = sum(value * column for value, column in zip(psi, self.build_drift_columns(x)))
        mean = self.transform_values(x) + drift * self.compute_effective_steps(psi, dt)
        return [mean, psi[-1] + np.log(self.compute_noise_scales(psi, x, dt))]

    def compute_step(self, psi: Array, x: Array, dt: Array) -> list[Array]:
        return self.compute_mean_and_log_sd(psi, x, dt)

    def to_parameters(self, values: Array) -> Array:
        """Return the user's parameters for `values`: psi along the last axis, with its last element exponentiated."""
        if not (reversion := self.reversion):
            return values
        rate = values[..., 0].copy()
        rate.real = rate.real.clip(MIN_REVERSION, self.max_reversion)  # rounding can leave it outside its bounds
        level = reversion.origin + reversion.unit * values[..., 1] / rate
        return np.stack([rate / reversion.duration, level, values[..., 2]], -1)

    def check_data(self, data: DiffusionData) -> None:
        if self.is_positive and (invalid_indices := np.flatnonzero(data.series.values <= 0)).size:
            raise ValueError(
                f"For the {self.name!r} process x must be positive; got {format_items(data.y[invalid_indices], 4)} at "
                f"positions {format_items(invalid_indices, 4)}. Correct them, or use 'ou'."
            )

    def to_euler(self) -> "ProcessPredictor":
        return ProcessPredictor(Normal(), self.name, self.reversion)

    def reflect_values(self, values: Array) -> Array:
        """Reflect `values` at 0 for a positive process, whose Euler step can overshoot."""
        return np.maximum(np.abs(values), 1e-300) if self.is_positive else values


class StepFamily(PositiveFamily):
    """The base class of the distributions of a positive process, whose every value the outlier filter must score."""

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the mode of the log, which is never at 0."""
        return eta[0]

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return 2 * special.ndtr(-self.compute_normal_scores(t, eta, trials))


class GeometricFamily(StepFamily, LogNormal):
    def compute_normal_scores(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.abs(t - eta[0]) * np.exp(-eta[1])


class GeometricPredictor(ProcessPredictor):
    """The exact transition of "gbm", whose log has normal steps with the constant drift psi[0]."""

    def transform_values(self, x: Array) -> Array:
        return np.log(x)

    def compute_log_jacobians(self, x: Array) -> Array:
        return np.log(x)

    def build_drift_columns(self, x: Array) -> list[Any]:
        return [1.0]

    def compute_noise_scales(self, psi: Array, x: Array, dt: Array) -> Array:
        return np.sqrt(dt)

    def to_parameters(self, values: Array) -> Array:
        return np.stack([values[..., 0] + values[..., 1] ** 2 / 2, values[..., 1]], -1)


@dataclass(frozen=True)
class RevertingPredictor(ProcessPredictor):
    """The exact transition of "ou". Across `reference_step`, it equals the Euler step with the same psi."""

    reference_step: float

    variance_decay: ClassVar[int] = 2  # a step's variance is proportional to 1 - exp(-variance_decay * speed * dt)

    @property
    def max_reversion(self) -> float:
        return (1 - MIN_CORRELATION) * self.reversion.duration / self.reference_step

    def has_linear_mean(self, dt: Array) -> bool:
        return bool(np.abs(dt / self.reference_step - 1).max() < 1e-9)

    def propose_psi(self, data: DiffusionData) -> Array:
        """Return the psi at which a typical step's variance has its observed ratio to the variance of the values."""
        indices = select_stratified_indices(data.row_count, 500)
        x = data.y[indices]
        ratio = compute_robust_spread(data.y[indices + 1] - x) / compute_robust_spread(x - np.median(x))
        speed = -math.log1p(-(np.clip(ratio, 1e-3, 1.35) ** 2) / 2) / np.median(data.steps[indices])
        rate = -math.expm1(-speed * self.reference_step) * self.reversion.duration / self.reference_step
        return np.array([rate, rate * (np.quantile(x, 0.6) - self.reversion.origin) / self.reversion.unit, 0])

    def _compute_speed(self, euler_speed: Array) -> Array:
        return -special.log1p(-euler_speed * self.reference_step) / self.reference_step

    def _scale_steps(self, psi: Array, dt: Array, multiple: int) -> Array:
        """Return the reference step times the ratio of 1 - exp(-`multiple` * speed * dt) to its value at that step."""
        rate = multiple * self._compute_speed(psi[0] / self.reversion.duration)
        return np.expm1(-rate * dt) * (self.reference_step / np.expm1(-rate * self.reference_step))

    def compute_effective_steps(self, psi: Array, dt: Array) -> Array:
        return self._scale_steps(psi, dt, 1)

    def compute_noise_scales(self, psi: Array, x: Array, dt: Array) -> Array:
        return np.sqrt(self._scale_steps(psi, dt, 2))

    def to_parameters(self, values: Array) -> Array:
        euler_speed, level, scale = np.moveaxis(super().to_parameters(values), -1, 0)
        speed = self._compute_speed(euler_speed)
        decay = self.variance_decay * speed * self.reference_step
        return np.stack([speed, level, scale * np.sqrt(decay / -np.expm1(-decay))], -1)


class SquareRootFamily(StepFamily, Gamma):
    """The gamma distribution with the moments of a step of "cir", and tails at least as heavy as that step's."""

    def compute_normal_scores(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return compute_skewed_scores(np.exp(t - eta[0]), np.exp(eta[1]), POWERS["cir"])


class SquareRootStepFamily(SkewedStepFamily):
    def build_distribution(self, eta: LinearPredictors, trials: Array | None = None) -> Any:
        """Return the gamma distribution that predictions use, so that they are recalibrated relative to it."""
        return Gamma(is_regression=True).build_distribution([np.log(eta[0]), eta[1] - np.log(eta[0])])


class SquareRootPredictor(RevertingPredictor):
    """The exact conditional mean and variance of "cir"."""

    likelihood_family = SquareRootStepFamily()
    variance_decay = 1

    def compute_noise_scales(self, psi: Array, x: Array, dt: Array) -> Array:
        steps = self.compute_effective_steps(psi, dt)
        fractions = steps / self.reversion.duration
        correlations = np.maximum(1 - psi[0] * fractions, 0)
        return np.sqrt(steps * (correlations * x + np.abs(psi[1]) * self.reversion.unit / 2 * fractions))

    def compute_step(self, psi: Array, x: Array, dt: Array) -> list[Array]:
        mean, log_sd = self.compute_mean_and_log_sd(psi, x, dt)
        log_mean = np.log(np.maximum(mean, 1e-300))
        return [log_mean, log_sd - log_mean]


def build_process(name: str, data: DiffusionData) -> ProcessPredictor:
    """Return the predictor with the exact transition of the process called `name`."""
    if name not in POWERS:
        raise build_unknown_name_error("process", name, POWERS)
    if name == "gbm":
        return GeometricPredictor(GeometricFamily(is_regression=True), name, None)
    center = float(np.median(data.y))
    unit = max(compute_robust_spread(data.y - center) * data.row_count, abs(center))
    reversion = Reversion(center, unit, float(data.steps.sum()))
    min_step = float(data.drop_missing()[0].steps.min())
    if name == "ou":
        return RevertingPredictor(Normal(), name, reversion, min_step)
    return SquareRootPredictor(SquareRootFamily(is_regression=True), name, replace(reversion, origin=0.0), min_step)
