"""Accumulates the error of each inner tensor, and finds the layers at which the signal-to-noise ratio drops."""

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

# The SNR to expect of a layer in each number format. Falling from an exact input to this level is not counted as a
# drop.
INT8_DB, _INT16_DB, _FLOAT16_DB, _BFLOAT16_DB, _FLOAT32_DB = 40.0, 88.0, 66.0, 48.0, 150.0
_SIXTEEN_BITS = {TensorProto.INT16, TensorProto.UINT16}
# The operators that make up activations with a flat region, such as ReLU, SiLU and hard-swish, including any
# quantization inside them.
_ACTIVATING = QUANTIZERS | {"Clip", "Gelu", "HardSigmoid", "HardSwish", "Min", "Mul", "Relu", "Sigmoid"}


def expected_snr_db(flow: Dataflow, float_types: Set[int]) -> float:
    """The typical SNR of a layer's output, given the model's least precise number format, such as int8 or float16."""
    if quantized := quantized_nodes(flow.graph.node):
        types = {flow.stored[name].data_type for node in quantized for name in node.input[2:] if name in flow.stored}
        return _INT16_DB if types & _SIXTEEN_BITS and not types & {TensorProto.INT8, TensorProto.UINT8} else INT8_DB
    return _BFLOAT16_DB if BFLOAT16 in float_types else _FLOAT16_DB if FLOAT16 in float_types else _FLOAT32_DB


class LayerErrors:
    """Accumulates the errors of the inner tensors in `names`. Those in `rescaled` may differ by per-channel factors."""

    def __init__(self, names: Set[str], rescaled: Set[str], axes: TensorAxes) -> None:
        self._rescaled = rescaled
        self._axes = axes
        # A rescaled tensor has one accumulator for each (axis, size) that may hold its channels. Others have one.
        self._errors: dict[str, dict[tuple[int | None, int], ErrorAccumulator]] = {name: {} for name in names}

    def add(self, name: str, expected: Any, actual: Any, batch: Batch) -> None:
        first, second = numbers_in(expected), numbers_in(actual)
        if name not in self._errors or first is None or second is None:
            return
        first, second = (self._axes.real_part(name, values, batch) for values in (first, second))
        # If the shapes differ or the values are not floats, the two models use the name for different things.
        if not (is_float(first) and is_float(second) and first.shape == second.shape):
            return
        candidates = {(axis, first.shape[axis]) for axis in (1 % first.ndim, first.ndim - 1)}
        channel_axes: Set[tuple[int | None, int]] = {(None, 1)}
        if name in self._rescaled:
            channel_axes = {(axis, size) for axis, size in candidates if size > 1} or candidates
        for axis, size in channel_axes:
            errors = self._errors[name].setdefault((axis, size), ErrorAccumulator(axis, size, in_float32=axis is None))
            errors.add(first, second)

    @property
    def levels(self) -> dict[str, float]:
        """The SNR in dB of each tensor that could be measured."""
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
        """Compute each layer's drop in SNR, from its noisiest input to its output. The largest drop comes first.

        `flow` is the second model, whose tensors may have been renamed. `originals` maps them to their names in the
        original model, and `written` to their names in the second model's file.
        """
        by_original = self.levels
        measured = {name: by_original[original] for name, original in originals.items() if original in by_original}
        # A tensor that was not measured inherits the SNR of its step's noisiest input.
        levels = dict(measured)
        input_db: dict[Step, float] = {}
        for step in flow.steps:
            input_db[step] = min([expected_db, *(levels.get(name, inf) for name in step.reads)])
            levels |= {name: input_db[step] for name in step.outputs if name not in measured}
        activated = _after_activations(flow, levels)
        found: list[LayerCloseness] = []
        for step in flow.steps:
            for name in (name for name in step.outputs if name in measured):
                producer = computing_step(flow, name) or step
                layer = text(written.get(producer.outputs[0], producer.outputs[0]))
                node = text(producer.proto.name) or layer
                tensor = text(originals[name])
                output_db = max(measured[name], activated.get(name, -inf))
                drop = input_db[step] - min(output_db, expected_db)
                activated_db = output_db if output_db > measured[name] else None
                found.append(LayerCloseness(tensor, node, measured[name], drop, len(found), layer, activated_db))
        return sorted(found, key=lambda layer: -layer.drop_db)


def _after_activations(flow: Dataflow, levels: Mapping[str, float]) -> dict[str, float]:
    """Map each tensor to its SNR after the activation function that follows it, if there is one.

    A quantizer may clip values where the activation is flat. That looks like noise before the activation, but is
    harmless. If other nodes also read the tensor, or an intermediate result of the activation, the lowest SNR counts.
    """
    sources, passed_on = dict[str, str](), dict[str, float]()
    read_elsewhere = list(flow.outputs)
    for step in flow.steps:
        origins = {sources.get(name, name) for name in step.reads if not flow.is_constant(name)}
        if step.op in _ACTIVATING and len(origins) == 1:
            sources[step.outputs[0]] = origins.pop()
        else:
            read_elsewhere += step.reads
    for name in levels.keys() & read_elsewhere:
        source = sources.get(name, name)
        passed_on[source] = min(passed_on.get(source, inf), levels[name])
    return {name: passed_on[source] for name in levels if (source := sources.get(name, name)) in passed_on}
