"""Predictive distributions recalibrated to the inliers' residuals, and totals that match all rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from simulators import MODELS

import rdpd


@pytest.mark.parametrize(
    "error_distribution",
    [stats.gamma(3), stats.uniform(0, 3), stats.t(5)],
    ids=["skewed", "light_tailed", "heavy_tailed"],
)
def test_prediction_interval_tails_have_nominal_probability(error_distribution, rng):
    x = rng.normal(size=5000)
    posterior = rdpd.Regression(x, x + error_distribution.rvs(5000, random_state=rng)).sample(rng=0)
    lower, upper = posterior.predict_interval([0.0], 0.9)[0]
    # Flagged rows are excluded from the inliers' distribution.
    flagged_residuals = (posterior.model.data.y - posterior.predict())[posterior.outliers()]
    flagged_fractions = np.array([np.sum(flagged_residuals < 0), np.sum(flagged_residuals > 0)]) / 5000
    tail_probabilities = ([error_distribution.cdf(lower), error_distribution.sf(upper)] - flagged_fractions) / (
        1 - flagged_fractions.sum()
    )
    assert_allclose(tail_probabilities, 0.05, atol=3 * np.sqrt(0.05 * 0.95 / 5000))
    assert_allclose(np.ravel(posterior.predictive([0.0], clean=True).interval(0.9)), [lower, upper], atol=0.01)


def test_recalibrated_distribution_methods_are_mutually_consistent(rng):
    predictive = rdpd.IID(rng.gamma(3, size=3000)).sample(rng=0).predictive(clean=True)
    grid = np.linspace(-4, 14, 4001)
    assert_allclose(integrate.cumulative_trapezoid(predictive.pdf(grid), grid), predictive.cdf(grid[1:]), atol=3e-3)
    assert_allclose(predictive.cdf(predictive.ppf([0.01, 0.3, 0.97])), [0.01, 0.3, 0.97], atol=1e-6)
    assert stats.kstest(predictive.rvs(300, random_state=0), predictive.cdf).pvalue > 0.001
    count_predictive = (
        rdpd.IID(rng.poisson(9, 3000) * (rng.random(3000) < 0.7), "poisson").sample(rng=0).predictive(clean=True)
    )
    assert_allclose(count_predictive.pmf(np.arange(60)).cumsum(), count_predictive.cdf(np.arange(60)), atol=1e-6)


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith(("regression", "nonlinear", "smooth"))])
def test_predictions_with_clean_false_match_total_of_all_rows(name, rng):
    data = MODELS[name].simulate(2, 300, rng, True)
    weights = rng.integers(1, 4, 300)
    predictions = data.build_model(weights=weights).fit().predict(clean=False)
    y = np.eye(3)[data.y.astype(int)] if "categorical" in name else data.y
    assert_allclose(weights @ predictions, weights @ y, rtol=1e-7)


def test_contamination_correction_applies_to_new_rows(rng):
    x = rng.normal(size=500)
    y = rng.binomial(30, special.expit(2 * x))
    y[x < -1.2] = 30
    posterior = rdpd.Regression(x, y, "binom", trials=30).sample(rng=0)
    assert_allclose(posterior.predict(x[:5], trials=1, clean=False), posterior.predict(clean=False)[:5] / 30)
    assert posterior.predict([9.0], trials=1) < posterior.predict([9.0], trials=1, clean=False) < 1
    with pytest.raises(TypeError, match="a quantile doesn't estimate"):
        rdpd.QuantileRegression(x, x + rng.normal(size=500)).fit().predict(clean=False)
