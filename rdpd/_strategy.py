"""The steps from a model's specification and data to its fitted state or its draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rdpd._core.problem import Problem
from rdpd._core.spec import ModelSpec
from rdpd._estimation.covariance import build_degenerate_fit_error
from rdpd._estimation.optimization import FitState, fit_unscreened
from rdpd._estimation.pipeline import fit_inliers
from rdpd._estimation.posterior_spec import PosteriorSpec, TargetBuilder, build_default_target
from rdpd._estimation.prior_conflict import find_prior_conflict
from rdpd._estimation.tuning import ALPHA_CANDIDATES, ALPHA_RULES, choose_alpha
from rdpd._kernels.simd.design import is_all_within
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._priors.marginal import read_prior
from rdpd._samplers.posterior import PosteriorSamples, SampleOptions, check_draw_limit, draw_posterior
from rdpd._samplers.reweighting import reweight_samples
from rdpd._utils.execution import Executor
from rdpd._utils.validation import read_alpha


class Strategy(Protocol):
    """How a model is fitted and sampled. `FitStrategy` serves every model that has a `Problem`."""

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedModel:
        """Return the point estimate."""

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        """Return the posterior. It may reuse the draws of `previous`, a posterior of fewer rows or another alpha."""


def optimize_problem(problem: Problem) -> FitState:
    """Screen the rows and refit on the inliers if the problem asks for that, and otherwise fit all the rows."""
    return fit_inliers(problem) if problem.screening_alpha else fit_unscreened(problem)


@dataclass(frozen=True)
class FitStrategy:
    """A `Strategy` composed of four steps. Each must be picklable."""

    build_problem: Callable[[ModelSpec, Any, float, bool], Problem]  # from spec, data, alpha and safeguards
    optimize: Callable[[Problem], FitState] = optimize_problem
    build_target: TargetBuilder = build_default_target
    draw: Callable[[PosteriorSpec, SampleOptions, np.random.Generator, Executor], PosteriorSamples] = draw_posterior

    def resolve_alpha(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> float:
        """Return the value of a user's `alpha`: a number, None for the default, or the name of a rule."""
        if not isinstance(alpha, str):
            return spec.default_alpha if alpha is None else read_alpha(alpha)
        if alpha not in ALPHA_RULES:
            raise ValueError(f'alpha must be a number, such as 0.5, or "auto" or "hyvarinen"; got {alpha!r}.')
        return choose_alpha(self.build_problem(spec, data, ALPHA_CANDIDATES[0], safeguards), alpha, Executor(1))

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedModel:
        problem = self.build_problem(spec, data, self.resolve_alpha(spec, data, alpha, safeguards), safeguards)
        state = self.optimize(problem)
        return FittedModel(spec, data, state, None, problem.warnings + state.warnings)

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        safeguards = options.safeguards and options.calibrate
        problem = self.build_problem(spec, data, self.resolve_alpha(spec, data, options.alpha, safeguards), safeguards)
        check_draw_limit(options.draw_count, len(problem.initial_point))
        prior = read_prior(options.prior, problem.coordinates)
        state = self.optimize(problem)
        conflict = find_prior_conflict(state, prior)
        posterior_spec = PosteriorSpec(state, prior, options.calibrate, self.build_target, conflict)
        samples = reweight_samples(previous.samples, posterior_spec, options, rng, executor) if previous else None
        samples = samples or self.draw(posterior_spec, options, rng, executor)
        if not is_all_within(samples.values, 1e307):
            raise build_degenerate_fit_error()
        draw_warnings = () if samples.enumeration else tuple(posterior_spec.diagnose_draws(samples.theta))
        return FittedModel(spec, data, state, samples, problem.warnings + state.warnings + draw_warnings)
