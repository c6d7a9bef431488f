"""Changes the float types and the constants of a model that is about to be run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.dtypes import FLOAT, FLOAT16, FLOATS, HUGE, Array, as_float32, elem_type_of
from bnfold.graph.model import Model
from bnfold.graph.proto import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    all_nodes,
    copied,
    set_attribute,
    subgraphs,
)

# Attributes whose value is an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
_WEIGHTS_IN_ATTRIBUTES = ("LinearClassifier", "LinearRegressor", "Scaler")

# Given a constant's name, values and stored type, returns the values to use.
Adjust = Callable[[str, Array, int], Array]


@dataclass(frozen=True)
class Precision:
    """How to change a model's floating-point types and constants for one run. The default changes nothing."""

    # The types that are replaced by float32, so that nothing is rounded to them as the model runs.
    widened: frozenset[int] = frozenset()
    # Whether huge constants become float16's largest value, as they do in a model converted to it.
    saturates: bool = False
    adjust: Adjust | None = None
    # The tensors of the outermost graph that are computed in float32, and then rounded to float16's values.
    rounded: frozenset[str] = frozenset()

    def value(self, value: Any) -> Any:
        """Convert an array, or a list of arrays, to float32 if its type is in `self.widened`."""
        if isinstance(value, list):
            return [self.value(element) for element in value]
        narrow = self.widened and isinstance(value, np.ndarray) and elem_type_of(value) in self.widened
        return as_float32(value) if narrow else value

    def constant(self, name: str, values: Array) -> Array:
        """A constant's values for this run: converted to float32, clamped and adjusted, as this object's fields ask."""
        stored_type = elem_type_of(values)
        if stored_type not in FLOATS:
            return values
        values = self.value(values)
        if self.saturates and stored_type != FLOAT16 and (huge := np.isfinite(values) & (abs(values) >= HUGE)).any():
            values = np.where(huge, np.copysign(FLOATS[FLOAT16].largest, values), values)
        return np.asarray(self.adjust(name, values, stored_type) if self.adjust else values)

    def rewrite(self, proto: ModelProto) -> None:
        """Apply this precision to a model in place. The model's tensors must hold their bytes, and not markers."""
        if self == Precision():
            return
        reader = Model("a part of the model")
        parts = _Parts.of(proto)
        for name, tensor in _named_tensors(parts):
            if tensor.data_type in FLOATS and (stored := reader.tensor(tensor)):
                values = self.constant(name, stored.array())
                converted = TensorProto(name=tensor.name, dims=tensor.dims, raw_data=values.tobytes())
                tensor.CopyFrom(converted)
                tensor.data_type = elem_type_of(values)
        for node, setting in parts.attributes:
            if self.adjust and node.op_type in _WEIGHTS_IN_ATTRIBUTES:
                setting.floats[:] = self.constant(setting.name, np.array(setting.floats, np.float32)).tolist()
        if self.widened:
            for message, field in _type_fields(parts):
                if getattr(message, field) in self.widened:
                    setattr(message, field, FLOAT)
        if self.rounded:
            self._add_roundings(proto.graph)

    def _add_roundings(self, graph: GraphProto) -> None:
        nodes = []
        for node in map(copied, graph.node):
            nodes.append(node)
            for position, name in enumerate(node.output):
                if name in self.rounded:
                    node.output[position] = f"{name} (unrounded)"
                    nodes += rounding_to_float16(node.output[position], name)
        del graph.node[:]
        graph.node.extend(nodes)


def rounding_to_float16(source: str, result: str) -> list[NodeProto]:
    """The nodes that round a float32 tensor to float16's values. The result is float32 too."""
    narrowed = f"{result} (float16)"
    nodes = [
        NodeProto(op_type="Cast", input=[old], output=[new]) for old, new in ((source, narrowed), (narrowed, result))
    ]
    set_attribute(nodes[0], "to", FLOAT16)
    set_attribute(nodes[1], "to", FLOAT)
    return nodes


def float_types(proto: ModelProto) -> set[int]:
    """Every floating-point type that a model stores, declares or casts to."""
    parts = _Parts.of(proto)
    found = {tensor.data_type for _, tensor in _named_tensors(parts)}
    return (found | {getattr(message, field) for message, field in _type_fields(parts)}) & FLOATS.keys()


class _Parts(NamedTuple):
    """A model's graphs, and all attributes with their nodes. Walking a proto is slow, so it is done once."""

    graphs: list[GraphProto]
    attributes: list[tuple[NodeProto, AttributeProto]]

    @classmethod
    def of(cls, proto: ModelProto) -> "_Parts":
        nodes = list(all_nodes(proto))
        graphs = [proto.graph, *(graph for node in nodes for graph in subgraphs(node))]
        return cls(graphs, [(node, setting) for node in nodes for setting in node.attribute])


def _named_tensors(parts: _Parts) -> Iterator[tuple[str, TensorProto]]:
    for graph in parts.graphs:
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        yield from ((sparse.values.name, sparse.values) for sparse in graph.sparse_initializer)
    for node, setting in parts.attributes:
        if setting.HasField("t") or setting.HasField("sparse_tensor"):
            yield next(iter(node.output), ""), setting.t if setting.HasField("t") else setting.sparse_tensor.values


def _type_fields(parts: _Parts) -> Iterator[tuple[Any, str]]:
    """Yield each field that holds an element type, other than a TensorProto's, as (message, field name)."""
    for graph in parts.graphs:
        for value in (*graph.input, *graph.output, *graph.value_info):
            declared = value.type
            while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
                declared = getattr(declared, kind).elem_type
            if kind == "tensor_type":
                yield declared.tensor_type, "elem_type"
    yield from ((setting, "i") for _, setting in parts.attributes if setting.name in _TYPE_ATTRIBUTES)
