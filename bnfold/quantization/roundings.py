"""A model in QDQ form as a list of roundings, each of which can be taken out."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Literal

import numpy as np

from bnfold.analysis.constants import Constants
from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.analysis.operators import LAYERS, QUANTIZERS, REARRANGING, SUMS
from bnfold.analysis.qdq import computing_step
from bnfold.analysis.ranges import clip_bounds
from bnfold.comparison.operator_form import QUANTIZED
from bnfold.model.dtypes import FLOAT, FLOATS, Array, elem_type_of, numpy_type
from bnfold.model.graph import Index
from bnfold.model.order import reads
from bnfold.model.proto import ModelProto, NodeProto, TensorProto, attribute, label, set_attribute, standard_opset, text
from bnfold.paths import before_equalizing
from bnfold.quantization.float_weights import FloatWeights, QuantizedWeight

# Their results are values of their input, so rounding those again with the same scale changes nothing.
_KEEP_VALUES = REARRANGING | {"GlobalMaxPool", "MaxPool", "Resize"}
_CLIP_TAKES_INPUTS = 11
_RELU6 = 6.0

# The bounds of each tensor that a Relu or a Clip makes in the float model, and None for its other tensors.
Activations = Mapping[str, tuple[float, float] | None]


@dataclass(eq=False)
class Rounding:
    """One quantized tensor. `followers` are later tensors with the same values and scale, such as a MaxPool's."""

    tensor: str
    kind: Literal["weight", "activation"]
    # The tensor before it is rounded, and the outputs of the DequantizeLinear nodes that give it back.
    source: str
    results: list[str] = field(default_factory=list)
    followers: list["Rounding"] = field(default_factory=list)
    # For a weight that is stored as integers.
    stored: QuantizedWeight | None = None

    @property
    def group(self) -> list["Rounding"]:
        return [self, *self.followers]


