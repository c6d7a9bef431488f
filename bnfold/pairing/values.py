"""Pairs tensors by their values, where their names don't serve. Both models run on one input."""

import copy
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.analysis.facts import ModelFacts, is_discontinuous
from bnfold.analysis.operators import LAYERS
from bnfold.inputs.generated import Inputs, NoInputsError, Shapes
from bnfold.model.dtypes import BFLOAT16, FLOAT16, Array
from bnfold.model.precision import float_types
from bnfold.model.stored import Model
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import is_float
from bnfold.pairing.pairs import Layout, Pairing, names_seen_from_elsewhere
from bnfold.pairing.sketches import Match, Sketch, channel_matches, equal_matches, sketches_of
from bnfold.runtime.engine import Values
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# How far rounding moves a sketch, in float32 and in the 16-bit types.
_ROUNDING, _ROUNDING_IN_16_BITS = 3e-6, 1e-3
# An error that is this many times another has a cause of its own.
_JUMP = 30
# How many faults that change a tensor beyond recognition are stepped over.
_MOST_FAULTS = 3
# A larger difference may come from a wrong pair as well as from a fault.
_SMALL_FAULT = 0.02
_FEW_STEPS = 3
_MOST_GUESSES = 4


def names_suffice(diff: Diff, is_lossy: bool) -> bool:
    """Whether the names leave only small regions, and seem to mean the same in both models."""
    for change in diff.changes:
        steps = min(len(region.steps) for region in (change.original, change.other))
        layers = max(len(change.layers), sum(step.proto.op_type in LAYERS for step in change.original.steps))
        if layers > 1 and steps > 1:
            return False
        if not is_lossy and steps >= (2 if is_discontinuous(diff.other, change.other.steps) else _FEW_STEPS):
            return False
    first, second = map(_layers_before, diff.flows)
    return all(first[name] == second[name] for name in diff.shared.difference(diff.other.outputs))


def pair_by_values(runners: Sequence[StagedRunner], feeds: Values, by_name: Pairing, is_lossy: bool = False) -> Pairing:
    """The runners hold the two models under their own names. Unless `is_lossy`, faults are located and stepped over."""
    matcher = _Matcher(runners, feeds, is_lossy)
    for _ in range(0 if is_lossy else _MOST_FAULTS):
        if not matcher.step_over_a_fault():
            break
    return matcher.pairing(by_name)


