"""Passes that rewrite equivalent patterns into one standard form, so that placement needs to know only that form."""

from functools import partial
from math import inf

import numpy as np

from bnfold.fusion.passes.table import Pass, Round, nodes_of
from bnfold.fusion.rewriting.hard_swish import hard_swish_at
from bnfold.fusion.rewriting.plan import BIAS, FoldPlan, Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import LINEAR, RECURRENT, SCALING
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto, TensorProto, set_attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.preparation.patterns import (
    equals,
    replace_node,
    rewiring,
    scalar,
    scaled_by_number,
    sole_producer,
    store,
    with_scalar,
)

# A tensor, and the bounds that it is limited to.
_Clamp = tuple[str, float, float]
_PICTURE_RANK = 4


def _as_clip(now: Round, node: Node) -> Rewrite | None:
    """Rewrite Max(x, 0) as Relu, and Min(Max(x, a), b) as Clip. Otherwise each node would be quantized separately."""
    if not (clamp := _clamp(now.view, node)):
        return None
    before = sole_producer(node, clamp[0])
    if (inner := before and _clamp(now.view, before)) and max(inner[1], clamp[1]) <= min(inner[2], clamp[2]):
        clamp = inner[0], max(inner[1], clamp[1]), min(inner[2], clamp[2])
    data, *bounds = clamp

    def rewire() -> None:
        limits = [store(node, np.array(bound), "bound") if abs(bound) < inf else "" for bound in bounds]
        if bounds == [0, inf]:
            replace_node(node, "Relu", [data])
        else:
            replace_node(node, "Clip", [data, *limits])

    return rewiring(now.view, rewire)


def _as_hard_sigmoid(now: Round, node: Node) -> Rewrite | None:
    """Rewrite x * Clip(x + 3, 0, 6) / 6 as x * HardSigmoid(x), wherever the division is placed."""
    view = now.view
    product = _sixth_of(view, node) or node
    found = hard_swish_at(view, product)
    if (
        not found
        or len(found.gate) != 2 + (product is node)
        or any(not sole_producer(node, part.output) for part in found.gate)
    ):
        return None
    shift, clip, *division = found.gate
    if with_scalar(view, shift) != (found.data, 3) or _clamp(view, clip) != (shift.output, 0, 6):
        return None
    if division and _sixth_of(view, division[0]) is not clip:
        return None
    return rewiring(view, partial(_replace_by_gated, node, found.data, shift.proto.name))


def _with_a_gate(now: Round, node: Node) -> Rewrite | None:
    """Rewrite HardSwish(x) as x * HardSigmoid(x), since those two nodes can run on integers."""
    return rewiring(now.view, partial(_replace_by_gated, node, node.input(0), ""))


def _replace_by_gated(node: Node, data: str, gate_name: str) -> None:
    """Replace a node by data * HardSigmoid(data), with the slope of hard-swish."""
    gate = NodeProto(op_type="HardSigmoid", name=gate_name, input=[data])
    gate.output.append(node.graph.index.derived(node.output, "gate"))
    set_attribute(gate, "alpha", 1 / 6)
    node.graph.insert_before(node, gate)
    replace_node(node, "Mul", [data, gate.output[0]])


def _as_plain_gemm(now: Round, node: Node) -> Rewrite | None:
    """Fold a Gemm's `alpha` and `beta` into its constants, and make its bias a vector, as integer kernels require."""
    view = now.view
    plan = FoldPlan(view)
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


def _keep_opset10_resize_rounding(now: Round, node: Node) -> Rewrite | None:
    """Restore the pixel rounding of an opset 10 Resize, which onnx's version converter changes.

    In opset 10, source positions are rounded down on axes that grow, and up on axes that shrink. A nearest Resize that
    does both is split into two.
    """
    scales = now.view.constant(node, 2).array() if now.view.is_constant(node, 2) else np.ones(1, np.float32)
    is_nearest = node.attribute("mode", "nearest") == "nearest"

    def rewire() -> None:
        set_attribute(node.proto, "coordinate_transformation_mode", "asymmetric")
        set_attribute(node.proto, "nearest_mode", "ceil" if scales.max() <= 1 and scales.min() < 1 else "floor")
        node.graph.touch(node)
        if is_nearest and scales.min() < 1 < scales.max():
            inputs = [node.input(0), "", store(node, np.minimum(scales, 1), "scales")]
            shrink = NodeProto(
                op_type="Resize",
                input=inputs,
                output=[now.view.index.derived(node.output, "shrunk")],
                attribute=node.proto.attribute,
            )
            set_attribute(shrink, "nearest_mode", "ceil")
            node.graph.insert_before(node, shrink)
            node.graph.set_input(node, 0, shrink.output[0])
            node.graph.set_input(node, 2, store(node, np.maximum(scales, 1), "scales"))

    return rewiring(now.view, rewire)


