"""Takes a map out of a tensor, and follows its readers until layers have absorbed it on every path."""

from collections.abc import Container, Iterable
from heapq import heappop, heappush

from bnfold.analysis.operators import ARITHMETIC, QUANTIZERS
from bnfold.folding.failures import FailureCache
from bnfold.model.graph import Graph, Node, Use
from bnfold.rewriting.affine import Affine, Maps
from bnfold.rewriting.plan import Arithmetic, Plan
from bnfold.rewriting.reasons import Refusal
from bnfold.rewriting.view import View
from bnfold.rules.pass_through import CARRIERS, carry_forward, impassable
from bnfold.rules.targets import INPUT_SIDE, scale_and_shift_at


def plan_forward(
    view: View, graph: Graph, name: str, affine: Affine, failures: FailureCache, layers: Container[str] = INPUT_SIDE
) -> Plan:
    """The plan for `name` to lack `affine`, which only `layers` may absorb. Raises a Refusal if there is none."""
    plan = Plan(view)
    walk = ForwardWalk(plan, graph, failures, layers)
    walk.hand_on(affine, view.value_uses(graph, name))
    for arithmetic in walk.run():
        arithmetic(plan)
    if not plan.layers:
        raise Refusal("no-layer", "nothing reads its values")
    return plan


class ForwardWalk:
    def __init__(self, plan: Plan, graph: Graph, failures: FailureCache, layers: Container[str] = INPUT_SIDE) -> None:
        self._plan, self._view, self._graph = plan, plan.view, graph
        self._failures, self._layers = failures, layers
        # For each node that the map has reached, what its inputs lack.
        self._lacking: dict[Node, Maps] = {}
        self._waiting: list[Node] = []
        self._reached_from: dict[str, str] = {}

    def hand_on(self, affine: Affine, uses: Iterable[Use]) -> None:
        for node, position in uses:
            if node.op in QUANTIZERS:
                raise Refusal("quantized", f"{node} quantizes it; {self._view.quantization_cure}", node)
            if not self._absorbs(node):
                if node.op not in CARRIERS:
                    raise impassable(node)
                known = (
                    None if CARRIERS[node.op].selects else self._failures.lookup(("forward", self._graph, node.output))
                )
                if known and affine.shifts:
                    raise known.copy()
            if node not in self._lacking:
                self._lacking[node] = [None] * len(node.inputs)
                heappush(self._waiting, node)
            self._lacking[node][position] = affine

    def try_first_step(self, name: str, affine: Affine, uses: Iterable[Use]) -> None:
        """Refuse early, where one of the readers is sure to."""
        for node, _ in uses:
            if node.op in CARRIERS and node.op != "Concat" and not self._absorbs(node):
                carry_forward(self._view, node, [affine if each == name else None for each in node.inputs])

    def run(self, off_limits: Container[Node] = ()) -> list[Arithmetic]:
        """The arithmetic of the layers that absorb what was handed on."""
        found = []
        # Earliest node first, so that all that its inputs lack is known by its turn.
        while self._waiting:
            node = heappop(self._waiting)
            if self._absorbs(node):
                found += self._absorb(node)
            elif node in off_limits:
                raise Refusal("shared", f"{node} lies on the fold's own path", node)
            else:
                self._carry(node)
        return found

    def _absorbs(self, node: Node) -> bool:
        return node.op in self._layers and (node.op not in ARITHMETIC or bool(scale_and_shift_at(self._view, node)))

    def _absorb(self, node: Node) -> list[Arithmetic]:
        self._plan.layers.append(node)
        maps = [(position, affine) for position, affine in enumerate(self._lacking[node]) if affine]
        try:
            return [INPUT_SIDE[node.op](self._view, node, position, affine) for position, affine in maps]
        except Refusal as refusal:
            raise self._noted(node.inputs[maps[0][0]], refusal) from None

    def _carry(self, node: Node) -> None:
        lacking = self._lacking[node]
        reached = source = next(name for name, affine in zip(node.inputs, lacking, strict=True) if affine)
        try:
            for reached, affine in zip(node.outputs, carry_forward(self._view, node, lacking), strict=True):
                if affine and reached:
                    # Another map may have its shift in channels that go another way, and get through.
                    if not CARRIERS[node.op].selects:
                        self._reached_from[reached] = source
                    self._plan.changed[self._graph, reached] = None
                    self.hand_on(affine, self._view.value_uses(self._graph, reached))
        except Refusal as refusal:
            raise self._noted(reached, refusal) from None

    def _noted(self, name: str, refusal: Refusal) -> Refusal:
        if refusal.is_dead_end:
            self._failures.add_dead_end("forward", self._graph, name, self._reached_from, refusal)
        return refusal
