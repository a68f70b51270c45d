"""Tests of Wald tests for linear hypotheses."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import rdpd


def test_wald_test_matches_statsmodels(simulate_linear_data):
    X, y = simulate_linear_data(5000)
    frame = pd.DataFrame(X, columns=["a", "b c"])
    fit = rdpd.Regression(frame, y).fit(0)
    ols_fit = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC1")
    expected = ols_fit.wald_test("x1 = 2, x2 = -1", scalar=True)
    for result in [
        fit.wald_test({"a": 2, "b c": -1}),
        fit.wald_test("a = 2, a + `b c` = 1"),
        fit.wald_test(["a", "b c"], [2, -1]),
        fit.model.sample(0, draws=100).wald_test(np.eye(4)[1:3], [2, -1]),
    ]:
        assert result == pytest.approx((expected.statistic, expected.pvalue, 2), rel=0.02)
    small_sample_fit = rdpd.Regression(*simulate_linear_data(20)).fit()
    assert small_sample_fit.wald_test("x0", small_sample_fit.interval(0.9)[1, 0]).pvalue == pytest.approx(0.1)
    for hypothesis, message in [("a, 2 * a", "dependent"), ("z = 1", "Unknown parameter"), ("a * a", "linear")]:
        with pytest.raises(ValueError, match=message):
            fit.wald_test(hypothesis)
