"""The predictions and row diagnostics of a fitted mixture."""

from typing import Any

import numpy as np
from scipy import special

from rdpd._models.mixture.density import MixtureDensity, evaluate_in_chunks
from rdpd._models.mixture.strategy import FittedMixture
from rdpd._postestimation.methods import PostEstimation
from rdpd._postestimation.posterior_terms import compute_marginal_log_prior
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.execution import Executor
from rdpd._utils.labeling import attach_index

NODE_SPACING = 0.1  # between a component's quadrature nodes, in the log odds of its quantiles
CHUNK_ELEMENTS = 1 << 18  # atoms times rows
OUTLIER_DRAW_COUNT = 50  # over which a row's tail probability is averaged


def _compute_leave_one_out_log_densities(mixture: MixtureDensity, y: Array) -> Array:
    """Return the log density of each value of `y` without its own contribution, since an outlier has its own component.

    Each row removes its mass of 1 / len(y) from the components, in proportion to their responsibilities for it.
    """
    kernel = mixture.component.build_kernel()

    def evaluate_chunk(chunk: Array) -> Array:
        log_table = kernel.compute_log_density_table(chunk, mixture.atoms, mixture.scales[0])
        log_maxima = log_table.max(0)
        densities = np.exp(log_table - log_maxima)
        masses = mixture.masses[:, None] * (len(y) - densities / (mixture.masses @ densities)).clip(0) / (len(y) - 1)
        return log_maxima + np.log((masses * densities).sum(0))

    return evaluate_in_chunks(evaluate_chunk, y, CHUNK_ELEMENTS // len(mixture.atoms))


def _select_empirical_mixtures(fitted: FittedMixture) -> list[MixtureDensity]:
    """Return mixtures whose masses are fractions of the rows: the estimate, or the partitions of some draws."""
    if not fitted.samples:
        return [fitted.state.distribution]
    draws = fitted.samples.mixtures
    return [
        MixtureDensity.from_common_scale(
            fitted.state.distribution.component,
            draws.atoms[index],
            draws.cluster_sizes[index] / fitted.data.row_count,
            draws.scales[index],
        )
        for index in select_stratified_indices(len(draws.scales), OUTLIER_DRAW_COUNT)
    ]


def flag_outliers(fitted: FittedMixture, rate: float) -> Any:
    """Return whether less than `rate` of the mixture has a density below each row's leave-one-out density."""
    y = fitted.data.y
    if len(y) < 2:
        return _repeat_for_rows(fitted, False, {})
    # The nodes resolve tail probabilities down to rate / 100.
    tails = special.expit(np.arange(-NODE_SPACING / 2, np.log(rate / 100) - 2, -NODE_SPACING))
    standard = fitted.state.distribution.component.standard
    nodes = np.append(standard.ppf(tails), standard.isf(tails))
    node_masses = np.tile(NODE_SPACING * tails * (1 - tails), 2)
    mixtures = _select_empirical_mixtures(fitted)
    total = np.zeros(len(y))
    for mixture in Executor(1).track_progress(mixtures, len(mixtures), "Flagging outliers"):
        levels = mixture.logpdf((mixture.atoms[:, None] + mixture.scales[0] * nodes).ravel())
        order = np.argsort(levels)
        masses = np.outer(mixture.masses, node_masses).ravel()[order]
        log_densities = _compute_leave_one_out_log_densities(mixture, y)
        total += np.interp(log_densities, levels[order], masses.cumsum() - masses / 2, left=0)
    return attach_index(total / len(mixtures) < rate, fitted.data.index)


def _repeat_for_rows(fitted: FittedMixture, value: Any, arguments: dict[str, Any]) -> Any:
    """Return `value`, a scalar or an interval, once for each fitted row. `arguments` must describe no new rows."""
    if any(argument is not None for argument in arguments.values()):
        raise TypeError("A mixture has no covariates to predict from. Call this method without them.")
    values = np.full((fitted.data.row_count, *np.shape(value)), value)
    return attach_index(values, fitted.data.index, ["lower", "upper"])


def compute_weights(fitted: FittedMixture) -> Any:
    """Return 1 for each row, since alpha is 0."""
    return _repeat_for_rows(fitted, 1.0, {})


def predict_means(fitted: FittedMixture, /, clean: bool, **arguments: Any) -> Any:
    """Return the mean of a new observation for each row. A mixture rejects no row, so `clean` has no effect."""
    return _repeat_for_rows(fitted, fitted.state.distribution.mean(), arguments)


def predict_intervals(fitted: FittedMixture, /, level: float, kind: str, **arguments: Any) -> Any:
    """Return equal-tailed limits of a new observation for each row."""
    if kind != "observation":
        raise build_unknown_name_error("kind for a mixture", kind, ["observation"])
    return _repeat_for_rows(fitted, fitted.state.distribution.ppf([(1 - level) / 2, (1 + level) / 2]), arguments)


def compute_log_densities(fitted: FittedMixture) -> Array:
    """Return the log density of each row under each draw, shaped (draws, rows)."""
    draws = fitted.samples.mixtures
    return fitted.state.distribution.component.build_kernel().compute_mixture_log_densities(
        fitted.data.y, draws.atoms, draws.masses, draws.scales
    )


def compute_log_priors(fitted: FittedMixture) -> dict[str, Array]:
    """Return the log prior density of each draw of the scale and the concentration, unless that one is fixed."""
    prior = fitted.samples.prior
    draws = fitted.samples.mixtures
    parameters = {"scale": (prior.scale, draws.scales), "concentration": (prior.concentration, draws.concentrations)}
    return {
        name: compute_marginal_log_prior(marginal.prior, 0, values[:, None])
        for name, (marginal, values) in parameters.items()
        if not isinstance(marginal, float)
    }


def draw_replicates(fitted: FittedMixture, row_indices: Array, rng: np.random.Generator) -> Array:
    """Return a value from each draw's mixture for each of `row_indices`, shaped (draws, indices)."""
    draws = fitted.samples.mixtures
    replicates = fitted.state.distribution.component.standard.rvs((len(draws.scales), len(row_indices)), rng)
    replicates *= draws.scales[:, None]
    for values, atoms, masses in zip(replicates, draws.atoms, draws.masses):
        values += rng.choice(atoms, len(values), p=masses / masses.sum())
    return replicates


MIXTURE_POSTESTIMATION = PostEstimation(
    compute_weights=compute_weights,
    flag_outliers=flag_outliers,
    compute_log_densities=compute_log_densities,
    compute_log_priors=compute_log_priors,
    draw_replicates=draw_replicates,
    predict=predict_means,
    predict_interval=predict_intervals,
)
