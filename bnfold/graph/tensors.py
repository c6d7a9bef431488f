"""Constant tensors that are read and transformed only when their values are needed."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from bnfold.errors import InputError
from bnfold.graph.dtypes import BITS, Array, DType, numpy_type, working_type

# A tensor of this size or more is kept out of the proto.
LARGE_BYTES = 1 << 13
# Large tensors are processed in blocks that fit in a core's cache, which also avoids large temporary arrays.
BLOCK_BYTES = 1 << 19
BLOCK_VALUES = BLOCK_BYTES // np.dtype(np.float64).itemsize
_MAX_PENDING_EDITS = 8

# The index of a block's first row, and its rows.
Block = tuple[int, Array]
# Changes a block of rows in place, given the index of its first row.
Edit = Callable[[Array, int], None]


@dataclass(frozen=True)
class FileSpan:
    """A range of bytes in a file. The file is open only during a read, so that it can be replaced afterwards."""

    path: Path
    offset: int
    nbytes: int

    def chunks(self, chunk_bytes: int = BLOCK_BYTES) -> Iterator[Array]:
        """Yield the bytes in chunks. Each chunk overwrites the one before, since they share a buffer."""
        buffer = np.empty(min(chunk_bytes, self.nbytes), np.uint8)
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                for start in range(0, self.nbytes, max(1, chunk_bytes)):
                    chunk = buffer[: self.nbytes - start]
                    if file.readinto(chunk.data) != len(chunk):
                        raise InputError(f"{self.path} got shorter while it was being read; run bnfold again")
                    yield chunk
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}; check the file and its disk") from None

    def read(self) -> Array:
        return next(self.chunks(self.nbytes), np.empty(0, np.uint8))

    def mapped(self) -> Array:
        """Memory-map the bytes, which avoids the copy that `read` makes. The file stays open while the array lives."""
        try:
            return np.asarray(np.memmap(str(self.path), np.uint8, "r", self.offset, self.nbytes))
        except (OSError, ValueError):  # some file systems can't map; any other cause is reported by reading
            return self.read()


class Tensor(ABC):
    """A constant tensor, whose values can be read whole or in blocks of rows."""

    elem_type: int
    shape: tuple[int, ...]
    # Whether a tensor made from this one belongs in external data.
    external = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * BITS[self.elem_type] // 8

    @abstractmethod
    def array(self) -> Array:
        """The values in the tensor's own type. Callers must not change them."""

    def wide(self) -> Array:
        """The values, with 16-bit floats widened to float32. Edited values are not yet rounded to the tensor's type."""
        return self.array().astype(working_type(self.elem_type), copy=False)

    def blocks(self) -> Iterator[Block]:
        """Yield blocks of rows, each with the index of its first row. The caller may overwrite them."""
        values = np.atleast_1d(self.wide())
        step = self._rows_per_block()
        for start in range(0, len(values), step):
            yield start, values[start : start + step].copy()

    def chunks(self) -> Iterator[Array]:
        """Yield the tensor's `raw_data` encoding in chunks."""
        dtype = numpy_type(self.elem_type)
        for _, block in self.blocks():
            yield block.astype(dtype, copy=False).reshape(-1).view(np.uint8)

    def edited(self, edit: Edit, work: DType) -> "Tensor":
        """A new tensor with `edit` applied, which is computed in the type `work` or a wider one."""
        return Edited(self, (edit,), np.promote_types(work, working_type(self.elem_type))).settled()

    def _rows_per_block(self) -> int:
        return max(1, BLOCK_BYTES // max(1, prod(self.shape[1:]) * working_type(self.elem_type).itemsize))


class InMemory(Tensor):
    """A tensor held as an array, which may be more precise than the tensor's element type."""

    def __init__(self, values: Array, elem_type: int, external: bool = False) -> None:
        self._values = values
        self.elem_type = elem_type
        self.shape = values.shape
        self.external = external

    def array(self) -> Array:
        return self._values.astype(numpy_type(self.elem_type), copy=False)

    def wide(self) -> Array:
        return self._values if self._values.dtype.itemsize >= 4 else super().wide()


class Stored(Tensor):
    """A tensor that is read from its file on each use."""

    def __init__(self, span: FileSpan, elem_type: int, shape: tuple[int, ...], external: bool) -> None:
        self._span = span
        self.elem_type = elem_type
        self.shape = shape
        self.external = external

    def array(self) -> Array:
        return self._span.read().view(numpy_type(self.elem_type)).reshape(self.shape)

    def blocks(self) -> Iterator[Block]:
        dtype = numpy_type(self.elem_type)
        step = self._rows_per_block()
        for count, chunk in enumerate(self._span.chunks(step * prod(self.shape[1:]) * dtype.itemsize)):
            rows = chunk.view(dtype).reshape(-1, *self.shape[1:])
            yield count * step, rows.astype(working_type(self.elem_type), copy=False)


class Mapped(Stored):
    """A memory-mapped tensor. The mapping is reused while any reader still holds it, to avoid repeated page faults."""

    _mapping: "weakref.ref[Array] | None" = None

    def array(self) -> Array:
        values = self._mapping() if self._mapping else None
        if values is None:
            values = self._span.mapped().view(numpy_type(self.elem_type)).reshape(self.shape)
            self._mapping = weakref.ref(values)
        return values


class Recomputed(Tensor):
    """A large tensor that is computed on each use, so that only one is in memory at a time."""

    def __init__(self, compute: Callable[[], Array], like: Tensor) -> None:
        self._compute = compute
        self.elem_type = like.elem_type
        self.shape = like.shape
        self.external = like.external

    def array(self) -> Array:
        return self._compute().astype(numpy_type(self.elem_type), copy=False)


class Edited(Tensor):
    """A tensor with pending edits, which are applied block by block as it is read or written."""

    def __init__(self, base: Tensor, edits: tuple[Edit, ...], work: DType) -> None:
        self._base, self._edits, self._work = base, edits, work
        self.elem_type, self.shape, self.external = base.elem_type, base.shape, base.external

    def array(self) -> Array:
        return self.wide().astype(numpy_type(self.elem_type), copy=False)

    def wide(self) -> Array:
        return self._apply(self._base.wide().astype(self._work), 0)

    def blocks(self) -> Iterator[Block]:
        for start, block in self._base.blocks():
            yield start, self._apply(block.astype(self._work, copy=False), start)

    def edited(self, edit: Edit, work: DType) -> Tensor:
        return Edited(self._base, (*self._edits, edit), np.promote_types(work, self._work)).settled()

    def settled(self) -> Tensor:
        """Apply the edits now if the tensor is small, or if so many are pending that each read would be slow."""
        if self.nbytes < LARGE_BYTES or len(self._edits) > _MAX_PENDING_EDITS:
            return InMemory(self.wide(), self.elem_type, self.external)
        return self

    def _apply(self, block: Array, start: int) -> Array:
        for edit in self._edits:
            edit(block, start)
        return block
