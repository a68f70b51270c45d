"""Tests that the same values give the same result in every container and dtype."""

import subprocess
import sys
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rdpd

ROW_COUNT = 60
LEVELS = ["low", "medium", "high"]  # not in sorted order
INTEGER_DTYPES = ["int8", "uint8", "int16", "uint32", "int64", "uint64", "float16", "float32", "float64"]
FLOAT_DTYPES = ["float32", "float64"]
INDICES = np.arange(30)
NOISE = np.sin(7 * INDICES)


def to_arrow(column):
    """Return a masked array as an Arrow array. Text becomes a dictionary with the order of `LEVELS`."""
    if column.dtype.kind != "U":
        return pa.array(column.data, mask=column.mask)
    return pa.DictionaryArray.from_arrays(pa.array(list(map(LEVELS.index, column.data)), mask=column.mask), LEVELS)


def to_polars(column):
    return (
        pl.Series(column.tolist(), dtype=pl.Enum(LEVELS)) if column.dtype.kind == "U" else pl.Series(to_arrow(column))
    )


def to_nullable(column):
    if column.dtype.kind == "U":
        return pd.Series(pd.Categorical(column.tolist(), LEVELS))
    return pd.Series(pd.array(column.data.astype(np.float32) if column.dtype == np.float16 else column.data)).mask(
        column.mask
    )


def to_decimals(column):
    if column.dtype.kind == "U":
        return pd.Categorical(column.tolist(), LEVELS)
    return [None if value is None else Decimal(value) for value in column.tolist()]


def to_chunked(column):
    return pa.chunked_array([to_arrow(column[:25]), to_arrow(column[25:])])


def keep_level_order(convert):
    """Return `convert` for a container without categories, with text passed as a Categorical instead."""
    return lambda column: pd.Categorical(column.tolist(), LEVELS) if column.dtype.kind == "U" else convert(column)


# The conversion of each masked column, and of the dict of converted columns.
CONTAINERS = {
    "masked": (keep_level_order(np.ma.copy), dict),
    "masked_object": (keep_level_order(lambda column: column.astype(object)), dict),
    "list": (keep_level_order(np.ma.MaskedArray.tolist), dict),
    "decimal": (to_decimals, pd.DataFrame),
    "pandas": (lambda column: to_arrow(column).to_pandas(), pd.DataFrame),
    "pandas_nullable": (to_nullable, pd.DataFrame),
    "pandas_arrow": (lambda column: pd.arrays.ArrowExtensionArray(to_chunked(column)), pd.DataFrame),
    "polars": (to_polars, pl.DataFrame),
    "polars_dict": (to_polars, dict),
    "arrow_table": (to_chunked, pa.table),
    "arrow_batch": (to_arrow, pa.record_batch),
}


def simulate_columns(rng):
    """Return masked columns whose values are exact in every dtype that they are given."""
    age, hours, exposure = rng.integers([20, 10, 1], [80, 60, 5], (ROW_COUNT, 3)).T
    columns = {
        "age": age,
        "hours": hours,
        "exposure": exposure,
        "dose": rng.integers(1, 200, ROW_COUNT) / 8,
        "flag": rng.random(ROW_COUNT) < 0.5,
        "grade": rng.choice(LEVELS, ROW_COUNT),
        "y": np.round(64 * (age * hours / 1000 + rng.normal(size=ROW_COUNT))) / 64,
    }
    return {name: np.ma.masked_array(values, rng.random(ROW_COUNT) < 0.03) for name, values in columns.items()}


