"""Applies the scales to the model, with the same rules that fold a normalization."""

from collections.abc import Collection

import numpy as np

from bnfold.fusion.equalization.network import ChannelNetwork, Crossing, LinearStep
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import constant_operand, operand_values
from bnfold.fusion.rewriting.plan import Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules import layers
from bnfold.fusion.rules.targets import INPUT_SIDE, OUTPUT_SIDE, constant_input
from bnfold.graph.analysis.operators import SCALING
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node
from bnfold.graph.proto import set_attribute
from bnfold.graph.tensors import InMemory
from bnfold.paths import EQUALIZED


def plan_rescale(view: View, network: ChannelNetwork, scales: Array, added_nodes: Collection[Crossing]) -> Rewrite:
    """Plan to multiply each channel by its value in `scales`.

    `added_nodes` lists the places next to activations that get an extra Min or Div.
    """
    plan = FoldPlan(view)
    # Each tensor's scale at its consumers, and at its producer. They differ where a node is added in between.
    as_read = {name: scales[channels] for name, channels in network.tensors.items()}
    added = {crossing.added: crossing.node.output for crossing in network.crossings if crossing.added}
    as_made = as_read | {name: scales[layer.inputs].reshape(as_read[name].shape) for layer, name in added.items()}
    for layer in network.layers:
        if layer not in added and (scales[np.r_[layer.inputs, layer.outputs]] != 1).any():
            _rescale_layer(plan, layer, scales, as_read, as_made[layer.node.output])
    for node, position in network.terms:
        if (as_made[node.output] != 1).any():
            constant_input(view, node, position, _times(as_made[node.output]))(plan)
    ceilings = {crossing.node.output: crossing.ceiling for crossing in added_nodes if crossing.kind == "ceiling"}

    def rewire() -> list[Fold]:
        for name in network.tensors:
            node, made, read = view.index.root.producers[name], as_made[name], as_read[name]
            if (made != read).any():
                _append_factor(view, node, made, read)
            elif (made != 1).any():
                if name in ceilings:
                    _append_min(view, node, made * ceilings[name])
                node.graph.rename(name, _fresh_name(view, name, made))
        return []

    return Rewrite(plan, rewire)


def _times(scales: Array) -> Affine:
    return Affine.of(scales, gamma=scales)


def _rescale_layer(plan: FoldPlan, layer: LinearStep, scales: Array, as_read: dict[str, Array], after: Array) -> None:
    """Plan new weights for a layer, so that it accepts scaled inputs and produces scaled outputs.

    `as_read` maps each tensor to its scales as its consumers see them. `after` holds the scales of the layer's outputs.
    """
    view, node = plan.view, layer.node
    before = scales[layer.inputs]
    plan.layers.append(node)
    if node.op in SCALING:
        position = constant_operand(view, node)
        assert position is not None
        ratios = after / before.astype(np.float64).reshape(after.shape)
        like = plan.get(node, position)
        values = operand_values(view, node, position) * (ratios if node.op == "Mul" else 1 / ratios)
        plan.put(node, position, values.reshape(like.shape) if values.size == like.size else values, like)
        return
    if (before != 1).any():
        position = 1 - layers.linear(view, node).weight_position if node.op == "MatMul" else 0
        INPUT_SIDE[node.op](view, node, position, _times(as_read[node.input(position)]).inverse())(plan)
    if (after != 1).any():
        OUTPUT_SIDE[node.op](view, node, _times(after))(plan)


def _fresh_name(view: View, name: str, scales: Array) -> str:
    """A new name for a rescaled tensor. Its suffix tells `verify` that each channel is the old one times a factor."""
    fresh = view.index.unique(name + (EQUALIZED if scales.size == max(scales.shape, default=1) else "_bnfold"))
    view.index.origins[fresh] = view.index.origins.get(name, name)
    return fresh


def _append_min(view: View, clip: Node, ceilings: Array) -> None:
    """Give a Clip an upper bound for each channel: s * Clip(x, 0, c) = Min(Clip(s * x, 0, max(s * c)), s * c)."""
    result = clip.output
    limits = _constant(view, clip, ceilings)
    widest = _constant(view, clip, np.asarray(ceilings.max()))
    if clip.input(2):
        clip.graph.set_input(clip, 2, clip.graph.add_constant(widest, clip.input(2), "bnfold"))
    else:
        set_attribute(clip.proto, "max", float(widest.array()))
    clip.graph.set_output(clip, view.index.derived(result, "bnfold"))
    _append(clip, "Min", limits, result)


def _append_factor(view: View, node: Node, made: Array, read: Array) -> None:
    """Add a Div after a node, to convert its output from the channel scales `made` to the scales `read`.

    Either the Div's input or its output is unscaled, and that tensor keeps the original name.
    """
    graph, name = node.graph, node.output
    divisors = _constant(view, node, made / read)
    scaled = view.index.derived(name, "bnfold")
    if (made != 1).any():
        graph.set_output(node, scaled)
        _append(node, "Div", divisors, name)
    else:
        graph.redirect(name, scaled)
        _append(node, "Div", divisors, scaled)


def _constant(view: View, node: Node, values: Array) -> InMemory:
    return InMemory(values, view.shapes.elem_type(node.graph, node.output))


def _append(node: Node, op_type: str, constant: InMemory, result: str) -> None:
    suffix = op_type.lower()
    node.graph.append_node(node, op_type, node.graph.add_constant(constant, result, suffix), result, suffix)
