"""Evaluates a plan's model on the test samples as `compare` would, checks it at other input sizes, and times it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import floor, inf, prod
from pathlib import Path
from typing import NamedTuple

from bnfold.comparison.bench import timed
from bnfold.comparison.options import CompareOptions
from bnfold.comparison.result import CompareResult
from bnfold.comparison.steps import HeldOut, compare_models
from bnfold.data.batch import Batch
from bnfold.data.other_sizes import at_other_sizes, dynamic_axes, large_batch
from bnfold.graph.io.write import saved
from bnfold.graph.model import Model
from bnfold.measuring.accumulators import decibels
from bnfold.measuring.options import DEFAULT_MIN_SNR, Goals
from bnfold.measuring.outputs import GROUPS, OutputErrors
from bnfold.measuring.plugins import PluginEnd
from bnfold.measuring.reference import MeasuringSetup, Reference
from bnfold.measuring.result import WORST_DB
from bnfold.measuring.tensor_errors import Level
from bnfold.options import Progress
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.plan import Plan
from bnfold.quantization.planner import Planner
from bnfold.quantization.result import LatencyRatio, OtherSize
from bnfold.quantization.samples import Split
from bnfold.quantization.search import Search
from bnfold.quantization.writer import written_for_deployment
from bnfold.quantization.writing.original_outputs import with_original_outputs
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.sessions import HUGE_TENSOR_BYTES, DoesNotRunError
from bnfold.targets.runners import quick_runner

# Resized samples are few and artificial, so they may miss the goal by this much, which is one bit of precision.
_OTHER_SIZE_MARGIN_DB = 6.0
_RESIZED_SAMPLES = 4
# Goals apply only to outputs, and measuring every inner tensor is several times slower. So inner tensors are measured
# on only a few batches, or, to save memory, on none if a tensor is as large as an attention map.
_BATCHES_WITH_LAYERS = 2
# Some runtimes miscompute once the batch is larger than a layer's channel count, so one large batch is tested. Its size
# is limited by the memory for the model's largest tensor.
_LARGEST_BATCH, _LARGE_BATCH_BYTES = 1025, 1 << 25

# Without --max-time the timing is only informative, so it stops after about _TIMING_SECONDS.
_ROUNDS, _TIMING_SECONDS = 11, 0.5


class Judged(NamedTuple):
    """A model's accuracy on the test samples, both as they are and resized to other input shapes."""

    comparison: CompareResult
    levels: Sequence[Level]
    other_sizes: tuple[OtherSize, ...]

    @property
    def ok(self) -> bool:
        """Whether every goal holds. The other input sizes count only if a goal is set."""
        return self.comparison.ok and (not self.comparison.gates or all(size.passed for size in self.other_sizes))

    @property
    def highest_goal(self) -> float:
        """The highest --min-snr that this model would pass."""
        limits = (size.snr_db + _OTHER_SIZE_MARGIN_DB for size in self.other_sizes)
        return min([self.comparison.worst_snr_db, *limits, -WORST_DB])


