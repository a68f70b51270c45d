"""Tests of how a formula's terms are evaluated: their precision, missing rows and dependence on other rows."""

import datetime
import pickle
import re
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import rdpd

INDICES = np.arange(30)
NOISE = np.sin(7 * INDICES)


@pytest.fixture
def data():
    return pd.DataFrame({"x": INDICES, "z": np.cos(INDICES**2), "g": list("uvw") * 10, "y": 1 + 2 * INDICES + NOISE})


def subtract_mean(values):
    return values - values.mean()


def clip_maximum(values):
    return np.minimum(values, np.quantile(values, 0.99))


def build_design(formula, data, **options):
    return rdpd.Regression.from_formula(formula, data, **options).data.rows.matrices["X"]


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("age:hours", lambda frame: frame.age * frame.hours),
        ("I(income**2)", lambda frame: frame.income**2),
        ("np.log(income**4)", lambda frame: 4 * np.log(frame.income)),
        ("I(income**4 / (income**4).mean())", lambda frame: frame.income**4 / (frame.income**4).mean()),
        ("income:I(income**3)", lambda frame: frame.income**4),
        ("I(rank - 100)", lambda frame: frame["rank"] - 100),
        ("np.log(age)", lambda frame: np.log(frame.age)),
        ("np.exp(flag)", lambda frame: np.exp(frame.flag)),
        ("I(half**3)", lambda frame: frame.half**3),
    ],
)
def test_narrow_dtypes_do_not_overflow_or_round(term, compute_expected):
    columns = {"age": 22 + 2 * INDICES, "hours": 60 - INDICES, "income": 4000 * (1 + INDICES), "rank": INDICES}
    frame = pd.DataFrame(columns | {"flag": INDICES % 2, "half": 10 * INDICES, "y": NOISE}, dtype=float)
    dtypes = {"age": "int8", "hours": "int8", "income": "int32", "rank": "uint8", "flag": bool, "half": "float16"}
    assert_allclose(build_design(f"y ~ {term}", frame.astype(dtypes))[:, 0], compute_expected(frame), rtol=1e-13)


def test_integer_operations_stay_exact(data):
    data["serial"] = 2**60 + INDICES
    design = build_design("y ~ I(serial % 2) + I(x.astype(str).str.len()) + I(x & 4)", data)
    assert_array_equal(design, np.c_[INDICES % 2, 1 + (INDICES > 9), INDICES & 4])


def test_options_and_new_rows_are_evaluated_in_64_bits(data):
    data["a"] = 50 + INDICES
    narrow = data.astype({"a": "int8", "x": "int8"})
    options = {"scale": "~ a:x", "weights": "a * 3", "offset": "a * a / 1000"}
    expected, actual = (rdpd.Regression.from_formula("y ~ a:x", frame, **options).fit(0) for frame in (data, narrow))
    assert_array_equal(actual.params, expected.params)
    assert_allclose(expected.predict(narrow), expected.predict())


@pytest.mark.parametrize(
    "term", ["I(x - x.mean())", "I((x - np.median(x)) / x.std())", "I(x / x.max())", "center(x - x.iloc[3])"]
)
def test_statistic_keeps_its_training_value(data, term):
    fit = pickle.loads(pickle.dumps(rdpd.Regression.from_formula(f"y ~ {term}", data).fit(0)))
    assert_allclose(fit.predict({"x": [9]}), np.polyval(np.polyfit(data.x, data.y, 1), 9))


@pytest.mark.parametrize(
    "term",
    [
        "np.clip(z, *np.percentile(z, [20, 80]))",
        "pd.cut(x, x.quantile([0, 0.5, 1]), include_lowest=True)",
        "g.map(y.groupby(g).mean())",
        "C(g, contr.poly, levels=g.unique())",
        "C(g, levels=sorted(g.unique()))",
        "I(x / max(x + 1))",
        "I(x - data.x.mean())",
        "I(np.vstack([x, z]).sum(0))",
        "I(x * np.ones(x.shape))",
    ],
)
def test_summary_of_columns_keeps_its_training_value(data, term):
    fit = pickle.loads(pickle.dumps(rdpd.Regression.from_formula(f"y ~ {term}", data).fit(0)))
    for indices in [29], [4, 2, 0]:
        assert_allclose(fit.predict(data.drop(columns="y").iloc[indices]), np.asarray(fit.predict())[indices])


