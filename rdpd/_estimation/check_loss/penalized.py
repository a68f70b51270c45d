"""The minimum of the check loss under a smoothness prior whose strength is estimated with it."""

import numpy as np
from scipy.linalg import lapack

from rdpd._estimation.check_loss.density import compute_weighted_quantiles, estimate_local_density
from rdpd._estimation.covariance import build_degenerate_fit_error
from rdpd._kernels.simd.check_loss import compute_weighted_gram
from rdpd._priors.smoothness import SmoothnessPrior
from rdpd._utils.arrays import Array
from rdpd._utils.linear_algebra import solve_cholesky

MAX_RESIDUAL = 300.0  # spreads from the previous fit; a larger size can't matter, but slows the iteration
COARSE_GAP = 1e-6  # duality gap for each row
FINE_GAP = 1e-13
MAX_UNIT = 1e120  # responses are clipped well inside this, so only an iteration that has diverged exceeds it
COARSE_ZERO_TOLERANCE = 1e-3  # spreads


def _minimize_by_interior_point(
    columns: Array, t: Array, weights: Array, tau: float, ridge: Array, gradient: Array, max_gap: float
) -> Array:
    """Minimize the weighted check loss + gradient . x + x' ridge x / 2, by Mehrotra's predictor-corrector method.

    A residual is positive - negative, and the loss's slope in it is dual - (1 - tau), with dual + slack = 1.
    """
    point = np.zeros(len(columns))
    total = 2 * weights.sum()
    variables = [np.full(len(t), 1 - tau), np.full(len(t), tau), t.clip(0) + 0.3, 0.3 - t.clip(max=0)]
    for _ in range(100):
        dual, slack, positive, negative = variables
        gap = weights @ (positive * slack + negative * dual) / total
        if gap < max_gap:
            break
        residuals = t - point @ columns
        scaling = 1 / (positive / slack + negative / dual)
        factor, has_failed = lapack.dpotrf(compute_weighted_gram(columns, weights * scaling) + ridge)
        if has_failed:  # so near the minimum that the weights span more than double precision
            break
        positive_target = negative_target = 0.0  # of the complementary products
        for is_predictor in True, False:
            excess = residuals - positive_target / slack + negative_target / dual
            right_side = columns @ (weights * (dual - 1 + tau + scaling * excess)) - gradient - ridge @ point
            step = solve_cholesky(factor, right_side)
            dual_step = scaling * (excess - step @ columns)
            positive_step = (positive_target + positive * dual_step) / slack - positive
            negative_step = (negative_target - negative * dual_step) / dual - negative
            pairs = list(zip(variables, [dual_step, -dual_step, positive_step, negative_step]))
            step_size = 1 / max(1.0, -min((change / value).min() for value, change in pairs) / 0.995)
            updated = [value + step_size * change for value, change in pairs]
            if is_predictor:
                target = gap * (weights @ (updated[2] * updated[1] + updated[3] * updated[0]) / total / gap) ** 3
                positive_target = target + step_size * positive_step * dual_step
                negative_target = target - step_size * negative_step * dual_step
        point = point + step_size * step
        variables = updated
    return point


def minimize_penalized_check_loss(
    columns: Array,
    t: Array,
    weights: Array,
    tau: float,
    rounding_step: float,
    to_user: Array,
    smoothness: SmoothnessPrior,
    is_pilot: bool,
) -> tuple[Array, SmoothnessPrior]:
    """Return the coefficients of `columns`, to a coarse tolerance if `is_pilot`, and the estimated prior.

    The spread of `t` should be about 1, and the prior is on `to_user` @ coefficients. The loss is multiplied by
    density / (tau (1 - tau)), which makes its curvature equal the estimate's true precision.
    """
    point = np.zeros(len(columns))
    gram = compute_weighted_gram(columns, weights)
    null_ridge = np.diag(np.where(gram.diagonal() == 0, 1e-6 + 0.01, 1e-6))
    variance = tau * (1 - tau)
    learning_rate = 0.3 / variance
    unit = 1.0

    def update_point(max_gap: float) -> Array:
        factor = smoothness.standardize(to_user)
        ridge = unit**2 * factor.T @ factor + null_ridge
        residuals = ((t - point @ columns) / unit).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
        gradient = unit * (factor @ point) @ factor
        return point + unit * _minimize_by_interior_point(
            columns, residuals, learning_rate * weights, tau, ridge, gradient, max_gap
        )

    for iteration in range(40):
        point = update_point(COARSE_GAP)
        residuals = t - point @ columns
        spread = float(compute_weighted_quantiles(np.abs(residuals), weights, [0.75])[0])
        unit = max(spread, 1e-3 * unit, rounding_step / 4, 1e-7)
        if unit > MAX_UNIT:
            raise build_degenerate_fit_error()
        effective_df = smoothness.count_effective_coefficients(len(columns))
        density = estimate_local_density(
            residuals / unit, weights, tau, effective_df, rounding_step / unit, True, COARSE_ZERO_TOLERANCE
        )
        learning_rate = density.pooled / variance
        information = (learning_rate**2 * variance * gram + null_ridge) / unit**2
        previous, smoothness = smoothness, smoothness.update_smoothing_parameters(to_user, information, point)
        if iteration > 3:  # damping, since the set of zero residuals can cycle and keep the prior from converging
            damped = np.sqrt(smoothness.sqrt_precision) * np.sqrt(previous.sqrt_precision)
            smoothness = smoothness._replace(sqrt_precision=damped)
        if iteration and smoothness.is_close_to(previous, 0.05 + 0.01 * iteration):
            break
    return point if is_pilot else update_point(FINE_GAP), smoothness
