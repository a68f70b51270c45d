"""A cubic expansion of the log likelihood about the estimate: when to build one, and which approximations it allows."""

import math
from typing import NamedTuple

import numpy as np

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor, take_padded
from rdpd._kernels.densities import Affine
from rdpd._kernels.interfaces import Density
from rdpd._kernels.simd.cubic import Cubic
from rdpd._kernels.simd.design import compute_squared_row_norms
from rdpd._utils.arrays import Array, select_stratified_indices

MAX_DIMENSION = 200  # the third derivatives take 8 * dimension**3 bytes
WEAK_VARIANCE_RATIO = 6.0  # a row defines a weak direction if its fitted value has this many times the median variance
MAX_WEAK_DIRECTION_COUNT = 3  # with more, the error is also detectable at randomly selected draws


class ExpansionPlan(NamedTuple):
    """The approximations to use for the third derivatives."""

    slopes: range  # indices of the parameters among which the third derivatives are set to 0
    row_indices: Array | None  # a subsample that estimates the other third derivatives, or None for all rows

    @property
    def is_complete(self) -> bool:
        """Whether the third derivatives are exact."""
        return not self.slopes and self.row_indices is None

    def compute_third_derivatives(self, likelihood: Likelihood, density_weights: Array, point: Array) -> Array:
        """Return the third derivatives at `point`, estimated from the rows at `row_indices`."""
        assert self.row_indices is not None
        objective = likelihood.take(self.row_indices).build_objective(take_padded(density_weights, self.row_indices))
        return objective.compute_expansion(point, not self.slopes)[3] * (likelihood.row_count / len(self.row_indices))

    def build_density(self, gradient: Array, precision: Array, third_derivatives: Array, to_theta: Array) -> Density:
        """Return the cubic in x, where a displacement of theta is to_theta @ x.

        `gradient` and `precision` are with respect to x, and `third_derivatives` with respect to theta.
        """
        dimension = len(gradient)
        if not self.slopes:
            for _ in range(3):
                third_derivatives = (third_derivatives.reshape(dimension, -1).T @ to_theta).reshape((dimension,) * 3)
            return Cubic(gradient, precision, third_derivatives)
        # A change of basis would fill in the zeros, so the cubic is evaluated in theta, with the slopes last.
        order = np.array([*(j for j in range(dimension) if j not in self.slopes), *self.slopes])
        nonzero_slices = third_derivatives[order[: -len(self.slopes)]].take(order, 1).take(order, 2)
        inverse = np.linalg.inv(to_theta[order])
        cubic = Cubic(gradient @ inverse, inverse.T @ precision @ inverse, nonzero_slices)
        return Affine(cubic, np.zeros(dimension), to_theta[order])


def plan_expansion(
    likelihood: Likelihood, dimension: int, draw_count: int, allow_approximation: bool
) -> ExpansionPlan | None:
    """Return a plan if a cubic could be accurate enough for `draw_count` draws and would save time, or else None."""
    family = likelihood.family
    row_count = likelihood.row_count
    tolerance = (draw_count + 1) ** -0.5
    if (
        not isinstance(likelihood.predictor, LinearKernelPredictor)
        or dimension >= min(tolerance * row_count, MAX_DIMENSION)  # the error is of order dimension / row_count
        or not family.is_compiled
        or family.is_nonsmooth
        or family.has_parameter_dependent_support
    ):
        return None
    # If the error distribution does not depend on X, the third derivatives among the slopes are mostly noise.
    indices = likelihood.predictor.blocks[0].parameter_indices
    is_negligible = family.is_equivariant and len(indices) > 8 and 0.6 * len(indices) ** 1.5 / row_count < tolerance
    slopes = range(indices[1], indices[-1] + 1) if allow_approximation and is_negligible else range(0)
    term_count = dimension**3 - len(slopes) ** 3  # six times the number of multiplications per row
    if term_count / 6 + 500 > 0.2 * draw_count * (dimension + 10):
        return None
    # With m of n rows the error is about sqrt(term_count / (n m)); this m limits it to a fifth of the tolerance.
    subsample_row_count = int(25 * draw_count * term_count / row_count) + 2000
    use_subsample = allow_approximation and subsample_row_count < row_count / 4
    return ExpansionPlan(slopes, select_stratified_indices(row_count, subsample_row_count) if use_subsample else None)


def find_weak_directions(
    likelihood: Likelihood, density_weights: Array, to_theta: Array, draw_count: int
) -> list[Array]:
    """Return unit vectors in x that only a few rows determine, such as the coefficient of a rare factor level.

    The error of a cubic expansion is largest along these directions.
    """
    assert isinstance(likelihood.predictor, LinearKernelPredictor)
    directions: list[Array] = []
    for predictor_index, block in enumerate(likelihood.predictor.blocks):
        if block.design is None or block.design.shape[1] != len(density_weights):
            continue
        factor = to_theta[list(block.parameter_indices)]
        if predictor_index == 0 and likelihood.family.is_equivariant:  # whitening has made the information isotropic
            if likelihood.predictor.squared_row_norms.max() < WEAK_VARIANCE_RATIO * len(factor):
                continue
            variances = likelihood.predictor.squared_row_norms * (np.sum(factor**2) / len(factor))
        else:
            variances = compute_squared_row_norms(factor.T @ block.design)
        subsample = np.sort(variances[: likelihood.row_count : likelihood.row_count // 64 + 1])
        threshold = max(0.1 / math.sqrt(draw_count), WEAK_VARIANCE_RATIO * subsample[len(subsample) // 2])
        # Pivoted Gram-Schmidt on the gradients, with respect to x, of the high-variance rows' fitted values.
        gradients = factor.T @ block.design[:, np.flatnonzero((variances > threshold) & (density_weights > 0))]
        for _ in range(MAX_WEAK_DIRECTION_COUNT if gradients.size else 0):
            squared_norms = np.einsum("ij,ij->j", gradients, gradients)
            if squared_norms.max() < threshold:
                break
            directions.append(gradients[:, squared_norms.argmax()] / math.sqrt(squared_norms.max()))
            gradients -= np.outer(directions[-1], directions[-1] @ gradients)
    return directions
