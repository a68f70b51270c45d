"""A diffusion with a user's drift and diffusion functions."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE
from rdpd._estimation.optimization import FitState
from rdpd._families.base import LinearPredictors
from rdpd._models.series.data import TimeWindow
from rdpd._models.series.diffusion_data import DiffusionData
from rdpd._models.series.diffusion_predictor import DiffusionPredictor
from rdpd._models.series.outlier_filter import OutlierFilter
from rdpd._models.series.predictor import ConditionalParameters
from rdpd._models.series.skewed_steps import SkewedStepFamily, fit_skewed_steps
from rdpd._models.series.timeline import check_length
from rdpd._models.series.user_model import UserModel, UserPredictor
from rdpd._models.series.user_transition import USER_TRANSITION_STRATEGY, optimize_transition
from rdpd._strategy import FitStrategy, optimize_problem
from rdpd._utils.arrays import Array
from rdpd._utils.user_function import UserFunction

CHUNK_ELEMENTS = 8192  # draws times rows at a time, so that the temporary arrays of a step stay in the cache
RELATIVE_DIFFERENCE_STEP = 0.05  # of a step's typical size
QUADRATURE_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)  # Gauss-Legendre, on the unit interval
MAX_GROWTH = 20.0  # the log of the factor by which one step can multiply a perturbation
MIN_VARIANCE_RATIO = 1e-3  # of the extrapolated squared diffusion to its value at the start of a step
MAX_PATH_DISTANCE = 10.0  # of a forecast's path from the central 95% of paths, in units of their range
MAX_ORIGIN_DISTANCE = 1e3  # in sds of a step; at a greater distance from the diffusion's zero, its skew is negligible


def _compute_growth_ratio(exponents: Array) -> Array:
    """Return expm1(z) / z for each of the `exponents`, at a fifth of the cost of ``scipy.special.exprel``."""
    exponents = exponents + 1e-200
    return np.expm1(exponents) / exponents


def _expand_quadratic(values: list[Any], spacing: Array) -> tuple[Array, Array, Array]:
    """Return the value and two derivatives, at the first of three equally spaced points, of their interpolant."""
    first_difference = values[1] - values[0]
    second_difference = values[2] - values[1] - first_difference
    return values[0], (first_difference - second_difference / 2) / spacing, second_difference / spacing / spacing


def _winsorize_paths(values: Array) -> Array:
    """Return the paths' `values`, clipped so that a few unstable steps can't overflow or determine a forecast."""
    lower, upper = np.quantile(values, [0.025, 0.975])
    margin = MAX_PATH_DISTANCE * (upper - lower)
    return np.clip(values, lower - margin, upper + margin)


@dataclass(frozen=True)
class UserDiffusionPredictor(DiffusionPredictor, UserPredictor):
    """A normal step whose mean and variance are accurate to second order in dt, unless `is_euler`.

    They solve the moment equations of the process whose drift and squared diffusion are the local quadratic expansions
    of the user's. That is exact for a linear drift, apart from the quadrature of the variance.
    """

    drift: UserFunction
    diffusion: UserFunction
    center: float  # of the series; finite differences point toward it, so that they stay in the functions' domain
    spread: float  # of the series
    is_euler: bool = False

    def compute_coefficients(self, psi: Array, x: Array) -> tuple[Any, Any]:
        """Return the drift and the diffusion at `x`; the latter is NaN where it is negative."""
        values = self.parameters.compute_values(psi)
        diffusion = self.diffusion(values, x)
        return self.drift(values, x), np.where(diffusion >= 0, diffusion, np.nan)

    def expand_coefficients(self, psi: Array, x: Array, dt: Array) -> tuple[Array, tuple, tuple]:
        """Return the diffusion at `x`, and the expansions of the drift and of the squared diffusion relative to it."""
        drift, diffusion = self.compute_coefficients(psi, x)
        spacing = RELATIVE_DIFFERENCE_STEP * (diffusion * np.sqrt(dt) + np.abs(drift) * dt) + 1e-7 * np.abs(x)
        spacing = np.copysign(np.minimum(spacing, (np.abs(self.center - x) + self.spread) / 8), self.center - x)
        drifts, diffusions = zip(*(self.compute_coefficients(psi, x + k * spacing) for k in (1, 2)))
        variance_ratios = [1.0, *((each / diffusion) ** 2 for each in diffusions)]
        return diffusion, _expand_quadratic([drift, *drifts], spacing), _expand_quadratic(variance_ratios, spacing)

    def compute_step(self, psi: Array, x: Array, dt: Array) -> list[Array]:
        if self.is_euler:
            drift, diffusion = self.compute_coefficients(psi, x)
            return [x + drift * dt, np.log(diffusion) + 0.5 * np.log(dt)]
        if psi.ndim < 3 or np.ndim(x) != 1 or psi.shape[1] * len(x) <= CHUNK_ELEMENTS:
            return self._compute_second_order_step(psi, x, dt)
        eta = np.empty((2, psi.shape[1], len(x)))
        chunk_size = math.ceil(CHUNK_ELEMENTS / len(x))
        for start in range(0, psi.shape[1], chunk_size):
            span = slice(start, start + chunk_size)
            eta[0, span], eta[1, span] = self._compute_second_order_step(psi[:, span], x, dt)
        return list(eta)

    def _compute_second_order_step(self, psi: Array, x: Array, dt: Array) -> list[Array]:
        diffusion, (drift, slope, curvature), (_, ratio_slope, ratio_curvature) = self.expand_coefficients(psi, x, dt)
        growth = np.minimum(slope * dt, MAX_GROWTH)
        convexity = curvature * diffusion * diffusion * (dt**2 / 4) * _compute_growth_ratio(growth * (2 / 3))
        mean = x + drift * dt * _compute_growth_ratio(growth) + convexity
        # Noise that enters a fraction f of the step before its end has its variance multiplied by exp(exponent * f).
        exponent = np.minimum(2 * growth + ratio_curvature * diffusion * diffusion * (dt / 2), MAX_GROWTH) + 1e-200
        total_growth = np.expm1(exponent)
        ratio_sum = 0.0
        for node in QUADRATURE_NODES:  # quantiles of f under that weight
            elapsed = 1 - np.log1p(node * total_growth) / exponent
            shift = drift * dt * elapsed * _compute_growth_ratio(growth * elapsed)
            ratio_sum += np.maximum(1 + shift * (ratio_slope + shift * ratio_curvature / 2), MIN_VARIANCE_RATIO)
        relative_variance = ratio_sum / len(QUADRATURE_NODES) * total_growth / exponent
        return [mean, np.log(diffusion) + 0.5 * np.log(relative_variance * dt)]

    def check_data(self, data: DiffusionData) -> None:
        parameter_count = len(self.parameters.names)
        check_length(data.drop_missing()[0].series, parameter_count + 2, f"{parameter_count} parameters")
        UserModel(self, data, is_guarded=False).check_start("drift and diffusion")

    def to_euler(self) -> "UserDiffusionPredictor":
        return replace(self, is_euler=True)

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        return super().simulate_paths(psi, history, future, lambda *step: _winsorize_paths(realize(*step)))

    def compute_moments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, float]:
        return {"mean": float(_winsorize_paths(eta[0]).mean())}

    def reflect_values(self, values: Array) -> Array:
        """Reflect at 0 those `values` at which the user's functions are undefined."""
        drift, diffusion = self.compute_coefficients(self.parameters.initial_psi, values)
        return np.where(np.isfinite(drift) & (diffusion > 0), values, np.abs(values))


