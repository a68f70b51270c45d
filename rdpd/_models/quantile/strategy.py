"""The strategies that fit one quantile, and several one at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rdpd._core.spec import ModelSpec
from rdpd._estimation.check_loss.state import build_check_loss_state
from rdpd._estimation.check_loss.target import build_quantile_target
from rdpd._estimation.optimization import FitState, fit_unscreened
from rdpd._estimation.penalized import fit_penalized
from rdpd._models.quantile.arguments import split_prior
from rdpd._models.quantile.coupling import couple_posteriors
from rdpd._models.quantile.problem import build_median_problem, build_quantile_problem, select_quantile
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._results.posterior import collect_sampling_warnings
from rdpd._samplers.posterior import SampleOptions, check_draw_limit
from rdpd._strategy import FitStrategy
from rdpd._utils.exceptions import DataWarning
from rdpd._utils.execution import Executor, execution_context


def optimize_quantile(problem: Any) -> FitState:
    """Return the optimum of a `QuantileProblem`, with a warning if too few rows are expected beyond the quantile."""
    if not problem.likelihood.alpha or problem.is_inlier is not None:
        state: FitState = build_check_loss_state(problem)
    else:
        state = fit_penalized(problem, learns_prior=False) if problem.smoothness.spans else fit_unscreened(problem)
    total = float(problem.likelihood.counts.sum())
    coefficient_count = problem.design.rank - problem.smoothness.coefficient_count
    tail = min(problem.tau, 1 - problem.tau)
    if total * tail >= coefficient_count - 1e-9:
        return state
    warning = DataWarning(
        f"Too few rows lie in the tail: of {total:g}, only {total * tail:.3g} are expected beyond quantile "
        f"{problem.tau:g}, for {coefficient_count} coefficients. The fit follows the most extreme rows, and intervals "
        f"are approximate. Use at least {math.ceil(coefficient_count / tail - 1e-9):,} rows, or a quantile nearer 0.5."
    )
    return replace(state, warnings=(warning, *state.warnings))


class QuantileStrategy(FitStrategy):
    """The strategy of one quantile. It applies a rule for choosing alpha to the median, and never reuses draws."""

    def resolve_alpha(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> float:
        return FitStrategy(build_median_problem).resolve_alpha(spec, data, alpha, safeguards)

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        return super().sample(spec, data, options, rng, executor)


QUANTILE_STRATEGY = QuantileStrategy(build_quantile_problem, optimize_quantile, build_quantile_target)


@dataclass(frozen=True, eq=False)
class MultiQuantileFit(FittedModel):
    """The fits of several quantiles to the same rows. Its own `state` and `samples` are the first one's."""

    members: Sequence[FittedModel] = ()

    @classmethod
    def from_members(cls, spec: ModelSpec, members: Sequence[FittedModel]) -> Self:
        first, *others = members
        warnings = (w for fit in others for w in (collect_sampling_warnings(fit) if fit.samples else fit.warnings))
        return cls(spec, first.data, first.state, first.samples, (*first.warnings, *warnings), members)

    @cached_property
    def coupled_members(self) -> Sequence[FittedModel]:
        """The members with draws from their joint posterior."""
        with execution_context():
            return couple_posteriors(self.members)


class MultiQuantileStrategy:
    """The strategy of a tuple of quantiles. It fits or samples each by `QUANTILE_STRATEGY`."""

    def fit(self, spec: ModelSpec, data: Any, alpha: Any, safeguards: bool) -> FittedModel:
        specs = [select_quantile(spec, tau) for tau in spec.predictor.quantile]
        return MultiQuantileFit.from_members(spec, [QUANTILE_STRATEGY.fit(s, data, alpha, safeguards) for s in specs])

    def sample(
        self,
        spec: ModelSpec,
        data: Any,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        quantiles = spec.predictor.quantile
        check_draw_limit(options.draw_count, len(quantiles) * spec.predictor.blocks[-1].span.stop)
        members = [
            QUANTILE_STRATEGY.sample(select_quantile(spec, tau), data, options._replace(prior=prior), rng, executor)
            for tau, prior in zip(quantiles, split_prior(options.prior, quantiles))
        ]
        return MultiQuantileFit.from_members(spec, members)
