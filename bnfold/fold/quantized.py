"""Weights behind a per-channel DequantizeLinear: its scales take the map, and the integers stay on their grid."""

import numpy as np

from bnfold.fold import gates
from bnfold.fold.affine import Affine
from bnfold.fold.plan import Plan
from bnfold.fold.refusal import Refusal
from bnfold.fold.view import View
from bnfold.fold.weights import Channels
from bnfold.model.dtypes import Array
from bnfold.model.graph import Node
from bnfold.model.proto import NodeProto
from bnfold.model.tensors import Recomputed, Tensor, Values

QUANTIZERS = ("DequantizeLinear", "com.microsoft::DequantizeLinear", "QuantizeLinear", "com.microsoft::QuantizeLinear")
CURE = "fuse the float model first, then quantize"


def dequantizer(node: Node, position: int) -> Node | None:
    name = node.input(position)
    producer = node.graph.scope(name).producers.get(name)
    return producer if producer and producer.op == "DequantizeLinear" else None


def weight_shape(view: View, node: Node, position: int) -> tuple[int, ...]:
    source = dequantizer(node, position)
    if source is None:
        return view.parameter(node, position).shape
    shape = view.shapes.quick(source.graph, source.input(0)).shape
    stored = source.input(0) in source.graph.scope(source.input(0)).initializers or view.is_constant(source, 0)
    if not stored or shape is None:
        raise Refusal("quantized", f"the weights of {node} are quantized as the model runs; {CURE}")
    return tuple(size if isinstance(size, int) else 0 for size in shape)


def float_part(view: View, node: Node, position: int) -> Tensor:
    """The weights or, if they are quantized, their scales, which have the same type."""
    source = dequantizer(node, position)
    return view.parameter(source, 1) if source else view.parameter(node, position)


def scale(plan: Plan, layer: Node, position: int, channels: Channels, channel: Affine) -> None:
    view, node = plan.view, dequantizer(layer, position)
    assert node
    view.require_editable(node)
    scales = view.parameter(node, 1)
    per_channel = scales.shape == (channels.count,) and node.attribute("axis", 1) % len(channels.shape) == channels.axis
    if not (per_channel or scales.size == channels.count == 1) or channels.groups > 1 or node.attribute("block_size"):
        raise Refusal("quantized", f"the weights of {layer} are not quantized per output channel; {CURE}")
    if node.attribute("output_dtype") not in (None, 0, scales.elem_type):
        raise Refusal("quantized", f"{node} changes the type of its scales; {CURE}")

    if node.graph.sole_reader(node.output) is layer:
        plan.changed[node.graph, node.output] = None
    else:
        shared, proto = node, NodeProto()
        proto.CopyFrom(shared.proto)
        node = plan.copies[layer, position] = Node(proto, shared.graph, shared.position, None)
        node.inputs, node.outputs = list(shared.inputs), list(shared.outputs)

    signs, before = np.sign(channel.scale), scales.wide().reshape(-1)
    # A quantization scale must stay positive, so a sign or a zero goes into the integers.
    after = np.where(signs == 0, before, before * np.abs(channel.scale))
    gates.check_underflow(np.abs(before), np.abs(after), np.ones(1), scales.elem_type, layer)
    plan.put(node, 1, after.reshape(scales.shape), scales)
    if (signs <= 0).any():
        _mirror(plan, layer, node, channels, signs.astype(np.int64))


def _mirror(plan: Plan, layer: Node, node: Node, channels: Channels, signs: Array) -> None:
    """Make each channel's integers mean `sign` times what they did."""
    refusal = Refusal("quantized", f"a negative scale would take a weight of {layer} out of its integer range; {CURE}")
    if not plan.view.is_constant(node, 0) or (node.input(2) and not plan.view.is_constant(node, 2)):
        raise refusal
    integers = plan.view.constant(node, 0)
    values, given = integers.array(), plan.view.optional(node, 2)
    limits = np.iinfo(values.dtype)
    old_zero = np.zeros_like(signs) + (0 if given is None else given.reshape(-1))
    by_channel = np.moveaxis(values, channels.axis, 0).reshape(channels.count, -1)
    lowest, highest = (2 * old_zero - extreme for extreme in (by_channel.max(axis=1), by_channel.min(axis=1)))
    escapes = (signs < 0) & ((lowest < limits.min) | (highest > limits.max))
    # Mirroring the zero point too always fits, but kernels that need one zero point for all channels would break.
    if escapes.any() and given is not None and np.ptp(old_zero) > 0:
        zero = np.where(escapes, limits.min + limits.max - old_zero, old_zero)
        plan.constants[node, 2] = Values(zero.astype(values.dtype).reshape(given.shape), integers.elem_type)
    elif escapes.any():
        raise refusal
    else:
        zero = old_zero

    def mirrored() -> Array:
        # The result is in range, so it doesn't matter that this type wraps on the way.
        factor, offset = (
            channels.spread(each.astype(limits.dtype), 0, channels.shape[0])
            for each in (signs, zero - signs * old_zero)
        )
        return np.asarray(integers.array() * factor + offset)

    plan.constants[node, 0] = Recomputed(mirrored, integers)
