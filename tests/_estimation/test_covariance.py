"""Standard errors and interval coverage when a coefficient depends on few rows or clusters."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import rdpd

REPLICATION_COUNT = 250
MIN_COVERAGE = 0.95 - 3.5 * np.sqrt(0.95 * 0.05 / REPLICATION_COUNT)


def measure_coverage(build_model, index, expected):
    intervals = [build_model().fit().interval()[index] for _ in range(REPLICATION_COUNT)]
    return np.mean([lower < expected < upper for lower, upper in intervals])


@pytest.mark.parametrize("model_name", ["norm", "poisson", "median"])
@pytest.mark.parametrize(
    ("cluster_sizes", "treated_count"),
    [([20] * 40, 1), ([20] * 40, 3), ([600] + [15] * 30, 15)],
    ids=["one", "three", "large"],
)
@pytest.mark.filterwarnings("ignore::rdpd.RootWarning")
def test_intervals_cover_with_few_treated_or_unequal_clusters(model_name, cluster_sizes, treated_count, rng):
    groups = np.repeat(np.arange(len(cluster_sizes)), cluster_sizes)

    def build_model():
        x = 1.0 * (rng.permutation(len(cluster_sizes)) < treated_count)[groups]
        eta = 0.5 * x + 0.3 * rng.normal(size=len(cluster_sizes))[groups]
        if model_name == "poisson":
            return rdpd.Regression(x, rng.poisson(3 * np.exp(eta)), "poisson", groups=groups)
        model_class = rdpd.QuantileRegression if model_name == "median" else rdpd.Regression
        return model_class(x, eta + 0.6 * rng.normal(size=len(x)), groups=groups)

    assert measure_coverage(build_model, 1, 0.5) > MIN_COVERAGE


def test_many_equal_clusters_match_statsmodels_cluster_covariance(rng):
    groups = np.arange(8000) // 8
    x = rng.normal(size=1000)[groups] + rng.normal(size=8000)
    y = x + rng.normal(size=1000)[groups] + rng.normal(size=8000)
    expected = sm.OLS(y, sm.add_constant(x)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(rdpd.Regression(x, y, groups=groups).fit(0).se[:2], expected.bse, rtol=0.015)


@pytest.mark.parametrize("level_row_count", [1, 2, 3])
@pytest.mark.filterwarnings("ignore::rdpd.RootWarning")
def test_interval_covers_effect_of_rare_level(level_row_count, rng):
    is_level = np.arange(200) < level_row_count

    def build_model():
        x = rng.normal(size=200)
        return rdpd.Regression(np.c_[x, is_level], x + 2 * is_level + rng.normal(size=200))

    assert measure_coverage(build_model, 2, 2) > MIN_COVERAGE


def test_standard_error_of_single_row_level_equals_residual_scale(rng):
    model = rdpd.Regression(np.arange(2000) == 0, 3 * rng.normal(size=2000))
    assert_allclose([model.fit().se[1], model.sample(rng=0).std()[1]], 3, rtol=0.2)


def test_unscreened_standard_errors_are_robust_to_outlying_clusters(rng):
    X = rng.standard_normal((400, 2))
    groups = np.arange(400) // 5
    y = X[:, 0] + 0.6 * rng.standard_normal(80)[groups] + 0.8 * rng.standard_normal(400)
    clean = rdpd.Regression(X[40:], y[40:], groups=groups[40:]).fit(safeguards=False)
    y[:40] += 12
    contaminated = rdpd.Regression(X, y, groups=groups).fit(safeguards=False)
    assert_allclose(contaminated.se[:3], clean.se[:3], rtol=0.15)
