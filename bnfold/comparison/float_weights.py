"""Recovers the float values of weights that a quantized model stores only as integers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.graph.proto import ModelProto, TensorProto, attribute, text

# An integer weight matches a float one if this share of its values is within half a quantization step. The rest may
# have been clipped.
_MOST_STEPS, _SHARE_WITHIN = 0.51, 0.95
# This many values are compared first, which rules out most candidates cheaply.
_FIRST_LOOK = 256


@dataclass(frozen=True)
class IntegerWeight:
    """A weight that is stored as integers, and read by a DequantizeLinear."""

    flow: Dataflow
    dequantize: Step

    @classmethod
    def of(cls, flow: Dataflow, dequantize: Step) -> "IntegerWeight | None":
        """The weight that a DequantizeLinear reads, or None if it reads a bias or a computed tensor."""
        is_stored = all(name in flow.stored for name in dequantize.reads)
        return cls(flow, dequantize) if is_stored and not is_bias(flow, dequantize) else None

    @property
    def name(self) -> str:
        return self.dequantize.reads[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.flow.stored[self.dequantize.reads[0]].dims)

    def values_and_steps(self) -> tuple[Array, Array]:
        """The dequantized values, and the size of the quantization step at each of them."""
        integers, scale, *zero_point = map(self._array, self.dequantize.reads)
        steps = self._spread(scale)
        values = (integers.astype(np.float32) - (self._spread(zero_point[0]) if zero_point else 0)) * steps
        if integers.dtype.name.startswith("float"):  # an 8-bit float's steps grow with its magnitude
            steps = steps * np.abs(np.spacing(integers).astype(np.float32))
        return np.asarray(values).astype(scale.dtype), np.broadcast_to(steps, self.shape)

    def with_noise(self, rng: np.random.Generator) -> Array:
        """The dequantized values plus uniform random noise, as large as a rounding error."""
        values, steps = self.values_and_steps()
        return np.asarray(values + steps * rng.uniform(-0.5, 0.5, self.shape)).astype(values.dtype)

    def _array(self, name: str) -> Array:
        if tensor := self.flow.model.tensor(self.flow.stored[name]):
            return tensor.array()
        from onnx import numpy_helper  # for 4-bit and 8-bit floats; importing onnx is slow

        holder = ModelProto()
        holder.graph.initializer.append(self.flow.stored[name])
        return numpy_helper.to_array(self.flow.model.filled(holder).graph.initializer[0])

    def _spread(self, parameter: Array) -> Array:
        """Reshape a per-tensor, per-channel or per-block scale or zero point so that it broadcasts to the weight."""
        node, parameter = self.dequantize.proto, parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        axis = attribute(node, "axis", 1) % len(self.shape)
        if block := attribute(node, "block_size", 0):
            return np.asarray(parameter.take(np.arange(self.shape[axis]) // block, axis))
        return parameter.reshape(-1, *[1] * (len(self.shape) - axis - 1))


def is_bias(flow: Dataflow, dequantize: Step) -> bool:
    """Whether a DequantizeLinear reads stored int32 values. Those are a bias, whose rounding error is negligible."""
    return flow.stored.get(dequantize.reads[0], TensorProto()).data_type == TensorProto.INT32


def float_weights(
    weights: Mapping[str, IntegerWeight], float_models: Iterable[Dataflow]
) -> dict[str, tuple[str, Array]]:
    """Search the float models for the tensor that each weight was quantized from, and return its name and values."""
    found: dict[str, tuple[str, Array]] = {}
    models = iter(float_models)
    while len(found) < len(weights) and (flow := next(models, None)):
        by_size = defaultdict(list)
        for name, tensor in flow.stored.items():
            if tensor.data_type in FLOATS:
                by_size[tuple(sorted(tensor.dims))].append(name)
        for key, weight in weights.items():
            names = by_size.get(tuple(sorted(weight.shape)), []) if key not in found else []
            # Try the tensors whose name starts the weight's name first.
            names = sorted(names, key=lambda name: not text(weight.name).startswith(text(name)))
            if names and (source := _rounds_to(weight, _candidates(flow, names))):
                found[key] = source
    return found


def _candidates(flow: Dataflow, names: Iterable[str]) -> Iterator[tuple[str, Array]]:
    """Yield each named tensor and its transpose, since a quantizer may store a matrix transposed."""
    for name in names:
        if tensor := flow.model.tensor(flow.stored[name]):
            yield name, (values := tensor.array())
            yield name, values.T


def _rounds_to(weight: IntegerWeight, candidates: Iterable[tuple[str, Array]]) -> tuple[str, Array] | None:
    """The first candidate that would round to this integer weight, or None."""
    values, steps = weight.values_and_steps()

    def is_within_a_step(candidate: Array, count: int | None) -> bool:
        old, new, step = (array.flat[:count] for array in (candidate, values, steps))
        return not old.size or np.mean(np.abs(old - new) <= _MOST_STEPS * step) >= _SHARE_WITHIN

    for name, candidate in candidates:
        if candidate.shape == values.shape and all(is_within_a_step(candidate, count) for count in (_FIRST_LOOK, None)):
            return name, candidate.astype(values.dtype)
    return None
