"""Cuts a tensor into blocks that stay in the processor's cache while several operations pass over them."""

from collections.abc import Iterator
from math import prod

import numpy as np

from bnfold.kernels._arguments import Array, DType

BLOCK_ELEMENTS = 1 << 17

Index = tuple[slice, ...]


def blocks(shape: tuple[int, ...], *, whole_rows: bool = False) -> Iterator[Index]:
    """Yields tuples of slices that cut a tensor into blocks. With `whole_rows`, the last axis is never cut.

    The blocks depend on the shape alone, so the results don't depend on the memory layout.
    """
    if 0 in shape:
        return
    whole = len(shape) - whole_rows
    while whole > 0 and prod(shape[whole - 1 :]) <= BLOCK_ELEMENTS:
        whole -= 1
    rest = (slice(None),) * (len(shape) - whole)
    if whole == 0:
        yield rest
        return
    step = max(1, BLOCK_ELEMENTS // prod(shape[whole:]))
    for leading in np.ndindex(shape[: whole - 1]):
        prefix = tuple(slice(i, i + 1) for i in leading)
        for start in range(0, shape[whole - 1], step):
            yield (*prefix, slice(start, start + step), *rest)


def along(vector: Array, axis: int, rank: int) -> Array:
    """Reshapes a per-channel vector to [C, 1, ..., 1], so that it broadcasts along `axis` of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - axis - 1))


class Scratch:
    """A reusable contiguous buffer for one block, in the type that the kernel computes in."""

    def __init__(self, dtype: DType) -> None:
        self._buffer = np.empty(0, dtype)

    def like(self, block: Array) -> Array:
        """Returns an uninitialized view of the buffer, in the block's shape."""
        if self._buffer.size < block.size:
            self._buffer = np.empty(block.size, self._buffer.dtype)
        return self._buffer[: block.size].reshape(block.shape)

    def over(self, block: Array) -> Array:
        """Returns the block itself if it is contiguous and has the buffer's type, and otherwise the buffer."""
        return block if block.dtype == self._buffer.dtype and block.flags.c_contiguous else self.like(block)

    def load(self, block: Array) -> Array:
        """Returns the block's values, contiguous and in the buffer's type. It copies only if it must."""
        loaded = self.over(block)
        store(block, loaded)
        return loaded


def store(values: Array, block: Array) -> None:
    """Copies `values` into `block`, with a cast. Does nothing if they are the same array."""
    if values is not block:
        np.copyto(block, values, casting="unsafe")
