"""Links, safeguards, rare events and separation in regressions with binary responses."""

import numpy as np
import pytest
from scipy import special

import rdpd


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_estimate_is_consistent_with_nondefault_link(link, rng):
    x = rng.normal(size=200_000)
    probability = special.ndtr(0.3 + x) if link == "probit" else -np.expm1(-np.exp(0.3 + x))
    fit = rdpd.Regression(x, rng.random(len(x)) < probability, "binomial", link=link).fit()
    assert (np.abs(fit.params - [0.3, 1]) < 4 * fit.se).all()


def test_logistic_safeguards_preserve_efficiency_with_skewed_covariates(rng):
    X = np.c_[rng.lognormal(size=5000), -rng.exponential(size=5000), rng.random(5000) < 0.05]
    model = rdpd.Regression(X, rng.random(5000) < special.expit(0.3 * X.sum(1)), "bernoulli")
    assert (model.fit().se < 1.2 * model.fit(safeguards=False).se).all()


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_estimate_is_accurate_with_rare_events(name, rng):
    x = rng.normal(size=45_000)
    y = np.arange(45_000) % 5003 == 77
    fit = rdpd.Regression(x, y, name).fit()
    assert (np.abs(fit.params - [np.log(y.mean()), 0]) < 3 * fit.se).all()


def test_separation_warns_and_gives_bounded_coefficients(rng):
    X = rng.normal(size=(40, 2))
    with pytest.warns(rdpd.DataWarning, match="separated"):
        posterior = rdpd.Regression(X, X[:, 0] > X[:, 1], "bernoulli").sample(rng=0)
    assert 2 < posterior.mean()[1] < 8
    assert posterior.interval()[2, 1] < 0
