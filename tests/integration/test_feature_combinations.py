"""Tests of interactions between features."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import rdpd


@pytest.mark.parametrize("prior", ["flat", lambda Intercept: stats.norm.logpdf(Intercept, 0, 10)])
def test_joint_prior_preserves_smoothing_penalty(prior, rng):
    x = rng.uniform(0, 4, 150)
    posterior = rdpd.SmoothRegression(x, np.sin(2 * x) + 0.3 * rng.normal(size=150)).sample(0.5, prior, rng=0)
    assert_allclose(posterior.predict(), np.sin(2 * x), atol=0.35)


def test_estimator_rejects_mismatched_indexes():
    data = pd.DataFrame({"x": np.arange(9.0), "y": np.arange(9.0) ** 2})
    with pytest.raises(ValueError, match="different indexes"):
        rdpd.DPDRegressor().fit(data[["x"]], data.y[::-1])


def test_binomial_prediction_reuses_constant_trials_and_requires_varying_trials(rng):
    x = rng.normal(size=80)
    trials = rng.integers(10, 30, 80)
    posterior = rdpd.Regression(x, rng.binomial(20, 0.6, 80), "binomial", trials=20).sample(rng=0)
    assert_allclose(posterior.predict(x[:2]), posterior.predict()[:2])
    assert_allclose(posterior.predictive(x[:1]).pmf(np.arange(21)[:, None]).sum(), 1)
    varying_trials_fit = rdpd.Regression(x, rng.binomial(trials, 0.6), "binomial", trials=trials).fit()
    assert_allclose(varying_trials_fit.predict(x, trials=1) * trials, varying_trials_fit.predict())
    with pytest.raises(ValueError, match="fitted with 'trials'"):
        varying_trials_fit.predict(x)


def test_probit_alias_is_accepted_and_logistic_alias_is_rejected(rng):
    x = rng.normal(size=100)
    y = x + rng.normal(size=100) > 0
    expected = rdpd.Regression(x, y, "bernoulli", link="probit").fit().params
    assert_allclose(rdpd.Regression(x, y, "probit").fit().params, expected)
    with pytest.raises(ValueError, match='use family="bernoulli"'):
        rdpd.Regression(x, y, "logistic")


def test_unsupported_operations_raise_descriptive_errors(rng):
    data = pd.DataFrame(rng.normal(size=(150, 2)), columns=["x", "y"])
    with pytest.raises(TypeError, match="parametric model"):
        rdpd.Mixture(data.y, scale=1).sample(method="auto", rng=0).influence()
    multi_quantile_model = rdpd.QuantileRegression.from_formula("y ~ x", data, [0.1, 0.9])
    with pytest.raises(TypeError, match=r"result\[0.9\]"):
        rdpd.compare([multi_quantile_model, multi_quantile_model])
    lower, upper = rdpd.QuantileRegression(data.x, data.y).sample(rng=0).predict_interval([0.0])[0]
    assert lower < -1.2 < 1.2 < upper
