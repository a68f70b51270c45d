"""Validation of series inputs: indexes, gaps and invalid arguments."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import rdpd

Y = np.rint(20 + signal.lfilter([1], [1, -0.6], 3 * np.random.default_rng(0).standard_normal(120)))
MODELS = {
    "AR": rdpd.AR,
    "PoissonAR": rdpd.PoissonAR,
    "GARCH": rdpd.GARCH,
    "Diffusion": lambda x: rdpd.Diffusion(x, 1),
    "Markov": lambda x: rdpd.Markov(x, lambda x, a: stats.poisson(a + x / 2), {"a": 5}),
    "MarkovChain": rdpd.MarkovChain,
}
DAYS = pd.date_range("2020-01-01", periods=121)


@pytest.mark.parametrize("build_model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(
    ("series", "message"),
    [
        (pd.Series(Y, DAYS.delete(50)), "1 gap: 2020-02-19 00:00:00 is followed by 2020-02-21"),
        (pd.Series(Y).drop([7, 30]), "2 gaps: 6 is followed by 8"),
        (pd.Series(Y, pd.period_range("2000-01", periods=121, freq="M").delete(3)), "gap"),
        (pd.Series(Y, pd.bdate_range("2020-01-01", periods=140).delete(range(50, 70))), "gap"),
        (pd.Series(Y, DAYS[:0:-1]), "unsorted"),
        (pd.Series(Y, DAYS[:0:-1].date), "unsorted"),
        (pd.Series(Y, DAYS[:0:-1].strftime("%Y-%m-%d")), "unsorted"),
        (pd.Series(Y, DAYS[:0:-1].strftime("%Y-%m-%dT%H:%M:%SZ")), "unsorted"),
        (pd.Series(Y, DAYS.delete(50).strftime("%Y-%m-%d")), "1 gap: 2020-02-19"),
        (pd.Series(Y, pd.period_range("2000-01", periods=121, freq="M").delete(3).astype(str)), "1 gap"),
        (pd.Series(Y, DAYS[:60].repeat(2)), "repeats"),
        (np.where(np.arange(120) == 4, np.nan, Y), "missing or infinite values at 4"),
        (pd.Series(Y, dtype="Int64").mask(np.arange(120) // 3 == 2), "missing or infinite values at 6, 7, 8,"),
        (np.where(np.arange(120) == 4, np.inf, Y), "finite"),
        (Y[:2], "too short"),
        ([], "too short"),
    ],
)
def test_invalid_series_raise_value_error(build_model, series, message):
    with pytest.raises(ValueError, match=message):
        build_model(series)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-31", periods=123, freq="ME", name="month"),
        pd.DatetimeIndex(pd.date_range("2020-01-01", periods=123, freq="QS").to_numpy()),
        pd.date_range("2020-02-01", periods=123, tz="Europe/London"),
        pd.bdate_range("2020-01-01", periods=123),
        pd.period_range("2000-01", periods=123, freq="2M"),
        pd.timedelta_range("0s", periods=123, freq="5min"),
        pd.Index(DAYS[0].date() + pd.Timedelta(days=k) for k in range(123)),
        pd.period_range("2000-01", periods=123, freq="M").astype(str),
        pd.date_range("2020-01-01", periods=123).strftime("%Y-%m-%d"),
        pd.RangeIndex(1800, 2046, 2),
        pd.Index(np.arange(123) / 4),
    ],
)
def test_a_regular_index_is_continued(index):
    forecast = rdpd.AR(pd.Series(Y, index[:120])).fit().forecast(3)
    assert forecast.index.equals(index[120:])
    assert forecast.index.name == index.name


@pytest.mark.parametrize(
    "index", [pd.bdate_range("2020-01-01", periods=123).delete([9, 40, 41]), [f"t{k}" for k in range(120)]]
)
def test_trading_days_and_labels_count_as_consecutive(index):
    estimate = rdpd.AR(pd.Series(Y, index)).fit()
    assert_allclose(estimate.params, rdpd.AR(Y).fit().params)
    assert list(estimate.forecast(2).index) == [1, 2]


@pytest.mark.parametrize("name", ["AR", "PoissonAR", "Diffusion", "Markov"])
def test_estimate_is_independent_of_container_type(name):
    expected = MODELS[name](Y).fit().params
    for series in Y.astype(int).tolist(), Y.astype(np.float32), Y[:, None], pl.Series(Y), pd.Series(Y, dtype="Int64"):
        assert_allclose(MODELS[name](series).fit().params, expected)


@pytest.mark.parametrize("name", ["AR", "PoissonAR", "Diffusion", "Markov"])
def test_append_rows_equals_fitting_the_whole_series(name):
    whole = pd.Series(Y, DAYS[:120])
    for new in whole[100:], Y[100:]:
        extended = MODELS[name](whole[:100]).append_rows(new)
        assert_allclose(extended.fit().params, MODELS[name](whole).fit().params, 1e-5, 1e-7)
        assert extended.fit().weights.index.equals(whole.index)
    assert MODELS[name](Y).append_rows(20).rows == extended.rows + 1
    with pytest.raises(ValueError, match="gap"):
        MODELS[name](whole[:100]).append_rows(whole[105:])


def test_appended_covariates_are_matched_by_name():
    X = pd.DataFrame(np.random.default_rng(0).standard_normal((120, 2)), columns=["u", "v"])
    extended = rdpd.AR(Y[:100], X=X[:100]).append_rows(Y[100:], X[100:][["v", "u"]])
    assert_allclose(extended.fit().params, rdpd.AR(Y, X=X).fit().params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rdpd.AR(Y, 0), ValueError, "order must be a positive integer"),
        (lambda: rdpd.AR(Y, 60), ValueError, "too short for order 60, which needs at least 122"),
        (lambda: rdpd.AR(Y, 10**12), ValueError, "too short"),
        (lambda: rdpd.AR(Y, family="poisson"), ValueError, "Use PoissonAR"),
        (lambda: rdpd.AR(Y, family="weibull_min"), ValueError, "location-scale"),
        (lambda: rdpd.AR(Y, X=Y[1:]), ValueError, "must match"),
        (lambda: rdpd.AR(Y, X={"lag1": np.arange(120)}), ValueError, "Rename"),
        (lambda: rdpd.AR(Y, X=np.arange(120)).fit().forecast(2), TypeError, "X must give them"),
        (lambda: rdpd.AR(Y, X=np.arange(120)).fit().forecast(2, X=[1]), ValueError, "one for each of the 2"),
        (lambda: rdpd.AR(Y).fit().forecast(0), ValueError, "steps must be"),
        (lambda: rdpd.AR(Y).fit().forecast(10**12), ValueError, "steps must be"),
        (lambda: rdpd.AR(Y).fit().forecast(2, 95), ValueError, "level"),
        (lambda: rdpd.AR(Y).fit().forecast(2, dt=1), TypeError, "no use for 'dt'"),
        (lambda: rdpd.AR(Y).fit().predict(Y), TypeError, "use forecast"),
        (lambda: rdpd.PoissonAR(Y + 0.5), ValueError, "whole number"),
        (lambda: rdpd.PoissonAR(0 * Y), ValueError, "all zero"),
        (lambda: rdpd.GARCH(0 * Y), ValueError, "constant"),
        (lambda: rdpd.GARCH(np.arange(50) == 7), ValueError, "All but 1 of the values of y are ties"),
        (lambda: rdpd.GARCH(1e305 * Y), ValueError, "limited to"),
        (lambda: rdpd.AR(np.arange(2e6), 900_000), ValueError, "order must be below 2,000"),
        (lambda: rdpd.AR(pd.Series(Y), X=pd.Series(Y)[::-1]), ValueError, "different indexes"),
        (lambda: rdpd.AR(Y, X={"u": np.r_[np.nan, Y[1:]]}), ValueError, "column 'u' of X has missing .* at 0, but"),
        (lambda: rdpd.MarkovChain(np.ones(9)), ValueError, "constant"),
        (lambda: rdpd.Diffusion(np.ones(9), 1, "cir"), ValueError, "constant"),
        (lambda: rdpd.Diffusion(Y, 0), ValueError, "dt must be positive"),
        (lambda: rdpd.Diffusion(Y, np.arange(119) - 1), ValueError, "at positions 0, 1"),
        (lambda: rdpd.Diffusion(Y, np.ones(120)), ValueError, "each of the 119 steps"),
        (lambda: rdpd.Diffusion(Y - 20, 1, "cir"), ValueError, "must be positive"),
        (lambda: rdpd.Diffusion(Y, 1, "gmb"), ValueError, "Did you mean 'gbm'"),
        (lambda: rdpd.Diffusion(Y, 1, "ou", drift=np.sin), TypeError, "either process"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", MODELS)
def test_new_values_are_accepted_in_any_container(name):
    months = pd.period_range("2000-01", periods=130, freq="M")
    label = "y" if "AR" in name else "x"
    posterior = MODELS[name](pd.Series(Y, months[:120])).sample(draws=200, rng=0)
    new = Y[10:20]
    expected = posterior.predict(**{label: new})
    assert expected.index.equals(months[120:])
    for container in (
        pl.Series(new),
        pl.DataFrame({"v": new}),
        pd.DataFrame(new, months[120:]),
        new[:, None].astype(int),
    ):
        assert_allclose(posterior.predict(**{label: container}), expected)
    assert_allclose(posterior.predict(**{label: np.array(new[0])}), expected[:1])
    assert len(posterior.predict(**{label: []})) == 0
    assert posterior.update(pl.Series(new), rng=0).forecast().index[0] == months[-1] + 1
    with pytest.raises(ValueError, match="which end at 2009-12; theirs start at 2009-03"):
        posterior.update(pd.Series(new, months[110:120]))


@pytest.mark.parametrize("x", [np.full(40, 3.0), np.arange(40.0)])
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_exact_transition_raises_value_error(x, alpha):
    start = {"a": 0, "b": 0, "sd": 2}
    bounds = {"sd": (0, None)}
    with pytest.raises(ValueError, match="The fit is exact"):
        rdpd.Markov(x, lambda x, a, b, sd: stats.norm(a + b * x, sd), start, bounds=bounds).sample(alpha)


def test_forecast_rejects_covariates_of_other_dates(rng):
    X = pd.DataFrame({"a": rng.normal(size=102)}, pd.date_range("2024", periods=102))
    fit = rdpd.AR(X.a[:100] + rng.normal(size=100), X=X[:100]).fit()
    assert fit.forecast(2, X=X[100:]).equals(fit.forecast(2, X=X[100:].reset_index(drop=True)))
    for misdated in X[:2], X[100:][::-1]:
        with pytest.raises(ValueError, match="times that follow 2024-04-09"):
            fit.forecast(2, X=misdated)


def test_large_origin_relative_to_spread_raises_value_error():
    with pytest.raises(ValueError, match="Subtract a typical value"):
        rdpd.Diffusion(4e11 + Y, 1, drift=lambda x, a: a * x, diffusion=lambda x, s: s, start={"a": 1, "s": 1})
