"""Settings for the label-marginalized surrogate transitions, without which the scale mixes slowly for many rows."""

import math
from typing import NamedTuple

import numpy as np

from rdpd._kernels.interfaces import Density
from rdpd._models.mixture.component import Component, assign_bins
from rdpd._models.mixture.priors import TruncatedPrior, truncate_prior
from rdpd._utils.arrays import Array

MAX_BINS = 2000
ROW_UPDATES_PER_TRANSITION = 10_000  # with fewer rows, there are several sweeps between transitions


class SurrogateTransitionConfig(NamedTuple):
    """The settings that `SurrogateTransitionChain` reads. They affect only how fast the chain mixes."""

    bins: np.ndarray  # the bin index of each row
    centers: Array  # a value in each bin
    base: Density  # the base distribution, or a compiled approximation of it
    atom_unit: float  # approximately a component's sd
    sweeps_per_transition: int
    trajectory_count: int
    mean_step_count: int  # mean leapfrog steps per trajectory
    split_merge_count: int  # split-merge proposals before and after a trajectory
    min_weight: float  # the minimum weight, in rows, of an atom that a trajectory moves
    adaptation_sweep_count: int  # sweeps during which the step size adapts


def configure_transitions(
    y: Array, component: Component, base: TruncatedPrior, scale: float, warmup_sweep_count: int
) -> SurrogateTransitionConfig | None:
    """Return the settings for an approximate `scale`, or None where the transitions would cost more than they save."""
    from scipy import stats

    row_count = len(y)
    sd = scale * component.width
    # The binned log likelihood must be within about 1 of the exact one; a nonsmooth density needs narrower bins.
    bin_width = sd * (6 / math.sqrt(row_count) if component.family.is_nonsmooth else min(0.4, 2 / row_count**0.17))
    first_indices, bins = assign_bins(y, bin_width)
    bin_count = len(first_indices)
    if bin_count > MAX_BINS or not component.is_fast:
        return None
    # A step moves an atom by about its standard error given the labels, so moving one sd takes sqrt(rows) steps. More
    # bins imply more atoms, each with fewer rows.
    step_count = math.ceil(0.5 * math.sqrt(row_count * min(1, 40 / bin_count)))
    # The budget is one evaluation of a bin for each row of each sweep.
    trajectories_per_sweep = row_count / (step_count * (2 * bin_count + 30))
    period = max(round(ROW_UPDATES_PER_TRANSITION / row_count), round(1 / trajectories_per_sweep), 1)
    if base.prior.marginals[0].uses_callback:
        lower, median, upper = base.compute_quantiles(np.array([0.25, 0.5, 0.75]))
        base = truncate_prior("loc", stats.t(5, median, (upper - lower) / 1.45), base.bounds)
    return SurrogateTransitionConfig(
        bins=bins,
        centers=y[first_indices],
        base=base.prior.build_density(),
        atom_unit=sd,
        sweeps_per_transition=period,
        trajectory_count=max(round(period * trajectories_per_sweep), 1),
        mean_step_count=step_count,
        split_merge_count=math.ceil(math.sqrt(row_count) * min(max(bin_count / 40, 1), 3)),
        min_weight=8.0,
        adaptation_sweep_count=warmup_sweep_count,
    )
