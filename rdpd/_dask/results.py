"""Lazy values for each row. Each partition's come from an in-memory `FittedModel` that holds only its rows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.likelihood import Likelihood
from rdpd._dask.partitions import Blocks, Partitions
from rdpd._dask.reader import Reader
from rdpd._dask.subsample import Source
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import FitState, maximize_likelihood
from rdpd._postestimation.contamination import compute_contamination_correction
from rdpd._postestimation.diagnostics import describe_screening
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.methods import PostEstimation
from rdpd._postestimation.recalibration import ScoreMap
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.lazy import build_dask_error, has_dask_collection


@dataclass(frozen=True)
class PartitionedData:
    """The `Dataset` of Dask partitions."""

    source: Source
    subsample: RowData

    index = frequencies = None
    is_partitioned = True

    @property
    def row_count(self) -> int:
        return sum(self.source.row_counts)

    @property
    def y(self) -> NoReturn:
        raise build_dask_error("compare", "it keeps a score for every row")


def take_first_row(data: RowData, index: Any = None) -> RowData:
    frequencies = None if data.frequencies is None else data.frequencies[:1]
    rows = replace(data.rows.take(slice(1)), index=index)
    return replace(data, y=data.y[:1], rows=rows, frequencies=frequencies, designs={})


def _restrict_to_rows(fitted: FittedModel, data: RowData, likelihood: Likelihood, **cached: Any) -> FittedModel:
    """Return the same parameters and uncertainty, with `data` for the fitted rows and with `cached` properties."""
    problem = fitted.state.problem
    scale = problem.scale and problem.scale._replace(find_exact_fit=None)  # which holds the subsample
    problem = replace(problem, likelihood=likelihood, scale=scale, pilot_indices=None, compute_initial_residuals=None)
    state = replace(fitted.state, problem=problem)
    vars(state)["sandwich"] = fitted.state.sandwich
    samples = fitted.samples
    samples = samples and replace(samples, posterior_spec=replace(samples.posterior_spec, state=state))
    restricted = FittedModel(fitted.spec, data, state, samples)
    vars(restricted).update(cached)
    return restricted


class PartitionedFittedModel(FittedModel):
    """The quantities that are not sums over the rows come from the subsample."""

    @cached_property
    def local(self) -> FittedModel:
        """The fit with the subsample for its rows."""
        likelihood: Any = self.state.problem.likelihood
        return _restrict_to_rows(self, self.data.subsample, likelihood.subsample)

    def read_rows(self, arguments: Mapping[str, Any]) -> Any:
        """Return rows in memory. The fitted ones can be had only if all have the same distribution."""
        rows = self.data.subsample.rows
        do_rows_vary = rows.matrices or (
            rows.trials is not None and "trials" not in self.data.source.partitions.constants
        )
        if has_dask_collection(*arguments.values()) or (do_rows_vary and all(v is None for v in arguments.values())):
            raise build_dask_error("A predictive", "it holds every draw for every row", "Give it some rows in memory")
        return replace(self.local, data=take_first_row(self.data.subsample)).read_rows(arguments)

    @property
    def dispersion(self) -> float | None:
        return self.local.dispersion

    @cached_property
    def score_map(self) -> ScoreMap | None:
        return self.local.score_map

    @cached_property
    def contamination_correction(self) -> Array:
        """It is a small correction to a scale, beside which the subsample's error is negligible."""
        if self.state.screening_rule:
            return np.zeros(len(self.state.point))
        problem = self.local.state.problem
        ridge = self.state.expectations.ridge
        point = maximize_likelihood(problem.likelihood, self.state.point, problem, ridge)[0]
        state = FitState(problem, point, compute_expectations(problem.likelihood, point)._replace(ridge=ridge))
        return self.coordinates.matrix @ self.compute_shrinkage_matrix(1) @ compute_contamination_correction(state)


def _describe_subsample(fitted: PartitionedFittedModel) -> list[str]:
    return [f"{line} (in the subsample)" for line in describe_screening(fitted.local)]


PARTITIONED_POSTESTIMATION = PostEstimation(describe_fit=_describe_subsample)


def evaluate_lazily(fitted: FittedModel, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Return `function` of the fit and new rows' `arguments`: lazy, unless those rows are given and are in memory."""
    if not isinstance(fitted.data, RowData | PartitionedData):
        raise build_dask_error("Prediction by this model", "each row depends on those before it")
    given = {name: value for name, value in arguments.items() if value is not None}
    with execution_context():
        if given and not has_dask_collection(*given.values()):
            return function(fitted, **given)
        partitions = Partitions(given) if given else fitted.data.source.partitions  # type: ignore[union-attr]
        index = [0] if partitions.has_frames else None
        if isinstance(fitted.data, RowData):
            template = function(replace(fitted, data=take_first_row(fitted.data, index)))
            return partitions.map_rows(functools.partial(_evaluate_new_rows, fitted, function), template)
        likelihood: Any = fitted.state.problem.likelihood
        build_likelihood = functools.partial(likelihood.build_partition, likelihood.alpha)
        # A partition can't compute these by itself.
        cached = {name: getattr(fitted, name) for name in ("score_map", "contamination_correction") if fitted.samples}
        first_row = take_first_row(fitted.data.subsample, index)
        one_row_fit = _restrict_to_rows(fitted, first_row, build_likelihood(first_row), **cached)
        if given and not first_row.rows.matrices:
            one_row_fit.read_rows(given)  # raises, since there are no covariates
        template = function(one_row_fit)
    if given:
        return partitions.map_rows(functools.partial(_evaluate_new_rows, one_row_fit, function), template)
    source = fitted.data.source
    task = functools.partial(_evaluate_partition, one_row_fit, source.reader, build_likelihood, cached, function)
    return partitions.map_rows(task, template, source.row_counts)


def _evaluate_partition(
    fitted: FittedModel,
    reader: Reader,
    build_likelihood: Callable[[RowData], Likelihood],
    cached: Mapping[str, Any],
    function: Callable[..., Any],
    blocks: Blocks,
) -> Any:
    data = reader(blocks)
    return data and function(_restrict_to_rows(fitted, data, build_likelihood(data), **cached))


def _evaluate_new_rows(fitted: FittedModel, function: Callable[..., Any], blocks: Blocks) -> Any:
    return function(fitted, **blocks) if len(next(iter(blocks.values()))) else None
