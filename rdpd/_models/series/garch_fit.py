"""The default fit of GARCH: screen the returns under Student's t, and refit the inliers by its likelihood."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.optimization import FitState
from rdpd._estimation.refit import refit_until_converged
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd.recursions import LOG_OFFSET
from rdpd._models.series.recursive_fit import compute_weight_tolerance, optimize_recursion
from rdpd._models.series.variance import DF_INDEX, StudentInnovations
from rdpd._utils.arrays import Array

MAX_DF = 1000.0
MIN_DEFAULT_DF = 4.0  # a lower bound keeps spikes from passing as a heavy tail
MIN_STATED_DF = 2.2  # for family="t"
INITIAL_INVERSE_DF = 0.1
INVERSE_DF_UNIT = 0.25  # the change in 1 / df for a unit step in theta
MAX_INITIAL_SCORE = 4.5  # in sds of the divergence fit, within which a value enters the first refit
MIN_INITIAL_FRACTION = 0.7  # of the values
THRESHOLD = 5e-5  # the tail probability below which a value is rejected; it has full weight from 10 times that
# The filter's thresholds grow with 1 / df as the quantile of t at 3 normal sds does.
FILTER_SLOPE = 2.5
MAX_FILTER_SCALE = 1.5
MIN_TARGET = 1e-12  # in the kernel's units, for inliers that are all ties
TARGET_SD = 0.3  # of the log ratio of the long-run variance to the inliers' variance


def add_df_parameter(problem: Problem, min_df: float) -> Problem:
    """Return the normal `problem` with Student t innovations, whose 1 / df is a last parameter."""
    recursion: Any = problem.likelihood.predictor
    recursion = replace(
        recursion,
        shift=np.append(recursion.shift, INITIAL_INVERSE_DF),
        scale=np.append(recursion.scale, INVERSE_DF_UNIT),
    )
    coordinates = problem.coordinates
    lower, upper = (1 / np.array([MAX_DF, min_df]) - INITIAL_INVERSE_DF) / INVERSE_DF_UNIT
    return replace(
        problem,
        likelihood=replace(problem.likelihood, family=StudentInnovations(), predictor=recursion),
        coordinates=replace(
            coordinates,
            names=(*coordinates.names, "df"),
            shift=np.append(coordinates.shift, INITIAL_INVERSE_DF),
            matrix=np.diag(np.append(coordinates.matrix.diagonal(), INVERSE_DF_UNIT)),
            transforms=(*coordinates.transforms, Transform.RECIPROCAL),
        ),
        initial_point=np.append(problem.initial_point, 0),
        lower=np.append(problem.lower, lower),
        upper=np.append(problem.upper, upper),
        constrained_indices=(*problem.constrained_indices, DF_INDEX),
    )


def optimize_garch(problem: Problem) -> FitState:
    """Return the default fit if `problem` is to be screened, and otherwise the optimum for all its rows."""
    if not problem.screening_alpha:
        return optimize_recursion(problem, problem.initial_point)
    has_df = len(problem.initial_point) > DF_INDEX
    screened = _exclude_remote_values(problem)
    if not has_df:
        screened = add_df_parameter(screened, MIN_DEFAULT_DF)
    state = refit_until_converged(
        _refit_inliers(screened, screened.initial_point),
        refit=_refit_inliers,
        tolerance=compute_weight_tolerance(problem),
        min_threshold=THRESHOLD,
    )
    return state if has_df else _fix_df(state, problem)


def _exclude_remote_values(problem: Problem) -> Problem:
    """Return the ordinary likelihood of the values near the divergence fit at the initial point.

    Starting from these, each refit readmits only the tail that the inliers support, so spikes can't mask each other.
    """
    likelihood = problem.likelihood
    eta = likelihood.compute_linear_predictors(problem.initial_point)
    is_inlier = np.abs(likelihood.t - eta[0]) < MAX_INITIAL_SCORE * np.exp(eta[1])
    if np.average(is_inlier, weights=likelihood.frequencies) < MIN_INITIAL_FRACTION:
        # The divergence has collapsed onto tied values, so the series' own spread replaces its variance.
        is_inlier = np.abs(likelihood.t) < MAX_INITIAL_SCORE
        problem = replace(problem, initial_point=np.zeros(len(problem.initial_point)))
    return replace(problem, likelihood=replace(likelihood, alpha=0.0, inlier_weights=is_inlier.astype(float)))


def _get_inverse_df(point: Array) -> float:
    return INITIAL_INVERSE_DF + INVERSE_DF_UNIT * float(point[DF_INDEX])


def _refit_inliers(problem: Problem, point: Array, ridge: Array | None = None) -> FitState:
    """Return the optimum nearest `point`, with the filter for the df at `point`."""
    recursion: Any = problem.likelihood.predictor
    recursion = replace(recursion, filter_scale=min(1 + FILTER_SLOPE * _get_inverse_df(point), MAX_FILTER_SCALE))
    return _optimize_with_target(replace(problem, likelihood=replace(problem.likelihood, predictor=recursion)), point)


def _fix_df(state: FitState, normal_problem: Problem) -> FitState:
    """Return `state` in the parameters of `normal_problem`, with df as a constant."""
    likelihood = state.problem.likelihood
    recursion: Any = likelihood.predictor
    recursion = replace(
        recursion,
        shift=recursion.shift[:DF_INDEX],
        scale=recursion.scale[:DF_INDEX],
        inverse_df=_get_inverse_df(state.point),
    )
    likelihood = replace(likelihood, predictor=recursion)
    expectations = state.expectations
    free = np.s_[:DF_INDEX, :DF_INDEX]
    assert state.screening_rule
    return FitState(
        replace(normal_problem, likelihood=likelihood),
        state.point[:DF_INDEX],
        expectations._replace(
            density_weights=likelihood.weights,
            sensitivity=expectations.sensitivity[free].copy(),
            variability=expectations.variability[free].copy(),
            ridge=None if expectations.ridge is None else expectations.ridge[free].copy(),
        ),
        screening_rule=replace(state.screening_rule, point=state.point[:DF_INDEX]),
        warnings=state.warnings,
    )


def _optimize_with_target(problem: Problem, point: Array) -> FitState:
    """Return the optimum under a penalty that keeps the long-run variance near the inliers' variance.

    On real returns the t likelihood alone tends to a persistence of 1, where the long-run variance is arbitrary. The
    penalty is negligible where the data determine that variance.
    """
    likelihood = problem.likelihood
    recursion: Any = likelihood.predictor
    weights = likelihood.counts[: likelihood.row_count] * likelihood.inlier_weights  # ties keep their full weight
    deviations = np.where(weights > 0, likelihood.t - (recursion.shift + recursion.scale * point)[0], 0)
    log_target = math.log(max(weights @ deviations**2 / weights.sum(), MIN_TARGET))
    return optimize_recursion(problem, point, functools.partial(_compute_level_residual, recursion, log_target))


def _compute_level_residual(recursion: Any, log_target: float, point: Array) -> tuple[float, Array]:
    """Return log(omega / (1 - a - b)) - `log_target` in units of TARGET_SD, and its gradient."""
    indices = [recursion.omega_index, recursion.omega_index + 2]
    sums = np.exp(recursion.shift + recursion.scale * point)[indices]
    omega_and_gap = sums - [recursion.omega_offset, LOG_OFFSET]
    signs = np.array([1, -1]) / TARGET_SD
    gradient = np.zeros(len(point))
    gradient[indices] = signs * recursion.scale[indices] * sums / omega_and_gap
    return float(signs @ np.log(omega_and_gap)) - log_target / TARGET_SD, gradient
