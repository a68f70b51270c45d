"""Failures of LAPACK routines are handled or raised."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rdpd
from rdpd._utils import linear_algebra


@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (linear_algebra.compute_cholesky_factor, np.diag([1.0, -1.0])),
        (linear_algebra.invert_triangular, np.diag([1.0, 0.0])),
        (lambda matrix: linear_algebra.solve_triangular(matrix, np.ones(2)), np.diag([1.0, 0.0])),
        (linear_algebra.compute_eigendecomposition, np.full((3, 3), np.nan)),
    ],
)
def test_failed_routine_raises(function, matrix):
    with pytest.raises(ValueError, match="no finite uncertainty.*info="):
        function(matrix)


def test_leverage_of_singular_information_matches_pseudoinverse(rng):
    X = rng.normal(size=(30, 3))
    X[:, 1] = X[:, 0]
    with pytest.warns(rdpd.DataWarning):
        state = rdpd.Regression(X, rng.poisson(3, 30), "poisson").fit().fitted.state
    rows = state.problem.likelihood.build_objective().evaluate_rows(state.point)
    columns = rows.compute_jacobian(0)[1][:, :30]
    gram = columns @ columns.T
    assert_allclose(rows.compute_unit_leverage(gram)[:30], (columns * (np.linalg.pinv(gram) @ columns)).sum(0))
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rows.compute_unit_leverage(-gram)
