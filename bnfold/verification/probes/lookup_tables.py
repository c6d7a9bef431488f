"""Finds the rows in which the stored tables of two regions differ."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.graph.dtypes import FLOAT16, FLOATS, Array, is_float
from bnfold.graph.proto import TensorProto
from bnfold.graph.tensors import BLOCK_VALUES
from bnfold.verification.error_bounds import FLOAT16_STEP, MARGIN, ROUNDING
from bnfold.verification.probes.settings import Site

# Operators that look values up in their first input.
_LOOKUPS = {"Gather", "GatherElements", "GatherND", "Slice", "ai.onnx.ml::ArrayFeatureExtractor"}


class Lookup(NamedTuple):
    """A node that reads rows from a stored table, such as an embedding. The rows lie along `axis`."""

    site: Site
    table: TensorProto
    axis: int

    @property
    def rows(self) -> int:
        return int(self.table.dims[self.axis])

    @property
    def row_shape(self) -> list[int]:
        return [size for axis, size in enumerate(self.table.dims) if axis != self.axis]


class ChangedRows(NamedTuple):
    """The rows of one lookup's table that differ in the other model."""

    lookup: Lookup
    # The indices of the rows that the other model's table lacks, or has other values in.
    rows: Array
    # Whether most rows differ. Something was then folded into the whole table, and any row would show a fault.
    is_folded: bool


def changed_rows(ours: Sequence[Site], theirs: Sequence[Site]) -> Iterator[ChangedRows]:
    """Compare each of our tables with the most similar of theirs, and yield the rows that differ."""
    others = [lookup for site in theirs for lookup in _lookups(site)]
    for lookup in (lookup for site in ours for lookup in _lookups(site)):
        found = [_compared(lookup, other) for other in others if other.row_shape == lookup.row_shape]
        found.append(ChangedRows(lookup, np.arange(lookup.rows), is_folded=True))
        yield min(found, key=lambda changed: (changed.is_folded, len(changed.rows)))


def _lookups(site: Site) -> Iterator[Lookup]:
    """Yield a Lookup for each axis along which a node indexes a stored table with computed indices."""
    table = site.flow.initializer_of(site.step.reads[0]) if site.step.op in _LOOKUPS and site.computed else None
    if table is None or not table.dims or 0 in table.dims:
        return
    axes = site.attributes.get("axis", np.array(-1 if site.step.proto.op_type == "ArrayFeatureExtractor" else 0))
    for axis in site.constants.get(3, axes).ravel().tolist():
        yield Lookup(site, table, axis % len(table.dims))


def _values(lookup: Lookup) -> Array | None:
    """The table's values, with the rows on the first axis. None if the table is dequantized before it is read."""
    flow, table = lookup.site.flow, lookup.table
    if table.data_type == TensorProto.STRING:
        return np.moveaxis(np.array(table.string_data, object).reshape(table.dims), lookup.axis, 0)
    is_plain = lookup.site.step.reads[0] in flow.stored or table.data_type in FLOATS
    tensor = flow.model.tensor(table) if is_plain else None
    return np.moveaxis(tensor.wide(), lookup.axis, 0) if tensor else None


def _compared(ours: Lookup, theirs: Lookup) -> ChangedRows:
    """Find the rows in which two tables differ by more than rounding."""
    first, second = _values(ours), _values(theirs)
    if first is None or second is None:
        return ChangedRows(ours, np.arange(ours.rows), is_folded=True)
    types = ours.table.data_type, theirs.table.data_type
    rounding = max(ROUNDING.get(elem_type, 0) for elem_type in types)
    step = FLOAT16_STEP if FLOAT16 in types else 0
    common = min(ours.rows, theirs.rows)
    rows_per_block = max(1, BLOCK_VALUES // first[:1].size)
    is_unlike = np.ones(ours.rows, bool)
    for start in range(0, common, rows_per_block):
        block = slice(start, min(start + rows_per_block, common))
        if is_float(first) and is_float(second):
            is_near = np.isclose(first[block], second[block], MARGIN * rounding, MARGIN * step, equal_nan=True)
        else:
            is_near = first[block] == second[block]
        is_unlike[block] = ~is_near.reshape(len(is_near), -1).all(1)
    return ChangedRows(ours, np.flatnonzero(is_unlike), is_folded=bool(is_unlike[:common].mean() > 0.5))
