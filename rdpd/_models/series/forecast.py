"""Forecasts from simulated paths."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors
from rdpd._families.location_scale import Normal
from rdpd._models.series.timeline import continue_index
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.prediction import get_predictive_family
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.execution import Executor

if TYPE_CHECKING:
    import pandas as pd

MAX_STEPS = 100_000
PATH_COUNT = 20_000  # puts the Monte Carlo error of a 95% interval's limit under 2% of the forecast's sd


def read_forecast_arguments(fitted: FittedModel, steps: int, future: Mapping[str, Any]) -> tuple[Any, Array]:
    """Return the index of a forecast, and its covariates with a column for each step."""
    import pandas as pd

    if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or not 1 <= steps <= MAX_STEPS:
        raise ValueError(f"steps must be a whole number from 1 to {MAX_STEPS:,}; got {steps!r}.")
    predictor = fitted.spec.predictor
    if unexpected := [name for name in future if name != predictor.future_argument]:
        raise TypeError(f"This model's forecast has no use for {format_items(unexpected)}.")
    index = continue_index(fitted.data.series.index, int(steps))
    covariates = predictor.read_future(fitted.data, steps, future.get(predictor.future_argument))
    return pd.RangeIndex(1, steps + 1, name="step") if index is None else index, covariates


def _draw_values(
    family: Family, shape: tuple[int, int], rng: np.random.Generator, eta: LinearPredictors, trials: Array | None
) -> Array:
    try:
        distribution = family.build_distribution(eta, None if trials is None else trials.astype(np.int64))
        return distribution.rvs(shape, rng).astype(np.float64)
    except ValueError:  # SciPy rejects parameters that have overflowed or left their domain
        return np.full(shape, np.nan)


def _build_sampler(family: Family, shape: tuple[int, int], rng: np.random.Generator) -> Callable[..., Array]:
    """Return a function from linear predictors and trials to random values of `shape`."""
    if not isinstance(family, Normal):
        return functools.partial(_draw_values, family, shape, rng)
    # Shuffled quantiles have far less Monte Carlo error than independent draws.
    quantiles = special.ndtri((np.arange(math.prod(shape)) + 0.5) / math.prod(shape))
    return lambda eta, _: eta[0] + np.exp(eta[1]) * rng.permutation(quantiles).reshape(shape)


def forecast_series(fitted: FittedModel, /, steps: int, level: float, rng: Any, **future: Any) -> "pd.DataFrame":
    """Return the mean and the equal-tailed limits of each of the next `steps` values."""
    import pandas as pd

    index, covariates = read_forecast_arguments(fitted, steps, future)
    predictor = fitted.spec.predictor
    psi = predictor.select_forecast_psi(fitted)
    simulate = functools.partial(predictor.simulate_paths, psi, fitted.read_rows({}), covariates)
    shape = len(psi), math.ceil(PATH_COUNT / len(psi))
    sampler = _build_sampler(get_predictive_family(fitted), shape, np.random.default_rng(rng))
    noiseless_paths = simulate(predictor.compute_noiseless_values) if predictor.is_linear else None
    method: Any = "inverted_cdf" if predictor.family.is_discrete else "linear"
    records: list[dict[str, Any]] = []
    for conditional, values in Executor(1).track_progress(simulate(sampler), steps, "Forecasting"):
        lower, upper = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], method=method)
        moments = predictor.compute_moments(*(next(noiseless_paths)[0] if noiseless_paths else conditional))
        if not np.isfinite(upper - lower):
            raise ValueError(
                f"The forecast overflows or is undefined at step {len(records) + 1} of {steps}, as the fitted model "
                "is explosive or leaves its domain. Reduce steps, or bound the parameters."
            )
        records.append({"mean": None, "lower": lower, "upper": upper} | moments)
    return pd.DataFrame(records, index)
