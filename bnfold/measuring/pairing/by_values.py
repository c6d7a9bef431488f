"""Pairs tensors by running both models on one input and matching their values, for models whose names don't match.

The constants here and in `sketches` only decide which pairs are proposed. A wrong pair makes verification slower, or
makes it locate a fault less precisely. It can't make different models pass.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from bnfold.data.input_shapes import Shapes
from bnfold.data.inputs import Inputs
from bnfold.data.model_inputs import NoInputsError
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import ModelFacts, is_discontinuous
from bnfold.graph.dtypes import FLOAT, FLOAT16, FLOATS, SIXTEEN_BIT, Array, is_float
from bnfold.graph.model import Model
from bnfold.graph.precision import float_types
from bnfold.measuring.pairing.change import layer_depths, layers_among
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.pairs import Pairing, names_seen_from_elsewhere
from bnfold.measuring.pairing.sketches import SMALL_FAULT, Match, Sketch, channel_matches, equal_matches, sketches_of
from bnfold.runtime.engine import Values
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner
from bnfold.runtime.sessions import DoesNotRunError

# The relative error that rounding causes in a sketch. Errors add in quadrature, so a float32 sum of 3 x 3 x 64 terms
# has 24 epsilons. 16-bit models run in float32 here, so only their stored constants are rounded.
_ROUNDING = 24 * FLOATS[FLOAT].epsilon
_ROUNDING_IN_16_BITS = FLOATS[FLOAT16].epsilon
# Even 900 layers only make a rounding error this many times as large, so a larger increase is not due to rounding.
_JUMP = 30
# These limit the run time, since each guess at each fault runs both models once.
_MOST_FAULTS, _MOST_GUESSES = 3, 4

# The tensors of the second model that are overwritten with the original's values, each with the original's name for it
# and that value.
_Forced = dict[str, tuple[str, Array]]


def diff_by_names_or_values(
    diff: Diff, models: Sequence[Model], runner: StagedRunner, inputs: Inputs, is_lossy: bool
) -> Diff:
    """Return `diff`, which pairs tensors by name, or a new one that pairs them by value if the names are not enough.

    `runner` runs the original. `is_lossy` says that the models are expected to differ, as after quantization. If the
    models don't run, `diff` is returned.
    """
    if _names_suffice(diff, is_lossy):
        return diff
    runners = [replace(runner, flow=Dataflow.of(model)) for model in models]

    def pair_at_size(shapes: Shapes) -> Pairing:
        sample = next(inputs.samples(shapes))
        with memory_limit(diff.weight_bytes, sample.nbytes):
            matcher = _Matcher(runners, sample.feeds, is_lossy)
            for _ in range(0 if is_lossy else _MOST_FAULTS):
                if not matcher.bypass_a_fault():
                    break
            return matcher.pairing(diff.pairing)

    try:
        return Diff.of(models[0], models[1], inputs.at_first_size_that_runs(pair_at_size, DoesNotRunError))
    except (DoesNotRunError, NoInputsError):
        return diff
    finally:
        runner.engine.close_sessions()


def _names_suffice(diff: Diff, is_lossy: bool) -> bool:
    """Whether pairing by name leaves only small regions, and each paired tensor lies equally deep in both models."""
    for change in diff.changes:
        steps = min(len(region.steps) for region in change.regions)
        if steps > 1 and any(len(layers_among(region.steps)) > 1 for region in change.regions):
            return False
        # A layer with its bias or its activation counts as small, unless a discontinuous step could hide a fault in it.
        if not is_lossy and steps > (1 if is_discontinuous(diff.other, change.other.steps) else 2):
            return False
    first, second = (layer_depths(flow.steps) for flow in diff.flows)
    return all(first[name] == second[name] for name in diff.shared.difference(diff.other.outputs))


class _Matcher:
    """Matches the tensors of two models by their values on one input.

    `old` is always a name in the original, and `new` a name in the second model.
    """

    def __init__(self, runners: Sequence[StagedRunner], feeds: Values, is_lossy: bool) -> None:
        self._runners = runners
        self._feeds = feeds
        self._is_lossy = is_lossy
        self._original, self._other = flows = [runner.flow for runner in runners]
        has_16_bits = any(float_types(flow.model.proto) & SIXTEEN_BIT for flow in flows)
        self._rounding = _ROUNDING_IN_16_BITS if has_16_bits else _ROUNDING
        self._old_sketches = self._sketches(runners[0], {})
        self._forced: _Forced = {}
        self._matches = self._matched(self._forced)

    def pairing(self, by_name: Pairing) -> Pairing:
        """Combine the matches with the pairs by name. The names take precedence, unless the values contradict them."""
        plausible = self._without_false_matches(dict(self._matches))
        matches = {match.first.name: match for match in plausible.values() if match.kind != "partial"}
        pairs = {old: match.second.name for old, match in matches.items()}
        pairs |= {old: new for new, (old, _) in self._forced.items()}

        unrenamable = set().union(*(names_seen_from_elsewhere(runner.flow.model.proto) for runner in self._runners))
        kept = by_name if self._confirms_names(by_name) else by_name.without(by_name.names.keys() - unrenamable)
        taken_old, taken_new = unrenamable.union(kept.names), unrenamable.union(kept.names.values())
        free = {old: new for old, new in pairs.items() if old not in taken_old and new not in taken_new}
        pairs = self._without_crossed(free)

        # Fitting factors takes time, so a rescaled pair is kept only if it splits a region of several layers.
        rescaled = {old for old in pairs.keys() & matches.keys() if matches[old].kind == "rescaled"}
        exact = {*kept.names.values(), *(new for old, new in pairs.items() if old not in rescaled)}
        needed = {name for step in self._deep_regions(exact) for name in step.outputs}
        pairs = {old: new for old, new in pairs.items() if new in exact or new in needed}
        layouts = {old: match.layout for old, match in matches.items() if old in pairs and match.layout}
        return Pairing(
            {**kept.names, **pairs}, kept.rescaled | (rescaled & pairs.keys()), layouts, self._upstream_of_agreement()
        )

    def bypass_a_fault(self) -> bool:
        """Try to match the tensors after a large fault, and return whether more of them agree now.

        After such a fault no values agree. So this guesses which pair of tensors comes right after the fault,
        overwrites the second model's tensor with the original's value, and matches the later tensors again.
        """
        agreeing = len(self._agreeing(self._matches))
        for old, new in self._guesses()[:_MOST_GUESSES]:
            forced = self._forced | {new: (old, self._runners[0].values_of(self._feeds, [old])[old])}
            matches = self._matched(forced)
            if len(self._agreeing(matches)) > agreeing + self._pointwise_consumers(new):
                self._forced, self._matches = forced, matches
                return True
        return False

    def _upstream_of_agreement(self) -> frozenset[str]:
        """The second model's tensors that agree with the original, and those that they are computed from."""
        agreeing = self._agreeing(self._matches)
        steps = self._other.region(agreeing, self._matches.keys() - agreeing.keys()).steps
        return frozenset(name for step in steps for name in step.outputs)

    def _without_crossed(self, pairs: Mapping[str, str]) -> dict[str, str]:
        """Drop mixed-up pairs: if one model computes `b` from `a`, and the other `a` from `b`, then drop `b`."""
        # Each pair is one bit, so that an integer holds a set of pairs.
        bits = {old: 1 << at for at, old in enumerate(pairs)}
        upstream_in_original: dict[str, int] = {}
        downstream_in_other: dict[str, int] = {}
        for step in self._original.steps:
            reached = reduce(or_, (upstream_in_original.get(name, 0) | bits.get(name, 0) for name in step.reads), 0)
            upstream_in_original |= dict.fromkeys(step.outputs, reached)
        new_bits = {new: bits[old] for old, new in pairs.items()}
        for step in reversed(self._other.steps):
            reached = reduce(
                or_, (downstream_in_other.get(name, 0) | new_bits.get(name, 0) for name in step.outputs), 0
            )
            downstream_in_other |= {name: downstream_in_other.get(name, 0) | reached for name in step.reads}
        return {
            old: new for old, new in pairs.items() if not upstream_in_original[old] & downstream_in_other.get(new, 0)
        }

    def _agreeing(self, matches: Mapping[str, Match]) -> dict[str, str]:
        """The matches that agree to within rounding, as a map from the second model's names to the original's."""
        return {new: match.first.name for new, match in matches.items() if self._agrees(match)}

    def _pointwise_consumers(self, name: str) -> int:
        """Count the consumers of a tensor that are not layers, such as a Relu.

        Once the tensor is overwritten, their results may agree even if the guessed pair is wrong, so they are no
        evidence for it.
        """
        inner = [step for step in self._other.consumers.get(name, ()) if step.outputs[0] not in self._other.outputs]
        return len(inner) - len(layers_among(inner))

    def _guesses(self) -> list[tuple[str, str]]:
        """Candidates for the pair right after a fault: tensors of equal shape, one layer after those that agree.

        There are none if every region of several layers already leads to a tensor that agrees.
        """
        agreeing = self._agreeing(self._matches) | {new: old for new, (old, _) in self._forced.items()}
        explained = set(self._other.region(agreeing, ()).steps)
        if explained.issuperset(self._deep_regions({*self._matches, *self._forced})):
            return []
        old_shapes = {sketch.name: sketch.shape for sketch in self._old_sketches}
        new_shapes = {sketch.name: sketch.shape for sketch in self._new_sketches}
        olds = _one_layer_after(self._original, agreeing.values())
        news = _one_layer_after(self._other, agreeing)
        return [
            (old, new) for new in news if new in new_shapes for old in olds if old_shapes.get(old) == new_shapes[new]
        ]

    def _deep_regions(self, paired: Set[str]) -> list[Step]:
        """The second model's steps that lie in a region of more than one layer, given the `paired` tensors."""
        ends = (name for name in (*paired, *self._other.outputs) if name in self._other.producers)
        regions = (self._other.region([name], paired) for name in ends)
        return [step for region in regions if len(layers_among(region.steps)) > 1 for step in region.steps]

    def _confirms_names(self, by_name: Pairing) -> bool:
        """Whether the values show that equal names mean the same tensors.

        One mismatch is allowed, since a fold may give a name to another tensor. Two or more mismatches suggest that the
        tensors were renumbered.
        """
        olds, news = (
            {sketch.name: sketch for sketch in reversed(side)} for side in (self._old_sketches, self._new_sketches)
        )
        contradicted = 0
        for old, new in by_name.names.items():
            match = None if old in by_name.rescaled else self._matches.get(new)
            if match and match.kind == "equal" and match.first.name != old and old in olds:
                contradicted += not any(map(self._agrees, equal_matches([olds[old]], [news[new]])))
        return contradicted < 2

    def _sketches(self, runner: StagedRunner, forced: Values) -> list[Sketch]:
        """Run one model, with the `forced` tensors overwritten, and sketch each float tensor that it computes."""
        flow = copy.copy(runner.flow)
        flow.steps = [step for step in flow.steps if forced.keys().isdisjoint(step.outputs)]
        wanted = flow.producers.keys() - ModelFacts(flow.model).shape_tensors - forced.keys()
        sketches: list[Sketch] = []
        for name, values in replace(runner, flow=flow).each_array(self._feeds | forced):
            if name in wanted and is_float(values):
                sketches += sketches_of(name, values)
        return sketches

    def _matched(self, forced: _Forced) -> dict[str, Match]:
        """Run the second model, and find the best match for each of its tensors. No tensor is in two matches."""
        self._new_sketches = self._sketches(self._runners[1], {new: value for new, (_, value) in forced.items()})
        first = _without_tensors(self._old_sketches, {old for old, _ in forced.values()})
        proposed = list(equal_matches(first, self._new_sketches))
        close = list(filter(self._agrees, proposed))
        by_channel = channel_matches(
            _without_tensors(first, {match.first.name for match in close}),
            _without_tensors(self._new_sketches, {match.second.name for match in close}),
        )
        proposed += (match for match in by_channel if self._is_lossy or match.error < SMALL_FAULT)
        matches: dict[str, Match] = {}
        taken: set[str] = set()
        for match in sorted(proposed, key=self._preference):
            if match.second.name not in matches and match.first.name not in taken:
                matches[match.second.name] = match
                taken.add(match.first.name)
        return matches

    def _preference(self, match: Match) -> tuple[object, ...]:
        """A sort key that puts the best match first.

        The smallest error wins. Ties go to the same layout and scale, then the same operator, then the latest nodes.
        """
        old, new = self._original.producers[match.first.name], self._other.producers[match.second.name]
        is_plain = match.kind == "equal" and not match.layout
        error = max(match.error * (1 if is_plain else 2), self._rounding)
        return error, not is_plain, old.op != new.op, -new.position, -old.position

    def _without_false_matches(self, matches: dict[str, Match]) -> dict[str, Match]:
        """Drop each match whose error is far larger than that of the matches after it.

        A real fault would carry on downstream, so those two tensors only happen to be similar.
        """
        error_downstream = dict.fromkeys(self._other.outputs, np.inf)
        for step in reversed(self._other.steps):
            for name in step.outputs:
                following = error_downstream.get(name, 0)
                if name in matches and matches[name].error > _JUMP * max(following, self._rounding):
                    del matches[name]
                for read in step.reads:
                    error_downstream[read] = max(
                        error_downstream.get(read, 0), matches[name].error if name in matches else following
                    )
        return matches

    def _agrees(self, match: Match) -> bool:
        return match.error <= _JUMP * self._rounding


def _without_tensors(sketches: Iterable[Sketch], names: Set[str]) -> list[Sketch]:
    return [sketch for sketch in sketches if sketch.name not in names]


def _one_layer_after(flow: Dataflow, agreeing: Iterable[str]) -> list[str]:
    """The layer inputs that lie downstream of the part of the model that agrees, with at most one layer in between."""
    explained = set(flow.region(agreeing, ()).steps)
    later = [step for step in flow.steps if step not in explained]
    depths = layer_depths(later)
    read = dict.fromkeys(name for layer in layers_among(later) for name in layer.reads)
    return [name for name in read if name in depths and depths[name] <= 1]
