"""The first-order recursion for a variance or a mean, which GARCH and Poisson autoregression share.

Omega and one less the persistence are fitted as logs. They are determined only up to a factor, and a prior that is flat
on their own scale biases the persistence down: 95% intervals for a GARCH series of length 1,000 then cover 70%. An
offset is added inside each log, so that the prior is proper and an estimate can reach the boundary of stationarity.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.optimization import FitState
from rdpd._families.base import LinearPredictors
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd.recursions import LOG_OFFSET
from rdpd._models.series.coordinates import AnalyticCoordinates
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._models.series.predictor import ConditionalParameters, SeriesPredictor
from rdpd._models.series.recursive_fit import INITIAL_TOLERANCE, refine_optimum
from rdpd._models.series.weak_dependence import build_recursive_target, is_weakly_dependent
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.prediction import MEAN_CHUNK_ELEMENTS
from rdpd._strategy import FitStrategy
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning

BACKCAST_WEIGHTS = 0.94 ** np.arange(75)  # of the first values in the level that precedes them, as in RiskMetrics
BOUND_MARGIN = 1e-6  # keeps omega above 0 and the persistence below 1, as a fraction of the offset inside their logs
# Candidates for the initial point: a / (a + b), and the persistence a + b.
INITIAL_FRACTIONS = np.array([0.05, 0.1, 0.4, 0.9, 0.12, 0.5, 0.2, 0.8])
INITIAL_PERSISTENCES = np.array([0.995, 0.97, 0.97, 0.97, 0.88, 0.8, 0.6, 0.4])


@dataclass(frozen=True)
class RecursiveData(SeriesData):
    """A series whose every value depends on all those before it."""

    @cached_property
    def head_indices(self) -> Array:
        """The times of the first 75 observed values."""
        return np.flatnonzero(~self.is_missing)[: len(BACKCAST_WEIGHTS)]

    def build_backcast_weights(self, inlier_weights: Array | float) -> Array:
        """Return the weights of the first times in the level before them. `inlier_weights` are at `head_indices`."""
        weights = np.zeros(self.head_indices[-1] + 1)
        weights[self.head_indices] = BACKCAST_WEIGHTS[: len(self.head_indices)] * inlier_weights + 1e-300
        return weights / weights.sum()


@dataclass(frozen=True)
class Recursion(ABC):
    """The picklable description of a compiled recursion over `data`, whose parameters are `shift` + `scale` * theta.

    Those are any location; log omega, a / (a + b) and log(1 - a - b); and any others.
    """

    data: Any
    omega_offset: float  # in the kernel's units
    shift: Array
    scale: Array

    omega_index: ClassVar[int]

    @property
    def span(self) -> slice:
        """The indices of the three parameters of the recursion."""
        return slice(self.omega_index, self.omega_index + 3)

    @property
    @abstractmethod
    def varies(self) -> list[bool]:
        """For each linear predictor, whether its value depends on the row."""

    @abstractmethod
    def compile(self) -> Any:
        """Return the compiled predictor."""

    @abstractmethod
    def to_linear_predictors(self, psi: Array, means: Array, covariates: Array) -> LinearPredictors:
        """Return the linear predictors for the recursion's values `means`, both in the user's units."""

    @abstractmethod
    def compute_innovations(self, eta: LinearPredictors, means: Array, values: Array) -> Array:
        """Return the input that new `values`, which were predicted by `means` and `eta`, give to the recursion."""


def select_initial_point(likelihood: Likelihood, level: float) -> Array:
    """Return the best theta on a grid of recursions with the long-run `level`. Its other elements are 0."""
    recursion: Any = likelihood.predictor
    span = recursion.span
    gaps = 1 - INITIAL_PERSISTENCES
    columns = [np.log(level * gaps + recursion.omega_offset), INITIAL_FRACTIONS, np.log(gaps + LOG_OFFSET)]
    grid = np.zeros((len(gaps), len(recursion.shift)))
    grid[:, span] = (np.column_stack(columns) - recursion.shift[span]) / recursion.scale[span]
    return grid[likelihood.build_objective().compute_values(grid).argmax()]


@dataclass(frozen=True)
class RecursivePredictor(SeriesPredictor):
    """The recursion m[t] = omega + a * innovation[t - 1] + b * m[t - 1]."""

    names: Sequence[str]
    omega_offset: float  # added to omega inside its log, in the user's units

    omega_index: ClassVar[int]
    independence_message: ClassVar[str]  # says that a constant fits as well as the recursion

    def get_psi_map(self, data: Any) -> tuple[Array, Array]:
        """Return an origin and units, such that psi is the origin plus the units times the kernel's parameters."""
        return np.zeros(len(self.names)), np.ones(len(self.names))

    def _compute_coefficients(self, psi: Array) -> Array:
        """Return omega, a and b along the last axis. `psi` may be complex."""
        log_omega, fraction, log_gap = (psi[..., self.omega_index + offset] for offset in range(3))
        persistence = 1 + LOG_OFFSET - np.exp(log_gap)
        omega = np.exp(log_omega) - self.omega_offset
        values = np.stack([omega, fraction * persistence, (1 - fraction) * persistence], -1)
        values[..., 1:].real[np.abs(values[..., 1:]) < 1e-15] = 0  # rounding can leave a point outside its bound
        return values

    def to_user(self, psi: Array) -> Array:
        """Return the user's parameters. `psi` may be complex."""
        values = psi.copy()
        values[..., self.omega_index : self.omega_index + 3] = self._compute_coefficients(psi)
        return values

    def build_problem(self, likelihood: Likelihood, level: float, screening_alpha: float) -> Problem:
        """Return the problem of `likelihood`, whose predictor is a `Recursion` with the typical value `level`.

        The initial point is theta = 0, and only the recursion's three parameters have bounds.
        """
        recursion: Any = likelihood.predictor
        span = recursion.span
        shift = recursion.shift + recursion.scale * select_initial_point(likelihood, level)
        scale = recursion.scale.copy()
        scale[span] = 1, 0.25, 1
        min_logs = np.log([recursion.omega_offset, LOG_OFFSET]) + BOUND_MARGIN
        bounds = np.full((2, len(shift)), [[-np.inf], [np.inf]])
        bounds[:, span] = [min_logs[0], 0, min_logs[1]], [np.inf, 1, np.log1p(LOG_OFFSET)]
        lower, upper = (bounds - shift) / scale
        origin, units = self.get_psi_map(recursion.data)
        transforms = [Transform.IDENTITY] * len(shift)
        return Problem(
            replace(likelihood, predictor=replace(recursion, shift=shift, scale=scale)),
            AnalyticCoordinates(
                self.names, origin + units * shift, np.diag(units * scale), transforms, joint_transform=self.to_user
            ),
            np.zeros(len(shift)),
            lower,
            upper,
            constrained_indices=range(span.start, span.stop),
            screening_alpha=screening_alpha,
        )

    def read_rows(self, data: SeriesData, state: FitState, arguments: Mapping[str, Any]) -> TimeWindow:
        """Return the rows, with the fitted recursion over their data in the cache, since the fit chose its filter."""
        rows = super().read_rows(data, state, arguments)
        recursion: Any = state.problem.likelihood.predictor
        dimension = len(self.names)
        rows.cache["recursion"] = replace(
            recursion,
            data=rows.data,
            omega_offset=self.omega_offset / self.get_mean_unit(rows.data),
            shift=np.zeros(dimension),
            scale=np.ones(dimension),
        )
        return rows

    def get_mean_unit(self, data: Any) -> float:
        """Return the kernel's unit of m."""
        return 1.0

    def _run_recursion(self, psi: Array, rows: TimeWindow) -> Array:
        """Return the recursion's values in `rows`, resuming from their cache if that is possible.

        The cache's "means" are then the next values, in the kernel's units.
        """
        origin, units = self.get_psi_map(rows.data)
        points = np.ascontiguousarray((psi - origin) / units)
        cache = rows.cache
        if "row" not in cache or cache["row"] > rows.span.start or not np.array_equal(cache["points"], points):
            kernel = cache["recursion"].compile()
            cache.update(points=points, row=0, means=kernel.compute_initial_means(points), kernel=kernel)
        chunk_size = max(256, MEAN_CHUNK_ELEMENTS // len(psi))
        for row in range(cache["row"], rows.span.start, chunk_size):
            cache["kernel"].advance_means(points, cache["means"], row, min(row + chunk_size, rows.span.start))
        cache["row"] = rows.span.stop
        means = cache["kernel"].advance_means(points, cache["means"], rows.span.start, rows.span.stop)
        return self.get_mean_unit(rows.data) * means

    def compute_linear_predictors(self, psi: Array, rows: TimeWindow, coordinates: Any = None) -> LinearPredictors:
        means = self._run_recursion(psi, rows)
        return rows.cache["recursion"].to_linear_predictors(psi, means, rows.data.covariates[:, rows.span])

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        self._run_recursion(psi, history.take(slice(len(history), None)))
        recursion = history.cache["recursion"]
        means = self.get_mean_unit(history.data) * history.cache["means"][:, None]
        omega, a, b = self._compute_coefficients(psi).T[:, :, None]
        for covariates in future.T:
            eta = recursion.to_linear_predictors(psi, means, covariates[:, None])
            values = realize(eta, None)
            yield (eta, None), values
            means = omega + a * recursion.compute_innovations(eta, means, values) + b * means


def refine_initial_point(problem: Problem) -> Problem:
    """Return `problem` with an initial point near its optimum."""
    return replace(problem, initial_point=refine_optimum(problem, problem.initial_point, INITIAL_TOLERANCE)[0])


def _adopt_fitted_family(fitted: FittedModel) -> FittedModel:
    """Return `fitted` with the family of its likelihood, which screening can replace by a wider one."""
    return replace(fitted, spec=replace(fitted.spec, family=fitted.state.problem.likelihood.family))


class RecursiveStrategy(FitStrategy):
    """A strategy that warns of weak dependence in an estimate, but not in a posterior, which allows for it."""

    def __init__(
        self, build_problem: Callable[[ModelSpec, Any, float, bool], Problem], optimize: Callable[[Problem], FitState]
    ) -> None:
        super().__init__(build_problem, optimize, build_recursive_target)

    def sample(self, *args: Any, **kwargs: Any) -> FittedModel:
        return _adopt_fitted_family(super().sample(*args, **kwargs))

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedModel:
        fitted = _adopt_fitted_family(super().fit(spec, data, alpha, safeguards))
        state = fitted.state
        omega_index = spec.predictor.omega_index
        is_degenerate = (
            state.point[omega_index + 1] <= state.problem.lower[omega_index + 1]
            or state.expectations.find_undetermined_directions(False) is not None
        )
        if not (is_degenerate and is_weakly_dependent(state)):
            return fitted
        omega, a, b = fitted.names[omega_index : omega_index + 3]
        warning = DataWarning(
            f"{spec.predictor.independence_message}. With {a!r} near 0, the data determine only the ratio of {omega!r} "
            f"to one less {b!r}. Use IID, or sample(), whose intervals allow for this."
        )
        return replace(fitted, warnings=(*fitted.warnings, warning))
