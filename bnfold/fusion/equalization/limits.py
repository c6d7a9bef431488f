"""Limits the factors by which equalization may scale the channels.

No scaled value may overflow or underflow its type, and each Clip must still clip the same elements.
"""

from collections.abc import Container, Mapping

import numpy as np

from bnfold.fusion.equalization.matrices import Entries
from bnfold.fusion.equalization.network import UNTRACKED, ChannelNetwork, Crossing, LinearStep
from bnfold.fusion.equalization.noise import ScaleLimits
from bnfold.fusion.equalization.statistics import Statistics
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.ranges import ValueRanges
from bnfold.graph.dtypes import BFLOAT16, FLOAT, FLOAT16, FLOATS, Array

# No scale may exceed this, or fall below its inverse. The limit is lower for float16, which has a narrow range.
_SPAN, _SPAN_IN_FLOAT16 = 2.0**13, 2.0**5
# Values must stay this many times below their type's maximum. Activations need more, as they are only predicted.
_ROOM_FOR_CONSTANTS, _ROOM_FOR_ACTIVATIONS = 4, 64
# Bounds are computed from unrounded weights, so they are widened by this share, or by a few rounding errors.
_MARGIN = 1e-3
# A Conv with no more input channels than this is taken to read an image.
_MOST_COLOURS = 4


def element_types(view: View, network: ChannelNetwork) -> dict[int, Array]:
    """Map each floating-point type to a boolean mask over all scales, true for those used in a tensor of that type."""
    found = {elem_type: np.zeros(network.scale_count, bool) for elem_type in FLOATS}
    for name, channels in network.tensors.items():
        found.get(view.shapes.elem_type(view.index.root, name), found[FLOAT16])[network.scale_of[channels]] = True
    return found


def are_powers_of_two(types: Mapping[int, Array]) -> Array:
    """A boolean mask of the scales that must be powers of two, because they multiply float16 or bfloat16 tensors.

    Any other scale would round the weights again, which adds an error comparable to int8's.
    """
    return np.asarray(types[FLOAT16] | types[BFLOAT16])


def within_types(
    view: View,
    network: ChannelNetwork,
    types: Mapping[int, Array],
    statistics: Statistics,
    entries: Mapping[LinearStep, Entries],
) -> ScaleLimits:
    """The limits on each log scale that keep weights, biases and activations within the range of their type.

    `entries` holds the largest absolute weight of each row and column of each layer, before scaling.
    """
    span = np.log(np.where(types[FLOAT16], _SPAN_IN_FLOAT16, _SPAN))
    low, high = -span, span.copy()
    scale_of = network.scale_of
    # float64 gets float32's limits, since the statistics are float32.
    largest = np.log(np.where(types[FLOAT16], FLOATS[FLOAT16].largest, FLOATS[FLOAT].largest))
    smallest = np.log(np.where(types[FLOAT16], FLOATS[FLOAT16].smallest_normal, FLOATS[FLOAT].smallest_normal))

    def room_above(scales: Array, magnitudes: Array, factor: float) -> Array:
        return np.asarray(np.maximum(largest[scales] - np.log(factor * magnitudes), 0))

    np.minimum.at(high, scale_of, room_above(scale_of, np.abs(statistics.values).max(1), _ROOM_FOR_ACTIVATIONS))
    for node, position in network.terms:
        scales = scale_of[network.tensors[node.output].ravel()]
        maximum = np.abs(view.parameter(node, position).wide()).max()
        np.minimum.at(high, scales, room_above(scales, maximum, _ROOM_FOR_CONSTANTS))
    for layer, (rows, columns, magnitudes) in entries.items():
        outputs, inputs = scale_of[layer.outputs], scale_of[layer.inputs]
        np.minimum.at(high, outputs, room_above(outputs, np.abs(layer.bias), _ROOM_FOR_CONSTANTS))
        # A weight depends on two scales, so each may use half of its headroom.
        outputs, inputs = outputs[rows], inputs[columns]
        up = np.minimum(*(room_above(ends, magnitudes, _ROOM_FOR_CONSTANTS) for ends in (outputs, inputs))) / 2
        down = (np.log(magnitudes) - np.maximum(smallest[outputs], smallest[inputs])) / 2
        # A subnormal weight limits the scale only if it is the largest in its row or column.
        by_row, by_column = (
            np.where(down >= 0, down, np.where(_is_largest(lines, magnitudes), 0, np.inf)) for lines in (rows, columns)
        )
        np.minimum.at(high, np.r_[outputs, inputs], np.r_[up, by_column])
        np.maximum.at(low, np.r_[outputs, inputs], -np.r_[by_row, up])
    low[scale_of[UNTRACKED]] = high[scale_of[UNTRACKED]] = 0
    return ScaleLimits(low, high)


