"""The multivariate normal family."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors
from rdpd._kernels.simd import multivariate as kernels
from rdpd._utils.arrays import Array

ROBUST_EFFICIENCY = 0.7  # of the covariance estimate at the default alpha, relative to maximum likelihood


@dataclass(frozen=True)
class MultivariateNormal(Family):
    """t has a column for each variable, and the linear predictors are the same for all rows.

    With the lower triangular whitening matrix L, for which L'L is the inverse covariance, eta holds the mean, then
    -log(diag(L)), then the elements below the diagonal of L.
    """

    size: int = 2  # the number of variables

    name = "multivariate_normal"
    aliases = ("mvn",)

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return kernels.MultivariateNormal(alpha, self.size)

    def build_kernel_columns(self, t: Array, trials: Array | None) -> Sequence[Array]:
        return list(t.T)

    def unpack(self, eta: Array) -> tuple[Array, Array]:
        """Return the mean and L, for linear predictors along the last axis of `eta`."""
        whitening = np.zeros((*eta.shape[:-1], self.size, self.size))
        whitening[..., range(self.size), range(self.size)] = np.exp(-eta[..., self.size : 2 * self.size])
        whitening[..., *np.tril_indices(self.size, -1)] = eta[..., 2 * self.size :]
        return eta[..., : self.size], whitening

    def pack(self, mean: Array, covariance: Array) -> Array:
        """Return eta for `mean` and `covariance`."""
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        return np.concatenate([mean, -np.log(whitening.diagonal()), whitening[np.tril_indices(self.size, -1)]])

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return np.stack(list(eta[: self.size]), -1)

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return np.array(eta[: self.size])

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return special.chdtrc(self.size, self._compute_squared_distances(t, eta))

    def compute_hotelling_tail(self, t: Array, eta: LinearPredictors, row_count: float) -> Array:
        """Return each row's tail probability, given that `eta` was estimated from `row_count` other rows."""
        residual_df = max(ROBUST_EFFICIENCY * row_count - self.size, 4)
        ratios = self._compute_squared_distances(t, eta) / self.size
        return special.fdtrc(self.size, residual_df, ratios * residual_df / (residual_df + self.size))

    def _compute_squared_distances(self, t: Array, eta: LinearPredictors) -> Array:
        mean, whitening = self.unpack(np.array(eta))
        return (((t - mean) @ whitening.T) ** 2).sum(1)

    def match_efficiency(self, univariate_alpha: float) -> float:
        """Return the alpha at which the mean is estimated as efficiently as a univariate one at `univariate_alpha`."""
        # The efficiency is (1 - (alpha / (1 + alpha))^2)^(size / 2 + 1).
        efficiency_base = 1 - (univariate_alpha / (1 + univariate_alpha)) ** 2
        ratio = math.sqrt(1 - efficiency_base ** (3 / (self.size + 2)))
        return round(ratio / (1 - ratio), 2)

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, Array]:
        """Return a fixed antithetic sample, which suffices because the moments only regularize the sandwich."""
        mean, whitening = self.unpack(eta[:, 0])
        z = np.random.default_rng(0).standard_normal((2048, self.size))
        z = np.vstack([z, -z])
        return (mean + z @ np.linalg.inv(whitening).T)[None], 0.5 * (z * z).sum(1)

    def compute_log_peak(self, node_log_density: Array, eta: Array, trials: Array | None) -> Array:
        log_peak = -0.5 * self.size * np.log(2 * np.pi) - eta[self.size : 2 * self.size].sum(0)
        # The correction gives an inlier the same probability of rejection as in one dimension.
        return log_peak - 0.5 * (special.chdtri(self.size, 1e-5) - special.chdtri(1, 1e-5))
