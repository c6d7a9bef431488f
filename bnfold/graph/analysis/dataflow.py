"""A read-only view of a graph in topological order, with the nodes that compute constants kept apart."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from bnfold.graph.analysis.operators import RANDOM
from bnfold.graph.dtypes import BITS
from bnfold.graph.functions import Functions
from bnfold.graph.model import Model
from bnfold.graph.order import given_names, in_order, reads
from bnfold.graph.proto import (
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorProto,
    attribute,
    label,
    nested_nodes,
    operator,
    subgraphs,
)


@dataclass(eq=False)
class Step:
    """A node and its position in topological order. `reads` includes the tensors that its subgraphs capture."""

    proto: NodeProto
    position: int

    def __post_init__(self) -> None:
        self.op = operator(self.proto)
        self.reads = reads(self.proto)
        self.outputs = [name for name in self.proto.output if name]

    def __str__(self) -> str:
        return f"the {self.proto.op_type} `{label(self.proto)}`"


@dataclass(frozen=True)
class Region:
    """The part of a graph that computes some tensors: its steps, and its non-constant inputs (`leaves`)."""

    steps: list[Step]
    leaves: list[str]


class Dataflow:
    """A graph's nodes, sorted, and split by whether their outputs are constant.

    `stored` has the initializers and the values of Constant nodes. `static` maps each tensor that is computed from
    constants alone to its step. `steps` and `producers` cover all other nodes. A node that produces a graph output is
    always among those, even if it is constant.
    """

    def __init__(
        self, model: Model, graph: GraphProto, outputs: Sequence[str], outer: "Dataflow | None" = None
    ) -> None:
        """Sort a graph, or a subgraph of `outer`.

        `outputs` gives the graph's outputs new names, so that two graphs can be paired by position.
        """
        self.model = model
        self.graph = graph
        self.outputs = list(outputs)
        self.callee: Callable[[NodeProto], FunctionProto | None] = (
            outer.callee if outer else Functions(model.proto).callee
        )
        self._output_set = set(outputs)
        self.stored: dict[str, TensorProto] = {}
        self.sparse = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self.static: dict[str, Step] = {}
        if outer:
            self._capture_constants(outer)
        self.stored |= {tensor.name: tensor for tensor in graph.initializer}
        self.types = {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
        self.steps: list[Step] = []
        self.producers: dict[str, Step] = {}

        nodes = in_order(graph.node)
        producers = {name: node for node in nodes for name in node.output}
        for value, name in zip(graph.output, outputs, strict=True):
            if name != value.name:
                producer = label(producers[value.name]) if value.name in producers else value.name
                nodes.append(
                    NodeProto(op_type="Identity", name=f"{producer} (output)", input=[value.name], output=[name])
                )
        for position, node in enumerate(nodes):
            self._add(Step(node, position))

    @classmethod
    def of(cls, model: Model) -> "Dataflow":
        return cls(model, model.proto.graph, [value.name for value in model.proto.graph.output])

    @classmethod
    def with_output_steps(cls, model: Model) -> "Dataflow":
        """The main graph, with each output renamed and produced by an Identity step of its own.

        An output whose type is a sequence of maps, such as a ZipMap's, is left alone, since Identity doesn't accept it.
        """
        names = [
            value.name if value.type.sequence_type.elem_type.HasField("map_type") else f"{value.name} (output {at})"
            for at, value in enumerate(model.proto.graph.output)
        ]
        return cls(model, model.proto.graph, names)

    @cached_property
    def consumers(self) -> dict[str, list[Step]]:
        found: dict[str, list[Step]] = {}
        for step in self.steps:
            for name in step.reads:
                found.setdefault(name, []).append(step)
        return found

    @cached_property
    def last_read(self) -> dict[str, int]:
        """For each tensor, the position of its last consumer."""
        return {name: step.position for step in self.steps for name in step.reads}

    @cached_property
    def weight_bytes(self) -> dict[Step, int]:
        """For each step, the size of the initializers that it reads, directly or through constant nodes."""
        return {step: sum(map(self.stored_bytes, self.constants_of(step.reads)[1])) for step in self.steps}

    def step_of(self, name: str) -> Step | None:
        """The step that produces a tensor, whether the tensor is constant or not."""
        return self.producers.get(name) or self.static.get(name)

    def is_constant(self, name: str) -> bool:
        return name in self.stored or name in self.static or name in self.sparse

    def stored_bytes(self, name: str) -> int:
        return self._stored_bytes.get(name, 0)

    @cached_property
    def _stored_bytes(self) -> dict[str, int]:
        return {name: prod(tensor.dims) * BITS.get(tensor.data_type, 8) // 8 for name, tensor in self.stored.items()}

    def initializer_of(self, name: str) -> TensorProto | None:
        """The initializer that a constant comes from, looking through Cast, Identity and DequantizeLinear."""
        while (step := self.static.get(name)) and step.op in ("Cast", "Identity", "DequantizeLinear"):
            name = step.reads[0]
        return self.stored.get(name)

    def constants_of(self, names: Iterable[str]) -> tuple[list[Step], list[str]]:
        """The steps and the initializers that the constants among `names` are computed from."""
        steps: set[Step] = set()
        stored: dict[str, None] = {}
        pending = list(names)
        while pending:
            name = pending.pop()
            if (step := self.static.get(name)) and step not in steps:
                steps.add(step)
                pending += step.reads
            elif name in self.stored or name in self.sparse:
                stored[name] = None
        return _sorted(steps), list(stored)

    def region(self, targets: Iterable[str], given: Container[str]) -> Region:
        """The steps that compute `targets` when the tensors in `given` are already known."""
        steps = {self.producers[name] for name in targets}
        leaves: dict[str, None] = {}
        pending = _sorted(steps)
        while pending:
            for name in pending.pop().reads:
                step = None if name in given else self.producers.get(name)
                if step is None and not self.is_constant(name):
                    leaves[name] = None
                elif step and step not in steps:
                    steps.add(step)
                    pending.append(step)
        return Region(_sorted(steps), list(leaves))

    def nodes_within(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        """The nodes, those of their subgraphs, and those of the functions that they call. Each function counts once."""
        pending, seen = list(nodes), set()
        while pending:
            yield (node := pending.pop())
            pending += [inner for graph in subgraphs(node) for inner in graph.node]
            if (function := self.callee(node)) is not None and id(function) not in seen:
                seen.add(id(function))
                pending += function.node

    def _capture_constants(self, outer: "Dataflow") -> None:
        """Take over the constants of the enclosing graph that this subgraph reads."""
        graph = self.graph
        used = [name for node in graph.node for name in reads(node)] + [value.name for value in graph.output]
        local_names = given_names(graph)
        closure, stored = outer.constants_of(name for name in used if name not in local_names)
        for step in closure:
            self.static |= dict.fromkeys(step.outputs, Step(step.proto, step.position - len(outer.graph.node)))
        self.stored = {name: outer.stored[name] for name in stored if name in outer.stored}
        self.sparse = outer.sparse | self.sparse

    def _add(self, step: Step) -> None:
        """Record a step as a stored constant, as a step that computes a constant, or as an ordinary step."""
        if not step.outputs:
            return
        is_output = not self._output_set.isdisjoint(step.outputs)
        if step.op == "Constant" and not is_output and (tensor := attribute(step.proto, "value")) is not None:
            self.stored[step.outputs[0]] = tensor
        elif not is_output and all(map(self.is_constant, step.reads)) and not _is_random(step.proto):
            self.static |= dict.fromkeys(step.outputs, step)
        else:
            self.steps.append(step)
            self.producers |= dict.fromkeys(step.outputs, step)


def paired_flows(
    models: Sequence[Model], graphs: Sequence[GraphProto], outers: Sequence[Dataflow | None] = (None, None)
) -> list[Dataflow]:
    """Build the dataflows of two graphs, so that their outputs can be compared.

    Corresponding outputs get the same name in both, and every output is produced by a step. The outputs of main graphs
    correspond by name, and those of subgraphs by position.
    """
    first, second = graphs
    if outers[0] is None:
        pairs = [(value.name, value.name) for value in first.output]
    else:
        pairs = [(a.name, b.name) for a, b in zip(first.output, second.output, strict=True)]
    computed = [{name for node in graph.node for name in node.output} for graph in graphs]
    # For each graph, the new name of each output. Only a name that both graphs compute stays.
    names: list[dict[str, str]] = [{}, {}]
    for a, b in pairs:
        keeps_name = a == b and a in computed[0] and b in computed[1]
        names[0][a] = names[1][b] = a if keeps_name else f"{b} (output)"
    return [
        Dataflow(model, graph, [side[value.name] for value in graph.output], outer)
        for model, graph, side, outer in zip(models, graphs, names, outers, strict=True)
    ]


def _sorted(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.position)


def _is_random(node: NodeProto) -> bool:
    inner = [inner_node for graph in subgraphs(node) for inner_node in nested_nodes(graph)]
    return any(candidate.op_type in RANDOM for candidate in (node, *inner))
