"""Validation and calling of a user-supplied function, whose parameters are named by the `start` argument."""

import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items

VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def read_start(start: Any) -> tuple[list[str], Array]:
    """Return the parameter names and initial values in the dict `start`."""
    values = list(start.values()) if isinstance(start, Mapping) else []
    if not (values and all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values)):
        raise TypeError(f"start must be a dict from the names of the parameters to finite numbers; got {start!r}.")
    return list(start), np.array(values, np.float64)


class UserFunction:
    """A function that takes `data_argument_count` positional arrays, then any of the parameters `names` as keywords.

    `label` names the function in error messages.
    """

    def __init__(self, function: Any, label: str, data_argument_count: int, names: Sequence[str]) -> None:
        if not callable(function):
            raise TypeError(f"{label} must be a function; got {function!r}.")
        arguments = list(inspect.signature(function).parameters.values())
        defaults = {arg.name: arg.default for arg in arguments[data_argument_count:] if arg.kind not in VARIADIC_KINDS}
        if missing_names := [
            name for name in defaults if defaults[name] is inspect.Parameter.empty and name not in names
        ]:
            raise ValueError(
                f"{label} takes {format_items(missing_names)}, which start lacks. Give an initial value for each."
            )
        has_var_keyword = any(arg.kind == arg.VAR_KEYWORD for arg in arguments)
        self.function = function
        self.label = label
        self.names = [name for name in names if has_var_keyword or name in defaults]

    def __call__(self, values: Mapping[str, Array], *data: Array) -> Any:
        try:
            return self.function(*data, **{name: values[name] for name in self.names})
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{self.label} failed on arrays ({error}). It is called with arrays that broadcast together, so use "
                "NumPy's functions: np.exp for math.exp, np.where for if."
            ) from error


def check_used(names: Sequence[str], *functions: UserFunction) -> None:
    """Raise ValueError if one of the parameter `names` is an argument of none of the `functions`."""
    if unused_names := [name for name in names if not any(name in function.names for function in functions)]:
        raise ValueError(
            f"start has {format_items(unused_names)}, which no function takes as an argument. Remove or rename it."
        )
