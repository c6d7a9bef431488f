"""Finds the outputs that a selection makes, and the float tensors that it reads.

Class numbers, the rows that pass a threshold and a ZipMap have no meaningful signal to noise. Those tensors do.
"""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import LAYERS, READS_SHAPE_ONLY, RECURRENT, SELECTORS
from bnfold.graph.dtypes import is_float
from bnfold.graph.proto import attribute, subgraphs
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import StagedRunner

# They choose among a tensor's values, so whatever is computed from their results may jump.
_CHOICES = SELECTORS | {"ArgMax", "ArgMin", "Compress", "Multinomial", "Unique"}
# Their results are floats that take few values. Any operator that makes other types from floats is like them.
_STEP_FUNCTIONS = {"Binarizer", "Ceil", "Floor", "Hardmax", "Round", "Sign"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# They ignore what a row's scores share. Each has its default axis.
_RANKINGS = {"ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "TopK": -1}


class Source(NamedTuple):
    """A tensor that is measured. What its values share along `shared_axis` is neither signal nor noise."""

    name: str
    shared_axis: int | None = None


class End(NamedTuple):
    """The steps from a selection to one output. No layer comes after them."""

    steps: list[Step]
    # The computed tensors that they read, those of them that depend on a layer, and the floats among those.
    reads: list[str]
    lossy_reads: list[str]
    sources: list[Source]


def is_layer(flow: Dataflow, step: Step) -> bool:
    """Whether a step multiplies by stored weights, or has such a node within it."""
    nodes = list(flow.nodes_within([step.proto]))
    has_weights = len(nodes) > 1 or any(map(flow.is_constant, step.reads))
    return has_weights and any(node.op_type in LAYERS | RECURRENT | {"Einsum"} for node in nodes)


def steps_after_the_layers(flow: Dataflow) -> list[Step]:
    """The steps that are no layer, and on which no layer depends."""
    needed, found = set[str](), []
    for step in reversed(flow.steps):
        if is_layer(flow, step) or not needed.isdisjoint(step.outputs):
            needed.update(step.reads)
        else:
            found.append(step)
    return found[::-1]


def depending_on(flow: Dataflow, names: Iterable[str]) -> set[str]:
    """These tensors, and all whose values depend on theirs."""
    found = set(names)
    for step in flow.steps:
        if step.op not in READS_SHAPE_ONLY and not found.isdisjoint(step.reads):
            found.update(step.outputs)
    return found


def selection_ends(runner: StagedRunner, feeds: Values, outputs: Sequence[str]) -> dict[str, End]:
    """For each of these outputs that a selection makes. One run shows which tensors hold floats."""
    flow = runner.flow
    lossy = depending_on(flow, (name for step in flow.steps if is_layer(flow, step) for name in step.outputs))
    tail = steps_after_the_layers(flow)
    candidates = [step for step in tail if not lossy.isdisjoint(step.reads) and _may_select(flow, step)]
    if not candidates:
        return {}
    names = lossy & {name for step in tail for name in (*step.reads, *step.outputs)}
    floats = {name for name, value in runner.each_value(feeds, names) if _holds_floats(value)}
    selections = {step for step in candidates if _selects(flow, step, floats)}
    # Tensors that depend on a selection; on a choice among values; and on a layer by a path with no selection.
    selected, chosen, smooth = set[str](), set[str](), set(lossy)
    for step in tail:
        if _operators(flow, step) & _CHOICES and step in selections or not chosen.isdisjoint(step.reads):  # noqa: RUF021
            chosen.update(step.outputs)
        if step in selections or (step.op not in READS_SHAPE_ONLY and not selected.isdisjoint(step.reads)):
            selected.update(step.outputs)
            if step in selections or smooth.isdisjoint(step.reads):
                smooth.difference_update(step.outputs)
        selected |= chosen.intersection(step.outputs)
    # A comparison alone may only spell an activation, as in Where(x > 0, x, 0.1 * x).
    ends = {
        name: _end_at(flow, name, selected, lossy, floats)
        for name in outputs
        if name in chosen or (name in selected and name not in smooth)
    }
    return {name: end for name, end in ends.items() if end.sources}


def _holds_floats(value: object) -> bool:
    """A sequence of float tensors does, and a ZipMap's sequence of maps doesn't."""
    return all(map(is_float, value)) if isinstance(value, list) else isinstance(value, np.ndarray) and is_float(value)


def _operators(flow: Dataflow, step: Step) -> set[str]:
    return {node.op_type for node in flow.nodes_within([step.proto])}


def _may_select(flow: Dataflow, step: Step) -> bool:
    is_known = not _operators(flow, step).isdisjoint(_CHOICES | _STEP_FUNCTIONS | _COMPARISONS | {"Cast"})
    return is_known or ("::" in step.op and not subgraphs(step.proto))


def _selects(flow: Dataflow, step: Step, floats: Set[str]) -> bool:
    makes_other_types = not floats.isdisjoint(step.reads) and not floats >= {*step.outputs}
    return makes_other_types or step.op in _STEP_FUNCTIONS or not _operators(flow, step).isdisjoint(_CHOICES)


def _end_at(flow: Dataflow, output: str, selected: Set[str], lossy: Set[str], floats: Set[str]) -> End:
    region = flow.region([output], flow.producers.keys() - selected)
    used = {output, *(name for step in region.steps for name in step.reads)}
    sources = []
    for name in (name for name in region.leaves if name in floats):
        axes = {_shared_axis(step, used) for step in region.steps if name in step.reads}
        sources.append(Source(name, axes.pop() if len(axes) == 1 else None))
    return End(region.steps, region.leaves, [name for name in region.leaves if name in lossy], sources)


def _shared_axis(step: Step, used: Set[str]) -> int | None:
    if step.op not in _RANKINGS or (step.op == "TopK" and step.proto.output[0] in used):
        return None
    return int(attribute(step.proto, "axis", _RANKINGS[step.op]))
