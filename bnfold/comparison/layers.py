"""Sums how close each inner tensor is, and finds the layers at which the signal to noise drops."""

from collections.abc import Mapping, Set
from math import inf
from typing import Any

from bnfold.analysis.dataflow import Dataflow
from bnfold.analysis.operators import QUANTIZED_WORDS
from bnfold.comparison.readings import computing_step
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import BFLOAT16, FLOAT16
from bnfold.model.proto import TensorProto, text
from bnfold.pairing.closeness import InnerCloseness, RescaledCloseness, numbers_in
from bnfold.pairing.distance import is_float
from bnfold.results import LayerCloseness

# The signal to noise of a sound layer in each number format. Reaching it from an exact input is no drop.
INT8_DB, _INT16_DB, _FLOAT16_DB, _BFLOAT16_DB, _FLOAT32_DB = 40.0, 88.0, 66.0, 48.0, 150.0
_SIXTEEN_BITS = {TensorProto.INT16, TensorProto.UINT16}


def sound_level(flow: Dataflow, float_types: Set[int]) -> float:
    """For the least precise format that a model uses."""
    steps = (*flow.steps, *flow.static.values())
    quantized = [step for step in steps if any(word in step.op for word in QUANTIZED_WORDS)]
    if quantized:
        types = {flow.stored[name].data_type for step in quantized for name in step.reads[2:] if name in flow.stored}
        return _INT16_DB if types & _SIXTEEN_BITS and not types & {TensorProto.INT8, TensorProto.UINT8} else INT8_DB
    return _BFLOAT16_DB if BFLOAT16 in float_types else _FLOAT16_DB if FLOAT16 in float_types else _FLOAT32_DB


class LayerTally:
    def __init__(self, names: Set[str], rescaled: Set[str]) -> None:
        self._closeness = {name: RescaledCloseness() if name in rescaled else InnerCloseness() for name in names}

    def add(self, name: str, expected: Any, actual: Any, sample: Sample) -> None:
        first, second = numbers_in(expected), numbers_in(actual)
        if name not in self._closeness or first is None or second is None:
            return
        first, second = sample.without_repeats(first), sample.without_repeats(second)
        # A name that has another shape, or no floats, doesn't mean the same thing.
        if is_float(first) and is_float(second) and first.shape == second.shape:
            self._closeness[name].add(first, second)

    @property
    def levels(self) -> dict[str, float]:
        return {name: each.snr_db for name, each in self._closeness.items() if each.has_evidence}

    def first_not_finite(self, flow: Dataflow) -> str | None:
        """The first of the original's tensors at which the second model has a NaN or an infinity."""
        return next(
            (name for name in flow.producers if name in self._closeness and self._closeness[name].problem), None
        )

    def results(
        self, flow: Dataflow, originals: Mapping[str, str], written: Mapping[str, str], sound_db: float
    ) -> list[LayerCloseness]:
        """A layer's drop is from the noisiest of the measured tensors that lead to it.

        `originals` gives the original's name for a tensor of `flow`, and `written` its name in the file.
        """
        found, by_original = list[LayerCloseness](), self.levels
        measured = {own: by_original[name] for own, name in originals.items() if name in by_original}
        levels = dict(measured)
        for step in flow.steps:
            before = min([sound_db, *(levels.get(name, inf) for name in step.reads)])
            for name in step.outputs:
                levels[name] = measured.get(name, before)
                if name in measured:
                    producer, drop = computing_step(flow, step), before - min(measured[name], sound_db)
                    layer = text(written.get(producer.outputs[0], producer.outputs[0]))
                    node, tensor = text(producer.proto.name) or layer, text(originals[name])
                    found.append(LayerCloseness(tensor, node, measured[name], drop, len(found), layer))
        return sorted(found, key=lambda each: -each.drop_db)
