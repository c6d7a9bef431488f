"""Builds the quantized model with some of its tensors in higher precision."""

from collections.abc import Collection

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.model.io.read import load
from bnfold.model.proto import ModelProto, set_tensors
from bnfold.quantization import biases
from bnfold.quantization.recipe import Candidate
from bnfold.quantization.roundings import Rounding, Roundings, activations_of, restore_weights


def roundings_of(plain: Candidate) -> Roundings:
    """With the float weights, and the uncorrected biases that belong to them."""
    source, flow = plain.recipe.prepared.flow, Dataflow.of(load(plain.proto))
    roundings, by_name = Roundings(flow, activations_of(source)), {step.proto.name: step for step in flow.steps}
    restore_weights(roundings, [source])
    for layer in biases.layers_with_bias(source):
        weight, *bias = by_name[layer.proto.name].reads[1:]
        if (owner := roundings.owner(weight)) and bias and bias[0] in flow.static:
            stored = flow.stored_behind(bias[0])
            assert stored is not None
            roundings.set_float_bias(owner, bias[0], np.broadcast_to(biases.bias_of(source, layer), stored.dims))
    return roundings


def with_higher_precision(plain: Candidate, roundings: Roundings, chosen: Collection[Rounding]) -> ModelProto:
    if not chosen:
        return plain.proto
    if plain.recipe.options.fallback == "int16":
        return plain.recipe.quantize([each.tensor for each in chosen])
    return with_floats(plain.recipe.prepared.flow, roundings, set(chosen))


def with_floats(source: Dataflow, roundings: Roundings, chosen: set[Rounding]) -> ModelProto:
    """Each tensor that is not rounded gets its own name again, and the activation that its range stood for."""
    flow = roundings.flow
    tensors = {name: member.tensor for each in chosen for member in each.group for name in member.results}
    nodes = roundings.nodes(flow.outputs, (), set(roundings.all) - chosen)
    graph = (model := roundings.model(nodes)).graph
    names, kept = {}, []
    for node in graph.node:
        if roundings.owner(result := node.output[0]) not in chosen:
            kept.append(node)
            continue
        names[result] = names[node.input[0]] = tensor = tensors.get(result, result)
        if node.op_type != "Identity":
            activation = source.producers[tensor]
            names[node.input[0]], node.name = activation.reads[0], activation.proto.name
            kept.append(node)
    for node in kept:
        set_tensors(node, *([names.get(name, name) for name in side] for side in (node.input, node.output)))
    for constant in graph.initializer:
        constant.name = names.get(constant.name, constant.name)
    mixed = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    mixed.graph.name = graph.name
    mixed.graph.node.extend(kept)
    mixed.graph.initializer.extend({each.name: each for each in graph.initializer}.values())
    mixed.graph.sparse_initializer.extend(graph.sparse_initializer)
    mixed.graph.input.extend(flow.graph.input)
    mixed.graph.output.extend(flow.graph.output)
    return mixed