def _without_axes(now: Round, node: Node) -> Rewrite | None:
    """Rewrite a Pad with `axes` to list all axes. With `axes`, onnxruntime fails on it between integer kernels."""
    if not (node.input(3) and (amounts := now.view.optional(node, 1)) is not None):
        return None
    full = np.zeros((2, now.view.rank(node, node.input(0))), np.int64)
    full[:, now.view.constant(node, 3).array()] = amounts.reshape(2, -1)

    def rewire() -> None:
        node.graph.set_input(
            node, 1, node.graph.add_constant(InMemory(full.ravel(), TensorProto.INT64), node.output, "pads")
        )
        node.graph.set_input(node, 3, "")

    return rewiring(now.view, rewire)


def _into_the_conv(now: Round, node: Node) -> Rewrite | None:
    """Merge a zero Pad into the `pads` of the Conv after it. A separate Pad would run in float."""
    view = now.view
    pad = node.graph.producers.get(node.input(0))
    if not pad or pad.op != "Pad" or pad.attribute("mode", "constant") != "constant" or pad.input(3):
        return None
    amounts = view.constant(pad, 1).array().reshape(2, -1)
    value = view.optional(pad, 2)
    if amounts[:, :2].any() or (amounts < 0).any() or (value is not None and value.any()):
        return None
    if node.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None

    def rewire() -> None:
        set_attribute(node.proto, "pads", (amounts[:, 2:].ravel() + (node.attribute("pads") or 0)).tolist())
        set_attribute(node.proto, "auto_pad", None)
        node.graph.set_input(node, 0, pad.input(0))

    return rewiring(view, rewire)


def _as_global_pool(now: Round, node: Node) -> Rewrite | None:
    """Rewrite a ReduceMean over height and width as GlobalAveragePool, which has an integer kernel."""
    view = now.view
    data = node.input(0)
    if view.rank(node, data) != _PICTURE_RANK or view.shapes.elem_type(node.graph, data) != FLOAT:
        return None
    if {axis % _PICTURE_RANK for axis in view.listed(node, "axes", 1) or ()} != {2, 3}:
        return None

    def rewire() -> None:
        if node.attribute("keepdims", 1):
            return replace_node(node, "GlobalAveragePool", [data])
        pooled = view.index.derived(node.output, "pooled")
        node.graph.insert_before(node, NodeProto(op_type="GlobalAveragePool", input=[data], output=[pooled]))
        return replace_node(node, "Flatten", [pooled])

    return rewiring(view, rewire)


def _with_stored_constants(now: Round, node: Node) -> Rewrite | None:
    """Store a layer's float constants as initializers of the main graph, where a name refers to only one tensor."""
    view, root = now.view, now.view.index.root
    computed = {
        name: view.constant(node, position)
        for position, name in enumerate(node.inputs)
        if name and view.is_constant(node, position) and not view.is_constant_result(node)
        if node.graph.scope(name) is not root or name in root.producers
        if view.constant(node, position).elem_type == FLOAT
    }

    def rewire() -> None:
        for name, tensor in computed.items():
            node.graph.scope(name).redirect(name, root.add_constant(tensor, name, "bnfold"))

    return rewiring(view, rewire) if computed else None


CLAMPS = Pass(lambda now: reversed([*nodes_of("Max", "Min", "Where")(now)]), _as_clip)
HARD_SWISHES = Pass(lambda now: reversed([*nodes_of(*SCALING)(now)]), _as_hard_sigmoid)
HARD_SWISH_NODES = Pass(nodes_of("HardSwish"), _with_a_gate)
GEMMS = Pass(nodes_of("Gemm"), _as_plain_gemm)
OLD_RESIZES = Pass(nodes_of("Resize"), _keep_opset10_resize_rounding)
PADS = Pass(nodes_of("Pad"), _without_axes)
PADDED_CONVS = Pass(nodes_of("Conv"), _into_the_conv)
MEANS = Pass(nodes_of("ReduceMean"), _as_global_pool)
WEIGHTS = Pass(nodes_of(*LINEAR, *RECURRENT, "Einsum", "Gather"), _with_stored_constants)


def _clamp(view: View, node: Node) -> _Clamp | None:
    """The tensor and the bounds, if a node is a Relu, Clip, Max, Min or Where that clamps to constant bounds."""
    if node.op == "Relu":
        return node.input(0), 0, inf
    if node.op == "Clip" and (bounds := clip_bounds(view.constants, node)):
        return node.input(0), *bounds
    if node.op in ("Max", "Min") and (found := with_scalar(view, node)):
        return (*found, inf) if node.op == "Max" else (found[0], -inf, found[1])
    test = sole_producer(node, node.input(0)) if node.op == "Where" else None
    if test and test.op in ("Greater", "GreaterOrEqual") and (data := test.input(0)) == node.input(1):
        low = scalar(view, node, test.input(1), data)
        if low is not None and low == scalar(view, node, node.input(2), data):
            return data, low, inf
    return None


def _sixth_of(view: View, node: Node) -> Node | None:
    """The node whose output this node divides by 6, or None."""
    scaled = scaled_by_number(view, node)
    return sole_producer(node, scaled[0]) if scaled and equals(scaled[1], 1 / 6) else None
