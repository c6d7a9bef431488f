"""The last steps: rewriting the normalizations that can't fold, and merging activations into their layers."""

import numpy as np

from bnfold.fold import gates
from bnfold.fold.plan import Fold, Plan, Rewrite
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import from_channel_axis, stored_map
from bnfold.fold.view import View
from bnfold.model.dtypes import DOUBLE, FLOAT, FLOATS, Array
from bnfold.model.graph import Node
from bnfold.model.proto import NodeProto, set_attribute
from bnfold.model.tensors import Values

_RUNTIME_DOMAIN = "com.microsoft"
# The activations that FusedConv and FusedGemm have, Clip aside, with their parameters' defaults.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Sigmoid": {},
    "Tanh": {},
    "LeakyRelu": {"alpha": 0.01},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


def plan_leftover(view: View, node: Node, as_conv: bool) -> Rewrite:
    """Replace a BatchNormalization by a depthwise Conv, or by a Mul and an Add."""
    graph, affine = node.graph, stored_map(view, node)
    data, result = node.input(0), node.output
    elem_type = view.shapes.elem_type(graph, data) or view.parameter(node, 1).elem_type
    rank = view.shapes.rank(graph, data)
    if elem_type not in FLOATS or (rank is None and affine.rank > 1):
        raise Refusal("unknown-shape", f"the type or rank of `{data}` is not known")
    scale, shift = affine.scale, affine.shift
    gates.check_overflow(np.array([scale, shift]), elem_type, node)

    def rewire() -> list[Fold]:
        data = node.input(0)

        def constant(values: Array, shape: tuple[int, ...], position: int) -> str:
            tensor = Values(values.reshape(shape), elem_type, view.parameter(node, position).external)
            return graph.add_constant(tensor, node.inputs[position], "bnfold")

        # Runtimes have Conv for one to three spatial axes, and few have it for float64.
        if as_conv and rank in (3, 4, 5) and affine.rank == 1 and elem_type != DOUBLE:
            steps = [("Conv", [constant(scale, (-1, *[1] * (rank - 1)), 1), constant(shift, (-1,), 2)])]
        else:
            shape = from_channel_axis(affine.shape, rank)[rank > 1 :] if rank else (-1, 1)
            steps = [("Mul", [constant(scale, shape, 1)]), ("Add", [constant(shift, shape, 2)])]
            if rank is None:
                # Reversing the axes puts the channels second to last, whatever the rank.
                steps = [("Transpose", []), *steps, ("Transpose", [])]

        graph.remove(node)
        nodes = [node]
        for op_type, constants in steps:
            last = len(nodes) == len(steps)
            output = result if last else view.index.unique(f"{result}_{op_type.lower()}")
            proto = NodeProto(op_type=op_type, input=[data, *constants], output=[output])
            if node.proto.name:
                proto.name = node.proto.name if last else view.index.unique(f"{node.label}_{op_type.lower()}")
            if op_type == "Conv" and rank:
                set_attribute(proto, "group", scale.size)
                set_attribute(proto, "kernel_shape", [1] * (rank - 2))
            nodes.append(graph.insert_after(nodes[-1], proto))
            view.shapes.learn(graph, output, elem_type, rank)
            data = output
        return [Fold([node], "leftover", nodes[1:], nodes[-1])]

    return Rewrite(Plan(view), rewire, [node])


def activation_after(view: View, node: Node) -> str | None:
    """The name of the activation that reads a node's result. A Clip is named as Arm names it."""
    for reader, position in node.graph.uses(node.output):
        if reader.op in _ACTIVATIONS and position == 0:
            return reader.op
        if reader.op == "Clip" and position == 0:
            bounds = _clip_bounds(view, reader)
            if bounds is None:
                return "Clip"
            if bounds[0] == 0:
                return "bounded Relu" if bounds[1] < FLOATS[FLOAT].largest else "Relu"
            return "lower-upper bounded Relu"
    return None


def plan_activation(view: View, layer: Node) -> Rewrite | None:
    """Make a Conv or Gemm and its activation one node, if onnxruntime's CPU provider has a kernel for that."""
    graph = layer.graph
    activation = graph.sole_reader(layer.output)
    if activation is None or activation.input(0) != layer.output or activation in view.excluded:
        return None
    # Quantizers and runtimes look for a standard Conv behind a DequantizeLinear.
    if layer.op not in ("Conv", "Gemm") or not view.is_constant(layer, 1) or view.constant(layer, 1).elem_type != FLOAT:
        return None
    if activation.op in _ACTIVATIONS:
        defaults = _ACTIVATIONS[activation.op]
        parameters = {name: float(activation.attribute(name, default)) for name, default in defaults.items()}
    elif activation.op == "Clip" and layer.op == "Conv" and (bounds := _clip_bounds(view, activation)):
        parameters = {"min": bounds[0], "max": bounds[1]}
    else:
        return None

    def rewire() -> list[Fold]:
        set_attribute(layer.proto, "activation", activation.op)
        if layer.op == "Conv":
            set_attribute(layer.proto, "activation_params", list(parameters.values()))
        else:
            for name, value in parameters.items():
                set_attribute(layer.proto, f"activation_{name}", value)
        layer.proto.op_type, layer.proto.domain = f"Fused{layer.op}", _RUNTIME_DOMAIN
        layer.op = f"{_RUNTIME_DOMAIN}::{layer.proto.op_type}"
        graph.remove(activation)
        graph.set_output(layer, activation.output)
        opsets = view.index.model.proto.opset_import
        if all(each.domain != _RUNTIME_DOMAIN for each in opsets):
            opsets.add(domain=_RUNTIME_DOMAIN, version=1)
        return []

    return Rewrite(Plan(view), rewire, [activation])


def _clip_bounds(view: View, clip: Node) -> list[float] | None:
    """None unless the bounds are constant and in order."""
    bounds, largest = [], FLOATS[FLOAT].largest
    for position, name, extreme in ((1, "min", -largest), (2, "max", largest)):
        try:
            given = view.optional(clip, position)
        except Refusal:
            return None
        if given is not None and given.size != 1:
            return None
        bounds.append(float(clip.attribute(name, extreme) if given is None else given.reshape(())))
    return bounds if bounds[0] <= bounds[1] else None
