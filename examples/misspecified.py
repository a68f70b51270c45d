"""Posterior concentration under misspecification: Example 1 and section 5 of Ramamoorthi, Sriram and Martin.

python examples/misspecified.py [replications] [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import rdpd
from rdpd import misspec

GRID = np.linspace(0.05, 0.95, 19)
QUANTILE = 0.75
# The errors are skewed with mean 0, so they are neither normal nor asymmetric Laplace.
ERROR_DISTRIBUTION = stats.gamma(3, loc=-0.6, scale=0.2)


def compute_true_mean(x):
    return np.sin(2 * np.pi * x)


def simulate_fixed_design(n, rng):
    x = (np.arange(n) + 0.5) / n
    return x, compute_true_mean(x) + ERROR_DISTRIBUTION.rvs(n, random_state=rng)


def simulate_normal_regression(n, rng):
    return rdpd.SmoothRegression(*simulate_fixed_design(n, rng))


def simulate_quantile_regression(n, rng):
    return rdpd.QuantileRegression(*simulate_fixed_design(n, rng), QUANTILE, smooth=True)


def plot_example_1(ax):
    """The posterior converges to f* = U(0, 2) in the weighted L1 distance, but not in the ordinary one."""
    k = np.arange(1, 61)
    step_densities = [stats.rv_histogram(([b, 2 * (1 - b)], [0, 1, 1.5]), density=True) for b in 1 / 2 - 1 / (k + 2)]
    projection = misspec.project(stats.uniform(), candidates=[stats.uniform(0, 2), *step_densities])
    options = {"replications": 1, "prior": [0, *0.5**k], "rng": 0}  # every sample gives the same posterior
    for distance in "weighted_l1", "l1":
        study = misspec.concentration(projection, 0.21, [10, 50, 100, 200], distance=distance, **options)
        study.plot(ax, distance)
        print(f"Example 1, {distance}", study, sep="\n")
    ax.set_title("Appendix B, Example 1")


def run_section_5_studies(replication_count):
    """Yield a title and a concentration study for each of the three models."""
    options = {"replications": replication_count, "rng": 0}
    projection = misspec.project(stats.norm(0, 2), "mixture", bounds=(-1, 1))
    yield "Mixture, weighted L1", misspec.concentration(projection, 0.1, [25, 100, 400, 800], thin=1, **options)
    options |= {"sizes": [100, 400, 800, 1600], "at": GRID, "alpha": 0, "draws": 1000}
    yield (
        "Normal regression, sup norm",
        misspec.concentration(simulate_normal_regression, 0.1, centre=compute_true_mean(GRID), **options),
    )
    true_quantiles = compute_true_mean(GRID) + ERROR_DISTRIBUTION.ppf(QUANTILE)
    yield (
        "Quantile regression, sup norm",
        misspec.concentration(simulate_quantile_regression, 0.15, centre=true_quantiles, **options),
    )


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    plot_example_1(axes[0, 0])
    for ax, (title, study) in zip(axes.flat[1:], run_section_5_studies(replication_count)):
        print(title, study, sep="\n")
        study.plot(ax).set_title(title)
    if len(sys.argv) > 2:
        figure.savefig(sys.argv[2])
    else:
        plt.show()
