"""The unnormalized marginal likelihood: the integral of prior * exp(sum of q)."""

import numpy as np

from rdpd._core.target import Target
from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._samplers.importance import adapt_proposal, sample_by_importance
from rdpd._samplers.samples import Samples
from rdpd._utils.exceptions import format_items
from rdpd._utils.execution import Executor

DRAW_COUNT = 20_000  # gives the log integral a standard error of about 0.01


def check_marginal_defined(posterior_spec: PosteriorSpec) -> None:
    """Raise ValueError unless the posterior is uncalibrated and every parameter has a specified, proper prior."""
    if posterior_spec.calibrate:
        raise ValueError(
            "The marginal likelihood requires calibrate=False, because calibration rescales each model's likelihood "
            "differently. Sample with calibrate=False and proper priors, or use rdpd.compare."
        )
    prior = posterior_spec.prior
    proper_indices = set(prior.specified_indices) - {j for j, value in prior.marginals.items() if not value.is_proper}
    if names := [name for j, name in enumerate(prior.coordinates.names) if j not in proper_indices]:
        raise ValueError(
            f"The marginal likelihood requires a stated, proper prior for every parameter; {format_items(names)} has a "
            "flat prior or a data-dependent default. Specify it in prior, or use rdpd.compare."
        )


def integrate_target(target: Target, rng: np.random.Generator, executor: Executor) -> Samples:
    """Return importance samples with an accurate `log_integral`, for samplers that do not provide one."""
    return sample_by_importance(target, adapt_proposal(target, DRAW_COUNT, rng, executor), DRAW_COUNT, rng, executor)
