"""Per-row results, labeled as the user's rows were."""

from typing import Any

from rdpd._utils.arrays import Array


def attach_index(values: Array, index: Any, columns: Any = None) -> Any:
    """Return `values` as a Series or DataFrame with `index`; unchanged if that is None."""
    if index is None:
        return values
    import pandas as pd

    return pd.Series(values, index) if values.ndim == 1 else pd.DataFrame(values, index, columns)
