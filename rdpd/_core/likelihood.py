"""The compiled alpha-likelihood of a family, a predictor and data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rdpd._families.base import Family
from rdpd._families.overdispersion import Overdispersed
from rdpd._kernels.simd.design import compute_squared_row_norms
from rdpd._kernels.simd.linear import LinearPredictor
from rdpd._kernels.simd.links import LinkedFamily
from rdpd._kernels.simd.objective import Objective
from rdpd._utils.arrays import Array, allocate_padded_matrix, pad_columns, pad_weights

# The optimizer smooths a nondifferentiable loss over each of these widths in turn.
SMOOTHING_WIDTHS = (1.0, 0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)
MAX_LOG_ZERO = -600.0  # an amount of 0 has a working response of log(1e-300) minus the log of its unit
PER_ROW_FIELDS = ("t", "trials", "frequencies", "prescreening_weights", "log_units", "inlier_weights", "quasi_weights")


class KernelPredictor(Protocol):
    """A picklable specification of a compiled predictor."""

    @property
    def varies(self) -> Sequence[bool]:
        """For each linear predictor, whether its value depends on the row."""

    def compile(self) -> Any:
        """Return the compiled predictor."""


class PredictorBlock(NamedTuple):
    """One linear predictor, `offset + theta[parameter_indices] @ design`, with padded arrays.

    If `design` is None, the single parameter is added to `offset` directly.
    """

    parameter_indices: Sequence[int]
    design: Array | None = None
    offset: Array | float = 0.0


@dataclass(frozen=True)
class LinearKernelPredictor:
    """A predictor that is linear in theta, with one block for each linear predictor."""

    dimension: int
    blocks: Sequence[PredictorBlock]

    @property
    def varies(self) -> list[bool]:
        """For each linear predictor, whether its value depends on the row."""
        return [design is not None or isinstance(offset, np.ndarray) for _, design, offset in self.blocks]

    @cached_property
    def squared_row_norms(self) -> Array:
        """The squared norm of each row of the first linear predictor's design."""
        return compute_squared_row_norms(self.blocks[0].design)

    def compile(self) -> Any:
        """Return the compiled predictor."""
        return LinearPredictor(self.dimension, self.blocks)

    def take(self, indices: Array) -> "LinearKernelPredictor":
        """Return the predictor of the rows at `indices`."""

        def select_rows(array: Any) -> Any:
            return take_padded(array, indices) if isinstance(array, np.ndarray) else array

        blocks = [
            PredictorBlock(parameter_indices, select_rows(design), select_rows(offset))
            for parameter_indices, design, offset in self.blocks
        ]
        return LinearKernelPredictor(self.dimension, blocks)


def take_padded(array: Array, indices: Array) -> Array:
    """Return the entries of `array` at `indices` along its last axis, padded with zeros."""
    padded = allocate_padded_matrix(len(array) if array.ndim == 2 else 1, len(indices))
    padded[:, : len(indices)] = array.take(indices, -1)
    padded[:, len(indices) :] = 0
    return padded if array.ndim == 2 else padded[0]


