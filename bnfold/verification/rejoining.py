"""Finds the paired tensors that differ between the models, but whose difference a later node undoes.

For example, a tool may fold a normalization into a Conv and keep the Conv's output name, rescale a tensor and undo that
later, or mask a Softmax's input with -1e4 in place of -inf. The check of that tensor then fails, although the models
are equivalent. So the tensor is *unpaired*: it is no longer compared, and the larger region is checked up to the tensor
where the models agree again. A difference does not count as undone if it merely shrinks from layer to layer, or if a
saturated operator hides it. A tensor whose type changed is unpaired too.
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

# A difference is followed through this many paired tensors, about one block of a network. It is followed further only
# on a path that leads to another failure.
_MOST_TENSORS = 8
# A smaller relative difference is never deliberate, and an operator such as ArgMax often hides one that small.
_DELIBERATE = 0.1
# A difference counts as undone only if this many shuffled copies of it all show in the result. If the node hid half of
# all such differences, the chance of that would be 1 in 256.
_DRAWS = 8
# A shuffled copy shows if it causes at least this error, and this many times the error that the real difference left.
_VISIBLE_ERROR = _DELIBERATE / 10
_VISIBLE_RATIO = 1e3


def moved_names(context: Context, diff: Diff, feeds: Values, failed: Set[str]) -> set[str]:
    """Find the tensors to unpair: those from a failed change up to where the models agree again.

    This is only a proposal. The larger regions that result are then checked like any other.
    """
    changes = [diff.change_at(name) for step in diff.other.steps for name in step.outputs if name in diff.shared]
    near = _downstream_of_failures(changes, failed)
    follower = _Follower(context, diff, near, failed)
    follower.follow(feeds)
    differing, moved = follower.differing, follower.to_unpair

    # If the difference carries on along any path, it has not ended, and the first failure is the one to report.
    read_further_on = (leaf for change in set(changes).difference(near) for leaf in change.other.leaves)
    carries_on = not differing.isdisjoint((*diff.other.outputs, *read_further_on))
    ends = set() if carries_on else follower.ends

    causes = _latest_failures(near, differing, failed)
    for change in reversed(near):
        # Two failures may also undo each other in a sum, as when a bias moved from one branch to the other.
        last = change.other.steps[-1]
        cancels = last.op in SUMS and len({causes[name] for name in last.reads if name in causes}) > 1
        undoes = (change.tensor in failed or cancels) and change.tensor not in differing
        if undoes or change.tensor in ends or change.tensor in moved:
            moved |= differing.intersection(change.other.leaves)
    # Outputs stay paired, and so do equalized tensors, whose factors are already fitted.
    return moved - {*diff.other.outputs, *diff.pairing.rescaled}


def _latest_failures(changes: list[Change], differing: Set[str], failed: Set[str]) -> dict[str, str | None]:
    """For each tensor that differs, the latest failed change on the way to it."""
    causes: dict[str, str | None] = {}
    for change in changes:
        if change.tensor in differing:
            earlier = (causes[leaf] for leaf in change.other.leaves if leaf in causes)
            causes[change.tensor] = change.tensor if change.tensor in failed else next(earlier, None)
    return causes


def _downstream_of_failures(changes: list[Change], failed: Set[str]) -> list[Change]:
    """The failed changes, those shortly after one, and those on a path from one failure to another."""
    distances: dict[str, int] = {}
    leads_to_a_failure = set(failed)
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
    """Follows each failure's difference through the second model, until its tensors match the original's again.

    Each region is fed the second model's own results, and not the original's as in the usual check.
    """

    def __init__(self, context: Context, diff: Diff, changes: list[Change], failed: Set[str]) -> None:
        self._context = context
        self._diff = diff
        self._changes = changes
        self._failed = failed
        self._read_by_failures = {leaf for change in changes if change.tensor in failed for leaf in change.other.leaves}
        self._other_values: Values = {}
        self.differing: set[str] = set()
        # The tensors whose type differs, and a failure's all-zero leaves, which would agree under any factor.
        self.to_unpair: set[str] = set()
        # The tensors at which a difference ends, although they would show any other difference of its size.
        self.ends: set[str] = set()

    def follow(self, feeds: Values) -> None:
        """Run both models on one input, and record which tensors differ and where each difference ends."""
        due = self._by_last_step()
        values = dict(feeds)
        watched = Counter(name for change in self._changes for name in (change.tensor, *change.other.leaves))
        for steps in self._context.runner(self._diff.original).stages(values, watched):
            for change in (change for step in steps for change in due[step.position]):
                names = (*change.other.leaves, change.tensor)
                if change.tensor in self._failed or not self.differing.isdisjoint(change.other.leaves):
                    self._visit(change, {name: values.get(name, undefined(name)) for name in names})
                watched.subtract(names)
                self._other_values = {name: value for name, value in self._other_values.items() if watched[name]}
            self._context.tell("following the difference")
            if steps[-1].position >= max(due, default=0):
                break

    def _by_last_step(self) -> dict[int, list[Change]]:
        """Group the changes by the position of the original's step after which they can be run.

        A change never comes before another change whose result it reads.
        """
        due = defaultdict(list)
        positions: dict[str, int] = {}
        for change in self._changes:
            producers = map(self._diff.original.producers.get, (change.tensor, *change.other.leaves))
            earlier = [positions.get(name, 0) for name in change.other.leaves]
            positions[change.tensor] = max([0, *earlier, *(step.position for step in producers if step)])
            due[positions[change.tensor]].append(change)
        return due

    def _visit(self, change: Change, expected: Values) -> None:
        """Compute one tensor from the second model's own values, and record whether it still differs."""
        name, leaves = change.tensor, change.other.leaves
        runner = RegionRunner(self._diff, 1, [change])
        actual = {leaf: self._other_values.get(leaf, expected[leaf]) for leaf in leaves}
        actual[name] = self._context.run(runner, actual, synthetic=False)[name]
        if self.differing.isdisjoint(leaves) or not self._agrees_again(change, expected[name], actual[name]):
            self.differing.add(name)
            self._other_values[name] = actual[name]
        elif name not in self._failed and _shows_shuffled_differences(self._context, runner, name, expected, actual):
            self.ends.add(name)
        if len({value.dtype for value in (actual[name], expected[name]) if isinstance(value, np.ndarray)}) > 1:
            self.to_unpair.add(name)
        if name in self._failed:
            self.to_unpair.update(leaf for leaf in self._diff.shared.intersection(leaves) if _is_zero(expected[leaf]))

    def _agrees_again(self, change: Change, expected: Any, actual: Any) -> bool:
        if not isinstance(expected, Missing):
            return _roughly_equal(self._diff, change.tensor, expected, actual)
        # The original has no value here. Assume that a failure undoes earlier ones, unless it is a folded layer.
        is_folded_layer = change.other.steps[-1].proto.op_type in LAYERS and change.tensor in self._read_by_failures
        return change.tensor in self._failed and not is_folded_layer


