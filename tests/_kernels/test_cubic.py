"""The cubic expansion of the objective."""

import numpy as np
from numpy.testing import assert_allclose
from rdpd._kernels.simd.cubic import Cubic
from simulators import simulate_example
from simulators.problems import build_problem

from rdpd._core.cubic import ExpansionPlan


def test_cubic_density_matches_einsum_reference(rng):
    gradient = rng.normal(size=5)
    precision = np.cov(rng.normal(size=(5, 9)))
    factors = rng.normal(size=(5, 3))
    third_derivatives = np.einsum("ir,jr,kr->ijk", factors, factors, factors)
    points = rng.normal(size=(131, 5))
    values, gradients = Cubic(gradient, precision, third_derivatives).compute_gradients(points)
    linear_term = points @ precision
    quadratic_term = np.einsum("ijk,rj,rk->ri", third_derivatives, points, points)
    assert_allclose(values, (points * (gradient - linear_term / 2 + quadratic_term / 6)).sum(1))
    assert_allclose(gradients, gradient - linear_term + quadratic_term / 2)


def test_sparse_expansion_omits_third_derivatives_among_slopes(rng):
    data = simulate_example("norm", 6, 300, rng)
    problem = build_problem(data.build_model(scale_X=data.X[:, 0]), 0.5, True)
    objective = problem.likelihood.build_objective()
    expected = objective.compute_expansion(problem.initial_point, True)[3]
    expected[1:7, 1:7, 1:7] = 0
    third_derivatives = objective.compute_expansion(problem.initial_point, False)[3]
    assert_allclose(third_derivatives, expected, atol=1e-9)
    gradient = rng.normal(size=9)
    precision = np.cov(rng.normal(size=(9, 30)))
    basis_matrix = rng.normal(size=(9, 9))
    points = rng.normal(size=(5, 9))
    sparse, dense = (
        plan.build_density(gradient, precision, third_derivatives, basis_matrix).compute_gradients(points)
        for plan in (ExpansionPlan(range(1, 7), None), ExpansionPlan(range(0), None))
    )
    assert_allclose(sparse[0], dense[0])
    assert_allclose(sparse[1], dense[1])
