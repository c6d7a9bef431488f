"""Errors meant for users. Each message is one line that says what happened and what to do."""

import os
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from bnfold.fusion.result import FuseResult
    from bnfold.quantization.result import QuantizeResult

# The outcome of a command that ran to its end.
Status = Literal["ok", "mismatch", "unverified", "gate-failed"]
# The exit code of each outcome. If several models end differently, the outcome listed first decides.
EXIT_CODES = {"interrupted": 130, "mismatch": 1, "gate-failed": 1, "error": 2, "unverified": 3, "ok": 0}


class BnfoldError(Exception):
    """The base of every error that bnfold raises."""


class InputError(BnfoldError):
    """A model, a data file or an option is unusable."""


class ModelFileError(InputError):
    """A model can't be loaded. The message names its file."""


class UsageError(InputError):
    """An option is invalid for any model, so it ends a run on several models at once."""


class OutputError(BnfoldError):
    """The output could not be written."""


class InternalError(BnfoldError):
    """An exception that bnfold did not expect."""

    @classmethod
    def of(cls, error: BaseException) -> "InternalError":
        hint = "please report it, with the traceback that BNFOLD_TRACEBACK=1 prints"
        return cls(f"this is a bug in bnfold ({type(error).__name__}: {error}); {hint}")


class RejectedError(BnfoldError):
    """`fuse` or `quantize` wrote nothing: the result differs, could not be verified, or failed a gate."""

    def __init__(self, message: str, result: "FuseResult | QuantizeResult") -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


def explained(error: BaseException) -> str:
    """Returns the one-line message for any exception. An unexpected one is reported as a bug."""
    if isinstance(error, BnfoldError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; free some, or save the model with external data"
    return str(InternalError.of(error))


def wants_traceback(error: BaseException) -> bool:
    """Whether an error is a bug, and BNFOLD_TRACEBACK asks for its traceback."""
    is_bug = isinstance(error, InternalError) or not isinstance(error, BnfoldError | MemoryError)
    return is_bug and bool(os.environ.get("BNFOLD_TRACEBACK"))
