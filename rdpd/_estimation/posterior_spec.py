"""The specification of a posterior. Unlike its compiled `Target`, it can be pickled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from rdpd._core.target import Target
from rdpd._estimation.calibration import build_calibrated_target, diagnose_truncation
from rdpd._estimation.optimization import FitState
from rdpd._estimation.prior_conflict import PriorConflict, build_conflict_target
from rdpd._estimation.uncalibrated import build_uncalibrated_target, diagnose_calibration
from rdpd._priors.marginal import Prior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import CalibrationWarning

# The integer is the number of draws for which to offer a surrogate of the likelihood; 0 for none.
type TargetBuilder = Callable[[PosteriorSpec, int], Target]


@dataclass(frozen=True)
class PosteriorSpec:
    state: FitState
    prior: Prior
    calibrate: bool
    target_builder: TargetBuilder
    conflict: PriorConflict | None = None

    def build_target(self, surrogate_draw_count: int = 0) -> Target:
        return self.target_builder(self, surrogate_draw_count)

    def diagnose_draws(self, theta: Array) -> Iterator[CalibrationWarning]:
        """Yield a warning if the draws `theta` reveal a conflict with the prior, or miscalibration."""
        if self.conflict:
            yield CalibrationWarning(
                f"The prior conflicts with the data: it moves the fit by {self.conflict.distance:.3g} standard errors "
                "from the estimate. Check the units of prior."
            )
        elif self.calibrate:
            yield from diagnose_truncation(self.state, self.prior, theta)
        else:
            yield from diagnose_calibration(self.state, theta)


def build_default_target(posterior_spec: PosteriorSpec, surrogate_draw_count: int) -> Target:
    """Return the calibrated or the published posterior.

    A user's prior on a penalized coefficient multiplies the term's own prior if calibrated, and otherwise replaces it.
    """
    state = posterior_spec.state
    if posterior_spec.conflict:
        return build_conflict_target(state, posterior_spec.prior, posterior_spec.conflict)
    if not posterior_spec.calibrate:
        return build_uncalibrated_target(state, state.problem.smoothness.add_to(posterior_spec.prior))
    if state.problem.smoothness.spans:
        # A prior on every coefficient replaces a fit's ridge, but this ridge is the terms' prior and must remain.
        coordinates = replace(state.problem.coordinates, coefficient_indices=())
        state = replace(state, problem=replace(state.problem, coordinates=coordinates))
    return build_calibrated_target(state, posterior_spec.prior, surrogate_draw_count)
