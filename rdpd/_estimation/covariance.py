"""The sandwich covariance J^-1 K J^-1 of an estimate, with small-sample corrections.

Matrices in a `Sandwich` are in relative coordinates, in which the model's own J is the identity.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from rdpd._core.likelihood import SMOOTHING_WIDTHS, Likelihood
from rdpd._core.problem import Problem
from rdpd._estimation.clusters import ScoreBlock, compute_cluster_variability
from rdpd._estimation.dispersion import compute_taper_curvature
from rdpd._estimation.expectations import Expectations, compute_leverage_information
from rdpd._estimation.noisy_groups import find_noisy_groups
from rdpd._estimation.rare_levels import RareRows, find_rare_rows
from rdpd._estimation.screening import compute_residual_df
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import compute_eigendecomposition, invert_triangular

# Relative to the model's curvature. The observed curvature can even be negative, at a bound or in a small sample.
MIN_CURVATURE = 0.3
TYPICAL_TAPER_SCORE = 3.5  # the normal score of a row whose inlier weight is between 0 and 1
MIN_TAPER_FRACTION = 1e-3  # of the rows; below it, the taper changes a divergence's curvature by about 1% at most

type Derivatives = tuple[float, Array, Array]  # the value, gradient and observed J of the full objective


class Sandwich(NamedTuple):
    """The covariance of an estimate, and the intermediate results that calibration reuses."""

    basis_matrix: Array  # maps a step in relative coordinates to a step in theta
    shrinkage: float  # the weight of the model's J against the observed J
    inverse_sensitivity: Array
    plain_covariance: Array  # before scale inflation
    unit_count: float  # the number of independent units: observations or clusters
    model_based_covariance: Array | float = 0.0  # the term of `plain_covariance` that comes from the model's K
    scale_inflation_factor: float = 1.0  # the ratio, at least 1, of the reference scale to the fitted scale
    rare_rows: RareRows | None = None
    derivatives: Derivatives | None = None

    def compute_covariance(self, power: int) -> Array:
        """Return the relative covariance, with its model-based term multiplied by `scale_inflation_factor**power`.

        In a small sample the fit can concentrate on a few rows and underestimate the scale. The values of `power` were
        set by simulation: 2 for a posterior, which also averages over the scale, and 5 for an estimate.
        """
        return self.plain_covariance + (self.scale_inflation_factor**power - 1) * self.model_based_covariance

    def compute_theta_covariance(self) -> Array:
        """Return the posterior's covariance, in theta."""
        return self.basis_matrix @ self.compute_covariance(2) @ self.basis_matrix.T

    def compute_error_factor(self) -> Array:
        """Return a square root of the posterior's covariance, in theta."""
        values, vectors = compute_eigendecomposition(self.compute_covariance(2))
        return self.basis_matrix @ (vectors * np.sqrt(values.clip(1e-300)))


def compute_observed_curvature(
    objective: Any, likelihood: Likelihood, point: Array, expectations: Expectations
) -> Derivatives:
    """Return the value, gradient and observed J of `objective` at `point`.

    A pointwise Hessian omits the curvature at a nondifferentiable point, so a nonsmooth family uses a secant.
    """
    if not likelihood.family.is_nonsmooth:
        return objective.compute_curvature(point)
    sensitivity = expectations.compute_weighted_total(expectations.moments.sensitivity[:, 0, 0])
    steps = np.full(len(likelihood.predictor.varies), 1e-4)
    steps[0] = 2 * math.sqrt(len(point) / (expectations.learning_rate * sensitivity + 1e-300))
    value, _, secant = objective.compute_curvature(point, steps)
    # At the nondifferentiable point itself, use the smoothed gradient, which the optimizer sets to 0.
    smoothed = likelihood.build_objective(expectations.density_weights, smoothing_width=SMOOTHING_WIDTHS[-1])
    gradient = smoothed.compute_gradients([point])[1][0]
    # The secant's bias is proportional to its step, so Richardson extrapolation removes it.
    return value, gradient, 2 * secant - objective.compute_curvature(point, 2 * steps)[2]


