"""Writes a float model and a plan as a model in QDQ form."""

from collections.abc import Mapping

import numpy as np

from bnfold.fusion.rewriting.plan import BIAS
from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import DENSE_LAYERS
from bnfold.graph.dtypes import Array
from bnfold.graph.model import Model
from bnfold.graph.order import reads
from bnfold.graph.proto import (
    NodeProto,
    set_attribute,
    with_inputs_renamed,
)
from bnfold.quantization.float16 import in_float16
from bnfold.quantization.method.needless_factors import without_needless_factors
from bnfold.quantization.method.weights import rounded_to_nearest
from bnfold.quantization.network import Layer, Weight
from bnfold.quantization.plan import Grid, Plan, QuantizedWeight
from bnfold.quantization.writing.builder import Builder
from bnfold.quantization.writing.channel_padding import channel_padding, input_pad, pad_node
from bnfold.quantization.writing.hard_sigmoid import hard_sigmoid_as_add
from bnfold.quantization.writing.idle_scales import layers_without_row_scales
from bnfold.quantization.writing.kernel_forms import with_kernels_kept
from bnfold.quantization.writing.weight_only import WeightOnlyWriter

_INT16_LIMIT = 32767


def written(plan: Plan, node_names: Mapping[Step, str] | None = None) -> Model:
    """Build the QDQ model for a plan. `node_names` gives new names to some nodes."""
    return in_float16(_Writer(plan, node_names or {}).model(), plan.float16)


def written_for_deployment(plan: Plan, node_names: Mapping[Step, str] | None = None) -> Model:
    """Build the final QDQ model. Unlike `written`, this also folds per-channel Muls into Convs that stay in float."""
    model = written(plan, node_names)
    # In float16, folding would round the weights a second time.
    return without_needless_factors(model) if plan.precise and not plan.options.rules.computes_in_float16 else model


