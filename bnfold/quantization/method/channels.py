"""Finds the channels that must be rescaled by the same factor, and measures each channel's statistics."""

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

# Headroom for unseen data: a factor on the channel's own peak, plus a share of the median channel's peak.
_CHANNEL_HEADROOM, _SHARED_HEADROOM = 1.25, 0.3
# The part of a channel's peak above this multiple of its second highest peak is an outlier from one sample. The same
# outlier could occur in any channel.
_USUAL_GAP = 1.5


def traced_channels(network: Network) -> tuple[View, ChannelNetwork]:
    """Find the channels that must be rescaled together. Returns an editable view of a copy of the model, and them.

    Nodes with shared weights are excluded, since each reader would need a differently scaled copy.
    """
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
    """Return the model with the edits made to `view`, and without the `value_info` that `traced_channels` added."""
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
    """Make a `value_info` entry that gives only a float tensor's rank, which shape inference often can't find."""
    value = ValueInfoProto(name=name)
    value.type.tensor_type.elem_type = FLOAT
    set_sizes(value, (None,) * rank)
    return value


def measured_statistics(network: Network, channels: ChannelNetwork, calibration: Calibration) -> Statistics:
    """Measure each channel's mean, variance and extremes on the calibration samples.

    The extremes are clipped to the values that matter downstream, such as 0 to 6 before a Relu6. Then headroom is added
    for unseen data.
    """
    made = {step.node.output for step in channels.steps} & network.activations
    # For each measured tensor, the numbers of its channels, shaped to broadcast against it.
    numbers_of = {
        name: numbers
        for name, numbers in channels.tensors.items()
        if name in made and _broadcasts_to(numbers, network.shapes[name])
    }
    summaries = {name: partial(_summary, numbers.shape) for name, numbers in numbers_of.items()}
    sums = np.zeros((3, channels.count))
    # The highest and second highest batch peaks. Their two rows are how far a channel reaches below and above zero.
    peaks, next_peaks = np.zeros((2, 2, channels.count))
    for found in calibration.observe(network, summaries):
        summary = np.zeros((5, channels.count))
        for name, tensor_summary in found.items():
            summary[:, numbers_of[name].ravel()] = tensor_summary
        sums += summary[:3]
        peaks, next_peaks = np.maximum(peaks, summary[3:]), np.maximum(next_peaks, np.minimum(peaks, summary[3:]))
    mean, mean_square = sums[1:] / sums[0].clip(1)
    variance = (mean_square - mean**2).clip(0)
    normals = {name: Normal(mean[numbers], np.sqrt(variance[numbers])) for name, numbers in numbers_of.items()}
    statistics = predict(channels, normals)
    for name, numbers in numbers_of.items():
        flat = numbers.ravel()
        low, high = bounds_of(network, name)
        limits = [[-np.min(low)], [np.max(high)]]
        reach = _with_headroom(np.minimum(peaks[:, flat], limits), np.minimum(next_peaks[:, flat], limits))
        below, above = reach[..., None]
        statistics.values[flat] = np.hstack([statistics.values[flat, :-2].clip(-below, above), -below, above])
        statistics.mean[flat] = mean[flat]
        # A channel that is inactive on these samples may be as active as the others on new data.
        statistics.variance[flat] = variance[flat] + np.median(variance[flat])
    return statistics


def _broadcasts_to(numbers: Array, shape: tuple[int, ...]) -> bool:
    return numbers.ndim == len(shape) and all(
        size in (1, full) for size, full in zip(numbers.shape, shape, strict=True)
    )


def _with_headroom(peaks: Array, next_peaks: Array) -> Array:
    """Raise each channel's peak to allow for unseen data, but not above the peak of the whole tensor.

    The whole tensor gets its headroom later, when its range is calibrated.
    """
    rarest = (peaks - _USUAL_GAP * next_peaks).max(1, keepdims=True).clip(0)
    reach = _CHANNEL_HEADROOM * peaks + _SHARED_HEADROOM * np.median(peaks, 1, keepdims=True) + rarest
    return np.asarray(np.minimum(reach, peaks.max(1, keepdims=True)))


def _summary(shape: tuple[int, ...], values: Array, _: Batch) -> Array:
    """For each channel: the count, the sum, the sum of squares, and how far it reaches below and above zero."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    rows = np.moveaxis(values, axes, range(len(axes))).reshape(prod(shape), -1)
    sums = np.full(len(rows), rows.shape[1]), np.einsum("ij->i", rows), np.einsum("ij,ij->i", rows, rows)
    return np.asarray(np.nan_to_num([*sums, -rows.min(1, initial=0), rows.max(1, initial=0)], posinf=0, neginf=0))