def compute_nonsmooth_inflation(likelihood: Likelihood, dimension: int) -> float:
    """Return 1 + sqrt(`dimension` / n) for a nonsmooth family with n observations, and otherwise 1.

    A nonsmooth loss has error terms of order sqrt(dimension / n) rather than dimension / n. The estimate's variance is
    this multiple of its limit, and the likelihood is wider by about this factor than its curvature at the estimate.
    """
    return 1 + math.sqrt(dimension / likelihood.counts.sum()) if likelihood.family.is_nonsmooth else 1.0


def build_degenerate_fit_error() -> ValueError:
    """Return the error for a fit whose estimate or covariance is not finite."""
    return ValueError(
        "The fit has no finite uncertainty: the rows are too few or too tied for the parameters, or the values span "
        "too many orders of magnitude. Use a simpler model, or remove the extreme values."
    )


def compute_sandwich(
    problem: Problem, point: Array, expectations: Expectations, derivatives: Derivatives | None = None
) -> Sandwich:
    """Return the sandwich covariance of the estimate `point`. `derivatives` are computed if they are None."""
    likelihood = problem.likelihood
    dimension = len(point)
    cholesky_factor, error_code = lapack.dpotrf(expectations.penalized_sensitivity)
    if error_code:
        raise build_degenerate_fit_error()
    basis_matrix = invert_triangular(cholesky_factor)

    def to_relative(matrix: Array) -> Array:
        return basis_matrix.T @ matrix @ basis_matrix

    unit_count = float(likelihood.counts.sum()) if problem.groups is None else int(problem.groups.max()) + 1
    if not expectations.is_regular:
        covariance = to_relative(expectations.variability)
        return _check_finite(Sandwich(basis_matrix, 1.0, np.eye(dimension), covariance, unit_count))

    # Estimate J.
    ridge = 0 if expectations.ridge is None else expectations.ridge
    derivatives = derivatives or compute_observed_curvature(
        likelihood.build_objective(), likelihood, point, expectations
    )
    observed_sensitivity = derivatives[2]
    if likelihood.overdispersed or likelihood.taper_fraction > MIN_TAPER_FRACTION:
        # With an estimated scale, tail probabilities are Student's, whose log falls more slowly than the normal's.
        residual_df = compute_residual_df(float(likelihood.counts.sum()), dimension, likelihood.alpha)
        slope_ratio = math.exp(-(TYPICAL_TAPER_SCORE**2) / residual_df) if problem.scale else 1.0
        observed_sensitivity = observed_sensitivity - slope_ratio * compute_taper_curvature(
            likelihood, point, expectations
        )
    values, vectors = compute_eigendecomposition(to_relative(observed_sensitivity + ridge))
    shrinkage = 2 * dimension / (unit_count + 2 * dimension)
    # A secant depends on the few rows near the nondifferentiable point, so it needs more shrinkage.
    sensitivity_shrinkage = 8 / (math.sqrt(unit_count / dimension) + 8) if likelihood.family.is_nonsmooth else shrinkage
    curvatures = np.maximum((1 - sensitivity_shrinkage) * values + sensitivity_shrinkage, MIN_CURVATURE)
    inverse_sensitivity = (vectors / curvatures) @ vectors.T

    # Estimate K.
    ridge_variability = ridge / expectations.learning_rate
    model_variability = to_relative(expectations.penalized_variability)
    if problem.groups is None:
        observed = compute_observed_variability(likelihood, point, expectations, expectations.penalized_sensitivity)
        variability = (1 - shrinkage) * to_relative(observed + ridge_variability) + shrinkage * model_variability
    else:
        observed = _compute_clustered_variability(likelihood, point, expectations, problem.groups)
        variability = to_relative(observed + ridge_variability)

    covariance = (
        compute_nonsmooth_inflation(likelihood, dimension) * inverse_sensitivity @ variability @ inverse_sensitivity
    )
    rare_rows = find_rare_rows(likelihood, point, expectations) if problem.has_factors else None
    if rare_rows:
        # Along directions that depend on a few rows, the covariance is at least the model's.
        fractions = to_relative(rare_rows.sensitivity)
        deficits, directions = compute_eigendecomposition(fractions @ (model_variability - covariance) @ fractions)
        covariance += (directions * deficits.clip(0)) @ directions.T
    if problem.has_factors and likelihood.alpha and likelihood.family.is_equivariant:
        for group in find_noisy_groups(likelihood, point, expectations):
            step = cholesky_factor @ group.step
            contrast = group.contrast @ basis_matrix
            deficit = contrast @ (group.variance_ratio * model_variability - covariance) @ contrast
            covariance += max(deficit, 0) * np.outer(step, step)
    log_scale_ratio = 0.0 if problem.scale is None else problem.scale.reference - point[problem.scale.index]
    return _check_finite(
        Sandwich(
            basis_matrix,
            sensitivity_shrinkage,
            inverse_sensitivity,
            covariance,
            unit_count,
            model_based_covariance=shrinkage * inverse_sensitivity @ model_variability @ inverse_sensitivity,
            scale_inflation_factor=max(math.exp(min(log_scale_ratio, 1.4)), 1.0),
            rare_rows=rare_rows,
            derivatives=derivatives,
        )
    )


