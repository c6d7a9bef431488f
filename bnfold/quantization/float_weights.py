"""Finds the float values behind weights that a model stores only as integers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.model.dtypes import FLOATS, Array
from bnfold.model.proto import ModelProto, TensorProto, attribute, text

# A rounded value is within half a step of its float. A few are further off where the quantizer clipped the range.
_MOST_STEPS, _SHARE_WITHIN = 0.51, 0.95
# Most candidates are ruled out by this many values.
_FIRST_LOOK = 256


@dataclass(frozen=True)
class QuantizedWeight:
    flow: Dataflow
    dequantize: Step

    @classmethod
    def of(cls, flow: Dataflow, dequantize: Step) -> "QuantizedWeight | None":
        """None for a bias, whose 32 bits lose nothing."""
        stored = [flow.stored.get(name) for name in dequantize.reads]
        if any(each is None for each in stored) or flow.stored[dequantize.reads[0]].data_type == TensorProto.INT32:
            return None
        return cls(flow, dequantize)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.flow.stored[self.dequantize.reads[0]].dims)

    def values_and_steps(self) -> tuple[Array, Array]:
        """The dequantized values, and each one's distance to the next value that the integers can give."""
        integers, scale, *zero_point = map(self._array, self.dequantize.reads)
        steps = self._spread(scale)
        values = (integers.astype(np.float32) - (self._spread(zero_point[0]) if zero_point else 0)) * steps
        return np.asarray(values).astype(scale.dtype), np.broadcast_to(steps, self.shape)

    def estimated(self, rng: np.random.Generator) -> Array:
        """Floats that would round to these integers."""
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


@dataclass(frozen=True)
class FloatWeights:
    """The weights of a float model, looked up by the values that they were rounded to."""

    flow: Dataflow

    def behind(self, weight: QuantizedWeight, name: str) -> tuple[str, Array] | None:
        """The name and the values of the weight that rounds to this one. `name` is tried first."""
        values, steps = weight.values_and_steps()
        for own, candidate in self._candidates(weight.shape, name):
            for end in (_FIRST_LOOK, None):
                old, new, step = (each.reshape(-1)[:end] for each in (candidate, values, steps))
                if old.size and np.mean(np.abs(old - new) <= _MOST_STEPS * step) < _SHARE_WITHIN:
                    break
            else:
                return text(own), candidate.astype(values.dtype)
        return None

    def _candidates(self, shape: tuple[int, ...], name: str) -> Iterator[tuple[str, Array]]:
        for own in sorted(self._by_shape.get(shape, ()), key=lambda each: each != name):
            if tensor := self.flow.model.tensor(self.flow.stored[own]):
                yield own, tensor.array()

    @cached_property
    def _by_shape(self) -> dict[tuple[int, ...], list[str]]:
        found = defaultdict(list)
        for name, tensor in self.flow.stored.items():
            if tensor.data_type in FLOATS:
                found[tuple(tensor.dims)].append(name)
        return found
