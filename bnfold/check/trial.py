"""One run of two graphs on one set of inputs: every change in turn, subgraphs included, then the outputs."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bnfold.check.compare import DEEP_ALLOWANCE, is_float, jittered, peak
from bnfold.check.diff import Change, Differences
from bnfold.check.judge import NOISE_MARGIN, Judge, Verdict, comparison, measured
from bnfold.model.proto import GraphProto, NodeProto, attribute
from bnfold.results import Comparison
from bnfold.runtime.engine import Engine, Missing, Values
from bnfold.runtime.flow import Flow, Step, paired_flows
from bnfold.runtime.stages import run_in_stages, run_to_outputs
from bnfold.settings import Settings


class DoesNotRunError(Exception):
    """The original fails on these inputs."""


class Trial:
    def __init__(self, engine: Engine, settings: Settings, progress: Callable[[str], None]) -> None:
        self._engine, self._tolerance, self._progress = engine, settings.tolerance, progress
        self._names_may_move = not settings.names_keep_values
        self._rng = np.random.default_rng(settings.seed)
        self.warnings: dict[str, None] = {}

    def run(self, flows: list[Flow], feeds: Values, must_run: bool) -> tuple[list[Verdict], list[Comparison]]:
        """The verdict on each change, and on each output that could be compared."""
        verdicts, differences, expected = self._graphs(flows, feeds, must_run)
        return verdicts, self._outputs(differences, feeds, expected, verdicts)

    def changes(self, flows: list[Flow], feeds: Values) -> list[Verdict]:
        return self._graphs(flows, feeds, must_run=False)[0]

    def _graphs(self, flows: list[Flow], feeds: Values, must_run: bool) -> tuple[list[Verdict], Differences, Values]:
        original, fused = flows
        reused: set[str] = set()
        while True:
            differences, values = Differences(original, fused, reused), dict(feeds)
            verdicts = self._changes(differences, values, must_run)
            # Other tools leave a folded Conv its old name. A name that differs in both value and use is such a one,
            # and the check moves on to the next tensors that the models share.
            failed = {each.tensor for each in verdicts if isinstance(each, Comparison) and not each.passed}
            suspects = (failed & differences.shared).difference(fused.outputs) if self._names_may_move else set()
            uses = [_uses(flow, suspects) for flow in flows]
            more = {name for name in suspects if uses[0][name].isdisjoint(uses[1][name])}
            if not more:
                break
            reused |= more
        if reused and not failed:
            warning = f"{len(reused)} inner names, such as `{min(reused)}`, mean different things in the two models"
            self.warnings[warning] = None
        return verdicts, differences, values

    def _changes(self, differences: Differences, values: Values, must_run: bool) -> list[Verdict]:
        original, changes = differences.original, differences.changes
        judge = Judge(self._engine, differences, self._tolerance, self._rng)
        watched = Counter([*original.outputs, *(name for change in changes for name in change.needs)])
        for name in watched.keys() - original.producers.keys() - values.keys():
            values[name] = Missing(f"`{name}` is read, but nothing defines it", broken=True)
        due = defaultdict(list)
        for change in changes:
            last = max(original.producers[name].position for name in change.needs & original.producers.keys())
            due[last].append(change)

        verdicts: dict[Change, list[Verdict]] = {}
        for steps in run_in_stages(self._engine, original, values, watched):
            broken = [each for each in values.values() if isinstance(each, Missing) and each.broken]
            if must_run and broken:
                raise DoesNotRunError(broken[0].reason)
            ready = [change for step in steps for change in due.get(step.position, ())]
            judged = judge.judge([change for change in ready if self._compares_result(differences, change)], values)
            for change in ready:
                verdicts[change] = [judged[change]] if change in judged else []
                if change.owners:
                    # The subgraphs' own verdicts stand in for a result that can't be had.
                    verdicts[change] = [each for each in verdicts[change] if isinstance(each, Comparison)]
                    if change.tensor == next(name for name in change.owners[0].outputs if name in differences.shared):
                        verdicts[change][:0] = self._subgraphs(differences, *change.owners, values)
                watched.subtract(change.needs)
            self._progress(f"verifying: {len(verdicts)} of {len(changes)} changes")
        return [verdict for change in changes for verdict in verdicts[change]]

    @staticmethod
    def _compares_result(differences: Differences, change: Change) -> bool:
        """An If is its branches. A loop is also compared as a whole, unless rounding could make it jump."""
        return not change.owners or (
            change.owners[1].op != "If" and not differences.fused.is_discontinuous(change.owners[1])
        )

    def _subgraphs(self, differences: Differences, old: Step, new: Step, values: Values) -> list[Verdict]:
        """Check every subgraph, taken or not, on the values that its first iteration would see."""
        outers = [differences.original, differences.fused]
        given = {name: values[name] for name in (*old.reads, *new.reads) if name in values}
        constant = [name for name in old.proto.input if name and name not in given]
        copies = [Step(NodeProto(op_type="Identity", input=[name], output=[f"{name} (copy)"]), 0) for name in constant]
        copied = self._engine.evaluate(differences.original, copies, [step.outputs[0] for step in copies], {})
        arguments = [given.get(name, copied.get(f"{name} (copy)")) for name in old.proto.input]

        verdicts = []
        for name in sorted((each.name for each in old.proto.attribute if each.HasField("g")), reverse=True):
            graphs = [next(each.g for each in step.proto.attribute if each.name == name) for step in (old, new)]
            flows = paired_flows([flow.model for flow in outers], graphs, outers)
            verdicts += self.changes(flows, given | _first_iteration(old, graphs[0], arguments))
        return verdicts

    def _outputs(
        self, differences: Differences, feeds: Values, expected: Values, verdicts: list[Verdict]
    ) -> list[Comparison]:
        original, fused = differences.original, differences.fused
        judge = Judge(self._engine, differences, self._tolerance, self._rng)
        self._progress("verifying: the outputs")
        actual, unstable = run_to_outputs(self._engine, fused, feeds), _behind_a_jump(differences)
        compared = [each for each in verdicts if isinstance(each, Comparison)]
        excusable = self._tolerance is None and all(each.passed for each in compared)
        moved: Values = {}
        results = []
        for name in dict.fromkeys(fused.outputs):
            want, got = expected[name], actual[name]
            if isinstance(missing := want, Missing) or (isinstance(missing := got, Missing) and not missing.broken):
                self.warnings[f"the outputs were not all compared: {missing.reason}"] = None
                continue
            old, new = (flow.region([name], ()) for flow in (original, fused))
            bar = judge.bar(old.steps, new.steps, [want, *(feeds.get(leaf) for leaf in old.leaves)], deep=True)
            # Once the original overflows, where its NaNs end up is a matter of rounding.
            found = measured(want, got, 1, finite_only=not _finite(want))
            if not found.evidence:
                self.warnings["some outputs were not compared: on these inputs they are empty or not finite"] = None
                continue
            result = comparison(name, fused.producers[name], found, bar.tolerance)
            if not result.passed and name in unstable and not isinstance(got, Missing):
                result = replace(result, passed=True, note=f"not judged: it lies behind {unstable[name]}")
            elif not result.passed and excusable and found.error < np.inf:
                # Some models amplify any rounding. To see how much, give the original errors like the changes' own.
                size = DEEP_ALLOWANCE * max([bar.rounding, *(each.error for each in compared)])
                shaken = {key: jittered(value, size, self._rng) for key, value in feeds.items()}
                moved = moved or run_to_outputs(self._engine, original, shaken)
                if found.error <= NOISE_MARGIN * measured(want, moved[name], 1, True).error:
                    result = replace(result, passed=True, note="within the original's own rounding")
            results.append(result)
        return results


def _finite(value: Any) -> bool:
    return not is_float(value) or bool(np.isfinite(peak(value)))


def _uses(flow: Flow, names: set[str]) -> defaultdict[str, set[str]]:
    """The operators that read each of the names."""
    uses = defaultdict(set)
    for step in flow.steps if names else ():
        for name in names.intersection(step.reads):
            uses[name].add(step.proto.op_type.removeprefix("Fused"))
    return uses


def _behind_a_jump(differences: Differences) -> dict[str, Step]:
    """For each tensor that a change reaches through a random or discontinuous step, that step."""
    flow, reached = differences.fused, {change.tensor for change in differences.changes}
    behind: dict[str, Step] = {}
    for step in flow.steps:
        jump = next((behind[name] for name in step.reads if name in behind), None)
        touched = not reached.isdisjoint((*step.reads, *step.outputs))
        if touched and (jump or step.op not in ("Shape", "Size")):
            reached.update(step.outputs)
            if jump := jump or (step if flow.is_discontinuous(step) else None):
                behind |= dict.fromkeys(step.outputs, jump)
    return behind


def _first_iteration(owner: Step, body: GraphProto, arguments: list[Any]) -> Values:
    if owner.op == "Loop":
        arguments = [np.array(0, np.int64), np.array(True), *arguments[2:]]
    elif owner.op == "Scan":
        states = len(arguments) - attribute(owner.proto, "num_scan_inputs", 0)
        axes = attribute(owner.proto, "scan_input_axes") or [0] * len(arguments)
        slices = [
            np.asarray(value.take(0, axis))
            if isinstance(value, np.ndarray) and value.size
            else Missing("the Scan has no steps", False)
            for value, axis in zip(arguments[states:], axes, strict=False)
        ]
        arguments = [*arguments[:states], *slices]
    return {value.name: argument for value, argument in zip(body.input, arguments, strict=False)}
