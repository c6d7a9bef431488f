"""Defines `Plan`, which holds every decision about an int8 model, and the ranges and scales that it is made of."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array
from bnfold.quantization.float16 import Float16Part
from bnfold.quantization.network import Network, Weight, multiply_adds, shares_of_work
from bnfold.quantization.npu.attention_masks import MILD_MASK
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.placement import (
    Placement,
    between_quantized_tensors,
    moves_values,
    placed,
    with_higher_precision,
)

# A quantized bias may use half of the int32 range, which leaves the other half for the accumulated products.
_LARGEST_BIAS = 2.0**30
# The product of two scales must be a normal float32.
SMALLEST_SCALE = 1e-15
# Measured in onnxruntime: an elementwise node takes as long per value as 50 int8 multiply-adds. A float node between
# integer kernels takes 6 times that, because of its conversions.
_MULTIPLY_ADDS_FOR_A_VALUE, _BETWEEN_INTEGER_KERNELS = 50, 6


class Range(NamedTuple):
    """An activation's quantization range. It always contains zero, and is never empty."""

    low: float
    high: float


class Grid(NamedTuple):
    """A tensor's quantization parameters: value = scale * (integer - zero_point). `zero_point` has the integer type."""

    scale: np.float32
    zero_point: np.integer

    @classmethod
    def of(cls, extent: Range, type_name: str, is_symmetric: bool) -> "Grid":
        """The parameters that map a range onto an integer type."""
        limits = np.iinfo(type_name)
        if is_symmetric:
            return cls(
                np.float32(max(max(-extent.low, extent.high) / limits.max, SMALLEST_SCALE)), limits.dtype.type(0)
            )
        scale = max((extent.high - extent.low) / (limits.max - limits.min), SMALLEST_SCALE)
        return cls(np.float32(scale), limits.dtype.type(round(limits.min - extent.low / scale)))

    def integers(self, values: Array) -> Array:
        """Quantize values with these parameters."""
        limits = np.iinfo(self.zero_point.dtype)
        return np.asarray((np.rint(values / self.scale) + self.zero_point).clip(limits.min, limits.max), limits.dtype)


class QuantizedWeight(NamedTuple):
    """A symmetrically quantized weight. `scales` has a single value, or one for each index of `axis`."""

    integers: Array
    scales: Array
    axis: int

    @classmethod
    def nearest(cls, values: Array, scales: Array, axis: int, limit: int) -> "QuantizedWeight":
        """Quantize by rounding to the nearest integer between -limit and limit."""
        steps = values / cls(values, scales, axis).spread_scales
        return cls(
            np.rint(steps, out=steps).clip(-limit, limit).astype(np.int8 if limit < 128 else np.int16), scales, axis
        )

    @property
    def spread_scales(self) -> Array:
        """The scales, shaped to broadcast against the weight."""
        return self.scales.reshape(-1, *[1] * (self.integers.ndim - 1 - self.axis))

    @property
    def values(self) -> Array:
        """The dequantized values."""
        return np.asarray(self.integers * self.spread_scales, np.float32)

    def padded(self, widths: Sequence[tuple[int, int]]) -> "QuantizedWeight":
        """A copy that is padded with zeros. `widths` is as for np.pad."""
        scales = np.pad(self.scales, widths[self.axis], "edge") if self.scales.size > 1 else self.scales
        return QuantizedWeight(np.pad(self.integers, widths), scales, self.axis)

    def with_scales_fitting(self, largest_biases: Array) -> "QuantizedWeight":
        """Raise the scales where a bias would otherwise overflow int32, as in a channel whose weights are near zero.

        `largest_biases` holds each channel's largest bias magnitude, divided by the scale of the layer's input.
        """
        needed = (largest_biases if self.scales.size > 1 else largest_biases.max(keepdims=True)) / _LARGEST_BIAS
        if (needed <= self.scales).all():
            return self
        scales = np.maximum(self.scales, needed).astype(np.float32)
        return self.nearest(self.values, scales, self.axis, np.iinfo(self.integers.dtype).max)


