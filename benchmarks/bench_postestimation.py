"""Post-estimation: predictions, updates, the choice of alpha and comparisons."""

import time

import numpy as np
from scipy import stats

import rdpd

from .simulators import simulate_example


class PostEstimation:
    params = ["norm", "gamma", "poisson"]
    param_names = ["family"]

    def setup(self, family):
        self.data = simulate_example(family, 5, 1000, np.random.default_rng(0), contaminated=True)
        self.model = self.data.build_model()
        self.posterior = self.model.sample(rng=0)
        self.reduced_model = rdpd.Regression(self.data.X[:, :3], self.data.y, family)

    def time_predict_interval(self, family):
        self.posterior.predict_interval()

    def peakmem_predict_interval(self, family):
        self.posterior.predict_interval()

    def time_update(self, family):
        self.posterior.update(self.data.X[-10:], self.data.y[-10:], rng=0)

    def time_path(self, family):
        self.posterior.path(rng=0)

    def time_choose_alpha(self, family):
        self.model.fit("auto")

    def time_compare(self, family):
        rdpd.compare([self.model, self.reduced_model])


class Predictive:
    params = ["squared", "absolute", "hellinger"]
    param_names = ["loss"]

    def setup(self, loss):
        self.posterior = rdpd.IID(np.random.default_rng(0).standard_normal(100)).sample(rng=0)
        self.z = np.linspace(-4, 4, 1000)

    def time_pdf(self, loss):
        self.posterior.predictive(loss=loss).pdf(self.z)

    def time_quantiles(self, loss):
        self.posterior.predictive(loss=loss).ppf([0.025, 0.5, 0.975])


def track_predictive_speedup_over_scipy():
    """Return the speedup of the predictive density over averaging SciPy's density over the draws."""
    posterior = rdpd.IID(np.random.default_rng(0).standard_normal(100)).sample(rng=0)
    z = np.linspace(-4, 4, 1000)
    start_time = time.process_time()
    actual = posterior.predictive().pdf(z)
    split_time = time.process_time()
    expected = stats.norm.pdf(z[:, None], posterior["loc"].ravel(), posterior["scale"].ravel()).mean(1)
    speedup = (time.process_time() - split_time) / (split_time - start_time)
    np.testing.assert_allclose(actual, expected)
    return speedup


def time_enumeration():
    discrete_prior = {"loc": dict.fromkeys(np.linspace(-2, 2, 300), 1 / 300), "scale": stats.randint(1, 100)}
    rdpd.IID(10 * np.random.default_rng(0).standard_normal(100)).sample(prior=discrete_prior, rng=0)
