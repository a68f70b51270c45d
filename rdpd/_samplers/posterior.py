"""From a posterior's specification to its draws."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._samplers.enumeration import Enumeration, enumerate_posterior
from rdpd._samplers.methods import draw_samples
from rdpd._samplers.samples import Diagnostics
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

MAX_DRAW_ELEMENTS = 200_000_000  # draws times parameters: 1.6 GB


class SampleOptions(NamedTuple):
    """The arguments of `Model.sample` that specify a posterior and how to draw from it."""

    alpha: Any
    prior: Any
    calibrate: bool
    safeguards: bool
    draw_count: int
    method: str
    thin: int | None = None  # Gibbs sweeps for each draw of a mixture


@dataclass(eq=False)
class PosteriorSamples:
    """Equally weighted draws, one chain after another."""

    options: SampleOptions
    values: Array  # of the user's parameters, shaped (draws, parameters)
    diagnostics: Diagnostics
    theta: Array  # the same draws in working coordinates
    posterior_spec: PosteriorSpec
    log_integral: float | None = None  # of the target's density, once it is known
    enumeration: Enumeration | None = None  # under a discrete prior
    pool: Any = None  # the `DrawPool` that reweighting reuses, once it is computed


def check_draw_limit(draw_count: int, parameter_count: int) -> None:
    if draw_count * parameter_count > MAX_DRAW_ELEMENTS:
        raise ValueError(
            f"draws times parameters is limited to {MAX_DRAW_ELEMENTS:,}; got {draw_count:,} times "
            f"{parameter_count:,}. Ask for fewer draws."
        )


def draw_posterior(
    posterior_spec: PosteriorSpec, options: SampleOptions, rng: np.random.Generator, executor: Executor
) -> PosteriorSamples:
    """Enumerate a posterior under a discrete prior, and otherwise sample its target by `options.method`."""
    coordinates = posterior_spec.state.problem.coordinates
    if posterior_spec.prior.discrete:
        theta, diagnostics, log_total, enumeration, atom_indices = enumerate_posterior(
            posterior_spec, options.method, options.draw_count, rng, executor
        )
        values = coordinates.to_user(theta)
        # Rounding on the way through theta would break comparisons such as ``loc == 0``.
        values[:, enumeration.prior.indices] = enumeration.prior.values[atom_indices]
        return PosteriorSamples(options, values, diagnostics, theta, posterior_spec, log_total, enumeration)
    target = posterior_spec.build_target(options.draw_count if options.method == "auto" else 0)
    points, diagnostics, log_integral = draw_samples(target, options.method, options.draw_count, rng, executor)
    theta = target.to_theta(points)
    return PosteriorSamples(options, coordinates.to_user(theta), diagnostics, theta, posterior_spec, log_integral)