@dataclass(frozen=True)
class Likelihood:
    """The weighted sum over rows of the objective term q, which is the log density minus 1 at `alpha` = 0."""

    family: Family
    alpha: float
    predictor: KernelPredictor
    t: Array  # the working response, in the units of the linear predictors
    trials: Array | None = None
    frequencies: Array | None = None  # the multiplicity of each row
    # Multiplies each row's q; set before the fit, from the row's covariates, lags or label.
    prescreening_weights: Array | None = None
    factory: Any = None  # builds the same likelihood for other rows, if the model supports that
    log_units: Array | None = None  # the log of a per-row unit of measurement, which multiplies q by unit^alpha
    inlier_weights: Array | None = None  # multiplies each row's q; set by screening the responses under a fit
    overdispersed: Overdispersed | None = None  # defines the variance, if this is a quasi-likelihood
    quasi_weights: Array | None = None  # multiplies each row's q, so that its mean has the Poisson score
    has_sampling_weights: bool = False  # `frequencies` weight one observation each, and sum to the effective size

    @property
    def row_count(self) -> int:
        """The number of rows, excluding padding."""
        return len(self.t)

    @cached_property
    def kernel_columns(self) -> Array:
        """The padded per-row data that the family's kernel reads."""
        return pad_columns(*self.family.build_kernel_columns(self.t, self.trials))

    @cached_property
    def counts(self) -> Array:
        """The padded frequency of each row, which is 1 by default."""
        return pad_weights(1.0 if self.frequencies is None else self.frequencies, self.row_count)

    @cached_property
    def copies(self) -> Array:
        """The padded number of independent observations in each row."""
        return (self.counts > 0).astype(float) if self.has_sampling_weights else self.counts

    @cached_property
    def score_scales(self) -> Array | None:
        """The padded factor on the q of one observation in each row, excluding its inlier weight; None if it is 1."""
        factors = [weights for weights in (self.prescreening_weights, self.quasi_weights) if weights is not None]
        if self.log_units is not None:
            factors.append(np.exp(self.alpha * self.log_units) if self.alpha else self.log_units > -np.inf)
        if self.has_sampling_weights:
            factors.append(self.counts[: self.row_count])
        return pad_weights(math.prod(factors), self.row_count) if factors else None

    @cached_property
    def weights(self) -> Array:
        """The padded weight of each row's q; the same object as `counts` unless another factor applies."""
        weights = self.counts
        if self.score_scales is not None:
            weights = pad_weights((self.copies * self.score_scales)[: self.row_count], self.row_count)
        if self.inlier_weights is None:
            return weights
        return pad_weights(weights[: self.row_count] * self.inlier_weights, self.row_count)

    @cached_property
    def retention(self) -> Array | float:
        """The fraction of each row that the fit retains: 1 for an inlier, and 0 for a rejected row."""
        if self.prescreening_weights is None:
            return 1.0 if self.inlier_weights is None else self.inlier_weights
        if self.inlier_weights is None:
            return self.prescreening_weights
        return self.prescreening_weights * self.inlier_weights

    @property
    def effective_counts(self) -> Array:
        """Each row's frequency times its `retention`, without padding."""
        return self.counts[: self.row_count] * self.retention

    @property
    def taper_fraction(self) -> float:
        """The approximate fraction of rows whose inlier weight is near 0.5."""
        weights = self.inlier_weights
        return 0.0 if weights is None else 4 * float(weights @ (1 - weights)) / self.row_count

    @property
    def is_zero(self) -> Array:
        """Whether each count or amount is at the lower end of its support, or a binomial count at either end."""
        if self.trials is not None:
            return (self.t == 0) | (self.t == self.trials)
        return self.t <= self.family.min_count if self.family.is_discrete else self.t < MAX_LOG_ZERO

    @property
    def unscreened(self) -> "Likelihood":
        """The same likelihood without `inlier_weights`."""
        if self.inlier_weights is not None and "unscreened" not in self._cache:
            self._cache["unscreened"] = replace(self, inlier_weights=None)
        return self._cache.get("unscreened", self)

    def with_inlier_weights(self, inlier_weights: Array) -> "Likelihood":
        """Return a copy with `inlier_weights` that shares the cached values which do not depend on them."""
        screened = replace(self, inlier_weights=inlier_weights)
        cache = {"predictor": self._cache["predictor"], "unscreened": self.unscreened}
        vars(screened).update(kernel_columns=self.kernel_columns, counts=self.counts, _cache=cache)
        return screened

    @cached_property
    def _cache(self) -> dict[str, Any]:
        return {"predictor": self.predictor.compile()}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def build_objective(self, density_weights: Array | None = None, **options: Any) -> Any:
        """Return the compiled sum of q, passing `options` to the family's kernel.

        A row whose entry of `density_weights` is 0 contributes only its integral term.
        """
        is_cacheable = (density_weights is None or density_weights is self.weights) and not options
        if is_cacheable and "objective" in self._cache:
            return self._cache["objective"]
        kernel = self.family.build_kernel(self.alpha, **options)
        objective = Objective(
            kernel if self.family.link is None else LinkedFamily(kernel, self.family.link),
            self._cache["predictor"],
            self.row_count,
            self.kernel_columns,
            self.weights if density_weights is None else density_weights,
            self.weights,
        )
        return self._cache.setdefault("objective", objective) if is_cacheable else objective

    def take(self, indices: Array) -> "Likelihood":
        """Return the likelihood of the rows at `indices`. The predictor must be linear."""
        assert isinstance(self.predictor, LinearKernelPredictor)
        arrays = {name: getattr(self, name) for name in PER_ROW_FIELDS}
        selected: dict[str, Any] = {name: array[indices] for name, array in arrays.items() if array is not None}
        return replace(self, predictor=self.predictor.take(indices), **selected)

    def compute_linear_predictors(self, point: Array) -> list[Any]:
        """Return each linear predictor at `point`, after any link: one value per row, or a scalar if it is constant."""
        eta = self.build_objective().evaluate_rows(point).compute_eta()
        return self.family.apply_link(
            [
                values[: self.row_count] if is_varying else values[0]
                for values, is_varying in zip(eta, self.predictor.varies)
            ]
        )

    def compute_row_weights(self, point: Array) -> Array:
        """Return each row's f^alpha at `point`, relative to f^alpha at the row's mode, times its `retention`."""
        eta = self.compute_linear_predictors(point)
        mode = np.broadcast_to(self.family.compute_mode(eta, self.trials), self.t.shape)
        # The lower bound is needed because the kernels cap the mean.
        log_peak = self.family.evaluate(0, mode, eta, self.trials).compute_log_density().clip(-700)
        log_ratios = (self.build_objective().evaluate_rows(point).compute_log_density() - log_peak)[: self.row_count]
        return np.exp(self.alpha * np.minimum(log_ratios, 0)) * self.retention
