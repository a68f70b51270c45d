"""Ghosh and Basu's posterior, prior * exp(sum of q), without calibration and in the user's units."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rdpd._core.likelihood import Likelihood
from rdpd._core.target import DefensiveComponent, Target, attach_smooth_surrogate, multiply_by_prior
from rdpd._estimation.calibration import compute_tail_df
from rdpd._estimation.optimization import FitState, maximize_likelihood
from rdpd._kernels.densities import Affine, Polynomial, Sum
from rdpd._kernels.marginals import Transform
from rdpd._priors.marginal import Marginal, Prior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import CalibrationWarning, format_items

DEFAULT_PRIOR_SD_RATIO = 10.0  # of a default prior's sd to that of a unit-information prior
MIN_SD_RATIO = 0.7  # of the posterior sd to the standard error, below which a warning is given
MAX_SD_RATIO = 2.5


def build_uncalibrated_target(state: FitState, prior: Prior) -> Target:
    """Return the uncalibrated posterior under `prior`, or raise ValueError if it is improper."""
    problem = state.problem
    likelihood = problem.likelihood
    dimension = len(state.point)
    _check_improper_marginals(state, prior)
    initial_points = _find_other_optima(state) + _find_exact_fit_modes(state, prior)
    prior = _add_default_marginals(state, prior)

    # The sum of q in the user's units, constants included, at theta = estimate + basis_matrix @ x.
    unit_factor = _compute_unit_factor(state)
    basis_matrix = state.sandwich.basis_matrix / math.sqrt(unit_factor)
    row_constant = (
        math.expm1(-likelihood.alpha * problem.log_unit) / likelihood.alpha if likelihood.alpha else -problem.log_unit
    )
    objective = attach_smooth_surrogate(likelihood, likelihood.build_objective())
    target = Target(
        Sum(
            Affine(objective, state.point, basis_matrix, unit_factor),
            _build_constant_density(row_constant * likelihood.weights.sum(), dimension),
        ),
        [],
        np.full(dimension, -np.inf),
        np.full(dimension, np.inf),
        [],
        compute_tail_df(state),
        state.point,
        basis_matrix,
    )
    target = multiply_by_prior(target, prior, *problem.compute_domain(), initial_points)

    # The prior is a density of psi; the target must be a density of x for its integral to be the marginal likelihood.
    jacobian = problem.coordinates.matrix @ target.basis_matrix
    log_jacobian = _build_constant_density(np.linalg.slogdet(jacobian)[1], dimension)
    target = replace(
        target,
        log_prior_terms=[*target.log_prior_terms, log_jacobian],
        is_continuous=state.expectations.is_regular,
        is_smooth=state.expectations.is_regular and not likelihood.family.is_nonsmooth,
    )
    if not (likelihood.alpha and prior.can_sample):
        return target
    prior_density = replace(
        target, likelihood=target.log_prior_terms[0], log_prior_terms=[log_jacobian]
    ).build_density()
    psi_origin = problem.coordinates.to_psi(target.origin)
    inverse_jacobian = np.linalg.inv(jacobian)

    def sample_prior(draw_count: int, rng: np.random.Generator) -> Array:
        points = np.empty((0, dimension))
        while len(points) < draw_count:
            proposals = (prior.sample(draw_count, rng) - psi_origin) @ inverse_jacobian.T
            points = np.vstack([points, proposals[((proposals >= target.lower) & (proposals <= target.upper)).all(1)]])
        return points[:draw_count].clip(-1e100, 1e100)

    return replace(target, defensive_component=DefensiveComponent(sample_prior, prior_density.compute_values))


def diagnose_calibration(state: FitState, theta: Array) -> Iterator[CalibrationWarning]:
    """Yield a warning if the sd of the draws `theta` is far below or above the standard error of the estimate."""
    if not state.problem.likelihood.alpha:
        return
    coordinates = state.problem.coordinates
    basis_matrix = coordinates.matrix @ state.sandwich.basis_matrix
    standard_errors = np.sqrt(((basis_matrix @ state.sandwich.plain_covariance) * basis_matrix).sum(1))
    # An informative prior correctly narrows intervals, so the lower limit is tested on the likelihood's curvature.
    variances = ((basis_matrix @ state.sandwich.inverse_sensitivity) * basis_matrix).sum(1)
    curvature_ratios = np.sqrt(variances / _compute_unit_factor(state)) / standard_errors
    draw_ratios = (theta @ coordinates.matrix.T).std(0) / standard_errors
    if curvature_ratios.min() < MIN_SD_RATIO:
        yield _build_sd_warning(coordinates.names[curvature_ratios.argmin()], curvature_ratios.min())
    elif draw_ratios.max() > MAX_SD_RATIO:
        yield _build_sd_warning(coordinates.names[draw_ratios.argmax()], draw_ratios.max())


def _build_sd_warning(name: str, ratio: float) -> CalibrationWarning:
    return CalibrationWarning(
        f"With calibrate=False the posterior sd of {name!r} is about {ratio:.2g} times the estimate's standard error: "
        "this posterior depends on the units of y, and has mass far from the data. Use calibrate=True for intervals "
        "with nominal coverage."
    )


def _compute_unit_factor(state: FitState) -> float:
    """Return the factor that converts q in working units to q in the user's units, up to an additive constant."""
    return math.exp(-state.problem.likelihood.alpha * state.problem.log_unit)


def _build_constant_density(log_density: float, dimension: int) -> Polynomial:
    return Polynomial(log_density, np.zeros(dimension), np.zeros((dimension, dimension)))


