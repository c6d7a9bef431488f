"""Counts each layer's multiply-adds, and the share of them that runs in int8."""

from collections.abc import Mapping
from math import prod

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.analysis.operators import LINEAR
from bnfold.inputs.generated import Shapes
from bnfold.model.proto import TensorProto, attribute, nested_nodes, subgraphs
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import StagedRunner

_RECURRENT = {"GRU", "LSTM", "RNN"}
_UNCOUNTED = {"Attention", "DeformConv", "Einsum", "MultiHeadAttention"}
_EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8)


def shapes_and_floats(runner: StagedRunner, feeds: Values) -> tuple[Shapes, list[str]]:
    """The shape of every tensor, constant or not, and the names of the computed ones that are float32."""
    shapes, floats = {name: tuple(tensor.dims) for name, tensor in runner.flow.stored.items()}, []
    for name, value in runner.each_array(feeds):
        shapes[name] = value.shape
        if value.dtype == np.float32 and name in runner.flow.producers:
            floats.append(name)
    return shapes, floats


def shares_of_work(flow: Dataflow, shapes: Shapes) -> dict[str, float]:
    """For each layer, by its name."""
    work = {}
    for step in flow.steps:
        if step.op in LINEAR | _RECURRENT and shapes.keys() >= {*step.proto.input[:2]}:
            work[step.proto.name] = _multiply_adds(step, shapes)
    total = sum(work.values())
    return {name: each / total for name, each in work.items() if each}


def uncounted_operators(flow: Dataflow) -> list[str]:
    """Those that do a layer's work, but that the quantizer leaves in float and `shares_of_work` can't count."""
    inner = [node for step in flow.steps for graph in subgraphs(step.proto) for node in nested_nodes(graph)]
    found = [step.proto.op_type for step in flow.steps if step.proto.op_type in _UNCOUNTED]
    return sorted({*found, *(f"{node.op_type} in a subgraph" for node in inner if node.op_type in LINEAR | _UNCOUNTED)})


def int8_layers(flow: Dataflow) -> list[Step]:
    """The layers of a QDQ model that read and write 8 bits alone."""

    def has_eight_bits(step: Step | None, op: str) -> bool:
        zero_point = flow.stored.get(step.proto.input[-1]) if step and step.op == op else None
        return zero_point is not None and zero_point.data_type in _EIGHT_BITS

    def is_rounded(name: str) -> bool:
        return any(
            has_eight_bits(step, "QuantizeLinear") or (step.op in ("Clip", "Relu") and is_rounded(step.outputs[0]))
            for step in flow.consumers.get(name, ())
        )

    producers = flow.static | flow.producers
    return [
        step
        for step in flow.steps
        if step.op in LINEAR
        and all(has_eight_bits(producers.get(name), "DequantizeLinear") for name in step.proto.input[:2])
        and is_rounded(step.outputs[0])
    ]


def int8_share(flow: Dataflow, work: Mapping[str, float]) -> float:
    return min(1.0, round(sum(work.get(step.proto.name, 0) for step in int8_layers(flow)), 9))


def _multiply_adds(step: Step, shapes: Shapes) -> int:
    data, weights = (shapes[name] for name in step.proto.input[:2])
    if step.op in _RECURRENT:
        return prod(data[:2]) * (prod(weights) + prod(shapes.get(step.proto.input[2], ())))
    if step.op == "ConvTranspose":
        return prod(data) * prod(weights[1:])
    depth = prod(weights[1:]) if step.op == "Conv" else data[0 if attribute(step.proto, "transA") else -1]
    return prod(shapes.get(step.outputs[0], (0,))) * depth
