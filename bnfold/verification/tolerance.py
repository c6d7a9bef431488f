"""The limit on a tensor's `error`, and when that limit decides alone."""

from typing import NamedTuple

from bnfold.graph.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT16
from bnfold.measuring.pairing.diff import Diff

# By the narrowest type on the way to a tensor. Five epsilons of a 16-bit type; in the wider ones, long sums need more.
_DEFAULTS = {DOUBLE: 1e-10, FLOAT: 1e-4, FLOAT16: 5e-3, BFLOAT16: 4e-2, None: 0.0}
# Errors add in squares, so a hundred layers make them this many times as large. Outputs and deep regions get that.
_DEEP_FACTOR = 10


class Tolerance(NamedTuple):
    limit: float
    # Whether it comes from --tolerance.
    is_chosen: bool

    @classmethod
    def at(cls, diff: Diff, tensor: str, chosen: float | None, deep: bool) -> "Tolerance":
        limit = _DEFAULTS[diff.narrowest_type(tensor)] if chosen is None else chosen
        return cls(limit * (_DEEP_FACTOR if deep else 1), chosen is not None)

    def verdict(self, error: float, is_primary: bool) -> bool | None:
        """Whether an error passes. None if that depends on how much of it rounding explains.

        --tolerance applies to the user's inputs. Other inputs fail only if rounding doesn't explain them either.
        """
        if self.is_chosen and (is_primary or error <= self.limit):
            return error <= self.limit
        return None


def working_type_at(diff: Diff, tensor: str) -> int:
    """The type whose arithmetic limits a tensor's precision."""
    return DOUBLE if diff.narrowest_type(tensor) == DOUBLE else FLOAT
