"""A likelihood whose rows lie in partitions. Each sum over it is one pass, in which the kernels do each partition."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.likelihood import Likelihood
from rdpd._dask.batching import make_batchable
from rdpd._dask.partitions import Blocks
from rdpd._dask.reader import Reader
from rdpd._dask.subsample import Source, check_row_count
from rdpd._estimation.covariance import compute_observed_variability
from rdpd._estimation.dispersion import compute_taper_curvature
from rdpd._estimation.expectations import Expectations, compute_expectations
from rdpd._estimation.noisy_groups import NoisyGroup, find_noisy_groups
from rdpd._estimation.rare_levels import RareRows, find_rare_rows, weigh_rare_rows
from rdpd._families.base import Moments
from rdpd._kernels.densities import Callback
from rdpd._utils.arrays import Array

SHARED_ATTRIBUTES = ("family", "predictor", "overdispersed", "taper_fraction")  # with the subsample's likelihood


class LazyWeights(NamedTuple):
    """A proxy for the density weights of the rows at `point`, which each partition computes anew."""

    point: Array
    row_count: int  # of the whole sample
    total: float

    def sum(self) -> float:
        return self.total

    def compute_expectations(self, partition: Likelihood) -> Expectations:
        return compute_expectations(partition, self.point, None, self.row_count)


@dataclass(frozen=True)
class PartitionedLikelihood:
    """Offers what optimization, the sandwich and calibration need of a `Likelihood`, and no value for each row."""

    source: Source
    alpha: float
    subsample: Likelihood
    build_partition: Callable[[float, RowData], Likelihood]  # at an alpha, with the subsample's meaning of theta
    dimension: int

    def __getattr__(self, name: str) -> Any:
        if name not in SHARED_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.subsample, name)

    @property
    def row_count(self) -> int:
        return sum(self.source.row_counts)

    @property
    def counts(self) -> Any:
        """Only their sum is known."""
        return np.float64(self.source.total_weight)

    def take(self, indices: Array) -> Likelihood:
        """Return the likelihood of some rows of the subsample."""
        return replace(self.subsample.take(indices), alpha=self.alpha)

    def build_objective(self, weights: LazyWeights | None = None, **options: Any) -> "PartitionedObjective":
        return PartitionedObjective(self, weights, options)

    def sum_partitions(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the sum of function(a partition's likelihood, *arguments), an array or a tuple of arrays."""
        build = functools.partial(self.build_partition, self.alpha)
        task = functools.partial(_apply_to_partition, self.source.reader, build, function, arguments)
        row_count, *sums = self.source.partitions.sum_results(task) or [0]
        check_row_count(self.row_count, row_count)
        return sums[0] if len(sums) == 1 else tuple(sums)


def _apply_to_partition(reader: Reader, build: Any, function: Any, arguments: Sequence[Any], blocks: Blocks) -> Any:
    if (data := reader(blocks)) is None:
        return None
    result = function(build(data), *arguments)
    return (data.row_count, *result) if isinstance(result, tuple) else (data.row_count, result)


class PartitionedObjective(Callback):  # type: ignore[misc]
    """The sum of q. Compiled densities that contain it reach it through `Callback`."""

    def __init__(self, likelihood: PartitionedLikelihood, weights: LazyWeights | None, options: dict[str, Any]) -> None:
        sum_calls = functools.partial(likelihood.sum_partitions, _call_objective, weights, options)
        super().__init__(make_batchable(functools.partial(sum_calls, "compute_values")), likelihood.dimension)
        for method in "compute_gradients", "compute_curvature", "compute_expansion":
            setattr(self, method, functools.partial(sum_calls, method))


def _call_objective(
    partition: Likelihood, weights: LazyWeights | None, options: dict[str, Any], method: str, *arguments: Any
) -> Any:
    density_weights = None if weights is None else weights.compute_expectations(partition).density_weights
    return getattr(partition.build_objective(density_weights, **options), method)(*arguments)


@compute_expectations.register
def _pool_expectations(  # type: ignore[misc]
    likelihood: PartitionedLikelihood, point: Array, *_: Any
) -> Expectations:
    """Return expectations with one level, whose moments are the weighted average over the rows."""
    weights: Any = LazyWeights(point, likelihood.row_count, 0.0)
    total, sensitivity, variability, numerator, denominator, *sums = likelihood.sum_partitions(_sum_moments, weights)
    moments = Moments(*(moment_sum[None] / (total + 1e-300) for moment_sum in sums))
    learning_rate = numerator / denominator if denominator else 1.0
    no_levels = np.zeros(0, np.intc)
    return Expectations(moments, no_levels, weights._replace(total=total), sensitivity, variability, learning_rate)


def _sum_moments(partition: Likelihood, weights: LazyWeights) -> tuple[Any, ...]:
    """Return the total weight, J, K, the numerator and denominator of the learning rate, and the moments' sums."""
    local = weights.compute_expectations(partition)
    level_weights = local.density_weights.sum(keepdims=True)
    if len(local.moments.power) > 1:
        level_weights = np.bincount(local.levels, local.density_weights[: len(local.levels)], len(local.moments.power))
    sums = [np.tensordot(level_weights[level_weights > 0], moment[level_weights > 0], 1) for moment in local.moments]
    index = partition.build_objective().predictor.get_first_free_index()
    numerator = sums[0][index, index]
    denominator = numerator / local.learning_rate
    return local.density_weights.sum(), local.sensitivity, local.variability, numerator, denominator, *sums


def _apply_with_expectations(partition: Likelihood, function: Any, weights: LazyWeights, *arguments: Any) -> Any:
    return function(partition, weights.point, weights.compute_expectations(partition), *arguments)


def _pool_function(function: Any, likelihood: Any, point: Array, expectations: Expectations, *arguments: Any) -> Any:
    """Return the sum over partitions of function(likelihood, point, expectations, *arguments)."""
    return likelihood.sum_partitions(_apply_with_expectations, function, expectations.density_weights, *arguments)


for _function in compute_observed_variability, compute_taper_curvature:
    _function.register(PartitionedLikelihood, functools.partial(_pool_function, _function))


@find_noisy_groups.register
def _find_groups_in_subsample(  # type: ignore[misc]
    likelihood: PartitionedLikelihood, point: Array, _: Expectations
) -> list[NoisyGroup]:
    subsample = replace(likelihood.subsample, alpha=likelihood.alpha)
    return find_noisy_groups(subsample, point, compute_expectations(subsample, point))


@find_rare_rows.register
def _pool_rare_rows(  # type: ignore[misc]
    likelihood: PartitionedLikelihood, point: Array, expectations: Expectations
) -> RareRows:
    arguments = expectations, likelihood.counts
    return RareRows(None, _pool_function(_compute_rare_sensitivity, likelihood, point, expectations, *arguments))


def _compute_rare_sensitivity(
    partition: Likelihood, point: Array, local: Expectations, pooled: Expectations, total_weight: float
) -> Array:
    rare_rows = weigh_rare_rows(partition, point, local, pooled, total_weight)
    return rare_rows.sensitivity if rare_rows else np.zeros_like(pooled.sensitivity)