class _Matcher:
    def __init__(self, runners: Sequence[StagedRunner], feeds: Values, is_lossy: bool) -> None:
        self._runners, self._feeds, self._is_lossy = runners, feeds, is_lossy
        self._original, self._other = flows = [each.flow for each in runners]
        types = {each for flow in flows for each in float_types(flow.model.proto)}
        self._rounding = _ROUNDING if types.isdisjoint((FLOAT16, BFLOAT16)) else _ROUNDING_IN_16_BITS
        self._first = self._sketches(runners[0], {})
        # The tensors of the second model that get the original's values, each with the original's name and the value.
        self._forced: dict[str, tuple[str, Array]] = {}
        self._matches = self._matched(self._forced)

    def pairing(self, by_name: Pairing) -> Pairing:
        lasting = self._without_differences_that_end(dict(self._matches))
        found = {new: each for new, each in lasting.items() if each.kind != "partial"}
        fixed = set().union(*(names_seen_from_elsewhere(each.flow.model.proto) for each in self._runners))
        pairs = {each.first.name: new for new, each in found.items()} | {
            old: new for new, (old, _) in self._forced.items()
        }
        pairs = {old: new for old, new in pairs.items() if fixed.isdisjoint((old, new))}
        kept = by_name if self._agrees_with(by_name) else by_name.without(by_name.names.keys() - fixed)
        taken = set(kept.names.values())
        pairs = {old: new for old, new in pairs.items() if old not in kept.names and new not in taken}
        pairs = self._without_crossed(pairs)
        matches = {old: found[new] for old, new in pairs.items() if new not in self._forced}
        # Fitting factors is worth it only where it parts two layers.
        exact = {*taken, *(new for old, new in pairs.items() if old not in matches or matches[old].kind == "equal")}
        needed = {name for step in self._deep_regions(exact) for name in step.outputs}
        pairs = {old: new for old, new in pairs.items() if new in exact or new in needed}
        rescaled = {old for old, new in pairs.items() if new not in exact}
        layouts = {old: layout for old, each in matches.items() if old in pairs and (layout := _layout(each))}
        agreeing = [new for new, each in self._matches.items() if self._agrees(each)]
        steps = self._other.region(agreeing, self._matches.keys() - agreeing).steps
        cleared = frozenset(name for step in steps for name in step.outputs)
        return Pairing({**kept.names, **pairs}, kept.rescaled | rescaled, layouts, cleared)

    def step_over_a_fault(self) -> bool:
        """Behind a large fault nothing agrees. Guess which tensor follows it, give that the original's value, and see.

        Returns whether that made later tensors agree.
        """
        before = self._agreeing(self._matches)
        for old, new in self._guesses()[:_MOST_GUESSES]:
            forced = self._forced | {new: (old, self._runners[0].values_of(self._feeds, [old])[old])}
            if self._agreeing(matches := self._matched(forced)) > before + self._pointwise_behind(new):
                self._forced, self._matches = forced, matches
                return True
        return False

    def _without_crossed(self, pairs: Mapping[str, str]) -> dict[str, str]:
        """If one model computes `b` from `a`, and the other `a` from `b`, the two were mixed up: unpair `b`."""
        bits = {old: 1 << at for at, old in enumerate(pairs)}
        before, after = dict[str, int](), dict[str, int]()
        for step in self._original.steps:
            reached = reduce(or_, (before.get(name, 0) | bits.get(name, 0) for name in step.reads), 0)
            before |= dict.fromkeys(step.outputs, reached)
        new_bits = {new: bits[old] for old, new in pairs.items()}
        for step in reversed(self._other.steps):
            reached = reduce(or_, (after.get(name, 0) | new_bits.get(name, 0) for name in step.outputs), 0)
            after |= {name: after.get(name, 0) | reached for name in step.reads}
        return {old: new for old, new in pairs.items() if not before[old] & after.get(new, 0)}

    def _agreeing(self, matches: Mapping[str, Match]) -> int:
        return sum(map(self._agrees, matches.values()))

    def _pointwise_behind(self, name: str) -> int:
        """These agree whatever the guess, since no layer lies between."""
        steps = self._other.consumers.get(name, ())
        return sum(step.proto.op_type not in LAYERS and step.outputs[0] not in self._other.outputs for step in steps)

    def _guesses(self) -> list[tuple[str, str]]:
        """Tensors of one shape that lie one layer behind those that agree, where several layers have no partner."""
        good = {new: each.first.name for new, each in self._matches.items() if self._agrees(each)}
        good |= {new: old for new, (old, _) in self._forced.items()}
        explained = set(self._other.region(good, ()).steps)
        if all(step in explained for step in self._deep_regions({*self._matches, *self._forced})):
            return []
        old, new = _one_layer_behind(self._original, good.values()), _one_layer_behind(self._other, good)
        shapes = [{each.name: each.shape for each in side} for side in (self._first, self._second)]
        return [(a, b) for b in new for a in old if b in shapes[1] and shapes[0].get(a) == shapes[1][b]]

    def _deep_regions(self, paired: Set[str]) -> list[Step]:
        """The second model's steps in the regions of several layers that these pairs leave."""
        ends = (name for name in (*paired, *self._other.outputs) if name in self._other.producers)
        regions = (self._other.region([name], paired).steps for name in ends)
        return [step for each in regions if sum(step.proto.op_type in LAYERS for step in each) > 1 for step in each]

    def _agrees_with(self, by_name: Pairing) -> bool:
        """One name may have moved in a fold. Several that mean other tensors are numbers that have shifted."""
        rows = [{each.name: each for each in reversed(side)} for side in (self._first, self._second)]
        contradicted = 0
        for old, new in by_name.names.items():
            match = None if old in by_name.rescaled else self._matches.get(new)
            if match and match.kind == "equal" and match.first.name != old and old in rows[0]:
                errors = [each.error for each in equal_matches([rows[0][old]], [rows[1][new]])]
                contradicted += min(errors, default=1) > _JUMP * self._rounding
        return contradicted < 2

    def _sketches(self, runner: StagedRunner, forced: Values) -> list[Sketch]:
        flow = copy.copy(runner.flow)
        flow.steps = [step for step in flow.steps if forced.keys().isdisjoint(step.outputs)]
        from_shapes = ModelFacts(flow.model).shape_tensors
        arrays = replace(runner, flow=flow).each_array(self._feeds | forced)
        wanted = ((name, each) for name, each in arrays if name in flow.producers and name not in from_shapes)
        return [
            sketch
            for name, each in wanted
            if is_float(each) and name not in forced
            for sketch in sketches_of(name, each)
        ]

    def _matched(self, forced: Mapping[str, tuple[str, Array]]) -> dict[str, Match]:
        """By the second model's names. No tensor is in two matches."""
        self._second = self._sketches(self._runners[1], {new: value for new, (_, value) in forced.items()})
        first = [each for each in self._first if each.name not in {old for old, _ in forced.values()}]
        found = list(equal_matches(first, self._second))
        close = [each for each in found if self._agrees(each)]
        settled = {each.first.name for each in close}, {each.second.name for each in close}
        rest = (
            [each for each in side if each.name not in names]
            for side, names in zip((first, self._second), settled, strict=True)
        )
        found += (each for each in channel_matches(*rest) if self._is_lossy or each.error < _SMALL_FAULT)
        matches, taken = dict[str, Match](), set[str]()
        for each in sorted(found, key=self._preference):
            if each.second.name not in matches and each.first.name not in taken:
                matches[each.second.name] = each
                taken.add(each.first.name)
        return matches

    def _preference(self, match: Match) -> tuple[object, ...]:
        """Among tensors with the same values: the same operator, the same layout, and the latest with the latest."""
        old, new = self._original.producers[match.first.name], self._other.producers[match.second.name]
        is_plain = match.kind == "equal" and not _layout(match)
        error = max(match.error * (1 if is_plain else 2), self._rounding)
        return error, not is_plain, old.op != new.op, -new.position, -old.position

    def _without_differences_that_end(self, matches: dict[str, Match]) -> dict[str, Match]:
        """Tensors that are only alike show where a fault lies. If the next pairs agree far better, there is none."""
        largest = dict.fromkeys(self._other.outputs, np.inf)
        for step in reversed(self._other.steps):
            for name in step.outputs:
                following = largest.get(name, 0)
                if name in matches and matches[name].error > _JUMP * max(following, self._rounding):
                    del matches[name]
                for read in step.reads:
                    largest[read] = max(largest.get(read, 0), matches[name].error if name in matches else following)
        return matches

    def _agrees(self, match: Match) -> bool:
        return match.error <= _JUMP * self._rounding


