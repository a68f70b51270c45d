"""Tests of model comparison with `rdpd.compare`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from simulators import simulate_example

import rdpd


@pytest.mark.parametrize(("name", "alpha"), [("norm", 0), ("norm", 0.5), ("poisson", 0.5), ("bernoulli", 0.5)])
def test_scores_match_leave_one_out_cross_validation(name, alpha, rng):
    data = simulate_example(name, 2, 80, rng)
    designs = [data.X, np.c_[data.X, rng.standard_normal((80, 4))]]
    leave_one_out_scores = []
    in_sample_scores = []

    def compute_score(fit, X, y):
        mean = fit.predict(X)
        distribution = stats.norm(mean, fit.params[-1]) if name == "norm" else getattr(stats, name)(mean)
        return rdpd.alpha_loglik(y, distribution, alpha).sum()

    fits = [rdpd.Regression(X, data.y, name).fit(alpha, safeguards=False) for X in designs]
    for X, fit in zip(designs, fits):
        total_score = 0
        for index in range(80):
            model = rdpd.Regression(np.delete(X, index, 0), np.delete(data.y, index), name)
            total_score += compute_score(model.fit(alpha, safeguards=False), X[[index]], data.y[[index]])
        leave_one_out_scores.append(total_score)
        in_sample_scores.append(compute_score(fit, X, data.y))
    table = rdpd.compare(fits).sort_index()
    unit = 1.0
    if name == "norm":
        unit = np.prod([rdpd.power_integral(stats.norm(0, fit.params[-1]), alpha) for fit in fits]) ** 0.5
    optimism = abs(np.diff(leave_one_out_scores) - np.diff(in_sample_scores))
    assert abs(unit * np.diff(table.score) - np.diff(leave_one_out_scores)) < 0.3 * optimism


def test_compare_selects_true_model_when_outliers_mislead_aic(rng):
    selected_indices = []
    for _ in range(20):
        x, z, errors = rng.standard_normal((3, 200))
        y = 0.5 * x + errors + 10 * (z > 1.3)
        aic = [sm.OLS(y, sm.add_constant(column)).fit().aic for column in (x, z)]
        selected_indices.append([rdpd.compare([rdpd.Regression(x, y), rdpd.Regression(z, y)]).index[0], np.argmin(aic)])
    assert np.mean(selected_indices, 0).tolist() == [0, 1]


@pytest.mark.parametrize("families", [["norm", "gamma", "lognorm"], ["weibull", "gamma", "lognorm"]])
def test_family_comparison_is_invariant_to_units(families, rng):
    x = rng.standard_normal(4000)
    y = np.exp(0.3 * x + 0.7 * rng.standard_normal(4000))
    table, rescaled_table = (
        rdpd.compare({family: rdpd.Regression(x, unit * y, family) for family in families}) for unit in (1, 1e12)
    )
    assert table.index.tolist() == families[::-1]
    pd.testing.assert_frame_equal(table, rescaled_table, rtol=1e-4)


def test_weights_equal_repeated_rows(simulate_linear_data, rng):
    X, y = simulate_linear_data(100)
    weights = rng.integers(1, 4, 100)
    designs = [X, X[:, :1]]
    weighted_table = rdpd.compare([rdpd.Regression(design, y, weights=weights) for design in designs])
    repeated_table = rdpd.compare([rdpd.Regression(design.repeat(weights, 0), y.repeat(weights)) for design in designs])
    pd.testing.assert_frame_equal(weighted_table, repeated_table, rtol=1e-3)


def test_compare_rejects_incomparable_models(rng):
    y = rng.poisson(20, 50)
    for models, message in [
        ([rdpd.IID(y), rdpd.IID(np.log(y))], "differ in their response"),
        ([rdpd.IID(y), rdpd.IID(y[1:])], "differ in their response"),
        ([rdpd.IID(y), rdpd.IID(y, "poisson")], "all discrete or all continuous"),
        ([rdpd.IID(y)], "two or more"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            rdpd.compare(models)
