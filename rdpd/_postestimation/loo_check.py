"""A check of importance-sampling leave-one-out, which assumes that the log densities produced the posterior.

That fails if the fit downweights rows, or if calibration changes the posterior's width. The reference for the check is
a Newton step of the actual objective for each omitted observation, as in `rdpd.compare`.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from rdpd._core.likelihood import Likelihood
from rdpd._kernels.simd.predictive import MAX_POINTS
from rdpd._postestimation.cross_validation import compute_held_out_predictors
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.observations import Observations
from rdpd._postestimation.posterior_terms import has_target
from rdpd._postestimation.prediction import MEAN_CHUNK_ELEMENTS
from rdpd._utils.arrays import Array, select_stratified_indices

ELPD_TOLERANCE = 3.0  # a smaller difference in elpd doesn't distinguish two models
PENALTY_DRAW_COUNT = 200  # over which a density is averaged with and without its observation in the fit
PENALTY_CHUNK_ELEMENTS = 1 << 21  # draws times rows times linear predictors


class ElpdEstimates(NamedTuple):
    """Two estimates of the total leave-one-out log predictive density."""

    by_importance: float  # from reciprocal densities as weights, summed without the observations' weights
    by_refitting: float  # from one Newton step for each observation


def is_ordinary_bayes(fitted: FittedModel, observations: Observations) -> bool:
    """Return whether the posterior is the prior times the product of the densities of `observations`."""
    options = fitted.samples.options
    is_unadjusted = not has_target(fitted) or not (fitted.alpha or options.calibrate)
    return is_unadjusted and observations.weights is None


def describe_loo_failure(fitted: FittedModel, observations: Observations, estimates: ElpdEstimates) -> str | None:
    """Return the property of the posterior that invalidates importance-sampling leave-one-out, or None."""
    # Even if the totals agree, the standard error assumes independent observations of equal weight.
    if observations.weights is not None:
        return "has weights that ArviZ ignores"
    if fitted.state.problem.groups is not None:
        return "has groups that ArviZ ignores"
    rounding_error = np.spacing(abs(estimates.by_refitting))  # an extreme outlier hides the other rows' differences
    if abs(estimates.by_importance - estimates.by_refitting) + rounding_error <= ELPD_TOLERANCE:
        return None
    return f"is robust (alpha={fitted.alpha:g})" if fitted.alpha else "is calibrated (calibrate=True)"


def estimate_elpd(fitted: FittedModel, observations: Observations, log_densities: Array) -> ElpdEstimates:
    """Return both estimates, from `log_densities` with shape (draws, observations)."""
    draw_count, observation_count = log_densities.shape
    in_sample = np.empty(observation_count)
    by_importance = np.empty(observation_count)
    chunk_size = max(MEAN_CHUNK_ELEMENTS // draw_count, 1)
    for start in range(0, observation_count, chunk_size):
        span = slice(start, start + chunk_size)
        in_sample[span], by_importance[span] = _average_densities(log_densities[:, span])
    by_refitting = in_sample - _compute_held_out_penalties(fitted)[observations.row_indices]
    weights = 1.0 if observations.weights is None else observations.weights
    return ElpdEstimates(float(by_importance.sum()), float((weights * by_refitting).sum()))


def _average_densities(log_densities: Array) -> tuple[Array, Array]:
    """Return the log of each column's mean density, without and with the leave-one-out importance weights."""
    log_count = math.log(len(log_densities))
    log_weights = special.log_softmax(-log_densities, 0)
    # Truncation at sqrt(draws) times the mean weight approximates Pareto smoothing.
    log_weights = special.log_softmax(np.minimum(log_weights, -log_count / 2), 0)
    return special.logsumexp(log_densities, 0) - log_count, special.logsumexp(log_densities + log_weights, 0)


def _compute_held_out_penalties(fitted: FittedModel) -> Array:
    """Return the decrease in each row's log predictive density if one of its observations is omitted from the fit.

    Every draw of the row's linear predictors is shifted by the Newton step that omits the observation.
    """
    likelihood = fitted.state.problem.likelihood
    row_count = likelihood.row_count
    objective = likelihood.build_objective()

    def compute_predictors(theta: Array) -> Array:
        return np.array(likelihood.family.apply_link(objective.evaluate_rows(theta).compute_eta()))[:, :row_count]

    shifts = (compute_held_out_predictors(fitted) - compute_predictors(fitted.central_theta))[:, None]
    theta = fitted.samples.theta[select_stratified_indices(len(fitted.samples.theta), PENALTY_DRAW_COUNT)]
    in_sample = np.full(row_count, -np.inf)
    held_out = np.full(row_count, -np.inf)
    chunk_size = max(PENALTY_CHUNK_ELEMENTS // shifts.size, 1)
    for start in range(0, len(theta), chunk_size):
        eta = np.stack([compute_predictors(point) for point in theta[start : start + chunk_size]], 1)
        in_sample = np.logaddexp(in_sample, _sum_densities(likelihood, eta))
        held_out = np.logaddexp(held_out, _sum_densities(likelihood, eta + shifts))
    return in_sample - held_out


def _sum_densities(likelihood: Likelihood, eta: Array) -> Array:
    """Return the log of each row's total density over the draws of `eta`, shaped (linear predictors, draws, rows)."""
    family = likelihood.overdispersed or likelihood.family
    for parameter in likelihood.family.parameters:
        eta[parameter.predictor_index] = eta[parameter.predictor_index].clip(*parameter.bounds)
    log_totals = np.empty(likelihood.row_count)
    for start in range(0, likelihood.row_count, MAX_POINTS):
        span = slice(start, min(start + MAX_POINTS, likelihood.row_count))
        trials = None if likelihood.trials is None else likelihood.trials[span]
        log_densities = family.compute_log_densities(likelihood.t[span], list(eta[..., span]), trials)
        log_totals[span] = special.logsumexp(log_densities, 0)
    return log_totals
