"""Runs some nodes of a graph in onnxruntime or, where that has no kernel, in onnx's reference evaluator."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, Literal

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.dtypes import FLOAT16, NATIVE, Array, elem_type_of
from bnfold.graph.precision import Precision
from bnfold.graph.proto import TensorProto, all_nodes
from bnfold.runtime.extract import extract
from bnfold.runtime.limits import BRIEF_LOOP_SECONDS, loop_deadline
from bnfold.runtime.sessions import Cause, RunError, Session, options_for_many_runs, session_options

_FEEDABLE = {*NATIVE, TensorProto.STRING}
# Usually two sessions stay open: one for each of the two models, which run in turn on each input.
_OPEN_SESSIONS = 2
# For many runs, the sessions of all of a model's stages and their edited versions stay open, up to this number.
_OPEN_FOR_MANY_RUNS = 256

Values = dict[str, Any]
# How an engine will be used. For "many" runs, its sessions stay open. For runs "in threads", they also use
# onnxruntime's optimizations, and have one thread each.
Runs = Literal["few", "many", "in threads"]
_Key = tuple[tuple[Step, ...], Hashable]
_Opened = tuple[Session, dict[str, Array]]


@dataclass(frozen=True)
class Missing:
    """A placeholder for a value that could not be computed."""

    reason: str
    # False if the runtime lacks a kernel, or the run hit one of bnfold's limits.
    is_models_fault: bool


@dataclass(frozen=True)
class _Job:
    flow: Dataflow
    precision: Precision
    synthetic: bool


class Engine:
    """Evaluates parts of a graph, and caches the sessions for them.

    `loop_seconds` limits a run that has a Loop. Without `use_runtime`, as after a crash of onnxruntime, only the
    reference evaluator runs.
    """

    def __init__(
        self, custom_ops: Sequence[Path], loop_seconds: float, use_runtime: bool = True, runs: Runs = "few"
    ) -> None:
        self._optimizes = runs == "in threads"
        self._lock = Lock()
        self.loop_seconds = loop_seconds
        self.use_runtime = use_runtime
        # The operators that had to run in the reference evaluator, as an ordered set.
        self.referenced_operators: dict[str, None] = {}
        # Steps that hit a limit of time or memory, by graph and position. They are not tried again.
        self.over_limit: dict[tuple[Dataflow, int], Missing] = {}
        self.most_sessions = _OPEN_SESSIONS if runs == "few" else _OPEN_FOR_MANY_RUNS
        # If the open sessions hold more bytes of weights than this, all but the latest two are closed.
        self.most_weight_bytes: int | None = None
        # The size of the model's largest tensor divided by that of its inputs, once that has been measured.
        self.growth: float | None = None
        # Gives the number of threads for a new session for few runs, from the bytes that it is fed. 0 means one for
        # each core.
        self.threads_for: Callable[[int], int] = lambda _: 0
        self._few_runs = cache(lambda threads: session_options(custom_ops, threads=threads))
        self._many_runs = None if runs == "few" else cache(partial(options_for_many_runs, custom_ops, self._optimizes))
        self._few_runs(0)  # raises now if a --custom-ops library can't be loaded
        self._sessions: dict[_Key, _Opened] = {}

    def evaluate(
        self,
        flow: Dataflow,
        steps: Sequence[Step],
        wanted: Collection[str],
        given: Mapping[str, Any],
        precision: Precision,
        synthetic: bool = False,
    ) -> Values:
        """Runs these steps on the `given` values, and returns the `wanted` tensors.

        A tensor that can't be computed is a Missing, and doesn't stop the others. Pass `synthetic` for made-up values,
        on which a valid Loop may never end. A Loop then gets little time, and a timeout doesn't affect later calls.
        """
        values = {name: given[name] for step in steps for name in step.reads if name in given}
        self._evaluate(_Job(flow, precision, synthetic), steps, set(wanted), values)
        return {name: values[name] for name in wanted}

    def close_sessions(self, having: Set[Step] | None = None) -> None:
        """Closes all cached sessions or, with `having`, those that contain one of these steps."""
        with self._lock:
            for key in [key for key in self._sessions if having is None or not having.isdisjoint(key[0])]:
                del self._sessions[key]

    def _evaluate(self, job: _Job, steps: Sequence[Step], wanted: set[str], values: Values) -> None:
        """Runs the steps together. If that fails, bisects them until each failure is traced to one step."""
        runnable = []
        made: set[str] = set()
        for step in steps:
            needed = [name for name in step.reads if name not in made and not job.flow.is_constant(name)]
            missing = first_missing(values[name] if name in values else undefined(name) for name in needed)
            if missing := missing or self.over_limit.get((job.flow, step.position)):
                values |= dict.fromkeys(step.outputs, missing)
            else:
                runnable.append(step)
                made.update(step.outputs)
        outputs = sorted(made & wanted)
        if not outputs:
            return
        reads = (name for step in runnable for name in step.reads)
        feeds = {name: values[name] for name in reads if name not in made and not job.flow.is_constant(name)}
        try:
            values |= self._in_runtime(job, runnable, feeds, outputs)
            return
        except RunError as error:
            if error.cause == Cause.TIMEOUT and not job.synthetic:
                self.loop_seconds = BRIEF_LOOP_SECONDS
            if len(runnable) == 1:
                values |= self._run_another_way(job, runnable[0], feeds, outputs, error)
                return
        first, second = runnable[: len(runnable) // 2], runnable[len(runnable) // 2 :]
        self._evaluate(job, first, wanted.union(*(step.reads for step in second)), values)
        self._evaluate(job, second, wanted, values)

    def _in_runtime(self, job: _Job, steps: Sequence[Step], feeds: Values, outputs: list[str]) -> Values:
        """Runs the steps in one onnxruntime session, which is cached if it can be used again. Raises RunError."""
        if not self.use_runtime:
            raise RunError(Cause.NO_KERNEL, "onnxruntime crashed")
        types = tuple(elem_type_of(feed) if isinstance(feed, np.ndarray) else None for feed in feeds.values())
        if not {None, *_FEEDABLE}.issuperset(types):
            raise RunError(Cause.NO_KERNEL, "onnxruntime takes no array of this type")
        shares_an_arena = bool(self._many_runs) and not Session.has_met_huge_tensors
        key = tuple(steps), (job.flow, job.precision, tuple(outputs), types, shares_an_arena)
        if opened := self._sessions.get(key):
            session, weights = opened
        else:
            self._keep(key, None)
            proto, weights = extract(job.flow, steps, feeds, outputs, job.precision, not self._optimizes)
            threads = self.threads_for(total_bytes((feeds | weights).values()))
            session = Session(proto, self._many_runs(shares_an_arena) if self._many_runs else self._few_runs(threads))
        # A session is not cached if its constants are adjusted anew for each run, or if it has random nodes, whose
        # second run would draw different numbers.
        if not (job.precision.adjust or session.is_random):
            self._keep(key, (session, weights))
        return session.run(outputs, feeds | weights, BRIEF_LOOP_SECONDS if job.synthetic else self.loop_seconds)

    def _keep(self, key: _Key, opened: _Opened | None) -> None:
        """Makes room in the cache by closing the least recently used sessions. Then caches `opened`, unless None."""
        with self._lock:
            self._sessions.pop(key, None)
            while len(self._sessions) >= self.most_sessions or self._holds_too_many_weights():
                del self._sessions[next(iter(self._sessions))]
            if opened:
                self._sessions[key] = opened

    def _holds_too_many_weights(self) -> bool:
        if len(self._sessions) < _OPEN_SESSIONS or self.most_weight_bytes is None:
            return False
        return sum(total_bytes(weights.values()) for _, weights in self._sessions.values()) > self.most_weight_bytes

    def _run_another_way(self, job: _Job, step: Step, feeds: Values, outputs: list[str], error: RunError) -> Values:
        """Tries the fallbacks for a step that failed in onnxruntime. If none works, the outputs are Missing."""
        missing = Missing(f"{step} {error.cause.value} ({error})", is_models_fault=error.cause == Cause.INVALID)
        is_standard = "::" not in step.op or "ai.onnx" in step.op or job.flow.callee(step.proto) is not None
        if error.cause in (Cause.TIMEOUT, Cause.OUT_OF_MEMORY):
            if not job.synthetic:
                self.over_limit[job.flow, step.position] = missing
        elif not is_standard and FLOAT16 in job.precision.widened:
            with suppress(RunError):
                return self._in_float16(job, step, feeds, outputs)
        elif is_standard and error.cause == Cause.NO_KERNEL:
            with suppress(Exception):  # the evaluator raises whatever NumPy does; onnxruntime's message says more
                return self._in_reference(job, step, feeds, outputs)
        return dict.fromkeys(outputs, missing)

    def _in_float16(self, job: _Job, step: Step, feeds: Values, outputs: list[str]) -> Values:
        """Runs a step in float16 rather than float32, for a custom operator that has no float32 kernel."""
        narrowed = {
            name: value.astype(np.float16) if getattr(value, "dtype", None) == np.float32 else value
            for name, value in feeds.items()
        }
        as_stored = replace(job, precision=replace(job.precision, widened=frozenset()))
        results = self._in_runtime(as_stored, [step], narrowed, outputs)
        return {name: job.precision.value(value) for name, value in results.items()}

    def _in_reference(self, job: _Job, step: Step, feeds: Values, outputs: list[str]) -> Values:
        from bnfold.runtime import reference  # imports onnx, which is slow

        proto, weights = extract(job.flow, [step], feeds, outputs, job.precision)
        # The evaluator can't be interrupted, so a Loop that doesn't end there ends the process.
        with loop_deadline({node.op_type for node in all_nodes(proto)}, self.loop_seconds, lambda: None):
            results = reference.run(proto, feeds | weights)
        self.referenced_operators[step.op] = None
        return dict(zip(outputs, results, strict=True))


def first_missing(values: Iterable[Any]) -> Missing | None:
    return next((value for value in values if isinstance(value, Missing)), None)


def total_bytes(values: Iterable[Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def undefined(name: str) -> Missing:
    return Missing(f"`{name}` is read, but nothing defines it", is_models_fault=True)
