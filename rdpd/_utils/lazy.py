"""Detection of Dask collections, without importing Dask."""

import sys
from typing import Any


def has_dask_collection(*arguments: Any) -> bool:
    """Return whether any of `arguments` is a Dask collection."""
    return "dask" in sys.modules and any(type(argument).__module__.startswith("dask.") for argument in arguments)


def build_dask_error(feature: str, reason: str, remedy: str = "") -> ValueError:
    """Return the error for a `feature` that Dask data don't support."""
    remedy = remedy or "Compute the data, or a sample of them, and fit that in memory"
    return ValueError(f"{feature} is not available for Dask data: {reason}. {remedy}.")
