"""The exact quantile fit against statsmodels' QuantReg, with 10 coefficients on one core.

python -m benchmarks.studies.quantile_speed [rows ...]
"""

import sys
import time
import tracemalloc

import numpy as np
import statsmodels.api as sm
from threadpoolctl import threadpool_limits

import rdpd


def measure_median_seconds(function, repeat_count):
    times = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        function()
        times.append(time.process_time() - start_time)
    return np.median(times)


def print_comparison(row_count, quantile):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, 9))
    y = X.sum(1) + rng.standard_normal(row_count)
    design = sm.add_constant(X)
    repeat_count = 1 + 150_000 // row_count

    def fit_model():
        return rdpd.QuantileRegression(X, y, quantile).fit()

    tracemalloc.start()
    fit_model().interval()
    memory_ratio = tracemalloc.get_traced_memory()[1] / (X.nbytes + y.nbytes)
    tracemalloc.stop()
    rdpd_seconds = measure_median_seconds(fit_model, repeat_count)
    statsmodels_seconds = measure_median_seconds(lambda: sm.QuantReg(y, design).fit(quantile), repeat_count)
    seconds_with_se = measure_median_seconds(lambda: fit_model().se, repeat_count)
    print(
        f"{row_count:>9,} rows, quantile {quantile}: {1e3 * rdpd_seconds:.1f} ms "
        f"against {1e3 * statsmodels_seconds:.0f} ms, {statsmodels_seconds / rdpd_seconds:.0f} times as fast "
        f"({statsmodels_seconds / seconds_with_se:.0f} with standard errors); "
        f"peak memory {memory_ratio:.1f} times the input",
        flush=True,
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        for row_count in map(int, sys.argv[1:] or [10_000, 1_000_000]):
            for quantile in 0.5, 0.9:
                print_comparison(row_count, quantile)
