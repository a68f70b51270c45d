"""The comparison of models, by leave-one-out score or by marginal likelihood."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rdpd._models.base import Model
from rdpd._models.mixture.model import Mixture
from rdpd._postestimation.cross_validation import compute_held_out_terms, identify_transform
from rdpd._results.posterior import Posterior
from rdpd._results.result import Result
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import UnsupportedError
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_alpha

if TYPE_CHECKING:
    import pandas as pd


def compare(models: Mapping[Any, Any] | Sequence[Any], alpha: float | None = None) -> "pd.DataFrame":
    """Rank models of the same response by their leave-one-out density power score, the best first.

    The score is bounded below for alpha > 0, so outliers can't decide the ranking as they do for AIC.

    Parameters
    ----------
    models : dict or list
        Models or their results; a dict's keys name them. A model is fitted at `alpha`; a result is scored as it was
        fitted.
    alpha : float, optional
        The score's. The default is the results' own if they share one, and otherwise 0.5.

    Returns
    -------
    DataFrame with a row for each model
        The ``score`` and its ``se``, and the ``difference`` from the best and its ``difference_se``.

    References
    ----------
    Basu, Harris, Hjort and Jones (1998). Robust and efficient estimation by minimising a density power divergence.
    Biometrika 85, 549-559.

    Examples
    --------
    >>> import numpy as np
    >>> import rdpd
    >>> y = np.random.default_rng(0).lognormal(size=500)
    >>> list(rdpd.compare({name: rdpd.IID(y, name) for name in ["norm", "lognorm"]}).index)
    ['lognorm', 'norm']
    """
    import pandas as pd

    items = dict(models) if isinstance(models, Mapping) else dict(enumerate(models if np.iterable(models) else []))
    for name, item in items.items():
        model = getattr(item, "model", item)
        if isinstance(model, Mixture):
            raise UnsupportedError(f"compare needs parametric models, but {name!r} is a mixture. Use its held-out pdf.")
        if isinstance(getattr(model, "quantile", None), tuple):
            raise UnsupportedError("compare takes one quantile at a time, such as result[0.9].")
    if len(items) < 2 or not all(isinstance(item, Model | Result) for item in items.values()):
        raise TypeError(f"models must be a dict or list of two or more rdpd models or results; got {models!r}.")
    if alpha is None:
        result_alphas = {item.alpha for item in items.values() if isinstance(item, Result)}
        alpha = result_alphas.pop() if len(result_alphas) == 1 else 0.5
    alpha = read_alpha(alpha)
    results = {name: item.fit(alpha) if isinstance(item, Model) else item for name, item in items.items()}
    with execution_context() as executor:
        counts, groups = _find_common_rows(results)
        row_count = len(counts)
        likelihoods = [result.fitted.state.problem.likelihood for result in results.values()]
        transforms = {identify_transform(likelihood.family) for likelihood in likelihoods}
        terms = [
            compute_held_out_terms(result.fitted, alpha, None in transforms or len(transforms) > 1)[:, -row_count:]
            for result in executor.track_progress(results.values(), len(results), "Comparing")
        ]
        log_density, log_integral = np.array(terms).swapaxes(0, 1)
        if not (log_integral < np.inf).all(1).any():
            raise ValueError(f"Every model's score diverges at alpha={alpha:g}. Use a smaller alpha.")
        scores = _compute_scores(log_density, log_integral, alpha, likelihoods[0].family.is_discrete)
        # A row that any model downweights for its covariates or lags counts less for all of them.
        row_weights = [likelihood.prescreening_weights for likelihood in likelihoods]
        common_weights: list[Array] = [each[-row_count:] for each in row_weights if each is not None]
        scores *= np.min(common_weights, 0) if common_weights else 1.0
        scores[~np.isfinite(scores).all(1)] = -np.inf  # a divergent power integral, or a row of density 0
        has_sampling_weights = any(likelihood.has_sampling_weights for likelihood in likelihoods)
        differences = scores - scores[np.nan_to_num(scores @ counts, nan=-np.inf).argmax()]
        columns = {
            "score": scores @ counts,
            "se": _compute_standard_errors(scores, counts, groups, has_sampling_weights),
            "difference": differences @ counts,
            "difference_se": _compute_standard_errors(differences, counts, groups, has_sampling_weights),
        }
    return pd.DataFrame(columns, list(results)).sort_values("score", ascending=False, kind="stable")


def bayes_factor(first: Posterior, second: Posterior, log: bool = False) -> float:
    """Compute the ratio of two posteriors' unnormalized marginals; see `Posterior.log_marginal`.

    Parameters
    ----------
    first, second : Posterior
        Of the same rows and alpha, with ``calibrate=False`` and a proper prior for every parameter.
    log : bool
        Whether to return the ratio's natural logarithm.

    Returns
    -------
    float
        A ratio above 1 favors `first`.

    References
    ----------
    Kass and Raftery (1995). Bayes factors. Journal of the American Statistical Association 90, 773-795.

    Examples
    --------
    >>> import rdpd
    >>> from scipy import stats
    >>> model = rdpd.IID(rdpd.datasets.newcomb(), fixed={"scale": 5})
    >>> near, far = (model.sample(prior={"loc": stats.norm(m, 2)}, calibrate=False, rng=0) for m in (28, 36))
    >>> rdpd.bayes_factor(near, far) > 10
    True
    """
    if not (isinstance(first, Posterior) and isinstance(second, Posterior)):
        raise TypeError(f"bayes_factor takes two posteriors; got {type(first).__name__} and {type(second).__name__}.")
    if first.alpha != second.alpha:
        raise ValueError(f"Both posteriors need the same alpha; got {first.alpha:g} and {second.alpha:g}.")
    _find_common_rows({"first": first, "second": second})
    first_likelihood, second_likelihood = (each.fitted.state.problem.likelihood for each in (first, second))
    if first_likelihood.row_count != second_likelihood.row_count:
        raise ValueError("Both posteriors must describe the same rows, but one starts later. Trim the other's data.")
    if not np.array_equal(first_likelihood.counts, second_likelihood.counts):
        raise ValueError("Both posteriors must describe the same rows, but missing values remove different ones.")
    difference = first.log_marginal() - second.log_marginal()
    with execution_context():
        return difference if log else float(np.exp(difference))


def _find_common_rows(results: Mapping[Any, Result]) -> tuple[Array, Array | None]:
    """Return the weights and groups of the last rows, which all models describe; a series with more lags has fewer."""
    problems = {name: result.fitted.state.problem for name, result in results.items()}
    reference_name = min(problems, key=lambda name: problems[name].likelihood.row_count)
    reference = problems[reference_name].likelihood
    reference_y = results[reference_name].model.data.y
    row_count = reference.row_count
    common_counts = reference.counts[:row_count]
    groups = None
    for name, problem in problems.items():
        likelihood = problem.likelihood
        y = results[name].model.data.y
        if likelihood.family.is_discrete != reference.family.is_discrete:
            raise ValueError(
                f"Of {reference_name!r} and {name!r} one gives probabilities and one a density, which can't be "
                "compared. Use families that are all discrete or all continuous."
            )
        is_same = likelihood.row_count == row_count
        if reference_y is not None and y is not None:
            is_same = np.array_equal(reference_y, y) or (
                is_same and np.array_equal(reference_y[-row_count:], y[-row_count:])
            )
        counts = likelihood.counts[: likelihood.row_count][-row_count:]
        if hasattr(results[name].model.data, "is_missing") and hasattr(
            results[reference_name].model.data, "is_missing"
        ):
            common_counts = np.minimum(common_counts, counts)  # a missing value removes more rows of a longer order
        else:
            is_same = is_same and np.array_equal(reference.counts[:row_count], counts)
        if not is_same:
            raise ValueError(
                f"{reference_name!r} and {name!r} differ in their response, rows or weights, so their scores can't be "
                "compared. Fit both to the same rows; in place of log(y), use the lognorm family."
            )
        groups = groups if problem.groups is None else problem.groups[-row_count:]
    return common_counts, groups


def _compute_scores(log_density: Array, log_integral: Array, alpha: float, is_discrete: bool) -> Array:
    """Return q, with a continuous y in the unit that makes the median integral 1. The unit doesn't affect ranks."""
    if not alpha:
        return log_density
    shift = 0.0 if is_discrete else np.median(log_integral[np.isfinite(log_integral)])
    return np.expm1(alpha * log_density - shift) / alpha + 1 - np.exp(log_integral - shift) / (1 + alpha)


def _compute_standard_errors(scores: Array, counts: Array, groups: Array | None, has_sampling_weights: bool) -> Array:
    """Return the standard error of each model's total; `scores` is shaped (models, rows)."""
    centered = scores - (scores @ counts / counts.sum())[:, None]
    if groups is None:
        squares = centered**2 @ (counts**2 if has_sampling_weights else counts)
    else:
        squares = np.array([(np.bincount(groups, row * counts) ** 2).sum() for row in centered])
    unit_count = counts.sum() if groups is None else groups.max() + 1
    return np.sqrt(squares * unit_count / max(unit_count - 1, 1))
