"""The mapping from a model's weighted rows to single observations."""

from typing import Any, NamedTuple

import numpy as np

from rdpd._utils.arrays import Array


class Observations(NamedTuple):
    """The observations that a model's rows represent, in the order of the rows."""

    row_indices: Array  # the row of each observation
    weights: Array | None  # the weight of each observation, with a mean of 1 for sampling weights; None if all are 1

    @classmethod
    def from_data(cls, data: Any, max_count: int) -> "Observations":
        """Return the observations of a `Dataset`.

        A row is repeated by its frequency if all frequencies are integers that sum to at most `max_count`. Otherwise
        each row of nonzero weight is one weighted observation.
        """
        if data.frequencies is None:
            return cls(np.arange(data.row_count), None)
        row_indices = np.flatnonzero(data.frequencies)
        weights = data.frequencies[row_indices]
        if getattr(data, "has_sampling_weights", False):
            return cls(row_indices, weights / weights.mean() if np.ptp(weights) else None)
        if (weights == np.rint(weights)).all() and weights.sum() <= max(max_count, len(weights)):
            return cls(row_indices.repeat(weights.astype(np.intp)), None)
        return cls(row_indices, weights)
