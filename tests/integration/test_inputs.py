"""Tests that irregular input gives the same result as clean input, or a message that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import rdpd

INDICES = np.arange(30)
NOISE = np.sin(7 * INDICES)  # deterministic residuals


def fit_and_sample(model, **options):
    return model.fit(), model.sample(rng=0, **options)


def get_interval_widths(result):
    return np.diff(result.interval())[:, 0]


def test_exact_fit_recovers_coefficients():
    x = np.arange(12.0)
    y = np.where(x == 5, 60, 4 - x / 2)
    with pytest.warns(rdpd.DataWarning, match="exact: 11 of 12"):
        fit, posterior = fit_and_sample(rdpd.Regression(x, y))
    assert_allclose(fit.params[:2], [4, -0.5], atol=1e-8)
    assert_allclose(posterior.mean()[:2], [4, -0.5], atol=1e-8)
    assert_array_equal(fit.outliers(), x == 5)
    assert np.isfinite(posterior.draws).all()


def test_tied_responses_have_positive_interval_width():
    with pytest.warns(rdpd.DataWarning, match="ties, all equal to 3"):
        results = fit_and_sample(rdpd.IID([3] * 9 + [2, 4, 5, 1, 8]))
    for result in results:
        lower, upper = result.interval()[0]
        assert 2 < lower < 2.9
        assert 3.1 < upper < 4


def test_aliased_columns_warn_and_have_wide_intervals():
    X = pd.get_dummies(INDICES % 3, prefix="g").assign(x=NOISE[::-1])
    y = 1000 * (INDICES % 3) + NOISE
    with pytest.warns(rdpd.DataWarning, match="'Intercept', 'g_0', 'g_1', 'g_2' are linearly"):
        model = rdpd.Regression(X, y)
    reference = rdpd.Regression(X.iloc[:, 1:], y).fit()
    for result in fit_and_sample(model):
        assert_allclose(result.predict(), reference.predict(), atol=0.15)
        assert (get_interval_widths(result)[:4] > 2000).all()
        assert get_interval_widths(result)[4] < 2


def test_prior_identifies_aliased_coefficients():
    with pytest.warns(rdpd.DataWarning):
        model = rdpd.Regression(np.c_[NOISE, NOISE], 4 * NOISE + 0.1 * np.cos(INDICES), intercept=False)
    posterior = model.sample(prior={"coef": stats.norm(0, 10)}, rng=0)
    assert_allclose(posterior.std()[:2], 10 / np.sqrt(2), rtol=0.06)


def test_single_row_level_has_wide_interval():
    data = pd.DataFrame({"g": ["a"] * 15 + ["b"] * 14 + ["c"], "x": INDICES, "y": 1 + 2 * INDICES + NOISE})
    for result in fit_and_sample(rdpd.Regression.from_formula("y ~ x + g", data)):
        width_by_name = dict(zip(result.names, get_interval_widths(result)))
        assert width_by_name["g[T.c]"] > max(3, 1.5 * width_by_name["g[T.b]"])


def test_rare_level_is_estimated_in_large_sample(rng):
    indicator = np.zeros(50_000)
    indicator[[7, 20_011, 41_000]] = 1
    fit = rdpd.Regression(indicator, 100 * indicator + rng.normal(size=len(indicator))).fit()
    assert fit.params[1] == pytest.approx(100, abs=2)


def test_large_covariate_offset_preserves_slope():
    x = 4e11 + 1000 * INDICES
    y = 7 + 3 * INDICES + NOISE
    fit, posterior = fit_and_sample(rdpd.Regression(x, y))
    assert_allclose([fit.params[1], posterior.mean()[1]], 0.003, rtol=0.01)
    explicit_intercept_fit = rdpd.Regression(np.c_[x, np.ones(30)], y, intercept=False).fit()
    assert_allclose(explicit_intercept_fit.params[[1, 0, 2]], fit.params, rtol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X, y: (pd.DataFrame(X).astype({0: "Int64", 1: "Float64", 2: bool}), pd.Series(y, dtype="Float64")),
        lambda X, y: (pd.DataFrame(X).astype({2: "boolean"}).astype({1: object}), pd.DataFrame({"y": y})),
        lambda X, y: (pl.DataFrame(X, orient="row").cast({"column_0": pl.Int32, "column_2": pl.Boolean}), pl.Series(y)),
        lambda X, y: (X.tolist(), tuple(y)),
        lambda X, y: (X.astype(np.float32), y.astype(np.float32)),
        lambda X, y: (np.asfortranarray(X), y[:, None]),
        lambda X, y: (np.repeat(X, 2, 0)[::2], y[::-1].copy()[::-1]),
        lambda X, y: (X.astype(">f8"), np.ma.masked_array(y)),
        lambda X, y: (dict(zip("abc", X.T)), y),
    ],
)
def test_read_only_containers_give_identical_draws(convert):
    # Every value is exactly representable in float32.
    X = np.c_[INDICES, np.round(8 * NOISE) / 8, INDICES % 2]
    y = np.round(64 * (1 + 2 * INDICES + np.cos(3 * INDICES))) / 64
    expected = rdpd.Regression(X, y).sample(rng=0).draws
    X.flags.writeable = False
    y.flags.writeable = False
    assert_array_equal(rdpd.Regression(*convert(X, y)).sample(rng=0).draws, expected)


def test_missing_drop_counts_rows_and_preserves_index():
    y = np.where(INDICES == 4, np.nan, INDICES + NOISE)
    weights = np.where(INDICES == 9, np.nan, 2)
    data = pd.DataFrame({"x": INDICES, "y": y, "w": weights}, index=INDICES + 100)
    expected = rdpd.Regression.from_formula("y ~ x", data.dropna(), weights="w").fit()
    for model in (
        rdpd.Regression(data[["x"]], data["y"], weights=data["w"], missing="drop"),
        rdpd.Regression.from_formula("y ~ x", data, weights="w", missing="drop"),
        rdpd.Regression.from_formula("y ~ x", data, weights=data["w"].to_numpy(), missing="drop"),
    ):
        fit = model.fit()
        assert model.dropped == 2
        assert_array_equal(fit.params, expected.params)
        for row_values in fit.weights, fit.outliers(), fit.predict():
            assert row_values.index.equals(data.dropna().index)


def test_prediction_matches_columns_by_name():
    X = pd.DataFrame({"a": INDICES, "b": NOISE})
    fit = rdpd.Regression(X, INDICES - 3 * NOISE + np.cos(INDICES)).fit()
    assert_allclose(fit.predict(X[["b", "a"]].assign(note="text")), fit.predict())
    assert_allclose(fit.predict(pl.from_pandas(X[["b", "a"]])), fit.predict())
    assert fit.predict(X[:0]).empty
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        fit.predict(X[["a"]])


def test_negative_binomial_at_poisson_limit_has_finite_standard_errors():
    fit = rdpd.IID(3 + INDICES % 3, "nbinom").fit()
    assert fit.params[0] > 1e5
    assert (fit.se < 1e20).all()


def test_rounded_data_preserve_scale(rng):
    fit, posterior = fit_and_sample(rdpd.IID(np.round(rng.normal(size=10_000))))
    assert_allclose([fit.params[1], posterior.mean()[1]], 1.04, atol=0.04)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: rdpd.Regression(INDICES, INDICES > 14, "bernoulli"), "separated"),
        (
            lambda: rdpd.Regression(np.c_[NOISE, INDICES < 4], (INDICES % 2) * (INDICES >= 4), "bernoulli"),
            "'x1'.*separated",
        ),
        (lambda: rdpd.Regression(INDICES, INDICES // 10, "multinomial"), "separated"),
        (lambda: rdpd.Regression(NOISE, 0 * INDICES, "poisson"), "all zero"),
        (lambda: rdpd.Regression(NOISE, 0 * INDICES, "nbinom"), "all zero"),
        (lambda: rdpd.IID(0 * INDICES, "poisson"), "all zero"),
        (lambda: rdpd.Regression(NOISE, 0 * INDICES + 7), "ties, all equal to 7"),
        (lambda: rdpd.IID(0 * INDICES), "ties, all equal to 0"),
        (lambda: rdpd.IID(0 * INDICES + 7, "gamma"), "ties, all equal to 7"),
        (
            lambda: rdpd.Regression(np.sin(np.outer(INDICES[1:6], INDICES)), NOISE[:5]),
            "more columns than rows|can't determine",
        ),
        (lambda: rdpd.IID([2.5]), "can't determine"),
    ],
)
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_degenerate_data_warn_and_give_finite_intervals(create_model, message, alpha):
    with pytest.warns(rdpd.DataWarning, match=message):  # noqa: PT031
        model = create_model()
        results = [model.fit(alpha), model.sample(alpha, draws=400, rng=0)]
    for result in results:
        assert np.isfinite(result.interval()[:2]).all()
        assert (get_interval_widths(result) > 0).all()


@pytest.mark.parametrize("argument", ["y", "X"])
@pytest.mark.parametrize("family", ["norm", "t", "gamma"])
def test_single_extreme_value_does_not_change_intervals(argument, family, rng):
    X = rng.normal(size=(200, 2))
    y = 1 + X.sum(1) + rng.standard_t(4, size=200)
    y = np.exp(y / 3) if family == "gamma" else y
    options = {"fixed": {"df": 4}} if family == "t" else {}
    expected = fit_and_sample(rdpd.Regression(X[1:], y[1:], family, **options), draws=40_000)
    if argument == "y":
        y[0] = 1e300
    else:
        X[0, 0] = 1e300
    for result, reference in zip(fit_and_sample(rdpd.Regression(X, y, family, **options), draws=40_000), expected):
        assert_allclose(result.interval(), reference.interval(), rtol=0.02)
        assert result.outliers()[0]


@pytest.mark.parametrize("mean", [1e-3, 1e6])
def test_extreme_poisson_means_are_estimated(mean, rng):
    x = rng.normal(size=50_000)
    fit = rdpd.Regression(x, rng.poisson(mean * np.exp(0.3 * x)), "poisson").fit()
    assert (np.abs(fit.params - [np.log(mean), 0.3]) < 3.5 * fit.se).all()
    # With 50 events in total, the sandwich standard error is accurate only to a factor of 2.
    assert_allclose(np.log(fit.se * np.sqrt(mean * len(x))), 0.1, atol=0.7 if mean < 1 else 0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rdpd.IID([1, 2, 10**400]), ValueError, r"limited to 1e\+302"),
        (
            lambda: rdpd.Regression({"a": pd.Series(INDICES), "b": pd.Series(NOISE)[::-1]}, NOISE),
            ValueError,
            "different indexes",
        ),
        (lambda: rdpd.IID([]), ValueError, "no rows"),
        (lambda: rdpd.IID(["a", "b"]), TypeError, "y holds text, such as 'a'"),
        (lambda: rdpd.Regression(pd.DataFrame({"g": ["1", "2"]}), [1, 2]), TypeError, "'g' of X holds text"),
        (lambda: rdpd.Regression(pd.DataFrame({"g": pd.Categorical([1, 2])}), [1, 2]), TypeError, "categorical"),
        (lambda: rdpd.IID(NOISE + 1j), TypeError, "real numbers"),
        (
            lambda: rdpd.Regression(pd.Series(INDICES), pd.Series(NOISE, index=INDICES[::-1])),
            ValueError,
            "different indexes",
        ),
        (lambda: rdpd.Regression(INDICES, NOISE[1:]), ValueError, "30 rows, but y has 29"),
        (
            lambda: rdpd.Regression(pd.DataFrame({"Intercept": INDICES}), NOISE),
            ValueError,
            "'Intercept' would name two",
        ),
        (lambda: rdpd.IID([1, -2, 3], "poisson"), ValueError, "whole number.*-2.0 in rows 1"),
        (lambda: rdpd.IID([1, 2.5, 3], "nbinom"), ValueError, "whole number.*2.5"),
        (
            lambda: rdpd.Regression(NOISE, INDICES / (1 + INDICES), "poisson", weights=1 + INDICES),
            ValueError,
            "give the counts.*offset=",
        ),
        (
            lambda: rdpd.Regression(NOISE, INDICES / 40, "binomial", weights=40),
            ValueError,
            "counts of successes.*trials=",
        ),
        (lambda: rdpd.Regression(INDICES, INDICES, "gamma"), ValueError, "positive; got 0.0 in rows 0"),
        (lambda: rdpd.IID([1, 5], "binom", trials=4), ValueError, "its trials; got 5.0"),
        (lambda: rdpd.IID([1, 5], "binom"), ValueError, "needs trials"),
        (lambda: rdpd.Regression(INDICES, INDICES, "poisson", trials=3), ValueError, "trials is for the binom"),
        (lambda: rdpd.IID([0.2, 1.0], "beta"), ValueError, "strictly between 0 and 1"),
        (lambda: rdpd.IID(NOISE, weights=INDICES - 1), ValueError, "negative; got -1.0"),
        (lambda: rdpd.IID(NOISE, weights=np.full(30, 1 / 30), weight_type="frequency"), ValueError, "sum to only 1"),
        (lambda: rdpd.IID(NOISE).fit(-0.1), ValueError, "alpha must be from 0.*-0.1"),
        (lambda: rdpd.IID(NOISE, "poison"), ValueError, "Did you mean 'poisson'"),
        (lambda: rdpd.IID(NOISE, fixed={"scale": 0}), ValueError, "scale must be a number between 0"),
        (lambda: rdpd.IID(1 + INDICES, "gamma", fixed={"a": 0.2}).fit(), ValueError, "diverges"),
        (lambda: rdpd.Regression(INDICES, INDICES, "poisson", link="logit"), ValueError, "link for the poisson"),
        (lambda: rdpd.IID(NOISE).sample(prior={"sclae": "flat"}), ValueError, "Did you mean 'scale'"),
        (lambda: rdpd.IID(NOISE).sample(prior={"loc": "jeffrey"}), ValueError, "Did you mean 'jeffreys'"),
        (lambda: rdpd.IID(NOISE).sample(prior={"loc": stats.norm}), TypeError, "frozen"),
        (lambda: rdpd.IID(NOISE).sample(prior={"scale": stats.uniform(-2, 1)}), ValueError, "no mass"),
        (lambda: rdpd.IID(NOISE).sample(method="nuts"), ValueError, "Unknown method"),
        (lambda: rdpd.IID(NOISE).sample(draws=10**12), ValueError, "limited to 200,000,000"),
        (lambda: rdpd.IID(NOISE).sample(threads=0), ValueError, "threads"),
        (lambda: rdpd.IID(NOISE).fit().interval(95), ValueError, "level must be"),
        (lambda: rdpd.Regression(np.ones((2, 100_000)), [1, 2]), ValueError, "limited to 2,000 columns"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, error, message):
    with pytest.raises(error, match=message):
        call()
