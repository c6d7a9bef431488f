"""Checks every change between two graphs on one model input.

The original runs once, in stages. Each change is judged as soon as the values that it needs have been computed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.proto import GraphProto, NodeProto, attribute
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.runtime.engine import Missing, Values, undefined
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.verification.change_batch import ChangeBatch, Results, TestInput
from bnfold.verification.context import Context
from bnfold.verification.evidence import Evidence, Findings
from bnfold.verification.probes.reach import Reach
from bnfold.verification.rejoining import moved_names
from bnfold.verification.result import Unchecked
from bnfold.verification.threads import is_small, prefetched
from bnfold.verification.verdicts import Verdict, Verdicts, has_failed, has_passed, unchecked


class Checked(NamedTuple):
    """The verdicts on one input, and the original's outputs for it."""

    verdicts: Verdicts
    # These have the names that the original's Dataflow gives them.
    outputs: Values


class _Stage(NamedTuple):
    """The changes that can be judged after a stage of the original, and the values that they need."""

    changes: list[Change]
    real: TestInput
    # The changes whose regions run as a whole, which leaves out an If that is checked branch by branch.
    batch: ChangeBatch
    # The batch's results on the real values, if it could be run in advance.
    results: Results | None


class ChangeChecker:
    """Checks the changes between two graphs, and remembers its findings from one input to the next.

    Each pair of subgraphs gets a checker of its own.
    """

    def __init__(self, context: Context, diff: Diff) -> None:
        self._context = context
        self.diff = diff
        self._findings: dict[Change, Findings] = defaultdict(Findings)
        self._inner: dict[Diff, ChangeChecker] = {}
        self._unpaired: set[str] = set()

    @property
    def depends_on_inputs(self) -> bool:
        """Whether another model input could still add evidence about any change."""
        return bool(self._open_changes())

    def check(self, real: TestInput, must_run: bool) -> Checked:
        """Check the changes on one input.

        If a change fails but a later node undoes its difference, the regions up to that node are merged and checked
        again. If the original fails on the input, this raises DoesNotRunError if `must_run` is set, and otherwise
        relies on synthetic values.
        """
        changes = self.diff.changes if real.is_primary else self._open_changes()
        outcome = self._check(changes, real, must_run)
        while not self._context.options.own_output:
            failed = {change.tensor for change in self.diff.changes if has_failed(outcome.verdicts.get(change))}
            moved = moved_names(self._context, self.diff, real.values, failed) if failed else set()
            if not moved:
                break
            before = set(self.diff.changes)
            self.diff = self.diff.without(moved)
            self._unpaired = self._unpaired | moved
            outcome.verdicts.update(self._check(self._reopened(before), real, must_run).verdicts)
        return outcome

    def listed(self, verdicts: Verdicts) -> Iterator[Verdict]:
        """Yield the final verdicts in topological order. Those inside an If, Loop or Scan come before the node's own.

        A pass becomes `Unchecked` if the regions differ in something, such as a threshold, that no input tested.
        """
        seen: set[Diff] = set()
        for change in self.diff.changes:
            bodies = [body for _, body in self.diff.bodies(change)]
            for body in bodies:
                if body not in seen:
                    seen.add(body)
                    yield from self._checker_of(body).listed(verdicts)
            verdict = verdicts.get(change)
            reach = self._findings[change].reach
            if has_passed(verdict) and reach and (reason := reach.why_not_reached()):
                verdict = unchecked(self.diff, change, reason)
            is_covered_by_bodies = bodies and all(map(self._holds_in_every_iteration, bodies))
            if verdict and not (isinstance(verdict, Unchecked) and is_covered_by_bodies):
                yield verdict

    def reaches(self) -> Iterator[Reach]:
        """Yield the test coverage (`Reach`) of each change, in this graph and in its subgraphs."""
        yield from filter(None, (self._findings[change].reach for change in self.diff.changes))
        for inner in self._inner.values():
            yield from inner.reaches()

    def moved_names(self) -> set[str]:
        """The names that turned out to mean different tensors in the two models, and so are no longer compared."""
        return self._unpaired.union(*(inner.moved_names() for inner in self._inner.values()))

    def _open_changes(self) -> list[Change]:
        return [change for change in self.diff.changes if self._findings[change].is_open]

    def _reopened(self, before: Set[Change]) -> list[Change]:
        """Return the changes to check again after regions were merged, and forget the findings on them.

        Those are the changes that are not in `before`, and any that read an equalized tensor among the returned ones,
        since its factors will be fitted again.
        """
        reopened = []
        refitted: set[str] = set()
        for change in self.diff.changes:
            if change not in before or not refitted.isdisjoint(change.other.leaves):
                reopened.append(change)
                self._findings.pop(change, None)
                if change.tensor in self.diff.pairing.rescaled:
                    refitted.add(change.tensor)
                    self._context.factors.pop(change.tensor, None)
        return reopened

    def _check(self, changes: list[Change], real: TestInput, must_run: bool) -> Checked:
        """Run the original once, and judge these changes stage by stage."""
        context, original = self._context, self.diff.original
        evidence = Evidence(context, self.diff, self._findings)
        values = dict(real.values)
        needs = {change: evidence.needs(change) for change in changes}
        verdicts: Verdicts = {}
        done = 0
        for stage in prefetched(self._stages(real, values, needs, must_run), lambda stage: stage.real.values):
            with_bodies = {change.named_step: change for change in stage.changes if self.diff.bodies(change)}
            verdicts |= evidence.gather(stage.batch, stage.real, stage.results)
            for change in with_bodies.values():
                verdicts |= self._check_bodies(change, stage.real)
            for held in (stage.real.values, *(stage.results or ())):
                held.clear()
            done += len(stage.changes)
            context.tell(f"{done} of {len(changes)} changes", done / max(1, len(changes)))
        return Checked(verdicts, {name: values[name] for name in original.outputs})

    def _stages(
        self, real: TestInput, values: Values, needs: Mapping[Change, set[str]], must_run: bool
    ) -> Iterator[_Stage]:
        """Run the original, and yield the changes that are ready after each stage. Its outputs end up in `values`."""
        original = self.diff.original
        due = self._by_last_step(needs)
        # How many changes or outputs still need each tensor. The runner frees a tensor when that is 0.
        watched = Counter([*original.outputs, *(name for names in needs.values() for name in names)])
        for name in watched.keys() - original.producers.keys() - values.keys():
            values[name] = undefined(name)
        for steps in self._context.runner(original).stages(values, watched):
            if must_run:
                _require_values(values.get(name) for step in steps for name in step.outputs)
            ready = [change for step in steps for change in due.get(step.position, ())]
            needed = {name: values[name] for change in ready for name in needs[change]}
            yield self._stage(ready, replace(real, values=needed))
            for change in ready:
                watched.subtract(needs[change])

    def _stage(self, changes: list[Change], real: TestInput) -> _Stage:
        """Batch the changes. If the real values are small, also run the batch now, ahead of judging it.

        A model with equalized tensors can't run ahead, since the factors are fitted only as the changes are judged.
        """
        whole = [change for change in changes if not self._is_covered_by_branches(change)]
        batch = ChangeBatch(self._context, self.diff, whole)
        runs_now = is_small(real.values) and not self.diff.pairing.rescaled
        return _Stage(changes, real, batch, batch.run(real) if runs_now else None)

    def _by_last_step(self, needs: Mapping[Change, set[str]]) -> dict[int, list[Change]]:
        """Group the changes by the position of the original's step after which they can be judged."""
        producers = self.diff.original.producers
        due = defaultdict(list)
        fitted_at: dict[str, int] = {}
        for change, names in needs.items():
            made_at = max(producers[name].position for name in names & producers.keys())
            # A change also waits for the factors of its equalized inputs. After a compensated fold, those may be fitted
            # later than its own values are computed.
            position = max([made_at, *(fitted_at[name] for name in change.other.leaves if name in fitted_at)])
            due[position].append(change)
            if change.tensor in self.diff.pairing.rescaled:
                fitted_at[change.tensor] = position
        return due

    def _is_covered_by_branches(self, change: Change) -> bool:
        """Whether the change is an If for which checking the branches is enough.

        A Loop or Scan also depends on its later iterations, so it is compared as a whole too.
        """
        return change.named_step.op == "If" and bool(self.diff.bodies(change))

    def _check_bodies(self, change: Change, real: TestInput) -> Verdicts:
        """Check both branches of an If, or the body of a Loop or Scan on the values of its first iteration."""
        context = self._context
        owner = change.original.steps[-1]
        given = {name: real.values[name] for name in change.leaves}
        # The node's constant inputs are evaluated by running each through an Identity.
        constants = [name for name in dict.fromkeys(owner.proto.input) if name and name not in given]
        copies = [
            Step(NodeProto(op_type="Identity", input=[name], output=[f"{name} (copy)"]), -1) for name in constants
        ]
        wanted = [step.outputs[0] for step in copies]
        copied = context.engine.evaluate(self.diff.original, copies, wanted, {}, context.precision)
        arguments = [given.get(name, copied.get(f"{name} (copy)")) for name in owner.proto.input]
        verdicts: Verdicts = {}
        for name, body in self.diff.bodies(change):
            feeds = given | _first_iteration(owner, body.original.graph, arguments)
            inner = TestInput(feeds, f"{real.description}, in the {name} of {owner}", is_primary=real.is_primary)
            verdicts |= self._checker_of(body).check(inner, must_run=False).verdicts
        return verdicts

    def _checker_of(self, body: Diff) -> "ChangeChecker":
        if body not in self._inner:
            self._inner[body] = ChangeChecker(self._context, body)
        return self._inner[body]

    def _holds_in_every_iteration(self, body: Diff) -> bool:
        """Whether a body's verdicts hold for any input values. If so, they suffice for a Loop that can't be run."""
        checker = self._checker_of(body)
        return all(checker._findings[change].holds_for_any_values for change in checker.diff.changes)


def _require_values(values: Iterator[Any]) -> None:
    """Raise DoesNotRunError if the model failed to compute any of these values."""
    for value in values:
        if isinstance(value, Missing) and value.is_models_fault:
            raise DoesNotRunError(value.reason)


def _first_iteration(owner: Step, body: GraphProto, arguments: list[Any]) -> Values:
    """The inputs of a Loop's or Scan's body in its first iteration, given the node's own `arguments`."""
    if owner.op == "Loop":
        arguments = [np.array(0, np.int64), np.array(True), *arguments[2:]]
    elif owner.op == "Scan":
        states = len(arguments) - attribute(owner.proto, "num_scan_inputs", 0)
        axes = attribute(owner.proto, "scan_input_axes") or [0] * len(arguments)
        slices = [
            np.asarray(value.take(0, axis))
            if isinstance(value, np.ndarray) and value.size
            else Missing("the Scan has no steps", is_models_fault=False)
            for value, axis in zip(arguments[states:], axes, strict=False)
        ]
        arguments = [*arguments[:states], *slices]
    return {value.name: argument for value, argument in zip(body.input, arguments, strict=False)}