@dataclass(frozen=True)
class Plan:
    """Every decision about an int8 model, as plain data. Each stage of quantization turns a plan into a new one."""

    network: Network
    options: QuantizeOptions
    # The next three are keyed by the tensors in `Placement.sources`, whose ranges the other tensors share.
    # For each calibration sample, the tensor's extremes in that sample's batch.
    seen: Mapping[str, Mapping[int, Range]] = field(default_factory=dict)
    # The calibrated range with its headroom, which is used in 16 bits.
    widest: Mapping[str, Range] = field(default_factory=dict)
    # The range that is used in 8 bits, which may have been narrowed.
    ranges: Mapping[str, Range] = field(default_factory=dict)
    weights: Mapping[Weight, QuantizedWeight] = field(default_factory=dict)
    # The corrected biases, by layer.
    biases: Mapping[Step, Array] = field(default_factory=dict)
    # How many layers had their channels rescaled.
    balanced: int = 0
    # The tensors that stay in higher precision: activations, and the weights of weight-only nodes.
    precise: frozenset[str | Weight] = frozenset()
    float16: Float16Part = field(default_factory=Float16Part)

    @cached_property
    def work(self) -> dict[Step, float]:
        """Each step's share of the multiply-adds."""
        return shares_of_work(self.network)

    @cached_property
    def float_for_kept_layers(self) -> set[str]:
        """The activations to leave unquantized, so that onnxruntime doesn't quantize a layer that is kept in float."""
        everything = placed(self.network, self.options.rules)
        sources = between_quantized_tensors(self.network, everything, self.work)
        return {name for name, source in everything.sources.items() if source in sources}

    @cached_property
    def all_int8(self) -> Placement:
        """The placement with as much as possible in 8 bits, before any tensor is kept in higher precision."""
        return placed(self.network, self.options.rules, self.float_for_kept_layers)

    @cached_property
    def placement(self) -> Placement:
        """The actual placement, with the tensors in `precise` in higher precision."""
        names = {name for name, source in self.all_int8.sources.items() if source in self.precise}
        if not self.options.may_use_int16:
            return placed(self.network, self.options.rules, names | self.float_for_kept_layers)
        return with_higher_precision(self.all_int8, names)

    @cached_property
    def weight_only(self) -> dict[Step, list[Weight]]:
        """Maps each weight-only node to its weights, which are stored as integers but used as floats."""
        has_kernel = set(filter(self.options.rules.has_integer_kernel, self.network.layers))
        return {
            step: weights
            for step, weights in self.network.stored_weights.items()
            if step not in has_kernel
            and step not in self.all_int8.bits
            and step.op not in self.options.rules.needs_float_weights
        }

    @property
    def int8_share(self) -> float:
        """The share of the multiply-adds that is planned for integer kernels. The target may run fewer in them."""
        return self.share_of(self.integer_steps)

    @property
    def integer_steps(self) -> set[Step]:
        """The steps with multiply-adds that are planned for integer kernels."""
        return {step for step in self.work if self.placement.bits.get(step) in self.options.rules.integer_widths}

    def share_of(self, steps: Set[Step]) -> float:
        """These steps' share of the multiply-adds."""
        return min(1.0, round(sum(share for step, share in self.work.items() if step in steps), 9))

    def is_in_8_bits(self, item: str | Weight) -> bool:
        """Whether the written model quantizes this activation or weight to 8 bits."""
        placement = self.placement
        if item in self.precise:
            return False
        if isinstance(item, str):
            steps = [placement.written.get(item), *placement.readers().get(item, ())]
            return any(placement.bits.get(step) == 8 for step in steps if step)
        readers = [step for step, weights in self.network.stored_weights.items() if item in weights]
        widths = self.options.rules.integer_widths
        return any(step in self.weight_only or placement.bits.get(step) in widths for step in readers)

    def elementwise_node_cost(self, names: Iterable[str]) -> dict[str, float]:
        """For each tensor, estimate the share of the model's time that an elementwise float node on it would add."""
        sizes = {name: max(1, prod(shape)) for name, shape in self.network.shapes.items()}
        work = sum(multiply_adds(self.network, step) for step in self.work) / _MULTIPLY_ADDS_FOR_A_VALUE
        total = max(1, work + sum(sizes[name] for name in self.all_int8.sources))
        return {
            name: sizes[name] * (_BETWEEN_INTEGER_KERNELS if name in self.all_int8.written else 1) / total
            for name in names
        }

    def grid(self, name: str, bits: int) -> Grid:
        """The scale and zero point of an activation or a constant, at the given bit width."""
        source = self.all_int8.sources.get(name, name)
        if (writer := self.all_int8.written.get(source)) and moves_values(writer):
            source = self.all_int8.inputs[writer][0]  # a Gather keeps its table's scale, or an NPU converts the table
        if source not in self.all_int8.sources:
            values = self.network.array(source)
            extent = Range(float(values.min(initial=0)), float(values.max(initial=0)))
        else:
            extent = (self.widest if source in self.precise else self.ranges)[source]
        if source in self.network.masked:  # later inputs may have padding even if the samples have none
            extent = extent._replace(low=min(extent.low, MILD_MASK))
        grid = self.grid_for(extent, bits)
        layers = self.options.rules.needs_zero_point_0
        if grid.zero_point and any(
            step.op in layers and step in self.all_int8.bits for step in self.network.readers(name)
        ):
            return Grid.of(extent, "int8", is_symmetric=True)
        return grid

    def separate_grid(self, step: Step, name: str) -> Grid | None:
        """The scale and zero point of an input, if the target quantizes it separately for this node, else None."""
        network = self.network
        bits = self.placement.bits[step]
        is_constant, is_shared = network.flow.is_constant(name), len(network.readers(name)) > 1
        if not (copy := self.options.rules.input_copy(step, name, bits, is_constant, is_shared)):
            return None
        if copy.bits == 32:
            largest = float(np.abs(network.array(name)).max())
            product = prod(
                (self.separate_grid(step, read) or self.grid(read, bits)).scale for read in step.proto.input[:2]
            )
            return Grid(np.float32(max(float(product), largest / _LARGEST_BIAS)), np.int32(0))
        grid = self.grid(name, copy.bits)
        return grid._replace(scale=grid.scale * copy.scale_factor)

    def grid_for(self, extent: Range, bits: int) -> Grid:
        """The scale and zero point that the target uses for a range."""
        rules = self.options.rules
        extent = extent._replace(high=max(extent.high, extent.low + rules.narrowest_range))
        return Grid.of(extent, self.options.activation_type.replace("8", str(bits)), rules.is_symmetric)

    def with_precise(self, precise: frozenset[str | Weight]) -> "Plan":
        """A copy that keeps these tensors in higher precision. Cached properties that are not affected are reused."""
        result = replace(self, precise=precise)
        vars(result).update(all_int8=self.all_int8, work=self.work, float_for_kept_layers=self.float_for_kept_layers)
        return result
