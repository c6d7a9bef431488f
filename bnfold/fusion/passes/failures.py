"""Remembers where folds have failed, so that they are not tried again.

The cache only saves time: the same folds apply without it. It can only change which obstacle is reported for a node
that has several.
"""

from collections.abc import Mapping
from typing import Literal

from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.graph.index import Graph, Node

Direction = Literal["backward", "forward"]
# A normalization that failed to fold, or a tensor beyond which no shift can go.
Place = Node | tuple[Direction, Graph, str]


class FailureCache:
    """The nodes that failed to fold in this round, and the dead ends: tensors past which no shift can be moved.

    Without it, each normalization of a DenseNet block would search the whole block. One fold can clear the way for
    another, so the driver starts a new cache in each round.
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
        """Record that no shift can be moved past the tensor `name` in this direction.

        The same is recorded for the tensors from which the search had to go on to `name`. `path` gives those: it maps a
        tensor to the previous one in the search, wherever there was no other way to go.
        """
        reason = reason.copy()
        while name is not None:
            self._tensors[direction, graph, name] = reason
            name = path.get(name)
