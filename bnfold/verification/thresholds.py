"""Finds the values and the sizes that a changed constant points at: a threshold, a token or a length limit."""

from collections.abc import Iterator, Set

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.analysis.facts import ModelFacts
from bnfold.analysis.operators import DISCONTINUOUS, QUANTIZERS, RANDOM
from bnfold.model.dtypes import FLOAT16, FLOATS, HUGE
from bnfold.model.proto import attribute
from bnfold.pairing.change import Change
from bnfold.pairing.diff import Diff
from bnfold.pairing.distance import is_float
from bnfold.runtime.engine import Values
from bnfold.verification.change_batch import TestInput
from bnfold.verification.context import Context
from bnfold.verification.synthetic_inputs import SyntheticInputs
from bnfold.wording import listed

# What these give depends on which side of a constant a value lies.
_THRESHOLDS = (DISCONTINUOUS - RANDOM - QUANTIZERS) | {"Clip", "Max", "Min"}
_LENGTH_LIMITS = _THRESHOLDS | {"Slice"}
# A threshold or a limit has a value for each of a few axes or classes. A constant with more values is a weight.
_MOST_VALUES = 16
# Limits on memory and time: a larger length stands for "no limit", and each leaf needs runs of its own.
_LONGEST, _MOST_LEAVES = 1 << 16, 4
# A relative step that survives rounding, even to float16.
_BESIDE = FLOATS[FLOAT16].epsilon


def changed_constants(diff: Diff, change: Change, operators: Set[str]) -> list[float]:
    """The numbers that these operators are given in one of the two regions, and not in the other."""
    first, second = (
        {number for step in region.steps if step.op in operators for number in _numbers_of(facts, flow, step)}
        for facts, flow, region in zip(diff.facts, diff.flows, change.regions, strict=True)
    )
    return sorted(first ^ second)


def lengths_to_try(diff: Diff) -> list[int]:
    """One more than each length that a changed constant may limit an axis to."""
    found = (abs(limit) for change in diff.changes for limit in changed_constants(diff, change, _LENGTH_LIMITS))
    return sorted({int(limit) + 1 for limit in found if 1 < limit < _LONGEST and limit == int(limit)})


def inputs_around_thresholds(
    context: Context, diff: Diff, synthetic: SyntheticInputs, change: Change, real: Values
) -> Iterator[TestInput]:
    """Each leaf in turn takes values on, between and beside the changed constants."""
    constants = [constant for constant in changed_constants(diff, change, _THRESHOLDS) if abs(constant) < HUGE]
    if not constants or not (boundary := synthetic.boundary_of(change)):
        return
    ends = np.array(constants)
    beside = _BESIDE * np.maximum(np.abs(ends), _BESIDE)
    floats = np.concatenate([ends, ends - beside, ends + beside, (ends[1:] + ends[:-1]) / 2])
    whole = ends[ends == np.rint(ends)]
    integers = np.concatenate([whole, whole + 1, whole[whole > 0] - 1])
    for name in boundary.free[:_MOST_LEAVES]:
        choices = synthetic.possible(name, real[name], floats if is_float(real[name]) else integers)
        if choices.size:
            # Random picks may miss a choice in a tensor of few values, so there each comes first in turn.
            for draw in range(len(choices) if real[name].size < 4 * len(choices) else 1):
                picks = np.abs(context.normal.take(real[name].shape, draw) * 1e4).astype(int)
                picks.flat[0] = draw
                values = synthetic.values([change], real, None, 1.0, draw, given={name: choices[picks % len(choices)]})
                words = f"values around {listed(f'{constant:g}' for constant in constants)}"
                yield TestInput(values, words, synthetic=True)


def _numbers_of(facts: ModelFacts, flow: Dataflow, step: Step) -> Iterator[float]:
    for name in filter(flow.is_constant, step.reads):
        if (tensor := facts.constant(flow, name)) and tensor.size <= _MOST_VALUES:
            yield from tensor.array().astype(np.float64).reshape(-1).tolist()
    # Old opsets have these as attributes.
    for name in ("alpha", "ends", "k", "lambd", "max", "min", "starts"):
        yield from np.ravel(attribute(step.proto, name, [])).tolist()
