"""One pass over the partitions for a whole batch of draws.

Compiled densities evaluate about a hundred points at a time, which would cost a pass each. So a batch is run once to
record its points; they are evaluated together; and the batch is run again to replay those values.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor

type LogDensity = Callable[[Array], Array]

_INTERCEPTOR: ContextVar[Callable[[LogDensity, Array], Array] | None] = ContextVar("interceptor", default=None)


def make_batchable(log_density: LogDensity) -> LogDensity:
    """Return `log_density`, with its calls merged whenever a `BatchingExecutor` makes them."""

    def evaluate_points(points: Array) -> Array:
        interceptor = _INTERCEPTOR.get()
        return interceptor(log_density, points) if interceptor else log_density(points)

    return evaluate_points


class BatchingExecutor(Executor):
    def compute_values(self, density: Any, points: Array) -> Array:
        return _run_in_one_pass(lambda: density.compute_values(points))

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str | None, cost: float = np.inf
    ) -> list[Result]:
        """The points at which `function` evaluates a density must not depend on its values at other points."""
        return _run_in_one_pass(lambda: [function(item) for item in items])


def _run_in_one_pass[Result](task: Callable[[], Result]) -> Result:
    requests: dict[LogDensity, list[Array]] = defaultdict(list)

    def record_points(log_density: LogDensity, points: Array) -> Array:
        requests[log_density].append(points)
        return np.zeros(len(points))

    with _INTERCEPTOR.set(record_points):
        result = task()
    if not requests:
        return result
    responses = {
        log_density: deque(np.split(log_density(np.vstack(tiles)), np.cumsum([*map(len, tiles[:-1])], dtype=np.intp)))
        for log_density, tiles in requests.items()
    }
    with _INTERCEPTOR.set(lambda log_density, _: responses[log_density].popleft()):
        return task()
