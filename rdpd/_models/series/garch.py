"""GARCH(1, 1) with a constant mean."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE
from rdpd._families.base import LinearPredictors
from rdpd._families.location_scale import Normal, StudentT
from rdpd._families.registry import find_family
from rdpd._kernels.simd.recursions import LOG_OFFSET
from rdpd._models.series.diagnostics import describe_series_fit
from rdpd._models.series.garch_fit import MIN_STATED_DF, add_df_parameter, optimize_garch
from rdpd._models.series.model import SERIES_POSTESTIMATION, SeriesModel
from rdpd._models.series.outlier_filter import compute_robust_spread
from rdpd._models.series.recursive import RecursivePredictor, RecursiveStrategy, refine_initial_point
from rdpd._models.series.timeline import check_length, check_not_constant, join_series, read_series
from rdpd._models.series.variance import NormalInnovations, ReturnData, StudentInnovations, VarianceRecursion
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning

MIN_LENGTH = 10
NAMES = ("loc", "omega", "arch", "garch")


class GARCH(SeriesModel):
    """GARCH(1, 1): y[t] has mean loc and variance h[t] = omega + arch * (y[t-1] - loc)^2 + garch * h[t-1].

    Every estimate and draw has omega > 0, arch >= 0, garch >= 0 and arch + garch < 1. Forecasts also have the column
    ``volatility``, the square root of the expected variance.

    Parameters
    ----------
    y : array_like of shape (times,)
        The series, such as returns, in order and in any units.
    family : {"norm", "t"}
        The distribution of the innovations, which have variance 1. With ``"norm"``, the safeguards still allow for
        heavy tails, by fitting Student's t. ``"t"`` adds its degrees of freedom as the parameter ``df``.
    missing : {"raise", "drop"}
        With ``"drop"``, a missing value has no term in the likelihood, and h[t] replaces its square in the recursion.

    References
    ----------
    Bollerslev (1986). Generalized autoregressive conditional heteroskedasticity. Journal of Econometrics 31, 307-327.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> y = np.random.default_rng(0).standard_normal(1000) * np.tile(np.repeat([1, 3], 50), 10)
    >>> list(rdpd.GARCH(y).fit().forecast(5))
    ['mean', 'lower', 'upper', 'volatility']
    """

    def __init__(self, y: Any, family: Any = "norm", *, missing: str = "raise") -> None:
        family = find_family(family)
        if family.name not in (Normal.name, StudentT.name):
            raise ValueError(f"family must be 'norm' or 't' for GARCH; got {family.name!r}.")
        data = _read_returns(y, missing)
        omega_offset = LOG_OFFSET * data.unit**2
        if family.name == Normal.name:
            predictor = GarchPredictor(NormalInnovations(), NAMES, omega_offset)
        else:
            predictor = GarchPredictor(StudentInnovations(), (*NAMES, "df"), omega_offset)
        postestimation = replace(SERIES_POSTESTIMATION, describe_fit=_describe_fit)
        super().__init__(predictor, data, RecursiveStrategy(_build_problem, optimize_garch), postestimation)


def _describe_fit(fitted: FittedModel) -> list[str]:
    """Return the lines of any series, and the fitted df if that is not among the parameters."""
    recursion: Any = fitted.state.problem.likelihood.predictor
    lines = describe_series_fit(fitted)
    if recursion.inverse_df:
        lines.append(f"Innovations: Student's t with {1 / recursion.inverse_df:.4g} degrees of freedom")
    return lines


@np.errstate(all="ignore")
def _read_returns(y: Any, missing: str) -> ReturnData:
    series = read_series(y, "y", missing=missing, has_missing_option=True)
    is_observed = ~np.isnan(series.values)
    observed = series if is_observed.all() else series.take(is_observed)
    check_length(observed, MIN_LENGTH, "GARCH")
    check_not_constant(observed)
    center = float(np.median(observed.values))
    unit = compute_robust_spread(observed.values - center)
    t = np.where(is_observed, (series.values - center) / unit, 0).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
    if 2 * np.count_nonzero(t) < MIN_LENGTH:
        raise ValueError(
            f"All but {np.count_nonzero(t)} of the values of y are ties, equal to {center:g}, which leaves too few to "
            "estimate a variance. Use a longer interval between values."
        )
    if not 1e-140 < unit < 1e140:
        raise ValueError(f"The spread of y is {unit:g}, whose square is out of range. Rescale it.")
    return ReturnData(series, covariates=np.empty((0, len(t))), missing=missing, t=t, center=center, unit=unit)


@dataclass(frozen=True)
class GarchPredictor(RecursivePredictor):
    omega_index = 1
    independence_message = "The series shows no clustering of its volatility, so a constant variance fits it as well"

    def append_values(self, data: ReturnData, y: Any) -> ReturnData:
        return _read_returns(join_series(data.series, y), data.missing)

    def get_psi_map(self, data: ReturnData) -> tuple[Array, Array]:
        origin, units = super().get_psi_map(data)
        origin[:2] = data.center, 2 * math.log(data.unit)
        units[0] = data.unit
        return origin, units

    def get_mean_unit(self, data: ReturnData) -> float:
        return data.unit**2

    def compute_noiseless_values(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return eta[0] + np.sqrt(_compute_variances(eta))

    def compute_moments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, float]:
        return super().compute_moments(eta, trials) | {"volatility": math.sqrt(_compute_variances(eta).mean())}


def _compute_variances(eta: LinearPredictors) -> Array:
    return np.exp(2 * eta[1]) / (1 - 2 * eta[2] if len(eta) > 2 else 1)


def _build_problem(spec: ModelSpec, data: ReturnData, alpha: float, safeguards: bool) -> Problem:
    squares = data.t[~data.is_missing] ** 2
    if not alpha and squares.max() > 1e100:
        raise ValueError("y has values over 1e50 times its spread, too extreme for alpha=0. Use alpha > 0.")
    screening_alpha = alpha if safeguards else 0.0
    weights, warnings = _downweight_ties(data, alpha) if screening_alpha else (None, ())
    predictor = replace(spec.predictor, names=NAMES)
    recursion = VarianceRecursion(
        data,
        predictor.omega_offset / data.unit**2,
        shift=np.zeros(len(NAMES)),
        scale=np.ones(len(NAMES)),
        filter_scale=1.0 if screening_alpha else np.inf,
    )
    likelihood = Likelihood(
        NormalInnovations(), alpha, recursion, data.t, frequencies=data.frequencies, prescreening_weights=weights
    )
    level = float((squares[squares < 25] if alpha else squares).mean())
    problem = predictor.build_problem(likelihood, level, screening_alpha)
    problem = replace(problem, log_unit=math.log(data.unit), warnings=warnings)
    if "df" in spec.predictor.names:
        problem = add_df_parameter(problem, MIN_STATED_DF)
    return refine_initial_point(problem)


def _downweight_ties(data: ReturnData, alpha: float) -> tuple[Array | None, tuple[DataWarning, ...]]:
    """Return weights that limit the fraction of ties, such as days without trade, and a warning; or else neither.

    Above a fraction alpha / (1 + alpha)^1.5 of ties, a variance collapses.
    """
    observed_count = int(np.count_nonzero(~data.is_missing))
    tie_count = observed_count - int(np.count_nonzero(data.t))
    max_fraction = max(0.5 * alpha / (1 + alpha) ** 1.5, 0.1)
    if tie_count <= max_fraction * observed_count + 1 or tie_count < _compute_max_rounding_ties(data, alpha):
        return None, ()
    warning = DataWarning(
        f"{tie_count} of {observed_count} values are ties, all equal to {data.center:g}. They are weighted down to "
        f"{max_fraction:.0%} of the data, so that the variance can't collapse onto them. A longer interval between "
        "values avoids this."
    )
    tie_weight = max_fraction / (1 - max_fraction) * (observed_count - tie_count) / tie_count
    return np.where(data.t == 0, tie_weight, 1), (warning,)


def _compute_max_rounding_ties(data: ReturnData, alpha: float) -> float:
    """Return how many ties rounding explains, by a normal curve through the two nearest values on each side."""
    t = data.t[~data.is_missing]
    magnitudes = np.abs(t[t != 0])
    multiples = np.rint(magnitudes / magnitudes.min())
    first_count, second_count = (np.count_nonzero(multiples == k) / 2 for k in (1, 2))
    # In simulations, a larger fraction leaves no optimum between the data's variance and a collapse.
    return min(1.5 * first_count * (first_count / (second_count + 1)) ** (1 / 3), (0.5 - 0.1 * alpha) * len(t))
