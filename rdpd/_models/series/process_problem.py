"""The problem of a built-in diffusion, and its fit."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor, PredictorBlock
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE
from rdpd._estimation.linear_problem import build_linear_problem
from rdpd._estimation.optimization import FitState
from rdpd._families.base import LinearPredictors
from rdpd._kernels.callback_predictor import CallbackPredictor
from rdpd._kernels.marginals import Transform
from rdpd._models.regression import Regression
from rdpd._models.series.coordinates import AnalyticCoordinates
from rdpd._models.series.diffusion_data import DiffusionData
from rdpd._models.series.diffusion_predictor import collapse_steps
from rdpd._models.series.outlier_filter import OutlierFilter
from rdpd._models.series.processes import MIN_REVERSION, ProcessPredictor
from rdpd._models.series.skewed_steps import SkewedStepFamily, fit_skewed_steps
from rdpd._strategy import FitStrategy, optimize_problem
from rdpd._utils.arrays import Array, pad_columns
from rdpd._utils.exceptions import DataWarning

MAX_LOG_SCALE_RATIO = 50.0  # of a row's sd to the median, in the divergence of unstandardized steps
DIFFERENCE_STEP = 1e-6  # in theta


def build_process_strategy(process: ProcessPredictor, data: DiffusionData) -> FitStrategy:
    return FitStrategy(_build_problem, functools.partial(_optimize_problem, process, data))


def _build_problem(spec: ModelSpec, data: DiffusionData, alpha: float, safeguards: bool) -> Problem:
    problem = _initialize_problem(spec.predictor, data, alpha, safeguards)
    problem = _attach_likelihood(spec.predictor, data, problem, is_standardized=safeguards or not alpha)
    return OutlierFilter(spec.predictor, data).apply_safeguard(problem) if problem.screening_alpha else problem


def _initialize_problem(process: ProcessPredictor, data: DiffusionData, alpha: float, safeguards: bool) -> Problem:
    """Return the problem of the regression of the observed steps, each divided by a first estimate of its sd."""
    observed = data.drop_missing()[0]
    psi = process.propose_psi(observed)
    x = observed.y[:-1]
    dt = collapse_steps(observed.steps)
    scales = process.compute_noise_scales(psi, x, dt)
    factors = np.broadcast_to(process.compute_effective_steps(psi, dt) / scales, len(x))
    # The speed comes last, so that after whitening it depends on one element of theta and can be bounded.
    columns = [(column * factors).clip(-1e300, 1e300) for column in process.build_drift_columns(x)[::-1]]
    X = dict(zip(["level", "speed"] if process.reversion else ["drift"], columns))
    steps = (np.diff(process.transform_values(observed.y)) / scales).clip(-1e300, 1e300)
    regression = Regression(X, steps, intercept=False)
    problem = build_linear_problem(regression.spec, regression.data, alpha, safeguards)
    problem = replace(problem, least_squares_initial_point=None)
    if data.frequencies is not None or not process.has_linear_mean(dt):
        problem = replace(problem, pilot_indices=None)
    if process.reversion:
        return _constrain_reversion(problem, process)
    shift, matrix = problem.coordinates.shift, problem.coordinates.matrix
    transforms = [Transform.IDENTITY, Transform.EXP]
    coordinates = AnalyticCoordinates(
        ["drift", "volatility"], shift, matrix, transforms, joint_transform=process.to_parameters
    )
    return replace(problem, coordinates=coordinates)


def _constrain_reversion(problem: Problem, process: ProcessPredictor) -> Problem:
    """Return a regression's `problem` with the coordinates and bounds of a speed and a level."""
    shift = problem.coordinates.shift
    matrix = problem.coordinates.matrix
    point = problem.initial_point
    lower = problem.lower.copy()
    upper = problem.upper.copy()
    if process.is_positive:
        # Two bounds must each lie along an axis, so the whitening is undone.
        matrix = np.diag(np.hypot.reduce(np.abs(matrix), 1))
        point = problem.coordinates.matrix @ point / matrix.diagonal()
        lower[0] = 1e-6 - shift[0] / matrix[0, 0]
    lower[1], upper[1] = (np.array([MIN_REVERSION, process.max_reversion]) - shift[1]) / matrix[1, 1]
    transforms = [Transform.IDENTITY, Transform.IDENTITY, Transform.EXP]
    order = [1, 0, 2]
    coordinates = AnalyticCoordinates(
        ["speed", "level", "volatility"], shift[order], matrix[order], transforms, joint_transform=process.to_parameters
    )
    point = point.clip(lower, upper)
    return replace(
        problem, coordinates=coordinates, initial_point=point, lower=lower, upper=upper, constrained_indices=(0, 1)
    )


@dataclass(frozen=True)
class StandardizedSteps:
    """The kernel predictor of steps of any lengths: their means less `baselines` and their log sds, in `units`."""

    process: ProcessPredictor
    coordinates: Any
    x: Array
    dt: Array
    baselines: Array | float
    units: Array

    varies = (True, True)

    def standardize_values(self, values: Array) -> Array:
        return ((values - self.baselines) / self.units).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)

    def compute_eta(self, theta: Array) -> LinearPredictors:
        psi = self.coordinates.to_psi(theta).T[:, :, None]
        means, log_sds = self.process.compute_mean_and_log_sd(psi, self.x, self.dt)
        return [self.standardize_values(means), log_sds - np.log(self.units)]

    def compile(self) -> Any:
        return CallbackPredictor(self.compute_eta, len(self.coordinates.shift), self.varies, len(self.x))


