"""The weight, outlier flag and influence of each independent row."""

from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._estimation.optimization import FitState
from rdpd._estimation.screening import build_rule, to_score
from rdpd._families.bounded import Beta
from rdpd._families.categorical import ClassFamily
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._utils.arrays import Array
from rdpd._utils.labeling import attach_index

DEFAULT_OUTLIER_RATE = 0.001


def compute_row_weights(fitted: FittedModel) -> Any:
    return attach_index(fitted.state.problem.likelihood.compute_row_weights(fitted.central_theta), fitted.data.index)


def flag_outliers(fitted: FittedModel, rate: float = DEFAULT_OUTLIER_RATE) -> Any:
    """Return whether each row is rejected, or has a leave-one-out tail probability below `rate`.

    Rows are judged at the estimate if they were screened there, and otherwise at `fitted.central_theta`.
    """
    state = fitted.state
    likelihood = state.problem.likelihood
    if state.screening_rule:
        rule = replace(state.screening_rule, point=state.point)
    else:
        rule = build_rule(likelihood, fitted.central_theta, state.expectations, state.problem.scale is not None)
    is_flagged = (rule.compute_scores(likelihood, lazy=False) > to_score(rate)) | (likelihood.retention == 0)
    return attach_index(is_flagged, fitted.data.index)


def compute_row_gradients(state: FitState, point: Array, groups: Array | None = None) -> Array:
    """Return the gradient of each row's weighted q at `point`; with `groups`, that of the row's whole group."""
    likelihood = state.problem.likelihood
    rows = likelihood.build_objective().evaluate_rows(point)
    if groups is None:
        return rows.compute_gradients(np.arange(likelihood.row_count), likelihood.row_count)
    return rows.compute_gradients(groups, groups.max() + 1)[groups]


def compute_influence(fitted: FittedModel) -> Any:
    """Return how far each row moves the user's parameters, to first order."""
    sandwich = fitted.state.sandwich
    jacobian = fitted.coordinates.compute_jacobian(fitted.coordinates.to_psi(fitted.state.point))
    to_user = jacobian @ fitted.coordinates.matrix @ sandwich.basis_matrix
    gradient_to_shift = to_user @ sandwich.inverse_sensitivity @ sandwich.basis_matrix.T
    shifts = compute_row_gradients(fitted.state, fitted.state.point) @ gradient_to_shift.T
    return attach_index(shifts, fitted.data.index, fitted.names)


def describe_outliers(fitted: FittedModel, flags: Any) -> str:
    """Return the number of flagged rows and, if the response holds counts or amounts, their share of its total."""
    is_flagged = np.asarray(flags)
    y = fitted.data.y
    text = f"Flagged as outliers: {is_flagged.sum():,} of {len(y):,} rows"
    family = fitted.spec.family
    has_total = y.ndim == 1 and y.min() >= 0 and not (isinstance(family, ClassFamily | Beta) or family.is_circular)
    if not (has_total and is_flagged.any()):
        return text
    amounts = y / (y.max() or 1) * (1 if fitted.data.frequencies is None else fitted.data.frequencies)
    return f"{text}, with {amounts[is_flagged].sum() / (amounts.sum() or 1):.1%} of the total of y"


def describe_screening(fitted: FittedModel) -> list[str]:
    """Return the lines about outliers and dispersion for a printed summary; none if the rows were not screened."""
    if not fitted.state.screening_rule:
        return []
    return [describe_outliers(fitted, flag_outliers(fitted)), *describe_dispersion(fitted)]


def describe_dispersion(fitted: FittedModel) -> list[str]:
    """Return the line about the Pearson dispersion for a printed summary, if the family has one."""
    if (dispersion := fitted.dispersion) is None:
        return []
    line = f"Pearson dispersion: {dispersion:.3g}"
    if fitted.state.problem.likelihood.overdispersed:
        line += "; the mean is fitted by quasi-likelihood, which doesn't assume the family"
    return [line]
