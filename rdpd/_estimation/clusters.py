"""The variance of a sum of scores whose rows are dependent within clusters.

The fit adapts to each cluster in part, which biases that cluster's squared score downward. The bias is estimated from a
working model of equal correlation within clusters, pooled over all clusters. Each direction is then inflated for its
Satterthwaite degrees of freedom.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import special

from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_eigendecomposition, compute_matrix_power

MIN_WITHIN_LEVERAGE = 0.02  # below this leverage, the bias is under 2% of a cluster's variance


class ScoreBlock(NamedTuple):
    """The scores of the parameters of one linear predictor. Per-row arrays include the row's weight."""

    indices: Array  # of the parameters in theta
    jacobian: Array  # the linear predictor's derivatives by the parameters, with shape (parameter_count, row_count)
    scores: Array  # the derivative of each row's objective term by the linear predictor
    information: Array  # minus the expected derivative of each score
    variances: Array  # of the scores, assuming independent rows
    loadings: Array  # the derivative of each score by a standardized cluster effect
    sensitivity: Array  # J for these parameters, with any ridge


class BlockCorrection(NamedTuple):
    """The small-sample corrections to one diagonal block of K."""

    bias: Array  # the variance that the fit removes from the observed scores
    working_variance: Array  # the variance under the working model
    inflation: Array  # multiplies the scores, to account for the degrees of freedom


def compute_cluster_variability(
    cluster_scores: Array, blocks: Iterable[ScoreBlock], groups: Array, copies: Array, parameter_count: float
) -> Array:
    """Return K from `cluster_scores`, the scores summed by cluster, with shape (cluster_count, dimension).

    `groups` holds each row's cluster index, and `copies` its number of independent observations.
    """
    cluster_count, dimension = cluster_scores.shape
    observed = cluster_scores.T @ cluster_scores
    working = np.zeros((dimension, dimension))
    inflation = np.eye(dimension)
    for block in blocks:
        if len(block.indices):
            correction = _compute_block_correction(block, groups, copies, cluster_count)
            submatrix = np.ix_(block.indices, block.indices)
            observed[submatrix] += correction.bias
            working[submatrix] = correction.working_variance
            inflation[submatrix] = correction.inflation
    # The working model omits other dependence, such as slopes that vary by cluster, so only its shape is used.
    working *= max(1, np.trace(np.linalg.pinv(working, 1e-12, hermitian=True) @ observed) / dimension)
    shrinkage = 2 * parameter_count / (cluster_count + 2 * parameter_count)
    return inflation @ ((1 - shrinkage) * observed + shrinkage * working) @ inflation.T


def _compute_block_correction(block: ScoreBlock, groups: Array, copies: Array, cluster_count: int) -> BlockCorrection:
    def sum_by_cluster(values: Array) -> Array:
        return np.bincount(groups, values, cluster_count)

    # In these coordinates J is the identity.
    inverse_sqrt_sensitivity = compute_matrix_power(block.sensitivity, -0.5)
    columns = inverse_sqrt_sensitivity @ block.jacobian
    totals = sum_by_cluster(block.loadings) + 1e-300
    is_present = totals > 1e-200
    information_sums, loading_sums, variance_sums = (
        np.array([sum_by_cluster(column * values) for column in columns])
        for values in (block.information, block.loadings, block.variances)
    )
    between_gram = loading_sums @ loading_sums.T
    within_gram = (columns * block.variances) @ columns.T

    # A cluster's mean score has the variance
    # between_variance * (1 - between_bias) + within_variance * (noise - within_bias).
    means = np.where(is_present, sum_by_cluster(block.scores), 0) / totals
    cluster_variances = sum_by_cluster(block.variances)
    noise = cluster_variances / totals / totals
    mean_slopes = information_sums / totals
    between_bias = (mean_slopes * (2 * loading_sums - between_gram @ mean_slopes)).sum(0)
    within_bias = (mean_slopes * (2 * variance_sums / totals - within_gram @ mean_slopes)).sum(0)
    inverse_copies = np.divide(1, copies, out=np.zeros(len(copies)), where=copies > 0)
    observed_squares = (block.scores - block.loadings * means[groups]) ** 2 @ inverse_copies
    expected_squares = block.variances.sum() - (block.loadings**2 * inverse_copies) @ noise[groups]
    # One pseudo-observation at the model's variance defines the ratio when every cluster has a single row.
    prior_variance = block.variances.mean() + 1e-300
    within_variance = (observed_squares + prior_variance) / (max(expected_squares, 0) + prior_variance)
    precisions = is_present / (1 + noise / (np.median(noise[is_present]) + 1e-300))
    residual_fractions = np.where(is_present, (1 - between_bias).clip(0), 0)
    excess = precisions @ (means**2 - within_variance * (noise - within_bias))
    between_variance = max(excess, 0) / max(precisions @ residual_fractions, 0.1)

    bias = (loading_sums * (between_variance * between_bias + within_variance * within_bias).clip(0)) @ loading_sums.T
    bias += within_variance * _compute_deviation_bias(columns - (loading_sums / totals)[:, groups], block, groups)
    working = between_variance * between_gram + within_variance * within_gram

    # Satterthwaite's reciprocal degrees of freedom, as a quadratic form in the direction.
    whitening = compute_matrix_power(working, -0.5)
    contributions = whitening @ loading_sums * np.sqrt(between_variance + within_variance * noise)
    leverage = (mean_slopes * loading_sums).sum(0).clip(0, 1)
    gram = contributions @ contributions.T
    reciprocal_df = (contributions * ((1 - leverage) * (contributions**2).sum(0))) @ contributions.T
    reciprocal_df -= max(gram.trace() - 1, 0) / cluster_count * gram  # the other directions' part of those squares
    pooled = whitening @ (loading_sums * (between_variance * between_bias.clip(0))) @ loading_sums.T @ whitening
    reciprocal_df += pooled @ pooled / max(residual_fractions.sum(), 1)
    size_fractions = cluster_variances / (cluster_variances.sum() + 1e-300)
    min_reciprocal_df = max(float(size_fractions**2 @ (1 - size_fractions)), 1 / max(int(is_present.sum()) - 1, 1))
    values, vectors = compute_eigendecomposition(reciprocal_df)
    factors = special.stdtrit(1 / values.clip(min_reciprocal_df, 1), 0.975) / special.ndtri(0.975)
    inflation = compute_matrix_power(working, 0.5) @ (vectors * factors) @ vectors.T @ whitening

    sqrt_sensitivity = compute_matrix_power(block.sensitivity, 0.5)
    return BlockCorrection(
        sqrt_sensitivity @ bias @ sqrt_sensitivity,
        sqrt_sensitivity @ working @ sqrt_sensitivity,
        sqrt_sensitivity @ inflation @ inverse_sqrt_sensitivity,
    )


def _compute_deviation_bias(centered: Array, block: ScoreBlock, groups: Array) -> Array:
    """Return the variance that the fit removes along `centered`, the columns' deviations from their cluster means."""
    leverage = np.bincount(groups, block.information * np.einsum("ij,ij->j", centered, centered))
    order = np.argsort(groups, kind="stable")
    offsets = np.append(0, np.bincount(groups).cumsum())
    bias = np.zeros((len(centered), len(centered)))
    for cluster_index in np.flatnonzero(leverage > MIN_WITHIN_LEVERAGE):
        indices = order[offsets[cluster_index] : offsets[cluster_index + 1]]
        columns = centered[:, indices]
        factor = (columns * np.sqrt(block.variances[indices] * block.information[indices])) @ columns.T
        bias += factor @ factor
    return bias
