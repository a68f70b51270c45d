"""The `Problem` of a robust mean and covariance, and its predictor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdpd._core.data import RowData, Rows
from rdpd._core.likelihood import Likelihood, LinearKernelPredictor, PredictorBlock
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._core.terms import TermPredictor
from rdpd._estimation.scatter import fit_robust_scatter
from rdpd._families.base import LinearPredictors
from rdpd._families.coordinates import Coordinates
from rdpd._families.multivariate import MultivariateNormal
from rdpd._kernels.marginals import Transform
from rdpd._utils.arrays import Array


@dataclass(frozen=True)
class MeanAndCovariance:
    """Maps the linear predictors of t to the mean and covariance of y = center + factor @ t."""

    family: MultivariateNormal
    center: Array
    factor: Array

    def __call__(self, eta: Array) -> Array:
        mean, whitening = self.family.unpack(eta)
        factor = self.factor @ np.linalg.inv(whitening)
        covariance = (factor @ factor.swapaxes(-1, -2))[(..., *_get_covariance_indices(self.family.size))]
        return np.concatenate([self.center + mean @ self.factor.T, covariance], -1)


class MultivariatePredictor(TermPredictor):
    """Here psi describes the whitened data, so the linear predictors of y depend on the fit's coordinates."""

    def compute_linear_predictors(self, psi: Array, rows: Rows, coordinates: Coordinates) -> LinearPredictors:
        transform: Any = coordinates.joint_transform
        mean, whitening = transform.family.unpack(psi)
        whitening = whitening @ np.linalg.inv(transform.factor)
        off_diagonal = whitening[(..., *np.tril_indices(transform.family.size, -1))]
        log_scales = -np.log(whitening.diagonal(0, 1, 2))
        return list(np.hstack([transform.center + mean @ transform.factor.T, log_scales, off_diagonal]).T[:, :, None])


def check_whitened_range(t: Array) -> None:
    """Raise ValueError if the whitened values `t` are too extreme for alpha = 0."""
    if np.abs(t).max() > 1e7:
        raise ValueError(
            "y has values over 1e7 times its spread, too far out for alpha=0. Remove them, or use alpha > 0."
        )


def _get_covariance_indices(variable_count: int) -> tuple[Array, Array]:
    """Return the row and column indices of the variances, and then of the covariances row by row."""
    row_indices, column_indices = np.tril_indices(variable_count, -1)
    return np.r_[np.arange(variable_count), row_indices], np.r_[np.arange(variable_count), column_indices]


def build_multivariate_problem(spec: ModelSpec, data: RowData, alpha: float, safeguards: bool) -> Problem:
    family: Any = spec.family
    scatter = fit_robust_scatter(data.y if data.frequencies is None else data.y[data.frequencies > 0])
    if scatter is None:
        raise ValueError(
            "The covariance of y is singular: there are too few rows, or half of them are tied or lie on one plane. "
            "Drop the constant or dependent columns."
        )
    transform = MeanAndCovariance(family, scatter.center, np.linalg.inv(scatter.whitening).T)
    if not np.abs(transform.factor).max() < 1e140:
        raise ValueError("The spread of y is over 1e140, so its covariance would overflow. Rescale it.")
    t = ((data.y - scatter.center) @ scatter.whitening).clip(-1e50, 1e50)
    if not alpha:
        check_whitened_range(t)
        mean = np.average(t, 0, data.frequencies)
        factor = np.linalg.cholesky(np.atleast_2d(np.cov(t.T, aweights=data.frequencies, bias=True)))
        transform = MeanAndCovariance(family, scatter.center + transform.factor @ mean, transform.factor @ factor)
        t = (t - mean) @ np.linalg.inv(factor).T
    labels = list(spec.outcomes or ())
    names = [f"mean[{label}]" for label in labels]
    names += [f"cov[{labels[j]},{labels[i]}]" for i, j in zip(*_get_covariance_indices(family.size))]
    dimension = len(names)
    lower = np.full(dimension, -np.inf)
    lower[family.size : 2 * family.size] = -math.log(4)
    predictor = LinearKernelPredictor(dimension, [PredictorBlock([k]) for k in range(dimension)])
    transforms = [Transform.IDENTITY] * dimension
    return Problem(
        Likelihood(family, alpha, predictor, t, None, data.frequencies, has_sampling_weights=data.has_sampling_weights),
        Coordinates(names, np.zeros(dimension), np.eye(dimension), transforms, joint_transform=transform),
        np.zeros(dimension),
        lower,
        np.full(dimension, np.inf),
        log_unit=float(np.log(transform.factor.diagonal()).sum()),
        groups=data.groups,
        screening_alpha=alpha if safeguards else 0.0,
    )