def _check_finite(sandwich: Sandwich) -> Sandwich:
    """Return `sandwich`, or raise ValueError if it is not finite."""
    if not np.isfinite(sandwich.plain_covariance.sum() + sandwich.basis_matrix.sum()):
        raise build_degenerate_fit_error()
    return sandwich


@functools.singledispatch
def compute_observed_variability(
    likelihood: Likelihood, point: Array, expectations: Expectations, sensitivity: Array
) -> Array:
    """Return the observed K at `point`, corrected for each row's leverage under the J `sensitivity`.

    The fit adapts to each row, which reduces its squared score by a fraction equal to its leverage.
    """
    copies = likelihood.copies
    inverse_copies = copies if likelihood.frequencies is None else np.where(copies > 0, 1 / copies, 0)
    weights = expectations.density_weights
    if likelihood.score_scales is not None:
        weights = weights * likelihood.score_scales**2
    if likelihood.overdispersed:
        # Rows of high leverage then also have the highest variance, which nearly doubles that fraction.
        weights = 2 * weights
    row_terms = likelihood.build_objective().evaluate_rows(point)
    return row_terms.compute_variability(
        inverse_copies,
        sensitivity,
        compute_leverage_information(likelihood, expectations.moments),
        expectations.moments.variability,
        expectations.levels,
        weights,
    )


def _compute_clustered_variability(
    likelihood: Likelihood, point: Array, expectations: Expectations, groups: Array
) -> Array:
    """Return K at `point` for rows that are dependent within `groups`."""
    row_count = likelihood.row_count
    row_terms = likelihood.build_objective().evaluate_rows(point)
    slopes = row_terms.compute_eta_gradients()
    score_scales = 1.0 if likelihood.score_scales is None else likelihood.score_scales

    def build_block(predictor_index: int) -> ScoreBlock:
        indices, jacobian = row_terms.compute_jacobian(predictor_index)
        padded_row_count = jacobian.shape[1]
        weights = expectations.density_weights[:padded_row_count]
        information, variance = (
            expectations.row_moments.get_by_row(table[:, predictor_index, predictor_index])
            for table in expectations.moments[:2]
        )
        return ScoreBlock(
            indices,
            jacobian=jacobian[:, :row_count],
            scores=slopes[predictor_index, :row_count],
            information=(weights * information)[:row_count],
            variances=((expectations.density_weights * score_scales)[:padded_row_count] * variance)[:row_count],
            loadings=(weights * np.sqrt(variance))[:row_count],
            sensitivity=expectations.penalized_sensitivity[np.ix_(indices, indices)],
        )

    blocks = map(build_block, range(len(slopes)))
    cluster_scores = row_terms.compute_gradients(groups, groups.max() + 1)
    return compute_cluster_variability(cluster_scores, blocks, groups, likelihood.copies[:row_count], len(point))
