"""Tests of model construction and prediction from formulas."""

import pickle
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import rdpd


@pytest.fixture
def data(rng):
    frame = pd.DataFrame({"x": rng.gamma(3, size=90), "g": list("uvw") * 30, "k": np.arange(90) % 4})
    frame["years"] = rng.uniform(1, 3, 90)
    frame["y"] = np.log(frame.x) + (frame.g == "v") + rng.normal(size=90)
    frame["count"] = rng.poisson(frame.years * np.exp(0.3 * frame.x))
    return frame.set_axis([f"r{index}" for index in range(90)])


@pytest.mark.parametrize(
    "formula", ["y ~ x + g", "y ~ np.log(x) * g + C(k)", "y ~ g + x - 1", "y ~ 1", "np.exp(y) ~ x"]
)
def test_least_squares_agrees_with_statsmodels(data, formula):
    fit = rdpd.Regression.from_formula(formula, data).fit(0)
    expected = smf.ols(formula, data).fit()
    assert_allclose(fit.summary()["estimate"][expected.params.index], expected.params)
    pd.testing.assert_series_equal(fit.predict(data[5:9]), expected.predict(data[5:9]))


def test_stateful_terms_and_caller_variables_are_stored(data):
    def apply_tanh(values):
        return np.tanh(values)

    fit = rdpd.Regression.from_formula("y ~ center(x) + apply_tanh(years) + bs(years, df=3)", data).fit()
    assert_allclose(fit.predict(data[:4]), fit.predict()[:4])
    posterior = rdpd.Regression.from_formula("y ~ center(np.log(x)) + g", data).sample(rng=0)
    unpickled = pickle.loads(pickle.dumps(posterior))
    assert_allclose(unpickled.predict(data[:2]), unpickled.predict()[:2])


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"g": pl.Enum(list("uvwz"))}),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"g": pd.CategoricalDtype(list("auvw")), "x": object}),
        lambda frame: frame.set_axis([0] * 90),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict(),
    ],
)
def test_data_frame_types_give_same_fit(data, convert):
    expected = rdpd.Regression.from_formula("y ~ x + g + C(k)", data).fit()
    fit = rdpd.Regression.from_formula("y ~ x + g + C(k)", convert(data)).fit()
    assert fit.names == expected.names
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit.predict(convert(data)), expected.predict())


def test_offset_column_is_read_from_prediction_data(data):
    data["exposure"] = np.log(data.years)
    fit = rdpd.Regression.from_formula("count ~ x", data, "poisson", offset="exposure", groups="k").fit()
    assert_allclose(fit.predict(data[:3]), data.years[:3] * np.exp(fit.params[0] + fit.params[1] * data.x[:3]))
    with pytest.raises(ValueError, match="fitted with 'offset'"):
        fit.predict(data[["x"]])


def test_scale_formula_matches_scale_design(data):
    fit = rdpd.Regression.from_formula("y ~ x", data, scale="~ g").fit()
    assert fit.names[2:] == ["scale:Intercept", "scale:g[T.v]", "scale:g[T.w]"]
    dummies = pd.get_dummies(data.g, drop_first=True)
    assert_allclose(fit.params, rdpd.Regression(data.x, data.y, scale_X=dummies).fit().params)


def test_class_labels_name_probability_columns(data):
    probabilities = rdpd.Regression.from_formula("g ~ y", data, "multinomial").fit().predict(data)
    assert list(probabilities.columns) == list("uvw")
    assert probabilities["v"][data.g == "v"].mean() > probabilities["v"][data.g != "v"].mean() + 0.05


def test_quoted_column_names_allow_special_characters(data):
    data = data.rename(columns={"x": "dose (mg)", "years": "<b>x</b>"})
    fit = rdpd.Regression.from_formula("y ~ `dose (mg)` + `<b>x</b>`", data).fit()
    assert fit.names[1:3] == ["dose (mg)", "<b>x</b>"]
    assert_allclose(fit.predict(data), fit.predict())


def test_dot_expands_to_all_other_columns(data):
    assert rdpd.Regression.from_formula("y ~ .", data[["x", "y", "k"]]).fit().names == ["Intercept", "x", "k", "scale"]


@pytest.mark.parametrize("term", ["g", "C(g)"])
def test_unseen_level_is_reported_in_error(data, term):
    fit = rdpd.Regression.from_formula(f"y ~ x + {term}", data).fit()
    with pytest.raises(ValueError, match="'g' has the level 'z'.*'u', 'v', 'w'"):
        fit.predict(data.assign(g="z"))
    with pytest.raises(TypeError, match="'x' must be numeric"):
        fit.predict(data.assign(x="1,5"))


def test_numbers_stored_as_text_require_explicit_factor(data):
    data["dose"] = (["1,5", "2,25", " 3", "n/a", "7"] * 18)[:90]
    with pytest.raises(ValueError, match="'dose' looks like numbers.*'1,5'"):
        rdpd.Regression.from_formula("y ~ dose", data)
    assert len(rdpd.Regression.from_formula("y ~ C(dose)", data).fit().names) == 6


@pytest.mark.parametrize("template", ["\N{MINUS SIGN}{}", "({})", "{}-", "-${}", "{} €"])
def test_formatted_numbers_are_not_implicit_factors(data, template):
    data["amount"] = ["3", *(template.format(f"{value:.2f}") for value in data.x[1:])]
    example = re.escape(repr(data.amount.iloc[1]))
    with pytest.raises(ValueError, match=f"'amount' looks like numbers stored as text, such as {example}"):
        rdpd.Regression.from_formula("y ~ amount", data)
    with pytest.raises(TypeError, match=f"holds text, such as {example}"):
        rdpd.Regression.from_formula("amount ~ x", data)


