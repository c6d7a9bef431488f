"""Measures the noise that rounding some tensors of a float model puts on its outputs. Such noise nearly adds up.

The model runs in stages, and a trial starts at the stage of its first rounded tensor. So only the tensors that cross
one stage's border are held.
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

# A trial loads one stage anew, which copies its weights several times over, so heavy stages are cut shorter.
_STAGES, _WEIGHT_STAGES = 8, 16
# For the tensors that cross a stage's border, in all batches together.
_HELD_BYTES = 96 << 20
# Sessions with one thread each, side by side, are faster than one session with all threads.
THREADS = min(os.cpu_count() or 1, 8)
# Stands for a NaN or another shape: noise this many times the signal.
_RUINED = 1e3

_Trial = TypeVar("_Trial")
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Rounding:
    """`nodes` compute rounded copies of tensors, and `readers` read those in their place. `copies` has their names."""

    nodes: Sequence[NodeProto]
    copies: Mapping[str, str]
    readers: Collection[Step]


class Measure(Protocol):
    def __call__(self, roundings: Collection[Rounding], weights: Mapping[int, float] | None = None) -> Array:
        """Each part's noise over its signal, with these roundings and no others.

        It is the mean over the trial's batches or, with `weights` for some of those, their weighted sum.
        """


class NoiseMeter:
    """Gives one figure for each part of each measured tensor: the noise's power over the signal's."""

    def __init__(self, references: Sequence[Reference]) -> None:
        """The parts and their signal are those of these batches."""
        self.references, errors = references, OutputErrors(references[0].forms)
        for reference in references:
            errors.add(reference, reference.values)
        self._levels = [level for level in errors.levels() if level.signal]
        self._tensors = list(dict.fromkeys(level.source.name for level in self._levels))
        samples = sum(reference.batch.count for reference in references)
        self._signals = np.array([level.signal / samples for level in self._levels])

    def noise(self, reference: Reference, results: Mapping[str, Any]) -> Array:
        """For each sample of one batch, against the mean signal: a few samples may give a part almost none."""
        pairs, sums = reference.beside(results, self._tensors), []
        for source, levels in groupby(self._levels, lambda level: level.source):
            expected, actual = pairs[source.name]
            real = reference.real_places(source.name, expected)
            expected, actual = comparable(expected, actual, real, source.shared_axis)
            for level in levels:
                index = level.part.slices if level.part and expected.shape == actual.shape else ()
                sums.append(squared_error(expected[index], actual[index]))
        ratios = np.array(sums) / reference.batch.count / self._signals
        return np.asarray(np.nan_to_num(ratios, nan=_RUINED).clip(max=_RUINED))


def worst_db(noise: Array) -> float:
    return decibels(1, float(noise.max(initial=0)))


class Trials:
    def __init__(
        self, flow: Dataflow, meter: NoiseMeter, custom_ops: Sequence[Path], names: Mapping[str, str] | None = None
    ) -> None:
        """An output can be rounded only if a step of `flow` reads it: see `Dataflow.with_output_steps`.

        Every measured tensor must be an output. `names` has its name in this model, if that is not the original's.
        """
        self._meter, self._forms = meter, meter.references[0].forms
        outputs = {value.name: name for value, name in zip(flow.graph.output, flow.outputs, strict=True)}
        self._outputs = {name: outputs[names[name] if names else name] for name in meter.references[0].values}
        engine = Engine(custom_ops, loop_seconds(flow.model.file_bytes), runs="in threads")
        steps, weights = len(flow.steps) // _STAGES + 1, sum(flow.weight_bytes.values()) // _WEIGHT_STAGES + 1
        self._runner = StagedRunner(engine, flow, Precision(), "the model without its roundings", steps, weights)
        values = self._runner.typed(meter.references[0].batch.feeds)
        sizes = [sum(getattr(value, "nbytes", 0) for value in values.values()) for _ in self._stages(0, values)]
        self._most_batches = max(1, _HELD_BYTES // max(1, *sizes))
        self._baseline = cache(self._unrounded)

    def batches(self, most: int) -> list[int]:
        """The positions of up to that many of the meter's batches, as far as their tensors fit in memory."""
        return spread_over(len(self._meter.references), min(most, self._most_batches))

    def each(
        self,
        trials: Mapping[_Trial, Collection[Rounding]],
        batches: Sequence[int],
        work: Callable[[_Trial, Measure], _Result],
    ) -> Iterator[tuple[_Trial, _Result]]:
        """Call `work` for each trial. It may measure any roundings whose readers come no earlier than the trial's."""
        values = [self._runner.typed(self._meter.references[batch].batch.feeds) for batch in batches]
        firsts = {trial: first_position(roundings) for trial, roundings in trials.items()}
        pending, start, runs = (
            deque(sorted(trials, key=firsts.__getitem__)),
            0,
            list(map(self._stages, batches, values)),
        )
        with ThreadPoolExecutor(THREADS) as pool:
            while pending:
                given = {batch: dict(tensors) for batch, tensors in zip(batches, values, strict=True)}
                measure = partial(self._measure, self._baseline, given, start)
                steps, *_ = pool.map(next, runs)
                due = [pending.popleft() for _ in range(sum(firsts[trial] <= steps[-1].position for trial in pending))]
                yield from zip(due, pool.map(work, due, [measure] * len(due)), strict=True)
                start += len(steps)

    def against_the_original(self, roundings: Collection[Rounding]) -> Array:
        """On all batches. Any other difference from the original counts too."""
        references = self._meter.references
        given = {batch: self._runner.typed(reference.batch.feeds) for batch, reference in enumerate(references)}
        return self._measure(references.__getitem__, given, 0, roundings)

    def _stages(
        self, batch: int, values: Values, start: int = 0, edit: Callable[[tuple[Step, ...]], list[Step]] = list
    ) -> Iterator[tuple[Step, ...]]:
        """Keeps only the outputs that are measured, and of those only the rows that are."""
        for steps in self._runner.stages(values, Counter(self._outputs.values()), start, edit):
            for name, output in self._outputs.items():
                if output in values and output not in self._runner.flow.consumers:
                    values[output] = self._forms.thinned(name, values[output], self._meter.references[batch].batch)
            yield steps

    def _unrounded(self, batch: int) -> Reference:
        """The model without roundings takes the original's place, so that no other difference counts as noise."""
        reference = self._meter.references[batch]
        deque(self._stages(batch, values := self._runner.typed(reference.batch.feeds)), 0)
        return reference.with_values({name: values[output] for name, output in self._outputs.items()})

    def _measure(
        self,
        reference_of: Callable[[int], Reference],
        given: Mapping[int, Values],
        start: int,
        roundings: Collection[Rounding],
        weights: Mapping[int, float] | None = None,
    ) -> Array:
        counts = {batch: self._meter.references[batch].batch.count for batch in given}
        weights = weights or {batch: count / sum(counts.values()) for batch, count in counts.items()}
        edited, noise = set[Step](), []

        @cache
        def edit(steps: tuple[Step, ...]) -> list[Step]:
            edited.update(set(result := _with_roundings(roundings, steps)).difference(steps))
            return result

        for batch, weight in weights.items():
            deque(self._stages(batch, values := dict(given[batch]), start, edit), 0)
            outputs = {name: values[output] for name, output in self._outputs.items()}
            noise.append(weight * self._meter.noise(reference_of(batch), outputs))
        self._runner.engine.close_sessions(edited)
        return np.asarray(np.sum(noise, 0))


def first_position(roundings: Collection[Rounding]) -> int:
    return min(step.position for rounding in roundings for step in rounding.readers)


def _with_roundings(roundings: Collection[Rounding], steps: tuple[Step, ...]) -> list[Step]:
    by_reader: dict[Step, list[Rounding]] = {}
    for rounding in roundings:
        for reader in rounding.readers:
            by_reader.setdefault(reader, []).append(rounding)
    edited, computed = list[Step](), set[Rounding]()
    for step in steps:
        own = by_reader.get(step, [])
        edited += (Step(node, step.position) for rounding in own if rounding not in computed for node in rounding.nodes)
        computed.update(own)
        copies = {name: copy for rounding in own for name, copy in rounding.copies.items()}
        edited.append(Step(with_inputs_renamed(step.proto, copies), step.position) if own else step)
    return edited


def spread_over(count: int, most: int) -> list[int]:
    """Up to `most` of `count` positions, evenly spaced: the first samples of a user's data may all be of one kind."""
    return [position * count // min(most, count) for position in range(min(most, count))]
