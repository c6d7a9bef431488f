"""Folds an affine transform backward: follows a tensor's producers until layers have absorbed it on every path."""

from heapq import heappop, heappush
from math import inf

from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.passes.forward import ForwardWalk
from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine, Transforms
from bnfold.fusion.rewriting.chain_values import constant_operand
from bnfold.fusion.rewriting.chains import Chain
from bnfold.fusion.rewriting.plan import FoldPlan, WeightUpdate
from bnfold.fusion.rewriting.reasons import CannotFold, Code
from bnfold.fusion.rewriting.view import View, not_constant
from bnfold.fusion.rules.joins import ShiftOperand
from bnfold.fusion.rules.pass_through import PASS_THROUGH, blocked_by, pass_backward, pass_forward
from bnfold.fusion.rules.targets import OUTPUT_SIDE, constant_input
from bnfold.graph.analysis.constants import Variable
from bnfold.graph.analysis.operators import QUANTIZERS, SUMS
from bnfold.graph.index import Node, Use

# The code to report, in place of each of these, when it is the compensation that fails.
_AS_COMPENSATION: dict[Code, Code] = {"no-layer": "shared", "nonlinear": "shared", "cancellation": "ill-conditioned"}


class BackwardWalk:
    """One attempt to fold a chain (the nodes of one affine transform) into the layers upstream of it.

    That changes the tensors in between. If one has other consumers, the attempt fails, unless `compensate` is set: the
    inverse transform is then folded forward into those consumers.
    """

    def __init__(
        self, view: View, source: Chain, failures: FailureCache, shift_operand: ShiftOperand, compensate: bool
    ) -> None:
        self._view, self._source, self._graph = view, source, source.graph
        self._failures, self._shift_operand, self._compensate = failures, shift_operand, compensate
        self._plan = FoldPlan(view)
        self._compensation = ForwardWalk(self._plan, source.graph, failures)
        self._updates: list[WeightUpdate] = []
        # For each tensor reached: the transform to apply to it, the consumers that expect the transformed values, and
        # the tensor that it was reached from.
        self._wanted: dict[str, Affine] = {}
        self._asked: set[Use] = {(source.nodes[0], source.position)}
        self._came_from: dict[str, str] = {}
        self._waiting: list[tuple[tuple[float, ...], str]] = []
        self._crossed = set(source.nodes)
        # The tensors whose other consumers must absorb the inverse transform.
        self.inverted: list[str] = []
        # Whether giving the shift to another operand of a sum could succeed.
        self.split_a_shift = False

    def run(self, affine: Affine) -> FoldPlan:
        """Plan the fold of `affine`, or raise CannotFold."""
        self._want(self._source.data, affine)
        while self._waiting:
            _, name = heappop(self._waiting)
            try:
                self._pull_back(name)
            except CannotFold as obstacle:
                if self._compensate and obstacle.is_dead_end and self._wanted[name].shift.all():
                    self._failures.add_dead_end("backward", self._graph, name, self._came_from, obstacle)
                raise
        try:
            for name in self.inverted:
                numerics.check_invertible(self._wanted[name], self._view.shapes.elem_type(self._graph, name))
            compensating = self._compensation.run(off_limits=self._crossed)
        except CannotFold as obstacle:
            raise _cannot_compensate(obstacle) from None
        # A layer that is edited on both sides must get the transform on its input first.
        for update in (*compensating, *self._updates):
            update(self._plan)
        return self._plan

    def _want(self, name: str, affine: Affine) -> None:
        """Queue a tensor that must have `affine` applied to it."""
        if name in self._wanted:
            if not self._wanted[name].same_as(affine):
                raise CannotFold("shared", f"two paths lead from `{name}` to it, and they need different transforms")
            return
        self._wanted[name] = affine
        producer = self._graph.producers.get(name)
        # Latest producer first, so that the transforms on all of a node's outputs are known by then.
        heappush(self._waiting, ((*(-step for step in producer.position), inf) if producer else (-inf,), name))

    def _pull_back(self, name: str) -> None:
        """Fold a tensor's transform into its producer, or move it to the producer's inputs."""
        view = self._view
        affine = self._wanted[name]
        node = self._producer(name)
        update = OUTPUT_SIDE[node.op](view, node, affine) if node.op in OUTPUT_SIDE else None
        # A node with several results is crossed once, for all of them.
        crosses = not update and node not in self._crossed
        wanted = [self._wanted.get(output) for output in node.outputs]
        demands = pass_backward(view, node, wanted, self._shift_operand) if crosses else []
        self._compensate_other_consumers(name, affine)
        self._plan.changed[self._graph, name] = None
        if update:
            self._absorb(node, update)
        elif crosses:
            self._cross(node, name, demands)

    def _cross(self, node: Node, name: str, demands: Transforms) -> None:
        """Queue the transforms that a pass-through node needs on its inputs, or fold them into its constants."""
        view, affine = self._view, self._wanted[name]
        self._crossed.add(node)
        # A failure beyond a sum, or a node with several outputs, may not recur for another fold, so it is not cached.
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
        """A tensor's producer. Raises CannotFold unless that node can absorb a transform or pass it on."""
        view, graph = self._view, self._graph
        node = graph.producers.get(name)
        found = view.constants.get(graph, name) if node is None or node.op in PASS_THROUGH else None
        if isinstance(found, Variable) and found.cause in ("overridable", "too-large"):
            raise not_constant(view, found, self._source.head)
        if node is None:
            if graph.scope(name) is not graph:
                raise CannotFold("subgraph", f"`{name}` is computed outside the subgraph", name)
            raise CannotFold(
                "no-layer",
                f"`{name}` is {'a graph input' if name in graph.inputs else 'an initializer'}, so no layer produces it",
                name,
            )
        if node.op in QUANTIZERS:
            raise CannotFold("quantized", f"{node} gives a quantized activation; {view.quantization_hint}", node)
        absorbs = node.op in OUTPUT_SIDE and name == node.output
        if not absorbs and (
            node.op not in PASS_THROUGH or (self._source.is_lone_arithmetic and not _passes_arithmetic(view, node))
        ):
            raise blocked_by(node)
        view.require_editable(node)
        return node

    def _compensate_other_consumers(self, name: str, affine: Affine) -> None:
        """Give the inverse transform to the consumers of a changed tensor that still need its old values."""
        others = [use for use in self._view.value_uses(self._graph, name) if use not in self._asked]
        others = [use for use in others if not self._picks_other_channels(use, affine)]
        if not others:
            return
        if not self._compensate:
            raise CannotFold("shared", f"{others[0][0]} also reads `{name}`", others[0][0])
        self.inverted.append(name)
        try:
            # Fail early: most compensations fail at their first step, and the walk upstream may be long.
            self._compensation.try_first_step(name, affine.inverse(), others)
            self._compensation.push(affine.inverse(), others)
        except CannotFold as obstacle:
            # A sum that blocks this fold may lie on another fold's path, so don't cache that failure.
            raise _cannot_compensate(obstacle, all(node.op not in SUMS for node, _ in others)) from None

    def _picks_other_channels(self, use: Use, affine: Affine) -> bool:
        """Whether a consumer, such as a Slice, reads only channels that the transform leaves unchanged."""
        node, position = use
        if node.op not in PASS_THROUGH or not PASS_THROUGH[node.op].selects or affine.is_identity:
            return False
        try:
            return not any(
                pass_forward(self._view, node, [affine if at == position else None for at in range(len(node.inputs))])
            )
        except CannotFold:
            return False

    def _absorb(self, node: Node, update: WeightUpdate) -> None:
        self._updates.append(update)
        self._plan.layers.append(node)


def _passes_arithmetic(view: View, node: Node) -> bool:
    """Whether a Mul or Add that is not part of a normalization may be folded backward through `node`.

    If `node` adds a constant, this is allowed only when that constant is the bias of the layer before it.
    """
    position = constant_operand(view, node) if node.op in SUMS else None
    if position is None:
        return PASS_THROUGH[node.op].passes_arithmetic
    producer = node.graph.producers.get(node.inputs[1 - position])
    return producer is not None and producer.op in OUTPUT_SIDE


def _cannot_compensate(obstacle: CannotFold, may_be_dead_end: bool = True) -> CannotFold:
    reason = f"the tensor before normalization has another consumer, and {obstacle.reason}"
    code = _AS_COMPENSATION.get(obstacle.code, obstacle.code)
    return CannotFold(code, reason, *obstacle.blockers, is_dead_end=obstacle.is_dead_end and may_be_dead_end)
