"""The data of a series model, and the windows of it at which to predict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.validation import InputArray


@dataclass(frozen=True)
class SeriesData:
    """The `Dataset` of a series. Row i of the likelihood is the value at time i + `order`, given its past."""

    series: InputArray
    order: int = 0  # the number of leading values that are conditioned on
    covariates: Any = None  # of a lagged model, shaped (covariates, rows); for a diffusion, its time steps
    trials: Array | None = None
    regression: Any = None  # the `Regression` that has the same likelihood, if there is one
    missing: str = "raise"  # the user's option, which applies to appended values too
    lag_subset: tuple[int, ...] | None = None  # ascending and ending at `order`; None for every lag up to `order`
    period: int | None = None  # the lag at which the values have a seasonal pattern
    is_covariate_missing: Array | None = None  # shaped like `covariates`, which then has placeholders

    is_partitioned = False

    @property
    def lag_orders(self) -> Sequence[int]:
        """The lags on which a value depends, in ascending order."""
        return self.lag_subset or range(1, self.order + 1)

    @cached_property
    def is_missing(self) -> Array:
        """Whether each time's value is missing."""
        return np.isnan(self.series.values)

    @cached_property
    def y(self) -> Array:
        """The values, with the last observed value, or else the first, as a placeholder for each missing one."""
        if not self.is_missing.any():
            return self.series.values
        indices = np.where(self.is_missing, self.is_missing.argmin(), np.arange(len(self.is_missing)))
        return self.series.values[np.maximum.accumulate(indices)]

    @cached_property
    def frequencies(self) -> Array | None:
        """1 for each row whose value, lags and covariates were all observed, and otherwise 0; None if all were."""
        if not self.is_missing.any() and self.is_covariate_missing is None:
            return None
        covariate_masks = () if self.is_covariate_missing is None else self.is_covariate_missing
        return 1.0 - np.any([self.is_missing[self.order :], *self.get_lags(self.is_missing), *covariate_masks], axis=0)

    @cached_property
    def gap_lengths(self) -> Array:
        """The number of consecutive missing values that end at each time."""
        times = np.arange(len(self.is_missing))
        return times - np.maximum.accumulate(np.where(self.is_missing, -1, times))

    @cached_property
    def imputation_batches(self) -> list[Array]:
        """The times of the rows with a missing value, in batches whose missing lags are all in earlier batches."""
        depths: dict[int, int] = {}
        batches = defaultdict(list)
        for time in (np.flatnonzero(self.is_missing[self.order :]) + self.order).tolist():
            depths[time] = 1 + max(depths.get(time - lag, 0) for lag in self.lag_orders)
            batches[depths[time]].append(time)
        return [np.array(times) for times in batches.values()]

    @property
    def row_count(self) -> int:
        return len(self.y) - self.order

    @property
    def index(self) -> Any:
        return None if self.series.index is None else self.series.index[self.order :]

    @property
    def is_complete(self) -> Array:
        """Whether each row has a term, since nothing that it depends on is missing."""
        return np.ones(self.row_count, bool) if self.frequencies is None else self.frequencies > 0

    def get_lags(self, values: Array) -> list[Array]:
        """Return a view of `values`, which has an element for each time, for each lag. Each has one for each row."""
        return [values[self.order - lag : len(values) - lag] for lag in self.lag_orders]


@dataclass(frozen=True)
class TimeWindow:
    """The `PredictionRows` of a series: consecutive rows of `data`, each predicted from all that precedes it."""

    data: Any  # a `SeriesData`
    span: slice
    index: Any
    is_guarded: bool  # whether the fit filtered additive outliers, as its predictions must then do
    estimate_psi: Array  # at which outliers are identified, shaped (1, parameters)
    cache: dict[str, Any] = field(default_factory=dict)  # shared by the chunks of a window, so that a recursion resumes
    log_scales: Array | None = None  # the fitted drift in the log scale of each row, if there is one

    @property
    def trials(self) -> Array | None:
        return None if self.data.trials is None else self.data.trials[self.span]

    def __len__(self) -> int:
        return self.span.stop - self.span.start

    def take(self, span: slice) -> Self:
        indices = range(self.span.start, self.span.stop)[span]
        return replace(self, span=slice(indices.start, indices.stop), index=None)
