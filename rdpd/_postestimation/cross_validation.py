"""Approximate leave-one-out densities, from one Newton step for each row."""

from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._estimation.expectations import compute_leverage_information
from rdpd._families.base import Family
from rdpd._postestimation.diagnostics import compute_row_gradients
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._utils.arrays import Array

DIFFERENCE_STEP = 1e-4  # in standard errors
MAX_LEVERAGE = 0.99


def identify_transform(family: Family) -> float | None:
    """Return a number that identifies the log or logit of y on which `family` can be scored; None if there is none.

    On that scale a density has no pole, and rows of any magnitude have the same influence on the score.
    """
    if not hasattr(family, "of_y") or family.has_parameter_dependent_support:
        return None
    transformed = float(family.to_working(np.array(0.25)))
    return None if transformed == 0.25 else transformed


def compute_held_out_terms(fitted: FittedModel, alpha: float, of_y: bool) -> Array:
    """Return each row's log density and log power integral under the fit without that row, shaped (2, rows).

    They refer to y in the user's units if `of_y`, and otherwise to its transform.
    """
    likelihood = fitted.state.problem.likelihood
    family: Any = likelihood.family
    family = family if identify_transform(family) is None else replace(family, of_y=of_y)
    rows = family.evaluate(alpha, likelihood.t, compute_held_out_predictors(fitted), likelihood.trials)
    log_unit = fitted.state.problem.log_unit if of_y else 0.0
    terms = np.array([rows.compute_log_density() - log_unit, np.log(rows.compute_integral()) - alpha * log_unit])
    return terms[:, : likelihood.row_count]


def compute_held_out_predictors(fitted: FittedModel) -> Array:
    """Return each row's linear predictors after a Newton step from the fit that omits its gradient and curvature."""
    state = fitted.state
    center = fitted.central_theta
    likelihood = state.problem.likelihood
    row_count = likelihood.row_count
    objective = likelihood.build_objective()
    values, vectors = np.linalg.eigh(state.sandwich.inverse_sensitivity)
    directions = fitted.compute_shrinkage_matrix(0.5) @ (state.sandwich.basis_matrix @ (vectors * np.sqrt(values)))
    # A row that stands for several observations loses only one of them.
    copies = 1.0 if state.problem.groups is not None else np.maximum(likelihood.copies[:row_count], 1)
    gradients = (compute_row_gradients(state, center, state.problem.groups) @ directions).T / copies
    eta = objective.evaluate_rows(center).compute_eta()[:, :row_count]
    shift = np.zeros_like(eta)
    variance = np.zeros_like(eta)
    for direction, gradient in zip(directions.T, gradients):
        shifted_eta = objective.evaluate_rows(center + DIFFERENCE_STEP * direction).compute_eta()[:, :row_count]
        slope = (shifted_eta - eta) / DIFFERENCE_STEP
        shift += slope * gradient
        variance += slope**2
    sensitivities = compute_leverage_information(likelihood, state.expectations.moments).diagonal(0, 1, 2)
    if len(sensitivities) > 1:
        sensitivities = sensitivities[state.expectations.levels[:row_count]]
    information = sensitivities.T * state.expectations.density_weights[:row_count] / copies
    eta -= shift / (1 - np.nan_to_num(variance * information).clip(0, MAX_LEVERAGE))
    for parameter in likelihood.family.parameters:
        eta[parameter.predictor_index] = eta[parameter.predictor_index].clip(*parameter.bounds)
    return np.array(likelihood.family.apply_link(eta))
