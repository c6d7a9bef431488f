"""Finds the channels that must share a scale ("tied"), and those whose scale must stay 1 ("pinned").

A layer with weights can absorb any scale, so its outputs are new channels. An operator that commutes with scaling, such
as Relu or MaxPool, ties its inputs to its outputs. Any other operator pins its inputs.
"""

from collections.abc import Callable
from contextlib import suppress
from math import prod

import numpy as np

from bnfold.fusion.equalization.matrices import Matrix
from bnfold.fusion.equalization.network import UNTRACKED, ChannelNetwork, Crossing, LinearStep, Pointwise
from bnfold.fusion.equalization.statistics import curve_of
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import (
    batch_norm_transform,
    constant_operand,
    from_channel_axis,
    operand_values,
)
from bnfold.fusion.rewriting.hard_swish import hard_swishes
from bnfold.fusion.rewriting.plan import BIAS
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules import layers
from bnfold.fusion.rules.integer_weights import is_cast_from_integers
from bnfold.fusion.rules.pass_through import PASS_THROUGH, follow_channels
from bnfold.fusion.rules.targets import OUTPUT_SIDE, constant_input
from bnfold.graph.analysis.constants import evaluate
from bnfold.graph.analysis.operators import BATCH_NORM, LAYER_NORMS, LINEAR, SCALING, SUMS
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import FLOAT, FLOATS, Array, broadcasts
from bnfold.graph.index import Node, Use

_NOT_FOLLOWED = "its channels can't be followed"


def find_network(view: View, crosses_activations: bool) -> ChannelNetwork:
    """Number the channels of the main graph, and find which are tied or pinned."""
    builder = _NetworkBuilder(view, crosses_activations)
    for node in sorted(view.index.root.nodes):
        if not node.removed and node not in view.excluded and not view.is_constant_result(node):
            try:
                builder.follow(node)
            except CannotFold:
                builder.abandon(node)
                continue
            with suppress(CannotFold):
                builder.offer_crossings(node)
    return builder.finish()


def connected(count: int, first: Array, second: Array) -> Array:
    """Label the connected components of `count` items, given edges from `first` to `second`. Item 0 gets label 0."""
    root = np.arange(count)
    while (root[first] != root[second]).any():
        ends = root[first], root[second]
        np.minimum.at(root, np.maximum(*ends), np.minimum(*ends))
        while (root != root[root]).any():
            root = root[root]
    return np.unique(root, return_inverse=True)[1]


