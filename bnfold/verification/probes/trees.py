"""Finds the inputs that reach the nodes in which two tree ensembles differ."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from math import inf, nan
from typing import Any

import numpy as np

from bnfold.graph.dtypes import Array

# The inputs that reach a tree node: for each feature that the path to it tests, the lowest and the highest value.
_Box = dict[int, tuple[float, float]]
_Attributes = Mapping[str, Array]


def rows_to_reach(ours: _Attributes, theirs: _Attributes) -> list[dict[int, float]]:
    """Make two input rows for each tree node that is in the ensemble `ours` but not in `theirs`.

    The path to a node limits each feature that it tests to an interval. One row has the low ends of those intervals,
    and the other the high ends. Other features get no value.
    """
    known = {key for key, _ in _nodes(theirs)}
    boxes = (box for key, box in _nodes(ours) if key not in known)
    return [{feature: _corner(ends, end) for feature, ends in box.items()} for box in boxes for end in (0, 1)]


def _nodes(tree: _Attributes) -> Iterator[tuple[Hashable, _Box]]:
    """Yield each node of a tree ensemble, as a key that identifies it and the feature intervals that lead to it.

    A tree leaf's key is its path and its weights. A branch's key is its path, its feature, and the side that a NaN
    takes, so its own feature is set to NaN to test that.
    """

    def column(*names: str) -> list[Any]:
        return next((tree[name].tolist() for name in names if name in tree), [])

    kind = "class" if "class_ids" in tree else "target"
    weights = defaultdict(list)
    targets = zip(column(f"{kind}_ids"), column(f"{kind}_weights", f"{kind}_weights_as_tensor"), strict=False)
    for tree_id, node_id, target in zip(column(f"{kind}_treeids"), column(f"{kind}_nodeids"), targets, strict=False):
        weights[tree_id, node_id].append(target)
    ids = list(zip(column("nodes_treeids"), column("nodes_nodeids"), strict=False))
    positions = {pair: at for at, pair in enumerate(ids)}
    modes, features, nans = map(column, ("nodes_modes", "nodes_featureids", "nodes_missing_value_tracks_true"))
    thresholds = column("nodes_values", "nodes_values_as_tensor")
    children = column("nodes_falsenodeids"), column("nodes_truenodeids")
    roots = {tree_id: at for at, (tree_id, _) in reversed(list(enumerate(ids)))}
    pending: list[tuple[int, int, _Box]] = [(at, hash(tree_id), {}) for tree_id, at in roots.items()]
    while pending:
        at, path, box = pending.pop()
        if modes[at] == "LEAF":
            yield (path, *sorted(weights[ids[at]])), box
            continue
        feature = int(features[at])
        nan_is_true = bool(nans and nans[at])
        yield (path, feature, nan_is_true), box | {feature: (nan, nan)}
        for is_true in (False, True):
            child = positions[ids[at][0], children[is_true][at]]
            ends = _narrowed(box.get(feature, (-inf, inf)), modes[at], thresholds[at], is_true)
            if ends[0] <= ends[1]:
                test = path, feature, modes[at], repr(thresholds[at]), is_true
                pending.append((child, hash(test), box | {feature: ends}))


def _narrowed(ends: tuple[float, float], mode: str, threshold: float, is_true: bool) -> tuple[float, float]:
    """The part of an interval for which a node's test has the given result."""
    low, high = ends
    relation = mode.removeprefix("BRANCH_")
    if not is_true:
        relation = {"LEQ": "GT", "LT": "GTE", "GTE": "LT", "GT": "LEQ", "EQ": "NEQ", "NEQ": "EQ"}[relation]
    below, above = (float(np.nextafter(np.float32(threshold), np.float32(end))) for end in (-inf, inf))
    if relation == "NEQ":
        return above if low == threshold else low, below if high == threshold else high
    lowest = {"GT": above, "GTE": threshold, "EQ": threshold}.get(relation, -inf)
    highest = {"LT": below, "LEQ": threshold, "EQ": threshold}.get(relation, inf)
    return max(low, lowest), min(high, highest)


def _corner(ends: tuple[float, float], end: int) -> float:
    """A finite value at the low (`end` is 0) or high (1) end of an interval.

    An infinite end is replaced by the other end or, if both are infinite, by a large number.
    """
    return next((value for value in (ends[end], ends[1 - end]) if abs(value) != inf), 1e30)
