"""Tests of irregular input through the array, formula and scikit-learn interfaces.

Each input must give the correct result, or a message that names the cause.
"""

import functools
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from simulators import CASES, simulate_example
from sklearn.exceptions import DataConversionWarning

import rdpd
from rdpd._families.registry import find_family

INDICES = np.arange(30)
NOISE = np.sin(7 * INDICES)  # deterministic residuals
CLASSIFICATION_FAMILIES = ("bernoulli", "categorical")
DRAW_COUNT = 400


class FitResult(NamedTuple):
    posterior: Any
    predict: Callable[[Any], Any]
    outliers: Callable[[], Any]


def sample_model(model, alpha, prior, draws):
    posterior = model.sample(alpha, prior, draws=draws, rng=0)
    return FitResult(posterior, posterior.predict, posterior.outliers)


def fit_arrays(X, y, family="norm", alpha=0.5, prior=None, draws=DRAW_COUNT, **options):
    if isinstance(family, float):
        return sample_model(rdpd.QuantileRegression(X, y, family, **options), alpha, prior, draws)
    return sample_model(rdpd.Regression(X, y, family, **options), alpha, prior, draws)


def fit_iid(X, y, family="norm", alpha=0.5, prior=None, draws=DRAW_COUNT, **options):
    return sample_model(rdpd.IID(y, family, **options), alpha, prior, draws)


def fit_formula(X, y, family="norm", alpha=0.5, prior=None, draws=DRAW_COUNT, **options):
    column_names = list(X.columns if hasattr(X, "columns") else X)
    data = X.with_columns(out=y) if isinstance(X, pl.DataFrame) else {**X, "out": y}
    model_class = rdpd.QuantileRegression if isinstance(family, float) else rdpd.Regression
    model = model_class.from_formula("out ~ " + "+".join(f"`{name}`" for name in column_names), data, family, **options)
    return sample_model(model, alpha, prior, draws)


def fit_sklearn(X, y, family="norm", alpha=0.5, prior=None, draws=DRAW_COUNT, weights=None, **options):
    settings = {"alpha": alpha, "prior": prior, "draws": draws, "random_state": 0, **options}
    if isinstance(family, float):
        estimator = rdpd.BayesianQuantileRegressor(family, **settings)
    elif family in CLASSIFICATION_FAMILIES:
        estimator = rdpd.DPDClassifier(**settings)
    else:
        estimator = rdpd.DPDRegressor(family=family, **settings)
    estimator.fit(X, y, weights)
    predict = getattr(estimator, "predict_proba", estimator.predict)
    return FitResult(estimator.posterior_, predict, lambda: estimator.outliers_)


INTERFACES = [fit_arrays, fit_formula, fit_sklearn]
parametrize_interfaces = pytest.mark.parametrize("fit", INTERFACES)
# A float in place of a family name selects quantile regression at that quantile.
REGRESSION_FAMILIES = [name for name, column_count in CASES if column_count] + [0.5]
INTERFACE_FAMILY_PAIRS = [(fit_iid, name) for name, column_count in CASES if not column_count] + [
    (fit, name) for name in REGRESSION_FAMILIES for fit in INTERFACES if (fit, name) != (fit_sklearn, "binom")
]


def parametrize_families(predicate=lambda fit, family: True):
    return pytest.mark.parametrize(("fit", "family"), [pair for pair in INTERFACE_FAMILY_PAIRS if predicate(*pair)])


def has_covariates(fit, family):
    return fit is not fit_iid


def simulate_case(fit, family, row_count=120, seed=0):
    """Return X, y and `fit` with `family` and its options bound.

    The values are exactly representable in float32, and the index labels differ from the row positions.
    """
    column_count = 0 if fit is fit_iid else 2
    data = simulate_example("norm" if family == 0.5 else family, column_count, row_count, np.random.default_rng(seed))
    X = np.c_[np.round(8 * data.X[:, :1]), data.X[:, 1:]].astype(np.float32)
    index = np.arange(row_count) + 100
    y = data.y.astype(np.float32).astype(float)
    y = pd.Series(y, index, name="out") if y.ndim == 1 else pd.DataFrame(y, index, ["out", "other"])
    options = {name: values[0] for name, values in data.options.items()}
    X = pd.DataFrame(X.astype(float), index, ["a", "b"][: X.shape[1]])
    return X, y, functools.partial(fit, family=family, **options)


def get_interval_widths(result):
    return np.diff(result.posterior.interval())[:, 0]


