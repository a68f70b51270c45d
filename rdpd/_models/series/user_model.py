"""Problems whose linear predictors come from a user's functions: their parameters, units and initial point."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.problem import Problem
from rdpd._core.target import Target
from rdpd._estimation.expectations import compute_expectations
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE
from rdpd._estimation.optimization import maximize_likelihood
from rdpd._estimation.posterior_spec import PosteriorSpec, build_default_target
from rdpd._estimation.uncalibrated import build_uncalibrated_target
from rdpd._families.base import TRANSFORMS, LinearPredictors
from rdpd._families.coordinates import Coordinates
from rdpd._kernels.callback_predictor import CallbackPredictor
from rdpd._kernels.densities import Polynomial
from rdpd._kernels.marginals import Transform
from rdpd._models.nonlinear.problem import MAX_STANDARDIZED_MEAN
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._models.series.lagged import LaggedPredictor
from rdpd._models.series.predictor import SeriesPredictor
from rdpd._priors.marginal import Marginal
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error, format_items
from rdpd._utils.execution import execution_context
from rdpd._utils.user_function import read_start

type Bounds = Mapping[str, tuple[float | None, float | None]]
MAX_TRIMMED_FITS = 6
BATCHING = 64  # a call builds a SciPy distribution or loops over time, so long series too are called in batches
MAX_RELATIVE_ORIGIN = 1e6  # the median of a series over its interquartile range
BOUND_MARGIN = 1e-3  # in theta, so that finite differences and rounding stay inside the bounds
# Of the log or logit of a bounded parameter about its start, in the initial fits. It stops one whose best value is its
# bound, as a speed's can be, before the parameters that then lose their meaning diverge.
PENALTY_SD = 5.0
MAX_LOG_ERROR = 0.5  # a bounded parameter whose psi has a greater standard error could have its optimum at the bound
MIN_BOUND_DISTANCE = 0.2  # of such a parameter, in its standard errors
MAX_INLIER_DEFICIT = 8.0  # in log density below the mode's: 4 sds of a normal distribution


class UserParameters:
    """A user's parameters. Each is offset + factor * transform(psi), which keeps it within its bounds.

    If `is_boxed`, psi is the parameter itself and the bounds are box constraints. That suits a recursion, whose
    coefficients trade off along a straight ridge that logs would make curved.
    """

    def __init__(self, start: Any, bounds: Bounds | None, is_boxed: bool = False) -> None:
        self.names, values = read_start(start)
        bounds = dict(bounds or {})
        if unknown := [name for name in bounds if name not in self.names]:
            raise build_unknown_name_error("parameter in bounds", unknown[0], self.names)
        pairs: list[Any] = [bounds.get(name, (None, None)) for name in self.names]
        if any(np.shape(pair) != (2,) for pair in pairs):
            raise TypeError(f"bounds must map names to (lower, upper), with None for no bound; got {bounds!r}.")
        limits = np.array(pairs, np.float64).T
        lower, upper = limits = np.where(np.isnan(limits), [[-np.inf], [np.inf]], limits)
        for j in np.flatnonzero(~((lower < values) & (values < upper))):
            raise ValueError(f"start: {self.names[j]} must lie between {lower[j]} and {upper[j]}; got {values[j]}.")
        self.box = limits if is_boxed and np.isfinite(limits).any() else None
        has_lower, has_upper = is_transformed = np.isfinite(limits) & (not is_boxed)
        self.transforms = [(Transform.IDENTITY, Transform.EXP, Transform.EXPIT)[k] for k in is_transformed.sum(0)]
        self.offset = np.select([has_lower, has_upper], [lower, upper], 0.0)
        self.factor = np.select([has_lower & has_upper, has_upper], [upper - lower, -1.0], 1.0)
        self.penalty_weights = is_transformed.any(0) / PENALTY_SD
        standardized = (values - self.offset) / self.factor
        self.initial_psi = np.array([TRANSFORMS[kind][1](value) for kind, value in zip(self.transforms, standardized)])

    def _rescale_values(self, values: Array) -> Array:
        return self.offset + self.factor * values

    def build_coordinates(self, shift: Array, matrix: Array) -> Coordinates:
        rescale = self._rescale_values if self.offset.any() or (self.factor != 1).any() else None
        return Coordinates(self.names, shift, matrix, self.transforms, joint_transform=rescale)

    def compute_values(self, psi: Array) -> dict[str, Array]:
        """Return the parameters by name. `psi` has an element for each along its first axis."""
        fields = zip(self.names, self.offset, self.factor, self.transforms, psi)
        return {name: offset + factor * TRANSFORMS[kind][0](value) for name, offset, factor, kind, value in fields}


@dataclass(frozen=True)
class UserPredictor(SeriesPredictor):
    """The base of predictors that call a user's functions."""

    parameters: UserParameters

    is_linear = False