class Roundings:
    def __init__(self, flow: Dataflow, activations: Activations) -> None:
        self.flow, self._activations = flow, activations
        self._steps = flow.static | flow.producers
        self._added: dict[str, TensorProto] = {}
        # For each DequantizeLinear's output: the rounding that switches it, and the node that gives it unrounded.
        self._owners: dict[str, Rounding] = {}
        self._unrounded: dict[str, NodeProto] = {}
        self.all: list[Rounding] = []
        by_source: dict[str, Rounding] = {}
        for step in sorted(set(self._steps.values()), key=lambda step: step.position):
            if step.op in QUANTIZERS and step.proto.op_type == "DequantizeLinear":
                self._add(step, by_source)
        self.all = [each for each in self.all if self.readers(each) or not {*each.results}.isdisjoint(flow.outputs)]

    def set_float_weight(self, rounding: Rounding, name: str, values: Array) -> None:
        rounding.tensor, rounding.source = name, self._constant(f"{rounding.results[0]}_float", values)
        for result in rounding.results:
            self._unrounded[result] = NodeProto(op_type="Identity", input=[rounding.source], output=[result])

    def set_float_bias(self, weight: Rounding, name: str, values: Array) -> None:
        """A bias is then rounded only while its layer's weight is."""
        self._owners[name], source = weight, self._constant(f"{name}_float", values)
        self._unrounded[name] = NodeProto(op_type="Identity", input=[source], output=[name])

    def is_constant(self, name: str) -> bool:
        return name in self._added or self.flow.is_constant(name)

    def owner(self, name: str) -> Rounding | None:
        return self._owners.get(name)

    def producer(self, rounding: Rounding) -> Step | None:
        return computing_step(self.flow, rounding.source)

    def readers(self, rounding: Rounding) -> list[Step]:
        found, pending = [], list(rounding.results)
        while pending:  # a weight may be transposed or cast before a layer reads it
            name = pending.pop()
            found += self.flow.consumers.get(name, [])
            pending += self._constant_results.get(name, [])
        return found

    def node_name(self, rounding: Rounding) -> str:
        step = self.producer(rounding) or next(iter(self.readers(rounding)), None)
        return label(step.proto) if step else text(rounding.tensor)

    def nodes_touching(self, roundings: Iterable[Rounding]) -> list[str]:
        """A quantizer rounds a tensor if it quantizes any node that makes it or reads it."""
        members = (member for each in roundings for member in each.group)
        steps = (step for each in members for step in (self.producer(each), *self.readers(each)))
        return list(dict.fromkeys(label(step.proto) for step in steps if step and step.op not in QUANTIZERS))

    def nodes(self, outputs: Iterable[str], given: Container[str], rounded: Container[Rounding]) -> list[NodeProto]:
        """The nodes that compute `outputs` from `given`, with no other roundings than `rounded`."""
        found: dict[int, NodeProto] = {}
        pending = list(outputs)
        while pending:
            name = pending.pop()
            step = None if name in given else self._steps.get(name)
            if step and step.position not in found:
                is_plain = name in self._unrounded and self._owners[name] not in rounded
                found[step.position] = self._unrounded[name] if is_plain else step.proto
                pending += found[step.position].input if is_plain else step.reads
        return [found[position] for position in sorted(found)]

    def model(self, nodes: Sequence[NodeProto], given: Container[str] = ()) -> ModelProto:
        """With the constants that the nodes read, and no inputs or outputs yet."""
        flow, source = self.flow, self.flow.model.proto
        model = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        model.functions.extend(source.functions)
        model.graph.name = "roundings"
        model.graph.node.extend(nodes)
        for name in dict.fromkeys(name for node in nodes for name in reads(node) if name not in given):
            if (tensor := self._added.get(name) or flow.stored.get(name)) is not None:
                model.graph.initializer.append(tensor)
                model.graph.initializer[-1].name = name
            elif name in flow.sparse:
                model.graph.sparse_initializer.append(flow.sparse[name])
        return flow.model.filled(model)

    @cached_property
    def _constant_results(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, step in self.flow.static.items():
            for read in step.reads:
                found.setdefault(read, []).append(name)
        return found

    def _add(self, dequantize: Step, by_source: dict[str, Rounding]) -> None:
        quantize, result = self._steps.get(dequantize.reads[0]), dequantize.outputs[0]
        while quantize and quantize.op in ("Cast", "Clip", "Identity"):
            quantize = self._steps.get(quantize.reads[0])
        if quantize and quantize.proto.op_type != "QuantizeLinear":
            return
        stored = None if quantize else QuantizedWeight.of(self.flow, dequantize)
        if not (quantize or stored):
            return
        source = (quantize or dequantize).reads[0]
        if source not in by_source:
            name = text(source).removesuffix(QUANTIZED) if stored else result if result in self.flow.outputs else source
            kind: Literal["weight", "activation"] = "weight" if self.flow.is_constant(source) else "activation"
            by_source[source] = rounding = Rounding(name, kind, source, stored=stored)
            leader = self._leader(source, dequantize)
            (leader.followers if leader else self.all).append(rounding)
            self._owners[result] = leader or rounding
        rounding = by_source[source]
        rounding.results.append(result)
        self._owners[result] = self._owners[rounding.results[0]]
        if quantize:
            self._unrounded[result] = self._without_rounding(rounding, dequantize)

    def _leader(self, name: str, dequantize: Step) -> Rounding | None:
        """The earlier rounding that gave these very values."""
        while (step := self.flow.producers.get(name)) and step.op in _KEEP_VALUES:
            if step.op == "Resize" and attribute(step.proto, "mode", "nearest") != "nearest":
                return None
            name = step.reads[0]
        earlier = self.flow.producers.get(name)
        grid = self._grid(dequantize)
        return self._owners.get(name) if earlier and grid and self._grid(earlier) == grid else None

    def _grid(self, dequantize: Step) -> tuple[float, float] | None:
        """The lowest and the highest value that a tensor with one scale can take."""
        stored = [self.flow.stored.get(name) for name in dequantize.reads[1:3]]
        tensors = [tensor for each in stored if each is not None and (tensor := self.flow.model.tensor(each))]
        if dequantize.op not in QUANTIZERS or len(tensors) != 2 or tensors[0].array().size != 1:
            return None
        scale, zero_point = (each.array() for each in tensors)
        limits = np.iinfo(zero_point.dtype)
        return float(scale.item()) * (limits.min - zero_point.item()), float(scale.item()) * (
            limits.max - zero_point.item()
        )

    def _without_rounding(self, rounding: Rounding, dequantize: Step) -> NodeProto:
        """A quantizer may drop a Relu or a Clip, and let the range of the integers do its work. That work stays."""
        source, result = rounding.source, dequantize.outputs[0]
        producer, grid, bounds = self.flow.producers.get(source), self._grid(dequantize), None
        if producer and producer.op not in ("Clip", "Relu"):
            if rounding.tensor in self._activations:
                bounds = self._activations[rounding.tensor]
            elif grid and grid[0] == 0 and producer.op in LAYERS | SUMS | {"BatchNormalization", "Concat", "Mul"}:
                bounds = 0, _RELU6 if abs(grid[1] - _RELU6) < 1e-3 else inf
        node = NodeProto(op_type="Identity" if bounds is None else "Relu", input=[source], output=[result])
        if bounds and bounds != (0, inf):
            node.op_type = "Clip"
            scale = self.flow.stored.get(dequantize.reads[1])
            dtype = numpy_type(scale.data_type if scale is not None and scale.data_type in FLOATS else FLOAT)
            for word, bound in zip(("min", "max"), bounds, strict=True):
                if standard_opset(self.flow.model.proto) < _CLIP_TAKES_INPUTS:
                    set_attribute(node, word, float(bound))
                else:
                    node.input.append(self._constant(f"{text(result)}_{word}", np.array(bound, dtype)))
        return node

    def _constant(self, name: str, values: Array) -> str:
        self._added[name] = TensorProto(
            name=name, data_type=elem_type_of(values), dims=values.shape, raw_data=values.tobytes()
        )
        return name


def activations_of(flow: Dataflow) -> dict[str, tuple[float, float] | None]:
    """A Clip whose bounds are not constant gets None."""
    index = Index(flow.model, freeze_initializers=True)
    constants, found = Constants(index), dict[str, tuple[float, float] | None].fromkeys(flow.producers)
    for node in index.root.nodes:
        if node.op == "Relu":
            found[node.output] = 0, inf
        elif node.op == "Clip":
            found[node.output] = clip_bounds(constants, node)
    return found


def name_in(original: Dataflow, roundings: Roundings, rounding: Rounding) -> str:
    """The original's name for a rounded tensor, or else its own."""
    name = before_equalizing(rounding.tensor)
    if rounding.tensor in original.producers or rounding.tensor in original.stored:
        return text(rounding.tensor)
    if rounding.kind == "weight" and name not in original.stored:
        # A fold renames a weight, but not its layer.
        for reader in roundings.readers(rounding)[:1]:
            layer = next((step for step in original.steps if step.proto.name == reader.proto.name != ""), None)
            at = next((at for at, each in enumerate(reader.reads) if each in rounding.results), len(reader.reads))
            if layer and at < len(layer.reads) and original.is_constant(layer.reads[at]):
                return text(layer.reads[at])
    return text(name)


def restore_weights(roundings: Roundings, float_models: Iterable[Dataflow]) -> int:
    """Give each weight that is stored as integers its float values. Returns how many had to be estimated."""
    pending = {each: each.stored for each in roundings.all if each.stored}
    models = iter(float_models)
    while pending and (flow := next(models, None)):
        weights = FloatWeights(flow)
        for rounding, stored in list(pending.items()):
            if found := weights.behind(stored, rounding.tensor):
                roundings.set_float_weight(rounding, *found)
                del pending[rounding]
    rng = np.random.default_rng(0)
    for rounding, stored in pending.items():
        roundings.set_float_weight(rounding, rounding.tensor, stored.estimated(rng))
    return len(pending)
