"""Facts about a model's tensors that verification needs: types, bounds, and which values must be exact."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from bnfold.graph.analysis.constants import Constants
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.integer_ranges import IntegerRanges
from bnfold.graph.analysis.operators import (
    COMPARISONS,
    CONTINUOUS_EXTENSIONS,
    DISCONTINUOUS,
    EXACT_INPUTS,
    RANDOM,
    READS_SHAPE_ONLY,
    REARRANGING,
)
from bnfold.graph.analysis.ranges import Bounds, ValueRanges
from bnfold.graph.dtypes import FLOATS
from bnfold.graph.index import Graph, Index
from bnfold.graph.model import Model
from bnfold.graph.order import in_order, reads
from bnfold.graph.precision import float_types
from bnfold.graph.proto import NodeProto, TensorProto, all_nodes, attribute, operator, subgraphs, text
from bnfold.graph.signature import Shape, declared, fed_inputs
from bnfold.graph.tensors import Tensor

_GIVES_WHOLE_NUMBERS = COMPARISONS | {"ArgMax", "ArgMin", "NonZero", "OneHotEncoder"}


class ModelFacts:
    """Analyses of one model for verification, each computed when it is first needed."""

    def __init__(self, model: Model) -> None:
        self._model, self._proto = model, model.proto
        self.float_types = float_types(model.proto)
        self._narrowest_of_all = narrowest(self.float_types)
        self._narrowest: dict[Dataflow, dict[str, int | None]] = {}

    @cached_property
    def shape_tensors(self) -> set[str]:
        """The tensors that depend only on constants and on shapes, and not on the values of the inputs."""
        found = {tensor.name for tensor in self._proto.graph.initializer}
        for nodes in (self._proto.graph.node, *(function.node for function in self._proto.functions)):
            _add_shape_tensors(nodes, found)
        return found

    @cached_property
    def exact_tensors(self) -> set[str]:
        """The tensors that allow no rounding error, such as a Resize's scales, and those they are computed from."""
        nodes, pending = list(all_nodes(self._proto)), []
        producers = {name: node for node in nodes for name in node.output}
        for node in nodes:
            if positions := EXACT_INPUTS.get(node.op_type):
                pending += [name for at, name in enumerate(node.input) if at in positions]
            if _is_discontinuous(node) and self.shape_tensors.issuperset(node.output):
                pending += node.input
        found: set[str] = set()
        while pending:
            name = pending.pop()
            if (
                name not in found
                and name in self.shape_tensors
                and name in producers
                and producers[name].op_type not in READS_SHAPE_ONLY
            ):
                pending += producers[name].input
            found.add(name)
        return found

    @cached_property
    def whole_numbers(self) -> set[str]:
        """The tensors that only hold integers, whatever their type."""
        found = {value.name for value in fed_inputs(self._proto) if declared(value)[0] not in FLOATS}
        for node in in_order(self._proto.graph.node):
            is_cast = node.op_type == "Cast"
            keeps = (is_cast or node.op_type in REARRANGING) and node.input[0] in found
            if keeps or node.op_type in _GIVES_WHOLE_NUMBERS or (is_cast and attribute(node, "to") not in FLOATS):
                found.update(node.output)
        return found

    @cached_property
    def masks(self) -> set[str]:
        """The boolean and mask inputs, and the tensors that are computed only from them, constants and shapes."""
        inputs = fed_inputs(self._proto)
        found = {
            value.name
            for value in inputs
            if declared(value)[0] == TensorProto.BOOL or "mask" in text(value.name).lower()
        }
        known = found | self.shape_tensors
        for node in in_order(self._proto.graph.node):
            if not found.isdisjoint(read := reads(node)) and known.issuperset(read):
                found.update(node.output)
                known.update(node.output)
        return found

    def bounds(self, flow: Dataflow, name: str) -> Bounds:
        """Bounds on a tensor's values that hold for every input."""
        return self._ranges.of(self._graphs[id(flow.graph)], name)

    def tight_bounds(self, flow: Dataflow, name: str) -> Bounds:
        """Bounds on a tensor's values that also use the slower analysis of integer tensors.

        They assume that an input that indexes a table stays within the table, and that a mask is 0 or 1.
        """
        return self._integer_ranges.of(self._graphs[id(flow.graph)], name)

    def may_hold_nan(self, flow: Dataflow, name: str) -> bool:
        """Whether a tensor may hold NaN. Only the result of `Where(IsNaN(x), constant, x)` is known not to."""
        while (step := flow.producers.get(name)) and step.op in REARRANGING:
            name = step.reads[0]
        test = flow.producers.get(step.reads[0]) if step and step.op == "Where" else None
        return not (
            step and test and test.op == "IsNaN" and test.reads == step.reads[2:] and flow.is_constant(step.reads[1])
        )

    def constant(self, flow: Dataflow, name: str) -> Tensor | None:
        if name in flow.stored:
            return self._model.tensor(flow.stored[name])
        found = self._constants.get(self._graphs[id(flow.graph)], name)
        return found if isinstance(found, Tensor) else None

    def type_and_shape(self, flow: Dataflow, name: str) -> tuple[int, Shape | None]:
        graph = self._graphs[id(flow.graph)]
        shapes = self._constants.shapes
        return shapes.elem_type(graph, name), shapes.shape(graph, name)

    def narrowest_type(self, flow: Dataflow, name: str) -> int | None:
        """The least precise floating-point type that is used in computing a tensor."""
        if len(self.float_types) < 2 or flow.graph is not self._proto.graph:
            return self._narrowest_of_all
        if flow not in self._narrowest:
            self._narrowest[flow] = _narrowest_types(flow)
        return self._narrowest[flow].get(name)

    @cached_property
    def _graphs(self) -> dict[int, Graph]:
        return {id(graph.proto): graph for graph in self._index.graphs}

    @cached_property
    def _index(self) -> Index:
        return Index(self._model, freeze_initializers=True)

    @cached_property
    def _constants(self) -> Constants:
        return Constants(self._index)

    @cached_property
    def _ranges(self) -> ValueRanges:
        return ValueRanges(self._index, self._constants)

    @cached_property
    def _integer_ranges(self) -> IntegerRanges:
        consumers = Consumers(Dataflow.of(self._model))
        inputs = {}
        for name in (value.name for value in fed_inputs(self._proto)):
            if rows := consumers.index_limit(name):
                inputs[name] = -rows, rows - 1
            elif name in self.masks:
                inputs[name] = 0, 1
        return IntegerRanges(self._index, self._constants, inputs)


