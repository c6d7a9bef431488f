"""The three ways to fold a source: backward, forward, and backward with compensation."""

from typing import get_args

from bnfold.fold import gates
from bnfold.fold.absorbers import CONVOLUTIONS, OUTPUT_SIDE
from bnfold.fold.backward import BackwardWalk
from bnfold.fold.carriers import CARRIERS
from bnfold.fold.forward import plan_forward
from bnfold.fold.joins import ShiftTaker
from bnfold.fold.plan import Fold, Plan, Rewrite
from bnfold.fold.quantized import CURE, QUANTIZERS
from bnfold.fold.reach import DeadEnds
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import ARITHMETIC, FIRST_OPSET, SOURCES, Source, constant_operand
from bnfold.fold.view import View
from bnfold.model.graph import Node

# Obstacles that say little: of two refusals, the other one gives the code.
_COMMONPLACE = ("no-layer", "nonlinear", "graph-output")


def plan_backward(view: View, node: Node, dead_ends: DeadEnds) -> Rewrite | None:
    if node.op in ARITHMETIC and not _is_worth_a_walk(view, node):
        return None
    return _backward(view, _source(view, node), dead_ends, compensate=False)


def plan_forward_or_compensated(view: View, node: Node, dead_ends: DeadEnds) -> Rewrite:
    source = _source(view, node)
    try:
        return _forward(view, source, dead_ends)
    except Refusal as after:
        try:
            return _backward(view, source, dead_ends, compensate=True)
        except Refusal as before:
            telling = min(before, after, key=lambda refusal: (not refusal.flag, refusal.code in _COMMONPLACE))
            raise Refusal(telling.code, f"before it, {before.reason}; after it, {after.reason}") from None


def _source(view: View, node: Node) -> Source:
    source = SOURCES[node.op](view, node)
    producer = source.graph.producers.get(source.data)
    if producer and producer.op in QUANTIZERS:
        raise Refusal("quantized", f"it reads a quantized activation, from {producer}; {CURE}")
    if view.is_constant(source.nodes[0], source.position):
        raise Refusal("no-layer", f"its input, `{source.data}`, is a constant")
    return source


def _is_worth_a_walk(view: View, node: Node) -> bool:
    """Quickly tells the arithmetic that may fold from that of the patterns that runtimes fuse."""
    position = constant_operand(view, node) if view.index.opset >= FIRST_OPSET else None
    producer = None if position is None else node.graph.producers.get(node.inputs[1 - position])
    if position is None or producer is None or producer.op in ("Mul", "Div"):
        return False
    if view.constant(node, position).size == 1:
        return producer.op in CONVOLUTIONS
    is_bias = node.op == "Add" and producer.op == "MatMul"
    return not is_bias and (producer.op in OUTPUT_SIDE or producer.op in CARRIERS)


def _backward(view: View, source: Source, dead_ends: DeadEnds, compensate: bool) -> Rewrite:
    walk, plan = _first_walk_that_ends(view, source, dead_ends, compensate)
    graph, data, result = source.graph, source.data, source.result
    del plan.changed[graph, data]  # it takes over the result's name

    def rewire() -> list[Fold]:
        for node in source.nodes:
            graph.remove(node)
        graph.rename(data, result)
        return [
            Fold(source.nodes, "compensated" if walk.inverted else "backward", plan.layers, graph.producers[result])
        ]

    return Rewrite(plan, rewire, source.nodes)


def _first_walk_that_ends(
    view: View, source: Source, dead_ends: DeadEnds, compensate: bool
) -> tuple[BackwardWalk, Plan]:
    refusals = []
    for shift_taker in get_args(ShiftTaker):
        walk = BackwardWalk(view, source, dead_ends, shift_taker, compensate)
        try:
            return walk, _if_cheaper(source, walk.run())
        except Refusal as refusal:
            refusals.append(refusal.copy())
            if not walk.split_a_shift:
                break
    raise refusals[0]


def _forward(view: View, source: Source, dead_ends: DeadEnds) -> Rewrite:
    graph = source.graph
    plan = plan_forward(view, graph, source.result, source.affine, dead_ends)
    gates.check_cancellation(source.affine, view.shapes.elem_type(graph, source.data))

    def rewire() -> list[Fold]:
        for node in source.nodes:
            graph.remove(node)
        graph.redirect(source.result, source.data)
        return [Fold(source.nodes, "forward", plan.layers)]

    return Rewrite(_if_cheaper(source, plan), rewire, source.nodes)


def _if_cheaper(source: Source, plan: Plan) -> Plan:
    # Trading a normalization for a bias is a gain; trading one Add for another is not.
    if plan.added_nodes > len(source.nodes) - source.is_plain:
        raise Refusal(
            "cost",
            f"folding would add {plan.added_nodes} nodes, for biases or quantizers, and remove {len(source.nodes)}",
        )
    return plan
