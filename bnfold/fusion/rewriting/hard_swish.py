"""Recognizes a hard-swish: HardSwish(x), x * HardSigmoid(x), or x * Clip(x + 3) with a division by 6."""

from typing import NamedTuple

from bnfold.fusion.rewriting.chain_values import constant_operand
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import SCALING
from bnfold.graph.index import Node


class HardSwish(NamedTuple):
    """A hard-swish, `data * gate(data)`. It is matched by its operators alone, whatever their constants are."""

    data: str
    # The nodes that compute the gate from the data, in order. Empty for a HardSwish node.
    gate: list[Node]


def hard_swishes(view: View) -> dict[str, str]:
    """Maps the output of each hard-swish to its input."""
    nodes = (node for node in view.index.root.nodes if not node.removed and node not in view.excluded)
    return {node.output: found.data for node in nodes if (found := hard_swish_at(view, node))}


def hard_swish_at(view: View, node: Node) -> HardSwish | None:
    """The hard-swish whose last node is `node`, if there is one."""
    if node.op == "HardSwish":
        return HardSwish(node.input(0), [])
    if node.op != "Mul" or len(node.inputs) != 2:
        return None
    producers = node.graph.producers
    for data, factor in (node.inputs, node.inputs[::-1]):
        gate = [producers[factor]] if factor in producers else []
        # Look through a division by 6 at the end of the gate.
        if gate and gate[0].op in SCALING and (position := constant_operand(view, gate[0])) is not None:
            gate[:0] = filter(None, [producers.get(gate[0].input(1 - position))])
        if gate and gate[0].op == "Clip" and (shift := producers.get(gate[0].input(0))):
            if shift.op == "Add" and data in shift.inputs:
                return HardSwish(data, [shift, *gate])
        elif gate and gate[0].op == "HardSigmoid" and gate[0].input(0) == data:
            return HardSwish(data, gate)
    return None
