"""Tests of threading, forking, interruption and memory use during sampling."""

import gc
import multiprocessing
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from simulators import simulate_example

from rdpd._utils import execution


def create_normal_model(row_count, column_count, seed=0):
    return simulate_example(
        "norm", column_count, row_count, np.random.default_rng(seed), contaminated=True
    ).build_model()


@pytest.mark.parametrize("method", ["auto", "importance", "mcmc", "quadrature"])
@pytest.mark.parametrize("calibrate", [True, False])
def test_thread_count_does_not_change_draws(method, calibrate):
    model = create_normal_model(3000, 0 if method == "quadrature" else 3)
    reference, *posteriors = (
        model.sample(calibrate=calibrate, method=method, draws=1000, rng=3, threads=thread_count)
        for thread_count in (1, 2, 5)
    )
    for posterior in posteriors:
        assert_array_equal(posterior.draws, reference.draws)


def compute_threaded_mean(seed):
    return create_normal_model(3000, 3).sample(method="importance", rng=seed, threads=2).mean()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_sampling_is_reproducible_in_threads_and_after_fork():
    expected = [compute_threaded_mean(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(compute_threaded_mean, range(4))), expected)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.map_async(compute_threaded_mean, range(4)).get(60), expected)


@pytest.mark.parametrize("method", ["importance", "mcmc"])
def test_long_sampling_shows_progress_and_is_interruptible(method, monkeypatch, capsys, request):
    # A shell starts background jobs with SIGINT ignored, so install the default handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    gc.disable()  # Python discards a KeyboardInterrupt that is raised in another library's garbage collection callback
    request.addfinalizer(gc.enable)
    monkeypatch.setattr(execution, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    model = create_normal_model(200_000, 3)
    timer = threading.Timer(1.5, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.sample(method=method, draws=4_000_000 if method == "mcmc" else 1_000_000, rng=0)
    assert "%|" in capsys.readouterr().err


def test_progress_bar_is_hidden_unless_stderr_is_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(execution, "PROGRESS_DELAY_SECONDS", -1)
    assert list(execution.Executor(1).track_progress(range(3), 3, "Sampling")) == [0, 1, 2]
    assert not capsys.readouterr().err


def test_peak_memory_is_linear_in_rows_plus_draws():
    model = create_normal_model(50_000, 4)
    tracemalloc.start()
    model.sample(method="importance", rng=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3 * 8 * 5 * (50_000 + 4000)
