"""Draws from a normal approximation, which is checked against the exact density."""

import math

import numpy as np
from scipy import special

from rdpd._core.target import Target
from rdpd._kernels.densities import compute_squared_norms
from rdpd._kernels.simd.weights import normalize
from rdpd._samplers.importance import MIN_PROPOSAL_COUNT, PILOT_THRESHOLD_NS, compute_gradients
from rdpd._samplers.proposal import NORMAL_DF, Component, Proposal
from rdpd._samplers.samples import Diagnostics, Samples
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

MAX_DISTANCE = 0.2  # in total variation, which bounds the error of any probability
MIN_CHECK_POINT_COUNT = 100  # the standard error of a distance near MAX_DISTANCE is then about 0.02
REFIT_DISTANCE = 0.1  # above this, the approximation at the mode is refitted
MAX_REFIT_COUNT = 8
MIN_BOUND_GAIN = 0.05  # in the evidence lower bound; refitting stops at a smaller gain


class BoundedNormal:
    """A normal distribution in which each coordinate, given the previous ones, is truncated to the target's bounds."""

    def __init__(self, target: Target, center: Array, factor: Array) -> None:
        self.center = center
        self.lower = target.lower
        self.upper = target.upper
        self.bounded_axes = np.flatnonzero(np.isfinite(self.lower) | np.isfinite(self.upper)).tolist()
        if self.bounded_axes:  # the conditional distributions need a lower triangular factor
            factor = np.linalg.qr(factor.T, mode="r").T
            factor = factor * np.sign(factor.diagonal())
        self.factor = factor

    def _compute_limits(self, z: Array, axis: int) -> tuple[Array, Array]:
        """Return the bounds of column `axis` of the whitened points `z`, given their previous columns."""
        means = self.center[axis] + z[:, :axis] @ self.factor[axis, :axis]
        sd = self.factor[axis, axis]
        return (self.lower[axis] - means) / sd, (self.upper[axis] - means) / sd

    def transform_noise(self, noise: Array) -> Array:
        """Return a draw for each row of the standard normal `noise`."""
        z = noise.copy()
        for axis in self.bounded_axes:
            signs, log_near, log_far = _compute_log_tails(*self._compute_limits(z, axis))
            fractions = signs * noise[:, axis]
            log_cdf = np.logaddexp(log_far + special.log_ndtr(-fractions), log_near + special.log_ndtr(fractions))
            z[:, axis] = signs * special.ndtri_exp(log_cdf)
        return (self.center + z @ self.factor.T).clip(self.lower, self.upper)

    def compute_log_density(self, points: Array) -> Array:
        """Return the normalized log density at `points`, which must be within the bounds."""
        z = (points - self.center) @ np.linalg.inv(self.factor).T
        log_density = -(compute_squared_norms(z) + z.shape[1] * math.log(math.tau)) / 2
        for axis in self.bounded_axes:
            _, log_near, log_far = _compute_log_tails(*self._compute_limits(z, axis))
            log_density -= log_near + np.log(-np.expm1(log_far - log_near))
        return log_density - np.linalg.slogdet(self.factor)[1]


def _compute_log_tails(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Return signs that reflect each interval toward the lower tail, and the log cdf at its upper and lower ends there.

    The standard normal cdf keeps its precision only in that tail.
    """
    signs = np.where(lower > -upper, -1.0, 1.0)
    ends = signs * [lower, upper]
    return signs, special.log_ndtr(ends.max(0)), special.log_ndtr(ends.min(0))


def _estimate_distance(normal: BoundedNormal, target: Target, rng: np.random.Generator, executor: Executor) -> float:
    """Return the total variation distance between `normal` and `target`, by importance sampling.

    Half of the points come from a proposal that covers the other modes and the tails.
    """
    density = target.build_density()
    proposal = Proposal.for_target(target, rng)
    affordable_count = np.inf if proposal.is_mixture else PILOT_THRESHOLD_NS / max(density.cost_ns, 1)
    half_count = int(np.clip(affordable_count, MIN_CHECK_POINT_COUNT, MIN_PROPOSAL_COUNT)) // 2
    own_points = normal.transform_noise(rng.standard_normal((half_count, target.dimension)))
    points = np.vstack([own_points, proposal.sample(half_count, rng)[0]])
    log_normal = np.where(target.contains(points), normal.compute_log_density(points), -np.inf)
    log_mixture = np.logaddexp(log_normal, proposal.compute_log_density(points)) - math.log(2)
    weights, _, log_integral = normalize(executor.compute_values(density, points) - log_mixture)
    distance = np.abs(weights - normalize(log_normal - log_mixture)[0]).sum() / 2
    return float(distance) if np.isfinite(log_integral + distance) else 1.0


def _refit_normal(normal: BoundedNormal, target: Target, rng: np.random.Generator, executor: Executor) -> BoundedNormal:
    """Return a normal with an evidence lower bound at least that of `normal`, by matching the gradients of `target`.

    This uses the average curvature over the draws. That at the mode is misleading if the posterior is skewed, and is 0
    or infinite along a direction that only a Laplace prior determines.
    """
    density = target.build_density()
    noise = rng.standard_normal((max(100, 3 * target.dimension), target.dimension))
    noise = np.vstack([noise, -noise])

    def compute_bound(candidate: BoundedNormal) -> float:
        points = candidate.transform_noise(noise)
        bound = (executor.compute_values(density, points) - candidate.compute_log_density(points)).mean()
        return bound if np.isfinite(bound) else -np.inf

    # A target's coordinates are scaled by the likelihood's curvature and the priors' interquartile ranges.
    candidates = [normal, BoundedNormal(target, normal.center, np.eye(target.dimension))]
    best_bound, best = max(((compute_bound(each), each) for each in candidates), key=lambda pair: pair[0])
    for _ in range(MAX_REFIT_COUNT if target.is_continuous else 0):
        points = best.transform_noise(noise)
        gradients = compute_gradients(density, points, executor)
        if not np.isfinite(gradients).all():
            break
        if (match := Component(best.center, best.factor, NORMAL_DF).match_gradients(points, gradients)) is None:
            break
        candidate = BoundedNormal(target, match.center, match.factor)
        if not (bound := compute_bound(candidate)) > best_bound + MIN_BOUND_GAIN:
            return candidate if bound > best_bound else best
        best = candidate
        best_bound = bound
    return best


def sample_by_laplace(target: Target, draw_count: int, rng: np.random.Generator, executor: Executor) -> Samples:
    """Return draws from the normal approximation at the main mode or, if that is inaccurate, from a refitted one."""
    noise = rng.standard_normal((draw_count, target.dimension))
    normal = BoundedNormal(target, target.modes[0].center, target.modes[0].factor)
    distance = _estimate_distance(normal, target, rng, executor)
    if distance > REFIT_DISTANCE:
        normal = _refit_normal(normal, target, rng, executor)
        distance = _estimate_distance(normal, target, rng, executor)
    problem = None
    if distance > MAX_DISTANCE:
        problem = (
            f"The normal approximation is at a total variation distance of {distance:.2f} from the "
            f'posterior (threshold {MAX_DISTANCE}). Use method="auto".'
        )
    return Samples(normal.transform_noise(noise), Diagnostics("laplace", problem))
