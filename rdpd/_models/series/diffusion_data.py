"""The observed path of a diffusion, with its time steps."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rdpd._models.series.data import SeriesData
from rdpd._models.series.timeline import check_length, check_not_constant, read_series, to_sequence
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.validation import read_vector


@dataclass(frozen=True, kw_only=True)
class DiffusionData(SeriesData):
    """A row's lag is the last observed value before it, and its only covariate is the time since that value."""

    steps: Array  # the time from each value to the next, whether or not they were observed
    dt: Any  # if it was given as one number, which is then the default for future steps

    @cached_property
    def lag_indices(self) -> Array | slice:
        """The time of each row's lag."""
        if not self.is_missing.any():
            return slice(0, self.row_count)
        return np.maximum.accumulate(np.where(self.is_missing[:-1], 0, np.arange(self.row_count)))

    def get_lags(self, values: Array) -> list[Array]:
        return [values[self.lag_indices]]

    def drop_missing(self) -> tuple[Self, float]:
        """Return the path of the observed values alone, and the time from the last of them to the end of the series."""
        if self.frequencies is None:
            return self, 0.0
        indices = np.flatnonzero(~self.is_missing)
        steps = self.covariates[0, indices[1:] - 1]
        series = self.series._replace(values=self.y[indices], index=None)
        return replace(self, series=series, covariates=steps[None], steps=steps), float(self.steps[indices[-1] :].sum())


def read_steps(dt: Any, step_count: int) -> Array:
    if dt is None:
        raise TypeError("The model has no single time step, so it needs dt= with one for each step.")
    steps = read_vector(to_sequence(dt), "dt").values
    if len(steps) != step_count and not np.isscalar(dt):
        raise ValueError(f"dt must be one number, or one for each of the {step_count} steps; got {len(steps)} values.")
    if (invalid_indices := np.flatnonzero(~((steps > 0) & np.isfinite(steps)))).size:
        positions = "" if np.isscalar(dt) else f" at positions {format_items(invalid_indices, 4)}"
        raise ValueError(
            f"dt must be positive and finite; got {format_items(steps[invalid_indices], 4)}{positions}. It is the time "
            "from each value to the next, so sort the series and merge repeated times."
        )
    return np.broadcast_to(steps, step_count).copy()


def read_path(x: Any, dt: Any, missing: str) -> DiffusionData:
    series = read_series(x, "x", is_regular=np.isscalar(dt), missing=missing, has_missing_option=True)
    observed = series.take(~np.isnan(series.values))
    check_length(observed, 4, "a diffusion")
    check_not_constant(observed)
    steps = read_steps(dt, len(series.values) - 1)
    data = DiffusionData(series, 1, steps[None], missing=missing, steps=steps, dt=dt if np.isscalar(dt) else None)
    if data.frequencies is None:
        return data
    # Steps are added to these differences of cumulative sums, so that a short step does not round to 0.
    times = np.concatenate([[0], steps[:-1].cumsum()])
    return replace(data, covariates=(steps + (times - times[data.lag_indices]))[None])
