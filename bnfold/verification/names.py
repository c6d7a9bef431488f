"""Finds the names that the two models give to different tensors.

A tool may leave a folded Conv its old output name, or rescale a tensor and undo that later. The change at that name
then fails, and so does the change that undoes it. Only such a pair is accepted: a single failure is a mismatch. A name
whose type changed is never paired.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from typing import Any

import numpy as np

from bnfold.analysis.operators import (
    LAYERS,
    SUMS,
)
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import distance
from bnfold.pairing.regions import RegionRunner
from bnfold.runtime.engine import Missing, Values
from bnfold.runtime.stages import run_in_stages
from bnfold.verification.context import Context
from bnfold.verification.tolerance import Tolerance


def moved_names(context: Context, diff: Diff, feeds: Values, failed: Set[str]) -> set[str]:
    """The shared tensors that lie between a failed change and a failed change that undoes it.

    This is only a proposal. The regions that it joins are then judged like any other.
    """
    changes = [diff.change_at(name) for step in diff.other.steps for name in step.outputs if name in diff.shared]
    differing, moved = _follow(context, diff, feeds, changes, failed)
    # For each tensor that differs, the latest failure on the way to it.
    causes: dict[str, str | None] = {}
    for change in (change for change in changes if change.tensor in differing):
        earlier = (causes[leaf] for leaf in change.other.leaves if leaf in causes)
        causes[change.tensor] = change.tensor if change.tensor in failed else next(earlier, None)
    for change in reversed(changes):
        # Two failures may also undo each other in a sum, as when a bias moved from one branch to the other.
        last = change.other.steps[-1]
        cancels = last.op in SUMS and len({causes[name] for name in last.reads if name in causes}) > 1
        undoes = (change.tensor in failed or cancels) and change.tensor not in differing
        if undoes or change.tensor in moved:
            moved |= differing.intersection(change.other.leaves)
    # Skip equalized tensors: their scales are already fitted.
    return moved - {*diff.other.outputs, *diff.pairing.rescaled}


def _follow(
    context: Context, diff: Diff, feeds: Values, changes: list[Change], failed: Set[str]
) -> tuple[set[str], set[str]]:
    """Follow each failure through the other model, on that model's own values, until they are the original's again.

    Returns the tensors that differ, and those of them that differ in type.
    """
    due, turns = defaultdict(list), dict[str, int]()
    for change in changes:
        made = (diff.original.producers.get(name) for name in (change.tensor, *change.other.leaves))
        positions = [step.position for step in made if step]
        turns[change.tensor] = max(*positions, *(turns.get(name, 0) for name in change.other.leaves), 0)
        due[turns[change.tensor]].append(change)
    watched = Counter(name for change in changes for name in (change.tensor, *change.other.leaves))
    read_by_failures = {leaf for change in changes if change.tensor in failed for leaf in change.other.leaves}
    values, own_values, differing, retyped = dict(feeds), Values(), set[str](), set[str]()
    for steps in run_in_stages(context.engine, diff.original, values, watched, context.precision):
        for change in (change for step in steps for change in due[step.position]):
            name, leaves = change.tensor, change.other.leaves
            follows_a_failure = not differing.isdisjoint(leaves)
            if follows_a_failure or name in failed:
                undefined = Missing("nothing defines it", is_models_fault=True)
                given = {leaf: own_values.get(leaf, values.get(leaf, undefined)) for leaf in leaves}
                own = context.run(RegionRunner(diff, 1, [change]), given, synthetic=False)[name]
                if isinstance(values[name], Missing):
                    # Without values, assume that a failure undoes earlier ones, unless it is itself a folded layer.
                    is_layer = change.other.steps[-1].proto.op_type in LAYERS
                    is_back = name in failed and not (is_layer and name in read_by_failures)
                else:
                    is_back = _roughly_equal(diff, name, values[name], own)
                if not (follows_a_failure and is_back):
                    differing.add(name)
                    own_values[name] = own
                if isinstance(own, np.ndarray) and own.dtype != getattr(values[name], "dtype", own.dtype):
                    retyped.add(name)
            watched.subtract((name, *leaves))
            own_values = {each: value for each, value in own_values.items() if watched[each]}
        context.tell("looking for reused names")
    return differing, retyped


def _roughly_equal(diff: Diff, name: str, expected: Any, actual: Any) -> bool:
    """Checks every channel, since a tool may have rescaled only the small ones."""
    found = distance(expected, actual, range(np.ndim(expected) if isinstance(expected, np.ndarray) else 0))
    tolerance = Tolerance.at(diff, name, None, deep=True).limit
    if found.channels is None or found.differences is None or found.magnitudes is None or not found.magnitudes.any():
        return found.error <= tolerance
    # A channel of few values may lie near zero by chance.
    chance = found.magnitudes.sum() / found.channels.sizes.sum() / found.channels.sizes**2
    return bool((found.differences <= tolerance**2 * (found.magnitudes + chance)).all())
