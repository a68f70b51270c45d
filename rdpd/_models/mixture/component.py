"""The density that is mixed over its location."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rdpd._core.data import read_fixed
from rdpd._families.base import Family
from rdpd._families.location_scale import Normal
from rdpd._families.registry import find_family
from rdpd._kernels.simd import mixture as kernels
from rdpd._models.mixture.lookup import build_log_density_table, is_table_complete
from rdpd._utils.arrays import Array

MAX_ATOMS = 1000
MAX_DISTANCE = 1e12  # from the median of y, in scales; beyond it an atom's rounding error exceeds 1e-4 of a scale
NORMAL_QUARTILES = np.array([-0.6744897501960817, 0, 0.6744897501960817])

type Bounds = tuple[float, float]


@dataclass(frozen=True)
class Component:
    """A location-scale family whose shape parameters are known."""

    family: Family
    shapes: tuple[float, ...]  # as linear predictors

    def build_kernel(self) -> Any:
        """Return the compiled component, which reads a lookup table if the family is not compiled."""
        table = None if self.family.is_compiled else self._table
        return kernels.Component(self.family.build_kernel(0.0), self.shapes, table)

    @cached_property
    def _table(self) -> Array:
        callback_kernel = kernels.Component(self.family.build_kernel(0.0), self.shapes)
        return build_log_density_table(lambda z: callback_kernel.compute_log_density_table(z, np.zeros(1), 1.0)[0])

    @property
    def is_fast(self) -> bool:
        """Whether evaluating the density seldom calls Python."""
        return self.family.is_compiled or is_table_complete(self._table)

    @cached_property
    def standard(self) -> Any:
        """The frozen scipy.stats distribution with location 0 and scale 1."""
        return self.family.build_distribution([0.0, 0.0, *self.shapes])

    @cached_property
    def _quartiles(self) -> Array:
        # Importing scipy.stats takes longer than most fits.
        return NORMAL_QUARTILES if isinstance(self.family, Normal) else self.standard.ppf([0.25, 0.5, 0.75])

    @property
    def width(self) -> float:
        """The interquartile range, scaled so that it is the sd of a normal."""
        return float((self._quartiles[2] - self._quartiles[0]) / (2 * NORMAL_QUARTILES[2]))

    def compute_locations(self, y: Array, scale: float, bounds: Bounds) -> Array:
        """Return the location within `bounds` at which the component's median is nearest to each value of `y`."""
        return (y - self._quartiles[1] * scale).clip(*bounds)

    def initialize_atoms(
        self, y: Array, scale: float, bounds: Bounds, spacing: float, phase: float = 0.0
    ) -> tuple[Array, Array]:
        """Return atoms about `spacing` sds apart, with one near every value of `y`, and each value's atom index."""
        locations = self.compute_locations(y, scale, bounds)
        first_indices, labels = assign_bins(locations, spacing * self.width * scale, phase)
        if len(first_indices) > MAX_ATOMS:
            raise build_atom_limit_error(scale)
        origins = locations[first_indices]
        return origins + np.bincount(labels, locations - origins[labels]) / np.bincount(labels), labels


def assign_bins(y: Array, width: float, phase: float = 0.0) -> tuple[Array, Array]:
    """Return the index of each nonempty bin's first value, and each value's bin. `phase` shifts the edges, in bins."""
    return np.unique(np.floor((y - np.median(y)) / width + phase), return_index=True, return_inverse=True)[1:]


def build_atom_limit_error(scale: float) -> ValueError:
    return ValueError(
        f"A mixture is limited to {MAX_ATOMS:,} components, and these values need more at scale={scale:g}. Check the "
        "units of scale, or use a larger scale, bounds, or a family with heavier tails."
    )


def check_extreme_values(y: Array, scale: float | None, argument: str) -> None:
    """Raise ValueError if a value of `y` is too far from the median for its atom to be represented."""
    distances = np.abs(y - np.median(y))
    typical_distance = np.median(distances[distances > 0]) if distances.any() else 1.0
    if distances.max() / MAX_DISTANCE > max(scale or 0, typical_distance):
        raise ValueError(
            f"{argument} holds {y[distances.argmax()]:g}, over {MAX_DISTANCE:g} times as far from the median as is "
            "typical. A mixture assigns a component to every value, so correct or remove it."
        )


def read_component(family: Any, fixed: Mapping[str, float] | None) -> tuple[Component, float | None]:
    """Return the component, and its scale if `fixed` specifies one."""
    family = find_family(family)
    if not family.is_equivariant or family.is_logarithmic:
        raise ValueError(
            f"A mixture's family must have a location on the whole line, as norm, t and laplace do; got {family.name}."
        )
    eta = read_fixed(family, fixed, [parameter for parameter in family.parameters if parameter.predictor_index])
    if missing_shapes := [p.name for p in family.parameters if p.predictor_index > 1 and p.predictor_index not in eta]:
        raise ValueError(
            f"A mixture of {family.name} densities needs their shape. Give fixed={{{missing_shapes[0]!r}: value}}."
        )
    component = Component(family, tuple(eta[index] for index in range(2, len(family.parameters))))
    return component, float(fixed["scale"]) if fixed and 1 in eta else None


def read_bounds(bounds: Any, argument: str = "bounds") -> Bounds:
    """Return `bounds` as two floats. None, for the pair or for either end, means no limit."""
    try:
        lower, upper = (None, None) if bounds is None else bounds
        pair = -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)
    except TypeError, ValueError:
        raise TypeError(f"{argument} must be a pair of numbers, such as (-1, 1); got {bounds!r}.") from None
    if not pair[0] < pair[1]:
        raise ValueError(f"{argument} must be (lower, upper) with lower < upper; got {bounds!r}.")
    return pair
