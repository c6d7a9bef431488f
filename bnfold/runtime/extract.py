"""Makes the models that onnxruntime is given: some steps of a graph, or a whole file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import RANDOM
from bnfold.graph.dtypes import NATIVE, Array, elem_type_of
from bnfold.graph.io.external import refer_to_file
from bnfold.graph.model import Model
from bnfold.graph.precision import Precision
from bnfold.graph.proto import (
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    all_nodes,
    attribute,
    set_attribute,
    stored_tensors,
)
from bnfold.graph.tensors import LARGE_BYTES, FileSpan

# The range of IR versions for an extracted model: from the oldest that allows initializers that are not inputs, to the
# newest that every supported onnxruntime reads.
_IR_VERSIONS = (4, 10)


def extract(
    flow: Dataflow,
    steps: Sequence[Step],
    feeds: Mapping[str, Any],
    outputs: Sequence[str],
    precision: Precision,
    feeds_weights: bool = True,
) -> tuple[ModelProto, dict[str, Array]]:
    """Builds a model of these steps. Returns it, with the large constants that must be fed to it as inputs.

    Feeding them avoids copying their bytes into protobuf. Without `feeds_weights`, they stay initializers.
    """
    source = flow.model.proto
    model = ModelProto(ir_version=min(max(source.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1]))
    model.opset_import.extend(source.opset_import)
    graph = model.graph
    graph.name = "subgraph"
    static, stored = flow.constants_of(dict.fromkeys(name for step in steps for name in step.reads))
    graph.node.extend(step.proto for step in (*static, *steps))
    if source.functions:
        callees = map(flow.callee, flow.nodes_within(graph.node))
        model.functions.extend({id(function): function for function in callees if function is not None}.values())
    for node in graph.node:
        _correct_spatial(flow, node)
    weights = {}
    for name in stored:
        is_fed = feeds_weights and flow.stored_bytes(name) >= LARGE_BYTES
        tensor = flow.model.tensor(flow.stored[name]) if is_fed else None
        if tensor and (tensor.elem_type in NATIVE or tensor.elem_type in precision.widened):
            weights[name] = np.require(precision.constant(name, tensor.array()), requirements="C")
        elif name in flow.stored:
            graph.initializer.append(flow.stored[name])
            graph.initializer[-1].name = name
        else:
            graph.sparse_initializer.append(flow.sparse[name])
    graph.input.extend(_input_for(flow, name, value) for name, value in (*feeds.items(), *weights.items()))
    graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    flow.model.fill(model)
    precision.rewrite(model)
    seed_random_nodes(model)
    return model, weights


def with_weights_in_place(model: Model, file_name: str) -> ModelProto:
    """Returns a copy of the model whose large tensors are external data references into the .onnx file itself.

    onnxruntime then memory-maps them, so nothing has to read or copy them first.
    """
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for tensor in stored_tensors(proto):
        if isinstance(span := model.payload(tensor.raw_data), FileSpan):
            tensor.ClearField("raw_data")
            if tensor.data_location != TensorProto.EXTERNAL:
                refer_to_file(tensor, file_name, span.offset, span.nbytes)
    seed_random_nodes(proto)
    return proto


def seed_random_nodes(model: ModelProto) -> None:
    """Gives each unseeded random node the same seed, so that two models draw the same numbers."""
    for node in all_nodes(model):
        if node.op_type in RANDOM and attribute(node, "seed") is None:
            set_attribute(node, "seed", 1.0)
        elif node.op_type == "Dropout" and any(node.input[2:]) and attribute(node, "seed") is None:
            set_attribute(node, "seed", 1)


def _correct_spatial(flow: Dataflow, node: NodeProto) -> None:
    """Sets spatial=1 on a BatchNormalization that has spatial=0 with per-channel parameters.

    MXNet exports such nodes, and onnxruntime refuses to run them.
    """
    if node.op_type == "BatchNormalization" and attribute(node, "spatial") == 0 and node.input[1:]:
        scale = flow.initializer_of(node.input[1])
        if scale is not None and len(scale.dims) == 1:
            set_attribute(node, "spatial", 1)


def _input_for(flow: Dataflow, name: str, value: Any) -> ValueInfoProto:
    """Declares an input of the value's type and of any shape, so that one session serves every size."""
    declared = ValueInfoProto(name=name)
    if isinstance(value, np.ndarray):
        declared.type.tensor_type.elem_type = elem_type_of(value)
    elif name in flow.types:
        declared.type.CopyFrom(flow.types[name])
    else:
        first = value[0] if isinstance(value, list) and value else None
        elem_type = elem_type_of(first) if isinstance(first, np.ndarray) else TensorProto.FLOAT
        declared.type.sequence_type.elem_type.tensor_type.elem_type = elem_type
    return declared
