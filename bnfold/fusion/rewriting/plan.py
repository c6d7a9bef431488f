"""Collects the edits of one fold, so that the model changes only once the whole fold is known to be possible."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.fusion.result import FoldKind
from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.chains import Chain
from bnfold.fusion.rewriting.view import View
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Graph, Node, Use
from bnfold.graph.proto import NodeProto, set_attribute, set_tensors
from bnfold.graph.tensors import InMemory, Tensor

# MatMul has no bias input. A bias planned at this position becomes an Add after it.
BIAS = 2


@dataclass
class FoldPlan:
    """The new constants, attributes and tensor names of one fold. Nothing changes until `apply` is called."""

    view: View
    # The nodes whose constants absorb the transform.
    layers: list[Node] = field(default_factory=list)
    constants: dict[Use, Tensor] = field(default_factory=dict)
    # None removes an attribute.
    attributes: dict[tuple[Node, str], list[float] | None] = field(default_factory=dict)
    # A private copy of a shared DequantizeLinear, for a consumer that needs other scales. It is not in the graph yet.
    copies: dict[Use, Node] = field(default_factory=dict)
    # For weights that must stay stored as integers: the factors for a Mul to apply, instead of the new `constants`.
    factors: dict[Use, Array] = field(default_factory=dict)
    # Tensors whose values change, and which therefore need a fresh name.
    changed: dict[tuple[Graph, str], None] = field(default_factory=dict)
    # For each layer, the largest weight of each output channel, before and after.
    maxima: dict[Node, tuple[Array, Array]] = field(default_factory=dict)

    @property
    def added_nodes(self) -> int:
        """How many nodes applying the plan would add."""
        products = sum(self._existing_factor(use) is None for use in self.factors)
        biases = sum(node.op == "MatMul" and position == BIAS for node, position in self.constants)
        return len(self.copies) + products + biases

    def get(self, node: Node, position: int) -> Tensor:
        """A node's constant input, including this plan's changes to it so far."""
        return self.constants.get((node, position)) or self.view.parameter(node, position)

    def has(self, node: Node, position: int) -> bool:
        return (node, position) in self.constants or bool(node.input(position))

    def put(self, node: Node, position: int, values: Array, like: Tensor) -> None:
        """Plan new values for a node's input. They get the element type of `like`, and are external data if it is."""
        numerics.check_overflow(values, like.elem_type, node)
        self.constants[node, position] = InMemory(np.asarray(values), like.elem_type, like.external)

    def note_maxima(self, node: Node, before: Array, after: Array) -> None:
        self.maxima[node] = self.maxima.get(node, (before,))[0], after

    def apply(self) -> None:
        """Make the planned edits, and rename every tensor whose values change."""
        inserted = self._insert_copies()
        for use in self.factors:
            self._multiply(use)
        self._store_constants(inserted)
        for (node, attribute), value in self.attributes.items():
            set_attribute(node.proto, attribute, value)
            node.graph.touch(node)
        for graph, name in self.changed:
            graph.rename(name)

    def _insert_copies(self) -> dict[Node, Node]:
        """Insert a copy of a shared DequantizeLinear for each layer that now needs its own scales.

        Returns a map from each planned copy to its node in the graph.
        """
        nodes: dict[Node, Node] = {}
        for (consumer, position), copy in self.copies.items():
            original = copy.graph.producers[copy.output]
            set_tensors(copy.proto, copy.inputs, [self.view.index.derived(copy.output, "bnfold")])
            if copy.proto.name:
                copy.proto.name = self.view.index.unique(f"{copy.label}_bnfold")
            nodes[copy] = copy.graph.insert_after(original, copy.proto)
            consumer.graph.set_input(consumer, position, nodes[copy].output)
        return nodes

    def _store_constants(self, inserted: dict[Node, Node]) -> None:
        """Add the planned constants as initializers, and connect them. A MatMul's bias becomes an Add."""
        names: dict[Tensor, str] = {}
        for (planned, position), tensor in self.constants.items():
            node = inserted.get(planned, planned)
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

    def _existing_factor(self, use: Use) -> Use | None:
        """Find a Mul that already scales these weights, and return its constant input so that the fold can reuse it.

        Returns None if there is no such Mul, or if multiplying its constant by the planned factors would broadcast to
        an array larger than both.
        """
        (layer, position), factors = use, self.factors[use]
        product = layer.graph.producers.get(layer.input(position))
        if (
            product
            and product.op == "Mul"
            and layer.graph.sole_consumer(product.output)
            and product not in self.view.excluded
        ):
            at = min((0, 1), key=lambda at: self.view.constant(product, at).size)
            constant = self.view.constant(product, at)
            if prod(np.broadcast_shapes(constant.shape, factors.shape)) == max(constant.size, factors.size):
                return product, at
        return None

    def _multiply(self, use: Use) -> None:
        """Scale a layer's weights by their entry in `self.factors` with a Mul, reusing an existing one if possible."""
        layer, position = use
        factors = self.factors[use]
        elem_type = self.constants.pop(use).elem_type
        graph, weights = layer.graph, layer.input(position)
        if existing := self._existing_factor(use):
            self.constants[existing] = InMemory(self.view.constant(*existing).wide() * factors, elem_type)
            self.changed[graph, weights] = None
            return
        scaled = self.view.index.derived(weights, "bnfold")
        factor = graph.add_constant(InMemory(factors, elem_type), weights, "scale")
        graph.insert_before(layer, NodeProto(op_type="Mul", input=[weights, factor], output=[scaled]))
        graph.set_input(layer, position, scaled)


# Adds a layer's new weights to a plan. Reading weights is slow, so this runs only once the fold is known to be possible
# on every path.
WeightUpdate = Callable[[FoldPlan], None]


class Fold(NamedTuple):
    """A record for the report: `nodes` were folded into `layers`, and are listed under the name of `head`."""

    head: Node
    kind: FoldKind
    layers: Sequence[Node]
    nodes: Sequence[Node]
    # The node that now produces the normalized values, if any does.
    result_node: Node | None = None
    is_normalization: bool = True

    @classmethod
    def of(cls, chain: Chain, kind: FoldKind, layers: Sequence[Node], result_node: Node | None = None) -> "Fold":
        return cls(chain.head, kind, layers, chain.nodes, result_node, chain.is_normalization)


class Rewrite(NamedTuple):
    """A change that a pass proposes: a plan of new constants, and a function that then rewires the nodes."""

    plan: FoldPlan
    rewire: Callable[[], list[Fold]]
    # The nodes that it removes.
    removes: Sequence[Node] = ()

    def apply(self) -> list[Fold]:
        self.plan.apply()
        return self.rewire()
