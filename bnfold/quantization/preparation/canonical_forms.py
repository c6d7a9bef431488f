"""Passes that give a float model one spelling for each thing, so that placement has to know only that one."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, isclose

import numpy as np

from bnfold.fusion.passes.table import Pass, Round, nodes_of
from bnfold.fusion.rewriting.hard_swish import hard_swish_at
from bnfold.fusion.rewriting.plan import BIAS, Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import LINEAR, RECURRENT, SCALING
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto, TensorProto, set_attribute
from bnfold.graph.tensors import InMemory, Tensor

# A tensor, and the bounds that it is limited to.
_Clamp = tuple[str, float, float]
_PICTURE_RANK = 4
# Measured with onnxruntime-qnn 2.7, for a depthwise Conv whose kernel is one value.
_MOST_CHANNELS_OF_ONE_TAP = 256


def _as_clip(now: Round, node: Node) -> Rewrite | None:
    """Max(x, 0) is a Relu, and Min(Max(x, a), b) is a Clip. Any other spelling would round each of its steps."""
    if not (clamp := _clamp(now.view, node)):
        return None
    before = _own_producer(node, clamp[0])
    if (inner := before and _clamp(now.view, before)) and max(inner[1], clamp[1]) <= min(inner[2], clamp[2]):
        clamp = inner[0], max(inner[1], clamp[1]), min(inner[2], clamp[2])
    data, *bounds = clamp

    def rewire() -> None:
        limits = [_stored(node, np.array(bound), "bound") if abs(bound) < inf else "" for bound in bounds]
        _replace(node, *(("Relu", [data]) if bounds == [0, inf] else ("Clip", [data, *limits])))

    return _rewrite(now.view, rewire)


def _as_hard_sigmoid(now: Round, node: Node) -> Rewrite | None:
    """x * Clip(x + 3, 0, 6) / 6 is x * HardSigmoid(x), wherever the division stands."""
    view = now.view
    product = _sixth_of(view, node) or node
    found = hard_swish_at(view, product)
    if (
        not found
        or len(found.gate) != 2 + (product is node)
        or any(not _own_producer(node, own.output) for own in found.gate)
    ):
        return None
    shift, clip, *division = found.gate
    if _with_scalar(view, shift) != (found.data, 3) or _clamp(view, clip) != (shift.output, 0, 6):
        return None
    if division and _sixth_of(view, division[0]) is not clip:
        return None

    def rewire() -> None:
        gate = NodeProto(
            op_type="HardSigmoid",
            name=shift.proto.name,
            input=[found.data],
            output=[view.index.derived(node.output, "gate")],
        )
        set_attribute(gate, "alpha", 1 / 6)
        node.graph.insert_after(shift, gate)
        _replace(node, "Mul", [found.data, gate.output[0]])

    return _rewrite(view, rewire)


def _as_gelu(now: Round, node: Node) -> Rewrite | None:
    """x * (Erf(x / sqrt(2)) + 1) / 2 is Gelu(x), in whatever order it is multiplied. An NPU has no Erf."""
    view = now.view
    half, factors = _product(view, node)
    for data, gate in (factors, factors[::-1]) if len(factors) == 2 and _equals(half, 0.5) else ():
        shift = _own_producer(node, gate)
        shifted = _with_scalar(view, shift) if shift and shift.op == "Add" else None
        erf = _own_producer(node, shifted[0]) if shifted and shifted[1] == 1 else None
        scaling = _own_producer(node, erf.input(0)) if erf and erf.op == "Erf" else None
        if scaling and (argument := _product(view, scaling))[1] == [data] and _equals(argument[0], 0.5**0.5):
            return _rewrite(view, partial(_replace, node, "Gelu", [data]))
    return None


def _as_plain_gemm(now: Round, node: Node) -> Rewrite | None:
    """An integer kernel takes no `alpha` or `beta`, and only a vector as its bias."""
    view, plan = now.view, FoldPlan(now.view)
    if not view.is_constant(node, 1) or (weights := view.constant(node, 1)).elem_type != FLOAT:
        return None
    if (alpha := node.attribute("alpha", 1.0)) != 1:
        plan.put(node, 1, alpha * weights.wide(), weights)
        plan.attributes[node, "alpha"] = None
    if node.input(BIAS) and view.is_constant(node, BIAS):
        bias, beta = view.constant(node, BIAS), node.attribute("beta", 1.0)
        channels = weights.shape[not node.attribute("transB")]
        if bias.shape[-1:] in ((), (bias.size,)) and (beta != 1 or bias.shape != (channels,)):
            plan.put(node, BIAS, np.broadcast_to(beta * bias.wide().ravel(), channels), bias)
            plan.attributes[node, "beta"] = None
    return Rewrite(plan, list) if plan.constants else None


def _with_the_pixels_of_opset_10(now: Round, node: Node) -> Rewrite | None:
    """onnx's converter loses how a Resize chose its pixels: down from the source position, and up where it shrinks."""
    scales = now.view.constant(node, 2).array() if now.view.is_constant(node, 2) else np.ones(1, np.float32)
    is_nearest = node.attribute("mode", "nearest") == "nearest"

    def rewire() -> None:
        set_attribute(node.proto, "coordinate_transformation_mode", "asymmetric")
        set_attribute(node.proto, "nearest_mode", "ceil" if scales.max() <= 1 and scales.min() < 1 else "floor")
        node.graph.touch(node)
        if is_nearest and scales.min() < 1 < scales.max():
            inputs = [node.input(0), "", _stored(node, np.minimum(scales, 1), "scales")]
            shrink = NodeProto(
                op_type="Resize",
                input=inputs,
                output=[now.view.index.derived(node.output, "shrunk")],
                attribute=node.proto.attribute,
            )
            set_attribute(shrink, "nearest_mode", "ceil")
            node.graph.insert_before(node, shrink)
            node.graph.set_input(node, 0, shrink.output[0])
            node.graph.set_input(node, 2, _stored(node, np.maximum(scales, 1), "scales"))

    return _rewrite(now.view, rewire)


