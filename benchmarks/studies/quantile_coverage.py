"""Coverage of the 95% intervals for a quantile's slope.

python -m benchmarks.studies.quantile_coverage [replications] [sample | fit] [rows ...]
"""

import sys

import numpy as np
from scipy import stats

import rdpd

# Name: (the errors' distribution, the slope of their sd in x, which is uniform on (0, 2)).
ERRORS = {"normal": (stats.norm(), 0), "skewed": (stats.expon(), 0), "unequal": (stats.norm(), 1)}


def measure_coverage(error_name, quantile, row_count, replication_count, method):
    distribution, sd_slope = ERRORS[error_name]
    rng = np.random.default_rng(row_count)
    is_covered = []
    slope = 2 + sd_slope * distribution.ppf(quantile)
    for _ in range(replication_count):
        x = rng.uniform(0, 2, row_count)
        y = 1 + 2 * x + (0.5 + sd_slope * x) * distribution.rvs(row_count, random_state=rng)
        model = rdpd.QuantileRegression(x, y, quantile)
        result = model.fit() if method == "fit" else model.sample(draws=1000, rng=rng, threads=1)
        lower, upper = result.interval()[1]
        is_covered.append(lower < slope < upper)
    return np.mean(is_covered)


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    method = sys.argv[2] if sys.argv[2:] else "sample"
    print("rows   errors     0.1    0.5    0.9")
    for row_count in map(int, sys.argv[3:] or [200, 2000]):
        for error_name in ERRORS:
            coverages = [
                measure_coverage(error_name, quantile, row_count, replication_count, method)
                for quantile in (0.1, 0.5, 0.9)
            ]
            print(f"{row_count:<6} {error_name:8}", *(f"{coverage:6.1%}" for coverage in coverages), flush=True)
