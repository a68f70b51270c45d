"""Regressions against statsmodels at alpha = 0, and against equivalent location models."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from simulators import simulate_example
from statsmodels.othermod.betareg import BetaModel

import rdpd

GLMS = {
    "logit": ("bernoulli", None, sm.families.Binomial()),
    "probit": ("bernoulli", "probit", sm.families.Binomial(sm.families.links.Probit())),
    "cloglog": ("binom", "cloglog", sm.families.Binomial(sm.families.links.CLogLog())),
    "binomial": ("binom", None, sm.families.Binomial()),
    "poisson": ("poisson", None, sm.families.Poisson()),
    "gamma": ("gamma", None, sm.families.Gamma(sm.families.links.Log())),
    "exponential": ("expon", None, sm.families.Gamma(sm.families.links.Log())),
    "normal": ("norm", None, sm.families.Gaussian()),
}


@pytest.mark.parametrize("glm", GLMS)
def test_glms_equal_statsmodels_at_alpha_zero(glm, rng):
    name, link, family = GLMS[glm]
    data = simulate_example(name, 2, 500, rng)
    offset = rng.normal(0, 0.2, 500)
    response = np.c_[data.y, data.options["trials"] - data.y] if name == "binom" else data.y
    expected = sm.GLM(response, sm.add_constant(data.X), family, offset=offset).fit(tol=1e-13)
    fit = rdpd.Regression(data.X, data.y, name, link=link, offset=offset, **data.options).fit(0)
    assert_allclose(fit.params[:3], expected.params, rtol=1e-6)
    assert_allclose(
        fit.predict(data.X, offset=offset, **dict.fromkeys(data.options, 1)),
        expected.fittedvalues,
        rtol=1e-6,
        atol=1e-8,
    )


def test_categorical_nbinom_and_beta_regressions_equal_statsmodels_at_alpha_zero(rng):
    def fit_both_libraries(name, reference_class):
        data = simulate_example(name, 2, 500, rng)
        initial = reference_class(data.y, sm.add_constant(data.X)).fit(disp=0, maxiter=500)
        return data.build_model().fit(0).params, initial.model.fit(initial.params, method="newton", disp=0).params

    data = simulate_example("categorical", 2, 500, rng)
    assert_allclose(
        data.build_model().fit(0).params,
        sm.MNLogit(data.y, sm.add_constant(data.X)).fit(disp=0).params.T.ravel(),
        rtol=1e-6,
    )
    actual, expected = fit_both_libraries("nbinom", sm.NegativeBinomial)
    assert_allclose(actual, [*expected[:3], 1 / expected[3]], rtol=1e-6)
    actual, expected = fit_both_libraries("beta", BetaModel)
    assert_allclose(actual, [*expected[:3], np.exp(expected[3])], rtol=1e-6)


def test_log_scale_regressions_equal_their_location_models(rng):
    data = simulate_example("weibull_min", 2, 300, rng)
    for alpha in 0, 0.5:
        location_params = rdpd.Regression(data.X, np.log(data.y), "gumbel_l").fit(alpha).params
        assert_allclose(data.build_model().fit(alpha).params, [*location_params[:3], 1 / location_params[3]], rtol=1e-6)
    least_squares = sm.OLS(np.log(data.y), sm.add_constant(data.X)).fit().params
    assert_allclose(rdpd.Regression(data.X, data.y, "lognormal").fit(0).params[:3], least_squares, rtol=1e-6)
