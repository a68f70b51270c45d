"""Figures 1 and 2 of Ghosh and Basu: the bias and mean squared error of the robust posterior mean of a line.

y = 5 + 2 t + e, with t from N(5, 1), redrawn each time, and a fraction of the errors from N(5, 1) in place of N(0, 1).
Figure 2 has the prior N((5, 2), 9 I). The paper's flat prior for Figure 1 makes its posterior improper, so that one is
uniform on the box [-5, 15] x [-2, 6]. Needs matplotlib.

python examples/regression_figures.py [--replications 1000] [--figures 1 2] [--output DIRECTORY]
"""

import argparse
import itertools
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from tqdm import tqdm

import rdpd

TRUTH = np.array([5.0, 2.0])
PRIORS = {
    1: {"Intercept": stats.uniform(-5, 20), "x0": stats.uniform(-2, 8)},
    2: {"Intercept": stats.norm(5, 3), "x0": stats.norm(2, 3)},
}
ROW_COUNTS = (20, 50, 100)
ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0)
LINE_STYLES = {0.0: ":", 0.05: "-.", 0.1: "--", 0.2: "-"}  # by the fraction of outliers, as in the paper
QUANTITIES = {"b0": [1, 0], "b1": [0, 1], "fit5": [1, 5]}  # the intercept, the slope, and the line at t = 5


def compute_cell(replication_count: int, setting: tuple[int, int, float, float]) -> dict[str, float]:
    """Return `setting`, and the bias and mean squared error of each of `QUANTITIES` with their standard errors."""
    figure_number, row_count, outlier_fraction, alpha = setting
    # Every alpha uses the same data, which keeps the curves smooth.
    data_rng, rng = np.random.default_rng([row_count, round(100 * outlier_fraction)]).spawn(2)
    errors = np.empty((replication_count, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rdpd.CalibrationWarning)
        warnings.simplefilter("ignore", rdpd.RootWarning)
        for row in errors:
            t = data_rng.normal(5, 1, row_count)
            noise = data_rng.standard_normal(row_count)
            noise[: int(row_count * outlier_fraction)] += 5
            model = rdpd.Regression(t, TRUTH[0] + TRUTH[1] * t + noise, fixed={"scale": 1})
            row[:] = (
                model.sample(alpha, prior=PRIORS[figure_number], calibrate=False, rng=rng, threads=1).mean() - TRUTH
            )
    result = dict(zip(["figure", "n", "eps", "alpha"], setting))
    for name, weights in QUANTITIES.items():
        for measure, values in {"bias": errors @ weights, "mse": (errors @ weights) ** 2}.items():
            result |= {
                f"{measure}_{name}": values.mean(),
                f"{measure}_{name}_se": values.std() / replication_count**0.5,
            }
    return result


def plot_results(results: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((14, 9), layout="constrained")
    titles = {
        "bias_b0": "Bias, intercept",
        "bias_b1": "Bias, slope",
        "mse_b0": "MSE, intercept",
        "mse_b1": "MSE, slope",
    }
    for row, row_count in zip(figure.subplots(len(ROW_COUNTS), len(titles), sharex=True), ROW_COUNTS):
        for axes, (column, title) in zip(row, titles.items()):
            for outlier_fraction, curve in results[results.n == row_count].groupby("eps"):
                axes.plot(
                    curve.alpha,
                    curve[column],
                    LINE_STYLES[outlier_fraction],
                    color="black",
                    label=f"{outlier_fraction:.0%} outliers",
                )
            axes.set(title=f"{title}, n = {row_count}", xlabel="α")
    figure.axes[0].legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--figures", type=int, nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--workers", type=int, help="processes; the default is one for each core")
    parser.add_argument("--output", type=Path, default=Path())
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    settings = list(itertools.product(arguments.figures, ROW_COUNTS, LINE_STYLES, ALPHAS))
    with ProcessPoolExecutor(arguments.workers) as executor:
        results = pd.DataFrame(
            tqdm(executor.map(partial(compute_cell, arguments.replications), settings), total=len(settings))
        )
    results.to_csv(arguments.output / "regression_figures.csv", index=False)
    for figure_number, figure_results in results.groupby("figure"):
        plot_results(figure_results, arguments.output / f"figure_{figure_number}.png")
    print(f"Saved the figures and their numbers in {arguments.output.resolve()}.")
