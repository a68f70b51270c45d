"""Tests of discrete priors, and of Bayes factors against a point null, using direct summation and quadrature."""

import pickle

import numpy as np
import pytest
from scipy import integrate, special, stats

import rdpd

pytestmark = pytest.mark.filterwarnings("ignore::rdpd.CalibrationWarning")

COUNTS = [0, 2, 1, 3, 0]
Y = np.array([0.3, -0.9, 1.4, 0.8, 0.1, 1.9, -0.2, 0.6, 1.1, 0.4, 7.0, 0.9])


def compute_objective(loc, scale, alpha):
    """Return the normal objective terms q summed over `Y`, broadcasting `loc` and `scale`."""
    loc = np.asarray(loc, float)[..., None]
    scale = np.asarray(scale, float)[..., None]
    integral = (2 * np.pi * scale**2) ** (-alpha / 2) / np.sqrt(1 + alpha)
    return (np.expm1(alpha * stats.norm.logpdf(Y, loc, scale)) / alpha - integral / (1 + alpha)).sum(-1)


def test_discrete_prior_is_enumerated_exactly():
    masses = {-1: 0.1, 0: 0.3, 0.3: 0.2, 1: 0.1, 7: 0.05}  # the masses sum to 0.75
    values = np.array(list(masses))
    log_joint = np.log(list(masses.values())) + compute_objective(values, 1, 0.5)
    expected = special.softmax(log_joint)
    posterior = rdpd.IID(Y, fixed={"scale": 1}).sample(0.5, prior=masses, calibrate=False, rng=0)
    posterior = pickle.loads(pickle.dumps(posterior))
    assert posterior.mass_table().posterior[values].to_numpy() == pytest.approx(expected, rel=1e-9)
    assert posterior.log_marginal() == pytest.approx(special.logsumexp(log_joint))
    assert posterior.mean() == pytest.approx(expected @ values)
    assert posterior.probability(lambda loc: loc == 0.3) == pytest.approx(expected[2])
    assert posterior.mode() == values[expected.argmax()]
    assert posterior.mcse() == 0
    assert set(posterior["loc"].ravel()) <= set(masses)
    assert set(posterior.mass_table(delta=0.1).index) == set(values[expected > expected.max() * np.exp(-0.1 * len(Y))])
    z = np.array([[-2.0], [0.5]])
    densities = stats.norm.pdf(z, values)
    assert posterior.predictive().pdf(z[:, 0]) == pytest.approx(densities @ expected)
    assert posterior.predictive(loss="zero-one").pdf(z[:, 0]) == pytest.approx(densities[:, expected.argmax()])
    assert posterior.update([0.2], rng=0).method == "enumeration"


@pytest.mark.parametrize(
    "prior", [stats.poisson(3), stats.geom(0.01), stats.zipf(3), stats.rv_discrete(values=([1, 2.5], [0.4, 0.6]))]
)
def test_countable_support_matches_direct_sum(prior):
    values = np.r_[2.5, np.arange(20_000)]
    expected = special.softmax(prior.logpmf(values) + compute_objective(values, 1, 0.5))
    posterior = rdpd.IID(Y, fixed={"scale": 1}).sample(0.5, prior=prior, calibrate=False, rng=0)
    assert posterior.mean() == pytest.approx(expected @ values, rel=1e-4)


def test_mode_is_found_in_extreme_tail_of_countable_prior():
    posterior = rdpd.IID(Y[:10] + 5000, fixed={"scale": 0.1}).sample(0, prior=stats.poisson(3), calibrate=False)
    assert posterior.mode() == 5000 + round(Y[:10].mean() - np.log(5000 / 3) * 0.1**2 / 10)


def test_joint_and_independent_discrete_priors_match_direct_sums():
    pairs = {(1, 0): 0.2, (2, 0): 0.3, (1, 1): 0.4}
    scale, loc = np.array(list(pairs)).T
    expected = special.softmax(np.log(list(pairs.values())) + compute_objective(loc, scale, 0.3))
    posterior = rdpd.IID(Y).sample(0.3, prior={("scale", "loc"): pairs}, calibrate=False)
    assert posterior.mean() == pytest.approx([expected @ loc, expected @ scale])
    posterior = rdpd.IID(Y).sample(0.3, prior={"loc": {0: 0.5, 1: 0.5}, "scale": {1: 0.5, 2: 0.5}}, calibrate=False)
    expected = special.softmax(compute_objective([0, 0, 1, 1], [1, 2, 1, 2], 0.3))
    assert posterior.mass_table().posterior[1, 2] == pytest.approx(expected[3])


