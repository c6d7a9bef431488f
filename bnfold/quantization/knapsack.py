"""Ranks the quantized tensors as candidates for higher precision, by noise removed per unit of added run time."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array
from bnfold.quantization.noise import Item
from bnfold.quantization.plan import Plan

# A model spends about this share of its time on moving and converting tensors, in addition to its multiply-adds.
_DATA_MOVEMENT_SHARE = 0.1


class Candidate(NamedTuple):
    """A tensor to keep in higher precision, with its predicted cost and effect."""

    item: Item
    # The share of the quantized multiply-adds that it takes out of int8.
    cost: float
    # The predicted share of the worst part's noise that remains once it, and all earlier candidates, are out of int8.
    noise_left: float


def items_of(plan: Plan) -> list[Item]:
    """The tensors that may be kept in higher precision: activations, and the weights of weight-only nodes.

    An integer layer's weights are not listed. They leave int8 only if the layer does, which its input and output
    decide.
    """
    stored = (weight for weights in plan.weight_only.values() for weight in weights)
    return list(dict.fromkeys((*plan.all_int8.sources.values(), *stored)))


def in_order_of_gain(plan: Plan, noise: Mapping[Item, Array], allowed: float) -> Iterator[Candidate]:
    """Yield the candidates for higher precision, greedily taking the one that removes the most noise for its cost.

    `noise` maps each tensor to the noise that it causes in each output part (an output, or a slice of one that is
    measured separately). A part is weighted by how far its total noise exceeds `allowed`.
    """
    network = plan.network
    items = items_of(plan)
    steps = _steps_affected_by(plan, items)
    sizes = np.array([prod(network.shapes[item if isinstance(item, str) else item.name]) for item in items], float)
    zero = np.zeros_like(next(iter(noise.values())))

    # A step in higher precision costs its multiply-adds. It also removes its weights' noise, unless those stay int8.
    work = {
        step: plan.work.get(step, 0.0) / max(1, len(plan.weight_only.get(step, ())))
        for affected in steps.values()
        for step in affected
    }
    total = sum(plan.work.get(step, 0.0) for step in work) or 1
    weights_stay_int8 = 16 in plan.options.rules.integer_widths
    layer_noise = {
        step: noise.get(layer.weight, zero)
        for step, layer in network.layers.items()
        if step in plan.all_int8.bits and not weights_stay_int8
    }
    activations_at: dict[Step, list[int]] = {}
    for index, item in enumerate(items):
        if isinstance(item, str):
            for step in steps[item]:
                activations_at.setdefault(step, []).append(index)
    gains = np.array(
        [
            noise.get(item, zero) + sum(layer_noise.get(step, zero) for step in sorted(steps[item], key=_position))
            for item in items
        ]
    )
    costs = np.array([sum(work[step] for step in sorted(steps[item], key=_position)) / total for item in items])

    noise_left = np.sum(list(noise.values()), 0)
    worst = float(noise_left.max()) or 1
    is_taken = np.zeros(len(items), bool)
    for _ in items:
        excess = (noise_left - allowed).clip(0) if (noise_left > allowed).any() else noise_left.clip(0)
        time_costs = costs.clip(0) + _DATA_MOVEMENT_SHARE * sizes / sizes.sum() + 1e-9
        ratios = np.minimum(gains, excess).clip(0) @ excess / time_costs
        best = int(np.where(is_taken, -1, ratios).argmax())
        noise_left = noise_left - gains[best]
        is_taken[best] = True
        yield Candidate(items[best], max(0.0, float(costs[best])), float(noise_left.max()) / worst)
        # These steps are now in higher precision, so they add no more cost or gain to the items that share them.
        for step in sorted(steps[items[best]] & activations_at.keys(), key=_position):
            others = activations_at.pop(step)
            gains[others] -= layer_noise.get(step, zero)
            costs[others] -= work[step] / total


def _steps_affected_by(plan: Plan, items: Iterable[Item]) -> dict[Item, set[Step]]:
    """For each item, the steps that leave int8 if it is kept in higher precision."""
    steps: dict[Item, set[Step]] = {item: set() for item in items}
    for step, names in plan.all_int8.inputs.items():
        for name in (*names, *plan.all_int8.absorbed.get(step, step).outputs):
            if name in plan.all_int8.sources and (name in names or name in plan.all_int8.written):
                steps[plan.all_int8.sources[name]].add(step)
    for step, weights in plan.weight_only.items():
        for weight in weights:
            steps[weight].add(step)
    return steps


def _position(step: Step) -> int:
    return step.position
