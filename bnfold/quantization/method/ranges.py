"""Calibrates each quantized activation's range: its extremes on the calibration samples, plus headroom.

Minimizing the tensor's own squared error does no better, because that can't tell whether a later operator, such as a
Relu6, clips an outlier anyway.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import inf, log
from typing import NamedTuple

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import attribute
from bnfold.quantization.calibration import Summaries
from bnfold.quantization.network import Network
from bnfold.quantization.plan import Plan, Range

_STEPS = 255
# Below this, the magnitude of x * Sigmoid(x) is under 0.007, so it counts as flat.
_SILU_FLAT = -7.0


class UsefulRange(NamedTuple):
    """The bounds beyond which a tensor's values don't matter. A bound is a scalar or a per-channel array."""

    low: Array | float
    high: Array | float


class Extremes:
    """Observes the lowest and the highest value of each quantized activation, in each batch."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._bounds = {name: bounds_of(plan.network, name) for name in plan.all_int8.sources.values()}
        self._batches: dict[str, list[tuple[float, float, int]]] = {name: [] for name in self._bounds}
        self._by_sample: dict[str, dict[int, Range]] = {name: {} for name in self._bounds}
        self.summaries: Summaries = {name: partial(_extremes, bounds) for name, bounds in self._bounds.items()}

    def add(self, found: Mapping[str, tuple[Range, int, tuple[int, ...]]]) -> None:
        for name, (extremes, values, samples) in found.items():
            self._batches[name].append((*extremes, values))
            self._by_sample[name] |= dict.fromkeys(samples, extremes)

    def with_ranges(self) -> Plan:
        """Return the plan with its ranges: the observed extremes plus headroom, within each tensor's useful bounds."""
        ranges = {}
        for name, (low, high) in self._bounds.items():
            extremes = np.array(self._batches[name] or [(0, 0, 1)])
            ranges[name] = _range(extremes, Range(float(np.min(low)), float(np.max(high))))
        return replace(self._plan, seen=self._by_sample, widest=ranges, ranges=ranges)


def finite_peak(values: Array) -> float:
    """The largest magnitude among a tensor's finite values, or 0 if it has none."""
    peak = max(values.max(initial=0), -values.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(values).max(initial=0, where=np.isfinite(values)))


def _extremes(bounds: UsefulRange, values: Array, batch: Batch) -> tuple[Range, int, tuple[int, ...]]:
    """Return a tensor's finite minimum and maximum in a batch, its count of nonzeros, and the batch's sample indices.

    Zeros are not counted, since they are rounded exactly.
    """
    if np.ndim(bounds.low):
        values = values.clip(*bounds)
    low, high = values.min(initial=0), values.max(initial=0)
    if not np.isfinite(high - low):
        finite = values[np.isfinite(values)]
        low, high = finite.min(initial=0), finite.max(initial=0)
    return Range(float(low), float(high)), int(np.count_nonzero(values != 0)), batch.numbers


def _range(batches: Array, bounds: Range) -> Range:
    """Choose a range with the headroom that minimizes the expected error. Each row of `batches` is (min, max, count).

    With headroom h at one end, rounding adds (width + h)^2 / (12 * 255^2) to each value's squared error. The batches'
    extremes have a roughly exponential tail, with some scale b. If `count` values were seen, clipping adds 2 * b^2 *
    exp(-h / b) / count. The sum is smallest at h = b * log(12 * 255^2 * b / (count * width)).
    """
    lows, highs = (batches[:, end].clip(*bounds) for end in (0, 1))
    if not (width := highs.max() - lows.min()):
        return Range(0, min(1.0, bounds.high) or 1.0)  # the tensor was always zero on these samples

    def headroom(extremes: Array) -> float:
        tail = float(extremes.std()) * 6**0.5 / np.pi
        return tail * max(0, log(12 * _STEPS**2 * tail / (batches[:, 2].sum() * width))) if tail else 0

    return Range(
        max(float(lows.min()) - headroom(lows), bounds.low), min(float(highs.max()) + headroom(highs), bounds.high)
    )


def bounds_of(network: Network, name: str) -> UsefulRange:
    """The widest range that is worth quantizing a tensor to.

    Values outside it either can't occur, as after a Sigmoid, or give the same result as the bound, as before a Relu6.
    """
    readers = network.readers(name)
    if len(readers) == 1 and (factors := network.positive_factors(readers[0])) is not None:
        low, high = bounds_of(network, readers[0].outputs[0])
        return UsefulRange(low / factors, high / factors)
    low, high = _produced_within(network, name)
    lows, highs = zip(*(_read_within(network, name) or [(-inf, inf)]), strict=True)
    return UsefulRange(min(0, max(low, min(lows))), max(0, min(high, max(highs))))


def _produced_within(network: Network, name: str) -> tuple[float, float]:
    """The bounds that a tensor's producer guarantees."""
    if network.row_scaling(name):
        return -1, 1
    producer = network.flow.producers.get(name)
    if producer and producer.op in ("HardSigmoid", "Sigmoid", "Softmax"):
        return 0, 1
    bounds = network.clamp_bounds(producer) if producer else None
    return bounds or (-inf, inf)


def _read_within(network: Network, name: str) -> list[tuple[float, float]]:
    """For each reader of a tensor, the interval outside of which the reader's output no longer changes."""
    readers = network.readers(name)
    found: dict[Step, tuple[float, float]] = {}
    for step in readers:
        if step.op == "HardSigmoid":
            slope, offset = attribute(step.proto, "alpha", 0.2), attribute(step.proto, "beta", 0.5)
            found[step] = (-offset / slope, (1 - offset) / slope) if slope > 0 else (-inf, inf)
        elif step.op == "HardSwish":
            found[step] = -3, inf
        elif step.op == "Sigmoid" and (products := network.readers(step.outputs[0])) and set(products) <= set(readers):
            found[step] = _SILU_FLAT, inf
        elif step.reads[0] == name and (bounds := network.clamp_bounds(step)):
            found[step] = bounds
    # x * gate(x) is flat at the low end, where its gate is.
    for step in readers:
        gates = [network.flow.producers.get(other) for other in step.reads if other != name] if step.op == "Mul" else []
        if gates and gates[0] in found and gates[0].op in ("HardSigmoid", "Sigmoid"):
            found[step] = found[gates[0]][0], inf
    return [found.get(step, (-inf, inf)) for step in readers]
