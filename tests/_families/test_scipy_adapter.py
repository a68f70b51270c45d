"""SciPy's random variables as families, transitions and arguments of the divergence."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, signal, stats

import rdpd
from rdpd._families.registry import find_family
from rdpd._families.scipy_adapter import freeze_distribution

Gamma = stats.make_distribution(stats.gamma)


class LogLogistic:
    __make_distribution_version__ = "1.16.0"
    parameters = {"c": {"endpoints": (0, np.inf)}}
    support = {"endpoints": (0, np.inf)}

    def logpdf(self, x, c):
        return np.log(c) + (c - 1) * np.log(x) - 2 * np.logaddexp(0, c * np.log(x))

    def icdf(self, p, c):
        return (p / (1 - p)) ** (1 / c)

    def cdf(self, x, c):
        return 1 / (1 + x**-c)


@pytest.mark.parametrize(
    ("family", "name"),
    [(stats.Normal, "norm"), (stats.Logistic(), "logistic"), (stats.Binomial, "binom"), (Gamma, "gamma")],
)
def test_class_of_variables_selects_compiled_family(family, name):
    assert find_family(family) is find_family(name)


@pytest.mark.parametrize("family", [stats.Normal(mu=1, sigma=2), Gamma(a=2), stats.Mixture, stats.Uniform])
def test_variable_that_is_not_a_family_raises(family):
    with pytest.raises((TypeError, ValueError), match="family"):
        find_family(family)


def test_variable_is_standard_form_of_location_scale_family(rng):
    y = np.r_[rng.gumbel(50, 3, 100), 500]
    fit = rdpd.IID(y, -stats.log(stats.make_distribution(stats.expon)())).fit()
    assert_allclose(fit.params, rdpd.IID(y, "gumbel_r").fit().params, rtol=1e-3)
    assert fit.outliers()[-1]


def test_mixture_family_fits_regression_and_pickles(rng):
    errors = stats.Mixture([stats.Normal(), stats.Normal(mu=1, sigma=3)], weights=[0.8, 0.2])
    x = rng.normal(size=200)
    fit = rdpd.Regression(x, 5 + 2 * x + 0.5 * errors.sample(200, rng=rng), errors).fit()
    assert (np.abs(fit.params - [5, 2, 0.5]) < 3.5 * fit.se).all()
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())


def test_parameters_of_custom_class_are_shapes(rng):
    y = stats.fisk(4, scale=20).rvs(100, random_state=rng)
    fit = rdpd.IID(y, stats.make_distribution(LogLogistic())).fit()
    assert list(fit.names) == ["c", "scale"]
    assert_allclose(fit.params, rdpd.IID(y, "fisk").fit().params, rtol=1e-4)


@pytest.mark.parametrize(
    ("variable", "edges"),
    [
        (stats.Normal(mu=3, sigma=2), [-40, 3, 40]),
        (1 - 2 * Gamma(a=3), [-200, -5, 1]),
        (stats.truncate(Gamma(a=3), 1, 4), [1, 4]),
        (stats.exp(stats.Normal(mu=8, sigma=0.01)), [2500, 2980, 3500]),
        (stats.exp(stats.Logistic() / 1000 + 8), [2500, 2980, 3500]),
        (stats.Mixture([stats.Uniform(a=0, b=2), stats.Normal(mu=1e3, sigma=0.01)]), [0, 2, 999.9, 1000.1]),
    ],
)
def test_divergence_of_variable_matches_quadrature(variable, edges):
    integral = sum(integrate.tanhsinh(lambda x: variable.pdf(x) ** 1.5, edges[:-1], edges[1:]).integral)
    assert rdpd.power_integral(variable) == pytest.approx(integral, rel=1e-7)
    y = variable.icdf(np.array([0.1, 0.7]))
    assert_allclose(rdpd.alpha_loglik(y, variable), 2 * (variable.pdf(y) ** 0.5 - 1) - integral / 1.5, rtol=1e-6)


def test_divergence_accepts_arrays_and_discrete_variables():
    assert_allclose(rdpd.power_integral(stats.Normal(mu=0, sigma=[1, 2]), 1), 0.5 / np.sqrt(np.pi) / [1, 2])
    assert_allclose(rdpd.power_integral(stats.abs(stats.Normal()) * np.array([1, 2]), 1), np.pi**-0.5 / np.r_[1, 2])
    assert_allclose(rdpd.power_integral(stats.log(Gamma(a=1)) * np.array([1, 2]), 1), [1 / 4, 1 / 8])
    assert rdpd.power_integral(stats.Binomial(n=2, p=0.5), 1) == pytest.approx(3 / 8)
    assert rdpd.power_integral(stats.t(np.inf), 1) == pytest.approx(0.5 / np.sqrt(np.pi))
    assert rdpd.power_integral(-Gamma(a=0.25), 1) == np.inf


def test_markov_transition_may_return_variable(rng):
    x = signal.lfilter([1], [1, -0.7], rng.normal(size=100))
    expected, *fits = (
        rdpd.Markov(x, transition, {"a": 0, "s": 1}, bounds={"s": (0, None)}).fit()
        for transition in (
            lambda previous, a, s: stats.norm(a * previous, s),
            lambda previous, a, s: stats.Normal(mu=a * previous, sigma=s),
            lambda previous, a, s: stats.Normal() * s + a * previous,
            lambda previous, a, s: stats.t(np.inf, a * previous, s),
        )
    )
    for fit in fits:
        assert_allclose(fit.params, expected.params, rtol=1e-6)


def test_location_mixture_accepts_variables_as_priors(rng):
    model = rdpd.Mixture(rng.normal(size=30))
    posteriors = [
        model.sample(prior={"loc": loc, "concentration": concentration}, draws=200, rng=0)
        for loc, concentration in [(stats.Normal(mu=0, sigma=3), Gamma(a=2)), (stats.norm(0, 3), stats.gamma(2))]
    ]
    assert_array_equal(posteriors[0].draws, posteriors[1].draws)


@pytest.mark.parametrize(
    ("dist", "arguments"),
    [(stats.binom, {"n": 7, "p": 0.2}), (stats.genextreme, {"c": -0.2, "loc": 3}), (stats.expon, {"scale": 2})],
)
def test_frozen_distribution_has_its_own_support_attributes(dist, arguments):
    frozen = freeze_distribution(dist, arguments)
    assert (frozen.a, frozen.b) == (dist(**arguments).a, dist(**arguments).b)


def test_outliers_of_generic_discrete_family_do_not_sum_up_to_y(rng):
    y = np.r_[stats.zipf(4).rvs(200, random_state=rng), 1e15]  # such a sum would need petabytes
    assert rdpd.IID(y, "zipf").fit().outliers()[-1]
