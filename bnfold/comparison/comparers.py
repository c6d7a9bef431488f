"""Runs the original batch by batch, and accumulates its differences from a second model or from saved results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from math import inf
from typing import Any

from bnfold.comparison.layers import INT8_DB, LayerErrors, expected_snr_db
from bnfold.comparison.operator_form import integer_tensors
from bnfold.comparison.result import LayerCloseness
from bnfold.data.axes import TensorAxes
from bnfold.data.batch import Batch
from bnfold.data.saved_outputs import SavedOutputs
from bnfold.graph.analysis.qdq import after_rounding
from bnfold.graph.dtypes import is_float
from bnfold.graph.signature import fed_inputs
from bnfold.measuring.accumulators import numbers_in
from bnfold.measuring.outputs import OutputErrors, Scorer
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.reference import MeasuringSetup, Reference
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import Runner, StagedRunner, with_float16_rounding
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.targets import Target

# Saved results don't state their number format. So the SNR to expect of a layer is taken to be this much above that of
# the best tensor that is not exactly equal.
_EXACT_MARGIN_DB = 3.0

_Tensors = Iterator[tuple[str, Any]]


class Partners:
    """Maps each tensor of the original to its partner, the corresponding tensor in the second model.

    If that tensor is quantized, the partner is the quantized version that the next layers read.
    """

    def __init__(self, diff: Diff) -> None:
        self.diff = diff
        self._integers = integer_tensors(diff.original, diff.other, diff.shared)
        inputs = [value.name for value in fed_inputs(diff.original.model.proto)]
        shared = [*inputs, *(name for name in diff.other.producers if name in diff.shared)]
        in_integers = {name: tensor.name for name, tensor in self._integers.items()}
        self.names = after_rounding(diff.other, shared) | in_integers
        self.originals = {name: name for name in shared} | {partner: name for name, partner in in_integers.items()}
        self.rescaled = diff.pairing.rescaled | {name for name, tensor in self._integers.items() if tensor.is_rescaled}
        # The partners' names as written in the second model's file, leaving out any with another scale or layout.
        self.in_file = {
            name: diff.written_names.get(partner, partner)
            for name, partner in self.names.items()
            if name not in self.rescaled and name not in diff.pairing.layouts
        }

    def as_floats(self, name: str, value: Any) -> Any:
        return self._integers[name].as_floats(value) if name in self._integers else value


class Comparer(ABC):
    """Accumulates the errors of outputs and inner tensors over batches.

    Inner tensors after a selection such as TopK are not measured, since their rows may be in a different order.
    """

    layers: LayerErrors

    def __init__(self, setup: MeasuringSetup, new_scorer: Callable[[], Scorer | None], groups: int) -> None:
        self.original = setup.runner
        self.setup = setup
        # The second model's errors with optimizations off, and in the target.
        self.outputs = OutputErrors(setup, new_scorer(), groups)
        self.deployed = OutputErrors(setup, new_scorer())
        self.deployed_failure: DoesNotRunError | None = None
        # For an emulated target: the errors with optimizations off, on just the samples that the emulator ran.
        self.on_emulated_samples = OutputErrors(setup)
        self.weight_bytes = setup.runner.flow.model.file_bytes

    @abstractmethod
    def add(self, batch: Batch) -> Reference:
        """Measure one batch, and return the original's results for it."""

    @abstractmethod
    def finish(self) -> list[LayerCloseness]:
        """Return the SNR of each inner tensor, and its drop at each layer. Call this after the last batch."""


