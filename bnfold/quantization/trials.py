"""Runs a quantized model with only some of its roundings, again and again.

The graph is split into stages. A trial of one rounding starts at that rounding's stage, from stored tensors.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bnfold.model.order import reads
from bnfold.model.proto import NodeProto, ValueInfoProto
from bnfold.quantization.roundings import Rounding, Roundings
from bnfold.runtime.engine import Values
from bnfold.runtime.extract import input_for, seed_random_nodes
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.sessions import DoesNotRunError, RunError, Session, options_for_many_runs

_STAGES = 16
# Each thread holds one run's tensors.
_MOST_THREADS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Sessions with one thread each, side by side, are faster than one session with all threads."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        yield from pool.map(function, items)


@dataclass(eq=False)
class _Stage:
    inputs: list[str]
    outputs: list[str]
    roundings: set[Rounding]


class Trials:
    def __init__(self, roundings: Roundings, custom_ops: Sequence[Path], feeds: Values) -> None:
        """`feeds` are any inputs that the model runs on."""
        self._roundings, self._options = roundings, options_for_many_runs(custom_ops, True)
        self._stages, self._outputs = _stages(roundings), roundings.flow.outputs
        self.weight_bytes = sum(map(roundings.flow.stored_bytes, roundings.flow.stored))
        self._types: dict[str, ValueInfoProto] = {}
        self._unrounded: list[Session] = []
        values = dict(feeds)
        for stage in self._stages:
            self._types |= {name: input_for(roundings.flow, name, values[name]) for name in stage.inputs}
            self._unrounded.append(self._session(stage, set()))
            values |= self._run(stage, self._unrounded[-1], values)

    def unrounded(self, feeds: Values) -> Values:
        """The outputs and the stages' inputs, with no rounding at all."""
        values = dict(feeds)
        for stage, session in zip(self._stages, self._unrounded, strict=True):
            values |= self._run(stage, session, values)
        return values

    def with_only(self, rounded: Set[Rounding]) -> Callable[[Values], Values]:
        """A function that gives the outputs. It takes a result of `unrounded`, or else only the inputs."""
        sessions = [
            self._session(stage, rounded) if stage.roundings & rounded else plain
            for stage, plain in zip(self._stages, self._unrounded, strict=True)
        ]

        def run(known: Values) -> Values:
            values, changed = dict(known), set[str]()
            for stage, session, plain in zip(self._stages, sessions, self._unrounded, strict=True):
                if session is not plain or stage.outputs[0] not in known or not changed.isdisjoint(stage.inputs):
                    values |= self._run(stage, session, values)
                    changed.update(stage.outputs)
            return {name: values[name] for name in self._outputs}

        return run

    def _session(self, stage: _Stage, rounded: Set[Rounding]) -> Session:
        model = self._roundings.model(self._roundings.nodes(stage.outputs, stage.inputs, rounded), stage.inputs)
        model.graph.input.extend(self._types[name] for name in stage.inputs)
        model.graph.output.extend(ValueInfoProto(name=name) for name in stage.outputs)
        seed_random_nodes(model)
        try:
            return Session(model, self._options)
        except RunError as error:
            raise DoesNotRunError(f"the quantized model can't be loaded without its roundings: {error}") from None

    def _run(self, stage: _Stage, session: Session, values: Values) -> Values:
        feeds = {name: values[name] for name in stage.inputs}
        try:
            return session.run(stage.outputs, feeds, loop_seconds(self.weight_bytes))
        except RunError as error:
            raise DoesNotRunError(f"the quantized model can't be run without its roundings: {error}") from None


def _stages(roundings: Roundings) -> list[_Stage]:
    flow = roundings.flow
    nodes = [node for node in roundings.nodes(flow.outputs, (), ()) if not flow.is_constant(node.output[0])]
    length, groups = max(1, len(nodes) // _STAGES), [list[NodeProto]()]
    for node in nodes:
        # A stage that ends behind a rounding keeps a layer and its activation together, for onnxruntime to fuse.
        is_full = len(groups[-1]) >= length and roundings.owner(groups[-1][-1].output[0]) is not None
        if (is_full or len(groups[-1]) >= 2 * length) and not roundings.owner(node.output[0]):
            groups.append([])
        groups[-1].append(node)
    stages, needed = [], set(flow.outputs)
    for group in reversed(groups):
        made = dict.fromkeys(name for node in group for name in node.output if name)
        outputs = [name for name in made if name in needed]
        read = (name for node in group for name in reads(node))
        inputs = list(dict.fromkeys(name for name in read if name not in made and not roundings.is_constant(name)))
        owners = (roundings.owner(node.output[0]) for node in roundings.nodes(outputs, inputs, ()))
        stages.append(_Stage(inputs, outputs, set(filter(None, owners))))
        needed.update(inputs)
    return stages[::-1]
