"""A mixture with an unknown scale: the sampler's speed and mixing, and the scale that `fit` chooses for few rows.

python -m benchmarks.studies.mixture_scale [replications] [shape ...]
"""

import sys
import time

import numpy as np

import rdpd
from benchmarks.bench_mixture import measure_seconds_per_1000_sweeps
from benchmarks.simulators.models import simulate_three_components

SHAPES = {
    "groups": simulate_three_components,
    "t3": lambda row_count, rng: rng.standard_t(3, row_count),
    "lognormal": lambda row_count, rng: rng.lognormal(size=row_count),
}

if __name__ == "__main__":
    replication_count = int((sys.argv[1:] or [10])[0])
    model = rdpd.Mixture(simulate_three_components(10_000, np.random.default_rng(0)))
    print(f"1,000 sweeps of 10,000 rows: {measure_seconds_per_1000_sweeps(model):.2f} s")
    for shape in sys.argv[2:] or SHAPES:
        for row_count in 1000, 3000, 10_000:
            start_time = time.process_time()
            rhats = []
            scale_ess = []
            for rng in map(np.random.default_rng, range(replication_count)):
                posterior = rdpd.Mixture(SHAPES[shape](row_count, rng)).sample(rng=rng)
                rhats.append(posterior.rhat().max())
                scale_ess.append(posterior.ess()[posterior.names.index("scale")])
            seconds = (time.process_time() - start_time) / replication_count
            print(
                f"{shape}, {row_count} rows: max R-hat {max(rhats):.3f}, "
                f"min scale ESS {min(scale_ess):.0f}, {seconds:.1f} s"
            )
    generators = map(np.random.default_rng, range(100, 100 + 10 * replication_count))
    scales = [rdpd.Mixture(rng.normal(rng.choice([-2, 2], 50))).fit().scale for rng in generators]
    print("fit's scale for two groups of sd 1, 50 rows; 10%, 50%, 90%:", np.quantile(scales, [0.1, 0.5, 0.9]).round(2))
