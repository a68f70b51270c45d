"""Tests of the mean and variance of a family of counts or amounts, and estimation of any overdispersion."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor
from rdpd._core.problem import Problem
from rdpd._estimation.expectations import Expectations
from rdpd._estimation.screening import compute_taper_slopes
from rdpd._families.overdispersion import Overdispersed, VarianceTerms, compute_variance_terms
from rdpd._utils.arrays import Array, pad_weights
from rdpd._utils.linear_algebra import compute_eigendecomposition

MAX_MISFIT = 2.8  # in sds; the tests of `compute_misfit` together reject a true family in a few percent of samples
LOG_DISPERSION_RANGE = (-40.0, 15.0)
# A mean is extreme if its ratio of variance to mean exceeds MAX_RATIO_FACTOR times the RATIO_QUANTILE of those ratios.
MAX_RATIO_FACTOR = 1.5
RATIO_QUANTILE = 0.98
# More zeros than this fraction of the rows, plus 2, are zero inflation and not outliers. For binomial counts, rows of
# all successes count likewise; the fraction is higher, because those are also the most extreme possible outliers.
MIN_ZERO_FRACTION = 0.01
MIN_BINOMIAL_ZERO_FRACTION = 0.12
MIN_LEVEL_FRACTION = 0.3  # of one factor level's rows; a larger fraction cannot be outliers of that level either
MIN_LEVEL_ROW_COUNT = 4


class Residuals(NamedTuple):
    """The response residuals and variances of the rows with positive weight."""

    values: Array  # y minus its fitted mean
    weights: Array
    terms: VarianceTerms
    quadratic_coefficient: Array  # of mean^2 in the variance of the specified family
    total_weight: float
    residual_df: float


def compute_residuals(likelihood: Likelihood, point: Array) -> Residuals:
    """Return the response residuals at `point` of the rows with positive weight."""
    family = likelihood.family
    weights = likelihood.effective_counts
    is_used = weights > 0

    def select_rows(values: Array) -> Array:
        return values[is_used] if np.ndim(values) else values

    eta = likelihood.compute_linear_predictors(point)
    terms = VarianceTerms(*map(select_rows, compute_variance_terms(family, eta, likelihood.trials)))
    total_weight = float(weights.sum())
    return Residuals(
        values=family.to_natural(likelihood.t[is_used]) - terms.mean,
        weights=weights[is_used],
        terms=terms,
        quadratic_coefficient=select_rows(family.get_variance_coefficients(eta, likelihood.trials)[1]),
        total_weight=total_weight,
        residual_df=max(total_weight - len(point), total_weight / 4),
    )


def compute_pearson_dispersion(residuals: Residuals) -> float:
    """Return Pearson's chi-squared over its degrees of freedom, which is about 1 if the specified family holds."""
    return float(residuals.weights @ (residuals.values**2 / residuals.terms.variance) / residuals.residual_df)


def is_zero_inflated(problem: Problem, mask: Array) -> bool:
    """Return whether the zeros among the rows in `mask` are too many, overall or in one level, to be outliers."""
    likelihood = problem.likelihood
    counts = likelihood.counts[: likelihood.row_count]
    is_zero = mask & likelihood.is_zero
    fraction = MIN_ZERO_FRACTION if likelihood.trials is None else MIN_BINOMIAL_ZERO_FRACTION
    return bool(counts @ is_zero > 2 + fraction * counts.sum()) or is_concentrated_in_level(problem, is_zero)


def is_concentrated_in_level(problem: Problem, mask: Array) -> bool:
    """Return whether `mask` selects several, and a large fraction, of the rows along some direction of the design."""
    predictor = problem.likelihood.predictor
    if not (problem.has_factors and isinstance(predictor, LinearKernelPredictor) and mask.sum() >= MIN_LEVEL_ROW_COUNT):
        return False
    # The design is whitened, so each eigenvalue is the fraction of its direction that is due to these rows.
    columns = np.asarray(predictor.blocks[0].design)[:, np.flatnonzero(mask)].clip(-1e3, 1e3)
    fractions, directions = compute_eigendecomposition(columns @ columns.T / problem.likelihood.row_count)
    squares = (directions[:, fractions > MIN_LEVEL_FRACTION].T @ columns) ** 2
    return bool((squares.sum(1) ** 2 > (MIN_LEVEL_ROW_COUNT - 0.5) * (squares**2).sum(1)).any())


