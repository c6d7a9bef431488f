"""What is measured of a model's outputs, and the original's values of that for one batch."""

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
    """The outputs of the model's body, less those that --ignore-output names."""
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


class OutputForms:
    """How each output is measured: at which tensors, along which axes, and in which parts."""

    def __init__(
        self,
        runner: StagedRunner,
        batch: Batch,
        names: list[str],
        counts_classes: bool,
        available: Collection[str] | None = None,
    ) -> None:
        """`counts_classes` if a goal needs an output with classes. `available` are the second model's inner tensors."""
        self.runner, self.batch, self.names, self._cuts = runner, batch, names, dict[str, Cuts | None]()
        self._most_values = 0
        self.ends = {
            name: end
            for name, end in selection_ends(runner, batch.feeds, names).items()
            if available is None or all(source.name in available for source in end.sources)
        }
        self.sources = {name: self.ends[name].sources if name in self.ends else [Source(name)] for name in names}
        self.tensors = list(dict.fromkeys((*names, *(source.name for source in self.all_sources))))
        self.axes, self.selectors = TensorAxes(runner, batch, self.tensors), selectors_before(runner.flow)
        chosen = (step.outputs[0] for name in self.tensors for step in self.selectors.get(name, ()))
        # The tensors that `reference` needs.
        self.watched = {*self.tensors, *chosen, *(name for end in self.ends.values() for name in end.reads)}
        kinds = {name: kind_of(runner.flow, name) for name in names}
        self.may_hold_scores = {name for name in names if kinds[name] != "embedding"}
        known = {name for name in names if kinds[name] == "scores"}
        # The outputs whose top class is compared. A goal on classes shows that the model has some.
        self.with_scores = self.may_hold_scores if counts_classes and not known else known

    def thinning(self, most_values: int) -> "OutputForms":
        """Forms that measure only evenly spaced rows of a tensor with more values than this in one sample."""
        forms = copy(self)
        forms._most_values = most_values
        return forms

    def thinned(self, name: str, values: Any, batch: Batch) -> Any:
        """Rows lie on the last axis but one. They all stay if they are samples, tokens with padding, or parts."""
        if not (self._most_values and isinstance(values, np.ndarray) and values.ndim > 2):
            return values
        step, axis = -(-values.size // (self._most_values * batch.size)), values.ndim - 2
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
        row_axes = {}
        for name in self.selectors.keys() & self.tensors:
            array = numbers_in(values[name])
            if array is not None and (axis := row_axis(array, self.selectors[name], values)):
                row_axes[name] = axis
        return Reference(self, batch, {}, row_axes).with_values(values)

    def run(self, batch: Batch) -> "Reference":
        return self.reference(batch, self.runner.values_of(batch.feeds, self.watched))

    def cuts(self, name: str, batch: Batch) -> Cuts | None:
        """`batch` must give this tensor some values."""
        if name not in self._cuts:
            # A tensor that is empty on this batch shows no cuts, so it is looked at again on a later one.
            names = [other for other in self.tensors if other == name or other not in self.selectors]
            self._cuts |= cuts_in_graph(self.runner, batch.feeds, names)
        return self._cuts[name]


@dataclass(frozen=True)
class Reference:
    """The original's numeric outputs for one batch, and the tensors that are measured in their place."""

    forms: OutputForms
    batch: Batch
    values: dict[str, Array]
    row_axes: dict[str, RowAxis]
    _sums: dict[tuple[Source, int | None], Array] = field(default_factory=dict)

    def with_values(self, results: Mapping[str, Any]) -> "Reference":
        return replace(self, values=self.arrays_in(results), _sums={})

    def arrays_in(self, results: Mapping[str, Any]) -> dict[str, Array]:
        """The measured tensors among a model's results, without the samples that only filled up the batch."""
        arrays = {name: numbers_in(results[name]) for name in self.forms.tensors if name in results}
        forms, batch = self.forms, self.batch
        return {
            name: forms.axes.without_repeats(name, forms.thinned(name, array, batch), batch)
            for name, array in arrays.items()
            if array is not None
        }

    @cached_property
    def outputs(self) -> dict[str, Array]:
        return {name: self.values[name] for name in self.forms.names if name in self.values}

    @property
    def nbytes(self) -> int:
        return self.batch.nbytes + sum(values.nbytes for values in self.values.values())

    def sample_axis(self, name: str) -> int | None:
        """Of a tensor without repeats."""
        values, rows = self.values[name], self.row_axes.get(name)
        axis = self.forms.axes.sample_axis(name, values, replace(self.batch, repeats=0))
        return None if rows and axis == rows.axis else axis

    def real_places(self, name: str, values: Array) -> Array | None:
        return self.forms.axes.real_places(name, values, self.batch)

    def sums(self, source: Source, axis: int | None) -> Array:
        """The `channel_sums` of a measured tensor. Small ones are kept, since one reference serves many candidates."""
        if (sums := self._sums.get((source, axis))) is None:
            values = without_row_means(self.values[source.name], source.shared_axis)
            sums = channel_sums(values, axis, self.real_places(source.name, values))
            if sums.nbytes <= max(values.nbytes, _SMALL_BYTES):
                self._sums[source, axis] = sums
        return sums

    def beside(self, results: Mapping[str, Any], names: Collection[str]) -> dict[str, Pair]:
        """Each of these tensors with another model's result for it, row by row."""
        actual = self.arrays_in({name: results[name] for name in names})
        pairs = {name: (self.values[name], actual.get(name, np.empty(0))) for name in names if name in self.values}
        return matched(pairs, {name: axis for name, axis in self.row_axes.items() if name in pairs})

    def classes(self, name: str, values: Array) -> Array | None:
        """The class numbers or the top classes in either model's values of an output. None if it has no classes."""
        real = self.real_places(name, values)
        if holds_class_numbers(values):
            return values if real is None else values[np.broadcast_to(real, values.shape)]
        # The largest of sorted scores is no class.
        if name not in self.forms.may_hold_scores or name in self.row_axes or values.ndim != self.values[name].ndim:
            return None
        scores = values if real is None else np.where(real, values, -np.inf)
        return top_classes(scores, self.sample_axis(name), self.batch.count)

    @property
    def samples_without_numbers(self) -> int:
        """Those with an input or an output that holds no finite number, or with a NaN that went in and came out."""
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
