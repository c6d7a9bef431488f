"""Calls the user's metric in the parent process, since a closure or a notebook's function can't be pickled."""

import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import walk_tb
from typing import Any, TypeVar, cast

import numpy as np

from bnfold.errors import UsageError
from bnfold.graph.dtypes import Array
from bnfold.measuring.options import LossyOptions, Metric, metric_file_and_name
from bnfold.measuring.result import MetricDrop
from bnfold.runtime.child import ask_parent
from bnfold.runtime.process import Child
from bnfold.runtime.streams import stdout_to_stderr

# The jackknife leaves out one of this many groups of samples at a time.
_GROUPS = 10
# How far a score may lie outside 0 to 1 through rounding, as a float32 cosine can.
_ROUNDING = 1e-5

_Result = TypeVar("_Result")
# An entry for each sample, with the outputs by name.
Outputs = list[dict[str, Array]]


@dataclass(frozen=True)
class Question:
    """The child's request to have the metric computed: both models' outputs and the labels, for each sample."""

    outputs: Outputs
    reference: Outputs
    labels: list[Any] | None


def ask(question: Question) -> MetricDrop:
    """Ask the parent process to score these outputs. Only works inside a call made by `call_with_metric`."""
    return cast(MetricDrop, ask_parent(question))


def call_with_metric(child: Child, work: Callable[..., _Result], *arguments: object, options: LossyOptions) -> _Result:
    """Call `work(progress, *arguments, options)` in the child, and compute the user's metric whenever it asks.

    In the options that the child gets, the metric is replaced by its name.
    """
    if (metric := options.goals.metric) is None:
        return child.call(work, *arguments, options)
    user = _UserMetric(metric)
    with_its_name = replace(options, goals=replace(options.goals, metric=user.name))
    return child.call_and_answer(user.drop, work, *arguments, with_its_name)


class _UserMetric:
    """The user's metric function, given directly or loaded from FILE.py:NAME."""

    def __init__(self, metric: Metric | str) -> None:
        self._file: Path | None = None
        self.name: str = getattr(metric, "__name__", type(metric).__name__)
        if isinstance(metric, str):
            self._file, self.name = metric_file_and_name(metric)
        with self._running_users_code():
            found = runpy.run_path(str(self._file)).get(self.name) if self._file else metric
        if not callable(found):
            raise UsageError(f"--metric {self._file} has no function {self.name}; name one that it defines")
        self._function: Metric = found

    def drop(self, question: Question) -> MetricDrop:
        """Score both models, and compute the drop with its confidence interval.

        The interval comes from a grouped jackknife, which also works for scores such as mAP that are not simple means.
        """
        samples = range(len(question.outputs))
        original, other = self._scores(question, samples)
        if not original:
            cause = f"the metric {self.name} gives the original a score of 0, so no drop can be measured"
            raise UsageError(f"{cause}; check the metric, the labels and how the data is prepared")
        drop = 100 * (original - other)
        groups = min(_GROUPS, len(samples))
        half_width = 200.0  # with one sample, the interval is the whole range
        if groups > 1:
            subsets = ([index for index in samples if index % groups != group] for group in range(groups))
            drops = [100 * np.subtract(*self._scores(question, subset)) for subset in subsets]
            half_width = _student_quantile(groups - 1) * float(np.sqrt((groups - 1) * np.var(drops)))
        interval = max(-100.0, drop - half_width), min(100.0, drop + half_width)
        return MetricDrop(self.name, original, other, drop, interval, len(samples))

    def _scores(self, question: Question, samples: Sequence[int]) -> tuple[float, float]:
        """The original's score and the second model's, on the given samples."""
        return self._score(question.reference, question, samples), self._score(question.outputs, question, samples)

    def _score(self, outputs: Outputs, question: Question, samples: Sequence[int]) -> float:
        def copied(entries: Outputs) -> Outputs:
            """Copy the samples' outputs, since metrics often modify them, as when decoding boxes in place."""
            return [{name: values.copy() for name, values in entries[index].items()} for index in samples]

        labels = question.labels and [question.labels[index] for index in samples]
        with self._running_users_code():
            score = float(self._function(copied(outputs), copied(question.reference), labels))
        if not -_ROUNDING <= score <= 1 + _ROUNDING:
            raise UsageError(f"the metric {self.name} returned {score:g}; return a score from 0 to 1, with 1 the best")
        return min(1.0, max(0.0, score))

    @contextmanager
    def _running_users_code(self) -> Iterator[None]:
        """Set up for running the user's code, and turn its exceptions into a UsageError.

        A metric file can import modules from its own folder, as a script can. What it prints goes to stderr, to keep
        the JSON on stdout valid.
        """
        folders = [str(Path(self._file).absolute().parent)] if self._file else []
        sys.path[:0] = folders
        try:
            with stdout_to_stderr() if self._file else nullcontext():
                yield
        except (Exception, SystemExit) as error:
            cause = f"the metric {self.name} failed{_place_of(error, self._file)} ({type(error).__name__}: {error})"
            usage = f"{self.name}(outputs, reference, labels) takes lists with one entry per sample"
            raise UsageError(f"{cause}; {usage}, and must return one number") from error
        finally:
            for folder in folders:
                sys.path.remove(folder)


def _place_of(error: BaseException, file: Path | None) -> str:
    lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == str(file)]
    return f" at line {lines[-1]} of {file}" if lines else ""


def _student_quantile(degrees: int) -> float:
    """The 97.5% quantile of Student's t, from its series in 1 / degrees. Accurate to 1% for 3 or more degrees."""
    return 1.96 + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3 + 1.590 / degrees**4