@parametrize_interfaces
def test_exact_fit_recovers_coefficients(fit):
    x = np.arange(12.0)
    with pytest.warns(rdpd.DataWarning, match="exact: 11 of 12"):
        result = fit(pd.DataFrame({"x": x}), np.where(x == 5, 60, 4 - x / 2))
    assert_allclose(result.posterior.mean()[:2], [4, -0.5], atol=1e-8)
    assert_array_equal(result.outliers(), x == 5)
    assert np.isfinite(result.posterior.draws).all()


@pytest.mark.parametrize("fit", [fit_iid, *INTERFACES])
def test_tied_responses_have_positive_interval_width(fit):
    with pytest.warns(rdpd.DataWarning, match="ties, all equal to 3"):
        result = fit(pd.DataFrame({"x": NOISE[:14]}), [3] * 9 + [2, 4, 5, 1, 8])
    lower, upper = result.posterior.interval()[0]
    assert 2 < lower < 2.9
    assert 3.1 < upper < 4


@parametrize_interfaces
@pytest.mark.parametrize("family", ["norm", "poisson", "bernoulli", 0.5])
def test_aliased_columns_warn_and_have_wide_intervals(fit, family):
    X = pd.get_dummies(INDICES % 3, prefix="g")
    X.insert(0, "x", np.cos(INDICES))
    group_means = 10 * (INDICES % 3)
    y = {"poisson": group_means + np.round(9 + 4 * NOISE), "bernoulli": NOISE > 0}.get(family, group_means + NOISE)
    with pytest.warns(rdpd.DataWarning, match=": 'Intercept', 'g_0', 'g_1', 'g_2' are linearly"):
        result = fit(X, y, family, draws=4000)
    reference = fit(X.drop(columns="g_0"), y, family, draws=4000)
    assert_allclose(result.predict(X), reference.predict(X), atol=0.1, rtol=0.02)
    assert get_interval_widths(result)[[0, 2, 3, 4]].min() > 3 * get_interval_widths(reference)[:4].max()


@parametrize_interfaces
@pytest.mark.parametrize("family", ["norm", 0.5])
def test_single_row_level_has_wide_interval(fit, family):
    X = pd.DataFrame({"x": INDICES, "second": (INDICES >= 15) & (INDICES < 29), "third": INDICES == 29})
    widths = get_interval_widths(fit(X, 1 + 2 * INDICES + NOISE, family, draws=4000))
    assert widths[3] > max(3, 1.3 * widths[2])


@parametrize_interfaces
@pytest.mark.parametrize("family", ["norm", 0.5])
def test_large_covariate_offset_and_small_response_unit_preserve_posterior(fit, family):
    shifted_result = fit(pd.DataFrame({"x": 4e11 + 1000 * INDICES}), 7 + 3 * INDICES + NOISE, family)
    assert shifted_result.posterior.mean()[1] == pytest.approx(0.003, rel=0.01)
    y = 1 + 2 * INDICES + NOISE + 50 * (INDICES > 26)
    X = pd.DataFrame({"x": INDICES})
    reference = fit(X, y, family, draws=4000).posterior
    rescaled = fit(X, 1e-9 * y, family, draws=4000).posterior
    assert (np.abs(1e9 * rescaled.mean() - reference.mean()) < 0.1 * reference.std()).all()  # 4 Monte Carlo errors
    assert_allclose(1e9 * rescaled.std(), reference.std(), rtol=0.1)


@parametrize_interfaces
def test_too_few_tail_rows_warn(fit):
    with pytest.warns(rdpd.DataWarning, match="beyond|tail"):
        result = fit(pd.DataFrame({"x": INDICES[:4]}), NOISE[:4], 0.95, alpha=0)
    assert np.isfinite(result.posterior.draws).all()


def copy_read_only(values):
    values = np.array(values, order="F")
    values.flags.writeable = False
    return values


@parametrize_families()
def test_containers_give_identical_draws(fit, family):
    X, y, fit_data = simulate_case(fit, family, 60)
    X = X.assign(c=(np.arange(60) % 2).astype(float))
    dtypes = {name: dtype for name, dtype in [("a", "Int64"), ("b", "Float64"), ("c", bool)] if name in X}
    is_integer = y.ndim == 1 and (y % 1 == 0).all()
    containers = [
        (X.astype(dtypes), y.astype("Int64" if is_integer else "Float64")),
        (pl.from_pandas(X.astype(dtypes)), pl.from_pandas(y)),
        (X.astype(np.float32), y.to_numpy(np.float32)),
        (X.to_dict("list") if fit is fit_formula else X.to_numpy().tolist(), y.to_numpy().tolist()),
        ({name: copy_read_only(X[name]) for name in X} if fit is fit_formula else copy_read_only(X), copy_read_only(y)),
    ]
    expected = fit_data(X, y).posterior.draws
    for container in containers:
        assert_array_equal(fit_data(*container).posterior.draws, expected)
    column_responses = [] if fit is fit_formula else [pd.DataFrame(y), np.c_[y]]
    for column in column_responses:
        # scikit-learn's estimator checks require this warning for a column vector y.
        with warnings.catch_warnings(action="ignore", category=DataConversionWarning):
            assert_array_equal(fit_data(X, column).posterior.draws, expected)


