"""Predictive distributions of categorical, multivariate and circular responses, and the choice of class by family."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.categorical import Categorical
from rdpd._families.circular import VonMises
from rdpd._families.location_scale import Normal
from rdpd._families.multivariate import MultivariateNormal
from rdpd._postestimation.draw_summary import DrawSummary
from rdpd._postestimation.predictive import Predictive
from rdpd._postestimation.predictive_mixture import PredictiveMixture
from rdpd._postestimation.recalibration import RecalibratedPredictive, ScoreMap
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_numbers

NORMALIZATION_DRAW_COUNT = 4000


class UnorderedPredictive(Predictive):
    """A `Predictive` of a response that has no order, and so no cdf or quantiles."""

    def _compute_tail_probability(self, y: Array, indices: Array, is_upper: bool) -> Array:
        raise TypeError(
            f"Values of the {self._family.name} family have no order, so the cdf, quantiles and intervals are "
            "undefined. Use pdf or rvs."
        )

    _compute_quantile = _compute_tail_probability  # type: ignore[assignment]


class CategoricalPredictive(UnorderedPredictive):
    """A `Predictive` whose values are class labels."""

    _family: Categorical

    @cached_property
    def _log_probabilities(self) -> Array:
        """The normalized log probabilities, with shape (rows, classes)."""
        indices, codes = np.indices((self._mixture.rows, len(self._family.labels)))
        pooled = self._mixture.compute_log_density(codes.ravel().astype(np.float64), indices.ravel(), self.loss)
        return special.log_softmax(pooled.reshape(indices.shape), 1)

    def _compute_log_density(self, y: Array, indices: Array) -> Array:
        return self._log_probabilities[indices % self._mixture.rows, y.astype(np.intp)]

    def logpdf(self, z: Any) -> Any:
        """Return the log probability of class labels.

        Parameters
        ----------
        z : array_like
            Class labels, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The log probability of `z`, with the broadcast shape.
        """
        code_by_label = {label: code for code, label in enumerate(self._family.labels)}
        labels = np.asarray(z, object)
        if unknown_labels := [label for label in labels.flat if label not in code_by_label]:
            raise build_unknown_name_error("class", unknown_labels[0], map(str, code_by_label))
        return super().logpdf(np.vectorize(code_by_label.get, [float])(labels))

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """Draw independent random class labels.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape of the result, which must end with `shape`. The default is `shape`.
        random_state : int or numpy.random.Generator, optional
            The seed or the generator.

        Returns
        -------
        scalar or ndarray of shape `size`
            The labels.
        """
        cdf = np.exp(self._log_probabilities).cumsum(1)[:, :-1]
        uniforms = np.random.default_rng(random_state).random(self.shape if size is None else size)
        codes = self._map_values(lambda u, indices: (u[:, None] > cdf[indices % len(cdf)]).sum(1), uniforms, "size")
        return np.array(self._family.labels)[codes.astype(np.intp)]


class MultivariatePredictive(UnorderedPredictive):
    """A `Predictive` whose values are vectors, with the variables along the last axis."""

    _family: MultivariateNormal

    def _compute_pooled_log_density(self, y: Array, loss: str) -> Array:
        return self._mixture.compute_log_density(y, np.zeros(len(y), np.intp), loss)

    def _draw_proposals(self, draw_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return draws from the mixture, and the ratios of the pooled density to the mixture's, which are at most 2."""
        draw_indices = rng.choice(len(self._mixture.masses), draw_count, p=self._mixture.masses)
        mean, whitening = self._family.unpack(np.hstack(self._mixture.eta)[draw_indices])
        y = mean + np.linalg.solve(whitening, rng.standard_normal((*mean.shape, 1)))[..., 0]
        if self._is_mixture:
            return y, np.ones(draw_count)
        return y, np.exp(
            self._compute_pooled_log_density(y, self.loss) - self._compute_pooled_log_density(y, "squared")
        )

    @cached_property
    def _normalizing_constant(self) -> float:
        """The integral of the pooled density, by importance sampling from the mixture."""
        if self._is_mixture:
            return 1.0
        return self._draw_proposals(NORMALIZATION_DRAW_COUNT, np.random.default_rng(0))[1].mean()

    def logpdf(self, z: Any) -> Any:
        """Return the joint log density of the variables.

        Parameters
        ----------
        z : array_like of shape (..., variables)
            Values of the response vector.

        Returns
        -------
        float or ndarray of shape (...)
            The log density at `z`.
        """
        y = read_numbers(z, "z")
        if y.shape[-1:] != (self._family.size,):
            raise ValueError(f"z must have the {self._family.size} variables along its last axis; got shape {y.shape}.")
        with execution_context():
            pooled = self._compute_pooled_log_density(y.reshape(-1, y.shape[-1]), self.loss).reshape(y.shape[:-1])
            return np.where(np.isnan(y).any(-1), np.nan, pooled - np.log(self._normalizing_constant))[()]

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """Draw independent random vectors, by rejection sampling from the mixture over the posterior draws.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape of the result without its last axis. The default is one vector.
        random_state : int or numpy.random.Generator, optional
            The seed or the generator.

        Returns
        -------
        ndarray of shape (*size, variables)
            The vectors.
        """
        rng = np.random.default_rng(random_state)
        shape = () if size is None else tuple(np.atleast_1d(size))
        draw_count = int(np.prod(shape))
        max_ratio = 2 if self.loss == "absolute" else 1
        accepted = np.empty((0, self._family.size))
        while len(accepted) < draw_count:
            y, ratios = self._draw_proposals(draw_count - len(accepted) + 16, rng)
            accepted = np.vstack([accepted, y[rng.random(len(y)) * max_ratio < ratios]])
        return accepted[:draw_count].reshape(*shape, self._family.size)


