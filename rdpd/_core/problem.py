"""The inputs that a model supplies to the optimizer and the samplers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._families.coordinates import Coordinates
from rdpd._priors.smoothness import SmoothnessPrior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import RdpdWarning


class FreeScale(NamedTuple):
    """An estimated scale, which can collapse to 0 on rows that are fitted exactly."""

    index: int  # type: ignore[assignment]  # of the log scale in theta
    fallback: float  # the lower bound to refit with, if the log scale reaches its original lower bound
    reference: float = -math.inf  # an estimate of the log scale that is not prone to collapse
    # Returns the largest fraction of rows that can be fitted exactly, and a theta that fits them.
    find_exact_fit: Callable[[], tuple[float, Array]] | None = None


@dataclass(frozen=True)
class Problem:
    """A likelihood with its parameterization, bounds and initial points.

    Points are in theta, where a unit step should change a row's linear predictor by about one sd of the data.
    """

    likelihood: Likelihood
    coordinates: Coordinates
    initial_point: Array  # robust if alpha > 0
    lower: Array
    upper: Array
    least_squares_initial_point: Array | None = None  # may lead to an alternative optimum
    pilot_indices: Array | None = None  # a subset of rows on which preliminary optimization is cheap
    scale: FreeScale | None = None
    log_unit: float = 0.0  # the log density in working units minus the log density in the user's units
    groups: Array | None = None  # the zero-based cluster index of each row
    has_factors: bool = False  # whether a column of the design may be the indicator of a group of rows
    support_bound_index: int | None = None  # the index in theta of the support's lower endpoint, if it is estimated
    aliased_count: int = 0  # the number of directions that the model has already reported as undetermined
    # The indices in theta whose bounds are constraints of the model rather than safeguards against collapse.
    constrained_indices: Sequence[int] = ()
    max_displacement: Array | None = None  # the limit on each parameter's distance from `initial_point`
    screening_alpha: float = 0.0  # if positive, the rows are screened under the divergence fit at this alpha
    has_free_mean: bool = False  # whether the response is a count or an amount whose mean is estimated
    # Maps row weights to the residuals of a high-breakdown fit on the link scale, and their spread.
    compute_initial_residuals: Callable[[Array], tuple[Array, float]] | None = None
    smoothness: SmoothnessPrior = SmoothnessPrior()  # the Gaussian prior of the terms, which enters the optimization
    warnings: tuple[RdpdWarning, ...] = ()  # about the data, from the computation of `initial_point`

    def has_collapsed_scale(self, point: Array) -> bool:
        """Return whether the scale is estimated and is at its lower bound in `point`."""
        return self.scale is not None and bool(point[self.scale.index] <= self.lower[self.scale.index])

    def compute_domain(self) -> tuple[Array, Array]:
        """Return the lower and upper bounds on psi that are constraints of the model."""
        is_constrained = [index in self.constrained_indices for index in range(len(self.initial_point))]
        lower, upper = self.coordinates.to_psi_bounds(
            np.where(is_constrained, self.lower, -np.inf), np.where(is_constrained, self.upper, np.inf)
        )
        return np.maximum(lower, self.coordinates.min_psi), upper
