"""The base class of the predictors of a series."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rdpd._estimation.optimization import FitState
from rdpd._families.base import Family, LinearPredictors
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.validation import get_index

# The linear predictors and trials of a one-step distribution. Each broadcasts to (len(psi), rows or paths).
type ConditionalParameters = tuple[LinearPredictors, Array | None]


@dataclass(frozen=True)
class SeriesPredictor(ABC):
    """A `Predictor` that gives the distribution of each value from those before it."""

    family: Family

    is_linear: ClassVar[bool] = True  # in the past values, so that a path without noise gives the exact mean
    future_argument: ClassVar[str | None] = None  # the argument of `forecast` that holds the covariates

    @abstractmethod
    def append_values(self, data: Any, *args: Any, **kwargs: Any) -> SeriesData:
        """Return `data` followed by a user's new values, which are validated."""

    @abstractmethod
    def compute_linear_predictors(self, psi: Array, rows: TimeWindow, coordinates: Any = None) -> LinearPredictors:
        """Return each linear predictor as an array that broadcasts to (len(psi), len(rows))."""

    def read_rows(self, data: SeriesData, state: FitState, arguments: Mapping[str, Any]) -> TimeWindow:
        likelihood = state.problem.likelihood
        is_guarded = likelihood.prescreening_weights is not None or getattr(likelihood.predictor, "is_guarded", False)
        psi = state.problem.coordinates.to_psi(state.point[None])
        log_scales = self.get_scale_drift(state)
        if not arguments:
            return TimeWindow(data, slice(0, data.row_count), data.index, is_guarded, psi, log_scales=log_scales)
        if (label := data.series.label) not in arguments:
            raise TypeError(
                f"Each value of a series is predicted from those before it, so new rows need {label}=, the subsequent "
                f"values; got only {format_items(list(arguments))}. To predict without them, use forecast(steps)."
            )
        extended = self.append_values(data, **arguments)
        index = get_index(arguments[label]) if extended.index is None else extended.index[data.row_count :]
        span = slice(data.row_count, extended.row_count)
        return TimeWindow(extended, span, index, is_guarded, psi, log_scales=log_scales)

    def get_scale_drift(self, state: FitState) -> Array | None:
        """Return what the fit added to each row's log scale, or None."""
        return None

    def read_future(self, data: Any, step_count: int, value: Any, /) -> Array:
        """Return the covariates of a forecast, shaped (covariates, steps), from the `value` of `future_argument`."""
        return np.empty((0, step_count))

    def select_forecast_psi(self, fitted: FittedModel) -> Array:
        """Return the values of psi at which a forecast's paths are simulated, shaped (values, parameters)."""
        return fitted.prediction_psi

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        """Yield, for each column of `future`, the step's distribution and the values that `realize` takes from it."""
        raise NotImplementedError

    def compute_noiseless_values(self, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the values that change the state as random ones do on average."""
        return self.family.compute_mean(eta, trials)

    def compute_moments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, float]:
        """Return a forecast's columns other than its limits, for one step."""
        return {"mean": float(np.mean(self.family.compute_mean(eta, trials)))}
