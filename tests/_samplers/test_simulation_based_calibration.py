"""Simulation-based calibration: a parameter drawn from the prior has a uniform rank among the posterior draws."""

import numpy as np
import pytest
from scipy import stats

import rdpd

PRIOR = {"coef": stats.norm(0, 2), "scale": stats.invgamma(4, scale=3)}
REPLICATION_COUNT = 200


def compute_min_p_value(method, rng, prior=PRIOR, row_count=6):
    ranks = []
    for _ in range(REPLICATION_COUNT):
        true_params = np.r_[rng.normal(0, 2, 2), 3 / rng.gamma(4)]
        x = rng.normal(size=row_count)
        intercept, slope, scale = true_params
        model = rdpd.Regression(x, intercept + slope * x + scale * rng.normal(size=row_count))
        posterior = model.sample(0, prior=prior, calibrate=False, method=method, draws=400, rng=rng, threads=1)
        ranks.append((posterior.draws < true_params).mean((0, 1)))
    return stats.kstest(ranks, stats.uniform.cdf, axis=0).pvalue.min()


@pytest.mark.parametrize("method", ["auto", "importance", "mcmc", pytest.param("quadrature", marks=pytest.mark.slow)])
def test_ranks_are_uniform(method, rng):
    assert compute_min_p_value(method, rng) > 0.001


def test_laplace_ranks_are_uniform_in_large_samples(rng):
    assert compute_min_p_value("laplace", rng, row_count=1000) > 0.001


def test_misspecified_prior_gives_nonuniform_ranks(rng):
    assert compute_min_p_value("auto", rng, PRIOR | {"scale": stats.invgamma(4, scale=6)}) < 1e-6
