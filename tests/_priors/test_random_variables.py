"""SciPy's random variables as priors, and the choice between a compiled prior and a callback."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rdpd._kernels.marginals import Transform
from scipy import special, stats

import rdpd
from rdpd._families.coordinates import Coordinates
from rdpd._priors.marginal import read_prior

Gamma = stats.make_distribution(stats.gamma)
StudentT = stats.make_distribution(stats.t)
Y = np.array([0.3, 1.1, -0.4, 0.9, 1.6, 0.2])


class MisnamedLogistic(type(stats.logistic)):
    pass


class BinomialSubclass(stats.Binomial):
    pass


def read_marginal_prior(distribution):
    return read_prior({"x": distribution}, Coordinates(["x"], np.zeros(1), np.eye(1), [Transform.IDENTITY]))


def sample_location(prior, **options):
    return rdpd.IID(Y, "norm", {"scale": 1}).sample(0, prior={"loc": prior}, calibrate=False, rng=0, **options)


@pytest.mark.parametrize(
    ("variable", "is_compiled"),
    [
        (stats.Normal(), True),
        (stats.Normal(mu=1, sigma=2), True),
        (3 - 2 * stats.Normal(mu=1, sigma=2), True),
        (stats.Uniform(a=-1, b=3), True),
        (2 * Gamma(a=3) + 1, True),
        (stats.truncate(stats.Normal(mu=1, sigma=2), 0, 4), True),
        (stats.truncate(2.5 * StudentT(df=3) + 1, lb=0), True),
        (2 * stats.truncate(StudentT(df=3), lb=-1) + 1, True),
        (stats.t(np.inf, 1, 2), True),
        (1 - 2 * Gamma(a=3), False),
        (stats.exp(stats.Normal(mu=1, sigma=0.5)), True),
        (stats.abs(stats.Normal(mu=0, sigma=2)), True),
        (stats.exp(stats.Logistic()), False),
        (stats.Normal() ** 3 + 1, False),
        (stats.abs(stats.Normal(mu=1, sigma=2)), False),
        (stats.Mixture([stats.Normal(mu=-1, sigma=0.5), stats.Uniform(a=0, b=2)], weights=[0.3, 0.7]), False),
        (MisnamedLogistic(name="norm")(1, 2), False),
    ],
)
def test_prior_has_the_density_of_the_variable(variable, is_compiled):
    prior = read_marginal_prior(variable)
    x = (getattr(variable, "icdf", None) or variable.ppf)(np.array([0.01, 0.2, 0.6, 0.99]))
    assert_allclose(prior.build_density().compute_values(x[:, None]), variable.logpdf(x), atol=1e-9)
    assert_allclose([prior.marginals[0].lower, prior.marginals[0].upper], variable.support())
    assert prior.marginals[0].uses_callback != is_compiled


@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_normal_keeps_its_parameters(copy_object):
    normal = stats.Normal(mu=1, sigma=2)
    points = np.array([[0.5], [3.0]])
    for variable in normal, stats.truncate(normal, lb=0), stats.abs(normal), stats.Mixture([normal, stats.Normal()]):
        for prior in read_marginal_prior(copy_object(variable)), copy_object(read_marginal_prior(variable)):
            assert_allclose(prior.build_density().compute_values(points), variable.logpdf(points[:, 0]))


def test_mixture_prior_gives_conjugate_posterior():
    means = np.array([-1.0, 2.0])
    posterior = sample_location(stats.Mixture([stats.Normal(mu=mean, sigma=0.3) for mean in means]))
    weights = special.softmax(stats.norm.logpdf(Y.mean(), means, np.sqrt(0.09 + 1 / len(Y))))
    expected = weights @ (means / 0.09 + Y.sum()) / (1 / 0.09 + len(Y))
    assert posterior.mean("loc") == pytest.approx(expected, abs=4 * posterior.std("loc") / np.sqrt(4000))


def test_spike_and_slab_prior_gives_exact_inclusion_probabilities(rng):
    X = rng.normal(size=(50, 2))
    y = 2 + 0.35 * X[:, 0] + rng.normal(size=50)
    prior = {"coef": stats.Mixture([stats.Normal(mu=0, sigma=sd) for sd in (0.001, 2)])}
    posterior = rdpd.Regression(X, y, fixed={"scale": 1}).sample(0, prior=prior, calibrate=False, rng=0)
    design = np.c_[np.ones(50), X]
    sds = np.array(list(itertools.product((0.001, 2), repeat=3)))
    log_marginals = [stats.multivariate_normal(cov=design * sd**2 @ design.T + np.eye(50)).logpdf(y) for sd in sds]
    expected = special.softmax(log_marginals) @ (sds == 2)
    assert_allclose((np.abs(posterior.draws) > 0.004).mean((0, 1)), expected, atol=0.04)
    with pytest.raises(ValueError, match="1,024 combinations"):
        rdpd.Regression(rng.normal(size=(50, 9)), y).sample(prior=prior)


@pytest.mark.parametrize(
    ("variable", "frozen"),
    [
        (stats.Binomial(n=5, p=0.3), stats.binom(5, 0.3)),
        (BinomialSubclass(n=5, p=0.3), stats.binom(5, 0.3)),
        (stats.make_distribution(stats.poisson)(mu=2), stats.poisson(2)),
    ],
)
def test_discrete_variable_is_enumerated(variable, frozen):
    assert_array_equal(sample_location(variable, draws=200).draws, sample_location(frozen, draws=200).draws)


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        (stats.Normal, TypeError, "prior for 'loc' must be a frozen"),
        (stats.Normal(mu=0, sigma=-1), ValueError, "valid, scalar arguments"),
        (stats.Normal(mu=[0, 1], sigma=1), ValueError, "valid, scalar arguments"),
        (stats.log(Gamma(a=-1)), ValueError, "valid, scalar arguments"),
        (stats.log(Gamma(a=[1, 2])), ValueError, "prior for 'loc' must have scalar parameters"),
    ],
)
def test_invalid_variable_raises(prior, error, message):
    with pytest.raises(error, match=message):
        sample_location(prior)