def fit_models(columns, build_frame):
    """Return the names and estimates of a formula model, a matrix model and a model of classes."""
    frame = build_frame(columns)
    X = build_frame({name: columns[name] for name in ("age", "dose", "flag")})
    options = {"missing": "drop", "weights": frame["exposure"]}
    models = [
        rdpd.Regression.from_formula("y ~ age:hours + np.log(dose) + flag + grade", frame, **options),
        rdpd.Regression(X, frame["y"], groups=frame["hours"], **options),
        rdpd.Regression(X, frame["grade"], "multinomial", missing="drop"),
    ]
    fits = [model.fit(0) for model in models]
    return [fit.names for fit in fits], np.concatenate([[*fit.params, *fit.se, fit.model.dropped] for fit in fits])


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_same_values_give_same_fit(container, seed):
    rng = np.random.default_rng([seed, list(CONTAINERS).index(container)])
    columns = simulate_columns(rng)
    plain_columns = {
        name: keep_level_order(lambda c: c.astype(float).filled(np.nan))(columns[name]) for name in columns
    }
    expected_names, expected = fit_models(plain_columns, dict)
    for name, column in columns.items():
        if column.dtype.kind in "if":
            columns[name] = column.astype(rng.choice(INTEGER_DTYPES if column.dtype.kind == "i" else FLOAT_DTYPES))
    convert, build_frame = CONTAINERS[container]
    names, actual = fit_models({name: convert(column) for name, column in columns.items()}, build_frame)
    assert names == expected_names
    assert "grade[T.medium]" in names[0]
    assert "grade[T.high]" in names[0]
    assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("container", ["masked", "pandas_nullable", "pandas_arrow", "polars", "arrow_table"])
def test_other_models_read_every_container(container):
    convert, build_frame = CONTAINERS[container]
    x = np.ma.masked_array(4 * INDICES, np.zeros(30, bool), "int8")
    y = np.ma.masked_array(np.round(64 * NOISE + 8 * INDICES) / 64, np.zeros(30, bool), "float32")

    def compute_estimates(X, y):
        nonlinear = rdpd.Nonlinear(X, y, lambda X, a, b: a + b * X["x"] ** 2, {"a": 0, "b": 1e-3}).fit()
        quantile = rdpd.QuantileRegression(X, y, 0.5).fit()
        appended = rdpd.Regression(X, y).append_rows(X, y).fit()
        results = [nonlinear.predict(X), quantile.predict(X), appended.params, rdpd.AR(y, 1).fit().params]
        return np.concatenate(results)

    expected = compute_estimates({"x": x.data.astype(float)}, y.data.astype(float))
    assert_array_equal(compute_estimates(build_frame({"x": convert(x)}), convert(y)), expected)


@pytest.mark.parametrize("labels", [np.array([1, 2, 3, -9]), np.array(["a", "b", "c", "-9"])])
def test_masked_labels_are_missing(labels):
    y = np.ma.masked_array(labels[INDICES % 4], INDICES % 4 == 3)
    model = rdpd.Regression(NOISE, y, "multinomial", missing="drop")
    assert (model.dropped, model.data.outcomes) == (7, labels[:3].tolist())
    model = rdpd.Regression.from_formula("y ~ x", {"x": NOISE, "y": INDICES}, groups=y, missing="drop")
    assert (model.dropped, model.data.group_labels) == (7, labels[:3].tolist())
    for call in lambda: rdpd.MarkovChain(y), lambda: rdpd.DPDClassifier().fit(NOISE[:, None], y):
        with pytest.raises(ValueError, match="(?i)missing.*3, 7"):
            call()


@pytest.mark.parametrize("convert", [pl.Series, pa.array, list, lambda values: pd.array(values, "Int64")])
def test_large_integer_labels_stay_distinct_beside_missing_values(convert):
    groups = convert([None, *(2**60 + index % 5 for index in range(29))])
    model = rdpd.IID(NOISE, groups=groups, missing="drop")
    assert model.data.group_labels == [2**60 + index for index in range(5)]


