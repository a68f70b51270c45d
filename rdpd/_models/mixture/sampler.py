"""Runs the compiled chains, and converts their partitions into draws of the mixing distribution."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rdpd._kernels.simd.mixture import Chain, SurrogateTransitionChain
from rdpd._models.mixture.component import MAX_ATOMS, Component, build_atom_limit_error
from rdpd._models.mixture.priors import MixturePrior, TruncatedPrior
from rdpd._models.mixture.scale import compute_scale_range, cross_validate_scale
from rdpd._models.mixture.surrogate_transition import SurrogateTransitionConfig, configure_transitions
from rdpd._samplers.convergence import compute_rhat
from rdpd._samplers.posterior import MAX_DRAW_ELEMENTS
from rdpd._samplers.samples import get_chain_count
from rdpd._utils.arrays import Array, select_stratified_indices
from rdpd._utils.execution import CHUNK_DURATION_NS, Executor

MIN_WARMUP_SWEEPS = 500  # per chain
MIN_DIAGNOSTIC_STATES = 1000  # over all chains, however few draws are requested
THINNING_FACTORS = 1, 3, 9  # multiples of the default thinning, tried in turn; the earlier runs serve as warm-up
MAX_RHAT = 1.1


class MixtureDraws(NamedTuple):
    """Arrays with a row for each draw, one chain after another. Rows are padded with atoms of zero mass."""

    atoms: Array
    masses: Array
    scales: Array
    concentrations: Array
    cluster_sizes: Array  # the number of observations assigned to each atom

    def select_mixtures(self, max_count: int) -> tuple[Array, Array, Array]:
        """Return the atoms, masses and scales of up to `max_count` evenly spread draws."""
        indices = select_stratified_indices(len(self.scales), max_count)
        return self.atoms[indices], self.masses[indices], self.scales[indices]


def _initialize_hyperparameter(prior: TruncatedPrior | float, value: float | None) -> tuple[float, Any, Any]:
    """Return a chain's initial value (by default the median), and the prior density and bounds of its logarithm."""
    if isinstance(prior, float):
        return prior, None, (0.0, 0.0)
    lower, median, upper = prior.compute_quantiles(np.array([1e-6, 0.5, 1 - 1e-6]))
    initial_value = median if value is None else np.clip(value, lower, upper)
    return float(initial_value), prior.prior.build_density(), tuple(np.log(prior.bounds).tolist())


def start_chain(
    y: Array,
    component: Component,
    prior: MixturePrior,
    rng: np.random.Generator,
    scale_estimate: float | None = None,
    config: SurrogateTransitionConfig | None = None,
) -> Any:
    """Return a chain with a random initial scale and partition, so that R-hat can reveal dependence on them."""
    base = prior.base
    if isinstance(prior.scale, TruncatedPrior):
        scale_estimate = scale_estimate or 0.4 * compute_scale_range(y, component, base.bounds)[1]
        scale_estimate *= rng.uniform(0.7, 1.1)
    scale = _initialize_hyperparameter(prior.scale, scale_estimate)
    atoms, labels = component.initialize_atoms(y, scale[0], base.bounds, rng.uniform(1.5, 2.5), rng.random())
    create_chain = Chain if config is None else partial(SurrogateTransitionChain, config)
    return create_chain(
        component.build_kernel(),
        component.width,
        y,
        labels,
        atoms,
        min(MAX_ATOMS, len(y)) + 1,
        (base.prior.build_density(), *base.bounds, partial(base.draw_values, rng=rng)),
        scale,
        _initialize_hyperparameter(prior.concentration, None),
        rng,
    )


def _draw_mixing_distributions(states: list[Any], base: TruncatedPrior, rng: np.random.Generator) -> MixtureDraws:
    """Return a mixing distribution for each of the chains' `states`.

    Given a partition, the masses are Dirichlet, and the mass outside the clusters is an independent Dirichlet process.
    """
    locations, sizes, scales, concentrations = zip(*states)
    concentration = np.array(concentrations)
    # The last stick takes the remainder, which keeps the mean exact; on average it is under e^-5 of the sticks' total.
    stick_count = min(int(5 * concentration.mean()) + 3, 200)
    sticks = rng.beta(1, concentration[:, None], (len(states), stick_count))
    sticks[:, -1] = 1
    sticks[:, 1:] *= np.cumprod(1 - sticks[:, :-1], 1)
    cluster_counts = np.array([len(row) for row in sizes])
    is_cluster = np.arange(cluster_counts.max()) < cluster_counts[:, None]
    atoms = np.full(is_cluster.shape, locations[0][0])
    atoms[is_cluster] = np.concatenate(locations)
    cluster_sizes = np.zeros(is_cluster.shape, np.intc)
    cluster_sizes[is_cluster] = np.concatenate(sizes)
    masses = rng.gamma(cluster_sizes)  # 0 for the padding
    atoms = np.hstack([base.draw_values(sticks.size, rng).reshape(sticks.shape), atoms])
    masses = np.hstack([rng.gamma(concentration)[:, None] * sticks, masses])
    cluster_sizes = np.pad(cluster_sizes, [(0, 0), (stick_count, 0)])
    return MixtureDraws(atoms, masses / masses.sum(1, keepdims=True), np.array(scales), concentration, cluster_sizes)


