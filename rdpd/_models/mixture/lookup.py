"""A lookup table of a log density that only Python can compute, so that mixtures of it run in compiled code."""

from collections.abc import Callable

import numpy as np

from rdpd._kernels.simd.mixture import get_table_layout
from rdpd._utils.arrays import Array

TOLERANCE = 1e-10  # times (1 + |log density|) squared
CHEBYSHEV_NODES = (1 - np.cos(np.pi * (np.arange(4) + 0.5) / 4)) / 2  # as fractions of a cell
TEST_POINTS = np.array([0, 0.5, 1])


def _compute_cell_points(fractions: Array) -> Array:
    """Return z at `fractions` of each cell.

    Cells are uniform in sign(z) sqrt(log(1 + |z|)), so they are narrowest at 0, where a density may have a cusp.
    """
    cells_per_unit, cells_per_side = get_table_layout()
    t = (np.arange(-cells_per_side, cells_per_side)[:, None] + fractions) / cells_per_unit
    return np.sign(t) * np.expm1(t * t)


def build_log_density_table(log_density: Callable[[Array], Array]) -> Array:
    """Return the coefficients of a cubic for each cell, or NaN where its error exceeds the tolerance."""
    z = _compute_cell_points(np.concatenate([CHEBYSHEV_NODES, TEST_POINTS]))
    with np.errstate(all="ignore"):
        values = log_density(z.ravel()).reshape(z.shape)
        table = values[:, :4] @ np.linalg.inv(np.vander(CHEBYSHEV_NODES, increasing=True)).T
        errors = np.abs(table @ np.vander(TEST_POINTS, 4, increasing=True).T - values[:, 4:]).max(1)
        magnitudes = 1 + np.abs(values).min(1)
        table[~(errors < np.minimum(TOLERANCE * magnitudes, 1e-4) * magnitudes)] = np.nan
    return table


def is_table_complete(table: Array) -> bool:
    """Return whether NaN cells cover less than 0.01 of [-5, 5], so that a block of typical values seldom hits one."""
    lower, upper = _compute_cell_points(np.array([0.0, 1.0])).clip(-5, 5).T
    return bool((upper - lower)[np.isnan(table[:, 0])].sum() < 0.01)
