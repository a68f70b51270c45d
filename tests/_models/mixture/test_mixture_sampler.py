"""The exactness and convergence of the Dirichlet-process sampler."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulators.models import simulate_three_components

import rdpd
from rdpd._models.mixture.priors import read_mixture_prior, truncate_prior
from rdpd._models.mixture.sampler import start_chain
from rdpd._models.mixture.surrogate_transition import SurrogateTransitionConfig, configure_transitions
from rdpd._samplers.convergence import compute_ess

SMALL_SAMPLE = np.array([-2.1, -1.4, 0.0, 0.3, 1.6, 2.9])
TRUE_MASSES = [0.4, 0.6]
TRUE_ATOMS = [-2.0, 2.0]


def simulate_two_groups(row_count):
    rng = np.random.default_rng(row_count)
    return rng.normal(rng.choice(TRUE_ATOMS, row_count, p=TRUE_MASSES))


def list_partitions(row_count):
    if not row_count:
        return [()]
    return [(*labels, k) for labels in list_partitions(row_count - 1) for k in range(max(labels, default=-1) + 2)]


def enumerate_posterior(component, scales, concentrations):
    """Return each partition's probability, for atoms uniform on (-2, 2) and uniform `scales` and `concentrations`."""
    atoms = (np.arange(400) + 0.5) / 100 - 2
    densities = component.pdf(SMALL_SAMPLE[:, None, None], atoms, scales[:, None])
    masses = {}
    for labels in list_partitions(6):
        sizes = np.bincount(labels)
        prior = (concentrations ** len(sizes) / special.poch(concentrations, 6)).mean() * special.gamma(sizes).prod()
        clusters = [densities[np.equal(labels, k)].prod(0).mean(1) for k in range(len(sizes))]
        masses[labels] = prior * np.prod(clusters, 0).mean()
    return {labels: mass / sum(masses.values()) for labels, mass in masses.items()}


def build_coarse_config():
    """Return settings that move all atoms in every sweep by a poor surrogate, which the exact test must correct."""
    base = truncate_prior("loc", stats.norm(1, 2), (-2, 2)).prior.build_density()
    return SurrogateTransitionConfig(
        np.zeros(6, int),
        np.zeros(1),
        base,
        1.0,
        sweeps_per_transition=1,
        trajectory_count=1,
        mean_step_count=4,
        split_merge_count=4,
        min_weight=1.0,
        adaptation_sweep_count=200,
    )


@pytest.mark.parametrize("has_transitions", [False, True])
@pytest.mark.parametrize(("family", "has_hyperpriors"), [("norm", False), ("norm", True), ("gumbel_r", False)])
def test_partition_frequencies_match_enumeration(family, has_hyperpriors, has_transitions):
    priors = {"concentration": 1}
    scales = concentrations = np.ones(1)
    if has_hyperpriors:
        priors = {"scale": stats.uniform(0.7, 1), "concentration": stats.uniform(0.2, 3)}
        scales, concentrations = (prior.ppf((np.arange(100) + 0.5) / 100) for prior in priors.values())
    model = rdpd.Mixture(SMALL_SAMPLE, family, bounds=(-2, 2), scale=None if has_hyperpriors else 1)
    # A specified prior on the scale is truncated below the data's resolution, so it is read with finer data.
    prior = read_mixture_prior(priors, SMALL_SAMPLE / 10, model.component, model.scale, model.bounds)
    config = build_coarse_config() if has_transitions else None
    chain = start_chain(SMALL_SAMPLE, model.component, prior, np.random.default_rng(0), config=config)
    partitions = []
    for _ in range(40_000):
        chain.advance(4 if has_transitions else 8)
        order = {}
        partitions.append(tuple(order.setdefault(label, len(order)) for label in chain.get_labels().tolist()))
    counts = pd.Series(partitions).value_counts().to_dict()

    def compute_p_value(exact):
        observed, expected = np.array([[counts.get(key, 0), p * len(partitions)] for key, p in exact.items()]).T
        is_rare = expected < max(10, expected.min() * 1.01)
        return stats.chisquare(*([*x[~is_rare], x[is_rare].sum()] for x in (observed, expected))).pvalue

    assert compute_p_value(enumerate_posterior(getattr(stats, family), scales, concentrations)) > 0.001
    assert compute_p_value(enumerate_posterior(getattr(stats, family), scales, 1.15 * concentrations)) < 1e-6


