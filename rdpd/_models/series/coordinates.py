"""Coordinates whose joint transform is analytic."""

import numpy as np

from rdpd._families.coordinates import Coordinates
from rdpd._utils.arrays import Array


class AnalyticCoordinates(Coordinates):
    """Coordinates that differentiate their joint transform by a complex step, which has no rounding error.

    The error of a finite difference would dominate the curvature of a prior, which includes the log Jacobian.
    """

    def compute_jacobian(self, psi: Array) -> Array:
        assert self.joint_transform
        elementwise = Coordinates(self.names, self.shift, self.matrix, self.transforms)
        perturbed = elementwise.from_psi(psi)[..., None, :] + 1e-30j * np.eye(len(self.names))
        return 1e30 * self.joint_transform(perturbed).imag.swapaxes(-1, -2) @ elementwise.compute_jacobian(psi)
