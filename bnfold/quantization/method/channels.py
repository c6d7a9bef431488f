"""Follows each channel through a network, with the rules of equalizing, and measures its values."""

from collections import Counter
from functools import partial
from math import prod

import numpy as np

from bnfold.data.batch import Batch
from bnfold.fusion.equalization.network import ChannelNetwork
from bnfold.fusion.equalization.statistics import Normal, Statistics, predict
from bnfold.fusion.equalization.ties import find_network
from bnfold.fusion.rewriting.view import View
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import ValueInfoProto
from bnfold.graph.signature import set_sizes
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.ranges import bounds_of
from bnfold.quantization.network import Network

# Room for what other samples will show: a factor on a channel's own peak, and a share of the median channel's.
_OWN_ROOM, _COMMON_ROOM = 1.25, 0.3
# What a peak has above this many times the channel's next one came from one sample, and might come in any channel.
_USUAL_GAP = 1.5


def followed_channels(network: Network) -> tuple[View, ChannelNetwork]:
    """In a copy of the model. No scale reaches a weight that is shared, since each reader would need its own."""
    model = network.model.editable_copy()
    graph = model.proto.graph
    described = (*graph.input, *graph.output, *graph.value_info)
    unranked = network.activations - {value.name for value in described if value.type.tensor_type.HasField("shape")}
    graph.value_info.extend(_with_rank(name, len(network.shapes[name])) for name in sorted(unranked))
    view = View(Index(model), ())
    readers = Counter(weight.name for weights in network.stored_weights.values() for weight in weights)
    for node in view.index.root.nodes:
        if network.is_kept_float(node.proto) or any(readers[name] > 1 for name in node.inputs):
            view.excluded.add(node)
    return view, find_network(view, crosses_activations=False)


def edited_model(view: View) -> Model:
    """The model of `followed_channels`, with what was done to it since."""
    view.index.root.sweep()
    view.index.commit()
    graph = view.index.model.proto.graph
    kept = [
        value for value in graph.value_info if value != _with_rank(value.name, len(value.type.tensor_type.shape.dim))
    ]
    del graph.value_info[:]
    graph.value_info.extend(kept)
    return view.index.model


def _with_rank(name: str, rank: int) -> ValueInfoProto:
    """Shape inference often loses a rank that one run shows."""
    value = ValueInfoProto(name=name)
    value.type.tensor_type.elem_type = FLOAT
    set_sizes(value, (None,) * rank)
    return value


def measured_statistics(network: Network, channels: ChannelNetwork, calibration: Calibration) -> Statistics:
    """A channel's extremes are those that matter to its readers, with room for what the samples didn't show."""
    made = {step.node.output for step in channels.steps} & network.activations
    numbers = {name: own for name, own in channels.tensors.items() if name in made and _fits(own, network.shapes[name])}
    # The two rows of the peaks are how far a channel reaches below and above zero.
    sums, (peaks, next_peaks) = np.zeros((3, channels.count)), np.zeros((2, 2, channels.count))
    for found in calibration.observe(network, {name: partial(_summary, own.shape) for name, own in numbers.items()}):
        summary = np.zeros((5, channels.count))
        for name, own in found.items():
            summary[:, numbers[name].ravel()] = own
        sums += summary[:3]
        peaks, next_peaks = np.maximum(peaks, summary[3:]), np.maximum(next_peaks, np.minimum(peaks, summary[3:]))
    mean, mean_square = sums[1:] / sums[0].clip(1)
    variance = (mean_square - mean**2).clip(0)
    statistics = predict(channels, {name: Normal(mean[own], np.sqrt(variance[own])) for name, own in numbers.items()})
    for name, own in numbers.items():
        at, (low, high) = own.ravel(), bounds_of(network, name)
        limits = [[-np.min(low)], [np.max(high)]]
        below, above = _with_room(np.minimum(peaks[:, at], limits), np.minimum(next_peaks[:, at], limits))[..., None]
        statistics.values[at] = np.hstack([statistics.values[at, :-2].clip(-below, above), -below, above])
        # A channel that these samples leave at rest may be as active as the others on the next one.
        statistics.mean[at], statistics.variance[at] = mean[at], variance[at] + np.median(variance[at])
    return statistics


def _fits(numbers: Array, shape: tuple[int, ...]) -> bool:
    return numbers.ndim == len(shape) and all(own in (1, size) for own, size in zip(numbers.shape, shape, strict=True))


def _with_room(peaks: Array, next_peaks: Array) -> Array:
    """No channel passes the tensor's own peak, for which the range has room."""
    rarest = (peaks - _USUAL_GAP * next_peaks).max(1, keepdims=True).clip(0)
    reach = _OWN_ROOM * peaks + _COMMON_ROOM * np.median(peaks, 1, keepdims=True) + rarest
    return np.asarray(np.minimum(reach, peaks.max(1, keepdims=True)))


def _summary(shape: tuple[int, ...], values: Array, _: Batch) -> Array:
    """For each channel: the count, the sum, the sum of squares, and how far it reaches below and above zero."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    rows = np.moveaxis(values, axes, range(len(axes))).reshape(prod(shape), -1)
    sums = np.full(len(rows), rows.shape[1]), np.einsum("ij->i", rows), np.einsum("ij,ij->i", rows, rows)
    return np.asarray(np.nan_to_num([*sums, -rows.min(1, initial=0), rows.max(1, initial=0)], posinf=0, neginf=0))