class Judge:
    """Evaluates plans on the test samples."""

    def __init__(self, original: PluginEnd, setup: MeasuringSetup, split: Split, progress: Progress) -> None:
        self._original = original
        self._setup = setup
        self._split = split
        self._progress = progress

    def judged(self, plan: Plan, goals: Goals, path: Path) -> Judged:
        """Write a plan's model to `path`, and check the goals on the test samples and at other input sizes."""
        asked = plan.options
        model = written_for_deployment(plan)
        options = CompareOptions(
            asked.run,
            goals,
            asked.target,
            ignore_output=asked.ignore_output,
            is_one_of_several=True,
            as_deployed=True,
            chip=asked.chip,
        )
        models = [self._original.model.editable_copy(), saved(with_original_outputs(model, self._original), path)]
        with_layers = _BATCHES_WITH_LAYERS if _largest_tensor_bytes(plan) < HUGE_TENSOR_BYTES else 0
        held_out = HeldOut(self._split.inputs, partial(self._split.batches, "test", count=GROUPS), with_layers)
        comparison, levels = compare_models(self._progress, models, path.parent, options, held_out=held_out)
        comparison = replace(comparison, assumed=(*comparison.assumed, *self._split.notes()))
        if comparison.status not in ("ok", "gate-failed") or not comparison.outputs:
            return Judged(comparison, levels, ())
        least_db = min(comparison.worst_snr_db, DEFAULT_MIN_SNR if goals.min_snr is None else goals.min_snr)
        found = self._at_other_sizes(plan, model, path.with_name("candidate.onnx"), levels)
        sizes = (OtherSize(shapes, snr_db, snr_db >= least_db - _OTHER_SIZE_MARGIN_DB) for shapes, snr_db in found)
        return Judged(comparison, levels, tuple(sizes))

    def accepting_goal(self, planner: Planner, search: Search, plan: Plan, judged: Judged, path: Path) -> float | None:
        """After a missed goal, find a --min-snr with which a rerun would pass, or None.

        A rerun with a lower goal may choose a different plan, which may miss that goal too. So this plans and tests
        again with each lower goal, until one passes.
        """
        known = {(search, plan.precise): judged}
        goal = None
        while judged.comparison.outputs and not any(output.problem for output in judged.comparison.outputs):
            if goal is not None and judged.highest_goal >= goal:
                return goal
            goal = floor(judged.highest_goal)
            search, plan = planner.best(Goals(goal))
            if (search, plan.precise) not in known:
                known[search, plan.precise] = self.judged(plan, Goals(), path)
            judged = known[search, plan.precise]
        return None

    def _at_other_sizes(
        self, plan: Plan, model: Model, path: Path, usual: Sequence[Level]
    ) -> Iterator[tuple[dict[str, tuple[int, ...]], float]]:
        """For each other input size that the original accepts, yield the input shapes and the lowest SNR."""
        self._progress("running other sizes", 0.8)
        runner = None
        for references in self._references_at_other_sizes(plan):
            runner = runner or quick_runner(plan.options.rules, saved(model, path), plan.network.custom_ops)
            errors = OutputErrors(self._setup)
            try:
                for reference in references:
                    errors.add(reference, runner.outputs(reference.batch.feeds))
            except DoesNotRunError:
                yield references[0].batch.shapes, WORST_DB
                continue
            if figures := [_snr_db(level, usual) for level in errors.levels()]:
                yield references[0].batch.shapes, min(figures)

    def _references_at_other_sizes(self, plan: Plan) -> Iterator[list[Reference]]:
        """Yield the original's outputs on test samples that were resized: one list for each new input shape.

        Dynamic axes are made larger and smaller, and a dynamic batch is made large. The last test samples are used,
        because their decoded images are still in memory.
        """
        split, flow = self._split, self._setup.runner.flow
        if dynamic_axes(flow, split.dataset.first):
            batches = list(split.dataset.batches(split.indices["test"][-_RESIZED_SAMPLES:], most_samples=1))
            yield from (list(found.values()) for found in at_other_sizes(flow, batches, self._reference))
        if split.dataset.has_dynamic_batch:
            sample_bytes = _largest_tensor_bytes(plan) // plan.network.batch.size
            if (size := min(_LARGE_BATCH_BYTES // max(1, sample_bytes), _LARGEST_BATCH)) > 1:
                batches = list(split.dataset.batches(split.indices["test"][-size:]))
                with suppress(DoesNotRunError):
                    yield [self._reference(large_batch(batches, size))]

    def _reference(self, batch: Batch) -> Reference:
        runner = self._setup.runner
        try:
            with memory_limit(runner.flow.model.file_bytes, batch.nbytes):
                return self._setup.run(batch)
        finally:
            runner.engine.over_limit.clear()  # a step that is too large at one size may fit at the next


def _largest_tensor_bytes(plan: Plan) -> int:
    """The size of the largest activation in one batch."""
    return 4 * max(prod(plan.network.shapes[name]) for name in plan.network.activations)


def _snr_db(level: Level, usual: Sequence[Level]) -> float:
    """The SNR on resized samples. `usual` holds the signal and noise on the test samples at their own size.

    The resized samples are few and are made by tiling or cropping, so they vary less than real data and their signal
    power may be too low. The signal power in `usual` is therefore used as a lower bound.
    """
    alike = [other for other in usual if other.name == level.name] or [
        other_level for other_level in usual if other_level.source == level.source
    ]
    least_power = min((other.signal / other.values for other in alike), default=0)
    return decibels(max(level.signal, least_power * level.values), level.noise)


def latency_of(
    original: Model, quantized: Model, batch: Batch, options: QuantizeOptions, progress: Progress
) -> LatencyRatio | None:
    """Time both models in the target. Returns None if it can't be timed here, or can't run the original."""
    if not options.rules.is_timed:
        return None
    progress("timing both models", 0.9)
    try:
        runners = [options.rules.load_to_time(model, options.run.custom_ops) for model in (original, quantized)]
        timing = timed(
            runners, batch.feeds, _ROUNDS, True, lambda *_: None, inf if options.max_time else _TIMING_SECONDS
        )
    except DoesNotRunError:
        return None
    before, after = timing.original.median_ms, timing.fused.median_ms
    return LatencyRatio(before, after, after / before)
