"""A Markov chain on finitely many states, with a free probability for every transition."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rdpd._estimation.optimization import fit_unscreened
from rdpd._families.base import LinearPredictors
from rdpd._families.categorical import Categorical
from rdpd._models.series.chain_results import (
    ChainEstimate,
    ChainPosterior,
    compute_jeffreys_intervals,
    forecast_chain,
    to_matrices,
)
from rdpd._models.series.chain_strategy import ChainStrategy, build_chain_problem, compute_chain_log_priors
from rdpd._models.series.data import SeriesData, TimeWindow
from rdpd._models.series.model import SERIES_POSTESTIMATION, SeriesModel
from rdpd._models.series.predictor import SeriesPredictor
from rdpd._models.series.timeline import (
    check_complete,
    check_complete_rows,
    check_length,
    complete_series,
    join_series,
    to_sequence,
)
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import DataWarning, format_items
from rdpd._utils.validation import diagnose_similar_labels, read_labels

MAX_STATES = 30  # which have 870 parameters


class MarkovChain(SeriesModel):
    """A Markov chain on a finite set of states.

    The parameter ``"p[a->b]"`` is the probability of moving from a to b; that of moving to the first state is the
    remainder. Results give them all as `transition_matrix`. The estimate is the observed frequencies at every alpha,
    which changes only the weights.

    The `prior` of `sample` may also be Dirichlet concentrations, one number or a matrix; the default is 1/2. With such
    a prior, the calibrated posterior is drawn exactly.

    Parameters
    ----------
    x : array_like of shape (times,)
        The states in order of time, with labels of any kind.
    missing : {"raise", "drop"}
        ``"drop"`` leaves out each transition from or to a missing state. A time that a regular index omits is missing.

    Attributes
    ----------
    states : list
        The distinct labels, sorted, or in the order of a categorical's levels.

    References
    ----------
    Anderson and Goodman (1957). Statistical inference about Markov chains. Annals of Mathematical Statistics
    28, 89-110.

    Examples
    --------
    >>> import rdpd
    >>> rdpd.MarkovChain(list("aabaabbaa")).fit().transition_matrix.to_numpy().round(2)
    array([[0.6 , 0.4 ],
           [0.67, 0.33]])
    """

    def __init__(self, x: Any, *, missing: str = "raise") -> None:
        data = _read_chain(x, missing)
        self.states = data.states
        warnings = [
            DataWarning(
                f"The state {state!r} occurs only at the end of x or before a missing value, so none of its "
                "transitions is observed. They are taken to be equally likely."
            )
            for state, counts in zip(data.states, data.counts)
            if not counts.any()
        ]
        warnings += diagnose_similar_labels(data.states, "x")
        super().__init__(
            ChainPredictor(_Transitions(is_regression=True, labels=tuple(data.states))),
            data,
            ChainStrategy(build_chain_problem, fit_unscreened),
            replace(
                SERIES_POSTESTIMATION,
                compute_confidence_intervals=compute_jeffreys_intervals,
                compute_log_priors=compute_chain_log_priors,
                forecast=forecast_chain,
            ),
            data.states,
            result_types=(ChainEstimate, ChainPosterior),
            warnings=warnings,
        )

    def append_rows(self, x: Any) -> Self:  # type: ignore[override]
        """Build the chain of a longer series.

        Parameters
        ----------
        x : array_like of shape (times,)
            The subsequent states, which may include new ones.

        Returns
        -------
        MarkovChain
            The chain of the old values followed by the new.
        """
        return type(self)(_join_states(self.data, x), missing=self.data.missing)


class _Transitions(Categorical):
    unbounded_cause = "Some transitions are never or hardly ever seen"


@dataclass(frozen=True, kw_only=True)
class ChainData(SeriesData):
    """The data of a chain, whose `y` holds indices into `states`."""

    states: list[Any]
    counts: Array  # of the transitions from each row's state to each column's


def _read_chain(x: Any, missing: str) -> ChainData:
    series, states = read_labels(x, "x")
    series = complete_series(series, is_regular=True, missing=missing, has_missing_option=True)
    if infinite := [state for state in states if isinstance(state, float) and math.isinf(state)]:
        raise ValueError(f"x holds {format_items(infinite)}, but a state must be finite. Correct or relabel it.")
    check_length(series, 3, "a Markov chain")
    if not 2 <= len(states) <= MAX_STATES:
        remedy = "A constant series has nothing to fit." if len(states) < 2 else "For measurements, use Markov or AR."
        raise ValueError(
            f"x must have from 2 to {MAX_STATES} states; got {len(states)}: {format_items(states)}. {remedy}"
        )
    transitions = series.values[:-1] * len(states) + series.values[1:]
    counts = np.bincount(transitions[~np.isnan(transitions)].astype(np.intp), minlength=len(states) ** 2)
    data = ChainData(series, 1, missing=missing, states=states, counts=counts.reshape(len(states), -1))
    check_complete_rows(data.frequencies, 2, "x", "a Markov chain")
    return data


def _decode_states(codes: Array, states: list[Any]) -> Array:
    """Return the element of `states` for each of `codes`, and None for a NaN."""
    return np.fromiter([*states, None], object)[np.nan_to_num(codes, nan=-1).astype(np.intp)]


def _join_states(data: ChainData, x: Any) -> Any:
    """Return the labels of `data` followed by those of `x`, as a user would pass them."""
    new, new_states = read_labels(to_sequence(x), "x")
    check_complete(new, data.missing)
    series = data.series._replace(values=_decode_states(data.series.values, data.states))
    joined = join_series(series, x, _decode_states(new.values, new_states))
    if read_labels(np.fromiter(data.states, object), "x")[1] == data.states:
        return joined
    import pandas as pd

    # The states have the order of a categorical's levels, on which the parameters and a matrix of priors depend.
    dtype = pd.CategoricalDtype([*data.states, *(state for state in new_states if state not in data.states)])
    return joined.astype(dtype) if isinstance(joined, pd.Series) else pd.Categorical(joined, dtype=dtype)


class ChainPredictor(SeriesPredictor):
    def append_values(self, data: ChainData, x: Any) -> ChainData:
        extended = _read_chain(_join_states(data, x), data.missing)
        if unknown := [state for state in extended.states if state not in data.states]:
            raise ValueError(
                f"x has the new state {format_items(unknown)}; the known ones are {format_items(data.states)}."
            )
        return extended

    def compute_linear_predictors(self, psi: Array, rows: TimeWindow, coordinates: Any = None) -> LinearPredictors:
        log_odds = psi.reshape(len(psi), len(rows.data.states), -1)
        codes = rows.data.y[rows.span].astype(np.intp)
        eta = log_odds[:, codes]
        gap_lengths = rows.data.gap_lengths[rows.span]
        for gap_length in np.unique(gap_lengths[gap_lengths > 0]).tolist():
            is_selected = gap_lengths == gap_length
            matrices = np.linalg.matrix_power(to_matrices(psi), gap_length + 1)
            log_probabilities = np.log(matrices[:, codes[is_selected]].clip(1e-300))
            eta[:, is_selected] = log_probabilities[..., 1:] - log_probabilities[..., :1]
        return list(np.moveaxis(eta, -1, 0))
