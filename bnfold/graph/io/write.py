"""Writes a model atomically.

External data goes to an unused file name, and the model to a temporary one. Renaming the model commits both, so a model
never refers to another run's data.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from threading import Thread

from google.protobuf.message import EncodeError

from bnfold.errors import OutputError
from bnfold.graph.io import wire
from bnfold.graph.io.external import data_locations, refer_to_file
from bnfold.graph.io.read import load
from bnfold.graph.model import Model, Payload
from bnfold.graph.proto import ModelProto, TensorProto, stored_tensors
from bnfold.graph.tensors import BLOCK_BYTES, LARGE_BYTES, FileSpan
from bnfold.paths import check_writable, create, keep_mode, same_file, shared_mode, temporary_beside, temporary_folder

# Runtimes map large tensors into memory, which needs an offset that is a multiple of the page size.
_PAGE_BYTES, _CACHE_LINE_BYTES = 4096, 64
_OTHER_OUTPUT = "choose another place with -o"

Pieces = Sequence[bytes | Payload]


def check_destination(path: Path) -> None:
    """Create the output's folder, and raise OutputError if the output can't be written."""
    with _explained(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # raises for a loop of symlinks, which the tests below would take for a missing file
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise OutputError(f"the output {path} is a folder or a device; name a file with -o")
        check_writable(path)


def encoded(model: Model, proto: ModelProto) -> Pieces:
    """Serialize a proto as a single file, and return the byte strings and tensor data to write, in order.

    The proto's large tensors hold only placeholders (markers), which are replaced by their data from `model`.
    """
    return wire.splice(proto.SerializeToString(), model.marker_prefix, model.payload)


class FileLayout:
    """Divides a model's bytes between the model file and, if it needs one, an external data file."""

    def __init__(self, model: Model, *, unchanged: bool = False) -> None:
        self._model = model
        self._whole: Pieces = []
        self.data: list[bytes | Payload] = []
        self.outgrew_one_file = False
        if not model.data_files:
            try:
                copy = [FileSpan(model.path, 0, model.file_bytes)] if unchanged and model.path else None
                self._whole = copy or encoded(model, model.proto)
                self.outgrew_one_file = _size(self._whole) > wire.PROTOBUF_LIMIT
            except (EncodeError, ValueError):  # protobuf's ways to refuse a message over its limit
                self.outgrew_one_file = True
        self.has_data_file = bool(model.data_files) or self.outgrew_one_file
        if self.has_data_file:
            self._move_out()

    def pieces(self, location: str) -> Pieces:
        """The contents of the model file, given the name of its external data file."""
        if not self.has_data_file:
            return self._whole
        for tensor in self._moved:
            tensor.external_data[0].value = location
        return encoded(self._model, self._proto)

    def nbytes(self, location: str) -> int:
        return _size(self.pieces(_in_utf8(location))) + _size(self.data)

    def _move_out(self) -> None:
        """Give each tensor that goes to the external data file an aligned offset in it.

        Those are the tensors that were external already and, if the model exceeds 2 GB, all large ones.
        """
        self._proto = ModelProto()
        self._moved = []
        offset = 0
        self._proto.CopyFrom(self._model.proto)
        for tensor in stored_tensors(self._proto):
            payload = self._model.payload(tensor.raw_data)
            too_large = self.outgrew_one_file and payload.nbytes >= LARGE_BYTES
            if tensor.data_location != TensorProto.EXTERNAL and not too_large:
                continue
            padding = -offset % (_PAGE_BYTES if payload.nbytes >= BLOCK_BYTES else _CACHE_LINE_BYTES)
            self.data += [bytes(padding), payload]
            tensor.ClearField("raw_data")
            refer_to_file(tensor, "", offset + padding, payload.nbytes)
            offset += padding + payload.nbytes
            self._moved.append(tensor)