def _is_zero(value: Any) -> bool:
    return is_float(value) and not value.any()


def _shows_shuffled_differences(
    context: Context, runner: RegionRunner, name: str, expected: Values, actual: Values
) -> bool:
    """Whether a region really undoes the difference in its leaves, and doesn't just hide any difference of that size.

    To find out, it shuffles the elements of that difference, gives them random signs, and runs the region again. The
    result must then differ from the original's every time.
    """
    gaps = {}
    for leaf in runner.leaves:
        if is_float(actual[leaf]) and same_form(actual[leaf], expected[leaf]):
            gaps[leaf] = np.nan_to_num(
                np.where(actual[leaf] == expected[leaf], 0, actual[leaf] - expected[leaf])
            ).reshape(-1)
    if all(distance(expected[leaf], actual[leaf]).error < _DELIBERATE for leaf in gaps):
        return False
    least = max(_VISIBLE_ERROR, _VISIBLE_RATIO * distance(expected[name], actual[name]).error)
    rng = np.random.default_rng(0)
    for _ in range(_DRAWS):
        moved = {
            leaf: rng.permutation(gap) * rng.choice(np.array([-1, 1], gap.dtype), gap.size)
            for leaf, gap in gaps.items()
        }
        shuffled = {leaf: expected[leaf] + gap.reshape(expected[leaf].shape) for leaf, gap in moved.items()}
        result = context.run(runner, actual | shuffled, synthetic=True)[name]
        if isinstance(result, Missing) or distance(expected[name], result).error < least:
            return False
    return True


def _roughly_equal(diff: Diff, name: str, expected: Any, actual: Any) -> bool:
    """Whether two values agree within the default tolerance in every channel.

    Channels are compared one by one, since a tool may have rescaled only the small ones.
    """
    found = distance(expected, actual, range(np.ndim(expected) if isinstance(expected, np.ndarray) else 0))
    tolerance = Tolerance.at(diff, name, None, deep=True).limit
    if found.sums is None or not found.sums.magnitudes.any():
        return found.error <= tolerance
    channels, differences, magnitudes = found.sums
    # A channel of few values may lie near zero by chance, so it is also allowed a share of the tensor's mean square.
    chance = magnitudes.sum() / channels.sizes.sum() / channels.sizes**2
    return bool((differences <= tolerance**2 * (magnitudes + chance)).all())
