"""Runners, which take a model's inputs and return its tensors by name. All code that runs a model uses one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.analysis.operators import RANDOM
from bnfold.graph.dtypes import BFLOAT16, FLOAT16, FLOATS, Array, DType, elem_type_of
from bnfold.graph.model import Model
from bnfold.graph.precision import Precision, float_types
from bnfold.graph.proto import all_nodes
from bnfold.graph.signature import float_inputs
from bnfold.options import RunOptions
from bnfold.runtime.engine import Engine, Missing, Values, total_bytes
from bnfold.runtime.extract import with_weights_in_place
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.sessions import Cause, DoesNotRunError, RunError, Session, session_options

# A guess at the largest tensor of the first stage, as a multiple of the input. It is the growth in a first layer that
# turns 3 channels into 96, at half the height and width.
FIRST_GROWTH = 8
# Up to this size, a model's stages stay loaded from one batch to the next.
_LARGEST_KEPT_OPEN = 1 << 28


class Runner(Protocol):
    """Anything that computes a model's outputs."""

    def outputs(self, feeds: Values) -> Values:
        """Returns the model's outputs by name. Raises DoesNotRunError if it fails on these inputs."""


class FileRunner:
    """Loads a model's file as a whole, as a user's program would. Raises RunError if onnxruntime refuses it."""

    def __init__(
        self,
        model: Model,
        custom_ops: Sequence[Path],
        *,
        optimize: bool,
        timed: bool = False,
        threads: int = 0,
        configure: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """Opens the session. `configure` is called first, and may change onnxruntime's SessionOptions.

        `timed` sets the session up for speed rather than for low memory use. `optimize` turns on graph optimizations,
        and implies `timed`.
        """
        assert model.path
        self.loop_seconds = loop_seconds(model.file_bytes)
        self._float_inputs = float_inputs(model.proto)
        self._outputs = list(dict.fromkeys(value.name for value in model.proto.graph.output))
        # Only a timed session lets its threads spin. Any other may run beside a second one, and would slow it down.
        timed |= optimize
        options = partial(session_options, custom_ops, timed=timed, optimize=optimize, threads=threads, spins=timed)
        plain, mapping = options(), options()
        configure(plain)
        configure(mapping)
        try:
            folder = str(model.path.absolute().parent)
            mapping.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
            self.session = Session(with_weights_in_place(model, model.path.name), mapping)
        except (TypeError, ValueError):  # a path that is not UTF-8
            self.session = Session(model.filled(model.proto), plain)
        except RunError as error:
            if error.cause != Cause.INVALID:
                raise
            self.session = Session(model.proto, plain, str(model.path))  # to rule out a fault in the mapping

    def outputs(self, feeds: Values) -> Values:
        return self.session.run(self._outputs, in_types(self._float_inputs, feeds), self.loop_seconds)


def with_the_same_draws(model: Model, load: Callable[[], Runner]) -> Runner:
    """Makes a runner with `load`, so that its random nodes give the same numbers in every run, as in a StagedRunner."""
    is_random = any(node.op_type in RANDOM for node in all_nodes(model.proto))
    return _ReloadingRunner(load) if is_random else load()


class _ReloadingRunner:
    """Loads the model again for each run, since a session's random generators can't be reset."""

    def __init__(self, load: Callable[[], Runner]) -> None:
        self._load = load
        self._unused = [load()]

    def outputs(self, feeds: Values) -> Values:
        return (self._unused.pop() if self._unused else self._load()).outputs(feeds)


@dataclass(frozen=True)
class StagedRunner:
    """Runs a graph without optimizations, in stages of a few steps, and can return any of its tensors.

    Stages keep it from holding all weights or all tensors in memory at once. `title` is what messages call the model.
    """

    engine: Engine
    flow: Dataflow
    precision: Precision
    title: str = "the original"
    # The limits on one stage. Its steps are limited because onnxruntime's loading time grows faster than linearly.
    most_steps: int = 500
    most_weight_bytes: int = 1 << 26
    # The limit on the total size of the watched tensors that one stage returns.
    most_tensor_bytes: int = 1 << 26

    def outputs(self, feeds: Values) -> Values:
        return self.values_of(feeds, self.flow.outputs)

    def values_of(self, feeds: Values, names: Iterable[str]) -> Values:
        return dict(self.each_value(feeds, names))

    def each_array(self, feeds: Values) -> Iterator[tuple[str, Array]]:
        """Yields every input and every computed tensor, with its name."""
        found = self.each_value(feeds, (*feeds, *self.flow.producers))
        return ((name, value) for name, value in found if isinstance(value, np.ndarray))

    def each_value(self, feeds: Values, names: Iterable[str]) -> Iterator[tuple[str, Array | Missing]]:
        """Yields the named tensors in the order in which they are computed.

        Yields a Missing for an intermediate tensor that can't be computed, and raises DoesNotRunError for an output.
        """
        values = self.typed(feeds)
        watched = Counter(set(names))
        outputs = set(self.flow.outputs)
        yield from [(name, value) for name, value in values.items() if name in watched]
        for steps in self.stages(values, watched):
            for name in (name for step in steps for name in step.outputs if watched.pop(name, 0)):
                if isinstance(values[name], Missing) and name in outputs:
                    raise DoesNotRunError(f"{self.title} can't be run: {values[name].reason}")
                yield name, values[name]

    def typed(self, feeds: Values) -> Values:
        """Casts the feeds to the model's input types, and then any 16-bit type that the runner widens to float32."""
        typed = in_types(float_inputs(self.flow.model.proto), feeds)
        return {name: self.precision.value(value) for name, value in typed.items()}

    def stages(
        self,
        values: Values,
        watched: Counter[str],
        start: int = 0,
        edit: Callable[[tuple[Step, ...]], Sequence[Step]] = list,
    ) -> Iterator[tuple[Step, ...]]:
        """Runs the graph from the step `start` on, a stage at a time, and yields each stage's steps after it has run.

        The results are added to `values`, and dropped once no later step reads them. To keep a tensor longer, the
        caller gives it a count above 0 in `watched`, and lowers that when it is done with the tensor. `edit` may
        replace a stage's steps before they run.
        """
        outputs = set(self.flow.outputs)
        last_read = self.flow.last_read
        # Outputs are never dropped. They are kept out of this list for speed, since a model may have thousands.
        droppable = [name for name in values if name not in outputs]
        measured = int((self.engine.growth or 0) * total_bytes(values.values()))
        largest = FIRST_GROWTH * _largest_bytes(values.values())
        while start < len(self.flow.steps):
            steps = self._next_stage(start, watched, outputs, max(largest, measured))
            start += len(steps)
            end = steps[-1].position
            made = (name for step in steps for name in step.outputs)
            wanted = [name for name in made if watched[name] or last_read.get(name, end) > end]
            values |= self.engine.evaluate(self.flow, edit(steps), wanted, values, self.precision)
            yield steps
            droppable += [name for name in wanted if name not in outputs]
            largest = _largest_bytes(values[name] for name in droppable)
            for name in droppable:
                if not watched[name] and last_read.get(name, end) <= end:
                    del values[name]
            droppable = [name for name in droppable if name in values]

    def _next_stage(self, start: int, watched: Counter[str], outputs: Set[str], tensor_bytes: int) -> tuple[Step, ...]:
        """Returns the steps from `start` on that fit one stage's limits on steps, weights and watched tensors.

        The step that reaches a limit is still included.
        """
        steps = self.flow.steps[start : start + self.most_steps]
        weight_bytes = kept = 0
        for count, step in enumerate(steps, 1):
            weight_bytes += self.flow.weight_bytes[step]
            kept += sum(watched[name] > 0 and name not in outputs for name in step.outputs)
            if weight_bytes >= self.most_weight_bytes or kept * tensor_bytes >= self.most_tensor_bytes:
                return tuple(steps[:count])
        return tuple(steps)

    def outputs_or_missing(self, feeds: Values) -> Values:
        """Returns the outputs, with a Missing for each that can't be computed. The feeds are not cast."""
        values = dict(feeds)
        for _ in self.stages(values, Counter(self.flow.outputs)):
            pass
        return {name: values[name] for name in self.flow.outputs}


def runner_for(flows: Sequence[Dataflow], options: RunOptions) -> StagedRunner:
    """Returns a runner for the first graph. Its limits and float types also suit the others, so they can share them."""
    weight_bytes = max(flow.model.file_bytes for flow in flows)
    engine = Engine(
        options.custom_ops, loop_seconds(weight_bytes), runs="many" if weight_bytes <= _LARGEST_KEPT_OPEN else "few"
    )
    # onnxruntime can't compute in bfloat16.
    widened = {BFLOAT16}.intersection(elem_type for flow in flows for elem_type in float_types(flow.model.proto))
    return StagedRunner(engine, flows[0], Precision(frozenset(widened)))


def with_float16_rounding(runner: StagedRunner) -> StagedRunner:
    """Makes a runner round each float16 tensor, as a GPU does.

    On the CPU, onnxruntime keeps the results of float16 nodes in float32, which hides rounding and overflow.
    """
    flow, facts = runner.flow, ModelFacts(runner.flow.model)
    if FLOAT16 not in facts.float_types:
        return runner
    computed = (*flow.producers, *flow.static)
    rounded = frozenset(name for name in computed if facts.type_and_shape(flow, name)[0] == FLOAT16)
    precision = replace(runner.precision, widened=runner.precision.widened | {FLOAT16}, rounded=rounded)
    return replace(runner, precision=precision)


def _largest_bytes(values: Iterable[object]) -> int:
    return max((getattr(value, "nbytes", 0) for value in values), default=0)


def in_types(types: Mapping[str, DType], feeds: Values) -> Values:
    """Casts the float feeds to these types, so that a float16 version of a model can take the original's data."""
    floats = (name for name in types if isinstance(feeds.get(name), np.ndarray) and elem_type_of(feeds[name]) in FLOATS)
    return feeds | {name: feeds[name].astype(types[name], copy=False) for name in floats}
