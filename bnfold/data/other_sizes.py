"""Makes samples of other sizes from the user's own, by repeating or cropping them along the model's dynamic axes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from bnfold.data.batch import Batch, joined
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.signature import declared, fed_inputs
from bnfold.runtime.sessions import DoesNotRunError

# A sample gets about four times or a quarter of its values. The second factor is for a limit on the length.
_LARGER, _SMALLER = (4, 2), (1 / 4, 1 / 2)

_Result = TypeVar("_Result")
# An input, and one of its axes.
_Place = tuple[str, int]


def dynamic_axes(flow: Dataflow, batch: Batch) -> list[list[_Place]]:
    """The inputs' axes of any size, other than the sample axes. Those that have one name are grouped."""
    groups: dict[object, list[_Place]] = defaultdict(list)
    for value in fed_inputs(flow.model.proto):
        shape, needed = batch.shapes[value.name], Consumers(flow).shape(value.name)
        for axis, stated in enumerate(declared(value)[1] or [None] * len(shape)):
            if not isinstance(stated, int) and axis != batch.axes.get(value.name) and not needed.size(axis, len(shape)):
                groups[stated or shape[axis]].append((value.name, axis))
    return list(groups.values())


def at_other_sizes(
    flow: Dataflow, batches: Sequence[Batch], run: Callable[[Batch], _Result]
) -> Iterator[dict[int, _Result]]:
    """For a larger and a smaller size, what `run` gives for each batch that the model takes so, by its position.

    All dynamic axes change together or, if the model doesn't run then, one group at a time.
    """
    groups = dynamic_axes(flow, batches[0])
    together = [place for group in groups for place in group]
    for factors in (_LARGER, _SMALLER):
        if groups and (found := _at_first_size_that_runs(batches, together, factors, run)):
            yield found
        elif len(groups) > 1:
            yield from filter(None, (_at_first_size_that_runs(batches, group, factors, run) for group in groups))


def large_batch(batches: Sequence[Batch], size: int) -> Batch:
    """One batch of that size, of the first batch's samples and of those that can be fed with them."""
    whole = joined([batch for batch in batches if batches[0].can_join(batch)])
    return whole.take(np.arange(size) % whole.count)


def _at_first_size_that_runs(
    batches: Sequence[Batch], places: Sequence[_Place], factors: Sequence[float], run: Callable[[Batch], _Result]
) -> dict[int, _Result]:
    has_several_axes = max(Counter(name for name, _ in places).values()) > 1
    for factor in factors[has_several_axes:]:
        found = {}
        for position, batch in enumerate(batches):
            if (resized := _resized(batch, places, factor)).shapes != batch.shapes:
                with suppress(DoesNotRunError):
                    found[position] = run(resized)
        if found:
            return found
    return {}


def _resized(batch: Batch, places: Sequence[_Place], factor: float) -> Batch:
    feeds = dict(batch.feeds)
    for name, axis in places:
        if size := feeds[name].shape[axis]:
            feeds[name] = feeds[name].take(np.arange(max(1, int(size * factor))) % size, axis)
    return replace(batch, feeds=feeds)
