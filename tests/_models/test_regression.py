"""Tests of the default fit and posterior of the normal linear model."""

import warnings

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import rdpd


def create_stars_model():
    data = rdpd.datasets.stars()
    return rdpd.Regression(data[["log_temperature"]], data["log_light"])


def test_newcomb_fit_matches_published_estimates():
    fit = rdpd.IID(rdpd.datasets.newcomb()).fit(alpha=0.5)
    assert fit.names == ["loc", "scale"]
    unguarded_fit = fit.model.fit(alpha=0.5, safeguards=False)
    assert_allclose(unguarded_fit.params, [27.5223, 4.9001], atol=5e-5)
    assert_allclose(fit.params, rdpd.IID(np.sort(rdpd.datasets.newcomb())[2:]).fit(safeguards=False).params, rtol=1e-6)
    assert sorted(rdpd.datasets.newcomb()[fit.outliers()]) == [-44, -2]


def test_stars_fit_matches_reference_and_flags_outliers():
    fit = create_stars_model().fit(alpha=0.5)
    posterior = create_stars_model().sample(rng=0)
    assert_allclose(create_stars_model().fit(safeguards=False).params, [-8.0281, 2.9430, 0.3932], atol=5e-5)
    for result in fit, posterior:
        assert result.outliers()[[10, 19, 29, 33]].all()
        assert result.outliers().sum() <= 5
    assert posterior.interval()[1, 0] > 1
    assert create_stars_model().sample(alpha=0, rng=0).mean()[1] < 0


def test_datasets_match_reference_values():
    assert rdpd.datasets.stackloss().mean().round(2).tolist() == [60.43, 21.1, 86.29, 17.52]
    assert_allclose(rdpd.datasets.engel(), sm.datasets.engel.load_pandas().data, rtol=1e-9)


def test_estimate_weights_and_sandwich_match_their_definitions(rng):
    X = rng.normal(size=(20_000, 2))
    design = sm.add_constant(X)
    y = design.sum(1) + np.exp(X[:, 0] / 4) * rng.normal(size=len(X)) + 8 * (rng.random(len(X)) < 0.1)

    def compute_gradients(params):
        z = (y - design @ params[:3]) / params[3]
        weights = np.exp(-0.25 * z * z)
        return np.c_[design * (weights * z)[:, None], weights * (z * z - 1) + 0.5 / 1.5**1.5] * params[3] ** -1.5

    fit = rdpd.Regression(X, y).fit(safeguards=False)
    expected_params = optimize.fsolve(lambda params: compute_gradients(params).mean(0), np.ones(4), xtol=1e-12)
    assert_allclose(fit.params, expected_params, rtol=1e-7)
    assert_allclose(fit.weights, np.exp(-0.25 * ((y - fit.predict()) / fit.params[3]) ** 2), atol=1e-12)
    inverse_hessian = np.linalg.inv(optimize.approx_fprime(fit.params, lambda params: compute_gradients(params).sum(0)))
    expected = inverse_hessian @ compute_gradients(fit.params).T @ compute_gradients(fit.params) @ inverse_hessian.T
    assert_allclose(fit.cov, expected, atol=0.005 * expected.max())


