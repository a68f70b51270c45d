"""Bayesian inference that outliers and wrong models don't derail."""

import importlib.util
from typing import TYPE_CHECKING, Any

from rdpd import datasets, misspec
from rdpd._comparison import bayes_factor, compare
from rdpd._families.divergence import alpha_loglik, power_integral
from rdpd._kernels.simd import INSTRUCTION_SET
from rdpd._models.iid import IID
from rdpd._models.mixture.model import Mixture
from rdpd._models.nonlinear.model import Nonlinear
from rdpd._models.quantile.model import QuantileRegression
from rdpd._models.regression import Regression
from rdpd._models.series.autoregression import AR
from rdpd._models.series.chain import MarkovChain
from rdpd._models.series.diffusion import Diffusion
from rdpd._models.series.garch import GARCH
from rdpd._models.series.markov import Markov
from rdpd._models.series.poisson import PoissonAR
from rdpd._models.smooth.regression import SmoothRegression
from rdpd._postestimation.predictive import Predictive
from rdpd._results.estimate import Estimate
from rdpd._results.posterior import Posterior
from rdpd._samplers.weights import importance_weights
from rdpd._utils.exceptions import CalibrationWarning, DataWarning, RdpdWarning, RootWarning, SamplingWarning
from rdpd._utils.optional import import_optional as _import_optional

if TYPE_CHECKING:
    from rdpd._sklearn.estimators import BayesianQuantileRegressor as BayesianQuantileRegressor
    from rdpd._sklearn.estimators import DPDClassifier as DPDClassifier
    from rdpd._sklearn.estimators import DPDRegressor as DPDRegressor

__version__ = "0.1.0"

__all__ = [
    "AR",
    "GARCH",
    "Diffusion",
    "Markov",
    "MarkovChain",
    "PoissonAR",
    "IID",
    "INSTRUCTION_SET",
    "CalibrationWarning",
    "DataWarning",
    "Estimate",
    "Mixture",
    "Nonlinear",
    "Posterior",
    "Predictive",
    "QuantileRegression",
    "RdpdWarning",
    "Regression",
    "RootWarning",
    "SamplingWarning",
    "SmoothRegression",
    "alpha_loglik",
    "bayes_factor",
    "compare",
    "datasets",
    "importance_weights",
    "misspec",
    "power_integral",
]

# Left out of __all__, so that `from rdpd import *` works without scikit-learn.
_ESTIMATORS = ("BayesianQuantileRegressor", "DPDClassifier", "DPDRegressor")

if not TYPE_CHECKING:  # a type checker would take every misspelt name for a lazy one

    def __getattr__(name: str) -> Any:
        if name not in _ESTIMATORS:
            raise AttributeError(f"module 'rdpd' has no attribute {name!r}")
        _import_optional("sklearn", "sklearn")
        return getattr(importlib.import_module("rdpd._sklearn.estimators"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__", *(_ESTIMATORS if importlib.util.find_spec("sklearn") else ())])
