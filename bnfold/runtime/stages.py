"""Runs a whole graph a stage at a time, so that neither all its weights nor all its tensors are in memory at once."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.model.precision import Precision
from bnfold.runtime.engine import Engine, Values

_WEIGHT_BYTES = 1 << 26
_TENSOR_BYTES = 1 << 26
# onnxruntime takes more than linear time to load a long graph.
_MAX_STEPS = 500
# A guess for the first stage: how much larger than the inputs a layer's output may be.
_FIRST_GROWTH = 8


def run_in_stages(
    engine: Engine, flow: Dataflow, values: Values, watched: Counter[str], precision: Precision
) -> Iterator[list[Step]]:
    """Add each stage's results to `values`, and yield its steps.

    A tensor stays in `values` while a later step reads it or `watched` counts it; the caller may lower the counts.
    """
    last_consumer = {name: step.position for step in flow.steps for name in step.reads}
    outputs = set(flow.outputs)
    # Outputs are never dropped, so they are not looked at again: a model may have thousands.
    droppable = [name for name in values if name not in outputs]
    largest, start = _FIRST_GROWTH * _largest(values, list(values)), 0
    measured = int((engine.growth or 0) * sum(getattr(value, "nbytes", 0) for value in values.values()))
    while start < len(flow.steps):
        steps = _next_stage(flow, start, watched, max(1, _TENSOR_BYTES // max(largest, measured)))
        start, end = start + len(steps), steps[-1].position
        wanted = [
            name for step in steps for name in step.outputs if watched[name] or last_consumer.get(name, end) > end
        ]
        values |= engine.evaluate(flow, steps, wanted, values, precision)
        yield steps
        largest = _largest(values, [*droppable, *wanted])
        droppable += [name for name in wanted if name not in outputs]
        for name in droppable:
            if not watched[name] and last_consumer.get(name, end) <= end:
                del values[name]
        droppable = [name for name in droppable if name in values]


def named_tensors(
    engine: Engine, flow: Dataflow, feeds: Values, names: Mapping[str, str], precision: Precision
) -> Iterator[Values]:
    """The wanted tensors, a stage at a time. `names` gives the graph's name for each."""
    values, watched, wanted = dict(feeds), Counter(names.values()), {own: name for name, own in names.items()}
    yield {wanted[own]: value for own, value in feeds.items() if own in wanted}
    for steps in run_in_stages(engine, flow, values, watched, precision):
        made = [own for step in steps for own in step.outputs if own in wanted]
        watched.subtract(made)
        yield {wanted[own]: values[own] for own in made}


def side_by_side(first: Iterator[Values], second: Iterator[Values]) -> Iterator[tuple[str, Any, Any]]:
    """Each name that both runs give, with its two values. The run that is behind goes next, so that few values wait."""
    runs, waiting, unfinished = (first, second), (Values(), Values()), [0, 1]
    while unfinished:
        side = min(unfinished, key=lambda each: len(waiting[each]))
        if (found := next(runs[side], None)) is None:
            unfinished.remove(side)
        waiting[side].update(found or {})
        for name in [name for name in found or () if name in waiting[1 - side]]:
            yield name, waiting[0].pop(name), waiting[1].pop(name)


def run_to_outputs(engine: Engine, flow: Dataflow, feeds: Mapping[str, Any], precision: Precision) -> Values:
    values = dict(feeds)
    for _ in run_in_stages(engine, flow, values, Counter(flow.outputs), precision):
        pass
    return values


def _next_stage(flow: Dataflow, start: int, watched: Counter[str], tensors: int) -> list[Step]:
    """The steps from `start` on, until they read enough weights, or have made that many watched tensors."""
    steps, weights = [], 0
    for step in flow.steps[start : start + _MAX_STEPS]:
        steps.append(step)
        weights += sum(map(flow.stored_bytes, flow.constants_of(step.reads)[1]))
        tensors -= sum(watched[name] > 0 for name in step.outputs)
        if weights >= _WEIGHT_BYTES or tensors <= 0:
            break
    return steps


def _largest(values: Values, names: list[str]) -> int:
    return max([1, *(getattr(values[name], "nbytes", 0) for name in names)])
