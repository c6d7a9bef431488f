"""Gathers the results of one command, and gives them out: as text, as reports and as JSON."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bnfold.cli import signals, terminal
from bnfold.cli.flags import COMMAND_LINE, Display
from bnfold.collisions import require_no_collision
from bnfold.errors import EXIT_CODES
from bnfold.options import CommandOptions
from bnfold.report.files import check_reports, write_reports
from bnfold.report.runs import Invocation, Run, worst
from bnfold.wording import Line, counted, listed


class Session:
    def __init__(self, command: str, options: CommandOptions, display: Display) -> None:
        self.command, self.display, self._options = command, display, options
        self.runs: list[Run] = []
        # What was left out, for the reports.
        self.notes: list[str] = []
        self._is_several = False

    def check(self, models: Sequence[Path], outputs: Mapping[Path, Path]) -> None:
        """Call this before any work."""
        require_no_collision(
            models, outputs, self.display.reports, self._options.files_read, self.command == "quantize"
        )
        check_reports(self.display.reports)

    def note_left_out(self, folders: Sequence[Path]) -> None:
        if folders:
            self.notes.append(
                f"the models in {listed(f'`{folder}`' for folder in folders)} were left out; add --recursive"
            )
            terminal.tell("warning", self.notes[-1])

    def add(self, run: Run, lines: Iterable[Line], prefix: str = "", tells_failure: bool = True) -> None:
        self.runs.append(run)
        if not self.display.json:
            terminal.show(lines)
        for warning in run.warnings:
            terminal.tell("warning", prefix + warning)
        if run.status != "ok" and tells_failure:
            terminal.tell("error", f"{'' if str(run.message).startswith(run.models[0]) else prefix}{run.message}")

    @contextmanager
    def several(self, planned: Sequence[Sequence[Path]]) -> Iterator[None]:
        """An interrupt within this keeps the results so far."""
        self._is_several = len(planned) > 1
        try:
            yield
        except KeyboardInterrupt:
            signals.stop_interrupting()
            done, rest = len(self.runs), planned[len(self.runs) :]
            self.runs += [Run.of(models, KeyboardInterrupt()) for models in rest[:1]]
            if rest[1:]:
                self.notes.append(f"not started: {listed(f'`{models[0]}`' for models in rest[1:])}")
            terminal.tell("error", f"interrupted, with {done} of {counted(len(planned), 'model')} finished")

    def finish(self, document: Mapping[str, Any], last_lines: Iterable[Line] = ()) -> int:
        """Returns the exit code. A report that fails is an error, unless the result itself is worse."""
        signals.stop_interrupting()
        invocation = Invocation.of(self.command, COMMAND_LINE.get(), self._options)
        failures = write_reports(self.display.reports, invocation, self.runs, self.notes, self._is_several)
        status = worst([*self.runs, *(Run((), "error", failure) for failure in failures)]).status
        if status != document["status"]:
            document = {**document, "status": status, "message": failures[0]}
        for failure in failures:
            terminal.tell("error", failure)
        if self.display.json:
            terminal.show_json(self.command, **document)
        else:
            terminal.show(last_lines)
        return EXIT_CODES[status]
