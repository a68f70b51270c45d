"""Fit data several times larger than the memory of a local Dask cluster.

python -m benchmarks.studies.large_data [millions of rows] [MB per worker]
"""

import resource
import sys
import time

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import rdpd

WORKER_COUNT = 2
CHUNK_SIZE = 250_000
COLUMN_COUNT = 5
TRUTH = np.arange(COLUMN_COUNT + 1.0)


def simulate_partition(block_id):
    """Return a partition whose first 10% of rows are outliers. Each pass regenerates it, as it would reread a file."""
    rng = np.random.default_rng(block_id[0])
    table = (rng.random((CHUNK_SIZE, COLUMN_COUNT + 1)) - 0.5) * 12**0.5
    table[:, -1] = TRUTH[0] + table[:, :-1] @ TRUTH[1:] + rng.standard_normal(CHUNK_SIZE)
    table[: CHUNK_SIZE // 10, -1] += 30
    return table


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main(millions_of_rows=64.0, worker_megabytes=500.0):
    partition_count = max(int(millions_of_rows * 1e6 / CHUNK_SIZE), 1)
    table = da.map_blocks(
        simulate_partition, chunks=((CHUNK_SIZE,) * partition_count, (COLUMN_COUNT + 1,)), meta=np.empty((0, 0))
    )
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(
            n_workers=WORKER_COUNT, threads_per_worker=1, memory_limit=int(worker_megabytes * 1e6), **cluster_options
        ) as cluster,
        Client(cluster) as client,
    ):
        initial_workers = set(client.nthreads())
        start_time = time.perf_counter()
        pass_count = 0

        def run_counted_pass(*args, **kwargs):
            nonlocal pass_count
            pass_count += 1
            return client.get(*args, **kwargs)

        with dask.config.set(scheduler=run_counted_pass):
            posterior = rdpd.Regression(table[:, :-1], table[:, -1]).sample(rng=0)
        seconds = time.perf_counter() - start_time
        outlier_fraction = posterior.outliers().mean().compute()
        peak_megabytes = client.run(get_peak_megabytes).values()
        restart_count = len(initial_workers - set(client.nthreads()))
    print(posterior)
    data_megabytes = table.nbytes / 1e6
    memory_ratio = data_megabytes / worker_megabytes / WORKER_COUNT
    print(f"data: {data_megabytes:,.0f} MB, {memory_ratio:.1f} times all workers' limits")
    print(
        f"peak memory: a worker {max(peak_megabytes):.0f} MB of {worker_megabytes:.0f}, "
        f"the client {get_peak_megabytes():.0f} MB"
    )
    print(
        f"{seconds:.0f} s; {pass_count} passes; {restart_count} workers restarted; "
        f"{outlier_fraction:.2%} of the rows flagged"
    )
    errors = (posterior.mean()[:-1] - TRUTH) / posterior.std()[:-1]
    print("coefficients' errors, in posterior sds:", errors.round(2))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
