"""Orders the roundings by the noise that taking them out removes, for the multiply-adds that it takes out of int8."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.model.dtypes import Array
from bnfold.quantization.roundings import Rounding, Roundings
from bnfold.quantization.work import int8_layers

# Each tensor costs as much as this share of the multiply-adds, so that few are taken.
_TENSOR_COST = 0.001


@dataclass(frozen=True)
class Selection:
    roundings: tuple[Rounding, ...]
    # The sum of the noise that the other roundings cause, in each part.
    noise: Array
    int8_share: float


class Knapsack:
    def __init__(self, roundings: Roundings, noise: Mapping[Rounding, Array], work: Mapping[str, float]) -> None:
        self._noise, flow = noise, roundings.flow
        self._work = {step: work.get(step.proto.name, 0) for step in int8_layers(flow)}
        # The layers that leave int8 with each rounding, and the weights of the layers that read it.
        self._layers, weights = defaultdict[Rounding, set[Step]](set), defaultdict[Rounding, set[Rounding]](set)
        around = {}
        for layer in self._work:
            inputs = [each for name in layer.reads[:2] if (each := roundings.owner(name))]
            around[layer] = [*inputs, *filter(None, [roundings.owner(_rounded(flow, layer.outputs[0]))])]
            for each in around[layer]:
                self._layers[each].add(layer)
            for each in inputs:
                weights[each].update(other for other in inputs if other.kind == "weight")
        # A layer with a float input runs in float, so its weights go too. A weight can't go alone while its layer has
        # int8 on both sides: onnxruntime would quantize it again.
        self._moves = [{each, *weights[each]} for each in noise if each.kind == "activation" or not self._layers[each]]
        self._moves += [
            {weight, side, *weights[side]}
            for members in around.values()
            for weight in members
            for side in members
            if (weight.kind, side.kind) == ("weight", "activation") and weight not in weights[side]
        ]

    def selections(self, budget: float, least_share: float) -> Iterator[Selection]:
        """Ever larger selections, from the empty one. `budget` is the noise that each part may have."""
        taken, lost = dict[Rounding, None](), set[Step]()
        left, share = np.sum(list(self._noise.values()), 0), sum(self._work.values())
        moves = [[each for each in self._noise if each in move] for move in self._moves]
        while True:
            yield Selection(tuple(taken), left, share)
            # Parts that are within the budget count for nothing until all are.
            counts = left > budget if (left > budget).any() else np.ones(len(left), bool)
            gains = {each: float(noise[counts].sum()) for each, noise in self._noise.items()}
            moves = [rest for move in moves if (rest := [each for each in move if each not in taken])]
            costs = [sum(map(self._work.__getitem__, self._layers_of(move) - lost)) for move in moves]
            values = [
                sum(map(gains.__getitem__, move)) / (cost + _TENSOR_COST * len(move)) * (share - cost >= least_share)
                for move, cost in zip(moves, costs, strict=True)
            ]
            if not any(values):
                return
            best = int(np.argmax(values))
            left = (left - np.sum([self._noise[each] for each in moves[best]], 0)).clip(0)
            taken |= dict.fromkeys(moves[best])
            lost |= self._layers_of(moves[best])
            share -= costs[best]

    def _layers_of(self, roundings: list[Rounding]) -> set[Step]:
        return {layer for each in roundings for layer in self._layers[each]}


def _rounded(flow: Dataflow, name: str) -> str:
    """A layer's result behind its activation, its QuantizeLinear and its DequantizeLinear."""
    for operators in (("Clip", "Relu"), ("QuantizeLinear",), ("DequantizeLinear",)):
        name = next((step.outputs[0] for step in flow.consumers.get(name, ()) if step.op in operators), name)
    return name
