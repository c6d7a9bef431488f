"""Reads the outputs that another runtime saved, and cuts them into the shapes that the original model gives."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnfold.data.files import explained_damage, member, open_numpy, read_tensor
from bnfold.data.listing import entries_of
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text
from bnfold.graph.signature import fed_inputs
from bnfold.wording import listed

_FORMATS = "a .npy, .npz or .pb file, or a folder of them"
_BY_POSITION = re.compile(r"(?:arr|output)_(\d+)", re.IGNORECASE)
_AN_INPUT = re.compile(r"input_\d+", re.IGNORECASE)
# Ways to normalize a tensor's name, from strict to loose. Tools replace the characters that a file name can't hold.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda name: re.sub(r"[/:\\]", "_", name),
    lambda name: re.sub(r"[\W_]+", "_", name).strip("_"),
    lambda name: re.sub(r"[\W_]+", "", name).lower(),
)


class _Piece(NamedTuple):
    """One saved array, not yet read. `keys` are the names by which it may match a tensor."""

    path: Path
    keys: tuple[str, ...]
    read: Callable[[], Array]

    def __str__(self) -> str:
        return f"`{self.keys[0]}` in {self.path}" if self.path.suffix.lower() == ".npz" else str(self.path)


class SavedOutputs:
    """The arrays of --outputs, matched to the model's tensors.

    The arrays of one tensor are read in file order as one stream of values, so they need not be batched as the inputs
    are.
    """

    def __init__(self, path: Path, flow: Dataflow) -> None:
        self._path = path
        self._outputs = list(dict.fromkeys(flow.outputs))
        self.assumed: dict[str, None] = {}
        self._spellings: list[dict[str, list[str]]] = [defaultdict(list) for _ in _SPELLINGS]
        inputs = [value.name for value in fed_inputs(flow.model.proto)]
        for name in (*flow.producers, *inputs):
            for spell, names in zip(_SPELLINGS, self._spellings, strict=True):
                names[spell(text(name))].append(name)
        if not path.exists():
            raise InputError(f"--outputs {path} does not exist; name {_FORMATS}")
        self._streams = {name: _Stream(name, pieces) for name, pieces in self._by_tensor(inputs).items()}
        self.tensors = list(self._streams)

    def take(self, name: str, expected: Array, free_axis: int | None = None) -> Array:
        """Returns a tensor's next saved values, in the shape of `expected`.

        Only `free_axis` may have another length.
        """
        if name not in self._streams:
            raise InputError(
                f"--outputs {self._path} holds no array for the output `{text(name)}`; save it by its name"
            )
        stream = self._streams[name]
        values = stream.take(expected, free_axis)
        if stream.assumption:
            self.assumed[stream.assumption] = None
        return values

    def require_used_up(self) -> None:
        """Raises InputError if saved values are left over after the last sample."""
        for stream in self._streams.values():
            stream.require_used_up()

    def _by_tensor(self, inputs: Sequence[str]) -> dict[str, list[_Piece]]:
        """Groups the saved arrays by the tensor that they belong to. Saved inputs are left out."""
        pieces = [piece for piece in _pieces(self._path) if not _AN_INPUT.fullmatch(piece.path.stem)]
        tensors = {piece: self._tensor_of(piece) for piece in pieces}
        if len(self._outputs) == 1 and self._outputs[0] not in tensors.values():
            tensors |= dict.fromkeys(_series_without_a_tensor(tensors), self._outputs[0])
        if unused := listed(f"`{piece.keys[0]}`" for piece, name in tensors.items() if name is None):
            self.assumed[f"no tensor of the model is called {unused}"] = None
        found: dict[str, list[_Piece]] = defaultdict(list)
        for piece, name in tensors.items():
            if name is not None and name not in inputs:
                found[name].append(piece)
        for name, series in found.items():
            if not _is_one_series(series):
                raise InputError(f"{listed(map(str, series))} all seem to be `{text(name)}`; keep one of them")
        return found

    def _tensor_of(self, piece: _Piece) -> str | None:
        """Returns the tensor that an array belongs to, by its name or by a position as in `output_0`, or None."""
        for key in piece.keys:
            for spell, names in zip(_SPELLINGS, self._spellings, strict=True):
                found = names.get(spell(key), [])
                if len(found) > 1:
                    either = " or ".join(f"`{text(name)}`" for name in found[:2])
                    raise InputError(f"{piece} could be {either}; save it in a .npz file, under its exact name")
                if found:
                    return found[0]
            if (position := _BY_POSITION.fullmatch(key)) and int(position[1]) < len(self._outputs):
                return self._outputs[int(position[1])]
        return None


class _Stream:
    """The saved values of one tensor, read across its files in order."""

    def __init__(self, name: str, pieces: list[_Piece]) -> None:
        self._name = text(name)
        self._pieces = deque(pieces)
        # The current piece, its values, and how many of those have been taken.
        self._piece = pieces[0]
        self._array: Array = np.empty(0)
        self._used = 0
        self._is_started = False
        self._has_channels_last: bool | None = None
        self.assumption = ""

    def take(self, expected: Array, free_axis: int | None) -> Array:
        if free_axis is not None and self._used == self._array.size and self._pieces:
            self._open_next(expected)
            if (rows := self._whole_rows(expected, free_axis)) is not None:
                self._used = rows.size
                return rows
        chunks = [np.empty(0, self._array.dtype if self._is_started else np.bool_)]
        needed = expected.size
        while needed:
            if self._used == self._array.size:
                self._open_next(expected)
            chunks.append(self._array.reshape(-1)[self._used : self._used + needed])
            self._used += len(chunks[-1])
            needed -= len(chunks[-1])
        return self._arranged(np.concatenate(chunks), expected) if expected.size else expected

    def require_used_up(self) -> None:
        if self._is_started and (self._pieces or self._used < self._array.size):
            piece = self._piece if self._used < self._array.size else self._pieces[0]
            cause = f"holds more values for `{self._name}` than --inputs gives"
            raise InputError(f"{piece} {cause}; save one result for each sample, in the same order")

    def _open_next(self, expected: Array) -> None:
        if not self._pieces:
            cause = f"ends with fewer values for `{self._name}` than --inputs gives"
            raise InputError(f"{self._piece} {cause}; save one result for each sample, in the same order")
        self._piece = piece = self._pieces.popleft()
        with explained_damage(piece.path, "--outputs", _FORMATS):
            self._array = np.ascontiguousarray(piece.read())
        self._used = 0
        self._is_started = True
        kind = self._array.dtype.kind
        if kind not in "biuf" or (expected.dtype.kind == "f" and kind != "f"):
            cause = f"holds {self._array.dtype.name}, but `{self._name}` is {expected.dtype.name}"
            raise InputError(f"{piece} {cause}; dequantize or convert it, and save it again")

    def _whole_rows(self, expected: Array, axis: int) -> Array | None:
        """Reshapes the current array like `expected`, with any length on `axis`.

        Returns None if no length gives the array's number of values.
        """
        row = int(np.prod([size for at, size in enumerate(expected.shape) if at != axis]))
        if not row or self._array.size % row:
            return None
        return self._array.reshape(*expected.shape[:axis], self._array.size // row, *expected.shape[axis + 1 :])

    def _arranged(self, values: Array, expected: Array) -> Array:
        """Reshapes flat values like `expected`, and transposes them if they were saved with their channels last."""
        as_is = values.reshape(expected.shape)
        if expected.ndim < 3 or expected.shape[1] == 1 or expected[0, 0].size == 1:
            self._layouts([expected.shape[1:]], expected)
            return as_is
        last_shape = np.moveaxis(expected, 1, -1).shape
        moved = np.moveaxis(values.reshape(last_shape), -1, 1)
        if self._has_channels_last is None:
            fitting = self._layouts([expected.shape[1:], last_shape[1:]], expected)
            how = ""
            if len(fitting) > 1:
                errors = [np.nansum(np.square(layout - expected, dtype=np.float64)) for layout in (as_is, moved)]
                fitting, how = [int(errors[1] < errors[0] / 2)], ", judging by its values"
            self._has_channels_last = fitting == [1]
            if self._has_channels_last:
                self.assumption = f"saved tensors have their channels last{how}"
        return moved if self._has_channels_last else as_is

    def _layouts(self, sample_shapes: list[tuple[int, ...]], expected: Array) -> list[int]:
        """Returns the indices of the `sample_shapes` that match the saved array's last axes, ignoring axes of size 1.

        An array with flattened samples matches them all. Raises InputError if none matches.
        """
        saved = [size for size in self._array.shape if size != 1]
        shapes = [[size for size in shape if size != 1] for shape in sample_shapes]
        fitting = [at for at, shape in enumerate(shapes) if not shape or saved[-len(shape) :] == shape]
        if not fitting and len(saved) > 1 and saved[-1] != np.prod(shapes[0]):
            cause = f"has the shape {list(self._array.shape)}, but `{self._name}` has {list(expected.shape)}"
            raise InputError(f"{self._piece} {cause}; save it in that shape, with its channels last, or flat")
        return fitting or list(range(len(shapes)))


def _series_without_a_tensor(tensors: Mapping[_Piece, str | None]) -> list[_Piece]:
    """Returns the arrays whose names match no tensor, if those names differ only in a number, and otherwise [].

    A model's only output may be saved that way, as 0.npy, 1.npy and so on. In such a series, a file that happens to
    share its number with a tensor's name is included too.
    """
    are_numbered = any(piece.keys[0].isdecimal() for piece, name in tensors.items() if name is None)
    pieces = [piece for piece, name in tensors.items() if name is None or (are_numbered and piece.keys[0].isdecimal())]
    return pieces if _is_one_series(pieces) else []


def _is_one_series(pieces: Sequence[_Piece]) -> bool:
    """Whether the arrays' names differ only in their numbers."""
    return len({re.sub(r"\d+", "", piece.keys[0]) for piece in pieces}) == 1


def _pieces(path: Path) -> Iterator[_Piece]:
    """Yields every array in a file, or in a folder and its subfolders."""
    suffix = path.suffix.lower()
    with explained_damage(path, "--outputs", _FORMATS):
        if path.is_dir():
            for entry in entries_of(path):
                if entry.suffix.lower() in (".npy", ".npz", ".pb") or (
                    entry.is_dir() and not path.resolve().is_relative_to(entry.resolve())
                ):
                    yield from _pieces(entry)
        elif suffix == ".pb":
            keys = tuple(filter(None, (text(read_tensor(path)[0]), path.stem)))
            yield _Piece(path, keys, lambda: read_tensor(path)[1])
        elif isinstance(loaded := open_numpy(path), np.ndarray):
            yield _Piece(path, (path.stem,), partial(_read, path, ""))
        else:
            with loaded:
                yield from [_Piece(path, (key,), partial(_read, path, key)) for key in loaded.files]


def _read(path: Path, key: str) -> Array:
    if isinstance(loaded := open_numpy(path), np.ndarray):
        return loaded
    with loaded:
        return member(path, loaded, key)
