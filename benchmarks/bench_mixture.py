"""Mixtures and projections."""

import time

import numpy as np
from scipy import stats

import rdpd

from .simulators.models import simulate_three_components


def measure_seconds_per_1000_sweeps(model):
    """Return the CPU time of 1,000 sweeps, without setup and warm-up.

    Each unit of `thin` adds one sweep for each of the 1,000 draws, and leaves the other work unchanged.
    """
    seconds = {}
    for thin in 1, 5, 1:  # the first call absorbs lazy imports, and its time is overwritten
        start_time = time.process_time()
        model.sample(draws=1000, thin=thin, rng=0, threads=1)
        seconds[thin] = time.process_time() - start_time
    return (seconds[5] - seconds[1]) / 4


class KnownScale:
    params = [100, 10_000]
    param_names = ["row_count"]

    def setup(self, row_count):
        self.model = rdpd.Mixture(simulate_three_components(row_count, np.random.default_rng(0)), scale=1)

    def track_seconds_per_1000_sweeps(self, row_count):
        return measure_seconds_per_1000_sweeps(self.model)

    def time_fit(self, row_count):
        self.model.fit()

    def peakmem_sample(self, row_count):
        self.model.sample(rng=0)

    def track_ess(self, row_count):
        return self.model.sample(rng=0).ess()[0]

    track_seconds_per_1000_sweeps.unit = "seconds"


class UnknownScale:
    def setup(self):
        self.model = rdpd.Mixture(simulate_three_components(10_000, np.random.default_rng(0)))

    def track_seconds_per_1000_sweeps(self):
        return measure_seconds_per_1000_sweeps(self.model)

    def track_scale_ess(self):
        posterior = self.model.sample(rng=0)
        return posterior.ess()[posterior.names.index("scale")]

    track_seconds_per_1000_sweeps.unit = "seconds"


def time_projection_on_mixtures():
    rdpd.misspec.project(stats.norm(0, 2), "mixture", bounds=(-1, 1))
