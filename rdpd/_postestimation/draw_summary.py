"""Bayes estimators and credible intervals of any quantity, from its values at a posterior's draws or atoms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error

INTERVAL_KINDS = ("equal-tailed", "hdi")
BOOTSTRAP_BLOCK_COUNT = 50
BOOTSTRAP_REPLICATE_COUNT = 100


@dataclass(frozen=True)
class DrawSummary:
    """A discrete distribution on `values` along the first axis, with equal weights or with `masses` that sum to 1."""

    values: Array
    masses: Array | None = None

    def _compute_average(self, values: Array) -> Array:
        return values.mean(0) if self.masses is None else np.tensordot(self.masses, values, 1)[()]

    def _map_components(self, statistic: Callable[[Array, Array], Any]) -> Array:
        """Apply `statistic` to each component's sorted distinct values and their masses."""
        masses = np.full(len(self.values), 1 / len(self.values)) if self.masses is None else self.masses
        columns = (np.unique(column, return_inverse=True) for column in self.values.reshape(len(masses), -1).T)
        results = np.array([statistic(values, np.bincount(inverse, masses)) for values, inverse in columns])
        return results.reshape(self.values.shape[1:] + results.shape[1:])[()]

    def compute_mean(self) -> Array:
        return self._compute_average(self.values)

    def compute_root_mean_square(self) -> Array:
        scale = np.maximum(self.values.max(0), -self.values.min(0)) + 1e-300  # prevents overflow of the squares
        return scale * np.sqrt(self._compute_average((self.values / scale) ** 2))

    def compute_sd(self) -> Array:
        return DrawSummary(self.values - self.compute_mean(), self.masses).compute_root_mean_square()

    def compute_quantile(self, probabilities: Any) -> Array:
        """Return the quantiles, with the axes of `probabilities` first; equally weighted values are interpolated."""
        if self.masses is not None:
            return np.quantile(self.values, probabilities, axis=0, weights=self.masses, method="inverted_cdf")
        # NumPy's sort is vectorized, and several times as fast as the selection algorithm of `np.quantile`.
        sorted_values = np.array(self.values, np.float64, order="F")
        sorted_values.sort(0)
        positions = np.multiply(probabilities, len(sorted_values) - 1)
        lower = sorted_values[np.floor(positions).astype(np.intp)]
        upper = sorted_values[np.ceil(positions).astype(np.intp)]
        fractions = np.reshape(positions % 1, np.shape(positions) + (1,) * (sorted_values.ndim - 1))
        return lower + fractions * np.where(upper > lower, upper - lower, 0)

    def compute_median(self) -> Array:
        return self.compute_quantile(0.5)

    def compute_mode(self) -> Array:
        """Return the mode of each component's marginal distribution."""
        return self._map_components(_estimate_mode)

    def compute_interval(self, level: float = 0.95, kind: str = "equal-tailed") -> Array:
        """Return each component's credible interval, with the lower and upper limits along the last axis."""
        if kind not in INTERVAL_KINDS:
            raise build_unknown_name_error("kind", kind, INTERVAL_KINDS)
        if kind == "hdi":
            return self._map_components(partial(_find_shortest_interval, level=level))
        return np.moveaxis(self.compute_quantile([(1 - level) / 2, (1 + level) / 2]), 0, -1)

    def minimize_loss(self, loss: Callable[[Array, Any], Any], actions: Any = None) -> Any:
        """Return the action that minimizes the mean of `loss(values, action)`, among `actions` if they are given."""

        def compute_risk(action: Any) -> float:
            losses = np.asarray(loss(self.values, action), np.float64)
            if losses.shape[:1] != self.values.shape[:1]:
                raise ValueError(
                    f"loss(values, action) must return a loss for each of the {len(self.values)} values; got shape "
                    f"{losses.shape}. Do not average over the first axis."
                )
            return float(np.nan_to_num(self._compute_average(losses).sum(), nan=np.inf, posinf=np.inf))

        # The risk can have several local minima, so the initial point is the best of many quantiles.
        candidates = list(self.compute_quantile(np.linspace(0, 1, 41)) if actions is None else actions)
        if not candidates:
            raise ValueError("actions is empty. Pass at least one action, or omit the argument.")
        risks = [compute_risk(action) for action in candidates]
        if not np.isfinite(min(risks)):
            raise ValueError("The expected loss is infinite or NaN for every action evaluated. Check loss.")
        best_action = candidates[int(np.argmin(risks))]
        return best_action if actions is not None else _minimize_risk(compute_risk, best_action, self.compute_sd())


def _minimize_risk(compute_risk: Callable[[Any], float], initial_action: Array, sd: Array) -> Array:
    """Return a local minimum of `compute_risk` by Powell's method, with steps measured in units of `sd`."""
    from scipy import optimize

    fallback_scale = np.where(initial_action == 0, 1, np.abs(initial_action))
    scale = np.where(sd > 0, sd, fallback_scale)

    def to_action(steps: Array) -> Array:
        return initial_action + scale * steps.reshape(np.shape(initial_action))

    origin = np.zeros(np.size(initial_action))
    # Powell's tolerance is relative, so the objective is the change from the initial risk.
    initial_risk = compute_risk(initial_action)
    minimize: Any = optimize.minimize
    result = minimize(lambda steps: compute_risk(to_action(steps)) - initial_risk, origin, method="Powell", tol=1e-8)
    if not np.abs(result.x).max() < 1e12:
        raise ValueError("The expected loss is unbounded below. Check the sign of loss, or specify actions.")
    return to_action(result.x if result.fun < 0 else origin)


def _find_shortest_interval(values: Array, masses: Array, level: float) -> Array:
    """Return the shortest interval of the sorted `values` with mass at least `level`; the larger mass breaks ties."""
    cdf = masses.cumsum()
    ends = cdf.searchsorted(cdf - masses + level * (1 - 1e-12))
    starts = np.flatnonzero(ends < len(values))
    widths = values[ends[starts]] - values[starts]
    tied_starts = starts[widths <= widths.min() * (1 + 1e-12)]
    start = tied_starts[(cdf[ends[tied_starts]] - cdf[tied_starts] + masses[tied_starts]).argmax()]
    return values[[start, ends[start]]]


def _estimate_mode(values: Array, masses: Array) -> float:
    """Return the maximum of a kernel density estimate, or the most probable value if the ESS is below 100."""
    if masses @ masses > 0.01:
        return values[masses.argmax()]
    lower, upper = _find_shortest_interval(values, masses, 0.5)
    # A derivative needs a larger bandwidth than a density does: the rate is n^(-1/7) instead of n^(-1/5).
    bandwidth = 0.6 * (upper - lower) * (masses @ masses) ** (1 / 7)
    grid = np.linspace(max(lower - 2 * bandwidth, values[0]), min(upper + 2 * bandwidth, values[-1]), 201)
    return max(grid, key=lambda point: masses @ np.exp(-0.5 * ((values - point) / bandwidth) ** 2))


def estimate_monte_carlo_error(statistic: Callable[[DrawSummary], Any], values: Array) -> Array:
    """Return the standard error of `statistic` by a block bootstrap, which preserves autocorrelation."""
    blocks = np.array_split(values, min(BOOTSTRAP_BLOCK_COUNT, len(values)))
    block_indices = np.random.default_rng(0).integers(len(blocks), size=(BOOTSTRAP_REPLICATE_COUNT, len(blocks)))
    replicates = [statistic(DrawSummary(np.concatenate([blocks[k] for k in indices]))) for indices in block_indices]
    return DrawSummary(np.array(replicates, np.float64)).compute_sd()
