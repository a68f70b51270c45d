"""Every feature of every registered model, at 2,000 rows and five columns."""

import time

from .features import FEATURES, Workload
from .simulators import MODELS


class Features:
    params = (list(MODELS), FEATURES)
    param_names = ["model", "feature"]
    repeat = (2, 5, 1.0)
    rounds = 1
    timeout = 180

    def setup(self, model, feature):
        self.workload = Workload(model, 2000, 5)
        if not self.workload.supports_feature(feature):
            raise NotImplementedError  # makes asv skip the benchmark

    def time_call(self, model, feature):
        self.workload.run_feature(feature)


class Posteriors:
    params = list(MODELS)
    param_names = ["model"]
    timeout = 180

    def setup(self, model):
        self.workload = Workload(model, 2000, 5)

    def peakmem_sample(self, model):
        self.workload.run_sample()

    def track_effective_draws_per_second(self, model):
        start_time = time.perf_counter()
        posterior = self.workload.run_sample()
        seconds = time.perf_counter() - start_time
        return posterior.ess().mean() / seconds

    track_effective_draws_per_second.unit = "draws/s"
