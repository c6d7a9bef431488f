"""Splits a QDQ model into a float model and a list of the tensors that are quantized in it."""

import copy
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, isclose
from typing import Literal

import numpy as np

from bnfold.comparison.float_weights import IntegerWeight, float_weights, is_bias
from bnfold.comparison.operator_form import QUANTIZED
from bnfold.graph.analysis.constants import Constants
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import LAYERS, QUANTIZERS, REARRANGING, SUMS
from bnfold.graph.analysis.qdq import computing_step, is_dequantize, quantized_nodes, rounding_steps
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import NATIVE, Array, elem_type_of
from bnfold.graph.index import Index
from bnfold.graph.order import in_order, reads
from bnfold.graph.proto import NodeProto, all_nodes, attribute, copied, with_inputs_renamed
from bnfold.graph.tensors import InMemory
from bnfold.measuring.trials import Rounding

# These operators only move or pick values, so quantizing their output with the input's scale changes nothing.
_KEEP_VALUES = REARRANGING | {"GlobalMaxPool", "MaxPool", "Resize"}
_RELU6 = 6.0

# For each DequantizeLinear's output, the steps that quantize the tensor and dequantize it again.
_Chains = dict[str, list[Step]]


@dataclass(eq=False)
class QuantizedTensor:
    """A weight or activation that a QDQ model quantizes.

    `followers` are later tensors with the same values and scale, such as the output of a MaxPool.

    `is_estimated` marks a weight whose float values are unknown. Its dequantized values stand in for them, and
    quantizing it is simulated by adding random noise as large as a rounding error.
    """

    name: str
    kind: Literal["weight", "activation"]
    producer: Step | None
    is_estimated: bool = False
    # The edits that quantize it in the float model: one for each DequantizeLinear that outputs it.
    roundings: list[Rounding] = field(default_factory=list)
    followers: list["QuantizedTensor"] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        """The nodes that produce or read the tensor. A quantizer must skip all of them to leave it in float."""
        steps = (self.producer, *(step for rounding in self.roundings for step in rounding.readers))
        return [step for step in steps if step and step.op not in (*QUANTIZERS, "Identity")]


