"""Dask collections that are partitioned into the same rows, and passes over them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import dask
import dask.array as da
import numpy as np

from rdpd._design.dense import check_column_count
from rdpd._utils.execution import PROGRESS_DELAY_SECONDS, create_progress_bar, execution_context
from rdpd._utils.lazy import has_dask_collection

type Blocks = Mapping[str, Any]  # one partition of each argument, by the argument's name
type Task = Callable[[Blocks], Any]

FAN_IN = 16
_PROGRESS_BAR: ContextVar[Any] = ContextVar("progress_bar", default=None)


@contextmanager
def count_passes() -> Iterator[None]:
    """Count the passes of a long call on a progress bar."""
    bar = create_progress_bar(desc="Passes over the data", unit="pass", delay=PROGRESS_DELAY_SECONDS)
    with bar, _PROGRESS_BAR.set(bar):
        yield


class Partitions:
    """Tasks that are given to its methods run on whichever scheduler is current."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        self.constants = {name: value for name, value in given.items() if np.isscalar(value)}
        self.collections = _align_chunks({name: value for name, value in given.items() if name not in self.constants})
        self.has_frames = not any(isinstance(collection, da.Array) for collection in self.collections.values())
        # Optimized one at a time, a frame's columns could each be read again, or be partitioned differently.
        delayed = {
            name: list(np.ravel(value.to_delayed(False))) if isinstance(value, da.Array) else value.to_delayed(False)
            for name, value in self.collections.items()
        }
        if len({len(blocks) for blocks in delayed.values()}) > 1:
            counts = ", ".join(f"{name} has {len(blocks)}" for name, blocks in delayed.items())
            raise ValueError(
                f"Dask arguments must have the same partitions, but {counts}. Take them from one frame, or "
                "repartition them alike."
            )
        self._delayed_blocks = list(zip(*delayed.values()))

    def __len__(self) -> int:
        return len(self._delayed_blocks)

    def _wrap_task(self, task: Task, partition_index: int | None = None) -> Callable[..., Any]:
        # Dask would search and rebuild any container among a task's arguments, but leaves a partial alone.
        return functools.partial(_run_task, task, list(self.collections), self.constants, partition_index)

    def _delay_tasks(self, tasks: Task | Sequence[Task]) -> list[Any]:
        return [
            dask.delayed(self._wrap_task(tasks if callable(tasks) else tasks[index], index), "rdpd", pure=False)(
                *blocks
            )
            for index, blocks in enumerate(self._delayed_blocks)
        ]

    def collect_results(self, tasks: Task | Sequence[Task]) -> list[Any]:
        """Run one pass, with one task for all the partitions or a task for each."""
        return list(_run_pass(self._delay_tasks(tasks)))

    def sum_results(self, task: Task) -> Any:
        """Run one pass that adds up tuples of arrays, except None, in an order that doesn't depend on the workers."""
        sums = self._delay_tasks(task)
        while len(sums) > 1:
            batches = itertools.batched(sums, FAN_IN, strict=False)
            sums = [dask.delayed(_add_tuples, pure=False)(*batch) for batch in batches]
        return _run_pass(sums)[0]

    def map_rows(self, task: Task, template: Any, row_counts: Sequence[float] | None = None) -> Any:
        """Return a lazy collection of values for each row, which are like `template`: pandas objects, or arrays."""
        first = next(iter(self.collections.values()))
        if self.has_frames:
            import dask.dataframe as dd

            if np.ndim(template) > 2:
                raise ValueError("These intervals have three axes, which a Dask frame can't hold. Give rows in memory.")
            meta = template.iloc[:0].set_axis(dd.utils.make_meta(first).index)
            function = self._wrap_task(functools.partial(_run_or_return_empty, task, meta))
            return dd.map_partitions(function, *self.collections.values(), meta=meta, enforce_metadata=False)
        meta = np.asarray(template)[:0]
        row_counts = row_counts or (first.chunks[0] if isinstance(first, da.Array) else [np.nan] * len(self))
        chunks = zip(self._delay_tasks(functools.partial(_run_or_return_empty, task, meta)), row_counts)
        return da.concatenate([da.from_delayed(chunk, (count, *meta.shape[1:]), meta=meta) for chunk, count in chunks])


def _align_chunks(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Give arrays whole rows in a chunk and, where their lengths are known, the same rows as the first such array."""
    arrays = (value for value in arguments.values() if isinstance(value, da.Array))
    row_chunks = next((array.chunks[0] for array in arrays if not np.isnan(array.shape[:1]).all()), None)
    aligned = {}
    for name, value in arguments.items():
        if not has_dask_collection(value):
            if row_chunks is None or hasattr(value, "columns") or isinstance(value, Mapping):
                raise TypeError(
                    f"{name} is a {type(value).__name__} in memory, whose rows can't be paired with those of the Dask "
                    "arguments. Make it a Dask collection with the same partitions."
                )
            value = da.from_array(np.asanyarray(value), chunks=-1)
        if isinstance(value, da.Array):
            value = _rechunk_array(name, value, row_chunks)
        elif not (hasattr(value, "iloc") or hasattr(value, "to_frame")):
            raise TypeError(f"{name} must be a Dask array, frame or series; got a Dask {type(value).__name__}.")
        aligned[name] = value
    return aligned


def _rechunk_array(name: str, array: Any, row_chunks: Sequence[int] | None) -> Any:
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have a row for each observation, in 1 or 2 dimensions; got {array.ndim}.")
    check_column_count(array.shape[1] if array.ndim == 2 else 1)
    if row_chunks is not None and not np.isnan(array.shape[0]):
        if array.shape[0] != sum(row_chunks):
            raise ValueError(f"{name} has {array.shape[0]} rows, but others have {sum(row_chunks)}. They must match.")
        array = array.rechunk({0: row_chunks})
    return array.rechunk({1: -1}) if array.numblocks[1:] > (1,) else array


def _run_pass(delayed: Sequence[Any]) -> Any:
    results = dask.compute(*delayed)
    if (bar := _PROGRESS_BAR.get()) is not None:
        bar.update()
    return results


def _run_task(task: Task, names: list[str], constants: Blocks, partition_index: int | None, *blocks: Any) -> Any:
    try:
        with execution_context():
            return task({**dict(zip(names, blocks)), **constants})
    except ValueError as error:
        if partition_index is None or type(error) is not ValueError:
            raise
        raise ValueError(f"In partition {partition_index}: {error}") from None


def _add_tuples(*terms: Any) -> Any:
    with execution_context():
        return tuple(map(sum, zip(*filter(None, terms)))) or None


def _run_or_return_empty(task: Task, meta: Any, blocks: Blocks) -> Any:
    if (values := task(blocks)) is None:
        return meta
    return np.asarray(values) if isinstance(meta, np.ndarray) else values
