"""Finds the tensors that a node reads, and sorts nodes topologically."""

from collections.abc import Sequence
from heapq import heappop, heappush

from bnfold.errors import InputError
from bnfold.graph.proto import STANDARD_DOMAINS, GraphProto, NodeProto, label, subgraphs, text

# The deepest nesting allowed, counting subgraphs and function calls together. protobuf stops at 33 subgraphs.
MAX_NESTING = 30


def given_names(graph: GraphProto) -> set[str]:
    """The names of a graph's inputs and initializers."""
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(sparse.values.name for sparse in graph.sparse_initializer),
    }


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs capture from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local_names = given_names(graph).union(*(inner.output for inner in graph.node))
        used = [name for inner in graph.node for name in reads(inner)] + [value.name for value in graph.output]
        names += [name for name in dict.fromkeys(used) if name not in local_names]
    return names


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Sort nodes topologically, keeping their order where possible. Raises InputError for a cycle."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        if not node.output and node.domain in STANDARD_DOMAINS:
            raise InputError(f"the node `{label(node)}` has no output; the model is damaged, so export it again")
        for name in node.output:
            if name and producers.setdefault(name, position) != position:
                raise InputError(
                    f"two nodes produce the tensor `{text(name)}`; the model is damaged, so export it again"
                )
    needs = [[producers[name] for name in reads(node) if name in producers] for node in nodes]
    if all(need < position for position, needed in enumerate(needs) for need in needed):
        return nodes

    waiting = [len(needed) for needed in needs]
    consumers: list[list[int]] = [[] for _ in nodes]
    for position, needed in enumerate(needs):
        for need in needed:
            consumers[need].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        position = heappop(ready)
        ordered.append(nodes[position])
        for consumer in consumers[position]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heappush(ready, consumer)
    if len(ordered) < len(nodes):
        on_cycle = nodes[_position_on_cycle(needs, waiting)]
        raise InputError(f"the graph has a cycle through the node `{label(on_cycle)}`; export the model again")
    return ordered


def _position_on_cycle(needs: list[list[int]], waiting: list[int]) -> int:
    """Find a node on a cycle, by following the dependencies of an unsorted node until one repeats."""
    position = next(position for position, count in enumerate(waiting) if count)
    seen = set()
    while position not in seen:
        seen.add(position)
        position = next(need for need in needs[position] if waiting[need])
    return position
