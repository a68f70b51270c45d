"""The default fit of a recursion for counts: the divergence of the inliers, or else their quasi-likelihood."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np

from rdpd._core.likelihood import KernelPredictor, Likelihood
from rdpd._core.problem import Problem
from rdpd._estimation.dispersion import (
    MAX_MISFIT,
    apply_quasi_weights,
    compute_misfit,
    estimate_overdispersion,
    is_zero_inflated,
)
from rdpd._estimation.optimization import FitState, find_optimum
from rdpd._estimation.pipeline import exclude_remote_rows
from rdpd._estimation.quasi_likelihood import MAX_INITIAL_SQUARE, MAX_REJECTED_FRACTION
from rdpd._estimation.refit import refit_until_converged
from rdpd._models.series.counts import CountData, CountFilter
from rdpd._models.series.recursive_fit import compute_weight_tolerance
from rdpd._utils.arrays import Array

MEDIAN_SQUARE = 0.455  # of a standard normal variable
MAX_PILOT_SCORE = 3.5  # in sds from the pilot mean, within which a count enters the first quasi-likelihood fit

type Optimizer = Callable[[Problem, Array], FitState]  # from a problem and an initial point


class CountKernelPredictor(KernelPredictor, Protocol):
    """A recursion over `data` whose filter can be replaced."""

    @property
    def data(self) -> CountData:
        """The series."""

    def with_filter(self, count_filter: CountFilter) -> Self:
        """Return the same recursion, with its inputs filtered by `count_filter`."""


def fit_counts(
    problem: Problem,
    optimize: Optimizer = find_optimum,
    select_initial_point: Callable[[Problem], Array] = operator.attrgetter("initial_point"),
) -> FitState:
    """Return the minimum divergence fit of the inliers, or their quasi-likelihood fit if they are not Poisson.

    The predictor of `problem` must be a `CountKernelPredictor`, and its initial point near the optimum.
    `select_initial_point` is for the quasi-likelihood.
    """
    screened = exclude_remote_rows(problem, problem.initial_point)
    # Screening can't remove a large misfit, so that case skips it.
    if not _is_misspecified(screened, problem.initial_point, 3 * MAX_MISFIT):
        state = refit_until_converged(
            optimize(screened, problem.initial_point),
            refit=lambda rescreened, point, _: optimize(rescreened, point),
            tolerance=compute_weight_tolerance(problem),
        )
        if not _is_misspecified(state.problem, state.point, MAX_MISFIT):
            return state
    problem, has_zero_inflation = _build_quasi_problem(problem)
    refit = functools.partial(_refit_quasi_likelihood, optimize, has_zero_inflation)
    # Without the cap, an outlier within MAX_PILOT_SCORE could inflate the dispersion enough to mask the others.
    state = refit(problem, select_initial_point(problem), max_square=MAX_INITIAL_SQUARE)
    return refit_until_converged(state, has_zero_inflation, refit=refit, tolerance=compute_weight_tolerance(problem))


def _is_misspecified(problem: Problem, point: Array, max_misfit: float) -> bool:
    """Return whether the inliers fail the tests of the family, or are few enough to be a chance cluster."""
    likelihood = problem.likelihood
    inlier_fraction = likelihood.effective_counts.sum() / likelihood.counts.sum()
    return bool(inlier_fraction < 1 - MAX_REJECTED_FRACTION or compute_misfit(problem, point) > max_misfit)


def _apply_filter(likelihood: Likelihood, count_filter: CountFilter) -> Likelihood:
    predictor: Any = likelihood.predictor
    return replace(likelihood, predictor=predictor.with_filter(count_filter))


def _build_quasi_problem(problem: Problem) -> tuple[Problem, bool]:
    """Return the quasi-likelihood of the counts near their pilot means, and whether the zeros are exempt.

    A Poisson fit of overdispersed counts can be arbitrary, so nothing here depends on it.
    """
    predictor: Any = problem.likelihood.predictor
    data = predictor.data
    has_zero_inflation = is_zero_inflated(problem, problem.likelihood.is_zero)
    row_dispersions = (data.pilot_residuals**2 / MEDIAN_SQUARE - 1) / (data.pilot_means + 0.375)
    count_filter = CountFilter(max(float(np.median(row_dispersions[~data.is_missing])), 0), has_zero_inflation)
    is_inlier = data.compute_pilot_scores(count_filter) < MAX_PILOT_SCORE
    likelihood = replace(_apply_filter(problem.likelihood, count_filter), alpha=0.0)
    likelihood = likelihood.with_inlier_weights(is_inlier.astype(float))
    return replace(problem, likelihood=likelihood, max_displacement=None), has_zero_inflation


def _refit_quasi_likelihood(
    optimize: Optimizer,
    has_zero_inflation: bool,
    problem: Problem,
    point: Array,
    ridge: Array | None = None,
    max_square: float = np.inf,
) -> FitState:
    """Return the optimum nearest `point`, under the dispersion, filter and quasi-weights at `point`."""
    family = estimate_overdispersion(problem.likelihood, point, max_square)
    likelihood = _apply_filter(problem.likelihood, CountFilter(family.dispersion, has_zero_inflation))
    likelihood = apply_quasi_weights(replace(likelihood, overdispersed=family), point)
    return optimize(replace(problem, likelihood=likelihood), point)