def _is_largest(lines: Array, magnitudes: Array) -> Array:
    """A mask of the nonzero magnitudes that are the largest in their row (or column), whose index is in `lines`."""
    maxima = np.zeros(lines.max() + 1)
    np.maximum.at(maxima, lines, magnitudes)
    return np.asarray((magnitudes == maxima[lines]) & (magnitudes > 0))


def limits_without_extra_nodes(view: View, network: ChannelNetwork, may_prove: bool) -> dict[Crossing, ScaleLimits]:
    """For each activation that restricts scaling (a `Crossing`), the limits on its scales if the graph is unchanged.

    In general the scales must then be 1. With `may_prove`, range analysis may free some channels of a Clip:
    if x and s * x both stay below c for every input, then Clip(s * x, 0, c) = s * Clip(x, 0, c).
    """
    graph, found = view.index.root, {}
    has_clip = any(crossing.ceiling for crossing in network.crossings)
    ranges = ValueRanges(view.index, view.constants) if has_clip and may_prove else None
    for crossing in network.crossings:
        low, high = np.zeros((2, len(crossing.channels)))
        shape = network.tensors[crossing.node.output].shape
        known = ranges.of(graph, crossing.node.input(0)) if ranges else None
        if crossing.ceiling and known is not None and known.high.shape == shape[len(shape) - known.high.ndim :]:
            margin = max(_MARGIN, 8 * FLOATS[view.shapes.elem_type(graph, crossing.node.output)].epsilon)
            top = np.broadcast_to(known.high + margin * (np.abs(known.low) + np.abs(known.high)), shape).ravel()
            is_proven = top < crossing.ceiling
            low[is_proven] = -np.inf
            high[is_proven] = np.log(crossing.ceiling / np.maximum(top[is_proven], 0))
        found[crossing] = ScaleLimits(low, high)
    return found


def narrowed(
    limits: ScaleLimits,
    network: ChannelNetwork,
    without_nodes: Mapping[Crossing, ScaleLimits],
    added_nodes: Container[Crossing],
) -> ScaleLimits:
    """Intersect `limits` with the limits in `without_nodes`, for each `Crossing` that is not in `added_nodes`."""
    low, high = limits.low.copy(), limits.high.copy()
    for crossing, at_crossing in without_nodes.items():
        if crossing not in added_nodes:
            np.maximum.at(low, network.scale_of[crossing.channels], at_crossing.low)
            np.minimum.at(high, network.scale_of[crossing.channels], at_crossing.high)
    return ScaleLimits(low, high)


def below_saturation(network: ChannelNetwork, logs: Array, limits: ScaleLimits) -> ScaleLimits:
    """Limits that avoid int8 saturation on x86 without VNNI, which adds two products in 16 bits.

    Only a layer that reads an image often has two neighbouring inputs near 255. In such a layer, keep

        |W[o, 2k] + W[o, 2k + 1]| <= max |W|,  with the kernel in channels-last order.

    To hold max |W| steady, one output channel that already meets this gets a fixed scale, at which its largest weight
    is max |W|. A layer without such a channel gets no new limits.
    """
    low, high = limits.low.copy(), limits.high.copy()
    for layer in network.layers:
        groups, height, width, taps = layer.matrix.shape
        if layer.inputs.any() or groups > 1 or taps == 1 or width > _MOST_COLOURS:
            continue
        rows = layer.matrix.read()[0].transpose(0, 2, 1).reshape(height, -1)
        singles = np.abs(rows).max(1)
        pairs = np.maximum(np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(1), singles)
        scales = network.scale_of[layer.outputs]
        maximum = np.log(singles * np.exp(logs[scales])).max()
        at_maximum, at_most = maximum - np.log(singles), maximum - np.log(pairs)
        can_hold = (at_maximum <= at_most + 0.01) & (at_maximum <= high[scales])
        if can_hold.any():
            holder = np.where(can_hold, at_maximum - logs[scales], np.inf).argmin()
            at_most[holder] = low[scales[holder]] = at_maximum[holder]
            np.minimum.at(high, scales, np.maximum(at_most, low[scales]))
    return ScaleLimits(low.clip(*limits), high.clip(*limits))
