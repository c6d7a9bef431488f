"""Lists the differences between two regions that ordinary inputs may not reach, and what it takes to reach each.

A changed weight shows on almost any input. A changed threshold, table row, NaN check or padding shows only if some
tensor takes certain values, or has a certain size. `reach.py` tests those values, and `lengths.py` those sizes.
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
from bnfold.verification.probes.breakpoints import CLAMPS, ROUNDINGS, THRESHOLDS, unshared_breakpoints
from bnfold.verification.probes.lookup_tables import changed_rows
from bnfold.verification.probes.settings import Site
from bnfold.verification.probes.trees import rows_to_reach
from bnfold.verification.probes.windows import axes_of, stride_of, window_of

# A limit on a length that is above this, such as a Slice's end of INT_MAX, means that there is no limit.
_LONGEST = 1 << 16
# Any negative integer is enough to test these operators.
_SIGN_DEPENDENT = {"Abs", "Relu", "Sign"}
# Integers just beyond what each integer type and each float type's mantissa can hold, and near the ends of the wide
# types.
_LARGE_INTEGERS = [*(2**bits + 1 for bits in (7, 8, 15, 16, 24, 31, 32, 53, 62)), 2**31 - 1, 1 - 2**31, 1 - 2**63]
# These take sizes or counts as inputs, so a large integer there would take too much memory or time.
_TAKES_SIZES = {"ConstantOfShape", "Expand", "Loop", "Pad", "Range", "Resize", "Tile"}
# For these operators, we can't work out the inputs on which a given setting matters.
_OPAQUE = {"NonMaxSuppression", "RegexFullMatch", "StringNormalizer", "TfIdfVectorizer", "TreeEnsemble"}


class Need(Enum):
    """What a tensor must hold, or what size it must have, for a difference to be reached."""

    # A value in each interval between the difference's values.
    SIDES = auto()
    # Each of the difference's values.
    VALUES = auto()
    # Each of the values, which are the indices of a table's rows.
    INDICES = auto()
    # Each of the values, but only if the tensor has an integer type.
    INTEGERS = auto()
    # Each of the difference's rows of features.
    ROWS = auto()
    # No input is known to be enough. The values may give a counterexample, but never a pass.
    UNKNOWN = auto()
    # A length of at least each of the values. For a tensor that is computed from shapes, its value is the length.
    LENGTHS = auto()
    # A length with each remainder modulo the stride.
    REMAINDERS = auto()


@dataclass(eq=False)
class Difference:
    """One way in which a node (`site`) differs from the other region, and what `tensor` needs in order to reach it."""

    site: Site
    tensor: str
    need: Need
    values: Array
    # Whether the change can pass only if this is reached. Otherwise the values are just tried.
    is_required: bool = True
    # For LENGTHS and REMAINDERS, the axes whose size matters. With none, the tensor's values are the size.
    axes: Sequence[int] = ()
    # For ROWS, each row that is needed, as a value for some of its columns.
    rows: list[dict[int, float]] = field(default_factory=list)

    @property
    def is_of_size(self) -> bool:
        return self.need in (Need.LENGTHS, Need.REMAINDERS)


def table_differences(ours: Sequence[Site], theirs: Sequence[Site]) -> Iterator[Difference]:
    """Yield a difference for each lookup whose table has rows that the other region's table lacks or has changed."""
    for (site, *_), rows, is_folded in changed_rows(ours, theirs):
        for indices in site.computed:
            if indices not in site.facts.shape_tensors:
                yield Difference(site, indices, Need.INDICES, rows, is_required=not is_folded)
            elif rows.size and not is_folded:
                # Indices that are computed from shapes are positions, so only a long enough input reaches a row. A
                # Slice's end is exclusive, so it needs one more.
                yield Difference(site, indices, Need.LENGTHS, rows[[0, -1]] + (site.step.op == "Slice"))


def setting_differences(sites: Sequence[Sequence[Site]]) -> Iterator[Difference]:
    """Yield the differences in operators, attributes and small constants. `sites` holds the nodes of each region."""
    unmatched = [site for site in _unmatched(sites, lambda site: site.key) if site.computed]
    takes_sizes = any(map(_takes_a_size, (*sites[0], *sites[1])))
    for site in unmatched:
        op = site.step.op
        theirs = [other for other in unmatched if other.side != site.side]
        if op in ("Slice", "Trilu") or site.facts.shape_tensors.issuperset(site.computed):
            yield from _length_differences(site, theirs)
            continue
        yield from _breakpoint_differences(site, theirs)
        yield from _choice_differences(site, [other for other in theirs if other.step.op == op])
        if op == "Where":
            yield from _condition_differences(site, sites[site.side], theirs)
        if op not in REARRANGING and not takes_sizes:
            integers = np.array([-1] if op in _SIGN_DEPENDENT else _LARGE_INTEGERS, object)
            yield from (Difference(site, name, Need.INTEGERS, integers, is_required=False) for name in site.computed)
    yield from _window_differences(sites)


def _unmatched(sites: Sequence[Sequence[Site]], key: Callable[[Site], Hashable]) -> list[Site]:
    """The nodes that lack a match in the other region, because fewer nodes there have the same `key(site)`."""
    counts = [Counter(map(key, side)) for side in sites]
    return [site for side in (0, 1) for site in sites[side] if counts[side][key(site)] > counts[1 - side][key(site)]]


