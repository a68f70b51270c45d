"""Degenerate and ordinary inputs to the quantile, smooth and mixture models, and to projections."""

import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulators import MODELS

from rdpd import DataWarning, Mixture, QuantileRegression, RdpdWarning, SmoothRegression
from rdpd.misspec import project

X_SMALL = np.arange(30.0)
NOISE = np.sin(7 * X_SMALL)


def compute_line(X, a, b):
    return a + b * np.reshape(X, (len(X), -1))[:, 0]


ADDITIVE_MODELS = {
    "quantile": QuantileRegression,
    "smooth quantile": partial(QuantileRegression, smooth=True),
    "smooth": SmoothRegression,
}
REGRESSION_MODELS = ADDITIVE_MODELS | {
    "multi-quantile": partial(QuantileRegression, quantile=[0.5, 0.3]),
    "function": partial(QuantileRegression.from_function, function=compute_line, start={"a": 1, "b": 1}),
}
ALL_MODELS = REGRESSION_MODELS | {"mixture": lambda X, y, **options: Mixture(y, **options)}


def parametrize_models(models):
    return pytest.mark.parametrize("build_model", models.values(), ids=models)


@parametrize_models(REGRESSION_MODELS)
def test_exact_line_with_one_outlier_warns_and_flags_it(build_model):
    with pytest.warns(DataWarning, match="The fit is exact"):
        estimate = build_model(X_SMALL[:12], np.where(X_SMALL[:12] == 5, 60, 4 - X_SMALL[:12] / 2)).fit(0.5)
    assert_allclose(estimate.params[:2], [4, -0.5], atol=1e-6)
    assert np.flatnonzero(estimate.outliers()).tolist() == [5]


@parametrize_models(REGRESSION_MODELS)
def test_constant_response_warns_and_is_predicted(build_model):
    with pytest.warns(DataWarning, match="30 of 30 rows are ties, all equal to 3"):
        estimate = build_model(X_SMALL, np.full(30, 3.0)).fit()
    assert_allclose(estimate.predict(), 3)


@parametrize_models(ADDITIVE_MODELS)
def test_aliased_columns_warn_and_have_wide_posteriors(build_model):
    with pytest.warns(DataWarning, match="'Intercept', 'x0', 'x1', 'x2' are linearly dependent"):
        model = build_model(np.c_[np.eye(3)[np.arange(30) % 3], X_SMALL], 1 + X_SMALL % 3 + NOISE / 10)
    posterior = model.sample(rng=0)
    assert_allclose(posterior.predict(), 1 + X_SMALL % 3, atol=0.1)
    assert (posterior.std()[:4] > 1).all()


@parametrize_models(REGRESSION_MODELS)
def test_slope_is_accurate_with_a_large_origin_and_small_units(build_model):
    slope = build_model(4e11 + 1000 * X_SMALL, 1e-9 * (7 + 3 * X_SMALL + NOISE)).fit().params[1]
    assert slope == pytest.approx(3e-12, rel=0.02, abs=0)


@parametrize_models(ALL_MODELS)
def test_pandas_containers_and_missing_values_are_supported(build_model):
    index = np.arange(30) + 100
    y = np.rint(1 + 2 * X_SMALL + 5 * NOISE)
    X = pd.DataFrame({"x": pd.array(X_SMALL, "Int64")}, index)
    series = pd.Series(y, index, "Float64", "dose")
    assert_array_equal(build_model(X, series).fit().params, build_model(X_SMALL[:, None], y).fit().params)
    series[104] = pd.NA
    with pytest.raises(ValueError, match=r"'dose'.*104"):
        build_model(X, series)
    estimate = build_model(X, series, missing="drop").fit()
    assert (estimate.model.dropped, estimate.outliers().index.tolist()) == (1, np.delete(index, 4).tolist())


