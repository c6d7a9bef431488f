"""How far each scale may move: no number may leave its type's range, and no Clip may cut at another place."""

from collections.abc import Container, Mapping

import numpy as np

from bnfold.analysis.ranges import ValueRanges
from bnfold.equalization.matrices import Entries
from bnfold.equalization.network import FOREIGN, Crossing, Layer, Network
from bnfold.equalization.noise import Limits
from bnfold.equalization.statistics import Statistics
from bnfold.model.dtypes import BFLOAT16, FLOAT, FLOAT16, FLOATS, Array
from bnfold.rewriting.view import View

# The largest scale and its inverse. float16 has few exponents to spare.
_SPAN, _SPAN_IN_FLOAT16 = 2.0**13, 2.0**5
# Constants stay this far from the ends of their type, and predicted activations, which may be wrong, this far.
_ROOM_FOR_CONSTANTS, _ROOM_FOR_ACTIVATIONS = 4, 64
# Bounds are computed from unrounded weights, so they are widened by this share, or by a few rounding errors.
_MARGIN = 1e-3
_MOST_COLOURS = 4


def element_types(view: View, network: Network) -> dict[int, Array]:
    """For each floating-point type, which scales apply to a tensor of that type."""
    found = {elem_type: np.zeros(network.scale_count, bool) for elem_type in FLOATS}
    for name, channels in network.tensors.items():
        found.get(view.shapes.elem_type(view.index.root, name), found[FLOAT16])[network.scale_of[channels]] = True
    return found


def are_powers_of_two(types: Mapping[int, Array]) -> Array:
    """Any other scale would round 16-bit weights once more, and that is not small beside int8's error."""
    return np.asarray(types[FLOAT16] | types[BFLOAT16])


def within_types(
    view: View, network: Network, types: Mapping[int, Array], statistics: Statistics, entries: Mapping[Layer, Entries]
) -> Limits:
    """`entries` holds the peak of each row and column of a layer's weights, at scales of 1."""
    span = np.log(np.where(types[FLOAT16], _SPAN_IN_FLOAT16, _SPAN))
    low, high, scale_of = -span, span.copy(), network.scale_of
    # float64 is held to float32's range, in which weights are summarized.
    largest, smallest = (np.log(np.where(types[FLOAT16], FLOATS[FLOAT16][at], FLOATS[FLOAT][at])) for at in (2, 1))

    def room_above(scales: Array, magnitudes: Array, factor: float) -> Array:
        return np.asarray(np.maximum(largest[scales] - np.log(factor * magnitudes), 0))

    np.minimum.at(high, scale_of, room_above(scale_of, np.abs(statistics.values).max(1), _ROOM_FOR_ACTIVATIONS))
    for node, position in network.terms:
        scales = scale_of[network.tensors[node.output].ravel()]
        peak = np.abs(view.parameter(node, position).wide()).max()
        np.minimum.at(high, scales, room_above(scales, peak, _ROOM_FOR_CONSTANTS))
    for layer, (rows, columns, magnitudes) in entries.items():
        outputs, inputs = scale_of[layer.outputs], scale_of[layer.inputs]
        np.minimum.at(high, outputs, room_above(outputs, np.abs(layer.bias), _ROOM_FOR_CONSTANTS))
        # A weight moves with two scales, and each gets half of its room.
        outputs, inputs = outputs[rows], inputs[columns]
        up = np.minimum(*(room_above(each, magnitudes, _ROOM_FOR_CONSTANTS) for each in (outputs, inputs))) / 2
        down = (np.log(magnitudes) - np.maximum(smallest[outputs], smallest[inputs])) / 2
        # A subnormal weight holds back only a row or a column that has no larger one.
        by_row, by_column = (
            np.where(down >= 0, down, np.where(_leads(each, magnitudes), 0, np.inf)) for each in (rows, columns)
        )
        np.minimum.at(high, np.r_[outputs, inputs], np.r_[up, by_column])
        np.maximum.at(low, np.r_[outputs, inputs], -np.r_[by_row, up])
    low[scale_of[FOREIGN]] = high[scale_of[FOREIGN]] = 0
    return Limits(low, high)


def _leads(lines: Array, magnitudes: Array) -> Array:
    """Which magnitudes are the largest of their row or column, and not zero."""
    peaks = np.zeros(lines.max() + 1)
    np.maximum.at(peaks, lines, magnitudes)
    return np.asarray((magnitudes == peaks[lines]) & (magnitudes > 0))


def when_closed(view: View, network: Network, may_prove: bool) -> dict[Crossing, Limits]:
    """The limits of each crossing's channels if nothing is added for it.

    Clip(s * x, 0, c) = s * Clip(x, 0, c)  for a channel whose x and s * x both stay below c, whatever the input.
    """
    graph, found = view.index.root, {}
    has_clip = any(each.ceiling for each in network.crossings)
    ranges = ValueRanges(view.index, view.constants) if has_clip and may_prove else None
    for crossing in network.crossings:
        low, high = np.zeros((2, len(crossing.channels)))
        shape, known = (
            network.tensors[crossing.node.output].shape,
            ranges.of(graph, crossing.node.input(0)) if ranges else None,
        )
        if crossing.ceiling and known is not None and known.high.shape == shape[len(shape) - known.high.ndim :]:
            margin = max(_MARGIN, 8 * FLOATS[view.shapes.elem_type(graph, crossing.node.output)].epsilon)
            top = np.broadcast_to(known.high + margin * (np.abs(known.low) + np.abs(known.high)), shape).ravel()
            is_proven = top < crossing.ceiling
            low[is_proven], high[is_proven] = -np.inf, np.log(crossing.ceiling / np.maximum(top[is_proven], 0))
        found[crossing] = Limits(low, high)
    return found


def narrowed(
    limits: Limits, network: Network, closed: Mapping[Crossing, Limits], opened: Container[Crossing]
) -> Limits:
    low, high = limits.low.copy(), limits.high.copy()
    for crossing, own in closed.items():
        if crossing not in opened:
            np.maximum.at(low, network.scale_of[crossing.channels], own.low)
            np.minimum.at(high, network.scale_of[crossing.channels], own.high)
    return Limits(low, high)


def below_saturation(network: Network, logs: Array, limits: Limits) -> Limits:
    """Without VNNI, x86 adds two products of a pixel and a weight in 16 bits, and that sum saturates. Only a layer that
    reads an image meets two neighbouring values near 255 often. So in such a layer, keep

        |W[o, 2k] + W[o, 2k + 1]| <= the layer's peak,  with the taps in channels-last order.

    One row, for which that holds anyway, is fixed where it makes that peak.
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
        peak = np.log(singles * np.exp(logs[scales])).max()
        at_peak, at_most = peak - np.log(singles), peak - np.log(pairs)
        can_hold = (at_peak <= at_most + 0.01) & (at_peak <= high[scales])
        if can_hold.any():
            holder = np.where(can_hold, at_peak - logs[scales], np.inf).argmin()
            at_most[holder] = low[scales[holder]] = at_peak[holder]
            np.minimum.at(high, scales, np.maximum(at_most, low[scales]))
    return Limits(low.clip(*limits), high.clip(*limits))
