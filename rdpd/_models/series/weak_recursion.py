"""The uncertainty of a user's recursion that fits hardly better than a constant mean.

The parameters that produce a constant mean form a ridge, because the weight on the last mean is unidentified when the
last count has no weight. The curvature at the estimate can be large along that ridge, so no sandwich describes it.
Iterated importance sampling explores the ridge instead, which needs no knowledge of the parameters' roles. Its
population gives the covariance of the estimate, and the proposals for the posterior.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rdpd._core.likelihood import LinearKernelPredictor, PredictorBlock
from rdpd._core.target import Mode, Target, multiply_by_prior
from rdpd._estimation.covariance import Sandwich, compute_sandwich
from rdpd._estimation.optimization import FitState
from rdpd._kernels.densities import Affine, Box, Polynomial, Sum
from rdpd._kernels.newton import maximize_newton
from rdpd._kernels.simd.weights import resample
from rdpd._models.series.weak_dependence import MAX_WEAK_GAIN
from rdpd._priors.marginal import Prior
from rdpd._samplers.proposal import Proposal
from rdpd._utils.arrays import Array

POPULATION_SIZE = 600
EXPLORATION_ROUND_COUNT = 12
EXPLORATION_INFLATION = 1.5  # of the proposals' sds, so that the population spreads along the ridge
MAX_WEIGHT_RANK = 20  # weights are truncated at that of this rank, so that the population does not collapse
PRIOR_SD_RATIO = 10.0  # of a parameter's default prior sd to the greatest of 1 and the sizes of its start and estimate
SEGMENT_QUANTILES = (0.04, 0.15, 0.35, 0.65, 0.85, 0.96)  # along the ridge; each segment has a proposal
PROPOSAL_DF = 4.0


@dataclass(frozen=True)
class WeakRecursionState(FitState):
    """A fit whose covariance is the second moment of its default posterior about the estimate."""

    learning_rate: float  # the power of the likelihood that calibrates a constant mean

    def build_target(self, prior: Prior | None = None) -> Target:
        """Return the unbounded posterior, centered at the estimate, without the marginals that `prior` specifies."""
        problem = self.problem
        dimension = len(self.point)
        start = problem.likelihood.predictor.predictor.parameters.initial_psi  # type: ignore[attr-defined]
        sds = PRIOR_SD_RATIO * np.abs([start, problem.coordinates.to_psi(self.point)]).max(0).clip(1)
        basis_matrix = np.linalg.solve(problem.coordinates.matrix, np.diag(sds))
        precisions = np.isin(range(dimension), prior.specified_indices if prior else [], invert=True).astype(float)
        objective = problem.likelihood.build_objective(self.expectations.density_weights)
        terms = [Polynomial(0, np.zeros(dimension), np.diag(precisions))]
        unbounded = np.full(dimension, np.inf)
        likelihood = Affine(objective, self.point, basis_matrix, self.learning_rate)
        return Target(likelihood, terms, -unbounded, unbounded, [], PROPOSAL_DF, self.point, basis_matrix)

    @cached_property
    def population(self) -> Array:
        """Approximate draws of theta minus the estimate, from the default posterior."""
        problem = self.problem
        target = self.build_target()
        lower, upper = problem.lower - self.point, problem.upper - self.point
        density = Affine(target.build_density(), np.zeros(target.dimension), np.linalg.inv(target.basis_matrix))
        density = Sum(density, Box(lower, upper))
        rng = np.random.default_rng(0)
        # Theta is scaled for one row, so these steps are within a standard error.
        steps = rng.standard_normal((POPULATION_SIZE, target.dimension)) * 0.5 / math.sqrt(problem.likelihood.row_count)
        for inflation in [EXPLORATION_INFLATION] * EXPLORATION_ROUND_COUNT + [1.0]:
            proposal = Proposal.for_target(replace(target, modes=_fit_segments(steps, inflation)), rng)
            points, log_proposal = proposal.sample(POPULATION_SIZE, rng)
            log_weights = np.nan_to_num(density.compute_values(points), nan=-np.inf, neginf=-np.inf) - log_proposal
            if (max_log_weight := np.sort(log_weights)[-MAX_WEIGHT_RANK]) > -np.inf:
                weights = np.exp(np.minimum(log_weights - max_log_weight, 0))
                steps = points[resample(weights / weights.sum(), POPULATION_SIZE, rng.random())]
            else:
                steps = steps / 2
        return steps

    @cached_property
    def sandwich(self) -> Sandwich:
        sandwich = compute_sandwich(self.problem, self.point, self.expectations)
        steps = np.linalg.solve(sandwich.basis_matrix, self.population.T)
        return sandwich._replace(plain_covariance=steps @ steps.T / steps.shape[1])


def _fit_segments(points: Array, inflation: float = 1.0) -> list[Mode]:
    """Return normal approximations of all the `points`, and of each segment along their first principal component."""
    standardized = (points - points.mean(0)) / points.std(0)
    positions = standardized @ np.linalg.eigh(standardized.T @ standardized)[1][:, -1]
    boundaries = (len(points) * np.array(SEGMENT_QUANTILES)).astype(int)
    modes = []
    for segment in points, *np.split(points[positions.argsort()], boundaries):
        covariance = np.atleast_2d(np.cov(segment.T) + 0.02 * np.cov(points.T))
        modes.append(Mode(segment.mean(0), inflation * np.linalg.cholesky(covariance), math.log(len(segment))))
    return modes


def allow_for_weak_dependence(state: FitState) -> FitState:
    """Return `state`, as a `WeakRecursionState` if its recursion gains little over a constant mean."""
    likelihood = state.problem.likelihood
    objective = likelihood.build_objective()
    scores = objective.evaluate_rows(state.point).compute_eta_gradients()[0, : likelihood.row_count]
    information = state.expectations.compute_weighted_total(state.expectations.moments.sensitivity[:, 0, 0])
    learning_rate = information / (scores @ scores + 1e-9 * information + 1e-300)
    constant = replace(likelihood, predictor=LinearKernelPredictor(1, [PredictorBlock([0])])).build_objective()
    log_level = np.log([np.average(likelihood.t, weights=state.expectations.density_weights[: len(scores)]) + 1e-9])
    constant_value = maximize_newton(constant.compute_curvature, log_level, log_level - 1, log_level + 1, 1e-4, 20)[1]
    if learning_rate * (objective.compute_values([state.point])[0] - constant_value) > MAX_WEAK_GAIN:
        return state
    # The warnings of an optimization along the ridge are omitted, since the covariance allows for it.
    return WeakRecursionState(
        state.problem, state.point, state.expectations, learning_rate, screening_rule=state.screening_rule
    )


def build_weak_target(state: WeakRecursionState, prior: Prior) -> Target:
    """Return the posterior under `prior`, with a proposal for each segment of the ridge."""
    problem = state.problem
    psi_bounds = problem.coordinates.to_psi_bounds(problem.lower, problem.upper)
    target = multiply_by_prior(state.build_target(prior), prior, *psi_bounds)
    modes = _fit_segments(np.linalg.solve(target.basis_matrix, state.population.T).T)
    if prior.specified_indices:
        modes.insert(0, target.modes[0]._replace(log_mass=modes[0].log_mass))
    return replace(target, modes=modes)