@pytest.mark.parametrize(("label", "message"), [("", "blank label ''"), ("u\N{ZERO WIDTH SPACE}", "differ only in")])
def test_invisible_label_requires_explicit_factor(data, label, message):
    data.loc[["r0", "r3"], "g"] = label
    with pytest.raises(ValueError, match=message):
        rdpd.Regression.from_formula("y ~ g", data)
    assert len(rdpd.Regression.from_formula("y ~ C(g)", data).fit(0).names) == 5


def test_dates_are_not_implicit_factors(data):
    data["day"] = pd.date_range("2020-01-01", periods=90)
    with pytest.raises(TypeError, match="'day' holds times"):
        rdpd.Regression.from_formula("y ~ day", data)
    with pytest.raises(ValueError, match="'day' looks like dates stored as text, such as '2020-01-01'"):
        rdpd.Regression.from_formula("y ~ day", data.astype({"day": str}))
    with pytest.raises(ValueError, match=r"in rows 2020-01-05\."):
        rdpd.Regression.from_formula("y ~ x", data.assign(x=data.x.drop("r4")).set_index("day"))


def test_dotted_column_names_require_no_quotes(data):
    renamed_data = data.rename(columns={"x": "Lot.Area", "k": "k.1", "y": "sale.price"})
    fit = rdpd.Regression.from_formula("sale.price ~ np.log(Lot.Area) + C(k.1) + Lot.Area", renamed_data).fit(0)
    assert_allclose(fit.predict(renamed_data), smf.ols("y ~ np.log(x) + C(k) + x", data).fit().fittedvalues)


def test_offset_accepts_expression(data):
    fit = rdpd.Regression.from_formula("count ~ x", data, "poisson", offset="np.log(years)").fit(0)
    expected = smf.poisson("count ~ x", data, exposure=data.years).fit(disp=0)
    assert_allclose(fit.params, expected.params, rtol=1e-6)
    assert_allclose(fit.predict(data[:5]), expected.predict()[:5], rtol=1e-6)


def test_unreferenced_columns_and_variables_are_ignored(data):
    # These locals and the added columns have the names of formula functions and arguments, and must be ignored.
    C = 2.0  # noqa: F841
    scale = 2.0  # noqa: F841
    model = rdpd.Regression.from_formula("y ~ bs(x, df=3) + C(k) + scale(years)", data.assign(df=np.nan, bs=np.nan))
    assert (model.rows, len(model.fit(0).names)) == (90, 9)


def test_caller_variable_is_aligned_with_data_rows(data):
    years = data.pop("years")
    backwards = data.x[::-1]  # noqa: F841
    data.loc["r3", "x"] = np.nan
    fit = rdpd.Regression.from_formula("y ~ I(x * years)", data, missing="drop").fit(0)
    assert_allclose(fit.params[:2], smf.ols("y ~ I(x * years)", data.assign(years=years)).fit().params)
    with pytest.raises(ValueError, match="lack the column 'years'"):
        fit.predict(data.fillna(1))
    with pytest.raises(ValueError, match="data and 'backwards' have different indexes"):
        rdpd.Regression.from_formula("y ~ backwards", data)


def test_unseen_computed_level_is_rejected(data):
    fit = rdpd.Regression.from_formula("y ~ C(k // 2) + pd.cut(years, [1, 2, 3])", data).fit()
    with pytest.raises(ValueError, match="level 4, which the fit didn't see. Its levels are 0, 1"):
        fit.predict({"k": [8], "years": [1.5]})
    with pytest.raises(ValueError, match="Missing values in the term 'pd.cut"):
        fit.predict({"k": [1], "years": [7.0]})


def test_dict_columns_preserve_their_types(data):
    columns = {"y": data.y.to_numpy(), "k": pd.Categorical(data.k), "x": [Decimal(x) for x in data.x]}
    fit = rdpd.Regression.from_formula("y ~ k + x", columns).fit(0)
    assert_allclose(fit.params[:-1], smf.ols("y ~ C(k) + x", data).fit().params)
    with pytest.raises(ValueError, match="column named '1'"):
        rdpd.Regression.from_formula("y ~ .", {"y": data.y, 0: data.x, 1: data.years})


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("y ~ yaers", ValueError, "Did you mean 'years'"),
        ("~ x", ValueError, "must look like"),
        ("y ~ x +* g", ValueError, "can't be read"),
        ("g ~ x", TypeError, "holds text"),
        ("y ~ np.log(yaers)", ValueError, "Did you mean 'years'"),
        ("y ~ x + offset(years)", ValueError, "as an option"),
        ("y ~ C(np.where(k > 0, k, np.nan))", ValueError, "Missing values in the term.*rows 'r0', 'r4'"),
        ("y ~ C(x):C(years)", ValueError, r"limited to 2,000 columns; the term 'C\(x\):C\(years\)' alone has 7,921"),
        ("y ~ np.log(k)", ValueError, r"Infinite values in column 'np.log\(k\)'"),
    ],
)
def test_invalid_formula_raises_descriptive_error(data, formula, error, message):
    with pytest.raises(error, match=message):
        rdpd.Regression.from_formula(formula, data)
