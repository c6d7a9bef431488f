"""Measures how far rounding alone moves a result, by running both models with tiny random errors."""

import copy
from collections.abc import Callable, Container, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import is_discontinuous
from bnfold.graph.analysis.operators import DISCONTINUOUS, MAPPINGS, RANDOM, REARRANGING, TREES
from bnfold.graph.dtypes import FLOAT16, SIXTEEN_BIT, Array, is_float
from bnfold.graph.precision import Precision
from bnfold.graph.tensors import BLOCK_VALUES
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import abs_max
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.context import Context, RandomPool
from bnfold.verification.error_bounds import FLOAT16_STEP, ROUNDING, working_type_at

# Half a block, since each step holds two, and within the pool of random signs.
_BLOCK_VALUES = BLOCK_VALUES // 2
# Up to the draw before the first at which a channel passes with its whole bound.
_DRAWS_OF_THE_NARROWER = 3
_NOT_RUN = Missing("this model was not perturbed", is_models_fault=False)
_EXACT_DISCONTINUITIES = DISCONTINUOUS - RANDOM - {"DynamicQuantizeLinear", "QuantizeLinear"}
_EXACT_DISCONTINUITIES |= {f"ai.onnx.ml::{op}" for op in (*MAPPINGS, *TREES, "Binarizer", "TreeEnsemble")}
_EXACT_MOVES = REARRANGING | {"Abs", "Concat", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Where"}


class Perturbation:
    """Moves each float of a model's constants and inputs by `times` rounding errors, up or down at random."""

    def __init__(self, noise: RandomPool, working_type: int, exact: Container[str], times: float = 1) -> None:
        self._noise, self._working_type, self._exact, self._times = noise, working_type, exact, times
        self._spared: Set[str] = frozenset()

    def sparing(self, flow: Dataflow, steps: Set[Step]) -> "Perturbation":
        """The same, but it leaves alone what these steps compare or order as it is, since nothing rounds there."""
        spared = copy.copy(self)
        spared._spared = _compared_as_given(flow, steps)
        return spared

    def precision(self, plain: Precision) -> Precision:
        return replace(plain, adjust=self._constant)

    def value(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(name, element) for element in value]
        return self._constant(name, value, self._working_type) if is_float(value) else value

    def _constant(self, name: str, values: Array, stored_type: int) -> Array:
        # A 16-bit threshold was rounded when it was stored.
        if name in self._exact or (name in self._spared and stored_type not in SIXTEEN_BIT):
            return values
        result, flat = np.empty(values.shape, values.dtype), values.reshape(-1)
        together = np.float32(self._times * FLOAT16_STEP * self._noise.take(()))
        # A block at a time, so that the several passes run in the processor's cache.
        for start in range(0, flat.size, _BLOCK_VALUES):
            block = slice(start, start + _BLOCK_VALUES)
            np.add(self._errors(flat[block], stored_type, together), flat[block], out=result.reshape(-1)[block])
        return result if np.isfinite(abs_max(result)) else np.where(np.isfinite(result), result, values)

    def _errors(self, values: Array, stored_type: int, together: np.float32) -> Array:
        errors = self._noise.take(values.shape).astype(np.promote_types(values.dtype, np.float32), copy=False)
        errors *= self._times * max(ROUNDING[stored_type], ROUNDING[self._working_type])
        if stored_type == FLOAT16:
            magnitudes = np.abs(values)
            smallest = np.flatnonzero(magnitudes <= 2 * FLOAT16_STEP)
            errors *= np.maximum(magnitudes, FLOAT16_STEP / ROUNDING[FLOAT16], out=magnitudes)
            # Converters raise all smaller values to the smallest, or lower them to zero, so these errors add up.
            errors[smallest] += np.copysign(np.float32(1), values[smallest]) * together
        else:
            errors *= values
        return errors


def _compared_as_given(flow: Dataflow, steps: Set[Step]) -> set[str]:
    """The tensors that reach a discontinuous step unrounded, and no such step in any other way."""
    unrounded, rounded = set[str](), set[str]()
    for step in sorted(steps, key=lambda step: -step.position):
        leading = [names for names in (unrounded, rounded) if not names.isdisjoint(step.outputs)]
        if step.op in _EXACT_DISCONTINUITIES or (step.op == "Cast" and is_discontinuous(flow, [step])):
            unrounded.update(step.reads)
        elif step.op in _EXACT_MOVES:
            for names in leading:
                names.update(step.reads)
        elif leading or is_discontinuous(flow, [step]):
            rounded.update(step.reads)
    return unrounded - rounded


_Run = Callable[[int, list[str], Perturbation], Values]


class Estimate(Protocol):
    """What is known so far of how far rounding moves one tensor."""

    def needs_a_draw(self) -> bool: ...

    def add_draw(self, perturbed: tuple[Any, Any]) -> None: ...


def measure_rounding(
    context: Context,
    diff: Diff,
    estimates: Mapping[str, Estimate],
    run: _Run,
    times: float = 1,
    for_both: Callable[[Callable[[int], Values]], tuple[Values, Values]] | None = None,
) -> None:
    """Draw until each estimate is settled. `run` computes some tensors in one model: 0 is the original.

    `for_both` calls a function for each of the two models. Without it, they take turns, and a draw runs only one.
    """
    # Beside a model of 16 bits, a wider one's rounding rarely counts, so it is left out at first.
    narrower = [side for side in (0, 1) if diff.facts[side].float_types & SIXTEEN_BIT] or [0, 1]
    for working_type in sorted({working_type_at(diff, name) for name in estimates}):
        names, draws = [name for name in estimates if working_type_at(diff, name) == working_type], 0
        while names := [name for name in names if estimates[name].needs_a_draw()]:
            draws += 1
            sides = narrower if draws <= _DRAWS_OF_THE_NARROWER else [0, 1]
            perturbations = {
                side: Perturbation(
                    context.signs.for_another_thread(), working_type, diff.facts[side].exact_tensors, times
                )
                for side in (sides if for_both else [sides[draws % len(sides)]])
            }
            run_side = partial(_run_side, run, names, perturbations)
            first, second = for_both(run_side) if for_both else map(run_side, (0, 1))
            for name in names:
                estimates[name].add_draw((first[name], second[name]))


def _run_side(run: _Run, names: list[str], perturbations: Mapping[int, Perturbation], side: int) -> Values:
    return run(side, names, perturbations[side]) if side in perturbations else dict.fromkeys(names, _NOT_RUN)
