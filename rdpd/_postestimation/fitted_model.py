"""A model's specification, data and fitted state: the input of all post-estimation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rdpd._core.spec import ModelSpec
from rdpd._estimation.dispersion import compute_pearson_dispersion, compute_residuals
from rdpd._estimation.optimization import FitState
from rdpd._families.base import LinearPredictors
from rdpd._families.coordinates import Coordinates
from rdpd._postestimation.contamination import compute_contamination_correction
from rdpd._postestimation.mode import find_posterior_mode
from rdpd._postestimation.recalibration import ScoreMap, fit_score_map
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.exceptions import RdpdWarning

PREDICTION_DRAW_COUNT = 1000  # puts a prediction's Monte Carlo error at 3% of its posterior sd
MAX_EXACT_ATOMS = 10_000  # of a discrete prior; with more, predictions use the draws


@dataclass(frozen=True, eq=False)
class FittedModel:
    """Its computations expect the caller to have entered `execution_context`."""

    spec: ModelSpec
    data: Any  # a `Dataset`
    state: FitState
    samples: Any = None  # `PosteriorSamples`; None for a point estimate
    warnings: tuple[RdpdWarning, ...] = ()  # which the public caller emits

    @property
    def coordinates(self) -> Coordinates:
        return self.state.problem.coordinates

    @property
    def names(self) -> list[str]:
        return list(self.coordinates.names)

    @property
    def alpha(self) -> float:
        return self.state.alpha

    @property
    def responses(self) -> Array:
        """The response of each row of the likelihood, which omits the leading values of a series."""
        return self.data.y[-self.data.row_count :]

    def read_rows(self, arguments: Mapping[str, Any]) -> Any:
        """Return the rows that a user's `arguments` describe; the fitted rows if all of those are None."""
        given = {name: value for name, value in arguments.items() if value is not None}
        return self.spec.predictor.read_rows(self.data, self.state, given)

    def compute_linear_predictors(self, psi: Array, rows: Any) -> LinearPredictors:
        return self.spec.predictor.compute_linear_predictors(psi, rows, self.coordinates)

    @cached_property
    def central_theta(self) -> Array:
        """The theta at which rows are judged: the estimate, unless a posterior is not centered on it."""
        posterior_spec = self.samples and self.samples.posterior_spec
        if not posterior_spec or (posterior_spec.calibrate and not posterior_spec.prior.specified_indices):
            return self.state.point
        return np.median(self.samples.theta, axis=0)

    @property
    def prediction_psi(self) -> Array:
        """The values of psi over which a mean prediction is averaged, shaped (values, parameters)."""
        if not self.samples:
            return self.coordinates.to_psi(self.state.point[None])
        if self.spec.is_mean_linear:
            return self.coordinates.to_psi(self.samples.theta.mean(0, keepdims=True))
        return self.select_psi(PREDICTION_DRAW_COUNT)

    def select_psi(self, max_count: int) -> Array:
        """Return psi at up to `max_count` evenly spread draws."""
        theta = self.samples.theta
        return self.coordinates.to_psi(theta[select_stratified_indices(len(theta), max_count)])

    def select_weighted_psi(self, max_count: int | None) -> tuple[Array, Array]:
        """Return values of psi and their masses: a discrete posterior's own atoms, or up to `max_count` draws."""
        enumeration = self.samples.enumeration
        if enumeration and enumeration.is_complete:
            masses = np.exp(enumeration.log_posterior)
            has_mass = masses > 1e-16
            if has_mass.sum() <= max(len(self.samples.theta), MAX_EXACT_ATOMS):
                return enumeration.psi[has_mass], masses[has_mass]
        psi = self.select_psi(max_count or len(self.samples.theta))
        return psi, np.full(len(psi), 1 / len(psi))

    @cached_property
    def psi_covariance_factor(self) -> Array:
        """A square root of the estimate's covariance in psi. Unlike the covariance, it can't overflow."""
        values, vectors = np.linalg.eigh(self.state.sandwich.compute_covariance(5))
        return self.coordinates.matrix @ self.state.sandwich.basis_matrix @ (vectors * np.sqrt(values.clip(0)))

    @property
    def covariance_factor(self) -> Array:
        """A square root of the estimate's covariance in the user's parameters."""
        jacobian = self.coordinates.compute_jacobian(self.coordinates.to_psi(self.state.point))
        return jacobian @ self.psi_covariance_factor

    @cached_property
    def map_estimate(self) -> tuple[Array, Array]:
        """The joint posterior mode, as the user's parameters and as psi."""
        return find_posterior_mode(self.samples)

    @property
    def dispersion(self) -> float | None:
        if not self.state.problem.has_free_mean:
            return None
        return compute_pearson_dispersion(compute_residuals(self.state.problem.likelihood, self.state.point))

    @cached_property
    def score_map(self) -> ScoreMap | None:
        """The recalibration of predictive distributions by the inliers' residuals, if the rows were screened."""
        rule = self.state.screening_rule
        return fit_score_map(self.state.problem.likelihood, rule, self.state.point) if rule else None

    @cached_property
    def contamination_correction(self) -> Array:
        """The shift of psi that removes the outliers' effect on an unscreened, calibrated posterior; otherwise 0."""
        if not self.samples.options.calibrate or self.samples.enumeration or self.state.screening_rule:
            return np.zeros(len(self.state.point))
        return self.coordinates.matrix @ self.compute_shrinkage_matrix(1) @ compute_contamination_correction(self.state)

    def correct_psi(self, psi: Array) -> Array:
        """Return `psi` plus the `contamination_correction`, as far as the bounds allow."""
        lower, upper = self.coordinates.to_psi_bounds(self.state.problem.lower, self.state.problem.upper)
        return np.clip(psi + self.contamination_correction, np.minimum(lower, psi), np.maximum(upper, psi))

    def compute_shrinkage_matrix(self, power: float) -> Array:
        """Return a power of the matrix by which the result follows a shift of the estimate; a prior shrinks it."""
        samples = self.samples
        if not samples or not samples.posterior_spec.prior.specified_indices or len(samples.theta) < 2:
            return np.eye(len(self.state.point))
        factor = self.state.sandwich.compute_error_factor()
        inverse = np.linalg.inv(factor)
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(inverse @ samples.theta.T)))
        return factor @ (vectors * values.clip(0, 1) ** power) @ vectors.T @ inverse
