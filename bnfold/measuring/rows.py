"""Matches up the rows that a TopK or NonMaxSuppression selects in two models, since near ties can swap places."""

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
    """The axis of an output that holds the selected rows."""

    axis: int
    # Whether the number of rows depends on the data.
    varies: bool


def selectors_before(flow: Dataflow) -> dict[str, list[Step]]:
    """Map each tensor to the selecting nodes, such as TopK, that it depends on, with the latest node first."""
    found: dict[str, list[Step]] = {}
    for step in flow.steps:
        selectors = {selector for name in step.reads for selector in found.get(name, ())}
        if step.op in SELECTORS:
            selectors.add(step)
        if selectors and step.op not in READS_SHAPE_ONLY:
            found |= dict.fromkeys(step.outputs, sorted(selectors, key=lambda selector: -selector.position))
    return found


def row_axis(output: Array, selectors: list[Step], values: Mapping[str, object]) -> RowAxis | None:
    """Find the output's axis that is as long as a selecting node's result. `values` holds those nodes' results."""
    varies = any(step.op != "TopK" for step in selectors)
    for step in selectors:
        chosen = values.get(step.outputs[0])
        if not isinstance(chosen, np.ndarray):
            continue
        chosen_axis = {"NonMaxSuppression": 0, "NonZero": 1}.get(
            step.op, attribute(step.proto, "axis", -1) % chosen.ndim
        )
        axes = [axis for axis, size in enumerate(output.shape) if size == chosen.shape[chosen_axis]]
        if step.op == "TopK" and chosen_axis in axes:
            return RowAxis(chosen_axis, varies)
        if axes:
            # If several axes fit, take the last but avoid the final axis, which usually holds each row's values. An
            # earlier one may be a batch of size 1.
            return RowAxis(max(axes, key=lambda axis: (axis < output.ndim - 1, axis)), varies)
    return None


def matched(pairs: Mapping[str, Pair], axes: Mapping[str, RowAxis]) -> dict[str, Pair]:
    """Reorder both models' outputs so that matching rows have the same index. An unmatched row is paired with zeros."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, (axis, _) in axes.items():
        first, second = (values.shape for values in pairs[name])
        if len(first) == len(second) and (first[:axis], first[axis + 1 :]) == (second[:axis], second[axis + 1 :]):
            groups[int(np.prod(first[:axis])), first[axis], second[axis]].append(name)
    result = dict(pairs)
    for names in groups.values():
        expected_tables = [_as_tables(pairs[name][0], axes[name].axis) for name in names]
        actual_tables = [_as_tables(pairs[name][1], axes[name].axis) for name in names]
        expected = np.concatenate(expected_tables, 2, dtype=np.float64)
        actual = np.concatenate(actual_tables, 2, dtype=np.float64)
        orders = [_orders(*sample) for sample in zip(expected, actual, strict=True)]
        if not orders:
            continue
        expected_orders = [order for order, _ in orders]
        actual_orders = [order for _, order in orders]
        for name, old, new in zip(names, expected_tables, actual_tables, strict=True):
            shape, axis = pairs[name][0].shape, axes[name].axis
            shape = (*shape[:axis], len(expected_orders[0]), *shape[axis + 1 :])
            result[name] = (
                _reordered(old, expected_orders).reshape(shape),
                _reordered(new, actual_orders).reshape(shape),
            )
    return result


def _as_tables(values: Array, axis: int) -> Array:
    """Reshape to [sample, row, column], where `axis` holds the rows."""
    shape = values.shape
    return values.reshape(int(np.prod(shape[:axis])), shape[axis], int(np.prod(shape[axis + 1 :])))


def _reordered(tables: Array, orders: list[Array]) -> Array:
    """Put each sample's rows in the given order. The index -1 gives a row of zeros."""
    padded = np.pad(tables, ((0, 0), (0, 1), (0, 0)))
    return np.stack([table[order] for table, order in zip(padded, orders, strict=True)])


def _orders(expected: Array, actual: Array) -> Pair:
    """Match one sample's rows, and return each model's row indices in matched order, with -1 for a missing row."""
    if len(expected) > len(actual):
        return _orders(actual, expected)[::-1]
    first, second = (np.nan_to_num(rows, posinf=0, neginf=0) for rows in (expected, actual))
    # Normalize the columns, so that box coordinates don't outweigh scores.
    sizes = np.sqrt(np.square(second).sum(0) + np.square(first).sum(0))
    first, second = (rows / np.where(sizes > 0, sizes, 1) for rows in (first, second))
    partners = _nearest_free_rows(first, second)
    in_place = np.arange(len(first))
    if np.square(second[in_place] - first).sum() <= np.square(second[partners] - first).sum():
        partners = in_place
    alone = np.setdiff1d(np.arange(len(second)), partners)
    return np.concatenate([in_place, np.full(len(alone), -1)]), np.concatenate([partners, alone])


def _nearest_free_rows(rows: Array, candidates: Array) -> Array:
    """Greedily assign each row the nearest candidate that is still free.

    The rows with the closest candidates go first, so that a row with no true match can't take another row's.
    """
    partners = np.zeros(len(rows), np.intp)
    squares = np.square(candidates).sum(1)
    if not len(rows):
        return partners
    blocks = np.array_split(rows, min(len(rows), 1 + len(rows) * len(candidates) // _BLOCK))
    nearest = [(squares - 2 * block @ candidates.T).min(1) + np.square(block).sum(1) for block in blocks]
    for row in np.argsort(np.concatenate(nearest), kind="stable"):
        partners[row] = np.argmin(squares - 2 * candidates @ rows[row])
        squares[partners[row]] = np.inf
    return partners
