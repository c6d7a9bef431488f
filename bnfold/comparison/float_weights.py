"""Finds the float values behind weights that a model stores only as integers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.graph.proto import ModelProto, TensorProto, attribute, text

# A rounded value is within half a step of its float. A few are further off where the quantizer clipped the range.
_MOST_STEPS, _SHARE_WITHIN = 0.51, 0.95
# Most candidates are ruled out by this many values.
_FIRST_LOOK = 256


@dataclass(frozen=True)
class IntegerWeight:
    flow: Dataflow
    dequantize: Step

    @classmethod
    def of(cls, flow: Dataflow, dequantize: Step) -> "IntegerWeight | None":
        is_stored = all(name in flow.stored for name in dequantize.reads)
        return cls(flow, dequantize) if is_stored and not is_bias(flow, dequantize) else None

    @property
    def name(self) -> str:
        return self.dequantize.reads[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.flow.stored[self.dequantize.reads[0]].dims)

    def values_and_steps(self) -> tuple[Array, Array]:
        """The dequantized values, and each one's distance to the next value that the integers can give."""
        integers, scale, *zero_point = map(self._array, self.dequantize.reads)
        steps = self._spread(scale)
        values = (integers.astype(np.float32) - (self._spread(zero_point[0]) if zero_point else 0)) * steps
        if integers.dtype.name.startswith("float"):  # the steps of an 8-bit float grow with its size
            steps = steps * np.abs(np.spacing(integers).astype(np.float32))
        return np.asarray(values).astype(scale.dtype), np.broadcast_to(steps, self.shape)

    def with_noise(self, rng: np.random.Generator) -> Array:
        """The dequantized values, each moved as far as rounding would move it."""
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
        """A value for the tensor, for each channel or for each block, in a shape that broadcasts."""
        node, parameter = self.dequantize.proto, parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        axis = attribute(node, "axis", 1) % len(self.shape)
        if block := attribute(node, "block_size", 0):
            return np.asarray(parameter.take(np.arange(self.shape[axis]) // block, axis))
        return parameter.reshape(-1, *[1] * (len(self.shape) - axis - 1))


def is_bias(flow: Dataflow, dequantize: Step) -> bool:
    """Its 32 bits lose nothing."""
    return flow.stored.get(dequantize.reads[0], TensorProto()).data_type == TensorProto.INT32


def float_weights(
    weights: Mapping[str, IntegerWeight], float_models: Iterable[Dataflow]
) -> dict[str, tuple[str, Array]]:
    """The name and the values before rounding, of each weight that one of the models has."""
    found: dict[str, tuple[str, Array]] = {}
    models = iter(float_models)
    while len(found) < len(weights) and (flow := next(models, None)):
        by_size = defaultdict(list)
        for name, tensor in flow.stored.items():
            if tensor.data_type in FLOATS:
                by_size[tuple(sorted(tensor.dims))].append(name)
        for key, weight in weights.items():
            names = by_size.get(tuple(sorted(weight.shape)), []) if key not in found else []
            # Its own name is the likeliest.
            names = sorted(names, key=lambda name: not text(weight.name).startswith(text(name)))
            if names and (source := _rounds_to(weight, _candidates(flow, names))):
                found[key] = source
    return found


def _candidates(flow: Dataflow, names: Iterable[str]) -> Iterator[tuple[str, Array]]:
    """A quantizer may store a matrix transposed."""
    for name in names:
        if tensor := flow.model.tensor(flow.stored[name]):
            yield name, (values := tensor.array())
            yield name, values.T


def _rounds_to(weight: IntegerWeight, candidates: Iterable[tuple[str, Array]]) -> tuple[str, Array] | None:
    values, steps = weight.values_and_steps()

    def is_within_a_step(candidate: Array, count: int | None) -> bool:
        old, new, step = (array.flat[:count] for array in (candidate, values, steps))
        return not old.size or np.mean(np.abs(old - new) <= _MOST_STEPS * step) >= _SHARE_WITHIN

    for name, candidate in candidates:
        if candidate.shape == values.shape and all(is_within_a_step(candidate, count) for count in (_FIRST_LOOK, None)):
            return name, candidate.astype(values.dtype)
    return None
