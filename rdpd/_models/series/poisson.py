"""Poisson autoregression, also known as INGARCH(1, 1)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.optimization import FitState
from rdpd._families.base import LinearPredictors
from rdpd._kernels.simd.recursions import LOG_OFFSET, CountMean, build_count_columns
from rdpd._models.blocks import build_linear_term
from rdpd._models.regression import Regression
from rdpd._models.series.count_fit import fit_counts
from rdpd._models.series.counts import CountData, CountFilter, SeriesPoisson, build_count_data, read_counts
from rdpd._models.series.covariates import extend_series, read_covariates, read_future_covariates
from rdpd._models.series.model import SeriesModel
from rdpd._models.series.outlier_filter import compute_robust_spread
from rdpd._models.series.recursive import (
    Recursion,
    RecursivePredictor,
    RecursiveStrategy,
    refine_initial_point,
    select_initial_point,
)
from rdpd._models.series.recursive_fit import optimize_recursion
from rdpd._models.series.timeline import check_length
from rdpd._models.series.user_model import Bounds, UserModel, UserParameters
from rdpd._models.series.user_recursion import USER_RECURSION_STRATEGY, UserCountPredictor
from rdpd._utils.arrays import Array, pad_columns
from rdpd._utils.exceptions import format_items
from rdpd._utils.execution import execution_context
from rdpd._utils.user_function import UserFunction, check_used
from rdpd._utils.validation import InputArray

NAMES = ("omega", "lag_count", "lag_mean")
MAX_LOG_FACTOR = 100.0  # of the covariates, as in the kernel
MIN_ROWS_PER_COVARIATE = 2


class PoissonAR(SeriesModel):
    """Poisson autoregression: y[t] has the mean m[t] = omega + lag_count * y[t - 1] + lag_mean * m[t - 1].

    Every estimate and draw has omega > 0, both coefficients at least 0, and their sum below 1. If the counts vary more
    than Poisson counts do, the mean is fitted by quasi-likelihood, and predictions are negative binomial.

    Parameters
    ----------
    y : array_like of shape (times,)
        The counts, equally spaced and in order.
    recursion : callable, optional
        Your own ``recursion(count, mean, a, b, ...)``, which gives the next mean from the last count and mean. It is
        written in NumPy and called with arrays.
    start, bounds : dict, optional
        For your own recursion, as in `Markov`.
    X : array_like or data frame of shape (times, columns), optional
        Covariates of the built-in recursion. The mean is then f[t] * m[t], where f[t] = exp(X[t] @ coefficients), and
        the recursion is fed y[t - 1] / f[t - 1]. `forecast` needs their future rows.
    missing : {"raise", "drop"}
        With ``"drop"``, a missing count has no term in the likelihood, and its mean replaces it in the recursion. A
        count with a missing covariate is treated as missing.

    References
    ----------
    Fokianos, Rahbek and Tjøstheim (2009). Poisson autoregression. Journal of the American Statistical Association 104,
    1430-1439.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> y = np.random.default_rng(0).poisson(10 + 5 * np.sin(np.arange(500) / 10))
    >>> y[100] = 200
    >>> np.flatnonzero(rdpd.PoissonAR(y).fit().outliers(1e-6))
    array([100])
    """

    def __init__(
        self,
        y: Any,
        recursion: Callable[..., Any] | None = None,
        start: Mapping[str, float] | None = None,
        *,
        bounds: Bounds | None = None,
        X: Any = None,
        missing: str = "raise",
    ) -> None:
        data = read_counts(y, missing)
        if recursion is None:
            if start is not None or bounds is not None:
                raise TypeError("start and bounds are for your own recursion; the built-in one needs neither.")
            super().__init__(
                *_build_predictor(data, read_covariates(X, y, data.series, missing)),
                RecursiveStrategy(_build_problem, _optimize_problem),
            )
            return
        if X is not None:
            raise TypeError("X is for the built-in recursion. Omit recursion, or omit X.")
        parameters = UserParameters(start, bounds, is_boxed=True)
        function = UserFunction(recursion, "recursion", 2, parameters.names)
        check_used(parameters.names, function)
        predictor = UserCountPredictor(SeriesPoisson(), parameters, function)
        UserModel(predictor, data, is_guarded=True).check_start("recursion")
        super().__init__(predictor, data, USER_RECURSION_STRATEGY)


@dataclass(frozen=True)
class CountRecursion(Recursion):
    count_filter: CountFilter | None
    centers: Array  # of the covariates

    omega_index = 0

    @property
    def varies(self) -> list[bool]:
        return [True]

    def with_filter(self, count_filter: CountFilter) -> Self:
        return replace(self, count_filter=count_filter)

    @property
    def dispersion(self) -> float:
        return self.count_filter.dispersion if self.count_filter else 0.0

    @cached_property
    def kernel_columns(self) -> Array:
        data = self.data
        max_shrinkage = data.compute_max_shrinkage(self.count_filter)
        columns = build_count_columns(data.y, max_shrinkage, self.dispersion, data.is_missing)
        return pad_columns(*columns, *(data.covariates - self.centers[:, None]))

    def compile(self) -> Any:
        is_guarded = self.count_filter is not None
        backcast = self.data.compute_backcast(is_guarded)
        weights = self.data.get_presample_weights(is_guarded)
        return CountMean(
            self.kernel_columns, backcast, self.omega_offset, self.shift, self.scale, self.dispersion, weights
        )

    def to_linear_predictors(self, psi: Array, means: Array, covariates: Array) -> LinearPredictors:
        if not len(covariates):
            return [np.log(means)]
        return [np.log(means) + _compute_log_factors(psi[:, len(NAMES) :], covariates, self.centers)]

    def compute_innovations(self, eta: LinearPredictors, means: Array, values: Array) -> Array:
        return values * (means * np.exp(-eta[0])) if len(self.centers) else values


@dataclass(frozen=True)
class CountPredictor(RecursivePredictor):
    """The covariates are centered in psi, where omega is therefore that at `centers`."""

    column_names: Sequence[str] | None  # of X
    centers: Array
    pilot_coefficients: Array  # from a robust regression on the covariates alone

    omega_index = 0
    future_argument = "X"
    independence_message = "The counts show no dependence on their past, so a constant mean fits them as well"

    def attach_covariates(self, data: CountData, covariates: Array) -> CountData:
        if not len(covariates):
            return data
        covariates = np.where(np.isnan(covariates), self.centers[:, None], covariates)
        pilot_factors = np.exp(_compute_log_factors(self.pilot_coefficients, covariates, self.centers))
        return replace(data, covariates=covariates, pilot_factors=pilot_factors)

    def append_values(self, data: CountData, y: Any, X: Any = None) -> CountData:
        series, covariates = extend_series(data, self.column_names, y, X)
        return self.attach_covariates(_mask_incomplete_times(series, covariates, data.missing), covariates)

    def read_future(self, data: CountData, step_count: int, X: Any) -> Array:
        return read_future_covariates(data, self.column_names, step_count, X)

    def to_user(self, psi: Array) -> Array:
        values = super().to_user(psi)
        if len(self.centers):
            values[..., 0] *= np.exp(-psi[..., len(NAMES) :] @ self.centers)
        return values


def _compute_log_factors(coefficients: Array, covariates: Array, centers: Array) -> Array:
    return (coefficients @ (covariates - centers[:, None])).clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR)


def _mask_incomplete_times(series: InputArray, covariates: Array, missing: str) -> CountData:
    """Return the data of `series`, in which a count is missing if one of its `covariates` is."""
    values = np.where(np.isnan(covariates).any(0), np.nan, series.values)
    return build_count_data(series._replace(values=values), missing)


def _build_predictor(data: CountData, X: InputArray) -> tuple[CountPredictor, CountData]:
    """Return the predictor of the built-in recursion, and `data` with the covariates `X`."""
    names = build_linear_term(X).names
    if reserved_names := [name for name in names if name in NAMES]:
        raise ValueError(f"A column of X is named {format_items(reserved_names)}, like a parameter. Rename it.")
    if np.isnan(X.values).any():
        data = _mask_incomplete_times(data.series, X.values.T, data.missing)
    centers, coefficients = _fit_pilot_regression(data, X) if names else np.empty((2, 0))
    predictor = CountPredictor(SeriesPoisson(), (*NAMES, *names), 0.0, X.columns, centers, coefficients)
    data = predictor.attach_covariates(data, X.values.T)
    return replace(predictor, omega_offset=LOG_OFFSET * data.level), data


@execution_context()
def _fit_pilot_regression(data: CountData, X: InputArray) -> tuple[Array, Array]:
    """Return the covariates' centers, and their coefficients in a robust Poisson regression without the recursion."""
    values = X.values[~data.is_missing]
    min_length = 8 + MIN_ROWS_PER_COVARIATE * values.shape[1]
    check_length(data.series.take(~data.is_missing), min_length, f"PoissonAR with {values.shape[1]} covariates")
    centers = np.median(values, 0)
    deviations = values - values.mean(0)
    # Each diagonal element is the fraction of a column's sd that a constant and the previous columns don't explain.
    factor = np.linalg.qr(deviations / (np.abs(deviations).max(0) + 1e-300), "r")
    is_aliased = (np.abs(factor.diagonal()) <= 1e-7 * np.linalg.norm(factor, axis=0)) | (np.ptp(values, 0) == 0)
    if is_aliased.any():
        raise ValueError(
            f"The {X.describe_column(int(is_aliased.argmax()))} is constant, or is a combination of a constant and the "
            "previous columns. omega already determines the level, so drop that column."
        )
    regression = Regression(values - centers, data.y[~data.is_missing], "poisson")
    state = regression.strategy.fit(regression.spec, regression.data, None, True).state
    return centers, state.problem.coordinates.to_user(state.point)[1:]


