"""Wald tests of linear hypotheses about the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.validation import read_numbers


class WaldTest(NamedTuple):
    """The result of a Wald test of linear restrictions, as returned by `wald_test`.

    Attributes
    ----------
    statistic : float
        The Wald statistic, which is asymptotically chi-squared with `df` degrees of freedom under the hypothesis.
    pvalue : float
        The p-value, with a small-sample correction.
    df : int
        The number of restrictions.
    """

    statistic: float
    pvalue: float
    df: int


def read_hypothesis(hypothesis: Any, value: Any, names: Sequence[str]) -> tuple[Array, Array]:
    """Return R and r of the hypothesis R @ parameters = r, from the arguments `hypothesis` and `value`."""
    if isinstance(hypothesis, str):
        hypothesis = [hypothesis]
    if isinstance(hypothesis, Mapping):
        value = list(hypothesis.values())
        hypothesis = list(hypothesis)
    constants: Any = 0.0
    if isinstance(hypothesis, list | tuple) and hypothesis and all(isinstance(item, str) for item in hypothesis):
        restrictions = [_parse_restrictions(text, names) for text in hypothesis]
        hypothesis, constants = map(np.concatenate, zip(*restrictions))
    matrix = np.atleast_2d(read_numbers(hypothesis, "hypothesis"))
    value = read_numbers(value, "value")
    if matrix.shape[1:] != (len(names),) or value.shape not in ((), matrix.shape[:1]):
        raise ValueError(
            f"hypothesis needs a column for each of the {len(names)} parameters, and value an entry for each of its "
            f"rows; got shapes {matrix.shape} and {value.shape}."
        )
    if not (np.isfinite(matrix).all() and np.isfinite(value).all()):
        raise ValueError("hypothesis and value must be finite; got NaN or an infinity.")
    return matrix, value + constants


def _parse_restrictions(text: str, names: Sequence[str]) -> tuple[Array, Array]:
    """Return R and r for `text`, which is one of `names` or a comma-separated list of linear equations."""
    if text in names:
        return np.eye(len(names))[[list(names).index(text)]], np.zeros(1)
    if text.isidentifier():
        raise build_unknown_name_error("parameter", text, names)
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    try:
        constraints = LinearConstraints.from_spec(text, list(names))
    except KeyError as error:
        raise build_unknown_name_error("parameter", error.args[0], names) from None
    except (FormulaicError, RuntimeError) as error:
        raise ValueError(
            'hypothesis must be linear, such as "a = 2 * b, c = 1", with backticks around names that are not '
            f"identifiers; got {text!r}."
        ) from error
    return constraints.constraint_matrix, constraints.constraint_values


def compute_wald_test(
    matrix: Array, value: Array, params: Array, factor: Array, residual_df: float, unit_count: float
) -> WaldTest:
    """Test the hypothesis `matrix` @ parameters = `value`, given the estimate `params`.

    The covariance of `params` is factor @ factor.T, and was estimated from `unit_count` independent units.
    """
    contrast_factor = matrix @ factor
    standard_errors = np.hypot.reduce(np.abs(contrast_factor), 1)
    correlation_factor = contrast_factor / np.where(standard_errors > 0, standard_errors, 1)[:, None]
    left_vectors, singular_values, _ = np.linalg.svd(correlation_factor, full_matrices=False)
    df = len(matrix)
    if len(singular_values) < df or not singular_values[-1] > 1e-13:
        raise ValueError(
            "The restrictions in hypothesis are linearly dependent, or one is all zeros. Remove the redundant ones."
        )
    z = (matrix @ params - value) / standard_errors @ left_vectors / singular_values
    statistic = float(z @ z)
    # As in Hotelling's test, a noisy covariance inflates the statistic more with each further restriction. A covariance
    # estimated from squared scores has about unit_count / 3 degrees of freedom.
    deflated = statistic / (1 + 3 * (df - 1) / unit_count)
    pvalue = special.chdtrc(df, deflated) if residual_df == np.inf else special.fdtrc(df, residual_df, deflated / df)
    return WaldTest(statistic, float(pvalue), df)
