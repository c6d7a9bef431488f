"""Restores the original's outputs in a quantized model, and any plugin nodes at its end.

Plugins are operators that onnxruntime lacks, such as TensorRT's NMS. They are cut off before quantizing, so that the
rest of the model can be run.
"""

from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import STANDARD_DOMAINS, GraphProto, set_tensors, standard_opset, with_inputs_renamed
from bnfold.measuring.plugins import PluginEnd
from bnfold.quantization.preparation.steps import with_opset


def with_original_outputs(quantized: Model, original: PluginEnd) -> Model:
    """A copy with the original's outputs, and with the plugin nodes that were cut off before quantizing.

    Outputs that were added for measuring are removed.
    """
    model = quantized.editable_copy()
    graph = model.proto.graph
    if original.steps:
        _append(model, _at_opset(original.as_model(), standard_opset(model.proto)))
    # Prefer the quantized model's own output declarations, which have fixed sizes if the target needs those.
    known = {value.name: value for value in graph.output}
    outputs = [known.get(value.name, value) for value in original.model.proto.graph.output]
    del graph.output[:]
    graph.output.extend(outputs)
    return model


def _at_opset(end: Model, opset: int) -> GraphProto:
    """The nodes that were cut off the model's end, as a self-contained graph, upgraded to `opset` if necessary."""
    is_standard = any(node.domain in STANDARD_DOMAINS for node in end.proto.graph.node)
    if is_standard and standard_opset(end.proto) < opset:
        return with_opset(end, opset).graph
    return end.filled(end.proto).graph


def _append(model: Model, end: GraphProto) -> None:
    """Append the graph `end` to a model, renaming any of its constants and inner tensors whose names are taken."""
    graph, unique = model.proto.graph, Index(model).unique
    inner = [*(tensor.name for tensor in end.initializer), *(name for node in end.node for name in node.output if name)]
    outputs = {value.name for value in end.output}
    names = {name: unique(name) for name in inner if name not in outputs}
    for tensor in end.initializer:
        graph.initializer.append(tensor)
        graph.initializer[-1].name = names[tensor.name]
    for node in end.node:
        graph.node.append(with_inputs_renamed(node, names))
        set_tensors(graph.node[-1], list(graph.node[-1].input), [names.get(name, name) for name in node.output])
