import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import rdpd
from rdpd import DataWarning, QuantileRegression

X_SMALL = np.arange(30.0)
NOISE = np.sin(7 * X_SMALL)


def compute_check_loss(residuals, tau):
    return residuals * (tau - (residuals < 0))


def simulate_linear(rng, row_count=400, column_count=2):
    X = rng.standard_normal((row_count, column_count))
    return X, 1 + X.sum(1) + rng.standard_normal(row_count)


def compute_decay(x, height, rate):
    return height * np.exp(-rate * x)


def test_engel_estimates_match_reference_values():
    estimate = QuantileRegression.from_formula("food ~ income", rdpd.datasets.engel(), quantile=[0.5, 0.95]).fit()
    np.testing.assert_allclose(estimate[0.5].params[:2], [81.4822474, 0.5601806], atol=6e-8, rtol=0)
    np.testing.assert_allclose(estimate[0.95].params[:2], [64.1039632, 0.7090685], atol=6e-8, rtol=0)
    assert estimate.names[:3] == ["0.5:Intercept", "0.5:income", "0.5:scale"]


@pytest.mark.filterwarnings("ignore::rdpd.DataWarning")
@pytest.mark.parametrize("case", range(36))
def test_fit_attains_the_linear_program_minimum(case):
    rng = np.random.default_rng(case)
    row_count = [8, 150, 2500][case % 3]
    column_count = rng.choice([1, 4, 11])
    tau = rng.choice([0.02, 0.25, 0.5, 0.9])
    X = rng.standard_t(2, (row_count, column_count)) if case % 4 else rng.integers(0, 3, (row_count, column_count))
    y = X.sum(1) * (1e4 if case % 7 == 0 else 1) + rng.standard_t(2, row_count) * (1 + np.abs(X[:, 0]))
    y = y if case % 2 and case > 8 else y.round()
    weights = rng.integers(0, 4, row_count) + np.where(np.arange(row_count) < 2, 1.0, 0.0)
    design = np.c_[np.ones(row_count), X]
    dual = optimize.linprog(
        -y, A_eq=design.T, b_eq=np.zeros(column_count + 1), bounds=np.outer(weights, [tau - 1, tau])
    )
    params = QuantileRegression(X, y, tau, weights=weights).fit().params
    assert weights @ compute_check_loss(y - design @ params[:-1], tau) == pytest.approx(-dual.fun, rel=1e-8, abs=1e-7)


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.75])
def test_intercept_only_fit_is_the_sample_quantile_and_mean_loss(rng, tau):
    y = rng.standard_normal(40)
    location, scale = QuantileRegression(np.empty((40, 0)), y, tau).fit().params
    assert location == pytest.approx(np.quantile(y, tau, method="inverted_cdf"), abs=1e-12)
    assert scale == pytest.approx(compute_check_loss(y - location, tau).mean())