@pytest.mark.parametrize("convert", [pa.table, lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)])
def test_dictionary_of_integers_is_a_factor(convert):
    codes = pd.Categorical(10 * (INDICES % 3), [20, 0, 10])
    expected = rdpd.Regression.from_formula("y ~ k", {"k": codes, "y": NOISE}).fit()
    data = convert({"k": pa.array(codes), "y": NOISE})
    fit = rdpd.Regression.from_formula("y ~ k", data).fit()
    assert fit.names == ["Intercept", "k[T.0]", "k[T.10]", "scale"]
    assert_array_equal(fit.predict(data), expected.predict())
    with pytest.raises(TypeError, match="is categorical"):
        rdpd.Regression(data["k"], NOISE)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, "b", "a"] * 10, pa.string_view()),
        pd.PeriodIndex([None, "2020-02", "2020-01"] * 10, freq="M"),
        np.ma.masked_equal(np.array([b"-", b"b", b"a"] * 10), b"-"),
    ],
)
def test_uncommon_label_types_are_factors(column):
    model = rdpd.Regression.from_formula("y ~ g", {"g": column, "y": NOISE}, missing="drop")
    assert_array_equal(model.data.rows.matrices["X"][:, 0], [1, 0] * 10)


def test_polars_categorical_has_sorted_levels():
    data = pl.DataFrame({"g": pl.Series(list("wvu") * 10, dtype=pl.Categorical), "y": NOISE})
    assert rdpd.Regression.from_formula("y ~ g", data).fit().names[1:3] == ["g[T.v]", "g[T.w]"]


@pytest.mark.parametrize("dtype", [pl.Int128, pl.Decimal(10, 2)])
def test_polars_numbers_that_numpy_lacks_are_read(dtype):
    fit = rdpd.Regression(pl.Series(INDICES).cast(dtype), NOISE).fit()
    assert_array_equal(fit.params, rdpd.Regression(INDICES, NOISE).fit().params)


def test_arrow_table_is_matched_by_name_at_prediction():
    table = pa.table({"a": INDICES, "b": np.cos(INDICES), "y": NOISE})
    fit = rdpd.Regression(table.select(["a", "b"]), table.select(["y"])).fit()
    assert_allclose(fit.predict(table.select(["y", "b", "a"])), fit.predict())


def test_lazy_frame_is_refused_with_remedy():
    frame = pl.LazyFrame({"x": INDICES, "y": NOISE})
    fit = rdpd.Regression(frame.select("x").collect(), NOISE).fit()
    for call in (
        lambda: rdpd.Regression.from_formula("y ~ x", frame),
        lambda: rdpd.Regression(frame, NOISE),
        lambda: rdpd.QuantileRegression(frame, NOISE, 0.5),
        lambda: rdpd.IID(frame.select("y")),
        lambda: rdpd.MarkovChain(frame.select("x")),
        lambda: fit.predict(frame),
    ):
        with pytest.raises(TypeError, match=r"LazyFrame.*collect\(\)"):
            call()


def test_dask_frame_is_refused_by_model_that_needs_rows_in_memory():
    frame = dd.from_dict({"x": INDICES, "y": NOISE}, 2)
    with pytest.raises(TypeError, match=r"X is a Dask collection.*compute\(\)"):
        rdpd.SmoothRegression(frame[["x"]], NOISE)
    with pytest.raises(TypeError, match=r"data is a Dask collection.*compute\(\)"):
        rdpd.QuantileRegression.from_formula("y ~ x", frame, 0.5)


@pytest.mark.slow
def test_polars_input_does_not_require_pyarrow():
    script = """
import datetime, sys
sys.modules["pyarrow"] = None
import polars as pl, rdpd
times = pl.Series([datetime.datetime(2020, 1, 1, hour) for hour in range(20)]).dt.replace_time_zone("Asia/Tokyo")
grades = pl.Series(["a", "b"] * 10, dtype=pl.Enum(["b", "a"]))
data = pl.DataFrame({"t": times, "g": grades, "y": [index**2 % 7 for index in range(20)]})
print(*rdpd.Regression.from_formula("y ~ I(t.dt.hour) + g", data).fit().names)
"""
    assert "g[T.a]" in subprocess.check_output([sys.executable, "-Pc", script], text=True)
