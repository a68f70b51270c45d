"""Errors for invalid arguments."""

import numpy as np
import pytest
from scipy import stats

from rdpd.misspec import concentration, project

UNIT_SCALE = {"scale": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: project(stats.gamma, "norm"), "frozen"),
        (lambda: project(stats.norm()), "needs a family"),
        (lambda: project(stats.norm(), "nrom"), "Did you mean 'norm'"),
        (lambda: project(stats.norm(), "poisson"), "continuous, but the poisson family is discrete"),
        (lambda: project(stats.norm(), "gamma"), "infinitely far"),
        (lambda: project([1, -1, 2], "gamma"), "positive"),
        (lambda: project([1, np.nan], "norm"), "Missing values in truth, in rows 1"),
        (lambda: project(stats.norm(), "norm", bounds=(0, 1)), "dict"),
        (lambda: project(stats.norm(), "norm", bounds={"loc": (1, 0)}), "lower < upper"),
        (lambda: project(stats.norm(), candidates=[]), "one or more"),
        (lambda: project(stats.cauchy(), "mixture"), "limited to 1,000 components"),
        (lambda: project(stats.norm(), "norm", UNIT_SCALE).affinity(stats.norm(), 2), "power"),
        (lambda: project(stats.norm(), "norm", UNIT_SCALE).bound((1, None)), "both sides"),
        (lambda: concentration(project(stats.norm(), "norm", UNIT_SCALE), 0.5, [10]), "two or more"),
        (lambda: concentration(lambda n, rng: rng.random(n), 0.5, [10, 20]), "must return a model"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
