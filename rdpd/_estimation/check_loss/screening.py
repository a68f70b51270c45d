"""The safeguard at alpha > 0: a robust fit of the median determines which rows are excluded.

Under a likelihood that is only a working one, the divergence alone would move the fit to another quantile.
"""

import math
from collections.abc import Sequence

import numpy as np

from rdpd._core.problem import Problem
from rdpd._estimation.check_loss.density import compute_weighted_quantiles
from rdpd._estimation.covariance import build_degenerate_fit_error
from rdpd._estimation.local_misfit import MEDIAN_SIZE, RowOrder, estimate_local_misfit
from rdpd._estimation.optimization import maximize_likelihood
from rdpd._utils.arrays import Array

MIN_CUTOFF = 3.0  # tail lengths; 1 / alpha is added, so that no row is rejected in the limit of alpha = 0


def find_inliers(median_problem: Problem, row_orders: Sequence[RowOrder]) -> Array:
    """Return the mask of the rows whose residuals from the robust median are within the cutoff.

    Each side has its own tail length, that of an exponential through its quartile, so skewness is not rejected.
    The cutoff is relative to any local bias and scale along `row_orders`, those of the smooth terms.
    """
    likelihood = median_problem.likelihood
    point = median_problem.initial_point
    if not median_problem.smoothness.spans:
        point = maximize_likelihood(likelihood, point, median_problem, coarse_tolerance=True)[0]
    residuals = likelihood.t - likelihood.compute_linear_predictors(point)[0]
    quartiles = compute_weighted_quantiles(residuals, likelihood.counts[: likelihood.row_count], [0.25, 0.5, 0.75])
    # A unit of t is a robust spread, which unlike a quartile allows for ties and for a small sample's close fit.
    cutoffs = (MIN_CUTOFF + 1 / likelihood.alpha) * np.maximum(np.diff(quartiles) / math.log(2), 1)
    residuals = residuals - quartiles[1]
    if row_orders:
        standardized = residuals / max((quartiles[2] - quartiles[0]) / 2 / MEDIAN_SIZE, 1)
        residuals /= estimate_local_misfit(standardized, row_orders).compute_scale_ratios(standardized)
    is_inlier = (residuals > -cutoffs[0]) & (residuals < cutoffs[1])
    if not is_inlier.any():
        raise build_degenerate_fit_error()
    return is_inlier