@pytest.mark.parametrize(("family", "fixed", "bounds"), [("norm", {}, None), ("t", {"df": 4}, (-2, 1.5))])
@pytest.mark.filterwarnings("ignore:divide by zero")  # `sample` suppresses the warning for the log of a bound of 0
def test_surrogate_transitions_preserve_posterior(family, fixed, bounds):
    model = rdpd.Mixture(simulate_two_groups(60), family, fixed, bounds=bounds)
    prior = read_mixture_prior(None, model.y, model.component, None, model.bounds)

    def compute_means_and_errors(config, thin):
        chain = start_chain(model.y, model.component, prior, np.random.default_rng(0), config=config)
        states = [chain.advance(thin) for _ in range(10_500)][500:]
        draws = np.array(
            [[len(atoms), sizes.max(), atoms @ sizes, atoms**2 @ sizes, *scalars] for atoms, sizes, *scalars in states]
        )
        return draws.mean(0), draws.std(0) / np.sqrt(compute_ess(draws[None]))

    config = configure_transitions(model.y, model.component, prior.base, 1.0, 200)
    gibbs_means, gibbs_errors = compute_means_and_errors(None, 20)
    means, errors = compute_means_and_errors(
        config._replace(sweeps_per_transition=1, trajectory_count=3, mean_step_count=6, split_merge_count=6), 1
    )
    assert (np.abs(gibbs_means - means) < 4 * np.hypot(gibbs_errors, errors)).all()


def test_scale_mixes_with_many_rows():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-3, 0, 2.5], 10_000, p=[0.3, 0.5, 0.2]))
    posterior = rdpd.Mixture(y).sample(draws=2000, rng=0)
    assert posterior.rhat().max() < 1.05
    assert posterior.ess()[posterior.names.index("scale")] > 100


def test_one_row_matches_conjugate_posterior():
    posterior = rdpd.Mixture([2.0], scale=1).sample(prior={"loc": stats.norm(), "concentration": 1}, rng=0)
    z = np.array([-1.0, 1.0, 3.0])
    exact = (stats.norm.pdf(z, 1, np.sqrt(1.5)) + stats.norm.pdf(z, 0, np.sqrt(2))) / 2
    draws = posterior.predictive().draws(z)
    assert (np.abs(posterior.predictive().pdf(z) - exact) < 4 * draws.std(0) / np.sqrt(compute_ess(draws[None]))).all()


def test_chains_of_tabulated_family_converge():
    assert rdpd.Mixture(simulate_two_groups(600), "hypsecant").sample(draws=400, rng=0).rhat().max() < 1.05


@pytest.mark.parametrize(("draws", "thin"), [(6, 700), (801, 7)])
def test_draws_do_not_depend_on_chunk_size(draws, thin, monkeypatch):
    model = rdpd.Mixture(simulate_two_groups(30), scale=1)
    expected = model.sample(draws=draws, thin=thin, rng=0).draws
    monkeypatch.setattr("rdpd._models.mixture.sampler.CHUNK_DURATION_NS", 2e4)
    assert np.array_equal(expected, model.sample(draws=draws, thin=thin, rng=0, threads=1).draws)
    assert expected[..., 0].size == draws


@pytest.mark.parametrize("draws", [1, 40, 202])
def test_small_draw_count_gives_trusted_draws(draws):
    posterior = rdpd.Mixture(simulate_three_components(150, np.random.default_rng(0))).sample(draws=draws, rng=0)
    assert posterior.diagnostics.trusted
    assert posterior["scale"].size == draws


def test_specified_thin_is_not_increased_when_chains_disagree():
    with pytest.warns(rdpd.SamplingWarning, match="R-hat"):
        rdpd.Mixture(simulate_three_components(150, np.random.default_rng(0))).sample(draws=100, thin=1, rng=0)
