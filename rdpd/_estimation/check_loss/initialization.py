"""Check-loss fits in the user's units, as a model's `InitialFit`."""

import math

import numpy as np

from rdpd._design.matrix import DesignMatrix
from rdpd._estimation.check_loss.density import compute_weighted_quantiles
from rdpd._estimation.check_loss.solver import compute_check_loss, minimize_check_loss
from rdpd._estimation.initialization import (
    MAX_STANDARDIZED_VALUE,
    InitialFit,
    compute_resolution,
    estimate_center_and_spread,
)
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning, RdpdWarning, RootWarning, describe_exact_fit

WINSORIZING_LIMIT = 30.0  # median absolute residuals; keeps extreme values from determining the unit of theta


def standardize_response(design: DesignMatrix, t: Array, center: float, unit: float) -> tuple[Array, Array]:
    """Return (`t` - `center`) / `unit`, clipped, and the whitened coefficients that give `center` in every row."""
    origin = np.zeros(design.column_count) if design.constant is None else center * design.constant
    return ((t - center) / unit).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE), origin


def estimate_response_units(design: DesignMatrix, t: Array) -> tuple[float, float]:
    """Return the center and the spread of `t` on the pilot rows. Without a constant column, the center is 0."""
    return estimate_center_and_spread(np.sort(t[design.pilot_indices]), design.constant is not None)


def fit_quantile_coefficients(
    design: DesignMatrix, t: Array, weights: Array, tau: float
) -> tuple[Array, tuple[RdpdWarning, ...]]:
    """Return the whitened coefficients that minimize the check loss, and a warning if the solver did not converge."""
    center, unit = estimate_response_units(design, t)
    standardized, origin = standardize_response(design, t, center, unit)
    coefficients, is_converged = minimize_check_loss(design.columns, standardized, weights, tau)
    indices = design.pilot_indices
    spread = np.sort(np.abs(standardized[indices] - coefficients @ design.columns[:, indices]))[len(indices) * 3 // 4]
    if compute_resolution(center, unit) / unit < spread < 1e-3:  # the solver's jitter was not negligible beside it
        residuals = (standardized - design.compute_matvec(coefficients)) / spread
        correction, is_converged = minimize_check_loss(design.columns, residuals, weights, tau)
        coefficients += spread * correction
    message = "Minimization of the check loss did not converge. Drop nearly dependent columns of X."
    return origin + unit * coefficients, () if is_converged else (RootWarning(message),)


def build_quantile_fit(
    design: DesignMatrix, t: Array, weights: Array, tau: float, coefficients: Array, effective_df: float, is_pilot: bool
) -> InitialFit:
    """Return `coefficients` with SciPy's asymmetric Laplace scale as the spread, which is more robust if `is_pilot`."""
    residuals = t - design.compute_matvec(coefficients)
    center, unit = estimate_center_and_spread(np.sort(t[design.pilot_indices]), True)
    inexact_weights = weights * (np.abs(residuals) > compute_resolution(center, unit))
    is_exact = weights > inexact_weights
    total = weights.sum()
    is_mostly_exact = total - inexact_weights.sum() - effective_df > max((total - effective_df) / 2, 1)
    warnings: tuple[RdpdWarning, ...] = ()
    if ((is_mostly_exact and is_exact.sum() > effective_df) or not inexact_weights.any()) and not is_pilot:
        cause = describe_exact_fit(t[is_exact], int(np.count_nonzero(weights)), design.column_count, design.rank)
        warnings = (
            DataWarning(f"{cause}. The density at the quantile is poorly estimated, so intervals are approximate."),
        )
    if not inexact_weights.any():
        spread = max(unit if np.count_nonzero(weights) <= design.rank else 0, 1e4 * compute_resolution(center, unit))
        return InitialFit(coefficients, spread, spread, warnings=warnings)
    median_size = compute_weighted_quantiles(np.abs(residuals), inexact_weights, [0.5])[0]
    limit = (3 if is_pilot else WINSORIZING_LIMIT) * median_size
    losses = compute_check_loss(residuals.clip(-limit, limit), tau)
    spread = float(inexact_weights @ losses / total / math.sqrt(tau * (1 - tau)))
    return InitialFit(coefficients, spread, 1e-8 * spread, warnings=warnings)
