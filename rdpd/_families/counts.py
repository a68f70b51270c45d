"""Families on the nonnegative integers."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors, Parameter
from rdpd._families.bounded import PROPORTION_LINKS, compute_expit
from rdpd._families.categorical import PROBABILITY_PARAMETER, SEPARATION_MESSAGE
from rdpd._families.count_sums import build_count_nodes, build_spline_grid, compute_spline_coefficients
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd import counts as kernels
from rdpd._utils.arrays import Array

MAX_COUNT = 1e15  # above this, double precision can't distinguish integers from other values
MIN_INTERPOLATED_TRIALS = 32  # each smaller number of trials has its own rows in the binomial table


class CountFamily(Family):
    """A family of counts. By default eta[0] is the log mean and eta[1], if present, the quadratic variance term."""

    support = "a whole number from 0 to 1e15"
    is_discrete = True
    has_variance_function = True
    unbounded_cause = "The counts are all zero, in the whole sample or in one group"

    def contains(self, y: Array, trials: Array | None) -> Array:
        return (y >= 0) & (y == np.rint(y)) & (y <= MAX_COUNT)

    def linearize(self, t: Array, trials: Array | None) -> Array | None:
        return np.log(t + 0.5)

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return np.exp(eta[0])

    def build_nodes(self, eta: Array, trials: Array | None, node_count: int = 128) -> tuple[Array, Array]:
        mean = np.exp(eta[0])
        return build_count_nodes(mean, mean + np.abs(eta[1]) * mean**2 if len(eta) > 1 else mean, np.inf, node_count)


class TabulatedFamily(CountFamily):
    """A family whose kernel interpolates the log of the sum of f^(1 + alpha) in a spline table."""

    def build_table(self, alpha: float) -> tuple[Array, float, int]:
        """Return the spline coefficients of the log integral, the first knot, and the number of knots per unit."""
        raise NotImplementedError

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        table = _get_cached_table(replace(self, is_regression=False, link=None), alpha) if alpha else ()
        return self.kernel_class(alpha, *table)

    def build_kernel_columns(self, t: Array, trials: Array | None) -> Sequence[Array]:
        return t, np.log(np.where(t == 0, 1, t)), -kernels.compute_stirling_errors(np.ascontiguousarray(t))

    def compute_log_integral(self, alpha: float, eta: Array, trials: Array | None, node_count: int = 128) -> Array:
        """Return the log of the sum of f^(1 + alpha) for each column of `eta`."""
        log_integrals = np.empty(eta.shape[1])
        for start in range(0, eta.shape[1], 256):
            chunk = slice(start, start + 256)
            chunk_trials = None if trials is None else trials[chunk]
            t, log_weights = self.build_nodes(eta[:, chunk], chunk_trials, node_count)
            evaluation = self.evaluate_nodes(eta[:, chunk], chunk_trials, t)
            log_density = evaluation.compute_log_density()[: t.size].reshape(t.shape)
            log_peak = log_density.max(1)
            mass = np.exp(log_density + log_weights)
            mean = (mass * np.expm1(alpha * (log_density - log_peak[:, None]))).sum(1) / mass.sum(1)
            log_integrals[chunk] = alpha * log_peak + np.log1p(mean)
        return log_integrals

    def compute_integral(self, alpha: float, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.exp(self.compute_log_integral(alpha, np.array(eta), trials, 1024))


@functools.lru_cache(maxsize=64)
def _get_cached_table(family: TabulatedFamily, alpha: float) -> tuple[Array, float, int]:
    coefficients, first_knot, knots_per_unit = family.build_table(alpha)
    return np.ascontiguousarray(coefficients), first_knot, knots_per_unit


class Poisson(TabulatedFamily):
    name = "poisson"
    kernel_class = kernels.Poisson
    parameters = (Parameter("mu", 0, Transform.EXP, jeffreys=(0.5, 1)),)
    links = {"log": None}

    def build_table(self, alpha: float) -> tuple[Array, float, int]:
        values = self.compute_log_integral(alpha, build_spline_grid(-32, 20, 16)[None], None)
        return compute_spline_coefficients(values, 0)[None], -32, 16

    def get_variance_coefficients(self, eta: LinearPredictors, trials: Array | None) -> tuple[Any, Any]:
        return 1.0, 0.0

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        mean = np.exp(eta[0])
        return np.minimum(2 * np.minimum(special.gammaincc(t + 1, mean), np.where(t, special.gammainc(t, mean), 1)), 1)

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.floor(np.exp(np.minimum(eta[0], 200)))


class NegativeBinomial(TabulatedFamily):
    """eta[0] is the log mean and eta[1] is 1 / n. For IID data, the joint transform converts the mean to SciPy's p."""

    name = "nbinom"
    aliases = ("negative_binomial", "negbin")
    kernel_class = kernels.NegativeBinomial
    parameters = (Parameter("n", 1, Transform.RECIPROCAL, bounds=(1e-6, 200.0)), Parameter("p", 0, Transform.EXP))
    links = {"log": None}

    def build_table(self, alpha: float) -> tuple[Array, float, int]:
        log_mean, log_dispersion = np.meshgrid(build_spline_grid(-16.75, 24, 4), build_spline_grid(-16.75, 6, 4))
        eta = np.array([log_mean.ravel(), np.exp(log_dispersion).ravel()])
        values = self.compute_log_integral(alpha, eta, None).reshape(log_mean.shape)
        return compute_spline_coefficients(compute_spline_coefficients(values, 0), 1), -16.75, 4

    def get_variance_coefficients(self, eta: LinearPredictors, trials: Array | None) -> tuple[Any, Any]:
        return 1.0, eta[1]

    def build_joint_transform(self, fixed: Mapping[int, float]) -> Callable[[Array], Array]:
        if 0 in fixed:
            raise ValueError("fixed: the nbinom family can fix n, but not p.")
        return functools.partial(_convert_mean_to_probability, fixed.get(1))

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        dispersion = min(max(spread**2 - math.exp(-center), 1e-3), 4)
        return [[center + value / 3, value] for value in (dispersion, 0.3, 1.5)]

    def from_arguments(self, arguments: Mapping[str, Any]) -> tuple[LinearPredictors, None]:
        n = np.asarray(arguments["n"], np.float64)
        return [np.log(n) - special.logit(arguments["p"]), 1 / n], None

    def to_arguments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, Any]:
        return {"n": 1 / eta[1], "p": 1 / (1 + np.exp(eta[0]) * eta[1])}

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.floor(np.exp(np.minimum(eta[0], 200)) * np.maximum(1 - eta[1], 0))


