"""Runs a whole graph a stage at a time, so that neither all its weights nor all its tensors are in memory at once."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from bnfold.model.dtypes import BITS
from bnfold.runtime.engine import Engine, Values
from bnfold.runtime.flow import Flow, Step

_WEIGHT_BYTES = 1 << 28
_TENSOR_BYTES = 1 << 27
# onnxruntime takes more than linear time to load a long graph.
_MAX_STEPS = 500
# Before anything has run: how much larger than the inputs a first layer's result may be.
_FIRST_GROWTH = 16


def run_in_stages(engine: Engine, flow: Flow, values: Values, watched: Counter[str]) -> Iterator[list[Step]]:
    """Add each stage's results to `values`, and yield its steps.

    A tensor stays in `values` while a later step reads it or `watched` counts it; the caller may lower the counts.
    """
    last_reader = {name: step.position for step in flow.steps for name in step.reads}
    largest, start = _FIRST_GROWTH * _largest(values), 0
    while start < len(flow.steps):
        steps = _next_stage(flow, start, watched, max(2, _TENSOR_BYTES // largest))
        start, end = start + len(steps), steps[-1].position
        wanted = [name for step in steps for name in step.outputs if watched[name] or last_reader.get(name, end) > end]
        values |= engine.evaluate(flow, steps, wanted, values)
        largest = _largest(values)
        yield steps
        for name in [name for name in values if not watched[name] and last_reader.get(name, end) <= end]:
            del values[name]


def run_to_outputs(engine: Engine, flow: Flow, feeds: Mapping[str, Any]) -> Values:
    values = dict(feeds)
    for _ in run_in_stages(engine, flow, values, Counter(flow.outputs)):
        pass
    return values


def _next_stage(flow: Flow, start: int, watched: Counter[str], tensors: int) -> list[Step]:
    steps, weights = [], 0
    for step in flow.steps[start : start + _MAX_STEPS]:
        steps.append(step)
        stored = [flow.stored[name] for name in flow.constants_of(step.reads)[1] if name in flow.stored]
        weights += sum(prod(each.dims) * BITS.get(each.data_type, 8) // 8 for each in stored)
        tensors -= sum(watched[name] > 0 for name in step.outputs)
        if weights >= _WEIGHT_BYTES or tensors <= 0:
            break
    return steps


def _largest(values: Values) -> int:
    return max([1, *(getattr(value, "nbytes", 0) for value in values.values())])