def narrowest(types: Iterable[int | None]) -> int | None:
    """The least precise of the floating-point types among `types`."""
    floats = (elem_type for elem_type in types if elem_type in FLOATS)
    return max(floats, key=lambda elem_type: FLOATS[elem_type].epsilon, default=None)


def is_discontinuous(flow: Dataflow, steps: Iterable[Step]) -> bool:
    """Whether these steps include a discontinuous operator, such as ArgMax, whose result a rounding error can flip."""
    nodes = flow.nodes_within(step.proto for step in steps)
    return any(flow.callee(node) is None and _is_discontinuous(node) for node in nodes)


def _is_discontinuous(node: NodeProto) -> bool:
    op = operator(node)
    if op == "Cast":
        return attribute(node, "to") not in FLOATS
    gives_indices = op == "MaxPool" and any(node.output[1:])
    may_train = op == "Dropout" and any(node.input[2:])
    return op in DISCONTINUOUS or gives_indices or may_train or ("::" in op and op not in CONTINUOUS_EXTENSIONS)


def _add_shape_tensors(nodes: Sequence[NodeProto], found: set[str]) -> None:
    for node in in_order(nodes):
        for graph in subgraphs(node):
            found.update(tensor.name for tensor in graph.initializer)
            _add_shape_tensors(graph.node, found)
        if node.op_type in READS_SHAPE_ONLY or (node.op_type not in RANDOM and found.issuperset(reads(node))):
            found.update(node.output)


def _narrowest_types(flow: Dataflow) -> dict[str, int | None]:
    """For each tensor, the least precise floating-point type that is used in computing it."""
    types: dict[str, int | None] = {value.name: value.type.tensor_type.elem_type for value in flow.graph.input}
    types |= {name: tensor.data_type for name, tensor in flow.stored.items()}
    for step in sorted({*flow.static.values(), *flow.steps}, key=lambda step: step.position):
        found = [types.get(name) for name in step.reads]
        for node in flow.nodes_within([step.proto]):
            found += [tensor.data_type for graph in subgraphs(node) for tensor in graph.initializer]
            found += [setting.t.data_type for setting in node.attribute if setting.HasField("t")]
            found += [attribute(node, "to")] if node.op_type == "Cast" else []
        types |= dict.fromkeys(step.outputs, narrowest(found))
    return types
