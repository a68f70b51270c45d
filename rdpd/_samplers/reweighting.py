"""Draws of a new posterior from those of a previous one, by importance weights."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rdpd._core.target import Target
from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._kernels.simd.weights import normalize, resample
from rdpd._samplers.importance import score_proposal
from rdpd._samplers.polynomial_surrogate import fit_polynomial_surrogate
from rdpd._samplers.posterior import PosteriorSamples, SampleOptions
from rdpd._samplers.proposal import Proposal
from rdpd._samplers.samples import Diagnostics
from rdpd._samplers.surrogate_error import estimate_surrogate_error
from rdpd._samplers.weights import compute_importance_weights
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

MIN_EFFICIENCY = 0.5
MIN_DRAW_COUNT = 200  # fewer can't show the tail of the weights
MIN_ROWS_PER_PARAMETER = 10  # with fewer, one more row can open a tail that no previous draw visited
MAX_UNCOVERED_MASS = 1e-3  # of the new posterior, beyond the range of the previous draws


class ScoredDraws(NamedTuple):
    points: Array  # in a target's coordinates
    log_density: Array  # of psi, unnormalized
    surrogate_error: float  # 0 if the log density is exact


class DrawPool(NamedTuple):
    """The last draws that a sampler made. Each reweighting starts from them, so resampling errors don't accumulate."""

    psi: Array
    values: Array  # of the user's parameters
    scored: ScoredDraws
    log_integral: float | None
    is_exact: bool  # the sampler evaluated the exact likelihood


def _score_draws(
    posterior_spec: PosteriorSpec, target: Target, psi: Array, allows_exact: bool, executor: Executor
) -> ScoredDraws | None:
    """Evaluate `target` at `psi`. Return None if that needs the exact likelihood, unless `allows_exact`."""
    coordinates = posterior_spec.state.problem.coordinates
    to_psi = coordinates.matrix @ target.basis_matrix
    units = np.abs(to_psi).max(1)
    points = (psi - coordinates.to_psi(target.origin)) / units @ np.linalg.inv(to_psi / units[:, None]).T
    target = replace(target, surrogate=target.surrogate or fit_polynomial_surrogate(target, len(points), executor))
    error = estimate_surrogate_error(target, points, executor) if target.surrogate else np.inf
    uses_surrogate = error < 0.5 / math.sqrt(len(points))
    if not (uses_surrogate or allows_exact):
        return None
    densities = [target.surrogate if uses_surrogate else target.likelihood, *target.log_prior_terms]
    log_density = sum(executor.compute_values(density, points) for density in densities) - np.linalg.slogdet(to_psi)[1]
    is_inside = ((points >= target.lower) & (points <= target.upper)).all(1)
    return ScoredDraws(points, np.where(is_inside, log_density, -np.inf), error if uses_surrogate else 0.0)


def _get_pool(samples: PosteriorSamples, executor: Executor) -> DrawPool | None:
    """Return the pool of `samples`, which is computed on first use."""
    if samples.pool is None:
        psi = samples.posterior_spec.state.problem.coordinates.to_psi(samples.theta)
        # Draws that were made on a surrogate are far cheaper to make again than to evaluate exactly.
        is_exact = samples.diagnostics.expansion_error is None
        target = samples.posterior_spec.build_target(len(psi))
        if scored := _score_draws(samples.posterior_spec, target, psi, is_exact, executor):
            samples.pool = DrawPool(psi, samples.values, scored, samples.log_integral, is_exact)
    return samples.pool


def _covers_target(target: Target, points: Array, rng: np.random.Generator, executor: Executor) -> bool:
    """Probe for a mode or a plateau outside the range of `points`, which their weights can't reveal."""
    if len(target.modes) == 1 and not target.defensive_component:
        return True
    batch = score_proposal(Proposal.for_target(target, rng), target.build_density(), 1000, rng, executor)
    margin = np.ptp(points, 0) / 10
    is_uncovered = ((batch.points < points.min(0) - margin) | (batch.points > points.max(0) + margin)).any(1)
    return bool(normalize(batch.log_weights)[0] @ is_uncovered < MAX_UNCOVERED_MASS)


def _can_reweight(previous: PosteriorSamples, names: list[str]) -> bool:
    state = previous.posterior_spec.state
    return (
        previous.diagnostics.trusted
        and previous.diagnostics.method not in ("laplace", "enumeration")
        and state.expectations.is_regular
        and len(previous.values) >= MIN_DRAW_COUNT
        and list(state.problem.coordinates.names) == names
        and state.problem.likelihood.row_count >= MIN_ROWS_PER_PARAMETER * len(names)
    )


def reweight_samples(
    previous: PosteriorSamples,
    posterior_spec: PosteriorSpec,
    options: SampleOptions,
    rng: np.random.Generator,
    executor: Executor,
) -> PosteriorSamples | None:
    """Return draws of `posterior_spec` that are resampled from `previous`; None if the weights are not sound."""
    coordinates = posterior_spec.state.problem.coordinates
    if not _can_reweight(previous, list(coordinates.names)) or (pool := _get_pool(previous, executor)) is None:
        return None
    # Some models whiten psi by their data, so that the same values no longer mean the same parameters.
    if coordinates.joint_transform and not np.allclose(coordinates.from_psi(pool.psi[:8]), pool.values[:8], 1e-9, 0):
        return None
    target = posterior_spec.build_target(options.draw_count)
    if (scored := _score_draws(posterior_spec, target, pool.psi, pool.is_exact, executor)) is None:
        return None
    log_weights = scored.log_density - pool.scored.log_density
    if not (np.isfinite(log_weights).any() and (log_weights < np.inf).all()):
        return None
    weights, log_mean = compute_importance_weights(log_weights)
    is_efficient = weights.sound and weights.ess > MIN_EFFICIENCY * options.draw_count
    if not (is_efficient and _covers_target(target, scored.points, rng, executor)):
        return None
    theta = target.to_theta(scored.points[resample(weights.weights, options.draw_count, rng.random())])
    error = scored.surrogate_error + pool.scored.surrogate_error
    diagnostics = Diagnostics("reweighting", pareto_k=weights.pareto_k, expansion_error=error or None)
    log_integral = None if pool.log_integral is None else pool.log_integral + log_mean
    values = coordinates.to_user(theta)
    return PosteriorSamples(options, values, diagnostics, theta, posterior_spec, log_integral, pool=pool)
