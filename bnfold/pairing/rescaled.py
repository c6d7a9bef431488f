"""Pairs the tensors that equalization rescaled with their originals, and keeps the factors between the two.

A name is only a claim here. Whatever the factors are, every change must hold with them, and no output has one.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bnfold.analysis.ranges import Bounds
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto, all_nodes, nested_nodes, set_tensors, subgraphs
from bnfold.model.stored import Model
from bnfold.pairing.distance import is_float
from bnfold.paths import before_equalizing
from bnfold.runtime.engine import Missing


class Factors(NamedTuple):
    """Both broadcast against the tensor.

    `damping` is below 1 for a channel whose factor is unsure. Probes leave such a channel at zero, except that those
    for a fit only damp it: the tensors that it leads to then get its factor, and are found to be faint in their turn.
    """

    values: Array
    damping: Array


def rescaled_names(original: ModelProto, other: ModelProto) -> dict[str, str]:
    """For each tensor that only the original names, the other's name for it, if they differ in the suffix alone."""
    made = [{name for node in model.graph.node for name in node.output} for model in (original, other)]
    stems: list[dict[str, list[str]]] = [{}, {}]
    for side, names in enumerate((made[0] - made[1], made[1] - made[0])):
        for name in names:
            stems[side].setdefault(before_equalizing(name), []).append(name)
    pairs = {
        own[0]: stems[1][stem][0] for stem, own in stems[0].items() if len(own) == len(stems[1].get(stem, ())) == 1
    }
    if not pairs:
        return {}
    fixed = _names_seen_from_elsewhere(original) | _names_seen_from_elsewhere(other)
    taken = {name for node in all_nodes(other) for name in node.input} | {each.name for each in other.graph.initializer}
    return {old: new for old, new in pairs.items() if old not in taken and fixed.isdisjoint((old, new))}


def _names_seen_from_elsewhere(model: ModelProto) -> set[str]:
    graph = model.graph
    inner = [each for node in graph.node for each in subgraphs(node)]
    names = {value.name for value in (*graph.input, *graph.output, *(value for each in inner for value in each.output))}
    return names | {name for each in inner for node in nested_nodes(each) for name in (*node.input, *node.output)}


class Rescaling:
    def __init__(self, other: Model, names: Mapping[str, str]) -> None:
        """`model` is the other model with the original's names."""
        self.names, self.model = names, _renamed(other, {new: old for old, new in names.items()}) if names else other
        self.factors: dict[str, Factors] = {}

    def applied(self, name: str, value: Any, power: int) -> Any:
        """With a power of 1, the other model's value for the original's. With -1, the reverse."""
        if name not in self.factors or not is_float(value):
            return value
        factors = self.factors[name].values
        if not broadcasts(factors, value):
            return Missing(f"the factors fitted to `{name}` don't suit it at this size", is_models_fault=False)
        return np.asarray((np.multiply if power > 0 else np.divide)(value, factors.astype(value.dtype)))

    def has_channels_first(self, name: str) -> bool:
        shape = self.factors[name].values.shape if name in self.factors else ()
        return len(shape) > 2 and shape[1] > 1

    def confined(self, name: str, probe: Any, bounds: Bounds | None, for_a_fit: bool) -> Any:
        """A probe, without the values that the tensor can't take. A scale crosses a Relu6 only within those bounds."""
        if not self.names or not is_float(probe):
            return probe
        factors, damping = self.factors.get(name, Factors(np.ones(()), np.ones(())))
        if not broadcasts(factors, probe):
            return probe
        values = probe
        if bounds and broadcasts(bounds.low, probe):
            values = values.clip(bounds.low / factors, bounds.high / factors)
        if (damping < 1).any():
            values = values * (damping if for_a_fit else damping == 1)
        return np.asarray(values, probe.dtype)


def broadcasts(small: Array, large: Array) -> bool:
    sizes = zip(small.shape[::-1], large.shape[::-1], strict=False)
    return small.ndim <= large.ndim and all(own in (1, size) for own, size in sizes)


def _renamed(model: Model, names: Mapping[str, str]) -> Model:
    renamed = copy.copy(model)
    renamed.proto = ModelProto()
    renamed.proto.CopyFrom(model.proto)
    for node in renamed.proto.graph.node:
        if not names.keys().isdisjoint((*node.input, *node.output)):
            set_tensors(node, *([names.get(name, name) for name in side] for side in (node.input, node.output)))
    for value in renamed.proto.graph.value_info:
        if value.name in names:
            value.name = names[value.name]
    return renamed
