"""Gives the second model's tensors the names and the layouts of their partners. It still computes the same."""

import copy

import numpy as np

from bnfold.graph.dtypes import Array
from bnfold.graph.model import Model
from bnfold.graph.proto import ModelProto, TensorProto, set_attribute, set_tensors
from bnfold.measuring.pairing.pairs import Layout, Pairing

AS_COMPUTED = " (as computed)"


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
