"""Finds the paired tensors that differ only on the way to a later one, where the two models rejoin.

A tool may leave a folded Conv its old output name, rescale a tensor and undo that later, or make a mask milder in front
of a Softmax. The change at that tensor then fails, and the difference is judged where it ends. A difference that only
fades, or that a saturated operator hides, does not end. A tensor whose type changed is not paired.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from bnfold.analysis.operators import LAYERS, SUMS
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import distance, is_float, same_form
from bnfold.pairing.regions import RegionRunner
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.context import Context
from bnfold.verification.tolerance import Tolerance

# A difference is followed for this many paired tensors, and further only on the way to another failure.
_MOST_TENSORS = 8
# A difference has ended if this many others of its size each leave a larger error: this large, and this many times it.
_DRAWS, _SHOWS, _SHOWS_TIMES = 8, 1e-2, 1e3
# No rewrite changes a tensor by less than this on purpose, and an operator that picks a winner often hides so little.
_DELIBERATE = 0.1


class _Followed(NamedTuple):
    differing: set[str]
    # Those of them that differ in type, and the leaves of a failure that are all zeros, which agree under any factor.
    unproven: set[str]
    # The tensors at which a difference ends, though they would show any other of its size.
    ends: set[str]


def moved_names(context: Context, diff: Diff, feeds: Values, failed: Set[str]) -> set[str]:
    """The shared tensors that lie between a failed change and the tensor where the models agree again.

    This is only a proposal. The regions that it joins are then judged like any other.
    """
    changes = [diff.change_at(name) for step in diff.other.steps for name in step.outputs if name in diff.shared]
    near = _within_reach(changes, failed)
    differing, moved, ends = _follow(context, diff, feeds, near, failed)
    beyond = set(changes).difference(near)
    if not differing.isdisjoint((*diff.other.outputs, *(leaf for change in beyond for leaf in change.other.leaves))):
        ends.clear()  # on another path it goes on, so the first tensor that differs is the one to name
    # For each tensor that differs, the latest failure on the way to it.
    causes: dict[str, str | None] = {}
    for change in (change for change in near if change.tensor in differing):
        earlier = (causes[leaf] for leaf in change.other.leaves if leaf in causes)
        causes[change.tensor] = change.tensor if change.tensor in failed else next(earlier, None)
    for change in reversed(near):
        # Two failures may also undo each other in a sum, as when a bias moved from one branch to the other.
        last = change.other.steps[-1]
        cancels = last.op in SUMS and len({causes[name] for name in last.reads if name in causes}) > 1
        undoes = (change.tensor in failed or cancels) and change.tensor not in differing
        if undoes or change.tensor in ends or change.tensor in moved:
            moved |= differing.intersection(change.other.leaves)
    # Skip equalized tensors: their scales are already fitted.
    return moved - {*diff.other.outputs, *diff.pairing.rescaled}


def _within_reach(changes: list[Change], failed: Set[str]) -> list[Change]:
    distances, leads_to_a_failure = dict[str, int](), set(failed)
    for change in reversed(changes):
        if change.tensor in leads_to_a_failure:
            leads_to_a_failure.update(change.other.leaves)
    for change in changes:
        before = [distances[name] for name in change.other.leaves if name in distances]
        if change.tensor in failed:
            distances[change.tensor] = 0
        elif before and (min(before) < _MOST_TENSORS or change.tensor in leads_to_a_failure):
            distances[change.tensor] = min(before) + 1
    return [change for change in changes if change.tensor in distances]


def _follow(context: Context, diff: Diff, feeds: Values, changes: list[Change], failed: Set[str]) -> _Followed:
    """Follow each failure through the other model, on that model's own values, until they are the original's again."""
    due, turns = defaultdict(list), dict[str, int]()
    for change in changes:
        made = (diff.original.producers.get(name) for name in (change.tensor, *change.other.leaves))
        positions = [step.position for step in made if step]
        turns[change.tensor] = max(*positions, *(turns.get(name, 0) for name in change.other.leaves), 0)
        due[turns[change.tensor]].append(change)
    watched = Counter(name for change in changes for name in (change.tensor, *change.other.leaves))
    read_by_failures = {leaf for change in changes if change.tensor in failed for leaf in change.other.leaves}
    values, own_values, found = dict(feeds), Values(), _Followed(set(), set(), set())
    for steps in context.runner(diff.original).stages(values, watched):
        for change in (change for step in steps for change in due[step.position]):
            name, leaves = change.tensor, change.other.leaves
            follows_a_failure = not found.differing.isdisjoint(leaves)
            if follows_a_failure or name in failed:
                undefined, runner = Missing("nothing defines it", is_models_fault=True), RegionRunner(diff, 1, [change])
                expected = {leaf: values.get(leaf, undefined) for leaf in (*leaves, name)}
                given = {leaf: own_values.get(leaf, expected[leaf]) for leaf in leaves}
                own = context.run(runner, given, synthetic=False)[name]
                if isinstance(values[name], Missing):
                    # Without values, assume that a failure undoes earlier ones, unless it is itself a folded layer.
                    is_layer = change.other.steps[-1].proto.op_type in LAYERS
                    is_back = name in failed and not (is_layer and name in read_by_failures)
                else:
                    is_back = _roughly_equal(diff, name, values[name], own)
                if not (follows_a_failure and is_back):
                    found.differing.add(name)
                    own_values[name] = own
                elif name not in failed and _shows_other_differences(
                    context, runner, name, expected, given | {name: own}
                ):
                    found.ends.add(name)
                if isinstance(own, np.ndarray) and own.dtype != getattr(values[name], "dtype", own.dtype):
                    found.unproven.add(name)
                if name in failed:
                    found.unproven.update(leaf for leaf in diff.shared.intersection(leaves) if _is_zero(expected[leaf]))
            watched.subtract((name, *leaves))
            own_values = {each: value for each, value in own_values.items() if watched[each]}
        context.tell("following the difference")
        if steps[-1].position >= max(due, default=0):
            break
    return found


def _is_zero(value: Any) -> bool:
    return is_float(value) and not value.any()


def _shows_other_differences(context: Context, runner: RegionRunner, name: str, expected: Values, own: Values) -> bool:
    """Whether a tensor would differ if the differences in its leaves had other places and signs."""
    gaps = {}
    for leaf in runner.leaves:
        if is_float(own[leaf]) and same_form(own[leaf], expected[leaf]):
            gaps[leaf] = np.nan_to_num(np.where(own[leaf] == expected[leaf], 0, own[leaf] - expected[leaf])).reshape(-1)
    if all(distance(expected[leaf], own[leaf]).error < _DELIBERATE for leaf in gaps):
        return False
    least, rng = max(_SHOWS, _SHOWS_TIMES * distance(expected[name], own[name]).error), np.random.default_rng(0)
    for _ in range(_DRAWS):
        moved = {
            leaf: rng.permutation(each) * rng.choice(np.array([-1, 1], each.dtype), each.size)
            for leaf, each in gaps.items()
        }
        shuffled = {leaf: expected[leaf] + each.reshape(expected[leaf].shape) for leaf, each in moved.items()}
        result = context.run(runner, own | shuffled, synthetic=True)[name]
        if isinstance(result, Missing) or distance(expected[name], result).error < least:
            return False
    return True


def _roughly_equal(diff: Diff, name: str, expected: Any, actual: Any) -> bool:
    """Checks every channel, since a tool may have rescaled only the small ones."""
    found = distance(expected, actual, range(np.ndim(expected) if isinstance(expected, np.ndarray) else 0))
    tolerance = Tolerance.at(diff, name, None, deep=True).limit
    if found.channels is None or found.differences is None or found.magnitudes is None or not found.magnitudes.any():
        return found.error <= tolerance
    # A channel of few values may lie near zero by chance.
    chance = found.magnitudes.sum() / found.channels.sizes.sum() / found.channels.sizes**2
    return bool((found.differences <= tolerance**2 * (found.magnitudes + chance)).all())
