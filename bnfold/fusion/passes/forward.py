"""Folds a transform forward: follows a tensor's consumers until layers have absorbed it on every path."""

from collections.abc import Container, Iterable
from heapq import heappop, heappush

from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.rewriting.affine import Affine, Transforms
from bnfold.fusion.rewriting.plan import FoldPlan, WeightUpdate
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.pass_through import PASS_THROUGH, blocked_by, pass_forward
from bnfold.fusion.rules.targets import INPUT_SIDE, scale_and_shift_at
from bnfold.graph.analysis.operators import ARITHMETIC, QUANTIZERS
from bnfold.graph.index import Graph, Node, Use


def plan_forward(
    view: View, graph: Graph, name: str, affine: Affine, failures: FailureCache, layers: Container[str] = INPUT_SIDE
) -> FoldPlan:
    """Plan to fold `affine`, on the tensor `name`, into the layers downstream, or raise CannotFold.

    `layers` names the operators that may absorb it.
    """
    plan = FoldPlan(view)
    walk = ForwardWalk(plan, graph, failures, layers)
    walk.push(affine, view.value_uses(graph, name))
    for update in walk.run():
        update(plan)
    if not plan.layers:
        raise CannotFold("no-layer", "nothing reads its values")
    return plan


class ForwardWalk:
    """Moves transforms downstream across pass-through operators, until layers absorb them."""

    def __init__(
        self, plan: FoldPlan, graph: Graph, failures: FailureCache, layers: Container[str] = INPUT_SIDE
    ) -> None:
        self._plan, self._view, self._graph = plan, plan.view, graph
        self._failures, self._layers = failures, layers
        # For each node reached, the transform that is still to be applied to each input.
        self._pending: dict[Node, Transforms] = {}
        self._waiting: list[Node] = []
        self._reached_from: dict[str, str] = {}

    def push(self, affine: Affine, uses: Iterable[Use]) -> None:
        """Queue consumers whose input must have `affine` applied to it."""
        for node, position in uses:
            if node.op in QUANTIZERS:
                raise CannotFold("quantized", f"{node} quantizes it; {self._view.quantization_hint}", node)
            if not self._absorbs(node):
                if node.op not in PASS_THROUGH:
                    raise blocked_by(node)
                if not PASS_THROUGH[node.op].selects:
                    known = self._failures.lookup(("forward", self._graph, node.output))
                    if known and affine.shifts:
                        raise known.copy()
            if node not in self._pending:
                self._pending[node] = [None] * len(node.inputs)
                heappush(self._waiting, node)
            self._pending[node][position] = affine

    def try_first_step(self, name: str, affine: Affine, uses: Iterable[Use]) -> None:
        """Raise CannotFold now if the transform can't even cross one of the tensor's direct consumers."""
        for node, _ in uses:
            if node.op in PASS_THROUGH and node.op != "Concat" and not self._absorbs(node):
                pass_forward(self._view, node, [affine if read == name else None for read in node.inputs])

    def run(self, off_limits: Container[Node] = ()) -> list[WeightUpdate]:
        """Follow the queued transforms, and return the weight updates of the layers that absorb them.

        Raises CannotFold if a transform would have to cross a node in `off_limits`.
        """
        found = []
        # Earliest node first, so that the transforms on all of its inputs are known by then.
        while self._waiting:
            node = heappop(self._waiting)
            if self._absorbs(node):
                found += self._absorb(node)
            elif node in off_limits:
                raise CannotFold("shared", f"{node} would be changed by both the fold and its compensation", node)
            else:
                self._pass_through(node)
        return found

    def _absorbs(self, node: Node) -> bool:
        return node.op in self._layers and (node.op not in ARITHMETIC or bool(scale_and_shift_at(self._view, node)))

    def _absorb(self, node: Node) -> list[WeightUpdate]:
        self._plan.layers.append(node)
        transforms = [(position, affine) for position, affine in enumerate(self._pending[node]) if affine]
        try:
            return [INPUT_SIDE[node.op](self._view, node, position, affine) for position, affine in transforms]
        except CannotFold as obstacle:
            raise self._noted(node.inputs[transforms[0][0]], obstacle) from None

    def _pass_through(self, node: Node) -> None:
        """Move a node's pending transforms to its outputs, and queue the consumers of those."""
        pending = self._pending[node]
        reached = source = next(name for name, affine in zip(node.inputs, pending, strict=True) if affine)
        try:
            for reached, affine in zip(node.outputs, pass_forward(self._view, node, pending), strict=True):
                if affine and reached:
                    # Don't cache this at a Split or Slice: another transform may shift only the other channels.
                    if not PASS_THROUGH[node.op].selects:
                        self._reached_from[reached] = source
                    self._plan.changed[self._graph, reached] = None
                    self.push(affine, self._view.value_uses(self._graph, reached))
        except CannotFold as obstacle:
            raise self._noted(reached, obstacle) from None

    def _noted(self, name: str, obstacle: CannotFold) -> CannotFold:
        """Return `obstacle`. If it would stop every shift at the tensor `name`, record that in the failure cache."""
        if obstacle.is_dead_end:
            self._failures.add_dead_end("forward", self._graph, name, self._reached_from, obstacle)
        return obstacle
