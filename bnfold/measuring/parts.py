"""Splits an output that joins different quantities, such as boxes and scores, into parts that are measured apart."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import REARRANGING
from bnfold.graph.analysis.qdq import computing_step
from bnfold.graph.dtypes import Array
from bnfold.measuring.classes import PROBABILITIES
from bnfold.measuring.signal import GAP, NONZERO, OUTSIDE_UNIT, deviations, signal_of, variance_of
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import StagedRunner

_MOVES = REARRANGING | {"Cast", "Compress", "Concat", "GatherElements", "GatherND"}
# More pieces than this are a list of like things, such as the steps of a sequence.
_MOST_PARTS = 16
# Fewer values than this tell nothing of a channel's size.
_FEWEST_VALUES = 3
# Marks must differ from the 0 and 1 that a Concat may add as constants, and must fit in int8.
_FIRST_MARK = 32

# For each axis that may have parts, the indices at which a new part starts.
Cuts = dict[int, list[int]]


class Part(NamedTuple):
    axis: int
    start: int
    stop: int

    @property
    def slices(self) -> tuple[slice, ...]:
        return *[slice(None)] * self.axis, slice(self.start, self.stop)


def choose_parts(sums: Mapping[int, Array], cuts: Cuts | None) -> list[Part]:
    """From the graph's cuts or else from the channels' sizes, on the axis whose parts differ most in size.

    `sums` has the `channel_sums` of each axis that may have parts.
    """
    if cuts is None:
        return []
    cuts = {axis: cuts[axis] for axis in cuts if axis in sums}
    cuts = cuts or {axis: _cuts_between_sizes(channels) for axis, channels in sums.items()}
    choices = [_split(axis, sums[axis], starts) for axis, starts in cuts.items() if starts]

    def spread(parts: Sequence[Part]) -> float:
        powers = [variance_of(sums[part.axis][:, part.start : part.stop]) for part in parts]
        return max(powers) / min(powers)

    return max(filter(None, choices), key=spread, default=[])


def _split(axis: int, sums: Array, cuts: Sequence[int]) -> list[Part]:
    """A part that is always zero, such as a batch index, has no signal to measure against."""
    parts = (Part(axis, *ends) for ends in pairwise([0, *cuts, sums.shape[1]]))
    return [part for part in parts if signal_of(sums[:, part.start : part.stop])]


def _cuts_between_sizes(sums: Array) -> list[int]:
    """Where neighbouring channels belong to groups whose deviations lie far apart."""
    squares = deviations(sums)
    known = np.flatnonzero((sums[NONZERO] >= _FEWEST_VALUES) & (squares > 0))
    sizes = np.sqrt(squares[known] / sums[NONZERO, known])
    # Channels within 0 and 1 may be the probabilities of common and of rare classes, so they count as one size.
    is_unit = sums[OUTSIDE_UNIT, known] == 0
    sizes[is_unit] = sizes[is_unit].max(initial=0)
    ordered = np.sort(sizes)
    groups = np.searchsorted(ordered[1:][ordered[1:] > GAP * ordered[:-1]], sizes, side="right")
    # A few quiet channels among many, as in an embedding, are no quantity of their own.
    for group in range(groups.max(initial=0)):
        if np.count_nonzero(groups == group) * _MOST_PARTS < len(groups):
            groups[groups == group] += 1
    cuts: list[int] = known[1:][np.diff(groups) != 0].tolist()
    return cuts if len(cuts) < _MOST_PARTS else []


def cuts_in_graph(runner: StagedRunner, feeds: Values, names: Sequence[str]) -> dict[str, Cuts | None]:
    """For each tensor, where the inputs of a Concat meet in it. None if it holds the classes of a Softmax or Sigmoid.

    The tensors that are joined are replaced by marks, and the steps that only move values are run on those.
    """
    flow, found = runner.flow, dict[str, Cuts | None]()
    tails = {name: _tail(flow, name) for name in names}
    joined = {name: tail for name, tail in tails.items() if any(step.op == "Concat" for step in tail[0])}
    reads = {name for steps, _ in joined.values() for step in steps for name in step.reads}
    values = runner.values_of(feeds, (name for name in reads if not flow.is_constant(name))) if reads else {}
    for name, (steps, sources) in tails.items():
        found[name] = {}
        if name in joined and all(isinstance(values[source], np.ndarray) for source in sources):
            marks = _marks(flow, {source: values[source] for source in sources})
            result = runner.engine.evaluate(flow, steps, [name], values | marks, runner.precision)[name]
            found[name] = _cuts(result) if isinstance(result, np.ndarray) else {}
        if not found[name] and sources and all(_operator(flow, source) in PROBABILITIES for source in sources):
            found[name] = None
    return found


def _tail(flow: Dataflow, output: str) -> tuple[list[Step], list[str]]:
    """The steps that only move values on their way to an output, and the tensors that those values come from."""
    steps, sources, pending = set[Step](), dict[str, None](), [output]
    while pending:
        step = flow.producers.get(name := pending.pop())
        if step is None or step.op not in _MOVES:
            if not flow.is_constant(name):
                sources[name] = None
        elif step not in steps:
            steps.add(step)
            pending += reversed(step.reads if step.op == "Concat" else step.reads[:1])
    return sorted(steps, key=lambda step: step.position), list(sources)


def _marks(flow: Dataflow, sources: Mapping[str, Array]) -> Values:
    """Tensors that differ only in their height and width are one quantity at several scales, and share a mark."""
    seen, kinds, marks = Counter[object](), dict[object, int](), Values()
    for name, value in sources.items():
        op = _operator(flow, name)
        seen[op, value.shape] += 1
        kind = op, value.shape[:2] if value.ndim > 3 else value.shape, seen[op, value.shape]
        marks[name] = np.full_like(value, _FIRST_MARK + kinds.setdefault(kind, len(kinds)) % (128 - _FIRST_MARK))
    return marks


def _operator(flow: Dataflow, name: str) -> str:
    step = computing_step(flow, name)
    return step.op if step else ""


def _cuts(marks: Array) -> Cuts:
    found = {}
    for axis in range(1, marks.ndim):
        rows = np.moveaxis(marks, axis, 0)
        starts = 1 + np.flatnonzero((rows[1:] != rows[:-1]).any(tuple(range(1, marks.ndim))))
        if 0 < len(starts) < _MOST_PARTS:
            found[axis] = starts.tolist()
    return found
