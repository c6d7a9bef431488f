"""Fold targets: operators that absorb an affine transform into their constants, on their output or input side.

A rule only checks that the fold is possible, and returns a function that updates the weights. The caller runs those
functions once every rule of the fold has succeeded. The rules for normalizations and constants are here, and those for
layers with weights are in `layers`.
"""

from collections.abc import Callable

import numpy as np

from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import epsilon_of, from_channel_axis, operand_values, stored_transform
from bnfold.fusion.rewriting.chains import Link, link_at, next_link
from bnfold.fusion.rewriting.plan import BIAS, FoldPlan, WeightUpdate
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules import layers
from bnfold.graph.analysis.constants import MAX_GENERATED
from bnfold.graph.analysis.operators import ARITHMETIC, BATCH_NORM, LAYER_NORMS, LINEAR, NORMALIZATIONS, SCALING
from bnfold.graph.dtypes import numpy_type
from bnfold.graph.index import Node
from bnfold.graph.tensors import InMemory


def _aligned(node: Node, affine: Affine, shape: tuple[int, ...]) -> Affine:
    """The transform in the shape of a normalization's own parameters."""
    spread = shape if node.op in LAYER_NORMS else from_channel_axis(shape, affine.rank)
    if len(spread) > affine.rank or not affine.fits(spread):
        raise CannotFold("axis", f"it varies along an axis other than the parameters of {node}", node)
    return affine.with_rank(len(spread)).broadcast(spread).reshaped(shape)


def _normalization_output(view: View, node: Node, affine: Affine) -> WeightUpdate:
    """Fold a transform that follows a normalization into that node's scale and bias."""
    if node.op == BATCH_NORM:
        stored_transform(view, node)  # refuses training mode and invalid parameters
    aligned = _aligned(node, affine, view.parameter(node, 1).shape)
    if node.op == "RMSNormalization" and aligned.shifts:
        raise CannotFold("cost", f"{node} has no bias to take the shift", node)
    if node.input(BIAS) and view.parameter(node, BIAS).shape != aligned.shape:
        raise CannotFold("axis", f"the scale and bias of {node} differ in shape", node)

    def fold(plan: FoldPlan) -> None:
        scale = plan.get(node, 1)
        if aligned.scales:
            plan.put(node, 1, aligned.with_shift_times(0)(scale.wide()), scale)
        if plan.has(node, BIAS) or aligned.shifts:
            bias = plan.get(node, BIAS) if plan.has(node, BIAS) else InMemory(np.zeros((), np.float32), scale.elem_type)
            plan.put(node, BIAS, aligned(bias.wide()), bias)

    return fold


def _batch_norm_input(view: View, node: Node, position: int, affine: Affine) -> WeightUpdate:
    """Fold a transform that precedes a BatchNormalization into that node's mean, variance and scale."""
    if position:
        raise CannotFold("no-layer", f"{node} reads it as a parameter", node)
    stored = stored_transform(view, node)
    pending = _aligned(node, affine, stored.shape)
    if not pending.scale.all():
        raise CannotFold("ill-conditioned", f"a zero scale would make the variance of {node} undefined", node)
    numerics.check_cancellation(pending, view.shapes.elem_type(node.graph, node.input(0)))

    def fold(plan: FoldPlan) -> None:
        # Use the statistics of the new input, so that later folds check cancellation correctly.
        mean, std, gamma, _ = stored.terms.astype(np.float64)
        scale = pending.scale.astype(np.float64)
        epsilon = epsilon_of(node)
        old_gamma, old_mean, old_var = (plan.get(node, parameter_input) for parameter_input in (1, 3, 4))
        var = np.where(scale == 1, old_var.wide(), np.maximum((std / scale) ** 2 - epsilon, 0))
        plan.put(node, 4, var, old_var)
        new_std = np.sqrt(var.astype(numpy_type(old_var.elem_type)).astype(np.float64) + epsilon)
        plan.put(node, 3, (mean - pending.shift) / scale, old_mean)
        plan.put(node, 1, np.where(scale == 1, gamma, gamma * scale * new_std / std), old_gamma)

    return fold


