"""Autoregression: a regression on the series' own lags."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.terms import TermPredictor
from rdpd._design.dense import MAX_COLUMNS
from rdpd._estimation.optimization import FitState
from rdpd._families.registry import find_family
from rdpd._models.blocks import build_linear_term
from rdpd._models.regression import Regression
from rdpd._models.series.autoregression_fit import build_autoregression_problem, fit_autoregression
from rdpd._models.series.covariates import extend_series, read_covariates, read_future_covariates
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._models.series.lagged import LaggedPredictor
from rdpd._models.series.model import SeriesModel
from rdpd._models.series.outlier_filter import TAPER_LIMITS, OutlierFilter
from rdpd._models.series.predictor import ConditionalParameters
from rdpd._models.series.robust_scores import compute_robust_spread
from rdpd._models.series.seasonality import compute_level_shifts, find_period, score_against_pattern
from rdpd._models.series.timeline import (
    check_complete_rows,
    check_length,
    read_series,
)
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._strategy import FitStrategy
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.validation import InputArray

GROWTH_MARGIN = 2.0  # divided by the number of rows: about the error of an estimated root at or beyond 1
MIN_SHIFT_LENGTH = 4  # a shorter run of values at a new level, such as a public holiday, is not extrapolated
ALIASED_LAG_TOLERANCE = 1e-6  # a smaller change in a lag's coefficient per unit of theta is rounding error


class AR(SeriesModel):
    """Autoregression: y[t] = Intercept + lag1 * y[t - 1] + ... + X[t] @ coefficients + scale * error[t].

    The likelihood is conditional on the values before the first that has all its lags,
    so the series need not be stationary.

    Parameters
    ----------
    y : array_like of shape (times,)
        The series, equally spaced and in order.
    order : int or list of int
        The number of lags, or the lags themselves, such as ``[1, 12, 13]``.
    family : str or scipy.stats distribution
        The errors' distribution: any location-scale family, such as ``"norm"``, ``"t"`` or ``"laplace"``.
    X : array_like or data frame of shape (times, columns), optional
        Covariates. `forecast` then needs their future rows.
    intercept : bool
        Whether to add one.
    fixed : dict, optional
        Known parameters of the family, such as ``{"scale": 1}``.
    missing : {"raise", "drop"}
        ``"drop"`` leaves out each row with a missing value, lag or covariate. A time that a regular index omits is a
        missing value.

    References
    ----------
    Maronna, Martin, Yohai and Salibián-Barrera (2019). Robust Statistics: Theory and Methods, chapter 8. Wiley.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> from scipy import signal
    >>> y = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).standard_normal(2000))
    >>> y[::50] += 30
    >>> rdpd.AR(y).fit().params[1:].round(1)
    array([0.7, 1. ])
    """

    def __init__(
        self,
        y: Any,
        order: int | Sequence[int] = 1,
        family: Any = "norm",
        *,
        X: Any = None,
        intercept: bool = True,
        fixed: Mapping[str, float] | None = None,
        missing: str = "raise",
    ) -> None:
        lag_orders = _read_lag_orders(order)
        family = find_family(family)
        is_bounded = family.is_logarithmic or family.has_parameter_dependent_support or family.name == "lognorm"
        if is_bounded or not family.is_equivariant:
            raise ValueError(
                f"family must be a location-scale family on the real line, such as 'norm' or 't'; got {family.name!r}. "
                "Use PoissonAR for counts; for positive data, take logs or use Markov."
            )
        series = read_series(y, "y", missing=missing, has_missing_option=True)
        X = read_covariates(X, y, series, missing)
        max_lag = lag_orders[-1]
        check_length(series, max_lag + len(lag_orders) + X.values.shape[1] + bool(intercept) + 1, f"order {order}")
        if len(lag_orders) >= MAX_COLUMNS:
            raise ValueError(f"order must be below {MAX_COLUMNS:,} lags; got {len(lag_orders):,}. Use fewer lags.")
        names = [*(f"lag{k}" for k in lag_orders), *build_linear_term(X).names]
        if len(set(names)) < len(names):
            raise ValueError(
                f"A column of X is named like one of the lags, 'lag{lag_orders[0]}' to 'lag{max_lag}'. Rename it."
            )
        regress = functools.partial(Regression, family=family, intercept=intercept, fixed=copy.copy(fixed))
        build_regression = functools.partial(_build_regression, regress, names)
        data = _build_data(series, X.values[max_lag:].T, tuple(lag_orders), missing)
        check_complete_rows(data.frequencies, len(names) + bool(intercept) + 1, "y", f"order {order}")
        data = replace(data, regression=build_regression(data, data.get_lags(data.y)))
        predictor = ARPredictor(data.regression.family, data.regression.spec.predictor, X.columns, build_regression)
        super().__init__(predictor, data, FitStrategy(build_autoregression_problem, fit_autoregression))


def _build_data(series: InputArray, covariates: Array, lag_orders: tuple[int, ...], missing: str) -> SeriesData:
    """Return the data, without its regression. Each missing one of `covariates` gets its column's median."""
    is_missing = np.isnan(covariates)
    covariates = covariates.copy()
    for column, mask in zip(covariates, is_missing):
        if mask.any():
            column[mask] = 0 if mask.all() else np.median(column[~mask])
    return SeriesData(
        series,
        lag_orders[-1],
        covariates,
        missing=missing,
        lag_subset=lag_orders,
        period=find_period(series.values, lag_orders),
        is_covariate_missing=is_missing if is_missing.any() else None,
    )


