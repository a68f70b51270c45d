"""The smoothness prior: a Gaussian roughness penalty whose smoothing parameters are estimated from the data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rdpd._families.coordinates import Coordinates
from rdpd._priors.marginal import Marginal, Prior
from rdpd._utils.arrays import Array

JITTER = 1e-13  # added to a unit diagonal; keeps a precision invertible if its terms differ beyond double precision
LOG_SD_TOLERANCE = 0.02  # convergence threshold for the change in the log of any prior sd


class SmoothnessPrior(NamedTuple):
    """Independent normal priors with mean 0 for the spline coefficients."""

    spans: Sequence[slice] = ()  # the coefficients of each smooth term
    sqrt_precision: Array = np.zeros(0)  # 1 / sd by coefficient, in the user's units; 0 outside the spans
    effective_df: Sequence[float] = ()  # the effective degrees of freedom of each smooth term

    @property
    def coefficient_count(self) -> int:
        """The number of penalized coefficients."""
        return sum(span.stop - span.start for span in self.spans)

    def count_effective_coefficients(self, total_count: float) -> float:
        """Return the effective degrees of freedom of `total_count` coefficients, including the unpenalized ones."""
        return max(total_count - self.coefficient_count, 1) + sum(self.effective_df)

    def standardize(self, matrix: Array) -> Array:
        """Return the matrix that maps x to the coefficients in prior sds, if the coefficients are `matrix` @ x."""
        return self.sqrt_precision[:, None] * matrix[: len(self.sqrt_precision)]

    def update_smoothing_parameters(self, matrix: Array, information: Array, point: Array) -> "SmoothnessPrior":
        """Maximize the marginal likelihood, under a flat prior on each sd, by Fellner-Schall updates.

        The coefficients are `matrix` @ x. The likelihood of x is approximated as normal with precision `information`,
        and `point` is the posterior mode of x under this prior.
        """
        current = self
        score = information @ point + self.standardize(matrix).T @ (self.standardize(matrix) @ point)
        for _ in range(100):
            penalty_factor = current.standardize(matrix)
            precision = information + penalty_factor.T @ penalty_factor
            scales = np.sqrt(precision.diagonal())
            scaled_precision = precision / scales / scales[:, None] + JITTER * np.eye(len(scales))
            gain = np.linalg.solve(scaled_precision, (penalty_factor / scales).T).T / scales
            standardized = gain @ score
            coefficient_df = 1 - (gain * penalty_factor).sum(1)
            effective_df = [max(float(coefficient_df[span].sum()), 1e-9) for span in self.spans]
            updated = SmoothnessPrior(self.spans, current.sqrt_precision.copy(), effective_df)
            for span, term_df in zip(self.spans, effective_df):
                precision_ratio = term_df / (standardized[span] @ standardized[span] + 1)
                # One coefficient does not bound its sd, so the sd stops growing once the prior's effect is negligible.
                if not (precision_ratio < 1 and coefficient_df[span].min() > 0.99):
                    updated.sqrt_precision[span] *= math.sqrt(precision_ratio)
            if updated.is_close_to(current, LOG_SD_TOLERANCE / 10):
                break
            current = updated
        return updated

    def is_close_to(self, other: "SmoothnessPrior", tolerance: float = LOG_SD_TOLERANCE) -> bool:
        """Return whether the log prior sd of every smooth term is within `tolerance` of that in `other`."""
        return all(
            abs(math.log(self.sqrt_precision[span.start] / other.sqrt_precision[span.start])) < tolerance
            for span in self.spans
        )

    def compute_penalty(self, coordinates: Coordinates, point: Array) -> tuple[Array, Array]:
        """Return the Hessian and the gradient of the negative log prior with respect to theta, at `point`."""
        factor = self.standardize(coordinates.matrix)
        return factor.T @ factor, (self.sqrt_precision * coordinates.to_psi(point)[: len(factor)]) @ factor

    def add_to(self, prior: Prior) -> Prior:
        """Return `prior` with a normal marginal for each spline coefficient that it leaves unspecified."""
        indices = self.sqrt_precision.nonzero()[0].tolist()
        normals = {j: Marginal.normal(0, 1 / self.sqrt_precision[j], -math.inf, math.inf) for j in indices}
        return replace(prior, marginals={**normals, **prior.marginals})
