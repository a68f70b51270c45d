"""Tests of outlier detection and row influence."""

import numpy as np
import pytest
from simulators import simulate_example

import rdpd


@pytest.mark.parametrize(("name", "row_count"), [("norm", 30), ("poisson", 30), ("binom", 100), ("gamma", 100)])
def test_outlier_false_positive_rate_is_nominal(name, row_count, rng):
    outlier_masks = [
        simulate_example(name, 2, row_count, rng).build_model().fit().outliers(0.02) for _ in range(4000 // row_count)
    ]
    assert 0.003 < np.mean(outlier_masks) < 0.02 + 3.5 * np.sqrt(0.02 / 4000)
    assert simulate_example(name, 2, 200, rng, contaminated=True).build_model().fit().outliers()[:20].mean() > 0.9


@pytest.mark.parametrize("name", ["norm", "poisson", "gamma"])
def test_influence_matches_row_deletion(name, rng):
    data = simulate_example(name, 2, 400, rng)
    fit = data.build_model().fit()
    leave_one_out_params = [
        rdpd.Regression(np.delete(data.X, index, 0), np.delete(data.y, index), name).fit().params for index in range(12)
    ]
    expected = (fit.params - leave_one_out_params) / fit.se
    assert np.abs(fit.influence()[:12] / fit.se - expected).max() < 0.1 * np.abs(expected).max()