def _read_lag_orders(order: Any) -> Sequence[int]:
    """Return the ascending lags that a user's `order` specifies."""
    values = list(order) if np.iterable(order) else [order]
    is_valid = [isinstance(value, int | np.integer) and not isinstance(value, bool) and value > 0 for value in values]
    if not (values and all(is_valid)):
        raise ValueError(
            f"order must be a positive integer, or a list of them such as [1, 12, 13]; got {order!r}. For no lags, "
            "use IID or Regression."
        )
    if len(set(values)) < len(values):
        raise ValueError(f"order must not repeat a lag; got {order!r}. Remove the duplicates.")
    return sorted(map(int, values)) if np.iterable(order) else range(1, int(order) + 1)


def _build_regression(
    regress: Callable[..., Regression], names: Sequence[str], data: SeriesData, lags: Sequence[Array]
) -> Regression:
    """Return the regression of the values of `data` on `lags` and the covariates, which have `names`."""
    return regress(dict(zip(names, [*lags, *data.covariates])), data.y[data.order :], weights=data.frequencies)


@dataclass(frozen=True)
class ARPredictor(LaggedPredictor):
    regression: TermPredictor  # which lays out the parameters
    column_names: Sequence[str] | None  # of X
    build_regression: Callable[[SeriesData, Sequence[Array]], Regression]

    future_argument = "X"

    def compute_transition(self, psi: Array, lags: Sequence[Array], covariates: Array) -> ConditionalParameters:
        location_block, *scalar_blocks = self.regression.blocks
        columns = [1.0, *lags, *covariates] if location_block.has_intercept else [*lags, *covariates]
        eta: dict[int, Any] = {**self.regression.fixed, 0: sum(value * column for value, column in zip(psi, columns))}
        eta |= {each.parameter.predictor_index: psi[each.span.start] / each.parameter.sign for each in scalar_blocks}
        return [eta[index] for index in range(len(eta))], None

    def get_scale_drift(self, state: FitState) -> Array | None:
        return state.problem.likelihood.log_units

    def _get_lag_span(self, data: SeriesData) -> slice:
        start = int(self.regression.blocks[0].has_intercept)
        return slice(start, start + len(data.lag_orders))

    def get_covariate_coefficients(self, psi: Array, data: SeriesData) -> Array:
        """Return the coefficients of X in the vector `psi`."""
        return psi[self._get_lag_span(data).stop :][: len(data.covariates)]

    def compute_max_root(self, psi: Array, data: SeriesData) -> float:
        """Return the largest modulus of a characteristic root at the vector `psi`; above 1, the series is explosive."""
        coefficients = _expand_coefficients(psi[self._get_lag_span(data)], np.array(data.lag_orders))
        return float(np.abs(np.roots(np.append(1, -coefficients))).max())

    def select_forecast_psi(self, fitted: FittedModel) -> Array:
        """Return the draws, set to the estimate along each aliased direction that changes a lag's coefficient.

        The data don't constrain those directions, and the recursion would multiply their arbitrary values.
        """
        psi = fitted.prediction_psi
        if not (fitted.samples and fitted.state.problem.aliased_count):
            return psi
        directions: Any = fitted.state.expectations.find_undetermined_directions(True)
        matrix = fitted.coordinates.matrix
        _, singular_values, rotation = np.linalg.svd((matrix @ directions)[self._get_lag_span(fitted.data)])
        directions = directions @ rotation[: np.count_nonzero(singular_values > ALIASED_LAG_TOLERANCE)].T
        theta = fitted.samples.theta[select_stratified_indices(len(fitted.samples.theta), len(psi))]
        return fitted.coordinates.to_psi(theta - (theta - fitted.state.point) @ directions @ directions.T)

    def compute_variance_ratios(self, psi: Array, data: SeriesData) -> Array:
        """Propagate the covariance of the imputed lags' errors through the rows, in units of the errors' variance."""
        coefficients = _expand_coefficients(psi[0, self._get_lag_span(data)], np.array(data.lag_orders))
        scale = np.exp(self.compute_transition(psi[0], [], data.covariates[:0])[0][1])
        ratios = np.ones(data.row_count)
        if data.is_covariate_missing is not None:
            effects = self.get_covariate_coefficients(psi[0], data)[:, None] * data.covariates / scale
            ratios += effects.var(1) @ data.is_covariate_missing
        spread = compute_robust_spread(data.y - np.median(data.y))
        covariance = np.diag(data.is_missing[data.order - 1 :: -1] * (spread / scale) ** 2)
        missing_counts = np.append(0, data.is_missing.cumsum())
        for row in np.flatnonzero(missing_counts[data.order + 1 :] > missing_counts[: data.row_count]).tolist():
            products = covariance @ coefficients
            ratios[row] += coefficients @ products
            covariance[1:, 1:] = covariance[:-1, :-1]
            is_missing = data.is_missing[row + data.order]
            covariance[0] = covariance[:, 0] = np.append(ratios[row], products[:-1]) if is_missing else 0
        return ratios

    def _compute_recent_shift(self, history: TimeWindow) -> Array:
        """Return the size of a level shift in the last seasonal cycle at each time from its start, and otherwise 0.

        A shift counts only if the fit doesn't explain most of those values.
        """
        data = history.data
        no_shift = np.zeros(len(data.y))
        if not (data.period and history.is_guarded):
            return no_shift
        smoothed, scores = score_against_pattern(data.series.values, data.period)
        cleaned = np.where((scores > TAPER_LIMITS[1]) | data.is_missing, smoothed, data.y)
        shifts = compute_level_shifts(cleaned, data.period)
        run_length = np.argmax(np.sign(shifts[::-1]) != np.sign(shifts[-1]))
        if not (shifts[-1] and MIN_SHIFT_LENGTH <= run_length <= data.period):
            return no_shift
        scores = OutlierFilter(self, data, history.log_scales).filter_series(history.estimate_psi).scores
        if np.median(scores[-run_length:]) <= TAPER_LIMITS[1]:
            return no_shift
        return np.append(no_shift[run_length:], np.full(run_length, np.median(shifts[-run_length:])))

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        """Simulate the series without any recent level shift, which the lags would span, and then add that shift."""
        shifts = self._compute_recent_shift(history)
        if shift := shifts[-1]:
            series = history.data.series._replace(values=history.data.series.values - shifts)
            history = replace(history, data=replace(history.data, series=series))
        for ((location, *others), trials), values in super().simulate_paths(psi, history, future, realize):
            yield ([location + shift, *others], trials), values + shift

    def build_forecast_transition(
        self, psi: Array, last_lags: Sequence[Array], history: TimeWindow
    ) -> Callable[[Sequence[Array], Array], ConditionalParameters]:
        """Limit each draw's growth to about the estimate's, since a few explosive draws would dominate a long forecast.

        An offset leaves the first step unchanged.
        """
        span = self._get_lag_span(history.data)
        lag_orders = np.array(history.data.lag_orders)
        max_root = max(1, self.compute_max_root(history.estimate_psi[0], history.data) + GROWTH_MARGIN / len(history))
        limited_psi = psi.copy()
        limited_psi[span, :, 0] = _limit_roots(_expand_coefficients(psi[span, :, 0], lag_orders), max_root)[
            lag_orders - 1
        ]
        offset = sum(excess * lag for excess, lag in zip((psi - limited_psi)[span], last_lags))

        def compute_limited_transition(lags: Sequence[Array], covariates: Array) -> ConditionalParameters:
            location, *others = self.compute_transition(limited_psi, lags, covariates)[0]
            return [location + offset, *others], None

        return compute_limited_transition

    def read_future(self, data: SeriesData, step_count: int, X: Any) -> Array:
        return read_future_covariates(data, self.column_names, step_count, X)

    def append_values(self, data: SeriesData, y: Any, X: Any = None) -> SeriesData:
        series, covariates = extend_series(data, self.column_names, y, X)
        extended = _build_data(series, covariates, tuple(data.lag_orders), data.missing)
        return replace(extended, regression=self.build_regression(extended, extended.get_lags(extended.y)))


