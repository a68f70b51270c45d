"""Posteriors under diffuse, informative and conflicting priors."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import rdpd


@pytest.mark.parametrize("distance", [15, 100])
def test_scale_matches_residuals_under_conflicting_prior(distance, rng):
    X = rng.normal(size=(150, 2))
    y = X.sum(1) + rng.normal(size=150)
    y[:10] += 1000
    fit = rdpd.Regression(X, y).fit()
    slope = fit.params[1] - distance * fit.se[1]
    with pytest.warns(rdpd.CalibrationWarning, match="prior conflicts with the data"):
        posterior = fit.model.sample(prior={"x0": stats.norm(slope, 0.01 * fit.se[1])}, rng=0)
    expected = sm.OLS(y[10:] - slope * X[10:, 0], sm.add_constant(X[10:, 1])).fit()
    assert_allclose(posterior.mean()[[0, 2]], expected.params, atol=0.3 * expected.bse.min())
    assert_allclose(posterior.std()[[0, 2]], expected.bse, rtol=0.3)
    assert posterior.mean("scale") == pytest.approx(np.sqrt(expected.scale), rel=0.05)
    assert_allclose(
        posterior.predict_interval(X[10:20]).mean(1), posterior.predict(X[10:20]), atol=0.2 * expected.scale**0.5
    )


@pytest.mark.parametrize("prior", [{"coef": stats.norm(0, 100)}, lambda x0: -0.5 * (x0 / 100) ** 2])
def test_diffuse_prior_preserves_correlation_between_quantiles(prior, rng):
    x = rng.normal(size=1000)
    model = rdpd.QuantileRegression(x, x + rng.normal(size=1000), [0.4, 0.5])
    actual, expected = (model.sample(prior=candidate, rng=0) for candidate in (prior, None))
    assert np.std(actual["0.5:x0"] - actual["0.4:x0"]) == pytest.approx(
        np.std(expected["0.5:x0"] - expected["0.4:x0"]), rel=0.1
    )


def test_joint_quantile_draws_follow_informative_priors(rng):
    x = rng.normal(size=1000)
    model = rdpd.QuantileRegression(x, rng.normal(size=1000), [0.4, 0.5])
    assert model.sample(prior={"x0": stats.halfnorm(scale=10)}, rng=0)["0.5:x0"].min() >= 0
    concentrated = model.sample(prior={"x0": stats.norm(0, 1e-3)}, rng=0)
    assert abs(np.corrcoef(concentrated["0.4:x0"].ravel(), concentrated["0.5:x0"].ravel())[0, 1]) < 0.1
