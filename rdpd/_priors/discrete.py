"""Priors with finite or countable support."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rdpd._families.base import TRANSFORMS
from rdpd._families.coordinates import Coordinates
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items

NEGLIGIBLE_MASS = 1e-14


class Atoms(NamedTuple):
    """The joint values of the parameters at `indices`, and their prior masses, which may sum to less than 1."""

    indices: Sequence[int]
    values: Array  # shape (atoms, len(indices))
    log_masses: Array
    omitted_mass: float = 0.0  # of the unlisted values of an infinite support


class Countable(NamedTuple):
    """A frozen discrete scipy.stats distribution for one parameter, whose support may be too large to list."""

    indices: Sequence[int]
    distribution: Any

    def list_atoms(self, coordinates: Coordinates, estimates: Array, radii: Array, max_atom_count: int) -> Atoms:
        """Return the atoms in two windows, centered on the prior median and on the estimate.

        `estimates` and `radii` have one element per parameter of the model. The half width starts at the radius, and
        doubles until the windows cover the prior or would exceed `max_atom_count`.
        """
        (index,) = self.indices
        median = float(self.distribution.median())
        nearest_atom = median + np.rint(np.clip(estimates[index], *self.distribution.support()) - median)
        half_width = int(min(max(16, radii[index]), max_atom_count // 4))
        while True:
            offsets = np.arange(-half_width, half_width + 1.0)
            values = np.union1d(median + offsets, nearest_atom + offsets)
            log_masses = self.distribution.logpmf(values)
            omitted_mass = max(1 - np.exp(log_masses).sum(), 0)
            # Rounding error in the sum limits the precision of `omitted_mass`, so the outermost masses are also tested.
            is_covered = (
                omitted_mass < 1e-9
                and self.distribution.pmf(median + offsets[[0, -1]]).max() * half_width < NEGLIGIBLE_MASS
            )
            if is_covered or 8 * half_width > max_atom_count:
                break
            half_width *= 2
        lower, upper = TRANSFORMS[coordinates.transforms[index]][2]
        is_valid = (log_masses > -np.inf) & (values > lower) & (values < upper)
        if not is_valid.any():
            raise ValueError(
                f"The prior for {coordinates.names[index]!r} has no mass in the parameter's domain ({lower}, {upper})."
            )
        return Atoms(self.indices, values[is_valid, None], log_masses[is_valid], 0.0 if is_covered else omitted_mass)


def is_discrete(prior: Any) -> bool:
    """Return whether `prior` is a mapping from values to masses, or a discrete scipy.stats distribution."""
    return isinstance(prior, Mapping) or (hasattr(prior, "logpmf") and hasattr(prior, "ppf"))


def read_discrete_prior(prior: Any, indices: Sequence[int], coordinates: Coordinates) -> Atoms | Countable:
    """Validate and convert the user's discrete `prior` for the parameters at `indices`."""
    names = format_items([coordinates.names[j] for j in indices])
    unfrozen = getattr(prior, "dist", prior)
    if hasattr(unfrozen, "xk"):  # rv_discrete(values=...), which may be shifted by loc
        prior = dict(zip((unfrozen.xk + (prior.support()[0] - unfrozen.xk[0])).tolist(), unfrozen.pk.tolist()))
    if not isinstance(prior, Mapping):
        if len(indices) > 1 or not hasattr(prior, "dist") or np.isnan(prior.support()).any() or np.ndim(prior.median()):
            raise TypeError(
                f"The prior for {names} must be a {{value: mass}} dict or, for one parameter, a frozen scipy.stats "
                f"distribution with valid, scalar arguments; got {prior!r}."
            )
        return Countable(indices, prior)
    keys = [key if isinstance(key, tuple) else (key,) for key in prior]
    is_numeric = all(isinstance(x, numbers.Real) for group in (*keys, prior.values()) for x in group)
    if not is_numeric or {len(key) for key in keys} != {len(indices)}:
        key_type = "numbers" if len(indices) == 1 else f"tuples of {len(indices)} numbers"
        raise TypeError(
            f"The discrete prior for {names} must map {key_type} to masses; got {format_items(list(prior.items()))}."
        )
    values = np.array(keys, np.float64)
    masses = np.array(list(prior.values()), np.float64)
    if not ((masses >= 0).all() and 0 < masses.sum() <= 1 + 1e-6):
        raise ValueError(
            f"The prior masses for {names} must be nonnegative, with a sum in (0, 1]; got {format_items(masses)}, "
            f"which sum to {masses.sum():g}. Divide them by their sum."
        )
    for j, column in zip(indices, values.T):
        lower, upper = TRANSFORMS[coordinates.transforms[j]][2]
        is_valid = (column > lower) & (column < upper)
        if not is_valid.all():
            raise ValueError(
                f"The values of the prior for {coordinates.names[j]!r} must be strictly between {lower} and {upper}; "
                f"got {format_items(column[~is_valid])}. Remove these values, or move them into that interval."
            )
    return Atoms(indices, values[masses > 0], np.log(masses[masses > 0]))
