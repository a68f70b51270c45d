"""Tests of covariate outliers and of overdispersed groups of rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rdpd

MODELS = {
    "normal": rdpd.Regression,
    "counts": lambda X, y: rdpd.Regression(X, np.rint(y), "poisson"),
    "gamma": lambda X, y: rdpd.Regression(X, y, "gamma"),
    "quantile": rdpd.QuantileRegression,
    "series": lambda X, y: rdpd.AR(y, X=X),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("value", [99, -999, 1e7])
def test_covariate_outlier_does_not_determine_weak_slope(name, value, rng):
    x = rng.normal(size=200)
    y = rng.normal(8, size=200)
    y[-1] = 8
    reference = MODELS[name](x[:-1], y[:-1]).fit(0.5)
    fit = MODELS[name](np.append(x[:-1], value), y).fit(0.5)
    assert_allclose(fit.se, reference.se, rtol=0.1)
    assert (np.abs(fit.params - reference.params) < 0.2 * reference.se).all()


def test_leverage_point_consistent_with_trend_is_retained(rng):
    x = np.append(rng.normal(size=99), 200)
    fit = rdpd.Regression(x, 2 * x + np.append(rng.normal(size=99), 0)).fit()
    assert fit.weights[-1] > 0.9
    assert fit.se[1] < 0.03


@pytest.mark.parametrize("is_sparse", [False, True])
def test_heavy_tailed_or_sparse_column_is_not_screened(is_sparse, rng):
    x = np.r_[0.01, 0.02, 1, np.zeros(497)] if is_sparse else np.exp(2 * rng.normal(size=500))
    assert x.max() > 40 * np.median(x[x > 0])
    model = rdpd.Regression(x, rng.normal(size=500))
    assert_allclose(model.fit().params, model.fit(safeguards=False).params)


def test_frequent_missing_value_code_warns(rng):
    age = np.where(np.arange(200) < 20, 999, rng.integers(20, 70, 200))
    with pytest.warns(rdpd.DataWarning, match="'age' is 999 in 20 rows"):
        rdpd.Regression({"age": age}, rng.normal(size=200))


@pytest.mark.filterwarnings("ignore::rdpd.RootWarning")  # the group has multiple local optima
@pytest.mark.parametrize("scale_ratio", [1, 5])
def test_interval_for_overdispersed_group_has_nominal_coverage(scale_ratio, rng):
    is_in_group = np.arange(250) < 50
    replication_count = 200
    coverage_counts = np.zeros(2)
    for _ in range(replication_count):
        model = rdpd.Regression(is_in_group, rng.normal(0, np.where(is_in_group, scale_ratio, 1)))
        results = [model.fit(), model.sample(draws=1000, rng=rng)]
        coverage_counts += [np.prod(result.interval()[1]) < 0 for result in results]
    assert (np.abs(coverage_counts / replication_count - 0.95) < 3 * np.sqrt(0.95 * 0.05 / replication_count)).all()
