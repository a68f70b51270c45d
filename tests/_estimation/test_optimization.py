"""Warnings about the optimum."""

import numpy as np
import pytest

import rdpd


def test_displacement_warning_names_parameters_and_alpha(rng):
    is_outlier = np.arange(1000) < 200
    x = rng.normal(size=1000) + 4 * is_outlier
    y = rng.normal(size=1000) + 6 * is_outlier
    parameters = r"\(Intercept=\S+, x0=\S+, scale=\S+\)"
    with pytest.warns(rdpd.RootWarning, match=rf"{parameters}.*{parameters}.*alpha=0\.25"):
        rdpd.Regression(x, y).fit(0.25)
