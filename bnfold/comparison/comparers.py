"""Runs the original on batch after batch, beside a second model or its saved results, and sums the errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from math import inf
from typing import Any

from bnfold.analysis.qdq import after_rounding
from bnfold.comparison.layers import INT8_DB, LayerErrors, expected_snr_db
from bnfold.comparison.operator_form import integer_tensors
from bnfold.inputs.data import Sample
from bnfold.inputs.saved_outputs import SavedOutputs
from bnfold.measuring.accumulators import numbers_in
from bnfold.measuring.outputs import OutputErrors, OutputForms, Reference, Scorer
from bnfold.model.signature import fed_inputs
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import is_float
from bnfold.results.comparison import LayerCloseness
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import Runner, StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# Saved results don't say their number format. A tensor this much better than the best inexact one counts as exact.
_EXACT_MARGIN_DB = 3.0

_Tensors = Iterator[tuple[str, Any]]


class Comparer(ABC):
    """Inner tensors after a TopK are not measured, since their rows are not matched."""

    layers: LayerErrors

    def __init__(self, original: StagedRunner, new_scorer: Callable[[], Scorer | None]) -> None:
        self.original, self.forms = original, OutputForms(original)
        # Of the second model as its file spells it, and as its runtime runs it.
        self.outputs, self.deployed = (OutputErrors(self.forms, new_scorer()) for _ in range(2))
        self.deployed_failure: DoesNotRunError | None = None
        # If the runtime is an emulator: of the model as its file spells it, on only the samples that were emulated.
        self.on_emulated_samples = OutputErrors(self.forms)
        self.weight_bytes = original.flow.model.file_bytes

    @abstractmethod
    def add(self, sample: Sample) -> Reference: ...

    @abstractmethod
    def finish(self) -> list[LayerCloseness]:
        """Call this after the last batch."""


class ModelComparer(Comparer):
    """Runs the two models side by side, so that a tensor is dropped as soon as both have made it."""

    def __init__(
        self,
        original: StagedRunner,
        new_scorer: Callable[[], Scorer | None],
        diff: Diff,
        deployed: Runner | DoesNotRunError | None,
        most_emulated: int | None,
    ) -> None:
        super().__init__(original, new_scorer)
        self._left_to_emulate = most_emulated
        self._diff, self._deployed, self.weight_bytes = diff, deployed, 2 * diff.weight_bytes
        self.deployed_failure = deployed if isinstance(deployed, DoesNotRunError) else None
        self._other = replace(original, flow=diff.other, title="the second model")
        inputs = [value.name for value in fed_inputs(diff.original.model.proto)]
        shared = [*inputs, *(name for name in diff.other.producers if name in diff.shared)]
        self._integers = integers = integer_tensors(diff.original, diff.other, diff.shared)
        in_integers = {name: tensor.name for name, tensor in integers.items()}
        self._originals = {name: name for name in shared} | {own: name for name, own in in_integers.items()}
        self._in_other = after_rounding(diff.other, shared) | in_integers
        self._in_original = after_rounding(diff.original, self._in_other) | {name: name for name in self.forms.watched}
        rescaled = diff.pairing.rescaled | {name for name, tensor in integers.items() if tensor.is_rescaled}
        self.layers = LayerErrors(self._in_other.keys() - self.forms.selectors.keys(), rescaled)

    def add(self, sample: Sample) -> Reference:
        expected, actual, watched = Values(), Values(), self.forms.watched
        first = _keeping(_tensors(self.original, sample, self._in_original), watched, expected)
        second = _keeping(_tensors(self._other, sample, self._in_other), watched, actual)
        for name, old, new in _side_by_side(first, second):
            self.layers.add(name, old, self._integers[name].as_floats(new) if name in self._integers else new, sample)
        reference = self.forms.reference(sample, expected)
        self.outputs.add(reference, actual)
        if self._left_to_emulate is not None:
            if self._left_to_emulate <= 0:
                return reference
            self._left_to_emulate -= sample.count
            self.on_emulated_samples.add(reference, actual)
        if self._deployed and not isinstance(self._deployed, DoesNotRunError) and not self.deployed_failure:
            try:
                self.deployed.add(reference, self._deployed.outputs(sample.feeds))
            except DoesNotRunError as error:
                self.deployed_failure = error
        return reference

    def finish(self) -> list[LayerCloseness]:
        diff = self._diff
        level = expected_snr_db(diff.other, diff.facts[1].float_types)
        return self.layers.results(diff.other, self._originals, diff.written_names, level)


class SavedComparer(Comparer):
    def __init__(self, original: StagedRunner, new_scorer: Callable[[], Scorer | None], saved: SavedOutputs) -> None:
        super().__init__(original, new_scorer)
        self._saved, measured = saved, set(saved.tensors) - self.forms.selectors.keys()
        self._inner, self.layers = measured.difference(self.forms.names), LayerErrors(measured, set())

    def add(self, sample: Sample) -> Reference:
        expected, tensors = Values(), self.original.each_value(sample.feeds, self._inner.union(self.forms.watched))
        for name, value in _keeping(tensors, self.forms.watched, expected):
            if name in self._inner and is_float(value) and (array := numbers_in(value)) is not None:
                array = sample.without_repeats(array)
                self.layers.add(name, array, self._saved.take(name, array), sample)
        reference, actual = self.forms.reference(sample, expected), Values()
        for name, array in reference.outputs.items():
            rows = reference.row_axes.get(name)
            actual[name] = self._saved.take(name, array, rows.axis if rows and rows.varies else None)
            self.layers.add(name, array, actual[name], sample)
        self.outputs.add(reference, actual)
        return reference

    def finish(self) -> list[LayerCloseness]:
        self._saved.require_used_up()
        levels = self.layers.levels
        best = max([INT8_DB, *(level + _EXACT_MARGIN_DB for level in levels.values() if level < inf)])
        return self.layers.results(self.original.flow, {name: name for name in levels}, {}, best)


def _tensors(runner: StagedRunner, sample: Sample, own_names: dict[str, str]) -> _Tensors:
    originals = {own: name for name, own in own_names.items()}
    return ((originals[own], value) for own, value in runner.each_value(sample.feeds, originals))


def _keeping(tensors: _Tensors, names: Container[str], kept: Values) -> _Tensors:
    for name, value in tensors:
        if name in names:
            kept[name] = value
        yield name, value


def _side_by_side(*runs: _Tensors) -> Iterator[tuple[str, Any, Any]]:
    """Each name that both runs give, with its two values. The run that lags goes next, so that few values wait."""
    waiting, unfinished = (Values(), Values()), [0, 1]
    while unfinished:
        side = min(unfinished, key=lambda side: len(waiting[side]))
        if (found := next(runs[side], None)) is None:
            unfinished.remove(side)
            continue
        name, waiting[side][name] = found
        if name in waiting[1 - side]:
            yield name, waiting[0].pop(name), waiting[1].pop(name)
