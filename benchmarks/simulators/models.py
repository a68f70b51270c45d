"""The registry of simulators for every model, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import special, stats

from rdpd import IID, Mixture, Nonlinear, QuantileRegression, Regression, SmoothRegression
from rdpd._families.registry import find_family
from rdpd._utils.arrays import Array

from .families import CASES, Example, simulate_example
from .series import SERIES, Series, add_additive_outliers

COMPONENT_LOCATIONS = np.array([-3, 0, 2.5])
COMPONENT_PROBABILITIES = np.array([0.3, 0.5, 0.2])  # locations and probabilities of the mixture's components


class ModelEntry(NamedTuple):
    """A model's simulator and the invariances that the model satisfies."""

    # Takes column_count, row_count, rng and contaminated. A model with a fixed number of columns ignores the first.
    simulate: Callable[[int, int, Generator, bool], Example]
    # "exchangeable": invariant to the order of the rows. "weights", "alpha": accepts that argument.
    # "linear": equivariant to scaling and shifting X. "units", "origin": equivariant to scaling, shifting y.
    traits: set[str]


def _simulate_linear_predictor(column_count: int, row_count: int, rng: Generator) -> tuple[Array, Array, Array]:
    """Return a design matrix, the true coefficients and the linear predictor."""
    X = rng.standard_normal((row_count, column_count))
    slopes = np.full(column_count, 0.5 / np.sqrt(column_count))
    return X, np.append(0.2, slopes), 0.2 + X @ slopes


