"""Simulated time series."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import signal, stats

from rdpd import AR, GARCH, Diffusion, Markov, MarkovChain, PoissonAR
from rdpd._utils.arrays import Array

BURN_IN = 300
DT = 0.1
CIR_RELATIVE_SD = 0.5 * (DT / 2) ** 0.5  # of a step from the level
TRANSITION_MATRIX = np.array([[0.7, 0.2, 0.1], [0.3, 0.5, 0.2], [0.05, 0.25, 0.7]])
POSITIVE_BOUNDS = (0, None)
AFFINE_TRAITS = ("units", "origin")


def simulate_autoregression(
    rng: Generator, length: int, intercept: float, lags: Sequence[float], scale: float = 1.0
) -> Array:
    errors = scale * rng.standard_normal(length + BURN_IN)
    return intercept / (1 - sum(lags)) + signal.lfilter([1], [1, *(-np.array(lags))], errors)[BURN_IN:]


def simulate_recursion(rng: Generator, length: int, omega: float, a: float, b: float, has_counts: bool) -> Array:
    """Simulate a Poisson autoregression if `has_counts`, and otherwise GARCH(1, 1) with `mean` as the variance."""
    values = []
    mean = omega / (1 - a - b)
    for z in rng.standard_normal(length + BURN_IN).tolist():
        values.append(rng.poisson(mean) if has_counts else mean**0.5 * z)
        mean = omega + a * (values[-1] if has_counts else values[-1] ** 2) + b * mean
    return np.array(values[BURN_IN:], float)


def simulate_ou(rng: Generator, length: int, speed: float, level: float, volatility: float, dt: Any = DT) -> Array:
    """Simulate the Ornstein-Uhlenbeck process exactly, from its level. `dt` is one number, or one for each step."""
    decays = np.exp(-speed * np.broadcast_to(dt, length - 1))
    errors = volatility * np.sqrt((1 - decays**2) / (2 * speed)) * rng.standard_normal(length - 1)
    deviations = [0.0]
    for decay, error in zip(decays.tolist(), errors.tolist()):
        deviations.append(decay * deviations[-1] + error)
    return level + np.array(deviations)


def simulate_cir(rng: Generator, length: int, speed: float, level: float, volatility: float, dt: Any = DT) -> Array:
    """Simulate the Cox-Ingersoll-Ross process exactly, from its level, by the noncentral chi-squared distribution."""
    values = [level]
    for decay in np.exp(-speed * np.broadcast_to(dt, length - 1)).tolist():
        scale = volatility**2 * (1 - decay) / (4 * speed)
        values.append(scale * rng.noncentral_chisquare(4 * speed * level / volatility**2, decay * values[-1] / scale))
    return np.array(values)


def simulate_gbm(rng: Generator, length: int, drift: float, volatility: float, dt: Any = DT) -> Array:
    """Simulate geometric Brownian motion exactly, from 1."""
    log_steps = rng.normal((drift - volatility**2 / 2) * dt, volatility * np.sqrt(dt), length - 1)
    return np.exp(np.concatenate([[0], log_steps.cumsum()]))


def simulate_chain(rng: Generator, length: int) -> Array:
    cumulative_probabilities = np.cumsum(TRANSITION_MATRIX, 1)
    states = [0]
    for u in rng.random(length - 1):
        states.append(int(cumulative_probabilities[states[-1]].searchsorted(u)))
    return np.array(states)


def add_additive_outliers(
    rng: Generator, y: Array, sd: float, has_counts: bool = False, is_positive: bool = False
) -> Array:
    """Return a copy of `y` with additive outliers of 10 to 1,000 times `sd` at 3% of the indices.

    If `is_positive`, `sd` is relative to the value, which is multiplied or divided by 1 plus the outlier's magnitude.
    """
    y = y.copy()
    indices = rng.choice(len(y), round(0.03 * len(y)), replace=False)
    magnitudes = sd * 10 ** rng.uniform(1, 3, len(indices))
    if is_positive:
        y[indices] *= (1 + magnitudes) ** rng.choice([-1, 1], len(indices))
    else:
        y[indices] += np.rint(magnitudes) if has_counts else magnitudes * rng.choice([-1, 1], len(indices))
    return y


# These are not lambdas, so that the models that store them can be pickled.
def _compute_reverting_drift(x: Array, speed: Array, level: Array) -> Array:
    return speed * (level - x)


def _compute_sqrt_diffusion(x: Array, volatility: Array) -> Array:
    return volatility * np.sqrt(x)


def _build_normal_transition(x: Array, intercept: Array, slope: Array, sd: Array) -> Any:
    return stats.norm(intercept + slope * x, sd)


def _compute_linear_mean(count: Array, mean: Array, omega: Array, a: Array, b: Array) -> Array:
    return omega + a * count + b * mean


class Series(NamedTuple):
    """A simulator of a series, the constructor of its model, and the true parameters."""

    simulate: Callable[[Generator, int], Array]
    build: Callable[..., Any]
    truth: Sequence[float]
    sd: float | None = None  # of the innovations, or None to add no outliers
    has_counts: bool = False
    traits: Sequence[str] = ()  # see `ModelEntry`
    is_positive: bool = False  # whether `sd` is relative, so that outliers keep the series positive


_simulate_counts = functools.partial(simulate_recursion, omega=1.5, a=0.4, b=0.35, has_counts=True)
_simulate_cir = functools.partial(simulate_cir, speed=1, level=2, volatility=0.5)
_simulate_weak_ar = functools.partial(simulate_autoregression, intercept=1, lags=[0.3])

SERIES = {
    "AR weak": Series(_simulate_weak_ar, AR, [1, 0.3, 1], 1, traits=AFFINE_TRAITS),
    "AR strong": Series(
        lambda rng, length: simulate_autoregression(rng, length, 1, [0.95]), AR, [1, 0.95, 1], 1, traits=AFFINE_TRAITS
    ),
    "AR(2)": Series(
        lambda rng, length: simulate_autoregression(rng, length, 1, [0.5, 0.3]),
        functools.partial(AR, order=2),
        [1, 0.5, 0.3, 1],
        1,
        traits=AFFINE_TRAITS,
    ),
    "PoissonAR": Series(_simulate_counts, PoissonAR, [1.5, 0.4, 0.35], 6**0.5, has_counts=True),
    "GARCH": Series(
        lambda rng, length: simulate_recursion(rng, length, 0.1, 0.1, 0.8, False),
        GARCH,
        [0, 0.1, 0.1, 0.8],
        1,
        traits=AFFINE_TRAITS,
    ),
    "ou": Series(
        functools.partial(simulate_ou, speed=1, level=2, volatility=0.5),
        functools.partial(Diffusion, dt=DT, process="ou"),
        [1, 2, 0.5],
        0.5 * DT**0.5,
        traits=AFFINE_TRAITS,
    ),
    "cir": Series(
        _simulate_cir,
        functools.partial(Diffusion, dt=DT, process="cir"),
        [1, 2, 0.5],
        CIR_RELATIVE_SD,
        traits=["units"],
        is_positive=True,
    ),
    "gbm": Series(
        functools.partial(simulate_gbm, drift=0.02, volatility=0.2),
        functools.partial(Diffusion, dt=DT, process="gbm"),
        [0.02, 0.2],
        0.2 * DT**0.5,
        traits=["units"],
        is_positive=True,
    ),
    "MarkovChain": Series(simulate_chain, MarkovChain, TRANSITION_MATRIX[:, 1:].ravel().tolist()),
    "own diffusion": Series(
        _simulate_cir,
        functools.partial(
            Diffusion,
            dt=DT,
            drift=_compute_reverting_drift,
            diffusion=_compute_sqrt_diffusion,
            start={"speed": 0.5, "level": 1, "volatility": 1},
            bounds={"speed": POSITIVE_BOUNDS, "volatility": POSITIVE_BOUNDS},
        ),
        [1, 2, 0.5],
        CIR_RELATIVE_SD,
        is_positive=True,
    ),
    "own transition": Series(
        _simulate_weak_ar,
        functools.partial(
            Markov,
            transition=_build_normal_transition,
            start={"intercept": 0, "slope": 0, "sd": 2},
            bounds={"sd": POSITIVE_BOUNDS},
        ),
        [1, 0.3, 1],
        1,
    ),
    "own recursion": Series(
        _simulate_counts,
        functools.partial(
            PoissonAR,
            recursion=_compute_linear_mean,
            start={"omega": 1, "a": 0.3, "b": 0.3},
            bounds={"omega": POSITIVE_BOUNDS, "a": (0, 1), "b": (0, 1)},
        ),
        [1.5, 0.4, 0.35],
        6**0.5,
        has_counts=True,
    ),
}
