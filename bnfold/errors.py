"""Errors meant for users. Each message is one line that names the cause and the cure."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bnfold.results import FuseResult

# In order of precedence, when several models end differently.
EXIT_CODES = {"mismatch": 1, "gate-failed": 1, "error": 2, "unverified": 3, "interrupted": 130, "ok": 0}


class BnfoldError(Exception):
    """The base of every error that bnfold raises on purpose."""


class InputError(BnfoldError):
    """A model, a data file or an option is unusable."""


class UsageError(InputError):
    """An option is unusable, whatever the model."""


class OutputError(BnfoldError):
    """The output could not be written."""


class RejectedError(BnfoldError):
    """`fuse` wrote nothing: the result differs, could not be verified, or failed `max_left` or `max_kept`."""

    def __init__(self, message: str, result: "FuseResult") -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


def explained(error: BaseException) -> str:
    if isinstance(error, BnfoldError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; free some, or save the model with external data"
    cure = "if the model is valid, please report this (BNFOLD_TRACEBACK=1 shows where)"
    return f"unexpected {type(error).__name__}: {error}; {cure}"
