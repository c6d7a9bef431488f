"""Matches the rows of outputs that a TopK or a NonMaxSuppression chose, since near ties swap places."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import READS_SHAPE_ONLY, SELECTORS
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import attribute

# How many distances between rows to hold at once.
_BLOCK = 1 << 20

Pair = tuple[Array, Array]


class RowAxis(NamedTuple):
    axis: int
    # Whether the number of rows depends on the data.
    varies: bool


def selectors_before(flow: Dataflow) -> dict[str, list[Step]]:
    """For each tensor that depends on one, the selectors that lead to it, the nearest first."""
    found: dict[str, list[Step]] = {}
    for step in flow.steps:
        selectors = {selector for name in step.reads for selector in found.get(name, ())}
        if step.op in SELECTORS:
            selectors.add(step)
        if selectors and step.op not in READS_SHAPE_ONLY:
            found |= dict.fromkeys(step.outputs, sorted(selectors, key=lambda selector: -selector.position))
    return found


def row_axis(output: Array, selectors: list[Step], values: Mapping[str, object]) -> RowAxis | None:
    """The axis that is as long as a selector's result. `values` has those results."""
    varies = any(step.op != "TopK" for step in selectors)
    for step in selectors:
        chosen = values.get(step.outputs[0])
        if not isinstance(chosen, np.ndarray):
            continue
        own = {"NonMaxSuppression": 0, "NonZero": 1}.get(step.op, attribute(step.proto, "axis", -1) % chosen.ndim)
        axes = [axis for axis, size in enumerate(output.shape) if size == chosen.shape[own]]
        if step.op == "TopK" and own in axes:
            return RowAxis(own, varies)
        if axes:
            # A batch of one may lie before a single row, and the last axis usually holds the row's values.
            return RowAxis(max(axes, key=lambda axis: (axis < output.ndim - 1, axis)), varies)
    return None


def matched(pairs: Mapping[str, Pair], axes: Mapping[str, RowAxis]) -> dict[str, Pair]:
    """The outputs, with each row beside its partner. A row without a partner is set beside zeros.

    Outputs with the same number of rows, such as boxes and their scores, are reordered together.
    """
    groups: dict[object, list[str]] = defaultdict(list)
    for name, (axis, _) in axes.items():
        first, second = (values.shape for values in pairs[name])
        if len(first) == len(second) and (first[:axis], first[axis + 1 :]) == (second[:axis], second[axis + 1 :]):
            groups[int(np.prod(first[:axis])), first[axis], second[axis]].append(name)
    result = dict(pairs)
    for names in groups.values():
        tables = [[_as_tables(pairs[name][side], axes[name].axis) for name in names] for side in (0, 1)]
        expected, actual = (np.concatenate(side, 2, dtype=np.float64) for side in tables)
        orders = [_orders(*both) for both in zip(expected, actual, strict=True)]
        for name, *both in zip(names, *tables, strict=True) if orders else ():
            shape, axis = pairs[name][0].shape, axes[name].axis
            shape = (*shape[:axis], len(orders[0][0]), *shape[axis + 1 :])
            old, new = (_reordered(both[side], [order[side] for order in orders]).reshape(shape) for side in (0, 1))
            result[name] = old, new
    return result


def _as_tables(values: Array, axis: int) -> Array:
    """With three axes: sample, row and column."""
    shape = values.shape
    return values.reshape(int(np.prod(shape[:axis])), shape[axis], int(np.prod(shape[axis + 1 :])))


def _reordered(tables: Array, orders: list[Array]) -> Array:
    """The index -1 gives a row of zeros."""
    padded = np.pad(tables, ((0, 0), (0, 1), (0, 0)))
    return np.stack([table[order] for table, order in zip(padded, orders, strict=True)])


def _orders(expected: Array, actual: Array) -> Pair:
    """For each side, the row to put at each position."""
    if len(expected) > len(actual):
        return _orders(actual, expected)[::-1]
    first, second = (np.nan_to_num(rows, posinf=0, neginf=0) for rows in (expected, actual))
    # Each column counts alike, so that boxes don't outweigh scores.
    sizes = np.sqrt(np.square(second).sum(0) + np.square(first).sum(0))
    first, second = (rows / np.where(sizes > 0, sizes, 1) for rows in (first, second))
    partners, in_place = _nearest_free_rows(first, second), np.arange(len(first))
    if np.square(second[in_place] - first).sum() <= np.square(second[partners] - first).sum():
        partners = in_place
    alone = np.setdiff1d(np.arange(len(second)), partners)
    return np.concatenate([in_place, np.full(len(alone), -1)]), np.concatenate([partners, alone])


def _nearest_free_rows(rows: Array, candidates: Array) -> Array:
    """The rows with the closest candidates choose first, so a row that lost its partner can't take another's."""
    partners, squares = np.zeros(len(rows), np.intp), np.square(candidates).sum(1)
    if not len(rows):
        return partners
    blocks = np.array_split(rows, min(len(rows), 1 + len(rows) * len(candidates) // _BLOCK))
    nearest = [(squares - 2 * block @ candidates.T).min(1) + np.square(block).sum(1) for block in blocks]
    for row in np.argsort(np.concatenate(nearest), kind="stable"):
        partners[row] = np.argmin(squares - 2 * candidates @ rows[row])
        squares[partners[row]] = np.inf
    return partners
