"""Folds into layers that multiply by weights: convolutions, dense and recurrent layers, and linear models."""

from typing import NamedTuple

import numpy as np

from bnfold.fusion.rewriting import numerics, weights
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import constant_operand
from bnfold.fusion.rewriting.plan import BIAS, FoldPlan, WeightUpdate
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rewriting.weights import ChannelLayout
from bnfold.fusion.rules import integer_weights, quantized
from bnfold.fusion.rules.single_input import pads
from bnfold.graph.analysis.operators import CONVOLUTIONS
from bnfold.graph.dtypes import FLOAT, Array, working_type
from bnfold.graph.index import Node
from bnfold.graph.tensors import Tensor


class Linear(NamedTuple):
    """A Conv, ConvTranspose, Gemm or MatMul, and where its channels lie.

    `inputs` and `outputs` locate the channels in the weights. `input_axis` and `output_axis` are the channel axes of
    the data and of the result.
    """

    node: Node
    weight_position: int
    inputs: ChannelLayout
    outputs: ChannelLayout
    input_axis: int
    output_axis: int
    # The reason, if there is one, why a shift of the input can't go into the bias. Zero padding is an example.
    uneven: str | None = None


def linear(view: View, node: Node) -> Linear:
    """Describe a Conv, ConvTranspose, Gemm or MatMul as a Linear, or raise CannotFold."""
    position = 0 if node.op == "MatMul" and view.is_constant(node, 0) else 1
    shape = quantized.weight_shape(view, node, position)
    groups = node.attribute("group", 1)
    if len(shape) < 2 + (node.op in CONVOLUTIONS) or 0 in shape or groups < 1 or shape[0] % groups:
        raise CannotFold(
            "axis", f"the weights of {node}, of shape {list(shape)}, have no axis of output channels", node
        )
    rows, columns = ChannelLayout(shape, 0), ChannelLayout(shape, 1, groups)
    if node.op == "Conv":
        return Linear(node, 1, columns, rows, 1, 1, "pads with zeros" if pads(node, shape[2:]) else None)
    if node.op == "ConvTranspose":
        pointwise = set(shape[2:]) | set(node.attribute("strides", ())) == {1}
        even = pointwise and not any(node.attribute("output_padding", ())) and not node.attribute("output_shape")
        return Linear(
            node, 1, rows, columns, 1, 1, None if even else "covers some output positions more often than others"
        )
    if node.op == "Gemm":
        inputs, outputs = (columns, rows) if node.attribute("transB") else (rows, columns)
        is_transposed = node.attribute("transA") and view.shapes.rank(node.graph, node.input(0)) != 1
        return Linear(node, 1, inputs, outputs, -2 if is_transposed else -1, -1)
    rows, columns = ChannelLayout(shape, len(shape) - 2), ChannelLayout(shape, len(shape) - 1)
    uneven = "has a batch of weight matrices" if len(shape) > 2 else None
    if position == 1:
        return Linear(node, 1, rows, columns, -1, -1, uneven)
    if view.rank(node, node.input(1)) < 2:
        raise CannotFold("axis", f"{node} multiplies by a vector", node)
    return Linear(node, 0, columns, rows, -2, -2, uneven)


def linear_output(view: View, node: Node, affine: Affine) -> WeightUpdate:
    """Fold a transform that follows a layer: W' = scale * W and b' = scale * b + shift."""
    layer = linear(view, node)
    channel = _per_channel(node, affine, layer.output_axis, layer.outputs.count, "output")

    def fold(plan: FoldPlan) -> None:
        if channel.scales:
            if quantized.dequantizer(node, layer.weight_position):
                quantized.scale(plan, node, layer.weight_position, layer.outputs, channel)
            else:
                plan.note_maxima(node, *_scale_weights(plan, node, layer.weight_position, layer.outputs, channel))
        if plan.has(node, BIAS) or channel.shifts:
            bias, like = _bias(plan, layer)
            plan.put(node, BIAS, _as_bias(layer, channel)(bias), like)

    return fold


