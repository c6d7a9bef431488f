"""Judges each change alone: the fused model's region is fed the original's values, and must give the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.check.compare import DEEP_ALLOWANCE, TOLERANCES, Distance, distance, is_float, jittered, narrowest, peak
from bnfold.check.diff import Change, Differences
from bnfold.check.probes import LOUD, Probes
from bnfold.model.dtypes import FLOATS
from bnfold.model.proto import NodeProto, label
from bnfold.results import Comparison, Unchecked
from bnfold.runtime.engine import Engine, Missing, Values
from bnfold.runtime.flow import Flow, Region, Step

Verdict = Comparison | Unchecked

_MAX_PROBED_STEPS = 32
# An error within this many times the original's response to one rounding error is itself rounding...
NOISE_MARGIN = 4
# ...but with more noise than this, agreement would prove nothing.
_MAX_NOISE = 0.05
_ALMOST_ZERO = 1e-4


@dataclass(frozen=True)
class Bar:
    """The tolerance for one comparison, and the size of one rounding error in the type that it follows."""

    tolerance: float
    rounding: float


class Judge:
    def __init__(
        self, engine: Engine, differences: Differences, tolerance: float | None, rng: np.random.Generator
    ) -> None:
        self._engine, self._tolerance, self._rng = engine, tolerance, rng
        self._original, self._fused, self._shared = differences.original, differences.fused, differences.shared
        self._probes = Probes(self._original, rng)

    def bar(self, old: Sequence[Step], new: Sequence[Step], values: Sequence[Any], deep: bool) -> Bar:
        elem_type = narrowest(self._original.float_types(old) | self._fused.float_types(new), values)
        default, rounding = (0.0, 0.0) if elem_type is None else (TOLERANCES[elem_type], FLOATS[elem_type].epsilon)
        tolerance = default if self._tolerance is None else self._tolerance
        return Bar(tolerance * (DEEP_ALLOWANCE if deep else 1), rounding)

    def judge(self, changes: Sequence[Change], values: Values) -> dict[Change, Verdict]:
        verdicts: dict[Change, Verdict] = {}
        real = [change for change in changes if not any(isinstance(values[name], Missing) for name in change.needs)]
        peaks = {
            name: peak(values[name]) for name in {n for c in real for n in c.fused.leaves} if is_float(values[name])
        }
        actual = self._cut(self._fused, real, values)
        sound = set()
        for change in real:
            inputs = [peaks[name] for name in change.fused.leaves if name in peaks]
            finite = bool(np.isfinite(inputs).all())
            verdict = self._verdict(change, values, values[change.tensor], actual[change.tensor], not finite)
            verdicts[change] = verdict
            if isinstance(verdict, Comparison) and finite and max(inputs, default=1) > _ALMOST_ZERO:
                sound.add(change)
        del actual

        open_changes = [each for each in changes if not isinstance(v := verdicts.get(each), Comparison) or v.passed]
        self._probe([each for each in open_changes if each in sound and self._is_plain(each)], values, LOUD, verdicts)
        doubtful = [each for each in open_changes if each not in sound and not each.owners]
        batches = [[each for each in doubtful if self._is_closed(each)]]
        batches += [[each] for each in doubtful if not self._is_closed(each)]
        for batch in batches:
            self._probe(batch, values, 1.0, verdicts)
            self._probe([each for each in batch if self._is_plain(each)], values, LOUD, verdicts)
        for change in changes:
            if change not in verdicts:
                missing = next(values[name] for name in sorted(change.needs) if isinstance(values[name], Missing))
                verdicts[change] = _unchecked(change, missing.reason)
        return verdicts

    def _is_plain(self, change: Change) -> bool:
        """Whether the change must hold for any input at all, and can safely be given a wild one."""
        sides = ((self._original, change.original), (self._fused, change.fused))
        return (
            self._is_closed(change)
            and not change.is_deep
            and len(change.fused.steps) <= _MAX_PROBED_STEPS
            and not any(
                flow.is_discontinuous(step) or step.op == "If" for flow, region in sides for step in region.steps
            )
        )

    def _is_closed(self, change: Change) -> bool:
        """Whether both regions are functions of the same, independent inputs."""
        return set(change.fused.leaves) <= set(change.original.leaves) and not self._derived_leaves(change)

    def _derived_leaves(self, change: Change) -> set[str]:
        """Inputs that the original computes from a tensor inside its region, and that therefore can't be made up."""
        flow, derived = self._original, set[str]()
        region = change.original
        while True:
            inside, leaves = set(region.steps), {*region.leaves, *change.fused.leaves} & flow.producers.keys()
            more = {name for name in leaves - derived if inside.intersection(flow.region([name], self._shared).steps)}
            if not more:
                return derived
            derived |= more
            region = flow.region([change.tensor, *derived], self._shared - derived)

    def _probe(self, changes: list[Change], real: Values, amplitude: float, verdicts: dict[Change, Verdict]) -> None:
        """Judge on seeded values a batch of closed changes, or one other change."""
        if not changes:
            return
        derived = self._derived_leaves(changes[0])
        sources = self._original.region(derived, self._shared - derived) if derived else Region([], [])
        leaves = [*sources.leaves, *(name for change in changes for name in change.original.leaves)]
        related = {*leaves, *derived}.issuperset(name for change in changes for name in change.fused.leaves)
        leaves += [name for change in changes for name in change.fused.leaves]
        absent = Missing("its value is no longer held", broken=False)
        values = {name: self._probes.like(name, real.get(name, absent), amplitude) for name in dict.fromkeys(leaves)}
        values |= self._engine.evaluate(self._original, sources.steps, derived, {n: values[n] for n in sources.leaves})
        expected = self._cut(self._original, changes, values)
        actual = self._cut(self._fused, changes, values)
        for change in changes:
            earlier = verdicts.get(change)
            if isinstance(expected[change.tensor], Missing):
                continue
            verdict = self._verdict(change, values, expected[change.tensor], actual[change.tensor], amplitude > 1, True)
            if isinstance(verdict, Unchecked) or not (verdict.passed or related):
                continue
            if not isinstance(earlier, Comparison) or (earlier.passed and not verdict.passed):
                verdicts[change] = replace(verdict, note=verdict.note or "on seeded values fed to this region")

    def _cut(self, flow: Flow, changes: Sequence[Change], values: Mapping[str, Any]) -> Values:
        """Compute each change's tensor in one model, from `values` and never from another change's result."""
        regions = [change.original if flow is self._original else change.fused for change in changes]
        leaves = {name for region in regions for name in region.leaves}
        steps = sorted({step for region in regions for step in region.steps}, key=lambda step: step.position)
        aliases = {name: f"{name} (computed)" for step in steps for name in step.outputs if name in leaves}
        wanted = {aliases.get(change.tensor, change.tensor): change.tensor for change in changes}
        given = {name: values[name] for name in leaves}
        results = self._engine.evaluate(flow, [_renamed(step, aliases) for step in steps], wanted, given)
        return {wanted[name]: value for name, value in results.items()}

    def _verdict(
        self, change: Change, values: Values, expected: Any, actual: Any, finite_only: bool, seeded: bool = False
    ) -> Verdict:
        if isinstance(actual, Missing) and not actual.broken:
            return _unchecked(change, actual.reason)
        leaves = [values[name] for name in (*change.original.leaves, *change.fused.leaves)]
        bar = self.bar(change.original.steps, change.fused.steps, [expected, *leaves], change.is_deep)
        found = measured(expected, actual, change.channel_axis, finite_only)
        if not found.evidence:
            return _unchecked(change, "the original gives no finite values there")
        if bar.tolerance < found.error < np.inf and self._tolerance is None:
            moved = {name: jittered(values[name], bar.rounding, self._rng) for name in change.needs & values.keys()}
            sides = [(self._original, expected), (self._fused, actual)][: 1 + seeded]
            noise = NOISE_MARGIN * max(
                measured(value, self._cut(flow, [change], moved)[change.tensor], 1, True).error for flow, value in sides
            )
            if found.error <= noise:
                if noise > max(_MAX_NOISE, bar.tolerance * NOISE_MARGIN):
                    return _unchecked(change, "one rounding error in its input changes the original's result as much")
                bar, found = Bar(noise, bar.rounding), found._replace(note="within the original's own rounding")
        return comparison(change.tensor, change.culprit, found, bar.tolerance)


def measured(expected: Any, actual: Any, axis: int, finite_only: bool) -> Distance:
    if isinstance(actual, Missing):
        return Distance(np.inf, True, note=actual.reason)
    return distance(expected, actual, axis, finite_only=finite_only)


def comparison(tensor: str, step: Step, found: Distance, tolerance: float) -> Comparison:
    passed = bool(found.error <= tolerance)
    return Comparison(
        tensor, label(step.proto), step.proto.op_type, found.error, tolerance, passed, found.channel, found.note
    )


def _unchecked(change: Change, reason: str) -> Unchecked:
    return Unchecked(change.tensor, label(change.culprit.proto), reason)


def _renamed(step: Step, aliases: Mapping[str, str]) -> Step:
    if not any(name in aliases for name in step.outputs):
        return step
    proto = NodeProto()
    proto.CopyFrom(step.proto)
    proto.output[:] = [aliases.get(name, name) for name in step.proto.output]
    return Step(proto, step.position)
