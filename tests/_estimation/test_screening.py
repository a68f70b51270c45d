"""Screening, whose inlier weights determine the outlier flags, the summary and the refit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from simulators import MODELS
from simulators.problems import build_problem

import rdpd
from rdpd._estimation.optimization import find_optimum
from rdpd._utils.execution import execution_context

SCREENED_MODELS = [name for name in MODELS if name.startswith(("iid", "regression", "nonlinear"))]


@pytest.mark.parametrize("name", SCREENED_MODELS)
def test_rejected_rows_are_flagged_and_counted(name, rng):
    fit = MODELS[name].simulate(2, 400, rng, True).build_model().fit()
    is_flagged = fit.outliers()
    assert is_flagged[fit.weights == 0].all()
    assert fit.outliers(rate=1e-300)[fit.weights == 0].all()
    assert f"Flagged as outliers: {is_flagged.sum()} of 400 rows" in repr(fit)


@pytest.mark.parametrize("name", SCREENED_MODELS)
def test_default_equals_published_estimate_on_clean_data(name):
    """A clean sample has a row in the taper, or fails the test of its family, with probability about 0.05."""
    equal_count = 0
    for seed in range(8):
        model = MODELS[name].simulate(2, 200, np.random.default_rng(seed), False).build_model()
        fit = model.fit()
        problem = fit.fitted.state.problem
        with execution_context():
            unscreened = find_optimum(build_problem(model, fit.alpha, True))
        equal_count += np.abs(problem.coordinates.to_user(unscreened.point) - fit.params).max() < 1e-2 * fit.se.min()
    assert equal_count >= 6


@pytest.mark.parametrize("family", ["norm", "laplace", "logistic", "gumbel_r", "expon", "gamma", "weibull_min"])
def test_remote_outliers_leave_scale_and_shape_unbiased(family, rng):
    shape_parameters = [2.0] if family in ("gamma", "weibull_min") else []
    y = getattr(stats, family)(*shape_parameters).rvs(20_000, random_state=rng)
    clean = rdpd.IID(y, family).fit()
    contaminated = rdpd.IID(np.r_[y, 1e4 + y[:3000]], family).fit()
    assert (np.abs(contaminated.params - clean.params) < 0.15 * clean.se).all()
    assert_allclose(contaminated.se, clean.se, rtol=0.02)


def test_group_of_outliers_in_heavy_tail_is_rejected(rng):
    y = rng.standard_cauchy(5000)
    fit = rdpd.IID(np.r_[y, 1000 + y[:600]], "cauchy").fit()
    assert fit.outliers()[5000:].mean() > 0.99
    assert abs(fit.params[1] - 1) < 3 * fit.se[1]


def test_summary_reports_outlier_fraction_of_total():
    y = np.r_[np.tile([9, 10, 11, 10], 25), 1000]
    for result in rdpd.IID(y, "poisson").fit(), rdpd.QuantileRegression(np.cos(np.arange(101)), y).fit(0.5):
        assert "Flagged as outliers: 1 of 101 rows, with 50.0% of the total of y" in repr(result)


@pytest.mark.parametrize(
    ("column_count", "outlier_fraction", "correlation"), [(10, 0.2, 0), (25, 0.1, 0.6), (50, 0.2, 0), (50, 0.2, 0.95)]
)
@pytest.mark.filterwarnings("ignore::rdpd.RootWarning")
def test_leverage_cluster_with_typical_response_is_rejected(column_count, outlier_fraction, correlation, rng):
    row_count = 10 * column_count
    is_outlier = np.arange(row_count) < outlier_fraction * row_count
    cholesky_factor = np.linalg.cholesky(correlation + (1 - correlation) * np.eye(column_count))
    failure_count = 0
    for _ in range(10):
        shift, signal = stats.ortho_group.rvs(column_count, random_state=rng)[:2]
        Z = rng.normal(size=(row_count, column_count)) + 10 * is_outlier[:, None] * shift
        y = Z @ (8 * signal - 1.5 * shift) + 15 * is_outlier + rng.normal(size=row_count)
        is_flagged = rdpd.Regression(Z @ cholesky_factor.T, y).fit().outliers()
        failure_count += not (is_flagged[is_outlier].all() and is_flagged[~is_outlier].mean() < 0.03)
    assert failure_count <= 1


@pytest.mark.parametrize(("row_count", "variable_count"), [(60, 6), (100, 10), (200, 20)])
def test_multivariate_normal_does_not_collapse(row_count, variable_count, rng):
    y = rng.normal(size=(row_count, variable_count))
    y[: row_count // 10] += 4
    fit = rdpd.IID(y, "mvn").fit()
    assert fit.alpha < 0.3
    assert_array_equal(np.flatnonzero(fit.outliers(1e-4)), np.arange(row_count // 10))
    variances = fit.params[variable_count : 2 * variable_count]
    assert variances.mean() == pytest.approx(y[row_count // 10 :].var(0).mean(), rel=0.12)


def simulate_labels(X, slope, rng):
    return rng.random(len(X)) < special.expit(slope * X.sum(1))


def test_correct_labels_at_extreme_covariates_are_retained(rng):
    X = rng.normal(size=(3000, 2))
    X[:400, 0] += 9
    model = rdpd.Regression(X, rng.random(3000) < special.expit(0.4 * X[:, 0] - 3.5), "bernoulli")
    fit = model.fit()
    assert (fit.weights > 0).all()
    assert_allclose(fit.params, model.fit(safeguards=False).params, atol=1e-4)


@pytest.mark.parametrize("family", ["bernoulli", "probit", "multinomial"])
@pytest.mark.parametrize(("row_count", "outlier_count"), [(300, 12), (300, 45), (20_000, 1000)])
def test_mislabeled_group_is_rejected_in_any_row_order(family, row_count, outlier_count, rng):
    X = rng.normal(size=(row_count, 2))
    y = simulate_labels(X, 0.7, rng).astype(int)
    increments = simulate_labels(X, 0.7, rng)
    if family == "multinomial":
        y += increments
    clean = rdpd.Regression(X[outlier_count:], y[outlier_count:], family).fit()
    X[:outlier_count] += 5
    y[:outlier_count] = 0
    fit = rdpd.Regression(X, y, family).fit()
    assert fit.outliers()[:outlier_count].mean() > 0.95
    assert (np.abs(fit.params - clean.params) < 0.7 * clean.se).all()
    order = rng.permutation(row_count)
    permuted = rdpd.Regression(X[order], y[order], family).fit()
    assert (np.abs(permuted.params - fit.params) < 0.01 * fit.se).all()


def test_plausible_labels_are_retained_in_small_sample():
    x = np.linspace(-2, 2, 24)
    y = x > 0
    y[6] = True
    fit = rdpd.Regression(x, y, "bernoulli").fit()
    assert not fit.outliers().any()
    assert_allclose(fit.params, fit.model.fit(0).params, rtol=1e-4)


@pytest.mark.parametrize("value", [10, 30, 999])
def test_one_miscoded_row_does_not_attenuate_slope_in_small_sample(value, rng):
    x = rng.normal(size=70)
    y = simulate_labels(x[:, None], 1.5, rng)
    expected = rdpd.Regression(x, y, "bernoulli").fit()
    actual = rdpd.Regression(np.r_[x, value], np.r_[y, False], "bernoulli").fit()
    assert_allclose(actual.params, expected.params, rtol=1e-3)
    assert actual.outliers()[-1]


def test_scale_is_unbiased_with_many_small_levels(rng):
    levels = np.arange(300) // 6
    y = 3 * rng.normal(size=50)[levels] + rng.normal(size=300)
    y[:60:6] += 15
    posterior = rdpd.Regression(np.eye(50)[levels, 1:], y).sample(rng=0)
    assert posterior.outliers()[:60:6].all()
    assert posterior.outliers().sum() <= 13
    assert posterior.mean("scale") == pytest.approx(1, abs=3 / np.sqrt(2 * 240))


@pytest.mark.filterwarnings("ignore::rdpd.RdpdWarning")
def test_label_screening_accepts_a_numerically_indefinite_information_matrix():
    X = np.full((30, 2), 5.13)
    X[:15, 0] = [1.02, 0.412, 0, 2.82e16, -0.732, 2.67, 0, 2, 2, 0, 5.13, 4.78, -0.743, 0.362, 7.06e16]
    X[:15, 1] = [0, -0.458, 5.13, 0.738, 0.641, -6.09e16, 0.094, 0, 0.122, 0.447, 3.83e256, 1, 2, -1.15e16, 2]
    X[[15, 18, 20, 23, 26], 0] = [5.95, 6.3, -0.316, 0.412, -0.665]
    X[[16, 18, 21, 24, 26, 28, 29], 1] = [6.3, 1.04, 4.87, -0.732, 5.64, -0.743, 0]
    y = [int(digit) for digit in "000000001110110010111101101011"]
    assert np.isfinite(rdpd.Regression(X, y, "bernoulli", link="probit").fit(2).params).all()