class _NetworkBuilder:
    """Builds a ChannelNetwork, one node at a time in topological order."""

    def __init__(self, view: View, crosses_activations: bool) -> None:
        self._view, self._graph, self._crosses = view, view.index.root, crosses_activations
        self._network = ChannelNetwork()
        self._tensors = self._network.tensors
        self._ties: list[Array] = [np.full((2, 1), UNTRACKED)]
        # The consumers that can take their input at any scale.
        self._scalable_uses: set[Use] = set()
        # The results of activations that no scale crosses.
        self._pinned: set[str] = set()
        self._hard_swishes = hard_swishes(view) if crosses_activations else {}
        self._hard_swish_inputs = set(self._hard_swishes.values())

    def follow(self, node: Node) -> None:
        """Add a node's step and ties to the network, or raise CannotFold if its channels can't be tracked."""
        if node.op in LINEAR:
            self._linear(node)
        elif node.op in OUTPUT_SIDE:
            self._normalization(node)
        elif node.op in SUMS:
            self._sum(node)
        elif node.op in SCALING:
            if constant_operand(self._view, node) is None:
                self._product(node)
            else:
                self._factor(node)
        elif any(name in self._tensors for name in node.inputs):
            if node.op in PASS_THROUGH:
                self._pass_through(node)
            else:
                self._activation(node)

    def abandon(self, node: Node) -> None:
        """Pin both sides of a node whose rule failed partway."""
        self._scalable_uses -= {(node, position) for position in range(len(node.inputs))}
        for name in filter(self._tensors.__contains__, node.outputs):
            self._pin(self._tensors[name])

    def finish(self) -> ChannelNetwork:
        """Pin each tensor that has a consumer that can't accept a scale, and number the scales."""
        network = self._network
        for name, channels in self._tensors.items():
            try:
                is_free = self._scalable_uses.issuperset(self._view.value_uses(self._graph, name))
            except CannotFold:
                is_free = False
            if not is_free:
                self._pin(channels)
        network.scale_of = connected(network.count, *np.concatenate(self._ties, axis=1))
        return network

    def _linear(self, node: Node) -> None:
        view = self._view
        layer = layers.linear(view, node)
        if is_cast_from_integers(view, node, layer.weight_position):
            raise CannotFold("quantized", "its weights are stored as integers, and would become floats")
        matrix = Matrix.of(layer, view.parameter(node, layer.weight_position))
        position = 1 - layer.weight_position
        bias = view.parameter(node, BIAS).wide() * node.attribute("beta", 1.0) if node.input(BIAS) else np.zeros(())
        bias = _per_channel(bias, (*[1] * (bias.ndim - 1), layer.outputs.count))
        data = self._read(
            node, position, _along(view, node, node.input(position), layer.input_axis, layer.inputs.count)
        )
        self._add_layer(
            node, _along(view, node, node.output, layer.output_axis, layer.outputs.count), matrix, bias, data
        )
        self._mark_scalable(node, position, data)

    def _normalization(self, node: Node) -> None:
        """Record a normalization as a layer. If it computes statistics at run time, only its output can be scaled."""
        view = self._view
        if node.op == BATCH_NORM:
            transform = batch_norm_transform(view, node)
            shape, factors, bias = transform.shape, transform.scale, transform.shift
        else:
            factors = view.parameter(node, 1).wide()
            rank = view.rank(node, node.input(0))
            bias = view.parameter(node, BIAS).wide() if node.input(BIAS) else np.zeros_like(factors)
            shape = _padded(factors.shape, rank) if node.op in LAYER_NORMS else from_channel_axis(factors.shape, rank)
            # Before opset 21, a GroupNormalization has one factor for each group.
            if node.op == "GroupNormalization" and view.dim(node, node.input(0), 1) != factors.size:
                raise CannotFold("axis", _NOT_FOLLOWED)
        OUTPUT_SIDE[node.op](view, node, Affine.of(np.zeros(shape)))  # raises if the node can't absorb a scale
        data = self._read(node, 0, shape) if node.op == BATCH_NORM else None
        self._add_layer(node, shape, Matrix.diagonal(factors), bias.ravel(), data)
        self._mark_scalable(node, 0, data)

    def _factor(self, node: Node) -> None:
        """Add a Mul or Div by a constant: as a layer if the constant is per channel, or else as a step with a tie."""
        view = self._view
        position = constant_operand(self._view, node)
        assert position is not None
        if node.op == "Div" and position == 0:
            raise CannotFold("nonlinear", _NOT_FOLLOWED)
        values = operand_values(view, node, position)
        data = self._tensors.get(node.input(1 - position))
        factors = values if node.op == "Mul" else 1 / values
        if sum(size > 1 for size in factors.shape) == 1 and (data is None or data.shape == factors.shape):
            self._add_layer(node, factors.shape, Matrix.diagonal(factors), np.zeros(factors.size), data)
        elif data is not None and factors.size == 1 and node.input(1 - position) in self._hard_swishes:
            matrix = Matrix.diagonal(np.full(data.size, factors.item()))
            layer = self._add_layer(node, data.shape, matrix, np.zeros(data.size), data)
            self._pin(data)
            self._network.crossings.append(Crossing("factor", node, layer.outputs))
        elif data is not None:
            mean = _per_channel(factors, data.shape)[:, None]
            self._tie(self._add_pointwise(node, [data], lambda x: x * mean), data)
        self._mark_scalable(node, 1 - position, data)

    def _sum(self, node: Node) -> None:
        """Record a sum in the network, and tie its operands to its result."""
        view = self._view
        position = constant_operand(self._view, node)
        if position is None:
            operands = self._operands(node)
            result = self._add_pointwise(node, operands, lambda *values: evaluate(node, values))
            for operand in operands:
                self._tie(result, operand)
            self._scalable_uses.update((node, at) for at in range(len(node.inputs)))
        elif (data := self._tensors.get(node.input(1 - position))) is not None:
            values = operand_values(view, node, position)
            # Runtimes recognise patterns by their scalars, so only --equalize-activations may make one per channel.
            takes_scale = values.size > 1 or data.size == 1 or self._crosses
            if takes_scale:
                constant_input(view, node, position, Affine.of(np.zeros(data.shape)))
            term = _per_channel(values, data.shape)[:, None]
            result = self._add_pointwise(node, [data], lambda x: evaluate(node, (x, term) if position else (term, x)))
            self._tie(result, data if takes_scale else np.array(UNTRACKED))
            if takes_scale:
                self._scalable_uses.add((node, 1 - position))
                self._network.terms.append((node, position))

    def _product(self, node: Node) -> None:
        """Record a product or quotient of two computed tensors. One is tied to the result, and the other is pinned.

        A Div ties its dividend. A Mul ties the operand that is computed first, among those that can be scaled.
        """
        operands = self._operands(node)
        free = [at for at, name in enumerate(node.inputs) if name in self._tensors and name not in self._pinned]
        data = min(free, key=lambda at: operands[at].max(), default=0) if node.op == "Mul" else 0
        function = np.multiply if node.op == "Mul" else lambda x, _: x
        result = self._add_pointwise(node, operands, function)
        self._tie(result, operands[data])
        self._scalable_uses.add((node, data))

    def _pass_through(self, node: Node) -> None:
        """Record an operator that commutes with scaling, so that its outputs keep the scales of its inputs."""
        view = self._view
        curve = curve_of(self._view, node)
        positions = range(len(node.inputs)) if node.op == "Concat" else [0]
        given = [self._tensors.get(name) if at in positions else None for at, name in enumerate(node.inputs)]
        if all(channels is None for channels in given):
            return
        results = follow_channels(view, node, given)
        self._scalable_uses.update((node, at) for at in positions)
        for name, channels in zip(node.outputs, results, strict=True):
            if channels is None or not name:
                continue
            if curve:
                self._tie(self._add_pointwise(node, [channels], curve), channels)
                continue
            self._tensors[name] = channels
            if node.op == "Concat":
                self._network.quantized.append(channels.ravel())
            elif node.input(0) in self._pinned:
                self._pinned.add(name)

    def _activation(self, node: Node) -> None:
        """Record an activation. A Clip with a lower bound of 0 ties its input to its output. Any other pins both."""
        curve = curve_of(self._view, node)
        data = self._tensors.get(node.input(0))
        if curve is None or data is None:
            return
        result = self._add_pointwise(node, [data], curve)
        bounds = clip_bounds(self._view.constants, node) if node.op == "Clip" else None
        if bounds and bounds[0] == 0 < bounds[1]:
            self._tie(result, data)
            self._scalable_uses.add((node, 0))
            if bounds[1] < FLOATS[FLOAT].largest:
                self._network.crossings.append(Crossing("ceiling", node, result.ravel(), bounds[1]))
        else:
            self._pin(result)
            self._pinned.add(node.output)

    def offer_crossings(self, node: Node) -> None:
        """If a node's output is the input or the result of a hard-swish, record that a Div may be added after it.

        The Div, which the network holds as a layer, allows scaled channels next to the unscaled hard-swish.
        """
        name = node.output
        data = self._tensors.get(node.output)
        if data is None or data.size == 1:
            return
        consumer = self._graph.sole_consumer(name)
        has_factor = consumer and consumer.op in SCALING and constant_operand(self._view, consumer) is not None
        is_entry = name in self._hard_swish_inputs
        if is_entry or (name in self._hard_swishes and not has_factor):
            self._view.value_uses(self._graph, name)
            layer = self._add_layer(node, data.shape, Matrix.diagonal(np.ones(data.size)), np.zeros(data.size), data)
            self._pinned.discard(name)
            free, pinned = (layer.inputs, layer.outputs) if is_entry else (layer.outputs, layer.inputs)
            self._pin(pinned)
            self._network.crossings.append(Crossing("entry" if is_entry else "exit", node, free, added=layer))

    def _operands(self, node: Node) -> list[Array]:
        """The channels of each input, broadcast to one shape."""
        known = [self._tensors.get(name) for name in node.inputs]
        if all(channels is None for channels in known):
            raise CannotFold("no-layer", _NOT_FOLLOWED)
        rank = self._view.rank(node, node.output)
        parts = [
            np.full((1,) * rank, UNTRACKED) if channels is None else channels.reshape(_padded(channels.shape, rank))
            for channels in known
        ]
        largest = max(parts, key=np.size)
        if not all(broadcasts(part, largest) for part in parts):
            raise CannotFold("axis", _NOT_FOLLOWED)
        return [np.broadcast_to(part, largest.shape) for part in parts]

    def _read(self, node: Node, position: int, shape: tuple[int, ...]) -> Array | None:
        """The channel numbers of a node's input, in `shape`. None if they are unknown or lie along other axes."""
        channels = self._tensors.get(node.input(position))
        if channels is None or channels.shape not in (shape, (1,) * len(shape)):
            return None
        return np.broadcast_to(channels, shape)

    def _mark_scalable(self, node: Node, position: int, data: Array | None) -> None:
        if data is not None:
            self._scalable_uses.add((node, position))

    def _add_layer(
        self, node: Node, shape: tuple[int, ...], matrix: Matrix, bias: Array, data: Array | None
    ) -> LinearStep:
        """Add a LinearStep with new output channels. Without `data`, its inputs are untracked."""
        if not (np.isfinite(bias).all() and np.isfinite(matrix.read()).all()):
            raise CannotFold("invalid-parameters", f"a constant of {node} is NaN or infinite", node)
        inputs = np.full(matrix.shape[0] * matrix.shape[2], UNTRACKED) if data is None else data.ravel()
        layer = LinearStep(node, inputs, self._new_channels(node, shape).ravel(), matrix, bias)
        self._network.steps.append(layer)
        return layer

    def _add_pointwise(self, node: Node, operands: list[Array], function: Callable[..., Array]) -> Array:
        result = self._new_channels(node, operands[0].shape)
        self._network.steps.append(Pointwise(node, [operand.ravel() for operand in operands], result.ravel(), function))
        return result

    def _new_channels(self, node: Node, shape: tuple[int, ...]) -> Array:
        if self._view.shapes.elem_type(self._graph, node.output) not in FLOATS:
            raise CannotFold("unknown-shape", _NOT_FOLLOWED)
        network = self._network
        consumer = self._graph.sole_consumer(node.output)
        channels = self._tensors[node.output] = np.arange(network.count, network.count + prod(shape)).reshape(shape)
        network.count += channels.size
        (network.merged if consumer and consumer.op in ("Relu", "Clip") else network.quantized).append(channels.ravel())
        return channels

    def _tie(self, first: Array, second: Array) -> None:
        self._ties.append(np.stack([side.ravel() for side in np.broadcast_arrays(first, second)]))

    def _pin(self, channels: Array) -> None:
        self._tie(channels, np.array(UNTRACKED))


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    if len(shape) > rank:
        raise CannotFold("axis", _NOT_FOLLOWED)
    return (1,) * (rank - len(shape)) + shape


def _along(view: View, node: Node, name: str, axis: int, count: int) -> tuple[int, ...]:
    """The shape of a per-channel array for the tensor `name`: `count` on `axis` and 1 elsewhere, as in [1, C, 1, 1]."""
    rank = view.rank(node, name)
    if not -rank <= axis < rank:
        raise CannotFold("axis", _NOT_FOLLOWED)
    return tuple(count if at == axis % rank else 1 for at in range(rank))


def _per_channel(values: Array, shape: tuple[int, ...]) -> Array:
    """Average a constant to one value per channel. `shape` gives the channels' layout, such as [1, C, 1, 1]."""
    values = values.reshape(_padded(values.shape, len(shape)))
    means = values.mean(tuple(axis for axis, size in enumerate(shape) if size == 1), np.float64, keepdims=True)
    if any(size not in (1, channels) for size, channels in zip(means.shape, shape, strict=True)):
        raise CannotFold("axis", _NOT_FOLLOWED)
    return np.broadcast_to(means, shape).ravel()
