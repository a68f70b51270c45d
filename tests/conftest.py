import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis.internal.conjecture import providers

# Hypothesis mixes the literals of every imported module into its examples, even with `derandomize`. The examples would
# then depend on which tests a worker ran before.
providers._get_local_constants = providers.Constants


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture(autouse=True)
def expose_simulators_to_subprocesses(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "benchmarks"), prepend=os.pathsep)


@pytest.fixture
def simulate_linear_data(rng):
    """Return a function that draws X and y from a linear model whose first rows are shifted by `outlier_shift`."""

    def simulate_data(row_count=200, outlier_fraction=0.0, outlier_shift=10):
        X = rng.standard_normal((row_count, 2))
        is_outlier = np.arange(row_count) < outlier_fraction * row_count
        return X, 1 + X @ [2, -1] + rng.standard_normal(row_count) + outlier_shift * is_outlier

    return simulate_data