def _without_axes(now: Round, node: Node) -> Rewrite | None:
    """onnxruntime moves a transposition across a Pad between integer kernels, and fails if the Pad has `axes`."""
    if not (node.input(3) and (amounts := now.view.optional(node, 1)) is not None):
        return None
    full = np.zeros((2, now.view.rank(node, node.input(0))), np.int64)
    full[:, now.view.constant(node, 3).array()] = amounts.reshape(2, -1)

    def rewire() -> None:
        node.graph.set_input(
            node, 1, node.graph.add_constant(InMemory(full.ravel(), TensorProto.INT64), node.output, "pads")
        )
        node.graph.set_input(node, 3, "")

    return _rewrite(now.view, rewire)


def _into_the_conv(now: Round, node: Node) -> Rewrite | None:
    """Zeros that a Pad adds around a Conv's input are the Conv's own `pads`. The Pad would run in float."""
    view, pad = now.view, node.graph.producers.get(node.input(0))
    if not pad or pad.op != "Pad" or pad.attribute("mode", "constant") != "constant" or pad.input(3):
        return None
    amounts, value = view.constant(pad, 1).array().reshape(2, -1), view.optional(pad, 2)
    if amounts[:, :2].any() or (amounts < 0).any() or (value is not None and value.any()):
        return None
    if node.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None

    def rewire() -> None:
        set_attribute(node.proto, "pads", (amounts[:, 2:].ravel() + (node.attribute("pads") or 0)).tolist())
        set_attribute(node.proto, "auto_pad", None)
        node.graph.set_input(node, 0, pad.input(0))

    return _rewrite(view, rewire)


def _with_a_wider_kernel(now: Round, node: Node) -> Rewrite | None:
    """Zeros on both sides change nothing, and keep Qualcomm's compiler from crashing on this Conv in 16 bits."""
    weights, groups = now.view.constant(node, 1), node.attribute("group", 1)
    if groups <= _MOST_CHANNELS_OF_ONE_TAP or weights.size != groups:
        return None
    axes = len(weights.shape) - 2

    def rewire() -> None:
        wider = np.pad(weights.array(), [(0, 0)] * (axes + 1) + [(1, 1)])
        pads = np.array(node.attribute("pads") or [0] * 2 * axes).reshape(2, axes)
        pads[:, -1] += 1
        settings = {"kernel_shape": list(wider.shape[2:]), "pads": pads.ravel().tolist()}
        for name, value in (settings | {"auto_pad": None, "dilations": None}).items():
            set_attribute(node.proto, name, value)
        node.graph.set_input(node, 1, _stored(node, wider, "weights"))

    return _rewrite(now.view, rewire)


