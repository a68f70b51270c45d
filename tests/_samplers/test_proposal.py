"""Tests of the importance proposal's Student t component."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from rdpd._samplers.proposal import Component


@pytest.mark.parametrize("df", [3, 22, 1e8])
@pytest.mark.parametrize("bit_generator", [np.random.PCG64, np.random.MT19937])
def test_proposal_draws_follow_multivariate_t_density(df, bit_generator):
    center = np.array([1.0, -2, 3])
    cholesky_factor = np.array([[2, 0, 0], [1, 1, 0], [0, -1, 0.5]])
    points, log_density = Component(center, cholesky_factor, df).sample(100_001, np.random.Generator(bit_generator(0)))
    expected = stats.multivariate_t(center, cholesky_factor @ cholesky_factor.T, df).logpdf(points)
    assert_allclose(log_density, expected, atol=1e-5)
    z = np.linalg.solve(cholesky_factor, (points - center).T)
    assert stats.kstest((z**2).sum(0) / 3, stats.f(3, df).cdf).pvalue > 1e-3
    assert all(stats.kstest(projection, stats.t(df).cdf).pvalue > 1e-3 for projection in (*z, (z[0] - z[1]) / 2**0.5))
