"""Coverage, robustness and efficiency of the time series models.

python -m benchmarks.studies.series [replications] [case ...]
"""

import sys
import warnings

import numpy as np
from scipy import signal

import rdpd
from benchmarks.simulators.series import SERIES, add_additive_outliers

LENGTH = 1000


def compute_rmse(errors):
    return np.sqrt(np.mean(np.square(errors), axis=0))


def is_covered(result, truth):
    lower, upper = result.interval().T
    return (lower <= truth) & (truth <= upper)


def format_values(values):
    return " ".join(f"{value:.3f}" for value in values)


def print_accuracy(name, replication_count):
    simulate, build_model, truth, sd, has_counts, _, is_positive = SERIES[name]
    rng = np.random.default_rng(0)
    records = []
    is_forecast_covered = []
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        for _ in range(replication_count):
            y, future_y = np.split(simulate(rng, LENGTH + 5), [LENGTH])
            estimate = build_model(y).fit()
            posterior = build_model(y).sample(draws=1000, rng=rng, threads=1)
            contaminated = (
                build_model(add_additive_outliers(rng, y, sd, has_counts, is_positive)).fit() if sd else estimate
            )
            records.append(
                [is_covered(posterior, truth), is_covered(estimate, truth), estimate.params, contaminated.params]
            )
            if name != "MarkovChain":
                forecast = posterior.forecast(5)
                is_forecast_covered.append((forecast["lower"] <= future_y) & (future_y <= forecast["upper"]))
    posterior_coverage, estimate_coverage, clean, contaminated = np.array(records).swapaxes(0, 1)
    ratio = format_values(compute_rmse(contaminated - truth) / compute_rmse(clean - truth)) if sd else "-"
    forecast_coverage = format_values([np.mean(is_forecast_covered)]) if is_forecast_covered else "-"
    print(
        name,
        format_values(posterior_coverage.mean(0)),
        format_values(estimate_coverage.mean(0)),
        forecast_coverage,
        ratio,
        len(caught_warnings),
        sep=" | ",
    )
    for message in {str(warning.message) for warning in caught_warnings}:
        print("   ", message)


def print_safeguard_cost(replication_count):
    """Print the safeguard's RMSE ratio on clean series that a rule based on the global median would flag."""
    processes = {
        "random walk with drift": (1.0, lambda rng: 0.3 + rng.standard_normal(LENGTH)),
        "exponential growth": (1.005, lambda rng: 0.3 + rng.standard_normal(LENGTH)),
        "exponential errors": (0.6, lambda rng: rng.standard_exponential(LENGTH)),
        "log-normal errors": (0.6, lambda rng: rng.lognormal(size=LENGTH)),
    }
    for name, (slope, draw_errors) in processes.items():
        rng = np.random.default_rng(0)
        models = [rdpd.AR(signal.lfilter([1], [1, -slope], draw_errors(rng))) for _ in range(replication_count)]
        slopes = [[model.fit(safeguards=is_enabled).params[1] for is_enabled in (True, False)] for model in models]
        safeguarded_rmse, plain_rmse = compute_rmse(np.array(slopes) - slope)
        print(f"{name}: RMSE of lag1 with the safeguard over that without, {safeguarded_rmse / plain_rmse:.2f}")


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    print("case | posterior's coverage | estimate's | forecast's | RMSE with spikes over clean | warnings")
    for case in sys.argv[2:] or SERIES:
        print_accuracy(case, replication_count)
    if not sys.argv[2:]:
        print_safeguard_cost(replication_count)
