"""End-to-end tests of every registered family."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from simulators import CASES, simulate_example

import rdpd

parametrize_cases = pytest.mark.parametrize(("name", "column_count"), CASES)


@parametrize_cases
def test_estimate_is_consistent_on_large_uncontaminated_sample(name, column_count, rng):
    data = simulate_example(name, column_count, 200_000, rng)
    fit = data.build_model().fit()
    assert (np.abs(fit.params - data.truth) < (12 if name == "pareto" else 4) * fit.se).all()
    assert (fit.se < 0.04 * (1 + np.abs(data.truth))).all()
    assert fit.outliers().mean() < 0.0015
    assert 0.4 < fit.weights.mean() <= fit.weights.max() <= 1


@parametrize_cases
def test_posterior_is_near_true_parameters_under_contamination(name, column_count, rng):
    data = simulate_example(name, column_count, 400, rng, contaminated=True)
    if name == "t":
        data = data._replace(options={"fixed": {"df": 5}}, truth=np.delete(data.truth, -2 if column_count else 0))
    model = data.build_model()
    fit = model.fit()
    posterior = pickle.loads(pickle.dumps(model.sample(rng=0)))
    assert (np.abs(posterior.median() - data.truth) < 4.5 * posterior.std()).all()
    assert_allclose(
        np.log(np.diff(posterior.interval(0.8)) / np.diff(fit.interval(0.8))), 0, atol=0.9 if name == "pareto" else 0.35
    )
    if name != "pareto":  # whose mean is infinite in some draws
        assert_allclose(posterior.predict(), fit.predict(), rtol=0.15, atol=0.1)
    assert posterior.ess().min() > 1500


@parametrize_cases
def test_integer_weights_equal_repeated_rows(name, column_count, rng):
    data = simulate_example(name, column_count, 90, rng)
    weights = rng.integers(0, 4, 90)
    indices = np.repeat(np.arange(90), weights)
    options = {key: value[indices] for key, value in data.options.items()}
    repeated = data._replace(X=data.X[indices], y=data.y[indices], options=options).build_model().fit(0.3)
    weighted = data._replace(options={**data.options, "weights": weights}).build_model().fit(0.3)
    # The nondifferentiable point of a Laplace density gives many closely spaced local optima.
    assert (np.abs(weighted.params - repeated.params) < (1.5 if "laplace" in name else 1e-4) * repeated.se).all()
    assert_allclose(weighted.se, repeated.se, rtol=0.3 if "laplace" in name else 0.02)


@pytest.mark.parametrize(
    "name", [name for name, column_count in CASES if not column_count and hasattr(getattr(stats, name, None), "fit")]
)
def test_iid_estimate_maximizes_alpha_loglik(name, rng):
    y = simulate_example(name, 0, 200, rng).y
    if name == "multivariate_normal":

        def compute_loss(params):
            covariance = [[params[2], params[4]], [params[4], params[3]]]
            return -rdpd.alpha_loglik(y, stats.multivariate_normal(params[:2], covariance)).sum()

        fit = rdpd.IID(y, name).fit(0.5)
    else:
        fit = rdpd.IID(y, name).fit()

        def compute_loss(params):
            return -rdpd.alpha_loglik(y, getattr(stats, name)(**dict(zip(fit.names, params)))).sum()

    initial_point = fit.params * (1 - 1e-13)
    simplex = np.vstack([initial_point, initial_point + 0.01 * np.diag(fit.se)])
    optimum = optimize.minimize(
        compute_loss, initial_point, method="Nelder-Mead", options={"initial_simplex": simplex, "maxfev": 80}
    )
    assert compute_loss(initial_point) - optimum.fun < 1e-4
