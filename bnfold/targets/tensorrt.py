"""The target `tensorrt`. A model is checked against the chapter "Explicit Quantization" of TensorRT's manual."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.targets.target import Target

if TYPE_CHECKING:
    from bnfold.graph.analysis.constants import Constants
    from bnfold.graph.index import Node
    from bnfold.graph.model import Model


class TensorRt(Target):
    name = "tensorrt"
    title = "TensorRT"
    activations = ("int8",)
    fallbacks = ("float", "none")
    quantizes = "layer inputs"
    integer_layers = Target.integer_layers | {"ConvTranspose"}
    is_symmetric = True
    has_float_biases = True
    has_runner = False
    caveat = ", and against TensorRT's documented rules; it was not run in TensorRT, which needs a GPU"

    def load(self, model: Model, custom_ops: Sequence[Path]) -> None:
        from bnfold.graph.analysis.constants import Constants
        from bnfold.graph.index import Index
        from bnfold.runtime.sessions import DoesNotRunError

        index = Index(model)
        constants = Constants(index)
        for node in index.nodes():
            if fault := _fault(constants, node):
                raise DoesNotRunError(f"{node} {fault}")


def _fault(constants: Constants, node: Node) -> str | None:
    from bnfold.graph.analysis.operators import QUANTIZERS
    from bnfold.graph.analysis.qdq import quantized_nodes
    from bnfold.graph.proto import TensorProto
    from bnfold.graph.tensors import Tensor

    if node.op.startswith("com.microsoft::"):
        return "is an operator of onnxruntime's own"
    if node.op not in QUANTIZERS:
        if quantized_nodes([node.proto]):
            return "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear"
        return None
    data, scale, zero_point = (constants.get(node.graph, node.input(at)) if node.input(at) else None for at in range(3))
    if not isinstance(scale, Tensor) or (node.input(2) and not isinstance(zero_point, Tensor)):
        return "has a scale or a zero point that is not a constant"
    integers = node.output if node.op == "QuantizeLinear" else node.input(0)
    elem_type = (
        zero_point.elem_type if isinstance(zero_point, Tensor) else constants.shapes.elem_type(node.graph, integers)
    )
    if elem_type != TensorProto.INT8:
        return "has integers that are not int8"
    if isinstance(zero_point, Tensor) and zero_point.array().any():
        return "has a zero point that is not 0"
    if not (scale.array() > 0).all():
        return "has a scale that is not positive"
    return _axis_fault(node, isinstance(data, Tensor)) if scale.size > 1 else None


def _axis_fault(node: Node, is_constant: bool) -> str | None:
    """Only weights may have several scales, and a convolution's only along its output channels."""
    from bnfold.graph.analysis.operators import CONVOLUTIONS

    source = node.graph.producers.get(node.input(0))
    if not (is_constant or (source and source.op == "QuantizeLinear")):
        return "has a scale for each channel of an activation"
    for reader, position in node.graph.uses(node.output):
        if reader.op in CONVOLUTIONS and position == 1 and node.attribute("axis", 1) != (reader.op == "ConvTranspose"):
            return f"has scales along another axis than the output channels of {reader}"
    return None
