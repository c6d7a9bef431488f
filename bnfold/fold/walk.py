"""Plans a fold by pushing a map through the graph, until layers have absorbed it on every path."""

from collections.abc import Container, Iterable
from heapq import heappop, heappush
from math import inf

from bnfold.fold import gates
from bnfold.fold.absorbers import INPUT_SIDE, OUTPUT_SIDE, Arithmetic, constant_input
from bnfold.fold.affine import Affine
from bnfold.fold.carriers import BACKWARD, FORWARD, RECTIFIERS, SUMS, Split
from bnfold.fold.plan import Plan
from bnfold.fold.quantized import CURE, QUANTIZERS
from bnfold.fold.refusal import Code, Refusal
from bnfold.fold.sources import BATCH_NORM, Source, constant_operand
from bnfold.fold.view import View, not_constant
from bnfold.model.constants import Variable
from bnfold.model.graph import Graph, Node, Use

# Inputs that give only a shape or a type, and so don't mind what happens to the values.
_BLIND_INPUTS = {("Shape", 0), ("Size", 0), ("CastLike", 1), ("RandomNormalLike", 0), ("RandomUniformLike", 0)}
_AS_COMPENSATION: dict[Code, Code] = {"no-layer": "shared", "nonlinear": "shared", "cancellation": "ill-conditioned"}


class DeadEnds:
    """Tensors beyond which a shift is known to get stuck, in each direction.

    Without this memory, every normalization of a dense block would walk the whole block. A later fold can only
    make an entry too cautious, and the driver starts afresh until nothing folds.
    """

    def __init__(self) -> None:
        self.backward: dict[tuple[Graph, str], Refusal] = {}
        self.forward: dict[tuple[Graph, str], Refusal] = {}


