"""Runs trials: each quantizes some tensors of a float model, and measures the noise that this adds to the outputs.

The noise from different tensors is nearly additive. The model runs in stages, and a trial starts at the stage of its
first quantized tensor, so only the tensors that pass from one stage to the next are kept in memory.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.dtypes import Array
from bnfold.graph.precision import Precision
from bnfold.graph.proto import NodeProto, with_inputs_renamed
from bnfold.measuring.accumulators import decibels
from bnfold.measuring.outputs import OutputErrors
from bnfold.measuring.reference import Reference
from bnfold.measuring.signal import comparable
from bnfold.measuring.tensor_errors import squared_error
from bnfold.runtime.engine import Engine, Values
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.runners import StagedRunner

# The model is cut into about _STAGES stages. A trial reloads a stage, which copies its weights several times, so a
# stage is also limited to 1 / _WEIGHT_STAGES of the weights.
_STAGES, _WEIGHT_STAGES = 8, 16
# The memory allowed for the tensors that pass between two stages, over all batches.
_HELD_BYTES = 96 << 20
# Several single-threaded sessions in parallel are faster than one multi-threaded session.
THREADS = min(os.cpu_count() or 1, 8)
# The noise-to-signal ratio assigned to a result with a NaN or the wrong shape.
_INVALID_RESULT_NOISE = 1e3

_Trial = TypeVar("_Trial")
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Rounding:
    """A graph edit that simulates quantization: `nodes` compute rounded copies of tensors, for `readers` to use.

    `copies` maps each tensor's name to that of its rounded copy.
    """

    nodes: Sequence[NodeProto]
    copies: Mapping[str, str]
    readers: Collection[Step]


class Measure(Protocol):
    """The function that a trial calls to measure noise."""

    def __call__(self, roundings: Collection[Rounding], weights: Mapping[int, float] | None = None) -> Array:
        """Measure each output part's noise-to-signal ratio, with only these roundings applied.

        Returns the mean over the trial's batches or, if `weights` maps batch indices to factors, the weighted sum.
        """


class NoiseMeter:
    """Measures the noise-to-signal power ratio of each part of each measured tensor.

    The parts and their signal power are determined once, from `references`.
    """

    def __init__(self, references: Sequence[Reference]) -> None:
        self.references = references
        errors = OutputErrors(references[0].setup)
        for reference in references:
            errors.add(reference, reference.values)
        self._levels = [level for level in errors.levels() if level.signal]
        self._tensors = list(dict.fromkeys(level.source.name for level in self._levels))
        samples = sum(reference.batch.count for reference in references)
        self._signals = np.array([level.signal / samples for level in self._levels])

    def noise(self, reference: Reference, results: Mapping[str, Any]) -> Array:
        """Each part's noise per sample in one batch, divided by its mean signal per sample over all batches.

        The batch's own signal is not used, because it may be close to zero.
        """
        pairs = reference.paired_with(results, self._tensors)
        sums = []
        for source, levels in groupby(self._levels, lambda level: level.source):
            expected, actual = pairs[source.name]
            real = reference.real_places(source.name, expected)
            expected, actual = comparable(expected, actual, real, source.shared_axis)
            for level in levels:
                index = level.part.slices if level.part and expected.shape == actual.shape else ()
                sums.append(squared_error(expected[index], actual[index]))
        ratios = np.array(sums) / reference.batch.count / self._signals
        return np.asarray(np.nan_to_num(ratios, nan=_INVALID_RESULT_NOISE).clip(max=_INVALID_RESULT_NOISE))


def worst_db(noise: Array) -> float:
    """The lowest SNR in dB, given each part's noise-to-signal ratio."""
    return decibels(1, float(noise.max(initial=0)))


