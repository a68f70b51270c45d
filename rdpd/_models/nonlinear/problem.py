"""The `Problem` of a nonlinear regression: that of its tangent plane at an initial fit, with the function restored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.likelihood import LinearKernelPredictor, PredictorBlock
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._design.dense import DenseDesign
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE, fit_s_estimator
from rdpd._estimation.linear_problem import build_linear_problem
from rdpd._families.base import LinearPredictors
from rdpd._kernels.callback_predictor import CallbackPredictor
from rdpd._models.blocks import diagnose_aliased
from rdpd._models.nonlinear.term import FunctionTerm
from rdpd._utils.arrays import Array

# Differs from the response's limit, or a row in which both are clipped would seem to be fitted exactly.
MAX_STANDARDIZED_MEAN = 2 * MAX_STANDARDIZED_VALUE
RESCALING_FACTORS = 10.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -5, 5])


@dataclass(frozen=True)
class FunctionKernelPredictor:
    """The first linear predictor is (term(shift + matrix @ theta) - baseline) / unit; `others` gives the rest."""

    term: FunctionTerm
    X: Array
    shift: Array
    matrix: Array
    baseline: Array
    unit: float
    others: LinearKernelPredictor

    @property
    def varies(self) -> list[bool]:
        return [True, *self.others.varies[1:]]

    def _compute_eta(self, theta: Array) -> LinearPredictors:
        eta = self.term.compute_eta(self.X, theta @ self.matrix.T + self.shift)
        return [((eta - self.baseline) / self.unit).clip(-MAX_STANDARDIZED_MEAN, MAX_STANDARDIZED_MEAN)]

    def compile(self) -> Any:
        return CallbackPredictor(self._compute_eta, len(self.shift), [True], len(self.X), self.others.compile())


def get_first_term(spec: ModelSpec) -> FunctionTerm:
    return spec.predictor.blocks[0].terms[0]


def fit_initial_function(spec: ModelSpec, data: RowData, alpha: float) -> Array:
    """Return the function's parameters by robust least squares on the pilot rows, from the user's initial point."""
    from scipy import optimize

    term = get_first_term(spec)
    linearized = spec.family.linearize(spec.family.to_working(data.y), data.rows.trials)
    if linearized is None:
        return term.initial_point
    indices = data.designs["X"].pilot_indices
    X = data.rows.matrices["X"][indices]
    t = linearized[indices]
    frequencies = None if data.frequencies is None else data.frequencies[indices]

    def compute_residuals(point: Array) -> Array:
        return np.nan_to_num(t - term.compute_eta(X, point[None])[0], nan=1e150).clip(-1e150, 1e150)

    def compute_spread(point: Array) -> float:
        return float(np.quantile(np.abs(compute_residuals(point)), min(0.5 + len(point) / len(t) / 2, 1))) + 1e-150

    def minimize_loss(initial_point: Array, loss: Any) -> Array:
        row_weights = 1 if frequencies is None else np.sqrt(frequencies / frequencies.mean())
        weights = row_weights / compute_spread(initial_point)

        def standardize_residuals(point: Array) -> Array:
            return (weights * compute_residuals(point)).clip(-1e8, 1e8)

        def compute_jacobian(point: Array) -> Array:
            is_unclipped = np.abs(standardize_residuals(point)) < 1e8
            return -(term.compute_jacobian(X, point).T * (weights * is_unclipped)).T

        return optimize.least_squares(
            standardize_residuals, initial_point, compute_jacobian, x_scale="jac", loss=loss, max_nfev=200
        ).x

    # A local search fails from a point that is orders of magnitude out, so a rescaled point competes with it.
    rescaled = term.initial_point
    for axis in np.eye(len(rescaled), dtype=bool):
        rescaled = min(
            (np.where(axis, rescaled * factor, rescaled) for factor in RESCALING_FACTORS), key=compute_spread
        )
    candidates = [minimize_loss(point, "soft_l1") for point in np.unique([term.initial_point, rescaled], axis=0)]
    point = minimize_loss(min(candidates, key=compute_spread), "soft_l1")
    if not alpha and not spec.family.is_heavy_tailed:
        return minimize_loss(point, "linear")
    # Absolute loss still follows leverage points, so high-breakdown steps on the tangent plane come next.
    point = min(point, minimize_loss(minimize_loss(term.initial_point, "cauchy"), "cauchy"), key=compute_spread)
    for _ in range(10):
        design = DenseDesign(term.compute_jacobian(X, point), False)
        step = design.to_user @ fit_s_estimator(design, compute_residuals(point), frequencies).coefficients
        best_point = min((point + step * step_size for step_size in (1, 0.5, 0.2)), key=compute_spread)
        if compute_spread(best_point) > 0.97 * compute_spread(point):
            break
        point = best_point
    return point


def build_nonlinear_problem(
    spec: ModelSpec,
    data: RowData,
    alpha: float,
    safeguards: bool,
    fit_function: Callable[[ModelSpec, RowData, float], Array] = fit_initial_function,
    build_tangent_problem: Callable[[ModelSpec, RowData, float, bool], Problem] = build_linear_problem,
) -> Problem:
    term = get_first_term(spec)
    X = data.rows.matrices["X"]
    if not alpha:
        term.check_finite(X, allows_outliers=False)
    point = fit_function(spec, data, alpha)
    jacobian = term.compute_jacobian(X, point, term.initial_point)
    design = DenseDesign(jacobian, False)
    offset = term.compute_eta(X, point[None])[0].clip(-1e300, 1e300) - jacobian @ point
    tangent_data = replace(data, rows=replace(data.rows, offset=offset), designs={"X": design})
    problem = build_tangent_problem(spec, tangent_data, alpha, safeguards)
    shift = problem.coordinates.shift[: len(point)]
    matrix = problem.coordinates.matrix[: len(point), : len(point)]
    t = problem.likelihood.t
    baseline = np.full(len(X), problem.log_unit)
    if spec.family.is_equivariant:
        # Were both the response and the function clipped, an extreme row would seem to be fitted exactly.
        is_clipped = np.abs(t) >= MAX_STANDARDIZED_VALUE
        t = np.where(is_clipped, 0, t)
        baseline = np.where(is_clipped, spec.family.to_working(data.y), offset + jacobian @ shift)
    tangent: Any = problem.likelihood.predictor
    others = LinearKernelPredictor(tangent.dimension, [PredictorBlock(()), *tangent.blocks[1:]])
    unit = np.exp(problem.log_unit) if spec.family.is_equivariant else 1.0
    predictor = FunctionKernelPredictor(term, X, shift, matrix, baseline, unit, others)
    likelihood = replace(problem.likelihood, predictor=predictor, t=t)
    candidates = np.array([problem.initial_point, problem.initial_point])
    candidates[1, : len(point)] = np.linalg.solve(matrix, point - shift)
    return replace(
        problem,
        likelihood=likelihood,
        coordinates=replace(problem.coordinates, jeffreys=()),
        initial_point=candidates[likelihood.build_objective().compute_values(candidates).argmax()],
        least_squares_initial_point=None,
        pilot_indices=None,
        scale=problem.scale and problem.scale._replace(find_exact_fit=None),
        warnings=(*diagnose_aliased(design, term.names), *problem.warnings),
    )
