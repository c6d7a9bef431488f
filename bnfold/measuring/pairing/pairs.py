"""Which tensor of one model is which tensor of another.

A pair is only a claim. Verification checks each one, so a wrong pair can't make different models pass.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bnfold.graph.dtypes import Array
from bnfold.graph.model import Model
from bnfold.graph.proto import (
    GraphProto,
    ModelProto,
    TensorProto,
    all_nodes,
    nested_nodes,
    set_attribute,
    set_tensors,
    subgraphs,
)
from bnfold.paths import before_equalizing

AS_COMPUTED = " (as computed)"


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


def with_original_names(other: Model, pairing: Pairing) -> tuple[Model, dict[str, str]]:
    """Also returns what the file calls each tensor that has another name now."""
    names = {new: old for old, new in pairing.names.items() if old != new or old in pairing.layouts}
    if not names:
        return other, {}
    renamed = copy.copy(other)
    renamed.proto = ModelProto()
    renamed.proto.CopyFrom(other.proto)
    graph, taken, partners = renamed.proto.graph, set(names.values()), set(pairing.names.values())
    # A tensor without a partner may have a name that another is about to get.
    own = (*(name for node in graph.node for name in node.output), *(tensor.name for tensor in graph.initializer))
    names |= {name: f"{name} (second model)" for name in own if name in taken and name not in partners}
    made = names | {new: f"{old}{AS_COMPUTED}" for new, old in names.items() if old in pairing.layouts}
    read = names | {new: f"{old} (as read)" for new, old in names.items() if old in pairing.layouts}
    for node in graph.node:
        if not names.keys().isdisjoint((*node.input, *node.output)):
            set_tensors(
                node, [read.get(name, name) for name in node.input], [made.get(name, name) for name in node.output]
            )
    for values in (graph.value_info, graph.initializer, graph.input):
        for value in values:
            if value.name in names:
                value.name = made[value.name]
    for new, old in names.items():
        if old in pairing.layouts:
            _add_conversions(renamed.proto, pairing.layouts[old], made[new], old, read[new])
    return renamed, {own: written for side in (names, made, read) for written, own in side.items()}


def _add_conversions(model: ModelProto, layout: Layout, made: str, paired: str, read: str) -> None:
    """To the original's layout and back. The two undo each other exactly, whatever the layout says."""
    axes = [axis for axis in range(layout.rank) if axis != layout.other_axis]
    axes.insert(layout.axis, layout.other_axis)
    there: list[tuple[str, Array]] = [("Transpose", np.array(axes))] if layout.axis != layout.other_axis else []
    if layout.order:
        there.append(("Gather", np.array(layout.order, np.int64)))
    back = [(op_type, np.argsort(indices)) for op_type, indices in reversed(there)]
    for source, result, steps in ((made, paired, there), (paired, read, back)):
        for number, (op_type, indices) in enumerate(steps, 1):
            node = model.graph.node.add(op_type=op_type, input=[source])
            source = result if number == len(steps) else f"{result} (halfway)"
            node.output.append(source)
            if op_type == "Transpose":
                set_attribute(node, "perm", indices.tolist())
                continue
            set_attribute(node, "axis", layout.axis)
            node.input.append(f"{source} (order)")
            order = model.graph.initializer.add(name=node.input[1], data_type=TensorProto.INT64, dims=indices.shape)
            order.raw_data = indices.astype("<i8").tobytes()
