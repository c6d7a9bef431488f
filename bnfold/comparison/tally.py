"""Runs the original on batch after batch, beside a second model or its saved results, and sums how close they are."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from math import inf

from bnfold.comparison.deployed import DefaultSession
from bnfold.comparison.layers import INT8_DB, LayerTally, sound_level
from bnfold.comparison.outputs import OutputForms, OutputTally, Reference
from bnfold.comparison.readings import Reading, behind_rounding, integer_readings
from bnfold.inputs.data import Sample
from bnfold.inputs.saved_outputs import SavedOutputs
from bnfold.model.signature import fed_inputs
from bnfold.pairing.closeness import numbers_in
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import is_float
from bnfold.results import LayerCloseness
from bnfold.runtime.engine import Values
from bnfold.runtime.runner import Runner
from bnfold.runtime.stages import side_by_side

# Saved results don't say their number format. A tensor this much better than the best inexact one counts as exact.
_EXACT_MARGIN_DB = 3.0


class Tally(ABC):
    layers: LayerTally

    def __init__(self, original: Runner) -> None:
        self.original, self.forms = original, OutputForms(original)
        self.outputs = OutputTally(self.forms)
        self.weight_bytes = original.flow.model.file_bytes

    @abstractmethod
    def add(self, sample: Sample) -> Reference: ...

    @abstractmethod
    def layer_results(self) -> list[LayerCloseness]: ...

    @abstractmethod
    def finish(self) -> list[str]:
        """Call this after the last batch. Returns warnings."""

    def _is_in_order(self, name: str) -> bool:
        """The rows of an inner tensor behind a TopK are not matched, so it is not measured."""
        return name not in self.forms.selectors


class ModelTally(Tally):
    """Runs the two models side by side, so that a tensor is dropped as soon as both have made it."""

    def __init__(self, original: Runner, diff: Diff, default_session: DefaultSession) -> None:
        super().__init__(original)
        self._diff, self._default, self.weight_bytes = diff, default_session, 2 * diff.weight_bytes
        self._other = Runner(original.engine, diff.other, original.precision, "the second model")
        self._deployed = OutputTally(self.forms)
        inputs = [value.name for value in fed_inputs(diff.original.model.proto)]
        shared = [*inputs, *(name for name in diff.other.producers if name in diff.shared)]
        integers = integer_readings(diff.original, diff.other, diff.shared)
        self._originals = {name: name for name in shared} | {each.tensor: name for name, each in integers.items()}
        self._readings = {name: Reading(own) for name, own in behind_rounding(diff.other, shared).items()} | integers
        self._watched = behind_rounding(diff.original, self._readings) | self.forms.watched
        rescaled = diff.pairing.rescaled | {name for name, each in integers.items() if each.is_rescaled}
        self.layers = LayerTally(set(filter(self._is_in_order, self._readings)), rescaled)

    def add(self, sample: Sample) -> Reference:
        expected, actual, watched = Values(), Values(), self.forms.watched
        first = _keeping(self.original.tensors(sample.feeds, self._watched), watched, expected)
        own_names = {name: each.tensor for name, each in self._readings.items()}
        second = _keeping(self._other.tensors(sample.feeds, own_names), watched, actual)
        for name, old, new in side_by_side(first, second):
            self.layers.add(name, old, self._readings[name].as_floats(new), sample)
        reference = self.forms.reference(sample, expected)
        deployed = self._default.run(self._other.in_declared_types(sample.feeds))
        self.outputs.add(reference, deployed if deployed and self._default.is_judged else actual)
        if deployed and not self._default.is_judged:
            self._deployed.add(reference, deployed)
        return reference

    def layer_results(self) -> list[LayerCloseness]:
        diff = self._diff
        level = sound_level(diff.other, diff.facts[1].float_types)
        return self.layers.results(diff.other, self._originals, diff.written_names, level)

    def finish(self) -> list[str]:
        return self._default.warnings(list(self.outputs.results()), list(self._deployed.results()))


class SavedTally(Tally):
    def __init__(self, original: Runner, saved: SavedOutputs) -> None:
        super().__init__(original)
        self._saved = saved
        self._inner = {name: name for name in saved.tensors if name not in self.forms.names and self._is_in_order(name)}
        self.layers = LayerTally(set(filter(self._is_in_order, saved.tensors)), set())

    def add(self, sample: Sample) -> Reference:
        expected, stages = Values(), self.original.tensors(sample.feeds, self._inner | self.forms.watched)
        for stage in _keeping(stages, self.forms.watched, expected):
            for name, value in stage.items():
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

    def layer_results(self) -> list[LayerCloseness]:
        levels = self.layers.levels
        best = max([INT8_DB, *(each + _EXACT_MARGIN_DB for each in levels.values() if each < inf)])
        return self.layers.results(self.original.flow, {name: name for name in levels}, {}, best)

    def finish(self) -> list[str]:
        self._saved.require_used_up()
        return []


def _keeping(stages: Iterator[Values], names: Container[str], kept: Values) -> Iterator[Values]:
    for stage in stages:
        kept |= {name: value for name, value in stage.items() if name in names}
        yield stage
