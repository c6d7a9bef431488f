"""Splits an output that concatenates different quantities, such as boxes and scores, so each is measured separately."""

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
# More pieces than this are taken for a list of similar items, such as the steps of a sequence, and not split.
_MOST_PARTS = 16
# A channel needs this many nonzero values for its magnitude to be estimated.
_FEWEST_VALUES = 3
# The first marker value (see `cuts_in_graph`). Markers must fit in int8, and differ from the 0 and 1 that a Concat may
# add as constants.
_FIRST_MARK = 32

# For each axis that may have parts, the indices at which a new part starts.
Cuts = dict[int, list[int]]


class Part(NamedTuple):
    """The index range from `start` to `stop` on one axis of a tensor."""

    axis: int
    start: int
    stop: int

    @property
    def slices(self) -> tuple[slice, ...]:
        return *[slice(None)] * self.axis, slice(self.start, self.stop)


def choose_parts(sums: Mapping[int, Array], cuts: Cuts | None) -> list[Part]:
    """Choose how to split a tensor into parts.

    `cuts` gives the boundaries between a Concat's inputs. If it is empty, the tensor is split where the channels'
    magnitudes jump. If it is None, the tensor is not split.

    `sums` holds the `channel_sums` of each candidate axis. The axis whose parts differ most in variance is chosen.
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
    """Split an axis at `cuts`. Parts that are always zero, such as a batch index, have no signal and are dropped."""
    parts = (Part(axis, *ends) for ends in pairwise([0, *cuts, sums.shape[1]]))
    return [part for part in parts if signal_of(sums[:, part.start : part.stop])]


def _cuts_between_sizes(sums: Array) -> list[int]:
    """The indices at which the channels' standard deviation jumps from one group of magnitudes to another."""
    squares = deviations(sums)
    known = np.flatnonzero((sums[NONZERO] >= _FEWEST_VALUES) & (squares > 0))
    sizes = np.sqrt(squares[known] / sums[NONZERO, known])
    # Channels between 0 and 1 may be probabilities of common and rare classes, so they all count as one magnitude.
    is_unit = sums[OUTSIDE_UNIT, known] == 0
    sizes[is_unit] = sizes[is_unit].max(initial=0)
    ordered = np.sort(sizes)
    groups = np.searchsorted(ordered[1:][ordered[1:] > GAP * ordered[:-1]], sizes, side="right")
    # A few small channels among many, as in an embedding, are not a separate quantity. They join the next group.
    for group in range(groups.max(initial=0)):
        if np.count_nonzero(groups == group) * _MOST_PARTS < len(groups):
            groups[groups == group] += 1
    cuts: list[int] = known[1:][np.diff(groups) != 0].tolist()
    return cuts if len(cuts) < _MOST_PARTS else []


def cuts_in_graph(runner: StagedRunner, feeds: Values, names: Sequence[str]) -> dict[str, Cuts | None]:
    """For each tensor, find the indices at which one input of a Concat ends and the next begins.

    Each concatenated tensor is filled with its own marker value, and the steps that only move values are run on those.
    A tensor that simply holds the probabilities of a Softmax or Sigmoid maps to None, and is never split.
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
    """The steps before an output that only move values, and the tensors that those values come from."""
    steps = set[Step]()
    sources: dict[str, None] = {}
    pending = [output]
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
    """Replace each tensor by one that is filled with a marker value.

    Tensors that differ only in height and width are the same quantity at several scales, so they share a marker.
    """
    seen = Counter[object]()
    kinds: dict[object, int] = {}
    marks = Values()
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
    """For each axis, the indices at which the marker value changes."""
    found = {}
    for axis in range(1, marks.ndim):
        rows = np.moveaxis(marks, axis, 0)
        starts = 1 + np.flatnonzero((rows[1:] != rows[:-1]).any(tuple(range(1, marks.ndim))))
        if 0 < len(starts) < _MOST_PARTS:
            found[axis] = starts.tolist()
    return found
