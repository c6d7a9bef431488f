"""Chooses the runner for a model in its target. Only the child process imports this."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.model import Model
from bnfold.graph.signature import float_inputs
from bnfold.options import RunOptions
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import FileRunner, Runner, in_types, runner_for, with_float16_rounding, with_the_same_draws
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.targets.target import Target


class RefusedError(DoesNotRunError):
    """The target can't load the model, whatever the input data."""


class CompiledRunner:
    """Wraps a target's run function as a Runner. The function returns outputs by position or raises DoesNotRunError."""

    def __init__(self, model: Model, run: Callable[[Values], Any]) -> None:
        self._run = run
        self._float_inputs = float_inputs(model.proto)
        self._outputs = [value.name for value in model.proto.graph.output]

    def outputs(self, feeds: Values) -> Values:
        results = self._run(in_types(self._float_inputs, feeds))
        return {name: results[index] for index, name in enumerate(self._outputs)}


def runner_in(target: Target, model: Model, custom_ops: Sequence[Path]) -> Runner:
    """Load a model in a target, or raise RefusedError. The target must support this platform and have a runner."""
    try:
        runner = target.load(model, custom_ops)
    except DoesNotRunError as error:
        raise RefusedError(f"{target.title} can't load the model: {error}") from None
    assert runner
    return runner


def quick_runner(target: Target, model: Model, custom_ops: Sequence[Path]) -> Runner:
    """Load a model in the target if that runs natively here, or else in onnxruntime with optimizations off."""
    if target.runs_natively:
        return runner_in(target, model, custom_ops)
    if target.computes_in_float16:
        runner = runner_for([Dataflow.of(model)], RunOptions(custom_ops=custom_ops))
        return with_float16_rounding(replace(runner, title="the int8 model"))
    return with_the_same_draws(model, lambda: FileRunner(model, custom_ops, optimize=False, timed=True))