@pytest.mark.parametrize("statistic", ["max(x**15)", "np.quantile(x**15, [0, 1])", "float((x**15).max())"])
def test_statistic_does_not_overflow(data, statistic):
    design = build_design(f"y ~ I(x**15 / np.max(np.ones_like(x)[:, None] * {statistic}, axis=1))", data)
    assert_allclose(design[:, 0], (INDICES / 29) ** 15)


def test_integers_have_negative_powers(data):
    fit = rdpd.Regression.from_formula("y ~ I((x + 1)**-1)", data).fit(0)
    assert_allclose(fit.predict({"x": [3]}), np.polyval(np.polyfit(1 / (INDICES + 1), data.y, 1), 1 / 4))


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_new_times_are_converted_to_the_fitted_unit(data, unit):
    data["t"] = pd.date_range("2020-01-01", periods=30, unit="us")
    fit = rdpd.Regression.from_formula("y ~ I(t.astype('int64') / 1e12)", data).fit(0)
    assert_allclose(fit.predict({"t": data.t.dt.as_unit(unit)}), fit.predict())


def test_new_categorical_of_numbers_matches_numeric_column(data):
    data["k"] = INDICES % 3
    fit = rdpd.Regression.from_formula("y ~ C(k) + x", data).fit(0)
    assert_allclose(fit.predict(data[4:9].astype({"k": "category", "x": "category"})), np.asarray(fit.predict())[4:9])


def test_series_with_the_index_of_sorted_data_is_accepted(data):
    frames = {"sorted": data.sort_values("z")}
    model = rdpd.Regression.from_formula("y ~ C(frames['sorted'].g) + I(frames['sorted'].z)", frames["sorted"])
    assert_array_equal(model.data.rows.matrices["X"][:, -1], np.sort(data.z))


def test_term_with_permuted_rows_is_refused(data):
    term = "z.groupby(g).rolling(2, min_periods=1).mean()"
    with pytest.raises(ValueError, match="another order.*sort_index"):
        build_design(f"y ~ I({term})", data)
    expected = np.where(INDICES < 3, data.z, (data.z + data.z.shift(3)) / 2)
    assert_allclose(build_design(f"y ~ I({term}.sort_index(level=-1))", data)[:, 0], expected)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda data: rdpd.QuantileRegression.from_formula("y ~ I(x - x.mean())", data, 0.5),
        lambda data: rdpd.SmoothRegression.from_formula("y ~ s(x - x.mean())", data),
        lambda data: rdpd.Regression.from_formula("y ~ x", data, scale="~ I(z - z.max())", offset="z - z.min()"),
    ],
)
def test_every_formula_argument_keeps_its_statistics(data, build_model):
    model = build_model(data)
    arguments = model.spec.predictor.formulas.read_prediction_arguments(data[9:10], {})
    for name, matrix in model.data.rows.matrices.items():
        assert_allclose(arguments[name].values, matrix[9:10])
    fit = model.fit()
    assert_allclose(fit.predict(data[9:10]), fit.predict()[9])


def test_appended_rows_use_training_statistic(data):
    model = rdpd.Regression.from_formula("y ~ I(x - x.mean())", data[:20]).append_rows(data[20:])
    assert_allclose(model.data.rows.matrices["X"][:, 0], INDICES - 9.5)


@pytest.mark.parametrize(
    "term",
    [
        "subtract_mean(x)",
        "clip_maximum(z)",
        "stats.zscore(x)",
        "z.rank()",
        "x.cumsum()",
        "lag(z)",
        "pd.qcut(x, 3)",
        "I(x / len(x))",
        "I(z.groupby(g).transform('mean'))",
        "I(pd.factorize(g)[0])",
    ],
)
def test_term_that_reads_other_rows_is_refused_for_new_rows(data, term):
    model = rdpd.Regression.from_formula(f"y ~ {term}", data, missing="drop")
    fit = model.fit(0)
    assert np.isfinite(fit.predict()).all()
    for read_new_rows in fit.predict, model.append_rows:
        with pytest.raises(ValueError, match=f"{re.escape(term)}.* depends on the other rows"):
            read_new_rows(data)


