"""The normal approximation and its check against the exact density."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rdpd._kernels.densities import Callback, Polynomial
from scipy import stats

import rdpd
from rdpd._core.target import Mode, Target
from rdpd._samplers.laplace import BoundedNormal, _estimate_distance
from rdpd._utils.execution import execution_context


def build_target(density, lower=-np.inf, upper=np.inf):
    origin = np.zeros(density.dimension)
    identity = np.eye(density.dimension)
    return Target(density, [], origin + lower, origin + upper, [Mode(origin, identity)], 4.0, origin, identity)


@pytest.mark.parametrize("shift", [0, 0.3, 1])
def test_distance_matches_that_between_shifted_normals(shift, rng):
    target = build_target(Callback(lambda points: -((points[:, 0] - shift) ** 2) / 2, 1))
    with execution_context() as executor:
        distance = _estimate_distance(BoundedNormal(target, np.zeros(1), np.eye(1)), target, rng, executor)
    assert distance == pytest.approx(2 * stats.norm.cdf(shift / 2) - 1, abs=0.04)


@pytest.mark.parametrize(("lower", "upper"), [(0, np.inf), (-np.inf, -40), (40, 41), (-1, 2)])
def test_bounded_normal_has_truncated_first_coordinate(lower, upper, rng):
    target = build_target(Polynomial(0, np.zeros(2), np.eye(2)), np.r_[lower, -np.inf], np.r_[upper, np.inf])
    normal = BoundedNormal(target, np.zeros(2), np.array([[0.6, 0.8], [0, 1]]))
    points = normal.transform_noise(rng.standard_normal((500, 2)))
    first = stats.truncnorm(lower, upper)
    assert stats.kstest(points[:, 0], first.cdf).pvalue > 0.001
    expected = first.logpdf(points[:, 0]) + stats.norm.logpdf(points[:, 1], 0.8 * points[:, 0], 0.6)
    assert_allclose(normal.compute_log_density(points), expected)


@pytest.mark.filterwarnings("ignore::rdpd.DataWarning")
def test_wide_design_with_laplace_priors_is_untrusted_and_within_prior_sd(rng):
    X = rng.normal(size=(40, 100))
    model = rdpd.Regression(X, X[:, :3].sum(1) + rng.normal(size=40))
    with pytest.warns(rdpd.SamplingWarning, match="total variation"):
        posterior = model.sample(prior={"coef": stats.laplace(0, 0.3)}, method="laplace", draws=1000, rng=0)
    assert not posterior.diagnostics.trusted
    assert 0.1 < posterior.std()[:-1].min() < posterior.std()[:-1].max() < 0.3 * math.sqrt(2)


def test_skewed_posterior_is_refitted_to_conjugate_quantiles(rng):
    X = rng.normal(size=(200, 10))
    y = X.sum(1) + rng.normal(size=200)
    posterior = rdpd.Regression(X, y).sample(
        0, prior={"coef": "flat", "scale": "jeffreys"}, calibrate=False, method="laplace", rng=0
    )
    residual_sum = np.linalg.lstsq(np.c_[np.ones(200), X], y)[1][0]
    assert posterior.diagnostics.trusted
    # The normal at the mode has 35% of its draws above the exact median.
    assert (posterior["scale"] ** 2 > residual_sum / stats.chi2(189).median()).mean() == pytest.approx(0.5, abs=0.04)


def test_enumeration_checks_each_normal_approximation():
    model = rdpd.IID([0.1, 0.5, -0.4, -0.2], "norm")
    prior = {"scale": {1: 0.5, 2: 0.5}, "loc": stats.Mixture([stats.Normal(mu=mu, sigma=0.1) for mu in (-1, 1)])}
    with pytest.warns(rdpd.SamplingWarning, match="total variation"):
        posterior = model.sample(0, prior=prior, calibrate=False, method="laplace", draws=200, rng=0)
    assert not posterior.diagnostics.trusted
