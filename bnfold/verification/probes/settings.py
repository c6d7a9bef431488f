"""Reads the settings of a region's nodes, in a form that can be compared between the two models."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.dtypes import FLOAT16, FLOATS, Array, is_float
from bnfold.graph.proto import AttributeProto, TensorProto, subgraphs, text

# A constant with more values is a weight or a table.
_MOST_VALUES = 1 << 16
# Converters to float16 clip constants to this, or to float16's largest value.
_LARGEST_CONVERTED = 1e4
_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INT: "i",
    AttributeProto.INTS: "ints",
}


@dataclass(eq=False)
class Site:
    """A node of one model, with its attributes and constants. `flow` is the graph or subgraph that holds it."""

    side: int
    facts: ModelFacts
    flow: Dataflow
    step: Step
    # Whether one of the two models is a float16 conversion, which rounds every constant.
    is_converted: bool

    @cached_property
    def attributes(self) -> dict[str, Array]:
        """The node's numeric, string and tensor attributes, each as an array."""
        found = {}
        for setting in self.step.proto.attribute:
            if setting.type in _FIELDS:
                found[setting.name] = np.array(getattr(setting, _FIELDS[setting.type]))
            elif setting.type in (AttributeProto.STRING, AttributeProto.STRINGS):
                found[setting.name] = (
                    _strings(setting.strings) if setting.strings else np.array(text(setting.s), object)
                )
            elif setting.type == AttributeProto.TENSOR and (values := self._stored(setting.t)) is not None:
                found[setting.name] = values
        return found

    @cached_property
    def constants(self) -> dict[int, Array]:
        """The node's small constant inputs, by their position among its inputs."""
        found = {}
        for position, name in enumerate(self.step.proto.input):
            stored = self.flow.stored.get(name)
            tensor = self.facts.constant(self.flow, name) if self.flow.is_constant(name) else None
            if tensor and tensor.size <= _MOST_VALUES:
                found[position] = tensor.wide()
            elif stored is not None and stored.data_type == TensorProto.STRING:
                found[position] = _strings(stored.string_data)
        return found

    @property
    def computed(self) -> list[str]:
        """The names of the node's inputs that are not constant."""
        return [name for name in self.step.proto.input if name and not self.flow.is_constant(name)]

    @cached_property
    def key(self) -> Hashable:
        """A key that is equal for two nodes with the same operator and settings, whatever tensors they read."""
        settings = (*sorted(self.attributes.items()), *self.constants.items())
        shapes = (
            None if name not in self.flow.stored else tuple(self.flow.stored[name].dims) for name in self.step.reads
        )
        return (
            self.step.op,
            *((name, values.dtype.kind, self._key_of(values)) for name, values in settings),
            *shapes,
        )

    def comparable(self, values: Array) -> list[object]:
        """The values as a list that is equal for equal settings, even if they hold NaN or were converted to float16."""
        return ["NaN" if value != value else value for value in self._as_converted(values).ravel().tolist()]

    def _key_of(self, values: Array) -> Hashable:
        """A hashable form of `comparable` that is fast for large arrays."""
        if not is_float(values):
            return tuple(values.ravel().tolist())
        wide = self._as_converted(values).astype(np.float64)
        return np.where(np.isnan(wide), np.nan, wide + 0.0).tobytes()  # adding zero turns -0 into 0

    def _as_converted(self, values: Array) -> Array:
        """The values as a float16 converter would store them, if one of the models is such a conversion."""
        if not (self.is_converted and is_float(values)):
            return values
        values = np.where(np.isinf(values), values, values.clip(-_LARGEST_CONVERTED, _LARGEST_CONVERTED))
        return np.where(abs(values) < FLOATS[FLOAT16].smallest_normal, 0, values).astype(np.float16)

    def _stored(self, proto: TensorProto) -> Array | None:
        if proto.data_type == TensorProto.STRING:
            return _strings(proto.string_data)
        tensor = self.flow.model.tensor(proto)
        return tensor.wide() if tensor else None


def sites_of(side: int, facts: ModelFacts, flow: Dataflow, steps: Iterable[Step], is_converted: bool) -> Iterator[Site]:
    """Yield a Site for each of these steps, and for each step in their subgraphs.

    `facts` is the analysis of their model. `is_converted` says that one of the two models was converted to float16.
    """
    for step in steps:
        yield Site(side, facts, flow, step, is_converted)
        for graph in subgraphs(step.proto):
            inner = Dataflow(flow.model, graph, [value.name for value in graph.output], flow)
            yield from sites_of(side, facts, inner, inner.steps, is_converted)


def _strings(values: Iterable[bytes]) -> Array:
    return np.array([text(value) for value in values], object)
