"""Tests of the data-driven selection of alpha."""

import numpy as np
import pytest
from simulators import CASES, simulate_example

import rdpd


@pytest.mark.parametrize("rule", ["auto", "hyvarinen"])
def test_selected_alpha_is_invariant_to_units(rule, simulate_linear_data):
    X, y = simulate_linear_data(outlier_fraction=0.1, outlier_shift=7)
    alpha = rdpd.Regression(X, y).fit(rule).alpha
    assert 0.1 <= alpha < 1
    assert rdpd.Regression(X * [1e6, 1e-3] + 50, 1e-9 * y + 1e-6).sample(rule, draws=100).alpha == alpha


@pytest.mark.parametrize("outlier_shift", [0, 4, 10])
def test_auto_alpha_has_near_optimal_squared_error(outlier_shift, rng):
    errors = []
    for _ in range(100):
        model = rdpd.IID(rng.standard_normal(200) + outlier_shift * (np.arange(200) < 20))
        errors.append([model.fit("auto").params, model.fit({0: 0, 4: 0.85, 10: 0.25}[outlier_shift]).params])
    auto_squared_error, optimal_squared_error = ((np.array(errors) - [0, 1]) ** 2).sum((0, 2))
    assert auto_squared_error < 1.35 * optimal_squared_error  # a ratio of 1.25 plus 2 standard errors


@pytest.mark.parametrize(("name", "column_count"), CASES)
def test_every_family_supports_alpha_selection_and_comparison(name, column_count, rng):
    data = simulate_example(name, column_count, 200, rng, contaminated=True)
    model = data.build_model()
    fit = model.fit("auto")
    z_scores = (fit.params - data.truth) / fit.se
    is_checked = ~np.isin(fit.names, ["df", "n"])
    assert np.abs(is_checked * z_scores).max() < 5
    alternative = data._replace(X=rng.permutation(data.X)).build_model() if column_count else fit
    table = rdpd.compare({"true": model, "alternative": alternative})
    assert np.isfinite(table.to_numpy()).all()
    assert not column_count or table.index[0] == "true"


def test_invalid_alpha_rule_is_rejected():
    with pytest.raises(ValueError, match='"auto" or "hyvarinen"'):
        rdpd.IID([1, 2, 4]).fit("best")
    with pytest.raises(ValueError, match="smooth in y"):
        rdpd.IID([1, 2, 4], "poisson").fit("hyvarinen")
