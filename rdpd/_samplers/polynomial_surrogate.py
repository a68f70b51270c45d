"""A least-squares polynomial surrogate of an expensive log likelihood, for models without higher derivatives."""

import itertools
import math

import numpy as np
from scipy import linalg, special

from rdpd._core.target import Target
from rdpd._kernels.densities import Callback, compute_squared_norms
from rdpd._kernels.interfaces import Density
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

MIN_EXACT_COST_NS = 8e6  # no surrogate is fitted if the exact evaluation of all draws costs less
DEGREES = range(3, 8)
MAX_COST_FRACTION = 0.15  # of the exact evaluation of all draws; this cost is wasted if no polynomial is accurate
MAX_TERM_COUNT = 300
TERM_COST_NS = 6  # the exact likelihood must cost at least this much per polynomial term
SCALE_INFLATION = 1.15  # sd of the training points over the posterior's, so that few draws lie outside their range


def _compute_monomials(z: Array, degree: int) -> Array:
    """Return every product of at most `degree` columns of `z`, with shape (terms, points)."""
    columns = np.ascontiguousarray(z.T)
    term_indices: dict[tuple[int, ...], int] = {(): 0}
    monomials = np.ones((math.comb(len(columns) + degree, degree), len(z)))
    for order in range(1, degree + 1):
        for term in itertools.combinations_with_replacement(range(len(columns)), order):
            term_indices[term] = len(term_indices)
            np.multiply(monomials[term_indices[term[:-1]]], columns[term[-1]], out=monomials[term_indices[term]])
    return monomials


def _fit_least_squares(z: Array, values: Array, weights: Array, degree: int) -> tuple[Array, float]:
    """Return the polynomial's coefficients, and the weighted root mean square of its leave-one-out errors."""
    sqrt_weights = np.sqrt((weights * len(weights)).clip(0.01, 1))
    basis, factor = linalg.qr((_compute_monomials(z, degree) * sqrt_weights).T, mode="economic", check_finite=False)
    projection = values * sqrt_weights @ basis
    errors = (values - basis @ projection / sqrt_weights) / (1 - np.einsum("ij,ij->i", basis, basis))
    # The polynomial is used only inside the unit ball.
    error = math.sqrt(np.where(compute_squared_norms(z) <= 1, weights, 0) @ errors**2)
    return linalg.solve_triangular(factor, projection, check_finite=False), error


def fit_polynomial_surrogate(target: Target, draw_count: int, executor: Executor) -> Density | None:
    """Return the surrogate of lowest degree whose error is below half the Monte Carlo error of `draw_count` draws.

    Return None if no degree is accurate enough, or if a surrogate would not save time.
    """
    is_unimodal = len(target.modes) == 1 and not target.defensive_component
    if not (target.is_smooth and is_unimodal) or target.likelihood.cost_ns * draw_count < MIN_EXACT_COST_NS:
        return None
    max_term_count = min(MAX_TERM_COUNT, target.likelihood.cost_ns / TERM_COST_NS)
    term_counts = [math.comb(target.dimension + degree, degree) for degree in DEGREES]
    point_counts = [int(2.3 * term_count) + 20 for term_count in term_counts if term_count <= max_term_count]
    point_counts = [point_count for point_count in point_counts if point_count <= MAX_COST_FRACTION * draw_count]
    if not point_counts:
        return None
    z = np.random.default_rng(0).standard_normal((4 * point_counts[-1], target.dimension))
    points = target.modes[0].center + SCALE_INFLATION * z @ target.modes[0].factor.T
    is_in_bounds = target.contains(points)
    z = z[is_in_bounds]
    points = points[is_in_bounds]
    values = np.empty(0)
    for degree, point_count in zip(DEGREES, [point_count for point_count in point_counts if point_count <= len(z)]):
        values = np.append(values, executor.compute_values(target.likelihood, points[len(values) : point_count]))
        if not np.isfinite(values).all():
            return None
        squared_norms = compute_squared_norms(z[:point_count])
        log_prior = sum(term.compute_values(points[:point_count]) for term in target.log_prior_terms)
        weights = special.softmax(values + log_prior + squared_norms / 2)
        radius = math.sqrt(np.quantile(squared_norms, 0.96))
        coefficients, error = _fit_least_squares(z[:point_count] / radius, values - values[0], weights, degree)
        if error < 0.5 / math.sqrt(draw_count):
            coefficients[0] += values[0]
            return _build_surrogate(target, coefficients, degree, SCALE_INFLATION * radius, executor)
        if degree > DEGREES[0] and not error < 20 / math.sqrt(draw_count):
            break
    return None


def _build_surrogate(target: Target, coefficients: Array, degree: int, radius: float, executor: Executor) -> Density:
    """Return a density that is the polynomial within `radius` sds of the mode, and the exact likelihood elsewhere."""
    whitening = np.linalg.inv(target.modes[0].factor).T / radius

    def compute_values(points: Array) -> Array:
        z = (points - target.modes[0].center) @ whitening
        values = coefficients @ _compute_monomials(z, degree)
        is_exact = (compute_squared_norms(z) > 1) & target.contains(points)
        if is_exact.any():
            values[is_exact] = executor.compute_values(target.likelihood, points[is_exact])
        return values

    return Callback(compute_values, target.dimension)
