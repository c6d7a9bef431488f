"""Calls the user's metric in the user's own process, since a closure or a notebook's function can't be pickled."""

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
# A float32 cosine may come out this far over 1.
_ROUNDING = 1e-5

_Result = TypeVar("_Result")
# An entry for each sample, with the outputs by name.
Outputs = list[dict[str, Array]]


@dataclass(frozen=True)
class Question:
    outputs: Outputs
    reference: Outputs
    labels: list[Any] | None


def ask(question: Question) -> MetricDrop:
    """Has the parent score these outputs. For work that `call_with_metric` started."""
    return cast(MetricDrop, ask_parent(question))


def call_with_metric(child: Child, work: Callable[..., _Result], *arguments: object, options: LossyOptions) -> _Result:
    """Calls `work(progress, *arguments, options)` in the child, where the options have only the metric's name."""
    if (metric := options.goals.metric) is None:
        return child.call(work, *arguments, options)
    user = _UserMetric(metric)
    with_its_name = replace(options, goals=replace(options.goals, metric=user.name))
    return child.call_and_answer(user.drop, work, *arguments, with_its_name)


class _UserMetric:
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
        """The interval is a grouped jackknife's, which also suits a score that is no mean over samples, such as mAP."""
        samples = range(len(question.outputs))
        original, other = self._scores(question, samples)
        if not original:
            cause = f"the metric {self.name} gives the original a score of 0, so no drop can show"
            raise UsageError(f"{cause}; check the metric, the labels and how the data is prepared")
        drop, groups, reach = 100 * (original - other), min(_GROUPS, len(samples)), 200.0
        if groups > 1:
            subsets = ([at for at in samples if at % groups != group] for group in range(groups))
            drops = [100 * np.subtract(*self._scores(question, subset)) for subset in subsets]
            reach = _student_quantile(groups - 1) * float(np.sqrt((groups - 1) * np.var(drops)))
        interval = max(-100.0, drop - reach), min(100.0, drop + reach)
        return MetricDrop(self.name, original, other, drop, interval, len(samples))

    def _scores(self, question: Question, samples: Sequence[int]) -> tuple[float, float]:
        """The original's, and the other model's."""
        return self._score(question.reference, question, samples), self._score(question.outputs, question, samples)

    def _score(self, outputs: Outputs, question: Question, samples: Sequence[int]) -> float:
        def copied(entries: Outputs) -> Outputs:
            """Decoding boxes in place is common."""
            return [{name: values.copy() for name, values in entries[at].items()} for at in samples]

        labels = question.labels and [question.labels[at] for at in samples]
        with self._running_users_code():
            score = float(self._function(copied(outputs), copied(question.reference), labels))
        if not -_ROUNDING <= score <= 1 + _ROUNDING:
            raise UsageError(f"the metric {self.name} returned {score:g}; return a score from 0 to 1, with 1 the best")
        return min(1.0, max(0.0, score))

    @contextmanager
    def _running_users_code(self) -> Iterator[None]:
        """A file imports its neighbours, as a script would. What it prints stays out of the JSON on stdout."""
        folders = [str(Path(self._file).absolute().parent)] if self._file else []
        sys.path[:0] = folders
        try:
            with stdout_to_stderr() if self._file else nullcontext():
                yield
        except (Exception, SystemExit) as error:
            cause = f"the metric {self.name} failed{_place_of(error, self._file)} ({type(error).__name__}: {error})"
            form = f"{self.name}(outputs, reference, labels) gets a list with an entry for each sample in each"
            raise UsageError(f"{cause}; mend it: {form}, and returns one number") from error
        finally:
            for folder in folders:
                sys.path.remove(folder)


def _place_of(error: BaseException, file: Path | None) -> str:
    lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == str(file)]
    return f" at line {lines[-1]} of {file}" if lines else ""


def _student_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t, by its series in 1 / degrees. It is within 1% from 3 degrees on."""
    return 1.96 + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3 + 1.590 / degrees**4