def _build_problem(spec: ModelSpec, data: CountData, alpha: float, safeguards: bool) -> Problem:
    predictor = spec.predictor
    screening_alpha = alpha if safeguards else 0.0
    spreads = [compute_robust_spread(column - center) for column, center in zip(data.covariates, predictor.centers)]
    recursion = CountRecursion(
        data,
        predictor.omega_offset,
        shift=np.append(np.zeros(len(NAMES)), predictor.pilot_coefficients),
        scale=1 / np.append(np.ones(len(NAMES)), spreads),
        count_filter=CountFilter() if screening_alpha else None,
        centers=predictor.centers,
    )
    likelihood = Likelihood(spec.family, alpha, recursion, data.y, frequencies=data.frequencies)
    problem = predictor.build_problem(likelihood, data.level if alpha else data.adjusted_counts.mean(), screening_alpha)
    return refine_initial_point(replace(problem, has_free_mean=True))


def _select_quasi_initial_point(problem: Problem) -> Array:
    likelihood = problem.likelihood
    recursion: Any = likelihood.predictor
    weights = likelihood.effective_counts
    level = max(weights @ likelihood.t, 1) / (weights @ recursion.data.pilot_factors)
    return select_initial_point(likelihood, level)


def _optimize_problem(problem: Problem) -> FitState:
    if problem.screening_alpha:
        return fit_counts(problem, optimize_recursion, _select_quasi_initial_point)
    return optimize_recursion(problem, problem.initial_point)