class ModelComparer(Comparer):
    """Compares two models by running them side by side, so that each tensor is freed once both have computed it.

    `deployed` is the second model loaded in the runtime that --target names, or the error from loading it. It must
    output every tensor that is needed to measure the outputs.
    """

    def __init__(
        self,
        setup: MeasuringSetup,
        new_scorer: Callable[[], Scorer | None],
        groups: int,
        partners: Partners,
        deployed: Runner | DoesNotRunError | None,
        target: Target,
    ) -> None:
        super().__init__(setup, new_scorer, groups)
        self._partners = partners
        self._left_to_emulate = target.emulated_samples
        self._deployed = None if isinstance(deployed, DoesNotRunError) else deployed
        # After this many batches, only the outputs are measured.
        self.batches_with_layers = inf
        self.weight_bytes = 2 * partners.diff.weight_bytes
        self.deployed_failure = deployed if isinstance(deployed, DoesNotRunError) else None
        self._other = replace(self.original, flow=partners.diff.other, title="the second model")
        if target.computes_in_float16:
            self._other = with_float16_rounding(self._other)
        self._in_original = after_rounding(self.original.flow, partners.names) | {name: name for name in setup.watched}
        measured = partners.names.keys() - setup.selectors.keys()
        self.layers = LayerErrors(measured, partners.rescaled, TensorAxes(self.original, setup.batch, measured))

    def add(self, batch: Batch) -> Reference:
        is_run_in_target = self._left_to_emulate is None or self._left_to_emulate > 0
        reference = self._add_node_by_node(batch)
        partners = self._partners
        if is_run_in_target and self._deployed and not self.deployed_failure:
            try:
                results = self._deployed.outputs(batch.feeds)
            except DoesNotRunError as error:
                self.deployed_failure = error
            else:
                found = {name: partners.as_floats(name, results[partners.in_file[name]]) for name in self.setup.tensors}
                self.deployed.add(reference, found)
        return reference

    def _add_node_by_node(self, batch: Batch) -> Reference:
        """Run both models on a batch with optimizations off, and add the errors of their tensors."""
        expected, actual = Values(), Values()
        partners = self._partners
        watched = self.setup.watched
        with_layers = self.batches_with_layers > 0
        self.batches_with_layers -= 1
        in_original, in_other = (
            names if with_layers else {name: names[name] for name in watched & names.keys()}
            for names in (self._in_original, partners.names)
        )
        first = _keeping(_tensors(self.original, batch, in_original), watched, expected)
        second = ((name, partners.as_floats(name, new)) for name, new in _tensors(self._other, batch, in_other))
        for name, old, new in _side_by_side(first, _keeping(second, watched & partners.in_file.keys(), actual)):
            if with_layers:
                self.layers.add(name, old, new, batch)
        reference = self.setup.reference(batch, expected)
        self.outputs.add(reference, actual)
        self.outputs.add_ends(reference, expected, actual)
        if self._left_to_emulate is not None and self._left_to_emulate > 0:
            self._left_to_emulate -= batch.count
            self.on_emulated_samples.add(reference, actual)
        return reference

    def finish(self) -> list[LayerCloseness]:
        diff = self._partners.diff
        level = expected_snr_db(diff.other, diff.facts[1].float_types)
        return self.layers.results(diff.other, self._partners.originals, diff.written_names, level)


class SavedComparer(Comparer):
    """Compares the original with results that another runtime saved (--outputs)."""

    def __init__(self, setup: MeasuringSetup, new_scorer: Callable[[], Scorer | None], saved: SavedOutputs) -> None:
        super().__init__(setup, new_scorer, groups=1)
        self._saved = saved
        measured = set(saved.tensors) - setup.selectors.keys()
        self._axes = TensorAxes(self.original, setup.batch, measured)
        self._inner = measured.difference(setup.tensors)
        self.layers = LayerErrors(measured, set(), self._axes)

    def add(self, batch: Batch) -> Reference:
        expected = Values()
        tensors = self.original.each_value(batch.feeds, self._inner.union(self.setup.watched))
        for name, value in _keeping(tensors, self.setup.watched, expected):
            if name in self._inner and is_float(value) and (array := numbers_in(value)) is not None:
                array = self._axes.without_repeats(name, array, batch)
                self.layers.add(name, array, self._saved.take(name, array), batch)
        reference = self.setup.reference(batch, expected)
        actual = Values()
        for name, array in reference.values.items():
            rows = reference.row_axes.get(name)
            actual[name] = self._saved.take(name, array, rows.axis if rows and rows.varies else None)
            self.layers.add(name, array, actual[name], batch)
        self.outputs.add(reference, actual)
        return reference

    def finish(self) -> list[LayerCloseness]:
        self._saved.require_used_up()
        levels = self.layers.levels
        best = max([INT8_DB, *(level + _EXACT_MARGIN_DB for level in levels.values() if level < inf)])
        return self.layers.results(self.original.flow, {name: name for name in levels}, {}, best)


def _tensors(runner: StagedRunner, batch: Batch, names_in_model: dict[str, str]) -> _Tensors:
    """Run a model, and yield the tensors in `names_in_model` under the original's names."""
    originals = {in_model: name for name, in_model in names_in_model.items()}
    return ((originals[in_model], value) for in_model, value in runner.each_value(batch.feeds, originals))


def _keeping(tensors: _Tensors, names: Container[str], kept: Values) -> _Tensors:
    """Pass `tensors` through, and store those in `names` in `kept`."""
    for name, value in tensors:
        if name in names:
            kept[name] = value
        yield name, value


def _side_by_side(*runs: _Tensors) -> Iterator[tuple[str, Any, Any]]:
    """Yield each name that both runs produce, with its two values. The run that is behind goes next, to save memory."""
    waiting = Values(), Values()
    unfinished = [0, 1]
    while unfinished:
        side = min(unfinished, key=lambda side: len(waiting[side]))
        if (found := next(runs[side], None)) is None:
            unfinished.remove(side)
            continue
        name, waiting[side][name] = found
        if name in waiting[1 - side]:
            yield name, waiting[0].pop(name), waiting[1].pop(name)
