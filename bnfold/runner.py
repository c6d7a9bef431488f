"""Runs a command for the command line or for Python: checks its paths, runs its job, and writes its reports."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from bnfold.errors import BnfoldError, RejectedError, UsageError
from bnfold.options import Progress
from bnfold.paths import FUSED_SUFFIX, INT8_SUFFIX
from bnfold.report.contents import Description
from bnfold.report.files import check_reports, write_failure, write_reports
from bnfold.report.runs import Invocation, Run

# The commands that write a model, each with the suffix of its default output.
OUTPUT_SUFFIXES = {"fuse": FUSED_SUFFIX, "quantize": INT8_SUFFIX}
# The options that set a limit on the result, which the reports list.
_GATES = ("max_left", "max_kept", "min_snr", "min_agreement", "max_drop", "tolerance")
# In a folder of data, a file with one of these suffixes is an earlier output or report, and may be overwritten.
_WRITTEN_SUFFIXES = (".html", ".md", ".onnx")

# Takes a model, a second model or else the output's path, the options, and a function to report progress to.
_Job = Callable[[Any, Any, Any, Progress], Any]


class CommandRunner:
    """One invocation of a command, on one model or several. `line` is the command line, for the reports."""

    def __init__(self, command: str, line: str, options: Any, reports: Sequence[Path]) -> None:
        self.command = command
        self.options = options
        self._line = line
        self._reports = reports
        self._job, self._describe = _job_and_description(command)
        self.runs: list[Run] = []
        # Lines for the reports about the models and folders that were skipped.
        self.notes: list[str] = []

    def check(self, models: Sequence[Path], outputs: Mapping[Path, Path]) -> None:
        """Raises UsageError, before any work, if the command would overwrite a file that it reads, or write one twice.

        `outputs` maps each model to its output's path. A link counts as the file that it points to.
        """
        others = self.options.files_read
        read = {_identity(path): f"the model {path}" for path in models}
        read |= {_identity(path): f"{flag} {path}" for path, flag in others.items()}
        within = cache(lambda: dict(_files_within(models, others)))
        written: dict[object, str] = {}
        targets = [("the output", path, model) for model, path in outputs.items()]
        for role, path, source in (*targets, *(("--report", path, None) for path in self._reports)):
            identity = _identity(path)
            clash = written.get(identity) if source is None else None
            # `fuse` is lossless, so it may replace its own model.
            if source is None or self.command != "fuse" or identity != _identity(source):
                clash = clash or read.get(identity) or (within().get(identity) if _may_be_data(path) else None)
            # The code that writes a model checks for a clash with that model's own external data.
            if clash and clash != f"the external data of {source}":
                raise UsageError(f"{role} {path} is the same file as {clash}; name another file")
            written[identity] = f"{role} {path}"
        check_reports(self._reports)

    def result_of(self, first: object, second: object, progress: Progress) -> Any:
        """Runs the command's job on a model, with a second model or else the output's path."""
        return self._job(first, second, self.options, progress)

    def described(self, models: Sequence[object], outcome: Any) -> Run:
        """Makes the Run for the reports from `outcome`, which is the job's result or the exception that it raised."""
        names = [*map(str, models)]
        result = outcome.result if isinstance(outcome, RejectedError) else outcome
        if isinstance(result, BaseException):
            return Run.of_error(names, result)
        return Run(names, result.status, self._describe(result), result)

    def _invocation(self) -> Invocation:
        run = self.options.run
        data = "" if not run.inputs else "arrays from Python" if run.inputs_are_from_memory else f"`{run.inputs}`"
        groups = (self.options, *vars(self.options).values())
        limits = [(name.replace("_", "-"), getattr(group, name, None)) for group in groups for name in _GATES]
        gates = [f"--{flag} {limit:g}" for flag, limit in limits if limit is not None]
        return Invocation(self.command, self._line, data, gates)

    def write_reports(self, has_overview: bool = False) -> list[str]:
        """Writes the reports on `runs`, and returns a message for each that could not be written."""
        if not self._reports:
            return []
        return write_reports(self._reports, self._invocation(), self.runs, self.notes, has_overview)

    def write_failure(self, run: Run, named: Sequence[Path]) -> None:
        """Writes the reports for a run that raised. Never overwrites a `named` file, or one that the options read."""
        write_failure(self._reports, self._invocation(), run, [*named, *self.options.files_read])


def _job_and_description(command: str) -> tuple[_Job, Callable[[Any], Description]]:
    """Returns a command's job, and the function that describes its result.

    Only that command is imported, since start-up takes most of a short run's time.
    """
    if command == "verify":
        from bnfold.verification.description import describe as describe_verify
        from bnfold.verification.job import verify

        return verify, describe_verify
    if command == "quantize":
        from bnfold.quantization.description import describe as describe_quantize
        from bnfold.quantization.job import quantize

        return quantize, describe_quantize
    from bnfold.fusion.job import folded_versions, fuse

    if command in ("fuse", "inspect"):
        from bnfold.fusion.description import describe as describe_fuse

        return fuse, describe_fuse
    from bnfold.comparison.description import describe, describe_bench
    from bnfold.comparison.job import bench, compare

    return (bench, describe_bench) if command == "bench" else (partial(compare, versions=folded_versions), describe)


def _identity(path: Path) -> object:
    """Returns a key that is equal for all paths to one file, whether or not it exists yet."""
    try:
        found = path.stat()
    except OSError:
        return os.path.normcase(os.path.realpath(path))
    # Some file systems have no inode numbers.
    return (found.st_dev, found.st_ino) if found.st_ino else os.path.normcase(os.path.realpath(path))


def _may_be_data(path: Path) -> bool:
    """Whether an existing file could be data that the command reads. Only then is a slow search of folders needed."""
    return os.path.isfile(path) and (path.resolve().suffix.lower() not in _WRITTEN_SUFFIXES or path.stat().st_nlink > 1)


def _files_within(models: Sequence[Path], others: Mapping[Path, str]) -> Iterator[tuple[object, str]]:
    """Yields the identity and a description of each file read indirectly: external data, and the files in folders."""
    from bnfold.graph.io.read import load

    for model in models:
        with suppress(BnfoldError):  # the command itself reports a bad model
            yield from ((_identity(path), f"the external data of {model}") for path in load(model).data_files)
    for folder, flag in others.items():
        for root, _, names in os.walk(folder):
            files = (Path(root, name) for name in names if not name.lower().endswith(_WRITTEN_SUFFIXES))
            yield from ((_identity(path), f"{path}, in {flag}") for path in files)
