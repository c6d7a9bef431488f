"""Folds into quantized weights by changing the scales of their DequantizeLinear, so that they stay quantized."""

from collections.abc import Callable

import numpy as np

from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.plan import FoldPlan
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rewriting.weights import ChannelLayout
from bnfold.graph.dtypes import FLOAT, FLOATS, Array, elem_type_of, type_name
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto
from bnfold.graph.tensors import InMemory, Recomputed, Tensor

# A weight that is within this many quantization steps of an integer rounds to that integer in every runtime.
_SAFE_STEP = 0.49


def dequantizer(node: Node, position: int) -> Node | None:
    """The DequantizeLinear that produces a node's input, if there is one."""
    name = node.input(position)
    producer = node.graph.scope(name).producers.get(name)
    return producer if producer and producer.op == "DequantizeLinear" else None


def _quantizer(dequantize: Node) -> Node | None:
    """The QuantizeLinear before a DequantizeLinear, if there is one.

    Quantization-aware training leaves float weights, which the model quantizes and dequantizes as it runs.
    """
    producer = dequantize.graph.producers.get(dequantize.input(0))
    return producer if producer and producer.op == "QuantizeLinear" else None


def weight_shape(view: View, node: Node, position: int) -> tuple[int, ...]:
    """The shape of a layer's constant weights, whether they are quantized or not."""
    source = dequantizer(node, position)
    if source is None:
        return view.parameter(node, position).shape
    if quantize := _quantizer(source):
        return view.parameter(quantize, 0).shape
    shape = view.shapes.quick(source.graph, source.input(0)).shape
    stored = source.input(0) in source.graph.scope(source.input(0)).initializers or view.is_constant(source, 0)
    if not stored or shape is None:
        raise CannotFold(
            "quantized", f"the weights of {node} are quantized as the model runs; {view.quantization_hint}", node
        )
    return tuple(size if isinstance(size, int) else 0 for size in shape)


def float_part(view: View, node: Node, position: int) -> Tensor:
    """A template for a layer's new float constants, such as a bias: it gives their type, and whether they are external.

    For float weights, it is the weights. For quantized ones, it has the type of the DequantizeLinear's output, and is
    external data if the scales are.
    """
    source = dequantizer(node, position)
    if source is None:
        return view.parameter(node, position)
    scales = view.parameter(source, 1)
    return InMemory(np.zeros(()), source.attribute("output_dtype") or scales.elem_type, scales.external)


def scale(plan: FoldPlan, layer: Node, position: int, channels: ChannelLayout, channel: Affine) -> None:
    """Plan to scale a layer's quantized weights by changing the scales of their DequantizeLinear."""
    view = plan.view
    node = dequantizer(layer, position)
    assert node
    scales = view.parameter(node, 1)
    factors = channel.scale.astype(np.float64)
    # A Div and the normalization that cancels it multiply to 1 only up to this rounding error.
    near = 4 * FLOATS[FLOAT].epsilon + 1.25 * FLOATS[scales.elem_type].epsilon
    if (np.abs(factors - 1) <= near).all():
        return
    if scales.size == 1 and np.ptp(np.abs(factors)) <= near * np.abs(factors).max():
        magnitudes = np.abs(factors).mean(keepdims=True)
    else:
        _require_per_channel(view, layer, node, channels)
        magnitudes = np.abs(factors)
    if node.attribute("output_dtype") not in (None, 0, scales.elem_type):
        raise CannotFold("quantized", f"{node} changes the type of its scales; {view.quantization_hint}", node)
    view.require_editable(node)

    # A quantization scale must stay positive, so a sign or a zero goes into the integers.
    signs = np.sign(factors).astype(np.int64)
    before = scales.wide().reshape(-1)
    after = np.where(magnitudes == 0, before, before * magnitudes)
    numerics.check_underflow(np.abs(before), np.abs(after), np.ones(1), scales.elem_type, layer)
    quantize = _quantizer(node)
    dequantize = _unshared_dequantizer(plan, layer, position, node)
    plan.put(dequantize, 1, after.reshape(scales.shape), scales)
    if quantize:
        _scale_float_weights(plan, layer, quantize, dequantize, channels, factors)
    elif (signs <= 0).any():
        if not view.is_constant(node, 0):
            raise _out_of_range(view, layer)
        integers = view.constant(node, 0)
        mirror = _mirroring(plan, layer, dequantize, integers.array(), channels, signs)
        plan.constants[dequantize, 0] = Recomputed(lambda: mirror(integers.array()), integers)


def _require_per_channel(view: View, layer: Node, node: Node, channels: ChannelLayout) -> None:
    along_channels = node.attribute("axis", 1) % len(channels.shape) == channels.axis and channels.groups == 1
    if view.parameter(node, 1).shape != (channels.count,) or not along_channels or node.attribute("block_size"):
        raise CannotFold(
            "quantized", f"the weights of {layer} are not quantized per output channel; {view.quantization_hint}", layer
        )


def _unshared_dequantizer(plan: FoldPlan, layer: Node, position: int, node: Node) -> Node:
    """The DequantizeLinear to edit for this layer: the node itself, or a copy if other layers read it too."""
    if node.graph.sole_consumer(node.output) is layer:
        plan.changed[node.graph, node.output] = None
        return node
    proto = NodeProto()
    proto.CopyFrom(node.proto)
    copy = plan.copies[layer, position] = Node(proto, node.graph, node.position, None)
    copy.inputs, copy.outputs = list(node.inputs), list(node.outputs)
    return copy


