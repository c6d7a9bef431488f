"""Gives a quantized model the original's outputs, and the nodes at its end that could not be run."""

from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import STANDARD_DOMAINS, GraphProto, set_tensors, standard_opset, with_inputs_renamed
from bnfold.measuring.plugins import PluginEnd
from bnfold.quantization.preparation.steps import with_opset


def with_original_outputs(quantized: Model, original: PluginEnd) -> Model:
    """The tensors that were outputs only to be measured become inner ones."""
    model = quantized.editable_copy()
    graph = model.proto.graph
    if original.steps:
        _append(model, _at_opset(original.as_model(), standard_opset(model.proto)))
    # The quantized model's own have the fixed sizes, if the target needs those.
    known = {value.name: value for value in graph.output}
    outputs = [known.get(value.name, value) for value in original.model.proto.graph.output]
    del graph.output[:]
    graph.output.extend(outputs)
    return model


def _at_opset(end: Model, opset: int) -> GraphProto:
    """With the bytes of its constants, which the quantized model may not share."""
    is_standard = any(node.domain in STANDARD_DOMAINS for node in end.proto.graph.node)
    if is_standard and standard_opset(end.proto) < opset:
        return with_opset(end, opset).graph
    return end.filled(end.proto).graph


def _append(model: Model, end: GraphProto) -> None:
    """The end's constants and inner tensors get new names where the model has theirs."""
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
