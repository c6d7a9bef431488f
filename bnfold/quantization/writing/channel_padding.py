"""Adds channels of zeros where they make onnxruntime's int8 Convs faster. They change no result.

onnxruntime's fast kernels (mlas/lib/convsym.cpp) need a multiple of 16 channels in a depthwise Conv, and a multiple of
4 input channels in a dense (ungrouped) Conv. A depthwise Conv gets its extra channels from the Convs before it, and the
Convs after it multiply those channels by zero.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import GLOBAL_POOLS, POOLS
from bnfold.graph.proto import NodeProto, attribute, set_attribute
from bnfold.quantization.network import Network, multiply_adds
from bnfold.quantization.plan import Plan
from bnfold.quantization.writing.builder import Builder

_DEPTHWISE_MULTIPLE, _INPUT_MULTIPLE, _OUTPUT_MULTIPLE = 16, 4, 16
# Measured: for each multiply-add of a depthwise Conv, the fast kernel saves the time of this many dense ones.
_SAVED_MULTIPLY_ADDS = 16
# Measured: on fewer pixels a Pad costs more than it saves, and for larger Conv kernels it gains nothing.
_FEWEST_PIXELS, _MOST_TAPS = 32 * 32, 7 * 7
# These operators work on each channel separately, and give finite outputs for finite inputs.
_BY_CHANNEL = POOLS | GLOBAL_POOLS | {"Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu"}
_BY_CHANNEL |= {"Relu", "Sigmoid", "Tanh"}
_OF_TWO_TENSORS = {"Add", "Mul", "Sub"}


class ChannelPadding(NamedTuple):
    """How many channels of zeros are added, and where."""

    # For each tensor that gets more channels from its producer.
    tensors: dict[str, int]
    # For each Conv whose input goes through a new Pad.
    inputs: dict[Step, int]

    def of_weights(self, network: Network, conv: Step) -> list[tuple[int, int]]:
        """The np.pad widths for a Conv's weights."""
        layer = network.layers[conv]
        inputs = 0 if layer.is_depthwise else self.tensors.get(layer.data) or self.inputs.get(conv, 0)
        spatial_axes = len(network.shapes[layer.weight.name]) - 2
        return [(0, self.tensors.get(conv.outputs[0], 0)), (0, inputs), *[(0, 0)] * spatial_axes]


def channel_padding(plan: Plan) -> ChannelPadding:
    """Decide where to add channels: first around depthwise Convs, and then at the float inputs of dense Convs."""
    network = plan.network
    padding = ChannelPadding({}, {})
    if not plan.options.rules.pads_channels:
        return padding
    convs = [step for step in network.layers if step.op == "Conv" and plan.placement.bits.get(step) == 8]
    for step in convs:
        layer = network.layers[step]
        channels = network.shapes[step.outputs[0]][1]
        if layer.is_depthwise and (extra := -channels % _DEPTHWISE_MULTIPLE) and layer.data not in padding.tensors:
            tensors = _with_the_same_channels(network, layer.data)
            if tensors and _is_faster(plan, tensors, extra / channels):
                padding.tensors.update(dict.fromkeys(tensors, extra))
    for step in convs:
        layer = network.layers[step]
        outputs, inputs, *taps = network.shapes[layer.weight.name]
        is_float_input = layer.data not in plan.placement.written and layer.data not in padding.tensors
        has_fast_kernel = (outputs + padding.tensors.get(step.outputs[0], 0)) % _OUTPUT_MULTIPLE == 0
        gains = prod(taps) <= _MOST_TAPS and prod(network.shapes[layer.data][2:]) >= _FEWEST_PIXELS
        if is_float_input and has_fast_kernel and gains and _is_dense(network, step) and inputs % _INPUT_MULTIPLE:
            padding.inputs[step] = -inputs % _INPUT_MULTIPLE
    return padding


