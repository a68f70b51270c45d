"""A Markov process with a user's parametric transition density."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.data import check_trials
from rdpd._families.base import Family
from rdpd._families.registry import find_family
from rdpd._families.scipy_adapter import get_frozen_arguments, to_frozen
from rdpd._models.series.data import SeriesData
from rdpd._models.series.lagged import LaggedPredictor
from rdpd._models.series.model import SeriesModel
from rdpd._models.series.predictor import ConditionalParameters
from rdpd._models.series.timeline import check_length, join_series, read_series
from rdpd._models.series.user_model import Bounds, UserModel, UserParameters, UserPredictor
from rdpd._models.series.user_transition import USER_TRANSITION_STRATEGY
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.user_function import UserFunction, check_used


class Markov(SeriesModel):
    """A process in which each value's distribution depends on the previous value.

    Parameters
    ----------
    x : array_like of shape (times,)
        The series, equally spaced and in order.
    transition : callable
        ``transition(previous, a, b, ...)`` gives the next value's distribution as a frozen scipy.stats one, such as
        ``stats.gamma(shape, scale=(a + b * previous) / shape)``. It is called with arrays that broadcast together.
    start : dict
        Initial values of the parameters, by the names of those arguments.
    bounds : dict, optional
        ``(lower, upper)`` by name, with None for no bound. Every estimate and draw respects them.
    missing : {"raise", "drop"}, default "raise"
        With ``"drop"``, the transitions to and from a missing value are left out.

    References
    ----------
    Billingsley (1961). Statistical Inference for Markov Processes. University of Chicago Press.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> from scipy import signal, stats
    >>> x = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).standard_normal(2000))
    >>> rdpd.Markov(x, lambda previous, slope: stats.norm(slope * previous), {"slope": 0}).fit().params.round(1)
    array([0.7])
    """

    def __init__(
        self,
        x: Any,
        transition: Callable[..., Any],
        start: Mapping[str, float],
        *,
        bounds: Bounds | None = None,
        missing: str = "raise",
    ) -> None:
        parameters = UserParameters(start, bounds)
        function = UserFunction(transition, "transition", 1, parameters.names)
        check_used(parameters.names, function)
        super().__init__(*_read_process(x, parameters, function, missing), USER_TRANSITION_STRATEGY)


@dataclass(frozen=True)
class MarkovPredictor(LaggedPredictor, UserPredictor):
    transition: UserFunction

    def compute_transition(self, psi: Array, lags: Sequence[Array], covariates: Array) -> ConditionalParameters:
        frozen = to_frozen(self.transition(self.parameters.compute_values(psi), lags[0]), "transition")
        return self.family.from_arguments(get_frozen_arguments(frozen))

    def append_values(self, data: SeriesData, x: Any) -> SeriesData:
        return _read_process(join_series(data.series, x), self.parameters, self.transition, data.missing)[1]


@execution_context()
def _read_process(
    x: Any, parameters: UserParameters, transition: UserFunction, missing: str
) -> tuple[MarkovPredictor, SeriesData]:
    """Return the predictor and the data. The family and the trials are those of `transition` at the user's start."""
    series = read_series(x, "x", missing=missing, has_missing_option=True)
    check_length(series, len(parameters.names) + 2, f"{len(parameters.names)} parameters")
    data = SeriesData(series, 1, np.empty((0, len(series.values) - 1)), missing=missing)
    is_complete = data.is_complete
    if is_complete.sum() <= len(parameters.names):
        raise ValueError(
            f"x has {is_complete.sum()} pairs of consecutive observed values, too few for {len(parameters.names)} "
            "parameters. Give a longer series, or a smaller model."
        )
    frozen = transition(parameters.compute_values(parameters.initial_psi[:, None, None]), data.y[:-1])
    frozen = to_frozen(frozen, "transition")
    family = _read_family(frozen)
    row_names: Any = np.arange(1, len(data.y)) if data.index is None else data.index
    trials = None
    if family.has_trials:
        trials = np.broadcast_to(np.ravel(get_frozen_arguments(frozen)["n"]), len(row_names)).astype(np.float64)
        check_trials(family, trials, row_names)
        family = family.for_trials(trials)
    complete_trials = None if trials is None else trials[is_complete]
    family.check_support(data.y[1:][is_complete], complete_trials, "x", row_names[is_complete])
    predictor = MarkovPredictor(family, parameters, transition)
    data = replace(data, trials=trials)
    UserModel(predictor, data, is_guarded=False).check_start("transition")
    return predictor, data


def _read_family(frozen: Any) -> Family:
    """Return the family of the distribution `frozen`, after checking that a transition can use it."""
    if not hasattr(frozen, "dist"):
        raise TypeError(
            "transition must return a frozen scipy.stats distribution, such as stats.norm(a * previous, scale); "
            f"got a {type(frozen).__name__}."
        )
    family = find_family(frozen.dist)
    if family.has_parameter_dependent_support or not family.links:
        raise ValueError(f"transition can't be a {family.name} distribution, which has no regression in rdpd.")
    arguments = get_frozen_arguments(frozen)
    names = {parameter.name for parameter in family.parameters}
    for name, default in {"loc": 0, "scale": 1}.items():
        if name not in names and np.any(arguments[name] != default):
            raise ValueError(f"transition sets the {name} of a {family.name} distribution, which has none in rdpd.")
    if not family.is_compiled and any(np.size(arguments[name]) > 1 for name in names - {"loc", "scale"}):
        raise ValueError(f"The shape of a {family.name} transition can't depend on the previous value.")
    return family
