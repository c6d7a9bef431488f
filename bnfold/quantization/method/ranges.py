"""Gives each quantized activation its range.

A range starts from the samples' extremes. Minimizing the tensor's own squared error does no better, because that
can't tell whether a later operator, such as a Relu6, cuts an outlier off anyway.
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
# Below this, x * Sigmoid(x) is under 0.007.
_SILU_FLAT = -7.0


class UsefulRange(NamedTuple):
    """Each is one number, or has one for each channel, shaped to broadcast against the tensor."""

    low: Array | float
    high: Array | float


class Extremes:
    """Observes the lowest and the highest value of each quantized activation, in each batch."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._bounds = plan, {name: bounds_of(plan.network, name) for name in plan.full.sources.values()}
        self._batches: dict[str, list[tuple[float, float, int]]] = {name: [] for name in self._bounds}
        self._by_sample: dict[str, dict[int, Range]] = {name: {} for name in self._bounds}
        self.summaries: Summaries = {name: partial(_extremes, bounds) for name, bounds in self._bounds.items()}

    def add(self, found: Mapping[str, tuple[Range, int, tuple[int, ...]]]) -> None:
        for name, (extremes, values, samples) in found.items():
            self._batches[name].append((*extremes, values))
            self._by_sample[name] |= dict.fromkeys(samples, extremes)

    def with_ranges(self) -> Plan:
        """Each range has the samples' extremes and room for other samples, as far as its readers can tell."""
        ranges = {}
        for name, (low, high) in self._bounds.items():
            extremes = np.array(self._batches[name] or [(0, 0, 1)])
            ranges[name] = _range(extremes, Range(float(np.min(low)), float(np.max(high))))
        return replace(self._plan, seen=self._by_sample, widest=ranges, ranges=ranges)


def _extremes(bounds: UsefulRange, values: Array, batch: Batch) -> tuple[Range, int, tuple[int, ...]]:
    """Also returns the number of values, and the batch's samples."""
    if np.ndim(bounds.low):
        values = values.clip(*bounds)
    low, high = values.min(initial=0), values.max(initial=0)
    if not np.isfinite(high - low):
        finite = values[np.isfinite(values)]
        low, high = finite.min(initial=0), finite.max(initial=0)
    return Range(float(low), float(high)), values.size, batch.numbers


def _range(pieces: Array, bounds: Range) -> Range:
    """With h more at one end, rounding adds (width + h)^2 / (12 * 255^2) to each value's squared error.

    The pieces' extremes have about an exponential tail, of some scale b. If `count` values were seen, clipping adds
    2 * b^2 * exp(-h / b) / count. The sum is least at h = b * log(12 * 255^2 * b / (count * width)).
    """
    lows, highs = (pieces[:, end].clip(*bounds) for end in (0, 1))
    if not (width := highs.max() - lows.min()):
        return Range(0, min(1.0, bounds.high) or 1.0)  # a branch that these samples leave at zero

    def room(extremes: Array) -> float:
        tail = float(extremes.std()) * 6**0.5 / np.pi
        return tail * max(0, log(12 * _STEPS**2 * tail / (pieces[:, 2].sum() * width))) if tail else 0

    return Range(max(float(lows.min()) - room(lows), bounds.low), min(float(highs.max()) + room(highs), bounds.high))


def bounds_of(network: Network, name: str) -> UsefulRange:
    """What the tensor can't exceed, or what makes no difference to its readers."""
    readers, producer = network.readers(name), network.flow.producers.get(name)
    if len(readers) == 1 and (factors := network.positive_factors(readers[0])) is not None:
        low, high = bounds_of(network, readers[0].outputs[0])
        return UsefulRange(low / factors, high / factors)
    own = network.clamp_bounds(producer) if producer else None
    own = (0, 1) if producer and producer.op in ("HardSigmoid", "Sigmoid", "Softmax") else own
    own = (-1, 1) if network.row_scaling(name) else own
    lows, highs = zip(*(_read_within(network, name) or [(-inf, inf)]), strict=True)
    low, high = own or (-inf, inf)
    return UsefulRange(min(0, max(low, min(lows))), max(0, min(high, max(highs))))


def _read_within(network: Network, name: str) -> list[tuple[float, float]]:
    """For each reader, the interval outside which it is constant."""
    readers, found = network.readers(name), dict[Step, tuple[float, float]]()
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
    for step in readers:
        gates = [network.flow.producers.get(other) for other in step.reads if other != name] if step.op == "Mul" else []
        if gates and gates[0] in found and gates[0].op in ("HardSigmoid", "Sigmoid"):
            found[step] = found[gates[0]][0], inf
    return [found.get(step, (-inf, inf)) for step in readers]
