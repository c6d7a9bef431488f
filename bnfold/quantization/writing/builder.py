"""Makes the constants and the nodes of an int8 model, under names that the float model doesn't use."""

import numpy as np

from bnfold.graph.dtypes import Array, elem_type_of
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import NodeProto, set_attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.plan import Grid, QuantizedWeight


class Builder:
    """Creates nodes and initializers. Initializers go into `model`, a copy of the float model; nodes are returned."""

    def __init__(self, float_model: Model) -> None:
        self.model = float_model.editable_copy()
        self.unique = Index(float_model).unique
        # The stored inputs of each weight's DequantizeLinear.
        self._stored: dict[int, tuple[QuantizedWeight, list[str]]] = {}

    def dequantized(self, name: str, weight: QuantizedWeight) -> NodeProto:
        """A new DequantizeLinear for a weight. Runtimes need one per reader, but all share the stored integers."""
        scales = weight.scales if weight.scales.size > 1 else weight.scales.reshape(())
        if id(weight) not in self._stored:
            parts = {
                "quantized": weight.integers,
                "scale": scales,
                "zero_point": np.zeros(scales.shape, weight.integers.dtype),
            }
            self._stored[id(weight)] = (
                weight,
                [self.constant(f"{name}_{suffix}", values) for suffix, values in parts.items()],
            )
        node = self.node("DequantizeLinear", self._stored[id(weight)][1], f"{name}_rounded")
        set_attribute(node, "axis", weight.axis if scales.ndim else None)
        return node

    def parameters(self, name: str, grid: Grid) -> list[str]:
        """Store a scale and a zero point, and return their names."""
        return [self.constant(f"{name}_{field}", np.asarray(value)) for field, value in grid._asdict().items()]

    def constant(self, name: str, values: Array) -> str:
        tensor = self.model.proto.graph.initializer.add(name=self.unique(name))
        self.model.store(InMemory(values, elem_type_of(values), bool(self.model.data_files)), tensor)
        return tensor.name

    def node(self, op_type: str, inputs: list[str], result: str) -> NodeProto:
        return NodeProto(op_type=op_type, input=inputs, output=[self.unique(result)])
