"""Size and memory limits of the kernels. `./run sanitize` runs these, and every other test, under AddressSanitizer."""

import gc
import os
import sys

import numpy as np
import pytest
from simulators import MODELS, simulate_example
from simulators.problems import build_problem

import rdpd

# Row counts at and adjacent to multiples of PAD, BLOCK and UNBUFFERED_BLOCK.
BOUNDARY_ROW_COUNTS = [boundary + offset for boundary in (16, 32, 64, 256, 512, 2048) for offset in (-1, 0, 1)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rdpd.RdpdWarning")
@pytest.mark.parametrize("name", MODELS)
def test_strided_input_matches_contiguous_input_at_block_boundaries(name):
    for row_count, draw_count in zip(BOUNDARY_ROW_COUNTS, [3, 4, 5, 63, 64, 65, 127, 128, 129] * 2):
        data = MODELS[name].simulate(1 + row_count % 7, row_count, np.random.default_rng(row_count), False)
        strided_data = data._replace(X=data.X.repeat(2, 0).repeat(2, 1)[::2, ::2], y=data.y[::-1].repeat(3, 0)[::-3])
        posterior = data.build_model().sample(draws=draw_count, rng=0)
        strided_posterior = strided_data.build_model().sample(draws=draw_count, rng=0)
        np.testing.assert_allclose(strided_posterior.predict(), posterior.predict(), rtol=1e-6, atol=1e-9)


@pytest.mark.slow
def test_term_count_above_int32_range_does_not_overflow(rng):
    problem = build_problem(rdpd.IID(rng.normal(size=1 << 20)), 0.5, True)
    objective = problem.likelihood.build_objective()
    values = objective.compute_values(np.tile(problem.initial_point, (2100, 1)))
    assert values == pytest.approx(objective.compute_curvature(problem.initial_point)[0], rel=1e-9)


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="requires /proc and the default allocator"
)
def test_repeated_sampling_does_not_leak_memory(rng):
    examples = [simulate_example(name, 2, 300, rng) for name in ("norm", "poisson", "bernoulli", "gamma")]

    def sample_repeatedly(repeat_count):
        for seed in range(repeat_count):
            method = "mcmc" if seed % 50 == 0 else "auto"
            examples[seed % 4].build_model().sample(draws=100, method=method, rng=seed, threads=1)

    def measure_resident_bytes():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    sample_repeatedly(500)
    initial_bytes = measure_resident_bytes()
    sample_repeatedly(10_000)
    assert measure_resident_bytes() - initial_bytes < 2e6
