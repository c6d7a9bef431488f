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

# The factors for a dynamic axis, tried in order. The second is for a model that limits the length, and for a sample
# with several dynamic axes, so that its number of values changes by about four.
_LARGER, _SMALLER = (4, 2), (1 / 4, 1 / 2)

_Result = TypeVar("_Result")
# An input's name, and one of its axes.
_Place = tuple[str, int]


def dynamic_axes(flow: Dataflow, batch: Batch) -> list[list[_Place]]:
    """Returns the inputs' dynamic axes, other than the sample axes, grouped by their symbolic name or else by size."""
    groups: dict[object, list[_Place]] = defaultdict(list)
    for value in fed_inputs(flow.model.proto):
        shape = batch.shapes[value.name]
        needed = Consumers(flow).shape(value.name)
        for axis, stated in enumerate(declared(value)[1] or [None] * len(shape)):
            if not isinstance(stated, int) and axis != batch.axes.get(value.name) and not needed.size(axis, len(shape)):
                groups[stated or shape[axis]].append((value.name, axis))
    return list(groups.values())


def at_other_sizes(
    flow: Dataflow, batches: Sequence[Batch], run: Callable[[Batch], _Result]
) -> Iterator[dict[int, _Result]]:
    """Calls `run` on the batches at a larger and at a smaller size, and yields the results for each size.

    The results are keyed by the batch's position, and leave out batches that the model refuses. All dynamic axes change
    together or, if the model doesn't run then, one group at a time.
    """
    groups = dynamic_axes(flow, batches[0])
    together = [place for group in groups for place in group]
    for factors in (_LARGER, _SMALLER):
        if groups and (found := _at_first_size_that_runs(batches, together, factors, run)):
            yield found
        elif len(groups) > 1:
            yield from filter(None, (_at_first_size_that_runs(batches, group, factors, run) for group in groups))


def large_batch(batches: Sequence[Batch], size: int) -> Batch:
    """Returns a batch of `size` samples, by repeating those of the first batch and of the batches that can join it."""
    whole = joined([batch for batch in batches if batches[0].can_join(batch)])
    return whole.take(np.arange(size) % whole.count)


def _at_first_size_that_runs(
    batches: Sequence[Batch], places: Sequence[_Place], factors: Sequence[float], run: Callable[[Batch], _Result]
) -> dict[int, _Result]:
    has_several_axes = max(Counter(name for name, _ in places).values()) > 1
    if has_several_axes:
        factors = factors[1:]
    for factor in factors:
        found = {}
        for position, batch in enumerate(batches):
            if (resized := _resized(batch, places, factor)).shapes != batch.shapes:
                with suppress(DoesNotRunError):
                    found[position] = run(resized)
        if found:
            return found
    return {}


def _resized(batch: Batch, places: Sequence[_Place], factor: float) -> Batch:
    """Scales the length of these axes by `factor`, by repeating or cropping the values."""
    feeds = dict(batch.feeds)
    for name, axis in places:
        if size := feeds[name].shape[axis]:
            feeds[name] = feeds[name].take(np.arange(max(1, int(size * factor))) % size, axis)
    return replace(batch, feeds=feeds)