class Trials:
    """Runs a float model with different sets of roundings, reusing the stages that come before them.

    Every measured tensor must be an output of `flow`. `names` maps the original's names for those tensors to this
    model's, if they differ.

    A rounding takes effect in the steps that read its tensor. To round a graph output, first give it such a step with
    `Dataflow.with_output_steps`.
    """

    def __init__(
        self, flow: Dataflow, meter: NoiseMeter, custom_ops: Sequence[Path], names: Mapping[str, str] | None = None
    ) -> None:
        self._meter = meter
        self._setup = meter.references[0].setup
        outputs = {value.name: name for value, name in zip(flow.graph.output, flow.outputs, strict=True)}
        self._outputs = {name: outputs[names[name] if names else name] for name in meter.references[0].values}
        engine = Engine(custom_ops, loop_seconds(flow.model.file_bytes), runs="in threads")
        steps = len(flow.steps) // _STAGES + 1
        weights = sum(flow.weight_bytes.values()) // _WEIGHT_STAGES + 1
        self._runner = StagedRunner(engine, flow, Precision(), "the model without its roundings", steps, weights)
        values = self._runner.typed(meter.references[0].batch.feeds)
        sizes = [sum(getattr(value, "nbytes", 0) for value in values.values()) for _ in self._stages(0, values)]
        self._most_batches = max(1, _HELD_BYTES // max(1, *sizes))
        self._baseline = cache(self._unrounded)

    def batches(self, most: int) -> list[int]:
        """The indices of up to `most` evenly spaced batches, or fewer if their tensors don't fit in memory."""
        return spread_over(len(self._meter.references), min(most, self._most_batches))

    def run_all(
        self,
        trials: Mapping[_Trial, Collection[Rounding]],
        batches: Sequence[int],
        work: Callable[[_Trial, Measure], _Result],
    ) -> Iterator[tuple[_Trial, _Result]]:
        """Call `work(trial, measure)` for each trial, in graph order, and yield the trial with the result.

        `measure` resumes the model near the trial's first rounding, so `work` must not pass it an earlier rounding.
        """
        values = [self._runner.typed(self._meter.references[batch].batch.feeds) for batch in batches]
        firsts = {trial: first_position(roundings) for trial, roundings in trials.items()}
        pending = deque(sorted(trials, key=firsts.__getitem__))
        runs = list(map(self._stages, batches, values))
        start = 0
        with ThreadPoolExecutor(THREADS) as pool:
            while pending:
                given = {batch: dict(tensors) for batch, tensors in zip(batches, values, strict=True)}
                measure = partial(self._measure, self._baseline, given, start)
                # Advance every batch by one stage, and then run the trials that start in that stage.
                steps, *_ = pool.map(next, runs)
                due_count = sum(firsts[trial] <= steps[-1].position for trial in pending)
                due = [pending.popleft() for _ in range(due_count)]
                yield from zip(due, pool.map(work, due, [measure] * len(due)), strict=True)
                start += len(steps)

    def against_the_original(self, roundings: Collection[Rounding]) -> Array:
        """Measure the noise on all batches against the original model, so that any other difference counts too."""
        references = self._meter.references
        given = {batch: self._runner.typed(reference.batch.feeds) for batch, reference in enumerate(references)}
        return self._measure(references.__getitem__, given, 0, roundings)

    def _stages(
        self, batch: int, values: Values, start: int = 0, edit: Callable[[tuple[Step, ...]], list[Step]] = list
    ) -> Iterator[tuple[Step, ...]]:
        """Run the stages from step `start`, updating `values`. Large outputs are subsampled as they are computed."""
        for steps in self._runner.stages(values, Counter(self._outputs.values()), start, edit):
            for name, output in self._outputs.items():
                if output in values and output not in self._runner.flow.consumers:
                    values[output] = self._setup.subsampled(name, values[output], self._meter.references[batch].batch)
            yield steps

    def _unrounded(self, batch: int) -> Reference:
        """Run the model with no roundings. Trials compare with this, so that only their roundings count as noise."""
        reference = self._meter.references[batch]
        values = self._runner.typed(reference.batch.feeds)
        _exhaust(self._stages(batch, values))
        return reference.with_values({name: values[output] for name, output in self._outputs.items()})

    def _measure(
        self,
        reference_of: Callable[[int], Reference],
        given: Mapping[int, Values],
        start: int,
        roundings: Collection[Rounding],
        weights: Mapping[int, float] | None = None,
    ) -> Array:
        """Run the rest of the model with `roundings`, from step `start` and the `given` values. See `Measure`."""
        counts = {batch: self._meter.references[batch].batch.count for batch in given}
        weights = weights or {batch: count / sum(counts.values()) for batch, count in counts.items()}
        edited = set[Step]()
        noise = []

        @cache
        def edit(steps: tuple[Step, ...]) -> list[Step]:
            result = _with_roundings(roundings, steps)
            edited.update(set(result).difference(steps))
            return result

        for batch, weight in weights.items():
            values = dict(given[batch])
            _exhaust(self._stages(batch, values, start, edit))
            outputs = {name: values[output] for name, output in self._outputs.items()}
            noise.append(weight * self._meter.noise(reference_of(batch), outputs))
        self._runner.engine.close_sessions(edited)
        return np.asarray(np.sum(noise, 0))


def _exhaust(stages: Iterator[object]) -> None:
    deque(stages, maxlen=0)


def first_position(roundings: Collection[Rounding]) -> int:
    """The position of the first step that reads one of the rounded tensors."""
    return min(step.position for rounding in roundings for step in rounding.readers)


def _with_roundings(roundings: Collection[Rounding], steps: tuple[Step, ...]) -> list[Step]:
    """Insert each rounding's nodes before its first reader, and make its readers use the rounded copies."""
    by_reader: dict[Step, list[Rounding]] = {}
    for rounding in roundings:
        for reader in rounding.readers:
            by_reader.setdefault(reader, []).append(rounding)
    edited, computed = list[Step](), set[Rounding]()
    for step in steps:
        needed = by_reader.get(step, [])
        edited += (
            Step(node, step.position) for rounding in needed if rounding not in computed for node in rounding.nodes
        )
        computed.update(needed)
        copies = {name: copy for rounding in needed for name, copy in rounding.copies.items()}
        edited.append(Step(with_inputs_renamed(step.proto, copies), step.position) if needed else step)
    return edited


def spread_over(count: int, most: int) -> list[int]:
    """Choose up to `most` evenly spaced indices below `count`. The first few samples alone might all be alike."""
    return [position * count // min(most, count) for position in range(min(most, count))]
