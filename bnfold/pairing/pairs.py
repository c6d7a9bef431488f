"""Which tensor of one model is which tensor of another.

A pair is only a claim. Verification checks each one, so a wrong pair can't make different models pass.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass

from bnfold.model.proto import GraphProto, ModelProto, all_nodes, nested_nodes, set_tensors, subgraphs
from bnfold.model.stored import Model
from bnfold.paths import before_equalizing


@dataclass(frozen=True)
class Pairing:
    # For each paired tensor of the original, its name in the other model.
    names: Mapping[str, str]
    # The original's names of those whose partner has each channel multiplied by a positive factor.
    rescaled: frozenset[str] = frozenset()

    def without(self, names: Set[str]) -> "Pairing":
        return Pairing({old: new for old, new in self.names.items() if old not in names}, self.rescaled - names)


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
        fixed = _names_seen_from_elsewhere(original) | _names_seen_from_elsewhere(other)
        taken = {name for node in all_nodes(other) for name in node.input} | {t.name for t in other.graph.initializer}
        rescaled = {old: new for old, new in rescaled.items() if old not in taken and fixed.isdisjoint((old, new))}
    return Pairing({**equal, **rescaled}, frozenset(rescaled))


def with_original_names(other: Model, pairing: Pairing) -> Model:
    """The other model, with each paired tensor named as in the original."""
    names = {new: old for old, new in pairing.names.items() if old != new}
    if not names:
        return other
    renamed = copy.copy(other)
    renamed.proto = ModelProto()
    renamed.proto.CopyFrom(other.proto)
    for node in renamed.proto.graph.node:
        if not names.keys().isdisjoint((*node.input, *node.output)):
            set_tensors(node, *([names.get(name, name) for name in side] for side in (node.input, node.output)))
    for value in renamed.proto.graph.value_info:
        if value.name in names:
            value.name = names[value.name]
    return renamed


def _produced(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.output}


def _names_seen_from_elsewhere(model: ModelProto) -> set[str]:
    graph = model.graph
    inner = [each for node in graph.node for each in subgraphs(node)]
    names = {value.name for value in (*graph.input, *graph.output, *(value for each in inner for value in each.output))}
    return names | {name for each in inner for node in nested_nodes(each) for name in (*node.input, *node.output)}
