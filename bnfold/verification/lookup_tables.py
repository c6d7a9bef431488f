"""Tests the changed rows of a lookup table, since no ordinary input reads them all."""

from collections.abc import Iterator
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Region
from bnfold.analysis.operators import KEEPS_INDICES
from bnfold.model.dtypes import FLOAT16, FLOATS, Array
from bnfold.model.proto import attribute
from bnfold.model.tensors import BLOCK_VALUES, Tensor
from bnfold.pairing.change import Change
from bnfold.pairing.diff import Diff
from bnfold.runtime.engine import Values
from bnfold.verification.boundary_inputs import Boundary
from bnfold.verification.change_batch import Batch, TestInput
from bnfold.verification.context import STAGE_BYTES
from bnfold.verification.error_bounds import FLOAT16_STEP, MARGIN, ROUNDING
from bnfold.verification.verdicts import Verdict, has_failed, has_passed, unchecked
from bnfold.wording import counted

# A limit on memory: so many rows of 2,048 float32 values fill a stage.
_ROWS_AT_ONCE = STAGE_BYTES // (2048 * 4)
# A limit on time. A change that needs more runs is reported as not checked.
_MAX_LOOKUPS = 1024


class Lookup(NamedTuple):
    # The leaf that holds the indices; None if the region computes them.
    leaf: str | None
    table: Tensor
    axis: int
    # Whether the table is read as it is stored, and not dequantized first.
    is_plain: bool


def check_tables(diff: Diff, batch: Batch, leaves: Values, boundary: Boundary | None) -> Verdict | None:
    """For a batch of one change. None if the two regions agree on every row that differs."""
    (change,) = batch.changes
    if stray := _stray_rows(diff, change):
        return unchecked(
            diff, change, f"its table differs in {counted(stray, 'row')}, and no input is known to read those"
        )
    # Leaves that only one region reads may follow from the indices.
    if boundary and not boundary.steps:
        for leaf, rows in _rows_to_read(diff, change, leaves).items():
            if found := _read_rows(diff, batch, leaves, leaf, rows):
                return found
    return None


def _read_rows(diff: Diff, batch: Batch, leaves: Values, leaf: str, rows: Array) -> Verdict | None:
    (change,), shape = batch.changes, np.shape(leaves[leaf])

    def judged(indices: Array, shape: tuple[int, ...]) -> Verdict:
        span = f"row {indices[0]}" if len(indices) == 1 else f"rows from {indices[0]} to {indices[-1]}"
        test_input = TestInput(leaves | {leaf: np.resize(indices, shape)}, f"a table's {span}", synthetic=True)
        return batch.judge(test_input)[change]

    # A larger batch takes fewer runs. Recheck a failure at the real size before reporting it.
    size, lookups = prod(shape), 0
    copies = min(_ROWS_AT_ONCE, len(rows)) // size if shape and not change.is_deep else 0
    for many in np.array_split(rows, ceil(len(rows) / (copies * size or len(rows)))):
        if copies > 1 and has_passed(judged(many, (copies * shape[0], *shape[1:]))):
            continue
        for start in range(0, len(many), size):
            lookups += 1
            if lookups > _MAX_LOOKUPS:
                return unchecked(diff, change, f"{len(rows)} rows of its table differ, too many to read one by one")
            if has_failed(found := judged(many[start : start + size], shape)):
                return found
    return None


def _rows_to_read(diff: Diff, change: Change, real: dict[str, Any]) -> dict[str, Array]:
    """For each integer leaf that indexes a stored table: the rows that may differ in the other model."""
    theirs = list(_lookups(diff.other, change.other))
    wanted: dict[str, Array] = {}
    for ours in _lookups(diff.original, change.original):
        indices = ours.leaf and real[ours.leaf]
        if not ours.leaf or not isinstance(indices, np.ndarray) or indices.dtype.kind not in "iu" or not indices.size:
            continue
        twins = _twins(ours, theirs)
        # Positions may never reach the end of their table, and a tool may then cut it short.
        if twins or ours.leaf not in diff.facts[0].shape_tensors:
            rows = _rows_unlike_any(ours, twins)
            rows = rows[rows <= np.iinfo(indices.dtype).max]
            wanted[ours.leaf] = np.union1d(wanted.get(ours.leaf, rows), rows).astype(indices.dtype)
    return {leaf: rows for leaf, rows in wanted.items() if rows.size}


def _stray_rows(diff: Diff, change: Change) -> int:
    """How many rows differ in tables whose indices the region computes, so that they can't be read on purpose.

    If most of a table's rows differ, something was folded into it, and the rows that were read must suffice.
    """
    theirs = list(_lookups(diff.other, change.other))
    computed = (ours for ours in _lookups(diff.original, change.original) if not ours.leaf)
    counts = ((len(_rows_unlike_any(ours, _twins(ours, theirs))), ours.table.shape[ours.axis]) for ours in computed)
    return sum(unlike for unlike, rows in counts if 2 * unlike <= rows)


def _twins(ours: Lookup, theirs: list[Lookup]) -> list[Lookup]:
    return [lookup for lookup in theirs if (lookup.leaf, lookup.table.shape) == (ours.leaf, ours.table.shape)]


def _rows_unlike_any(ours: Lookup, twins: list[Lookup]) -> Array:
    unlike = [_unlike_rows(ours, twin) for twin in twins if ours.is_plain and twin.is_plain]
    return min(unlike, key=len, default=np.arange(ours.table.shape[ours.axis]))


def _lookups(flow: Dataflow, region: Region) -> Iterator[Lookup]:
    for step in region.steps:
        stored = flow.initializer_of(step.reads[0]) if step.op == "Gather" and len(step.reads) == 2 else None
        if stored is None or not stored.dims or 0 in stored.dims or not (table := flow.model.tensor(stored)):
            continue
        is_plain = step.reads[0] in flow.stored or table.elem_type in FLOATS
        axis = attribute(step.proto, "axis", 0) % len(table.shape)
        yield Lookup(_leaf_with_indices(flow, region, step.reads[1]), table, axis, is_plain)


def _leaf_with_indices(flow: Dataflow, region: Region, name: str) -> str | None:
    while name not in region.leaves:
        producer = flow.producers.get(name)
        if producer is None or producer.op not in KEEPS_INDICES:
            return None
        name = producer.reads[0]
    return name


def _unlike_rows(ours: Lookup, theirs: Lookup) -> Array:
    """The rows in which two tables differ by more than rounding."""
    first, second = (np.moveaxis(lookup.table.wide(), ours.axis, 0) for lookup in (ours, theirs))
    rounding = max(ROUNDING.get(lookup.table.elem_type, 0) for lookup in (ours, theirs))
    step = MARGIN * FLOAT16_STEP * (FLOAT16 in (ours.table.elem_type, theirs.table.elem_type))
    rows, is_unlike = max(1, BLOCK_VALUES // first[0].size), np.empty(len(first), bool)
    for start in range(0, len(first), rows):
        block = slice(start, start + rows)
        is_near = np.isclose(first[block], second[block], MARGIN * rounding, step, equal_nan=True)
        is_unlike[block] = ~is_near.reshape(len(is_near), -1).all(1)
    return np.flatnonzero(is_unlike)
