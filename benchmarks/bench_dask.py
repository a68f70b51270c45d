"""Dask data, on one thread. The pass count should not grow with draw_count, nor memory with row_count."""

import dask
import dask.array as da
import numpy as np

import rdpd

CHUNK_SIZE = 100_000


class Partitioned:
    params = ([500_000, 2_000_000], [1000, 16_000])
    param_names = ("row_count", "draw_count")

    def setup(self, row_count, draw_count):
        rng = da.random.default_rng(0)
        self.read_count = 0
        self.X = rng.random((row_count, 5), chunks=(CHUNK_SIZE, 5))
        self.y = self.X.sum(1) + rng.standard_normal(row_count, chunks=CHUNK_SIZE)

    def _sample_posterior(self, y, draw_count):
        with dask.config.set(scheduler="synchronous"):
            rdpd.Regression(self.X, y).sample(draws=draw_count, rng=0)

    def _count_read(self, block):
        self.read_count += 1
        return block

    def time_sample(self, row_count, draw_count):
        self._sample_posterior(self.y, draw_count)

    def peakmem_sample(self, row_count, draw_count):
        self._sample_posterior(self.y, draw_count)

    def track_pass_count(self, row_count, draw_count):
        self._sample_posterior(self.y.map_blocks(self._count_read, meta=np.empty(0)), draw_count)
        return self.read_count / self.y.npartitions
