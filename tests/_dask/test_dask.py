"""Results for Dask data, compared with those for the same data in memory."""

import contextlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import rdpd

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

ROW_COUNT = 48_000
CHUNK_SIZE = 8000  # ROW_COUNT exceeds the subsample size


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def contaminated_data(rng):
    """A linear regression whose first partition consists of outliers."""
    X = rng.normal(size=(ROW_COUNT, 2)) * [1, 1000] + [0, 1e6]
    y = 1 + 2 * X[:, 0] + 0.003 * (X[:, 1] - 1e6) + rng.normal(size=ROW_COUNT)
    y[:CHUNK_SIZE] += 25
    return X, y


def convert_to_dask(value):
    return da.from_array(value, chunks=(CHUNK_SIZE, 1)[: value.ndim]) if isinstance(value, np.ndarray) else value


def build_model_pair(model_type, *data, **options):
    """Return the model of the data in memory and the model of the same data in Dask arrays."""
    dask_options = {name: convert_to_dask(value) for name, value in options.items()}
    return model_type(*data, **options), model_type(*map(convert_to_dask, data), **dask_options)


def assert_same_estimate(actual, expected, tolerance_in_se=0.01):
    assert actual.names == expected.names
    assert np.abs((actual.params - expected.params) / expected.se).max() < tolerance_in_se
    assert_allclose(actual.se, expected.se, rtol=max(tolerance_in_se / 5, 0.005))


def assert_same_posterior(actual, expected):
    """Assert agreement within 4.5 standard errors of a difference between two sets of 4,000 draws."""
    assert np.abs((actual.mean() - expected.mean()) / expected.std()).max() < 0.1
    assert_allclose(actual.std(), expected.std(), rtol=0.07)


def test_worker_restart_does_not_change_draws(contaminated_data, tmp_path):
    X, y = contaminated_data
    expected = rdpd.Regression(X, y)
    crash_trigger = tmp_path / "crash_trigger"

    def exit_if_triggered(block):
        with contextlib.suppress(FileNotFoundError):
            crash_trigger.unlink()
            os._exit(1)  # the worker exits during a pass, and Dask's Nanny restarts it
        return block

    # Even without a dashboard, the scheduler would take a fixed port for its health checks.
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **cluster_options) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.wait_for_workers(2)
        initial_workers = set(client.nthreads())
        model = rdpd.Regression(convert_to_dask(X), convert_to_dask(y).map_blocks(exit_if_triggered, meta=y[:0]))
        uninterrupted = model.sample(rng=0)
        crash_trigger.touch()
        interrupted = model.sample(rng=0)
        client.wait_for_workers(2)
        assert not crash_trigger.exists()
        assert len(set(client.nthreads()) - initial_workers) == 1
        is_outlier = interrupted.outliers().compute()
    assert_array_equal(interrupted.draws, uninterrupted.draws)
    assert_same_posterior(interrupted, expected.sample(rng=1))
    assert_array_equal(is_outlier, expected.fit().outliers())
    assert is_outlier[:CHUNK_SIZE].all()


