"""Finds the activation that follows a folded layer, and merges the two for onnxruntime."""

from bnfold.fusion.rewriting.plan import Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import FLOAT, FLOATS
from bnfold.graph.index import Node
from bnfold.graph.proto import set_attribute

_RUNTIME_DOMAIN = "com.microsoft"
# The activations that FusedConv and FusedGemm both support, with the defaults of their parameters.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Sigmoid": {},
    "Tanh": {},
    "LeakyRelu": {"alpha": 0.01},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


def operator_before_merging(view: View, layer: Node) -> str:
    """A layer's op_type as it was before its activation was merged into it."""
    return layer.proto.op_type.removeprefix("Fused") if layer in view.merged_activations else layer.proto.op_type


def activation_of(view: View, node: Node) -> str | None:
    """The name of the activation that follows a node, or was merged into it.

    A Clip with constant bounds is named as in Arm Compute Library: Clip(0, 6) is a "bounded Relu".
    """
    if node in view.merged_activations:
        return view.merged_activations[node]
    for consumer, position in node.graph.uses(node.output):
        if consumer.op in _ACTIVATIONS and position == 0:
            return consumer.op
        if consumer.op == "Clip" and position == 0:
            bounds = clip_bounds(view.constants, consumer)
            if bounds is None:
                return "Clip"
            if bounds[0] == 0:
                return "bounded Relu" if bounds[1] < FLOATS[FLOAT].largest else "Relu"
            return "lower-upper bounded Relu"
    return None


def plan_activation(view: View, layer: Node) -> Rewrite | None:
    """Plan to merge a Conv or Gemm with its activation, if onnxruntime's CPU provider has a kernel for the pair."""
    graph = layer.graph
    activation = graph.sole_consumer(layer.output)
    if activation is None or activation.input(0) != layer.output or activation in view.excluded:
        return None
    if activation.output in graph.names_in_subgraphs:
        return None
    # Quantizers and runtimes look for a standard Conv after a DequantizeLinear.
    if layer.op not in ("Conv", "Gemm") or not view.is_constant(layer, 1) or view.constant(layer, 1).elem_type != FLOAT:
        return None
    if activation.op in _ACTIVATIONS:
        defaults = _ACTIVATIONS[activation.op]
        parameters = {name: float(activation.attribute(name, default)) for name, default in defaults.items()}
    elif activation.op == "Clip" and layer.op == "Conv" and (bounds := clip_bounds(view.constants, activation)):
        parameters = {"min": max(bounds[0], -FLOATS[FLOAT].largest), "max": min(bounds[1], FLOATS[FLOAT].largest)}
    else:
        return None

    def rewire() -> list[Fold]:
        view.merged_activations[layer] = activation_of(view, layer)
        set_attribute(layer.proto, "activation", activation.op)
        if layer.op == "Conv":
            set_attribute(layer.proto, "activation_params", list(parameters.values()))
        else:
            for name, value in parameters.items():
                set_attribute(layer.proto, f"activation_{name}", value)
        layer.proto.op_type = f"Fused{layer.op}"
        layer.proto.domain = _RUNTIME_DOMAIN
        layer.op = f"{_RUNTIME_DOMAIN}::{layer.proto.op_type}"
        graph.remove(activation)
        graph.set_output(layer, activation.output)
        opsets = view.index.model.proto.opset_import
        if all(opset.domain != _RUNTIME_DOMAIN for opset in opsets):
            opsets.add(domain=_RUNTIME_DOMAIN, version=1)
        return []

    return Rewrite(FoldPlan(view), rewire, [activation])
