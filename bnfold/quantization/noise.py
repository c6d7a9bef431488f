"""Measures how much of the outputs' noise each quantized tensor of a plan causes."""

from collections.abc import Callable, Sequence

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array, elem_type_of
from bnfold.graph.proto import AttributeProto, NodeProto, TensorProto, set_attribute
from bnfold.measuring.ranking import BATCHES, noise_by_tensor
from bnfold.measuring.trials import Rounding, Trials
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.network import Weight, multiply_adds
from bnfold.quantization.plan import Plan, Range

# A quantized tensor: an activation's name, or a weight.
Item = str | Weight
# Called with `str` for the activations, or `Weight` for the weights. Gives each one's noise in each output part.
NoiseOf = Callable[[type], dict[Item, Array]]

# These limit the ranking's time. A rough ranking is enough, since the search measures its final choice on all samples.
# A group is split only if it causes more noise than the average group.
_ROUNDS, _LEAST_SHARE = 4, 0.04
# A large network averages its noise over many values, so its trials need fewer batches. Each trial runs about this many
# multiply-adds.
_MULTIPLY_ADDS_IN_A_TRIAL, _FEWEST_BATCHES = 6e9, 2


class PlanTrials:
    """Simulates a plan's quantization in the float model, for a few tensors at a time, and measures the noise."""

    def __init__(self, plan: Plan, calibration: Calibration) -> None:
        self._plan = plan
        self._calibration = calibration
        self.trials = Trials(plan.network.flow, calibration.meter(), plan.network.custom_ops)
        work = sum(multiply_adds(plan.network, step) for step in plan.work)
        self._batches = int(np.clip(_MULTIPLY_ADDS_IN_A_TRIAL // max(1, work), _FEWEST_BATCHES, BATCHES))
        self._readers: dict[Item, list[Step]] = {}
        for name, readers in plan.all_int8.readers().items():
            self._readers[name] = readers
        self._readers |= {name: plan.network.readers(name) for name in plan.all_int8.written}
        for step, weights in plan.network.stored_weights.items():
            for weight in weights:
                self._readers.setdefault(weight, []).append(step)

    def is_read(self, item: Item) -> bool:
        return bool(self._readers.get(item))

    def rounding(self, item: Item) -> Rounding:
        """The nodes to insert into the float model to simulate quantizing one tensor as the plan does.

        For a weight, they also replace the layer's bias by the corrected one.
        """
        name = item if isinstance(item, str) else item.name
        integers, scale, zero_point, result = (
            f"{name} ({part})" for part in ("integers", "scale", "zero point", "rounded")
        )
        if isinstance(item, str):
            grid = self._plan.grid(item, 8)
            nodes = [
                _constant(scale, np.asarray(grid.scale)),
                _constant(zero_point, np.asarray(grid.zero_point)),
                NodeProto(op_type="QuantizeLinear", input=[name, scale, zero_point], output=[integers]),
                NodeProto(op_type="DequantizeLinear", input=[integers, scale, zero_point], output=[result]),
            ]
        else:
            weight = self._plan.weights[item]
            result = f"{result} {item.axis}"
            nodes = [
                _constant(f"{result} integers", weight.integers),
                _constant(f"{result} scales", weight.scales.reshape(()) if weight.scales.size == 1 else weight.scales),
                NodeProto(
                    op_type="DequantizeLinear", input=[f"{result} integers", f"{result} scales"], output=[result]
                ),
            ]
            set_attribute(nodes[-1], "axis", weight.axis)
            layer = self._plan.network.layers.get(self._readers[item][0])
            if layer and layer.bias and layer.step in self._plan.biases and len(self._readers[item]) == 1:
                corrected = _constant(f"{result} bias", self._plan.biases[layer.step])
                return Rounding(
                    [*nodes, corrected], {name: result, layer.bias: corrected.output[0]}, self._readers[item]
                )
        return Rounding(nodes, {name: result}, self._readers[item])

    def rounding_without_clipping(self, name: str, extent: Range) -> Rounding:
        """The graph edit that rounds an activation with the step size of `extent`, but clips nothing."""
        scale, steps, integers, result = (f"{name} ({part})" for part in ("scale", "steps", "integers", "rounded"))
        nodes = [
            _constant(scale, np.asarray(self._plan.grid_for(extent, 8).scale)),
            NodeProto(op_type="Div", input=[name, scale], output=[steps]),
            NodeProto(op_type="Round", input=[steps], output=[integers]),
            NodeProto(op_type="Mul", input=[integers, scale], output=[result]),
        ]
        return Rounding(nodes, {name: result}, self._readers[name])

    def clipping(self, name: str, end: str, bound: float) -> Rounding:
        """The graph edit that clips an activation at its "low" or "high" end, but rounds nothing."""
        limit = _constant(f"{name} (bound)", np.asarray(bound, np.float32))
        result = f"{name} (clipped)"
        clip = NodeProto(op_type="Max" if end == "low" else "Min", input=[name, *limit.output], output=[result])
        return Rounding([limit, clip], {name: result}, self._readers[name])

    def noise_of_all(self, items: Sequence[Item]) -> Array:
        """The noise in each output, or slice of an output, when all of these tensors are quantized together."""
        roundings = [self.rounding(item) for item in items if self.is_read(item)]
        trials = self.trials.run_all(
            {0: roundings}, self.trials.batches(self._batches), lambda _, measure: measure(roundings)
        )
        return next(trials)[1]

    def noise_by_tensor(self, items: Sequence[Item]) -> dict[Item, Array]:
        """For each of these tensors, the noise that quantizing it causes in each output, or slice of an output."""
        roundings = {item: [self.rounding(item)] for item in items if self.is_read(item)}
        if not roundings:
            return {}
        return noise_by_tensor(self.trials, roundings, self._calibration.progress, _ROUNDS, _LEAST_SHARE, self._batches)


def _constant(name: str, values: Array) -> NodeProto:
    node = NodeProto(op_type="Constant", output=[name])
    tensor = TensorProto(data_type=elem_type_of(values), dims=values.shape, raw_data=values.tobytes())
    node.attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor)
    return node
