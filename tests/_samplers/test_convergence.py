"""Tests of the effective sample size and R-hat diagnostics."""

import numpy as np
import pytest
from rdpd._kernels.densities import Callback
from scipy import stats
from simulators import simulate_example

from rdpd._core.target import Mode, Target
from rdpd._samplers import convergence
from rdpd._samplers.methods import draw_samples
from rdpd._utils.execution import execution_context


def create_normal_model(row_count, column_count, seed=0):
    return simulate_example(
        "norm", column_count, row_count, np.random.default_rng(seed), contaminated=True
    ).build_model()


@pytest.mark.parametrize("method", ["importance", "mcmc", "quadrature"])
def test_reported_ess_matches_variance_across_seeds(method):
    model = create_normal_model(20, 0 if method == "quadrature" else 3)
    posteriors = [model.sample(draws=1000, method=method, rng=seed) for seed in range(100)]
    posterior_variance = np.mean([posterior.std() ** 2 for posterior in posteriors], 0)
    empirical_ess = posterior_variance / np.var([posterior.mean() for posterior in posteriors], 0, ddof=1)
    ess_ratio = np.mean([posterior.ess() for posterior in posteriors], 0) / empirical_ess
    assert 1 / 1.5 < stats.gmean(ess_ratio) < 1.5


def test_ess_and_rhat_match_autoregressive_chains(rng):
    chains = rng.normal(size=(4, 20_000, 1))
    for t in range(1, 20_000):
        chains[:, t] += 0.8 * chains[:, t - 1]
    assert convergence.compute_ess(chains) == pytest.approx(80_000 * 0.2 / 1.8, rel=0.15)
    assert convergence.compute_rhat(chains) < 1.005
    chains[0] += 3
    assert convergence.compute_rhat(chains) > 1.2


def test_chains_that_never_move_are_not_trusted(rng):
    origin = np.zeros(1)
    density = Callback(lambda points: np.where(np.abs(points[:, 0]) < 1e-12, 0, -np.inf), 1)
    modes = [Mode(origin, np.eye(1))]
    target = Target(density, [], origin - np.inf, origin + np.inf, modes, 4.0, origin, np.eye(1), is_continuous=False)
    with execution_context() as executor:
        assert "did not converge" in draw_samples(target, "mcmc", 4, rng, executor).diagnostics.problem
