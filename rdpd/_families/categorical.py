"""Families whose response is one of a finite set of classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.base import Family, LinearPredictors, Parameter
from rdpd._families.bounded import PROPORTION_LINKS, compute_expit
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd import categorical as kernels
from rdpd._utils.arrays import Array

PROBABILITY_PARAMETER = Parameter("p", 0, Transform.EXPIT, jeffreys=(0.5, 0.5))
SEPARATION_MESSAGE = (
    "The classes are separated, at least among the inliers, or one is absent from the sample or a group"
)


class ClassFamily(Family):
    """t is the class index, and eta[k] is the log odds of class k + 1 against class 0."""

    is_discrete = True
    unbounded_cause = SEPARATION_MESSAGE

    def linearize(self, t: Array, trials: Array | None) -> None:
        return None

    def compute_probabilities(self, eta: LinearPredictors) -> Array:
        """Return the class probabilities, with the classes along the last axis."""
        # With the classes first in memory, NumPy's inner loops run over the longer row axis.
        return np.moveaxis(special.softmax(np.stack(np.broadcast_arrays(0.0, *eta)), 0), 0, -1)

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return self.compute_probabilities(eta).argmax(-1).astype(np.float64)

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the total probability of the classes that are no more probable than the observed class `t`."""
        probabilities = np.broadcast_to(self.compute_probabilities(eta), (len(t), len(eta) + 1))
        observed_probability = np.take_along_axis(probabilities, t.astype(np.intp)[:, None], 1)
        return np.where(probabilities > observed_probability, 0, probabilities).sum(1)

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, float]:
        return np.tile(np.arange(len(eta) + 1.0), (eta.shape[1], 1)), 0.0


class Bernoulli(ClassFamily):
    name = "bernoulli"
    aliases = ("binary",)
    kernel_class = kernels.Bernoulli
    parameters = (PROBABILITY_PARAMETER,)
    links = PROPORTION_LINKS
    support = "0 or 1"

    def contains(self, y: Array, trials: Array | None) -> Array:
        return (y == 0) | (y == 1)

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return compute_expit(eta[0])


@dataclass(frozen=True)
class Categorical(ClassFamily):
    labels: tuple[Any, ...] = (0, 1, 2)

    name = "categorical"
    aliases = ("multinomial",)
    links = {"logit": None}

    @property
    def parameters(self) -> Sequence[Parameter]:  # type: ignore[override]
        return [Parameter(f"p[{label}]", k) for k, label in enumerate(self.labels[1:])]

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        return kernels.Categorical(alpha, len(self.labels))

    def build_joint_transform(self, fixed: Mapping[int, float]) -> Callable[[Array], Array]:
        if fixed:
            raise ValueError("fixed: the categorical family's probabilities can't be fixed.")
        return self._convert_log_odds

    def _convert_log_odds(self, log_odds: Array) -> Array:
        """Return the probabilities of all classes but the first, for `log_odds` along the last axis."""
        return self.compute_probabilities(list(np.moveaxis(log_odds, -1, 0)))[..., 1:]

    def build_distribution(self, eta: LinearPredictors, trials: Array | None = None) -> Any:
        from scipy import stats

        return stats.multinomial(1, self.compute_probabilities(eta))

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        return self.compute_probabilities(eta)
