"""The safeguard for a scale that has its own linear predictor.

A row's q is proportional to its scale to the power -alpha, so maximizing the unweighted sum changes the scale's slopes
until a few rows are fitted exactly. Standardizing each row by a preliminary estimate of its scale removes that bias.
"""

import math
from dataclasses import replace

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._design.matrix import DesignMatrix
from rdpd._estimation.likelihood_factory import compute_row_log_units
from rdpd._estimation.optimization import maximize_likelihood
from rdpd._utils.arrays import Array

STEP_LIMITS = 0.6 * 0.8 ** np.arange(30)  # for each iteration, in log scale per sd of a covariate


def standardize_by_fitted_scale(problem: Problem, span: slice, design: DesignMatrix) -> Problem:
    """Return `problem` with each row in units of its scale, whose coefficients on `design` are at `span`."""
    likelihood = problem.likelihood
    point = problem.initial_point
    slope_span = slice(span.start + 1, span.stop)
    columns = design.columns[1:, : likelihood.row_count]
    indices = problem.pilot_indices
    if indices is not None:
        point = _fit_scale_slopes(problem, likelihood.take(indices), point, slope_span, columns[:, indices])
    point = _fit_scale_slopes(problem, likelihood, point, slope_span, columns)
    max_displacement = np.full(len(point), np.inf)
    # With many rows the scale cannot collapse, and the rows may be only a subsample of data too large for memory.
    max_displacement[slope_span] = (0.3 if indices is None else 4) / math.sqrt(likelihood.counts.sum())
    likelihood = replace(
        likelihood,
        log_units=compute_row_log_units(point[slope_span], columns),
        factory=likelihood.factory._replace(scale_slopes=point[slope_span]),
    )
    return replace(problem, likelihood=likelihood, initial_point=point, max_displacement=max_displacement)


def _fit_scale_slopes(
    problem: Problem, likelihood: Likelihood, point: Array, slope_span: slice, columns: Array
) -> Array:
    """Alternate step-limited maximization from `point` with re-estimation of each row's log scale.

    Return the first point at which the scale's slopes, `point[slope_span]`, change by less than 1e-4.
    """
    max_displacement = np.full(len(point), np.inf)
    for step_limit in STEP_LIMITS:
        max_displacement[slope_span] = step_limit
        limited = replace(problem, initial_point=point, max_displacement=max_displacement)
        standardized = replace(likelihood, log_units=compute_row_log_units(point[slope_span], columns))
        point = maximize_likelihood(standardized, point, limited, coarse_tolerance=True)[0]
        if np.abs(point - limited.initial_point)[slope_span].max() < 1e-4:
            break
    return point