def _layout(match: Match) -> Layout | None:
    first, second = match.first, match.second
    is_moved = first.axis != second.axis
    return Layout(len(first.shape), first.axis, second.axis, match.order) if is_moved or match.order else None


def _layers_before(flow: Dataflow) -> dict[str, int]:
    depths: dict[str, int] = {}
    for step in flow.steps:
        before = max((depths.get(name, 0) for name in step.reads), default=0)
        depths |= dict.fromkeys(step.outputs, before + (step.proto.op_type in LAYERS))
    return depths


def _one_layer_behind(flow: Dataflow, agreeing: Iterable[str]) -> list[str]:
    """The tensors that layers read, and that the agreeing ones reach through at most one layer."""
    known = {name for step in flow.region(agreeing, ()).steps for name in step.outputs}
    depths, found = dict[str, int](), dict[str, None]()
    for step in flow.steps:
        if known.isdisjoint(step.outputs):
            is_layer = step.proto.op_type in LAYERS
            if is_layer:
                found |= {name: None for name in step.reads if depths.get(name, 2) <= 1}
            depths |= dict.fromkeys(
                step.outputs, is_layer + max((depths.get(name, 0) for name in step.reads), default=0)
            )
    return list(found)


def diff_by_names_or_values(
    diff: Diff, models: Sequence[Model], runner: StagedRunner, inputs: Inputs, is_lossy: bool
) -> Diff:
    """`diff` pairs by names, and `runner` runs its original. If the models don't run, the names have to do."""
    if names_suffice(diff, is_lossy):
        return diff

    def at_size(shapes: Shapes) -> Pairing:
        sample = next(inputs.samples(shapes))
        with memory_limit(diff.weight_bytes, sample.nbytes):
            return pair_by_values(runners, sample.feeds, diff.pairing, is_lossy)

    runners = [replace(runner, flow=Dataflow.of(model)) for model in models]
    try:
        return Diff.of(models[0], models[1], inputs.at_first_size_that_runs(at_size, DoesNotRunError))
    except (DoesNotRunError, NoInputsError):
        return diff
    finally:
        runner.engine.close_sessions()