@pytest.mark.parametrize("case", ["ml", "scale", "poisson", "gamma", "binom", "laplace", "logit", "classes"])
def test_regression_matches_in_memory_fit(case, rng):
    X = rng.normal(size=(ROW_COUNT, 2))
    uniforms = rng.uniform(size=ROW_COUNT)
    eta = 0.5 + X @ [0.4, -0.3]
    trials = rng.integers(10, 30, ROW_COUNT)
    y, options = {
        "ml": (eta + rng.normal(size=ROW_COUNT), {"weights": rng.integers(0, 4, ROW_COUNT), "offset": uniforms}),
        "scale": (eta + np.exp(uniforms) * rng.normal(size=ROW_COUNT), {"scale_X": uniforms}),
        "poisson": (rng.poisson(np.exp(eta + uniforms)), {"family": "poisson", "offset": uniforms}),
        "gamma": (rng.gamma(3, 1e5 * np.exp(eta)), {"family": "gamma"}),
        "binom": (rng.binomial(trials, special.expit(eta)), {"family": "binom", "trials": trials}),
        "laplace": (eta + rng.laplace(size=ROW_COUNT), {"family": "laplace"}),
        "logit": (uniforms < special.expit(eta), {"family": "bernoulli"}),
        "classes": (np.array(["c", "a", "b"])[(eta + rng.logistic(size=ROW_COUNT)).clip(0, 2).astype(int)], {}),
    }[case]
    if case == "classes":  # most partitions then hold one class
        options = {"family": "multinomial"}
        order = np.argsort(y, kind="stable")
        X = X[order]
        y = y[order]
    expected, actual = (
        model.fit(0 if case == "ml" else 0.5) for model in build_model_pair(rdpd.Regression, X, y, **options)
    )
    # A classifier's safeguard is estimated from a few hundred rows, which differ between the two models.
    assert_same_estimate(actual, expected, 0.4 if case in ("logit", "classes") else 0.02)
    assert_allclose(actual.predict().compute(), expected.predict(), rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("family", ["norm", "weibull_min", "poisson", "multivariate_normal"])
def test_iid_matches_in_memory_fit(family, rng):
    shape = (ROW_COUNT, 2) if family == "multivariate_normal" else ROW_COUNT
    y = rng.poisson(4, shape) if family == "poisson" else rng.weibull(3, shape)
    y[-3000:] += 50
    expected, actual = build_model_pair(rdpd.IID, y, family=family)
    assert_same_estimate(actual.fit(), expected.fit())
    posterior = actual.sample(rng=0)
    reference = expected.sample(rng=1)
    assert_same_posterior(posterior, reference)
    assert_allclose(posterior.weights.compute(), reference.weights, atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "importance"])
def test_pass_count_is_independent_of_draw_count(contaminated_data, method):
    X, y = (array[::2] for array in contaminated_data)
    reads = []
    prior = {"x0": stats.norm(1.98, 0.01)}

    def record_read(block):
        reads.append(1)
        return block

    model = rdpd.Regression(convert_to_dask(X), convert_to_dask(y).map_blocks(record_read, meta=y[:0]))
    pass_counts = []
    for draw_count in 1000, 12_000:
        reads.clear()
        posterior = model.sample(prior=prior, draws=draw_count, method=method, rng=0)
        pass_counts.append(len(reads) / 3)
    assert pass_counts[1] <= pass_counts[0] + 1 < 20
    assert_same_posterior(posterior, rdpd.Regression(X, y).sample(prior=prior, rng=1))


def test_dataframes_preserve_column_names_and_index(contaminated_data):
    frame = pd.DataFrame(contaminated_data[0], np.arange(ROW_COUNT) * 2, ["a", "b"]).assign(y=contaminated_data[1])
    frame.iloc[CHUNK_SIZE : 2 * CHUNK_SIZE + 5, 0] = np.nan  # leaves a partition empty
    dask_frame = dd.from_pandas(frame, chunksize=CHUNK_SIZE)
    expected, actual = (
        rdpd.Regression(data[["a", "b"]], data.y, missing="drop").sample(rng=0) for data in (frame, dask_frame)
    )
    actual = pickle.loads(pickle.dumps(actual))
    assert (actual.model.rows, actual.model.dropped) == (expected.model.rows, CHUNK_SIZE + 5)
    assert_same_posterior(actual, expected)
    assert_allclose(actual.mode(), expected.mode(), rtol=1e-5)
    pd.testing.assert_series_equal(actual.outliers().compute(), expected.outliers())
    pd.testing.assert_frame_equal(actual.influence().compute(), expected.influence(), rtol=0.01, atol=1e-6)
    new_rows = frame[["b", "a"]].head(50)
    dask_new_rows = dd.from_pandas(new_rows, npartitions=2)
    pd.testing.assert_series_equal(actual.predict(dask_new_rows).compute(), actual.predict(new_rows))
    pd.testing.assert_series_equal(expected.predict(dask_new_rows).compute(), expected.predict(new_rows))
    intervals = actual.predict_interval(dask_new_rows).compute()
    pd.testing.assert_frame_equal(intervals, expected.predict_interval(new_rows), rtol=0, atol=0.03)
    with pytest.raises(ValueError, match="partition 1: Missing values in column 'a'"):
        rdpd.Regression(dask_frame[["a", "b"]].partitions[:2], dask_frame.y.partitions[:2])


