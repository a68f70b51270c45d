"""Warning and error classes, and helpers that format their messages."""

import datetime
import difflib
import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class RdpdWarning(UserWarning):
    """Base class of every warning that rdpd issues.

    See Also
    --------
    DataWarning, RootWarning, SamplingWarning, CalibrationWarning

    Examples
    --------
    Raise an exception in place of any warning from rdpd:

    >>> import rdpd
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=rdpd.RdpdWarning):
    ...     estimate = rdpd.IID(rdpd.datasets.newcomb()).fit()
    """


class DataWarning(RdpdWarning):
    """Warning that the data don't identify some parameters of the model.

    The causes include an exact fit, heavy ties, aliased columns, separated classes and counts that are all zero.
    """


class RootWarning(RdpdWarning):
    """Warning that the estimate may not be the intended root of the estimating equations.

    An alternative optimum has a higher objective than the robust one, no optimum lies near the robust initial point, or
    the optimization did not converge.
    """


class SamplingWarning(RdpdWarning):
    """Warning that the sampler's diagnostics failed, so the draws may not represent the posterior.

    The posterior's ``diagnostics`` attribute has the details.
    """


class CalibrationWarning(RdpdWarning):
    """Warning that the posterior's intervals may not have their nominal coverage.

    Either the prior conflicts with the data, or ``calibrate=False`` gives intervals that are too wide or too narrow.
    """


class UnsupportedError(AttributeError, TypeError):
    """Raised when a type of result doesn't support a method or attribute that other results have."""


def emit_warnings(diagnostics: Iterable[RdpdWarning]) -> None:
    """Issue each warning at the line that called into rdpd. Numerical code returns its warnings instead."""
    for warning in diagnostics:
        warnings.warn(warning, skip_file_prefixes=(PACKAGE_DIRECTORY,))


def describe_exact_fit(exact_responses: Any, row_count: int, coefficient_count: int, rank: int) -> str:
    """Return the message for an exact fit. `exact_responses` holds the responses whose residuals are 0."""
    if row_count <= rank:
        return f"{row_count} rows can't determine {coefficient_count} coefficients and a scale, so the fit is exact"
    detail = f"are ties, all equal to {exact_responses[0]:g}" if np.ptp(exact_responses) == 0 else "lie exactly on it"
    return f"The fit is exact: {len(exact_responses)} of {row_count} rows {detail}"


def _format_item(item: Any) -> str:
    if isinstance(item, np.datetime64):
        return str(np.datetime_as_string(item, "auto"))
    if isinstance(item, datetime.date):
        return str(item)
    return repr(item.item() if hasattr(item, "item") else item)


def format_items(items: Any, limit: int = 8) -> str:
    """Return the first `limit` of `items` separated by commas, followed by the number omitted."""
    return ", ".join(map(_format_item, items[:limit])) + (
        f" and {len(items) - limit} more" if len(items) > limit else ""
    )


def build_unknown_name_error(argument: str, name: object, valid_names: Iterable[str]) -> ValueError:
    """Return the error for an unknown `name` of `argument`. It suggests similar `valid_names`, or else lists them."""
    options = list(valid_names)
    matches = difflib.get_close_matches(str(name), options)
    hint = f"Did you mean {format_items(matches)}?" if matches else f"Choose from {format_items(options, 30)}."
    return ValueError(f"Unknown {argument} {name!r}. {hint}")