def _diagnose_chains(draws: MixtureDraws, y: Array, component: Component, chain_count: int) -> str | None:
    """Return a message if R-hat is too large for the density or the scale. The cluster count is weakly identified."""
    points = np.sort(y)[select_stratified_indices(len(y), 16)]
    density = np.exp(
        component.build_kernel().compute_mixture_log_densities(points, draws.atoms, draws.masses, draws.scales)
    )
    if (rhat := compute_rhat(density.reshape(chain_count, -1, len(points))).max()) > MAX_RHAT:
        return f"The chains disagree about the density (R-hat {rhat:.2f}). Increase draws or thin."
    if np.ptp(draws.scales) and (rhat := compute_rhat(draws.scales.reshape(chain_count, -1, 1))[0]) > MAX_RHAT:
        return (
            f"The chains agree about the density, but not about the scale (R-hat {rhat:.2f}), which is confounded "
            "with the spread of the atoms. Give scale=, such as that of fit(), or increase thin."
        )
    return None


def _count_clusters(chains: list[Any]) -> int:
    """Return the largest current number of clusters among `chains`."""
    return max(len(chain.advance(0)[0]) for chain in chains)


def _run_chains(
    chains: list[Any], warmup: int, state_count: int, thin: int, cost_ns: float, is_threaded: bool, executor: Executor
) -> list[Any]:
    """Return `state_count` states of each chain in turn, `thin` sweeps apart and after `warmup` sweeps.

    `cost_ns` is the duration of a sweep for each cluster.
    """
    states: list[list[Any]] = [[] for _ in chains]

    def advance_chain(chain_index: int, sweeps: range) -> None:
        sweep = sweeps.start
        while sweep < sweeps.stop:
            next_recorded_sweep = warmup + thin * (len(states[chain_index]) + 1)
            sweep_count = min(next_recorded_sweep, sweeps.stop) - sweep
            try:
                state = chains[chain_index].advance(sweep_count)
            except OverflowError:
                raise build_atom_limit_error(chains[chain_index].advance(0)[2]) from None
            sweep += sweep_count
            if sweep == next_recorded_sweep:
                states[chain_index].append(state)

    # Chunks are measured in sweeps, not draws, so that a large `thin` doesn't delay a keyboard interrupt.
    chunk_size = int(max(1, 4 * CHUNK_DURATION_NS / (_count_clusters(chains) + 10) / cost_ns))
    starts = range(0, warmup + state_count * thin, chunk_size)
    for start in executor.track_progress(starts, len(starts), "Sampling"):
        advance_chunk = partial(advance_chain, sweeps=range(start, min(start + chunk_size, starts.stop)))
        executor.map(advance_chunk, range(len(chains)), None, np.inf if is_threaded else 0)
    return [state for chain_states in states for state in chain_states]


def draw_mixtures(
    y: Array,
    component: Component,
    prior: MixturePrior,
    draw_count: int,
    thin: int | None,
    rng: np.random.Generator,
    executor: Executor,
) -> tuple[MixtureDraws, str | None]:
    """Return the draws, and any reason not to trust them.

    If `thin` is None, the chains run for long enough to estimate R-hat, and are extended if it is too large.
    """
    y = rng.permutation(np.sort(y))  # Sorting makes the draws independent of the order of the rows.
    is_scale_known = isinstance(prior.scale, float)
    scale_estimate = config = None
    if not is_scale_known and len(y) > 500:
        # Given the labels of many rows the scale barely moves, so it needs surrogate transitions.
        scale_estimate = cross_validate_scale(y, component, prior.base.bounds, executor, is_coarse=True)
        config = configure_transitions(y, component, prior.base, scale_estimate, MIN_WARMUP_SWEEPS)
    streams = rng.spawn(get_chain_count(draw_count))
    chains = [start_chain(y, component, prior, stream, scale_estimate, config) for stream in streams]
    if draw_count * _count_clusters(chains) > MAX_DRAW_ELEMENTS:
        raise ValueError(
            f"draws times components is limited to {MAX_DRAW_ELEMENTS:,}; got {draw_count:,} times about "
            f"{_count_clusters(chains)}. Reduce draws, or use a larger scale."
        )
    state_count = (draw_count if thin else max(draw_count, MIN_DIAGNOSTIC_STATES)) // len(chains)
    default_thin = min(max((2000 if is_scale_known else 15_000) // len(y), 1), 10)
    intervals = [thin or 1] if thin or not component.is_fast else [factor * default_thin for factor in THINNING_FACTORS]
    warmup = max(MIN_WARMUP_SWEEPS, state_count * intervals[0] // 4)
    row_cost_ns = 10 if config else 5
    cost_ns = row_cost_ns * len(y) + 200 if component.is_fast else 500 * len(y) + 1e5
    for interval in intervals:
        # A density that may call Python gains nothing from threads, and in one it would not receive an interrupt.
        states = _run_chains(chains, warmup, state_count, interval, cost_ns, component.family.is_compiled, executor)
        warmup = 0
        draws = _draw_mixing_distributions(states, prior.base, rng)
        if not (problem := _diagnose_chains(draws, y, component, len(chains))):
            break
    indices = np.arange(draw_count) * len(states) // draw_count
    return MixtureDraws(*(values[indices] for values in draws)), problem