def linear_input(view: View, node: Node, position: int, affine: Affine) -> WeightUpdate:
    """Fold a transform that precedes a layer: W' = W * scale and b' = b + W @ shift."""
    layer = linear(view, node)
    if position != 1 - layer.weight_position:
        raise CannotFold("no-layer", f"{node} reads it as a parameter", node)
    channel = _per_channel(node, affine, layer.input_axis, layer.inputs.count, "input")
    if layer.uneven and channel.shifts:
        raise CannotFold("padding" if node.op in CONVOLUTIONS else "axis", f"{node} {layer.uneven}", node)
    numerics.check_cancellation(channel, view.parameter(node, layer.weight_position).elem_type)

    def fold(plan: FoldPlan) -> None:
        if channel.shifts:
            added = weights.response(plan.get(node, layer.weight_position), layer.inputs, layer.outputs, channel.shift)
            added = _as_bias(layer, Affine.of(added, beta=added * node.attribute("alpha", 1.0))).beta
            if found := _bias_add(view, layer, added.shape):
                bias = plan.get(*found)
                plan.put(*found, bias.wide() + added, bias)
                plan.changed[node.graph, node.output] = None
            else:
                old_bias, like = _bias(plan, layer)
                plan.put(node, BIAS, old_bias + added, like)
        if channel.scales:
            before = plan.get(node, layer.weight_position)
            _scale_weights(plan, node, layer.weight_position, layer.inputs, channel)
            after = plan.get(node, layer.weight_position)
            plan.note_maxima(node, weights.maxima(before, layer.outputs), weights.maxima(after, layer.outputs))

    return fold


def recurrent_input(view: View, node: Node, position: int, affine: Affine) -> WeightUpdate:
    """Fold a transform that precedes an LSTM, GRU or RNN into its W and B.

    W is [directions, gates, features]. B is the concatenation [Wb, Rb], and the shift is folded into Wb.
    """
    if position:
        raise CannotFold("no-layer", f"{node} reads it as a parameter or a state", node)
    stored = view.parameter(node, 1)
    if len(stored.shape) != 3 or (
        node.input(3) and view.parameter(node, 3).shape != (stored.shape[0], 2 * stored.shape[1])
    ):
        raise CannotFold("invalid-parameters", f"the weights or the bias of {node} have the wrong shape", node)
    features = ChannelLayout(stored.shape, 2)
    channel = _per_channel(node, affine, -1, features.count, "input")
    numerics.check_cancellation(channel, stored.elem_type)

    def fold(plan: FoldPlan) -> None:
        if channel.shifts:
            added = plan.get(node, 1).wide() @ channel.shift
            added = np.concatenate([added, np.zeros_like(added)], axis=1)
            plan.put(node, 3, added + (plan.get(node, 3).wide() if node.input(3) else 0), stored)
        if channel.scales:
            _scale_weights(plan, node, 1, features, channel)

    return fold


def linear_model_input(view: View, node: Node, _: int, affine: Affine) -> WeightUpdate:
    """Fold a transform that precedes a LinearClassifier or LinearRegressor into its attributes.

    These hold a row of coefficients and an intercept for each target.
    """
    coefficients, intercepts = (np.array(node.attribute(name, [])) for name in ("coefficients", "intercepts"))
    targets = node.attribute("targets", 1) if node.op == "ai.onnx.ml::LinearRegressor" else intercepts.size
    if not 0 < targets <= coefficients.size or coefficients.size % targets or intercepts.size not in (0, targets):
        raise CannotFold(
            "invalid-parameters", f"the coefficients or the intercepts of {node} have the wrong shape", node
        )
    rows = coefficients.reshape(targets, -1)
    channel = _per_channel(node, affine, -1, rows.shape[1], "input")
    numerics.check_cancellation(channel, FLOAT)

    def fold(plan: FoldPlan) -> None:
        shifted = rows @ channel.shift + (intercepts if intercepts.size else 0)
        for name, values in (("coefficients", rows * channel.scale), ("intercepts", shifted)):
            numerics.check_overflow(values, FLOAT, node)
            plan.attributes[node, name] = values.ravel().tolist()

    return fold


