"""ONNX's protobuf classes, and small helpers over them.

`import onnx` takes longer than fusing a typical network, and only the reference evaluator needs it. The message classes
are one generated file that depends on protobuf alone, so that file is loaded by itself. protobuf creates each message
class only once, so these are the same class objects that `onnx` exports.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from bnfold.errors import InputError


def _message_classes() -> ModuleType:
    """Load onnx's generated protobuf module by itself or, if that is not possible, all of onnx."""
    package = None if "onnx" in sys.modules else util.find_spec("onnx")
    generated = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = generated and generated.is_file() and util.spec_from_file_location("onnx.onnx_ml_pb2", generated)
    if not spec or not spec.loader:
        return import_module("onnx")
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    _classes = _message_classes()
    AttributeProto = _classes.AttributeProto
    FunctionProto = _classes.FunctionProto
    GraphProto = _classes.GraphProto
    ModelProto = _classes.ModelProto
    NodeProto = _classes.NodeProto
    TensorProto = _classes.TensorProto
    ValueInfoProto = _classes.ValueInfoProto

__all__ = ["AttributeProto", "FunctionProto", "GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]

STANDARD_DOMAINS = ("", "ai.onnx")

_Message = TypeVar("_Message", ModelProto, NodeProto, TensorProto)

_SCALARS: dict[int, str] = {AttributeProto.FLOAT: "f", AttributeProto.INT: "i", AttributeProto.TENSOR: "t"}
_LISTS: dict[int, str] = {AttributeProto.FLOATS: "floats", AttributeProto.INTS: "ints"}
# The types of the attributes that the folding rules read. Each has the same type in every standard operator.
_EXPECTED = {
    **dict.fromkeys(("axis", "group", "transA", "transB"), AttributeProto.INT),
    **dict.fromkeys(("alpha", "beta", "epsilon"), AttributeProto.FLOAT),
    **dict.fromkeys(
        ("axes", "dilations", "kernel_shape", "output_padding", "pads", "perm", "strides"), AttributeProto.INTS
    ),
    **dict.fromkeys(("auto_pad", "mode"), AttributeProto.STRING),
}
# Common operators that never have a subgraph. Skipping them saves a slow scan of most nodes' attributes.
_WITHOUT_SUBGRAPHS = {"Add", "BatchNormalization", "Cast", "Concat", "Constant", "Conv", "Mul", "Relu", "Transpose"}


def operator(node: NodeProto) -> str:
    """The key of an operator in every table: `Conv` in the standard domain, `vendor::Conv` in another."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}::{node.op_type}"


def domain_of(name: str) -> str:
    """Normalize a domain's name: the standard domain, which is also called `ai.onnx`, becomes the empty string."""
    return "" if name in STANDARD_DOMAINS else name


def text(value: str | bytes) -> str:
    """A protobuf string field as a str. protobuf returns bytes for a field that isn't valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def label(node: NodeProto) -> str:
    """What to call a node in a report: its name or, lacking one, its first output."""
    return text(node.name or next(iter(node.output), node.op_type))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """The value of a node's attribute, or `default` if it has none. Raises InputError if the type is wrong."""
    for setting in node.attribute:
        if setting.name == name:
            if setting.type != _EXPECTED.get(name, setting.type):
                raise InputError(f"the attribute {name} of `{label(node)}` has the wrong type; export the model again")
            if setting.type == AttributeProto.STRING:
                return text(setting.s)
            if setting.type in _LISTS:
                return list(getattr(setting, _LISTS[setting.type]))
            if setting.type in _SCALARS:
                return getattr(setting, _SCALARS[setting.type])
    return default


def set_attribute(node: NodeProto, name: str, value: str | float | list[float] | list[int] | None) -> None:
    """Replace an attribute; None removes it."""
    for position in reversed(range(len(node.attribute))):
        if node.attribute[position].name == name:
            del node.attribute[position]
    if isinstance(value, str):
        node.attribute.add(name=name, type=AttributeProto.STRING, s=value.encode())
    elif isinstance(value, int):
        node.attribute.add(name=name, type=AttributeProto.INT, i=value)
    elif isinstance(value, float):
        node.attribute.add(name=name, type=AttributeProto.FLOAT, f=value)
    elif value and isinstance(value[0], int):
        node.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
    elif value:
        node.attribute.add(name=name, type=AttributeProto.FLOATS, floats=value)


def set_tensors(node: NodeProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Replace a node's inputs and outputs, and update their names in its multi-device sharding specs, if it has any."""
    names = (
        dict(zip(node.input, inputs, strict=False)) | dict(zip(node.output, outputs, strict=False))
        if node.device_configurations
        else {}
    )
    for configuration in node.device_configurations:
        specs = [spec for spec in configuration.sharding_spec if names.get(spec.tensor_name)]
        for spec in specs:
            spec.tensor_name = names[spec.tensor_name]
        del configuration.sharding_spec[:]
        configuration.sharding_spec.extend(specs)
    node.input[:], node.output[:] = inputs, outputs


def copied(message: _Message) -> _Message:
    result = type(message)()
    result.CopyFrom(message)
    return result


def with_inputs_renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """A copy of the node with its inputs renamed by `names`, including those read inside its subgraphs."""
    result = copied(node)
    for reader in (result, *(inner for graph in subgraphs(result) for inner in nested_nodes(graph))):
        reader.input[:] = [names.get(name, name) for name in reader.input]
    return result


def standard_opset(model: ModelProto) -> int:
    """The version of the standard opset that a model imports or, failing that, that its functions import."""
    for imports in (model.opset_import, [opset for function in model.functions for opset in function.opset_import]):
        if versions := [opset.version for opset in imports if opset.domain in STANDARD_DOMAINS]:
            return max(versions)
    return 0


def subgraphs(node: NodeProto) -> list[GraphProto]:
    found: list[GraphProto] = []
    if node.op_type in _WITHOUT_SUBGRAPHS and not node.domain:
        return found
    for setting in node.attribute:
        kind = setting.type
        if kind == AttributeProto.GRAPH and setting.HasField("g"):
            found.append(setting.g)
        elif kind == AttributeProto.GRAPHS:
            found.extend(setting.graphs)
    return found


def nested_nodes(body: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """The nodes of a graph or function, and those of its subgraphs."""
    for node in body.node:
        yield node
        for subgraph in subgraphs(node):
            yield from nested_nodes(subgraph)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of a model's graph, of its subgraphs and of its functions."""
    yield from nested_nodes(model.graph)
    for function in model.functions:
        yield from nested_nodes(function)


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that a model holds, wherever it is."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        for default in function.attribute_proto:
            yield from _attribute_tensors(default)
        yield from _node_tensors(function)
    for training in model.training_info:
        yield from _graph_tensors(training.initialization)
        yield from _graph_tensors(training.algorithm)


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph)


def _node_tensors(body: GraphProto | FunctionProto) -> Iterator[TensorProto]:
    for node in body.node:
        for setting in node.attribute:
            if setting.type not in _LISTS:
                yield from _attribute_tensors(setting)


def _attribute_tensors(setting: AttributeProto) -> Iterator[TensorProto]:
    for field, value in setting.ListFields():
        if field.name == "t":
            yield value
        elif field.name == "tensors":
            yield from value
        elif field.name == "g":
            yield from _graph_tensors(value)
        elif field.name == "graphs":
            for graph in value:
                yield from _graph_tensors(graph)
        elif field.name == "sparse_tensor":
            yield from (value.values, value.indices)
        elif field.name == "sparse_tensors":
            for sparse in value:
                yield from (sparse.values, sparse.indices)
