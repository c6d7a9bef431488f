"""Limits the time and memory that running a model may take."""

import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path

if sys.platform == "linux":
    import resource

# A run with a Loop gets this long, and a second more for every 5 MB of weights. docs/reference.md states the limits.
LOOP_SECONDS = 20.0
_WEIGHT_BYTES_PER_SECOND = 5e6
# The time for a Loop on synthetic values, and for every Loop after one has timed out.
BRIEF_LOOP_SECONDS = 1.0
# How long a run may go on after it is told to stop. onnxruntime stops only between two nodes.
_SECONDS_TO_STOP = LOOP_SECONDS / 2
# onnxruntime aborts if one of a Loop's many small allocations fails, so a Loop is stopped when this much memory is
# left. To use that up between two polls, it would have to allocate over 6 GB a second.
_BYTES_TO_STOP = 1 << 27
_POLL_SECONDS = 0.02
# The exit code of a process whose run went on after it was told to stop.
STUCK = 75
# The memory limit is the sum of this base and of the three terms below.
_BASE_BYTES = 3 << 29
# Each weight may be held at twice its width, in each of two models.
_BYTES_PER_WEIGHT_BYTE = 2 * 2
# A first layer may turn 3 channels into 64, and a dozen tensors of that size may be alive at once.
_BYTES_PER_INPUT_BYTE = 12 * 64 // 3
# The limit also counts reserved memory: each of five sessions has a thread for each core, with 8 MiB of stack.
_BYTES_PER_CORE = 5 << 23


def loop_seconds(weight_bytes: int) -> float:
    return LOOP_SECONDS + weight_bytes / _WEIGHT_BYTES_PER_SECOND


@contextmanager
def loop_deadline(operators: Container[str], seconds: float, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` if a run with a Loop takes over `seconds`, or nearly uses up the memory.

    If the run doesn't stop soon after, the process ends with the exit code STUCK. A run without a Loop is not watched.
    """
    finished, end = threading.Event(), time.monotonic() + seconds

    def watch() -> None:
        while time.monotonic() < end and _bytes_left() > _BYTES_TO_STOP:
            if finished.wait(_POLL_SECONDS):
                return
        stop()
        if not finished.wait(_SECONDS_TO_STOP):
            os._exit(STUCK)

    if "Loop" in operators:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextmanager
def memory_limit(weight_bytes: int, input_bytes: int) -> Iterator[None]:
    """Limits the process's memory, on Linux, to what a model and inputs of these sizes should need.

    An allocation past the limit then fails at once. Otherwise the system would grant it, and kill the process later.
    """
    if sys.platform != "linux":  # no other system applies this limit to mapped memory
        yield
        return
    limit = _bytes_in_use() + _BASE_BYTES + _BYTES_PER_CORE * (os.cpu_count() or 1)
    limit += _BYTES_PER_WEIGHT_BYTE * weight_bytes + _BYTES_PER_INPUT_BYTE * input_bytes
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _bytes_in_use() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * mmap.PAGESIZE


def _bytes_left() -> float:
    if sys.platform != "linux":
        return inf
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return inf if limit == resource.RLIM_INFINITY else limit - _bytes_in_use()
