"""Vectorized root finding for many increasing functions, used to compute predictive quantiles."""

from collections.abc import Callable

import numpy as np

from rdpd._utils.arrays import Array

TOLERANCE = 1e-8  # in the function values
MAX_ITERATIONS = 300


# `scipy.optimize.elementwise.find_root` is as accurate, but it needs a bracket before its first step and evaluates its
# last iterate. With it and `bracket_root`, `predict_interval` and `ppf` take 1.3 to 3.7 times the CPU time.
def invert_tail_probability(
    function: Callable[[Array, Array], Array], initial_points: Array, widths: Array, is_integer: bool
) -> Array:
    """Return the root of each function by the secant method, safeguarded by bracket expansion and bisection.

    `function(x, indices)` evaluates the functions at `indices`, each of which should increase by about 1 over its
    element of `widths`. If `is_integer`, the root is the smallest integer at which the function is nonnegative.
    """
    roots = initial_points.astype(np.float64)
    indices = np.arange(len(roots))  # of the functions that have not converged
    x = roots.copy()
    steps = widths.astype(np.float64)
    lower, upper, previous_x, previous_value = (np.full(len(x), fill) for fill in (-np.inf, np.inf, np.nan, np.nan))
    for iteration in range(MAX_ITERATIONS):
        value = function(x, indices)
        is_below = value < (-1e-10 if is_integer else 0)
        lower = np.where(is_below, x, lower)
        upper = np.where(is_below, upper, x)
        slope = (value - previous_value) / (x - previous_x) if iteration else 1.349 / steps
        secant = x - value / slope
        is_bracketed = np.isfinite(upper - lower)
        is_usable = (secant > lower) & (secant < upper) & (is_bracketed | (np.abs(secant - x) < 4 * steps))
        fallback = np.where(is_bracketed, (lower + upper) / 2, x + np.where(is_below, steps, -steps))
        # Periodic bisection bounds the number of iterations if the function is far from linear.
        next_x = np.where(is_usable & (iteration < 6 or iteration % 2 == 1), secant, fallback)
        if is_integer:
            is_converged = upper - lower <= np.maximum(1, 1e-15 * np.abs(x))
            roots[indices] = upper
            next_x = np.ceil(next_x).clip(lower + 1, upper - 1)
        else:
            is_converged = (np.abs(value) < TOLERANCE) | (upper - lower <= 1e-15 * np.abs(x))
            # The error of a secant iterate is about the product of the last two errors, so it needs no evaluation.
            is_secant_accurate = ~is_converged & is_usable & (np.abs(value * previous_value) < TOLERANCE)
            roots[indices] = np.where(is_secant_accurate, secant, x)
            is_converged |= is_secant_accurate
        is_active = ~(is_converged | np.isnan(value))
        if not is_active.any():
            break
        indices, x, previous_x, previous_value, lower, upper, steps = (
            array[is_active] for array in (indices, next_x, x, value, lower, upper, 2 * steps)
        )
    return roots
