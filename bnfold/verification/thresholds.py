"""Finds the values and the sizes that a changed constant points at: a threshold, a token or a length limit."""

from collections.abc import Iterator, Set

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.analysis.facts import ModelFacts
from bnfold.analysis.operators import DISCONTINUOUS, QUANTIZERS, RANDOM
from bnfold.model.proto import attribute
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import is_float
from bnfold.runtime.engine import Values
from bnfold.verification.context import Context
from bnfold.verification.judge import TestInput
from bnfold.verification.synthetic import SyntheticInputs
from bnfold.wording import listed

# What these give depends on which side of a constant a value lies.
_THRESHOLDS = (DISCONTINUOUS - RANDOM - QUANTIZERS) | {"Clip", "Max", "Min"}
_LENGTH_LIMITS = _THRESHOLDS | {"Slice"}
# A constant with more values is a weight. One that is larger stands for "no limit".
_MOST_VALUES, _LARGEST_THRESHOLD, _LONGEST = 16, 1e8, 1 << 16
_BESIDE = 1e-3
_MOST_LEAVES = 4


def changed_constants(diff: Diff, change: Change, operators: Set[str]) -> list[float]:
    """The numbers that these operators are given in one of the two regions, and not in the other."""
    first, second = (
        {number for step in region.steps if step.op in operators for number in _numbers_of(facts, flow, step)}
        for facts, flow, region in zip(diff.facts, diff.flows, (change.original, change.other), strict=True)
    )
    return sorted(first ^ second)


def lengths_to_try(diff: Diff) -> list[int]:
    """One more than each length that a changed constant may limit an axis to."""
    found = (abs(each) for change in diff.changes for each in changed_constants(diff, change, _LENGTH_LIMITS))
    return sorted({int(each) + 1 for each in found if 1 < each < _LONGEST and each == int(each)})


def inputs_around_thresholds(
    context: Context, diff: Diff, synthetic: SyntheticInputs, change: Change, real: Values
) -> Iterator[TestInput]:
    """Each leaf in turn takes values on, between and beside the changed constants."""
    constants = [each for each in changed_constants(diff, change, _THRESHOLDS) if abs(each) < _LARGEST_THRESHOLD]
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
            # A tensor of few values gets each choice in turn.
            for draw in range(len(choices) if real[name].size < 4 * len(choices) else 1):
                picks = np.abs(context.normal.take(real[name].shape, draw) * 1e4).astype(int)
                picks.flat[0] = draw
                values = synthetic.values([change], real, None, 1.0, draw, given={name: choices[picks % len(choices)]})
                words = f"values around {listed(f'{each:g}' for each in constants)}"
                yield TestInput(values, words, synthetic=True)


def _numbers_of(facts: ModelFacts, flow: Dataflow, step: Step) -> Iterator[float]:
    for name in filter(flow.is_constant, step.reads):
        if (tensor := facts.constant(flow, name)) and tensor.size <= _MOST_VALUES:
            yield from tensor.array().astype(np.float64).reshape(-1).tolist()
    # Old opsets have these as attributes.
    for name in ("alpha", "ends", "k", "lambd", "max", "min", "starts"):
        yield from np.ravel(attribute(step.proto, name, [])).tolist()