def _simulate_errors(row_count: int, rng: Generator, contaminated: bool) -> Array:
    errors = rng.standard_normal(row_count)
    if contaminated:
        errors[: row_count // 10] += 12
    return errors


def _simulate_iid(name: str, column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    return simulate_example(name, 0, row_count, rng, contaminated)


def _simulate_uncompiled_family(column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    y = stats.hypsecant(1, 2).rvs(row_count, random_state=rng)
    if contaminated:
        y[: row_count // 10] += 40
    return Example("hypsecant", np.empty((row_count, 0)), y, {}, np.array([1.0, 2.0]), partial(IID, family="hypsecant"))


def _simulate_binary(link: str, column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    X, truth, eta = _simulate_linear_predictor(column_count, row_count, rng)
    probabilities = special.ndtr(eta) if link == "probit" else -np.expm1(-np.exp(eta))
    y = (rng.random(row_count) < probabilities).astype(float)
    if contaminated:
        X[: row_count // 20] += 5
        y[: row_count // 20] = 0
    return Example("bernoulli", X, y, {}, truth, partial(Regression, family="bernoulli", link=link))


def _simulate_heteroscedastic(column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    X, truth, eta = _simulate_linear_predictor(column_count, row_count, rng)
    y = eta + np.exp(0.3 * X[:, 0]) * _simulate_errors(row_count, rng, contaminated)
    return Example("norm", X, y, {"scale_X": X[:, 0].copy()}, np.append(truth, [0, 0.3]), Regression)


def _simulate_clustered(column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    X, truth, eta = _simulate_linear_predictor(column_count, row_count, rng)
    groups = np.arange(row_count) // 5
    y = eta + 0.6 * rng.standard_normal(row_count)[groups] + 0.8 * _simulate_errors(row_count, rng, contaminated)
    return Example("norm", X, y, {"groups": groups}, np.append(truth, 1), Regression)


def _simulate_quantile(
    quantile: float, column_count: int, row_count: int, rng: Generator, contaminated: bool
) -> Example:
    """`truth` omits the scale, which is a parameter of the working likelihood only."""
    X, truth, eta = _simulate_linear_predictor(column_count, row_count, rng)
    y = eta + _simulate_errors(row_count, rng, contaminated) - special.ndtri(quantile)
    return Example("quantile", X, y, {}, truth, partial(QuantileRegression, quantile=quantile))


def _simulate_quantile_list(*arguments: Any) -> Example:
    median = _simulate_quantile(0.5, *arguments)
    quantiles = [0.1, 0.5, 0.9]
    truth = np.ravel([[median.truth[0] + z, *median.truth[1:], np.nan] for z in special.ndtri(quantiles)])
    return median._replace(build=partial(QuantileRegression, quantile=quantiles), truth=truth)


def compute_saturation_curve(X: Array, top: Array, half: Array) -> Array:
    return top * X[:, 0] / (half + X[:, 0])


def _simulate_nonlinear(
    build: Any, function_keyword: str, column_count: int, row_count: int, rng: Generator, contaminated: bool
) -> Example:
    X = rng.uniform(0.2, 10, (row_count, 1))
    y = 20 * X[:, 0] / (2 + X[:, 0]) + _simulate_errors(row_count, rng, contaminated)
    build_model = partial(build, start={"top": 10, "half": 1}, **{function_keyword: compute_saturation_curve})
    if build is Nonlinear:
        return Example("norm", X, y, {}, np.array([20.0, 2.0, 1.0]), build_model)
    return Example("quantile", X, y, {}, np.array([20.0, 2.0]), build_model)


def compute_smooth_curve(x: Array) -> Array:
    return np.sin(2 * np.pi * x) + np.exp(-50 * (x - 0.6) ** 2)


def _simulate_smooth(build: Any, column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    X = rng.random((row_count, 1))
    y = compute_smooth_curve(X[:, 0]) + 0.3 * _simulate_errors(row_count, rng, contaminated)
    family = "norm" if build is SmoothRegression else "quantile"
    return Example(family, X, y, {}, np.empty(0), partial(build, smooth=True), compute_smooth_curve)


def simulate_three_components(row_count: int, rng: Generator) -> Array:
    return rng.normal(rng.choice(COMPONENT_LOCATIONS, row_count, p=COMPONENT_PROBABILITIES))


def _simulate_mixture(
    scale: float | None, column_count: int, row_count: int, rng: Generator, contaminated: bool
) -> Example:
    """`contaminated` is ignored, as a mixture has no alpha. An unknown scale is confounded with the locations' sd."""
    mean = COMPONENT_PROBABILITIES @ COMPONENT_LOCATIONS
    truth = np.array([mean, np.sqrt(COMPONENT_PROBABILITIES @ (COMPONENT_LOCATIONS - mean) ** 2) if scale else np.nan])
    return Example(
        "norm",
        np.empty((row_count, 0)),
        simulate_three_components(row_count, rng),
        {},
        truth,
        partial(Mixture, scale=scale),
    )


def _simulate_series(series: Series, column_count: int, row_count: int, rng: Generator, contaminated: bool) -> Example:
    y = series.simulate(rng, row_count)
    y = (
        add_additive_outliers(rng, y, series.sd, series.has_counts, series.is_positive)
        if contaminated and series.sd
        else y
    )
    numeric_family = "poisson" if series.has_counts else "norm"
    family = "categorical" if y.dtype.kind == "i" else numeric_family
    return Example(family, np.empty((row_count, 0)), y, {}, np.array(series.truth, np.float64), series.build)


def _get_traits(name: str, column_count: int) -> set[str]:
    family = find_family(name)
    traits = ROW_MODEL_TRAITS | ({"linear"} if column_count else set())
    if family.is_equivariant:
        return traits | {"units", "origin"}
    return traits | {"units"} if family.is_logarithmic else traits


ROW_MODEL_TRAITS = {"exchangeable", "weights", "alpha"}
LINEAR_MODEL_TRAITS = ROW_MODEL_TRAITS | {"linear", "units", "origin"}

MODELS = {
    **{
        f"iid {name}": ModelEntry(partial(_simulate_iid, name), _get_traits(name, 0))
        for name, column_count in CASES
        if not column_count
    },
    "iid without a kernel": ModelEntry(_simulate_uncompiled_family, LINEAR_MODEL_TRAITS - {"linear"}),
    **{
        f"regression {name}": ModelEntry(partial(simulate_example, name), _get_traits(name, 1))
        for name, column_count in CASES
        if column_count
    },
    **{
        f"regression {link}": ModelEntry(partial(_simulate_binary, link), ROW_MODEL_TRAITS | {"linear"})
        for link in ("probit", "cloglog")
    },
    "regression with scale_X": ModelEntry(_simulate_heteroscedastic, LINEAR_MODEL_TRAITS),
    "regression with groups": ModelEntry(_simulate_clustered, LINEAR_MODEL_TRAITS),
    "nonlinear": ModelEntry(partial(_simulate_nonlinear, Nonlinear, "mean"), ROW_MODEL_TRAITS),
    "smooth": ModelEntry(partial(_simulate_smooth, SmoothRegression), LINEAR_MODEL_TRAITS),
    **{
        f"quantile {quantile}": ModelEntry(partial(_simulate_quantile, quantile), LINEAR_MODEL_TRAITS)
        for quantile in (0.5, 0.9)
    },
    "quantile list": ModelEntry(_simulate_quantile_list, LINEAR_MODEL_TRAITS),
    "quantile smooth": ModelEntry(partial(_simulate_smooth, QuantileRegression), LINEAR_MODEL_TRAITS),
    "quantile nonlinear": ModelEntry(
        partial(_simulate_nonlinear, QuantileRegression.from_function, "function"), ROW_MODEL_TRAITS
    ),
    "mixture": ModelEntry(partial(_simulate_mixture, None), {"exchangeable", "units", "origin"}),
    "mixture with a known scale": ModelEntry(partial(_simulate_mixture, 1.0), {"exchangeable"}),
    **{
        name: ModelEntry(partial(_simulate_series, series), {"alpha", *series.traits})
        for name, series in SERIES.items()
    },
}
