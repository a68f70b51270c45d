"""rdpd against its peers on one core, timed in the same run. Prints the tables of docs/speed.md and draws its chart.

python -m benchmarks.studies.peers [family ...]
"""

import os

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before any library counts the cores

import sys
import time
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import statsmodels.api as sm
from scipy import special
from sklearn.linear_model import HuberRegressor

import rdpd
from rdpd._samplers.convergence import compute_ess

from . import peer_samplers as peers

POSTERIOR_CASES = [
    ("norm", 100, 3),
    ("norm", 10_000, 10),
    ("norm", 200_000, 20),
    ("norm", 2000, 100),
    ("bernoulli", 10_000, 10),
    ("poisson", 2000, 5),
    ("quantile", 10_000, 10),
]
FIT_SHAPES = [(100, 3), (10_000, 10), (1_000_000, 10)]
LABELS = {"norm": "Linear", "bernoulli": "Logistic", "poisson": "Poisson", "quantile": "Quantile"}


def simulate_data(family, row_count, coefficient_count):
    rng = np.random.default_rng(row_count)
    X = rng.normal(size=(row_count, coefficient_count - 1))
    eta = 1 + X.sum(1)
    outlier_uniforms = rng.random(row_count)
    if family == "bernoulli":
        return X, ((rng.random(row_count) < special.expit(eta / 2)) != (outlier_uniforms < 0.05)).astype(float)
    if family == "poisson":
        return X, rng.poisson(np.exp(0.3 * eta)) + np.where(outlier_uniforms < 0.05, 30.0, 0.0)
    y = eta + rng.normal(size=row_count)
    if family == "norm":
        y[outlier_uniforms < 0.1] += 8
    return X, y


def time_calls(function, min_seconds=2.0):
    """Return the median seconds and the results of `function(seed)`, after one untimed warm-up call."""
    function(0)
    times = []
    results = []
    while not times or (sum(times) < min_seconds and len(times) < 200):
        start_time = time.perf_counter()
        results.append(function(len(times) + 1))
        times.append(time.perf_counter() - start_time)
    return np.median(times), results


def measure_ess_per_second(sampler):
    seconds, chains = time_calls(sampler)
    return np.mean([compute_ess(chain[None]).mean() for chain in chains[:20]]) / seconds


def sample_rdpd(family, X, y, seed):
    model = (
        rdpd.QuantileRegression(X, y, quantile=peers.QUANTILE)
        if family == "quantile"
        else rdpd.Regression(X, y, family)
    )
    return model.sample(draws=peers.DRAW_COUNT, rng=seed, threads=1).draws.reshape(peers.DRAW_COUNT, -1)


def compare_posteriors(family, row_count, coefficient_count):
    """Return rdpd's effective draws per second, and its speedup over each peer."""
    X, y = simulate_data(family, row_count, coefficient_count)
    baselines = [partial(peers.sample_batched_metropolis, family, X, y)]
    if row_count <= 10_000:  # with more rows, NUTS takes many minutes
        baselines += [peers.build_numpyro_sampler(family, X, y), peers.build_nutpie_sampler(family, X, y)]
    rate = measure_ess_per_second(partial(sample_rdpd, family, X, y))
    return rate, [rate / measure_ess_per_second(baseline) for baseline in baselines]


def compare_fits(row_count, coefficient_count):
    X, y = simulate_data("norm", row_count, coefficient_count)
    seconds = time_calls(lambda _: rdpd.Regression(X, y).fit().params)[0]
    baselines = [lambda _: HuberRegressor().fit(X, y).coef_, lambda _: sm.RLM(y, sm.add_constant(X)).fit().params]
    return seconds, [time_calls(baseline)[0] / seconds for baseline in baselines]


def save_chart(speedups):
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    axes.bar_label(
        axes.barh(list(speedups), np.array(list(speedups.values())) - 1, left=1),
        [f" {speedup:.3g}×" for speedup in speedups.values()],
    )
    axes.set(
        xscale="log", xlim=(1, 2 * max(speedups.values())), xlabel="Effective draws a second, against the fastest peer"
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[2] / "docs/images/speed.png", dpi=110)


if __name__ == "__main__":
    print("| Posterior | rdpd, effective draws a second | Batched JAX | NumPyro | nutpie |\n" + "|---" * 5 + "|")
    min_speedups = {}
    for family, row_count, coefficient_count in (
        case for case in POSTERIOR_CASES if case[0] in sys.argv[1:] or not sys.argv[1:]
    ):
        label = f"{LABELS[family]}, n = {row_count:,}, p = {coefficient_count}"
        rate, speedups = compare_posteriors(family, row_count, coefficient_count)
        min_speedups[label] = min(speedups)
        cells = [f"{speedup:,.{1 if speedup < 10 else 0}f}×" for speedup in speedups] + ["not run"] * 2
        print(f"| {label} | {rate:,.0f} |", " | ".join(cells[:3]), "|", flush=True)
    print("\n| Normal `fit` | rdpd, ms | scikit-learn's `HuberRegressor` | statsmodels' `RLM` |\n" + "|---" * 4 + "|")
    for row_count, coefficient_count in FIT_SHAPES:
        seconds, speedups = compare_fits(row_count, coefficient_count)
        print(
            f"| n = {row_count:,}, p = {coefficient_count} | {1e3 * seconds:.3g} |",
            " | ".join(f"{speedup:.1f}×" for speedup in speedups),
            "|",
        )
    if not sys.argv[1:]:
        save_chart(min_speedups)
