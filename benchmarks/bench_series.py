"""Time series models. Time should grow in proportion to the length."""

import numpy as np

from .simulators.series import SERIES


class Series:
    params = (["AR(2)", "PoissonAR", "GARCH", "ou", "cir", "gbm", "MarkovChain"], [1000, 10_000, 100_000])
    param_names = ("model", "length")

    def setup(self, name, length):
        self.build_model = SERIES[name].build
        self.y = SERIES[name].simulate(np.random.default_rng(0), length)
        self.estimate = self.build_model(self.y).fit()

    def time_fit(self, name, length):
        self.build_model(self.y).fit()

    def time_sample(self, name, length):
        self.build_model(self.y).sample(rng=0, threads=1)

    def time_forecast(self, name, length):
        self.estimate.forecast(20)

    def peakmem_sample(self, name, length):
        self.build_model(self.y).sample(rng=0, threads=1)

    def track_min_ess(self, name, length):
        return self.build_model(self.y).sample(rng=0, threads=1).ess().min()
