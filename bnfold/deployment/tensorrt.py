"""Checks a model against the rules in the chapter "Explicit Quantization" of TensorRT's manual."""

import numpy as np

from bnfold.graph.analysis.constants import Constants
from bnfold.graph.analysis.operators import CONVOLUTIONS, QUANTIZERS
from bnfold.graph.analysis.qdq import quantized_nodes
from bnfold.graph.index import Index, Node
from bnfold.graph.model import Model
from bnfold.graph.proto import TensorProto
from bnfold.graph.tensors import Tensor
from bnfold.runtime.sessions import DoesNotRunError


def require_tensorrt_rules(model: Model) -> None:
    index = Index(model)
    constants = Constants(index)
    for node in index.nodes():
        if fault := _fault(constants, node):
            raise DoesNotRunError(f"{node} {fault}")


def _fault(constants: Constants, node: Node) -> str | None:
    if node.op.startswith("com.microsoft::"):
        return "is an operator of onnxruntime's own"
    if node.op not in QUANTIZERS:
        is_integer = bool(quantized_nodes([node.proto]))
        return (
            "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear"
            if is_integer
            else None
        )
    data, scale, zero_point = (constants.get(node.graph, node.input(at)) if node.input(at) else None for at in range(3))
    if not isinstance(scale, Tensor) or (node.input(2) and not isinstance(zero_point, Tensor)):
        return "has a scale or a zero point that is not a constant"
    integers = node.output if node.op == "QuantizeLinear" else node.input(0)
    elem_type = (
        zero_point.elem_type if isinstance(zero_point, Tensor) else constants.shapes.elem_type(node.graph, integers)
    )
    if elem_type != TensorProto.INT8:
        return "has integers that are not int8"
    if isinstance(zero_point, Tensor) and np.any(zero_point.array()):
        return "has a zero point that is not 0"
    if not np.all(scale.array() > 0):
        return "has a scale that is not positive"
    return _axis_fault(node, data) if scale.size > 1 else None


def _axis_fault(node: Node, data: object) -> str | None:
    """Only weights may have several scales, and a convolution's only along its output channels."""
    source = node.graph.producers.get(node.input(0))
    if not (isinstance(data, Tensor) or (source and source.op == "QuantizeLinear")):
        return "has a scale for each channel of an activation"
    for reader, position in node.graph.uses(node.output):
        if reader.op in CONVOLUTIONS and position == 1 and node.attribute("axis", 1) != (reader.op == "ConvTranspose"):
            return f"has scales along another axis than the output channels of {reader}"
    return None