def test_dask_refuses_option_that_reads_other_rows(data):
    with pytest.raises(ValueError, match=r"'subtract_mean\(z\)' is not available for Dask"):
        rdpd.Regression.from_formula("y ~ x", dd.from_pandas(data, npartitions=2), offset="subtract_mean(z)")


@pytest.mark.parametrize(
    "term", ["cr(z, df=4) - 1", "poly(z, 3)", "np.maximum(z, np.zeros(len(z)))", "I(grade > 'w')", "I(grade.cat.codes)"]
)
def test_row_wise_term_is_evaluated_on_a_single_new_row(data, term):
    data["grade"] = pd.Categorical(data.g, list("wvu"), ordered=True)
    fit = rdpd.Regression.from_formula(f"y ~ {term}", data).fit(0)
    assert_allclose(fit.predict({"z": [data.z[9]], "grade": ["u"]}), fit.predict()[9])


def test_nonlinear_mean_that_reads_other_rows_is_refused_for_new_rows(data):
    fit = rdpd.Nonlinear(data.x, data.y, lambda x, a, b: a + b * (x - x.mean()), {"a": 20, "b": 0}).fit(0)
    assert_allclose(fit.predict(), np.polyval(np.polyfit(data.x, data.y, 1), data.x), rtol=1e-5)
    with pytest.raises(ValueError, match="mean can't be evaluated on new rows"):
        fit.predict([9])


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("lag(z)", lambda z: z.shift()),
        ("z.diff()", lambda z: z.diff()),
        ("center(z)", lambda z: z - z.mean()),
        ("center(np.log(z))", lambda z: subtract_mean(np.log(z.where(z > 0)))),
        ("I(z - z.mean())", lambda z: z - z.mean()),
        ("I(z > 0)", lambda z: (z > 0).where(z.notna())),
        ("I(subtract_mean(z) > 0)", lambda z: (z > z.mean()).where(z.notna())),
        ("np.log(z)", lambda z: np.log(z.where(z > 0))),
    ],
)
def test_terms_are_evaluated_before_rows_are_dropped(data, term, compute_expected):
    data.loc[INDICES % 10 < 3, "y"] = np.nan
    data.loc[[5, 16], "z"] = np.nan
    expected = data.assign(z=compute_expected(data.z)).dropna()
    model = rdpd.Regression.from_formula(f"y ~ {term}", data, missing="drop", groups=data.g, weights=1 + INDICES)
    assert model.index.equals(expected.index)
    assert model.dropped == 30 - len(expected)
    assert_allclose(model.data.rows.matrices["X"][:, 0], expected.z.astype(float))
    assert_array_equal(model.data.frequencies, 1 + expected.index)


def test_stateful_transform_ignores_missing_value_of_lag(data):
    lagged = data.z.shift().dropna()
    assert_allclose(build_design("y ~ scale(lag(z))", data, missing="drop")[:, 0], stats.zscore(lagged, ddof=1))


def test_level_of_dropped_rows_gets_no_column(data):
    data["k"] = pd.array(np.where(INDICES == 4, None, INDICES % 3), "Int8")
    data.loc[data.k == 0, "z"] = -2
    names = rdpd.Regression.from_formula("y ~ C(k) + np.log(z + 1)", data, missing="drop").fit(0).names
    assert names[:-1] == ["Intercept", "C(k)[T.2]", "np.log(z + 1)"]


@pytest.mark.parametrize(
    ("formula", "suggestion"),
    [
        ("y ~ x + x**2", "I(x**2)"),
        ("y ~ x^2", "I(x**2)"),
        ("y ~ x + x*x", "I(x**2)"),
        ("y**2 ~ x", "I(y**2)"),
        ("y ~ (x - 3)**2", "I((x - 3)**2)"),
        ("y ~ np.log(x)^3", "I(np.log(x)**3)"),
        ("y ~ I(x^2)", "I(x**2)"),
    ],
)
def test_power_of_one_term_suggests_identity_function(data, formula, suggestion):
    with pytest.raises(ValueError, match=re.escape(suggestion)):
        rdpd.Regression.from_formula(formula, data)


