"""Passes that rewrite a float model into forms that an NPU's compiler accepts. A target asks for them by name."""

from functools import partial

import numpy as np

from bnfold.fusion.passes.table import Pass, Round, nodes_of
from bnfold.fusion.rewriting.plan import BIAS, Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import SCALING
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto, set_attribute
from bnfold.quantization.preparation.patterns import (
    equals,
    replace_node,
    rewiring,
    scaled_by_number,
    sole_producer,
    store,
    with_scalar,
)

# onnxruntime-qnn 2.7 crashes on a depthwise 1 x 1 Conv with more channels than this.
_MOST_CHANNELS_OF_ONE_TAP = 256


def _as_gelu(now: Round, node: Node) -> Rewrite | None:
    """Rewrites x * (Erf(x / sqrt(2)) + 1) / 2 as Gelu(x), in whatever order it is multiplied."""
    view = now.view
    half, factors = _product(view, node)
    if len(factors) != 2 or not equals(half, 0.5):
        return None
    for data, gate in (factors, factors[::-1]):
        shift = sole_producer(node, gate)
        shifted = with_scalar(view, shift) if shift and shift.op == "Add" else None
        erf = sole_producer(node, shifted[0]) if shifted and shifted[1] == 1 else None
        scaling = sole_producer(node, erf.input(0)) if erf and erf.op == "Erf" else None
        if scaling and (argument := _product(view, scaling))[1] == [data] and equals(argument[0], 0.5**0.5):
            return rewiring(view, partial(replace_node, node, "Gelu", [data]))
    return None


def _with_a_wider_kernel(now: Round, node: Node) -> Rewrite | None:
    """Zero-pads the 1 x 1 kernel of a depthwise Conv with many channels to 1 x 3, to avoid a crash in QNN."""
    weights = now.view.constant(node, 1)
    groups = node.attribute("group", 1)
    if groups <= _MOST_CHANNELS_OF_ONE_TAP or weights.size != groups:
        return None
    axes = len(weights.shape) - 2

    def rewire() -> None:
        wider = np.pad(weights.array(), [(0, 0)] * (axes + 1) + [(1, 1)])
        pads = np.array(node.attribute("pads") or [0] * 2 * axes).reshape(2, axes)
        pads[:, -1] += 1
        settings = {"kernel_shape": list(wider.shape[2:]), "pads": pads.ravel().tolist()}
        for name, value in (settings | {"auto_pad": None, "dilations": None}).items():
            set_attribute(node.proto, name, value)
        node.graph.set_input(node, 1, store(node, wider, "weights"))

    return rewiring(now.view, rewire)


def _with_the_constant_on_the_right(now: Round, node: Node) -> Rewrite | None:
    """Rewrites W @ x as the transpose of x^T @ W^T."""
    view = now.view
    data = node.input(1)
    if not view.is_constant(node, 0) or view.is_constant(node, 1) or view.constant(node, 0).elem_type != FLOAT:
        return None
    weights = view.constant(node, 0).array()
    bias = view.optional(node, BIAS)
    rank = view.rank(node, data)

    def transpose(source: str, result: str, axes: int) -> NodeProto:
        proto = NodeProto(op_type="Transpose", input=[source], output=[result])
        set_attribute(proto, "perm", [*range(axes - 2), axes - 1, axes - 2])
        return proto

    def rewire() -> None:
        # A 1-D operand needs no transpose, and then neither does the result.
        inputs = [data, node.input(0)]
        if rank > 1 and not node.attribute("transB"):
            inputs[0] = view.index.derived(data, "transposed")
            node.graph.insert_before(node, transpose(data, inputs[0], rank))
        if weights.ndim > 1 and not node.attribute("transA"):
            inputs[1] = store(node, weights.swapaxes(-1, -2).copy(), "weights")
        if bias is not None:
            inputs.append(store(node, np.atleast_2d(bias).T.copy(), "bias"))
        factors = [setting for setting in node.proto.attribute if setting.name in ("alpha", "beta")]
        product = NodeProto(op_type=node.op, name=node.proto.name, input=inputs, output=node.outputs, attribute=factors)
        node.graph.remove(node)
        if rank > 1 and weights.ndim > 1:
            product.output[0] = view.index.derived(node.output, "transposed")
            node.graph.insert_after(node, transpose(product.output[0], node.output, max(rank, weights.ndim)))
        node.graph.insert_before(node, product)

    return rewiring(view, rewire)


GELUS = Pass(lambda now: reversed([*nodes_of(*SCALING)(now)]), _as_gelu)
ONE_TAP_CONVS = Pass(nodes_of("Conv"), _with_a_wider_kernel)
LEFT_CONSTANTS = Pass(nodes_of("Gemm", "MatMul"), _with_the_constant_on_the_right)


def _product(view: View, node: Node, depth: int = 2) -> tuple[float, list[str]]:
    """Write a node's output as c * t1 * t2 * ..., and return the constant c and the names of the tensors.

    It looks upstream through Mul and Div nodes whose results have no other reader.
    """
    if scaled := scaled_by_number(view, node):
        number, operands = scaled[1], [scaled[0]]
    elif node.op == "Mul":
        number, operands = 1.0, node.inputs
    else:
        return 1.0, [node.output]
    tensors = []
    for name in operands:
        producer = sole_producer(node, name) if depth else None
        is_scaling = producer and producer.op in SCALING
        inner_number, inner_tensors = _product(view, producer, depth - 1) if producer and is_scaling else (1.0, [name])
        number *= inner_number
        tensors += inner_tensors
    return number, tensors
