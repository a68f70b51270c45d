"""The closed-form estimate and posterior of a finite Markov chain.

The model can match the observed frequencies exactly, so they minimize the divergence at every alpha. Its calibrated
posterior is therefore the ordinary one, a Dirichlet distribution for each state.
"""

import functools
from typing import Any

import numpy as np
from scipy import special

from rdpd._core.likelihood import Likelihood, LinearKernelPredictor, PredictorBlock
from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.expectations import Expectations, compute_expectations
from rdpd._estimation.optimization import FitState
from rdpd._estimation.posterior_spec import PosteriorSpec
from rdpd._kernels.marginals import Transform
from rdpd._models.series.chain_results import JEFFREYS_CONCENTRATION, FittedChain, to_log_odds, to_matrices
from rdpd._models.series.coordinates import AnalyticCoordinates
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._priors.marginal import read_prior
from rdpd._samplers.posterior import PosteriorSamples, SampleOptions, check_draw_limit
from rdpd._samplers.samples import Diagnostics
from rdpd._strategy import FitStrategy
from rdpd._utils.arrays import Array, pad_columns
from rdpd._utils.exceptions import format_items
from rdpd._utils.execution import Executor
from rdpd._utils.validation import read_numbers


class _ClosedFormState(FitState):
    """A state that computes its expectations on first use. They are costly, and the closed forms don't need them."""

    def __init__(self, problem: Problem, point: Array) -> None:
        vars(self).update(problem=problem, point=point)

    @functools.cached_property
    def expectations(self) -> Expectations:  # type: ignore[override]
        return compute_expectations(self.problem.likelihood, self.point)._replace(ridge=1e-8 * np.eye(len(self.point)))


def _to_probabilities(psi: Array) -> Array:
    return to_matrices(psi)[..., 1:].reshape(psi.shape)


def build_chain_problem(spec: ModelSpec, data: Any, alpha: float, safeguards: bool) -> Problem:
    state_count = len(data.states)
    names = [f"p[{a}->{b}]" for a in data.states for b in data.states[1:]]
    # A linear predictor's parameters must be consecutive in theta, but users read the matrix by rows.
    matrix = np.eye(len(names))[np.arange(len(names)).reshape(-1, state_count).T.ravel()]
    indicators = pad_columns(*(data.y[:-1] == code for code in range(state_count)))
    blocks = [PredictorBlock(range(j, j + state_count), indicators) for j in range(0, len(names), state_count)]
    transforms = [Transform.IDENTITY] * len(names)
    return Problem(
        Likelihood(
            spec.family, alpha, LinearKernelPredictor(len(names), blocks), data.y[1:], frequencies=data.frequencies
        ),
        AnalyticCoordinates(names, np.zeros(len(names)), matrix, transforms, joint_transform=_to_probabilities),
        to_log_odds(np.log(data.counts + JEFFREYS_CONCENTRATION)) @ matrix,
        np.full(len(names), -np.inf),
        np.full(len(names), np.inf),
    )


def _read_concentrations(prior: Any, states: list[Any]) -> Array:
    """Return the Dirichlet concentrations that `prior` gives, shaped (states, states)."""
    values = read_numbers(prior.reindex(states, columns=states) if hasattr(prior, "columns") else prior, "prior")
    shape = (len(states), len(states))
    if values.shape not in ((), shape) or not ((values > 0) & np.isfinite(values)).all():
        raise ValueError(
            f"Dirichlet concentrations in prior must be positive: one number, or a {shape[0]} by {shape[1]} matrix "
            f"over the states {format_items(states)}; got {prior!r}."
        )
    return np.full(shape, values)


def _compute_log_dirichlet(concentrations: Array, batch: Any) -> Array:
    """Return the log prior density of a `batch` of the user's parameters."""
    probabilities = batch.columns.T.reshape(-1, len(concentrations), len(concentrations) - 1)
    matrices = np.concatenate([1 - probabilities.sum(-1, keepdims=True), probabilities], -1)
    constant = special.gammaln(concentrations.sum(1)).sum() - special.gammaln(concentrations).sum()
    return special.xlogy(concentrations - 1, matrices.clip(1e-300)).sum((1, 2)) + constant


class ChainStrategy(FitStrategy):
    """A strategy that uses the closed forms where they hold. It never reweights the draws of a previous posterior."""

    def _build_state(self, spec: ModelSpec, data: Any, alpha: Any, counts: Array) -> FitState:
        """Return the state at the frequencies of `counts`. No alpha has a lower error, so "auto" gives the default."""
        alpha = self.resolve_alpha(spec, data, None if alpha == "auto" else alpha, False)
        problem = self.build_problem(spec, data, alpha, False)
        return _ClosedFormState(problem, to_log_odds(np.log(counts)) @ problem.coordinates.matrix)

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedChain:
        return FittedChain(spec, data, self._build_state(spec, data, alpha, data.counts + 1e-300))

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedChain:
        prior = options.prior
        prior = JEFFREYS_CONCENTRATION if isinstance(prior, str) and prior == "jeffreys" else prior
        is_dirichlet = not (prior is None or callable(prior) or isinstance(prior, dict | str))
        concentrations = _read_concentrations(prior if is_dirichlet else JEFFREYS_CONCENTRATION, data.states)
        prior = functools.partial(_compute_log_dirichlet, concentrations) if is_dirichlet else prior
        if not (options.calibrate and options.method == "auto" and (is_dirichlet or prior is None)):
            fitted = super().sample(spec, data, options._replace(prior=prior), rng, executor)
            return FittedChain(spec, data, fitted.state, fitted.samples, fitted.warnings)
        check_draw_limit(options.draw_count, data.counts[:, 1:].size)
        concentrations = concentrations + data.counts
        state = self._build_state(spec, data, options.alpha, concentrations)
        coordinates = state.problem.coordinates
        # A gamma draw of small shape underflows, but its log doesn't.
        shape = (options.draw_count, *concentrations.shape)
        log_gammas = (
            np.log(rng.standard_gamma(concentrations + 1, shape)) - rng.standard_exponential(shape) / concentrations
        )
        theta = to_log_odds(log_gammas) @ coordinates.matrix
        posterior_spec = PosteriorSpec(state, read_prior(prior, coordinates), True, self.build_target)
        samples = PosteriorSamples(options, coordinates.to_user(theta), Diagnostics("exact"), theta, posterior_spec)
        return FittedChain(spec, data, state, samples, concentrations=concentrations)
