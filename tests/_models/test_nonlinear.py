"""Tests of regression with a user-defined nonlinear mean function."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import rdpd


def compute_rate(x, vmax, km):
    """Return the Michaelis-Menten rate with maximum `vmax` and half-saturation constant `km`."""
    return vmax * x / (km + x)


@pytest.fixture
def kinetics_data(rng):
    x = rng.uniform(0.1, 10, 150)
    return x, compute_rate(x, 200, 1.5) + 5 * rng.normal(size=150)


def test_least_squares_agrees_with_scipy(kinetics_data):
    expected, covariance = optimize.curve_fit(compute_rate, *kinetics_data, [100, 1], xtol=1e-14, ftol=1e-14)
    fit = rdpd.Nonlinear(*kinetics_data, compute_rate, {"vmax": 1, "km": 1}).fit(0)
    assert_allclose(fit.params[:2], expected, rtol=1e-7)
    assert_allclose(fit.se[:2], np.sqrt(covariance.diagonal()), rtol=0.25)


@pytest.mark.parametrize("unit", [1, 1e-7])
def test_outliers_are_flagged_and_do_not_bias_estimates(kinetics_data, unit):
    x, y = kinetics_data
    expected = optimize.curve_fit(compute_rate, x[30:], y[30:], [100, 1])[0]
    y[:30] = 900
    model = rdpd.Nonlinear(x, unit * y, compute_rate, {"vmax": unit * 50, "km": 5})
    fit = model.fit()
    posterior = model.sample(rng=0)
    for estimate in fit.params, posterior.mean():
        assert (np.abs(estimate[:2] - expected * [unit, 1]) < 1.5 * fit.se[:2]).all()
    assert np.array_equal(np.flatnonzero(fit.outliers()), np.arange(30))
    assert_allclose(posterior.predict([2.0, 4.0]), compute_rate(np.array([2, 4]), *posterior.mean()[:2]), rtol=1e-3)


@pytest.mark.parametrize(("family", "inverse_link"), [("t", np.positive), ("poisson", np.exp), ("gamma", np.exp)])
@pytest.mark.parametrize("method", ["importance", "mcmc"])
def test_linear_mean_matches_regression(family, inverse_link, method, rng):
    X = pd.DataFrame({"dose": rng.normal(size=120)})
    y = rng.poisson(np.exp(3 + 0.3 * X.dose))
    options = {"fixed": {"df": 5}} if family == "t" else {}
    linear_model = rdpd.Regression(X, y, family, **options)
    nonlinear_model = rdpd.Nonlinear(
        X, y, lambda X, a, b: inverse_link(a + b * X["dose"]), {"a": 1, "b": 0}, family, **options
    )
    assert_allclose(nonlinear_model.fit().params, linear_model.fit().params, rtol=1e-6)
    assert_allclose(nonlinear_model.fit().se, linear_model.fit().se, rtol=1e-2)
    posterior = nonlinear_model.sample(method=method, draws=1000, rng=0)
    reference = linear_model.sample(rng=0)
    assert (np.abs(posterior.mean() - reference.mean()) < 0.2 * reference.std()).all()


def test_binary_response_matches_logistic_regression(rng):
    x = rng.normal(size=400)
    y = rng.random(400) < special.expit(1 + 2 * x)
    nonlinear_model = rdpd.Nonlinear(x, y, lambda x, a, b: special.expit(a + b * x), {"a": 0, "b": 1}, "bernoulli")
    expected = rdpd.Regression(x, y, "bernoulli").fit(safeguards=False).params
    assert_allclose(nonlinear_model.fit().params, expected, rtol=1e-5)


def test_mean_function_with_scalar_only_parameters_is_supported(kinetics_data):
    def compute_scalar_rate(x, vmax, log_km):
        return vmax * x / (math.exp(log_km) + x)

    fit = rdpd.Nonlinear(*kinetics_data, compute_scalar_rate, {"vmax": 100, "log_km": 0}).fit()
    expected = rdpd.Nonlinear(*kinetics_data, compute_rate, {"vmax": 100, "km": 1}).fit()
    assert_allclose([fit.params[0], np.exp(fit.params[1])], expected.params[:2], rtol=1e-6)
    # From this initial point the optimizer evaluates parameters at which math.exp overflows.
    overflow_fit = rdpd.Nonlinear(*kinetics_data, compute_scalar_rate, {"vmax": 1, "log_km": 2}).fit()
    assert_allclose(overflow_fit.params, fit.params, 1e-5)


@pytest.mark.parametrize(
    ("mean_function", "message"),
    [
        (lambda x, a: a * x[:3], "one value for each"),
        (lambda x, a: np.log(a - x), "must be finite"),
        (lambda x, a, b: a + b * x, "'b', which start lacks"),
        (lambda x: x, "'a', which no function takes"),
    ],
)
def test_invalid_mean_function_raises_descriptive_error(kinetics_data, mean_function, message):
    with pytest.raises(ValueError, match=message):
        rdpd.Nonlinear(*kinetics_data, mean_function, {"a": 1})


def compute_linear_mean(x, a, b):
    return a + b * x


@pytest.mark.parametrize("slope", [-0.5, 0])
def test_exact_fit_warns_and_recovers_parameters(slope):
    x = np.arange(12.0)
    y = np.where(x == 5, 60, 4 + slope * x)
    with pytest.warns(rdpd.DataWarning, match="exact: 11 of 12"):
        fit = rdpd.Nonlinear(x, y, compute_linear_mean, {"a": 1, "b": 1}).fit()
    assert_allclose(fit.params[:2], [4, slope], atol=1e-8)
    assert np.flatnonzero(fit.outliers()).tolist() == [5]


@pytest.mark.parametrize(("origin", "step", "unit"), [(4e11, 1000, 1), (0, 1, 1e-9), (0, 1, 1e9)])
def test_fit_converges_from_poorly_scaled_initial_point(origin, step, unit):
    indices = np.arange(30)
    y = 7 + 3 * indices + np.sin(7 * indices)
    fit = rdpd.Nonlinear(origin + step * indices, unit * y, compute_linear_mean, {"a": 1, "b": 1}).fit()
    assert_allclose(fit.params[1:] / unit * [step, 1], rdpd.Regression(indices, y).fit().params[1:], 1e-4)


@pytest.mark.parametrize("array_index", [0, 1])
def test_single_extreme_value_has_small_influence(kinetics_data, array_index):
    reference_model = rdpd.Nonlinear(kinetics_data[0][1:], kinetics_data[1][1:], compute_linear_mean, {"a": 1, "b": 1})
    kinetics_data[array_index][0] = 1e300
    model = rdpd.Nonlinear(*kinetics_data, compute_linear_mean, {"a": 1, "b": 1})
    assert_allclose(model.fit().interval(), reference_model.fit().interval(), 0.02)
    assert_allclose(model.sample(rng=0).std(), reference_model.sample(rng=0).std(), 0.08)  # 4 Monte Carlo errors


def test_columns_are_matched_by_name(kinetics_data):
    X = pd.DataFrame({"dose": kinetics_data[0], "batch": 1})
    y = kinetics_data[1]
    initial_point = {"vmax": 100, "km": 1}
    fit = rdpd.Nonlinear(X, y, lambda X, vmax, km: compute_rate(X["dose"], vmax, km), initial_point).fit()
    assert_allclose(fit.predict(X[["batch", "dose"]]), compute_rate(X["dose"], *fit.params[:2]))
    with pytest.raises(ValueError, match="Did you mean 'dose'"):
        rdpd.Nonlinear(X, y, lambda X, vmax, km: compute_rate(X["does"], vmax, km), initial_point)


def test_prediction_outside_domain_reports_covariate_values(rng):
    x = np.arange(1.0, 31)
    model = rdpd.Nonlinear(x, np.log(x) + rng.normal(0, 0.1, 30), lambda x, a, b: a + b * np.log(x), {"a": 1, "b": 1})
    for predict in model.fit().predict, model.sample(rng=0).predict_interval:
        with pytest.raises(ValueError, match=r"undefined or infinite at X = -1\.0, 0\.0"):
            predict([2, -1, 0])


def test_row_with_overflowing_mean_is_treated_as_outlier():
    x = np.append(np.arange(30.0), 1e300)
    y = np.append(x[:30] ** 2 + np.sin(7 * x[:30]), 3)

    def compute_quadratic_mean(x, a, b):
        return a + b * x**2

    model = rdpd.Nonlinear(x, y, compute_quadratic_mean, {"a": 1, "b": 1})
    reference_model = rdpd.Nonlinear(x[:30], y[:30], compute_quadratic_mean, {"a": 1, "b": 1})
    assert (np.abs(model.fit().params - reference_model.fit().params) < 0.2 * reference_model.fit().se).all()
    with pytest.raises(ValueError, match="rows 30"):
        model.fit(0)