@dataclass(frozen=True)
class CircularMixture(PredictiveMixture):
    """A mixture of angles within pi of `center`. SciPy would use a different interval for each draw."""

    center: float = 0.0

    def compute_tail_probability(self, t: Array, indices: Array, is_upper: bool) -> Array:
        # SciPy's cdf increases by 1 per period, so its differences give the probability of any arc.
        def compute_unwrapped_cdf(t: Array, indices: Array) -> Array:
            return self.masses @ self.build_distribution(indices).cdf(t[None])

        bounds = self.center + np.array([-np.pi, np.pi])
        cdf = self._map_chunks(compute_unwrapped_cdf, t.clip(*bounds), indices, len(t))
        cdf -= compute_unwrapped_cdf(bounds[:1], indices[:1])
        return (1 - cdf if is_upper else cdf).clip(0, 1)

    def draw_responses(self, indices: Array, rng: np.random.Generator) -> Array:
        return (super().draw_responses(indices, rng) - self.center + np.pi) % (2 * np.pi) + self.center - np.pi


def build_predictive(
    mixture: PredictiveMixture, loss: str, shape: Sequence[int], score_map: ScoreMap | None = None
) -> Predictive:
    """Return the `Predictive` for the family of `mixture`, recalibrated by `score_map` if there is one."""
    if score_map:
        return RecalibratedPredictive(mixture, loss, tuple(shape), score_map)
    if isinstance(mixture.family, Categorical):
        return CategoricalPredictive(mixture, loss, tuple(shape))
    if isinstance(mixture.family, MultivariateNormal):
        return MultivariatePredictive(mixture, loss, tuple(shape))
    if isinstance(mixture.family, VonMises):
        mixture = CircularMixture(mixture.family, mixture.eta, mixture.masses, center=float(np.median(mixture.eta[0])))
    return Predictive(mixture, loss, tuple(shape))


def compute_predictive_intervals(
    mixture: PredictiveMixture, level: float, is_for_mean: bool, score_map: ScoreMap | None = None
) -> Array:
    """Return equal-tailed intervals of a new observation or, if `is_for_mean`, of its mean.

    The first axis has length `mixture.rows`, and the last holds the lower and upper limits.
    """
    family = mixture.family
    if isinstance(family, MultivariateNormal):  # marginal intervals for each variable
        mean, whitening = family.unpack(np.hstack(mixture.eta))
        log_sd = np.log(np.hypot.reduce(np.linalg.inv(whitening), 2))
        marginals = PredictiveMixture(Normal(), [mean, log_sd], mixture.masses)
        return compute_predictive_intervals(marginals, level, is_for_mean)[None]
    if is_for_mean:
        means = np.asarray(family.compute_mean(mixture.eta, mixture.trials))
        return DrawSummary(means, mixture.masses if np.ptp(mixture.masses) else None).compute_interval(level)
    if isinstance(family, Categorical):
        raise TypeError(
            'Classes have no order, so their interval is undefined. Use kind="mean" for intervals of the probabilities.'
        )
    if not any(values.shape[1] > 1 for values in mixture.eta) or len(mixture.masses) < 100:
        return _compute_limits(mixture, level, score_map)
    # If a row's distribution varies little over the draws, only the first two moments of eta matter: the higher ones
    # change a limit by less than its Monte Carlo error. The other rows are recomputed from all the draws.
    reduced = mixture.reduce_to_sigma_points()
    limits = _compute_limits(reduced, level, score_map)
    # The scores at the limits understate the variation under a heavy tail, and if one count has a probability near 1.
    probes = [limits[:, 0], limits[:, 1] - 1 if family.is_discrete else limits[:, 1]]
    if family.is_heavy_tailed:
        probes.append(limits.mean(1))
    score_sds = np.max([reduced.compute_score_sd(y) for y in probes], 0)
    if family.is_discrete:
        score_sds = np.maximum(score_sds, reduced.eta[0].std(0) / 4)
    is_accurate = score_sds * max(special.ndtri((1 + level) / 2), 2) < 0.65
    if not is_accurate.all():
        limits[~is_accurate] = _compute_limits(mixture.select_rows(np.flatnonzero(~is_accurate)), level, score_map)
    return limits


def _compute_limits(mixture: PredictiveMixture, level: float, score_map: ScoreMap | None) -> Array:
    """Return the equal-tailed intervals of `mixture`, with shape (rows, 2)."""
    predictive = build_predictive(mixture, "squared", [mixture.rows], score_map)
    return np.column_stack(predictive.interval(level)).astype(np.float64)
