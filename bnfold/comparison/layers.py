"""Sums how close each inner tensor is, and finds the layers at which the signal to noise drops."""

from collections.abc import Mapping, Set
from math import inf
from typing import Any

from bnfold.comparison.result import LayerCloseness
from bnfold.data.axes import TensorAxes
from bnfold.data.batch import Batch
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import QUANTIZERS
from bnfold.graph.analysis.qdq import computing_step, quantized_nodes
from bnfold.graph.dtypes import BFLOAT16, FLOAT16, is_float
from bnfold.graph.proto import TensorProto, text
from bnfold.measuring.accumulators import ErrorAccumulator, numbers_in, rescaled_snr_db

# The signal to noise to expect of a layer in each number format. Reaching it from an exact input is no drop.
INT8_DB, _INT16_DB, _FLOAT16_DB, _BFLOAT16_DB, _FLOAT32_DB = 40.0, 88.0, 66.0, 48.0, 150.0
_SIXTEEN_BITS = {TensorProto.INT16, TensorProto.UINT16}
# The steps of an activation with a flat part, SiLU and hard-swish among them, and of the roundings within it.
_ACTIVATING = QUANTIZERS | {"Clip", "Gelu", "HardSigmoid", "HardSwish", "Min", "Mul", "Relu", "Sigmoid"}


def expected_snr_db(flow: Dataflow, float_types: Set[int]) -> float:
    """For the least precise format that a model uses."""
    if quantized := quantized_nodes(flow.graph.node):
        types = {flow.stored[name].data_type for node in quantized for name in node.input[2:] if name in flow.stored}
        return _INT16_DB if types & _SIXTEEN_BITS and not types & {TensorProto.INT8, TensorProto.UINT8} else INT8_DB
    return _BFLOAT16_DB if BFLOAT16 in float_types else _FLOAT16_DB if FLOAT16 in float_types else _FLOAT32_DB


class LayerErrors:
    def __init__(self, names: Set[str], rescaled: Set[str], axes: TensorAxes) -> None:
        self._rescaled, self._axes = rescaled, axes
        # A rescaled tensor has an accumulator for each axis that its channels may lie on, and for each size of that.
        self._errors: dict[str, dict[tuple[int | None, int], ErrorAccumulator]] = {name: {} for name in names}

    def add(self, name: str, expected: Any, actual: Any, batch: Batch) -> None:
        first, second = numbers_in(expected), numbers_in(actual)
        if name not in self._errors or first is None or second is None:
            return
        first, second = (self._axes.real_part(name, values, batch) for values in (first, second))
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
        levels, before = dict(measured), dict[Step, float]()
        for step in flow.steps:
            before[step] = min([expected_db, *(levels.get(name, inf) for name in step.reads)])
            levels |= {name: before[step] for name in step.outputs if name not in measured}
        activated = _after_activations(flow, levels)
        for step in flow.steps:
            for name in (name for name in step.outputs if name in measured):
                producer, left = computing_step(flow, name) or step, max(measured[name], activated.get(name, -inf))
                layer = text(written.get(producer.outputs[0], producer.outputs[0]))
                node, tensor = text(producer.proto.name) or layer, text(originals[name])
                drop = before[step] - min(left, expected_db)
                activated_db = left if left > measured[name] else None
                found.append(LayerCloseness(tensor, node, measured[name], drop, len(found), layer, activated_db))
        return sorted(found, key=lambda layer: -layer.drop_db)


def _after_activations(flow: Dataflow, levels: Mapping[str, float]) -> dict[str, float]:
    """For each tensor, the lowest level at which it or its activation goes on to the rest of the model.

    A quantizer may cut a range off where the activation is flat. That looks like noise, and does no harm.
    """
    sources, passed_on = dict[str, str](), dict[str, float]()
    read_elsewhere = list(flow.outputs)
    for step in flow.steps:
        own = {sources.get(name, name) for name in step.reads if not flow.is_constant(name)}
        if step.op in _ACTIVATING and len(own) == 1:
            sources[step.outputs[0]] = own.pop()
        else:
            read_elsewhere += step.reads
    for name in levels.keys() & read_elsewhere:
        source = sources.get(name, name)
        passed_on[source] = min(passed_on.get(source, inf), levels[name])
    return {name: passed_on[source] for name in levels if (source := sources.get(name, name)) in passed_on}
