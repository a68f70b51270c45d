"""Selection of the components' scale where it is unknown. Maximum likelihood would give 0."""

import numpy as np

from rdpd._models.mixture.component import Bounds, Component
from rdpd._models.mixture.npmle import fit_npmle
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.execution import Executor

FOLD_COUNT = 5
CV_REPEAT_COUNT = 3  # reduces the variance due to fold assignment
MAX_REPEATED_CV_ROWS = 2000
MAX_CV_ROWS = 50_000  # more are subsampled
SCALE_GRID_RATIO = 2**0.25


def compute_scale_range(y: Array, component: Component, bounds: Bounds) -> tuple[float, float, float]:
    """Return the smallest scale that `y` can resolve, the scale of a single component, and an implausibly large one."""
    values = np.unique(y)
    if len(values) < 2:
        raise ValueError(f"Every value of y is {values[0]:g}, so the scale can't be estimated. Give scale=.")
    # For rounded data the median gap is the rounding step. Narrower components would overfit the lattice of values.
    min_sd = 0.75 * float(np.quantile(np.diff(values), 0.5, method="lower"))
    distances = np.abs(y - np.median(y).clip(*bounds))
    single_sd = max(float(np.quantile(distances, 0.95, method="lower")) / 1.96, min_sd)
    return min_sd / component.width, single_sd / component.width, 4 * max(distances.max(), min_sd) / component.width


def cross_validate_scale(
    y: Array, component: Component, bounds: Bounds, executor: Executor, is_coarse: bool = False
) -> float:
    """Return the scale at which the maximum likelihood mixture best predicts held-out rows.

    If `is_coarse`, the cross-validation is not repeated.
    """
    min_scale, single_scale, _ = compute_scale_range(y, component, bounds)
    y = np.sort(y)[select_stratified_indices(len(y), MAX_CV_ROWS)]
    kernel = component.build_kernel()
    # Folds must be random: assigning sorted values in turn would put a close neighbor of each in the training rows.
    rng = np.random.default_rng(0)
    repeat_count = 1 if is_coarse or len(y) > MAX_REPEATED_CV_ROWS or not component.is_fast else CV_REPEAT_COUNT
    assignments = [rng.permutation(len(y)) % FOLD_COUNT for _ in range(repeat_count)]
    # A Cauchy density with the mass of one row is added, so that an isolated outlier doesn't determine the scale.
    log_floor = -np.log(np.pi * single_scale * len(y)) - 2 * np.log(np.hypot(1, (y - np.median(y)) / single_scale))
    scale_count = int(np.log(2 * single_scale / min_scale) / np.log(SCALE_GRID_RATIO)) + 1
    scales = 2 * single_scale / SCALE_GRID_RATIO ** np.arange(scale_count)
    row_scores: list[Array] = []
    for scale in executor.track_progress(scales, scale_count, "Choosing the scale"):
        row_scores.append(np.zeros(len(y)))
        for is_held_out in (folds == fold for folds in assignments for fold in range(min(FOLD_COUNT, len(y)))):
            atoms, masses, _ = fit_npmle(y[~is_held_out], component, scale, bounds, executor, is_coarse=True)
            log_density = kernel.compute_mixture_log_densities(
                y[is_held_out], atoms[None], masses[None], np.array([scale])
            )[0]
            row_scores[-1][is_held_out] += np.logaddexp(log_density, log_floor[is_held_out]) / repeat_count
        scores = [values.sum() for values in row_scores]
        if len(scores) > 8 and (scores[-1] < max(scores) - 15 or len(atoms) > 100):
            break
    # The largest scale within half a standard error of the best gives the simplest mixture. A margin of one standard
    # error would often merge well-separated groups.
    losses = row_scores[int(np.argmax(scores))] - np.array(row_scores)
    return float(scales[np.argmax(losses.sum(1) <= 0.5 * np.sqrt(len(y)) * losses.std(1))])
