"""The No-U-Turn sampler (NUTS).

A multimodal target adds independence Metropolis proposals after each trajectory; a discontinuous one uses only those.
"""

from functools import partial

import numpy as np

from rdpd._core.target import Target
from rdpd._kernels.densities import Affine, Callback
from rdpd._kernels.nuts import Chain
from rdpd._kernels.simd.weights import normalize
from rdpd._samplers.convergence import compute_ess, compute_rhat
from rdpd._samplers.importance import Batch
from rdpd._samplers.proposal import Component, Proposal
from rdpd._samplers.samples import Diagnostics, Samples, get_chain_count
from rdpd._utils.arrays import Array
from rdpd._utils.execution import CHUNK_DURATION_NS, Executor

WARMUP_STEP_COUNT = 150
INDEPENDENCE_PROPOSAL_COUNT = 8  # per trajectory
THINNING_FACTORS = (1, 4, 16)  # tried in order until the chains converge
MIN_STEP_COUNT = 250  # per chain; the diagnostics of shorter chains are unreliable


class ChainGroup:
    """Chains that run in the coordinates that whiten `metric`, with optional independence moves from `proposal`."""

    def __init__(
        self,
        target: Target,
        metric: Component,
        proposal: Proposal | None,
        initial_points: Array,
        rng: np.random.Generator,
    ) -> None:
        self.metric = metric
        self.proposal = proposal
        self.density = target.build_density()
        self.generators = rng.spawn(len(initial_points))
        whitened_density = Affine(self.density, metric.center, metric.factor)
        step_size = target.dimension**-0.25 if target.is_continuous else 0.0  # 0 disables the trajectories
        self.chains = [
            Chain(whitened_density, metric.whiten_points(point), generator, step_size)
            for point, generator in zip(initial_points, self.generators)
        ]
        self.proposal_density = proposal and Affine(
            Callback(proposal.compute_log_density, target.dimension), metric.center, metric.factor
        )

    def count_divergences(self) -> int:
        """Return the number of divergent trajectories in all the chains so far."""
        return sum(chain.divergences for chain in self.chains)

    def _advance_chain(self, step_count: int, is_warmup: bool, chain_index: int) -> Array:
        """Advance one chain by `step_count` steps, and return its points in whitened coordinates."""
        if self.proposal is None:
            return self.chains[chain_index].advance(step_count, is_warmup)
        shape = (step_count, INDEPENDENCE_PROPOSAL_COUNT)
        points, log_proposal = self.proposal.sample(shape[0] * shape[1], self.generators[chain_index])
        log_weights = (self.density.compute_values(points) - log_proposal).reshape(shape)
        candidates = self.metric.whiten_points(points).reshape(*shape, -1)
        return self.chains[chain_index].advance(step_count, is_warmup, self.proposal_density, candidates, log_weights)

    def advance_chains(self, step_count: int, executor: Executor, is_warmup: bool = False) -> Array:
        """Advance every chain by `step_count` steps, and return the points with shape (chain, step, dimension)."""
        step_cost_ns = 50 * self.density.cost_ns + 2000  # a trajectory takes about 15 gradient evaluations
        max_length = int(np.clip(3 * CHUNK_DURATION_NS / step_cost_ns, 1, 500))
        chunk_lengths = [min(max_length, step_count - start) for start in range(0, step_count, max_length)]
        chunks = [
            executor.map(
                partial(self._advance_chain, length, is_warmup),
                range(len(self.chains)),
                None,
                length * len(self.chains) * step_cost_ns,
            )
            for length in executor.track_progress(
                chunk_lengths, len(chunk_lengths), "Warming up" if is_warmup else "Sampling"
            )
        ]
        if is_warmup:
            for chain in self.chains:
                chain.end_warmup()
        return np.concatenate(chunks, axis=1) @ self.metric.factor.T + self.metric.center


def sample_by_nuts(
    target: Target, batch: Batch, draw_count: int, rng: np.random.Generator, executor: Executor
) -> Samples:
    """Return `draw_count` draws; `batch` supplies the initial points, the metric and the independence proposal."""
    chain_count = get_chain_count(draw_count)
    chain_length = draw_count // chain_count
    proposal = batch.proposal if batch.proposal.is_mixture or not target.is_continuous else None
    initial_points = (
        batch.points[rng.choice(len(batch.points), chain_count, p=normalize(batch.log_weights)[0])]
        if batch.efficiency
        else np.tile(target.modes[0].center, (chain_count, 1))
    )
    group = ChainGroup(target, batch.proposal.components[0], proposal, initial_points, rng)
    points = group.advance_chains(WARMUP_STEP_COUNT, executor, is_warmup=True)
    for thinning in THINNING_FACTORS:
        if not proposal and (thinning > 1 or batch.efficiency < 0.2):
            history = points[:, points.shape[1] // 4 :].reshape(-1, target.dimension)
            metric = group.metric._replace(df=1e3).refit(history, np.ones(len(history)))
            group = ChainGroup(target, metric, None, points[:, -1], rng)
            group.advance_chains(WARMUP_STEP_COUNT, executor, is_warmup=True)
        step_count = max(chain_length, MIN_STEP_COUNT) * thinning
        previous_divergence_count = group.count_divergences()
        points = group.advance_chains(step_count, executor)[:, ::thinning]
        rhat = compute_rhat(points).max()
        # Chains that never leave one point have an R-hat of 1 and no autocorrelation.
        has_moved = np.ptp(points, (0, 1)).all()
        efficiency = compute_ess(points).min() / points[..., 0].size if has_moved else 0.0
        if rhat < 1.02 and efficiency > 0.2:
            break
    divergence_count = group.count_divergences() - previous_divergence_count
    problem = None
    if not (rhat < 1.05 and efficiency > 0.05):
        problem = (
            f"The chains did not converge (R-hat {rhat:.2f}, effective sample size {efficiency:.1%} of the draws). "
            "Specify a more informative prior."
        )
    # Independence proposals cover the regions in which trajectories diverge.
    elif divergence_count > 0.02 * step_count * chain_count and not proposal:
        problem = (
            f"{divergence_count} of {step_count * chain_count} trajectories diverged. Specify a more informative prior."
        )
    diagnostics = Diagnostics("mcmc", problem, divergences=divergence_count)
    return Samples(points[:, :chain_length].reshape(-1, target.dimension), diagnostics)
