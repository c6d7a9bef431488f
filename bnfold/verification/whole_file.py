"""Checks that onnxruntime takes the second file wherever it takes the first."""

from functools import cached_property
from typing import NamedTuple

from bnfold.model.stored import Model
from bnfold.results import Status
from bnfold.runtime.runners import FileRunner
from bnfold.runtime.sessions import Cause, RunError, unknown_operators
from bnfold.verification.context import Context
from bnfold.wording import listed


class LoadFailure(NamedTuple):
    status: Status
    message: str


class WholeFile:
    """A model's file in onnxruntime, loaded when it is first asked about."""

    def __init__(self, context: Context, model: Model) -> None:
        self._context, self.model = context, model

    @cached_property
    def loaded(self) -> FileRunner | RunError:
        if not self._context.engine.use_runtime:
            return RunError(Cause.NO_KERNEL, "onnxruntime crashed")
        try:
            return FileRunner(self.model, self._context.options.run.custom_ops, optimize=False)
        except RunError as error:
            return error.with_traceback(None)

    def close(self) -> None:
        """A session that has run holds the weights in memory."""
        vars(self).pop("loaded", None)


def load_failure(context: Context, original: WholeFile, other: WholeFile) -> LoadFailure | None:
    error = other.loaded
    if not isinstance(error, RunError):
        return None
    first = original.loaded
    if isinstance(first, RunError) and (first.cause, error.cause) != (Cause.NO_KERNEL, Cause.INVALID):
        if error.cause == Cause.INVALID:
            context.warnings["load"] = f"onnxruntime loads neither model, so only their parts were run: {error}"
        return None
    # A library may supply these, so their absence here says nothing against the model.
    custom = [name for name in unknown_operators(other.model.proto) if "::" in name]
    if error.cause == Cause.NO_KERNEL and custom:
        return LoadFailure("unverified", f"onnxruntime lacks the second model's {listed(custom)}; give --custom-ops")
    if error.cause == Cause.OUT_OF_MEMORY:
        return LoadFailure("unverified", "loading the second model needs too much memory")
    accepts = "finds no error in" if isinstance(first, RunError) else "loads"
    return LoadFailure("mismatch", f"onnxruntime {accepts} the original, and refuses the second model: {error}")