def _add_default_marginals(state: FitState, prior: Prior) -> Prior:
    """Return `prior` with a weak normal marginal, centered at the estimate, for each unspecified parameter."""
    coordinates = state.problem.coordinates
    psi = coordinates.to_psi(state.point)
    unit_information_sds = np.hypot.reduce(coordinates.matrix @ state.sandwich.basis_matrix, 1) * math.sqrt(
        state.sandwich.unit_count / state.expectations.learning_rate
    )
    lower, upper = coordinates.to_psi_bounds(state.problem.lower, state.problem.upper)
    defaults = {}
    for index in set(range(len(psi))) - set(prior.specified_indices):
        # On a log scale even an sd of 3 spans many orders of magnitude.
        max_sd = math.inf if coordinates.transforms[index] == Transform.IDENTITY else 3.0
        sd = min(DEFAULT_PRIOR_SD_RATIO * unit_information_sds[index], max_sd)
        defaults[index] = Marginal.normal(psi[index], sd, lower[index], upper[index])
    return replace(prior, marginals={**defaults, **prior.marginals})


def _check_improper_marginals(state: FitState, prior: Prior) -> None:
    """Raise ValueError if an improper marginal of `prior` makes the posterior improper."""
    problem = state.problem
    names = [problem.coordinates.names[index] for index, marginal in prior.marginals.items() if not marginal.is_proper]
    if names and problem.likelihood.alpha:
        raise ValueError(
            f"With calibrate=False and alpha={problem.likelihood.alpha:g} > 0, a flat or Jeffreys prior on "
            f"{format_items(names)} gives an improper posterior: far from the data the alpha-likelihood tends to a "
            "positive constant. Specify a proper prior, or use calibrate=True."
        )
    if names and (
        state.expectations.ridge is not None
        or problem.has_collapsed_scale(state.point)
        or state.sandwich.unit_count <= len(state.point)
    ):
        raise ValueError(
            f"A flat or Jeffreys prior on {format_items(names)} gives an improper posterior, because the data don't "
            "determine every parameter. Specify a proper prior."
        )


def _find_other_optima(state: FitState) -> list[Array]:
    """Return the optima nearest the non-robust fit and the fit of the rejected rows, if they differ from `state`."""
    likelihood = state.problem.likelihood

    def maximize_from(objective: Likelihood, point: Array) -> Array:
        return maximize_likelihood(objective, point, state.problem, coarse_tolerance=True)[0]

    if state.problem.least_squares_initial_point is not None:
        initial_points = [state.problem.least_squares_initial_point]
    elif likelihood.alpha and likelihood.family.is_compiled and state.expectations.is_regular:
        initial_points = [maximize_from(replace(likelihood, alpha=0.0), state.point)]
    else:
        return []
    rejected_weights = (likelihood.weights - state.expectations.density_weights)[: likelihood.row_count]
    if np.count_nonzero(rejected_weights) > len(state.point):
        rejected = replace(likelihood, alpha=0.0, frequencies=rejected_weights, prescreening_weights=None)
        initial_points.append(maximize_from(rejected, initial_points[0]))
    optima = [maximize_from(likelihood, point) for point in initial_points]
    return [point for point in optima if np.abs(point - state.point).max() > 0.1]


def _find_exact_fit_modes(state: FitState, prior: Prior) -> list[Array]:
    """Return the posterior mode at a small scale on rows that are fitted exactly, as a list of at most one point.

    As that scale tends to 0, the sum of q can grow without bound. Raise ValueError if `prior` does not decrease fast
    enough for a mode to exist.
    """
    problem = state.problem
    alpha = problem.likelihood.alpha
    if not (alpha and problem.scale and problem.scale.find_exact_fit):
        return []
    psi_index = int(np.abs(problem.coordinates.matrix[:, problem.scale.index]).argmax())
    if psi_index not in prior.specified_indices:
        return []  # The default prior has a positive lower bound on the scale.
    exact_fraction, point = problem.scale.find_exact_fit()
    eta = problem.likelihood.build_objective().evaluate_rows(state.point).compute_first_eta()
    moments = problem.likelihood.family.compute_moments(alpha, eta[:, None], None)
    growth_rate = exact_fraction * math.exp(alpha * moments.log_peak[0]) / alpha - moments.power[0] / (1 + alpha)
    if growth_rate <= 0:
        return []
    log_scale_drops = np.arange(0, min(200, 600 / alpha), 0.25)
    points = np.tile(point, (len(log_scale_drops), 1))
    points[:, problem.scale.index] = state.point[problem.scale.index] - log_scale_drops
    psi = problem.coordinates.to_psi(points)
    log_posterior = (
        _compute_unit_factor(state) * problem.likelihood.weights.sum() * growth_rate * np.exp(alpha * log_scale_drops)
    )
    log_posterior += prior.build_density().compute_values(psi)
    lower, upper = (prior.get_marginal_field(name)[psi_index] for name in ("lower", "upper"))
    log_posterior[(psi[:, psi_index] < lower) | (psi[:, psi_index] > upper)] = -np.inf
    if log_posterior[-1] > log_posterior[-2]:
        raise ValueError(
            f"With calibrate=False the prior on {problem.coordinates.names[psi_index]!r} gives an improper posterior: "
            f"{exact_fraction:.0%} of the rows can be fitted exactly, so the alpha-likelihood grows without bound as "
            "the scale tends to 0. Use a prior that decreases faster there, such as an inverse gamma or one with a "
            "positive lower limit, or use calibrate=True."
        )
    return [points[log_posterior.argmax()]]
