"""Estimates and covariances under sampling weights."""

import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import rdpd


@pytest.mark.parametrize("family", ["norm", "bernoulli"])
def test_sampling_weights_give_the_design_based_sandwich(family, rng):
    x = rng.normal(size=5000)
    weights = rng.lognormal(6, 0.7, 5000)
    y = x + rng.normal(size=5000) if family == "norm" else 1.0 * (rng.random(5000) < special.expit(x))
    fit = rdpd.Regression(x, y, family, weights=weights).fit(0)
    design = sm.add_constant(x)
    means = fit.predict()
    scores = design * (weights * (y - means))[:, None]
    variances = 1 if family == "norm" else means * (1 - means)
    inverse_sensitivity = np.linalg.inv(design.T * (weights * variances) @ design)
    assert_allclose(scores.sum(0) / weights.sum(), 0, atol=1e-7)
    assert_allclose(
        fit.cov[:2, :2].diagonal(),
        (inverse_sensitivity @ scores.T @ scores @ inverse_sensitivity).diagonal(),
        rtol=0.02,
    )


@pytest.mark.parametrize("model_class", [rdpd.Regression, rdpd.QuantileRegression, rdpd.SmoothRegression])
def test_fit_is_invariant_to_scaling_of_sampling_weights(model_class, rng):
    x = rng.normal(size=400)
    y = x + rng.normal(size=400)
    weights = rng.integers(100, 900, 400)
    expected = model_class(x, y, weights=weights / 7e5).fit()
    actual = model_class(x, y, weights=weights, weight_type="sampling").fit()
    assert_allclose(actual.params, expected.params, rtol=1e-4, atol=1e-7)
    assert_allclose(actual.se, expected.se, rtol=1e-4)
    assert 1 < actual.se[0] / model_class(x, y).fit().se[0] < 1.4
    assert model_class(x, y, weights=weights).fit().se[1] < actual.se[1] / 5


def test_sampling_weights_are_preserved_by_update_partitioning_and_row_merging(rng):
    x = rng.integers(0, 2, 3000)
    y = 1.0 * (rng.random(3000) < special.expit(x - 0.5))
    weights = rng.lognormal(5, 1, 3000)
    expected = rdpd.Regression(x, y, "bernoulli", weights=weights).fit()
    initial = rdpd.Regression(x[:2000], y[:2000], "bernoulli", weights=weights[:2000]).sample(rng=0)
    updated = initial.update(x[2000:], y[2000:], weights=weights[2000:], rng=0)
    assert_allclose(updated.model.fit().cov, expected.cov, rtol=1e-6)
    lazy_x, lazy_y, lazy_weights = (da.from_array(values, 700) for values in (x, y, weights))
    partitioned = rdpd.Regression(lazy_x, lazy_y, "bernoulli", weights=lazy_weights).fit()
    assert_allclose(partitioned.se, expected.se, rtol=1e-3)
    classifier = rdpd.DPDClassifier(random_state=0).fit(x[:, None], y, sample_weight=weights)
    assert_allclose(classifier.posterior_.std(), expected.se, rtol=0.07)


def test_unknown_weight_type_raises_with_suggestion():
    with pytest.raises(ValueError, match="Unknown weight_type 'sample'. Did you mean 'sampling'"):
        rdpd.IID([1.0, 2, 4], weights=[1, 2, 3], weight_type="sample")


def test_insufficient_effective_sample_size_raises():
    model = rdpd.Regression([-1, 1, -0.7, 0.2], [4, 12, 6, 8], "gamma", weights=[0.4, 1.2, 0.03, 0.04])
    with pytest.raises(ValueError, match=r"effective sample size is 1\.74, too few for 2 coefficients"):
        model.fit()
