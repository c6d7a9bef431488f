"""Lists the nodes around a normalization that could not be folded, and marks those that block the fold."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

from bnfold.fusion.result import Neighbour
from bnfold.fusion.rewriting.view import View
from bnfold.graph.index import Node
from bnfold.graph.proto import text

_STEPS = 3


def neighbours(
    view: View, nodes: Sequence[Node], position: int, blockers: Collection[Node | str]
) -> tuple[Neighbour, ...]:
    """List the nodes that make up a normalization, a few nodes before and after, and any blockers further away.

    The first of `nodes` reads its data at input `position`.
    """
    graph = nodes[0].graph

    def producers(name: str) -> list[Node]:
        return [node] if (node := graph.scope(name).producers.get(name)) else []

    def consumers(name: str) -> list[Node]:
        return [node for node, _ in graph.uses(name)]

    def data_inputs(node: Node) -> list[str]:
        return [name for at, name in enumerate(node.inputs) if name and not view.is_constant(node, at)]

    def entry(place: Node | str, side: Literal["before", "after", "elsewhere"]) -> Neighbour:
        if isinstance(place, Node):
            return Neighbour(place.label, text(place.op), side, place in blockers)
        return Neighbour(text(place), "input" if side == "before" else "output", side, place in blockers)

    before = list(_path([nodes[0].input(position)], producers, data_inputs, blockers))[::-1]
    after = list(_path([nodes[-1].output], consumers, lambda node: node.outputs, blockers))
    far = [
        blocker
        for blocker in dict.fromkeys(blockers)
        if isinstance(blocker, Node) and blocker not in (*before, *nodes, *after)
    ]
    blocks_itself = not any(neighbour in blockers for neighbour in (*before, *after, *far))
    return (
        *(entry(producer, "before") for producer in before),
        *(Neighbour(node.label, text(node.op), "itself", blocks_itself) for node in nodes),
        *(entry(consumer, "after") for consumer in after),
        *(entry(blocker, "elsewhere") for blocker in far),
    )


def _path(
    names: list[str],
    nodes_at: Callable[[str], list[Node]],
    names_of: Callable[[Node], list[str]],
    blockers: Collection[Node | str],
) -> Iterator[Node | str]:
    """Follow one path for a few nodes, toward a blocker where there is a choice.

    If the path reaches a graph input or output first, the last item is that tensor's name.
    """
    for _ in range(_STEPS):
        choices = [node for name in names for node in nodes_at(name)]
        if not choices:
            yield from names[:1]
            return
        yield (node := max(choices, key=blockers.__contains__))
        if node in blockers:
            return
        names = names_of(node)
