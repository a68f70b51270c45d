"""Normalized importance weights and their Pareto tail diagnostic."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rdpd._kernels.simd.weights import estimate_pareto_shape, normalize
from rdpd._utils.arrays import Array

MAX_PARETO_K = 0.7  # above it, no practical number of draws gives a reliable average (Vehtari et al., 2024)


class ImportanceWeights(NamedTuple):
    """Normalized importance weights and their diagnostics, as returned by `importance_weights`.

    Attributes
    ----------
    weights : ndarray of shape (draws,)
        Nonnegative weights that sum to 1.
    ess : float
        The effective sample size, ``1 / sum(weights**2)``.
    pareto_k : float
        The shape of a generalized Pareto distribution fitted to the largest weights. Values below 0.7 are reliable.
        It is ``-inf`` if the largest weights are equal, and ``inf`` if there are too few weights to estimate it.
    """

    weights: Array
    ess: float
    pareto_k: float

    @property
    def sound(self) -> bool:
        """bool: Whether `pareto_k` is below 0.7, or the largest weight is below ``0.15 / sqrt(ess)``."""
        # The shape is scale invariant, so it can be large even if every weight is negligible.
        return self.pareto_k < MAX_PARETO_K or self.weights.max() * self.ess < 0.15 * math.sqrt(self.ess)


def compute_importance_weights(log_weights: Array) -> tuple[ImportanceWeights, float]:
    """Return the normalized weights and the log mean of the unnormalized ones; one of `log_weights` must be finite."""
    weights, ess, log_mean = normalize(log_weights)
    return ImportanceWeights(weights, ess, _estimate_pareto_k(weights)), log_mean


def _estimate_pareto_k(weights: Array) -> float:
    """Return the generalized Pareto shape of the largest min(n / 5, 3 sqrt(n)) of n `weights`."""
    tail_length = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    if tail_length < 5:
        return math.inf
    tail = np.sort(np.partition(weights, -tail_length - 1)[-tail_length - 1 :])
    excesses = (tail[1:] - tail[0]) / tail[-1]
    excesses = excesses[excesses > 1e-14]
    if len(excesses) < 5:  # either the largest weights are equal, or fewer than 5 dominate
        return -math.inf if tail[0] > 1e-3 * tail[-1] else math.inf
    return estimate_pareto_shape(excesses)


def importance_weights(log_target: ArrayLike, log_proposal: ArrayLike) -> ImportanceWeights:
    """Compute normalized importance weights for draws from a proposal distribution.

    Parameters
    ----------
    log_target : array_like of shape (draws,)
        The target's log density at each draw, up to an additive constant. A value of ``-inf`` gives a weight of 0.
    log_proposal : array_like of shape (draws,) or float
        The proposal's log density at each draw, up to an additive constant. It must be finite.

    Returns
    -------
    ImportanceWeights
        The named tuple ``(weights, ess, pareto_k)``, whose property `sound` tells whether the weights are reliable.

    Raises
    ------
    ValueError
        If the shapes differ, a value is NaN or an invalid infinity, or `log_target` is ``-inf`` at every draw.

    References
    ----------
    Vehtari, A., Simpson, D., Gelman, A., Yao, Y. and Gabry, J. (2024). Pareto smoothed importance sampling.
    Journal of Machine Learning Research, 25(72), 1-58.

    Examples
    --------
    Estimate the mean of a normal distribution with mean 0.5 from standard normal draws.

    >>> import rdpd
    >>> import numpy as np
    >>> x = np.random.default_rng(0).standard_normal(10_000)
    >>> result = rdpd.importance_weights(-((x - 0.5) ** 2) / 2, -(x**2) / 2)
    >>> print(f"{result.weights @ x:.1f}", result.sound)
    0.5 True
    """
    target = np.asarray(log_target, np.float64)
    proposal = np.asarray(log_proposal, np.float64)
    if target.ndim != 1 or not target.size or proposal.shape not in ((), target.shape):
        raise ValueError(
            f"log_target and log_proposal need one value for each draw; got shapes {target.shape} and {proposal.shape}."
        )
    if not (target < np.inf).all() or not np.isfinite(proposal).all():
        raise ValueError("log_proposal must be finite, and log_target finite or -inf; got NaN or an infinity.")
    if not np.isfinite(target).any():
        raise ValueError("log_target is -inf at every draw. Use a proposal that covers the support of the target.")
    return compute_importance_weights(target - proposal)[0]
