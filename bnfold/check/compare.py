"""How far apart two values are, and how far apart they may be. docs/verification.md has the measurements."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bnfold.model.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, Array, elem_type_of, working_type

TOLERANCES = {DOUBLE: 1e-10, FLOAT: 1e-4, FLOAT16: 5e-3, BFLOAT16: 4e-2}
# Errors add up over many layers, so a model's outputs and other deep regions are allowed this many times more.
DEEP_ALLOWANCE = 10


class Distance(NamedTuple):
    error: float
    # Whether any finite values were compared.
    evidence: bool
    channel: int | None = None
    note: str | None = None


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and elem_type_of(value) in FLOATS


def narrowest(types: Iterable[int], values: Iterable[Any]) -> int | None:
    found = {*types, *(elem_type_of(value) for value in values if is_float(value))}
    return max(found, key=lambda elem_type: FLOATS[elem_type].epsilon, default=None)


def peak(value: Array) -> float:
    """The largest magnitude; NaN or infinite if any value is."""
    wide = value.astype(working_type(elem_type_of(value)), copy=False)
    return float(np.maximum(wide.max(initial=0), -wide.min(initial=0)))


def distance(expected: Any, actual: Any, axis: int = 1, *, finite_only: bool = False) -> Distance:
    """The largest difference over the largest expected magnitude; for other than floats, the share that differs."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [distance(*pair, axis, finite_only=finite_only) for pair in zip(expected, actual, strict=True)]
        return max(parts, key=lambda part: (part.error, part.evidence), default=Distance(0, False))
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        return distance(np.array([*expected.values()]), np.array([actual[key] for key in expected]))
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return Distance(0, False) if expected is actual is None else Distance(np.inf, True, note="its kind differs")
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        described = [f"{each.dtype.name}{list(each.shape)}" for each in (actual, expected)]
        return Distance(np.inf, True, note=f"it is {described[0]}, not {described[1]}")
    if not expected.size:
        return Distance(0, False)
    if not is_float(expected):
        return Distance(float(np.mean((expected != actual) & (expected == expected))), True)
    return _float_distance(expected, actual, axis, finite_only)


def _float_distance(expected: Array, actual: Array, axis: int, finite_only: bool) -> Distance:
    elem_type = elem_type_of(expected)
    limits, note, evidence = FLOATS[elem_type], None, True
    expected, actual = (np.atleast_1d(each).astype(working_type(elem_type), copy=False) for each in (expected, actual))
    gaps, scale = np.abs(expected - actual), peak(expected)
    if not np.isfinite(gaps.max()):
        finite = np.isfinite(expected)
        scale = peak(expected[finite])
        if finite_only:
            finite &= np.isfinite(actual)
            gaps[~finite] = 0
        else:
            # A value on the edge of overflow may round to infinity in one model alone.
            gaps = np.abs(np.subtract(*(each.clip(-limits.largest, limits.largest) for each in (expected, actual))))
            gaps[np.isnan(gaps)] = np.inf
            gaps[np.isnan(expected) & np.isnan(actual)] = 0
            if (np.isnan(expected) != np.isnan(actual)).any():
                note = "only one of the models gives NaN there"
        evidence = bool(finite.any() or gaps.any())
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    error = float(gaps[worst]) / max(scale, limits.smallest_normal)
    return Distance(error, evidence, int(worst[axis if gaps.ndim > 1 else 0]) if error else None, note)


def jittered(value: Any, size: float, rng: np.random.Generator) -> Any:
    """The value with each element moved by `size` times itself: up, down or not at all."""
    if not is_float(value):
        return value
    steps = rng.integers(-1, 2, value.shape, np.int8).astype(working_type(elem_type_of(value)))
    return np.asarray(value * (1 + steps * size)).astype(value.dtype)