def scale_and_shift_at(view: View, node: Node) -> tuple[Link, Link] | None:
    """Return `node` and its consumer as Links, if one is a per-channel scale and the other a per-channel shift.

    Every decomposed normalization starts that way.
    """
    first = link_at(view, node)
    second = first and next_link(view, first)
    if not (first and second and len(first.axes) == 1 and first.axes == second.axes) or second.node in view.excluded:
        return None
    return (first, second) if (first.node.op in SCALING) != (second.node.op in SCALING) else None


def _arithmetic_input(view: View, node: Node, _: int, affine: Affine) -> WeightUpdate:
    """Fold a transform that precedes a per-channel scale and shift into their two constants.

    With `x = s * x' + t`, the form `f * x + d` becomes `(f * s) * x' + (d + f * t)`, and the form `f * (x + d)` becomes
    `(f * s) * (x' + (d + t) / s)`.
    """
    links = scale_and_shift_at(view, node)
    assert links
    constants = [operand_values(view, link.node, 1 - link.position) for link in links]
    if not all(affine.fits(operand.shape) for operand in constants):
        raise CannotFold("axis", f"it varies along an axis other than the constant of {node}", node)
    if not affine.scale.all() and (node.op not in SCALING or node.op == "Div"):
        raise CannotFold("ill-conditioned", f"{node} would have to be divided by a zero scale", node)
    numerics.check_cancellation(affine, view.shapes.elem_type(node.graph, links[0].data))

    def fold(plan: FoldPlan) -> None:
        scale = affine.scale.astype(np.float64)
        shift = affine.shift
        for (link, position, _), constant in zip(links, constants, strict=True):
            if link.op == "Mul":
                values, shift = constant * scale, shift * constant
                scale = np.ones(())
            elif link.op == "Div":
                values, shift = constant / scale, shift / constant
                scale = np.ones(())
            else:
                values = (constant + (shift if link.op == "Add" else -shift)) / scale
                shift = np.zeros(())
            like = plan.get(link, 1 - position)
            plan.put(link, 1 - position, values.reshape(like.shape), like)
        plan.changed[node.graph, node.output] = None

    return fold


def constant_input(view: View, node: Node, position: int, affine: Affine) -> WeightUpdate:
    """Apply a transform to the constant operand of a sum, a product or a Concat."""
    tensor = view.parameter(node, position)
    rank = max(len(tensor.shape), affine.rank - min(affine.varying_axes, default=affine.rank))
    aligned = affine.with_rank(rank)
    padded = (1,) * (rank - len(tensor.shape)) + tensor.shape
    grows = not aligned.fits(padded)
    if grows and (tensor.size > 1 or node.op == "Concat"):
        raise CannotFold("axis", f"the constant of {node} varies along an axis other than the channels", node)
    # A scalar grows to the transform's size, which must not make the node's result grow too.
    if grows and any(view.dim(node, node.output, at) != affine.shape[at] for at in affine.varying_axes):
        raise CannotFold("axis", f"the result of {node} is broadcast over the channels", node)
    if tensor.size > MAX_GENERATED:
        raise CannotFold("too-large", f"the constant of {node} is too large to rewrite", node)
    return lambda plan: plan.put(node, position, aligned(plan.get(node, position).wide()), tensor)


OUTPUT_SIDE: dict[str, Callable[[View, Node, Affine], WeightUpdate]] = {
    **dict.fromkeys(LINEAR, layers.linear_output),
    **dict.fromkeys(NORMALIZATIONS, _normalization_output),
}
INPUT_SIDE: dict[str, Callable[[View, Node, int, Affine], WeightUpdate]] = {
    **dict.fromkeys(LINEAR, layers.linear_input),
    **dict.fromkeys(ARITHMETIC, _arithmetic_input),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), layers.recurrent_input),
    **dict.fromkeys(("ai.onnx.ml::LinearClassifier", "ai.onnx.ml::LinearRegressor"), layers.linear_model_input),
    BATCH_NORM: _batch_norm_input,
}
