"""Finds a node's breakpoints: the input values at which its behaviour changes, such as thresholds, keys and limits."""

from collections.abc import Hashable, Iterable, Iterator
from math import inf, nan

import numpy as np

from bnfold.graph.analysis.operators import COMPARISONS, MAPPINGS
from bnfold.graph.dtypes import FLOAT, FLOATS, NATIVE, Array, is_float
from bnfold.verification.probes.settings import Site

CLAMPS = {"Clip", "Max", "Min"}
# Operators whose result depends on which side of a constant the input lies.
THRESHOLDS = CLAMPS | COMPARISONS | {"Binarizer", "Mod", "Shrink", "ThresholdedRelu"}
ROUNDINGS = {"Ceil", "Floor", "Round"}
_LIMIT_ATTRIBUTES = ("activation_params", "alpha", "lambd", "max", "min", "threshold")
# The prefixes of the attributes that hold the keys of a mapping operator, such as LabelEncoder.
_KEY_ATTRIBUTES = ("cats_", "keys_", "replaced_value_")


def unshared_breakpoints(site: Site, theirs: list[Site]) -> Array:
    """The breakpoints of a node that none of the nodes in `theirs` has."""
    known = {key for other in theirs for key, _ in _keyed_breakpoints(other)}
    return np.array([number for key, number in _keyed_breakpoints(site) if key not in known], object)


def _breakpoints(site: Site) -> list[Array]:
    """The input values at which a node's behaviour changes.

    For a mapping operator such as LabelEncoder these are its keys, which may be strings.
    """
    op, attributes = site.step.proto.op_type, site.attributes
    if op == "IsNaN" or (op in COMPARISONS and len(set(site.step.reads)) == 1):
        return [np.array([nan])]
    if op == "IsInf":
        signs = {"detect_positive": inf, "detect_negative": -inf}
        return [np.array([value for name, value in signs.items() if attributes.get(name, 1)])]
    if op in ROUNDINGS:
        return [np.arange(-2, 2) + 0.5] if op == "Round" else []
    if op == "Cast":
        dtype = NATIVE.get(int(attributes.get("to", 0)), np.dtype(float))
        is_narrow = dtype.kind in "iu" and dtype.itemsize < 8
        return [np.array([np.iinfo(dtype).min, np.iinfo(dtype).max])] if is_narrow else []
    if op == "Slice":
        limits = site.constants.get(1), site.constants.get(2), attributes.get("starts"), attributes.get("ends")
        return [values for values in limits if values is not None]
    if op == "Trilu":
        return [abs(site.constants.get(1, np.zeros(1))) + 1]
    if op in MAPPINGS:
        keys = [values for name, values in attributes.items() if name.startswith(_KEY_ATTRIBUTES)]
        return keys or [np.zeros(1)]
    if op not in THRESHOLDS and "activation" not in attributes:
        return []
    numbers = [attributes[name] for name in _LIMIT_ATTRIBUTES if name in attributes]
    numbers += [*site.constants.values()] if op in THRESHOLDS else []
    # A clamp uses the type's largest value to mean no bound, and a comparison uses it to test for a finite value.
    is_extreme = [abs(values) >= FLOATS[FLOAT].largest if is_float(values) else np.False_ for values in numbers]
    if op in COMPARISONS and any(map(np.any, is_extreme)):
        return [np.array([-inf, inf, nan])]
    ordinary = [values[~extreme] for values, extreme in zip(numbers, is_extreme, strict=True)]
    return [*ordinary, np.zeros(1)] if op == "Mod" else ordinary


def _keyed_breakpoints(site: Site) -> Iterator[tuple[Hashable, object]]:
    """Yield each breakpoint of a node, with a key that is equal for an equivalent breakpoint in the other model."""
    op = site.step.proto.op_type
    for values in _breakpoints(site):
        columns: list[Iterable[object]] = [site.comparable(values)]
        if op == "OneHotEncoder" or (op in THRESHOLDS and values.size > 1):
            columns.append(range(values.size))
        elif op in MAPPINGS:
            # Two keys are equivalent only if they map to the same value.
            for name, mapped in sorted(site.attributes.items()):
                if name.startswith(("cats_", "imputed_", "values_")):
                    entries = site.comparable(mapped)
                    columns.append(entries if mapped.shape == values.shape else [tuple(entries)] * values.size)
        yield from zip(zip(*columns, strict=True), values.ravel().tolist(), strict=True)