@dataclass(frozen=True)
class UserModel:
    """Builds the problem of a `UserPredictor` and a series."""

    predictor: UserPredictor
    data: SeriesData
    is_guarded: bool  # whether the predictor's recursion filters outliers

    @cached_property
    def t(self) -> Array:
        y = self.data.y[self.data.order :]
        # The placeholder of a missing value can exceed its row's trials.
        return self.predictor.family.to_working(y if self.data.trials is None else np.minimum(y, self.data.trials))

    def compute_eta(self, psi: Array) -> LinearPredictors:
        """Return the linear predictors of all the rows in the user's units, for a batch of `psi`."""
        if isinstance(self.predictor, LaggedPredictor):  # a row with a missing lag has no weight, so none is imputed
            lags = self.data.get_lags(self.data.y)
            return self.predictor.compute_transition(psi.T[:, :, None], lags, self.data.covariates)[0]
        rows = TimeWindow(self.data, slice(0, self.data.row_count), None, self.is_guarded, psi)
        return self.predictor.compute_linear_predictors(psi, rows)

    @execution_context()
    def check_start(self, label: str) -> None:
        """Check that the function called `label` is usable at the user's start."""
        lower, median, upper = np.quantile(self.t, [0.25, 0.5, 0.75], method="lower")
        if abs(median) / MAX_RELATIVE_ORIGIN > upper - lower > 0:
            raise ValueError(
                f"The series lies near {median:g}, over {MAX_RELATIVE_ORIGIN:g} times its spread from 0, where "
                f"rounding hides how {label} depends on the parameters. Subtract a typical value from it."
            )
        eta = [
            np.broadcast_to(each, (1, len(self.t)))[0]
            for each in self.compute_eta(self.predictor.parameters.initial_psi[None])
        ]
        if (invalid_indices := np.flatnonzero(~np.isfinite(eta).all(0))).size:
            raise ValueError(
                f"At start, {label} must give a valid {self.predictor.family.name} distribution for every value; it "
                f"doesn't at positions {format_items(invalid_indices + self.data.order)}. Change start, or correct the "
                "preceding values."
            )

    def build_problem(self, alpha: float, lag_weights: Array | float = 1.0, has_row_scales: bool = False) -> Problem:
        """Return the problem whose initial point comes from trimmed likelihood fits, with rows weighted by their lags.

        If `has_row_scales`, each row is measured in its own fitted scale, so that rows with a small one don't dominate.
        """
        parameters = self.predictor.parameters
        psi = parameters.initial_psi
        matrix = np.diag(np.where(psi == 0, 1, np.abs(psi)))
        frequencies = self.data.frequencies
        weights = frequencies
        for iteration in range(MAX_TRIMMED_FITS):
            if alpha:
                likelihood = self._build_centered_problem(1e-9, psi, matrix).likelihood
                deficits = -np.log(likelihood.compute_row_weights(np.zeros(len(psi)))) / 1e-9
                # A quarter of a discrete sample can be all of its nonzero values.
                min_limit = MAX_INLIER_DEFICIT if iteration > 1 or self.predictor.family.is_discrete else 0
                limit = max(
                    np.quantile(deficits if frequencies is None else deficits[frequencies > 0], 0.75), min_limit
                )
                weights = np.where(deficits <= limit, lag_weights * likelihood.effective_counts, 0.0)
            matrix = self._whiten_basis(psi, matrix, weights)
            trial = self._build_centered_problem(0.0, psi, matrix)
            likelihood = replace(trial.likelihood, frequencies=weights)
            factor = parameters.penalty_weights[:, None] * matrix
            penalty = Polynomial(
                0, parameters.penalty_weights * (parameters.initial_psi - psi) @ factor, factor.T @ factor
            )
            step = maximize_likelihood(likelihood, trial.initial_point, trial, None, True, penalty)[0]
            psi = psi + matrix @ step
            if iteration > (2 if alpha else 0) and np.abs(step).max() < 0.03:
                break
        matrix = self._whiten_basis(psi, matrix, weights)
        errors = np.hypot.reduce(np.abs(matrix), 1) / math.sqrt(len(self.t)) * (parameters.penalty_weights > 0)
        if errors.max() < MAX_LOG_ERROR:
            return self._build_centered_problem(alpha, psi, matrix, has_row_scales)
        return self._build_limited_problem(alpha, psi, matrix, has_row_scales, int(errors.argmax()), errors.max())

    def _build_limited_problem(
        self, alpha: float, psi: Array, matrix: Array, has_row_scales: bool, index: int, error: float
    ) -> Problem:
        """Return the problem in which parameter `index`, whose psi has the standard `error`, can't reach its bound."""
        # After a rotation, it depends on the first element of theta alone, which increases away from the bound.
        is_upper = self.predictor.parameters.transforms[index] == Transform.EXPIT and psi[index] > 0
        rotation, triangle = np.linalg.qr(matrix[index, :, None], "complete")
        matrix = matrix @ rotation * (np.sign(triangle[0, 0]) * (-1 if is_upper else 1))
        matrix[index, 1:] = 0
        problem = self._build_centered_problem(alpha, psi, matrix, has_row_scales)
        lower = problem.lower.copy()
        lower[0] = min(math.log(MIN_BOUND_DISTANCE * error), 0) / abs(matrix[index, 0])
        return replace(problem, lower=lower)

    def _whiten_basis(self, psi: Array, matrix: Array, weights: Array | None) -> Array:
        """Return a basis in which an average row's information at `psi` is the identity."""
        likelihood = replace(self._build_centered_problem(0.0, psi, matrix).likelihood, frequencies=weights)
        information = compute_expectations(likelihood, np.zeros(len(psi))).sensitivity / len(self.t)
        norms = np.sqrt(information.diagonal())
        norms = np.where((norms > 1e-9) & np.isfinite(norms), norms, 1)
        if self.predictor.parameters.box is not None:  # box constraints must lie along the axes
            return matrix / norms
        values, vectors = np.linalg.eigh(np.nan_to_num(information / norms / norms[:, None], posinf=0, neginf=0))
        return matrix / norms @ (vectors / np.sqrt(np.where(values > 1e-13, values, 1)))

    def _build_centered_problem(self, alpha: float, psi: Array, matrix: Array, has_row_scales: bool = False) -> Problem:
        """Return the problem whose theta is 0 at `psi`, with the basis `matrix`."""
        family = (
            self.predictor.family if self.data.trials is None else self.predictor.family.for_trials(self.data.trials)
        )
        eta = self.compute_eta(psi[None])
        varies = [np.shape(each)[-1:] == (len(self.t),) for each in eta]
        predictor = UserKernelPredictor(self.predictor, self.data, self.is_guarded, varies, psi, matrix)
        log_unit = 0.0
        if family.is_equivariant:
            log_scale = np.ravel(eta[1]) if has_row_scales and varies[1] else np.median(eta[1])
            baseline = np.ravel(eta[0]) if varies[0] else float(np.ravel(eta[0])[0])
            varies[0] |= np.ndim(log_scale) > 0
            predictor = replace(predictor, baseline=baseline, unit=np.exp(log_scale))
            log_unit = float(np.mean(log_scale))
        elif family.is_logarithmic:
            log_unit = float(np.median(self.t))
            predictor = replace(predictor, baseline=log_unit)
            if has_row_scales:
                family = family.apply_safeguards(alpha, [float(np.median(each)) for each in eta], {})
        t = predictor.standardize_values(self.t, MAX_STANDARDIZED_VALUE)
        lower, upper = np.full((2, len(psi)), [[-np.inf], [np.inf]])
        if self.predictor.parameters.box is not None:
            lower, upper = (self.predictor.parameters.box - psi) / matrix.diagonal()
            margin = BOUND_MARGIN * np.minimum(upper - lower, 1)
            lower = np.minimum(lower + margin, 0)
            upper = np.maximum(upper - margin, 0)
        return Problem(
            Likelihood(family, alpha, predictor, t, self.data.trials, self.data.frequencies),
            self.predictor.parameters.build_coordinates(psi, matrix),
            np.zeros(len(psi)),
            lower,
            upper,
            log_unit=log_unit,
            constrained_indices=() if self.predictor.parameters.box is None else tuple(range(len(psi))),
        )


