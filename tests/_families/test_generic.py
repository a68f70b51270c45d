"""The generic family, for scipy.stats distributions without a compiled kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from simulators import simulate_example

import rdpd
from rdpd._families.registry import get_frozen_arguments


@pytest.mark.parametrize(
    ("distribution", "fixed"),
    [(stats.skewnorm(-4, 10, 2), {}), (stats.genextreme(-0.2, 1e4, 300), {}), (stats.invgauss(0.5, scale=1e3), {}),
     (stats.rayleigh(scale=3), {}), (stats.zipf(2.2), {}), (stats.betabinom(12, 2, 3), {"n": 12})],
    ids=lambda value: getattr(getattr(value, "dist", None), "name", ""),
)  # fmt: skip
def test_generic_family_recovers_parameters_and_flags_outliers(distribution, fixed, rng):
    y = distribution.rvs(500, random_state=rng).astype(float)
    if not fixed:
        y[:15] = 1e6
    fit = rdpd.IID(y, distribution.dist.name, fixed).fit()
    truth = get_frozen_arguments(distribution)
    assert (np.abs(fit.params - [truth[name] for name in fit.names]) < 3.5 * fit.se).all()
    assert fit.outliers()[:15].all() or fixed


def test_generic_family_agrees_with_compiled_kernel(rng):
    class LogisticCopy(stats.rv_continuous):
        def _logpdf(self, x):
            return -np.abs(x) - 2 * np.log1p(np.exp(-np.abs(x)))

        def _pdf(self, x):
            return np.exp(self._logpdf(x))

    data = simulate_example("logistic", 2, 100, rng, contaminated=True)
    compiled_model = data.build_model()
    generic_model = rdpd.Regression(data.X, data.y, LogisticCopy(name="copy"))
    assert_allclose(generic_model.fit().params, compiled_model.fit().params, rtol=1e-6)
    assert_allclose(generic_model.fit().se, compiled_model.fit().se, rtol=1e-2)
    assert_allclose(generic_model.fit().weights, compiled_model.fit().weights, atol=1e-4)
    assert_allclose(
        generic_model.sample(draws=500, rng=0).mean(), compiled_model.sample(draws=500, rng=0).mean(), atol=0.02
    )


def test_density_discontinuous_at_parameter_dependent_boundary_raises():
    with pytest.raises(ValueError, match="jumps at an edge"):
        rdpd.IID([1, 2, 3], "uniform")
