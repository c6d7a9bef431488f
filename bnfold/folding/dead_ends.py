"""What both walks need: who reads a tensor's values, and where a shift is known to get stuck."""

from collections.abc import Mapping

from bnfold.model.graph import Graph, Node, Use
from bnfold.rewriting.reasons import Refusal
from bnfold.rewriting.view import View

# Inputs that give only a shape or a type, and so don't mind what happens to the values.
_BLIND_INPUTS = {("Shape", 0), ("Size", 0), ("CastLike", 1), ("RandomNormalLike", 0), ("RandomUniformLike", 0)}


class StuckAt(dict[tuple[Graph, str], Refusal]):
    """The tensors beyond which a shift gets stuck, in one direction."""

    def remember(self, graph: Graph, name: str | None, previous: Mapping[str, str], refusal: Refusal) -> None:
        """For a tensor, and for those that lead to it and nowhere else."""
        bare = refusal.copy()
        while name is not None:
            self[graph, name] = bare
            name = previous.get(name)


class DeadEnds:
    """Without this memory, every normalization of a dense block would walk the whole block.

    A later fold can only make an entry too cautious, and the driver starts afresh until nothing folds.
    """

    def __init__(self) -> None:
        self.backward, self.forward = StuckAt(), StuckAt()


def value_uses(view: View, graph: Graph, name: str) -> list[Use]:
    """The readers that a change of the tensor's values concerns. Refuses if one is out of reach."""
    if name in graph.pinned:
        raise Refusal("graph-output", f"`{name}` is an output of the graph", name)
    uses = graph.uses(name)
    for node, _ in uses:
        if node.graph is not graph:
            raise Refusal("subgraph", f"{node}, in a subgraph, reads `{name}`", node)
        view.require_editable(node)
    return [(node, position) for node, position in uses if (node.op, position) not in _BLIND_INPUTS]


def impassable(node: Node) -> Refusal:
    return Refusal("no-layer", f"{node} can neither absorb a scale and shift nor let them pass", node)
