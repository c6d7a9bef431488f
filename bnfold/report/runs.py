"""What a command was asked to do, and how it ended for each of its models."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from bnfold.errors import EXIT_CODES, explained
from bnfold.report.contents import Description
from bnfold.wording import counted


class Invocation(NamedTuple):
    """The command that was run, with its input data and goals.

    `data` is empty for random inputs. `gates` lists the goals, such as --min-snr, and is None if the flags could not be
    read.
    """

    command: str
    line: str
    data: str = ""
    gates: Sequence[str] | None = None


class Run(NamedTuple):
    """The outcome of a command for one model or one pair. `result` is the command's result, or None after an error."""

    models: Sequence[str]
    status: str
    description: Description
    result: Any = None

    @classmethod
    def stopped(cls, models: Sequence[str], status: str, message: str) -> "Run":
        """Makes the Run for a command that ended without a result."""
        return cls(models, status, Description(f"{message}.", cause=message))

    @classmethod
    def of_error(cls, models: Sequence[str], error: BaseException) -> "Run":
        if isinstance(error, KeyboardInterrupt):
            return cls.stopped(models, "interrupted", "interrupted")
        return cls.stopped(models, "error", explained(error))


def failures_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: list(EXIT_CODES).index(run.status))


def tally(runs: Sequence[Run]) -> str:
    """Counts the runs by status, as in "3 models: 2 ok, 1 error"."""
    statuses = Counter(run.status for run in runs).most_common()
    return f"{counted(len(runs), 'model')}: {', '.join(f'{count} {status}' for status, count in statuses)}"


def overview(runs: Sequence[Run]) -> tuple[list[str], list[list[str]]]:
    """Returns the column titles and the rows of the table that compares several runs."""
    titles = list(dict.fromkeys(title for run in runs for title in run.description.figures))
    return titles, [[run.description.figures.get(title, "") for title in titles] for run in runs]
