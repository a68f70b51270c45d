"""A user's recursion for the mean of a series of counts."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self, cast

import numpy as np

from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._core.target import Target
from rdpd._estimation.optimization import FitState, find_optimum, fit_unscreened, maximize_likelihood
from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._families.base import LinearPredictors
from rdpd._kernels.simd.recursions import filter_counts
from rdpd._models.series.count_fit import fit_counts
from rdpd._models.series.counts import CountData, CountFilter, read_counts
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._models.series.predictor import ConditionalParameters
from rdpd._models.series.timeline import join_series
from rdpd._models.series.user_model import UserKernelPredictor, UserModel, UserPredictor, build_user_target
from rdpd._models.series.weak_recursion import WeakRecursionState, allow_for_weak_dependence, build_weak_target
from rdpd._samplers.posterior import PosteriorSamples, SampleOptions, draw_posterior
from rdpd._strategy import FitStrategy
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor
from rdpd._utils.user_function import UserFunction


@dataclass(frozen=True)
class UserCountPredictor(UserPredictor):
    recursion: UserFunction
    count_filter: CountFilter = CountFilter()  # used during a fit

    def append_values(self, data: CountData, y: Any) -> CountData:
        return read_counts(join_series(data.series, y), data.missing)

    def read_rows(self, data: SeriesData, state: FitState, arguments: Mapping[str, Any]) -> TimeWindow:
        """Return the rows, with the filter that the fit chose in their cache."""
        rows = super().read_rows(data, state, arguments)
        kernel_predictor: Any = state.problem.likelihood.predictor
        rows.cache["count_filter"] = kernel_predictor.predictor.count_filter
        return rows

    def _run_recursion(self, psi: Array, rows: TimeWindow) -> Array:
        """Return every row's mean and then the next, shaped (len(psi), rows + 1)."""
        data = rows.data
        count_filter = rows.cache.get("count_filter", self.count_filter)
        values = self.parameters.compute_values(psi.T)
        backcast = np.full(len(psi), data.compute_backcast(rows.is_guarded))
        means = np.empty((data.row_count + 1, len(psi)))
        means[0] = self.recursion(values, backcast, backcast)
        step = functools.partial(self.recursion.function, **{name: values[name] for name in self.recursion.names})
        limits = data.compute_max_shrinkage(count_filter if rows.is_guarded else None)
        for row, (count, limit) in enumerate(zip(data.series.values, limits)):
            if math.isnan(count):
                count = means[row]
            elif limit:
                count = filter_counts(count, means[row], limit, count_filter.dispersion)
            means[row + 1] = step(count, means[row])
        return np.ascontiguousarray(means.T)

    def compute_linear_predictors(self, psi: Array, rows: TimeWindow, coordinates: Any = None) -> LinearPredictors:
        if not np.array_equal(rows.cache.get("psi", ()), psi):
            rows.cache.update(psi=psi, means=self._run_recursion(psi, rows))
        return [np.log(rows.cache["means"][:, rows.span])]

    def simulate_paths(
        self, psi: Array, history: TimeWindow, future: Array, realize: Callable[..., Array]
    ) -> Iterator[tuple[ConditionalParameters, Array]]:
        values = self.parameters.compute_values(psi.T[:, :, None])
        means = self._run_recursion(psi, history)[:, -1:]
        for _ in range(future.shape[1]):
            counts = realize([np.log(means)], None)
            yield ([np.log(means)], None), counts
            means = self.recursion(values, counts, means)


class UserCountKernelPredictor(UserKernelPredictor):
    """The `CountKernelPredictor` of a user's recursion."""

    def with_filter(self, count_filter: CountFilter) -> Self:
        predictor: Any = self.predictor
        return replace(self, predictor=replace(predictor, count_filter=count_filter))


def _build_problem(spec: ModelSpec, data: CountData, alpha: float, safeguards: bool) -> Problem:
    screening_alpha = alpha if safeguards else 0.0
    problem = UserModel(spec.predictor, data, bool(screening_alpha)).build_problem(alpha)
    predictor = problem.likelihood.predictor
    arguments = [getattr(predictor, field.name) for field in fields(UserKernelPredictor)]
    likelihood = replace(problem.likelihood, predictor=UserCountKernelPredictor(*arguments))
    return replace(problem, likelihood=likelihood, screening_alpha=screening_alpha, has_free_mean=True)


def _optimize_problem(problem: Problem) -> FitState:
    if not problem.screening_alpha:
        return allow_for_weak_dependence(fit_unscreened(problem))
    point = maximize_likelihood(problem.likelihood, problem.initial_point, problem, coarse_tolerance=True)[0]
    initial_point = problem.initial_point
    return allow_for_weak_dependence(
        fit_counts(replace(problem, initial_point=point), find_optimum, lambda _: initial_point)
    )


def _uses_weak_target(posterior_spec: PosteriorSpec) -> bool:
    is_weak = isinstance(posterior_spec.state, WeakRecursionState)
    return is_weak and posterior_spec.calibrate and not posterior_spec.conflict


def _build_target(posterior_spec: PosteriorSpec, surrogate_draw_count: int) -> Target:
    if _uses_weak_target(posterior_spec):
        return build_weak_target(cast(WeakRecursionState, posterior_spec.state), posterior_spec.prior)
    return build_user_target(posterior_spec, surrogate_draw_count)


def _draw_posterior(
    posterior_spec: PosteriorSpec, options: SampleOptions, rng: np.random.Generator, executor: Executor
) -> PosteriorSamples:
    """Return the draws. On a ridge they are importance samples, since each step of NUTS would run the recursion."""
    if not (options.method == "auto" and _uses_weak_target(posterior_spec)):
        return draw_posterior(posterior_spec, options, rng, executor)
    return replace(
        draw_posterior(posterior_spec, options._replace(method="importance"), rng, executor), options=options
    )


USER_RECURSION_STRATEGY = FitStrategy(_build_problem, _optimize_problem, _build_target, _draw_posterior)
