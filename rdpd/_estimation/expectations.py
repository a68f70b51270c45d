"""The matrices J and K that the fitted model implies, summed over the inliers.

Rejected rows are excluded because remote leverage points would otherwise shrink every interval.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor
from rdpd._families.base import Moments
from rdpd._families.overdispersion import compute_variance_terms
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_matrix_power

LEVELS_PER_UNIT = 8  # rows whose linear predictors round to the same multiple of 1 / 8 share their moments
MAX_VARIANCE_INFLATION = 2.0  # of the first linear predictor, from estimating the others
MIN_INFORMATION = 0.01  # in theta; a direction with an sd above 10 is undetermined


class RowMoments(NamedTuple):
    """The model's moments, tabulated by level: a group of rows with nearly equal linear predictors."""

    by_level: Moments
    levels: Array  # the level of each padded row; empty if there is only one level

    def get_by_row(self, values: Array) -> Any:
        """Return the entry of `values` for each padded row's level, or the only entry."""
        return values[0] if len(values) == 1 else values[self.levels]

    @property
    def information(self) -> Any:
        """The J of the first linear predictor for each padded row, or a scalar if there is only one level."""
        return self.get_by_row(self.by_level.sensitivity[:, 0, 0])


class Expectations(NamedTuple):
    """The model's J and K at a point, with the moments and weights from which they were summed."""

    moments: Moments
    levels: Array  # the index into `moments` of each padded row
    density_weights: Array  # the likelihood's weights, with 0 for rejected rows
    sensitivity: Array  # J
    variability: Array  # K
    learning_rate: float  # tr J / tr K: the factor that puts q on the scale of a log-likelihood
    ridge: Array | None = None  # the Hessian of a penalty, if the data leave a direction undetermined
    is_regular: bool = True  # whether q is described by its derivatives; if not, only the model's J and K are used

    @property
    def row_moments(self) -> RowMoments:
        """The moments with each row's level."""
        return RowMoments(self.moments, self.levels)

    @property
    def is_stationary(self) -> bool:
        """Whether the fit solves the unmodified estimating equations: it is regular and has no ridge."""
        return self.is_regular and self.ridge is None

    @property
    def penalized_sensitivity(self) -> Array:
        """J plus any ridge."""
        return self.sensitivity if self.ridge is None else self.sensitivity + self.ridge

    @property
    def penalized_variability(self) -> Array:
        """K plus any ridge, divided by `learning_rate` so that it acts as a prior precision."""
        return self.variability if self.ridge is None else self.variability + self.ridge / self.learning_rate

    def find_undetermined_directions(self, equivariant: bool) -> Array | None:
        """Return orthonormal columns along which the inliers have negligible information, or None if there are none."""
        # A location cannot diverge, so in an equivariant family only a singular design leaves a direction undetermined.
        min_information = 1e-10 * self.density_weights.sum() if equivariant else MIN_INFORMATION
        excess = self.learning_rate * self.sensitivity - min_information * np.eye(len(self.sensitivity))
        if not lapack.dpotrf(excess)[1]:
            return None
        values, vectors = np.linalg.eigh(excess)
        return vectors[:, values <= 0]

    def compute_weighted_total(self, by_level: Array) -> float:
        """Return the sum over rows of the entry of `by_level` for the row's level, weighted by `density_weights`."""
        return _sum_over_rows(by_level, self.levels, self.density_weights)


@functools.singledispatch
def compute_expectations(
    likelihood: Likelihood, point: Array, bound_index: int | None = None, total_row_count: int = 0
) -> Expectations:
    """Return the model's J and K at `point`.

    `bound_index` is the index in theta of the support's lower endpoint, if that is estimated. `total_row_count` is the
    number of rows in the full sample, if `likelihood` is one partition of it.
    """
    objective = likelihood.build_objective()
    row_terms = objective.evaluate_rows(point)
    moments, levels = row_moments = compute_row_moments(likelihood, row_terms)
    weights = likelihood.weights
    if likelihood.alpha and likelihood.inlier_weights is None:
        # Without screening, reject the rows that the divergence itself ignores. For the normal family the cutoff is
        # 4 sd, and more in large samples, where clean rows exceed that.
        max_drop = max(8, 2 + math.log(total_row_count or likelihood.row_count))
        is_rejected = row_terms.compute_log_density() < row_moments.get_by_row(moments.log_peak) - max_drop
        if is_rejected[: likelihood.row_count].any():
            weights = weights.copy()
            weights[: objective.padded_row_count][is_rejected] = 0
    variance_weights = weights if likelihood.score_scales is None else weights * likelihood.score_scales
    sensitivity, variability = row_terms.compute_expected_matrices(moments[:2], levels, (weights, variance_weights))
    index = objective.predictor.get_first_free_index() if bound_index is None else -1
    learning_rate = _sum_over_rows(moments.sensitivity[:, index, index], levels, weights) / (
        _sum_over_rows(moments.variability[:, index, index], levels, variance_weights) + 1e-300
    )
    learning_rate = learning_rate if 0 < learning_rate < math.inf else 1.0
    if bound_index is not None:
        # The endpoint's error is about the gap between the lowest responses, which is of order 1 / n.
        bound_information = learning_rate * objective.compute_gradients([point])[1][0, bound_index] ** 2
        sensitivity[bound_index] = sensitivity[:, bound_index] = 0
        sensitivity[bound_index, bound_index] = bound_information
        variability = sensitivity / learning_rate
        gap = math.exp(row_terms.compute_first_eta()[1]) / weights.sum()
        variability[bound_index, bound_index] = ((1 + 0.5 * likelihood.alpha) * gap * bound_information) ** 2
    return Expectations(
        moments, levels, weights, sensitivity, variability, learning_rate, is_regular=bound_index is None
    )


