"""Writes a float model and a plan as a model in QDQ form."""

from collections.abc import Iterator, Mapping

import numpy as np

from bnfold.fusion.rewriting.plan import BIAS
from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import DENSE_LAYERS, RECURRENT
from bnfold.graph.dtypes import FLOAT, Array, elem_type_of
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.order import reads
from bnfold.graph.proto import (
    NodeProto,
    attribute,
    set_attribute,
    with_inputs_renamed,
)
from bnfold.graph.tensors import InMemory
from bnfold.quantization.channel_padding import channel_axis, channel_padding
from bnfold.quantization.float16 import in_float16
from bnfold.quantization.idle_scales import layers_without_row_scales
from bnfold.quantization.kernel_forms import with_kernels_kept
from bnfold.quantization.method.weights import rounded_to_nearest
from bnfold.quantization.network import Layer, Weight
from bnfold.quantization.plan import Grid, Plan, QuantizedWeight

_INT16_LIMIT = 32767


def written(plan: Plan, node_names: Mapping[Step, str] | None = None) -> Model:
    """`node_names` gives some steps' nodes other names."""
    return in_float16(_Writer(plan, node_names or {}).model(), plan.float16)


class _Writer:
    def __init__(self, plan: Plan, node_names: Mapping[Step, str]) -> None:
        self._node_names = node_names
        self._plan, self._placement, self._network = plan, plan.placement, plan.network
        self._model, self._unique = plan.network.model.editable_copy(), Index(plan.network.model).unique
        self._nodes: list[NodeProto] = []
        # The rounded copy of each activation, for each width; and the stored inputs of each weight's DequantizeLinear.
        self._rounded: dict[tuple[str, int], str] = {}
        self._stored: dict[int, tuple[QuantizedWeight, list[str]]] = {}
        # For a tensor that is written quantized, every reader gets this copy.
        self._only_copy: dict[str, str] = {}
        # The integers behind each rounded activation.
        self._integers: dict[str, str] = {}
        self._outputs = {value.name for value in self._model.proto.graph.output}
        self._weights = self._layer_weights()
        self._padding = channel_padding(plan)
        self._replacements = dict(layers_without_row_scales(plan))
        # A layer in float needs these as floats, so a copy in integers would only make the file larger.
        in_float = self._network.layers.keys() - self._placement.bits.keys() - plan.weights_alone.keys()
        self._float_weights = {self._network.layers[step].weight.name for step in in_float}

    def model(self) -> Model:
        flow, absorbed = self._network.flow, set(self._placement.absorbed.values())
        steps = {step.outputs[0]: step for step in flow.steps}
        for node in self._network.model.proto.graph.node:
            step = steps.get(next(filter(None, node.output), ""))
            if step is None:
                self._nodes.append(node)
            elif step not in absorbed:
                self._add(step)
        graph, needed, kept = self._model.proto.graph, set(self._outputs), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(reads(node))
        kept.reverse()
        if self._plan.options.rules.needs_kernel_forms:
            dense = (step for step in self._plan.integer_steps if step.op in DENSE_LAYERS)
            kept = [*with_kernels_kept(self._network, kept, {step.outputs[0] for step in dense}, self._unique)]
        made = {name for node in kept for name in node.output} - self._padding.tensors.keys()
        tensors = [tensor for tensor in graph.initializer if tensor.name in needed]
        values = [value for value in graph.value_info if value.name in made]
        del graph.node[:], graph.initializer[:], graph.value_info[:], graph.quantization_annotation[:]
        graph.node.extend(kept)
        graph.initializer.extend(tensors)
        graph.value_info.extend(values)
        return self._model

    def _add(self, step: Step) -> None:
        placement, bits = self._placement, self._placement.bits.get(step, 0)
        copies = {name: self._only_copy[name] for name in step.reads if name in self._only_copy}
        copies |= {name: self._copy_for(step, name) for name in placement.inputs.get(step, ())}
        node = with_inputs_renamed(self._replacements.get(step, step.proto), copies)
        if step in self._node_names:
            node.name = self._node_names[step]
        if bits and step in self._network.layers:
            self._quantize_constants(node, self._network.layers[step], bits)
        if not self._padding.tensors.keys().isdisjoint((*step.reads, *step.outputs)):
            self._pad_channels(node, step)
        if bits and step.op == "HardSigmoid" and self._plan.options.rules.quantizes == "between layers":
            self._make_an_add(node, step, bits)
        if step in placement.absorbed:
            node.output[0] = placement.absorbed[step].outputs[0]
        results = {
            name: self._unique(f"{name}_float") if name in self._outputs else name
            for name in node.output
            if name in placement.written
        }
        node.output[:] = [results.get(name, name) for name in node.output]
        self._nodes += self._with_integer_weights(node) if step in self._plan.weights_alone else [node]
        for name, unrounded in results.items():
            copy = self._round(name, unrounded, self._plan.grid(name, bits), None if name == unrounded else name)
            self._only_copy[name] = self._rounded[name, bits] = copy

    def _make_an_add(self, node: NodeProto, gate: Step, bits: int) -> None:
        """HardSigmoid has no integer kernel. Its alpha goes into the input's scale, and the result's range clamps."""
        alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
        if alpha <= 0 or beta <= 0 or gate in self._placement.absorbed:
            return
        data, grid = gate.reads[0], self._plan.grid(gate.reads[0], bits)
        scaled = self._parameters(data, grid._replace(scale=np.float32(alpha * grid.scale)))
        integer = grid.zero_point.dtype.type
        offset = (
            self._constant("one", np.asarray(integer(1))),
            *self._parameters("beta", Grid(np.float32(beta), integer(0))),
        )
        self._nodes += (
            self._node("DequantizeLinear", [self._integers[node.input[0]], *scaled], f"{data}_times_alpha"),
            self._node("DequantizeLinear", [*offset], f"{gate.outputs[0]}_beta"),
        )
        node.op_type, node.input[:] = "Add", [dequantize.output[0] for dequantize in self._nodes[-2:]]
        del node.attribute[:]

    def _pad_channels(self, node: NodeProto, step: Step) -> None:
        """Pads a node's float constants. A quantized Conv has its padding already."""
        network, extra = self._network, self._padding.tensors.get(step.outputs[0], 0)
        if step.op == "Conv" and network.layers[step].is_depthwise:
            set_attribute(node, "group", attribute(node, "group") + extra)
        if step in self._placement.bits:
            return
        for position, name in enumerate(step.proto.input):
            if not network.is_float_constant(name):
                continue
            values = network.array(name)
            if step.op == "Conv":
                widths = self._padding.of_weights(network, step)[: values.ndim]
            elif (axis := channel_axis(network, name, step.outputs[0])) is not None:
                widths = [(0, extra if other == axis else 0) for other in range(values.ndim)]
            else:
                continue
            node.input[position] = self._constant(f"{name}_padded", np.pad(values, widths))

    def _copy_for(self, step: Step, name: str) -> str:
        if extra := self._padding.inputs.get(step):
            amounts = np.zeros((2, len(self._network.shapes[name])), np.int64)
            amounts[1, 1] = extra
            self._nodes.append(self._node("Pad", [name, self._constant("pads", amounts.ravel())], f"{name}_padded"))
            return self._round(f"{name}_padded", self._nodes[-1].output[0], self._plan.grid(name, 8))
        if grid := self._plan.separate_grid(step, name):
            return self._new_copy(name, grid)
        if (key := (name, self._placement.bits[step])) not in self._rounded:
            self._rounded[key] = self._new_copy(name, self._plan.grid(*key))
        return self._rounded[key]

    def _new_copy(self, name: str, grid: Grid) -> str:
        if not self._network.flow.is_constant(name):
            return self._round(name, self._only_copy.get(name, name), grid)
        integers = self._constant(f"{name}_quantized", grid.integers(self._network.array(name)))
        self._nodes.append(self._node("DequantizeLinear", [integers, *self._parameters(name, grid)], f"{name}_rounded"))
        return self._nodes[-1].output[0]

    def _round(self, name: str, source: str, grid: Grid, result: str | None = None) -> str:
        parameters = self._parameters(name, grid)
        quantize = self._node("QuantizeLinear", [source, *parameters], f"{name}_int{8 * grid.zero_point.itemsize}")
        dequantize = self._node("DequantizeLinear", [quantize.output[0], *parameters], f"{name}_rounded")
        dequantize.output[0] = result or dequantize.output[0]
        self._nodes += quantize, dequantize
        self._integers[dequantize.output[0]] = quantize.output[0]
        return dequantize.output[0]

    def _layer_weights(self) -> dict[tuple[Weight, int], QuantizedWeight]:
        """With room for the bias of every layer that reads them."""
        plan, found = self._plan, dict[tuple[Weight, int], QuantizedWeight]()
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
                    room = np.abs(bias).reshape(-1, self._network.shapes[layer.weight.name][layer.weight.axis]).max(0)
                    found[key] = found[key].with_room_for(room / plan.grid(layer.data, bits).scale)
        return found

    def _weight_bits(self, bits: int) -> int:
        return 8 if bits in self._plan.options.rules.integer_widths else bits

    def _bias(self, layer: Layer, weight_bits: int) -> Array | None:
        if layer.step in self._plan.biases and weight_bits == 8:
            return self._plan.biases[layer.step]
        if layer.bias:
            return self._network.array(layer.bias)
        # onnxruntime merges a Gemm without a bias with a Sum or a Transpose after it, and then runs it in float.
        channels = self._network.shapes[layer.weight.name][layer.weight.axis]
        return np.zeros(channels, np.float32) if layer.step.op == "Gemm" else None

    def _quantize_constants(self, node: NodeProto, layer: Layer, bits: int) -> None:
        key = layer.weight, self._weight_bits(bits)
        weight, bias = self._weights[key], self._bias(layer, key[1])
        if layer.step.op == "Conv" and np.any(widths := self._padding.of_weights(self._network, layer.step)):
            weight, bias = weight.padded(widths), None if bias is None else np.pad(bias, widths[0])
        self._nodes.append(self._dequantized(layer.weight.name, weight))
        node.input[1] = self._nodes[-1].output[0]
        if bias is None:
            return
        set_attribute(node, "beta", None)  # a Gemm that had no bias may still have one
        name = layer.bias or f"{layer.weight.name}_bias"
        if self._plan.options.rules.has_float_biases:
            node.input[BIAS:] = [self._constant(name, bias)]
            return
        # A grouped ConvTranspose has one scale for the same channel of every group.
        scales = weight.scales * self._plan.grid(layer.data, bits).scale
        scales = np.resize(scales, bias.size) if scales.size > 1 else scales
        integers = QuantizedWeight(np.rint(bias / scales.astype(np.float64)).astype(np.int32), scales, 0)
        self._nodes.append(self._dequantized(name, integers))
        node.input[BIAS:] = self._nodes[-1].output

    def _with_integer_weights(self, node: NodeProto) -> Iterator[NodeProto]:
        """For a node that computes in float."""
        for reader in self._network.nodes_within(node):
            for position, weight in self._network.weights_of(reader).items():
                if weight in self._plan.precise or weight.name in self._float_weights:
                    continue
                is_at_run_time = self._plan.options.rules.dequantizes_at_run_time
                if is_at_run_time and reader is node and node.op_type == "Gather":
                    yield from self._looked_up(node, weight)
                    return
                if is_at_run_time and (reader is not node or node.op_type in RECURRENT):
                    yield from (nodes := self._folded_at_load(weight))
                else:
                    yield from (nodes := [self._dequantized(weight.name, self._integers_of(weight))])
                reader.input[position] = nodes[-1].output[0]
        yield node

    def _integers_of(self, weight: Weight) -> QuantizedWeight:
        """A node that computes in float shares the integers of the layers that read the same weight."""
        return self._weights.get((weight, 8)) or self._plan.weights[weight]

    def _folded_at_load(self, weight: Weight) -> list[NodeProto]:
        """onnxruntime computes a Cast and a Mul once, and a DequantizeLinear in every run, needed or not."""
        stored = self._integers_of(weight)
        integers, scales, _ = self._dequantized(weight.name, stored).input
        set_attribute(cast := self._node("Cast", [integers], f"{weight.name}_steps"), "to", FLOAT)
        shape = self._constant(f"{weight.name}_shape", np.array(stored.spread_scales.shape, np.int64))
        spread = self._node("Reshape", [scales, shape], f"{weight.name}_scales")
        return [cast, spread, self._node("Mul", [*cast.output, *spread.output], f"{weight.name}_rounded")]

    def _looked_up(self, gather: NodeProto, table: Weight) -> list[NodeProto]:
        """Only the rows that are read are dequantized."""
        integers, scales, _ = self._dequantized(table.name, self._integers_of(table)).input
        result, indices = gather.output[0], gather.input[1]
        gather.input[0], gather.output[0] = integers, self._unique(f"{result}_int8")
        if self._integers_of(table).scales.size == 1:
            return [gather, NodeProto(op_type="DequantizeLinear", input=[gather.output[0], scales], output=[result])]
        steps = self._node(
            "DequantizeLinear", [gather.output[0], self._constant("one", np.ones((), np.float32))], f"{result}_steps"
        )
        own = self._node("Gather", [scales, indices], f"{result}_scales")
        column = self._node(
            "Unsqueeze", [own.output[0], self._constant("last_axis", np.array([-1], np.int64))], f"{result}_scales"
        )
        return [
            gather,
            steps,
            own,
            column,
            NodeProto(op_type="Mul", input=[*steps.output, *column.output], output=[result]),
        ]

    def _dequantized(self, name: str, weight: QuantizedWeight) -> NodeProto:
        """Each reader gets a node of its own, as runtimes match them, and all share the stored integers."""
        scales = weight.scales if weight.scales.size > 1 else weight.scales.reshape(())
        if id(weight) not in self._stored:
            parts = {
                "quantized": weight.integers,
                "scale": scales,
                "zero_point": np.zeros(scales.shape, weight.integers.dtype),
            }
            self._stored[id(weight)] = (
                weight,
                [self._constant(f"{name}_{suffix}", values) for suffix, values in parts.items()],
            )
        node = self._node("DequantizeLinear", self._stored[id(weight)][1], f"{name}_rounded")
        set_attribute(node, "axis", weight.axis if scales.ndim else None)
        return node

    def _parameters(self, name: str, grid: Grid) -> list[str]:
        return [self._constant(f"{name}_{field}", np.asarray(value)) for field, value in grid._asdict().items()]

    def _constant(self, name: str, values: Array) -> str:
        tensor = self._model.proto.graph.initializer.add(name=self._unique(name))
        self._model.store(InMemory(values, elem_type_of(values), bool(self._model.data_files)), tensor)
        return tensor.name

    def _node(self, op_type: str, inputs: list[str], result: str) -> NodeProto:
        return NodeProto(op_type=op_type, input=inputs, output=[self._unique(result)])
