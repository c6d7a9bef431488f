"""A plan holds all edits of one fold, and changes nothing until it is applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bnfold.model.dtypes import Array
from bnfold.model.graph import Graph, Node, Use
from bnfold.model.proto import set_attribute, set_tensors
from bnfold.model.tensors import InMemory, Tensor
from bnfold.results import FoldKind
from bnfold.rewriting import numerics
from bnfold.rewriting.chains import Chain
from bnfold.rewriting.view import View

# MatMul has no bias input. A bias planned at this position becomes an Add after it.
BIAS = 2


@dataclass
class Plan:
    view: View
    # The nodes that take the transform into their constants.
    layers: list[Node] = field(default_factory=list)
    constants: dict[Use, Tensor] = field(default_factory=dict)
    # None removes an attribute.
    attributes: dict[tuple[Node, str], list[float] | None] = field(default_factory=dict)
    # For a consumer of a shared DequantizeLinear: a copy of that node for its own constants, not yet in the graph.
    copies: dict[Use, Node] = field(default_factory=dict)
    # Tensors whose values change, and which therefore need a fresh name.
    changed: dict[tuple[Graph, str], None] = field(default_factory=dict)
    # For each layer, the largest weight of each output channel, before and after.
    maxima: dict[Node, tuple[Array, Array]] = field(default_factory=dict)

    @property
    def added_nodes(self) -> int:
        return len(self.copies) + sum(node.op == "MatMul" and position == BIAS for node, position in self.constants)

    def get(self, node: Node, position: int) -> Tensor:
        """A constant input, with what this plan has done to it so far."""
        return self.constants.get((node, position)) or self.view.parameter(node, position)

    def has(self, node: Node, position: int) -> bool:
        return (node, position) in self.constants or bool(node.input(position))

    def put(self, node: Node, position: int, values: Array, like: Tensor) -> None:
        numerics.check_overflow(values, like.elem_type, node)
        self.constants[node, position] = InMemory(np.asarray(values), like.elem_type, like.external)

    def note_maxima(self, node: Node, before: Array, after: Array) -> None:
        self.maxima[node] = self.maxima.get(node, (before,))[0], after

    def apply(self) -> None:
        """Store the constants, and rename every changed tensor."""
        nodes: dict[Node, Node] = {}
        for (consumer, position), copy in self.copies.items():
            original = copy.graph.producers[copy.output]
            set_tensors(copy.proto, copy.inputs, [self.view.index.derived(copy.output, "bnfold")])
            if copy.proto.name:
                copy.proto.name = self.view.index.unique(f"{copy.label}_bnfold")
            nodes[copy] = copy.graph.insert_after(original, copy.proto)
            consumer.graph.set_input(consumer, position, nodes[copy].output)
        names: dict[Tensor, str] = {}
        for (planned, position), tensor in self.constants.items():
            node = nodes.get(planned, planned)
            old = node.input(position)
            if tensor not in names:
                names[tensor] = node.graph.add_constant(tensor, old or node.input(1), "bnfold" if old else "bias")
            name = names[tensor]
            if node.op == "MatMul" and position == BIAS:
                result = node.output
                node.graph.set_output(node, self.view.index.derived(result, "unbiased"))
                node.graph.append_node(node, "Add", name, result, "bias")
            else:
                node.graph.set_input(node, position, name)
        for (node, attribute), value in self.attributes.items():
            set_attribute(node.proto, attribute, value)
            node.graph.touch(node)
        for graph, name in self.changed:
            graph.rename(name)


# The part of a fold that reads weights. It runs only after the walk has succeeded on every path.
Arithmetic = Callable[[Plan], None]


@dataclass(frozen=True)
class Fold:
    """What happened to some nodes, for the report."""

    head: Node
    kind: FoldKind
    layers: Sequence[Node]
    nodes: Sequence[Node]
    # The node that now makes the normalized values, if one does.
    result_node: Node | None = None
    is_normalization: bool = True

    @classmethod
    def of(cls, chain: Chain, kind: FoldKind, layers: Sequence[Node], result_node: Node | None = None) -> "Fold":
        return cls(chain.head, kind, layers, chain.nodes, result_node, chain.is_normalization)


@dataclass(frozen=True)
class Rewrite:
    """What every pass returns: new constants, and then the changes to the nodes."""

    plan: Plan
    rewire: Callable[[], list[Fold]]
    # The nodes that it removes.
    removes: Sequence[Node] = ()

    def apply(self) -> list[Fold]:
        self.plan.apply()
        return self.rewire()
