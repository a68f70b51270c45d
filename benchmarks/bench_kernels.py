"""The compiled sum of q: its time per term, and its speedup over NumPy."""

import time
from dataclasses import replace

import numpy as np

import rdpd

from .numpy_terms import ALPHA, compute_q_sum
from .simulators import CASES, simulate_example


def measure_min_seconds(*functions, repeat_count=5):
    """Return the minimum seconds of each function. Calls are interleaved, so that system load affects all equally."""
    times = np.empty((repeat_count, len(functions)))
    for row in times:
        for j, function in enumerate(functions):
            start_time = time.perf_counter()
            function()
            row[j] = time.perf_counter() - start_time
    return times.min(0)


class Kernel:
    def build_objective(self, model):
        problem = model.strategy.build_problem(model.spec, model.data, ALPHA, True)
        self.likelihood = replace(problem.likelihood, prescreening_weights=None)
        self.objective = self.likelihood.build_objective()
        self.points = problem.initial_point + 0.01 * np.random.default_rng(1).random((64, len(problem.initial_point)))

    def measure_nanoseconds_per_term(self):
        return 1e9 * measure_min_seconds(self.evaluate_kernel)[0] / len(self.points) / self.likelihood.row_count

    def evaluate_kernel(self):
        return self.objective.compute_values(self.points)

    def measure_speedup(self, evaluate_numpy):
        np.testing.assert_allclose(evaluate_numpy(), self.evaluate_kernel(), rtol=1e-4)
        numpy_seconds, kernel_seconds = measure_min_seconds(evaluate_numpy, self.evaluate_kernel)
        return numpy_seconds / kernel_seconds


class Families(Kernel):
    """50,000 rows of each family, with two covariates if it supports regression."""

    params = list(dict(CASES))
    param_names = ["family"]

    def setup(self, family):
        self.build_objective(
            simulate_example(family, dict(CASES)[family], 50_000, np.random.default_rng(0)).build_model()
        )

    def track_nanoseconds_per_term(self, family):
        return self.measure_nanoseconds_per_term()

    def track_speedup_over_numpy(self, family):
        return self.measure_speedup(lambda: [compute_q_sum(self.likelihood, point) for point in self.points])

    track_nanoseconds_per_term.unit = "ns"
    track_speedup_over_numpy.unit = "times"


class NormalIID(Kernel):
    params = [1000, 10_000, 100_000, 1_000_000]
    param_names = ["row_count"]

    def setup(self, row_count):
        self.build_objective(simulate_example("norm", 0, row_count, np.random.default_rng(0)).build_model())

    def track_nanoseconds_per_term(self, row_count):
        return self.measure_nanoseconds_per_term()

    def track_speedup_over_numpy(self, row_count):
        def compute_objective(loc, log_scale):
            total = np.exp(-0.5 * ALPHA * np.exp(-2 * log_scale) * (self.likelihood.t - loc) ** 2).sum()
            peak_power = np.exp(-ALPHA * (log_scale + 0.5 * np.log(2 * np.pi)))
            return (peak_power * total - row_count) / ALPHA - row_count * peak_power / (1 + ALPHA) ** 1.5

        return self.measure_speedup(lambda: [compute_objective(*point) for point in self.points])

    track_nanoseconds_per_term.unit = "ns"
    track_speedup_over_numpy.unit = "times"


class PoissonMeans(Kernel):
    params = [1e-3, 5, 1e6]
    param_names = ["mean"]

    def setup(self, mean):
        rng = np.random.default_rng(0)
        x = rng.normal(size=50_000)
        self.build_objective(rdpd.Regression(x, rng.poisson(mean * np.exp(0.3 * x)), "poisson"))

    def track_nanoseconds_per_term(self, mean):
        return self.measure_nanoseconds_per_term()

    track_nanoseconds_per_term.unit = "ns"


class ImportanceWeights:
    params = [4000, 1_000_000]
    param_names = ["draw_count"]

    def setup(self, draw_count):
        self.log_densities = np.random.default_rng(0).normal(size=(2, draw_count))

    def time_weights(self, draw_count):
        rdpd.importance_weights(*self.log_densities)
