"""Measures how much of the outputs' noise each quantized tensor of a plan causes.

A run for each tensor would take time in the square of the layers. So neighbours are tried together, and a fixed number
of further trials splits the groups that cause most of the noise.
"""

from collections.abc import Sequence

import numpy as np

from bnfold.analysis.dataflow import Step
from bnfold.measuring.trials import Rounding, Trials, spread_over
from bnfold.model.dtypes import Array, elem_type_of
from bnfold.model.proto import AttributeProto, NodeProto, TensorProto, set_attribute
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.network import Weight
from bnfold.quantization.plan import Plan, Range

Item = str | Weight

# Limits on time: at most 24 + 3 * 8 * 3 = 96 trials, which single out the noisiest of 24 * 3^3 = 648 tensors.
_FIRST_GROUPS, _ROUNDS, _SPLITS_IN_A_ROUND, _WAYS = 24, 3, 8, 3
# For each trial. They only order the tensors, and the search measures its choice on all samples.
_BATCHES = 6


class PlanTrials:
    def __init__(self, plan: Plan, calibration: Calibration) -> None:
        self._plan, self._calibration = plan, calibration
        self.trials = Trials(plan.network.flow, calibration.meter, plan.network.custom_ops)
        self._readers: dict[Item, list[Step]] = {}
        for name, readers in plan.full.readers().items():
            self._readers[name] = readers
        self._readers |= {name: plan.network.readers(name) for name in plan.full.written}
        for step, weights in plan.network.stored_weights.items():
            for weight in weights:
                self._readers.setdefault(weight, []).append(step)

    def batches(self, most: int) -> list[int]:
        return spread_over(len(self._calibration.meter.references), min(most, self.trials.most_batches))

    def is_read(self, item: Item) -> bool:
        return bool(self._readers.get(item))

    def rounding(self, item: Item, extent: Range | None = None) -> Rounding:
        """As the plan rounds it, or with another range."""
        name = item if isinstance(item, str) else item.name
        integers, scale, zero_point, result = (
            f"{name} ({part})" for part in ("integers", "scale", "zero point", "rounded")
        )
        if isinstance(item, str):
            grid = self._plan.grid_for(extent, 8) if extent else self._plan.grid(item, 8)
            nodes = [
                _constant(scale, np.asarray(grid.scale)),
                _constant(zero_point, np.asarray(grid.zero_point)),
                NodeProto(op_type="QuantizeLinear", input=[name, scale, zero_point], output=[integers]),
                NodeProto(op_type="DequantizeLinear", input=[integers, scale, zero_point], output=[result]),
            ]
        else:
            weight, result = self._plan.weights[item], f"{result} {item.axis}"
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

    def noise_of_all(self, items: Sequence[Item]) -> Array:
        roundings = [self.rounding(item) for item in items if self.is_read(item)]
        return next(self.trials.each({0: roundings}, self.batches(_BATCHES), lambda _, measure: measure(roundings)))[1]

    def noise_of_each(self, items: Sequence[Item]) -> dict[Item, Array]:
        """For each part of the outputs. A group that was not split has its noise shared out evenly."""
        roundings = {item: self.rounding(item) for item in items if self.is_read(item)}
        ordered = sorted(roundings, key=lambda item: self._readers[item][0].position)
        groups, noise = _split(tuple(ordered), _FIRST_GROUPS), dict[Item, Array]()
        splittable: dict[tuple[Item, ...], float] = {}
        for turn in range(1 + _ROUNDS):
            trials = {group: [roundings[item] for item in group] for group in groups}
            found = self.trials.each(
                trials, self.batches(_BATCHES), lambda group, measure: measure([roundings[item] for item in group])
            )
            for done, (group, own) in enumerate(found, 1):
                self._calibration.progress(
                    f"round {turn + 1}, trial {done} of {len(groups)}", (turn + done / len(groups)) / (1 + _ROUNDS)
                )
                noise |= dict.fromkeys(group, own / len(group))
                splittable |= {group: float(own.sum())} if group[1:] else {}
            loudest = sorted(splittable, key=lambda group: -splittable[group])[:_SPLITS_IN_A_ROUND]
            groups = [part for group in loudest for part in _split(group, _WAYS)]
            splittable = {group: level for group, level in splittable.items() if group not in loudest}
        return noise


def _split(items: tuple[Item, ...], ways: int) -> list[tuple[Item, ...]]:
    parts = (items[len(items) * part // ways : len(items) * (part + 1) // ways] for part in range(ways))
    return list(filter(None, parts))


def _constant(name: str, values: Array) -> NodeProto:
    node = NodeProto(op_type="Constant", output=[name])
    tensor = TensorProto(data_type=elem_type_of(values), dims=values.shape, raw_data=values.tobytes())
    node.attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor)
    return node
