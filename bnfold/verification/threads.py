"""Runs parts of a verification side by side.

Reading weights, opening sessions and comparing use one core, so this keeps two busier than onnxruntime's threads do.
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

# A stage's results and those of the stage before. Past this, two runs at once would take too much memory.
_SMALL_BYTES = 2 * STAGE_BYTES
HALF_THE_CORES = max(1, (os.cpu_count() or 1) // 2)


def prefetched(stages: Iterator[_Result], values_of: Callable[[_Result], Values]) -> Iterator[_Result]:
    """The next stage runs while the changes of the last one are judged."""
    with ThreadPoolExecutor(1) as thread:
        stage = next(stages, None)
        while stage is not None:
            coming = start(thread, lambda: next(stages, None)) if is_small(values_of(stage)) else None
            yield stage
            stage = coming.result() if coming else next(stages, None)


def for_both_models(run: Callable[[int], Values], feeds: Values, weight_bytes: int) -> tuple[Values, Values]:
    """`run` takes 0 for the original, and 1 for the second model."""
    if not (BLOCK_BYTES <= weight_bytes <= _SMALL_BYTES and is_small(feeds)):
        return run(0), run(1)
    with ThreadPoolExecutor(1) as thread:
        first, second = start(thread, lambda: run(0)), run(1)
        return first.result(), second


def share_between_threads(engine: Engine) -> None:
    engine.most_sessions += 3  # a stage, and the second model's regions for it and for the stage before
    engine.most_weight_bytes = 3 * _SMALL_BYTES
    engine.threads_for = _threads_for


def start(thread: ThreadPoolExecutor, work: Callable[[], _Result]) -> Future[_Result]:
    return thread.submit(copy_context().run, work)  # the context holds NumPy's error settings


def is_small(values: Values, growth: int = 1) -> bool:
    return growth * total_bytes(values.values()) <= _SMALL_BYTES


def _threads_for(fed_bytes: int) -> int:
    """Small stages run two at a time, each on half the cores. A thread pays only if it has a block to work on."""
    if fed_bytes > _SMALL_BYTES:
        return 0
    return max(1, min(fed_bytes // BLOCK_BYTES, HALF_THE_CORES))
