"""Coverage with gross outliers at 20,000 rows, where any residual bias in a scale or shape is detectable.

python -m benchmarks.studies.large_samples [replications]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.simulators import MODELS
from benchmarks.studies.coverage import summarize_coverage

ROW_COUNT = 20_000
CLASS_FAMILIES = ("bernoulli", "categorical")  # their outliers are not gross
NAMES = [
    name
    for name in MODELS
    if name.startswith(("iid", "regression", "nonlinear")) and name.removeprefix("iid ") not in CLASS_FAMILIES
]


def format_row(replication_count: int, name: str) -> str:
    return f"| {name} | {summarize_coverage(name, ROW_COUNT, True, replication_count)[0]} |"


if __name__ == "__main__":
    replication_count = int((sys.argv[1:] or [200])[0])
    print("| Model | 20,000 rows, with outliers |", "|---|---|", sep="\n")
    with ProcessPoolExecutor() as executor:
        for row in executor.map(partial(format_row, replication_count), NAMES):
            print(row, flush=True)
