"""Tests of importance weights and their Pareto shape diagnostic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import rdpd


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.1])
def test_importance_weights_estimate_pareto_shape(shape, rng):
    log_weights = shape * rng.exponential(size=200_000)
    weights, ess, pareto_k = rdpd.importance_weights(log_weights - 1e4, np.zeros_like(log_weights))
    assert_allclose(weights, special.softmax(log_weights), rtol=1e-9)
    assert ess == pytest.approx(1 / (weights @ weights))
    assert pareto_k == pytest.approx(shape, abs=3 * (1 + shape) / np.sqrt(1342))


def test_importance_weights_handle_edge_cases():
    assert_allclose(rdpd.importance_weights([0, -np.inf, 0], [1, 1, 1]).weights, [0.5, 0, 0.5])
    uniform_weights = rdpd.importance_weights(np.ones(1000), np.zeros(1000))
    assert uniform_weights.ess == pytest.approx(1000)
    assert uniform_weights.pareto_k < 0.7
    for log_target, message in ([np.nan, 0], "NaN"), ([-np.inf] * 2, "every draw"), ([0], "one value for each"):
        with pytest.raises(ValueError, match=message):
            rdpd.importance_weights(log_target, [0, 0])
