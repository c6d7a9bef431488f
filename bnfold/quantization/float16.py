"""Converts some nodes of a model in QDQ form to float16. The model's inputs and outputs keep their types.

A Cast between a DequantizeLinear and its layer would prevent the layer's integer kernel. So each QuantizeLinear and
DequantizeLinear takes the float type of its reader, and is duplicated if it has both float16 and float32 readers.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.dtypes import FLOAT, FLOAT16, type_name
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.order import reads
from bnfold.graph.proto import NodeProto, copied, set_attribute, with_inputs_renamed
from bnfold.graph.tensors import InMemory
from bnfold.wording import counted, listed, quoted


class Float16Part(NamedTuple):
    """The part of a model that computes in float16."""

    # The nodes that compute in float16, identified by their first outputs.
    nodes: Set[str] = frozenset()
    # The tensors of type float32 in the model before it is converted.
    float_tensors: Set[str] = frozenset()
    # The names of the nodes that stay in float32 only because float16 can't hold their values.
    left_out: Sequence[str] = ()

    def in_words(self) -> list[str]:
        """Describe the conversion to float16 in at most one line, for the "Prepared" section of the report."""
        if not self.left_out:
            return ["after quantizing, converted the float nodes to float16"] if self.nodes else []
        nodes = (
            f"{counted(len(self.left_out), 'node')} whose values float16 can't hold: {listed(quoted(self.left_out))}"
        )
        return [f"after quantizing, converted the float nodes to float16, except for {nodes}"]


def keeps_its_type(node: NodeProto, position: int) -> bool:
    """Whether a node's input must stay float32 when the node computes in float16, as a Resize's `scales` must."""
    return node.op_type == "Resize" and position > 0


def in_float16(model: Model, part: Float16Part) -> Model:
    """Convert the nodes in `part` to float16. The model's nodes must be in topological order."""
    return _Converter(model, part).converted() if part.nodes else model


class _Converter:
    """Rebuilds a graph node by node, creating a tensor's float16 or float32 version when a reader first needs it."""

    def __init__(self, source: Model, part: Float16Part) -> None:
        self._source = source
        self._part = part
        self._flow = Dataflow.of(source)
        self._model = source.editable_copy()
        self._unique = Index(source).unique
        self._outputs = set(self._flow.outputs)
        self._nodes: list[NodeProto] = []
        # The QuantizeLinear and DequantizeLinear nodes, by output. Each is written only when a reader needs it.
        self._quantizers: dict[str, NodeProto] = {}
        # Maps (source tensor, float type) to that version's name. A quantized tensor goes by the type of its scale.
        self._versions: dict[tuple[str, int], str] = {}

    def converted(self) -> Model:
        graph = self._model.proto.graph
        for node in self._source.proto.graph.node:
            if node.op_type in ("DequantizeLinear", "QuantizeLinear") and self._outputs.isdisjoint(node.output):
                self._quantizers[node.output[0]] = node
            elif self._part.nodes.isdisjoint(node.output):
                self._add_in_float32(node)
            else:
                self._add_in_float16(node)
        needed = self._outputs.union(*map(reads, self._nodes))
        nodes = [node for node in self._nodes if node.op_type != "Constant" or node.output[0] in needed]
        tensors = [tensor for tensor in graph.initializer if tensor.name in needed]
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(nodes)
        graph.initializer.extend(tensors)
        return self._model

    def _add_in_float32(self, node: NodeProto) -> None:
        versions = {name: self._version(name, FLOAT) for name in reads(node)}
        self._nodes.append(with_inputs_renamed(node, versions))

    def _add_in_float16(self, original: NodeProto) -> None:
        node = copied(original)
        for position, name in enumerate(original.input):
            is_converted = self._is_float32(name) and not keeps_its_type(node, position)
            node.input[position] = self._version(name, FLOAT16 if is_converted else FLOAT)
        self._nodes.append(node)
        for position, name in enumerate(original.output):
            if name in self._part.float_tensors:
                if name in self._outputs:
                    node.output[position] = self._unique(f"{name}_float16")
                    self._versions[name, FLOAT] = self._cast(node.output[position], name, FLOAT)
                self._versions[name, FLOAT16] = node.output[position]

    def _is_float32(self, name: str) -> bool:
        if name in self._flow.stored:
            return self._flow.stored[name].data_type == FLOAT
        return name in self._part.float_tensors or name in self._quantizers

    def _version(self, name: str, float_type: int) -> str:
        """The name of a tensor's version in the given float type, which is created on first use."""
        if (name, float_type) not in self._versions:
            self._versions[name, float_type] = self._new_version(name, float_type)
        return self._versions[name, float_type]

    def _new_version(self, name: str, float_type: int) -> str:
        has_other_version = (name, FLOAT if float_type == FLOAT16 else FLOAT16) in self._versions
        if name in self._quantizers:
            node = copied(self._quantizers[name])
            node.input[:] = [self._version(read, float_type) if self._is_float32(read) else read for read in node.input]
            if has_other_version:
                node.name, node.output[0] = "", self._name_for(name, float_type)
            self._nodes.append(node)
            return node.output[0]
        if float_type == FLOAT and not has_other_version:
            return name
        if name in self._flow.stored:
            return name if float_type == FLOAT else self._stored_in_float16(name)
        if float_type == FLOAT and self._versions[name, FLOAT16] != name:
            return name  # the float16 version is a Cast of this tensor
        return self._cast(name, self._name_for(name, float_type), float_type)

    def _stored_in_float16(self, name: str) -> str:
        tensor = self._source.tensor(self._flow.stored[name])
        assert tensor
        stored = self._model.proto.graph.initializer.add(name=self._name_for(name, FLOAT16))
        self._model.store(InMemory(tensor.array().astype(np.float16), FLOAT16, tensor.external), stored)
        return stored.name

    def _cast(self, source: str, result: str, float_type: int) -> str:
        self._nodes.append(NodeProto(op_type="Cast", input=[source], output=[result]))
        set_attribute(self._nodes[-1], "to", float_type)
        return result

    def _name_for(self, name: str, float_type: int) -> str:
        return self._unique(f"{name}_{type_name(float_type)}")