def compute_misfit(problem: Problem, point: Array) -> float:
    """Return the largest absolute z-score of the inliers' mean, variance and total at the divergence fit `point`."""
    likelihood = problem.likelihood
    if likelihood.inlier_weights is not None and is_zero_inflated(problem, likelihood.inlier_weights < 0.5):
        return math.inf
    values, weights, terms, quadratic_coefficient, total_weight, residual_df = compute_residuals(likelihood, point)
    # Hausman's test: under the family, the variance of the mean residual is the divergence's loss of efficiency.
    inefficiency = (1 + likelihood.alpha**2 / (1 + 2 * likelihood.alpha)) ** 1.5 - 1
    mean_score = weights @ (values / np.sqrt(terms.variance)) / math.sqrt(total_weight * max(inefficiency, 0.1))
    # The family's second orthogonal polynomial over the variance has mean 0 and variance 2 (1 + quadratic_coefficient).
    variance_slope = terms.variance / terms.mean + quadratic_coefficient * terms.mean
    polynomial = (values**2 * total_weight / residual_df - variance_slope * values) / terms.variance - 1
    # Counts with a small mean have a very skewed polynomial, so their rows get less weight.
    factors = terms.variance / (1 + terms.variance) if likelihood.family.is_discrete else 1.0
    factors = np.where(quadratic_coefficient > -1, factors, np.zeros(len(values)))
    null_variance = 2 * weights @ (factors**2 * (1 + quadratic_coefficient))
    variance_score = weights @ (factors * polynomial) / math.sqrt(null_variance + 1e-300)
    # Large means have little weight in that test, but dominate the total. The fit absorbs over half of its variance.
    total_score = weights @ values / math.sqrt(0.5 * weights @ values**2 + 1e-300)
    scores = [abs(mean_score), abs(variance_score), abs(total_score)]
    return max(scores) if math.isfinite(sum(scores)) else math.inf


def estimate_overdispersion(likelihood: Likelihood, point: Array, max_square: float = np.inf) -> Overdispersed:
    """Return the overdispersed family whose Pearson statistic equals its degrees of freedom (Williams' estimate).

    Each squared Pearson residual is capped at `max_square`.
    """
    from scipy import optimize

    values, weights, terms, _, _, residual_df = compute_residuals(likelihood, point)
    base, excess = (np.broadcast_to(term, values.shape) for term in (terms.base, terms.excess))

    def compute_excess_statistic(log_dispersion: float) -> float:
        return weights @ np.fmin(values**2 / (base + math.exp(log_dispersion) * excess), max_square) - residual_df

    lower, upper = LOG_DISPERSION_RANGE
    if not compute_excess_statistic(lower) > 0:
        dispersion = math.exp(lower)
    elif not compute_excess_statistic(upper) < 0:
        dispersion = math.exp(upper)
    else:
        dispersion = math.exp(optimize.brentq(compute_excess_statistic, lower, upper, xtol=1e-9))
    variance_ratios = (base + dispersion * excess) / terms.mean
    max_ratio = MAX_RATIO_FACTOR * np.quantile(variance_ratios, RATIO_QUANTILE, weights=weights, method="inverted_cdf")
    return Overdispersed(specified_family=likelihood.family, dispersion=dispersion, max_variance_ratio=float(max_ratio))


def apply_quasi_weights(likelihood: Likelihood, point: Array) -> Likelihood:
    """Return `likelihood` weighted so that each score at `point` is y minus its mean, which matches the totals.

    A row with an extreme mean would then dominate the fit, so its weight decreases with its variance.
    """
    if likelihood.trials is not None:
        return likelihood  # the binomial score has that form already, and its variance is bounded
    eta = likelihood.compute_linear_predictors(point)
    terms = compute_variance_terms(likelihood.family, eta, None)
    weights = terms.variance / terms.mean
    if likelihood.overdispersed:
        variance_ratios = likelihood.overdispersed.compute_variance(eta, None) / terms.mean
        weights = weights * np.minimum(likelihood.overdispersed.max_variance_ratio / variance_ratios, 1) ** 2
    if likelihood.quasi_weights is None and np.ptp(weights) < 1e-12 * np.max(weights):
        return likelihood
    return replace(likelihood, quasi_weights=np.broadcast_to(weights, likelihood.row_count))


@functools.singledispatch
def compute_taper_curvature(likelihood: Likelihood, point: Array, expectations: Expectations) -> Array:
    """Return the reduction in J at `point` due to the dependence of the inlier weights on the fit."""
    assert likelihood.inlier_weights is not None
    row_terms = likelihood.unscreened.build_objective().evaluate_rows(point)
    # In a tail, the derivative of the log tail probability is about the score of the family used for screening.
    tail_slopes = row_terms.compute_scores()[0, : likelihood.row_count]
    if likelihood.overdispersed:
        eta = likelihood.compute_linear_predictors(point)
        tail_slopes *= compute_variance_terms(likelihood.family, eta, likelihood.trials).variance
        tail_slopes /= likelihood.overdispersed.compute_variance(eta, likelihood.trials)
    taper_slopes = compute_taper_slopes(likelihood.inlier_weights)
    reductions = taper_slopes * tail_slopes * row_terms.compute_eta_gradients()[0, : likelihood.row_count]
    weights = pad_weights(np.where(taper_slopes > 0, reductions, 0), likelihood.row_count)
    table = np.zeros((1, *expectations.moments.sensitivity.shape[1:]))
    table[0, 0, 0] = 1
    return row_terms.compute_expected_matrices([table], expectations.levels, [weights])[0]
