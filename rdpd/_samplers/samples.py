"""The return types of the samplers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rdpd._utils.arrays import Array


@dataclass(frozen=True)
class Diagnostics:
    """The sampling method of a posterior, and the diagnostics of its draws.

    An attribute is None if it does not apply to the method.

    Attributes
    ----------
    method : str
        The method that produced the draws, such as ``"importance"``, ``"mcmc"`` or ``"quadrature"``.
    problem : str or None
        A description of the diagnostic that failed, or None if all passed.
    pareto_k : float or None
        The Pareto shape of the importance weights' upper tail. Values below 0.7 are reliable.
    divergences : int or None
        The number of divergent NUTS trajectories after the warmup.
    expansion_error : float or None
        The posterior standard deviation of the error in the log density, if the draws were evaluated on a polynomial
        surrogate of the log likelihood.
    """

    method: str
    problem: str | None = None
    pareto_k: float | None = None
    divergences: int | None = None
    expansion_error: float | None = None

    @property
    def trusted(self) -> bool:
        """bool: Whether all diagnostics passed, so that `problem` is None."""
        return self.problem is None


class Samples(NamedTuple):
    """Draws from a target, in the target's coordinates."""

    points: Array  # equally weighted, with the chains concatenated; shape (draws, dimension)
    diagnostics: Diagnostics
    log_integral: float | None = None  # of the target's density


def get_chain_count(draw_count: int) -> int:
    """Return the largest of 4, 2 and 1 that divides `draw_count`."""
    return math.gcd(draw_count, 4)