def _convert_mean_to_probability(fixed_dispersion: float | None, values: Array) -> Array:
    """Replace the mean, which is last along the last axis of `values`, by the negative binomial p, in place."""
    n = values[..., 0] if fixed_dispersion is None else 1 / fixed_dispersion
    values[..., -1] = n / (n + values[..., -1])
    return values


@dataclass(frozen=True)
class Binomial(TabulatedFamily):
    """eta[0] is the log odds of success."""

    max_trials: int = 1  # the largest number of trials that the table covers

    name = "binom"
    aliases = ("binomial",)
    kernel_class = kernels.Binomial
    parameters = (PROBABILITY_PARAMETER,)
    links = PROPORTION_LINKS
    support = "a whole number from 0 to its trials"
    has_trials = True
    unbounded_cause = SEPARATION_MESSAGE

    def for_trials(self, trials: Array) -> Self:
        # Rounding up to a power of 4 lets fits share cached tables.
        return replace(self, max_trials=4 ** math.ceil(math.log(max(trials.max(), 1), 4) - 1e-9))

    def build_table(self, alpha: float) -> tuple[Array, float, int]:
        log_odds = build_spline_grid(-0.25, 18 + math.log(self.max_trials), 8)

        def build_table_rows(trials: Array) -> Array:
            eta = np.tile(log_odds, len(trials))[None]
            values = self.compute_log_integral(alpha, eta, trials.repeat(len(log_odds)))
            return compute_spline_coefficients(values.reshape(len(trials), -1), 1)

        exact_rows = build_table_rows(np.arange(1.0, min(self.max_trials + 1, MIN_INTERPOLATED_TRIALS)))
        blocks = [np.zeros((4, exact_rows.shape[1])), exact_rows.repeat(4, 0)]
        if self.max_trials >= MIN_INTERPOLATED_TRIALS:
            grid = build_spline_grid(math.log(MIN_INTERPOLATED_TRIALS) - 0.125, math.log(self.max_trials) + 0.25, 8)
            blocks.append(compute_spline_coefficients(build_table_rows(np.exp(grid)), 0))
        return np.vstack(blocks), -0.25, 8

    def contains(self, y: Array, trials: Array | None) -> Array:
        return super().contains(y, trials) & (y <= trials)

    def build_kernel_columns(self, t: Array, trials: Any) -> Sequence[Array]:
        failures = trials - t
        errors = [kernels.compute_stirling_errors(np.ascontiguousarray(x)) for x in (trials, t, failures)]
        log_fractions = [np.log(np.where(x > 0, x / trials, 1)) for x in (t, failures)]
        table_row = 1 + np.where(
            trials < MIN_INTERPOLATED_TRIALS,
            4 * trials,
            4 * MIN_INTERPOLATED_TRIALS + 8 * np.log(trials / MIN_INTERPOLATED_TRIALS),
        )
        return t, failures, *log_fractions, errors[0] - errors[1] - errors[2], table_row

    def linearize(self, t: Array, trials: Any) -> Array | None:
        return np.log((t + 0.5) / (trials - t + 0.5)) if np.median(trials) >= 8 else None

    def from_arguments(self, arguments: Mapping[str, Any]) -> tuple[LinearPredictors, Array]:
        return super().from_arguments(arguments)[0], np.asarray(arguments["n"], np.float64)

    def to_arguments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, Any]:
        return {"n": 1 if trials is None else trials, "p": special.expit(eta[0])}

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return compute_expit(eta[0]) * (1 if trials is None else trials)

    def get_variance_coefficients(self, eta: LinearPredictors, trials: Any) -> tuple[Any, Any]:
        return 1.0, -1 / trials

    def compute_mode(self, eta: LinearPredictors, trials: Any) -> Array:
        return np.minimum(np.floor((trials + 1) * special.expit(eta[0])), trials)

    def build_nodes(self, eta: Array, trials: Any, node_count: int = 128) -> tuple[Array, Array]:
        # The nodes count the less probable outcome.
        probability = special.expit(-np.abs(eta[0]))
        mean = trials * probability
        t, log_weights = build_count_nodes(mean, mean * (1 - probability), trials, node_count)
        return np.where(eta[0, :, None] > 0, trials[:, None] - t, t), log_weights


class Geometric(CountFamily):
    """eta[0] is the log odds of success, and y is the number of trials up to and including the first success."""

    name = "geom"
    aliases = ("geometric",)
    kernel_class = kernels.Geometric
    parameters = (Parameter("p", 0, Transform.EXPIT, jeffreys=(0, 0.5)),)
    support = "a whole number from 1 to 1e15"
    min_count = 1
    unbounded_cause = "Every value is 1"

    def contains(self, y: Array, trials: Array | None) -> Array:
        return super().contains(y - 1, trials)

    def linearize(self, t: Array, trials: Array | None) -> Array:
        return -np.log(t - 0.5)

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return 1 + np.exp(-eta[0])

    def get_variance_coefficients(self, eta: LinearPredictors, trials: Array | None) -> tuple[Any, Any]:
        return -1.0, 1.0

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.ones(1)

    def build_nodes(self, eta: Array, trials: Array | None, node_count: int = 128) -> tuple[Array, Array]:
        failures, log_weights = super().build_nodes(np.array([-eta[0], np.ones_like(eta[0])]), None, node_count)
        return failures + 1, log_weights
