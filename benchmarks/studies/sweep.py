"""The time of every feature of every model at five sizes, as a multiple of its arithmetic cost, in descending order.

python -m benchmarks.studies.sweep [substring of a model's name ...]
"""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd

import rdpd
from benchmarks.features import DENSITY_POINT_COUNT, FEATURES, Workload
from benchmarks.simulators import MODELS

# Rows, columns and draws: a small problem, a typical one, and ten times that in each dimension.
SIZES = [(100, 2, 4000), (2000, 5, 4000), (20_000, 5, 4000), (2000, 50, 4000), (2000, 5, 40_000)]
OVERHEAD_SECONDS = 5e-4  # the fixed cost of a fit, independent of row_count
MAX_RATIO = 3


def measure_min_seconds(call):
    """Return the minimum CPU time of up to three calls."""
    times = []
    while len(times) < 3 and sum(times) < 1:
        start_time = time.process_time()
        call()
        times.append(time.process_time() - start_time)
    return min(times)


def estimate_arithmetic_seconds(workload, row_count, draw_count):
    """Return the seconds that each feature's arithmetic takes, from the model's own kernel and from NumPy and SciPy."""
    quantiles = workload.model_options.get("quantile")
    posteriors = [workload.posterior[tau] for tau in quantiles] if isinstance(quantiles, list) else [workload.posterior]
    is_mixture = isinstance(posteriors[0].model, rdpd.Mixture)
    # A mixture's sweep scores each row under each component.
    posterior = rdpd.IID(workload.data.y).sample(rng=0) if is_mixture else posteriors[0]
    multiplier = posteriors[0]["clusters"].mean() if is_mixture else len(posteriors)
    likelihood = posterior.fitted.state.problem.likelihood
    point = posterior.fitted.state.point
    rng = np.random.default_rng(0)
    objective = likelihood.build_objective()
    dimension = len(point)
    eta = likelihood.compute_linear_predictors(point)

    value_seconds = multiplier * measure_min_seconds(lambda: objective.compute_values(np.tile(point, (32, 1)))) / 32
    newton_seconds = multiplier * measure_min_seconds(lambda: objective.compute_curvature(point))
    variate_seconds = multiplier * measure_min_seconds(
        lambda: rng.standard_normal((draw_count, dimension)) @ np.eye(dimension)
    )
    tail_seconds = measure_min_seconds(
        lambda: likelihood.family.compute_tail_probability(likelihood.t, eta, likelihood.trials)
    )
    has_surrogate = not is_mixture and posterior.diagnostics.expansion_error is not None
    fit_seconds = OVERHEAD_SECONDS + 10 * newton_seconds
    likelihood_seconds = 10 * newton_seconds + 24 * value_seconds if has_surrogate else draw_count * value_seconds
    sample_seconds = fit_seconds + OVERHEAD_SECONDS + variate_seconds + likelihood_seconds
    return {
        "fit": fit_seconds,
        **dict.fromkeys(["sample", "formula", "sklearn", "update"], sample_seconds),
        "predict": OVERHEAD_SECONDS + value_seconds * (1 if posterior.model.spec.is_mean_linear else 1000),
        "interval": OVERHEAD_SECONDS + 1000 * value_seconds + 25 * tail_seconds,
        "density": OVERHEAD_SECONDS + 2 * DENSITY_POINT_COUNT * draw_count * value_seconds / row_count,
        "auto": 14 * fit_seconds,
        "compare": 3 * fit_seconds,
        "summary": OVERHEAD_SECONDS + 2 * variate_seconds + tail_seconds,
    }


def measure_model(name):
    records = []
    for row_count, column_count, draw_count in SIZES:
        if (
            column_count > 5
            and MODELS[name].simulate(column_count, 100, np.random.default_rng(0), False).X.shape[1] < column_count
        ):
            continue
        workload = Workload(name, row_count, column_count, draw_count)
        expected_seconds = estimate_arithmetic_seconds(workload, row_count, draw_count)
        size = f"{row_count}x{column_count}x{draw_count}"
        for feature in filter(workload.supports_feature, FEATURES):
            if draw_count == 4000 or feature not in ("fit", "auto", "compare"):
                seconds = measure_min_seconds(partial(workload.run_feature, feature))
                records.append((name, feature, size, 1e3 * seconds, seconds / expected_seconds[feature]))
    return records


if __name__ == "__main__":
    names = [name for name in MODELS if any(substring in name for substring in sys.argv[1:] or [""])]
    with ProcessPoolExecutor() as executor:
        records = [record for model_records in executor.map(measure_model, names) for record in model_records]
    table = pd.DataFrame(records, columns=["model", "feature", "size", "ms", "ratio"])
    print(table[table.ratio > MAX_RATIO].sort_values("ratio", ascending=False).round(1).to_string(index=False))
    print(
        f"\n| Feature | Entries | Median ms at 2,000 rows | Median multiple | Over {MAX_RATIO} | Worst |\n"
        + "|---" * 6
        + "|"
    )
    for feature, feature_table in table.groupby("feature", sort=False):
        median_ms = feature_table.ms[feature_table["size"] == "2000x5x4000"].median()
        worst = feature_table.loc[feature_table.ratio.idxmax()]
        cells = (
            len(feature_table),
            f"{median_ms:.2g}",
            f"{feature_table.ratio.median():.1f}",
            (feature_table.ratio > MAX_RATIO).sum(),
        )
        print(f"| {feature}", *cells, f"{worst.ratio:.0f}, {worst.model} |", sep=" | ")