def _attach_likelihood(
    process: ProcessPredictor, data: DiffusionData, problem: Problem, is_standardized: bool = True
) -> Problem:
    """Return `problem` with the likelihood of every row, in units from its initial point.

    Unless `is_standardized`, all rows have the same unit, so that the divergence gives more weight to those with less
    noise.
    """
    coordinates = problem.coordinates
    point = problem.initial_point
    psi = coordinates.to_psi(point)
    x = data.get_lags(data.y)[0]
    dt = collapse_steps(data.covariates[0])
    means, log_sds = process.compute_mean_and_log_sd(psi, x, dt)
    log_ratios: Any = 0.0
    if not is_standardized and np.ptp(log_sds):
        log_ratios = (log_sds - np.median(log_sds)).clip(-MAX_LOG_SCALE_RATIO, MAX_LOG_SCALE_RATIO)
    log_units = log_sds - point[-1] - log_ratios
    is_skewed = isinstance(process.likelihood_family, SkewedStepFamily)
    steps = StandardizedSteps(process, coordinates, x, dt, 0.0 if is_skewed else means, np.exp(log_units))
    predictor: Any = steps
    if process.has_linear_mean(dt):
        predictor = _linearize_steps(steps, point, means, log_ratios)
    t = steps.standardize_values(process.transform_values(data.y[1:]))
    likelihood = Likelihood(process.likelihood_family, problem.likelihood.alpha, predictor, t, None, data.frequencies)
    log_unit = float(np.mean(log_units + process.compute_log_jacobians(data.y[1:])))
    problem = replace(problem, likelihood=likelihood, log_unit=log_unit)
    if is_skewed and predictor is not steps:
        problem = replace(problem, coordinates=_absorb_scale_gradient(steps, point, log_sds))
    return problem


def _linearize_steps(steps: StandardizedSteps, point: Array, means: Array, log_ratios: Any) -> LinearKernelPredictor:
    """Return the predictor of `steps` whose `means`, given at `point`, are linear, with their noise scales fixed."""
    dimension = len(point)
    factors = np.broadcast_to(steps.dt / steps.units, len(steps.x))
    columns = np.array([column * factors for column in steps.process.build_drift_columns(steps.x)])
    design = steps.coordinates.matrix[:-1, :-1].T @ columns.clip(-1e300, 1e300)
    design = np.nan_to_num(design).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
    offsets = steps.standardize_values(means) - point[:-1] @ design
    location = PredictorBlock(
        range(dimension - 1), pad_columns(*design), pad_columns(offsets)[0] if offsets.any() else 0.0
    )
    scale = PredictorBlock([dimension - 1], None, pad_columns(log_ratios)[0] if np.ndim(log_ratios) else 0.0)
    return LinearKernelPredictor(dimension, [location, scale])


def _absorb_scale_gradient(steps: StandardizedSteps, point: Array, log_sds: Array) -> AnalyticCoordinates:
    """Return coordinates in which only the last element of theta changes the mean log sd of the steps near `point`.

    The linear predictor holds the noise scales fixed, but they depend on the drift, and so does the volatility.
    """
    coordinates = steps.coordinates
    psi = coordinates.to_psi(point + DIFFERENCE_STEP * np.eye(len(point))[:-1]).T[:, :, None]
    shifted_log_sds = psi[-1] + np.log(steps.process.compute_noise_scales(psi, steps.x, steps.dt))
    gradient = np.append((shifted_log_sds - log_sds).mean(1) / DIFFERENCE_STEP, 0)
    shift = coordinates.shift.copy()
    matrix = coordinates.matrix.copy()
    shift[-1] += gradient @ point
    matrix[-1] -= gradient
    return replace(coordinates, shift=shift, matrix=matrix)


def _optimize_problem(process: ProcessPredictor, data: DiffusionData, problem: Problem) -> FitState:
    if isinstance(process.likelihood_family, SkewedStepFamily):
        state = fit_skewed_steps(
            problem, OutlierFilter(process, data), functools.partial(_attach_likelihood, process, data)
        )
    else:
        state = optimize_problem(problem)
    return replace(state, warnings=(*state.warnings, *_diagnose_speed(state))) if process.reversion else state


def _diagnose_speed(state: FitState) -> Iterator[DataWarning]:
    """Yield a warning if the speed is at one of its bounds."""
    if state.point[1] <= state.problem.lower[1]:
        yield DataWarning(
            "x shows no reversion to a level, so speed is at its lower bound and level is undetermined. Use a longer "
            "series, or a process that doesn't revert, such as 'gbm'."
        )
    if state.point[1] >= state.problem.upper[1]:
        yield DataWarning(
            "Consecutive values of x show no positive correlation, so speed is at its upper bound, and neither it nor "
            "volatility is determined. Observe the process at a smaller dt, or use AR."
        )
