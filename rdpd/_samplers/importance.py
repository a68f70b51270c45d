"""Adaptive importance sampling, with resampling to equal weights."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rdpd._core.target import Target
from rdpd._kernels.interfaces import Density
from rdpd._kernels.simd.weights import normalize, resample
from rdpd._samplers.proposal import Component, Proposal
from rdpd._samplers.samples import Diagnostics, Samples
from rdpd._samplers.weights import compute_importance_weights
from rdpd._utils.arrays import Array
from rdpd._utils.execution import MIN_THREAD_WORK_NS, Executor

SUFFICIENT_EFFICIENCY = 0.6  # above this, further adaptation costs more than it saves
MAX_ADAPTATION_ROUNDS = 8
MAX_PROPOSALS_PER_DRAW = 40
MIN_PROPOSAL_COUNT = 1000  # fewer are insufficient to estimate the tail of the weights
MIN_CENTER_SHIFT = 0.1  # in sds; a smaller error in the center reduces the efficiency by less than 1%
PILOT_THRESHOLD_NS = 4e6  # if a full batch costs more than this, adaptation uses a smaller pilot batch


class Batch(NamedTuple):
    """Points drawn from `proposal`, with their unnormalized log importance weights."""

    proposal: Proposal
    points: Array
    log_weights: Array
    efficiency: float  # effective sample size / number of points


def score_proposal(
    proposal: Proposal, density: Density, point_count: int, rng: np.random.Generator, executor: Executor
) -> Batch:
    """Draw `point_count` points from `proposal`, and weight them for `density`."""
    points, log_proposal = proposal.sample(point_count, rng)
    log_weights = executor.compute_values(density, points) - log_proposal
    ess = normalize(log_weights)[1]
    return Batch(proposal, points, log_weights, ess / point_count if ess > 0 else 0.0)


def adapt_proposal(target: Target, draw_count: int, rng: np.random.Generator, executor: Executor) -> Batch:
    """Adapt a proposal to `target`, and return the batch of the best proposal."""
    density = target.build_density()
    point_count = max(draw_count, MIN_PROPOSAL_COUNT)
    if point_count * density.cost_ns > PILOT_THRESHOLD_NS and not target.defensive_component:
        point_count = max(500, 5 * target.dimension)
    proposal = Proposal.for_target(target, rng)
    if not proposal.is_mixture and target.is_continuous:
        proposal = replace(proposal, components=[_recenter_component(proposal.components[0], target, executor)])
    best = batch = score_proposal(proposal, density, point_count, rng, executor)
    stall_count = 0
    for round_index in range(MAX_ADAPTATION_ROUNDS):
        if best.efficiency > SUFFICIENT_EFFICIENCY or stall_count > 1 or not batch.efficiency:
            break
        proposal = (round_index == 0 and _refit_by_gradients(batch, density, executor)) or _refit_by_weights(batch)
        batch = score_proposal(proposal, density, max(point_count, 2000) if round_index else point_count, rng, executor)
        if 0.02 < batch.efficiency < 1.1 * best.efficiency:
            stall_count += 1
        # A refitted mixture covers the mass that the previous batch found, so it is preferred at any efficiency.
        if batch.efficiency > best.efficiency or proposal.is_mixture:
            best = batch
    return best


def compute_gradients(density: Density, points: Array, executor: Executor) -> Array:
    """Return the gradient of `density` at each of `points`, in parallel if the cost justifies threads."""
    cost_ns = 3 * density.cost_ns * len(points)
    if cost_ns < MIN_THREAD_WORK_NS:
        return density.compute_gradients(points)[1]
    chunks = np.split(points, range(16, len(points), 16))
    return np.vstack(executor.map(lambda chunk: density.compute_gradients(chunk)[1], chunks, "Adapting", cost_ns))


def _recenter_component(component: Component, target: Target, executor: Executor) -> Component:
    """Move `component` from the mode to the mean of `target`, which corrects most of a normal approximation's error.

    The gradient has posterior mean 0, so one Newton step on its average over typical points estimates the mean.
    """
    offsets = math.sqrt(target.dimension) * component.factor.T
    offsets += 1e-3 * offsets.sum(0)  # off the axes, where the density may be nondifferentiable
    points = component.center + np.concatenate([offsets, -offsets])
    if target.is_bounded and not target.contains(points).all():
        return component
    step = compute_gradients(target.build_smooth_density(), points, executor).sum(0) @ component.factor / len(points)
    if not MIN_CENTER_SHIFT**2 < step @ step < target.dimension:
        return component
    return component._replace(center=component.center + component.factor @ step)


def _refit_by_gradients(batch: Batch, density: Density, executor: Executor) -> Proposal | None:
    """Return a one-component proposal fitted to the gradients of `density`, or None if that does not apply."""
    dimension = batch.points.shape[1]
    if batch.proposal.is_mixture or dimension < 8 or not np.isfinite(batch.log_weights).all():
        return None
    points = batch.points[: max(250, 4 * dimension)]
    component = batch.proposal.components[0].match_gradients(points, compute_gradients(density, points, executor))
    return component and replace(batch.proposal, components=[component])


def _refit_by_weights(batch: Batch) -> Proposal:
    """Refit the proposal to the weighted points. Degenerate weights are tempered, which gives a partial update."""
    for power in 0.7 ** np.arange(30):
        weights, ess, _ = normalize(power * batch.log_weights)
        if ess > 0.02 * len(weights):
            break
    return batch.proposal.refit(batch.points, weights)


def sample_by_importance(
    target: Target, batch: Batch, draw_count: int, rng: np.random.Generator, executor: Executor
) -> Samples:
    """Extend `batch` until its effective sample size is about `draw_count`, then resample `draw_count` points."""
    proposal, points, log_weights, efficiency = batch
    min_count = max(draw_count, MIN_PROPOSAL_COUNT)
    for _ in range(3):
        required_count = min(max(min_count, draw_count / max(efficiency, 1e-9)), MAX_PROPOSALS_PER_DRAW * min_count)
        if len(points) >= max(min_count, 0.8 * required_count):
            break
        extra = score_proposal(proposal, target.build_density(), math.ceil(required_count) - len(points), rng, executor)
        points = np.vstack([points, extra.points])
        log_weights = np.concatenate([log_weights, extra.log_weights])
        efficiency = np.nan_to_num(normalize(log_weights)[1]) / len(points)
    if not efficiency:
        raise ValueError("The posterior density is zero at every proposed point. Check the support of prior.")
    weights, log_integral = compute_importance_weights(log_weights)
    problem = None
    if not (weights.sound and weights.ess > 0.25 * draw_count):
        problem = (
            f"The importance weights are degenerate (Pareto k {weights.pareto_k:.2f}, effective sample size "
            f'{weights.ess:.0f}). Use method="mcmc".'
        )
    diagnostics = Diagnostics("importance", problem, pareto_k=weights.pareto_k)
    return Samples(points.take(resample(weights.weights, draw_count, rng.random()), 0), diagnostics, log_integral)