@parametrize_families()
@pytest.mark.parametrize(
    ("invalid_value", "dtype"), [(np.nan, float), (pd.NA, "Float64"), (None, object), (np.inf, float)]
)
def test_non_finite_value_error_names_column_and_rows(fit, family, invalid_value, dtype):
    X, y, fit_data = simulate_case(fit, family)
    message_prefix = "Infinite" if invalid_value is np.inf else "Missing"
    invalid_y = y.astype(dtype)
    invalid_y.loc[104] = invalid_value
    with pytest.raises(ValueError, match=rf"{message_prefix} values in .*'out'.*, in rows 104\."):
        fit_data(X, invalid_y)
    if fit is not fit_iid:
        X = X.astype(dtype)
        X.loc[[107, 109], "b"] = invalid_value
        with pytest.raises(ValueError, match=rf"{message_prefix} values in column 'b'.*, in rows 107, 109\."):
            fit_data(X, y)


@parametrize_families(lambda fit, family: fit is not fit_sklearn)
def test_missing_drop_counts_rows_and_preserves_index(fit, family):
    X, y, fit_data = simulate_case(fit, family)
    expected = fit_data(X.drop(104), y.drop(104))
    y.loc[104] = np.nan
    result = fit_data(X, y, missing="drop")
    assert result.posterior.model.dropped == 1
    assert_array_equal(result.posterior.draws, expected.posterior.draws)
    assert result.outliers().index.equals(X.index.drop(104))


@parametrize_families(lambda fit, family: fit is not fit_iid and family in ("norm", *CLASSIFICATION_FAMILIES, 0.5))
def test_prediction_matches_columns_by_name_and_validates_values(fit, family):
    X, y, fit_data = simulate_case(fit, family)
    predict = fit_data(X, y).predict
    assert_allclose(predict(X[["b", "a"]].assign(note="text")), predict(X))
    assert_allclose(predict(pl.from_pandas(X[["b", "a"]])), predict(X))
    with pytest.raises(ValueError, match="lacks? the column 'b'"):
        predict(X[["a"]])
    with pytest.raises(ValueError, match=r"Missing values in column 'b'.*rows 103\. .* drop the rows\.$"):
        predict(X.assign(b=X.b.drop(103)))
    with pytest.raises(TypeError, match="'b'.*'1,5'"):
        predict(X.assign(b="1,5"))


@pytest.mark.parametrize("fit", [fit_arrays, fit_sklearn])
def test_unnamed_columns_are_identified_by_index(fit):
    X = np.c_[INDICES, np.cos(INDICES)]
    predict = fit(pd.DataFrame(X), INDICES + NOISE).predict
    assert_allclose(predict(pd.DataFrame(X)[[1, 0]]), predict(X))
    with pytest.raises(ValueError, match=r"Missing values in column 1 of X, in rows 2\."):
        fit([[1, 2], [3, 4], [5, None]], NOISE[:3])
    with pytest.raises(TypeError, match="text, such as 'n/a' in column 1"):
        fit([[1, 2], [3, 4], [5, "n/a"]], NOISE[:3])


@parametrize_families(lambda fit, family: family != "categorical" and (fit, family) != (fit_sklearn, "bernoulli"))
def test_text_response_is_rejected(fit, family):
    X, y, fit_data = simulate_case(fit, family)
    with pytest.raises(TypeError, match="'out' of y holds text, such as 'high', but must be numeric"):
        fit_data(X, y.map(lambda value: "high"))


@parametrize_interfaces
def test_numbers_stored_as_text_are_rejected(fit):
    with pytest.raises((TypeError, ValueError), match="'dose'.* text, such as '1,5'"):
        fit(pd.DataFrame({"dose": ["1,5", "2,25", " 3", "n/a", "7"] * 6}), NOISE)


