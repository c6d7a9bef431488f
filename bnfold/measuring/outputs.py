"""Sums how close a second model's outputs are to the original's, as wholes and in their parts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bnfold.inputs.data import Sample
from bnfold.measuring.accumulators import Agreement, ErrorAccumulator, numbers_in
from bnfold.measuring.parts import ChannelErrors, Cuts, Part, choose_parts, cuts_in_graph
from bnfold.measuring.rows import Pair, RowAxis, matched, row_axis, selectors_before
from bnfold.model.dtypes import Array
from bnfold.model.proto import text
from bnfold.pairing.distance import is_float
from bnfold.results.comparison import MetricDrop, OutputCloseness, PartCloseness
from bnfold.runtime.runners import StagedRunner

Parts = dict[str, list[Part]]


@dataclass(frozen=True)
class Reference:
    """The original's numeric outputs for one batch."""

    sample: Sample
    outputs: dict[str, Array]
    row_axes: dict[str, RowAxis]

    @property
    def nbytes(self) -> int:
        return self.sample.nbytes + sum(values.nbytes for values in self.outputs.values())

    @property
    def samples_without_numbers(self) -> int:
        """Those with an input or an output that holds no finite number, or with a NaN that went in and came out."""
        count = self.sample.count
        inputs, outputs = (
            [
                array.reshape(count if array.shape[:1] == (count,) else 1, -1)
                for array in arrays
                if is_float(array) and array.size
            ]
            for arrays in (map(self.sample.without_repeats, self.sample.feeds.values()), self.outputs.values())
        )
        lacking = sum((~np.isfinite(rows).any(1) for rows in (*inputs, *outputs)), np.zeros(count))
        nan_in, nan_out = (sum(np.isnan(rows).any(1) for rows in side) for side in (inputs, outputs))
        return int(np.count_nonzero(lacking + nan_in * nan_out))

    def beside(self, results: Mapping[str, Any]) -> dict[str, Pair]:
        """Each output with another model's result for it, row by row."""
        pairs = {}
        for name, expected in self.outputs.items():
            actual = numbers_in(results[name])
            pairs[name] = expected, np.empty(0) if actual is None else self.sample.real_part(actual)
        return matched(pairs, self.row_axes)


class OutputForms:
    """What the original's graph says of its outputs: which have parts, and which have rows in an arbitrary order."""

    def __init__(self, runner: StagedRunner) -> None:
        self._runner, self._cuts = runner, dict[str, Cuts | None]()
        self.names = list(dict.fromkeys(runner.flow.outputs))
        self.selectors = selectors_before(runner.flow)
        chosen = (step.outputs[0] for name in self.names for step in self.selectors.get(name, ()))
        # The tensors that `reference` needs.
        self.watched = {*self.names, *chosen}

    def reference(self, sample: Sample, values: Mapping[str, Any]) -> Reference:
        outputs, axes = {}, {}
        for name in self.names:
            if (array := numbers_in(values[name])) is not None:
                outputs[name] = sample.real_part(array)
                if name in self.selectors and (axis := row_axis(array, self.selectors[name], values)):
                    axes[name] = axis
        return Reference(sample, outputs, axes)

    def run(self, sample: Sample) -> Reference:
        return self.reference(sample, self._runner.values_of(sample.feeds, self.watched))

    def cuts(self, name: str, sample: Sample) -> Cuts | None:
        """`sample` must give this output some values."""
        if name not in self._cuts:
            found, outputs = cuts_in_graph(self._runner, sample.feeds), self.names
            # An output that is empty on this sample shows no cuts, so it is looked at again on a later one.
            self._cuts |= {
                output: found[output] for output in outputs if output == name or output not in self.selectors
            }
        return self._cuts[name]


class Scorer(Protocol):
    """Scores both models by the user's measure. `scores` has the implementations."""

    def add(self, reference: Reference, results: Mapping[str, Any]) -> None: ...

    def drop(self) -> MetricDrop:
        """Call this once the data has been read through."""


class OutputErrors:
    def __init__(self, forms: OutputForms, scorer: Scorer | None = None) -> None:
        self._forms, self._outputs, self.scorer = forms, {name: _OneOutput() for name in forms.names}, scorer

    def add(self, reference: Reference, results: Mapping[str, Any]) -> None:
        if self.scorer:
            self.scorer.add(reference, results)
        batch_sizes = {shape[0] for shape in reference.sample.shapes.values() if shape}
        for name, (expected, actual) in reference.beside(results).items():
            output, rows = self._outputs[name], reference.row_axes.get(name)
            output.has_rows |= rows is not None
            if expected.size or actual.size:
                output.add(expected, actual, batch_sizes)
            if expected.size and expected.shape == actual.shape and is_float(expected):
                output.add_channels(expected, actual, self._forms.cuts(name, reference.sample), rows)

    @property
    def parts(self) -> Parts:
        return {name: output.parts for name, output in self._outputs.items()}

    @property
    def empty(self) -> list[str]:
        """The outputs in which both models found nothing."""
        return [text(name) for name, output in self._outputs.items() if output.is_empty and output.has_rows]

    @property
    def skipped(self) -> list[str]:
        return [text(name) for name, output in self._outputs.items() if not output.has_evidence]

    @property
    def may_agree(self) -> bool:
        """Whether an output may hold class scores or labels. One batch is enough to rule that out."""
        return any(output.may_agree for output in self._outputs.values())

    def results(self) -> Iterator[OutputCloseness]:
        return (output.result(text(name)) for name, output in self._outputs.items() if output.has_evidence)


class _OneOutput:
    def __init__(self) -> None:
        self.is_empty, self.has_rows, self._is_float = True, False, False
        self._whole, self._agreement = ErrorAccumulator(), Agreement()
        self._sums: dict[int, ChannelErrors] | None = None
        self._cuts: Cuts | None = None

    def add(self, expected: Array, actual: Array, batch_sizes: set[int]) -> None:
        self.is_empty, self._is_float = False, is_float(expected)
        self._whole.add(expected, actual)
        self._agreement.add(expected, actual, batch_sizes)

    def add_channels(self, expected: Array, actual: Array, cuts: Cuts | None, rows: RowAxis | None) -> None:
        if self._sums is None:
            axes = set() if cuts is None else {*cuts, 1, expected.ndim - 1} - {0, rows.axis if rows else 0}
            self._sums = {axis: ChannelErrors(axis, expected.shape[axis]) for axis in axes if axis < expected.ndim}
            self._cuts = cuts
        for axis, sums in list(self._sums.items()):
            if expected.shape[axis : axis + 1] == (sums.size,):
                sums.add(expected, actual)
            else:
                del self._sums[axis]  # an axis whose size varies holds positions, and not quantities

    @property
    def has_evidence(self) -> bool:
        return self._whole.has_evidence or (self.is_empty and self.has_rows)

    @property
    def parts(self) -> list[Part]:
        return choose_parts(self._sums or {}, self._cuts)

    @property
    def may_agree(self) -> bool:
        """The largest of different quantities, or of sorted scores, is no class."""
        return self._agreement.has_meaning and not (self._cuts or (self.has_rows and self._is_float))

    def result(self, name: str) -> OutputCloseness:
        parts = [
            PartCloseness(*part, (self._sums or {})[part.axis].snr_db(part.start, part.stop)) for part in self.parts
        ]
        parts.sort(key=lambda part: part.snr_db)
        agreement, whole = self._agreement.share if self.may_agree and not parts else None, self._whole
        return OutputCloseness(name, whole.snr_db(), whole.cosine, agreement, tuple(parts), whole.problem)
