"""Tests of posterior updates and alpha paths against refitted posteriors."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from simulators import CASES, simulate_example

import rdpd


def assert_posteriors_agree(posterior, reference):
    assert posterior.names == reference.names
    # Compare ranks, because parameters such as degrees of freedom may have no posterior mean.
    for probability in (0.15, 0.5, 0.85):
        fraction_below = (posterior.draws < np.quantile(reference.draws, probability, (0, 1))).mean((0, 1))
        # The effective size of each sample is assumed to be one third of its draw count.
        standard_error = np.sqrt(probability * (1 - probability) * 6 / posterior.draws[..., 0].size)
        assert np.abs(fraction_below - probability).max() < 4 * standard_error


@pytest.mark.parametrize(("name", "column_count"), CASES)
def test_update_agrees_with_refit(name, column_count, rng):
    data = simulate_example(name, column_count, 205, rng, contaminated=True)
    options = {key: values[:200] for key, values in data.options.items()}
    initial_data = data._replace(X=data.X[:200], y=data.y[:200], options=options)
    new_data = (data.X[200:], data.y[200:]) if column_count else (data.y[200:],)
    updated = initial_data.build_model().sample(rng=0).update(*new_data, rng=1)
    assert updated.model.rows == 205
    assert_posteriors_agree(updated, data.build_model().sample(rng=2))


def test_sequential_updates_match_conjugate_posterior(rng):
    y = rng.normal(3, 1, 60)
    posterior = rdpd.IID(y[:5], fixed={"scale": 1}).sample(0, prior=stats.norm(), calibrate=False, rng=0)
    methods = []
    for value in y[5:]:
        posterior = pickle.loads(pickle.dumps(posterior.update(value, rng=rng)))
        methods.append(posterior.method)
    assert 40 < methods.count("reweighting") < 55
    assert stats.kstest(posterior["loc"].ravel(), stats.norm(y.sum() / 61, 61**-0.5).cdf).statistic < 0.04
    assert posterior.log_marginal() == pytest.approx(stats.multivariate_normal(cov=np.eye(60) + 1).logpdf(y), abs=0.06)


def test_shifted_rows_trigger_resampling(rng):
    y = np.r_[rng.standard_normal(50), rng.normal(1.5, 1, 50)]
    updated = rdpd.IID(y[:50]).sample(rng=0).update(y[50:], rng=0)
    assert updated.method != "reweighting"
    assert_posteriors_agree(updated, rdpd.IID(y).sample(rng=1))


def test_large_sample_update_uses_reweighting(rng):
    data = simulate_example("norm", 2, 20_200, rng)
    updated = rdpd.Regression(data.X[200:], data.y[200:]).sample(rng=0).update(data.X[:200], data.y[:200], rng=0)
    assert updated.method == "reweighting"
    assert_posteriors_agree(updated, data.build_model().sample(rng=1))


def test_path_agrees_with_refits(rng):
    model = simulate_example("norm", 2, 100, rng).build_model()
    path = model.sample(rng=0).path([0.7, 0.1, 0.3, 0.4, 0.5], rng=0)
    assert [posterior.alpha for posterior in path] == [0.1, 0.3, 0.4, 0.5, 0.7]
    assert path[0.4].method == "reweighting"
    for posterior in path:
        assert_posteriors_agree(posterior, model.sample(posterior.alpha, rng=1))
    assert path.summary().loc[(0.3, "x0"), "mean"] == path[0.3].mean()[1]
    assert "x1" in repr(path)


@pytest.mark.filterwarnings("ignore::rdpd.CalibrationWarning")
def test_path_finds_tail_mass_absent_from_initial_draws(rng):
    model = rdpd.IID(rng.standard_normal(12), fixed={"scale": 1})
    options = {"calibrate": False, "rng": 0}
    initial_posterior = model.sample(0.2, prior=stats.norm(0, 3e3), **options)
    assert initial_posterior.probability(lambda loc: abs(loc) > 10) == 0
    refit = model.sample(0.55, prior=stats.norm(0, 3e3), **options)
    tail_probability = initial_posterior.path([0.55], rng=0)[0.55].probability(lambda loc: abs(loc) > 10)
    expected = refit.probability(lambda loc: abs(loc) > 10)
    assert expected > 0.05
    assert tail_probability == pytest.approx(expected, abs=0.04)


@pytest.fixture
def frame(rng):
    columns = {"x": rng.standard_normal(120), "g": ["u", "v", "w"] * 40, "w": rng.integers(1, 4, 120)}
    columns |= {"y": np.exp(rng.standard_normal(120)), "site": [f"s{index // 4}" for index in range(120)]}
    return pd.DataFrame(columns, [f"r{index}" for index in range(120)])


def update_and_fit(model, *args, **kwargs):
    """Return the updated model, and its estimates concatenated with their standard errors."""
    updated_model = model.sample(draws=8, method="laplace").update(*args, **kwargs).model
    fit = updated_model.fit()
    return updated_model, np.r_[fit.params, fit.se]


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda frame: pl.DataFrame(frame.to_dict("list"))])
def test_formula_model_update_accepts_data_frame(frame, convert):
    frame.loc[["r3", "r117"], "x"] = np.nan

    def create_model(data):
        options = {"scale": "~ x", "weights": "w", "groups": "site", "missing": "drop"}
        return rdpd.Regression.from_formula("np.log(y) ~ x + g", convert(data), **options)

    updated_model, params = update_and_fit(create_model(frame[:110]), convert(frame[110:]), missing="drop")
    full_model = create_model(frame)
    assert params == pytest.approx(np.r_[full_model.fit().params, full_model.fit().se])
    assert updated_model.dropped == 2
    assert np.array_equal(updated_model.index, full_model.index)
    expected = np.array(full_model.fit().predict(frame[:3]))
    assert np.array(updated_model.fit().predict(frame[:3])) == pytest.approx(expected)


def test_update_preserves_columns_labels_and_mean_function(frame):
    initial_rows = frame[:100]
    new_rows = frame[100:]
    category_dtype = pd.CategoricalDtype(["w", "u", "v"])

    def compute_mean(x, a, b):
        return a * np.exp(b * x)

    for create_model, new_data in [
        (lambda data: rdpd.Regression(data[["x", "w"]], data.y, "gamma"), (new_rows[["w", "x"]], new_rows.y)),
        (lambda data: rdpd.Regression(data.x, data.g.astype(category_dtype), "categorical"), (new_rows.x, new_rows.g)),
        (lambda data: rdpd.IID(pd.Categorical(data.g, dtype=category_dtype), "categorical"), (list(new_rows.g),)),
        (lambda data: rdpd.IID(data.g.astype(category_dtype), "categorical"), (list(new_rows.g),)),
        (lambda data: rdpd.IID(data[["x", "y"]], "mvn"), (new_rows[["y", "x"]],)),
        (lambda data: rdpd.IID(data.w, "binom", fixed={"n": 5}), (new_rows.w,)),
        (lambda data: rdpd.Nonlinear(data.x, data.y, compute_mean, {"a": 1, "b": 0.1}), (new_rows.x, new_rows.y)),
    ]:
        updated_model, params = update_and_fit(create_model(initial_rows), *new_data)
        full_fit = create_model(frame).fit()
        assert updated_model.fit().names == full_fit.names
        assert params == pytest.approx(np.r_[full_fit.params, full_fit.se])


def test_update_validates_new_rows(frame):
    posterior = rdpd.Regression(frame.x, frame.w, "poisson", offset=frame.x / 9).sample(draws=8, method="laplace")
    for arguments, message in [
        ({"X": [1.0], "y": [2]}, "fitted with 'offset'"),
        ({"X": [1.0, 2.0], "y": [2, -1], "offset": 0}, "got -1.0 in rows 1"),
        ({"X": [1.0], "y": [np.nan], "offset": 0}, "Missing values"),
        ({"X": [1.0], "y": [2], "offset": 0, "trials": 3}, "no use for 'trials'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            posterior.update(**arguments)
    posterior = rdpd.Regression.from_formula("x ~ g", frame).sample(draws=8, method="laplace")
    with pytest.raises(ValueError, match="lack the column 'x'"):
        posterior.update(frame[["g"]])
    with pytest.raises(ValueError, match="level 'z'"):
        posterior.update({"x": [0.0], "g": ["z"]})


def test_time_series_support_update_and_compare(rng):
    y = np.zeros(400)
    for t in range(2, 400):
        y[t] = 0.3 * y[t - 1] + 0.5 * y[t - 2] + rng.standard_normal()
    y[25::50] += 9
    updated = rdpd.AR(y[:-5], order=2).sample(method="importance", rng=0).update(y[-5:], rng=0)
    assert updated.method == "reweighting"
    assert_posteriors_agree(updated, rdpd.AR(y, order=2).sample(rng=1))
    assert rdpd.compare([rdpd.IID(y), rdpd.AR(y, order=1), updated]).index.tolist() == [2, 1, 0]


def test_update_resamples_small_data_and_records_expansion_error_for_large_data(rng):
    x, y = rng.normal(size=(2, 20_000))
    assert rdpd.Regression(x[:15], y[:15]).sample(rng=0).update([0], [0], rng=0).method != "reweighting"
    updated = rdpd.Regression(x, y).sample(rng=0).update([0], [0], rng=0)
    assert updated.method == "reweighting"
    assert 0 < updated.diagnostics.expansion_error < 4000**-0.5