class _Writer:
    """Builds a QDQ model by copying the float model's nodes in order, and adding quantization nodes around them."""

    def __init__(self, plan: Plan, node_names: Mapping[Step, str]) -> None:
        self._node_names = node_names
        self._plan = plan
        self._placement = plan.placement
        self._network = plan.network
        self._new = Builder(plan.network.model)
        self._nodes: list[NodeProto] = []
        # The name of each activation's dequantized copy, by name and bit width.
        self._rounded: dict[tuple[str, int], str] = {}
        # For a tensor that is quantized as soon as it is produced, the copy that all of its readers must use.
        self._only_copy: dict[str, str] = {}
        # The integer tensor behind each dequantized copy.
        self._integers: dict[str, str] = {}
        self._outputs = {value.name for value in self._new.model.proto.graph.output}
        self._weights = self._layer_weights()
        self._padding = channel_padding(plan)
        self._replacements = dict(layers_without_row_scales(plan))
        in_8_bits = {weight: integers for (weight, bits), integers in self._weights.items() if bits == 8}
        self._weight_only = WeightOnlyWriter(plan, self._new, in_8_bits)

    def model(self) -> Model:
        flow = self._network.flow
        absorbed = set(self._placement.absorbed.values())
        steps = {step.outputs[0]: step for step in flow.steps}
        for node in self._network.model.proto.graph.node:
            step = steps.get(next(filter(None, node.output), ""))
            if step is None:
                self._nodes.append(node)
            elif step not in absorbed:
                self._add(step)
        # Drop the nodes and initializers that no output depends on.
        graph = self._new.model.proto.graph
        needed = set(self._outputs)
        kept = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(reads(node))
        kept.reverse()
        if self._plan.options.rules.needs_kernel_forms:
            dense = (step for step in self._plan.integer_steps if step.op in DENSE_LAYERS)
            kept = [*with_kernels_kept(self._network, kept, {step.outputs[0] for step in dense}, self._new.unique)]
        made = {name for node in kept for name in node.output} - self._padding.tensors.keys()
        tensors = [tensor for tensor in graph.initializer if tensor.name in needed]
        values = [value for value in graph.value_info if value.name in made]
        del graph.node[:], graph.initializer[:], graph.value_info[:], graph.quantization_annotation[:]
        graph.node.extend(kept)
        graph.initializer.extend(tensors)
        graph.value_info.extend(values)
        return self._new.model

    def _add(self, step: Step) -> None:
        """Add a step's node, with its quantized inputs before it and the quantization of its outputs after it."""
        placement = self._placement
        bits = placement.bits.get(step, 0)
        copies = {name: self._only_copy[name] for name in step.reads if name in self._only_copy}
        copies |= {name: self._copy_for(step, name) for name in placement.inputs.get(step, ())}
        node = with_inputs_renamed(self._replacements.get(step, step.proto), copies)
        if step in self._node_names:
            node.name = self._node_names[step]
        if bits and step in self._network.layers:
            self._quantize_constants(node, self._network.layers[step], bits)
        if not self._padding.tensors.keys().isdisjoint((*step.reads, *step.outputs)):
            pad_node(self._new, self._plan, self._padding, step, node)
        if bits and step.op == "HardSigmoid" and self._plan.options.rules.quantizes == "between layers":
            self._nodes += hard_sigmoid_as_add(self._new, self._plan, step, node, self._integers[node.input[0]])
        if step in placement.absorbed:
            node.output[0] = placement.absorbed[step].outputs[0]
        results = {
            name: self._new.unique(f"{name}_float") if name in self._outputs else name
            for name in node.output
            if name in placement.written
        }
        node.output[:] = [results.get(name, name) for name in node.output]
        self._nodes += self._weight_only.nodes_for(node) if step in self._plan.weight_only else [node]
        for name, unrounded in results.items():
            copy = self._round(name, unrounded, self._plan.grid(name, bits), None if name == unrounded else name)
            self._only_copy[name] = self._rounded[name, bits] = copy

    def _copy_for(self, step: Step, name: str) -> str:
        """The dequantized copy of an input that a step should read. It is created if it doesn't exist yet."""
        if extra := self._padding.inputs.get(step):
            padded = input_pad(self._new, name, len(self._network.shapes[name]), extra)
            self._nodes.append(padded)
            return self._round(padded.output[0], padded.output[0], self._plan.grid(name, 8))
        if grid := self._plan.separate_grid(step, name):
            return self._new_copy(name, grid)
        if (key := (name, self._placement.bits[step])) not in self._rounded:
            self._rounded[key] = self._new_copy(name, self._plan.grid(*key))
        return self._rounded[key]

    def _new_copy(self, name: str, grid: Grid) -> str:
        """Add a dequantized copy of a tensor. A constant is stored as integers."""
        if not self._network.flow.is_constant(name):
            return self._round(name, self._only_copy.get(name, name), grid)
        integers = self._new.constant(f"{name}_quantized", grid.integers(self._network.array(name)))
        self._nodes.append(
            self._new.node("DequantizeLinear", [integers, *self._new.parameters(name, grid)], f"{name}_rounded")
        )
        return self._nodes[-1].output[0]

    def _round(self, name: str, source: str, grid: Grid, result: str | None = None) -> str:
        """Add a QuantizeLinear and DequantizeLinear pair after `source`, and return the name of its output."""
        parameters = self._new.parameters(name, grid)
        quantize = self._new.node("QuantizeLinear", [source, *parameters], f"{name}_int{8 * grid.zero_point.itemsize}")
        dequantize = self._new.node("DequantizeLinear", [quantize.output[0], *parameters], f"{name}_rounded")
        dequantize.output[0] = result or dequantize.output[0]
        self._nodes += quantize, dequantize
        self._integers[dequantize.output[0]] = quantize.output[0]
        return dequantize.output[0]

    def _layer_weights(self) -> dict[tuple[Weight, int], QuantizedWeight]:
        """The quantized weights by weight and bit width, with scales at which every reader's bias fits in int32."""
        plan = self._plan
        found: dict[tuple[Weight, int], QuantizedWeight] = {}
        for step, layer in self._network.layers.items():
            if bits := self._placement.bits.get(step):
                key = layer.weight, self._weight_bits(bits)
                if key not in found:
                    found[key] = (
                        plan.weights[layer.weight]
                        if key[1] == 8
                        else rounded_to_nearest(plan, layer.weight, _INT16_LIMIT)
                    )
                if (bias := self._bias(layer, key[1])) is not None:
                    largest_biases = (
                        np.abs(bias).reshape(-1, self._network.shapes[layer.weight.name][layer.weight.axis]).max(0)
                    )
                    found[key] = found[key].with_scales_fitting(largest_biases / plan.grid(layer.data, bits).scale)
        return found

    def _weight_bits(self, bits: int) -> int:
        """The weights' bit width in a layer whose activations have `bits`: 8 if the target has such a kernel."""
        return 8 if bits in self._plan.options.rules.integer_widths else bits

    def _bias(self, layer: Layer, weight_bits: int) -> Array | None:
        """A layer's float bias: the corrected one if there is one, and zeros for a Gemm that has none."""
        if layer.step in self._plan.biases and weight_bits == 8:
            return self._plan.biases[layer.step]
        if layer.bias:
            return self._network.array(layer.bias)
        # onnxruntime merges a Gemm without a bias with a Sum or a Transpose after it, and then runs it in float.
        channels = self._network.shapes[layer.weight.name][layer.weight.axis]
        return np.zeros(channels, np.float32) if layer.step.op == "Gemm" else None

    def _quantize_constants(self, node: NodeProto, layer: Layer, bits: int) -> None:
        """Make a layer's node read its quantized weights and bias."""
        key = layer.weight, self._weight_bits(bits)
        weight = self._weights[key]
        bias = self._bias(layer, key[1])
        if layer.step.op == "Conv" and np.any(widths := self._padding.of_weights(self._network, layer.step)):
            weight = weight.padded(widths)
            bias = None if bias is None else np.pad(bias, widths[0])
        self._nodes.append(self._new.dequantized(layer.weight.name, weight))
        node.input[1] = self._nodes[-1].output[0]
        if bias is None:
            return
        set_attribute(node, "beta", None)  # a Gemm without a bias may still have had a `beta`
        name = layer.bias or f"{layer.weight.name}_bias"
        if self._plan.options.rules.has_float_biases:
            node.input[BIAS:] = [self._new.constant(name, bias)]
            return
        # A grouped ConvTranspose has one scale for the same channel of every group.
        scales = weight.scales * self._plan.grid(layer.data, bits).scale
        scales = np.resize(scales, bias.size) if scales.size > 1 else scales
        integers = QuantizedWeight(np.rint(bias / scales.astype(np.float64)).astype(np.int32), scales, 0)
        self._nodes.append(self._new.dequantized(name, integers))
        node.input[BIAS:] = self._nodes[-1].output