def _takes_a_size(site: Site) -> bool:
    """Whether a node reads a size or count that depends on input values, and not only on shapes."""
    sizes = site.step.proto.input[:1] if site.step.op in ("ConstantOfShape", "Loop") else site.step.proto.input[1:]
    return site.step.op in _TAKES_SIZES and not site.facts.shape_tensors.issuperset(filter(None, sizes))


def _length_differences(site: Site, theirs: list[Site]) -> Iterator[Difference]:
    """Yield a difference for the size limits that only this node has, such as a Slice's end.

    A constant that is compared with a shape is such a limit too. Testing a limit takes a size one above it.
    """
    limits = np.unique(
        [int(abs(limit)) + 1 for limit in unshared_breakpoints(site, theirs) if 1 < abs(limit) < _LONGEST]
    )
    if site.step.reads[0] in site.computed or site.step.op != "Slice":
        yield Difference(site, site.computed[0], Need.LENGTHS, limits, axes=axes_of(site))


def _breakpoint_differences(site: Site, theirs: list[Site]) -> Iterator[Difference]:
    """Yield the values that test a node's breakpoints, above all those that the other region lacks."""
    op = site.step.proto.op_type
    tensor = site.computed[0]
    breakpoints = unshared_breakpoints(site, [])
    unshared = unshared_breakpoints(site, theirs)
    if op in ROUNDINGS:
        # Two rounding operators may differ only on a tie, such as 0.5.
        yield Difference(site, tensor, Need.VALUES, breakpoints, any(other.step.op in ROUNDINGS for other in theirs))
        return
    are_ordered = op not in MAPPINGS and all(isinstance(number, Real) and isfinite(number) for number in breakpoints)
    if are_ordered:
        yield Difference(site, tensor, Need.SIDES, unshared, is_required="activation" not in site.attributes)
    if op == "Equal" or not are_ordered:
        yield Difference(site, tensor, Need.VALUES, unshared)
    if op in THRESHOLDS - CLAMPS or not are_ordered:
        # Even a threshold that both regions have is worth trying, since `>` and `>=` differ exactly on it.
        yield Difference(site, tensor, Need.VALUES, breakpoints, is_required=False)


def _choice_differences(site: Site, counterparts: list[Site]) -> Iterator[Difference]:
    """Yield the differences in a tree ensemble, in a classifier's labels, or in a setting that we can't analyse.

    `counterparts` are the other region's unmatched nodes with the same operator.
    """
    op, attributes = site.step.proto.op_type, site.attributes
    tensor = site.computed[0]
    if op in TREES:
        found = [rows_to_reach(attributes, counterpart.attributes) for counterpart in counterparts] or [
            rows_to_reach(attributes, {})
        ]
        if rows := min(found, key=len):
            yield Difference(site, tensor, Need.ROWS, np.empty(0), is_required=bool(counterparts), rows=rows)
    for name in (name for name in attributes if name.startswith("classlabels") and op.endswith("Classifier")):
        labels = attributes[name]
        theirs = [counterpart.attributes.get(name, np.empty(0)) for counterpart in counterparts]
        changed = [labels[labels != other] for other in theirs if other.shape == labels.shape]
        yield Difference(site, site.step.outputs[0], Need.VALUES, min(changed, key=len, default=labels[:0]))
    if op in _OPAQUE and counterparts and _opaque_settings(site) not in map(_opaque_settings, counterparts):
        numbers = np.array([value for values in _opaque_settings(site) for value in values if value != "NaN"], object)
        yield Difference(site, site.computed[-1], Need.UNKNOWN, numbers)


def _opaque_settings(site: Site) -> list[list[object]]:
    """The settings of a node that we can't analyse, in a form that can be compared.

    Those are its constants, its attributes that are lists, and its `pattern`. Other scalar attributes are left out,
    since they affect every input, and tools often write out their defaults.
    """
    lists = [values for name, values in sorted(site.attributes.items()) if values.ndim or name == "pattern"]
    return [site.comparable(values) for values in (*lists, *site.constants.values())]


def _condition_differences(where: Site, ours: Sequence[Site], theirs: list[Site]) -> Iterator[Difference]:
    """Yield the values that make a Where's condition both true and false, so that each of its constants is used.

    The breakpoints of the nodes that compute the condition are tried too.
    """
    condition = where.step.reads[0]
    if condition in where.facts.shape_tensors:
        return
    their_constants = _constant_values([other for other in theirs if other.step.op == "Where"])
    has_new_constant = bool(their_constants and _constant_values([where]) - their_constants)
    yield Difference(where, condition, Need.VALUES, np.array([False, True]), is_required=has_new_constant)
    upstream = {condition}
    for site in reversed(ours):
        if site.computed and not upstream.isdisjoint(site.step.outputs):
            upstream.update(site.computed)
            yield Difference(site, site.computed[0], Need.SIDES, unshared_breakpoints(site, []), is_required=False)


def _constant_values(sites: Sequence[Site]) -> set[object]:
    return {value for site in sites for values in site.constants.values() for value in site.comparable(values)}


def _window_differences(sites: Sequence[Sequence[Site]]) -> Iterator[Difference]:
    """Yield a difference for each strided node, if the regions pad or place their windows differently.

    Two ways to pad or to round an output size may agree at some input sizes. So an input size must be tried for each
    remainder modulo the stride.
    """
    windows = [[site for site in side if site.step.op == "Pad" or stride_of(site) > 1] for side in sites]
    if _unmatched(windows, window_of):
        for site in (site for side in windows for site in side if site.step.reads[0] in site.computed):
            if stride_of(site) > 1:
                yield Difference(
                    site, site.computed[0], Need.REMAINDERS, np.array([stride_of(site)]), axes=axes_of(site)
                )
