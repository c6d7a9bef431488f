"""The wire-format reader must agree with protobuf's parser on every file, valid or not."""

import io
import random

import onnx
import pytest
from google.protobuf.message import DecodeError

from bnfold.graph.io import wire
from bnfold.graph.io.write import encoded
from bnfold.graph.model import Buffer, Model

CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {9: "bytes"},
}


def varint(value):
    return bytes([value & 0x7F | 0x80]) + varint(value >> 7) if value > 0x7F else bytes([value])


def field(number, kind, body):
    return varint(number << 3 | kind) + (varint(len(body)) if kind == 2 else b"") + body


def unknown_field(rng):
    number = rng.choice([90, 3000, 2**28])
    group = field(number, 3, field(1, 0, b"\x01") + field(9, 2, rng.randbytes(30))) + varint(number << 3 | 4)
    known_number_of_another_kind = field(rng.choice([1, 5, 7, 9]), 1, rng.randbytes(8))
    plain = (
        field(number, 0, varint(rng.getrandbits(64))),
        field(number, 5, b"abcd"),
        field(number, 2, rng.randbytes(40)),
    )
    return rng.choice([*plain, group, known_number_of_another_kind])


def message(rng, kind, depth=0):
    """Fields in any order, with singular ones repeated and unknown ones between."""
    if kind == "bytes":
        return rng.randbytes(rng.choice([0, 5, 16, 200]))
    chosen = [rng.choice(list(CHILDREN[kind].items())) for _ in range(rng.randint(1, 3) if depth < 7 else 0)]
    fields = [field(number, 2, message(rng, child, depth + 1)) for number, child in chosen]
    fields += [unknown_field(rng) for _ in range(rng.randint(0, 2))]
    rng.shuffle(fields)
    return b"".join(fields)


def through_the_reader(data):
    model = Model("test")
    skeleton = wire.read_skeleton(
        io.BytesIO(data), len(data), lambda at, size: model.marker_for(Buffer(data[at : at + size]))
    )
    model.proto.ParseFromString(skeleton)
    pieces = encoded(model, model.proto)
    return b"".join(piece if isinstance(piece, bytes) else piece.data for piece in pieces), len(pieces) > 1


def or_refusal(read, data):
    try:
        return read(data)
    except DecodeError:
        return None


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(wire, "LARGE_BYTES", 16)
    monkeypatch.setattr(wire, "_WINDOW_BYTES", 32)


def test_valid_files_round_trip():
    spliced = 0
    for seed in range(300):
        data = message(random.Random(seed), "model")
        written, had_markers = through_the_reader(data)
        assert written == onnx.ModelProto.FromString(data).SerializeToString(), seed
        spliced += had_markers
    assert spliced > 200


def test_damaged_files_get_protobufs_verdict():
    verdicts = []
    for seed in range(3000):
        rng = random.Random(seed)
        data = bytearray(message(rng, "model", depth=3))
        if seed % 3 == 0:
            del data[rng.randrange(len(data)) :]
        for _ in range(seed % 3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        expected = or_refusal(lambda encoding: onnx.ModelProto.FromString(encoding).SerializeToString(), bytes(data))
        assert or_refusal(lambda encoding: through_the_reader(encoding)[0], bytes(data)) == expected, seed
        verdicts.append(expected is None)
    assert 500 < sum(verdicts) < 2500