def _scale_float_weights(
    plan: FoldPlan, layer: Node, quantize: Node, dequantize: Node, channels: ChannelLayout, factors: Array
) -> None:
    """Scale float weights and their quantization scales together, so that each weight keeps its integer, up to sign."""
    view = plan.view
    view.require_editable(quantize)
    stored = view.parameter(quantize, 0)
    steps = view.parameter(quantize, 1)
    zero = view.optional(quantize, 2)
    if quantize.graph.sole_consumer(quantize.output) is not dequantize:
        raise CannotFold("quantized", f"{layer} shares its weights, and they are quantized as the model runs", layer)
    if not _same_grid(view, quantize, dequantize) or zero is None or zero.dtype.kind not in "iu":
        raise CannotFold(
            "quantized",
            f"{quantize} and {dequantize} don't use the same integer scales and zero points; {view.quantization_hint}",
            quantize,
            dequantize,
        )

    def per_channel(values: Array) -> Array:
        return channels.spread(np.broadcast_to(values.ravel(), channels.count), 0, channels.shape[0])

    def quantized(weights: Array, steps: Tensor, zero: Array) -> Array:
        limits = np.iinfo(zero.dtype)
        rounded = np.rint((weights / per_channel(steps.array())).astype(np.float64)) + per_channel(zero)
        return np.asarray(rounded.clip(limits.min, limits.max).astype(zero.dtype))

    integers = quantized(stored.array(), steps, zero)
    mirror = _mirroring(plan, layer, dequantize, integers, channels, np.sign(factors).astype(np.int64))
    new_steps = plan.constants[dequantize, 1]
    new_zero = plan.constants.get((dequantize, 2))
    zero_after = zero if new_zero is None else new_zero.array()

    def scaled() -> Array:
        wanted = mirror(quantized(stored.array(), steps, zero))
        weights = (stored.wide() * per_channel(factors)).astype(stored.array().dtype)
        on_grid = (wanted.astype(np.float64) - per_channel(zero_after)) * per_channel(new_steps.array())
        # A weight that is near a rounding boundary, or outside the integer range, might now round differently.
        is_safe = np.abs(weights - on_grid) < _SAFE_STEP * per_channel(new_steps.array())
        return np.where(is_safe, weights, on_grid).astype(weights.dtype)

    weights = scaled()
    numerics.check_overflow(weights, stored.elem_type, layer)
    if not np.array_equal(quantized(weights, new_steps, zero_after), mirror(integers)):
        raise CannotFold(
            "quantized",
            f"after folding, the {type_name(stored.elem_type)} weights of {layer} would quantize to other integers",
            layer,
        )
    plan.constants |= {(quantize, 0): Recomputed(scaled, stored), (quantize, 1): new_steps}
    plan.constants |= {(quantize, 2): new_zero} if new_zero else {}
    plan.changed[quantize.graph, quantize.output] = None


def _same_grid(view: View, quantize: Node, dequantize: Node) -> bool:
    """Whether a QuantizeLinear and a DequantizeLinear use the same scales, zero points and axis, without blocks."""
    parameters = [[view.optional(node, position) for position in (1, 2)] for node in (quantize, dequantize)]
    same_axis = view.parameter(quantize, 1).size == 1 or quantize.attribute("axis", 1) == dequantize.attribute(
        "axis", 1
    )
    is_simple = not any(quantize.attribute(name) for name in ("block_size", "precision"))
    return (
        same_axis
        and is_simple
        and all(np.array_equal(np.asarray(a), np.asarray(b)) for a, b in zip(*parameters, strict=True))
    )


def _mirroring(
    plan: FoldPlan, layer: Node, node: Node, integers: Array, channels: ChannelLayout, signs: Array
) -> Callable[[Array], Array]:
    """Return a function that multiplies each channel's quantized values by its entry in `signs`: -1, 0 or 1.

    A negative sign mirrors the integers about the zero point. If they would leave their range, this plans a new zero
    point too.
    """
    if node.input(2) and not plan.view.is_constant(node, 2):
        raise _out_of_range(plan.view, layer)
    given = plan.view.optional(node, 2)
    limits = np.iinfo(integers.dtype)
    zero = old_zero = np.zeros_like(signs) + (0 if given is None else given.reshape(-1))
    highest, lowest = (np.full(channels.count, extreme) for extreme in (limits.min, limits.max))
    channels.reduce(np.maximum, integers, 0, highest)
    channels.reduce(np.minimum, integers, 0, lowest)
    escapes = (signs < 0) & ((2 * old_zero - highest < limits.min) | (2 * old_zero - lowest > limits.max))
    if escapes.any():
        # With a mirrored zero point the integers always fit. But if all channels share one zero point, a kernel may
        # depend on that, so it must not change.
        if given is None or not np.ptp(old_zero):
            raise _out_of_range(plan.view, layer)
        zero = np.where(escapes, limits.min + limits.max - old_zero, old_zero)
        plan.constants[node, 2] = InMemory(zero.astype(given.dtype).reshape(given.shape), elem_type_of(given))
    # The result is in range, so it doesn't matter that this type wraps on the way.
    factor, offset = (
        channels.spread(vector.astype(limits.dtype), 0, channels.shape[0])
        for vector in (signs, zero - signs * old_zero)
    )
    return lambda values: np.asarray(values * factor + offset)


def _out_of_range(view: View, layer: Node) -> CannotFold:
    return CannotFold(
        "quantized",
        f"a negative scale would take a weight of {layer} out of its integer range; {view.quantization_hint}",
        layer,
    )
