"""The operators around a normalization that stays, with those that its reason names marked as the obstacle."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from bnfold.fold.view import View
from bnfold.model.graph import Node
from bnfold.model.proto import text
from bnfold.results import Neighbour

_STEPS = 3
# How a reason spells a node.
_NODE = re.compile(r"the ((?:\S+::)?[A-Z]\w*) `(.*?)`(?=[ ,;]|$)", re.DOTALL)


def neighbours(view: View, nodes: Sequence[Node], position: int, reason: str) -> tuple[Neighbour, ...]:
    """`nodes` spell the normalization, and the first of them reads the data at `position`."""
    graph = nodes[0].graph

    def maker(name: str) -> list[Node]:
        return [node] if (node := graph.scope(name).producers.get(name)) else []

    def data_of(node: Node) -> list[str]:
        return [name for at, name in enumerate(node.inputs) if name and not view.is_constant(node, at)]

    def readers(name: str) -> list[Node]:
        return [node for node, _ in graph.uses(name)]

    before = list(_walk([nodes[0].input(position)], maker, data_of, "before", reason))[::-1]
    after = list(_walk([nodes[-1].output], readers, lambda node: node.outputs, "after", reason))
    near = {(each.op_type, each.node) for each in (*before, *after)} | {(text(n.op), n.label) for n in nodes}
    far = [
        Neighbour(name, op, "elsewhere", True)
        for op, name in dict.fromkeys(_NODE.findall(reason))
        if (op, name) not in near
    ]
    # If the reason names nothing else, the obstacle is the normalization itself.
    is_own = not any(each.is_obstacle for each in (*before, *after, *far))
    own = [Neighbour(node.label, text(node.op), "itself", is_own) for node in nodes]
    return (*before, *own, *after, *far)


def _walk(
    names: list[str],
    nodes_at: Callable[[str], list[Node]],
    names_of: Callable[[Node], list[str]],
    side: Literal["before", "after"],
    reason: str,
) -> Iterator[Neighbour]:
    """A few steps along one path, toward the obstacle where there is a choice, and no further than that."""
    for _ in range(_STEPS):
        choices = [node for name in names for node in nodes_at(name)]
        if not choices:
            for name in map(text, names[:1]):
                yield Neighbour(name, "input" if side == "before" else "output", side, f"`{name}`" in reason)
            return
        node = max(choices, key=lambda each: str(each) in reason)
        yield Neighbour(node.label, text(node.op), side, str(node) in reason)
        if str(node) in reason:
            return
        names = names_of(node)
