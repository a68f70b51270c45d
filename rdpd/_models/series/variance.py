"""The data, the innovations and the variance recursion of GARCH."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from rdpd._estimation.scatter import compute_taper_weights
from rdpd._families.base import LinearPredictors
from rdpd._families.location_scale import Normal, StudentT
from rdpd._kernels.simd.recursions import Variance
from rdpd._models.series.outlier_filter import TAPER_LIMITS, compute_robust_spread
from rdpd._models.series.recursive import Recursion, RecursiveData
from rdpd._utils.arrays import Array, pad_columns

DF_INDEX = 4  # of 1 / df among the parameters, if it is one
CONFIRMATION_LAGS = (1, 2)
# A previous deviation confirms a large one up to the first ratio of their magnitudes, and not beyond the second.
CONFIRMATION_RATIOS = (2.0, 3.0)


class NormalInnovations(Normal):
    unbounded_cause = "The series is too short, or has too few distinct values"


class StudentInnovations(StudentT):
    unbounded_cause = NormalInnovations.unbounded_cause

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return 2 * special.stdtr(1 / eta[2], -np.abs(t - eta[0]) * np.exp(-eta[1]))


@dataclass(frozen=True, kw_only=True)
class ReturnData(RecursiveData):
    t: Array  # (y - center) / unit, which the kernels read; 0 for a missing value
    center: float
    unit: float

    @cached_property
    def kernel_columns(self) -> Array:
        """The padded `data` of the kernel.

        A large deviation is never shrunk to the variance if a similar one just preceded it. It then enters the
        recursion at the filter's cap, so a run of them raises the variance geometrically.
        """
        magnitudes = np.abs(self.t) + 1e-100
        ratios = np.full(len(magnitudes), np.inf)
        for lag in CONFIRMATION_LAGS:
            current, previous = magnitudes[lag:], magnitudes[:-lag]
            lag_ratios: Array = np.maximum(current, previous) / np.minimum(current, previous)
            ratios[lag:] = np.minimum(ratios[lag:], lag_ratios)
        max_shrinkage = 1 - compute_taper_weights(ratios, *CONFIRMATION_RATIOS)
        return pad_columns(self.t, max_shrinkage, np.where(self.is_missing, -np.inf, np.inf))

    @cached_property
    def robust_backcast(self) -> float:
        head = np.abs(self.t[self.head_indices])
        weights = self.build_backcast_weights(compute_taper_weights(head / compute_robust_spread(head), *TAPER_LIMITS))
        return float(weights @ self.t[: len(weights)] ** 2)

    @cached_property
    def backcast(self) -> float:
        weights = self.build_backcast_weights(1.0)
        return float(weights @ (self.t[: len(weights)] - self.t[~self.is_missing].mean()) ** 2)


@dataclass(frozen=True)
class VarianceRecursion(Recursion):
    filter_scale: float  # multiplies the filter's thresholds; inf for no filter
    inverse_df: float = 0.0  # of the innovations, unless it is a parameter; 0 for normal ones

    omega_index = 1

    @property
    def is_student(self) -> bool:
        return len(self.shift) > DF_INDEX or self.inverse_df > 0

    @property
    def varies(self) -> list[bool]:
        return [False, True, False] if self.is_student else [False, True]

    def compile(self) -> Any:
        data = self.data
        backcast = data.robust_backcast if self.filter_scale < np.inf else data.backcast
        return Variance(
            data.kernel_columns, backcast, self.omega_offset, self.shift, self.scale, self.filter_scale, self.inverse_df
        )

    def to_linear_predictors(self, psi: Array, means: Array, covariates: Array) -> LinearPredictors:
        if not self.is_student:
            return [psi[:, :1], 0.5 * np.log(means)]
        inverse_df = psi[:, DF_INDEX:] if psi.shape[1] > DF_INDEX else np.full((len(psi), 1), self.inverse_df)
        return [psi[:, :1], 0.5 * np.log((1 - 2 * inverse_df) * means), inverse_df]

    def compute_innovations(self, eta: LinearPredictors, means: Array, values: Array) -> Array:
        return (values - eta[0]) ** 2
