"""The check-loss estimate and its sandwich covariance.

The working likelihood does not describe the density at the quantile, so unlike other models' sandwiches this one is
never shrunk toward the model-based covariance.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rdpd._core.problem import Problem
from rdpd._design.matrix import DesignMatrix
from rdpd._estimation.check_loss.density import ZERO_TOLERANCE, estimate_local_density
from rdpd._estimation.check_loss.solver import compute_check_loss
from rdpd._estimation.clusters import ScoreBlock, compute_cluster_variability
from rdpd._estimation.covariance import Sandwich, build_degenerate_fit_error
from rdpd._estimation.expectations import Expectations
from rdpd._estimation.optimization import FitState
from rdpd._estimation.penalized import build_null_space_ridge
from rdpd._kernels.simd.check_loss import compute_weighted_gram
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_cholesky_factor, compute_matrix_power, invert_triangular

POOLING_WEIGHT = 0.7  # in rows, of the pooled density in each row's neighborhood
SMOOTH_POOLING_WEIGHT = 2.0  # a band fails wherever one neighborhood overstates the density; set by simulation
VARIANCE_PRIOR_ROWS = 10.0  # tail rows for each coefficient at which the scores' observed variance has half the weight
CHUNK_ELEMENTS = 12_000  # so that temporary arrays stay in cache


@dataclass(frozen=True, kw_only=True)
class QuantileProblem(Problem):
    """If `is_inlier` is given or alpha is 0, `initial_point` minimizes the check loss of the rows that have weight."""

    tau: float
    design: DesignMatrix  # of the tangent plane, if the model is not linear
    rounding_step: float  # of the response, in the units of the residuals; or 0
    is_inlier: Array | None = None  # by row, if the rows were screened


class Curvature(NamedTuple):
    """The coefficients' curvature. `sensitivity` and `covariance` are of x, where theta is `basis_matrix` @ x."""

    basis_matrix: Array
    learning_rate: float  # the check loss times this is on the scale of a log likelihood
    hessian: Array  # of the expected check loss, in theta
    sensitivity: Array
    covariance: Array
    is_degenerate: bool  # ties or a lack of rows leave the check loss with no estimable curvature