def test_power_of_sum_gives_interactions(data):
    for formula in "y ~ (x + z)**2", "y ~ .^2":
        assert_allclose(build_design(formula, data[["x", "z", "y"]]), np.c_[data.x, data.z, data.x * data.z])
    with pytest.raises(ValueError, match=r"I\(z\*\*2\)"):
        rdpd.Regression.from_formula("y ~ x", data, scale="~ z**2")


@pytest.mark.parametrize(
    "convert",
    [pl.from_pandas, pa.table, lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"), pd.DataFrame.copy],
)
def test_times_keep_their_zone(data, convert):
    data["t"] = pd.date_range("2020-01-01", periods=30, freq="5h", tz="Asia/Tokyo").where(INDICES != 3)
    design = build_design("y ~ I(t.dt.hour)", convert(data), missing="drop")
    assert_array_equal(design[:, 0], np.delete(5 * INDICES % 24, 3))


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_dates_have_datetime_attributes(convert):
    columns = {"day": [datetime.date(2020, 1, 1 + index) for index in range(30)], "y": NOISE}
    assert_array_equal(build_design("y ~ I((day - day.min()).dt.days)", convert(columns))[:, 0], INDICES)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_similar_labels_require_explicit_factor(data, dtype):
    data["region"] = pd.Series(["south", "South", "south ", "north", "east"] * 6, dtype=dtype)
    with pytest.raises(ValueError, match=r"'region' has the labels 'south', 'South', 'south ',.*C\(region\)"):
        rdpd.Regression.from_formula("y ~ region", data)
    assert build_design("y ~ C(region)", data).shape == (30, 4)
    with pytest.warns(rdpd.DataWarning, match="y has the labels .*'South'"):
        rdpd.Regression.from_formula("region ~ z", data, "multinomial")
    with pytest.warns(rdpd.DataWarning, match="groups has the labels .*'south '"):
        rdpd.Regression(data.x, data.y, groups=data.region)


@pytest.mark.parametrize("name", ["dose_\N{MICRO SIGN}g", "area_m\N{SUPERSCRIPT TWO}", "class", "p", "it's"])
def test_quoted_name_works_inside_function(data, name):
    frame = pd.DataFrame({name: 1.0 + INDICES, "y": data.y})
    fit = rdpd.Regression.from_formula(f"y ~ np.log(`{name}`)", frame, offset=f"np.sqrt(`{name}`)").fit(0)
    offset = np.sqrt(frame[name])
    slope, intercept = np.polyfit(np.log(frame[name]), data.y - offset, 1)
    assert_allclose(fit.predict(frame), offset + intercept + slope * np.log(frame[name]))


@pytest.mark.parametrize("name", ["dose_\N{MICRO SIGN}g", "dose_\N{GREEK SMALL LETTER MU}g"])
def test_unquoted_name_matches_column_up_to_unicode_form(data, name):
    frame = pd.DataFrame({"dose_\N{MICRO SIGN}g": 1.0 + INDICES, "y": data.y})
    assert_allclose(build_design(f"y ~ np.log({name})", frame)[:, 0], np.log(1 + INDICES))


def test_decimals_mixed_with_integer_are_numeric(data):
    data["price"] = [7, None, *(Decimal(index) / 4 for index in range(28))]
    assert_array_equal(build_design("y ~ price", data, missing="drop")[:, 0], [7, *INDICES[:28] / 4])


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, lambda frame: dd.from_pandas(frame, npartitions=2)])
def test_empty_column_is_named(data, convert):
    data.loc[:14, "z"] = np.nan  # empty in one partition only
    frame = convert(data.drop(columns="g").assign(**{"Unnamed: 2": np.nan}))
    with pytest.raises(ValueError, match=r"no values in column 'Unnamed: 2'\."):
        rdpd.Regression.from_formula("y ~ .", frame, missing="drop")
    with pytest.raises(ValueError, match=r"no values in column 'Unnamed: 2' of X\."):
        rdpd.Regression(frame.drop(columns="y"), frame["y"], missing="drop")
