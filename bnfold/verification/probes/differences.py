"""Lists the differences between two regions that ordinary inputs may not reach, and says what reaches each of them.

A changed weight shows on almost any input. A changed threshold, table row, guard or padding shows only if one tensor
takes certain values, or has a certain size. `reach` tests the values, and `lengths` the sizes.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import isfinite
from numbers import Real

import numpy as np

from bnfold.graph.analysis.operators import MAPPINGS, REARRANGING, TREES
from bnfold.graph.dtypes import Array
from bnfold.verification.probes.breakpoints import CLAMPS, ROUNDINGS, THRESHOLDS, new_numbers
from bnfold.verification.probes.lookup_tables import changed_rows
from bnfold.verification.probes.settings import Site
from bnfold.verification.probes.trees import rows_to_reach
from bnfold.verification.probes.windows import axes_of, stride_of, window_of

# A longer limit on a length stands for no limit.
_LONGEST = 1 << 16
# These change a negative integer, however small.
_SIGNS = {"Abs", "Relu", "Sign"}
# Just beyond what each integer type and each float type's mantissa can hold, and near the ends of the wide types.
_LARGE_INTEGERS = [*(2**bits + 1 for bits in (7, 8, 15, 16, 24, 31, 32, 53, 62)), 2**31 - 1, 1 - 2**31, 1 - 2**63]
# A large integer in their last input would take too much memory or time.
_TAKES_SIZES = {"ConstantOfShape", "Expand", "Loop", "Pad", "Range", "Resize", "Tile"}
# No way is known to find the inputs on which a given setting of these matters.
_OPAQUE = {"NonMaxSuppression", "RegexFullMatch", "StringNormalizer", "TfIdfVectorizer", "TreeEnsemble"}


class Need(Enum):
    """What a tensor must do to reach a difference."""

    # Take a value in each interval between the numbers.
    SIDES = auto()
    # Take each of the values.
    VALUES = auto()
    # The same, for the indices of a table's rows.
    INDICES = auto()
    # The same, if it is an integer tensor.
    INTEGERS = auto()
    # Hold each of the rows.
    ROWS = auto()
    # Nothing is known to suffice, so the values can only give a counterexample.
    UNKNOWN = auto()
    # Grow to each of the lengths. A tensor that is computed from shapes holds the length as its value.
    LENGTHS = auto()
    # Have a length with each remainder of the stride.
    REMAINDERS = auto()


@dataclass(eq=False)
class Difference:
    site: Site
    tensor: str
    need: Need
    values: Array
    # If not, the values are tried, and the change may pass without them.
    is_required: bool = True
    # For a size: the axes that count. With none, the tensor's values are the size.
    axes: Sequence[int] = ()
    # For ROWS: the values of some columns in each row.
    rows: list[dict[int, float]] = field(default_factory=list)

    @property
    def is_of_size(self) -> bool:
        return self.need in (Need.LENGTHS, Need.REMAINDERS)


def table_differences(ours: Sequence[Site], theirs: Sequence[Site]) -> Iterator[Difference]:
    for (site, *_), rows, is_folded in changed_rows(ours, theirs):
        for indices in site.computed:
            if indices not in site.facts.shape_tensors:
                yield Difference(site, indices, Need.INDICES, rows, is_required=not is_folded)
            elif rows.size and not is_folded:
                # Positions count up to a length, and a Slice ends at one.
                yield Difference(site, indices, Need.LENGTHS, rows[[0, -1]] + (site.step.op == "Slice"))


def setting_differences(sites: Sequence[Sequence[Site]]) -> Iterator[Difference]:
    odd = [site for site in _unmatched(sites, lambda site: site.key) if site.computed]
    takes_sizes = any(map(_takes_a_size, (*sites[0], *sites[1])))
    for site in odd:
        op, theirs = site.step.op, [other for other in odd if other.side != site.side]
        if op in ("Slice", "Trilu") or site.facts.shape_tensors.issuperset(site.computed):
            yield from _of_limits(site, theirs)
            continue
        yield from _of_numbers(site, theirs)
        yield from _of_choices(site, [other for other in theirs if other.step.op == op])
        if op == "Where":
            yield from _of_a_condition(site, sites[site.side], theirs)
        if op not in REARRANGING and not takes_sizes:
            integers = np.array([-1] if op in _SIGNS else _LARGE_INTEGERS, object)
            yield from (Difference(site, name, Need.INTEGERS, integers, is_required=False) for name in site.computed)
    yield from _of_windows(sites)


def _unmatched(sites: Sequence[Sequence[Site]], key: Callable[[Site], Hashable]) -> list[Site]:
    """The nodes whose key is more frequent in their region than in the other."""
    counts = [Counter(map(key, side)) for side in sites]
    return [site for side in (0, 1) for site in sites[side] if counts[side][key(site)] > counts[1 - side][key(site)]]


def _takes_a_size(site: Site) -> bool:
    sizes = site.step.proto.input[:1] if site.step.op in ("ConstantOfShape", "Loop") else site.step.proto.input[1:]
    return site.step.op in _TAKES_SIZES and not site.facts.shape_tensors.issuperset(filter(None, sizes))


def _of_limits(site: Site, theirs: list[Site]) -> Iterator[Difference]:
    """A limit on an axis, or a threshold on a shape, shows on a tensor that is one longer."""
    limits = np.unique([int(abs(limit)) + 1 for limit in new_numbers(site, theirs) if 1 < abs(limit) < _LONGEST])
    if site.step.reads[0] in site.computed or site.step.op != "Slice":
        yield Difference(site, site.computed[0], Need.LENGTHS, limits, axes=axes_of(site))


def _of_numbers(site: Site, theirs: list[Site]) -> Iterator[Difference]:
    op, tensor = site.step.proto.op_type, site.computed[0]
    numbers, new = new_numbers(site, []), new_numbers(site, theirs)
    if op in ROUNDINGS:
        # Two ways to round may differ only on a tie.
        yield Difference(site, tensor, Need.VALUES, numbers, any(other.step.op in ROUNDINGS for other in theirs))
        return
    are_ordered = op not in MAPPINGS and all(isinstance(number, Real) and isfinite(number) for number in numbers)
    if are_ordered:
        yield Difference(site, tensor, Need.SIDES, new, is_required="activation" not in site.attributes)
    if op == "Equal" or not are_ordered:
        yield Difference(site, tensor, Need.VALUES, new)
    if op in THRESHOLDS - CLAMPS or not are_ordered:
        # `>` and `>=` differ on a number that both have.
        yield Difference(site, tensor, Need.VALUES, numbers, is_required=False)


def _of_choices(site: Site, twins: list[Site]) -> Iterator[Difference]:
    """The differences in what a node chooses from: a tree's leaves, a classifier's labels, or an opaque setting."""
    op, tensor, attributes = site.step.proto.op_type, site.computed[0], site.attributes
    if op in TREES:
        found = [rows_to_reach(attributes, twin.attributes) for twin in twins] or [rows_to_reach(attributes, {})]
        if rows := min(found, key=len):
            yield Difference(site, tensor, Need.ROWS, np.empty(0), is_required=bool(twins), rows=rows)
    for name in (name for name in attributes if name.startswith("classlabels") and op.endswith("Classifier")):
        labels, theirs = attributes[name], [twin.attributes.get(name, np.empty(0)) for twin in twins]
        changed = [labels[labels != other] for other in theirs if other.shape == labels.shape]
        yield Difference(site, site.step.outputs[0], Need.VALUES, min(changed, key=len, default=labels[:0]))
    if op in _OPAQUE and twins and _opaque_settings(site) not in map(_opaque_settings, twins):
        numbers = np.array([value for values in _opaque_settings(site) for value in values if value != "NaN"], object)
        yield Difference(site, site.computed[-1], Need.UNKNOWN, numbers)


def _opaque_settings(site: Site) -> list[list[object]]:
    """Scalar attributes are left out, since tools write out their defaults, and they apply to every input."""
    lists = [values for name, values in sorted(site.attributes.items()) if values.ndim or name == "pattern"]
    return [site.comparable(values) for values in (*lists, *site.constants.values())]


def _of_a_condition(where: Site, ours: Sequence[Site], theirs: list[Site]) -> Iterator[Difference]:
    """A Where shows a constant only if its condition takes that side, which the nodes before it decide."""
    condition = where.step.reads[0]
    if condition in where.facts.shape_tensors:
        return
    ours_and_theirs = [where], [other for other in theirs if other.step.op == "Where"]
    fills, known = (
        {value for site in side for values in site.constants.values() for value in site.comparable(values)}
        for side in ours_and_theirs
    )
    yield Difference(where, condition, Need.VALUES, np.array([False, True]), is_required=bool(known and fills - known))
    before = {condition}
    for site in reversed(ours):
        if site.computed and not before.isdisjoint(site.step.outputs):
            before.update(site.computed)
            yield Difference(site, site.computed[0], Need.SIDES, new_numbers(site, []), is_required=False)


def _of_windows(sites: Sequence[Sequence[Site]]) -> Iterator[Difference]:
    """With a stride, two ways to pad or to round a size may agree at some sizes."""
    windows = [[site for site in side if site.step.op == "Pad" or stride_of(site) > 1] for side in sites]
    if _unmatched(windows, window_of):
        for site in (site for side in windows for site in side if site.step.reads[0] in site.computed):
            if stride_of(site) > 1:
                yield Difference(
                    site, site.computed[0], Need.REMAINDERS, np.array([stride_of(site)]), axes=axes_of(site)
                )