def _per_channel(node: Node, affine: Affine, axis: int, count: int, side: str) -> Affine:
    """The transform as one vector of `count` channels."""
    if not -affine.rank <= axis < affine.rank or set(affine.varying_axes) - {axis % affine.rank}:
        raise CannotFold("axis", f"it varies along an axis other than the {side} channels of {node}", node)
    if affine.shape[axis] not in (1, count):
        raise CannotFold("axis", f"it has {affine.shape[axis]} channels, and {node} has {count} {side} channels", node)
    vector = affine.reshaped([-1])
    return vector if affine.shape[axis] == count else vector.broadcast([count])


def _as_bias(layer: Linear, channel: Affine) -> Affine:
    return channel.reshaped([-1, 1]) if layer.output_axis == -2 else channel


def _bias(plan: FoldPlan, layer: Linear) -> tuple[Array, Tensor]:
    """Return (bias, template) for a layer.

    A Gemm's bias is multiplied by its `beta`, and the plan removes that attribute. A new bias should copy the template
    tensor's element type, and be external data if it is.
    """
    node = layer.node
    if not plan.has(node, BIAS):
        like = quantized.float_part(plan.view, node, layer.weight_position)
        factor = 1.0
        values = np.zeros((), np.float32)
    else:
        like = plan.get(node, BIAS)
        # A bias that this plan has already replaced includes beta.
        factor = 1.0 if (node, BIAS) in plan.constants else node.attribute("beta", 1.0)
        values = like.wide()
        lengths = (layer.outputs.count,) if node.op in CONVOLUTIONS else (1, layer.outputs.count)
        if node.op != "MatMul" and (like.shape or (1,))[-1] not in lengths:
            raise CannotFold("invalid-parameters", f"the bias of {node} does not have one value for each channel", node)
    if not np.isfinite(values).all():
        raise CannotFold("invalid-parameters", f"the bias of {node} is NaN or infinite", node)
    if node.attribute("beta", 1.0) != 1:
        plan.attributes[node, "beta"] = None
    return values * factor, like


def _bias_add(view: View, layer: Linear, shape: tuple[int, ...]) -> tuple[Node, int] | None:
    """The Add that serves as a MatMul's bias, and the position of its constant, if there is such a node."""
    add = layer.node.graph.sole_consumer(layer.node.output) if layer.node.op == "MatMul" else None
    if add is None or add.op != "Add" or add in view.excluded or (position := constant_operand(view, add)) is None:
        return None
    return (add, position) if view.constant(add, position).shape[-len(shape) :] == shape else None


def _scale_weights(
    plan: FoldPlan, node: Node, position: int, channels: ChannelLayout, channel: Affine
) -> tuple[Array, Array]:
    """Plan to scale a layer's weights by channel. Returns each channel's largest absolute weight, before and after."""
    tensor = plan.get(node, position)
    std, gamma = channel.std, channel.gamma
    before = weights.maxima(tensor, channels)
    if not np.isfinite(before).all():
        raise CannotFold("invalid-parameters", f"a weight of {node} is NaN or infinite", node)
    # This uses the same order of operations and type as the fold, so that an intermediate overflow is caught too.
    after = np.abs(gamma * before.astype(np.promote_types(gamma.dtype, working_type(tensor.elem_type))) / std)
    numerics.check_overflow(after, tensor.elem_type, node)
    numerics.check_underflow(before, after, gamma, tensor.elem_type, node)
    plan.constants[node, position] = weights.scaled(tensor, channels, gamma, std)
    if integer_weights.is_cast_from_integers(plan.view, node, position):
        integer_weights.scale(plan, node, position, channels, channel.scale)
    return before, after
