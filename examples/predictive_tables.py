"""Tables 1 and 2 of Ghosh and Basu: the divergence of the robust predictive density from the true one.

Samples come from N(5, 1), and a fraction of their values is replaced by 8. Each cell is the mean of
KL(truth || predictive) for the paper's own posterior (calibrate=False). The paper's flat prior makes that posterior
improper, so Table 1 uses a uniform prior on [0, 10].

python examples/predictive_tables.py [--replications 1000] [--tables 1 2] [--csv FILE]
"""

import argparse
import itertools
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats
from tqdm import tqdm

import rdpd

PRIORS = {1: stats.uniform(0, 10), 2: stats.norm(5, 3)}
ROW_COUNTS = (20, 50, 100)
OUTLIER_FRACTIONS = (0.0, 0.05, 0.1, 0.2)
ALPHAS = (0.0, 0.2, 0.3, 0.5, 0.7, 0.8, 1.0)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
WEIGHTS /= WEIGHTS.sum()
ENTROPY = stats.norm.entropy()


def compute_divergences(
    table_number: int,
    row_count: int,
    outlier_fraction: float,
    replication_count: int,
    alphas: tuple[float, ...] = ALPHAS,
) -> np.ndarray:
    """Return the KL divergences, shaped (replication_count, len(alphas))."""
    rng = np.random.default_rng([table_number, row_count, round(100 * outlier_fraction)])
    result = np.empty((replication_count, len(alphas)))
    options = {"prior": PRIORS[table_number], "calibrate": False, "draws": 1000, "rng": rng, "threads": 1}
    # rdpd warns that this posterior's intervals aren't calibrated, and about alternative optima. Neither matters here.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rdpd.CalibrationWarning)
        warnings.simplefilter("ignore", rdpd.RootWarning)
        for row in result:
            y = rng.normal(5, 1, row_count)
            y[: int(row_count * outlier_fraction)] = 8
            model = rdpd.IID(y, fixed={"scale": 1})
            for k, alpha in enumerate(alphas):
                row[k] = -ENTROPY - WEIGHTS @ model.sample(alpha, **options).predictive().logpdf(5 + NODES)
    return result


def compute_cells(replication_count: int, setting: tuple[int, int, float]) -> pd.DataFrame:
    """Return a row for each alpha. `setting` is the table number, the row count and the outlier fraction."""
    start_time = time.process_time()
    values = compute_divergences(*setting, replication_count)
    columns = {"alpha": ALPHAS, "kl": values.mean(0), "se": values.std(0) / np.sqrt(replication_count)}
    seconds = (time.process_time() - start_time) / len(ALPHAS)
    return pd.DataFrame(dict(zip(["table", "n", "eps"], setting)) | columns | {"cpu_seconds": seconds})


def compute_tables(table_numbers: list[int], replication_count: int, worker_count: int | None = None) -> pd.DataFrame:
    settings = list(itertools.product(table_numbers, ROW_COUNTS, OUTLIER_FRACTIONS))
    with ProcessPoolExecutor(worker_count) as executor:
        return pd.concat(tqdm(executor.map(partial(compute_cells, replication_count), settings), total=len(settings)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--tables", type=int, nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--workers", type=int, help="processes; the default is one for each core")
    parser.add_argument("--csv", help="the file in which to save every cell, with its standard error")
    arguments = parser.parse_args()
    start_time = time.monotonic()
    results = compute_tables(arguments.tables, arguments.replications, arguments.workers)
    for table_number, frame in results.groupby("table"):
        print(f"\nTable {table_number}\n{frame.pivot(index=['n', 'eps'], columns='alpha', values='kl').round(4)}")
    milliseconds_per_posterior = 1000 * results.cpu_seconds.mean() / arguments.replications
    print(
        f"\n{time.monotonic() - start_time:.0f} s in total; "
        f"{milliseconds_per_posterior:.2f} ms of CPU time per posterior."
    )
    if arguments.csv:
        results.to_csv(arguments.csv, index=False)
