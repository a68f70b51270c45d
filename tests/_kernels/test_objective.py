"""The compiled objective of every registered family, against SciPy and finite differences."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rdpd._kernels.simd.check_loss import compute_weighted_gram
from scipy import special, stats
from simulators import CASES, simulate_example
from simulators.problems import build_problem

import rdpd
from rdpd._families.categorical import Categorical
from rdpd._families.multivariate import MultivariateNormal

FAST_EXP_TOLERANCE = 2e-10  # the maximum error per row of `compute_values`, which uses an approximate exponential
parametrize_cases = pytest.mark.parametrize(("name", "column_count"), CASES)


def compute_central_differences(function, point, step=1e-5):
    differences = [function(point + offset) - function(point - offset) for offset in step * np.eye(len(point))]
    return np.array(differences) / (2 * step)


def perturb_initial_point(problem, rng):
    point = problem.initial_point + 0.03 * rng.normal(size=len(problem.initial_point))
    if problem.support_bound_index is not None:
        point[problem.support_bound_index] = problem.initial_point[problem.support_bound_index] - 1
    return point.clip(problem.lower, problem.upper)


def compute_reference_terms(likelihood, point):
    """Return each row's q at `point`, from SciPy's density and the full-precision integral."""
    family = likelihood.family
    alpha = likelihood.alpha
    t = likelihood.t
    eta = likelihood.compute_linear_predictors(point)
    if isinstance(family, Categorical):
        probabilities = special.softmax(np.stack(np.broadcast_arrays(0 * t, *eta), 1), 1)
        log_density = np.log(probabilities[np.arange(len(t)), t.astype(int)])
        integral = (probabilities ** (1 + alpha)).sum(1)
    else:
        if isinstance(family, MultivariateNormal):
            mean, whitening = family.unpack(np.array(eta))
            distribution = stats.multivariate_normal(mean, np.linalg.inv(whitening.T @ whitening))
        else:
            distribution = family.build_distribution(eta, likelihood.trials)
        log_density = (distribution.logpmf if family.is_discrete else distribution.logpdf)(family.to_natural(t))
        integral = rdpd.power_integral(distribution, alpha)
    return (np.expm1(alpha * log_density) / alpha if alpha else log_density) - integral / (1 + alpha)


@parametrize_cases
@pytest.mark.parametrize("alpha", [0, 0.003, 0.5])
def test_objective_equals_sum_of_reference_terms(name, column_count, alpha, rng):
    problem = build_problem(simulate_example(name, column_count, 300, rng).build_model(), alpha, False)
    point = perturb_initial_point(problem, rng)
    objective = problem.likelihood.build_objective()
    expected = compute_reference_terms(problem.likelihood, point).sum()
    has_interpolated_integral = alpha > 0 and name in ("poisson", "binom", "nbinom")
    tolerance = 2e-6 if has_interpolated_integral else 1e-12
    for value in objective.compute_gradients([point])[0][0], objective.compute_curvature(point)[0]:
        assert value == pytest.approx(expected, rel=tolerance, abs=1e-10)
    assert objective.compute_values([point])[0] == pytest.approx(expected, rel=tolerance, abs=300 * FAST_EXP_TOLERANCE)


@pytest.mark.parametrize("name", ["expon", "gamma", "weibull_min", "lognorm", "beta"])
def test_safeguarded_objective_uses_density_of_working_response(name, rng):
    problem = build_problem(simulate_example(name, 2, 40, rng).build_model(), 0.5, True)
    likelihood = problem.likelihood
    family = likelihood.family
    distribution = family.build_distribution(likelihood.compute_linear_predictors(problem.initial_point))
    grid = np.linspace(-30, 20, 5001)[:, None]

    def compute_density_power(t, exponent):
        return np.exp(exponent * (distribution.logpdf(family.to_natural(t)) + family.compute_log_jacobian(t)))

    integral = np.trapezoid(compute_density_power(grid, 1.5), grid, axis=0)
    expected = (compute_density_power(likelihood.t, 0.5) - 1) / 0.5 - integral / 1.5
    value = likelihood.build_objective().compute_values([problem.initial_point])[0]
    assert value == pytest.approx(expected.sum(), rel=1e-9)


@parametrize_cases
@pytest.mark.parametrize(("alpha", "safeguards"), [(0, False), (0.5, False), (0.5, True)])
def test_derivatives_match_finite_differences(name, column_count, alpha, safeguards, rng):
    problem = build_problem(simulate_example(name, column_count, 70, rng).build_model(), alpha, safeguards)
    options = {"smoothing_width": 0.3} if problem.likelihood.family.is_nonsmooth else {}
    objective = problem.likelihood.build_objective(**options)
    point = perturb_initial_point(problem, rng)
    _, gradient, negative_hessian, third_derivatives = objective.compute_expansion(point)
    expected = compute_central_differences(lambda x: objective.compute_gradients([x])[0][0], point)
    assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)
    assert_allclose(objective.compute_gradients([point])[1][0], gradient, rtol=1e-12, atol=1e-12)
    expected = -compute_central_differences(lambda x: objective.compute_gradients([x])[1][0], point)
    assert_allclose(negative_hessian, expected, atol=1e-5 * np.abs(expected).max())
    assert_allclose(objective.compute_curvature(point)[2], expected, atol=1e-4 * np.abs(expected).max())
    expected = -compute_central_differences(lambda x: objective.compute_expansion(x)[2], point, 1e-4)
    assert_allclose(third_derivatives, expected, atol=3e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["norm", "t", "gamma", "weibull_min", "lognorm", "beta"])
@pytest.mark.parametrize("safeguards", [False, True])
def test_gradient_with_scale_covariates_matches_finite_differences(name, safeguards, rng):
    data = simulate_example(name, 2, 70, rng)
    problem = build_problem(rdpd.Regression(data.X, data.y, name, scale_X=data.X), 0.5, safeguards)
    point = perturb_initial_point(problem, rng)
    objective = problem.likelihood.build_objective()
    expected_gradient = compute_central_differences(lambda x: objective.compute_gradients([x])[0][0], point)
    assert_allclose(objective.compute_gradients([point])[1][0], expected_gradient, atol=1e-6)
    if not safeguards:
        expected_value = compute_reference_terms(problem.likelihood, point).sum()
        assert objective.compute_values([point])[0] == pytest.approx(expected_value, abs=70 * FAST_EXP_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "intercept", "options"),
    [
        ("poisson", 0, {}),
        ("poisson", 12, {}),
        ("nbinom", 9, {}),
        ("binom", 0, {"trials": np.geomspace(1, 1e5, 60).round()}),
    ],
)
def test_interpolated_integral_is_accurate_over_table_range(family, intercept, options, rng):
    x = np.linspace(-1, 1, 60)
    if family == "binom":
        y = rng.binomial(options["trials"].astype(int), special.expit(6 * x[::-1]))
    else:
        y = rng.poisson(np.exp(intercept + 8 * x))
    problem = build_problem(rdpd.Regression(x, y, family, **options), 0.7, False)
    likelihood = problem.likelihood
    point = perturb_initial_point(problem, rng)
    distribution = likelihood.family.build_distribution(likelihood.compute_linear_predictors(point), likelihood.trials)
    expected = rdpd.power_integral(distribution, 0.7)
    assert_allclose(likelihood.build_objective().evaluate_rows(point).compute_integral()[:60], expected, rtol=1e-4)


@pytest.mark.parametrize("row_count", [1, 2, 15, 16, 17, 127, 128, 255, 256, 257, 2047, 2049])
@pytest.mark.parametrize("column_count", [0, 1, 4, 9])
def test_values_match_reference_at_block_boundaries(row_count, column_count, rng):
    X = rng.normal(size=(row_count, column_count))
    y = rng.normal(size=row_count)
    with warnings.catch_warnings(action="ignore", category=rdpd.DataWarning):
        problem = build_problem(rdpd.Regression(X, y) if column_count else rdpd.IID(y), 0.5, False)
    points = problem.initial_point + 0.1 * rng.normal(size=(70, len(problem.initial_point)))
    values = problem.likelihood.build_objective().compute_values(points)
    expected = [compute_reference_terms(problem.likelihood, point).sum() for point in points[[0, -1]]]
    assert_allclose(values[[0, -1]], expected, atol=row_count * FAST_EXP_TOLERANCE, rtol=0)


@pytest.mark.parametrize("column_count", [1, 3, 4, 5, 8, 13, 30])
def test_tiled_products_are_correct_for_every_column_remainder(column_count, rng):
    matrix = rng.normal(size=(column_count, 300))
    weights = rng.random(300)
    assert_allclose(compute_weighted_gram(matrix, weights), (matrix * weights) @ matrix.T, atol=1e-11)
    problem = build_problem(simulate_example("norm", column_count, 300, rng).build_model(), 0.5, True)
    objective = problem.likelihood.build_objective()
    points = np.array([perturb_initial_point(problem, rng) for _ in range(7)])
    assert_allclose(
        objective.compute_values(points), objective.compute_gradients(points)[0], rtol=0, atol=300 * FAST_EXP_TOLERANCE
    )
    expected = -compute_central_differences(lambda x: objective.compute_gradients([x])[1][0], points[0])
    assert_allclose(objective.compute_curvature(points[0])[2], expected, atol=1e-4 * np.abs(expected).max())
