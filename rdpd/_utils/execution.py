"""Threads and progress bars for one call into rdpd.

Each call creates its own thread pools, because OpenMP and long-lived pools hang after `fork`. Work is divided into
chunks that don't depend on the number of threads, so results don't either. Chunks are short, so Ctrl-C is prompt.
"""

import contextvars
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from rdpd._kernels.interfaces import Density
from rdpd._utils.arrays import Array

PROGRESS_DELAY_SECONDS = 2.0
CHUNK_DURATION_NS = 2e7  # the maximum work between checks for Ctrl-C
MIN_THREAD_WORK_NS = 1e6


def _set_thread_count(library: LibController, thread_count: int) -> None:
    """Set the thread count of `library`, unless another thread holds a limit on it."""
    library.set_num_threads(thread_count)
    # threadpoolctl ignores all other threads' limits on OpenBLAS until the thread that set one releases it or exits.
    OpenBLASController.clear_controlling_thread()


def _limit_libraries(libraries: Iterable[LibController]) -> dict[LibController, int]:
    """Limit `libraries` to one thread, and return the previous thread counts of those that changed."""
    previous_counts = {}
    for library in libraries:
        if (thread_count := library.get_num_threads()) != 1:
            _set_thread_count(library, 1)
            if library.get_num_threads() == 1:
                previous_counts[library] = thread_count
    return previous_counts


def _restore_libraries(previous_counts: dict[LibController, int]) -> None:
    """Undo `_limit_libraries`, except for a library whose thread count the user has changed since."""
    for library, thread_count in previous_counts.items():
        if library.get_num_threads() == 1:
            _set_thread_count(library, thread_count)


def _has_thread_local_limit(library: LibController) -> bool:
    return library.internal_api == "mkl" or (library.internal_api == "openblas" and library.threading_layer == "openmp")


class _BlasThreadLimit:
    """Limits BLAS to one thread while any call runs.

    The last of overlapping calls restores a process-wide limit, and each call restores its own thread-local limit.
    `threadpool_limits` can't do this: of two overlapping contexts, the later one restores the earlier one's limit.
    """

    def __init__(self) -> None:
        self.reset_state()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset_state)

    def reset_state(self) -> None:
        self.lock = threading.Lock()
        self.active_call_count = 0
        self.previous_counts: dict[LibController, int] = {}

    @functools.cached_property
    def libraries(self) -> tuple[list[LibController], list[LibController]]:
        """The BLAS libraries whose limit is process-wide, and those whose limit is thread-local."""
        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        local_libraries = list(filter(_has_thread_local_limit, libraries))
        return [library for library in libraries if library not in local_libraries], local_libraries

    def acquire(self) -> dict[LibController, int]:
        """Apply the limit, and return the thread-local counts to pass to `release`."""
        with self.lock:
            shared_libraries, local_libraries = self.libraries
            if not self.previous_counts:
                self.previous_counts = _limit_libraries(shared_libraries)
            self.active_call_count += 1
            return _limit_libraries(local_libraries)

    def release(self, local_counts: dict[LibController, int]) -> None:
        with self.lock:
            _restore_libraries(local_counts)
            self.active_call_count = max(self.active_call_count - 1, 0)  # a fork during a call resets the count
            if not self.active_call_count:
                _restore_libraries(self.previous_counts)
                self.previous_counts = {}


_BLAS_THREAD_LIMIT = _BlasThreadLimit()


def create_progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> Any:
    """Return a tqdm bar with `options`, which is visible only in a terminal or a notebook."""
    from tqdm.auto import tqdm

    if "TQDM_DISABLE" not in os.environ:  # which the argument would override
        options["disable"] = None
    return tqdm(iterable, leave=False, **options)


class Executor:
    """Runs the work of one call on at most `threads` threads, or on every available core for None."""

    def __init__(self, threads: int | None) -> None:
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise ValueError(f"threads must be a positive integer, or None for every core; got {threads!r}.")
        self.requested_threads = threads
        self.start_time = time.monotonic()

    @functools.cached_property
    def threads(self) -> int:
        """The maximum number of threads. The default respects CPU affinity, cgroup quotas and PYTHON_CPU_COUNT."""
        if self.requested_threads:
            return int(self.requested_threads)
        # Importing joblib takes 60 ms and its count 0.07 ms, so calls too small for threads must not read this.
        import joblib

        return joblib.cpu_count()

    def track_progress[Item](self, items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
        """Yield `items`, with a progress bar once the call has run for `PROGRESS_DELAY_SECONDS`."""
        remaining = iter(items)
        for completed_count, item in enumerate(remaining, 1):
            yield item
            if completed_count < total and time.monotonic() - self.start_time > PROGRESS_DELAY_SECONDS:
                yield from create_progress_bar(remaining, desc=label, total=total, initial=completed_count)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str | None, cost: float = np.inf
    ) -> list[Result]:
        """Return the results of `function`, which should release the GIL, for all `items` in order.

        `cost` is the estimated total in nanoseconds. `label` names the progress bar, and None disables it.
        """

        def collect_results(results: Iterable[Result]) -> list[Result]:
            return list(self.track_progress(results, len(items), label) if label else results)

        max_worker_count = int(min(len(items), cost / MIN_THREAD_WORK_NS))
        if max_worker_count < 2 or self.threads < 2:
            return collect_results(map(function, items))
        context = contextvars.copy_context()
        pool = ThreadPoolExecutor(min(self.threads, max_worker_count))
        try:
            return collect_results(pool.map(lambda item: context.copy().run(function, item), items))
        finally:
            pool.shutdown(cancel_futures=True)

    def compute_values(self, density: Density, points: Array) -> Array:
        """Return the log of `density` at each row of `points`."""
        cost = density.cost_ns * len(points)
        if cost < 2 * MIN_THREAD_WORK_NS:
            return density.compute_values(points)
        # At least 32 points share each read of the data.
        chunk_size = int(max(32, min(CHUNK_DURATION_NS, max(cost / 64, MIN_THREAD_WORK_NS / 2)) / density.cost_ns))
        chunks = [points[start : start + chunk_size] for start in range(0, len(points), chunk_size)]
        return np.concatenate(self.map(density.compute_values, chunks, "Scoring draws", cost))


@contextmanager
def execution_context(threads: int | None = 1) -> Iterator[Executor]:
    """Yield an executor, with BLAS limited to one thread and NumPy's floating-point warnings disabled.

    All numerical work runs in this context. Overflow is expected in extreme tails, and is handled where it matters.
    """
    local_counts = _BLAS_THREAD_LIMIT.acquire()
    try:
        with np.errstate(all="ignore"):
            yield Executor(threads)
    finally:
        _BLAS_THREAD_LIMIT.release(local_counts)