def _expand_coefficients(coefficients: Array, lag_orders: Array) -> Array:
    """Return `coefficients`, whose first axis is for `lag_orders`, with a 0 for each omitted lag."""
    expanded = np.zeros((lag_orders[-1], *coefficients.shape[1:]))
    expanded[lag_orders - 1] = coefficients
    return expanded


def _is_stationary(coefficients: Array) -> Array:
    """Return, for each column of lag `coefficients`, whether every partial autocorrelation lies between -1 and 1."""
    is_inside = np.ones(coefficients.shape[1], bool)
    while len(coefficients):
        last = coefficients[-1]
        is_inside &= np.abs(last) < 1
        coefficients = (coefficients[:-1] + last * coefficients[:-1][::-1]) / (1 - last**2)
    return is_inside


def _limit_roots(coefficients: Array, max_root: float) -> Array:
    """Return each column of lag `coefficients` with its roots scaled, by bisection, so that none exceeds `max_root`."""
    powers = np.arange(1, len(coefficients) + 1)[:, None]
    limited = coefficients.copy()
    is_explosive = ~_is_stationary(coefficients / max_root**powers)
    if is_explosive.any():
        factors = np.zeros(is_explosive.sum())
        for step in 0.5 ** np.arange(1, 25):
            factors += step * _is_stationary(coefficients[:, is_explosive] * ((factors + step) / max_root) ** powers)
        limited[:, is_explosive] *= factors**powers
    return limited