class Walk:
    """One attempt at one fold. `backward` or `forward` returns the plan, or raises a Refusal."""

    def __init__(self, view: View, graph: Graph, dead_ends: DeadEnds, layers: Container[str] = INPUT_SIDE) -> None:
        self._view, self._graph, self._dead_ends, self._input_layers = view, graph, dead_ends, layers
        self._plan = Plan(view)
        self._input_side: list[Arithmetic] = []
        self._output_side: list[Arithmetic] = []
        self.split_a_shift = False
        self._inverted: list[str] = []
        # Backward: the map wanted on each tensor, the uses that asked for it, and the tensor it came from.
        self._wanted: dict[str, Affine] = {}
        self._served: set[Use] = set()
        self._came_from: dict[str, str] = {}
        self._producers: list[tuple[tuple[float, ...], str]] = []
        self._carried_backward: set[Node] = set()
        # Forward: the maps that each node's inputs lack, and the tensor that each was reached from.
        self._lacking: dict[Node, dict[int, Affine]] = {}
        self._reached_from: dict[str, str] = {}
        self._readers: list[Node] = []

    @property
    def compensated(self) -> bool:
        return bool(self._inverted)

    def backward(self, source: Source, split: Split, compensate: bool) -> Plan:
        self._served.add((source.node, source.position))
        self._carried_backward.add(source.node)
        self._want(source.data, source.affine)
        while self._producers:
            _, name = heappop(self._producers)
            try:
                self._pull_back(source, name, split, compensate)
            except Refusal as refusal:
                if compensate and refusal.firm and self._wanted[name].shift.all():
                    self._remember(self._dead_ends.backward, self._came_from, name, refusal)
                raise
        try:
            for name in self._inverted:
                gates.check_invertible(self._wanted[name], self._view.shapes.elem_type(self._graph, name))
            self._push_forward()
        except Refusal as refusal:
            raise _cannot_compensate(refusal) from None
        return self._finished()

    def forward(self, name: str, affine: Affine) -> Plan:
        self._hand_on(name, affine, self._value_uses(name))
        self._push_forward()
        if not self._plan.layers:
            raise Refusal("no-layer", "nothing reads its values")
        return self._finished()

    def _finished(self) -> Plan:
        # A layer edited on both sides must first take the map that lies nearer the data.
        for arithmetic in (*self._input_side, *self._output_side):
            arithmetic(self._plan)
        return self._plan

    def _want(self, name: str, affine: Affine) -> None:
        if name in self._wanted:
            if not self._wanted[name].same_as(affine):
                raise Refusal("shared", f"`{name}` reaches it by two paths that need different values")
            return
        self._wanted[name] = affine
        producer = self._graph.producers.get(name)
        # Latest producer first, so that every demand on a tensor is in before the tensor is handled.
        heappush(self._producers, ((*(-step for step in producer.position), inf) if producer else (-inf,), name))

    def _pull_back(self, source: Source, name: str, split: Split, compensate: bool) -> None:
        view, affine, node = self._view, self._wanted[name], self._producer(source, name)
        arithmetic = OUTPUT_SIDE[node.op](view, node, affine) if node.op in OUTPUT_SIDE else None
        demands = () if arithmetic else BACKWARD[node.op](view, node, affine, split)
        if others := [use for use in self._value_uses(name) if use not in self._served]:
            if not compensate:
                raise Refusal("shared", f"{others[0][0]} also reads `{name}`")
            self._compensate(name, affine, others)
        self._plan.changed[self._graph, name] = None
        if arithmetic:
            self._absorb(node, arithmetic, self._output_side)
            return
        self._carried_backward.add(node)
        splits = node.op in SUMS and constant_operand(view, node) is None
        self.split_a_shift |= splits and affine.shifts
        for position, part in demands:
            if part.is_identity and not affine.is_identity:
                continue
            if view.is_constant(node, position):
                self._absorb(node, constant_input(view, node, position, part), self._output_side)
                continue
            earlier = node.input(position)
            known = self._dead_ends.backward.get((self._graph, earlier))
            if known and part.shift.all():
                raise known.again(firm=not splits)
            self._served.add((node, position))
            self._want(earlier, part)
            if not splits:
                self._came_from[earlier] = name

    def _producer(self, source: Source, name: str) -> Node:
        """The node that makes a tensor, if a map can go into or through it."""
        view, graph = self._view, self._graph
        node = graph.producers.get(name)
        found = view.constants.get(graph, name) if node is None or node.op in BACKWARD else None
        if isinstance(found, Variable) and found.cause in ("overridable", "too-large"):
            raise not_constant(found, source.node)
        if node is None:
            if graph.scope(name) is not graph:
                raise Refusal("subgraph", f"`{name}` is computed outside the subgraph")
            raise Refusal("no-layer", f"`{name}` is {'an input' if name in graph.inputs else 'stored'}, not a result")
        if node.op in QUANTIZERS:
            raise Refusal("quantized", f"{node} gives a quantized activation; {CURE}")
        if (node.op not in OUTPUT_SIDE and node.op not in BACKWARD) or name != node.output:
            raise _impassable(node)
        if source.node.op != BATCH_NORM and not _admits_arithmetic(view, node):
            raise _impassable(node)
        view.require_editable(node)
        return node

    def _value_uses(self, name: str) -> list[Use]:
        if name in self._graph.pinned:
            raise Refusal("graph-output", f"`{name}` is an output of the graph")
        uses = self._graph.uses(name)
        for node, _ in uses:
            if node.graph is not self._graph:
                raise Refusal("subgraph", f"{node}, in a subgraph, reads `{name}`")
            self._view.require_editable(node)
        return [(node, position) for node, position in uses if (node.op, position) not in _BLIND_INPUTS]

    def _compensate(self, name: str, affine: Affine, others: list[Use]) -> None:
        self._inverted.append(name)
        inverse = affine.inverse()
        try:
            # One step is tried at once: most compensations end there, and the walk upstream may be long.
            for node, _ in others:
                if node.op in FORWARD and node.op != "Concat":
                    FORWARD[node.op](
                        self._view, node, {at: inverse for at, each in enumerate(node.inputs) if each == name}
                    )
            self._hand_on(name, inverse, others)
        except Refusal as refusal:
            # A sum that blocks this fold may lie on the path of another, so that is no dead end.
            raise _cannot_compensate(refusal, firm=all(node.op not in SUMS for node, _ in others)) from None

    def _hand_on(self, name: str, affine: Affine, uses: Iterable[Use]) -> None:
        for node, position in uses:
            if node.op in QUANTIZERS:
                raise Refusal("quantized", f"{node} quantizes it; {CURE}")
            if node.op not in FORWARD and node.op not in self._input_layers:
                raise _impassable(node)
            known = self._dead_ends.forward.get((self._graph, node.output))
            if known and node.op in FORWARD and affine.shifts:
                raise known.again()
            if node not in self._lacking:
                heappush(self._readers, node)
            self._lacking.setdefault(node, {})[position] = affine

    def _push_forward(self) -> None:
        while self._readers:
            node = heappop(self._readers)
            maps = self._lacking[node]
            reached = node.inputs[min(maps)]
            try:
                if node.op in self._input_layers:
                    for position, affine in maps.items():
                        self._absorb(node, INPUT_SIDE[node.op](self._view, node, position, affine), self._input_side)
                    continue
                if node in self._carried_backward:
                    raise Refusal("shared", f"{node} lies on the fold's own path")
                affine = FORWARD[node.op](self._view, node, maps)
                self._reached_from[node.output], reached = reached, node.output
                self._plan.changed[self._graph, node.output] = None
                self._hand_on(node.output, affine, self._value_uses(node.output))
            except Refusal as refusal:
                if refusal.firm:
                    self._remember(self._dead_ends.forward, self._reached_from, reached, refusal)
                raise

    def _absorb(self, node: Node, arithmetic: Arithmetic, side: list[Arithmetic]) -> None:
        side.append(arithmetic)
        self._plan.layers.append(node)

    def _remember(
        self, known: dict[tuple[Graph, str], Refusal], previous: dict[str, str], name: str | None, refusal: Refusal
    ) -> None:
        bare = refusal.again()  # without the traceback, which would keep the walk alive
        while name is not None:
            known[self._graph, name] = bare
            name = previous.get(name)


def _admits_arithmetic(view: View, node: Node) -> bool:
    """A plain Mul or Add goes to a layer by the direct road; the arithmetic on other roads is some larger pattern."""
    if node.op in (*RECTIFIERS, "Mul", "Div"):
        return False
    position = constant_operand(view, node) if node.op in SUMS else None
    producer = None if position is None else node.graph.producers.get(node.inputs[1 - position])
    return position is None or (producer is not None and producer.op in OUTPUT_SIDE)


def _impassable(node: Node) -> Refusal:
    return Refusal("no-layer", f"{node} can neither absorb a scale and shift nor let them pass")


def _cannot_compensate(refusal: Refusal, firm: bool = True) -> Refusal:
    code = _AS_COMPENSATION.get(refusal.code, refusal.code)
    return Refusal(code, f"the raw values have another reader, and {refusal.reason}", refusal.firm and firm)
