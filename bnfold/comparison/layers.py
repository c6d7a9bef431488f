"""Sums how close each inner tensor is, and finds the layers at which the signal to noise drops."""

from collections.abc import Mapping, Set
from math import inf
from typing import Any

from bnfold.analysis.dataflow import Dataflow
from bnfold.analysis.qdq import computing_step, quantized_nodes
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import BFLOAT16, FLOAT16
from bnfold.model.proto import TensorProto, text
from bnfold.pairing.accumulators import ErrorAccumulator, numbers_in, rescaled_snr_db
from bnfold.pairing.distance import is_float
from bnfold.results.comparison import LayerCloseness

# The signal to noise to expect of a layer in each number format. Reaching it from an exact input is no drop.
INT8_DB, _INT16_DB, _FLOAT16_DB, _BFLOAT16_DB, _FLOAT32_DB = 40.0, 88.0, 66.0, 48.0, 150.0
_SIXTEEN_BITS = {TensorProto.INT16, TensorProto.UINT16}


def expected_snr_db(flow: Dataflow, float_types: Set[int]) -> float:
    """For the least precise format that a model uses."""
    if quantized := quantized_nodes(flow.graph.node):
        types = {flow.stored[name].data_type for node in quantized for name in node.input[2:] if name in flow.stored}
        return _INT16_DB if types & _SIXTEEN_BITS and not types & {TensorProto.INT8, TensorProto.UINT8} else INT8_DB
    return _BFLOAT16_DB if BFLOAT16 in float_types else _FLOAT16_DB if FLOAT16 in float_types else _FLOAT32_DB


class LayerErrors:
    def __init__(self, names: Set[str], rescaled: Set[str]) -> None:
        self._rescaled = rescaled
        # A rescaled tensor has an accumulator for each axis that its channels may lie on, and for each size of that.
        self._errors: dict[str, dict[tuple[int | None, int], ErrorAccumulator]] = {name: {} for name in names}

    def add(self, name: str, expected: Any, actual: Any, sample: Sample) -> None:
        first, second = numbers_in(expected), numbers_in(actual)
        if name not in self._errors or first is None or second is None:
            return
        first, second = sample.real_part(first), sample.real_part(second)
        # A name that has another shape, or no floats, doesn't mean the same thing.
        if is_float(first) and is_float(second) and first.shape == second.shape:
            axes = {(axis, first.shape[axis]) for axis in (1 % first.ndim, first.ndim - 1)}
            for axis, size in ({own for own in axes if own[1] > 1} or axes) if name in self._rescaled else [(None, 1)]:
                errors = self._errors[name].setdefault(
                    (axis, size), ErrorAccumulator(axis, size, in_float32=axis is None)
                )
                errors.add(first, second)

    @property
    def levels(self) -> dict[str, float]:
        found = {}
        for name, by_axis in self._errors.items():
            if errors := [accumulator for accumulator in by_axis.values() if accumulator.has_evidence]:
                found[name] = rescaled_snr_db(errors) if name in self._rescaled else errors[0].snr_db()
        return {name: level for name, level in found.items() if level is not None}

    def first_not_finite(self, flow: Dataflow) -> str | None:
        """The first of the original's tensors at which the second model has a NaN or an infinity."""
        broken = {name for name, by_axis in self._errors.items() if any(errors.problem for errors in by_axis.values())}
        return next((name for name in flow.producers if name in broken), None)

    def results(
        self, flow: Dataflow, originals: Mapping[str, str], written: Mapping[str, str], expected_db: float
    ) -> list[LayerCloseness]:
        """A layer's drop is from the noisiest of the measured tensors that lead to it.

        `originals` gives the original's name for a tensor of `flow`, and `written` its name in the file.
        """
        found, by_original = list[LayerCloseness](), self.levels
        measured = {own: by_original[name] for own, name in originals.items() if name in by_original}
        levels = dict(measured)
        for step in flow.steps:
            before = min([expected_db, *(levels.get(name, inf) for name in step.reads)])
            for name in step.outputs:
                levels[name] = measured.get(name, before)
                if name in measured:
                    producer, drop = computing_step(flow, name) or step, before - min(measured[name], expected_db)
                    layer = text(written.get(producer.outputs[0], producer.outputs[0]))
                    node, tensor = text(producer.proto.name) or layer, text(originals[name])
                    found.append(LayerCloseness(tensor, node, measured[name], drop, len(found), layer))
        return sorted(found, key=lambda layer: -layer.drop_db)
