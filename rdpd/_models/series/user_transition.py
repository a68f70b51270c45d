"""The fit of a first-order model whose transition calls a user's functions."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.optimization import FitState, find_optimum
from rdpd._estimation.refit import refit_until_converged
from rdpd._models.series.data import SeriesData
from rdpd._models.series.outlier_filter import OutlierFilter, compute_robust_scores, compute_robust_spread
from rdpd._models.series.user_model import UserModel, build_user_target
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._strategy import FitStrategy, optimize_problem
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning

MIN_RELATIVE_LOG_SCALE = -18.0  # the log of a scale, over the typical step, that is halfway to rounding error


def _build_problem(spec: ModelSpec, data: SeriesData, alpha: float, safeguards: bool) -> Problem:
    model = UserModel(spec.predictor, data, is_guarded=False)
    if not alpha:
        return model.build_problem(alpha)
    # Before there is a fit to predict from, a value is scored by the length of the step to it.
    outlier_filter = OutlierFilter(spec.predictor, data)
    t = spec.family.to_working(data.y)
    step_scores = compute_robust_scores(t[1:] - data.get_lags(t)[0])
    weights = outlier_filter.compute_lag_weights(
        np.concatenate([outlier_filter.score_leading_values()[0], step_scores])
    )
    problem = model.build_problem(alpha, weights if weights.mean() > 0.5 else 1.0, safeguards)
    if not safeguards:
        return problem
    problem = outlier_filter.apply_safeguard(replace(problem, screening_alpha=alpha))
    if not spec.family.has_variance_function or spec.family.dispersion_indices:
        return problem
    likelihood = problem.likelihood
    linearized = likelihood.family.linearize(likelihood.t, likelihood.trials)
    if linearized is None:
        return problem
    residuals = linearized - likelihood.compute_linear_predictors(problem.initial_point)[0]
    return replace(
        problem, has_free_mean=True, compute_initial_residuals=functools.partial(_center_residuals, residuals)
    )


def _center_residuals(residuals: Array, weights: Array) -> tuple[Array, float]:
    """Return `residuals` less the median of those with positive `weights`, and the robust spread of those."""
    residuals = residuals - np.median(residuals[weights > 0])
    return residuals, compute_robust_spread(residuals[weights > 0])


def _check_scale(problem: Problem, point: Array) -> None:
    """Check that the scale has not collapsed at `point`. A user's function has no known scale parameter to bound."""
    model: Any = problem.likelihood.predictor
    family = model.predictor.family
    if family.is_discrete:
        return
    eta = model.compute_eta(problem.coordinates.to_psi(point[None]))
    unit = compute_robust_spread(np.append(np.diff(model.data.y), model.data.y[0])) if family.is_equivariant else 1
    if any(np.median(eta[index]) < math.log(unit) + MIN_RELATIVE_LOG_SCALE for index in family.dispersion_indices):
        raise ValueError(
            "The fit is exact: most values of x are ties or follow from the previous value without noise, so the "
            "scale collapses to 0. Give the scale a positive lower bound in bounds."
        )


def _widen_predictor(predictor: Any, state: FitState) -> Any:
    """Return `predictor` with any overdispersed family of `state`, under which its lags are then filtered."""
    return replace(predictor, family=state.problem.likelihood.overdispersed or predictor.family)


def _fit_transitions(problem: Problem) -> FitState:
    """Return the default fit. If its family is overdispersed, the lags are screened again under that family."""
    state = optimize_problem(problem)
    likelihood = state.problem.likelihood
    if not (likelihood.overdispersed and state.screening_rule):
        return state
    model: Any = likelihood.predictor
    outlier_filter = OutlierFilter(_widen_predictor(model.predictor, state), model.data)
    scores = outlier_filter.filter_series(problem.coordinates.to_psi(state.point[None])).scores
    likelihood = replace(likelihood, prescreening_weights=outlier_filter.compute_lag_weights(scores))
    refitted = find_optimum(replace(state.problem, likelihood=likelihood), state.point)
    return refit_until_converged(refitted, state.screening_rule.has_zero_inflation)


def optimize_transition(problem: Problem, fit: Callable[[Problem], FitState] = _fit_transitions) -> FitState:
    """Return the `fit` of `problem`, or raise ValueError if its scale collapses."""
    _check_scale(problem, problem.initial_point)
    state = fit(problem)
    _check_scale(state.problem, state.point)
    if state.point[0] > problem.lower[0]:
        return state
    coordinates = problem.coordinates
    name = coordinates.names[int(np.argmin(np.abs(coordinates.matrix[:, 1:]).sum(1)))]
    warning = DataWarning(
        f"The data don't distinguish {name!r} from its bound, so its estimate is held just inside that, and parameters "
        "that have no effect at the bound are undetermined. Use a longer series, or a model without them."
    )
    return replace(state, warnings=(*state.warnings, warning))


def _adopt_fitted_predictor(fitted: FittedModel) -> FittedModel:
    return replace(fitted, spec=replace(fitted.spec, predictor=_widen_predictor(fitted.spec.predictor, fitted.state)))


class TransitionStrategy(FitStrategy):
    """A strategy whose results filter their lags under the family that the fit chose."""

    def fit(self, *args: Any, **kwargs: Any) -> FittedModel:
        return _adopt_fitted_predictor(super().fit(*args, **kwargs))

    def sample(self, *args: Any, **kwargs: Any) -> FittedModel:
        return _adopt_fitted_predictor(super().sample(*args, **kwargs))


USER_TRANSITION_STRATEGY = TransitionStrategy(_build_problem, optimize_transition, build_user_target)
