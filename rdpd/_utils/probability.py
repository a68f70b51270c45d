"""Validation of levels and rates."""

import numpy as np


def check_probability(value: float, argument: str) -> None:
    if not (isinstance(value, float | np.floating) and 0 < value < 1):
        raise ValueError(f"{argument} must be a number between 0 and 1, such as 0.05 or 0.95; got {value!r}.")
