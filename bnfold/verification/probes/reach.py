"""Tests a change on the values that reach its differences, and records which differences have been reached.

The values are fed to the region's leaves. If a differing node reads a tensor from inside the region, that tensor may
never take the values that it needs, and the change is then reported as unchecked.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import ceil, prod
from typing import Any

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import KEEPS_INDICES
from bnfold.graph.dtypes import Array, broadcasts, is_float
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import distance
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.change_batch import ChangeBatch, TestInput
from bnfold.verification.context import STAGE_BYTES, Context
from bnfold.verification.probes.branches import can_swap_branches, with_the_other_branch
from bnfold.verification.probes.differences import Difference, Need, setting_differences, table_differences
from bnfold.verification.probes.reaching_values import not_among, values_needed, values_to_try
from bnfold.verification.probes.settings import sites_of
from bnfold.verification.probes.synthetic_inputs import LARGE, SMALL, SyntheticInputs
from bnfold.verification.verdicts import Verdict, has_failed, has_passed
from bnfold.wording import listed

# With at most this many values, each gets a run in which it fills the whole tensor. With more, they share runs.
_FEW = 64
# The most values to look up in one run. This many table rows of 2,048 float32 values fill the memory of a stage.
_ROWS_AT_ONCE = STAGE_BYTES // (2048 * 4)
# The most runs for one difference. Any values that are left over count as not reached.
_MOST_RUNS = 1024
# The amplitudes of the random values that are tried as long as some difference has not been reached.
_AMPLITUDES = (1.0, SMALL, LARGE, LARGE**2, LARGE**3, LARGE**4) * 2


class Reach:
    """Tracks the test coverage of one change: its differences, and which of them have been reached."""

    def __init__(self, context: Context, diff: Diff, change: Change, synthetic: SyntheticInputs) -> None:
        self._context = context
        self._diff = diff
        self._change = change
        self._synthetic = synthetic
        self._boundary = synthetic.boundary_of(change)
        self._steps = (
            dict.fromkeys((*self._steps_for_one_region_only(), *change.original.steps)),
            dict.fromkeys(change.other.steps),
        )
        # Subgraphs that have a partner are checked as graphs of their own.
        found = [] if diff.bodies(change) else self._differences()
        self.of_sizes = [difference for difference in found if difference.is_of_size]
        self._value_differences = [difference for difference in found if not difference.is_of_size]
        # For each required difference, the values that its tensor has yet to take. None until its type is known.
        self._unseen: dict[Difference, Array | None] = dict.fromkeys(
            difference for difference in self._value_differences if difference.is_required
        )
        # For each difference that depends on a size, the lengths that its tensor had on the latest input.
        self.lengths: dict[Difference, list[int]] = {}
        # The differences that depend on a size for which no input could be made.
        self.out_of_reach: list[Difference] = []

    @property
    def is_open(self) -> bool:
        """Whether another model input could reach more of the differences."""
        return bool(self._unseen or self.of_sizes)

    def why_not_reached(self) -> str | None:
        """Describe the first difference that was not reached, for a message. None if all were."""
        for difference, unseen in self._unseen.items():
            step, tensor = difference.site.step, difference.tensor
            if unseen is None or difference.need is Need.ROWS:
                return f"{step} differs, and no input was found that tests the difference"
            return f"{step} differs when `{tensor}` has {_in_words(unseen)}, which no input produced"
        for difference in self.out_of_reach:
            return f"{difference.site.step} differs at a size of `{difference.tensor}` that could not be run"
        return None

    def observe(self, real: Values) -> None:
        """Record the values and sizes that the differences' tensors have on an input of the model."""
        self._observe_values(real)
        for difference in self.of_sizes:
            if isinstance(value := self._value_at(difference, real), np.ndarray):
                sizes = [value.shape[axis] for axis in difference.axes]
                self.lengths[difference] = sizes or [int(np.abs(np.nan_to_num(value)).max(initial=0))]

    def counterexample(self, real: Values) -> Verdict | None:
        """Test the values that reach the differences, and return the first failure, or None if there is none."""
        return next(filter(has_failed, self._verdicts(real)), None)

    def _steps_for_one_region_only(self) -> list[Step]:
        """The original's steps that compute a leaf which only one of the regions reads.

        An example is the condition of a Where that the second model dropped.
        """
        if not (self._boundary and self._boundary.steps):
            return []
        flow, given = self._diff.original, set(self._boundary.needs)
        first, second = ({*flow.region({*region.leaves} - given, given).steps} for region in self._change.regions)
        return [step for step in self._boundary.steps if (step in first) != (step in second)]

    def _differences(self) -> list[Difference]:
        """List the differences between the two regions that have values or rows to test."""
        diff = self._diff
        is_converted = self._context.precision.saturates
        sites = [
            list(sites_of(side, diff.facts[side], diff.flows[side], self._steps[side], is_converted)) for side in (0, 1)
        ]
        derived = self._steps[0].keys() - set(self._change.original.steps)
        found = list(table_differences([site for site in sites[0] if site.step not in derived], sites[1]))
        # `fuse` changes only weights and tables, so its own output needs no search for other differences.
        if not self._context.options.own_output:
            found += setting_differences(sites)
        return [difference for difference in found if difference.values.size or difference.rows]

    @cached_property
    def _batch(self) -> ChangeBatch:
        return ChangeBatch(self._context, self._diff, [self._change])

    def _verdicts(self, real: Values) -> Iterator[Verdict]:
        """Yield a verdict for each test input.

        First, each leaf in turn gets the values that should reach the differences. Random values follow while any
        required difference is still not reached.
        """
        if not (self._boundary and self._value_differences):
            return
        for leaf in self._boundary.free:
            like = self._random(real, 0.0)[leaf] if isinstance(real[leaf], Missing) else real[leaf]
            if isinstance(like, np.ndarray) and like.size and not self._synthetic.is_fixed(leaf):
                for values in self._values_for(leaf, like, self._boundary.free):
                    yield from self._feed(real, leaf, like.shape, values)
        for draw, amplitude in enumerate(_AMPLITUDES):
            if self._unseen:
                words = f"random values (scale {amplitude:.3g})"
                yield self._judge_and_record(
                    TestInput(self._random(real, amplitude, draw), words, True, amplitude=amplitude)
                )

    def _random(self, real: Values, amplitude: float, draw: int = 0, given: Values | None = None) -> Values:
        return self._synthetic.values([self._change], real, None, amplitude, draw, given=given)

    def _values_for(self, leaf: str, like: Array, free: list[str]) -> Iterator[Array]:
        """Yield an array of test values for each difference that this leaf may affect.

        `like` is an array of the leaf's type, and `free` names all the tensors that can be fed synthetic values.
        """
        tried: set[tuple[object, ...]] = {()}
        for difference in self._value_differences:
            source = self._source(difference)
            if source == leaf or (source not in free and difference.need is not Need.ROWS):
                values = values_to_try(difference, like)
                # Drop the values that the leaf can't hold. A folded table skips this slow analysis, since all its rows
                # are worth testing.
                if values.size and (difference.is_required or difference.need is not Need.INDICES):
                    values = self._synthetic.possible(0, leaf, values)
                if (key := tuple(values.ravel().tolist())) not in tried:
                    tried.add(key)
                    yield values

    def _feed(self, real: Values, leaf: str, shape: tuple[int, ...], values: Array) -> Iterator[Verdict]:
        """Feed values to one leaf, and yield a verdict for each run.

        `values` holds either single values, or rows for the leaf's last axis.
        """

        def judged(part: Array, shape: tuple[int, ...]) -> Verdict:
            fed = np.resize(part, shape)
            # Each channel may have bounds of its own.
            if is_float(fed) and broadcasts((bounds := self._synthetic.bounds(0, leaf)).low, fed):
                fed = np.asarray(fed.clip(*bounds), fed.dtype)
            given = self._random(real, 1.0, given={leaf: fed})
            test_input = TestInput(given, _in_words(part.ravel()), synthetic=True, chosen_leaf=leaf)
            return self._judge_and_record(test_input, may_be_refused=len(part) == 1)

        per_run = max(1, prod(shape) // values[:1].size) if len(values) > _FEW or values.ndim > 1 else 1
        # A larger batch needs fewer runs. Values that don't pass at that size are retried at the real one.
        can_enlarge_batch = len(values) > _FEW and len(shape) >= values.ndim and not self._change.is_deep
        copies = ceil(min(_ROWS_AT_ONCE, len(values)) / per_run) if can_enlarge_batch else 1
        runs = 0
        for large_part in _parts(values, copies * per_run):
            if copies > 1 and has_passed(judged(large_part, (copies * shape[0], *shape[1:]))):
                continue
            for part in _parts(large_part, per_run):
                runs += 1
                if runs > _MOST_RUNS:
                    return
                yield judged(part, shape)

    def _judge_and_record(self, test_input: TestInput, may_be_refused: bool = False) -> Verdict:
        """Judge the change on one input, and record its values as tested if the regions agree.

        Pass `may_be_refused` if the input tests a single value. If the original fails on it, there is nothing to
        compare, so that value counts as tested too.
        """
        change = self._change
        results = self._batch.run(test_input)
        verdict = self._batch.judge(test_input, results)[change]
        if can_swap_branches(change) and not has_failed(verdict):
            swapped = self._batch.judge(replace(test_input, edit=with_the_other_branch))[change]
            verdict = swapped if has_failed(swapped) else verdict
        expected, actual = (result[change.tensor] for result in results)
        if isinstance(expected, Missing):
            is_tested = may_be_refused and expected.is_models_fault
        else:
            is_tested = has_passed(verdict) or not distance(expected, actual).error
        if is_tested:
            self._observe_values(test_input.values)
        return verdict

    def _observe_values(self, values: Values) -> None:
        """Cross off the needed values that each difference's tensor takes on this input."""
        for difference, unseen in list(self._unseen.items()):
            seen = None if difference.need is Need.UNKNOWN else self._value_at(difference, values)
            if isinstance(seen, np.ndarray):
                unseen = not_among(difference, self._needed(difference, seen) if unseen is None else unseen, seen)
                self._unseen[difference] = unseen
                if not unseen.size:
                    del self._unseen[difference]

    def _needed(self, difference: Difference, like: Array) -> Array:
        """The values that reach a difference, except for those that range analysis rules out."""
        values = values_needed(difference, like)
        for name in (difference.tensor, self._source(difference)):
            values = self._synthetic.possible(0 if name in self._change.leaves else difference.site.side, name, values)
        return values

    def _source(self, difference: Difference) -> str:
        """The earliest tensor in the region that holds the same values as the difference's tensor."""
        name, site = difference.tensor, difference.site
        while (step := site.flow.producers.get(name)) and step in self._steps[site.side] and step.op in KEEPS_INDICES:
            name = step.reads[0]
        return name

    def _value_at(self, difference: Difference, values: Values) -> Any:
        """Compute a difference's tensor from the values of the leaves. None for a tensor inside a subgraph."""
        flow, name = self._diff.flows[difference.site.side], difference.tensor
        if name in self._change.leaves or name not in flow.producers:
            return values.get(name)
        steps = flow.region([name], self._diff.shared & values.keys()).steps
        return self._context.engine.evaluate(flow, steps, [name], values, self._context.precision, True)[name]


def _parts(values: Array, size: int) -> Iterator[Array]:
    return (values[start : start + size] for start in range(0, len(values), size))


def _in_words(values: Array) -> str:
    words = listed(f"{value:.9g}" if isinstance(value, float) else repr(value) for value in values.tolist())
    return f"the value{'s' * (len(values) > 1)} {words}"
