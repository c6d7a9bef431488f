"""Groups the changed tensors by the node that changes them. In a DenseNet, one Conv changes dozens."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bnfold.report.sentences import severity
from bnfold.verification.result import Comparison


class ChangedNode(NamedTuple):
    depth: int
    # The worst first.
    tensors: Sequence[Comparison]

    @property
    def worst(self) -> Comparison:
        return self.tensors[0]

    @property
    def failures(self) -> int:
        return sum(not tensor.passed for tensor in self.tensors)


def changed_nodes(changes: Sequence[Comparison]) -> list[ChangedNode]:
    """Those that differ, the earliest first since it may be the cause of the others. Then the nearest to the limit."""
    by_node: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
    for change in changes:
        by_node[change.layer, change.node].append(change)
    nodes = [
        ChangedNode(depth, sorted(tensors, key=severity, reverse=True))
        for depth, tensors in enumerate(by_node.values())
    ]
    agreeing = sorted(
        (node for node in nodes if not node.failures), key=lambda node: severity(node.worst), reverse=True
    )
    return [*(node for node in nodes if node.failures), *agreeing]
