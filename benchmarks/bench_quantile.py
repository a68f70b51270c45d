"""Quantile regression and smooth terms, from arrays to results on one thread."""

import time

import numpy as np

import rdpd


class Quantile:
    params = [[200, 10_000, 1_000_000], [0, 0.5]]
    param_names = ["row_count", "alpha"]

    def setup(self, row_count, alpha):
        rng = np.random.default_rng(0)
        self.X = rng.standard_normal((row_count, 9))
        self.y = self.X.sum(1) + rng.standard_normal(row_count)

    def build_model(self):
        return rdpd.QuantileRegression(self.X, self.y, 0.9)

    def time_fit(self, row_count, alpha):
        self.build_model().fit(alpha)

    def time_sample(self, row_count, alpha):
        self.build_model().sample(alpha, rng=0, threads=1)

    def peakmem_fit(self, row_count, alpha):
        self.build_model().fit(alpha).interval()

    def track_effective_draws_per_second(self, row_count, alpha):
        start_time = time.perf_counter()
        posterior = self.build_model().sample(alpha, rng=0, threads=1)
        seconds = time.perf_counter() - start_time
        return posterior.ess().min() / seconds

    track_effective_draws_per_second.unit = "draws/s"


class Smooth:
    params = [[200, 10_000], ["normal", "quantile"]]
    param_names = ["row_count", "likelihood"]

    def setup(self, row_count, likelihood):
        rng = np.random.default_rng(0)
        self.x = rng.random(row_count)
        self.grid = np.linspace(0, 1, 200)
        self.y = np.sin(6 * self.x) + 0.3 * rng.standard_normal(row_count)
        self.model_type = rdpd.SmoothRegression if likelihood == "normal" else rdpd.QuantileRegression
        self.posterior = self.model_type(self.x, self.y, smooth=True).sample(rng=0, threads=1)

    def time_sample(self, row_count, likelihood):
        self.model_type(self.x, self.y, smooth=True).sample(rng=0, threads=1)

    def time_simultaneous_band(self, row_count, likelihood):
        self.posterior.band(self.grid, simultaneous=True)

    def peakmem_fit(self, row_count, likelihood):
        self.model_type(self.x, self.y, smooth=True).fit()
