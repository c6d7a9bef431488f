"""Lets the original's next stage run while the changes of the last one are judged.

Reading weights, opening sessions and comparing use one core, so this keeps two busier than onnxruntime's threads do.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from bnfold.model.tensors import BLOCK_BYTES
from bnfold.runtime.engine import Engine, Values, total_bytes
from bnfold.verification.context import STAGE_BYTES

_Stage = TypeVar("_Stage")

# A stage's results and those of the stage before. Past this, two stages at once would take too much memory.
_SMALL_STAGE_BYTES = 2 * STAGE_BYTES


def prefetched(stages: Iterator[_Stage], values_of: Callable[[_Stage], Values]) -> Iterator[_Stage]:
    with ThreadPoolExecutor(1) as thread:
        stage = next(stages, None)
        while stage is not None:
            is_small = total_bytes(values_of(stage).values()) <= _SMALL_STAGE_BYTES
            # The context holds NumPy's error settings.
            coming = thread.submit(copy_context().run, lambda: next(stages, None)) if is_small else None
            yield stage
            stage = coming.result() if coming else next(stages, None)


def share_with_a_prefetch(engine: Engine) -> None:
    engine.most_sessions += 1
    engine.threads_for = _threads_for


def _threads_for(fed_bytes: int) -> int:
    """Small stages run two at a time, each on half the cores. A thread pays only if it has a block to work on."""
    if fed_bytes > _SMALL_STAGE_BYTES:
        return 0
    return max(1, min(fed_bytes // BLOCK_BYTES, (os.cpu_count() or 1) // 2))
