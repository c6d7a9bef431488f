"""Orders the quantized tensors by the noise that each removes in higher precision, for the time that it costs."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array
from bnfold.quantization.noise import Item
from bnfold.quantization.plan import Plan

# Besides its multiply-adds, a model spends about this share of its time moving and converting tensors.
_MOVING = 0.1


class Candidate(NamedTuple):
    item: Item
    # The share that it takes of all the work that is quantized.
    cost: float
    # The share of the worst part's noise that is predicted to be left without this item and those before it.
    noise_left: float


def items_of(plan: Plan) -> list[Item]:
    """What may stay in higher precision. A layer's weights do so together with its input or its output."""
    stored = (weight for weights in plan.weights_alone.values() for weight in weights)
    return list(dict.fromkeys((*plan.full.sources.values(), *stored)))


def in_order_of_gain(plan: Plan, noise: Mapping[Item, Array], allowed: float) -> Iterator[Candidate]:
    """All items, in the order in which to keep them in higher precision.

    `noise` has a value for each part of the outputs. A part counts by how far it is over the `allowed` noise.
    """
    items, network = items_of(plan), plan.network
    steps: dict[Item, set[Step]] = {item: set() for item in items}
    for step, names in plan.full.inputs.items():
        for name in (*names, *plan.full.absorbed.get(step, step).outputs):
            if name in plan.full.sources and (name in names or name in plan.full.written):
                steps[plan.full.sources[name]].add(step)
    for step, weights in plan.weights_alone.items():
        for weight in weights:
            steps[weight].add(step)
    sizes = np.array([prod(network.shapes[item if isinstance(item, str) else item.name]) for item in items], float)
    zero = np.zeros_like(next(iter(noise.values())))
    # What each step costs and gains in higher precision, and the items that take it there.
    work = {
        step: plan.work.get(step, 0.0) / max(1, len(plan.weights_alone.get(step, ())))
        for own in steps.values()
        for step in own
    }
    total = sum(plan.work.get(step, 0.0) for step in work) or 1
    keeps_weights = 16 in plan.options.rules.integer_widths
    layer_noise = {
        step: noise.get(layer.weight, zero)
        for step, layer in network.layers.items()
        if step in plan.full.bits and not keeps_weights
    }
    touched: dict[Step, list[int]] = {}
    for at, item in enumerate(items):
        for step in steps[item] if isinstance(item, str) else ():
            touched.setdefault(step, []).append(at)
    gains = np.array(
        [
            noise.get(item, zero) + sum(layer_noise.get(step, zero) for step in sorted(steps[item], key=_position))
            for item in items
        ]
    )
    costs = np.array([sum(work[step] for step in sorted(steps[item], key=_position)) / total for item in items])
    left, is_taken = np.sum(list(noise.values()), 0), np.zeros(len(items), bool)
    worst = float(left.max()) or 1
    for _ in items:
        excess = (left - allowed).clip(0) if (left > allowed).any() else left.clip(0)
        ratios = np.minimum(gains, excess).clip(0) @ excess / (costs.clip(0) + _MOVING * sizes / sizes.sum() + 1e-9)
        best = int(np.where(is_taken, -1, ratios).argmax())
        left, is_taken[best] = left - gains[best], True
        yield Candidate(items[best], max(0.0, float(costs[best])), float(left.max()) / worst)
        for step in sorted(steps[items[best]] & touched.keys(), key=_position):
            others = touched.pop(step)
            gains[others] -= layer_noise.get(step, zero)
            costs[others] -= work[step] / total


def _position(step: Step) -> int:
    return step.position
