"""The table of operators that let an affine map pass.

Backward, a rule is given the maps wanted on a node's outputs, and says which maps on its inputs bring them about.
Forward, it is given the maps that its inputs now lack, and says which maps its outputs then lack.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bnfold.analysis.operators import (
    SCALING,
    SUMS,
)
from bnfold.model.dtypes import Array
from bnfold.model.graph import Node
from bnfold.rewriting.affine import Affine, Maps
from bnfold.rewriting.reasons import Refusal
from bnfold.rewriting.view import View
from bnfold.rules import joins, selections, single_input
from bnfold.rules.joins import ShiftTaker


@dataclass(frozen=True)
class Carrier:
    backward: Callable[[View, Node, Maps, ShiftTaker], Maps]
    forward: Callable[[View, Node, Maps], Maps]
    # Whether arithmetic that is no normalization may cross it.
    carries_plain: bool = True
    # Whether some channels may go another way than the rest, or end here.
    selects: bool = False


def carry_backward(view: View, node: Node, wanted: Maps, shift_taker: ShiftTaker) -> Maps:
    maps = CARRIERS[node.op].backward(view, node, wanted, shift_taker)
    assert len(maps) == len(node.inputs), f"the rule for {node.op} must answer for each input"
    return maps


def carry_forward(view: View, node: Node, lacking: Maps) -> Maps:
    maps = CARRIERS[node.op].forward(view, node, lacking)
    assert len(maps) == len(node.outputs), f"the rule for {node.op} must answer for each output"
    # The channels that are picked may be those that the map leaves alone.
    return [None if each and each.is_identity else each for each in maps] if CARRIERS[node.op].selects else maps


def follow_channels(view: View, node: Node, numbers: Sequence[Array | None]) -> list[Array | None]:
    """Given a number from 1 up for each channel of the inputs, the numbers at the outputs. 0 is any other channel.

    The forward rules move a scale with its channel, so a scale of `number + 1` shows where each channel goes.
    """
    scales = [None if each is None else Affine.of(np.zeros(each.shape), gamma=each + 1) for each in numbers]
    return [np.rint(each.scale).astype(int) - 1 if each else None for each in carry_forward(view, node, scales)]


def _passage(
    rule: Callable[[View, Node, Affine, bool], Affine], *, outputs: int = 1, plain: bool = True, selects: bool = False
) -> Carrier:
    """From the first input to the first output. The operator may have `outputs`; the map affects no other."""

    def backward(view: View, node: Node, wanted: Maps, _: ShiftTaker) -> Maps:
        if wanted[0] is None or any(wanted[1:]):
            raise Refusal("no-layer", f"it reads another result of {node} than its data", node)
        return [rule(view, node, wanted[0], False), *[None] * (len(node.inputs) - 1)]

    def forward(view: View, node: Node, lacking: Maps) -> Maps:
        return [rule(view, node, _data_map(node, lacking), True), *[None] * (min(outputs, len(node.outputs)) - 1)]

    return Carrier(backward, forward, plain, selects)


def _join(
    backward: Callable[[View, Node, Affine, ShiftTaker], Maps],
    forward: Callable[[View, Node, Maps], Affine],
    plain: bool = True,
) -> Carrier:
    """From any of the inputs to the one output."""
    return Carrier(
        lambda view, node, wanted, shift_taker: backward(view, node, _data_map(node, wanted), shift_taker),
        lambda view, node, lacking: [forward(view, node, lacking)],
        carries_plain=plain,
    )


def _data_map(node: Node, maps: Maps) -> Affine:
    if maps[0] is None or any(maps[1:]):
        raise Refusal("no-layer", f"{node} reads it as a parameter", node)
    return maps[0]


CARRIERS: dict[str, Carrier] = {
    **dict.fromkeys(("Cast", "CastLike"), _passage(single_input.cast)),
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), _passage(single_input.rectifier, plain=False)),
    **dict.fromkeys(("Reshape", "Flatten"), _passage(single_input.reshape)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _passage(single_input.squeeze)),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), _passage(single_input.max_pool, outputs=2)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _passage(single_input.average_pool)),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin"), _passage(single_input.reduce)),
    **dict.fromkeys(("Resize", "Upsample"), _passage(single_input.resize)),
    "Dropout": _passage(single_input.dropout, outputs=2),
    "Identity": _passage(single_input.identity),
    "Pad": _passage(single_input.pad),
    "Transpose": _passage(single_input.transpose),
    **dict.fromkeys(SUMS, _join(joins.sum_backward, joins.sum_forward)),
    **dict.fromkeys(SCALING, _join(joins.product_backward, joins.product_forward, plain=False)),
    "Concat": _join(joins.concat_backward, joins.concat_forward),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _passage(selections.depth_and_space)),
    # Plain arithmetic behind a Gather is an embedding's, and runtimes fuse it with the LayerNorm that follows.
    "Gather": _passage(selections.gather, plain=False, selects=True),
    "Slice": _passage(selections.slice_, selects=True),
    "Split": Carrier(
        selections.split_backward,
        lambda view, node, lacking: selections.split_forward(view, node, _data_map(node, lacking)),
        selects=True,
    ),
}


def impassable(node: Node) -> Refusal:
    return Refusal("no-layer", f"{node} can neither absorb a scale and shift nor let them pass", node)