ERROR_GENERATORS = {
    "clean": lambda x, rng: rng.normal(size=len(x)),
    "outliers": lambda x, rng: rng.normal(size=len(x)) + 8 * (np.arange(len(x)) < len(x) // 10),
    "t3": lambda x, rng: rng.standard_t(3, len(x)),
    "heteroscedastic": lambda x, rng: np.exp(x / 2) * rng.normal(size=len(x)),
}


@pytest.mark.parametrize("row_count", [20, 200])
@pytest.mark.parametrize("error_type", ERROR_GENERATORS)
def test_default_intervals_have_nominal_coverage(row_count, error_type, rng):
    covered_count = 0
    replication_count = 400
    for _ in range(replication_count):
        X = rng.normal(size=(row_count, 2))
        y = 1 + X.sum(1) + ERROR_GENERATORS[error_type](X[:, 0], rng)
        with warnings.catch_warnings(action="ignore", category=rdpd.RootWarning):
            posterior = rdpd.Regression(X, y).sample(draws=1000, rng=rng)
        lower, upper = posterior.interval()[1]
        covered_count += lower < 1 < upper
    min_coverage = 0.90 if (error_type, row_count) == ("heteroscedastic", 20) else 0.92
    standard_error = np.sqrt(0.95 * 0.05 / replication_count)
    assert min_coverage - standard_error < covered_count / replication_count < 0.98 + standard_error


@pytest.mark.parametrize("factor", [1e-6, 1e6, 1e-150, 1e150])
@pytest.mark.parametrize("row_count", [30, 3000])
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_draws_are_affine_equivariant(factor, row_count, alpha, rng):
    X = rng.normal(size=(row_count, 2))
    y = 1 + X.sum(1) + ERROR_GENERATORS["outliers"](X, rng)
    expected = rdpd.Regression(X, y).sample(alpha, rng=0).draws
    draws = rdpd.Regression(X, factor * (y + 1e4)).sample(alpha, rng=0).draws
    assert_allclose(draws / factor - [1e4, 0, 0, 0], expected, atol=1e-5)
    draws = rdpd.Regression((X + [1e4, 0]) * [factor, 1], y).sample(alpha, rng=0).draws * [1, factor, 1, 1]
    draws[..., 0] += 1e4 * draws[..., 1]
    assert_allclose(draws, expected, atol=1e-5)


@pytest.mark.parametrize(("x_shift", "y_shift"), [(3, 8), (10, 50), (1000, 3000)])
@pytest.mark.filterwarnings("ignore::rdpd.RootWarning")
def test_fit_resists_25_percent_bad_leverage_points(x_shift, y_shift, rng):
    true_coefficients = np.array([1, 0, 1, -1, 2, 0.5])
    errors = []
    for _ in range(100):
        X = rng.normal(size=(200, 5))
        y = sm.add_constant(X) @ true_coefficients + rng.normal(size=200)
        X[:50, 0] += x_shift
        y[:50] += y_shift
        model = rdpd.Regression(X, y)
        inlier_estimate = np.linalg.lstsq(sm.add_constant(X[50:]), y[50:])[0]
        estimates = [inlier_estimate, model.fit().params[:6], model.sample(draws=1000, rng=rng).mean()[:6]]
        errors.append(estimates - true_coefficients)
    rmse = np.sqrt(np.mean(np.square(errors), axis=(0, 2)))
    assert (rmse[1:] < 1.25 * rmse[0]).all()


def test_fit_resists_leverage_points_in_high_dimension(rng):
    X = rng.normal(size=(2000, 30))
    y = X.sum(1) + rng.normal(size=2000)
    X[:400, :3] += 6
    y[:400] -= 30
    with warnings.catch_warnings(action="ignore", category=rdpd.RootWarning):
        assert_allclose(rdpd.Regression(X, y).fit().params[1:], 1, atol=0.15)


def test_alternative_optimum_warns():
    with pytest.warns(rdpd.RootWarning, match=r"two roots.*2\.47.*-0\.425"):
        assert create_stars_model().fit(alpha=0.25).params[1] > 2


def test_optimum_displaced_by_outliers_warns(rng):
    x = rng.normal(size=1000) + 4 * (np.arange(1000) < 200)
    y = rng.normal(size=1000) + 6 * (np.arange(1000) < 200)
    with pytest.warns(rdpd.RootWarning, match="no root near the robust start"):
        assert rdpd.Regression(x, y).fit(0.25).params[1] > 0.8


def test_specified_priors_give_closed_form_posteriors(rng):
    x = rng.normal(size=5000)
    model = rdpd.Regression(x, 2 * x + rng.normal(size=5000))
    fit = model.fit()
    prior_mean = fit.params[1] + 3 * fit.se[1]
    sd = fit.se[1]
    posterior = model.sample(prior={"x0": stats.norm(prior_mean, sd)}, draws=20_000, rng=0)
    assert posterior.mean()[1] == pytest.approx((prior_mean + fit.params[1]) / 2, abs=0.03 * sd)
    assert posterior.std()[1] == pytest.approx(sd / np.sqrt(2), rel=0.03)
    for method in "importance", "mcmc", "quadrature":
        prior = {"x0": stats.uniform(fit.params[1], 1)}
        truncated_posterior = model.sample(prior=prior, method=method, draws=2000, rng=0)
        assert truncated_posterior["x0"].min() >= fit.params[1]
        assert truncated_posterior.mean()[1] == pytest.approx(fit.params[1] + sd * np.sqrt(2 / np.pi), abs=0.1 * sd)


def test_prior_outside_truncation_region_warns():
    with pytest.warns(rdpd.CalibrationWarning, match="prior conflicts"):
        rdpd.IID(rdpd.datasets.newcomb()).sample(prior={"loc": stats.norm(100, 0.1)}, rng=0)


def test_groups_give_cluster_robust_standard_errors(rng):
    groups = np.repeat(np.arange(400), 10)
    x = rng.normal(size=400)[groups] + rng.normal(size=4000)
    y = x + rng.normal(size=400)[groups] + rng.normal(size=4000)
    expected = sm.OLS(y, sm.add_constant(x)).fit(cov_type="cluster", cov_kwds={"groups": groups}).bse
    model = rdpd.Regression(x, y, groups=[f"site {group}" for group in groups])
    assert_allclose(model.fit(0).se[:2], expected, rtol=0.03)
    assert_allclose(model.sample(0, rng=0).std()[:2], expected, rtol=0.06)


def test_intervals_have_nominal_coverage_with_few_groups(rng):
    groups = np.repeat(np.arange(15), 10)
    covered_count = 0
    for _ in range(300):
        x = rng.normal(size=15)[groups] + rng.normal(size=150)
        y = x + rng.normal(size=15)[groups] + rng.normal(size=150)
        with warnings.catch_warnings(action="ignore", category=rdpd.RootWarning):
            lower, upper = rdpd.Regression(x, y, groups=groups).sample(draws=1000, rng=rng).interval()[1]
        covered_count += lower < 1 < upper
    assert abs(covered_count / 300 - 0.95) < 3 * np.sqrt(0.95 * 0.05 / 300)


def test_scale_predictor_recovers_true_parameters(rng):
    x = rng.normal(size=20_000)
    model = rdpd.Regression(x, 1 + 2 * x + 30 * np.exp(0.7 * x) * rng.normal(size=len(x)), scale_X=x)
    fit = model.fit()
    posterior = model.sample(rng=0)
    assert (np.abs(fit.params - [1, 2, np.log(30), 0.7]) < 3.5 * fit.se).all()
    assert_allclose(posterior.std(), fit.se, rtol=0.06)
    assert 5 < fit.outliers().sum() < 40
    assert_array_equal(fit.predict(x[:3], scale_X=x[:3]), fit.predict()[:3])


def test_summary_and_repr_have_expected_format():
    posterior = create_stars_model().sample(rng=0)
    assert list(posterior.summary().columns) == ["mean", "sd", "2.5%", "97.5%", "ess", "rhat"]
    assert list(posterior.summary().index) == posterior.names == ["Intercept", "log_temperature", "scale"]
    assert posterior.draws.shape == (4, 1000, 3)
    assert_array_equal(posterior["scale"], posterior.draws[..., 2])
    assert "log_temperature     2.943" in repr(create_stars_model().fit(safeguards=False))
    assert "1000000027.52" in repr(rdpd.IID(1e9 + rdpd.datasets.newcomb()).fit(safeguards=False))


@pytest.mark.parametrize(("row_count", "slope"), [(60, 0.3), (200, 1.0)])
def test_scale_predictor_does_not_collapse(row_count, slope, rng):
    errors = []
    coverage_flags = []
    for _ in range(150):
        X = rng.normal(size=(row_count, 2))
        model = rdpd.Regression(X, X.sum(1) + np.exp(slope * X[:, 0]) * rng.normal(size=row_count), scale_X=X[:, 0])
        errors.append([model.fit(alpha).params[-1] - slope for alpha in (0, 0.5)])
        lower, upper = model.sample(draws=400, rng=rng).interval()[1]
        coverage_flags.append(lower < 1 < upper)
    mle_rmse, robust_rmse = np.sqrt(np.mean(np.square(errors), 0))
    assert robust_rmse < 1.7 * mle_rmse  # the ratio exceeds 10 for the unmodified divergence
    assert np.mean(coverage_flags) > 0.95 - 3 * 0.018


@pytest.mark.parametrize("extreme_value", [1e300, -1e300])
def test_extreme_scale_covariate_is_ignored(extreme_value, rng):
    x = rng.normal(size=200)
    y = x + np.exp(0.5 * x) * rng.normal(size=200)
    fit = rdpd.Regression(x, y, scale_X=np.r_[extreme_value, x[1:]]).fit()
    reference = rdpd.Regression(x[1:], y[1:], scale_X=x[1:]).fit()
    np.testing.assert_allclose(fit.interval(), reference.interval(), atol=0.1 * reference.se.min())


def test_aliasing_warning_names_only_aliased_columns(rng):
    trend = np.arange(60)
    independent_column = rng.normal(100, 1, 60)
    with pytest.warns(rdpd.DataWarning, match="aliased: 'x1', 'x2' are"):
        rdpd.Regression(np.c_[independent_column, trend, 2 * trend], rng.normal(size=60))
    with pytest.warns(rdpd.DataWarning, match="aliased: 'Intercept', 'x1', 'x2' are"):
        rdpd.Regression(np.c_[independent_column, trend, 2 * trend + 5], rng.normal(size=60))


def test_mostly_near_zero_column_retains_large_values(rng):
    x = np.where(np.arange(300) % 3, 1e-7, 1) * rng.uniform(1, 5, 300)
    fit = rdpd.Regression(x, 2 * x + rng.normal(size=300)).fit()
    assert fit.se[1] < 0.06
    assert fit.params[1] == pytest.approx(2, abs=0.2)
