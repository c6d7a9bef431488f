"""Runs parts of a verification in parallel.

Reading weights, opening sessions and comparing results each use only one core. So two threads of our own keep the
processor busier than onnxruntime's thread pool does.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from bnfold.graph.tensors import BLOCK_BYTES
from bnfold.runtime.engine import Engine, Values, total_bytes
from bnfold.verification.context import STAGE_BYTES

_Result = TypeVar("_Result")

# Room for the results of two consecutive stages. With larger values, two runs at once would take too much memory.
_SMALL_BYTES = 2 * STAGE_BYTES
HALF_THE_CORES = max(1, (os.cpu_count() or 1) // 2)


def prefetched(stages: Iterator[_Result], values_of: Callable[[_Result], Values]) -> Iterator[_Result]:
    """Yield each stage while the next one is computed on another thread, if its values are small enough."""
    with ThreadPoolExecutor(1) as thread:
        stage = next(stages, None)
        while stage is not None:
            coming = start(thread, lambda: next(stages, None)) if is_small(values_of(stage)) else None
            yield stage
            stage = coming.result() if coming else next(stages, None)


def for_both_models(run: Callable[[int], Values], feeds: Values, weight_bytes: int) -> tuple[Values, Values]:
    """Call `run(0)` for the original and `run(1)` for the second model, in parallel if time and memory favour that."""
    if not (BLOCK_BYTES <= weight_bytes <= _SMALL_BYTES and is_small(feeds)):
        return run(0), run(1)
    with ThreadPoolExecutor(1) as thread:
        first, second = start(thread, lambda: run(0)), run(1)
        return first.result(), second


def share_between_threads(engine: Engine) -> None:
    """Raise the engine's limits on sessions and weights, and divide the cores, so that two threads can use it."""
    engine.most_sessions += 3  # a stage, and the second model's regions for it and for the stage before
    engine.most_weight_bytes = 3 * _SMALL_BYTES
    engine.threads_for = _threads_for


def start(thread: ThreadPoolExecutor, work: Callable[[], _Result]) -> Future[_Result]:
    """Start `work` on the thread, with the caller's NumPy error settings."""
    return thread.submit(copy_context().run, work)


def is_small(values: Values, growth: int = 1) -> bool:
    """Whether these values, or `growth` times as many, leave enough memory for two runs at once."""
    return growth * total_bytes(values.values()) <= _SMALL_BYTES


def _threads_for(fed_bytes: int) -> int:
    """How many threads onnxruntime gets for a session with inputs of this size. 0 means all cores.

    Small stages run two at a time, so each gets at most half the cores, and one thread for each BLOCK_BYTES of input.
    """
    if fed_bytes > _SMALL_BYTES:
        return 0
    return max(1, min(fed_bytes // BLOCK_BYTES, HALF_THE_CORES))
