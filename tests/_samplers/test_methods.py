"""Tests of the selection and accuracy of sampling methods and polynomial surrogates."""

import numpy as np
import pytest
from rdpd._kernels.densities import Polynomial
from scipy import stats
from simulators import MODELS, simulate_example

import rdpd
from rdpd._core.target import Mode, Target
from rdpd._samplers.surrogate_error import estimate_surrogate_error
from rdpd._utils.execution import Executor


def create_normal_model(row_count, column_count, seed=0):
    return simulate_example(
        "norm", column_count, row_count, np.random.default_rng(seed), contaminated=True
    ).build_model()


def compute_quantile_error(posterior, reference):
    """Return the 95th percentile of the absolute quantile differences, in standard deviations of `reference`."""
    quantiles, reference_quantiles = (
        np.quantile(result.draws, [0.05, 0.5, 0.95], axis=(0, 1)) for result in (posterior, reference)
    )
    return np.quantile(np.abs(quantiles - reference_quantiles) / reference.std(), 0.95)


@pytest.mark.parametrize(("row_count", "column_count"), [(15, 1), (60, 4), (5000, 6), (600, 100)])
def test_auto_agrees_with_mcmc(row_count, column_count):
    model = create_normal_model(row_count, column_count)
    draw_count = 20_000 if column_count < 100 else 4000
    posterior = model.sample(draws=draw_count, rng=0)
    reference = model.sample(draws=draw_count, method="mcmc", rng=1)
    assert compute_quantile_error(posterior, reference) < 10 / np.sqrt(draw_count)


def test_auto_selects_method_by_dimension_and_diagnostics():
    assert create_normal_model(50, 0).sample(rng=0).method == "quadrature"
    assert create_normal_model(200, 4).sample(rng=0).method == "importance"
    # The posterior of 40 coefficients, each determined by one row, is strongly non-normal.
    sparse_model = rdpd.Regression(np.eye(300, 40), np.random.default_rng(0).normal(size=300))
    assert sparse_model.sample(draws=1000, rng=0, safeguards=False).method == "mcmc"
    with pytest.warns(rdpd.SamplingWarning, match="can't be trusted.*Pareto k"):
        importance_posterior = sparse_model.sample(draws=1000, method="importance", rng=0, safeguards=False)
    assert not importance_posterior.diagnostics.trusted
    assert "Not to be trusted" in repr(importance_posterior)


def test_expansion_is_used_only_if_error_check_passes(rng):
    assert 0 < create_normal_model(5000, 6).sample(rng=0).diagnostics.expansion_error < 4000**-0.5
    assert create_normal_model(5000, 6).sample(method="importance", rng=0).diagnostics.expansion_error is None
    # One coefficient is determined by 3 rows, so the cubic expansion is inaccurate for any total row count.
    X = np.c_[rng.normal(size=(5000, 10)), np.arange(5000) < 3]
    model = rdpd.Regression(X, X.sum(1) + rng.normal(size=5000))
    exact_posterior = model.sample(draws=8000, rng=0, safeguards=False)
    assert exact_posterior.diagnostics.expansion_error is None
    reference = model.sample(draws=8000, method="mcmc", rng=0, safeguards=False)
    assert compute_quantile_error(exact_posterior, reference) < 0.3
    # The default safeguards replace those rows by their quadratic approximation, so the cubic expansion is accurate.
    surrogate_posterior = model.sample(draws=8000, rng=0)
    assert surrogate_posterior.diagnostics.expansion_error < 8000**-0.5
    assert compute_quantile_error(surrogate_posterior, model.sample(draws=8000, method="mcmc", rng=0)) < 0.15


def test_expansion_is_accurate_for_skewed_design_and_errors(rng):
    """The reduced expansion for wide designs must either fail the error check or have a negligible error."""
    X = rng.lognormal(size=(8000, 10))
    model = rdpd.Regression(X, X.sum(1) + rng.gumbel(size=8000), "gumbel_r")
    posterior = model.sample(draws=16_000, rng=0)
    reference = model.sample(draws=16_000, method="importance", rng=1)
    assert compute_quantile_error(posterior, reference) < 0.06


@pytest.mark.parametrize("name", ["GARCH", "PoissonAR", "nonlinear", "own diffusion", "regression probit"])
def test_expensive_likelihoods_use_validated_polynomial_surrogate(name, rng):
    model = MODELS[name].simulate(2, 10_000, rng, True).build_model()
    posterior = model.sample(rng=0)
    reference = model.sample(method="importance", rng=1)
    assert 0 < posterior.diagnostics.expansion_error < 4000**-0.5
    assert compute_quantile_error(posterior, reference) < 0.15  # 3 standard errors of a difference of 5% quantiles


def test_polynomial_surrogate_is_rejected_for_oscillating_mean(rng):
    x = rng.uniform(0, 10, 3000)
    y = np.abs(x - 5) + rng.normal(size=3000)
    for amplitude in 0, 0.003:

        def compute_mean(x, a, b, amplitude=amplitude):
            return a * np.hypot(x - b, 0.1) + amplitude * np.sin(300 * b) * np.cos(9 * x)

        posterior = rdpd.Nonlinear(x, y, compute_mean, {"a": 1, "b": 5}).sample(rng=0)
        assert (posterior.diagnostics.expansion_error is None) == bool(amplitude)


@pytest.mark.parametrize("draw_count", [1, 2, 7, 1002])
@pytest.mark.parametrize("method", ["auto", "mcmc", "laplace"])
def test_requested_draw_count_is_returned(draw_count, method):
    posterior = create_normal_model(50, 2).sample(draws=draw_count, method=method, rng=0)
    assert posterior["scale"].size == draw_count
    assert "scale" in repr(posterior)


@pytest.mark.parametrize("prior", [None, {"x5": stats.uniform(-5, 10)}], ids=["default", "bounded"])
def test_error_check_detects_expansion_error_for_rare_level(prior):
    rng = np.random.default_rng(227)
    X = rng.normal(size=(4000, 12))
    # With this rare level, the error of the cubic expansion over all draws is 3 times the tolerance.
    X[:, 0] = np.arange(4000) < 10
    model = rdpd.Regression(X, X.sum(1) + rng.standard_t(5, 4000))
    assert all(model.sample(prior=prior, rng=seed).diagnostics.expansion_error is None for seed in range(20))


def test_surrogate_error_is_detected_from_a_single_draw():
    origin = np.zeros(1)
    exact, surrogate = (Polynomial(0, origin, precision * np.eye(1)) for precision in (1, 3))
    modes = [Mode(origin, np.eye(1))]
    target = Target(exact, [], origin - np.inf, origin + np.inf, modes, 4.0, origin, np.eye(1), surrogate=surrogate)
    assert estimate_surrogate_error(target, np.ones((1, 1)), Executor(1)) == np.inf