def _with_the_constant_on_the_right(now: Round, node: Node) -> Rewrite | None:
    """Rewrites W @ x as the transpose of x^T @ W^T. onnxruntime-qnn 2.9 refuses the first form if x has 16 bits."""
    view, data = now.view, node.input(1)
    if not view.is_constant(node, 0) or view.is_constant(node, 1) or view.constant(node, 0).elem_type != FLOAT:
        return None
    weights, bias, rank = view.constant(node, 0).array(), view.optional(node, BIAS), view.rank(node, data)

    def transpose(source: str, result: str, axes: int) -> NodeProto:
        proto = NodeProto(op_type="Transpose", input=[source], output=[result])
        set_attribute(proto, "perm", [*range(axes - 2), axes - 1, axes - 2])
        return proto

    def rewire() -> None:
        # A vector has no axes to swap, and leaves only one of a matrix's last two in the result.
        inputs = [data, node.input(0)]
        if rank > 1 and not node.attribute("transB"):
            inputs[0] = view.index.derived(data, "transposed")
            node.graph.insert_before(node, transpose(data, inputs[0], rank))
        if weights.ndim > 1 and not node.attribute("transA"):
            inputs[1] = _stored(node, weights.swapaxes(-1, -2).copy(), "weights")
        if bias is not None:
            inputs.append(_stored(node, np.atleast_2d(bias).T.copy(), "bias"))
        factors = [setting for setting in node.proto.attribute if setting.name in ("alpha", "beta")]
        product = NodeProto(op_type=node.op, name=node.proto.name, input=inputs, output=node.outputs, attribute=factors)
        node.graph.remove(node)
        if rank > 1 and weights.ndim > 1:
            product.output[0] = view.index.derived(node.output, "transposed")
            node.graph.insert_after(node, transpose(product.output[0], node.output, max(rank, weights.ndim)))
        node.graph.insert_before(node, product)

    return _rewrite(view, rewire)


def _as_global_pool(now: Round, node: Node) -> Rewrite | None:
    """A mean over all of a picture's pixels has an integer kernel only as a GlobalAveragePool."""
    view, data = now.view, node.input(0)
    if view.rank(node, data) != _PICTURE_RANK or view.shapes.elem_type(node.graph, data) != FLOAT:
        return None
    if {axis % _PICTURE_RANK for axis in view.listed(node, "axes", 1) or ()} != {2, 3}:
        return None

    def rewire() -> None:
        if node.attribute("keepdims", 1):
            return _replace(node, "GlobalAveragePool", [data])
        pooled = view.index.derived(node.output, "pooled")
        node.graph.insert_before(node, NodeProto(op_type="GlobalAveragePool", input=[data], output=[pooled]))
        return _replace(node, "Flatten", [pooled])

    return _rewrite(view, rewire)


def _with_stored_constants(now: Round, node: Node) -> Rewrite | None:
    """A layer's constants become initializers of the outermost graph, where each name means one tensor."""
    view, root = now.view, now.view.index.root
    computed = {
        name: view.constant(node, at)
        for at, name in enumerate(node.inputs)
        if name and view.is_constant(node, at) and not view.is_constant_result(node)
        if node.graph.scope(name) is not root or name in root.producers
        if view.constant(node, at).elem_type == FLOAT
    }

    def rewire() -> None:
        for name, tensor in computed.items():
            node.graph.scope(name).redirect(name, root.add_constant(tensor, name, "bnfold"))

    return _rewrite(view, rewire) if computed else None


