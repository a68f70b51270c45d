"""Functions of small matrices. They call LAPACK directly, which is faster than scipy.linalg, and check its status."""

import numpy as np
from scipy.linalg import lapack

from rdpd._utils.arrays import Array


def _check_info(info: int, routine: str, matrix: Array, defect: str) -> None:
    """Raise ValueError unless the status `info` of the LAPACK `routine` is 0."""
    if info:
        raise ValueError(
            f"The fit has no finite uncertainty: a matrix of order {len(matrix)} is {defect} ({routine} returned "
            f"info={info}). The rows are too few or too tied for the parameters, or the values span too many orders "
            "of magnitude. Use a simpler model, or remove the extreme values."
        )


def compute_cholesky_factor(matrix: Array) -> Array:
    """Return the upper triangular U for which U' U is the positive definite `matrix`."""
    factor, info = lapack.dpotrf(matrix)
    _check_info(info, "dpotrf", matrix, "not positive definite")
    return factor


def solve_cholesky(factor: Array, right_side: Array) -> Array:
    """Return the x for which U' U x is `right_side`, where U is the upper triangular `factor`."""
    solution, info = lapack.dpotrs(factor, right_side)
    _check_info(info, "dpotrs", factor, "invalid")
    return solution


def invert_triangular(matrix: Array) -> Array:
    """Return the inverse of an upper triangular `matrix`."""
    inverse, info = lapack.dtrtri(matrix)
    _check_info(info, "dtrtri", matrix, "singular")
    return inverse


def solve_triangular(matrix: Array, right_side: Array) -> Array:
    """Return the x for which the upper triangular `matrix` times x is `right_side`."""
    solution, info = lapack.dtrtrs(matrix, right_side)
    _check_info(info, "dtrtrs", matrix, "singular")
    return solution


def compute_eigendecomposition(matrix: Array) -> tuple[Array, Array]:
    """Return the result of `np.linalg.eigh` for a symmetric `matrix`, at a third of its cost on small matrices."""
    eigenvalues, eigenvectors, info = lapack.dsyevd(matrix)
    _check_info(info, "dsyevd", matrix, "not finite")
    return eigenvalues, eigenvectors


def compute_matrix_power(matrix: Array, power: float) -> Array:
    """Return a `power` of a positive semidefinite `matrix`, with eigenvalues bounded below by 1e-14 of the largest."""
    eigenvalues, eigenvectors = compute_eigendecomposition(matrix)
    return (eigenvectors * np.maximum(eigenvalues, 1e-14 * eigenvalues[-1] + 1e-300) ** power) @ eigenvectors.T
