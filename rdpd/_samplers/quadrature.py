"""Sampling from a target tabulated on a grid whose cells widen with the distance from the modes."""

import functools
import itertools

import numpy as np

from rdpd._core.target import Mode, Target, find_modes
from rdpd._kernels.simd.weights import normalize
from rdpd._samplers.samples import Diagnostics, Samples
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

SPACING_BY_DIMENSION = {1: 0.02, 2: 0.09, 3: 0.16}  # cell width at a mode, in sds
MAX_CELL_COUNT = 6_000_000
TOLERANCE = 0.004  # in any marginal probability; 4,000 draws have a standard error of up to 0.008
MAX_BOUNDARY_MASS = 1e-5


def _compute_axis_edges(lower: float, upper: float, centers: Array, widths: Array, spacing: float) -> Array:
    """Return cell edges that are equally spaced in the sum over the modes of asinh((x - center) / width)."""
    limits = np.arcsinh((np.array([[lower], [upper]]) - centers) / widths)
    start, stop = limits.sum(1)
    uniform_edges = np.linspace(start, stop, max(int((stop - start) / spacing), int(2 / spacing)) + 1)
    if len(centers) == 1:
        return (centers + widths * np.sinh(uniform_edges)).clip(lower, upper)
    table = np.sort((centers + widths * np.sinh(np.linspace(limits[0], limits[1], 1000))).ravel())
    return np.interp(uniform_edges, np.arcsinh((table[:, None] - centers) / widths).sum(1), table).clip(lower, upper)


def _build_grid(modes: list[Mode], lower: Array, upper: Array, spacing: float) -> list[Array]:
    """Return the cell edges of each axis; `spacing` is in units of the modes' conditional sds."""
    centers = np.array([mode.center for mode in modes])
    conditional_sds = np.array([1 / np.hypot.reduce(np.linalg.inv(mode.factor), 0) for mode in modes])
    return [_compute_axis_edges(*axis, spacing) for axis in zip(lower, upper, centers.T, conditional_sds.T)]


def _estimate_grid_error(masses: Array) -> float:
    """Return the largest change in a marginal cdf when alternate slices of the grid are interpolated."""
    max_error = 0.0
    for axis in range(masses.ndim):
        slices = np.moveaxis(masses, axis, 0)
        change = (slices[:-2:2] + slices[2::2]) / 2 - slices[1:-1:2]
        for summed_axes in itertools.combinations(range(masses.ndim), masses.ndim - 1):
            max_error = max(max_error, np.abs(change.sum(summed_axes).cumsum()).max())
    return max_error


def _find_new_mode(target: Target, modes: list[Mode], initial_point: Array) -> Mode | None:
    """Return a mode near `initial_point` that is more than 4 sds from all `modes`, or None.

    Uniform refinement of the grid would rarely resolve such a mode.
    """

    def is_new(point: Array) -> bool:
        return all(mode.compute_distance(point) > 4 for mode in modes)

    if not (target.is_smooth and is_new(initial_point)):
        return None
    candidates = find_modes(target, [initial_point, modes[0].center], initial_point)
    return next((mode for mode in candidates if is_new(mode.center)), None)


def sample_by_quadrature(target: Target, draw_count: int, rng: np.random.Generator, executor: Executor) -> Samples:
    """Return `draw_count` draws from a grid that is extended and refined until its error is below `TOLERANCE`."""
    dimension = target.dimension
    if dimension not in SPACING_BY_DIMENSION:
        raise ValueError(f'method="quadrature" supports up to 3 parameters; got {dimension}. Use method="auto".')
    modes = list(target.modes)
    lower = np.min([mode.center - 8 * np.hypot.reduce(mode.factor, 1) for mode in modes], 0)
    upper = np.max([mode.center + 8 * np.hypot.reduce(mode.factor, 1) for mode in modes], 0)
    if target.defensive_component:
        diffuse_points = target.defensive_component.sample(200, rng)
        lower = np.minimum(lower, 1.5 * diffuse_points.min(0))
        upper = np.maximum(upper, 1.5 * diffuse_points.max(0))
    spacing = SPACING_BY_DIMENSION[dimension]
    problem = None
    for _ in range(12):
        lower = np.maximum(lower, target.lower)
        upper = np.minimum(upper, target.upper)
        candidate_grid = _build_grid(modes, lower, upper, spacing)
        if np.prod([len(edges) - 1 for edges in candidate_grid]) > MAX_CELL_COUNT:
            if problem:  # use the previous grid
                break
            spacing *= 1.3
            continue
        grid = candidate_grid
        midpoints = np.meshgrid(*[(edges[1:] + edges[:-1]) / 2 for edges in grid], indexing="ij", copy=False)
        log_volumes = functools.reduce(np.add.outer, [np.log(np.diff(edges)) for edges in grid])
        points = np.stack(midpoints, -1).reshape(-1, dimension)
        log_densities = executor.compute_values(target.build_smooth_density(), points)
        masses, _, log_mean = normalize(log_densities + log_volumes.ravel())
        masses = masses.reshape(log_volumes.shape)
        # The mass in the outermost cells, per unit of asinh, bounds the mass outside the grid.
        boundary_masses = np.array([[masses.take(end, j).sum() / spacing for j in range(dimension)] for end in (0, -1)])
        is_truncated = (boundary_masses > MAX_BOUNDARY_MASS) & [lower > target.lower, upper < target.upper]
        if is_truncated.any():
            problem = "The posterior's tails extend beyond the quadrature grid."
            extensions = np.where(is_truncated, 5 * (upper - lower), 0)
            lower -= extensions[0]
            upper += extensions[1]
        elif (error := _estimate_grid_error(masses)) > TOLERANCE:
            problem = f"The finest quadrature grid has an error of {error:.3f} in marginal probabilities."
            if new_mode := _find_new_mode(target, modes, points[masses.argmax()]):
                modes.append(new_mode)
            else:
                spacing /= 1.7
        else:
            problem = None
            break
    if not np.isfinite(log_mean):
        raise ValueError("The posterior density is zero on the whole quadrature grid. Check the support of prior.")
    cdf = masses.cumsum()
    cell_indices = np.unravel_index(np.searchsorted(cdf, rng.random(draw_count) * cdf[-1]), masses.shape)
    columns = [edges[i] + np.diff(edges)[i] * rng.random(draw_count) for edges, i in zip(grid, cell_indices)]
    diagnostics = Diagnostics("quadrature", problem and problem + ' Use method="mcmc".')
    return Samples(np.column_stack(columns), diagnostics, log_mean + np.log(masses.size))
