"""The limit on BLAS threads during calls, and the thread count after them."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from rdpd._utils import execution

# A call is split into its entry and its exit, so that the order of overlapping calls is deterministic.
SCRIPT = """
import itertools
from concurrent.futures import ThreadPoolExecutor
import rdpd
from threadpoolctl import ThreadpoolController
from rdpd._utils.execution import Executor, execution_context

assert Executor(None).threads == 1  # from PYTHON_CPU_COUNT
blas = ThreadpoolController().select(user_api="blas")
worker = ThreadPoolExecutor(1)
initial_count = max((library.num_threads for library in blas.lib_controllers), default=1)
runners = {"main": lambda task, *args: task(*args), "worker": lambda task, *args: worker.submit(task, *args).result()}

def assert_thread_count(expected):
    assert all(library.num_threads == expected for library in blas.lib_controllers), (expected, blas.info())

def check_overlapping_calls(expected):
    for entry_order, exit_order in itertools.product(itertools.permutations(["worker", "main"]), repeat=2):
        contexts = {name: execution_context.__wrapped__() for name in runners}
        for name in entry_order:
            runners[name](next, contexts[name])
        for name in exit_order:
            assert_thread_count(1)
            runners[name](next, contexts[name], None)
        assert_thread_count(expected)

with blas.limit(limits=3):
    check_overlapping_calls(3)
check_overlapping_calls(initial_count)
runners["worker"](rdpd.IID([1, 2, 4, 7], "norm").fit)
with blas.limit(limits=1):
    assert_thread_count(1)
    runners["worker"](rdpd.IID([1, 2, 4, 7], "norm").fit)
    assert_thread_count(1)
assert_thread_count(initial_count)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda seed: rdpd.IID([1, 2, 4, 7], "norm").sample(rng=seed), range(12)))
    assert_thread_count(initial_count)
"""


class ThreadLocalLibrary:
    """A mock of MKL's controller, whose limit applies only to the thread that sets it."""

    def __init__(self):
        self.state = threading.local()

    def get_num_threads(self):
        return getattr(self.state, "thread_count", 4)

    def set_num_threads(self, thread_count):
        self.state.thread_count = thread_count


def test_overlapping_calls_restore_thread_count_and_respect_user_limit():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2", "PYTHON_CPU_COUNT": "1"}
    process = subprocess.run([sys.executable, "-Pc", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_thread_local_limit_is_restored_in_each_thread(monkeypatch):
    library = ThreadLocalLibrary()
    limit = execution._BLAS_THREAD_LIMIT
    monkeypatch.setattr(limit, "libraries", ([], [library]))
    with ThreadPoolExecutor(1) as worker:
        worker_counts = worker.submit(limit.acquire).result()
        with execution.execution_context():
            assert library.get_num_threads() == worker.submit(library.get_num_threads).result() == 1
            worker.submit(limit.release, worker_counts).result()
        assert library.get_num_threads() == worker.submit(library.get_num_threads).result() == 4
