"""Series models that are defined by a user's functions."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, signal, stats
from simulators import MODELS

import rdpd

POSITIVE = (0, None)


def simulate_series(step, first, length=500):
    rng = np.random.default_rng(0)
    values = [first]
    for _ in range(length - 1):
        values.append(step(rng, values[-1]))
    return np.array(values, float)


def add_outliers(y):
    return y + 300 * (np.arange(len(y)) % 37 == 5)


def build_normal_transition(previous, c, a, s):
    return stats.norm(c + a * previous, s)


@pytest.mark.parametrize("scale", [0.01, 100])
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_a_normal_transition_is_an_autoregression(alpha, scale):
    y = add_outliers(signal.lfilter([1], [1, -0.3], np.random.default_rng(0).standard_normal(500)))
    actual = rdpd.Markov(y, build_normal_transition, {"c": 0, "a": 0, "s": scale}, bounds={"s": POSITIVE}).fit(alpha)
    expected = rdpd.AR(y).fit(alpha)
    assert_allclose(actual.params, expected.params, atol=0.02 * expected.se.min())
    assert_allclose(actual.se, expected.se, 0.03)
    assert_array_equal(actual.outliers(), expected.outliers())
    assert_allclose(
        pickle.loads(pickle.dumps(actual)).forecast(3), expected.forecast(3), atol=0.01 * expected.params[2]
    )


def test_gamma_transition_maximizes_the_published_objective_and_resists_outliers():
    x = simulate_series(lambda rng, x: rng.gamma(4, (1 + 0.5 * x) / 4), 1)

    def transition(previous, k, a, b):
        return stats.gamma(k, scale=(a + b * previous) / k)

    def build_model(x):
        return rdpd.Markov(x, transition, {"k": 1, "a": 1, "b": 0.1}, bounds=dict.fromkeys("kab", POSITIVE))

    def compute_loss(p):
        integrals = rdpd.power_integral(stats.gamma(p[0]), 0.5) * ((p[1] + p[2] * x[:-1]) / p[0]) ** -0.5
        return (integrals / 1.5 - transition(x[:-1], *p).pdf(x[1:]) ** 0.5 / 0.5).sum()

    best = optimize.minimize(compute_loss, [4, 1, 0.5], method="Nelder-Mead", tol=1e-6).x
    assert_allclose(build_model(x).fit(safeguards=False).params, best, 1e-4)
    posterior = build_model(add_outliers(x)).sample(draws=1000, rng=0, threads=2)
    assert (np.abs(posterior.mean() - [4, 1, 0.5]) < 3 * posterior.std()).all()
    assert_array_equal(build_model(add_outliers(x)).sample(draws=1000, rng=0, threads=1).draws, posterior.draws)


def test_transition_supports_lag_dependent_trials_and_two_sided_bounds():
    x = simulate_series(lambda rng, x: rng.binomial(x + 5, 0.7), 10)
    model = rdpd.Markov(
        x, lambda x, percent: stats.binom(x + 5, percent / 100), {"percent": 50}, bounds={"percent": (1, 99)}
    )
    estimate = model.fit(0)
    trials = (x[:-1] + 5).sum()
    probability = x[1:].sum() / trials
    assert_allclose(estimate.params, 100 * probability)
    assert_allclose(estimate.se, 100 * math.sqrt(probability * (1 - probability) / trials), 0.1)
    assert_allclose(estimate.forecast(200)["mean"].iloc[-1], 5 * probability / (1 - probability), 0.01)


@pytest.mark.parametrize("safeguards", [False, True])
def test_user_drift_and_diffusion_match_the_built_in_process(safeguards):
    x = simulate_series(lambda rng, x: abs(x + 0.1 * (2 - x) + 0.12 * x**0.5 * rng.normal()), 2)
    x = add_outliers(x) if safeguards else x
    dt = np.linspace(0.08, 0.12, 499)
    user_defined = rdpd.Diffusion(
        x,
        dt,
        drift=lambda x, speed, level: speed * (level - x),
        diffusion=lambda x, sigma: sigma * np.sqrt(x),
        start={"speed": 0.3, "level": 1, "sigma": 1},
    ).fit(safeguards=safeguards)
    expected = rdpd.Diffusion(x, dt, "cir").fit(safeguards=safeguards)
    # With safeguards, the two filters give slightly different weights to the rows that follow a long step.
    assert_allclose(user_defined.params, expected.params, 5e-3 if safeguards else 2e-3)
    # The built-in forecast has skewed steps, so its limits are shifted but as far apart.
    forecast, expected_forecast = (each.forecast(5, dt=0.1) for each in (user_defined, expected))
    assert_allclose(forecast["mean"], expected_forecast["mean"], 5e-3)
    assert_allclose(forecast.eval("upper - lower"), expected_forecast.eval("upper - lower"), 0.03)


def test_user_recursion_matches_the_built_in_recursion():
    rng = np.random.default_rng(0)
    y = []
    mean = 6
    for _ in range(300):
        y.append(rng.poisson(mean))
        mean = 1 + 0.4 * y[-1] + 0.45 * mean
    y = add_outliers(np.array(y))
    user_defined = rdpd.PoissonAR(
        y, lambda count, mean, w, a, b: w + a * count + b * mean, {"w": 2, "a": 0.2, "b": 0.2}
    ).fit()
    expected = rdpd.PoissonAR(y).fit()
    assert_allclose(user_defined.params, expected.params, 1e-3)  # the tolerance of a screened recursion's optimizer
    assert_allclose(user_defined.se, expected.se, 1e-3)
    assert_allclose(user_defined.predict(), expected.predict(), 1e-4)
    assert_allclose(user_defined.forecast(3)["mean"], expected.forecast(3)["mean"], 0.01)


@pytest.mark.parametrize(
    ("transition", "start", "bounds", "error", "message"),
    [
        (lambda x, a: a * x, {"a": 1}, None, TypeError, "frozen scipy.stats"),
        (lambda x, a: stats.norm(math.exp(a * x)), {"a": 1}, None, TypeError, "use NumPy"),
        (lambda x, a, b: stats.norm(a * x, b), {"a": 1}, None, ValueError, "takes 'b'"),
        (lambda x, a: stats.norm(a * x), {"a": 1, "b": 1}, None, ValueError, "start has 'b'"),
        (lambda x, a: stats.norm(x, a), {"a": -1}, None, ValueError, "Change start"),
        (lambda x, a: stats.norm(x, a), {"a": -1}, {"a": POSITIVE}, ValueError, "must lie between"),
        (lambda x, a: stats.norm(x, a), {"a": 1}, {"b": POSITIVE}, ValueError, "Unknown parameter"),
        (lambda x, a: stats.gamma(a, loc=x), {"a": 1}, None, ValueError, "sets the loc"),
        (lambda x, a: stats.poisson(a * x), {"a": 1}, None, ValueError, "whole number"),
    ],
)
def test_invalid_transitions_raise_descriptive_errors(transition, start, bounds, error, message):
    with pytest.raises(error, match=message):
        rdpd.Markov(np.linspace(1, 2, 30), transition, start, bounds=bounds)


def test_default_prior_keeps_a_short_series_posterior_near_the_estimate():
    x = 2 + signal.lfilter([1], [1, -0.9], 0.15 * np.random.default_rng(0).standard_normal(150))
    model = rdpd.Diffusion(
        x,
        0.1,
        drift=lambda x, speed, level: speed * (level - x),
        diffusion=lambda x, sigma: sigma,
        start={"speed": 1, "level": 1, "sigma": 1},
        bounds={"speed": (0, None), "sigma": (0, None)},
    )
    estimate = model.fit(0)
    posterior = model.sample(0, calibrate=False, draws=1000, rng=0)
    assert (np.abs(posterior.median() - estimate.params) < estimate.se).all()


@pytest.mark.parametrize("seed", [4, 16, 21])  # the last weight is estimated near 0, or at it
def test_bounds_do_not_narrow_the_posterior_of_a_user_recursion(seed):
    data = MODELS["own recursion"].simulate(2, 200, np.random.default_rng([200, seed]), False)
    user_defined, built_in = (model.sample(rng=0) for model in (data.build_model(), rdpd.PoissonAR(data.y)))
    assert user_defined.draws.min() > 0
    assert (user_defined.std() > 0.75 * built_in.std()).all()


def compute_linear_mean(count, mean, w, a, b):
    return w + a * count + b * mean


def build_linear_recursion(y, **options):
    bounds = {"w": POSITIVE, "a": (0, 1), "b": (0, 1)}
    return rdpd.PoissonAR(y, compute_linear_mean, {"w": 1, "a": 0.3, "b": 0.3}, bounds=bounds, **options)


@pytest.mark.parametrize("seed", [0, 4])
def test_user_recursion_has_wide_intervals_on_independent_counts(seed):
    y = np.random.default_rng(seed).poisson(5, 150)
    for result in build_linear_recursion(y).fit(), build_linear_recursion(y).sample(draws=1000, rng=0):
        assert np.diff(result.interval()[2]) > 0.5
        assert abs(result.forecast(20)["mean"].iloc[-1] - 5) < 4 * (5 / 150) ** 0.5


def test_user_recursion_posterior_on_independent_counts_is_the_likelihood_on_its_box():
    """The reference is Monte Carlo integration. At alpha = 0, Poisson counts need almost no calibration."""
    rng = np.random.default_rng(1)
    y = rng.poisson(5, 100).astype(float)
    w, a, b = rng.random((3, 200_000)) * np.c_[[7, 0.5, 1]]
    means = w + (a + b) * np.average(y[:75], weights=0.94 ** np.arange(75))
    log_likelihoods = 0
    for count in y:
        log_likelihoods = log_likelihoods + count * np.log(means) - means
        means = w + a * count + b * means
    expected = np.average([w, a, b], 1, np.exp(log_likelihoods - log_likelihoods.max()))
    posterior = build_linear_recursion(y).sample(0, draws=1000, rng=0)
    assert (np.abs(posterior.mean() - expected) < 0.2 * posterior.std()).all()
    informed = build_linear_recursion(y).sample(prior={"b": stats.beta(50, 50)}, draws=1000, rng=0)
    assert abs(informed.mean()[2] - 0.5) < 0.03


def test_user_recursion_matches_the_built_in_one_under_overdispersion_with_missing_counts():
    rng = np.random.default_rng(0)
    y = []
    mean = 20
    for _ in range(400):
        y.append(rng.negative_binomial(5, 5 / (5 + mean)))
        mean = 4 + 0.4 * y[-1] + 0.4 * mean
    y = np.where(rng.random(400) < 0.05, np.nan, add_outliers(np.array(y)))
    estimate = build_linear_recursion(y, missing="drop").fit()
    expected = rdpd.PoissonAR(y, missing="drop").fit()
    assert (np.abs(estimate.params - expected.params) < 0.1 * expected.se).all()
    assert_allclose(estimate.se, expected.se, 0.05)
    assert_allclose(estimate.predict(), expected.predict(), 0.02)
    assert_allclose(estimate.forecast(2), expected.forecast(2), 0.02, 1)
    assert_array_equal(estimate.outliers(), expected.outliers())


def test_overdispersed_transitions_are_not_outliers():
    x = simulate_series(lambda rng, x: rng.negative_binomial(3, 3 / (13 + 0.5 * x)), 20)
    contaminated = add_outliers(x)
    estimate = rdpd.Markov(contaminated, lambda x, a, b: stats.poisson(a + b * x), {"a": 5, "b": 0.2}).fit()
    assert (np.abs(estimate.params - [10, 0.5]) < 3 * estimate.se).all()
    assert estimate.outliers()[contaminated != x].all()
    assert estimate.outliers()[contaminated == x].sum() <= 3
    is_exact = np.isclose(estimate.predict(), estimate.params[0] + estimate.params[1] * x[:-1])
    assert is_exact[(contaminated == x)[:-1]].mean() > 0.99


def test_transitions_to_and_from_a_missing_value_are_left_out():
    x = simulate_series(lambda rng, x: rng.binomial(x + 5, 0.7), 10)
    x[np.random.default_rng(1).random(500) < 0.2] = np.nan
    model = rdpd.Markov(x, lambda x, p: stats.binom(x + 5, p), {"p": 0.5}, bounds={"p": (0, 1)}, missing="drop")
    is_complete = ~np.isnan(np.diff(x))
    assert_allclose(model.fit(0).params, x[1:][is_complete].sum() / (x[:-1][is_complete] + 5).sum())
    estimate = model.fit()
    assert abs(estimate.params[0] - 0.7) < 3 * estimate.se[0]
    assert estimate.weights[1:][~is_complete].max() == 0
    assert estimate.outliers().sum() <= 3
    assert np.isfinite(estimate.forecast(2).to_numpy()).all()
    with pytest.raises(ValueError, match="0 pairs of consecutive observed values"):
        rdpd.Markov([1, np.nan] * 9, lambda x, a: stats.norm(a * x), {"a": 1}, missing="drop")


def build_gamma_transition(previous, shape, a, b):
    return stats.gamma(shape, scale=(a + b * previous) / shape)


def fit_gamma_transition(shape, alpha=0.5):
    x = simulate_series(lambda rng, x: rng.gamma(shape, (1 + 0.8 * x) / shape), 5, length=80)
    start = {"shape": shape, "a": 1, "b": 0.8}
    return rdpd.Markov(x, build_gamma_transition, start, bounds={"shape": POSITIVE}).fit(alpha)


@pytest.mark.parametrize("shape", [30, 300])
def test_short_gamma_series_with_a_large_shape_has_no_outliers(shape):
    assert fit_gamma_transition(shape).outliers().sum() <= 1


def test_binomial_random_variable_matches_the_frozen_transition():
    x = simulate_series(lambda rng, x: rng.binomial(x + 5, 0.7), 10, length=100)
    arguments = {"start": {"p": 0.5}, "bounds": {"p": (0, 1)}}
    actual = rdpd.Markov(x, lambda x, p: stats.Binomial(n=x + 5, p=p), **arguments).fit()
    expected = rdpd.Markov(x, lambda x, p: stats.binom(x + 5, p), **arguments).fit()
    assert_allclose(actual.params, expected.params)
    assert_allclose(actual.predict(), expected.predict())


@pytest.mark.parametrize("shape", [30, 3000])
def test_standard_error_of_a_large_gamma_shape_matches_its_information(shape):
    estimate = fit_gamma_transition(shape, alpha=0)
    # The sandwich's variance has a relative sd of about sqrt(14 / 79), and its square root half that.
    assert_allclose(estimate.se[0] / estimate.params[0], math.sqrt(2 / 79), rtol=0.5)


def test_gaps_in_a_skewed_series_cause_no_false_outliers_or_biased_predictions():
    x = simulate_series(lambda rng, x: rng.gamma(10, (1 + 0.8 * x) / 10), 5)
    x[np.random.default_rng(1).random(500) < 0.4] = np.nan
    x[-50:] = np.nan
    start = {"shape": 10, "a": 1, "b": 0.8}
    estimate = rdpd.Markov(x, build_gamma_transition, start, bounds={"shape": POSITIVE}, missing="drop").fit()
    _, intercept, slope = estimate.params
    assert estimate.outliers().sum() <= 1
    assert_allclose(estimate.predict()[-1], intercept / (1 - slope), 1e-3)


def test_unstable_paths_do_not_determine_the_forecast_mean_of_a_user_diffusion():
    x = 9 + signal.lfilter([1.5], [1, -0.55], np.random.default_rng(0).standard_normal(60))
    model = rdpd.Diffusion(
        x,
        1,
        drift=lambda x, speed, level: speed * (level - x),
        diffusion=lambda x, sigma, power: sigma * (x / 9) ** power,
        start={"speed": 0.5, "level": 9, "sigma": 2, "power": 0.5},
        bounds={"speed": POSITIVE, "sigma": POSITIVE},
    )
    forecast = model.sample(method="importance", rng=0).forecast(20)
    assert_allclose(forecast["mean"].iloc[-1], x.mean(), atol=x.std() / 2)
