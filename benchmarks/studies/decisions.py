"""The choice of alpha, prediction intervals, false alarms, Wald tests, model comparison and updating, by simulation.

python -m benchmarks.studies.decisions [replications] [alpha | prediction | alarms | wald | compare | update ...]
"""

import sys
import warnings
from collections.abc import Iterator

import numpy as np
from scipy import stats
from tqdm import trange

import rdpd
from benchmarks.simulators import simulate_example

FIXED_ALPHAS = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1)


def create_generators(replication_count: int) -> Iterator[np.random.Generator]:
    return (np.random.default_rng(seed) for seed in trange(replication_count, leave=False, delay=2, disable=None))


def simulate_regression(
    rng: np.random.Generator, row_count: int, outlier_fraction: float, distance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return X and y, with `distance` added to the first `outlier_fraction` of the errors."""
    X = rng.standard_normal((row_count, 2))
    errors = rng.standard_normal(row_count)
    errors[: round(row_count * outlier_fraction)] += distance
    return X, 1 + X @ [2, -1] + errors


def tabulate_alpha_selection(replication_count: int) -> Iterator[list]:
    """Squared error of all the parameters together and of the location or coefficients alone, at 200 rows."""
    yield ["Model", "Outliers", "Best fixed α", "MSE ratio, auto", "location alone", "Hyvärinen", "Median auto α"]
    for model_name, truth in {"known scale": [0], "iid": [0, 1], "regression": [1, 2, -1, 1]}.items():
        for distance in (0, 3, 4, 6, 10):
            squared_errors = []
            chosen_alphas = []
            for rng in create_generators(replication_count):
                X, y = simulate_regression(rng, 200, 0.1, distance)
                fixed = {"scale": 1} if model_name == "known scale" else None
                model = (
                    rdpd.Regression(X, y) if model_name == "regression" else rdpd.IID(y - 1 - X @ [2, -1], fixed=fixed)
                )
                fits = [model.fit(choice) for choice in ("auto", "hyvarinen", *FIXED_ALPHAS)]
                squared_errors.append([(fit.params - truth) ** 2 for fit in fits])
                chosen_alphas.append(fits[0].alpha)
            errors = np.mean(squared_errors, 0)
            total_mse = errors.sum(1)
            location_mse = errors[:, : max(len(truth) - 1, 1)].sum(1)
            ratios = (
                total_mse[0] / total_mse[2:].min(),
                location_mse[0] / location_mse[2:].min(),
                total_mse[1] / total_mse[2:].min(),
            )
            outlier_label = f"10% at {distance}σ" if distance else "none"
            yield [
                model_name,
                outlier_label,
                FIXED_ALPHAS[total_mse[2:].argmin()],
                *(f"{ratio:.2f}" for ratio in ratios),
                f"{np.median(chosen_alphas):g}",
            ]


def tabulate_prediction_coverage(replication_count: int) -> Iterator[list]:
    """Coverage of 95% intervals for a new clean row of a normal regression."""
    distances = (3, 4, 6, 10, 100)
    yield ["Rows", "Outliers", *(f"at {distance}σ" for distance in distances)]
    for row_count, outlier_fraction in [(50, 0), (50, 0.1), (50, 0.2), (200, 0), (200, 0.1), (200, 0.2)]:
        coverage = np.zeros(len(distances))
        for rng in create_generators(replication_count):
            for k, distance in enumerate(distances):
                posterior = rdpd.Regression(*simulate_regression(rng, row_count, outlier_fraction, distance)).sample(
                    draws=500, rng=rng
                )
                X = rng.standard_normal((8, 2))
                limits = posterior.predict_interval(X) - (1 + X @ [2, -1])[:, None]
                coverage[k] += np.diff(stats.norm.cdf(limits)).mean() / replication_count
        yield [row_count, f"{outlier_fraction:.0%}", *(f"{value:.1%}" for value in coverage)]


def tabulate_false_alarms(replication_count: int) -> Iterator[list]:
    """The fraction of clean rows that are flagged as outliers."""
    yield ["Family", "Covariates", "Rows", "rate=0.01", "rate=0.001"]
    for name, column_count in [("norm", 0), ("norm", 2), ("gamma", 2), ("poisson", 2), ("nbinom", 2), ("binom", 2)]:
        for row_count in (20, 50, 200):
            fits = [
                simulate_example(name, column_count, row_count, rng).build_model().fit()
                for rng in create_generators(replication_count)
            ]
            fractions = (np.mean([fit.outliers(rate) for fit in fits]) for rate in (0.01, 0.001))
            yield [name, column_count, row_count, *(f"{fraction:.4f}" for fraction in fractions)]


def tabulate_wald_size(replication_count: int) -> Iterator[list]:
    """How often a true hypothesis about both slopes is rejected at 5%."""
    yield ["Rows", "Clean", "10% outliers at 10σ"]
    for row_count in (20, 50, 200):
        cells = [row_count]
        for outlier_fraction in 0, 0.1:
            fits = (
                rdpd.Regression(*simulate_regression(rng, row_count, outlier_fraction, 10)).fit()
                for rng in create_generators(replication_count)
            )
            rejection_rate = np.mean([fit.wald_test({"x0": 2, "x1": -1}).pvalue < 0.05 for fit in fits])
            cells.append(f"{rejection_rate:.1%}")
        yield cells


def tabulate_model_selection(replication_count: int) -> Iterator[list]:
    """y depends on x and not on z, but a tenth of the rows, those with the largest z, are 10 sds too high."""
    selections = []
    for rng in create_generators(replication_count):
        x, z, errors = rng.standard_normal((3, 200))
        y = 1 + 0.5 * x + errors + 10 * (z > np.quantile(z, 0.9))
        models = {"true": rdpd.Regression(x, y), "none": rdpd.IID(y), "z": rdpd.Regression(z, y)}
        models["both"] = rdpd.Regression(np.c_[x, z], y)
        fits = {name: model.fit(0) for name, model in models.items()}
        aic = {name: 400 * np.log(fit.params[-1]) + 2 * len(fit.params) for name, fit in fits.items()}
        non_nested_names = ["true", "none", "z"]
        table = rdpd.compare(models)
        # The smallest model within two standard errors of the best.
        near_best_names = table.index[-table.difference <= 2 * table.difference_se]
        most_parsimonious = min(near_best_names, key=lambda name: len(fits[name].params))
        best_non_nested = rdpd.compare({name: models[name] for name in non_nested_names}).index[0]
        selections.append(
            [
                best_non_nested,
                min(non_nested_names, key=aic.get),
                table.index[0],
                most_parsimonious,
                min(aic, key=aic.get),
            ]
        )
    success_rates = [f"{rate:.1%}" for rate in (np.array(selections) == "true").mean(0)]
    yield ["Candidates", "`compare`", "smallest within 2 se", "AIC"]
    yield ["1, x, z", success_rates[0], "", success_rates[1]]
    yield ["1, x, z, x + z", *success_rates[2:]]


def tabulate_update_error(replication_count: int) -> Iterator[list]:
    """The distance of an updated mean from a refit's, in Monte Carlo standard errors; 1 if they agree."""
    yield ["New rows", "Reweighted", "Root mean square distance"]
    for new_row_count in (1, 10, 50, 200):
        distances = []
        is_reweighted = []
        for rng in create_generators(replication_count):
            X, y = simulate_regression(rng, 200 + new_row_count, 0.1, 10)
            updated = rdpd.Regression(X[:200], y[:200]).sample(rng=rng).update(X[200:], y[200:], rng=rng)
            refit = rdpd.Regression(X, y).sample(rng=rng)
            distances.append(
                (updated.mean() - refit.mean()) / refit.std() / np.sqrt(1 / updated.ess() + 1 / refit.ess())
            )
            is_reweighted.append(updated.method == "reweighting")
        yield [
            f"200 + {new_row_count}",
            f"{np.mean(is_reweighted):.0%}",
            f"{np.sqrt(np.mean(np.square(distances))):.2f}",
        ]


# Each function yields the header and then the rows of a table, whose caption is the function's docstring.
STUDIES = {
    "alpha": tabulate_alpha_selection,
    "prediction": tabulate_prediction_coverage,
    "alarms": tabulate_false_alarms,
    "wald": tabulate_wald_size,
    "compare": tabulate_model_selection,
    "update": tabulate_update_error,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", rdpd.RdpdWarning)
    for name in sys.argv[2:] or STUDIES:
        print(f"\n{STUDIES[name].__doc__}\n")
        for row_index, cells in enumerate(STUDIES[name](int((sys.argv[1:] or [1000])[0]))):
            print("|", " | ".join(map(str, cells)), "|")
            if row_index == 0:
                print("|---" * len(cells) + "|")
