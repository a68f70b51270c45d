"""Compare the output of two scripts in examples/ with reference values computed by quadrature.

python examples/predictive_tables.py --csv tables.csv
python examples/regression_figures.py --figures 2
python -m benchmarks.studies.paper REPLICATIONS tables.csv regression_figures.csv
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "tests" / "reference"


def compute_table_errors(results: pd.DataFrame, replication_count: int) -> pd.Series:
    """Return the standardized errors, without the cells that depend on the width of the uniform prior."""
    merged = results.merge(pd.read_csv(REFERENCE_DIRECTORY / "predictive_tables.csv")).set_index(
        ["table", "n", "eps", "alpha"]
    )
    merged = merged[~merged.note.str.contains("not a test", na=False)]
    return (merged.kl - merged.exact) / merged.sd_per_rep / np.sqrt(1 / replication_count + 1 / 10_000)


def compute_regression_errors(results: pd.DataFrame, replication_count: int) -> pd.Series:
    index_columns = ["n", "eps", "alpha"]
    expected = (
        pd.read_csv(REFERENCE_DIRECTORY / "regression_study.csv")
        .astype({"eps": float, "alpha": float})
        .set_index(index_columns)
    )
    actual = results[results.figure == 2].set_index(index_columns).reindex(expected.index).dropna()
    names = [name for name in expected if f"{name}_se" in expected]
    errors = {name: (actual[name] - expected[name]) / expected[f"{name}_se"] for name in names}
    return pd.concat(errors).dropna() / np.sqrt(1 + expected.reps.iloc[0] / replication_count)


if __name__ == "__main__":
    for path in sys.argv[2:]:
        results = pd.read_csv(path)
        compute_errors = compute_table_errors if "table" in results else compute_regression_errors
        errors = compute_errors(results, int(sys.argv[1]))
        print(
            f"{path}: {(errors.abs() < 4).sum()} of {len(errors)} values within 4 standard errors; the worst is "
            f"{errors.abs().max():.2f}, at {', '.join(map(str, errors.abs().idxmax()))}; "
            f"root mean square {np.sqrt((errors**2).mean()):.2f}."
        )
