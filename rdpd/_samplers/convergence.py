"""Effective sample size and R-hat of draws with shape (chain, draw, parameter)."""

import numpy as np

from rdpd._utils.arrays import Array


def _split_chains(draws: Array) -> Array:
    """Return the half chains with shape (parameter, 2 * chain, draw // 2), centered and scaled to prevent overflow."""
    length = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :length], draws[:, length : 2 * length]]).transpose(2, 0, 1).copy()
    halves -= halves.mean((1, 2), keepdims=True)
    return halves / (np.abs(halves).max((1, 2), keepdims=True) + 1e-300)


def _compute_variances(halves: Array) -> tuple[Array, Array]:
    """Return the within-chain variance, and the pooled estimate that adds the between-chain variance."""
    length = halves.shape[2]
    within = halves.var(2, ddof=1).mean(1) + 1e-300
    return within, within * (length - 1) / length + halves.mean(2).var(1, ddof=1)


def compute_rhat(draws: Array) -> Array:
    """Return the split R-hat of each parameter, or NaN if the chains have fewer than 4 draws."""
    if draws.shape[1] < 4:
        return np.full(draws.shape[2], np.nan)
    within, pooled = _compute_variances(_split_chains(draws))
    return np.sqrt(pooled / within)


def compute_ess(draws: Array) -> Array:
    """Return the effective sample size of each parameter's mean, by Geyer's initial monotone sequence estimator.

    The result is at most the number of draws, and is NaN if the chains have fewer than 4 draws.
    """
    if draws.shape[1] < 4:
        return np.full(draws.shape[2], np.nan)
    halves = _split_chains(draws)
    within, pooled = _compute_variances(halves)
    length = halves.shape[2]
    spectrum = np.fft.rfft(halves - halves.mean(2, keepdims=True), 2 * length)
    autocovariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1))[:, :length] / length
    autocorrelation = 1 - (within[:, None] - autocovariance) / pooled[:, None]
    pair_sums = autocorrelation[:, 0 : length - 1 : 2] + autocorrelation[:, 1:length:2]
    autocorrelation_time = 2 * np.minimum.accumulate(pair_sums.clip(0), axis=1).sum(1) - 1
    return draws.shape[0] * draws.shape[1] / np.maximum(autocorrelation_time, 1)