def pad_node(new: Builder, plan: Plan, padding: ChannelPadding, step: Step, node: NodeProto) -> None:
    """Adjust a node's `group` and float constants to the added channels. The writer pads quantized weights."""
    network = plan.network
    extra = padding.tensors.get(step.outputs[0], 0)
    if step.op == "Conv" and network.layers[step].is_depthwise:
        set_attribute(node, "group", attribute(node, "group") + extra)
    if step in plan.placement.bits:
        return
    for position, name in enumerate(step.proto.input):
        if not network.is_float_constant(name):
            continue
        values = network.array(name)
        if step.op == "Conv":
            widths = padding.of_weights(network, step)[: values.ndim]
        elif (axis := _channel_axis(network, name, step.outputs[0])) is not None:
            widths = [(0, extra if other == axis else 0) for other in range(values.ndim)]
        else:
            continue
        node.input[position] = new.constant(f"{name}_padded", np.pad(values, widths))


def input_pad(new: Builder, name: str, rank: int, extra: int) -> NodeProto:
    """A Pad that gives a tensor `extra` more channels."""
    amounts = np.zeros((2, rank), np.int64)
    amounts[1, 1] = extra
    return new.node("Pad", [name, new.constant("pads", amounts.ravel())], f"{name}_padded")


def _channel_axis(network: Network, constant: str, tensor: str) -> int | None:
    """The axis of `constant` that lines up with the channels of `tensor`, or None if it is the same for all of them."""
    shape = network.array(constant).shape
    axis = len(shape) - len(network.shapes[tensor]) + 1
    return axis if axis >= 0 and shape[axis] > 1 else None


def _with_the_same_channels(network: Network, start: str) -> list[str]:
    """The tensors that must be padded together with `start`, or [] if some node or model output prevents that."""
    found = {start: None}
    shape = network.shapes[start]
    pending = [start]
    while pending:
        name = pending.pop()
        producer = network.flow.producers.get(name)
        other_shape = network.shapes.get(name, ())
        if producer is None or len(other_shape) != len(shape) or other_shape[1] != shape[1]:
            return []
        for step in (producer, *network.flow.consumers.get(name, ())):
            if _is_dense(network, step):
                continue
            if not _keeps_channels(network, step) or step.outputs[0] in network.flow.outputs:
                return []
            tied = [tensor for tensor in _activations_of(network, step) if tensor not in found]
            found |= dict.fromkeys(tied)
            pending += tied
    return list(found)


def _activations_of(network: Network, step: Step) -> Iterator[str]:
    return (name for name in (*step.reads, *step.outputs) if not network.flow.is_constant(name))


def _can_be_padded(network: Network, step: Step) -> bool:
    """Whether the step is a Conv that shares its weights with no other, and that --keep-float doesn't name."""
    layer = network.layers.get(step)
    is_free = step.op == "Conv" and step not in network.kept_float
    return is_free and layer is not None and len(network.flow.consumers[layer.weight.name]) == 1


def _is_dense(network: Network, step: Step) -> bool:
    return _can_be_padded(network, step) and attribute(step.proto, "group", 1) == 1


def _keeps_channels(network: Network, step: Step) -> bool:
    """Whether a step treats each channel separately, so that added channels pass through it."""
    if step.op == "Conv":
        return _can_be_padded(network, step) and network.layers[step].is_depthwise
    if step.op in _OF_TWO_TENSORS:
        return all(network.is_float_constant(name) for name in step.reads if network.flow.is_constant(name))
    return step.op in _BY_CHANNEL and len(step.outputs) == 1


def _is_faster(plan: Plan, tensors: list[str], growth: float) -> bool:
    """Whether padding saves more time in the depthwise Convs than it adds in the dense ones."""
    network = plan.network
    saved = added = 0.0
    for name in tensors:
        for step in (network.flow.producers[name], *network.flow.consumers.get(name, ())):
            if _is_dense(network, step):
                added += growth * multiply_adds(network, step)
            elif step.op == "Conv" and step.outputs[0] == name and plan.placement.bits.get(step) == 8:
                saved += _SAVED_MULTIPLY_ADDS * multiply_adds(network, step)
    return saved > added
