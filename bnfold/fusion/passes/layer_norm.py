"""Moves a layer or RMS normalization's own scale and shift into the MatMuls and Gemms that read it."""

import numpy as np

from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.passes.forward import plan_forward
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import constant_operand, operand_values
from bnfold.fusion.rewriting.chains import ends_a_layer_norm
from bnfold.fusion.rewriting.plan import BIAS, Fold, Rewrite
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import DENSE_LAYERS, LAYER_NORMS
from bnfold.graph.index import Node

OPERATORS = (*LAYER_NORMS, "Mul")


def has_candidates(view: View) -> bool:
    """Whether the model has a layer or RMS normalization. This is quick, since it plans nothing."""
    nodes = (node for node in view.index.nodes() if node.op in OPERATORS)
    return any(node.op != "Mul" or _decomposed_scale(view, node) is not None for node in nodes)


def plan_move(view: View, node: Node) -> Rewrite | None:
    """Plan to fold a layer normalization's scale and shift forward.

    The node is a LayerNormalization or an RMSNormalization. Where the normalization was exported as elementary
    operators, it is the Mul that applies the scale. Returns None for any other node, or if nothing is left to fold.
    """
    if node.op in LAYER_NORMS:
        scale = view.parameter(node, 1)
        gamma = scale.wide()
        beta = view.parameter(node, BIAS).wide() if node.input(BIAS) else np.zeros(())
        if (gamma == 1).all() and not beta.any():
            return None
        arithmetic = []
        data, result = node.input(0), node.output
    elif (position := _decomposed_scale(view, node)) is not None:
        gamma = operand_values(view, node, position)
        beta = np.zeros(())
        data = node.inputs[1 - position]
        arithmetic = [node]
        add = node.graph.sole_consumer(node.output)
        if add and add.op == "Add" and add not in view.excluded and (shift := constant_operand(view, add)) is not None:
            arithmetic.append(add)
            beta = operand_values(view, add, shift)
        result = arithmetic[-1].output
    else:
        return None
    view.require_known_opsets()
    if beta.size > 1 and beta.squeeze().shape != gamma.squeeze().shape:
        raise CannotFold("axis", f"the scale and shift of {node} differ in shape", node)
    gamma, beta = np.broadcast_arrays(gamma, beta)
    affine = Affine.of(gamma, gamma=gamma, beta=beta).with_rank(view.rank(node, data))
    plan = plan_forward(view, node.graph, result, affine, FailureCache(), DENSE_LAYERS)
    if plan.added_nodes > len(arithmetic):
        raise CannotFold(
            "cost", "the MatMuls after it have no bias, so folding its shift would add more nodes than it removes"
        )
    if not arithmetic:
        plan.put(node, 1, np.ones(scale.shape), scale)
        plan.changed[node.graph, result] = None

    def rewire() -> list[Fold]:
        for removed in arithmetic:
            node.graph.remove(removed)
        if arithmetic:
            node.graph.redirect(result, data)
        else:
            node.graph.set_input(node, BIAS, "")
        return [Fold(node, "layer-norm", plan.layers, arithmetic or [node])]

    return Rewrite(plan, rewire, arithmetic)


def _decomposed_scale(view: View, node: Node) -> int | None:
    """The position of the constant, if this is a Mul that scales a decomposed normalization."""
    position = constant_operand(view, node) if node.op == "Mul" and not view.is_too_old else None
    if position is None or view.constant(node, position).size == 1:
        return None
    return position if ends_a_layer_norm(node.graph, node.inputs[1 - position]) else None