def test_rare_levels_match_in_memory_fit(contaminated_data):
    X, y = contaminated_data
    level = np.ones(ROW_COUNT, int)
    level[[20_001, 20_003]] = 0
    level[[30_002, 30_004]] = 2
    level[40_000:] = 3
    # Two rows that disagree by over 2.8 sd give their level two equal optima.
    y[30_004] = y[30_002] + (X[30_004] - X[30_002]) @ [2, 0.003] + 1
    expected, actual = build_model_pair(rdpd.Regression, np.c_[X, np.eye(4)[level, 1:]], y + level)
    assert_same_estimate(actual.fit(), expected.fit(), 0.05)


def test_formula_finds_levels_confined_to_few_partitions(contaminated_data, rng):
    frame = pd.DataFrame(
        {"x": contaminated_data[0][:, 0], "g": np.repeat(list("wwvvuu"), CHUNK_SIZE), "k": 1, "unused": np.nan}
    )
    frame.loc[30_001:30_040, "k"] = 7
    frame["exposure"] = rng.uniform(size=ROW_COUNT)
    frame["y"] = rng.poisson(np.exp(1 + 0.3 * frame.x + (frame.g == "v") + frame.exposure))
    frame.loc[: CHUNK_SIZE + 2, "x"] = np.nan
    dask_frame = dd.from_pandas(frame, chunksize=CHUNK_SIZE)
    options = {"offset": "exposure", "missing": "drop"}
    expected, actual = (
        rdpd.Regression.from_formula("y ~ x + np.abs(x) + g + C(k)", data, "poisson", **options).fit()
        for data in (frame, dask_frame)
    )
    assert_same_estimate(actual, expected)
    assert actual.model.dropped == CHUNK_SIZE + 3
    pd.testing.assert_series_equal(actual.predict().compute(), expected.predict(), rtol=1e-4)
    last_partition = dask_frame.partitions[-1]
    pd.testing.assert_series_equal(
        actual.predict(last_partition).compute(), expected.predict(last_partition.compute()), rtol=1e-4
    )


def test_automatic_alpha_matches_in_memory_choice(contaminated_data):
    expected, actual = build_model_pair(rdpd.Regression, *contaminated_data)
    assert actual.fit("auto").alpha == expected.fit("auto").alpha


def test_unsupported_features_and_invalid_inputs_raise(contaminated_data):
    X, y = map(convert_to_dask, contaminated_data)
    model = rdpd.Regression(X, y)
    posterior = model.sample(rng=0)
    frame = dd.from_dict({"x": contaminated_data[0][:, 0], "y": contaminated_data[1]}, 2)
    for call in (
        lambda: model.sample(method="mcmc"),
        lambda: model.sample(calibrate=False),
        lambda: model.sample(prior={"x0": {1: 0.5, 2: 0.5}}),
        lambda: model.fit("hyvarinen"),
        lambda: posterior.update(X, y),
        posterior.predictive,
        lambda: rdpd.IID(y, groups=y > 0),
        lambda: rdpd.Regression.from_formula("y ~ center(x)", frame),
        lambda: rdpd.Regression.from_formula("y ~ I(x - x.mean())", frame),
    ):
        with pytest.raises(ValueError, match="not available for Dask data"):
            call()
    with pytest.raises(ValueError, match="They must match"):
        rdpd.Regression(X, y[1:])
    with pytest.raises(ValueError, match="must be"):
        rdpd.IID(y, "poisson")


def test_dask_is_not_imported_for_in_memory_data():
    code = "import sys, rdpd; rdpd.IID([1, 2, 4, 7, 3.5]).sample().outliers(); assert 'dask' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_formula_accepts_same_syntax_as_in_memory(rng):
    frame = pd.DataFrame({"dose.mg": rng.uniform(1, 3, 600), "k": np.arange(600) // 200, "t": rng.uniform(1, 2, 600)})
    frame["y"] = 1 * (rng.normal(size=600) < np.log(frame["dose.mg"] / frame.t))
    actual, expected = (
        rdpd.Regression.from_formula("y ~ np.log(dose.mg) + C(k)", data, "probit", offset="-np.log(t)").fit(0)
        for data in (dd.from_pandas(frame, npartitions=3), frame)
    )
    assert (np.abs(actual.params - expected.params) < 1e-3 * expected.se).all()


def test_column_limit_is_checked_before_computation():
    with pytest.raises(ValueError, match="limited to 2,000 columns"):
        rdpd.Regression(da.ones((10**6, 10**9), chunks=-1), da.ones(10**6))
