"""`power_integral` and `alpha_loglik` against 40-digit reference values and mpmath."""

import json
from pathlib import Path

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import rdpd
from rdpd._families.registry import FAMILIES

REFERENCE_ROWS = json.loads((Path(__file__).parents[1] / "reference/integrals.json").read_text())
# gumbel_l is tested below as the reflection of gumbel_r, and categorical has no scipy.stats distribution.
FAMILIES_WITHOUT_REFERENCE = {"gumbel_l", "categorical"}


@pytest.mark.parametrize("name", [family.name for family in FAMILIES if family.name not in FAMILIES_WITHOUT_REFERENCE])
def test_integral_and_loglik_match_reference_values(name):
    rows = [row for row in REFERENCE_ROWS if row["scipy"] == name]
    assert len(rows) >= 14
    tolerance = 1e-12 if name == "norm" else 1e-10
    for row in rows:
        distribution = getattr(stats, name)(**row["params"])
        if row["integral"] is None:
            assert rdpd.power_integral(distribution, row["alpha"]) == np.inf
            with pytest.raises(ValueError, match="diverges"):
                rdpd.alpha_loglik(row["y"], distribution, row["alpha"])
        else:
            assert_allclose(rdpd.power_integral(distribution, row["alpha"]), row["integral"], rtol=tolerance)
            assert_allclose(rdpd.alpha_loglik(row["y"], distribution, row["alpha"]), row["q"], rtol=tolerance)


def test_every_reference_row_belongs_to_a_compiled_family():
    assert len(REFERENCE_ROWS) == 441
    assert {row["scipy"] for row in REFERENCE_ROWS} == {family.name for family in FAMILIES} - FAMILIES_WITHOUT_REFERENCE


def test_left_gumbel_is_reflection_of_right_gumbel():
    for row in (row for row in REFERENCE_ROWS if row["scipy"] == "gumbel_r"):
        reflected = stats.gumbel_l(-row["params"]["loc"], row["params"]["scale"])
        assert_allclose(rdpd.alpha_loglik(-np.array(row["y"]), reflected, row["alpha"]), row["q"], rtol=1e-10)


def test_alpha_loglik_is_continuous_at_alpha_zero():
    y = np.array([0, 0.7, -3, 40])
    for alpha in 1e-8, 1e-12, 1e-50, 5e-324:
        assert_allclose(rdpd.alpha_loglik(y, stats.norm(), alpha), stats.norm.logpdf(y) - 1, rtol=500 * alpha + 1e-15)


@pytest.mark.parametrize(
    ("distribution", "breakpoints"),
    [
        (stats.skewnorm(4, 1, 2), [-9, 1, 4, 25]),
        (stats.gennorm(0.7), [-3000, -10, 0, 10, 3000]),
        (stats.genextreme(0.3), [-20, 0, 1 / 0.3]),
        (stats.chi2(500), [200, 500, 900]),
        (stats.invgauss(0.5, scale=3), [0, 1, 10, 200]),
        (stats.uniform(2, 5), [2, 7]),
        (stats.triang(0.3), [0, 0.3, 1]),
        (stats.gamma(3, loc=5, scale=2), [5, 10, 200]),
        (stats.beta(2, 3, loc=1, scale=4), [1, 5]),
    ],
)
def test_continuous_power_integral_matches_mpmath(distribution, breakpoints):
    expected = mpmath.quad(lambda x: distribution.pdf(float(x)) ** 1.5, breakpoints, maxdegree=5)
    assert rdpd.power_integral(distribution, 0.5) == pytest.approx(float(expected), rel=2e-6)


@pytest.mark.parametrize(
    "distribution",
    [stats.zipf(2.5), stats.hypergeom(40, 12, 9), stats.skellam(3, 8), stats.bernoulli(0), stats.poisson(4, loc=2)],
)
def test_discrete_power_integral_matches_direct_sum(distribution):
    expected = (distribution.pmf(np.arange(-100, 100_000)) ** 1.5).sum()
    assert rdpd.power_integral(distribution, 0.5) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("distribution", [stats.chi2(0.5), stats.dgamma(0.3), stats.arcsine()])
def test_divergent_integral_is_detected_numerically(distribution):
    assert rdpd.power_integral(distribution, 1.5) == np.inf
    assert np.isfinite(rdpd.power_integral(distribution, 0.1))


def test_y_broadcasts_with_distribution_arguments():
    y = np.linspace(-3, 3, 6).reshape(3, 2)
    df = np.array([2.0, 7.0])
    expected = [rdpd.alpha_loglik(y[:, j], stats.t(df[j], 1, 2)) for j in range(2)]
    assert_allclose(rdpd.alpha_loglik(y, stats.t(df, 1, 2)), np.transpose(expected), rtol=1e-14)
    assert rdpd.alpha_loglik([], stats.norm()).shape == (0,)
    assert np.ndim(rdpd.alpha_loglik(1, stats.norm())) == 0


def test_values_outside_support_have_zero_density():
    integral = rdpd.power_integral(stats.poisson(3))
    assert_allclose(rdpd.alpha_loglik([-1, 2.5, np.inf], stats.poisson(3)), -2 - integral / 1.5)
    assert rdpd.alpha_loglik(-1, stats.gamma(2), 0) == rdpd.alpha_loglik(0.5, stats.pareto(2), 0) == -np.inf
