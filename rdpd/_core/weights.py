"""The interpretation of row weights: frequencies, or reciprocals of sampling probabilities."""

from typing import Any, NamedTuple

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error

WEIGHT_TYPES = ("frequency", "sampling")


class WeightSums(NamedTuple):
    """The statistics that determine the type and normalization of weights. They can be merged across partitions."""

    total: float = 0.0
    norm: float = 0.0  # Euclidean
    is_integer: bool = True

    @classmethod
    def from_weights(cls, weights: Array) -> "WeightSums":
        """Return the statistics of `weights`."""
        max_weight = weights.max() or 1.0
        norm = max_weight * np.linalg.norm(weights / max_weight)
        return cls(float(weights.sum()), float(norm), bool((weights == np.rint(weights)).all()))

    def add(self, other: "WeightSums") -> "WeightSums":
        """Return the statistics of these weights concatenated with those that `other` describes."""
        return WeightSums(
            self.total + other.total, np.hypot(self.norm, other.norm), self.is_integer and other.is_integer
        )


def check_weight_type(weight_type: str | None) -> None:
    """Raise ValueError unless `weight_type` is None or one of WEIGHT_TYPES."""
    if weight_type is not None and weight_type not in WEIGHT_TYPES:
        raise build_unknown_name_error("weight_type", weight_type, WEIGHT_TYPES)


def compute_weight_unit(sums: WeightSums, weight_type: str | None, row_count: int) -> float | None:
    """Return the divisor that makes sampling weights sum to Kish's effective sample size, or None for frequencies."""
    if not sums.total > 0:
        raise ValueError("weights sum to 0, which leaves no row to fit. At least one must be positive.")
    if weight_type == "sampling" or (weight_type is None and not sums.is_integer):
        return sums.norm * (sums.norm / sums.total)
    if row_count > 1 and sums.total < 1 + 1e-9:
        raise ValueError(
            f"Frequency weights are the number of observations in each row, but the weights of {row_count} rows sum to "
            f'only {sums.total:g}. Rescale weights to sum to the sample size, or use weight_type="sampling".'
        )
    return None


def check_effective_size(weights: Any, coefficient_count: int) -> None:
    """Raise ValueError if the normalized sampling `weights`, unlike the rows, leave no residual degrees of freedom."""
    if weights.sum() <= coefficient_count < np.count_nonzero(weights):
        raise ValueError(
            f"weights are so unequal that their effective sample size is {weights.sum():.3g}, too few for "
            f"{coefficient_count} coefficients and a scale. Trim the largest weights, or use fewer columns."
        )
