"""Accumulates the errors of a second model's outputs against the original's, and reports each output's figures."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text
from bnfold.measuring.classes import holds_class_numbers
from bnfold.measuring.ends import Source
from bnfold.measuring.reference import MeasuringSetup, Reference
from bnfold.measuring.result import MetricDrop, OutputCloseness, PartCloseness
from bnfold.measuring.tensor_errors import Level, TensorErrors
from bnfold.wording import command_line, listed, quoted

# Samples are split into this many groups to estimate a standard error, which is then accurate to about 20%.
GROUPS = 16


class Scorer(Protocol):
    """Scores both models by top-1 accuracy or by --metric. The implementations are in scores.py."""

    def add(self, reference: Reference, results: Mapping[str, Any]) -> None: ...

    def drop(self) -> MetricDrop:
        """How far the second model's score is below the original's. Call this after the last batch."""


class OutputErrors:
    """Accumulates the SNR and the class agreement of every output. With several `groups`, also standard errors."""

    def __init__(self, setup: MeasuringSetup, scorer: Scorer | None = None, groups: int = 1) -> None:
        self._setup = setup
        self.scorer = scorer
        self._tensors = {source: TensorErrors(source, groups) for source in setup.all_sources}
        # The error that the second model's selection steps add themselves, beyond the error in their inputs.
        self._ends = {name: TensorErrors(Source(name)) for name in setup.ends}
        self._agreeing, self._answers = Counter[str](), Counter[str]()
        # The outputs that had classes in every batch, that had selected rows, and that were not always empty.
        self._with_classes = set(setup.names)
        self._with_rows = set[str]()
        self._with_values = set[str]()

    def add(self, reference: Reference, results: Mapping[str, Any]) -> None:
        """Add one batch of the second model's `results`."""
        if self.scorer:
            self.scorer.add(reference, results)
        pairs = reference.paired_with(results, self._setup.tensors)
        self._with_rows.update(reference.row_axes)
        self._with_values.update(name for name, pair in pairs.items() if pair[0].size or pair[1].size)
        self._with_values.update(name for name in self._setup.names if name not in pairs)
        for source, errors in self._tensors.items():
            if source.name in pairs:
                errors.add(reference, *pairs[source.name])
        for name in self._with_classes & self._with_values & pairs.keys():
            self._count_answers(reference, name, *pairs[name])

    def add_ends(self, reference: Reference, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
        """Measure, on one batch, how the two models' final selection steps, such as ArgMax or NMS, differ.

        The original's selection is rerun on the second model's tensors, and the result is compared with the second
        model's outputs. `expected` and `actual` hold each model's values of the selection's inputs and outputs.
        """
        runner = self._setup.runner
        replayed: dict[str, Any] = {}
        for name, end in self._setup.ends.items():
            given = {read: expected[read] for read in end.reads}
            given |= {read: _in_type_of(given[read], actual[read]) for read in end.lossy_reads if read in actual}
            replayed |= runner.engine.evaluate(runner.flow, end.steps, [name], given, runner.precision)
        # If the original's steps can't run on those tensors, compare with the original's own output.
        reference = reference.with_values({name: expected[name] for name in replayed} | _computed(replayed))
        for name, pair in reference.paired_with(actual, replayed).items():
            self._ends[name].add(reference, *pair)

    def _count_answers(self, reference: Reference, name: str, expected: Array, actual: Array) -> None:
        """Count how many of a batch's predicted classes agree, or note that the output has no classes."""
        old, new = reference.classes(name, expected), reference.classes(name, actual)
        if old is None or not (holds_class_numbers(expected) or name in self._setup.with_scores):
            self._with_classes.remove(name)
            return
        is_valid = np.ones(old.shape, bool) if holds_class_numbers(expected) else old >= 0
        self._answers[name] += int(is_valid.sum())
        if new is not None and expected.shape == actual.shape:
            self._agreeing[name] += int((old == new)[is_valid].sum())

    @property
    def found_nothing(self) -> list[str]:
        """The outputs for which neither model ever selected a row, as when a detector finds no object."""
        return [text(name) for name in self._setup.names if name in self._with_rows - self._with_values]

    @property
    def always_empty(self) -> list[str]:
        """The outputs that were always empty in both models, apart from those in `found_nothing`."""
        return [text(name) for name in self._setup.names if name not in self._with_values | self._with_rows]

    def unmeasurable(self, hint: str) -> str | None:
        """An error message if some output has no finite number or all outputs are empty, and otherwise None.

        `hint` tells the user how to supply other inputs.
        """
        names = [text(name) for name in self._setup.names if name in self._with_values and not self._measured(name)]
        if names:
            alternative = (
                f", or leave it out with --ignore-output {command_line(names[:1])}" if self._setup.names[1:] else ""
            )
            return f"the output {listed(quoted(names))} holds no finite numbers on these inputs; {hint}{alternative}"
        if len(self.always_empty) == len(self._setup.names):
            cause = f"the output {listed(quoted(self.always_empty))} is empty on these inputs"
            return f"{cause}, so nothing can be measured; {hint}"
        return None

    @property
    def may_agree(self) -> bool:
        """Whether any output may hold class scores or class numbers. This can be asked after the first batch."""
        return any(map(self._may_agree, self._setup.names))

    def _may_agree(self, name: str) -> bool:
        """Whether one output may hold classes. One that concatenates different quantities does not."""
        errors = self._tensors.get(Source(name))
        return name in self._with_classes and not (errors and errors.has_cuts)

    def _measured(self, name: str) -> list[TensorErrors]:
        """The errors of the tensors at which an output is measured. The worst of them is reported for the output."""
        tensors = [self._tensors[source] for source in self._setup.sources[name]]
        found = [errors for errors in tensors if errors.whole.has_evidence]
        if name in self._ends and self._ends[name].whole.has_evidence:
            found.append(self._ends[name])
        return found or (tensors if name in self._with_rows - self._with_values else [])

    def levels(self) -> list[Level]:
        """The signal and noise of each part of each measured tensor. A tensor without parts counts as one part."""
        found = (errors.levels() for errors in self._tensors.values() if errors.whole.has_evidence)
        return [level for whole, parts in found for level in parts or [whole]]

    def results(self) -> Iterator[OutputCloseness]:
        """Yield each output's figures, taken from the worst of the tensors at which it is measured."""
        for name in self._setup.names:
            figures = [self._result(name, errors) for errors in self._measured(name)]
            if figures:
                yield min(figures, key=lambda output: (not output.problem, output.worst_snr_db))

    def _result(self, name: str, errors: TensorErrors) -> OutputCloseness:
        whole, levels = errors.levels()
        parts = tuple(PartCloseness(*level.part, level.snr_db) for level in levels if level.part)
        has_classes = self._may_agree(name) and self._answers[name] and not (parts and errors.source.name == name)
        agreement = self._agreeing[name] / self._answers[name] if has_classes else None
        measured_at = None if errors.source.name == name else text(errors.source.name)
        return OutputCloseness(
            text(name), whole.snr_db, errors.whole.cosine, agreement, parts, errors.whole.problem, measured_at
        )


def _in_type_of(original: Any, other: Any) -> Any:
    return other.astype(original.dtype) if isinstance(original, np.ndarray) and isinstance(other, np.ndarray) else other


def _computed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray | list)}
