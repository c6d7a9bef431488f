"""The table of pass-through operators: those that an affine transform can cross.

A backward rule is given the transforms needed on a node's outputs, and returns the transforms on its inputs that have
that effect. A forward rule is given the transforms still to be applied to its inputs, and returns those for its
outputs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.fusion.rewriting.affine import Affine, Transforms
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules import joins, selections, single_input
from bnfold.fusion.rules.joins import ShiftOperand
from bnfold.graph.analysis.operators import SCALING, SUMS
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node


class PassThrough(NamedTuple):
    """The rules that move a transform backward and forward across one operator."""

    backward: Callable[[View, Node, Transforms, ShiftOperand], Transforms]
    forward: Callable[[View, Node, Transforms], Transforms]
    # Whether a lone Mul or Add may cross it.
    passes_arithmetic: bool = True
    # Whether it can drop channels, or send them to different outputs.
    selects: bool = False


def pass_backward(view: View, node: Node, wanted: Transforms, shift_operand: ShiftOperand) -> Transforms:
    """The transforms on a node's inputs that have the effect of `wanted` on its outputs."""
    transforms = PASS_THROUGH[node.op].backward(view, node, wanted, shift_operand)
    assert len(transforms) == len(node.inputs), f"the rule for {node.op} must answer for each input"
    return transforms


def pass_forward(view: View, node: Node, pending: Transforms) -> Transforms:
    """The transforms on a node's outputs that have the effect of `pending` on its inputs."""
    transforms = PASS_THROUGH[node.op].forward(view, node, pending)
    assert len(transforms) == len(node.outputs), f"the rule for {node.op} must answer for each output"
    if not PASS_THROUGH[node.op].selects:
        return transforms
    # The transform may be the identity on the selected channels.
    return [None if transform and transform.is_identity else transform for transform in transforms]


def follow_channels(view: View, node: Node, numbers: Sequence[Array | None]) -> list[Array | None]:
    """Given the channel numbers of a node's inputs, return those of its outputs. 0 marks an untracked channel.

    This reuses the forward rules, which move each channel's scale along with the channel. Each input channel is given
    the scale `number + 1`, and the numbers are read back from the scales of the outputs.
    """
    scales = [
        None if channels is None else Affine.of(np.zeros(channels.shape), gamma=channels + 1) for channels in numbers
    ]
    return [
        np.rint(transform.scale).astype(int) - 1 if transform else None
        for transform in pass_forward(view, node, scales)
    ]


def _single_input(
    rule: Callable[[View, Node, Affine, bool], Affine],
    *,
    outputs: int = 1,
    arithmetic: bool = True,
    selects: bool = False,
) -> PassThrough:
    """Build the rules of an operator that passes a transform between its first input and its first output.

    `outputs` is the most outputs that the operator can have. No transform passes to or from any but the first.
    """

    def backward(view: View, node: Node, wanted: Transforms, _: ShiftOperand) -> Transforms:
        if wanted[0] is None or any(wanted[1:]):
            raise CannotFold("no-layer", f"it reads a secondary output of {node}", node)
        return [rule(view, node, wanted[0], False), *[None] * (len(node.inputs) - 1)]

    def forward(view: View, node: Node, pending: Transforms) -> Transforms:
        return [rule(view, node, _data_transform(node, pending), True), *[None] * (min(outputs, len(node.outputs)) - 1)]

    return PassThrough(backward, forward, arithmetic, selects)


def _join(
    backward: Callable[[View, Node, Affine, ShiftOperand], Transforms],
    forward: Callable[[View, Node, Transforms], Affine],
    arithmetic: bool = True,
) -> PassThrough:
    """Build the rules of an operator that combines several inputs into one output."""
    return PassThrough(
        lambda view, node, wanted, shift_operand: backward(view, node, _data_transform(node, wanted), shift_operand),
        lambda view, node, pending: [forward(view, node, pending)],
        passes_arithmetic=arithmetic,
    )


def _data_transform(node: Node, transforms: Transforms) -> Affine:
    """The transform on a node's data input, which is its first. Refuses if any other input has a transform."""
    if transforms[0] is None or any(transforms[1:]):
        raise CannotFold("no-layer", f"{node} reads it as a parameter", node)
    return transforms[0]


PASS_THROUGH: dict[str, PassThrough] = {
    **dict.fromkeys(("Cast", "CastLike"), _single_input(single_input.cast)),
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), _single_input(single_input.rectifier, arithmetic=False)),
    **dict.fromkeys(("Reshape", "Flatten"), _single_input(single_input.reshape)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _single_input(single_input.squeeze)),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), _single_input(single_input.max_pool, outputs=2)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _single_input(single_input.average_pool)),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin"), _single_input(single_input.reduce)),
    **dict.fromkeys(("Resize", "Upsample"), _single_input(single_input.resize)),
    "Dropout": _single_input(single_input.dropout, outputs=2),
    "Identity": _single_input(single_input.identity),
    "Pad": _single_input(single_input.pad),
    "Transpose": _single_input(single_input.transpose),
    **dict.fromkeys(SUMS, _join(joins.sum_backward, joins.sum_forward)),
    **dict.fromkeys(SCALING, _join(joins.product_backward, joins.product_forward, arithmetic=False)),
    "Concat": _join(joins.concat_backward, joins.concat_forward),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _single_input(selections.depth_and_space)),
    # A lone Mul or Add after a Gather belongs to an embedding, which runtimes fuse with the next LayerNorm.
    "Gather": _single_input(selections.gather, arithmetic=False, selects=True),
    "Slice": _single_input(selections.slice_, selects=True),
    "Split": PassThrough(
        selections.split_backward,
        lambda view, node, pending: selections.split_forward(view, node, _data_transform(node, pending)),
        selects=True,
    ),
}


def blocked_by(node: Node) -> CannotFold:
    return CannotFold("no-layer", f"a scale and shift can't be folded into or moved across {node}", node)
