"""Adds the terminal to the runner: a progress bar, each result as it comes, the JSON and the exit code."""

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
    def __init__(self, command: str, options: Any, display: Display) -> None:
        super().__init__(command, COMMAND_LINE.get(), options, display.reports)
        self._display, self._has_overview = display, False

    def outcome_of(self, first: Path, second: Path | None, goes_on: bool, among: tuple[int, int] | None = None) -> Any:
        """Runs the job, and returns its result. With `goes_on`, an error that concerns only this model is returned."""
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
        if folders:
            self.notes.append(
                f"the models in {listed(f'`{folder}`' for folder in folders)} were left out; add --recursive"
            )
            terminal.tell("warning", self.notes[-1])

    def show(self, facts: Iterable[Fact]) -> None:
        if not self._display.json:
            terminal.show(facts, self._display.verbose)

    def add(self, run: Run, facts: Iterable[Fact], prefix: str = "", tells_failure: bool = True) -> None:
        """Keeps a run for the reports, and shows it. `prefix` starts its warnings and its error."""
        self.runs.append(run)
        self.show(facts)
        for warning in run.description.warnings:
            terminal.tell("warning", prefix + warning)
        if run.status != "ok" and tells_failure:
            terminal.tell("error", prefix + run.description.failure)

    @contextmanager
    def several(self, planned: Sequence[Sequence[Path]]) -> Iterator[None]:
        """An interrupt within this keeps the results so far."""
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
        """Returns the exit code. A report that fails is an error, unless the result itself is worse."""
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
