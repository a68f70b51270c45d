"""Dispatch to a sampler by name, and automatic selection of a sampler."""

import math
from dataclasses import replace

import numpy as np

from rdpd._core.target import Target
from rdpd._samplers.importance import Batch, adapt_proposal, sample_by_importance, score_proposal
from rdpd._samplers.laplace import sample_by_laplace
from rdpd._samplers.nuts import sample_by_nuts
from rdpd._samplers.polynomial_surrogate import fit_polynomial_surrogate
from rdpd._samplers.quadrature import sample_by_quadrature
from rdpd._samplers.samples import Samples
from rdpd._samplers.surrogate_error import estimate_surrogate_error
from rdpd._utils.execution import Executor

METHODS = ("auto", "importance", "mcmc", "quadrature", "laplace")
MIN_EFFICIENCY = 0.04  # below this, NUTS is cheaper than importance sampling


def draw_samples(target: Target, method: str, draw_count: int, rng: np.random.Generator, executor: Executor) -> Samples:
    """Return `draw_count` equally weighted draws from `target`; `method` is one of `METHODS`."""
    if method == "auto":
        samples = sample_surrogate(target, draw_count, rng, executor)
        if not samples and target.refine:
            samples = sample_surrogate(target.refine(), draw_count, rng, executor)
        if not samples and (polynomial := fit_polynomial_surrogate(target, draw_count, executor)):
            # A grid's corners lie outside the polynomial's domain, where each point needs an exact evaluation.
            samples = sample_surrogate(replace(target, surrogate=polynomial), draw_count, rng, executor, use_grid=False)
        return samples or _sample_exact_density(target, draw_count, rng, executor)
    if method == "quadrature":
        return sample_by_quadrature(target, draw_count, rng, executor)
    if method == "laplace":
        return sample_by_laplace(target, draw_count, rng, executor)
    sampler = sample_by_importance if method == "importance" else sample_by_nuts
    return sampler(target, adapt_proposal(target, draw_count, rng, executor), draw_count, rng, executor)


def _sample_exact_density(target: Target, draw_count: int, rng: np.random.Generator, executor: Executor) -> Samples:
    """Return draws by quadrature or else importance sampling if their diagnostics pass, and otherwise by NUTS."""
    if target.dimension <= 2 and target.is_continuous:
        grid_samples = sample_by_quadrature(target, draw_count, rng, executor)
        if grid_samples.diagnostics.trusted:
            return grid_samples
    batch = adapt_proposal(target, draw_count, rng, executor)
    samples = _try_importance_sampling(target, batch, MIN_EFFICIENCY, draw_count, rng, executor)
    return samples or sample_by_nuts(target, batch, draw_count, rng, executor)


def _try_importance_sampling(
    target: Target, batch: Batch, min_efficiency: float, draw_count: int, rng: np.random.Generator, executor: Executor
) -> Samples | None:
    """Return importance samples that pass their diagnostics, or None. A failure is retried with a wider proposal."""
    for is_retry in False, True:
        if is_retry:  # degenerate weights often mean only that the proposal's tails are too light
            batch = score_proposal(
                batch.proposal.widen_tails(), target.build_density(), len(batch.points), rng, executor
            )
        if batch.efficiency <= min_efficiency:
            break
        samples = sample_by_importance(target, batch, draw_count, rng, executor)
        if samples.diagnostics.trusted:
            return samples
    return None


def sample_surrogate(
    target: Target, draw_count: int, rng: np.random.Generator, executor: Executor, use_grid: bool = True
) -> Samples | None:
    """Return draws with `target.surrogate` as the likelihood, or None if its error exceeds the Monte Carlo error."""
    if target.surrogate is None:
        return None
    surrogate_target = replace(target, likelihood=target.surrogate)
    if target.dimension <= 2 and use_grid:
        samples: Samples | None = sample_by_quadrature(surrogate_target, draw_count, rng, executor)
    else:
        batch = adapt_proposal(surrogate_target, draw_count, rng, executor)
        samples = _try_importance_sampling(surrogate_target, batch, 0.2, draw_count, rng, executor)
    if not (samples and samples.diagnostics.trusted):
        return None
    error = estimate_surrogate_error(target, samples.points, executor)
    if error > 1 / math.sqrt(draw_count):
        return None
    return samples._replace(diagnostics=replace(samples.diagnostics, expansion_error=error))
