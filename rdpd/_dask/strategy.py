"""The strategy of a model whose rows lie in partitions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._dask.batching import BatchingExecutor
from rdpd._dask.likelihood import PartitionedLikelihood
from rdpd._dask.partitions import Partitions, count_passes
from rdpd._dask.reader import Reader
from rdpd._dask.results import PARTITIONED_POSTESTIMATION, PartitionedData, PartitionedFittedModel, take_first_row
from rdpd._dask.subsample import draw_subsample
from rdpd._estimation.calibration import build_calibrated_target
from rdpd._estimation.dispersion import apply_quasi_weights
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE
from rdpd._estimation.multivariate_problem import check_whitened_range
from rdpd._estimation.optimization import FitState, find_optimum, fit_unscreened
from rdpd._estimation.pipeline import fit_inliers
from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._estimation.screening import ScreeningRule
from rdpd._families.base import Family
from rdpd._families.overdispersion import Overdispersed
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._samplers.methods import draw_samples, sample_surrogate
from rdpd._samplers.posterior import PosteriorSamples, SampleOptions
from rdpd._strategy import FitStrategy
from rdpd._utils.exceptions import RootWarning
from rdpd._utils.execution import Executor, execution_context
from rdpd._utils.lazy import build_dask_error

MIN_SURROGATE_DRAWS = 4000  # however few the draws, exact weights would evaluate a thousand points on every row


def build_components(
    construct: Callable[..., Any],
    arguments: Mapping[str, Any],
    family: Family,
    missing: str,
    weight_type: str | None,
    has_intercept: bool = True,
    expand: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Return the arguments of `Model.__init__` for Dask `arguments`; `construct` builds a model of rows in memory."""
    if arguments.get("groups") is not None:
        raise build_dask_error("groups", "a cluster's rows may lie in any partitions, and there may be a cluster a row")
    with count_passes(), execution_context():
        reader = Reader(family, missing, expand=expand)
        source, subsample = draw_subsample(Partitions(arguments), reader, has_intercept, weight_type)
        model = construct(**subsample, weight_type="sampling" if source.reader.weight_unit else "frequency")
    build_problem = functools.partial(_build_problem, model.strategy.build_problem)
    return {
        "spec": model.spec,
        "data": PartitionedData(source, model.data),
        "strategy": PartitionedStrategy(build_problem, _optimize_problem, draw=_draw_posterior),
        "postestimation": PARTITIONED_POSTESTIMATION,
        "dropped": source.dropped,
    }


