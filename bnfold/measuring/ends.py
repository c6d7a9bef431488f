"""Finds the outputs that come from a selection, such as ArgMax, TopK or NonMaxSuppression, and where to measure them.

A signal-to-noise ratio means nothing for class numbers, for the rows that pass a threshold, or for a ZipMap. So it is
measured on the float tensors that the selection reads.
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

# These operators pick some of a tensor's values, so a tiny error in their input can change their result completely.
_CHOICES = SELECTORS | {"ArgMax", "ArgMin", "Compress", "Multinomial", "Unique"}
# These operators give floats with few distinct values. They count as selections, as does any operator that turns floats
# into another type.
_STEP_FUNCTIONS = {"Binarizer", "Ceil", "Floor", "Hardmax", "Round", "Sign"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# These operators ignore a constant that is added to a whole row of scores. The values are their default axes.
_RANKINGS = {"ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "TopK": -1}


class Source(NamedTuple):
    """A tensor at which an output's SNR is measured: the output itself, or an input of the selection that gives it.

    `shared_axis` is set if the selection only ranks values along that axis, as ArgMax does. An offset shared by a whole
    row can't change the ranking, so each row's mean is subtracted before measuring.
    """

    name: str
    shared_axis: int | None = None


class SelectionEnd(NamedTuple):
    """The end of a graph that leads from a selection to one output. It contains no layer with weights."""

    steps: list[Step]
    # The computed tensors that these steps read from the rest of the graph.
    reads: list[str]
    # Those of `reads` that depend on a layer, and so may carry quantization error.
    lossy_reads: list[str]
    # Those of `reads` that hold floats. The output is measured at these.
    sources: list[Source]


def is_layer(flow: Dataflow, step: Step) -> bool:
    """Whether a step is a Conv, MatMul or the like with stored weights, or has such an operator in its body."""
    nodes = list(flow.nodes_within([step.proto]))
    has_weights = len(nodes) > 1 or any(map(flow.is_constant, step.reads))
    return has_weights and any(node.op_type in LAYERS | RECURRENT | {"Einsum"} for node in nodes)


def steps_after_the_layers(flow: Dataflow) -> list[Step]:
    """The post-processing steps: those that are not layers, and whose results no layer depends on."""
    needed, found = set[str](), []
    for step in reversed(flow.steps):
        if is_layer(flow, step) or not needed.isdisjoint(step.outputs):
            needed.update(step.reads)
        else:
            found.append(step)
    return found[::-1]


def depending_on(flow: Dataflow, names: Iterable[str]) -> set[str]:
    """The given tensors, and every tensor whose values depend on them."""
    found = set(names)
    for step in flow.steps:
        if step.op not in READS_SHAPE_ONLY and not found.isdisjoint(step.reads):
            found.update(step.outputs)
    return found


def selection_ends(runner: StagedRunner, feeds: Values, outputs: Sequence[str]) -> dict[str, SelectionEnd]:
    """For each of `outputs` that comes from a selection, the steps from that selection to the output.

    The model is run once on `feeds`, to see which tensors hold floats.
    """
    flow = runner.flow
    lossy = depending_on(flow, (name for step in flow.steps if is_layer(flow, step) for name in step.outputs))
    tail = steps_after_the_layers(flow)
    candidates = [step for step in tail if not lossy.isdisjoint(step.reads) and _may_select(flow, step)]
    if not candidates:
        return {}
    names = lossy & {name for step in tail for name in (*step.reads, *step.outputs)}
    floats = {name for name, value in runner.each_value(feeds, names) if _holds_floats(value)}
    selections = {step for step in candidates if _selects(flow, step, floats)}
    selected = set[str]()  # tensors that depend on any selection
    chosen = set[str]()  # tensors that depend on one of _CHOICES
    smooth = set(lossy)  # tensors that depend on a layer along some path with no selection
    for step in tail:
        is_choice = step in selections and not _operators(flow, step).isdisjoint(_CHOICES)
        if is_choice or not chosen.isdisjoint(step.reads):
            chosen.update(step.outputs)
        if step in selections or (step.op not in READS_SHAPE_ONLY and not selected.isdisjoint(step.reads)):
            selected.update(step.outputs)
            if step in selections or smooth.isdisjoint(step.reads):
                smooth.difference_update(step.outputs)
        selected |= chosen.intersection(step.outputs)
    # A comparison may be just part of an activation, as in Where(x > 0, x, 0.1 * x). Such an output is still smooth.
    ends = {
        name: _end_at(flow, name, selected, lossy, floats)
        for name in outputs
        if name in chosen or (name in selected and name not in smooth)
    }
    return {name: end for name, end in ends.items() if end.sources}


def _holds_floats(value: object) -> bool:
    """Whether a value is a float tensor or a sequence of them. A ZipMap's sequence of maps is neither."""
    return all(map(is_float, value)) if isinstance(value, list) else isinstance(value, np.ndarray) and is_float(value)


def _operators(flow: Dataflow, step: Step) -> set[str]:
    return {node.op_type for node in flow.nodes_within([step.proto])}


def _may_select(flow: Dataflow, step: Step) -> bool:
    """Whether a step could be a selection, going by its operators alone. A custom operator always could."""
    is_known = not _operators(flow, step).isdisjoint(_CHOICES | _STEP_FUNCTIONS | _COMPARISONS | {"Cast"})
    return is_known or ("::" in step.op and not subgraphs(step.proto))


def _selects(flow: Dataflow, step: Step, floats: Set[str]) -> bool:
    """Whether a step is a selection: it picks values, is a step function, or turns floats into another type."""
    makes_other_types = not floats.isdisjoint(step.reads) and not floats >= {*step.outputs}
    return makes_other_types or step.op in _STEP_FUNCTIONS or not _operators(flow, step).isdisjoint(_CHOICES)


def _end_at(flow: Dataflow, output: str, selected: Set[str], lossy: Set[str], floats: Set[str]) -> SelectionEnd:
    region = flow.region([output], flow.producers.keys() - selected)
    used = {output, *(name for step in region.steps for name in step.reads)}
    sources = []
    for name in (name for name in region.leaves if name in floats):
        axes = {_shared_axis(step, used) for step in region.steps if name in step.reads}
        sources.append(Source(name, axes.pop() if len(axes) == 1 else None))
    return SelectionEnd(region.steps, region.leaves, [name for name in region.leaves if name in lossy], sources)


def _shared_axis(step: Step, used: Set[str]) -> int | None:
    """The axis along which an ArgMax, ArgMin, Hardmax or TopK ranks its input.

    None for other operators, and for a TopK whose values are used and not just its indices.
    """
    if step.op not in _RANKINGS or (step.op == "TopK" and step.proto.output[0] in used):
        return None
    return int(attribute(step.proto, "axis", _RANKINGS[step.op]))