@dataclass(frozen=True)
class UserKernelPredictor(UserModel):
    """The linear predictors of a `UserModel` at psi = shift + matrix @ theta, in the kernels' units."""

    varies: Sequence[bool]
    shift: Array
    matrix: Array
    baseline: Array | float = 0.0
    unit: Array | float | None = None

    def standardize_values(self, values: Array, limit: float) -> Array:
        """Return responses or locations less `baseline` and, if there is a `unit`, in it and clipped at `limit`."""
        values = values - self.baseline
        return values if self.unit is None else (values / self.unit).clip(-limit, limit)

    def _compute_standardized_eta(self, theta: Array) -> LinearPredictors:
        eta = list(self.compute_eta(theta @ self.matrix.T + self.shift))
        eta[0] = self.standardize_values(eta[0], MAX_STANDARDIZED_MEAN)
        if self.unit is not None:
            eta[1] = eta[1] - np.log(self.unit)
        return eta

    def compile(self) -> Any:
        return CallbackPredictor(
            self._compute_standardized_eta, len(self.shift), self.varies, self.data.row_count, batching=BATCHING
        )


def build_user_target(posterior_spec: PosteriorSpec, surrogate_draw_count: int) -> Target:
    """Return the default target, except that if uncalibrated, parameters without a prior get a unit-information one.

    A user's likelihood often flattens as a parameter nears its bound, and leaves others undetermined there, as a speed
    of 0 does a level. A wider prior would put most of the posterior on that plateau.
    """
    if posterior_spec.calibrate:
        return build_default_target(posterior_spec, surrogate_draw_count)
    state = posterior_spec.state
    coordinates = state.problem.coordinates
    psi = coordinates.to_psi(state.point)
    errors = np.hypot.reduce(coordinates.matrix @ state.sandwich.basis_matrix, 1) / np.sqrt(
        state.expectations.learning_rate
    )
    max_sds = np.where(np.equal(coordinates.transforms, Transform.IDENTITY), np.inf, np.clip(2 * errors, 1, 3))
    sds = np.minimum(errors * np.sqrt(state.sandwich.unit_count), max_sds)
    prior = posterior_spec.prior
    defaults = {
        j: Marginal.normal(psi[j], sds[j], -np.inf, np.inf) for j in range(len(psi)) if j not in prior.specified_indices
    }
    return build_uncalibrated_target(state, replace(prior, marginals=defaults | dict(prior.marginals)))
