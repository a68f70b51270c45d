"""A call of every public feature, for any registered model."""

import warnings
from functools import cached_property

import numpy as np
import pandas as pd

import rdpd

from .simulators import MODELS

FEATURES = (
    "fit",
    "sample",
    "formula",
    "sklearn",
    "predict",
    "interval",
    "density",
    "update",
    "auto",
    "compare",
    "summary",
)
NEW_ROW_COUNT = 20
DENSITY_POINT_COUNT = 1000


class Workload:
    """Simulated data and a posterior for the model `name`, with a `run_<feature>` method for each of `FEATURES`."""

    def __init__(self, name, row_count, column_count, draw_count=4000):
        warnings.simplefilter("ignore", rdpd.RdpdWarning)
        self.name = name
        self.sample_options = {"draws": draw_count, "rng": 0, "threads": 1}
        rng = np.random.default_rng(row_count + column_count)
        self.data = MODELS[name].simulate(column_count, row_count, rng, True)
        self.new_data = self.data.take(slice(-NEW_ROW_COUNT, None))
        self.posterior = self.run_sample()
        self.model_options = getattr(self.data.build, "keywords", {})

    def supports_feature(self, feature):
        traits = MODELS[self.name].traits
        model = self.posterior.model
        is_single_result = not isinstance(self.model_options.get("quantile"), list)
        is_plain_linear = "linear" in traits and not self.data.options
        return {
            "formula": is_plain_linear and "smooth" not in self.name,
            "sklearn": is_plain_linear and is_single_result and "smooth" not in self.name,
            "interval": model.family.name != "categorical",
            "density": is_single_result and "exchangeable" in traits,
            "auto": "alpha" in traits,
            "compare": is_single_result and "alpha" in traits,
        }.get(feature, True)

    def run_feature(self, feature):
        return getattr(self, f"run_{feature}")()

    @cached_property
    def frame(self):
        return pd.DataFrame(self.data.X).add_prefix("x").assign(y=self.data.y)

    def run_fit(self):
        return self.data.build_model().fit()

    def run_sample(self):
        return self.data.build_model().sample(**self.sample_options)

    def run_formula(self):
        formula = "y ~ " + " + ".join(self.frame.columns[:-1])
        model = type(self.posterior.model).from_formula(formula, self.frame, **self.model_options)
        return model.sample(**self.sample_options)

    def run_sklearn(self):
        estimator_options = {
            **self.model_options,
            "draws": self.sample_options["draws"],
            "random_state": 0,
            "n_jobs": 1,
        }
        if self.data.family in ("bernoulli", "categorical"):
            del estimator_options["family"]
            return rdpd.DPDClassifier(**estimator_options).fit(self.data.X, self.data.y)
        estimator_type = rdpd.BayesianQuantileRegressor if "quantile" in estimator_options else rdpd.DPDRegressor
        return estimator_type(**estimator_options).fit(self.data.X, self.data.y)

    def run_predict(self):
        return self.posterior.predict()

    def run_interval(self):
        return self.posterior.predict_interval()

    def run_density(self):
        y = self.data.y
        if not self.data.X.shape[1]:
            return self.posterior.predictive().pdf(np.resize(y, (DENSITY_POINT_COUNT, *y.shape[1:])))
        options = {key: value for key, value in self.new_data.options.items() if key != "groups"}
        points = np.resize(y, (DENSITY_POINT_COUNT // NEW_ROW_COUNT, NEW_ROW_COUNT))
        return self.posterior.predictive(self.new_data.X, **options).pdf(points)

    def run_update(self):
        data = (self.new_data.X, self.new_data.y) if self.new_data.X.shape[1] else (self.new_data.y,)
        return self.posterior.update(*data, **self.new_data.options, rng=0, threads=1)

    def run_auto(self):
        return self.data.build_model().fit("auto")

    def run_compare(self):
        return rdpd.compare([self.data.build_model(), self.data.build_model()])

    def run_summary(self):
        return self.posterior.summary(), self.posterior.outliers()
