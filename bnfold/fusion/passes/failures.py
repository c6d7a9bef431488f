"""Remembers where folds have failed, so that they are not tried again.

The same folds apply without it. Only a node with several obstacles may then be reported with another of them.
"""

from collections.abc import Mapping
from typing import Literal

from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.graph.index import Graph, Node

Direction = Literal["backward", "forward"]
# A normalization that failed to fold, or a tensor beyond which no shift can go.
Place = Node | tuple[Direction, Graph, str]


class FailureCache:
    """Without it, each normalization of a dense block would walk the whole block.

    A fold can clear the way for another, so the driver starts a new cache in each round, until a round folds nothing.
    """

    def __init__(self, nodes: Mapping[Node, CannotFold] | None = None) -> None:
        self._nodes = dict(nodes or {})
        self._tensors: dict[Place, CannotFold] = {}

    def lookup(self, place: Place) -> CannotFold | None:
        return self._nodes.get(place) if isinstance(place, Node) else self._tensors.get(place)

    def forget_nodes(self) -> None:
        self._nodes.clear()

    def add_dead_end(
        self, direction: Direction, graph: Graph, name: str | None, path: Mapping[str, str], reason: CannotFold
    ) -> None:
        """`path` gives the tensor before each tensor, where that leads nowhere else. Those are dead ends too."""
        reason = reason.copy()
        while name is not None:
            self._tensors[direction, graph, name] = reason
            name = path.get(name)
