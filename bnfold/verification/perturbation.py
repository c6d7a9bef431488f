"""Measures how far rounding alone moves a result, by running both models with tiny random errors."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from bnfold.model.dtypes import FLOAT16, Array
from bnfold.model.precision import Precision
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import abs_max, is_float
from bnfold.runtime.engine import Values
from bnfold.verification.context import Context
from bnfold.verification.error_bounds import FLOAT16_STEP, ROUNDING
from bnfold.verification.random_pool import RandomPool
from bnfold.verification.tolerance import working_type_at


class Perturbation:
    """Moves each float of a model's constants and inputs by `times` rounding errors, up or down at random."""

    def __init__(self, noise: RandomPool, working_type: int, exact: Container[str], times: float = 1) -> None:
        self._noise, self._working_type, self._exact, self._times = noise, working_type, exact, times

    def precision(self, plain: Precision) -> Precision:
        return replace(plain, adjust=self._constant)

    def value(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(name, each) for each in value]
        return self._constant(name, value, self._working_type) if is_float(value) else value

    def _constant(self, name: str, values: Array, stored_type: int) -> Array:
        if name in self._exact:
            return values
        moved = self._noise.take(values.shape).astype(np.promote_types(values.dtype, np.float32), copy=False)
        moved *= self._times * max(ROUNDING[stored_type], ROUNDING[self._working_type])
        if stored_type == FLOAT16:
            magnitudes = np.abs(values)
            moved *= np.maximum(magnitudes, FLOAT16_STEP / ROUNDING[FLOAT16])
            # Converters raise all smaller values to the smallest, or lower them to zero, so these errors add up.
            together = self._times * FLOAT16_STEP * self._noise.take(())
            moved += np.where(magnitudes <= 2 * FLOAT16_STEP, np.copysign(np.float32(1), values) * together, 0)
        else:
            moved *= values
        moved += values
        result = moved.astype(values.dtype, copy=False)
        return result if np.isfinite(abs_max(result)) else np.where(np.isfinite(result), result, values)


class Estimate(Protocol):
    """What is known so far of how far rounding moves one tensor."""

    def needs_a_draw(self) -> bool: ...

    def add_draw(self, perturbed: tuple[Any, Any]) -> None: ...


def measure_rounding(
    context: Context,
    diff: Diff,
    estimates: Mapping[str, Estimate],
    run: Callable[[int, list[str], Perturbation], Values],
    times: float = 1,
) -> None:
    """Draw until each estimate is settled. `run` computes some tensors in one model: 0 is the original."""
    for working_type in sorted({working_type_at(diff, name) for name in estimates}):
        names = [name for name in estimates if working_type_at(diff, name) == working_type]
        while names := [name for name in names if estimates[name].needs_a_draw()]:
            first, second = (
                run(side, names, Perturbation(context.signs, working_type, diff.facts[side].exact_tensors, times))
                for side in (0, 1)
            )
            for name in names:
                estimates[name].add_draw((first[name], second[name]))
