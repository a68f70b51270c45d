"""Models that are finite lists of distributions, and the comparison of their members."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import RdpdWarning
from rdpd._utils.execution import Executor
from rdpd.misspec._distributions import Distribution, check_same_measure

TIE_TOLERANCE = 1e-9  # on the expected alpha-likelihood, in units in which it is of order 1


class Member(NamedTuple):
    """One distribution of a model, with the names and values of its free parameters."""

    distribution: Distribution
    names: list[str]
    params: Array


type SearchResult = tuple[list[Member], list[RdpdWarning]]  # the closest members, and the warnings of the search


def compute_expected_alpha_likelihood(truth: Distribution, f: Distribution, alpha: float) -> float:
    """Return the expectation under `truth` of the alpha-likelihood of `f`, up to a constant."""
    breakpoints = [] if truth.is_discrete else [f.breakpoints]
    if not alpha:
        return truth.integrate(lambda y, log_truth: np.exp(log_truth) * f.compute_log_density(y), breakpoints)
    mean_power = truth.integrate(lambda y, log_truth: np.exp(log_truth + alpha * f.compute_log_density(y)), breakpoints)
    return mean_power / alpha - f.compute_power_integral(alpha) / (1 + alpha)


def find_best_indices(members: Sequence[Member], scores: Sequence[float], alpha: float) -> Array:
    """Return the increasing indices of the member with the highest expected alpha-likelihood and of its ties."""
    values = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    if not np.isfinite(values.max()):
        raise ValueError(
            f"Every member of the model is infinitely far from truth at alpha={alpha:g}: its support excludes part of "
            "the support of truth, or its tails are too light. Choose another model, or use alpha > 0."
        )
    scale = members[int(values.argmax())].distribution.compute_power_integral(alpha)
    return np.flatnonzero(values.max() - values <= TIE_TOLERANCE * scale)


def read_distributions(truth: Distribution, sources: Any, argument_name: str) -> list[Distribution]:
    """Return the SciPy distributions in `sources`, checked to have the same base measure as `truth`."""
    if not (isinstance(sources, Sequence | np.ndarray) and len(sources)):
        raise TypeError(f"{argument_name} must be a list of one or more frozen distributions; got {sources!r}.")
    distributions = [Distribution(source, f"Each of {argument_name}") for source in sources]
    if len({distribution.is_discrete for distribution in distributions}) > 1:
        raise ValueError(f"{argument_name} must be all continuous or all discrete.")
    check_same_measure(truth, distributions[0].is_discrete, f"each of {argument_name}")
    return distributions


@dataclass(frozen=True)
class CandidateSpace:
    """A model with finitely many members."""

    members: list[Member]

    @property
    def name(self) -> str:
        """The description of the model in printed output."""
        return f"{len(self.members)} candidates"

    def find_closest_members(self, truth: Distribution, alpha: float, executor: Executor) -> SearchResult:
        """Return the members that minimize the divergence from `truth`, in their original order, and no warnings."""
        scores = executor.map(
            lambda member: compute_expected_alpha_likelihood(truth, member.distribution, alpha),
            self.members,
            "Comparing candidates",
        )
        return [self.members[index] for index in find_best_indices(self.members, scores, alpha)], []
