"""Writes weight-only quantization: nodes that compute in float, but store their weights as integers to save space."""

from collections.abc import Iterator, Mapping

import numpy as np

from bnfold.graph.analysis.operators import RECURRENT
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.proto import NodeProto, set_attribute
from bnfold.quantization.network import Weight
from bnfold.quantization.plan import Plan, QuantizedWeight
from bnfold.quantization.writing.builder import Builder


class WeightOnlyWriter:
    """Writes the nodes that dequantize the weights of weight-only nodes.

    `of_layers` holds the weights of the quantized layers. A node that reads the same weight shares their integers.
    """

    def __init__(self, plan: Plan, new: Builder, of_layers: Mapping[Weight, QuantizedWeight]) -> None:
        self._plan = plan
        self._network = plan.network
        self._new = new
        self._integers = {**plan.weights, **of_layers}
        # A float layer needs these weights in float, so an integer copy would only make the file larger.
        in_float = plan.network.layers.keys() - plan.placement.bits.keys() - plan.weight_only.keys()
        self._float_weights = {plan.network.layers[step].weight.name for step in in_float}

    def nodes_for(self, node: NodeProto) -> Iterator[NodeProto]:
        """Yield the nodes that dequantize a node's weights, and then the node itself, changed to read their outputs."""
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
                    yield from (nodes := [self._new.dequantized(weight.name, self._integers[weight])])
                reader.input[position] = nodes[-1].output[0]
        yield node

    def _folded_at_load(self, weight: Weight) -> list[NodeProto]:
        """Dequantize with Cast and Mul, which onnxruntime computes once at load, unlike a DequantizeLinear."""
        stored = self._integers[weight]
        integers, scales, _ = self._new.dequantized(weight.name, stored).input
        set_attribute(cast := self._new.node("Cast", [integers], f"{weight.name}_steps"), "to", FLOAT)
        shape = self._new.constant(f"{weight.name}_shape", np.array(stored.spread_scales.shape, np.int64))
        spread = self._new.node("Reshape", [scales, shape], f"{weight.name}_scales")
        return [cast, spread, self._new.node("Mul", [*cast.output, *spread.output], f"{weight.name}_rounded")]

    def _looked_up(self, gather: NodeProto, table: Weight) -> list[NodeProto]:
        """Gather from the integer table, and then dequantize only the gathered rows."""
        integers, scales, _ = self._new.dequantized(table.name, self._integers[table]).input
        result, indices = gather.output[0], gather.input[1]
        gather.input[0], gather.output[0] = integers, self._new.unique(f"{result}_int8")
        if self._integers[table].scales.size == 1:
            return [gather, NodeProto(op_type="DequantizeLinear", input=[gather.output[0], scales], output=[result])]
        steps = self._new.node(
            "DequantizeLinear",
            [gather.output[0], self._new.constant("one", np.ones((), np.float32))],
            f"{result}_steps",
        )
        row_scales = self._new.node("Gather", [scales, indices], f"{result}_scales")
        column = self._new.node(
            "Unsqueeze",
            [row_scales.output[0], self._new.constant("last_axis", np.array([-1], np.int64))],
            f"{result}_scales",
        )
        return [
            gather,
            steps,
            row_scales,
            column,
            NodeProto(op_type="Mul", input=[*steps.output, *column.output], output=[result]),
        ]
