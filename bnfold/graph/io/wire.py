"""Reads and writes a model's protobuf encoding without loading its weights.

A message is a sequence of fields, each a tag followed by a number, or by a length and that many bytes. Reading follows
the fields that can lead to a large `raw_data` and replaces it with a short marker. Writing does the reverse. All other
bytes are copied unchanged, and protobuf validates them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import BinaryIO, Protocol, TypeVar

from google.protobuf.message import DecodeError

from bnfold.graph.tensors import LARGE_BYTES

PROTOBUF_LIMIT = 2**31 - 1

_VARINT = 0
_FIXED64 = 1
_DELIMITED = 2
_FIXED32 = 5
_START_GROUP, _END_GROUP = 3, 4
_LONGEST_HEADER = 20
_WINDOW_BYTES = 1 << 14
_MAX_DEPTH = 100  # protobuf's own limit

# For each kind of message: the numbers of the fields to follow, and what they hold.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {9: "raw_data"},
}


class Sized(Protocol):
    """Data whose length in bytes is known before it is produced."""

    @property
    def nbytes(self) -> int: ...


Payload = TypeVar("Payload", bound=Sized)
Reader = Callable[[int, int], bytes]


def read_skeleton(file: BinaryIO, size: int, marker_for: Callable[[int, int], bytes]) -> bytes:
    """The model's encoding, with `marker_for(offset, length)` in place of each large raw_data."""

    def read(start: int, end: int) -> bytes:
        file.seek(start)
        data = file.read(end - start)
        if len(data) != end - start:
            raise DecodeError("the file ends early")
        return data

    def reduced(kind: str, start: int, end: int, depth: int) -> bytes:
        if kind == "raw_data":
            return marker_for(start, end - start)
        if depth > _MAX_DEPTH:
            raise DecodeError("messages are nested past MaxDepth")
        parts, copied = [], start
        for number, tag_end, body, body_end in _delimited_fields(read, start, end):
            if body_end - body >= LARGE_BYTES and number in _PATHS[kind]:
                inner = reduced(_PATHS[kind][number], body, body_end, depth + 1)
                parts += [read(copied, tag_end), _varint(len(inner)), inner]
                copied = body_end
        return b"".join([*parts, read(copied, end)])

    return reduced("model", 0, size, 0)


def splice(encoded: bytes, prefix: bytes, payload_for: Callable[[bytes], Payload]) -> list[bytes | Payload]:
    """Split an encoded model into the pieces to write, with each marker replaced by its payload.

    A marker is a field that starts with `prefix`. The lengths of the messages around it are corrected.
    """
    markers = [-1]
    while (found := encoded.find(prefix, markers[-1] + 1)) >= 0:
        markers.append(found)
    markers = [*markers[1:], len(encoded)]

    def read(start: int, end: int) -> bytes:
        return encoded[start:end]

    def expanded(start: int, end: int) -> list[bytes | Payload]:
        pieces: list[bytes | Payload] = []
        copied = start
        marker = markers[bisect_left(markers, start)]
        for _, tag_end, body, body_end in _delimited_fields(read, start, end):
            if marker >= end:
                break
            if marker < body_end:
                inner: list[bytes | Payload]
                inner = [payload_for(read(body, body_end))] if marker == body else expanded(body, body_end)
                pieces += [read(copied, tag_end) + _varint(sum(map(size_of, inner))), *inner]
                copied = body_end
                marker = markers[bisect_left(markers, body_end)]
        return [*pieces, read(copied, end)]

    return expanded(0, len(encoded))


def size_of(piece: bytes | Sized) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes


def _delimited_fields(read: Reader, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each length-delimited field's number, the end of its tag, and the start and end of its body."""
    window, window_start, window_end = b"", position, position
    while position < end:
        if position + _LONGEST_HEADER > window_end and window_end < end:
            window_start = position
            window_end = min(end, position + _WINDOW_BYTES)
            window = read(window_start, window_end)
        tag, tag_end = _read_varint(window, position - window_start, 5)
        kind = tag & 7
        if kind == _DELIMITED:
            length, body = _read_varint(window, tag_end, 5)
            position = window_start + body + length
            if position > end:
                raise DecodeError("a field runs past the end of its message")
            yield tag >> 3, window_start + tag_end, window_start + body, position
        elif kind == _VARINT:
            position = window_start + _read_varint(window, tag_end, 10)[1]
        elif kind in (_FIXED32, _FIXED64):
            position = window_start + tag_end + (4 if kind == _FIXED32 else 8)
        elif kind == _START_GROUP:
            position = _group_end(read, window_start + tag_end, end)
        else:
            raise DecodeError("a field has an unknown wire type")


def _group_end(read: Reader, position: int, end: int) -> int:
    """The position after a group, which is an obsolete encoding that can still occur among unknown fields."""
    depth = 1
    while depth:
        header = read(min(position, end), min(end, position + _LONGEST_HEADER))
        tag, used = _read_varint(header, 0, 5)
        kind = tag & 7
        if kind in (_VARINT, _DELIMITED):
            value, used = _read_varint(header, used, 10)
            used += value if kind == _DELIMITED else 0
        position += used + {_FIXED32: 4, _FIXED64: 8}.get(kind, 0)
        depth += {_START_GROUP: 1, _END_GROUP: -1}.get(kind, 0)
    return position


def _read_varint(data: bytes, position: int, longest: int) -> tuple[int, int]:
    """Decode a varint of at most `longest` bytes, and return it with the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for count, byte in enumerate(data[position : position + longest]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError("a number is cut short or too long")


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
