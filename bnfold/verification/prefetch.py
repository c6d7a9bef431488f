"""Lets the original's next stage run while the changes of the last one are judged."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched(items: Iterator[_Item], is_small: Callable[[_Item], bool]) -> Iterator[_Item]:
    """While the caller works on a small item, a thread makes the next. Two large items would take too much memory."""
    with ThreadPoolExecutor(1) as thread:
        item = next(items, None)
        while item is not None:
            # The context holds NumPy's error settings.
            coming = thread.submit(copy_context().run, lambda: next(items, None)) if is_small(item) else None
            yield item
            del item
            item = coming.result() if coming else next(items, None)
