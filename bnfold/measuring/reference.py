"""Decides how each output is measured, and holds the original model's results as the reference to compare with."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from bnfold.data.axes import TensorAxes
from bnfold.data.batch import Batch
from bnfold.errors import UsageError
from bnfold.graph.dtypes import Array, is_float
from bnfold.graph.proto import text
from bnfold.measuring.accumulators import numbers_in
from bnfold.measuring.classes import holds_class_numbers, kind_of, top_classes
from bnfold.measuring.ends import Source, selection_ends
from bnfold.measuring.options import LossyOptions
from bnfold.measuring.parts import Cuts, cuts_in_graph
from bnfold.measuring.plugins import PluginEnd
from bnfold.measuring.rows import Pair, RowAxis, matched, row_axis, selectors_before
from bnfold.measuring.signal import channel_sums, without_row_means
from bnfold.runtime.runners import StagedRunner
from bnfold.wording import listed, quoted

_SMALL_BYTES = 1 << 17


def judged_outputs(model: PluginEnd, options: LossyOptions) -> list[str]:
    """The outputs to measure: those of the model without its plugins, except any that match --ignore-output."""
    names = [value.name for value in model.model.proto.graph.output]
    ignored = set[str]()
    for glob in options.ignore_output:
        found = [name for name in (*names, *model.stands_for) if text(name) == glob or fnmatchcase(text(name), glob)]
        if not found and not options.is_one_of_several:
            known = listed(quoted(map(text, names)))
            raise UsageError(f"--ignore-output {glob!r} matches no output; the model's outputs are {known}")
        ignored.update(found)
    ignored.update(name for name, outputs in model.stands_for.items() if name not in names and ignored >= {*outputs})
    judged = [value.name for value in model.body.proto.graph.output if value.name not in ignored]
    if ignored and not judged:
        raise UsageError("--ignore-output matches every output, so nothing is left to measure; narrow the pattern")
    return list(dict.fromkeys(judged))


class MeasuringSetup:
    """How each output is measured: at which tensors, along which axes, and in which parts.

    `counts_classes` is true if a goal needs an output with classes. `available` lists the inner tensors that can be
    read from the second model, or is None if all can.
    """

    def __init__(
        self,
        runner: StagedRunner,
        batch: Batch,
        names: list[str],
        counts_classes: bool,
        available: Collection[str] | None = None,
    ) -> None:
        self.runner = runner
        self.batch = batch
        self.names = names
        self._cuts: dict[str, Cuts | None] = {}
        self._most_values = 0
        self.ends = {
            name: end
            for name, end in selection_ends(runner, batch.feeds, names).items()
            if available is None or all(source.name in available for source in end.sources)
        }
        self.sources = {name: self.ends[name].sources if name in self.ends else [Source(name)] for name in names}
        self.tensors = list(dict.fromkeys((*names, *(source.name for source in self.all_sources))))
        self.axes = TensorAxes(runner, batch, self.tensors)
        self.selectors = selectors_before(runner.flow)
        chosen = (step.outputs[0] for name in self.tensors for step in self.selectors.get(name, ()))
        # The tensors whose values must be passed to `reference`.
        self.watched = {*self.tensors, *chosen, *(name for end in self.ends.values() for name in end.reads)}
        kinds = {name: kind_of(runner.flow, name) for name in names}
        self.may_hold_scores = {name for name in names if kinds[name] != "embedding"}
        known = {name for name in names if kinds[name] == "scores"}
        # The outputs whose top class is compared. If the user set a goal on classes but no output is known to hold
        # scores, any output that might is used.
        self.with_scores = self.may_hold_scores if counts_classes and not known else known

    def with_subsampling(self, most_values: int) -> "MeasuringSetup":
        """A copy that measures only evenly spaced rows of any tensor with more than `most_values` values per sample."""
        setup = copy(self)
        setup._most_values = most_values
        return setup

    def subsampled(self, name: str, values: Any, batch: Batch) -> Any:
        """Keep evenly spaced rows of a large tensor, along its second to last axis.

        All rows are kept if that is the sample axis or a Concat's axis, if the tensor depends on a selection such as
        TopK, or if the batch has padding tokens.
        """
        if not (self._most_values and isinstance(values, np.ndarray) and values.ndim > 2):
            return values
        step = -(-values.size // (self._most_values * batch.size))  # rounded up
        axis = values.ndim - 2
        if step < 2 or name in self.selectors or axis == self.axes.sample_axis(name, values, batch):
            return values
        has_padding = any(batch.real_tokens(mask) is not None for mask in batch.token_masks)
        if has_padding or axis in (self.cuts(name, batch) or ()):
            return values
        return values[..., : max(step, values.shape[axis] // step * step) : step, :].copy()

    @property
    def all_sources(self) -> list[Source]:
        return list(dict.fromkeys(source for sources in self.sources.values() for source in sources))

    def reference(self, batch: Batch, values: Mapping[str, Any]) -> "Reference":
        """Build a batch's `Reference`. `values` must hold the original's value of every tensor in `self.watched`."""
        row_axes = {}
        for name in self.selectors.keys() & self.tensors:
            array = numbers_in(values[name])
            if array is not None and (axis := row_axis(array, self.selectors[name], values)):
                row_axes[name] = axis
        return Reference(self, batch, {}, row_axes).with_values(values)

    def run(self, batch: Batch) -> "Reference":
        """Run the original model on a batch, and return its `Reference`."""
        return self.reference(batch, self.runner.values_of(batch.feeds, self.watched))

    def cuts(self, name: str, batch: Batch) -> Cuts | None:
        """The cached `cuts_in_graph` of a tensor, which must not be empty on `batch`."""
        if name not in self._cuts:
            # Other tensors that follow a selection may be empty on this batch, so they wait until they are asked for.
            names = [other for other in self.tensors if other == name or other not in self.selectors]
            self._cuts |= cuts_in_graph(self.runner, batch.feeds, names)
        return self._cuts[name]


@dataclass(frozen=True)
class Reference:
    """The original model's results for one batch: its numeric outputs, and any tensors measured in their place.

    An ArgMax's output, for example, is measured at the scores that the ArgMax reads.
    """

    setup: MeasuringSetup
    batch: Batch
    values: dict[str, Array]
    row_axes: dict[str, RowAxis]
    _sums: dict[tuple[Source, int | None], Array] = field(default_factory=dict)

    def with_values(self, results: Mapping[str, Any]) -> "Reference":
        return replace(self, values=self.arrays_in(results), _sums={})

    def arrays_in(self, results: Mapping[str, Any]) -> dict[str, Array]:
        """Extract the measured tensors from a model's results, without the repeated samples that pad the batch."""
        arrays = {name: numbers_in(results[name]) for name in self.setup.tensors if name in results}
        setup, batch = self.setup, self.batch
        return {
            name: setup.axes.without_repeats(name, setup.subsampled(name, array, batch), batch)
            for name, array in arrays.items()
            if array is not None
        }

    @cached_property
    def outputs(self) -> dict[str, Array]:
        return {name: self.values[name] for name in self.setup.names if name in self.values}

    @property
    def nbytes(self) -> int:
        return self.batch.nbytes + sum(values.nbytes for values in self.values.values())

    def sample_axis(self, name: str) -> int | None:
        """The axis of a measured tensor that indexes the samples, or None if it has no such axis."""
        values, rows = self.values[name], self.row_axes.get(name)
        axis = self.setup.axes.sample_axis(name, values, replace(self.batch, repeats=0))
        return None if rows and axis == rows.axis else axis

    def real_places(self, name: str, values: Array) -> Array | None:
        """A mask that is False at padding tokens, or None if the tensor has no padding."""
        return self.setup.axes.real_places(name, values, self.batch)

    def sums(self, source: Source, axis: int | None) -> Array:
        """The `channel_sums` of a measured tensor. Small ones are cached, since many models may be compared with it."""
        if (sums := self._sums.get((source, axis))) is None:
            values = without_row_means(self.values[source.name], source.shared_axis)
            sums = channel_sums(values, axis, self.real_places(source.name, values))
            if sums.nbytes <= max(values.nbytes, _SMALL_BYTES):
                self._sums[source, axis] = sums
        return sums

    def paired_with(self, results: Mapping[str, Any], names: Collection[str]) -> dict[str, Pair]:
        """Pair the original's value of each named tensor with its value in `results`, matching up selected rows."""
        actual = self.arrays_in({name: results[name] for name in names})
        pairs = {name: (self.values[name], actual.get(name, np.empty(0))) for name in names if name in self.values}
        return matched(pairs, {name: axis for name, axis in self.row_axes.items() if name in pairs})

    def classes(self, name: str, values: Array) -> Array | None:
        """The predicted classes in `values`, which are either model's result for an output. None if it has none."""
        real = self.real_places(name, values)
        if holds_class_numbers(values):
            return values if real is None else values[np.broadcast_to(real, values.shape)]
        # Selected rows are usually sorted, so their argmax is not a class.
        if name not in self.setup.may_hold_scores or name in self.row_axes or values.ndim != self.values[name].ndim:
            return None
        scores = values if real is None else np.where(real, values, -np.inf)
        return top_classes(scores, self.sample_axis(name), self.batch.count)

    @property
    def samples_without_numbers(self) -> int:
        """Count the samples in this batch that can't be measured.

        Such a sample has an input or output with no finite number, or has a NaN in both an input and an output.
        """
        batch = self.batch
        inputs = [batch.rows(name) for name, value in batch.feeds.items() if is_float(value)]
        outputs = [
            values[None] if (axis := self.sample_axis(name)) is None else np.moveaxis(values, axis, 0)
            for name, values in self.outputs.items()
            if is_float(values)
        ]
        inputs, outputs = ([rows.reshape(len(rows), -1) for rows in side if rows.size] for side in (inputs, outputs))
        lacking = sum((~np.isfinite(rows).any(1) for rows in (*inputs, *outputs)), np.zeros(batch.count))
        nan_in, nan_out = (sum(np.isnan(rows).any(1) for rows in side) for side in (inputs, outputs))
        return int(np.count_nonzero(lacking + nan_in * nan_out))
