"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def import_optional(module: str, extra: str) -> Any:
    """Return the imported `module`. If its package is not installed, the error names the `extra` that provides it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise  # The package is installed but fails to import, which installing the extra would not fix.
        message = f'This needs {package}. In the directory of the rdpd source, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(message, name=package) from error
