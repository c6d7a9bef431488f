"""Which tensor of one model is which tensor of another.

A pair is only a claim. Verification checks each one, so a wrong pair can't make different models pass.
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bnfold.graph.proto import GraphProto, ModelProto, all_nodes, nested_nodes, subgraphs
from bnfold.paths import before_equalizing


class Layout(NamedTuple):
    """Where the channels of a tensor and of its partner lie, and the partner's channel for each of the tensor's."""

    rank: int
    axis: int
    other_axis: int
    order: tuple[int, ...] | None


@dataclass(frozen=True)
class Pairing:
    # For each paired tensor of the original, its name in the other model.
    names: Mapping[str, str]
    # The original's names of those whose partner has each channel multiplied by a positive factor.
    rescaled: frozenset[str] = frozenset()
    # By the original's names, for those whose partner has its values in other places.
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    # The other model's names of the tensors that lead to one whose values agreed. None if no values were compared.
    cleared: frozenset[str] | None = None

    def without(self, names: Set[str]) -> "Pairing":
        kept = {old: new for old, new in self.names.items() if old not in names}
        return replace(self, names=kept, rescaled=self.rescaled - names)


def pair_equal_names(original: GraphProto, other: GraphProto) -> Pairing:
    return Pairing({name: name for name in _produced(original) & _produced(other)})


def pair_by_name(original: ModelProto, other: ModelProto) -> Pairing:
    """Equal names, and names that differ only in the suffix that equalization adds."""
    equal = pair_equal_names(original.graph, other.graph).names
    by_stem: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, model in enumerate((original, other)):
        for name in _produced(model.graph) - equal.keys():
            by_stem[before_equalizing(name)][side].append(name)
    rescaled = {old[0]: new[0] for old, new in by_stem.values() if len(old) == len(new) == 1}
    if rescaled:
        fixed = names_seen_from_elsewhere(original) | names_seen_from_elsewhere(other)
        taken = {name for node in all_nodes(other) for name in node.input}
        taken.update(tensor.name for tensor in other.graph.initializer)
        rescaled = {old: new for old, new in rescaled.items() if old not in taken and fixed.isdisjoint((old, new))}
    return Pairing({**equal, **rescaled}, frozenset(rescaled))


def _produced(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.output}


def names_seen_from_elsewhere(model: ModelProto) -> set[str]:
    graph = model.graph
    inner = [subgraph for node in graph.node for subgraph in subgraphs(node)]
    names = {
        value.name
        for value in (*graph.input, *graph.output, *(value for subgraph in inner for value in subgraph.output))
    }
    return names | {
        name for subgraph in inner for node in nested_nodes(subgraph) for name in (*node.input, *node.output)
    }