class QdqModel:
    """A QDQ model, split into `float_flow` (the model without quantization) and its quantized `tensors`.

    `unmeasured` lists the quantized nodes that could not be removed. `versions` are the float models that are searched
    for the float values of weights.
    """

    def __init__(self, flow: Dataflow, original: Dataflow, versions: Iterable[Dataflow]) -> None:
        self._flow = flow
        self._constants = Constants(index := Index(original.model, freeze_initializers=True))
        self._activations = {node.output: node for node in index.root.nodes}
        self._model = copy.copy(flow.model)
        self._model.proto = copied(flow.model.proto)
        dequantizers = [step for step in (*flow.static.values(), *flow.steps) if is_dequantize(step)]
        weights = {step.outputs[0]: weight for step in dequantizers if (weight := IntegerWeight.of(flow, step))}
        floats = float_weights(weights, versions)
        chains = _measurable_chains(flow, dequantizers, weights)
        rng = np.random.default_rng(0)
        self._noisy = {
            result: self._stored(f"{result} (noisy)", weight.with_noise(rng))
            for result, weight in weights.items()
            if result not in floats
        }
        gains = {gain for steps in chains.values() if (gain := self._gain(steps)) != 1}
        factors = sorted({*gains, *(1 / gain for gain in gains)})
        self._factors = {factor: self._stored(f"({factor})", np.array(factor, np.float32)) for factor in factors}
        self._remove_quantization(chains, {name: values for name, (_, values) in floats.items()})
        self.float_flow = Dataflow.with_output_steps(self._model)
        self.tensors = self._tensors(chains, {result: name for result, (name, _) in floats.items()})
        measured = {step.outputs[0] for steps in chains.values() for step in steps}
        measured |= {step.outputs[0] for step in dequantizers if is_bias(flow, step)}
        nodes = quantized_nodes(all_nodes(flow.model.proto))
        self.unmeasured = [node for node in nodes if node.output[0] not in measured]

    def _tensors(self, chains: _Chains, weight_names: Mapping[str, str]) -> list[QuantizedTensor]:
        """List the quantized tensors. One that only repeats an earlier tensor's rounding becomes its follower."""
        flow = self._flow
        tensors: list[QuantizedTensor] = []
        # A leader is the first of the tensors that have the same values and scale.
        by_source, leaders = dict[str, QuantizedTensor](), dict[str, QuantizedTensor]()
        for result, steps in chains.items():
            source = steps[0].reads[0]
            rounding = self._rounding(result, steps)
            if not rounding.readers:
                continue
            if source not in by_source:
                name = weight_names.get(result, result if result in flow.outputs else source)
                producer = computing_step(flow, source)
                is_estimated = result in self._noisy
                kind: Literal["weight", "activation"] = "weight" if flow.is_constant(source) else "activation"
                by_source[source] = QuantizedTensor(name.removesuffix(QUANTIZED), kind, producer, is_estimated)
                leader = leaders.get(self._rounded_before(source, steps[-1]))
                (leader.followers if leader else tensors).append(by_source[source])
                leaders[source] = leader or by_source[source]
            by_source[source].roundings.append(rounding)
            leaders[result] = leaders[source]
        return tensors

    def _remove_quantization(self, chains: _Chains, weights: Mapping[str, Array]) -> None:
        """Remove the quantization steps from the model, restore the float weights, and drop unused nodes."""
        graph = self._model.proto.graph
        nodes = []
        for node in graph.node:
            if (result := node.output[0]) in chains and result in weights:
                source = self._stored(f"{result} (float)", weights[result])
                nodes.append(NodeProto(op_type="Identity", input=[source], output=[result]))
            elif result in chains and result not in self._noisy:
                nodes += self._without_rounding(chains[result])
            else:
                nodes.append(node)
        needed = {value.name for value in graph.output}
        kept = []
        for node in reversed(in_order(nodes)):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(reads(node))
        del graph.node[:]
        graph.node.extend(reversed(kept))

    def _without_rounding(self, chain: Sequence[Step]) -> Iterator[NodeProto]:
        """Yield the float nodes that replace a quantize-dequantize chain.

        A quantizer may drop a Relu or Clip and let the integer range do the clipping. That clipping is restored.
        """
        source, dequantize, result = chain[0].reads[0], chain[-1], chain[-1].outputs[0]
        for op_type, bound in zip(("Max", "Min"), self._dropped_activation(source, dequantize), strict=True):
            clamped = f"{result} (after {op_type})"
            if (op_type, bound) == ("Max", 0):
                yield NodeProto(op_type="Relu", input=[source], output=[clamped])
            elif abs(bound) < inf:
                limit = self._stored(f"{result} ({op_type})", np.array(bound, self._parameters(dequantize)[0].dtype))
                yield NodeProto(op_type=op_type, input=[source, limit], output=[clamped])
            source = clamped if abs(bound) < inf else source
        yield self._scaled(source, self._gain(chain), result)

    def _gain(self, chain: Sequence[Step]) -> float:
        """The factor by which a chain scales its tensor: its DequantizeLinear's scale over its QuantizeLinear's."""
        if len(chain) < 2 or not all(step.reads[1] in self._flow.stored for step in (chain[0], chain[-1])):
            return 1
        before, after = (self._parameters(step)[0] for step in (chain[0], chain[-1]))
        return float(after.item() / before.item()) if before.size == after.size == 1 and before.item() else 1

    def _scaled(self, source: str, factor: float, result: str) -> NodeProto:
        if factor == 1:
            return NodeProto(op_type="Identity", input=[source], output=[result])
        return NodeProto(op_type="Mul", input=[source, self._factors[factor]], output=[result])

    def _stored(self, name: str, values: Array) -> str:
        """Add an initializer to the float model, and return its name."""
        self._model.store(InMemory(values, elem_type_of(values)), self._model.proto.graph.initializer.add(name=name))
        return name

    def _rounding(self, result: str, steps: Sequence[Step]) -> Rounding:
        """Build the graph edit that quantizes `result` in the float model, using copies of the QDQ model's `steps`."""
        flow = self.float_flow
        # Scales and zero points may be computed from constants, by nodes that the float model no longer has.
        static = self._flow.constants_of(read for step in steps for read in step.reads[1:])[0]
        renamed = {name: f"{name} (for {result})" for step in (*static, *steps) for name in step.outputs}
        start = {steps[0].reads[0]: result} if steps[1:] else {}
        nodes = [with_inputs_renamed(step.proto, renamed | start) for step in (*static, *steps)]
        if (gain := self._gain(steps)) != 1:
            nodes[len(static)].input[0] = unscaled = f"{result} (unscaled)"
            nodes.insert(0, self._scaled(result, 1 / gain, unscaled))
        if result in self._noisy:
            nodes = [NodeProto(op_type="Identity", input=[self._noisy[result]], output=[result])]
        copies = {result: renamed[result]}
        if flow.is_constant(result):
            # A weight may pass through other nodes, such as a Transpose, before its layer. Copy those too.
            for step in dict.fromkeys(flow.static.values()):
                if not copies.keys().isdisjoint(step.reads):
                    copies |= {name: f"{name} (for {result})" for name in step.outputs}
                    nodes.append(with_inputs_renamed(step.proto, copies))
        for node in nodes:
            node.name = ""
            node.output[:] = [(renamed | copies).get(name, name) for name in node.output]
        return Rounding(nodes, copies, dict.fromkeys(step for name in copies for step in flow.consumers.get(name, ())))

    def _rounded_before(self, name: str, dequantize: Step) -> str:
        """The output of an earlier DequantizeLinear that has this tensor's values and range, or "" if there is none."""
        while (step := self._flow.producers.get(name)) and step.op in _KEEP_VALUES:
            if step.op == "Resize" and attribute(step.proto, "mode", "nearest") != "nearest":
                return ""
            name = step.reads[0]
        return (
            name if step and is_dequantize(step) and self._range(step) == self._range(dequantize) != (-inf, inf) else ""
        )

    def _parameters(self, dequantize: Step) -> list[Array]:
        """A DequantizeLinear's scale and zero point, where they are stored constants. If neither is, a scale of 1."""
        tensors = (
            self._flow.model.tensor(self._flow.stored[name])
            for name in dequantize.reads[1:3]
            if name in self._flow.stored
        )
        return [tensor.array() for tensor in tensors if tensor] or [np.ones((), np.float32)]

    def _range(self, dequantize: Step) -> tuple[float, float]:
        """The lowest and highest value that a tensor can represent. It is unbounded unless it has a single scale."""
        scale, *zero_point = self._parameters(dequantize)
        if scale.size != 1 or not zero_point or elem_type_of(zero_point[0]) not in NATIVE:
            return -inf, inf
        limits, zero = np.iinfo(zero_point[0].dtype), zero_point[0].item()
        return float(scale.item()) * (limits.min - zero), float(scale.item()) * (limits.max - zero)

    def _dropped_activation(self, source: str, dequantize: Step) -> tuple[float, float]:
        """The bounds of the Relu or Clip that the quantizer dropped before this chain, or infinite bounds if none."""
        producer = self._flow.producers.get(source)
        low, high = self._range(dequantize)
        node = self._activations.get(source) or self._activations.get(dequantize.outputs[0])
        if producer is None or producer.op in ("Clip", "Relu"):
            return -inf, inf
        if producer.op == "Add" and self._gain(rounding_steps(self._flow, producer.reads[0])) != 1 and low == 0:
            return 0, 1  # a HardSigmoid, as `quantize` writes it
        if node and node.op == "Clip":
            return clip_bounds(self._constants, node) or (-inf, inf)
        if node:
            return (0, inf) if node.op == "Relu" else (-inf, inf)
        if low == 0 and producer.op in LAYERS | SUMS | {"BatchNormalization", "Concat", "Mul"}:
            return 0, _RELU6 if isclose(high, _RELU6, abs_tol=1e-3) else inf
        return -inf, inf


def _measurable_chains(flow: Dataflow, dequantizers: Iterable[Step], weights: Container[str]) -> _Chains:
    """Map each DequantizeLinear's output to its chain: the nodes from the QuantizeLinear to that DequantizeLinear.

    For a weight stored as integers, the chain is the DequantizeLinear alone. Chains that compute a scale or zero point
    at run time can't be measured, and are left out.
    """
    chains = {step.outputs[0]: rounding_steps(flow, step.outputs[0]) or [step] for step in dequantizers}
    return {
        name: steps
        for name, steps in chains.items()
        if (steps[1:] or name in weights) and all(flow.is_constant(read) for step in steps for read in step.reads[1:])
    }
