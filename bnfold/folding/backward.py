"""Puts a map into a tensor, by following its producers until layers have absorbed it on every path."""

from heapq import heappop, heappush
from math import inf

from bnfold.analysis.constants import Variable
from bnfold.analysis.operators import QUANTIZERS, SUMS
from bnfold.folding.failures import FailureCache
from bnfold.folding.forward import ForwardWalk
from bnfold.model.graph import Node, Use
from bnfold.rewriting import numerics
from bnfold.rewriting.affine import Affine, Maps
from bnfold.rewriting.chain_values import constant_operand
from bnfold.rewriting.chains import Chain
from bnfold.rewriting.plan import Arithmetic, Plan
from bnfold.rewriting.reasons import Code, Refusal
from bnfold.rewriting.view import View, not_constant
from bnfold.rules.joins import ShiftTaker
from bnfold.rules.pass_through import CARRIERS, carry_backward, carry_forward, impassable
from bnfold.rules.targets import OUTPUT_SIDE, constant_input

_AS_COMPENSATION: dict[Code, Code] = {"no-layer": "shared", "nonlinear": "shared", "cancellation": "ill-conditioned"}


class BackwardWalk:
    """One attempt at one source. With `compensate`, the other readers of a changed tensor take the inverse map."""

    def __init__(
        self, view: View, source: Chain, failures: FailureCache, shift_taker: ShiftTaker, compensate: bool
    ) -> None:
        self._view, self._source, self._graph = view, source, source.graph
        self._failures, self._shift_taker, self._compensate = failures, shift_taker, compensate
        self._plan = Plan(view)
        self._compensation = ForwardWalk(self._plan, source.graph, failures)
        self._arithmetic: list[Arithmetic] = []
        # The map wanted on each tensor, the readers that asked for it, and the tensor that it came from.
        self._wanted: dict[str, Affine] = {}
        self._asked: set[Use] = {(source.nodes[0], source.position)}
        self._came_from: dict[str, str] = {}
        self._waiting: list[tuple[tuple[float, ...], str]] = []
        self._carriers = set(source.nodes)
        # The tensors whose other readers take the inverse.
        self.inverted: list[str] = []
        # Whether another ShiftTaker would have walked otherwise.
        self.split_a_shift = False

    def run(self, affine: Affine) -> Plan:
        """Raises a Refusal if there is no plan."""
        self._want(self._source.data, affine)
        while self._waiting:
            _, name = heappop(self._waiting)
            try:
                self._pull_back(name)
            except Refusal as refusal:
                if self._compensate and refusal.is_dead_end and self._wanted[name].shift.all():
                    self._failures.add_dead_end("backward", self._graph, name, self._came_from, refusal)
                raise
        try:
            for name in self.inverted:
                numerics.check_invertible(self._wanted[name], self._view.shapes.elem_type(self._graph, name))
            compensating = self._compensation.run(off_limits=self._carriers)
        except Refusal as refusal:
            raise _cannot_compensate(refusal) from None
        # A layer edited on both sides must first take the map that lies nearer the data.
        for arithmetic in (*compensating, *self._arithmetic):
            arithmetic(self._plan)
        return self._plan

    def _want(self, name: str, affine: Affine) -> None:
        if name in self._wanted:
            if not self._wanted[name].same_as(affine):
                raise Refusal("shared", f"`{name}` reaches it by two paths that need different values")
            return
        self._wanted[name] = affine
        producer = self._graph.producers.get(name)
        # Latest producer first, so that every demand on a node's results is in by its turn.
        heappush(self._waiting, ((*(-step for step in producer.position), inf) if producer else (-inf,), name))

    def _pull_back(self, name: str) -> None:
        view, affine, node = self._view, self._wanted[name], self._producer(name)
        arithmetic = OUTPUT_SIDE[node.op](view, node, affine) if node.op in OUTPUT_SIDE else None
        # A node with several results is crossed once, for all of them.
        crosses = not arithmetic and node not in self._carriers
        wanted = [self._wanted.get(each) for each in node.outputs]
        demands = carry_backward(view, node, wanted, self._shift_taker) if crosses else []
        self._serve_other_readers(name, affine)
        self._plan.changed[self._graph, name] = None
        if arithmetic:
            self._absorb(node, arithmetic)
        elif crosses:
            self._cross(node, name, demands)

    def _cross(self, node: Node, name: str, demands: Maps) -> None:
        view, affine = self._view, self._wanted[name]
        self._carriers.add(node)
        # Past these, what happens depends on more than this one map: on the taker, or on the other results.
        has_choice = node.op in SUMS and constant_operand(view, node) is None
        decides_alone = not has_choice and len(node.outputs) == 1
        self.split_a_shift |= has_choice and affine.shifts
        for position, part in enumerate(demands):
            if part is None or (part.is_identity and not affine.is_identity):
                continue
            if view.is_constant(node, position):
                self._absorb(node, constant_input(view, node, position, part))
                continue
            earlier = node.input(position)
            known = self._failures.lookup(("backward", self._graph, earlier))
            if known and part.shift.all():
                raise known.copy(may_be_dead_end=decides_alone)
            self._asked.add((node, position))
            self._want(earlier, part)
            if decides_alone:
                self._came_from[earlier] = name

    def _producer(self, name: str) -> Node:
        """The node that makes a tensor, if a map can go into or through it."""
        view, graph = self._view, self._graph
        node = graph.producers.get(name)
        found = view.constants.get(graph, name) if node is None or node.op in CARRIERS else None
        if isinstance(found, Variable) and found.cause in ("overridable", "too-large"):
            raise not_constant(view, found, self._source.head)
        if node is None:
            if graph.scope(name) is not graph:
                raise Refusal("subgraph", f"`{name}` is computed outside the subgraph", name)
            raise Refusal(
                "no-layer", f"`{name}` is {'an input' if name in graph.inputs else 'stored'}, not a result", name
            )
        if node.op in QUANTIZERS:
            raise Refusal("quantized", f"{node} gives a quantized activation; {view.quantization_cure}", node)
        absorbs = node.op in OUTPUT_SIDE and name == node.output
        if not absorbs and (node.op not in CARRIERS or (self._source.is_plain and not _carries_plain(view, node))):
            raise impassable(node)
        view.require_editable(node)
        return node

    def _serve_other_readers(self, name: str, affine: Affine) -> None:
        others = [use for use in self._view.value_uses(self._graph, name) if use not in self._asked]
        others = [use for use in others if not self._picks_other_channels(use, affine)]
        if not others:
            return
        if not self._compensate:
            raise Refusal("shared", f"{others[0][0]} also reads `{name}`", others[0][0])
        self.inverted.append(name)
        try:
            # Most compensations end at their first step, and the walk upstream may be long.
            self._compensation.try_first_step(name, affine.inverse(), others)
            self._compensation.hand_on(affine.inverse(), others)
        except Refusal as refusal:
            # A sum that blocks this fold may lie on the path of another, so that is no dead end.
            raise _cannot_compensate(refusal, all(node.op not in SUMS for node, _ in others)) from None

    def _picks_other_channels(self, use: Use, affine: Affine) -> bool:
        node, position = use
        if node.op not in CARRIERS or not CARRIERS[node.op].selects or affine.is_identity:
            return False
        try:
            return not any(
                carry_forward(self._view, node, [affine if at == position else None for at in range(len(node.inputs))])
            )
        except Refusal:
            return False

    def _absorb(self, node: Node, arithmetic: Arithmetic) -> None:
        self._arithmetic.append(arithmetic)
        self._plan.layers.append(node)


def _carries_plain(view: View, node: Node) -> bool:
    """Of the sums with a constant, only a layer's bias lies on the direct road to that layer."""
    position = constant_operand(view, node) if node.op in SUMS else None
    if position is None:
        return CARRIERS[node.op].carries_plain
    producer = node.graph.producers.get(node.inputs[1 - position])
    return producer is not None and producer.op in OUTPUT_SIDE


def _cannot_compensate(refusal: Refusal, may_be_dead_end: bool = True) -> Refusal:
    reason = f"the raw values have another reader, and {refusal.reason}"
    code = _AS_COMPENSATION.get(refusal.code, refusal.code)
    return Refusal(code, reason, *refusal.blockers, is_dead_end=refusal.is_dead_end and may_be_dead_end)
