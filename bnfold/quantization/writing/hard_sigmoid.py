"""Writes a quantized HardSigmoid as an Add, because onnxruntime has an integer kernel for Add but not HardSigmoid.

    HardSigmoid(x) = Clip(alpha * x + beta, 0, 1)

alpha goes into the scale with which x is dequantized, and the range of the result does the work of the Clip.
"""

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.proto import NodeProto, attribute
from bnfold.quantization.plan import Grid, Plan
from bnfold.quantization.writing.builder import Builder


def hard_sigmoid_as_add(new: Builder, plan: Plan, gate: Step, node: NodeProto, integers: str) -> list[NodeProto]:
    """Turn the HardSigmoid `node` into an Add if possible, and return the nodes that must precede it.

    `integers` is the name of its input in quantized form, before the DequantizeLinear.
    """
    alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    bits = plan.placement.bits[gate]
    data = gate.reads[0]
    result = plan.placement.absorbed.get(gate, gate).outputs[0]
    grid, result_grid = plan.grid(data, bits), plan.grid(result, bits)
    limits = np.iinfo(result_grid.zero_point.dtype)
    clamps = result_grid.zero_point == limits.min and result_grid.scale <= np.float32(1 / (limits.max - limits.min))
    if alpha <= 0 or beta <= 0 or not clamps:
        return []
    integer = grid.zero_point.dtype.type
    scaled = [integers, *new.parameters(data, grid._replace(scale=np.float32(alpha * grid.scale)))]
    offset = [new.constant("one", np.asarray(integer(1))), *new.parameters("beta", Grid(np.float32(beta), integer(0)))]
    operands = [
        new.node("DequantizeLinear", scaled, f"{data}_times_alpha"),
        new.node("DequantizeLinear", offset, f"{result}_beta"),
    ]
    node.op_type, node.input[:] = "Add", [operand.output[0] for operand in operands]
    del node.attribute[:]
    return operands
