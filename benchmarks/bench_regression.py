"""End-to-end regression calls, from a user's data to a result."""

import time
import tracemalloc

import numpy as np
import pandas as pd

import rdpd

from .simulators import simulate_example


def simulate_contaminated(family, column_count, row_count):
    return simulate_example(family, column_count, row_count, np.random.default_rng(0), contaminated=True)


class Normal:
    params = ["100x2", "10000x9", "200000x19", "2000x99"]
    param_names = ["rows x columns"]

    def setup(self, shape):
        row_count, column_count = map(int, shape.split("x"))
        self.data = simulate_contaminated("norm", column_count, row_count)
        self.frame = pd.DataFrame(self.data.X).add_prefix("x").assign(y=self.data.y)
        self.posterior = self.data.build_model().sample(rng=0)

    def time_fit(self, shape):
        self.data.build_model().fit()

    def time_sample(self, shape):
        self.data.build_model().sample(rng=0, threads=1)

    def time_sample_from_formula(self, shape):
        rdpd.Regression.from_formula("y ~ .", self.frame).sample(rng=0, threads=1)

    def time_summary(self, shape):
        self.posterior.summary()

    def time_predict(self, shape):
        self.posterior.predict(self.data.X)

    def time_outliers(self, shape):
        self.posterior.outliers()

    def peakmem_sample(self, shape):
        self.data.build_model().sample(rng=0, threads=1)

    def track_effective_draws_per_second(self, shape):
        start_time = time.perf_counter()
        posterior = self.data.build_model().sample(rng=1, threads=1)
        seconds = time.perf_counter() - start_time
        return posterior.ess().mean() / seconds

    track_effective_draws_per_second.unit = "draws/s"


class Methods:
    params = ["importance", "mcmc", "quadrature", "laplace"]
    param_names = ["method"]

    def setup(self, method):
        self.model = simulate_contaminated("norm", 1, 500).build_model()

    def time_sample(self, method):
        self.model.sample(method=method, rng=0, threads=1)


class Scaling:
    def track_two_thread_speedup(self):
        model = simulate_contaminated("norm", 9, 100_000).build_model()
        times = np.empty((3, 2))
        for row in times:
            for thread_count in 1, 2:
                start_time = time.perf_counter()
                model.sample(method="importance", rng=0, threads=thread_count)
                row[thread_count - 1] = time.perf_counter() - start_time
        return times[:, 0].min() / times[:, 1].min()

    def track_peak_memory_over_input(self):
        data = simulate_contaminated("norm", 10, 1_000_000)
        tracemalloc.start()
        data.build_model().sample(rng=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes / (data.X.nbytes + data.y.nbytes)

    track_two_thread_speedup.unit = track_peak_memory_over_input.unit = "times"