@parametrize_models(REGRESSION_MODELS)
@pytest.mark.parametrize("extreme_index", [0, 1], ids=["in X", "in y"])
def test_one_value_of_1e300_is_flagged_without_changing_the_band(build_model, extreme_index, rng):
    x = 3 * rng.random(200)
    grid = np.linspace(0.2, 2.8, 5)
    data = np.array([x, 2 + x + 0.3 * rng.standard_normal(200)])
    clean_estimate = build_model(*data[:, 1:]).fit(0.5)
    data[extreme_index, 0] = 1e300
    estimate = build_model(*data).fit(0.5)
    assert_allclose(estimate.band(grid), clean_estimate.band(grid), rtol=0.02)
    assert estimate.outliers()[0]


@parametrize_models(ADDITIVE_MODELS)
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_values_that_span_double_precision_give_a_result_or_a_value_error(build_model, alpha, rng):
    result_count = 0
    for row_count in np.tile(np.arange(1, 17), 6):
        candidates = [
            rng.integers(0, 4, (3, row_count)),
            *(10 ** rng.uniform(*r, (3, row_count)) for r in [(-320, 300), (14, 17)]),
        ]
        values = np.choose(rng.choice(3, (3, row_count), p=rng.dirichlet([0.5] * 3)), candidates)
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                limits = build_model(values[: 1 + row_count % 2].T, values[2]).fit(alpha).interval()
            except ValueError as error:
                assert type(error) is ValueError  # noqa: PT017
                assert str(error).endswith(".")  # noqa: PT017
                continue
        assert all(issubclass(warning.category, RdpdWarning) for warning in caught)
        assert caught or not np.isnan(limits).any()
        result_count += 1
    assert result_count >= 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: SmoothRegression(np.outer(X_SMALL, np.ones(50)), NOISE, knots=300),
            "limited to 2,000 columns.*fewer knots",
        ),
        (lambda: QuantileRegression(X_SMALL, NOISE, np.linspace(0.3, 0.7, 1000)).sample(draws=10**6), "times 3,000"),
        (lambda: Mixture(10 * np.arange(500), scale=1).sample(draws=10**6), "draws times components"),
        (
            lambda: SmoothRegression.from_formula("y ~ s(t)", pd.DataFrame({"y": NOISE, "t": ["1,5", "n/a"] * 15})),
            "'1,5'",
        ),
        (lambda: project([1, 2.5, 3, 4], "poisson", alpha=0.5), r"whole number.*2\.5"),
        (lambda: project(np.append(NOISE, 1e300), "mixture", alpha=0.5), r"truth holds 1e\+300"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_projection_warns_of_the_ties_that_collapse_its_scale():
    with pytest.warns(DataWarning, match="9 are ties, all equal to 3"):
        assert project([3] * 9 + [2, 4, 5, 1, 8], "norm", alpha=0.5).params[0] == pytest.approx(3)


def test_unsupported_multi_quantile_method_names_the_single_quantile_result():
    with pytest.raises(TypeError, match=r"result\[0.5\]"):
        QuantileRegression(X_SMALL, NOISE, [0.3, 0.5]).sample(rng=0).mcse()


@pytest.mark.parametrize("name", [name for name in MODELS if "quantile" in name or "smooth" in name])
def test_ordinary_data_give_no_warning(name, rng):
    for row_count in 40, 40, 100, 100, 400:
        model = MODELS[name].simulate(2, row_count, rng, False).build_model()
        for alpha in 0, 0.5:
            assert np.isfinite(model.sample(alpha, draws=400, rng=rng).interval()).all()


def sample_draws(name):
    return ALL_MODELS[name](X_SMALL, 1 + X_SMALL / 10 + NOISE).sample(draws=100, rng=0).draws


@pytest.mark.parametrize("name", ALL_MODELS)
def test_calls_from_threads_agree(name):
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(sample_draws, [name] * 2)), [sample_draws(name)] * 2)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_calls_after_fork_agree():
    expected = [sample_draws(name) for name in ALL_MODELS]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: [assert_array_equal(sample_draws(name), draws) for name, draws in zip(ALL_MODELS, expected)],
        daemon=True,
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0
