"""Checks that onnxruntime loads the second model's file if it loads the original's."""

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
    """The status and message to report when onnxruntime doesn't load the second model."""

    status: Status
    message: str


class WholeFile:
    """Loads one model's file in onnxruntime, and remembers whether that worked.

    It keeps no session, since a session that has run holds all the weights in memory.
    """

    def __init__(self, context: Context, model: Model) -> None:
        self._context = context
        self.model = model
        self._has_loaded = False

    def load(self, threads: int = 0) -> FileRunner | RunError:
        """Open a new session for the file, or return the error that prevents it."""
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
        """Why the file doesn't load, or None if it does."""
        loaded = None if self._has_loaded else self.load()
        return loaded if isinstance(loaded, RunError) else None


def _conv_with_a_short_bias(graph: GraphProto) -> NodeProto | None:
    """Find a Conv whose bias has fewer values than it has output channels.

    Before version 1.30, onnxruntime reads past the end of such a bias. That memory may still hold the original's bias,
    so the broken model could pass by chance.
    """
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        weights, bias = map(shapes.get, [*node.input, "", "", ""][1:3])
        if node.op_type == "Conv" and weights and bias and prod(bias) < weights[0]:
            return node
    return None


def load_failure(context: Context, original: WholeFile, other: WholeFile) -> LoadFailure | None:
    """The failure to report if onnxruntime refuses the second model, unless it refuses the original too."""
    if (error := other.error) is None:
        return None
    if (original_error := original.error) and (original_error.cause, error.cause) != (Cause.NO_KERNEL, Cause.INVALID):
        if error.cause == Cause.INVALID:
            context.warnings["load"] = f"onnxruntime loads neither model, so they were only run in parts: {error}"
        return None
    # A custom operator library may supply these, so the model is not wrong just because they are missing here.
    custom = [name for name in unknown_operators(other.model.proto) if "::" in name]
    if error.cause == Cause.NO_KERNEL and custom:
        message = f"onnxruntime has no kernel for the second model's {listed(custom)}; pass a library with --custom-ops"
        return LoadFailure("unverified", message)
    if error.cause == Cause.OUT_OF_MEMORY:
        return LoadFailure("unverified", "loading the second model needs too much memory")
    accepts = "finds no error in" if original_error else "loads"
    return LoadFailure("mismatch", f"onnxruntime {accepts} the original, and refuses the second model: {error}")
