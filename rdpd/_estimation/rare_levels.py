"""Directions that depend on a few rows, such as the effect of a factor level with one to ten rows.

The residuals of those rows estimate their variance and curvature poorly, so the model's values replace both.
"""

import functools
from typing import NamedTuple

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._estimation.expectations import Expectations
from rdpd._estimation.scatter import compute_taper_weights
from rdpd._utils.arrays import Array, pad_weights

# The fraction to which a row is rare rises from 0 to 1 over this range of its leverage minus twice the mean leverage.
EXCESS_LEVERAGE_RANGE = (0.03, 0.15)


class RareRows(NamedTuple):
    """The rows of high leverage that belong to rare levels."""

    fractions: Array | None  # in [0, 1], to which each row is rare; None if the rows are not in memory
    sensitivity: Array  # their contribution to the model's J


@functools.singledispatch
def find_rare_rows(likelihood: Likelihood, point: Array, expectations: Expectations) -> RareRows | None:
    """Return the rare rows of `likelihood` at `point`, or None if there are none."""
    return weigh_rare_rows(likelihood, point, expectations, expectations, likelihood.copies.sum())


def weigh_rare_rows(
    likelihood: Likelihood, point: Array, partition: Expectations, pooled: Expectations, observation_count: float
) -> RareRows | None:
    """Return the rare rows of `likelihood`, one partition of a sample, or None if there are none.

    `partition` holds the expectations of these rows, and `pooled` those of all `observation_count` observations.
    """
    row_count = likelihood.row_count
    row_terms = likelihood.build_objective().evaluate_rows(point)
    weights = partition.density_weights[:row_count]
    leverage = partition.row_moments.information * row_terms.compute_unit_leverage(pooled.penalized_sensitivity)
    leverage = np.nan_to_num(leverage[:row_count] * weights / np.maximum(likelihood.copies[:row_count], 1))
    excess = leverage - 2 * len(point) / observation_count
    if not excess.max() > EXCESS_LEVERAGE_RANGE[0]:
        return None
    fractions = 1 - compute_taper_weights(excess, *EXCESS_LEVERAGE_RANGE)
    rare_weights = pad_weights(fractions * weights, row_count)
    return RareRows(
        fractions, row_terms.compute_expected_matrices(partition.moments[:1], partition.levels, [rare_weights])[0]
    )