class PartitionedStrategy(FitStrategy):
    """Refuses the options that need all the rows at once, and counts the passes on a progress bar."""

    def resolve_alpha(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> float:
        if isinstance(alpha, str) and alpha == "hyvarinen":
            raise build_dask_error('alpha="hyvarinen"', "it keeps values for every row", 'Use "auto" or a number')
        return super().resolve_alpha(spec, data, alpha, safeguards)

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedModel:
        with count_passes():
            fitted = super().fit(spec, data, alpha, safeguards)
            _ = fitted.state.sandwich  # cached while the workers and the data are sure to be there
        return PartitionedFittedModel(**vars(fitted))

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        if options.method == "mcmc":
            raise build_dask_error(
                'method="mcmc"', "each of its steps would be a pass over the rows", 'Use "auto" or "importance"'
            )
        if not options.calibrate:
            raise build_dask_error(
                "calibrate=False", "that posterior's other modes and spikes are found from all the rows at once"
            )
        with count_passes():
            return PartitionedFittedModel(
                **vars(super().sample(spec, data, options, rng, BatchingExecutor(executor.threads)))
            )


def _build_problem(
    build_local_problem: Callable[..., Problem], spec: ModelSpec, data: PartitionedData, alpha: float, safeguards: bool
) -> Problem:
    """Return the subsample's problem, with the likelihood of all the rows."""
    problem = build_local_problem(spec, data.subsample, alpha, safeguards)
    if problem.support_bound_index is not None:
        raise build_dask_error(
            f"A free lower limit of the {spec.family.name} family",
            "it is found by a search through the sorted rows",
            'Set it, as in fixed={"loc": 0}',
        )
    local = problem.likelihood
    if local.factory:  # that of one row is small enough to send with every task
        build = local.factory.build_for_rows(alpha, take_first_row(data.subsample)).factory.build_for_rows
    else:
        build = functools.partial(_whiten_partition, local.take(np.arange(1)), problem.coordinates.joint_transform)
    likelihood: Any = PartitionedLikelihood(data.source, alpha, local, build, len(problem.initial_point))
    return replace(problem, likelihood=likelihood, pilot_indices=np.arange(local.row_count))


def _whiten_partition(template: Likelihood, transform: Any, alpha: float, data: RowData) -> Likelihood:
    """Return a partition's multivariate normal likelihood, in which y = transform.center + transform.factor @ t."""
    limit = MAX_STANDARDIZED_VALUE**0.5
    t = ((data.y - transform.center) @ np.linalg.inv(transform.factor).T).clip(-limit, limit)
    if not alpha:
        check_whitened_range(t)
    return replace(template, alpha=alpha, t=t, frequencies=data.frequencies)


def _optimize_problem(problem: Problem) -> FitState:
    """The subsample decides the screening rule, which each partition then applies to its own rows."""
    if not problem.screening_alpha:
        return fit_unscreened(problem)
    likelihood: Any = problem.likelihood
    local_state = fit_inliers(replace(problem, likelihood=likelihood.subsample, pilot_indices=None))
    screened = local_state.problem.likelihood
    rule: Any = local_state.screening_rule
    build = functools.partial(
        _screen_partition, likelihood.build_partition, screened.alpha, screened.overdispersed, rule
    )
    likelihood = replace(likelihood, alpha=screened.alpha, subsample=screened, build_partition=build)
    problem = replace(local_state.problem, likelihood=likelihood, pilot_indices=problem.pilot_indices)
    state = find_optimum(problem, local_state.point)
    root_warnings = tuple(warning for warning in local_state.warnings if isinstance(warning, RootWarning))
    return replace(state, screening_rule=rule, warnings=state.warnings + root_warnings)


def _screen_partition(
    build_partition: Callable[[float, RowData], Likelihood],
    fit_alpha: float,
    overdispersed: Overdispersed | None,
    rule: ScreeningRule,
    alpha: float,
    data: RowData,
) -> Likelihood:
    likelihood = build_partition(fit_alpha, data)
    if overdispersed:
        likelihood = apply_quasi_weights(replace(likelihood, overdispersed=overdispersed), rule.point)
    likelihood = likelihood.with_inlier_weights(rule.compute_weights(rule.compute_scores(likelihood)))
    return likelihood if alpha == fit_alpha else replace(likelihood, alpha=alpha)


def _draw_posterior(
    posterior_spec: PosteriorSpec, options: SampleOptions, rng: np.random.Generator, executor: Executor
) -> PosteriorSamples:
    """Sample the surrogate if it is accurate, and otherwise the exact density in a few passes."""
    if posterior_spec.prior.discrete:
        raise build_dask_error("A discrete prior", "each of its values would need passes of its own")
    is_automatic = options.method == "auto"
    if posterior_spec.conflict:
        target = posterior_spec.build_target()
    else:
        # A pass costs the same however few rows it uses, so the expansion uses them all.
        surrogate_draw_count = max(options.draw_count, MIN_SURROGATE_DRAWS) if is_automatic else 0
        target = build_calibrated_target(posterior_spec.state, posterior_spec.prior, surrogate_draw_count, False)
    points, diagnostics, log_integral = sample_surrogate(target, options.draw_count, rng, executor) or draw_samples(
        target, "importance" if is_automatic else options.method, options.draw_count, rng, executor
    )
    if diagnostics.problem:
        problem = diagnostics.problem.replace('Use method="mcmc"', 'In memory, method="mcmc" can sample it')
        diagnostics = replace(diagnostics, problem=problem)
    theta = target.to_theta(points)
    values = posterior_spec.state.problem.coordinates.to_user(theta)
    return PosteriorSamples(options, values, diagnostics, theta, posterior_spec, log_integral)
