"""Agreement with the reference values in projection_cases.json."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import rdpd
from rdpd.misspec import concentration, mass_outside, project

CASES = json.loads((Path(__file__).parents[1] / "reference" / "projection_cases.json").read_text())
UNIT_SCALE = {"scale": 1}


def build_step_density(b):
    return stats.rv_histogram(([b, 2 * (1 - b)], [0, 1, 1.5]), density=True)


def build_asymmetric_laplace_params(tau):
    return {"kappa": np.sqrt(tau / (1 - tau)), "scale": 1 / np.sqrt(tau * (1 - tau))}


def project_tied_bernoulli():
    with pytest.warns(rdpd.RootWarning, match="equally close"):
        return project(stats.bernoulli(0.5), "bernoulli", candidates=[0.3, 0.7])


def build_reference_case(name):
    if name.startswith("appendixB1_b"):
        f = build_step_density(float(name.partition("=")[2]))
        return project(stats.uniform(), candidates=[f, stats.uniform(0, 2)]), f
    if name == "normal_wrong_variance":
        return project(stats.norm(0, 2), "norm", UNIT_SCALE), stats.norm(1, 1)
    if name.startswith("mixture"):
        truth = stats.norm(2, 1) if name == "mixture_outside" else stats.norm(0, 2)
        return project(truth, "mixture", bounds=(-1, 1)), stats.norm()
    if name == "bernoulli_prop3":
        return project(stats.bernoulli(0.2), "bernoulli", bounds=(0.4, 0.9)), stats.bernoulli(0.6)
    if name == "quantile":
        fixed = build_asymmetric_laplace_params(0.25)
        f = stats.laplace_asymmetric(loc=stats.norm.ppf(0.25) + 1, **fixed)
        return project(stats.norm(), "laplace_asymmetric", fixed), f
    return project_tied_bernoulli(), stats.bernoulli(0.7)


def enumerate_bernoulli_samples(n):
    return np.tri(n + 1, n, -1)


@pytest.mark.parametrize("name", [name for name in CASES if name != "appendixB1_posterior"])
def test_divergences_match_reference(name):
    projection, f = build_reference_case(name)
    computed = {
        "K0": projection.kl,
        "Kstar": projection.excess_kl(f),
        "h_half": projection.affinity(f, 0.5),
        "h_1": projection.affinity(f, 1),
        "inf_h": projection.least_affinity(f).value,
        "argmin_alpha": projection.least_affinity(f).power,
        "L1_mu0": projection.weighted_l1(f),
        "L1_mu": projection.l1(f),
        "theta_star": projection.params[0],
    }
    for key, value in CASES[name].items():
        if key not in ("spec", "mass", "undecided", "bound", "joint_h", "sup_h"):
            assert computed[key.removesuffix("_at_06")] == pytest.approx(value, abs=1e-6), key


def test_proposition_3_bound_matches_reference():
    case = CASES["bernoulli_prop3"]
    projection, _ = build_reference_case("bernoulli_prop3")
    sizes = [int(n) for n in case["bound"]]
    assert projection.bound((0.6, 0.9)) == pytest.approx(case["sup_h"], rel=1e-8)
    assert projection.bound({"p": (0.6, 0.9)}, sizes) == pytest.approx(list(case["bound"].values()), rel=1e-6)
    assert (projection.bound((0.6, 0.9), sizes) > list(case["joint_h"].values())).all()


def test_bernoulli_masses_match_reference():
    projection, _ = build_reference_case("bernoulli_prop3")
    for n, expected in CASES["bernoulli_prop3"]["mass"].items():
        probabilities = stats.binom.pmf(np.arange(int(n) + 1), int(n), 0.2)
        assert probabilities @ mass_outside(projection, enumerate_bernoulli_samples(int(n)), 0.2) == pytest.approx(
            expected, rel=1e-6
        )
    for n, expected in CASES["berk_tie"]["undecided"].items():
        mass = mass_outside(project_tied_bernoulli(), enumerate_bernoulli_samples(int(n)), 0.1)
        probabilities = stats.binom.pmf(np.arange(int(n) + 1), int(n), 0.5)
        assert probabilities @ ((mass > 0.05) & (mass < 0.95)) == pytest.approx(expected, rel=1e-6)


def test_normal_masses_match_reference():
    projection, _ = build_reference_case("normal_wrong_variance")
    for n, expected in CASES["normal_wrong_variance"]["mass"].items():
        # The posterior depends on the data through their mean, over which the trapezoid rule converges fast.
        sd = 2 / np.sqrt(int(n))
        z = np.arange(0.125, 11, 0.25)
        mass = mass_outside(projection, np.outer(sd * z, np.ones(int(n))), 0.5, prior=stats.norm())
        assert 2 * 0.25 * stats.norm.pdf(z) @ mass == pytest.approx(expected, rel=1e-6)


def test_example_1_masses_match_reference():
    k = np.arange(1, 201)
    # f* is only in the model's closure, so it has no prior mass.
    projection = project(
        stats.uniform(), candidates=[stats.uniform(0, 2), *map(build_step_density, 1 / 2 - 1 / (k + 2))]
    )
    prior = [0, *0.5**k]
    expected = CASES["appendixB1_posterior"]["mass"]
    assert mass_outside(projection, [], 0.21, prior=prior) == pytest.approx(expected["0"], rel=1e-6)
    study = concentration(projection, 0.21, [10, 100, 1000], replications=2, prior=prior, rng=0)
    assert study.summary()["mean mass"].tolist() == pytest.approx(list(expected.values())[1:], rel=1e-6)
