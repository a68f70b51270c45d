"""Families with extreme shape parameters, or shapes on the boundary of their range."""

import numpy as np
import pytest
from scipy import stats

import rdpd
from rdpd._families.registry import get_frozen_arguments


@pytest.mark.parametrize(
    "distribution",
    [stats.gamma(0.2, scale=1e9), stats.gamma(1e6, scale=1e-9), stats.weibull_min(0.3), stats.weibull_min(5000),
     stats.lognorm(3), stats.lognorm(1e-5), stats.beta(0.3, 0.4), stats.beta(2, 1e5), stats.nbinom(0.2, 1e-4),
     stats.geom(1e-6), stats.vonmises(0.3, 3), stats.vonmises(1e5, -2), stats.t(0.7), stats.laplace_asymmetric(4),
     stats.pareto(0.3, scale=1e5), stats.poisson(1e9)],
    ids=lambda distribution: f"{distribution.dist.name}{distribution.args}",
)  # fmt: skip
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_intervals_cover_true_parameters_at_extreme_shapes(distribution, alpha, rng):
    model = rdpd.IID(distribution.rvs(2000, random_state=rng), distribution.dist)
    truth = get_frozen_arguments(distribution)
    for result in model.fit(alpha), model.sample(alpha, rng=0):
        for name, (lower, upper) in zip(result.names, result.interval(0.9995)):
            assert lower < truth[name] < upper
            assert upper - lower < 2.5 * abs(truth[name]) + 1


def test_posterior_approaches_limiting_family_at_shape_boundary(rng):
    student_t = rdpd.IID(rng.normal(size=1000), "t").sample(rng=0)
    assert student_t.interval()[0, 0] > 5
    x = rng.normal(size=1000)
    y = rng.binomial(50, np.exp(1 + 0.2 * x) / 50)
    poisson = rdpd.Regression(x, y, "poisson").sample(rng=0)
    nbinom = rdpd.Regression(x, y, "nbinom").sample(rng=0)
    assert nbinom.interval()[2, 0] > 8
    assert (np.abs(nbinom.mean()[:2] - poisson.mean()) < 0.3 * poisson.std()).all()