@pytest.mark.parametrize("method", ["auto", "importance", "mcmc"])
def test_mixed_discrete_and_continuous_prior_matches_grid_integration(method):
    scales = np.array([0.5, 1, 3])
    diffuse_prior = stats.norm(0, 20)
    prior = {"loc": diffuse_prior, "scale": dict.fromkeys(scales, 1 / 3)}
    posterior = rdpd.IID(Y).sample(0.5, prior=prior, calibrate=False, method=method, rng=0)
    loc = np.linspace(-150, 150, 30_001)[:, None]
    joint_mass = np.exp(compute_objective(loc, scales, 0.5)) * diffuse_prior.pdf(loc) / 3 * 0.01
    scale_probabilities = joint_mass.sum(0) / joint_mass.sum()
    assert posterior.mass_table().posterior[scales].to_numpy() == pytest.approx(scale_probabilities, abs=0.015)
    assert posterior.log_marginal() == pytest.approx(np.log(joint_mass.sum()), abs=0.04)
    tail_probability = joint_mass[loc[:, 0] > 3].sum() / joint_mass.sum()
    assert posterior.probability(lambda loc: loc > 3) == pytest.approx(tail_probability, abs=0.03)
    loc_index, scale_index = np.unravel_index(joint_mass.argmax(), joint_mass.shape)
    assert posterior.mode() == pytest.approx([loc[loc_index, 0], scales[scale_index]], abs=0.01)


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_fine_grid_prior_matches_continuous_prior_when_calibrated(rng, unit):
    x = rng.normal(3, 1, 80)
    model = rdpd.Regression(x, unit * (1 + 0.5 * x + rng.standard_normal(80) + 9 * (np.arange(80) < 8)))
    grid = unit * np.linspace(-0.5, 1.5, 41)
    discrete_posterior = model.sample(prior={"x0": dict.fromkeys(grid, 1 / 41)}, rng=0)
    continuous_posterior = model.sample(prior={"x0": stats.uniform(grid[0], np.ptp(grid))}, rng=0)
    assert np.abs((discrete_posterior.mean() - continuous_posterior.mean()) / continuous_posterior.std()).max() < 0.1
    assert discrete_posterior.std() == pytest.approx(continuous_posterior.std(), rel=0.08, abs=0)


def test_discrete_prior_on_coupled_parameters_must_be_joint():
    pairs = {(2, 0.5): 0.3, (5, 0.9): 0.3, (0.5, 0.01): 0.4}
    model = rdpd.IID([*COUNTS, 9], "nbinom")
    n, p = np.array(list(pairs)).T[..., None]
    expected = special.softmax(np.log(list(pairs.values())) + stats.nbinom.logpmf([*COUNTS, 9], n, p).sum(1))
    posterior = model.sample(0, prior={("n", "p"): pairs}, calibrate=False)
    assert posterior.mass_table().posterior[list(pairs)].to_numpy() == pytest.approx(expected)
    assert posterior.predictive().pmf(3) == pytest.approx(expected @ stats.nbinom.pmf(3, n, p).ravel())
    with pytest.raises(ValueError, match="break this model's constraints"):
        model.sample(prior={("n", "p"): {(2, 1.5): 1}})
    with pytest.raises(ValueError, match="tied to other parameters"):
        model.sample(prior={"p": {0.5: 1}})


def test_discrete_prior_recovers_degrees_of_freedom(rng):
    posterior = rdpd.IID(rng.standard_t(2, 1000), "t").sample(0.1, prior={"df": {1: 0.3, 2: 0.3, 30: 0.4}}, rng=0)
    assert posterior.probability(lambda df: df == 2) > 0.95


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"loc": {0: 0.7, 1: 0.7}}, "sum to 1.4"),
        ({"scale": {0: 0.5, 1: 0.5}}, "strictly between"),
        ({"loc": {"a": 1}}, "must map numbers"),
        ({"loc": {}}, "must map numbers"),
        ({("loc", "scale"): {(0, 1): 1}, "loc": {0: 1}}, "more than once"),
        ({"loc": dict.fromkeys(range(6000), 1e-4)}, "limited to"),
    ],
)
def test_invalid_discrete_prior_raises_descriptive_error(prior, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rdpd.IID(Y).sample(prior=prior)


def test_bayes_factor_matches_quadrature():
    model = rdpd.IID(Y, fixed={"scale": 2})
    diffuse_prior = stats.norm(0, 5)
    alternative, null = (model.sample(0.5, prior=prior, calibrate=False, rng=0) for prior in (diffuse_prior, {0: 1}))

    def compute_integrand(loc):
        return np.exp(compute_objective(loc, 2, 0.5) - compute_objective(0, 2, 0.5)) * diffuse_prior.pdf(loc)

    expected = integrate.quad(compute_integrand, -50, 50)[0]
    assert rdpd.bayes_factor(alternative, null) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="calibrate=False"):
        model.sample(prior=diffuse_prior).log_marginal()
    with pytest.raises(ValueError, match="stated, proper"):
        model.sample(calibrate=False).log_marginal()
    with pytest.raises(ValueError, match="same alpha"):
        rdpd.bayes_factor(alternative, model.sample(0.2, prior=diffuse_prior, calibrate=False))
