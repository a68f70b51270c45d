"""The mixture of a family's distributions over posterior draws of its linear predictors, for one or more rows."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors
from rdpd._families.location_scale import Normal
from rdpd._kernels.simd.predictive import MAX_POINTS, compute_log_power_mean
from rdpd._postestimation.draw_summary import DrawSummary
from rdpd._postestimation.inversion import invert_tail_probability
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.execution import execution_context

CHUNK_ELEMENT_COUNT = 1 << 18  # draws times points that are evaluated at once
POWER_BY_LOSS = {"squared": 1.0, "zero-one": 1.0, "hellinger": 0.5}  # of the power mean that pools the densities
LOG_ZERO_THRESHOLD = -1e100  # the kernels represent a density of 0 by a finite log density below this


@dataclass(frozen=True)
class PredictiveMixture:
    """A mixture with one component per draw. Methods take vectors of working responses `t` and their row `indices`."""

    family: Family
    eta: Sequence[Array]  # each has shape (draws, rows), or (draws, 1) if it is constant across rows
    masses: Array  # shape (draws,)
    trials: Array | None = None

    @classmethod
    def from_draws(
        cls, family: Family, eta: LinearPredictors, masses: Array, trials: Array | None = None
    ) -> "PredictiveMixture":
        """Return the mixture with each element of `eta` broadcast over the draws."""
        matrices = [np.atleast_2d(np.asarray(values, np.float64)) for values in eta]
        if trials is not None and len(trials) and (trials == trials[0]).all():
            trials = trials[:1]
        return cls(family, [np.broadcast_to(m, (len(masses), m.shape[1])) for m in matrices], masses, trials)

    @property
    def rows(self) -> int:
        """The number of rows, or 1 if all rows have the same distribution."""
        return max(1 if self.trials is None else len(self.trials), *(values.shape[1] for values in self.eta))

    def get_eta(self, indices: Array) -> list[Array]:
        return [values if values.shape[1] == 1 else values[:, indices] for values in self.eta]

    def get_trials(self, indices: Array) -> Array | None:
        return None if self.trials is None else self.trials[indices % len(self.trials)]

    def select_rows(self, indices: Array) -> "PredictiveMixture":
        return replace(self, eta=self.get_eta(indices), trials=self.get_trials(indices))

    def thin_draws(self, draw_count: int) -> "PredictiveMixture":
        """Return the mixture of a stratified subsample of at most `draw_count` draws."""
        indices = (
            np.unique(self.masses.cumsum().searchsorted((np.arange(draw_count) + 0.5) / draw_count))
            if np.ptp(self.masses)
            else select_stratified_indices(len(self.masses), draw_count)
        )
        masses = self.masses[indices]
        return replace(self, eta=[values[indices] for values in self.eta], masses=masses / masses.sum())

    def reduce_to_median(self) -> "PredictiveMixture":
        """Return a mixture of one component, at the approximate posterior median of each linear predictor."""
        medians = [np.median(values, 0, keepdims=True) for values in self.thin_draws(31).eta]
        return replace(self, eta=medians, masses=np.ones(1))

    def reduce_to_sigma_points(self) -> "PredictiveMixture":
        """Return a mixture of 2^len(eta) components that matches each row's mean and covariance of `eta`."""
        # Linear predictors that are constant across rows are factorized first, so that they stay constant.
        order = sorted(range(len(self.eta)), key=lambda k: (self.eta[k].shape[1] > 1, -k))
        signs = np.array(list(itertools.product([-1, 1], repeat=len(order)))).T[..., None]
        eta = list(self.eta)
        deviations: list[Array] = []
        cholesky: list[list[Array]] = []  # lower triangular; each entry is a vector over the rows of data
        for k in order:
            mean = self.masses @ self.eta[k]
            deviations.append(self.eta[k] - mean)
            deviations[-1] *= np.sqrt(self.masses)[:, None]
            entries: list[Array] = []
            cholesky.append(entries)
            for deviation, other in zip(deviations, cholesky):
                residual = np.einsum("i...,i...", deviation, deviations[-1]) - sum(
                    a * b for a, b in zip(other, entries)
                )
                entries.append(np.sqrt(residual.clip(0)) if other is entries else residual / (other[-1] + 1e-300))
            eta[k] = mean + sum(sign * entry for sign, entry in zip(signs, entries))
            if self.eta[k].shape[1] == 1:  # a shape parameter can be near its bound
                eta[k] = eta[k].clip(self.eta[k].min(), self.eta[k].max())
        return replace(self, eta=eta, masses=np.full(signs.shape[1], 1 / signs.shape[1]))

    def compute_score_sd(self, y: Array) -> Array:
        """Return, for each row, the sd over the draws of the normal score of its element of `y`."""
        return special.ndtri(self.build_distribution(np.arange(len(y))).cdf(y[None])).clip(-8, 8).std(0)

    def _map_chunks(
        self, function: Callable[[Array, Array], Array], t: Array, indices: Array, max_length: int
    ) -> Array:
        """Evaluate `function(t, indices)` in parallel, in chunks of at most `max_length` points."""
        draw_count = len(self.masses)
        length = min(max(CHUNK_ELEMENT_COUNT // draw_count, 64 if draw_count < CHUNK_ELEMENT_COUNT else 16), max_length)
        chunks = [slice(start, start + length) for start in range(0, len(t), length)]
        with execution_context(1 if len(chunks) < 2 else None) as executor:
            results = executor.map(
                lambda s: function(t[s], indices[s]), chunks, "Predicting", 3.0 * len(t) * draw_count
            )
        return np.concatenate([[], *results])

    def compute_log_density(self, t: Array, indices: Array, loss: str = "squared") -> Array:
        """Return the log density of y, pooled over the draws according to `loss`. Only their mean is normalized."""

        def pool_densities(t: Array, indices: Array) -> Array:
            log_densities = self.family.compute_log_densities(t, self.get_eta(indices), self.get_trials(indices))
            if loss in POWER_BY_LOSS:
                return compute_log_power_mean(log_densities, self.masses, POWER_BY_LOSS[loss])
            return DrawSummary(log_densities, self.masses if np.ptp(self.masses) else None).compute_median()

        values = self._map_chunks(pool_densities, t, indices, MAX_POINTS)
        return np.where(values > LOG_ZERO_THRESHOLD, values, -np.inf)

    def compute_log_jacobian(self, t: Array) -> Any:
        """Return log(dy / dt)."""
        if hasattr(self.family, "compute_log_jacobian"):
            return self.family.compute_log_jacobian(t)
        return t if self.family.is_logarithmic else 0.0

    def build_distribution(self, indices: Array) -> Any:
        """Return the frozen distribution of y for each draw and each row at `indices`."""
        return self.family.build_distribution(self.get_eta(indices), self.get_trials(indices))

    def compute_tail_probability(self, t: Array, indices: Array, is_upper: bool) -> Array:
        """Return the mixture's P(T > t) if `is_upper`, or else P(T <= t)."""

        def average_tails(t: Array, indices: Array) -> Array:
            if isinstance(self.family, Normal):  # the most common case, at a third of the cost of scipy.stats
                mean, log_sd = self.get_eta(indices)
                return self.masses @ special.ndtr((mean - t if is_upper else t - mean) * np.exp(-log_sd))
            distribution = self.build_distribution(indices)
            return self.masses @ (distribution.sf if is_upper else distribution.cdf)(self.family.to_natural(t)[None])

        return self._map_chunks(average_tails, t, indices, CHUNK_ELEMENT_COUNT).clip(0, 1)

    def compute_quantile(
        self,
        probabilities: Array,
        indices: Array,
        is_upper: bool,
        tail_function: Callable[[Array, Array, bool], Array] | None = None,
    ) -> Array:
        """Return the t at which `tail_function`, by default `compute_tail_probability`, equals `probabilities`."""
        plug_in = self.reduce_to_median().build_distribution(indices)
        # SciPy finds some families' quantiles by summing the pmf, which takes hours far into a heavy tail.
        q = probabilities if self.family.is_compiled else np.maximum(probabilities, 0.01)
        first_quartile, initial_t, third_quartile = (
            self.family.to_working(np.broadcast_to(y, (1, len(indices)))[0])
            for y in (plug_in.ppf(0.25), plug_in.isf(q) if is_upper else plug_in.ppf(q), plug_in.ppf(0.75))
        )
        initial_t = np.where(np.isfinite(initial_t), initial_t, np.nan_to_num(first_quartile, posinf=0, neginf=0))
        widths = np.nan_to_num(third_quartile - first_quartile, nan=1, posinf=1) + (1 if self.family.is_discrete else 0)
        widths = np.maximum(np.where(widths > 0, widths, 1), 1e-12 * np.abs(initial_t))
        target_scores = -special.ndtri(probabilities) if is_upper else special.ndtri(probabilities)
        # Above 1e-4 the cdf is precise enough, and some of SciPy's survival functions are 15 times slower.
        use_sf = is_upper and not probabilities.min() > 1e-4

        def compute_score_errors(t: Array, active: Array) -> Array:
            # The normal score of a mixture's cdf is nearly linear in t, so the secant method converges quickly.
            scores = special.ndtri((tail_function or self.compute_tail_probability)(t, indices[active], use_sf))
            return (-scores if use_sf else scores) - target_scores[active]

        return invert_tail_probability(compute_score_errors, initial_t, widths, self.family.is_discrete)

    def draw_responses(self, indices: Array, rng: np.random.Generator) -> Array:
        """Return one random value of y for each row at `indices`."""
        draw_indices = rng.choice(len(self.masses), len(indices), p=self.masses)
        eta = [values[draw_indices, indices % values.shape[1]] for values in self.eta]
        trials = None if self.trials is None else self.trials.astype(np.int64)[indices % len(self.trials)]
        return self.family.build_distribution(eta, trials).rvs(len(indices), random_state=rng)
