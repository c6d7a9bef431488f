"""Checks that onnxruntime takes the second file wherever it takes the first."""

from functools import cached_property
from math import prod
from typing import NamedTuple

from bnfold.errors import Status
from bnfold.graph.model import Model
from bnfold.graph.proto import GraphProto, NodeProto, label
from bnfold.runtime.runners import FileRunner
from bnfold.runtime.sessions import Cause, RunError, unknown_operators
from bnfold.verification.context import Context
from bnfold.wording import listed


class LoadFailure(NamedTuple):
    status: Status
    message: str


class WholeFile:
    """A model's file in onnxruntime. A session that has run holds the weights in memory, so none is kept."""

    def __init__(self, context: Context, model: Model) -> None:
        self._context, self.model, self._has_loaded = context, model, False

    def load(self, threads: int = 0) -> FileRunner | RunError:
        if not self._context.engine.use_runtime:
            return RunError(Cause.NO_KERNEL, "onnxruntime crashed")
        if conv := _conv_with_a_short_bias(self.model.proto.graph):
            return RunError(Cause.INVALID, f"the Conv `{label(conv)}` has fewer biases than output channels")
        try:
            runner = FileRunner(self.model, self._context.options.run.custom_ops, optimize=False, threads=threads)
        except RunError as error:
            return error.with_traceback(None)
        self._has_loaded = True
        return runner

    @cached_property
    def error(self) -> RunError | None:
        loaded = None if self._has_loaded else self.load()
        return loaded if isinstance(loaded, RunError) else None


def _conv_with_a_short_bias(graph: GraphProto) -> NodeProto | None:
    """Before 1.30, onnxruntime reads past its end, and may find the original's values there."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        weights, bias = map(shapes.get, [*node.input, "", "", ""][1:3])
        if node.op_type == "Conv" and weights and bias and prod(bias) < weights[0]:
            return node
    return None


def load_failure(context: Context, original: WholeFile, other: WholeFile) -> LoadFailure | None:
    if (error := other.error) is None:
        return None
    if (first := original.error) and (first.cause, error.cause) != (Cause.NO_KERNEL, Cause.INVALID):
        if error.cause == Cause.INVALID:
            context.warnings["load"] = f"onnxruntime loads neither model, so only their parts were run: {error}"
        return None
    # A library may supply these, so their absence here says nothing against the model.
    custom = [name for name in unknown_operators(other.model.proto) if "::" in name]
    if error.cause == Cause.NO_KERNEL and custom:
        return LoadFailure("unverified", f"onnxruntime lacks the second model's {listed(custom)}; give --custom-ops")
    if error.cause == Cause.OUT_OF_MEMORY:
        return LoadFailure("unverified", "loading the second model needs too much memory")
    accepts = "finds no error in" if first else "loads"
    return LoadFailure("mismatch", f"onnxruntime {accepts} the original, and refuses the second model: {error}")
