"""Counts and amounts that do not follow the specified family."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import rdpd
from rdpd._families.overdispersion import BetaBinomial

TRIAL_COUNT = 500


def draw_overdispersed_counts(mean, rng):
    return rng.poisson(mean * rng.gamma(2, 0.5, len(mean)))


def draw_zero_inflated_counts(mean, rng):
    return rng.poisson(mean / 0.7) * (rng.random(len(mean)) < 0.7)


def draw_beta_binomial_counts(mean, rng):
    return rng.binomial(TRIAL_COUNT, rng.beta(20 * mean / TRIAL_COUNT, 20 * (1 - mean / TRIAL_COUNT)))


def draw_lognormal_amounts(mean, rng):
    return mean * rng.lognormal(-0.32, 0.8, len(mean))


CASES = {
    "poisson, overdispersed": ("poisson", draw_overdispersed_counts),
    "poisson, zero-inflated": ("poisson", draw_zero_inflated_counts),
    "nbinom, zero-inflated": ("nbinom", draw_zero_inflated_counts),
    "binom, overdispersed": ("binom", draw_beta_binomial_counts),
    "gamma, log-normal": ("gamma", draw_lognormal_amounts),
    "expon, log-normal": ("expon", lambda mean, rng: mean * rng.lognormal(-0.02, 0.2, len(mean))),
}
parametrize_cases = pytest.mark.parametrize("case", CASES)


def simulate_case(case, row_count, rng):
    family, draw_response = CASES[case]
    x = rng.uniform(-2, 2, row_count)
    if family == "binom":
        return (
            x,
            draw_response(TRIAL_COUNT * special.expit(0.4 * x - 1), rng),
            {"family": family, "trials": TRIAL_COUNT},
            [-1, 0.4],
        )
    return x, draw_response(np.exp(4 + 0.4 * x), rng), {"family": family}, [4, 0.4]


@parametrize_cases
def test_intervals_cover_with_outliers(case, rng):
    replication_count = 150
    coverage_counts = np.zeros(2)
    for _ in range(replication_count):
        x, y, options, true_coefficients = simulate_case(case, 400, rng)
        y[:20] = TRIAL_COUNT if "trials" in options else 100_000
        lower, upper = rdpd.Regression(x, y, **options).fit().interval()[:2].T
        coverage_counts += (lower < true_coefficients) & (true_coefficients < upper)
    assert (coverage_counts / replication_count > 0.95 - 3.5 * np.sqrt(0.95 * 0.05 / replication_count)).all()


@parametrize_cases
def test_totals_and_prediction_intervals_match_new_rows(case, rng):
    x, y, options, _ = simulate_case(case, 6000, rng)
    posterior = rdpd.Regression(x[:3000], y[:3000], **options).sample(rng=0)
    assert "quasi-likelihood" in repr(posterior)
    assert posterior.alpha == 0.5
    assert posterior.predict().sum() == pytest.approx(y[:3000].sum(), rel=0.015)
    lower, upper = posterior.predict_interval(x[3000:], 0.8).T
    tolerance = 3.5 * np.sqrt(2 * 0.1 * 0.9 / 3000)
    assert np.mean(y[3000:] < lower) < 0.1 + tolerance
    assert np.mean(y[3000:] > upper) == pytest.approx(0.1, abs=tolerance)


def test_fit_equals_quasi_poisson_regression(rng):
    x = rng.uniform(-2, 2, 2000)
    y = rng.poisson(np.exp(3 + 0.4 * x) * rng.uniform(0.3, 1.7, 2000))
    expected = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit(cov_type="HC0")
    for family in "nbinom", "poisson":
        fit = rdpd.Regression(x, y, family).fit()
        assert_allclose(fit.params[:2], expected.params, rtol=1e-5)
        assert_allclose(fit.se[:2], expected.bse, rtol=0.02)
    assert fit.names == ["Intercept", "x0"]
    assert fit.dispersion == pytest.approx(expected.pearson_chi2 / expected.df_resid, rel=1e-5)
    assert f"dispersion: {fit.dispersion:.3g}" in repr(fit)


@pytest.mark.parametrize("family", ["poisson", "nbinom", "geom", "gamma"])
def test_iid_mean_equals_inlier_mean(family, rng):
    y = rng.poisson(20 * rng.uniform(0.3, 1.7, 1000)) + 1
    fit = rdpd.IID(np.r_[y, np.full(50, 9999)], family).fit()
    assert fit.predict()[0] == pytest.approx(y.mean(), abs=0.2 * stats.sem(y))
    assert fit.outliers()[1000:].all()
    assert fit.outliers()[:1000].sum() <= 3


def test_nonlinear_mean_is_recovered_from_overdispersed_counts(rng):
    x = rng.uniform(0.2, 10, 2000)
    y = draw_overdispersed_counts(200 * x / (2 + x), rng)
    fit = rdpd.Nonlinear(x, y, lambda x, v_max, k_m: v_max * x / (k_m + x), {"v_max": 100, "k_m": 1}, "poisson").fit()
    assert (np.abs(fit.params - [200, 2]) < 3 * fit.se).all()
    assert fit.outliers().mean() < 0.005


@pytest.mark.parametrize(("trials", "a", "b"), [(1, 2, 3), (7, 0.3, 0.5), (40, 2, 30), (3000, 8, 5), (20, 3e4, 1e5)])
def test_beta_binomial_tails_equal_scipy(trials, a, b):
    y = np.unique(np.linspace(-1, trials, 25).round())
    actual = BetaBinomial(trials, a, b)
    expected = stats.betabinom(trials, a, b)
    assert_allclose(actual.cdf(y), expected.cdf(y), atol=1e-3)
    tail_probabilities = expected.pmf(np.arange(trials + 2))[::-1].cumsum()[::-1][y.astype(int) + 1]
    assert_allclose(actual.sf(y)[tail_probabilities > 1e-7], tail_probabilities[tail_probabilities > 1e-7], rtol=0.03)
    assert actual.std() == pytest.approx(expected.std())


@pytest.mark.parametrize("case", ["poisson, overdispersed", "gamma, log-normal"])
def test_miscoded_covariate_does_not_attenuate_slope(case, rng):
    x, y, options, _ = simulate_case(case, 300, rng)
    expected = rdpd.Regression(x[2:], y[2:], **options).fit()
    x[:2] = 14
    actual = rdpd.Regression(x, y, **options).fit()
    assert (np.abs(actual.params - expected.params) < 0.2 * expected.se).all()
    assert actual.outliers()[:2].all()
    assert actual.predict([0.0], clean=False) == pytest.approx(actual.predict([0.0]), rel=0.15)


def test_zeros_in_one_level_are_treated_as_zero_inflation(rng):
    is_level = np.arange(2000) < 30
    y = rng.poisson(np.where(is_level, 30, 20))
    y[:12] = 0
    assert rdpd.Regression(is_level, y, "poisson").fit().predict([1.0]) == pytest.approx(
        y[:30].mean(), abs=stats.sem(y[:30])
    )


@pytest.mark.parametrize("extreme_count", [10, 50])
def test_binomial_fit_is_symmetric_in_the_outcomes(extreme_count, rng):
    y = np.r_[np.full(extreme_count, 30), rng.binomial(30, 0.3, 200)]
    successes, failures = (rdpd.IID(values, "binom", trials=30).fit() for values in (y, 30 - y))
    assert successes.params == pytest.approx(1 - failures.params)


def test_overdispersed_counts_with_large_mean_are_fitted(rng):
    for _ in range(5):
        y = rng.negative_binomial(20, 20 / (20 + 1e8), 20)
        assert rdpd.IID(y, "poisson").fit().params[0] == pytest.approx(y.mean(), rel=0.05)
