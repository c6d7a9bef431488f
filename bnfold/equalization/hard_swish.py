"""Recognises a hard-swish: HardSwish(x), x * HardSigmoid(x), or x * Clip(x + 3) with a division by 6 on either."""

from bnfold.analysis.operators import SCALING
from bnfold.model.graph import Node
from bnfold.rewriting.chain_values import constant_operand
from bnfold.rewriting.view import View


def hard_swishes(view: View) -> dict[str, str]:
    """Maps the output of each hard-swish to its input."""
    nodes = (node for node in view.index.root.nodes if not node.removed and node not in view.excluded)
    return {node.output: data for node in nodes if (data := _input_of(view, node))}


def _input_of(view: View, node: Node) -> str | None:
    if node.op == "HardSwish":
        return node.input(0)
    operands = [(node.input(0), node.input(1)), (node.input(1), node.input(0))] if node.op == "Mul" else []
    return next((data for data, gate in operands if _is_gate_of(view, gate, data)), None)


def _is_gate_of(view: View, gate: str, data: str) -> bool:
    producers = view.index.root.producers
    node = producers.get(gate)
    if node and node.op in SCALING and (position := constant_operand(view, node)) is not None:
        node = producers.get(node.input(1 - position))
    if node and node.op == "Clip":
        shift = producers.get(node.input(0))
        return shift is not None and shift.op == "Add" and data in shift.inputs
    return node is not None and node.op == "HardSigmoid" and node.input(0) == data
