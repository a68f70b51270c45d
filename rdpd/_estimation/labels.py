"""The initial fit of a class label or a few binomial trials, and the detection of groups of mislabeled rows.

Such a response has a bounded residual, so a mislabeled row is influential only if its covariates are extreme. The
covariates select the rows of the initial fit and order the other rows; a row is rejected only because of its label.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._design.matrix import DesignMatrix
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.optimization import maximize_likelihood
from rdpd._estimation.scatter import Scatter, compute_taper_weights, fit_robust_scatter
from rdpd._families.categorical import ClassFamily
from rdpd._utils.arrays import Array, select_by_hash, select_stratified_indices
from rdpd._utils.linear_algebra import compute_matrix_power

BASE_SUBSAMPLE_ROW_COUNT = 500
SUBSAMPLE_ROWS_PER_PARAMETER = 20
# Between these tail probabilities of the robust distance, a row's weight in the initial fit decreases from 1 to 0.
CENTRAL_TAIL_PROBABILITIES = (0.025, 0.001)
MIN_CENTRAL_FRACTION = 0.1  # of the labels of a class, for the central rows to represent that class
CRITICAL_SCORE = 3.5  # in sds, by which the number of misclassified labels must exceed its expectation
# Of the labels in a rejected group. On real data, where a linear fit extrapolates badly, just over 0.5 is common.
MIN_ERROR_FRACTION = 0.8
GROUP_ERROR_RATE = 0.9  # the assumed probability that a label in a mislabeled group is misclassified
DOMINANT_LEVERAGE = 0.5  # a row's squared distance over the number of observations
MAX_DOMINANT_ERROR_PROBABILITY = 0.05
DIFFERENCE_STEP = 1e-3  # in standard errors


class CovariateDistance(NamedTuple):
    """The robust Mahalanobis distance over the continuous columns."""

    is_continuous: Array
    scatter: Scatter

    def compute_distances(self, X: Array) -> Array:
        """Return the distance of each row of `X` from the robust center."""
        values = X if self.is_continuous.all() else X[:, self.is_continuous]
        return np.sqrt(self.scatter.compute_squared_distances(values))


class LabelRule(NamedTuple):
    """Rejects each row at `min_distance` or beyond whose label is improbable under the fit at `point`."""

    distance: CovariateDistance
    min_distance: float
    point: Array

    def apply(self, likelihood: Likelihood, X: Array) -> Likelihood:
        """Return `likelihood` with a prescreening weight of 0 for each rejected row of `X`."""
        indices = np.flatnonzero(self.distance.compute_distances(X) >= self.min_distance)
        weights = np.ones(len(X)) if likelihood.prescreening_weights is None else likelihood.prescreening_weights.copy()
        if len(indices):
            outer = likelihood.take(indices)
            label_counts = _count_labels(outer)
            is_improbable = _compute_probabilities(outer, self.point) < 1 / label_counts.shape[1]
            weights[indices[2 * (label_counts * is_improbable).sum(1) > label_counts.sum(1)]] = 0
        return replace(likelihood, prescreening_weights=weights)


def initialize_classes(problem: Problem, X: Array | None, design: DesignMatrix) -> tuple[Array, LabelRule | None]:
    """Return the maximum likelihood estimate on the central rows of `X`, and the rule for any mislabeled group."""
    likelihood = problem.likelihood
    ridge = np.eye(len(problem.initial_point))  # in case the central rows are separated
    if X is None:
        ordinary = replace(likelihood, alpha=0.0)
        return maximize_likelihood(ordinary, problem.initial_point, problem, ridge, coarse_tolerance=True)[0], None
    indices = select_by_hash(
        X, likelihood.t, BASE_SUBSAMPLE_ROW_COUNT + SUBSAMPLE_ROWS_PER_PARAMETER * len(ridge), likelihood.frequencies
    )
    subsample = replace(likelihood.take(indices), alpha=0.0)
    distance = _fit_distance(X[indices], design, subsample.frequencies)
    if distance is None:
        return maximize_likelihood(subsample, problem.initial_point, problem, ridge, coarse_tolerance=True)[0], None
    distances = distance.compute_distances(X)
    limits = np.sqrt(special.chdtri(len(distance.scatter.center), CENTRAL_TAIL_PROBABILITIES))
    prescreening_weights = 1 if subsample.prescreening_weights is None else subsample.prescreening_weights
    central_weights = _include_remote_classes(subsample, compute_taper_weights(distances[indices], *limits))
    central = replace(subsample, prescreening_weights=central_weights * prescreening_weights)
    point = maximize_likelihood(central, problem.initial_point, problem, ridge)[0]
    outer_indices = np.flatnonzero(distances > limits[0])
    if not len(outer_indices):
        return point, None
    outer_indices = outer_indices[np.argsort(-distances[outer_indices])]
    mislabeled_count = _count_mislabeled_prefix(
        likelihood.take(outer_indices), distances[outer_indices], central, point, likelihood.counts.sum()
    )
    if not mislabeled_count:
        return point, None
    # The margin covers rounding error, which depends on a row's index within its block.
    return point, LabelRule(distance, (1 - 1e-9) * distances[outer_indices[mislabeled_count - 1]], point)


def _fit_distance(X: Array, design: DesignMatrix, frequencies: Array | None) -> CovariateDistance | None:
    """Return the robust distance, or None if no column of `X` is continuous or the rows are too few to estimate it."""
    if frequencies is not None:
        observation_indices = select_stratified_indices(max(int(frequencies.sum()), 1), 2000)
        X = X[frequencies.cumsum().searchsorted(observation_indices, "right").clip(max=len(X) - 1)]
    sorted_columns = np.sort(X, axis=0)
    lower, median, upper = sorted_columns[[len(X) // 4, len(X) // 2, len(X) - 1 - len(X) // 4]]
    is_continuous = (
        (lower < median) & (median < upper) & (np.count_nonzero(sorted_columns[1:] != sorted_columns[:-1], axis=0) >= 5)
    )
    is_continuous[[index - design.column_count + X.shape[1] for index in design.aliased_indices]] = False
    if not is_continuous.any() or len(X) < 5 * is_continuous.sum() + 10:
        return None
    scatter = fit_robust_scatter(X[:, is_continuous])
    return None if scatter is None else CovariateDistance(is_continuous, scatter)


def _count_labels(likelihood: Likelihood) -> Array:
    """Return the number of labels of each class in each row, with shape (row_count, class_count)."""
    if likelihood.trials is not None:
        return np.column_stack([likelihood.trials - likelihood.t, likelihood.t])
    return np.eye(len(likelihood.predictor.varies) + 1)[likelihood.t.astype(np.intp)]


def _include_remote_classes(likelihood: Likelihood, central_weights: Array) -> Array:
    """Return `central_weights` with 1 for each row of a class that they nearly exclude.

    A fit without those rows would make every label of that class improbable, so the whole class would be rejected.
    """
    label_counts = _count_labels(likelihood) * likelihood.effective_counts[:, None]
    is_remote = central_weights @ label_counts < MIN_CENTRAL_FRACTION * label_counts.sum(0)
    return np.where(label_counts[:, is_remote].any(1), 1.0, central_weights)


def _compute_probabilities(likelihood: Likelihood, point: Array) -> Array:
    return ClassFamily().compute_probabilities(likelihood.compute_linear_predictors(point))


def _count_mislabeled_prefix(
    outer: Likelihood, distances: Array, central: Likelihood, point: Array, observation_count: float
) -> int:
    """Return the length of the prefix of `outer` with the strongest evidence of mislabeling, or 0 if none has enough.

    The rows of `outer` are sorted by decreasing `distances`. Most labels in the prefix must be improbable, and far more
    of them than expected given the error of `point`, the estimate from `central`.
    """
    label_counts = _count_labels(outer) * outer.effective_counts[:, None]
    probabilities = _compute_probabilities(outer, point)
    is_improbable = probabilities < 1 / label_counts.shape[1]
    trials = label_counts.sum(1)
    error_counts = (label_counts * is_improbable).sum(1)
    cumulative_errors = error_counts.cumsum()
    is_eligible = cumulative_errors >= MIN_ERROR_FRACTION * trials.cumsum()
    is_eligible[:-1] &= distances[1:] < (1 - 1e-9) * distances[:-1]  # a prefix does not split tied rows
    # Accounting for the error of `point` weakens the evidence, so the plug-in test suffices for most samples.
    plug_in_rates = (probabilities * is_improbable).sum(1)
    # One row that is remote enough to dominate the others would shrink the slopes to 0, so it needs less evidence.
    is_dominant = (distances**2 > DOMINANT_LEVERAGE * observation_count) & (
        plug_in_rates < MAX_DOMINANT_ERROR_PROBABILITY
    )
    excess = cumulative_errors - 0.5 - (trials * plug_in_rates).cumsum()
    sds = np.sqrt((trials * plug_in_rates * (1 - plug_in_rates)).cumsum())
    is_eligible &= (excess > CRITICAL_SCORE * sds) | is_dominant
    if not is_eligible.any():
        return 0

    def compute_log_odds(theta: Array) -> Array:
        return special.logit((_compute_probabilities(outer, theta) * is_improbable).sum(1).clip(1e-300, 1 - 1e-9))

    precision = compute_expectations(central, point).sensitivity + np.eye(len(point))
    steps = DIFFERENCE_STEP * compute_matrix_power(precision, -0.5)
    log_odds = compute_log_odds(point)
    slopes = np.array([compute_log_odds(point + step) - log_odds for step in steps]) / DIFFERENCE_STEP
    # The probit approximation to the mean of a logistic function of a normal variable.
    attenuation = 1 / np.sqrt(1 + math.pi / 8 * (slopes**2).sum(0))
    rates = special.expit(attenuation * log_odds).clip(1e-300, 1 - 1e-9)
    variances = trials * rates * (1 - rates)
    fit_variance = ((slopes * attenuation * variances).cumsum(1) ** 2).sum(0)
    scores = (cumulative_errors - 0.5 - (trials * rates).cumsum()) / np.sqrt(variances.cumsum() + fit_variance + 1e-300)
    is_eligible &= (scores > CRITICAL_SCORE) | is_dominant
    # The score peaks at the few least probable labels, so the likelihood ratio determines the length of the prefix.
    log_ratios = error_counts * np.log(GROUP_ERROR_RATE / rates)
    log_ratios += (trials - error_counts) * np.log((1 - GROUP_ERROR_RATE) / (1 - rates))
    return int(np.where(is_eligible, log_ratios.cumsum(), -np.inf).argmax()) + 1 if is_eligible.any() else 0
