"""The mixing distribution that best fits weighted points: for data, the nonparametric maximum likelihood estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rdpd._models.mixture.component import Bounds, Component, assign_bins
from rdpd._models.mixture.simplex import Criterion, update_masses
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

MAX_ITERATIONS = 200
MAX_UNBINNED_VALUES = 2000  # distinct values


class Solution(NamedTuple):
    atoms: Array
    masses: Array
    gap: float  # the largest directional derivative toward one atom, which bounds the gain of a concave criterion


def compress_points(y: Array, weights: Array, bin_width: float) -> tuple[Array, Array]:
    """Return two weighted points for each bin that match its weight, mean and variance.

    At a `bin_width` of sd / 32, the error in a sum over the points is about 1e-8.
    """
    first_indices, labels = assign_bins(y, bin_width)
    if 2 * len(first_indices) > len(y):
        return y, weights
    offsets = y - y[first_indices][labels]
    totals = np.bincount(labels, weights)
    means = np.bincount(labels, weights * offsets) / totals
    sds = np.sqrt(np.bincount(labels, weights * (offsets - means[labels]) ** 2) / totals)
    return (y[first_indices] + means + [[-1], [1]] * sds).T.ravel(), totals.repeat(2) / 2


def _build_grid(locations: Array, step: float, bounds: Bounds) -> Array:
    """Return candidate atoms near `locations`. An atom can be optimal only where its density at a point is concave."""
    center = np.median(locations)
    cells = np.unique(np.rint((locations - center) / step))
    return np.unique((center + step * np.unique(cells[:, None] + np.arange(-6, 7))).clip(*bounds))


def _find_local_maxima(
    function: Callable[[Array], Array], grid: Array, step: float, bounds: Bounds, refinement_count: int
) -> tuple[Array, Array]:
    """Return the local maximizers of `function` and their values. Each refinement divides the grid's `step` by 3."""
    values = function(grid)
    padded = np.concatenate([[-np.inf], values, [-np.inf]])
    is_maximum = (values > padded[:-2]) & (values >= padded[2:]) & (values > min(values.max(), 0) - 0.5)
    points = grid[is_maximum]
    values = values[is_maximum]
    for refinement in range(refinement_count):
        trials = (points[:, None] + step / 3 ** (refinement + 1) * np.array([-2, -1, 1, 2])).clip(*bounds)
        trial_values = np.column_stack([values, function(trials.ravel()).reshape(trials.shape)])
        points = np.column_stack([points, trials])[np.arange(len(points)), trial_values.argmax(1)]
        values = trial_values.max(1)
    return points, values


def _merge_atoms(atoms: Array, masses: Array, max_distance: float) -> tuple[Array, Array]:
    """Merge neighbors within `max_distance`, since Newton's method converges on an atom with one on each side."""
    masses = masses[np.argsort(atoms)]
    atoms = np.sort(atoms)
    is_first = np.diff(atoms, prepend=-np.inf) > max_distance
    labels = is_first.cumsum() - 1
    totals = np.add.reduceat(masses, np.flatnonzero(is_first))
    return atoms[is_first] + np.bincount(labels, masses * (atoms - atoms[is_first][labels])) / totals, totals


def maximize_criterion(
    y: Array,
    criterion: Criterion,
    component: Component,
    scale: float,
    bounds: Bounds,
    executor: Executor,
    tolerance: float = 1e-10,
) -> Solution:
    """Return the mixing distribution that maximizes `criterion` at the points `y`.

    The criterion's weights sum to 1. It is given densities in units of `scale`, so `tolerance` is dimensionless.
    """
    kernel = component.build_kernel()
    has_weight = criterion.weights > 0
    step = component.width * scale / 4
    grid = _build_grid(component.compute_locations(y[has_weight], scale, bounds), step, bounds)
    atoms, labels = component.initialize_atoms(y[has_weight], scale, bounds, 2)
    masses = np.bincount(labels, criterion.weights[has_weight])
    log_scale = np.log(scale)

    def find_candidates(refinement_count: int) -> tuple[Array, Array, Array]:
        """Return log f, the atoms toward which the directional derivative is locally largest, and its values."""
        log_f = kernel.compute_mixture_log_densities(y, atoms[None], masses[None], np.array([scale]))[0]
        gradient = criterion.compute_gradient(log_f + log_scale)

        def compute_derivatives(trials: Array) -> Array:
            return kernel.compute_mean_ratios(y, gradient, log_f, trials, scale) - gradient.sum()

        return log_f, *_find_local_maxima(compute_derivatives, grid, step, bounds, refinement_count)

    # The error in a maximum is the square of the error in its location, except at a nondifferentiable point.
    max_refinement_count = int(np.log(1 / tolerance) / np.log(3) / (1 if component.family.is_nonsmooth else 2)) - 1
    refinement_count = min(2, max_refinement_count)
    for _ in executor.track_progress(range(MAX_ITERATIONS), MAX_ITERATIONS, "Fitting the mixture"):
        log_f, candidates, derivatives = find_candidates(refinement_count)
        gain = 0.0
        if derivatives.max() > tolerance:
            atoms = np.concatenate([atoms, np.setdiff1d(candidates[derivatives > 0], atoms)])
            masses = np.concatenate([masses, np.zeros(len(atoms) - len(masses))])
            masses, gain = update_masses(
                criterion, kernel.compute_log_density_table(y, atoms, scale) + log_scale, log_f + log_scale, masses
            )
            atoms = atoms[masses > 0]
            masses = masses[masses > 0]
        if gain < tolerance * 1e-3 and refinement_count == max_refinement_count:
            break
        refinement_count = max_refinement_count if gain < 1e-5 else refinement_count
    atoms, masses = _merge_atoms(atoms, masses / masses.sum(), step * (1e-7 if component.family.is_nonsmooth else 4e-3))
    return Solution(atoms, masses, max(float(find_candidates(max_refinement_count)[2].max()), 0.0))


def fit_npmle(
    y: Array, component: Component, scale: float, bounds: Bounds, executor: Executor, is_coarse: bool = False
) -> Solution:
    """Return the maximum likelihood mixing distribution; if `is_coarse`, from wide bins and to a loose tolerance."""
    values, counts = np.unique(y, return_counts=True)
    weights = counts / len(y)
    if is_coarse or len(values) > MAX_UNBINNED_VALUES:
        bins_per_sd = 128 if component.family.is_nonsmooth else 32
        values, weights = compress_points(values, weights, component.width * scale / (3 if is_coarse else bins_per_sd))
    tolerance = 0.1 / len(y) if is_coarse else 1e-10
    return maximize_criterion(values, Criterion(weights), component, scale, bounds, executor, tolerance)