@parametrize_families()
def test_mismatched_indexes_are_rejected(fit, family):
    X, y, fit_data = simulate_case(fit, family)
    with pytest.raises(ValueError, match="different indexes"):
        fit_data(X, y, weights=pd.Series(1, y.index[::-1]))
    misaligned_responses = [] if fit is fit_iid else [y[::-1], y.reset_index(drop=True)]
    if fit in (fit_arrays, fit_sklearn):
        misaligned_responses.append(pd.DataFrame(y)[::-1])
    for response in misaligned_responses:
        with (
            pytest.raises(ValueError, match="different indexes"),
            warnings.catch_warnings(action="ignore", category=DataConversionWarning),
        ):
            fit_data(X, response)


@parametrize_families(lambda fit, family: family != 0.5 and find_family(family).is_equivariant)
def test_integer_rounding_preserves_scale(fit, family):
    rng = np.random.default_rng(0)
    shapes = {"t": (5,), "laplace_asymmetric": (1.2,)}.get(family, ())
    y = getattr(stats, family)(*shapes).rvs(10_000, random_state=rng)
    posterior = fit(pd.DataFrame({"x": rng.normal(size=len(y))}), y.round(), family).posterior
    # Ties at the nondifferentiable point of a Laplace density reduce its scale, which must not collapse to 0.
    assert (0.65 if "laplace" in family else 0.9) < posterior.mean("scale") < 1.15


def capture_messages(fit_data, X, y):
    """Return the error message of `fit_data(X, y)`, or its warning messages if it gives finite intervals."""
    with warnings.catch_warnings(record=True, action="always", category=rdpd.RdpdWarning) as caught_warnings:
        try:
            posterior = fit_data(X, y).posterior
        except ValueError as error:
            return str(error)
    assert np.isfinite(posterior.interval()).all()
    return " ".join(str(warning.message) for warning in caught_warnings)


def has_scale(family):
    return family == 0.5 or family not in (*CLASSIFICATION_FAMILIES, "binom", "geom", "poisson", "nbinom", "expon")


@parametrize_families()
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_degenerate_data_raise_or_warn_with_cause(fit, family, alpha):
    X, y, fit_data = simulate_case(fit, family, 30)
    get_messages = functools.partial(capture_messages, functools.partial(fit_data, alpha=alpha, draws=100))
    assert re.search("no rows|0 sample", get_messages(X[:0], y[:0]))
    if has_scale(family):
        assert re.search("ties|exact|constant|equal|tied", get_messages(X, 0 * y + y.iloc[0]))
    elif family != "expon":
        support_minimum = 1 if family == "geom" else 0
        assert re.search("all zero|separated|class|value is 1", get_messages(X, 0 * y + support_minimum))
    if has_scale(family) or fit is not fit_iid:
        assert re.search("can't determine|more columns|1 sample|classes|too few rows", get_messages(X[:1], y[:1]))
    if fit is not fit_iid:
        wide_X = pd.DataFrame(np.sin(np.outer(INDICES[1:7], INDICES[1:9])), X.index[:6]).add_prefix("x")
        assert "more columns than rows" in get_messages(wide_X, y[:6])
    if family in CLASSIFICATION_FAMILIES and fit is not fit_iid:
        labels = (X.b > 0).astype(int)
        if family != "bernoulli":
            labels += X.b > 0.7
        assert "separated" in get_messages(X, labels)


VALUES_OUTSIDE_SUPPORT = {
    **dict.fromkeys(["expon", "pareto"], [-1.0]),
    **dict.fromkeys(["gamma", "weibull_min", "lognorm"], [0.0, -1.0]),
    **dict.fromkeys(["poisson", "nbinom"], [-1.0, 2.5]),
    "binom": [-1.0, 2.5, 21.0],
    "geom": [0.0, 2.5],
    "bernoulli": [-1.0, 0.5, 2.0],
    "beta": [0.0, 1.0],
}


@parametrize_families()
def test_invalid_value_is_reported_in_error(fit, family):
    X, y, fit_data = simulate_case(fit, family)
    # The classifier interprets the values of y as class labels, so it has no fixed support.
    invalid_values = [] if (fit, family) == (fit_sklearn, "bernoulli") else VALUES_OUTSIDE_SUPPORT.get(family, [])
    for value in invalid_values:
        with pytest.raises(ValueError, match=rf"{family} family each value .* must be .*; got {value} in rows 104\."):
            fit_data(X, y.where(y.index != 104, value))
    with pytest.raises(ValueError, match=r"must not be negative; got -2.0 in rows 104\."):
        fit_data(X, y, weights=np.where(y.index == 104, -2, 1))
    with pytest.raises(ValueError, match="alpha must be from 0.*-0.1"):
        fit_data(X, y, alpha=-0.1)
    name = fit_data(X, y).posterior.names[0]
    with pytest.raises(ValueError, match=f"Did you mean {re.escape(repr(name))}"):
        fit_data(X, y, prior={name + "s": "flat"})
    with pytest.raises(ValueError, match="limited to 200,000,000"):
        fit_data(X, y, draws=10**12)


