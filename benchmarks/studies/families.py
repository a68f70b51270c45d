"""Robustness and efficiency of the defaults for every family, at 200 rows.

python -m benchmarks.studies.families [replications] [family ...]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from tqdm import tqdm

from benchmarks.simulators import CASES, simulate_example

ROW_COUNT = 200


def format_row(replication_count: int, case: tuple[str, int]) -> str:
    errors = []
    for seed in range(replication_count):
        clean_data, contaminated_data = (
            simulate_example(*case, ROW_COUNT, np.random.default_rng(seed), is_contaminated)
            for is_contaminated in (False, True)
        )
        with warnings.catch_warnings(action="ignore"):
            model = clean_data.build_model()
            fits = model.fit(0), model.fit(), contaminated_data.build_model().fit()
        # The parameters df and n can be infinite, so errors are measured on their reciprocals.
        power = np.where(np.isin(fits[0].names, ["df", "n"]), -1.0, 1.0)
        errors.append([fit.params**power - clean_data.truth**power for fit in fits])
    ml_rmse, robust_rmse, contaminated_rmse = np.sqrt(np.mean(np.square(errors), axis=0))
    names = [name.rpartition(":")[2] for name in fits[0].names]
    scored_indices = [j for j, name in enumerate(names) if name.startswith("x")] or slice(None)
    cells = [
        f"`{case[0]}`",
        "regression" if case[1] else "iid",
        f"{(robust_rmse / ml_rmse)[scored_indices].max():.2f}",
        f"{(contaminated_rmse / robust_rmse)[scored_indices].max():.2f}",
        ", ".join(f"{name} {ratio:.1f}" for name, ratio in zip(names, contaminated_rmse / robust_rmse) if ratio > 1.5),
    ]
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    cases = [case for case in CASES if case[0] in sys.argv[2:] or not sys.argv[2:]]
    with ProcessPoolExecutor() as executor:
        lines = list(tqdm(executor.map(partial(format_row, int((sys.argv[1:] or [1000])[0])), cases), total=len(cases)))
    print("| Family | Model | RMSE / ML's | With outliers / clean | Ratios above 1.5 |")
    print("|---" * 5 + "|", *lines, sep="\n")
