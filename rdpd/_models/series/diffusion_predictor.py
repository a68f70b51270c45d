"""The base class of the predictors of a diffusion."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._models.series.data import TimeWindow
from rdpd._models.series.diffusion_data import DiffusionData, read_path, read_steps
from rdpd._models.series.lagged import LaggedPredictor
from rdpd._models.series.predictor import ConditionalParameters
from rdpd._models.series.timeline import join_series
from rdpd._utils.arrays import Array


class DiffusionPredictor(LaggedPredictor):
    """One step of a diffusion, whose length is its only covariate."""

    future_argument = "dt"

    @abstractmethod
    def compute_step(self, psi: Array, x: Array, dt: Array) -> list[Array]:
        """Return the family's linear predictors at a time `dt` after the value `x`."""

    @abstractmethod
    def check_data(self, data: DiffusionData) -> None:
        """Raise ValueError if the process does not suit `data`."""

    @abstractmethod
    def to_euler(self) -> "DiffusionPredictor":
        """Return the predictor of the same process with the normal density of an Euler step."""

    def compute_transition(self, psi: Array, lags: Sequence[Array], covariates: Array) -> ConditionalParameters:
        return self.compute_step(psi, lags[0], collapse_steps(covariates[0])), None

    def read_future(self, data: DiffusionData, step_count: int, dt: Any) -> Array:
        return read_steps(data.dt if dt is None else dt, step_count)[None]

    def append_values(self, data: DiffusionData, x: Any, dt: Any = None) -> DiffusionData:
        values = join_series(data.series, x)
        steps = np.append(data.steps, self.read_future(data, len(values) - len(data.y), dt))
        extended = read_path(values, data.dt if (steps == data.dt).all() else steps, data.missing)
        self.check_data(extended)
        return extended

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        observed, elapsed = history.data.drop_missing()
        future = future + elapsed * (np.arange(future.shape[1]) == 0)
        return super().simulate_paths(psi, replace(history, data=observed), future, realize)


def collapse_steps(dt: Array) -> Array:
    """Return `dt`, or its first element alone if all are equal, so that what depends only on it is computed once."""
    first = np.ravel(dt)[:1]
    return dt if np.any(dt != first) else first
