"""The closed-form post-estimation of a finite Markov chain."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import linalg, special

from rdpd._models.series.forecast import read_forecast_arguments
from rdpd._postestimation.fitted_model import PREDICTION_DRAW_COUNT, FittedModel
from rdpd._results.estimate import Estimate
from rdpd._results.posterior import Posterior
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.execution import Executor

if TYPE_CHECKING:
    import pandas as pd

JEFFREYS_CONCENTRATION = 0.5  # of the default Dirichlet prior


def to_matrices(psi: Array) -> Array:
    """Return transition matrices, from each state's log odds of every destination against the first."""
    state_count = math.isqrt(psi.shape[-1]) + 1
    log_odds = psi.reshape(*psi.shape[:-1], state_count, state_count - 1)
    return special.softmax(np.concatenate([np.zeros_like(log_odds[..., :1]), log_odds], -1), -1)


def to_log_odds(log_matrices: Array) -> Array:
    """Return psi, from the logs of transition matrices whose rows need not be normalized."""
    return (log_matrices[..., 1:] - log_matrices[..., :1]).reshape(*log_matrices.shape[:-2], -1)


@dataclass(frozen=True, eq=False)
class FittedChain(FittedModel):
    concentrations: Array | None = None  # of the Dirichlet posteriors, if the draws came from those

    def compute_matrices(self) -> Array:
        """Return the transition matrix at each draw, or at the estimate, shaped (draws, states, states)."""
        return to_matrices(self.coordinates.to_psi(self.samples.theta if self.samples else self.state.point[None]))

    @property
    def covariance_factor(self) -> Array:
        """A square root of the multinomial covariance. A state with a frequency of 0 uses its smoothed counts."""
        blocks = []
        for counts in self.data.counts:
            smoothed = counts if counts.all() else counts + JEFFREYS_CONCENTRATION
            frequencies = smoothed / smoothed.sum()
            blocks.append(((np.eye(len(counts)) - frequencies[:, None]) * np.sqrt(frequencies / smoothed.sum()))[1:])
        return linalg.block_diag(*blocks)

    @cached_property
    def map_estimate(self) -> tuple[Array, Array]:
        if self.concentrations is None:
            return super().map_estimate
        modes = (self.concentrations - 1).clip(1e-300)
        return (modes / modes.sum(1, keepdims=True))[:, 1:].ravel(), to_log_odds(np.log(modes))


def compute_jeffreys_intervals(fitted: FittedChain, level: float) -> Array:
    successes = fitted.data.counts[:, 1:].ravel()
    failures = (fitted.data.counts.sum(1, keepdims=True) - fitted.data.counts[:, 1:]).ravel()
    lower, upper = special.betaincinv(
        successes + JEFFREYS_CONCENTRATION, failures + JEFFREYS_CONCENTRATION, [[(1 - level) / 2], [(1 + level) / 2]]
    )
    return np.column_stack([np.where(successes, lower, 0), np.where(failures, upper, 1)])


def forecast_chain(fitted: FittedChain, /, steps: int, level: float, rng: Any, **future: Any) -> "pd.DataFrame":
    """Return each state's probability at each step, with limits. An estimate's come from the Jeffreys posterior."""
    import pandas as pd

    index = read_forecast_arguments(fitted, steps, future)[0]
    matrices = fitted.compute_matrices()
    if fitted.samples:
        sampled_matrices = matrices[select_stratified_indices(len(matrices), 4 * PREDICTION_DRAW_COUNT)]
    else:
        shape = (PREDICTION_DRAW_COUNT, *matrices.shape[1:])
        gammas = np.random.default_rng(rng).standard_gamma(fitted.data.counts + JEFFREYS_CONCENTRATION, shape)
        sampled_matrices = gammas / gammas.sum(-1, keepdims=True)
    probabilities = sampled = np.eye(len(fitted.data.states))[None, None, int(fitted.data.y[-1])]
    gap_length = int(fitted.data.gap_lengths[-1])
    probabilities = probabilities @ np.linalg.matrix_power(matrices, gap_length)
    sampled = sampled @ np.linalg.matrix_power(sampled_matrices, gap_length)
    records = []
    for _ in Executor(1).track_progress(range(steps), steps, "Forecasting"):
        probabilities = probabilities @ matrices
        sampled = sampled @ sampled_matrices
        limits = np.quantile(sampled[:, 0], [(1 - level) / 2, (1 + level) / 2], axis=0)
        records.append(np.concatenate([probabilities.mean((0, 1)), *limits]))
    return pd.DataFrame(records, index, pd.MultiIndex.from_product([["mean", "lower", "upper"], fitted.data.states]))


class ChainResultMixin:
    fitted: Any

    @property
    def transition_matrix(self) -> "pd.DataFrame":
        """DataFrame of shape (states, states): The estimate or posterior mean of each transition's probability."""
        import pandas as pd

        states = pd.Index(self.fitted.data.states)
        return pd.DataFrame(self.fitted.compute_matrices().mean(0), states.rename("from"), states.rename("to"))


class ChainEstimate(ChainResultMixin, Estimate):
    """An `Estimate` of a transition matrix, with a multinomial covariance and Jeffreys intervals."""


class ChainPosterior(ChainResultMixin, Posterior):
    """A `Posterior` over transition matrices."""
