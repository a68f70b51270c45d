"""Sup-norm error, band coverage and time of the smooth fits, by row count.

python -m benchmarks.studies.smooth [replications] [rows ...]
"""

import sys
import time

import numpy as np
from scipy import stats

import rdpd
from benchmarks.simulators.models import compute_smooth_curve

GRID = np.linspace(0.02, 0.98, 97)
NOISE_SD = 0.3
# Name: (the quantile, or None for the normal model; alpha; the fraction of rows shifted up by 10 sds).
FITS = {
    "normal, alpha 0": (None, 0, 0),
    "normal, alpha 0.5": (None, 0.5, 0),
    "the same, 10% outliers": (None, 0.5, 0.1),
    "median": (0.5, 0, 0),
    "quantile 0.9": (0.9, 0, 0),
}


def run_replication(quantile, alpha, outlier_fraction, row_count, rng):
    x = rng.random(row_count)
    errors = rng.standard_normal(row_count)
    errors[rng.random(row_count) < outlier_fraction] += 10
    y = compute_smooth_curve(x) + NOISE_SD * errors
    truth = compute_smooth_curve(GRID) + NOISE_SD * stats.norm.ppf(quantile or 0.5)
    start_time = time.process_time()
    model = rdpd.QuantileRegression(x, y, quantile, smooth=True) if quantile else rdpd.SmoothRegression(x, y)
    posterior = model.sample(alpha, draws=1000, rng=rng, threads=1)
    seconds = time.process_time() - start_time
    bands = (posterior.band(GRID, simultaneous=is_simultaneous).T for is_simultaneous in (False, True))
    pointwise, simultaneous = ((lower <= truth) & (truth <= upper) for lower, upper in bands)
    return np.abs(posterior.predict(GRID) - truth).max(), pointwise.mean(), simultaneous.all(), seconds


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if sys.argv[1:] else 100
    print("fit                      rows  sup error  pointwise  simultaneous  seconds")
    for name, settings in FITS.items():
        for row_count in map(int, sys.argv[2:] or [100, 1000, 10_000]):
            rng = np.random.default_rng(row_count)
            error, pointwise, simultaneous, seconds = np.mean(
                [run_replication(*settings, row_count, rng) for _ in range(replication_count)], 0
            )
            print(
                f"{name:22} {row_count:6} {error:10.3f} {pointwise:10.1%} {simultaneous:13.0%} {seconds:8.2f}",
                flush=True,
            )
