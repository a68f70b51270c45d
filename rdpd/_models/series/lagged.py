"""The base class of predictors in which a value depends on a fixed number of lags."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rdpd._families.base import LinearPredictors
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._models.series.outlier_filter import MAX_RUN_LENGTH, OutlierFilter, add_scale_offsets
from rdpd._models.series.predictor import ConditionalParameters, SeriesPredictor
from rdpd._utils.arrays import Array

EXACT_CYCLE_COUNT = 2  # of a seasonal forecast, before a limit on its growth applies, which also damps the pattern


class LaggedPredictor(SeriesPredictor):
    @abstractmethod
    def compute_transition(self, psi: Array, lags: Sequence[Array], covariates: Array) -> ConditionalParameters:
        """Return the next value's distribution. `psi` is shaped (parameters, draws, 1), and each lag broadcasts."""

    def build_forecast_transition(
        self, psi: Array, last_lags: Sequence[Array], history: TimeWindow
    ) -> Callable[[Sequence[Array], Array], ConditionalParameters]:
        """Return the function of lags and covariates for a forecast that starts from `last_lags`."""
        return functools.partial(self.compute_transition, psi)

    def reflect_values(self, values: Array) -> Array:
        """Return simulated or imputed `values`, moved into the state space of the process."""
        return values

    def compute_variance_ratios(self, psi: Array, data: SeriesData) -> Array:
        """Return each row's variance given imputed lags, over that given observed lags; here, a random walk's."""
        return 1.0 + data.get_lags(data.gap_lengths)[0]

    def compute_linear_predictors(self, psi: Array, rows: TimeWindow, coordinates: Any = None) -> LinearPredictors:
        if "lags" not in rows.cache:
            outlier_filter = OutlierFilter(self, rows.data, rows.log_scales)
            if rows.is_guarded:
                rows.cache["lags"] = outlier_filter.select_lags(outlier_filter.filter_series(rows.estimate_psi))
            else:
                rows.cache["lags"] = rows.data.get_lags(
                    outlier_filter.impute_missing(rows.estimate_psi[:1], rows.data.y)
                )
            rows.cache["scale_offsets"] = outlier_filter.compute_scale_offsets(rows.estimate_psi[:1])
        lags = [lag[rows.span] for lag in rows.cache["lags"]]
        eta = self.compute_transition(psi.T[:, :, None], lags, rows.data.covariates[:, rows.span])[0]
        offsets = rows.cache["scale_offsets"]
        return add_scale_offsets(eta, None if offsets is None else offsets[rows.span])

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        data = history.data
        order = data.order
        outlier_filter = OutlierFilter(self, data, history.log_scales)
        if history.is_guarded:
            filtered = outlier_filter.filter_series(history.estimate_psi)
            is_missing = outlier_filter.find_unconfirmed(filtered)[-1]
            values = np.where(is_missing, filtered.imputed, data.y)
        else:
            is_missing = data.is_missing.copy()
            values = outlier_filter.impute_missing(history.estimate_psi, data.y)
        is_missing[:order] = False
        # Recent outliers and missing values are simulated, which widens the intervals accordingly.
        start = end = len(values)
        observed_count = 0
        while is_missing[start - order : start].any() and observed_count < MAX_RUN_LENGTH + order:
            start -= 1
            observed_count += not data.is_missing[start]
        scale_offset = None if history.log_scales is None else history.log_scales[-1]
        lags = [values[start - k, None, None] for k in range(1, order + 1)]
        covariates = np.hstack([data.covariates[:, start - order :], future])
        transition: Callable[..., ConditionalParameters] = functools.partial(self.compute_transition, psi.T[:, :, None])
        switch_time = end + EXACT_CYCLE_COUNT * data.period if data.period else start
        for time, step_covariates in enumerate(covariates.T, start):
            used_lags = [lags[k - 1] for k in data.lag_orders]
            if time == switch_time:
                transition = self.build_forecast_transition(psi.T[:, :, None], used_lags, history)
            if time < end and not is_missing[time]:
                value = values[time, None, None]
            else:
                eta, trials = transition(used_lags, step_covariates)
                conditional = add_scale_offsets(eta, scale_offset), trials
                value = self.reflect_values(realize(*conditional))
            if time >= end:
                yield conditional, value
            lags = [value, *lags[:-1]]
