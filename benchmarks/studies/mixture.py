"""The mixture sampler's speed, and its posterior's distance from f*.

python -m benchmarks.studies.mixture [replications]
"""

import sys

import numpy as np
from scipy import stats

import rdpd
from benchmarks.bench_mixture import measure_seconds_per_1000_sweeps
from benchmarks.simulators.models import simulate_three_components
from rdpd import misspec

if __name__ == "__main__":
    replication_count = int((sys.argv[1:] or [50])[0])
    model = rdpd.Mixture(simulate_three_components(10_000, np.random.default_rng(0)), scale=1)
    print(f"1,000 sweeps of 10,000 rows: {measure_seconds_per_1000_sweeps(model):.2f} s")
    projection = misspec.project(stats.norm(0, 2), "mixture", bounds=(-1, 1))
    print(misspec.concentration(projection, 0.05, [30, 300, 3000], replications=replication_count, rng=0, thin=1))