class Output:
    """A model being written to `path`. Leaving the context without `commit` deletes its files."""

    def __init__(self, path: Path, source: Model, cure: str = _OTHER_OUTPUT) -> None:
        self._explained = partial(_explained, path, cure)
        self._path, self._source = path, source
        self.temporary = temporary_beside(path)
        self._temporary_data = temporary_beside(path)
        self.data_file: Path | None = None
        self._committing = False
        self.nbytes = 0
        self._mode = shared_mode(filter(None, (source.path, *source.data_files)))
        with _explained(path):
            if self._is_data_of_source(path):
                raise OutputError(f"the output {path} is the model's own external data; name another file with -o")
            self._replaces_input = source.path is not None and same_file(path, source.path)

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, *_: object) -> None:
        # Ask the file system, since Ctrl-C can come between the rename and setting a flag.
        committed = self._committing and not self.temporary.exists()
        for path in (self.temporary, self._temporary_data, None if committed else self.data_file):
            if path:
                _remove(path)

    def write(self, layout: FileLayout) -> None:
        """Write the model to a temporary file, and its external data to an unused name."""
        with self._explained():
            if layout.has_data_file:
                if _in_utf8(self._path.name) != self._path.name:
                    cause = "its name is not UTF-8, so the model couldn't refer to its external data"
                    raise OutputError(f"cannot write {self._path}: {cause}; choose another name with -o")
                self._write_file(self._temporary_data, layout.data)
                self._claim_data_name()
            pieces = layout.pieces(self.data_file.name if self.data_file else "")
            self._write_file(self.temporary, pieces)
            self.nbytes = _size(pieces) + _size(layout.data)

    def commit(self) -> None:
        """Rename the temporary file to the output, and delete the replaced model's data if nothing else uses it."""
        with self._explained():
            replaced_data = self._our_data_of([self._path])
            if self._path.is_file() and not self._path.is_symlink():
                keep_mode(self._path, self.temporary, self._mode)
            self._committing = True
            _replace(self.temporary, self._path)
        if replaced_data:
            for path in replaced_data - self._our_data_in_use():
                _remove(path)

    def _is_data_of_source(self, path: Path) -> bool:
        return any(same_file(path, data_file) for data_file in self._source.data_files)

    def _claim_data_name(self) -> None:
        """Rename the temporary data file to the first free one of NAME.data, NAME.1.data and so on."""
        # A name that a model refers to is in use even if the file is gone.
        referred = self._our_data_in_use()
        for number in count():
            path = self._path.with_name(f"{self._path.name}{f'.{number}' if number else ''}.data")
            if path not in referred:
                with suppress(FileExistsError):
                    open(path, "xb").close()
                    self.data_file = path
                    os.replace(self._temporary_data, path)
                    return

    def _our_data_in_use(self) -> set[Path]:
        """This output's data files (NAME.data, NAME.1.data, ...) that a model still refers to.

        This checks every model in the output's folder, and the input model, which may be a link from another folder.
        """
        return self._our_data_of(filter(None, (*self._path.parent.iterdir(), self._source.path)))

    def _our_data_of(self, models: Iterable[Path]) -> set[Path]:
        """The data files named after this output (NAME.data, NAME.1.data, ...) that these models refer to."""
        ours = re.escape(self._path.name) + r"(\.\d+)?\.data"
        locations = {os.path.normpath(location) for model in models for location in data_locations(model)}
        name = self._path.name
        found = set()
        for location in locations:
            if re.fullmatch(ours, location, re.IGNORECASE):
                # A location that differs in case is the same file only on a case-insensitive file system.
                path = self._path.with_name(name + location[len(name) :])
                if location == path.name or same_file(self._path.with_name(location), path):
                    found.add(path)
        return found

    def _write_file(self, path: Path, pieces: Pieces) -> None:
        create(path, self._mode)
        write_pieces(path, pieces)
        if self._replaces_input:
            # Any other output can be made again after a power cut; this one is about to be the only copy.
            with open(path, "r+b") as file:
                os.fsync(file.fileno())


@contextmanager
def on_disk(model: Model) -> Iterator[Path]:
    """Write the model to a temporary file, which lasts as long as the context."""
    with temporary_folder() as folder:
        path = folder / "model.onnx"
        _write(model, path)
        yield path


def saved(model: Model, path: Path) -> Model:
    """Write the model to `path`, which is a temporary file, and load it again from there."""
    _write(model, path)
    return load(path)


def _write(model: Model, path: Path) -> None:
    with Output(path, model, "set TMPDIR to another folder") as output:
        output.write(FileLayout(model))
        output.commit()


def write_pieces(path: Path, pieces: Pieces) -> None:
    """Write pieces to an existing empty file.

    Every offset is known in advance, so two threads share the pieces: one can compute weights while the other writes.
    """
    work = list(zip(accumulate(map(wire.size_of, pieces), initial=0), pieces, strict=False))[::-1]
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            with open(path, "r+b") as file:
                while not failures:
                    try:
                        offset, piece = work.pop()
                    except IndexError:
                        break
                    file.seek(offset)
                    for chunk in _chunks(piece):
                        if failures:
                            break
                        file.write(chunk)
        except BaseException as error:
            failures.append(error)

    helper = Thread(target=drain)
    helper.start()
    try:
        drain()
    finally:
        helper.join()
    if failures:
        raise failures[0]


def _chunks(piece: bytes | Payload) -> Iterable[bytes | memoryview]:
    return [piece] if isinstance(piece, bytes) else (block.data for block in piece.chunks())


def _replace(source: Path, target: Path) -> None:
    """Rename `source` over `target`, even if that is read-only, which Windows would refuse."""
    try:
        os.replace(source, target)
    except PermissionError:
        if target.is_symlink() or not target.exists() or (mode := target.stat().st_mode) & stat.S_IWRITE:
            raise
        target.chmod(mode | stat.S_IWRITE)
        try:
            os.replace(source, target)
        except OSError:
            target.chmod(mode)
            raise


def _remove(path: Path) -> None:
    """Delete a file, even a read-only one on Windows, and ignore any error."""
    with suppress(OSError):
        try:
            path.unlink()
        except PermissionError:
            path.chmod(path.stat().st_mode | stat.S_IWRITE)
            path.unlink()


def _in_utf8(name: str) -> str:
    return name.encode(errors="replace").decode()


def _size(pieces: Pieces) -> int:
    return sum(map(wire.size_of, pieces))


@contextmanager
def _explained(path: Path, cure: str = _OTHER_OUTPUT) -> Iterator[None]:
    """Turn an OSError into an OutputError that names the path and suggests `cure`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = f"free some space, or {cure}" if is_full else cure
        raise OutputError(f"cannot write {path}: {error.strerror or error}; {hint}") from None
