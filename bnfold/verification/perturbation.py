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

# Half the usual block, since two arrays are in use at once. A block then also fits within the pool of random values.
_BLOCK_VALUES = BLOCK_VALUES // 2
# If only one model has a 16-bit type, the first draws perturb that one alone. They end just before the draw at which a
# channel may first use its whole error bound.
_DRAWS_OF_16_BIT_MODEL = 3
_NOT_RUN = Missing("this model was not perturbed", is_models_fault=False)
# Discontinuous operators that don't round their input first.
_EXACT_DISCONTINUITIES = DISCONTINUOUS - RANDOM - {"DynamicQuantizeLinear", "QuantizeLinear"}
_EXACT_DISCONTINUITIES |= {f"ai.onnx.ml::{op}" for op in (*MAPPINGS, *TREES, "Binarizer", "TreeEnsemble")}
_VALUE_PRESERVING = REARRANGING | {"Abs", "Concat", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Where"}


class Perturbation:
    """Simulates rounding, by adding a small random error to each float in a model's constants and inputs.

    The error is about `times` as large as a real rounding error. The tensors named in `exact` are left as they are.
    """

    def __init__(self, noise: RandomPool, working_type: int, exact: Container[str], times: float = 1) -> None:
        self._noise = noise
        self._working_type = working_type
        self._exact = exact
        self._times = times
        self._spared: Set[str] = frozenset()

    def sparing(self, flow: Dataflow, steps: Set[Step]) -> "Perturbation":
        """A copy that skips the tensors which these steps compare or sort directly, since nothing rounds those."""
        spared = copy.copy(self)
        spared._spared = _compared_unrounded(flow, steps)
        return spared

    def precision(self, plain: Precision) -> Precision:
        """A copy of `plain` that also perturbs every constant of the model that it is used to run."""
        return replace(plain, adjust=self._constant)

    def value(self, name: str, value: Any) -> Any:
        """Perturb an input: a tensor, or a sequence of them."""
        if isinstance(value, list):
            return [self.value(name, element) for element in value]
        return self._constant(name, value, self._working_type) if is_float(value) else value

    def _constant(self, name: str, values: Array, stored_type: int) -> Array:
        """Perturb an array by the rounding error of the type that it is stored in. Finite values stay finite."""
        # A 16-bit constant is not spared, since it was rounded when it was stored.
        if name in self._exact or (name in self._spared and stored_type not in SIXTEEN_BIT):
            return values
        result = np.empty(values.shape, values.dtype)
        flat = values.reshape(-1)
        shared_error = np.float32(self._times * FLOAT16_STEP * self._noise.take(()))
        # Work on one block at a time, so that the passes over it stay in the processor's cache.
        for start in range(0, flat.size, _BLOCK_VALUES):
            block = slice(start, start + _BLOCK_VALUES)
            np.add(self._errors(flat[block], stored_type, shared_error), flat[block], out=result.reshape(-1)[block])
        return result if np.isfinite(abs_max(result)) else np.where(np.isfinite(result), result, values)

    def _errors(self, values: Array, stored_type: int, shared_error: np.float32) -> Array:
        """A random rounding error for each value.

        float16 values near zero also get `shared_error`, which moves them all towards zero or all away from it.
        """
        errors = self._noise.take(values.shape).astype(np.promote_types(values.dtype, np.float32), copy=False)
        errors *= self._times * max(ROUNDING[stored_type], ROUNDING[self._working_type])
        if stored_type == FLOAT16:
            magnitudes = np.abs(values)
            smallest = np.flatnonzero(magnitudes <= 2 * FLOAT16_STEP)
            errors *= np.maximum(magnitudes, FLOAT16_STEP / ROUNDING[FLOAT16], out=magnitudes)
            # float16 converters round all tiny values the same way, up to the smallest step or down to zero, so their
            # errors add up and don't cancel.
            errors[smallest] += np.copysign(np.float32(1), values[smallest]) * shared_error
        else:
            errors *= values
        return errors


def _compared_unrounded(flow: Dataflow, steps: Set[Step]) -> set[str]:
    """The tensors whose exact values arrive at a discontinuous step, such as a comparison.

    On the way they pass only through operators that don't round, such as Reshape or Relu. A tensor is left out if it
    also arrives at such a step through an operator that rounds.
    """
    unrounded, rounded = set[str](), set[str]()
    for step in sorted(steps, key=lambda step: -step.position):
        downstream = [names for names in (unrounded, rounded) if not names.isdisjoint(step.outputs)]
        if step.op in _EXACT_DISCONTINUITIES or (step.op == "Cast" and is_discontinuous(flow, [step])):
            unrounded.update(step.reads)
        elif step.op in _VALUE_PRESERVING:
            for names in downstream:
                names.update(step.reads)
        elif downstream or is_discontinuous(flow, [step]):
            rounded.update(step.reads)
    return unrounded - rounded


# Computes the named tensors in one model, under a perturbation. Its first argument is 0 for the original, or else 1.
_Run = Callable[[int, list[str], Perturbation], Values]


class Estimate(Protocol):
    """A running estimate of how far rounding moves one tensor."""

    def needs_a_draw(self) -> bool:
        """Whether another perturbed run could still change the outcome."""

    def add_draw(self, perturbed: tuple[Any, Any]) -> None:
        """Record the tensor's values from a perturbed run of the original and of the second model."""


def measure_rounding(
    context: Context,
    diff: Diff,
    estimates: Mapping[str, Estimate],
    run: _Run,
    times: float = 1,
    for_both: Callable[[Callable[[int], Values]], tuple[Values, Values]] | None = None,
) -> None:
    """Run the models with simulated rounding errors, and pass the results to each estimate until it needs no more.

    `run(side, names, perturbation)` computes the named tensors in one model. If `for_both` is given, each draw runs
    both models through it. Otherwise the models take turns. If only one has 16-bit types, the first draws run only that
    one.
    """
    # Next to a 16-bit model, the rounding of a wider one rarely matters, so the first draws leave it out.
    first_sides = [side for side in (0, 1) if diff.facts[side].float_types & SIXTEEN_BIT] or [0, 1]
    for working_type in sorted({working_type_at(diff, name) for name in estimates}):
        names = [name for name in estimates if working_type_at(diff, name) == working_type]
        draws = 0
        while names := [name for name in names if estimates[name].needs_a_draw()]:
            draws += 1
            sides = first_sides if draws <= _DRAWS_OF_16_BIT_MODEL else [0, 1]
            if not for_both:
                sides = [sides[draws % len(sides)]]
            perturbations = {
                side: Perturbation(
                    context.signs.for_another_thread(), working_type, diff.facts[side].exact_tensors, times
                )
                for side in sides
            }
            run_side = partial(_run_side, run, names, perturbations)
            first, second = for_both(run_side) if for_both else map(run_side, (0, 1))
            for name in names:
                estimates[name].add_draw((first[name], second[name]))


def _run_side(run: _Run, names: list[str], perturbations: Mapping[int, Perturbation], side: int) -> Values:
    return run(side, names, perturbations[side]) if side in perturbations else dict.fromkeys(names, _NOT_RUN)