def test_collapsed_likelihood_is_exact_at_small_and_large_steps(rng):
    X, y = simulate_linear(rng, 1000)
    weights = rng.integers(1, 4, 1000)
    tau = 0.8
    prior = {"coef": stats.norm(0, 10), "scale": stats.invgamma(3, scale=2)}
    posterior = QuantileRegression(X, y, tau, weights=weights).sample(prior=prior, calibrate=False, draws=8, rng=0)
    target = posterior.fitted.samples.posterior_spec.build_target()
    points = rng.standard_normal((90, 4)) * np.geomspace(0.01, 100, 90)[:, None]
    params = posterior.fitted.state.problem.coordinates.to_user(target.to_theta(points))
    residuals = y - params[:, :1] - params[:, 1:3] @ X.T
    scale = params[:, 3:]
    expected = (np.log(tau * (1 - tau) / scale) - compute_check_loss(residuals / scale, tau) - 1) @ weights
    values, gradients = target.likelihood.compute_gradients(points)
    np.testing.assert_allclose(values, expected, rtol=1e-11)
    forward, backward = (target.likelihood.compute_values(points + sign * 1e-7 * np.eye(4)[1]) for sign in (1, -1))
    np.testing.assert_allclose(gradients[:, 1], (forward - backward) / 2e-7, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method", ["auto", "importance", "mcmc"])
def test_uncalibrated_posterior_matches_the_conjugate_integral(rng, method):
    y = rng.standard_normal(40)
    tau = 0.7
    grid = np.linspace(-3, 4, 7001)
    prior = {"coef": stats.norm(0, 1), "scale": stats.invgamma(3, scale=2)}
    model = QuantileRegression(np.empty((40, 0)), y, tau)
    posterior = model.sample(prior=prior, calibrate=False, method=method, rng=1)
    rate = 2 + compute_check_loss(y - grid[:, None], tau).sum(1)
    mass = special.softmax(-(grid**2) / 2 - 43 * np.log(rate))
    error = (posterior.mean() - [mass @ grid, mass @ rate / 42]) / posterior.std()
    assert (np.abs(error) < 4 / np.sqrt(posterior.ess())).all()
    assert posterior.std()[0] == pytest.approx(np.sqrt(mass @ (grid - mass @ grid) ** 2), rel=0.08)


def test_a_fixed_scale_is_the_sigma_of_the_working_likelihood(rng):
    y = rng.standard_normal(40)
    grid = np.linspace(-4, 5, 9001)
    model = QuantileRegression(np.empty((40, 0)), y, [0.2, 0.9], fixed={"scale": 1})
    mass = special.softmax(-compute_check_loss(y - grid[:, None], 0.9).sum(1))
    posterior = model.sample(prior="flat", calibrate=False, rng=0)[0.9]
    assert posterior.std()[0] == pytest.approx(np.sqrt(mass @ (grid - mass @ grid) ** 2), rel=0.06)


@pytest.mark.parametrize(("errors", "sd_slope", "tau"), [("norm", 0, 0.1), ("expon", 0, 0.9), ("norm", 1, 0.9)])
def test_only_calibrated_intervals_have_nominal_coverage(rng, errors, sd_slope, tau):
    errors = getattr(stats, errors)
    is_covered = []
    for _ in range(200):
        x = rng.uniform(0, 2, 200)
        model = QuantileRegression(x, 2 * x + (0.5 + sd_slope * x) * errors.rvs(size=200, random_state=rng), tau)
        results = [model.fit(), *(model.sample(calibrate=c, draws=400, rng=rng) for c in (True, False))]
        is_covered.append(
            [low < 2 + sd_slope * errors.ppf(tau) < high for low, high in (r.interval()[1] for r in results)]
        )
    estimate, calibrated, uncalibrated = np.mean(is_covered, 0)
    assert 0.9 < estimate < 0.995  # 3 standard errors
    assert 0.9 < calibrated < 0.995
    assert uncalibrated < 0.88


def test_covariance_matches_its_asymptotic_value(rng):
    X, y = simulate_linear(rng, 50_000)
    model = QuantileRegression(X, y, [0.25, 0.5])
    tau = np.array([0.25, 0.5])
    sparsity = 1 / stats.norm.pdf(stats.norm.ppf(tau))
    expected = (np.minimum.outer(tau, tau) - np.outer(tau, tau)) * np.outer(sparsity, sparsity) / 50_000
    np.testing.assert_allclose(model.fit().cov[1::4, 1::4], expected, rtol=0.2)
    np.testing.assert_allclose(model.sample(rng=0).std()[1::4], np.sqrt(expected.diagonal()), rtol=0.12)


def test_standard_errors_are_valid_for_a_nonlinear_true_quantile(rng):
    xs = rng.uniform(-1, 1, (300, 2000))
    fits = [QuantileRegression(x, x**2 + 0.3 * rng.standard_normal(2000), 0.85).fit() for x in xs]
    assert np.mean([fit.se[1] for fit in fits]) == pytest.approx(np.std([fit.params[1] for fit in fits]), rel=0.16)


def test_a_prior_combines_by_precision(rng):
    X, y = simulate_linear(rng, 20_000)
    model = QuantileRegression(X, y, 0.8)
    default_posterior = model.sample(rng=0)
    mean = default_posterior.mean()[1]
    sd = default_posterior.std()[1]
    informed_posterior = model.sample(prior={"x0": stats.norm(mean + 2 * sd, sd)}, rng=0)
    assert informed_posterior.mean()[1] == pytest.approx(mean + sd, abs=0.2 * sd)
    assert informed_posterior.std()[1] == pytest.approx(sd / np.sqrt(2), rel=0.1)


def test_a_prior_can_name_one_of_several_quantiles(rng):
    prior = {"0.9:x0": stats.norm(1.1, 1e-3), "x1": stats.norm(0.9, 1e-3)}
    posterior = QuantileRegression(*simulate_linear(rng), [0.5, 0.9]).sample(prior=prior, rng=0)
    assert [name for name, sd in zip(posterior.names, posterior.std()) if sd < 2e-3] == ["0.5:x1", "0.9:x0", "0.9:x1"]


def test_clustered_duplicates_do_not_reduce_standard_errors(rng):
    X, y = simulate_linear(rng, 1500)
    clustered = QuantileRegression(X.repeat(4, 0), y.repeat(4), groups=np.arange(6000) // 4).fit()
    np.testing.assert_allclose(clustered.se, QuantileRegression(X, y).fit().se, rtol=0.25)


@pytest.mark.parametrize("smooth", [None, [0]])
def test_integer_weights_equal_repeated_rows(rng, smooth):
    X, y = simulate_linear(rng, 120)
    weights = rng.integers(0, 4, 120)
    weighted = QuantileRegression(X, y, 0.7, weights=weights, smooth=smooth).fit()
    repeated = QuantileRegression(X.repeat(weights, 0), y.repeat(weights), 0.7, smooth=smooth).fit()
    tolerance = 1e-9 if smooth is None else 1e-3
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=tolerance)
    np.testing.assert_allclose(weighted.se, repeated.se, rtol=50 * tolerance)


def test_offset_is_subtracted_from_the_response(rng):
    X, y = simulate_linear(rng)
    with_offset = QuantileRegression(X, y, 0.3, offset=X[:, 0] ** 2).fit()
    np.testing.assert_allclose(with_offset.params, QuantileRegression(X, y - X[:, 0] ** 2, 0.3).fit().params)


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_results_are_equivariant_to_units(alpha):
    y = 1 + 2 * X_SMALL + NOISE + 50 * (X_SMALL > 26)
    unit_model = QuantileRegression(X_SMALL, y)
    scaled_model = QuantileRegression(X_SMALL, 1e-9 * y)
    np.testing.assert_allclose(scaled_model.fit(alpha).interval(), 1e-9 * unit_model.fit(alpha).interval(), rtol=1e-7)
    np.testing.assert_allclose(
        scaled_model.sample(alpha, rng=0).draws, 1e-9 * unit_model.sample(alpha, rng=0).draws, rtol=1e-5
    )
    assert QuantileRegression(4e11 + 1000 * X_SMALL, y).fit(alpha).params[1] == pytest.approx(
        unit_model.fit(alpha).params[1] / 1000
    )


@pytest.mark.parametrize("method_name", ["fit", "sample"])
def test_too_few_tail_rows_emit_a_warning(method_name):
    with pytest.warns(DataWarning, match="Too few rows lie in the tail"):
        interval = getattr(QuantileRegression(X_SMALL[:4], NOISE[:4], 0.95), method_name)().interval()
    assert (np.diff(interval) > 0).all()


@pytest.mark.parametrize("method_name", ["fit", "sample"])
def test_quantiles_do_not_cross(method_name):
    result = getattr(QuantileRegression(X_SMALL, X_SMALL + (30 - X_SMALL) * NOISE, [0.9, 0.1, 0.5]), method_name)()
    separate_predictions = [result[tau].predict([45.0])[0] for tau in (0.1, 0.5, 0.9)]
    assert separate_predictions != sorted(separate_predictions)
    np.testing.assert_array_equal(result.predict([45.0])[0, [1, 2, 0]], sorted(separate_predictions))
    assert (np.diff(result.band([45.0])[:, [1, 2, 0]], axis=1) >= 0).all()
    assert result.summary().index.tolist() == result.names


def test_more_columns_than_rows_warn_and_interpolate(rng):
    X = rng.random((15, 30))
    y = rng.random(15)
    with pytest.warns(DataWarning) as caught:
        posterior = QuantileRegression(X, y).sample(rng=0)
    assert "more columns than rows" in str(caught[0].message)
    np.testing.assert_allclose(posterior.predict(X), y, atol=0.05)


def test_ties_and_exact_fits_have_positive_interval_width(rng):
    posterior = QuantileRegression(rng.standard_normal(2000), rng.poisson(2, 2000), 0.9).sample(rng=0)
    assert posterior.mean()[0] == pytest.approx(stats.poisson.ppf(0.9, 2), abs=0.02)
    assert posterior.std()[0] > 0.01
    with pytest.warns(DataWarning, match="11 of 12 rows lie exactly"):
        estimate = QuantileRegression(X_SMALL[:12], np.where(X_SMALL[:12] == 5, 60, 4 - X_SMALL[:12] / 2)).fit()
    np.testing.assert_allclose(estimate.params[:2], [4, -0.5])
    assert np.flatnonzero(estimate.outliers()).tolist() == [5]


def test_positive_alpha_excludes_leverage_outliers_without_quantile_bias(rng):
    X, y = simulate_linear(rng, 600)
    clean = QuantileRegression(X[60:], y[60:], 0.9).fit()
    X[:60, 0] = X[:60, 0] + 30
    X[0, 1] = 1e300
    y[1] = 1e300
    model = QuantileRegression(X, y, 0.9)
    estimate = model.fit(0.5)
    posterior = model.sample(0.5, rng=0)
    np.testing.assert_allclose(estimate.interval(), clean.interval(), rtol=1e-3)
    np.testing.assert_array_equal(posterior.weights, np.arange(600) >= 60)
    assert posterior.alpha == 0.5
    assert (np.abs(posterior.mean() - clean.params) < clean.se).all()


def test_fit_without_safeguards_maximizes_the_alpha_likelihood(rng):
    X, y = simulate_linear(rng)
    tau = 0.7
    alpha = 0.5

    def compute_objective(params):
        height = tau * (1 - tau) / params[3]
        losses = compute_check_loss((y - params[0] - X @ params[1:3]) / params[3], tau)
        return height**alpha * np.sum(np.exp(-alpha * losses) / alpha - 1 / (1 + alpha) ** 2)

    estimate = QuantileRegression(X, y, tau).fit(alpha, safeguards=False)
    reference = optimize.minimize(lambda params: -compute_objective(params), estimate.params, method="Nelder-Mead")
    assert compute_objective(estimate.params) > -reference.fun - 0.01
    assert 0.6 < estimate.share_below < 0.7


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_user_function_fit_minimizes_the_check_loss(rng, alpha):
    x = 4 * rng.random(300)
    y = compute_decay(x, 5, 0.7) + 0.2 * rng.standard_normal(300)
    model = QuantileRegression.from_function(x, y, compute_decay, {"height": 1, "rate": 1})
    estimate = model.fit(alpha)
    posterior = model.sample(alpha, draws=1000, rng=0)
    reference = optimize.minimize(
        lambda p: compute_check_loss(y - compute_decay(x, *p), 0.5).sum(), [5, 0.7], method="Nelder-Mead"
    )
    assert compute_check_loss(y - estimate.predict(), 0.5).sum() <= reference.fun + 1e-9
    assert (np.abs(posterior.mean()[:2] - [5, 0.7]) < 3.5 * posterior.std()[:2]).all()
    np.testing.assert_allclose(posterior.std(), estimate.se, rtol=0.3)


def test_a_linear_function_gives_the_linear_model(rng):
    X, y = simulate_linear(rng, column_count=1)
    function_model = QuantileRegression.from_function(
        X[:, 0], y, lambda x, a, b: a + b * x, {"a": 0, "b": 0}, [0.2, 0.8]
    )
    linear_model = QuantileRegression(X, y, [0.2, 0.8])
    np.testing.assert_allclose(function_model.fit().interval(), linear_model.fit().interval(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(function_model.sample(rng=0).std(), linear_model.sample(rng=0).std(), rtol=0.1)


def test_intervals_for_observations_follow_unequal_variances(rng):
    x = rng.uniform(0, 2, 20_000)
    posterior = QuantileRegression(x, (1 + x) * rng.standard_normal(20_000), 0.9).sample(draws=400, rng=0)
    expected = np.outer([1, 3], stats.norm.interval(0.9))
    np.testing.assert_allclose(posterior.predict_interval([0.0, 2.0], 0.9), expected, atol=0.25)
    assert posterior.outliers().mean() < 0.001


def test_multi_quantile_posterior_supports_frames_pickling_and_threads(rng):
    X, y = simulate_linear(rng, 20_000)
    data = pd.DataFrame({"x": X[:, 0], "g": np.where(X[:, 1] > 0, "u", "v"), "y": y}, index=np.arange(20_000) + 7)
    model = QuantileRegression.from_formula("y ~ x + g", data, quantile=[0.1, 0.9])
    posterior = pickle.loads(pickle.dumps(model.sample(rng=3, threads=1)))
    np.testing.assert_array_equal(posterior.draws, model.sample(rng=3, threads=2).draws)
    np.testing.assert_array_equal(posterior["0.1:x"], posterior[0.1]["x"])
    np.testing.assert_array_equal(posterior["0.9:x"], posterior.draws[..., posterior.names.index("0.9:x")])
    assert posterior["0.9:x"].mean() == pytest.approx(posterior[0.9]["x"].mean())
    predicted = posterior.predict(data.iloc[:3, ::-1])
    assert (predicted.index.tolist(), predicted.columns.tolist()) == ([7, 8, 9], [0.1, 0.9])


@pytest.mark.parametrize("quantile", [0, 1, 90, np.nan, [], [0.5, 0.5], [[0.5]]])
def test_invalid_quantiles_raise(quantile):
    with pytest.raises(ValueError, match="quantile must"):
        QuantileRegression(X_SMALL, NOISE, quantile)


def test_posterior_sd_of_a_contrast_matches_its_sampling_sd(rng):
    def simulate_model():
        x = rng.normal(size=2000)
        return rdpd.QuantileRegression(x, x + rng.normal(size=2000), [0.75, 0.5, 0.6])

    sampling_sd = np.std([np.diff(simulate_model().fit().params[[7, 1]]) for _ in range(300)])
    posteriors = [simulate_model().sample(rng=rng) for _ in range(10)]
    posterior_sd = np.mean([posterior.std(lambda p: p["0.75:x0"] - p["0.6:x0"]) for posterior in posteriors])
    assert posterior_sd == pytest.approx(sampling_sd, rel=0.15)  # 3.5 standard errors; independent draws give 1.8 times
    posterior = posteriors[0]
    np.testing.assert_allclose(posterior.draws.mean((0, 1)), posterior.mean())
    np.testing.assert_allclose(posterior["0.75:x0"].std(), posterior[0.75]["x0"].std())


def test_prediction_intervals_widen_beyond_the_data(rng):
    coverages = []
    for _ in range(200):
        x = rng.uniform(0, 3, 100)
        limits = rdpd.QuantileRegression(x, x + rng.normal(size=100)).sample(draws=200, rng=rng).predict_interval([10])
        coverages.append(np.diff(stats.norm.cdf(limits[0], 10)))
    assert np.mean(coverages) == pytest.approx(
        0.95, abs=0.045
    )  # 3 standard errors; the two fits without their errors cover 0.6