CLAMPS = Pass(lambda now: reversed([*nodes_of("Max", "Min", "Where")(now)]), _as_clip)
HARD_SWISHES = Pass(lambda now: reversed([*nodes_of(*SCALING)(now)]), _as_hard_sigmoid)
GELUS = Pass(lambda now: reversed([*nodes_of(*SCALING)(now)]), _as_gelu)
GEMMS = Pass(nodes_of("Gemm"), _as_plain_gemm)
OLD_RESIZES = Pass(nodes_of("Resize"), _with_the_pixels_of_opset_10)
PADS = Pass(nodes_of("Pad"), _without_axes)
PADDED_CONVS = Pass(nodes_of("Conv"), _into_the_conv)
ONE_TAP_CONVS = Pass(nodes_of("Conv"), _with_a_wider_kernel)
LEFT_CONSTANTS = Pass(nodes_of("Gemm", "MatMul"), _with_the_constant_on_the_right)
MEANS = Pass(nodes_of("ReduceMean"), _as_global_pool)
WEIGHTS = Pass(nodes_of(*LINEAR, *RECURRENT, "Einsum", "Gather"), _with_stored_constants)


def _rewrite(view: View, rewire: Callable[[], None]) -> Rewrite:
    def with_nothing_folded() -> list[Fold]:
        rewire()
        return []

    return Rewrite(FoldPlan(view), with_nothing_folded)


def _clamp(view: View, node: Node) -> _Clamp | None:
    if node.op == "Relu":
        return node.input(0), 0, inf
    if node.op == "Clip" and (bounds := clip_bounds(view.constants, node)):
        return node.input(0), *bounds
    if node.op in ("Max", "Min") and (found := _with_scalar(view, node)):
        return (*found, inf) if node.op == "Max" else (found[0], -inf, found[1])
    test = _own_producer(node, node.input(0)) if node.op == "Where" else None
    if test and test.op in ("Greater", "GreaterOrEqual") and (data := test.input(0)) == node.input(1):
        low = _scalar(view, node, test.input(1), data)
        if low is not None and low == _scalar(view, node, node.input(2), data):
            return data, low, inf
    return None


def _product(view: View, node: Node, depth: int = 2) -> tuple[float, list[str]]:
    """A node's result as a number times some tensors, through the Mul and Div nodes that serve only it."""
    if scaled := _scaled(view, node):
        number, operands = scaled[1], [scaled[0]]
    elif node.op == "Mul":
        number, operands = 1.0, node.inputs
    else:
        return 1.0, [node.output]
    tensors = []
    for name in operands:
        producer = _own_producer(node, name) if depth else None
        is_scaling = producer and producer.op in SCALING
        own_number, own_tensors = _product(view, producer, depth - 1) if producer and is_scaling else (1.0, [name])
        number *= own_number
        tensors += own_tensors
    return number, tensors


def _sixth_of(view: View, node: Node) -> Node | None:
    scaled = _scaled(view, node)
    return _own_producer(node, scaled[0]) if scaled and _equals(scaled[1], 1 / 6) else None


def _scaled(view: View, node: Node) -> tuple[str, float] | None:
    """The tensor that a Mul or a Div multiplies by a number, and that number."""
    found = _with_scalar(view, node) if node.op in SCALING else None
    if found and node.op == "Div":
        return (found[0], 1 / found[1]) if found[0] == node.input(0) and found[1] else None
    return found


def _equals(stored: float, exact: float) -> bool:
    return isclose(stored, exact, rel_tol=np.finfo(np.float32).eps)


def _with_scalar(view: View, node: Node) -> tuple[str, float] | None:
    for data, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        if (value := _scalar(view, node, other, data)) is not None:
            return data, value
    return None


def _scalar(view: View, node: Node, name: str, data: str) -> float | None:
    """A float32 number that adds no axis to `data`."""
    tensor = view.constants.get(node.graph, name)
    if not isinstance(tensor, Tensor) or tensor.size != 1 or tensor.elem_type != FLOAT:
        return None
    if tensor.shape and len(tensor.shape) > len(view.shapes.any_shape(node.graph, data) or ()):
        return None
    return float(tensor.array().item())


def _own_producer(node: Node, name: str) -> Node | None:
    """The producer of a tensor that only one node reads."""
    return node.graph.producers.get(name) if node.graph.sole_consumer(name) else None


def _stored(node: Node, values: Array, suffix: str) -> str:
    return node.graph.add_constant(InMemory(values, FLOAT), node.output, suffix)


def _replace(node: Node, op_type: str, inputs: Sequence[str]) -> None:
    node.graph.remove(node)
    node.graph.insert_after(node, NodeProto(op_type=op_type, name=node.proto.name, input=inputs, output=[node.output]))
