"""Simulated data for any registered family."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from rdpd._kernels.marginals import Transform
from scipy import stats

from rdpd._families.base import Family
from rdpd._families.categorical import Categorical, ClassFamily
from rdpd._families.multivariate import MultivariateNormal
from rdpd._families.registry import FAMILIES
from rdpd._models.iid import IID
from rdpd._models.regression import Regression
from rdpd._utils.arrays import Array

# Every family without covariates, and in a regression if it supports one: (name, number of covariates).
CASES = [(family.name, 0) for family in FAMILIES] + [(family.name, 2) for family in FAMILIES if family.links]
TRIAL_COUNT = 20
COVARIANCE = np.array([[2.0, 0.6], [0.6, 1.0]])


class Example(NamedTuple):
    """A simulated data set, its true parameters, and the constructor of its model."""

    family: str
    X: Array
    y: Array
    options: dict[str, Any]  # further arguments that have a value for each row
    truth: Array  # in the order of the model's names; NaN or omitted for a parameter without a true value
    build: Callable[..., Any]  # takes X if it has columns, then y and the options
    curve: Callable[[Array], Array] | None = None  # the true mean or quantile of a smooth model

    def take(self, indices: Any) -> Self:
        options = {name: values[indices] for name, values in self.options.items()}
        return self._replace(X=self.X[indices], y=self.y[indices], options=options)

    def build_model(self, **options: Any) -> Any:
        data = (self.X, self.y) if self.X.shape[1] else (self.y,)
        return self.build(*data, **(self.options | options))


def get_typical_linear_predictors(family: Family) -> list[float]:
    """Return a typical value of each linear predictor of `family`."""
    if isinstance(family, Categorical):
        return [0.4, -0.3]
    if isinstance(family, MultivariateNormal):
        return list(family.pack(np.array([1.0, -1.0]), COVARIANCE))
    has_probability = any(parameter.transform == Transform.EXPIT for parameter in family.parameters)
    candidates = family.propose_initial_values(-0.4 if has_probability else 1.2, 0.5, {})
    return candidates[len(candidates) // 2]


def simulate_example(
    name: str, column_count: int, row_count: int, rng: np.random.Generator, contaminated: bool = False
) -> Example:
    """Simulate data from the family `name`.

    If `contaminated`, 10% of the responses are gross outliers or, for classes, 5% of the rows are mislabeled leverage
    points.
    """
    family = next(family for family in FAMILIES if family.name == name)
    family = family.for_regression(None) if column_count else family
    X = rng.standard_normal((row_count, column_count))
    base_eta = get_typical_linear_predictors(family)
    eta: list[Any] = list(base_eta)
    coefficients: list[float] = []
    regressed_predictor_count = len(eta) if isinstance(family, Categorical) else 1
    for k in range(regressed_predictor_count if column_count else 0):
        slopes = (-1) ** k * np.full(
            column_count, (1.4 if isinstance(family, ClassFamily) else 0.5) / np.sqrt(column_count)
        )
        eta[k] = base_eta[k] + X @ slopes
        coefficients += [base_eta[k], *slopes]
    trials = np.full(row_count, TRIAL_COUNT) if family.has_trials else None
    constant_parameters = [p for p in family.parameters if not np.ndim(eta[p.predictor_index])]
    truth = np.array(
        [*coefficients, *(p.from_linear_predictor(base_eta[p.predictor_index]) for p in constant_parameters)],
        np.float64,
    )
    if not column_count and (joint_transform := family.build_joint_transform({})):
        truth = joint_transform(truth)
    if isinstance(family, MultivariateNormal):
        y = stats.multivariate_normal(base_eta[:2], COVARIANCE).rvs(row_count, random_state=rng)
        truth = np.array([*base_eta[:2], *COVARIANCE.diagonal(), COVARIANCE[1, 0]])
    elif isinstance(family, Categorical):
        y = (rng.random((row_count, 1)) > family.compute_probabilities(eta).cumsum(-1)).sum(1)
    else:
        y = family.build_distribution(eta, trials).rvs(row_count, random_state=rng)
    y = y.astype(np.float64)
    if contaminated and isinstance(family, ClassFamily):
        X[: row_count // 20] += 5
        y[: row_count // 20] = 0
    elif contaminated:
        y[: row_count // 10] = _create_gross_outliers(family, eta, trials, y)[: row_count // 10]
    build = functools.partial(Regression if column_count else IID, family=name)
    return Example(name, X, y, {} if trials is None else {"trials": trials}, truth, build)


def _create_gross_outliers(family: Family, eta: list[Any], trials: Array | None, y: Array) -> Array:
    """Return a gross outlier for each response in `y`."""
    if trials is not None:
        return np.where(eta[0] > 0, 0, trials)
    if family.is_discrete:
        return 10 * y + 100
    if family.name == "vonmises":
        return y + np.pi
    return family.to_natural(family.to_working(y) + (1000 if family.is_equivariant and family.is_heavy_tailed else 12))