@dataclass(frozen=True, kw_only=True)
class CheckLossState(FitState):
    """The minimum of the check loss. Its likelihood has an alpha of 0, whatever alpha screened the rows."""

    problem: QuantileProblem
    sigma: float  # the working likelihood's scale, in the units of the residuals
    columns: Array  # the fit's derivatives by the coefficients, shaped (coefficients, rows)
    weights: Array
    residuals: Array
    gram: Array  # of the weighted columns
    penalty_hessian: Array  # of minus the log smoothness prior, by the coefficients
    penalty_gradient: Array  # by all the parameters
    null_ridge: Array  # along the directions that neither the data nor a smoothness prior determine
    effective_df: float

    @cached_property
    def curvature(self) -> Curvature:
        tau = self.problem.tau
        is_smooth = bool(self.problem.smoothness.spans)
        density = estimate_local_density(
            self.residuals, self.weights, tau, self.effective_df, self.problem.rounding_step, is_smooth
        )
        learning_rate = density.pooled / (tau * (1 - tau))
        ridge = self.penalty_hessian + self.null_ridge
        basis_matrix = invert_triangular(compute_cholesky_factor(learning_rate * density.pooled * self.gram + ridge))
        # Powell's estimate, with each row shrunk toward the pooled density in proportion to its leverage.
        starts = range(0, len(self.weights), max(CHUNK_ELEMENTS // len(self.columns), 512))
        chunks = (basis_matrix.T @ self.columns[:, start : start + starts.step] for start in starts)
        leverages = np.concatenate([np.einsum("ij,ij->j", chunk, chunk) for chunk in chunks])
        pooling = (SMOOTH_POOLING_WEIGHT if is_smooth else POOLING_WEIGHT) * learning_rate * density.pooled * leverages
        row_densities = density.window_fraction * density.by_row + pooling * density.pooled
        hessian = compute_weighted_gram(
            self.columns, self.weights * row_densities / (density.window_fraction + pooling)
        )
        sensitivity = basis_matrix.T @ (learning_rate * hessian + ridge) @ basis_matrix
        variability = basis_matrix.T @ (learning_rate**2 * self._compute_score_variance() + ridge) @ basis_matrix
        inverse = compute_matrix_power(sensitivity, -1)
        covariance = inverse @ variability @ inverse
        if not np.isfinite(covariance.sum() + basis_matrix.sum()):
            raise build_degenerate_fit_error()
        is_degenerate = density.has_ties or self.weights.sum() * min(tau, 1 - tau) < max(self.effective_df, 2)
        return Curvature(basis_matrix, learning_rate, hessian, sensitivity, covariance, is_degenerate)

    @property
    def _variance_weights(self) -> Array:
        """The weight of each row's squared score: a frequency, or the square of a sampling weight."""
        return self.weights**2 if self.problem.likelihood.has_sampling_weights else self.weights

    def _compute_score_variance(self) -> Array:
        tau = self.problem.tau
        variance = tau * (1 - tau)
        is_zero = np.abs(self.residuals) < ZERO_TOLERANCE
        if (groups := self.problem.groups) is not None:
            scores = self.weights * np.where(is_zero, 0, tau - (self.residuals < 0))
            sums = np.column_stack([np.bincount(groups, column * scores) for column in self.columns])
            by_row = scores, self.weights, variance * self._variance_weights, math.sqrt(variance) * self.weights
            block = ScoreBlock(np.arange(len(self.columns)), self.columns, *by_row, self.gram + self.null_ridge)
            copies = self.problem.likelihood.copies[: len(scores)]
            return compute_cluster_variability(sums, [block], groups, copies, self.effective_df)
        is_sampled = self.problem.likelihood.has_sampling_weights
        expected = variance * (compute_weighted_gram(self.columns, self._variance_weights) if is_sampled else self.gram)
        if self.problem.smoothness.spans or tau == 0.5:
            return expected
        # If the true quantile is not of the model's form, the rows beyond the fit cluster, and the scores show it.
        squares = np.where(is_zero, variance, np.square(tau - (self.residuals < 0)))
        fraction = 1 / (1 + VARIANCE_PRIOR_ROWS * self.effective_df / (self.weights.sum() * variance))
        return (1 - fraction) * expected + fraction * compute_weighted_gram(
            self.columns, self._variance_weights * squares
        )

    def _compute_log_scale_sd(self) -> float:
        """Return the sd of the log of the mean check loss. Two rows' worth of the model's variance keeps it above 0."""
        total = self.weights.sum()
        losses = compute_check_loss(self.residuals, self.problem.tau)
        deviations = losses / (self.weights @ losses / total + 1e-300) - losses.any()
        if self.problem.groups is None:
            square_sum = self._variance_weights @ deviations**2
        else:
            square_sum = np.square(np.bincount(self.problem.groups, self.weights * deviations)).sum()
        return math.sqrt((square_sum + 2) / (total + 2) / total)

    @cached_property
    def sandwich(self) -> Sandwich:
        total = float(self.weights.sum())
        covariance = self.curvature.covariance
        if self.problem.smoothness.spans:
            # The minimum follows single rows, so it varies more than its limit says, and than the posterior's mean.
            information = 4 * self.problem.tau * (1 - self.problem.tau) * total
            covariance = covariance * (1 + math.sqrt(min(self.effective_df / information, 1)))
        # The sensitivity is the log likelihood's, whose multiple of the loss is 1 / sigma and not the learning rate.
        inverse = compute_matrix_power(self.curvature.sensitivity, -1) * (self.curvature.learning_rate * self.sigma)
        log_scale_sd = self._compute_log_scale_sd()
        return Sandwich(
            extend_diagonal(self.curvature.basis_matrix, log_scale_sd, len(self.point)),
            0.0,
            extend_diagonal(inverse, 1 / np.float64(total * log_scale_sd**2), len(self.point)),
            extend_diagonal(covariance, 1.0, len(self.point)),
            total if self.problem.groups is None else int(self.problem.groups.max()) + 1,
        )


def extend_diagonal(matrix: Array, value: float, dimension: int) -> Array:
    """Return the coefficients' `matrix`, extended to `dimension` by the diagonal element `value` for a free scale."""
    extended = np.diag(np.full(dimension, value))
    extended[: len(matrix), : len(matrix)] = matrix
    return extended


def build_check_loss_state(problem: QuantileProblem) -> CheckLossState:
    """Return the state whose coefficients are those of `problem.initial_point`, and whose scale is their mean loss."""
    if problem.likelihood.alpha:
        problem = replace(problem, likelihood=replace(problem.likelihood, alpha=0.0))
    likelihood = problem.likelihood
    column_count = problem.design.column_count
    columns = problem.design.columns[:, : likelihood.row_count]
    weights = likelihood.counts[: likelihood.row_count]
    point = problem.initial_point.copy()
    eta = likelihood.compute_linear_predictors(point)
    residuals = likelihood.t - eta[0]
    score_sd = math.sqrt(problem.tau * (1 - problem.tau))
    scale = weights @ compute_check_loss(residuals, problem.tau) / weights.sum() / score_sd
    point[column_count:] = np.maximum(np.log(scale), problem.lower[column_count:])
    gram = compute_weighted_gram(columns, weights)
    penalty_hessian, penalty_gradient = problem.smoothness.compute_penalty(problem.coordinates, point)
    null_ridge = build_null_space_ridge(gram + penalty_hessian[:column_count, :column_count])
    # The model's expectations are at the initial scale, which an extreme value can't inflate.
    information = extend_diagonal(gram * math.exp(-2 * eta[1]), weights.sum(), len(point))
    moments = likelihood.family.compute_moments(0.0, np.array([0, *eta[1:]])[:, None], None)
    expectations = Expectations(moments, np.zeros(0, np.intc), likelihood.weights, information, information, 1.0)
    return CheckLossState(
        problem=problem,
        point=point,
        expectations=expectations._replace(
            ridge=extend_diagonal(null_ridge, 0.0, len(point)) if null_ridge.any() else None
        ),
        sigma=math.exp(point[column_count] if len(point) > column_count else eta[1]) * score_sd,
        columns=columns,
        weights=weights,
        residuals=residuals,
        gram=gram,
        penalty_hessian=penalty_hessian[:column_count, :column_count],
        penalty_gradient=penalty_gradient,
        null_ridge=null_ridge,
        effective_df=problem.smoothness.count_effective_coefficients(problem.design.rank),
    )
