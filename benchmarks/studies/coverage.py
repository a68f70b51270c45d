"""How often the default posterior's 95% intervals cover the truth, for every model.

python -m benchmarks.studies.coverage [replications] [substring of a model's name ...]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from tqdm import tqdm

from benchmarks.simulators import MODELS

# The small and the larger row count, by whether the rows are exchangeable; a series needs more rows.
ROW_COUNTS = {True: (30, 200), False: (200, 1000)}


def run_replication(name: str, row_count: int, is_contaminated: bool, seed: int) -> tuple[dict[str, float], bool]:
    """Return the coverage indicator of each parameter in one replication, and whether there was a warning."""
    rng = np.random.default_rng([row_count, seed])
    data = MODELS[name].simulate(2, row_count, rng, is_contaminated)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        model = data.build_model()
        posterior = model.sample(0.5 if is_contaminated else None, draws=1000, rng=rng, threads=1)
    if data.curve:
        lower, upper = np.transpose(posterior.band(data.X))
        truth = data.curve(data.X[:, 0])
        return {"curve": np.mean((lower <= truth) & (truth <= upper))}, bool(caught_warnings)
    parameters = zip(posterior.names, posterior.interval(), data.truth)
    is_covered = {key: lower <= truth <= upper for key, (lower, upper), truth in parameters if not np.isnan(truth)}
    return is_covered, bool(caught_warnings)


def summarize_coverage(name: str, row_count: int, is_contaminated: bool, replication_count: int) -> tuple[str, float]:
    """Return the table cell of coverage percentages, and the fraction of replications with a warning."""
    replications, has_warning = zip(
        *(run_replication(name, row_count, is_contaminated, seed) for seed in range(replication_count))
    )
    # A small sample can lack a class, and so a parameter.
    replications = [replication for replication in replications if len(replication) == max(map(len, replications))]
    percentages = {key: 100 * np.mean([replication[key] for replication in replications]) for key in replications[0]}
    low_coverages = {key: percentage for key, percentage in percentages.items() if percentage < 90}
    adequate_coverages = [percentage for percentage in percentages.values() if percentage >= 90]
    fragments = [f"`{key}` **{percentage:.0f}**" for key, percentage in low_coverages.items()]
    if adequate_coverages:
        limits = f"{min(adequate_coverages):.0f}", f"{max(adequate_coverages):.0f}"
        fragments.insert(0, "–".join(dict.fromkeys(limits)))
    return ", ".join(fragments), np.mean(has_warning)


def format_row(replication_count: int, name: str) -> str:
    traits = MODELS[name].traits
    small_row_count, large_row_count = ROW_COUNTS["exchangeable" in traits]
    small_cell, _ = summarize_coverage(name, small_row_count, False, replication_count)
    large_cell, warning_rate = summarize_coverage(name, large_row_count, False, replication_count)
    clean_y, contaminated_y = (
        MODELS[name].simulate(2, large_row_count, np.random.default_rng(0), is_contaminated).y
        for is_contaminated in (False, True)
    )
    contaminated_cell = ""
    if not np.array_equal(clean_y, contaminated_y):
        contaminated_cell, _ = summarize_coverage(name, large_row_count, True, replication_count)
    return f"| {name} | {small_cell} | {large_cell} | {contaminated_cell} | {warning_rate:.1%} |"


if __name__ == "__main__":
    names = [name for name in MODELS if any(substring in name for substring in sys.argv[2:] or [""])]
    with ProcessPoolExecutor() as executor:
        lines = list(tqdm(executor.map(partial(format_row, int((sys.argv[1:] or [400])[0])), names), total=len(names)))
    print("| Model | Small | Larger | Larger, with outliers | Warned |", "|---" * 5 + "|", *lines, sep="\n")
