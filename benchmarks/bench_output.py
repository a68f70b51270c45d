"""The overhead of the scikit-learn and ArviZ adapters."""

import numpy as np

import rdpd


class Estimator:
    params = [200, 20_000]
    param_names = ["row_count"]

    def setup(self, row_count):
        rng = np.random.default_rng(0)
        self.X = rng.normal(size=(row_count, 10))
        self.y = self.X.sum(1) + rng.normal(size=row_count)
        self.estimator = rdpd.DPDRegressor(n_jobs=1, random_state=0).fit(self.X, self.y)

    def time_fit(self, row_count):
        self.estimator.fit(self.X, self.y)

    def time_predict_with_std(self, row_count):
        self.estimator.predict(self.X, return_std=True)


class LogLikelihood:
    def setup(self):
        rng = np.random.default_rng(0)
        self.posterior = rdpd.Regression(rng.normal(size=(2000, 5)), rng.normal(size=2000)).sample(rng=0)
        self.posterior.to_arviz(False, False)  # so that the import isn't timed

    def time_to_arviz(self):
        self.posterior.to_arviz()

    def peakmem_to_arviz(self):
        self.posterior.to_arviz()
