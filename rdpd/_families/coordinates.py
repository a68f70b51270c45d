"""Conversions between the three parameterizations of a model.

Kernels and optimizers use theta, which is whitened and independent of the data's units. psi = shift + matrix @ theta is
in the user's units but unconstrained, such as a slope or a log scale. The user's parameters are transforms of psi.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdpd._families.base import TRANSFORMS
from rdpd._kernels.densities import apply_affine
from rdpd._kernels.marginals import Transform
from rdpd._utils.arrays import Array

# The derivative of each transform, as a function of the transformed value.
TRANSFORM_DERIVATIVES: dict[Transform, Callable[[Array], Any]] = {
    Transform.IDENTITY: lambda value: 1,
    Transform.EXP: lambda value: value,
    Transform.EXPIT: lambda value: value * (1 - value),
    Transform.RECIPROCAL: lambda value: -value * value,
}


@dataclass(frozen=True)
class Coordinates:
    """The maps from theta to psi and to the user's parameters. Parameters lie along the last axis of each array."""

    names: Sequence[str]
    shift: Array
    matrix: Array
    transforms: Sequence[Transform]
    coefficient_indices: Sequence[int] = ()  # the parameters that the prior key "coef" covers
    jeffreys: Sequence[tuple[float, float] | None] = ()  # `Parameter.jeffreys` of each parameter
    # For constraints that couple parameters: a map along the last axis, applied after `transforms`.
    joint_transform: Callable[[Array], Array] | None = None

    @property
    def min_psi(self) -> Array:
        """The lower endpoint of each transform's domain."""
        return np.array([0 if transform == Transform.RECIPROCAL else -np.inf for transform in self.transforms], float)

    def to_psi(self, theta: Array) -> Array:
        """Return psi for `theta`."""
        return apply_affine(theta, self.shift, self.matrix)

    def from_psi(self, psi: Array) -> Array:
        """Return the user's parameters for `psi`."""
        return self._transform_in_place(psi.copy())

    def to_user(self, theta: Array) -> Array:
        """Return the user's parameters for `theta`."""
        return self._transform_in_place(self.to_psi(theta))

    def _transform_in_place(self, values: Array) -> Array:
        for j, transform in enumerate(self.transforms):
            if transform != Transform.IDENTITY:
                # An infinite value would make quantiles NaN.
                values[..., j] = np.minimum(TRANSFORMS[transform][0](values[..., j]), 1e307)
        return self.joint_transform(values) if self.joint_transform else values

    def compute_jacobian(self, psi: Array) -> Array:
        """Return the derivatives of the user's parameters with respect to `psi`, along the last two axes."""
        if self.joint_transform:
            # Steps for a reciprocal are relative, so that the central difference doesn't cross its pole.
            min_scales = [1e-9 if transform == Transform.RECIPROCAL else 1 for transform in self.transforms]
            steps = 1e-6 * np.maximum(np.abs(psi), min_scales)[..., None] * np.eye(len(self.names))
            differences = self.from_psi(psi[..., None, :] + steps) - self.from_psi(psi[..., None, :] - steps)
            return (differences / (2 * steps.sum(-1, keepdims=True))).mT
        derivatives = self.from_psi(psi)
        for j, transform in enumerate(self.transforms):
            derivatives[..., j] = TRANSFORM_DERIVATIVES[transform](derivatives[..., j])
        return derivatives[..., None] * np.eye(len(self.names))

    def to_psi_bounds(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Convert bounds on theta to bounds on those elements of psi that depend on a single element of theta."""
        bounds = np.full((2, len(lower)), [[-np.inf], [np.inf]])
        for j in np.flatnonzero(np.isfinite(lower) | np.isfinite(upper)).tolist():
            for i in self.matrix[:, j].nonzero()[0].tolist():
                if np.count_nonzero(self.matrix[i]) == 1:
                    bounds[:, i] = sorted(self.shift[i] + self.matrix[i, j] * bound for bound in (lower[j], upper[j]))
        return bounds[0], bounds[1]
