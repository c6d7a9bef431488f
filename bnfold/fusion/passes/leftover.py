"""Rewrites a normalization that can't fold, for runtimes without BatchNormalization."""

import numpy as np

from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import stored_transform, transform_of
from bnfold.fusion.rewriting.chains import Chain
from bnfold.fusion.rewriting.plan import Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import BATCH_NORM, SCALER
from bnfold.graph.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOATS, Array
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto, set_attribute
from bnfold.graph.tensors import InMemory

_FIRST_OPSET_WITH_BFLOAT16_CONV = 22

# An operator, and its inputs after the data.
NewNode = tuple[str, list[Array]]


def plan_leftover(view: View, chain: Chain, as_conv: bool) -> Rewrite | None:
    """Plan to replace a chain by a depthwise Conv, or by a Mul and an Add. None if it already has that form."""
    head, graph = chain.head, chain.graph
    rank = view.shapes.rank(graph, chain.data)
    without_rank = rank is None and chain.nodes == [head] and head.op == BATCH_NORM
    affine = stored_transform(view, head).reshaped([-1, 1]) if without_rank else transform_of(view, chain)
    elem_type = view.shapes.elem_type(graph, chain.data) or view.parameter(head, 1 - chain.position).elem_type
    if elem_type not in FLOATS or (without_rank and stored_transform(view, head).rank > 1):
        raise CannotFold("unknown-shape", f"the type or rank of `{chain.data}` is not known")
    as_conv &= not without_rank and _conv_fits(view, chain, affine, elem_type)
    if not as_conv and [node.op for node in chain.nodes] in (["Mul", "Add"], ["Sub", "Mul", "Add"]):
        return None
    if head.op == BATCH_NORM:
        # With a large mean, runtimes round this node so differently that no replacement matches them.
        numerics.check_offset(affine, DOUBLE if elem_type == DOUBLE else FLOAT)
    steps = _steps(affine, elem_type, as_conv)
    for _, constants in steps:
        numerics.check_overflow(np.array([np.abs(values).max() for values in constants]), elem_type, head)
    if without_rank:
        # Reversing the axes puts the channels second to last, whatever the rank.
        steps = [("Transpose", []), *steps, ("Transpose", [])]

    def rewire() -> list[Fold]:
        nodes = replace_chain(view, chain, steps, elem_type, chain.result)
        return [Fold.of(chain, "leftover", nodes, nodes[-1])]

    return Rewrite(FoldPlan(view), rewire, chain.nodes)


def replace_chain(view: View, chain: Chain, steps: list[NewNode], elem_type: int, result: str) -> list[Node]:
    """Replace a chain by new nodes, and return them. The last one produces `result`, and takes the chain's name."""
    head, graph, data = chain.head, chain.graph, chain.data
    parameter = head.input(1) if head.op == BATCH_NORM else head.input(1 - chain.position)
    external = head.op != SCALER and view.parameter(head, head.inputs.index(parameter)).external
    for node in chain.nodes:
        graph.remove(node)
    nodes: list[Node] = []
    for op_type, constants in steps:
        is_last = len(nodes) == len(steps) - 1
        output = result if is_last else view.index.derived(result, op_type.lower())
        names = [
            graph.add_constant(InMemory(values, elem_type, external), parameter or result, "bnfold")
            for values in constants
        ]
        proto = NodeProto(op_type=op_type, input=[data, *names], output=[output])
        if head.proto.name:
            proto.name = head.proto.name if is_last else view.index.unique(f"{head.label}_{op_type.lower()}")
        if op_type == "Conv":
            set_attribute(proto, "group", len(constants[0]))
            set_attribute(proto, "kernel_shape", list(constants[0].shape[2:]))
        nodes.append(graph.insert_after(nodes[-1] if nodes else chain.nodes[-1], proto))
        data = output
    return nodes


def _conv_fits(view: View, chain: Chain, affine: Affine, elem_type: int) -> bool:
    """Whether a depthwise Conv can replace the chain.

    Runtimes support one to three spatial axes, and few support float64.
    """
    has_kernel = elem_type != DOUBLE and (elem_type != BFLOAT16 or view.index.opset >= _FIRST_OPSET_WITH_BFLOAT16_CONV)
    if not has_kernel or affine.rank not in (3, 4, 5) or set(affine.varying_axes) - {1}:
        return False
    return chain.head.op == BATCH_NORM or view.shapes.dim(chain.graph, chain.data, 1) == affine.shape[1]


def _steps(affine: Affine, elem_type: int, as_conv: bool) -> list[NewNode]:
    """The nodes that compute a transform, with a Sub of the mean first where that is needed for precision."""

    def broadcasting(values: Array) -> Array:
        return values.reshape(values.shape[min(affine.varying_axes, default=affine.rank - 1) :])

    steps, shift = [], affine.shift
    if numerics.would_cancel(affine, elem_type):
        # scale * x + shift would lose the digits that (x - mean) * scale keeps.
        steps = [("Sub", [broadcasting(affine.mean)])]
        shift = affine.beta
    if as_conv:
        return [*steps, ("Conv", [affine.scale.reshape(-1, *[1] * (affine.rank - 1)), shift.reshape(-1)])]
    return [*steps, ("Mul", [broadcasting(affine.scale)]), ("Add", [broadcasting(shift)])]
