"""Projections on families, candidates and mixtures, and distances from them."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats

import rdpd
from rdpd.misspec import project

UNIT_SCALE = {"scale": 1}


def build_normal_mixture(second_weight, second_mean):
    return stats.Mixture(
        [stats.Normal(mu=0.0), stats.Normal(mu=second_mean)], weights=[1 - second_weight, second_weight]
    )


@pytest.mark.parametrize(
    ("truth", "family", "fixed", "expected"),
    [
        (stats.t(5, 3, 2), "norm", None, [3, 2 * np.sqrt(5 / 3)]),
        (stats.norm(4e3, 1e-3), "laplace", None, [4e3, 1e-3 * np.sqrt(2 / np.pi)]),
        (stats.gamma(0.5, scale=1e-9), "expon", None, [0.5e-9]),
        (stats.gamma(3), "lognorm", None, [np.sqrt(special.polygamma(1, 3)), np.exp(special.digamma(3))]),
        (stats.nbinom(3, 0.2), "poisson", None, [12]),
        (stats.betabinom(10, 2, 6), "binom", {"n": 10}, [0.25]),
        (stats.beta(0.7, 2), "beta", None, [0.7, 2]),
        (stats.uniform(1, 1), "pareto", None, [1 / (2 * np.log(2) - 1), 1]),
        (stats.expon(), "rayleigh", None, [1]),
        (stats.t(4), "t", None, [4, 0, 1]),
    ],
)
def test_params_match_closed_form(truth, family, fixed, expected):
    projection = project(truth, family, fixed)
    assert projection.params == pytest.approx(expected, rel=2e-6, abs=1e-6 if 0 in expected else 0)
    assert not projection.ties


def test_sample_projection_matches_point_estimates():
    y = np.random.default_rng(0).gamma(2, size=501)
    projection = project(pd.Series(y), "norm")
    assert projection.params == pytest.approx([y.mean(), y.std()], abs=1e-6)
    assert np.isnan(projection.kl)
    assert projection.cross_entropy == pytest.approx(-stats.norm.logpdf(y, y.mean(), y.std()).mean())
    assert projection.affinity(stats.norm(2, 2)) == pytest.approx(
        np.sqrt(stats.norm.pdf(y, 2, 2) / projection.distribution.pdf(y)).mean()
    )
    assert project(y, "laplace").params[0] == pytest.approx(np.median(y), abs=1e-6)
    assert project(y, "norm", alpha=0.5).params == pytest.approx(
        rdpd.IID(y).fit(0.5, safeguards=False).params, abs=1e-4
    )
    assert project(y, "mixture").distribution.atoms == pytest.approx(rdpd.Mixture(y, scale=1).fit().atoms)


def test_robust_projection_downweights_contamination():
    truth = build_normal_mixture(0.1, 4.0)
    alpha = 0.5

    def compute_gradient(loc):
        # For unit normals, E f^alpha is a normal density in the difference between the means.
        return sum(
            weight * (mean - loc) * np.exp(-alpha * (mean - loc) ** 2 / (2 + 2 * alpha))
            for weight, mean in [(0.9, 0), (0.1, 4)]
        )

    assert project(truth, "norm", UNIT_SCALE).params == pytest.approx([0.4], abs=1e-6)
    projection = project(truth, "norm", UNIT_SCALE, alpha)
    assert projection.params == pytest.approx([optimize.brentq(compute_gradient, -1, 1)], abs=1e-6)
    f = projection.distribution.pdf
    g = truth.pdf
    divergence = integrate.quad(lambda y: f(y) ** 1.5 - 3 * g(y) * f(y) ** 0.5 + 2 * g(y) ** 1.5, -15, 15)[0]
    assert projection.divergence == pytest.approx(divergence, abs=1e-8)


def test_tied_optima_in_family_are_listed():
    with pytest.warns(rdpd.RootWarning, match="equally close"):
        projection = project(build_normal_mixture(0.5, 12.0), "norm", UNIT_SCALE, alpha=1)
    assert [projection.params[0], *(tie.params[0] for tie in projection.ties)] == pytest.approx([0, 12], abs=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_mixture_projection_recovers_truth_in_model(alpha):
    projection = project(stats.norm(1, 1.5), "mixture", alpha=alpha)
    z = np.linspace(-3, 5, 9)
    assert projection.distribution.pdf(z) == pytest.approx(stats.norm.pdf(z, 1, 1.5), abs=2e-5)
    assert projection.divergence < 1e-7


def test_mixture_projection_minimizes_divergence_at_its_alpha():
    truth = stats.gamma(3)
    projection, kl_projection = (project(truth, "mixture", alpha=alpha, bounds=(0, 4)) for alpha in (0.5, 0))
    assert project(truth, candidates=[kl_projection.distribution, projection.distribution], alpha=0.5).params == [1]
    assert project(truth, candidates=[kl_projection.distribution, projection.distribution]).params == [0]


def test_divergent_and_tail_dominated_integrals_are_accurate():
    projection = project(stats.t(5), "norm", UNIT_SCALE)
    assert projection.affinity(stats.norm(1, 1)) == np.inf
    assert projection.weighted_l1(stats.norm(1, 1)) == np.inf
    assert projection.least_affinity(stats.norm(1, 1)) == pytest.approx((1, 0), abs=1e-6)
    assert projection.excess_kl(stats.expon()) == np.inf
    assert project(stats.t(2.2), candidates=[stats.norm()]).cross_entropy == pytest.approx(5.5 + 0.9189385332, rel=1e-7)
    assert project(stats.norm(0, 2), "norm", UNIT_SCALE).affinity(stats.norm(10, 1), 1) == pytest.approx(
        np.exp(150), rel=1e-5
    )
    assert project(stats.cauchy(), "norm", alpha=0.5).kl == np.inf
    with pytest.raises(ValueError, match="infinitely far"):
        project(stats.cauchy(), "norm")


def test_bound_includes_mixtures_of_region():
    """Each member has an affinity below 1, but their equally weighted mixture has an affinity above 1."""
    projection = project(stats.norm(0, 1.3), "norm", UNIT_SCALE)
    region = [stats.norm(-1, 1), stats.norm(1, 1)]
    mixture_affinity = integrate.quad(
        lambda y: np.sqrt(np.cosh(y) * np.exp(-0.5)) * stats.norm.pdf(y, 0, 1.3), -20, 20
    )[0]
    assert max(map(projection.affinity, region)) < 1 < mixture_affinity
    assert projection.bound(region) == pytest.approx(mixture_affinity, abs=1e-8)
    assert (
        projection.bound((1, 3))
        >= projection.bound([stats.norm(1, 1), stats.norm(2.2, 1)]) - 1e-9
        > projection.affinity(region[1])
    )
