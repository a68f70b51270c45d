"""Families of angles, in radians."""

from collections.abc import Sequence

import numpy as np

from rdpd._families.base import Family, LinearPredictors, Parameter
from rdpd._families.location_scale import LOC
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd import circular as kernels
from rdpd._utils.arrays import Array, select_stratified_indices


def _wrap_angle(angle: Array) -> Array:
    """Return the equivalent of `angle` in [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


class VonMises(Family):
    name = "vonmises"
    aliases = ("von_mises",)
    kernel_class = kernels.VonMises
    parameters = (Parameter("kappa", 1, Transform.EXP, -2, bounds=(-np.inf, 2.5)), LOC)
    dispersion_indices = (1,)
    mean_is_location = True
    is_circular = True
    unbounded_cause = "The angles are close to uniform"

    def build_kernel_columns(self, t: Array, trials: Array | None) -> Sequence[Array]:
        return np.cos(t), np.sin(t)

    def linearize(self, t: Array, trials: Array | None) -> Array:
        """Return the angles `t`, unwrapped about their circular median."""
        subsample = t[select_stratified_indices(len(t), 128)]
        median = subsample[np.abs(_wrap_angle(subsample - subsample[:, None])).sum(1).argmin()]
        # Optimization steps from a larger value would be lost to rounding.
        median = median if abs(median) < 1e6 else np.angle(np.exp(1j * median))
        return median + _wrap_angle(t - median)

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        return eta[0]

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        return super().compute_tail_probability(_wrap_angle(t - eta[0]), [0, eta[1]], None)

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, float]:
        half_width = np.minimum(np.pi, 10 * np.exp(eta[1]))
        return eta[0, :, None] + half_width[:, None] * np.arange(-31.5, 32) / 32, 0.0
