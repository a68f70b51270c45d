"""Coverage of the default 95% interval for a slope, and error under bad leverage points.

python -m benchmarks.studies.regression [replications]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import rdpd

ERRORS = {
    "Normal": lambda x, rng: rng.normal(size=len(x)),
    "10% outliers at 8 sd": lambda x, rng: rng.normal(np.where(np.arange(len(x)) < len(x) // 10, 8, 0)),
    "t with 3 df": lambda x, rng: rng.standard_t(3, len(x)),
    "sd exp(x/2)": lambda x, rng: np.exp(x / 2) * rng.normal(size=len(x)),
}
SHAPES = [(20, 1), (20, 3), (50, 3), (200, 3), (2000, 3)]
# The shifts of a quarter of the rows in the first column and in y, and that column's true slope.
LEVERAGE_CASES = [(3, 8, 0), (3, 8, 0.5), (3, 8, 1), (10, 50, 0), (10, 50, 1)]


def format_coverage_row(replication_count: int, error_name: str) -> str:
    warnings.simplefilter("ignore", rdpd.RootWarning)
    rng = np.random.default_rng(0)
    cells = []
    for row_count, column_count in SHAPES:
        covered_counts = np.zeros(2)
        for _ in range(replication_count):
            X = rng.normal(size=(row_count, column_count))
            model = rdpd.Regression(X, 1 + X.sum(1) + ERRORS[error_name](X[:, 0], rng))
            results = model.sample(rng=rng, threads=1), model.fit()
            lower, upper = np.transpose([result.interval()[1] for result in results])
            covered_counts += (lower < 1) & (upper > 1)
        cells.append("{:.1%} ({:.1%})".format(*covered_counts / replication_count))
    return " | ".join(["", error_name, *cells, ""]).strip()


def format_leverage_row(replication_count: int, case: tuple[float, float, float]) -> str:
    x_shift, y_shift, slope = case
    rng = np.random.default_rng(0)
    truth = np.array([1, slope, 1, 1, 1, 1])
    errors = []
    has_warning = []
    for _ in range(replication_count):
        design = np.c_[np.ones(200), rng.normal(size=(200, 5))]
        y = design @ truth + rng.normal(size=200)
        design[:50, 1] += x_shift
        y[:50] += y_shift
        model = rdpd.Regression(design[:, 1:], y)
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            estimates = model.fit().params[:6], model.sample(rng=rng, threads=1).mean()[:6]
        has_warning.append(bool(caught_warnings))
        errors.append([np.linalg.lstsq(design[50:], y[50:])[0], *estimates] - truth)
    clean_rmse, fit_rmse, posterior_rmse = np.sqrt(np.mean(np.square(errors), axis=(0, 2)))
    cells = f"{y_shift - x_shift * slope:g} | {fit_rmse / clean_rmse:.2f} | {posterior_rmse / clean_rmse:.2f}"
    return f"| x + {x_shift}, y + {y_shift} | {slope} | {cells} | {np.mean(has_warning):.0%} |"


if __name__ == "__main__":
    replication_count = int((sys.argv[1:] or [2000])[0])
    with ProcessPoolExecutor() as executor:
        print(
            "| Errors |", " | ".join(f"n = {row_count}, p = {column_count}" for row_count, column_count in SHAPES), "|"
        )
        print(
            "|---" * (len(SHAPES) + 1) + "|",
            *executor.map(partial(format_coverage_row, replication_count), ERRORS),
            sep="\n",
        )
        print("\n| Moved by | True slope | Off the plane, in sd | `fit` | Posterior mean | Warned |")
        print(
            "|---" * 6 + "|",
            *executor.map(partial(format_leverage_row, replication_count // 2), LEVERAGE_CASES),
            sep="\n",
        )