def compute_row_moments(likelihood: Likelihood, row_terms: Any) -> RowMoments:
    """Return the model's moments for each row, given `row_terms`, the result of the objective's `evaluate_rows`."""
    levels, eta, trials = _assign_levels(likelihood, row_terms)
    moments = likelihood.family.compute_predictor_moments(likelihood.alpha, eta, trials)
    if likelihood.overdispersed:
        linked_eta = likelihood.family.apply_link(eta)
        sd_ratios = np.ones((eta.shape[1], len(eta), 1))
        sd_ratios[:, 0, 0] = np.sqrt(
            likelihood.overdispersed.compute_variance(linked_eta, trials)
            / compute_variance_terms(likelihood.family, linked_eta, trials).variance
        )
        moments = moments._replace(variability=moments.variability * sd_ratios * sd_ratios.transpose(0, 2, 1))
    return RowMoments(moments, levels)


def has_confounded_predictors(likelihood: Likelihood, moments: Moments) -> bool:
    """Return whether a function shares parameters among linear predictors whose estimates are strongly correlated.

    A gamma's log scale and shape are an example. The variance of the first then far exceeds that of the fitted mean, so
    its product with the row's information is no leverage.
    """
    if isinstance(likelihood.predictor, LinearKernelPredictor) or len(likelihood.predictor.varies) == 1:
        return False
    sensitivity = moments.sensitivity[len(moments.sensitivity) // 2]
    return bool(sensitivity[0, 0] * compute_matrix_power(sensitivity, -1)[0, 0] > MAX_VARIANCE_INFLATION)


def compute_leverage_information(likelihood: Likelihood, moments: Moments) -> Array:
    """Return a matrix for each level, whose diagonal converts the linear predictors' variances to leverages."""
    if not has_confounded_predictors(likelihood, moments):
        return moments.sensitivity
    variances = np.linalg.pinv(moments.sensitivity, hermitian=True).diagonal(0, 1, 2)
    return np.eye(variances.shape[1]) / np.where(variances > 0, variances, np.inf)[:, None]


def _sum_over_rows(by_level: Array, levels: Array, weights: Array) -> float:
    return float(by_level[0] * weights.sum() if len(by_level) == 1 else by_level[levels] @ weights[: len(levels)])


def _assign_levels(likelihood: Likelihood, row_terms: Any) -> tuple[Array, Array, Array | None]:
    """Return each row's level, and the linear predictors and trials that represent each level."""
    trials = likelihood.trials
    varying_indices = [
        index
        for index, is_varying in enumerate(likelihood.predictor.varies)
        if is_varying and (index > 0 or not likelihood.family.is_equivariant)
    ]
    if not varying_indices and trials is None:
        return np.zeros(0, np.intc), row_terms.compute_first_eta()[:, None], None
    eta = row_terms.compute_eta()
    padded_row_count = likelihood.build_objective().padded_row_count
    # No count has a mean of exp(35), beyond which rounding error dominates the sums over the support.
    keys = [np.rint(LEVELS_PER_UNIT * eta[index].clip(-40, 35)) for index in varying_indices]
    if trials is not None:
        keys.append(np.rint(LEVELS_PER_UNIT * np.log(np.resize(trials, padded_row_count).clip(1))))
    if len(keys) == 1:
        levels = keys[0] - keys[0].min()
        level_keys = np.arange(keys[0].min(), keys[0].max() + 1)[None]
    else:
        levels = np.zeros(padded_row_count, np.intp)
        for key in keys:
            _, indices, levels = np.unique(levels * 4096 + key.astype(np.intp), return_index=True, return_inverse=True)
        level_keys = np.array([key[indices] for key in keys])
    level_eta = eta[:, :1].repeat(level_keys.shape[1], 1)
    level_eta[varying_indices] = level_keys[: len(varying_indices)] / LEVELS_PER_UNIT
    level_trials = None if trials is None else np.rint(np.exp(level_keys[-1] / LEVELS_PER_UNIT))
    return levels.astype(np.intc), level_eta, level_trials