@pytest.mark.parametrize("fit", [fit_iid, *INTERFACES])
def test_misspelled_family_error_suggests_closest_match(fit):
    with pytest.raises(ValueError, match="Did you mean 'poisson'"):
        fit(pd.DataFrame({"x": NOISE}), INDICES, "poison")


def assert_intervals_close(posterior, reference):
    """Assert that the intervals agree to 2% plus Monte Carlo error.

    With 20,000 draws, the Monte Carlo error is about 1% of the interval width for a skewed parameter.
    """
    expected = reference.interval()
    assert (np.abs(posterior.interval() - expected) < 0.02 * np.abs(expected) + 0.04 * np.diff(expected)).all()


@parametrize_families(lambda fit, family: family not in (*CLASSIFICATION_FAMILIES, "binom", "beta", "vonmises"))
def test_single_extreme_response_does_not_change_intervals(fit, family):
    X, y, fit_data = simulate_case(fit, family, 400)
    fit_data = functools.partial(fit_data, draws=20_000, **({"fixed": {"df": 4}} if family == "t" else {}))
    expected = fit_data(X[1:], y[1:])
    y.loc[100] = 1e15 if family != 0.5 and find_family(family).is_discrete else 1e300
    result = fit_data(X, y)
    assert_intervals_close(result.posterior, expected.posterior)
    assert np.asarray(result.outliers())[0]


@parametrize_families(has_covariates)
@pytest.mark.parametrize(("column", "value"), [("b", 1e300), ("b", -1e300), ("irrelevant", 1e300)])
def test_single_extreme_covariate_does_not_change_intervals(fit, family, column, value):
    X, y, fit_data = simulate_case(fit, family, 400)
    X["irrelevant"] = np.cos(np.arange(400) ** 2)
    fit_data = functools.partial(fit_data, draws=20_000)
    expected = fit_data(X[1:], y[1:])
    X.loc[100, column] = value
    result = fit_data(X, y)
    assert_intervals_close(result.posterior, expected.posterior)
    assert result.posterior.weights.loc[0 if fit is fit_sklearn else 100] == 0


@pytest.mark.parametrize("fit", [fit_iid, *INTERFACES])
@pytest.mark.parametrize("mean", [1e-3, 1e6])
def test_extreme_poisson_means_are_estimated(fit, mean, rng):
    x = rng.normal(size=50_000)
    if fit is fit_iid:
        x = np.zeros_like(x)
    posterior = fit(pd.DataFrame({"x": x}), rng.poisson(mean * np.exp(0.3 * x)), "poisson").posterior
    true_params = [mean] if fit is fit_iid else [np.log(mean), 0.3]
    assert (np.abs(posterior.mean() - true_params) < 3.5 * posterior.std()).all()


@pytest.mark.parametrize("fit", [fit_arrays, fit_sklearn])
def test_oversized_design_is_rejected_before_copying(fit):
    with pytest.raises(ValueError, match="limited to 2,000 columns; got 10,000,000"):
        fit(np.broadcast_to(np.float32(1), (100_000, 10_000_000)), np.ones(100_000))
    with pytest.raises(ValueError, match="limited to 5,000 parameters; got 5,929"):
        fit(np.random.default_rng(0).normal(size=(200, 120)), np.arange(200) % 50, "categorical")


@parametrize_interfaces
def test_concurrent_fits_give_identical_draws(fit):
    X, y, fit_data = simulate_case(fit, "poisson")
    with ThreadPoolExecutor(3) as pool:
        for draws in pool.map(lambda _: fit_data(X, y).posterior.draws, range(6)):
            assert_array_equal(draws, fit_data(X, y).posterior.draws)


@parametrize_interfaces
def test_markup_in_column_names_is_escaped(fit):
    posterior = fit(pd.DataFrame({"<b>x</b>": INDICES, "$a_b$": np.cos(INDICES)}), INDICES + NOISE).posterior
    assert posterior.names[1:3] == ["<b>x</b>", "$a_b$"]
    assert "&lt;b&gt;x&lt;/b&gt;" in posterior._repr_html_()
    assert "$a_b$" not in posterior._repr_html_()
