"""An adaptive proposal distribution: a mixture of multivariate Student t distributions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from rdpd._core.target import DefensiveComponent, Target
from rdpd._kernels.densities import apply_affine, compute_squared_norms
from rdpd._kernels.simd.variates import draw_student_t
from rdpd._utils.arrays import Array

HEAVY_TAIL_DF = 5.0  # for components that cover the mass far from a mode
NORMAL_DF = 1e8  # represents a normal distribution


class Component(NamedTuple):
    """A multivariate Student t distribution with scale matrix factor @ factor.T."""

    center: Array
    factor: Array
    df: float
    has_identity_factor: bool = False

    def whiten_points(self, points: Array) -> Array:
        """Return `points` in the coordinates in which this distribution has center 0 and identity scale."""
        return (points - self.center) @ np.linalg.inv(self.factor).T

    def _convert_to_log_density(self, log_distances: Array) -> Array:
        """Return the log density, given log(1 + squared Mahalanobis distance / df)."""
        d = len(self.center)
        constant = math.lgamma((self.df + d) / 2) - math.lgamma(self.df / 2) - d / 2 * math.log(self.df * math.pi)
        if not self.has_identity_factor:
            constant -= np.linalg.slogdet(self.factor)[1]
        return constant - (self.df + d) / 2 * log_distances

    def compute_log_density(self, points: Array) -> Array:
        return self._convert_to_log_density(np.log1p(compute_squared_norms(self.whiten_points(points)) / self.df))

    def sample(self, point_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return `point_count` independent points and their log densities."""
        center = self.center if self.has_identity_factor else np.zeros(len(self.center))
        z, log_distances = draw_student_t(rng, point_count, center, self.df, self.df >= NORMAL_DF)
        points = z if self.has_identity_factor else apply_affine(z, self.center, self.factor)
        return points, self._convert_to_log_density(log_distances)

    def refit(self, points: Array, weights: Array) -> "Component":
        """Take one EM step. A small effective sample size of `weights` shrinks the scale toward the current one."""
        d = len(self.center)
        z = self.whiten_points(points)
        weights = weights / weights.sum()
        ess = 1 / (weights @ weights)
        weights = weights * (self.df + d) / (self.df + compute_squared_norms(z))
        shift = weights @ z / weights.sum()
        z -= shift
        scatter = (z.T * weights) @ z / weights.sum()
        sample_weight = ess / (ess + d * d / 2 + 2)
        scatter = sample_weight * scatter + (1 - sample_weight) * np.diag((ess * scatter.diagonal() + 5) / (ess + 5))
        return Component(self.center + self.factor @ shift, self.factor @ np.linalg.cholesky(scatter), self.df)

    def match_gradients(self, points: Array, gradients: Array) -> "Component | None":
        """Fit the center and scale by score matching; return None if the precision is not positive definite.

        Unlike weighted moments, score matching is accurate in high dimensions.
        """
        centered = points - points.mean(0)
        hessian = np.linalg.solve(centered.T @ centered, centered.T @ gradients)
        eigenvalues, eigenvectors = np.linalg.eigh(-(hessian + hessian.T) / 2)
        if not eigenvalues[0] > 0:
            return None
        factor = eigenvectors / np.sqrt(eigenvalues)
        return Component(points.mean(0) + factor @ (factor.T @ gradients.mean(0)), factor, self.df)


@dataclass(frozen=True)
class Proposal:
    """A mixture of Student t components and an optional defensive component."""

    components: Sequence[Component]
    probabilities: Array  # the last belongs to `defensive_component`, if there is one
    defensive_component: DefensiveComponent | None = None

    @classmethod
    def for_target(cls, target: Target, rng: np.random.Generator) -> "Proposal":
        """Return the initial proposal, which has a component at each mode of `target`."""
        df = target.tail_df if target.tail_df < 500 + 20 * target.dimension else NORMAL_DF
        components = [Component(mode.center, mode.factor, df, mode.is_standard) for mode in target.modes]
        if len(components) == 1 and not target.defensive_component:
            return cls(components, np.ones(1))
        weights = 0.05 + special.softmax([mode.log_mass for mode in target.modes])
        if target.defensive_component:
            # Add components with geometrically spaced scales between the main mode's and the prior's, to cover
            # posterior mass at intermediate distances.
            main = components[0]
            ratio = np.clip(np.median(np.abs(main.whiten_points(target.defensive_component.sample(64, rng)))), 8, 1e6)
            scale_factors = np.geomspace(1, ratio, min(round(math.log(ratio, 3)), 5) + 1, endpoint=False)[1:]
            components += [Component(main.center, main.factor * scale, HEAVY_TAIL_DF) for scale in scale_factors]
            weights = np.concatenate([weights, np.full(len(scale_factors), 0.3 / len(scale_factors)), [0.2]])
        return cls(components, weights / weights.sum(), target.defensive_component)

    @property
    def is_mixture(self) -> bool:
        return len(self.probabilities) > 1

    def _compute_log_joint(self, points: Array) -> Array:
        """Return log(probability * density) with shape (components, points)."""
        log_densities = [component.compute_log_density(points) for component in self.components]
        if self.defensive_component:
            log_densities.append(self.defensive_component.log_density(points))
        return np.array(log_densities) + np.log(self.probabilities)[:, None]

    def compute_log_density(self, points: Array) -> Array:
        # NUTS calls this at every step, where the overhead of `special.logsumexp` would dominate.
        log_joint = self._compute_log_joint(points)
        maxima = log_joint.max(0)
        return maxima + np.log(np.exp(log_joint - maxima).sum(0))

    def sample(self, point_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return `point_count` independent points and their log densities."""
        if not self.is_mixture:
            return self.components[0].sample(point_count, rng)
        point_counts = rng.multinomial(point_count, self.probabilities)
        blocks = [component.sample(count, rng)[0] for component, count in zip(self.components, point_counts)]
        if self.defensive_component:
            blocks.append(self.defensive_component.sample(point_counts[-1], rng))
        points = np.vstack(blocks)[rng.permutation(point_count)]
        return points, self.compute_log_density(points)

    def widen_tails(self) -> "Proposal":
        """Return a proposal whose components have 1.2 times the scale and at most 3 degrees of freedom."""
        return replace(self, components=[Component(c.center, 1.2 * c.factor, min(c.df, 3.0)) for c in self.components])

    def refit(self, points: Array, weights: Array) -> "Proposal":
        """Return the proposal after one EM step on `points`, whose importance `weights` sum to 1."""
        points = points[weights > 0]
        weights = weights[weights > 0]
        if not self.is_mixture:
            # A poor fit suggests skewness or a funnel, which heavier tails cover.
            df = min(self.components[0].df, 4.0 + 3 * points.shape[1])
            return replace(self, components=[self.components[0]._replace(df=df).refit(points, weights)])
        responsibilities = np.exp(self._compute_log_joint(points) - self.compute_log_density(points)) * weights
        components = [
            component.refit(points, component_weights) if component_weights.sum() > 1e-3 else component
            for component, component_weights in zip(self.components, responsibilities)
        ]
        # Every component keeps a positive probability, so that mass that no point has found can still be proposed.
        masses = responsibilities.sum(1) + 0.02
        if self.defensive_component:
            masses[-1] += 0.05
        return replace(self, components=components, probabilities=masses / masses.sum())
