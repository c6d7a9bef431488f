"""Runs a command in a terminal: shows its progress, each result as it comes, and the JSON or the summary."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bnfold.cli import progress, signals, terminal
from bnfold.cli.flags import COMMAND_LINE, Display
from bnfold.errors import EXIT_CODES, RejectedError, UsageError, wants_traceback
from bnfold.report.contents import Fact
from bnfold.report.runs import Run, failures_first
from bnfold.runner import CommandRunner
from bnfold.wording import counted, listed


class TerminalRunner(CommandRunner):
    """A CommandRunner that also prints, and works out the exit code."""

    def __init__(self, command: str, options: Any, display: Display) -> None:
        super().__init__(command, COMMAND_LINE.get(), options, display.reports)
        self._display = display
        self._has_overview = False

    def outcome_of(self, first: Path, second: Path | None, goes_on: bool, among: tuple[int, int] | None = None) -> Any:
        """Runs the command on the model `first`, shows its progress, and returns its result, whether or not it passed.

        `second` is the other model or the output's path. With `goes_on`, an error that concerns only this model is
        returned instead of raised.
        """
        try:
            with progress.shown(among) as report:
                return self.result_of(first, second, report)
        except Exception as error:
            if signals.is_received():
                raise KeyboardInterrupt from None
            if isinstance(error, RejectedError):
                return error.result
            if not goes_on or wants_traceback(error) or isinstance(error, UsageError):
                raise
            return error

    def note_left_out(self, folders: Sequence[Path]) -> None:
        """Warns, in the terminal and in the reports, of the subfolders whose models were skipped."""
        if folders:
            self.notes.append(
                f"the models in {listed(f'`{folder}`' for folder in folders)} were left out; add --recursive"
            )
            terminal.tell("warning", self.notes[-1])

    def show(self, facts: Iterable[Fact]) -> None:
        if not self._display.json:
            terminal.show(facts, self._display.verbose)

    def add(self, run: Run, facts: Iterable[Fact], prefix: str = "", tells_failure: bool = True) -> None:
        """Records a run for the reports, and prints its `facts`, its warnings and, if `tells_failure`, its error.

        `prefix` goes before each warning and the error.
        """
        self.runs.append(run)
        self.show(facts)
        for warning in run.description.warnings:
            terminal.tell("warning", prefix + warning)
        if run.status != "ok" and tells_failure:
            terminal.tell("error", prefix + run.description.failure)

    @contextmanager
    def several(self, planned: Sequence[Sequence[Path]]) -> Iterator[None]:
        """Wraps the loop over several models, so that an interrupt ends it and keeps the results so far."""
        self._has_overview = len(planned) > 1
        try:
            yield
        except KeyboardInterrupt as interrupt:
            signals.stop_interrupting()
            done, rest = len(self.runs), planned[len(self.runs) :]
            self.runs += [self.described(models, interrupt) for models in rest[:1]]
            if rest[1:]:
                self.notes.append(f"not started: {listed(f'`{models[0]}`' for models in rest[1:])}")
            terminal.tell(
                "error", f"{progress.interrupted()}, with {done} of {counted(len(planned), 'model')} finished"
            )

    def finish(self, document: Mapping[str, Any], last_facts: Iterable[Fact] = ()) -> int:
        """Writes the reports and the final output, and returns the exit code.

        A report that can't be written makes the status `error`, except after an interrupt, a mismatch or a missed goal.
        """
        signals.stop_interrupting()
        failures = self.write_reports(self._has_overview)
        status = failures_first([*self.runs, *(Run.stopped((), "error", failure) for failure in failures)])[0].status
        if status != document["status"]:
            document = {**document, "status": status, "message": failures[0]}
        for failure in failures:
            terminal.tell("error", failure)
        if self._display.json:
            terminal.show_json(self.command, **document)
        self.show(last_facts)
        return EXIT_CODES[status]
