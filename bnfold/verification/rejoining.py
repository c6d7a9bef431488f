"""Finds the paired tensors that differ only on the way to a later one, where the two models rejoin.

A tool may leave a folded Conv its old output name, rescale a tensor and undo that later, or make a mask milder in front
of a Softmax. The change at that tensor then fails, and the difference is judged where it ends. A difference that only
fades, or that a saturated operator hides, does not end. A tensor whose type changed is not paired.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from typing import Any

import numpy as np

from bnfold.graph.analysis.operators import LAYERS, SUMS
from bnfold.graph.dtypes import is_float
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import distance, same_form
from bnfold.measuring.pairing.region_runner import RegionRunner
from bnfold.runtime.engine import Missing, Values, undefined
from bnfold.verification.context import Context
from bnfold.verification.error_bounds import Tolerance

# A difference is followed for the paired tensors of about one block, and further only on the way to another failure.
_MOST_TENSORS = 8
# No rewrite changes a tensor by less than this on purpose, and an operator that picks a winner often hides so little.
_DELIBERATE = 0.1
# A difference has ended if others of its size all show. Were half of them hidden, 8 would all show once in 256 times.
_DRAWS = 8
# One shows if it keeps a tenth of the least deliberate size, and is far above what the real one left.
_SHOWS, _SHOWS_TIMES = _DELIBERATE / 10, 1e3


def moved_names(context: Context, diff: Diff, feeds: Values, failed: Set[str]) -> set[str]:
    """The shared tensors that lie between a failed change and the tensor where the models agree again.

    This is only a proposal. The regions that it joins are then judged like any other.
    """
    changes = [diff.change_at(name) for step in diff.other.steps for name in step.outputs if name in diff.shared]
    near = _within_reach(changes, failed)
    follower = _Follower(context, diff, near, failed)
    follower.follow(feeds)
    differing, moved, ends = follower.differing, follower.unproven, follower.ends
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


class _Follower:
    """Follows each failure through the other model, on that model's own values, until they are the original's again."""

    def __init__(self, context: Context, diff: Diff, changes: list[Change], failed: Set[str]) -> None:
        self._context, self._diff, self._changes, self._failed = context, diff, changes, failed
        self._read_by_failures = {leaf for change in changes if change.tensor in failed for leaf in change.other.leaves}
        self._own_values: Values = {}
        self.differing: set[str] = set()
        # Those that differ in type, and the leaves of a failure that are all zeros, which agree under any factor.
        self.unproven: set[str] = set()
        # The tensors at which a difference ends, though they would show any other of its size.
        self.ends: set[str] = set()

    def follow(self, feeds: Values) -> None:
        due, values = self._by_last_step(), dict(feeds)
        watched = Counter(name for change in self._changes for name in (change.tensor, *change.other.leaves))
        for steps in self._context.runner(self._diff.original).stages(values, watched):
            for change in (change for step in steps for change in due[step.position]):
                names = (*change.other.leaves, change.tensor)
                if change.tensor in self._failed or not self.differing.isdisjoint(change.other.leaves):
                    self._visit(change, {name: values.get(name, undefined(name)) for name in names})
                watched.subtract(names)
                self._own_values = {name: value for name, value in self._own_values.items() if watched[name]}
            self._context.tell("following the difference")
            if steps[-1].position >= max(due, default=0):
                break

    def _by_last_step(self) -> dict[int, list[Change]]:
        """The changes, by the position of the original's step after which they and those before them have values."""
        due, positions = defaultdict(list), dict[str, int]()
        for change in self._changes:
            producers = map(self._diff.original.producers.get, (change.tensor, *change.other.leaves))
            earlier = [positions.get(name, 0) for name in change.other.leaves]
            positions[change.tensor] = max([0, *earlier, *(step.position for step in producers if step)])
            due[positions[change.tensor]].append(change)
        return due

    def _visit(self, change: Change, expected: Values) -> None:
        name, leaves, runner = change.tensor, change.other.leaves, RegionRunner(self._diff, 1, [change])
        own = {leaf: self._own_values.get(leaf, expected[leaf]) for leaf in leaves}
        own[name] = self._context.run(runner, own, synthetic=False)[name]
        if self.differing.isdisjoint(leaves) or not self._agrees_again(change, expected[name], own[name]):
            self.differing.add(name)
            self._own_values[name] = own[name]
        elif name not in self._failed and _shows_others(self._context, runner, name, expected, own):
            self.ends.add(name)
        if len({value.dtype for value in (own[name], expected[name]) if isinstance(value, np.ndarray)}) > 1:
            self.unproven.add(name)
        if name in self._failed:
            self.unproven.update(leaf for leaf in self._diff.shared.intersection(leaves) if _is_zero(expected[leaf]))

    def _agrees_again(self, change: Change, expected: Any, own: Any) -> bool:
        if not isinstance(expected, Missing):
            return _roughly_equal(self._diff, change.tensor, expected, own)
        # Without values, assume that a failure undoes earlier ones, unless it is itself a folded layer.
        is_folded_layer = change.other.steps[-1].proto.op_type in LAYERS and change.tensor in self._read_by_failures
        return change.tensor in self._failed and not is_folded_layer


def _is_zero(value: Any) -> bool:
    return is_float(value) and not value.any()


def _shows_others(context: Context, runner: RegionRunner, name: str, expected: Values, own: Values) -> bool:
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
            leaf: rng.permutation(gap) * rng.choice(np.array([-1, 1], gap.dtype), gap.size)
            for leaf, gap in gaps.items()
        }
        shuffled = {leaf: expected[leaf] + gap.reshape(expected[leaf].shape) for leaf, gap in moved.items()}
        result = context.run(runner, own | shuffled, synthetic=True)[name]
        if isinstance(result, Missing) or distance(expected[name], result).error < least:
            return False
    return True


def _roughly_equal(diff: Diff, name: str, expected: Any, actual: Any) -> bool:
    """Checks every channel, since a tool may have rescaled only the small ones."""
    found = distance(expected, actual, range(np.ndim(expected) if isinstance(expected, np.ndarray) else 0))
    tolerance = Tolerance.at(diff, name, None, deep=True).limit
    if found.sums is None or not found.sums.magnitudes.any():
        return found.error <= tolerance
    channels, differences, magnitudes = found.sums
    # A channel of few values may lie near zero by chance.
    chance = magnitudes.sum() / channels.sizes.sum() / channels.sizes**2
    return bool((differences <= tolerance**2 * (magnitudes + chance)).all())