def build_user_strategy(predictor: UserDiffusionPredictor, data: DiffusionData) -> FitStrategy:
    fit = functools.partial(_fit_steps, predictor, data)
    return replace(USER_TRANSITION_STRATEGY, optimize=functools.partial(optimize_transition, fit=fit))


def _fit_steps(predictor: UserDiffusionPredictor, data: DiffusionData, problem: Problem) -> FitState:
    skewed_problem = _allow_for_skew(predictor, data, problem) if problem.screening_alpha else None
    if skewed_problem is None:
        return optimize_problem(problem)
    return fit_skewed_steps(skewed_problem, OutlierFilter(predictor, data))


def _allow_for_skew(predictor: UserDiffusionPredictor, data: DiffusionData, problem: Problem) -> Problem | None:
    """Return `problem` with each row measured from the diffusion's zero, or None if the diffusion is constant.

    That zero is extrapolated from the row's mean, by the power law that has the diffusion's first two derivatives. If
    the diffusion is much lower at the row's value, the power law passes through that instead, so the zero is beyond it.
    """
    kernel_predictor: Any = problem.likelihood.predictor
    psi = problem.coordinates.to_psi(problem.initial_point)
    dt = data.covariates[0]
    x = data.get_lags(data.y)[0]
    means, log_sds = predictor.compute_step(psi, x, dt)
    diffusions, _, (_, slopes, curvatures) = predictor.expand_coefficients(psi, predictor.reflect_values(means), dt)
    max_distances = MAX_ORIGIN_DISTANCE * np.exp(log_sds)
    is_skewed = np.abs(slopes) * max_distances > 1
    if not is_skewed.any():
        return None
    exponent = 1 / float(np.clip(2 - 2 * np.median((curvatures / slopes / slopes)[is_skewed]), 1, 2))
    ratios = (predictor.compute_coefficients(psi, data.y[1:])[1] / diffusions) ** (1 / exponent)
    distances = np.where(ratios < 0.9, (means - data.y[1:]) / (1 - ratios), 2 * exponent / slopes)
    origins = means - np.where(np.abs(distances) < max_distances, distances, max_distances)
    kernel_predictor = replace(kernel_predictor, baseline=origins)
    likelihood = replace(
        problem.likelihood,
        family=SkewedStepFamily(exponent=exponent),
        predictor=kernel_predictor,
        t=kernel_predictor.standardize_values(kernel_predictor.t, MAX_STANDARDIZED_VALUE),
    )
    return replace(problem, likelihood=likelihood)
