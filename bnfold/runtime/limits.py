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

# docs/reference.md states these limits. A run with a Loop gets this long, and a second more for every 5 MB of weights.
LOOP_SECONDS, _WEIGHT_BYTES_PER_SECOND = 20.0, 5e6
# For a Loop on synthetic values, and for every Loop once one has run out of time.
BRIEF_LOOP_SECONDS = 1.0
# onnxruntime stops only between two nodes, so the last one gets half of a Loop's time.
_SECONDS_TO_STOP = LOOP_SECONDS / 2
# onnxruntime aborts if one of a Loop's many small allocations fails, so a Loop is stopped this far before that.
# It would have to take over 6 GB a second to get there between two looks.
_BYTES_TO_STOP, _POLL_SECONDS = 1 << 27, 0.02
# The exit code of a process whose run went on after it was told to stop.
STUCK = 75
# A weight may be held widened, in both models. A first layer may make 64 channels of 3, and a dozen such tensors live.
_BASE_BYTES, _BYTES_PER_WEIGHT_BYTE, _BYTES_PER_INPUT_BYTE = 3 << 29, 2 * 2, 12 * 64 // 3
# The limit counts reserved memory, and so a thread's 8 MiB of stack in each of five sessions.
_BYTES_PER_CORE = 5 << 23


def loop_seconds(weight_bytes: int) -> float:
    return LOOP_SECONDS + weight_bytes / _WEIGHT_BYTES_PER_SECOND


@contextmanager
def loop_deadline(operators: Container[str], seconds: float, stop: Callable[[], None]) -> Iterator[None]:
    """Stop a run with a Loop after `seconds`, or when memory is nearly used up. If it goes on, end the process."""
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
    """Make an allocation past the limit fail. Otherwise the system would grant it, and kill the process later."""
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
