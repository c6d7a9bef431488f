"""Records which tensor of one model is which tensor of another, and pairs tensors by name.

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

# The suffix for a partner in the layout that the second model computes, before it is converted to the original's.
AS_COMPUTED = " (as computed)"


class Layout(NamedTuple):
    """How a partner's values are arranged differently: with the channels on another axis, or in another order.

    `axis` is the channel axis in the original, and `other_axis` in the second model. `order` gives the partner's
    channel for each of the original's, or is None if they are in the same order.
    """

    rank: int
    axis: int
    other_axis: int
    order: tuple[int, ...] | None


@dataclass(frozen=True)
class Pairing:
    """The pairs of tensors between two models."""

    # For each paired tensor of the original, its name in the second model.
    names: Mapping[str, str]
    # The original's tensors whose partner has each channel multiplied by a positive factor.
    rescaled: frozenset[str] = frozenset()
    # For each tensor of the original whose partner is transposed or has reordered channels, that layout.
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    # The second model's tensors that agreed with the original, or lie upstream of one that did. None if no values were
    # compared.
    cleared: frozenset[str] | None = None

    def without(self, names: Set[str]) -> "Pairing":
        kept = {old: new for old, new in self.names.items() if old not in names}
        return replace(self, names=kept, rescaled=self.rescaled - names)


def pair_equal_names(original: GraphProto, other: GraphProto) -> Pairing:
    """Pair the node outputs that have the same name in both graphs."""
    return Pairing({name: name for name in _produced(original) & _produced(other)})


def pair_by_name(original: ModelProto, other: ModelProto) -> Pairing:
    """Pair the tensors whose names are equal, or differ only in the suffix that equalization adds."""
    equal = pair_equal_names(original.graph, other.graph).names
    by_stem: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, model in enumerate((original, other)):
        for name in _produced(model.graph) - equal.keys():
            by_stem[before_equalizing(name)][side].append(name)
    rescaled = {old[0]: new[0] for old, new in by_stem.values() if len(old) == len(new) == 1}
    if rescaled:
        unrenamable = names_seen_from_elsewhere(original) | names_seen_from_elsewhere(other)
        taken = {name for node in all_nodes(other) for name in node.input}
        taken.update(tensor.name for tensor in other.graph.initializer)
        rescaled = {
            old: new for old, new in rescaled.items() if old not in taken and unrenamable.isdisjoint((old, new))
        }
    return Pairing({**equal, **rescaled}, frozenset(rescaled))


def _produced(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.output}


def names_seen_from_elsewhere(model: ModelProto) -> set[str]:
    """The names that can't be changed in the main graph alone: its inputs and outputs, and those used in subgraphs."""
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
    """Copy the second model, and give each paired tensor the original's name and layout.

    Returns the copy, and for each renamed tensor in it, the name that it has in the file.
    """
    names = {new: old for old, new in pairing.names.items() if old != new or old in pairing.layouts}
    if not names:
        return other, {}
    renamed = copy.copy(other)
    renamed.proto = ModelProto()
    renamed.proto.CopyFrom(other.proto)
    graph = renamed.proto.graph

    # A tensor without a partner may have a name that another is about to get.
    taken, partners = set(names.values()), set(pairing.names.values())
    defined = (*(name for node in graph.node for name in node.output), *(tensor.name for tensor in graph.initializer))
    names |= {name: f"{name} (second model)" for name in defined if name in taken and name not in partners}

    # A partner in another layout is converted between its producer and its consumers, so each gets its own name for it.
    converted = {new: old for new, old in names.items() if old in pairing.layouts}
    as_output = names | {new: f"{old}{AS_COMPUTED}" for new, old in converted.items()}
    as_input = names | {new: f"{old} (as read)" for new, old in converted.items()}
    for node in graph.node:
        if not names.keys().isdisjoint((*node.input, *node.output)):
            inputs = [as_input.get(name, name) for name in node.input]
            set_tensors(node, inputs, [as_output.get(name, name) for name in node.output])
    for values in (graph.value_info, graph.initializer, graph.input):
        for value in values:
            if value.name in names:
                value.name = as_output[value.name]
    for new, old in converted.items():
        _add_conversions(renamed.proto, pairing.layouts[old], as_output[new], old, as_input[new])
    renamings = (names, as_output, as_input)
    return renamed, {new_name: in_file for renaming in renamings for in_file, new_name in renaming.items()}


def _add_conversions(model: ModelProto, layout: Layout, computed: str, paired: str, read: str) -> None:
    """Add nodes that convert a tensor to the original's layout and back: `computed` -> `paired` -> `read`.

    The two conversions undo each other exactly, so a wrong layout can't change what the model computes.
    """
    axes = [axis for axis in range(layout.rank) if axis != layout.other_axis]
    axes.insert(layout.axis, layout.other_axis)
    forward: list[tuple[str, Array]] = [("Transpose", np.array(axes))] if layout.axis != layout.other_axis else []
    if layout.order:
        forward.append(("Gather", np.array(layout.order, np.int64)))
    back = [(op_type, np.argsort(indices)) for op_type, indices in reversed(forward)]
    for source, result, steps in ((computed, paired, forward), (paired, read, back)):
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
