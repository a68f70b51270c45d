"""The arguments that only quantile models take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.validation import read_numbers

MIN_TAIL = 1e-6
MAX_QUANTILES = 1000


def read_quantile(quantile: Any) -> float | tuple[float, ...]:
    levels = read_numbers(quantile, "quantile")
    if levels.ndim > 1 or not 1 <= levels.size <= MAX_QUANTILES or not (abs(levels - 0.5) <= 0.5 - MIN_TAIL).all():
        raise ValueError(
            f"quantile must be a number between 0 and 1, such as 0.9, and at least {MIN_TAIL:g} from both, or a list "
            f"of up to {MAX_QUANTILES:,} such numbers; got {quantile!r}."
        )
    if len(np.unique(levels)) < levels.size:
        raise ValueError(f"quantile must not repeat a value; got {quantile!r}.")
    return tuple(levels.tolist()) if levels.ndim else float(levels)


def read_fixed_scale(fixed: Mapping[str, float] | None) -> dict[str, float]:
    """Return the family's fixed parameters. `select_quantile` replaces kappa by each quantile's own."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError(f'fixed must be a dict, such as {{"scale": 1}}; got {fixed!r}.')
    if unknown := set(fixed or ()) - {"scale"}:
        raise build_unknown_name_error("fixed parameter of a quantile model", unknown.pop(), ["scale"])
    return {"kappa": 1.0, **(fixed or {})}


def split_prior(prior: Any, quantiles: Sequence[float]) -> list[Any]:
    """Return each quantile's prior, from a `prior` whose keys may begin with a quantile, as the results' names do."""
    if not isinstance(prior, Mapping):
        return [prior] * len(quantiles)
    prefixes = tuple(f"{tau:g}:" for tau in quantiles)
    shared = {key: value for key, value in prior.items() if not str(key).startswith(prefixes)}
    return [
        shared | {key.removeprefix(prefix): value for key, value in prior.items() if str(key).startswith(prefix)}
        for prefix in prefixes
    ]
