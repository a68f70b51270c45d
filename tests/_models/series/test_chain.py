"""Finite Markov chains."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import rdpd

WEATHER = ["sun", "sun", "rain", "fog", "sun", "rain", "rain", "rain", "fog", "sun", "sun", "fog", "sun", "rain"] * 4


def count_transitions(states):
    return pd.crosstab(np.array(states[:-1]), np.array(states[1:])).to_numpy()


@pytest.mark.parametrize("alpha", [0, 0.5, 2])
def test_estimate_equals_the_frequencies_and_solves_the_estimating_equations(alpha):
    estimate = rdpd.MarkovChain(WEATHER).fit(alpha)
    counts = count_transitions(WEATHER)
    assert estimate.names[:2] == ["p[fog->rain]", "p[fog->sun]"]
    assert_allclose(estimate.transition_matrix, counts / counts.sum(1, keepdims=True), atol=1e-15)
    assert_allclose(
        estimate.fitted.state.problem.likelihood.build_objective().compute_gradients([estimate.fitted.state.point])[1],
        0,
        atol=1e-9,
    )
    probabilities = counts[2, 1:] / counts[2].sum()
    assert_allclose(estimate.se[-2:], np.sqrt(probabilities * (1 - probabilities) / counts[2].sum()))
    assert estimate.params[0] < 1e-200 < 0.01 < estimate.se[0] < estimate.interval()[0, 1]


@pytest.mark.parametrize(("prior", "options"), [(None, {}), (2, {}), (2, {"calibrate": False})])
def test_posterior_is_dirichlet(prior, options):
    states = [*WEATHER, "fog", "fog", "rain"]
    posterior = rdpd.MarkovChain(states).sample(0, prior=prior, rng=0, **options)
    concentrations = count_transitions(states) + (prior or 0.5)
    exact = stats.beta(
        concentrations[:, 1:].ravel(), (concentrations.sum(1, keepdims=True) - concentrations[:, 1:]).ravel()
    )
    assert (np.abs(posterior.mean() - exact.mean()) < 4 * exact.std() / np.sqrt(posterior.ess())).all()
    assert_allclose(posterior.std(), exact.std(), 0.1)


def test_forecast_equals_powers_of_the_transition_matrix():
    series = pd.Series(WEATHER, pd.date_range("2020-01-01", periods=56), "category")
    estimate = rdpd.MarkovChain(series).fit()
    forecast = estimate.forecast(3)
    assert forecast.index[0] == pd.Timestamp("2020-02-26")
    assert_allclose(forecast["mean"].iloc[2], np.linalg.matrix_power(estimate.transition_matrix, 3)[1])
    assert ((forecast["lower"] < forecast["mean"]) & (forecast["mean"] < forecast["upper"])).all(axis=None)
    assert_allclose(estimate.predict(), estimate.transition_matrix.loc[WEATHER[:-1]])
    assert_allclose(estimate.predict(x=["fog", "sun"]), estimate.transition_matrix.loc[["rain", "fog"]])
    with pytest.raises(ValueError, match="new state 'hail'"):
        estimate.predict(x=["hail", "sun"])
    posterior = pickle.loads(pickle.dumps(rdpd.MarkovChain(series).sample(rng=0)))
    assert_allclose(posterior.forecast()["mean"].iloc[0], posterior.transition_matrix.loc["rain"])


def test_a_rare_transition_is_flagged():
    states = np.arange(3000) % 2 == 0
    states[1000:] = ~states[1000:]
    assert_array_equal(np.flatnonzero(rdpd.MarkovChain(states).fit().outliers()), [1000])


def test_invalid_chains_raise_descriptive_errors():
    with pytest.raises(ValueError, match="from 2 to 30 states; got 100"):
        rdpd.MarkovChain(np.arange(100) / 7)
    with pytest.raises(ValueError, match="concentrations"):
        rdpd.MarkovChain(WEATHER).sample(prior=[1, 2])
    with pytest.warns(rdpd.DataWarning, match="'hail' occurs only at the end"):
        rdpd.MarkovChain([*WEATHER, "hail"])


def test_update_keeps_a_dirichlet_prior_exact():
    updated = rdpd.MarkovChain(WEATHER[:-1]).sample(prior=2, rng=0).update(WEATHER[-1], rng=1)
    assert updated.method == "exact"
    assert_array_equal(updated.draws, rdpd.MarkovChain(WEATHER).sample(prior=2, rng=1).draws)


def test_transitions_with_a_missing_state_are_left_out():
    x = pd.Series([*"aabab", None, *"bbaab", None, None])
    estimate = rdpd.MarkovChain(x, missing="drop").fit()
    matrix = np.array([[2 / 5, 3 / 5], [2 / 3, 1 / 3]])
    assert_allclose(estimate.transition_matrix, matrix)
    assert_allclose(estimate.forecast()["mean"].iloc[0], np.linalg.matrix_power(matrix, 3)[1])
    assert_allclose(estimate.predict().loc[6], (matrix @ matrix)[1])
    assert (estimate.weights[[5, 6, 11, 12]] == 0).all()
    assert not estimate.outliers(0.9)[x.isna()].any()
    extended = rdpd.MarkovChain(x[:5], missing="drop").append_rows(x[6:])
    assert_allclose(extended.fit().transition_matrix, matrix)
    assert extended.sample(draws=100, rng=0).to_arviz()["observed_data"]["y"].size == 8
    with pytest.raises(ValueError, match="Only 0 values of x"):
        rdpd.MarkovChain(["a", None, "b", None], missing="drop")


def test_states_that_differ_only_in_spelling_warn():
    with pytest.warns(rdpd.DataWarning, match="x has the labels 'Sun', 'sun'"):
        rdpd.MarkovChain(["Sun", *WEATHER])


@pytest.mark.parametrize("container", [pd.Series, pd.Categorical])
def test_new_values_keep_the_order_of_a_categorical(container):
    states = ["sun", "fog", "rain"]
    model = rdpd.MarkovChain(container(pd.Categorical(WEATHER, states)))
    estimate = model.fit()
    assert_allclose(estimate.predict(x=["sun", "fog"]), estimate.transition_matrix.loc[[WEATHER[-1], "sun"]])
    assert model.append_rows(["fog"]).states == states
    assert model.append_rows(["hail", "fog"]).states == [*states, "hail"]
