"""Adds a node beside the noisiest tensors whose channels could not be balanced otherwise.

A scale can't cross SiLU, hard-swish, GELU or a normalization. A Mul by one factor for each channel, which starts as
ones, can take the scale off before such an operator, or put one on after it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.analysis.dataflow import Step
from bnfold.equalization.network import Network as Channels
from bnfold.model.dtypes import FLOAT
from bnfold.model.graph import Index
from bnfold.model.proto import NodeProto, attribute
from bnfold.model.stored import Model
from bnfold.model.tensors import InMemory
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.channels import followed_channels
from bnfold.quantization.multiply_adds import multiply_adds
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan
from bnfold.quantization.preparation import editable_copy
from bnfold.quantization.ranges import measure_ranges
from bnfold.quantization.weights import round_weights

# A tensor that causes less of the noise than this gets no node.
_LEAST_SHARE = 0.002
# An elementwise operator takes about as long for each value as an int8 layer takes for this many multiply-adds.
_MULTIPLY_ADDS_FOR_A_VALUE = 50
# The nodes may add this share to the model's time, by that estimate.
_MOST_TIME = 0.3


class _Place(NamedTuple):
    """A layer's input or result, and the axis of its channels. Without an axis, it is the result of a Relu6."""

    tensor: str
    axis: int | None


def add_factors(plan: Plan, calibration: Calibration) -> Plan:
    # An NPU would round the Mul's other side too.
    if plan.options.rules.quantizes == "everything":
        return plan
    helped: dict[_Place, dict[Item, None]] = defaultdict(dict)
    for place, item in _places(plan, followed_channels(plan.network)[1]):
        helped[place][item] = None
    if not helped:
        return plan
    rounded = round_weights(measure_ranges(plan, calibration.part(0, 0.2)), calibration)
    trials = PlanTrials(rounded, calibration.part(0.2, 1))
    noise = trials.noise_of_each(list(dict.fromkeys(item for items in helped.values() for item in items)))
    least = (
        _LEAST_SHARE
        * trials.noise_of_all([*rounded.ranges, *(item for item in noise if item in rounded.weights)]).sum()
    )
    gains = {place: sum(float(noise[item].sum()) for item in items if item in noise) for place, items in helped.items()}
    chosen = _affordable(plan, {place: gain for place, gain in gains.items() if gain > least})
    if axes := {place.tensor: place.axis for place in chosen if place.axis is not None}:
        plan = Plan(plan.network.with_model(_with_factors(plan, axes)), plan.options)
    return replace(plan, ceilings_by_channel=frozenset(place.tensor for place in chosen if place.axis is None))


def _places(plan: Plan, channels: Channels) -> Iterator[tuple[_Place, Item]]:
    """Each with a tensor whose noise it would lower. Weights gain much only if they have one scale."""
    network, full, per_tensor = plan.network, plan.full, plan.options.per_tensor
    ceilings, readers = {crossing.node.output for crossing in channels.crossings}, full.readers()
    for step, layer in network.layers.items():
        if step not in full.bits or attribute(step.proto, "transA"):
            continue
        for name in (layer.data, result := full.absorbed.get(step, step).outputs[0]):
            axis = 1 if step.op == "Conv" else len(network.shapes[name]) - 1
            if axis < 0 or network.shapes[name][axis] == 1:
                continue
            if name not in channels.tensors or not channels.scale_of[channels.tensors[name]].all():
                names = [name, *(_within_the_activation(plan, readers, name) if name == result else ())]
                items: list[Item] = [full.sources[own] for own in names if own in full.sources]
                yield from ((_Place(name, axis), item) for item in items + [layer.weight] * per_tensor)
            elif per_tensor and (source := full.sources.get(name, name)) in ceilings:
                yield _Place(source, None), layer.weight


def _within_the_activation(plan: Plan, readers: Mapping[str, list[Step]], name: str) -> list[str]:
    """What is computed from a layer's result alone, and read by no layer. After a Mul, that is no longer rounded."""
    found = [name]
    for known in found:
        for step in readers.get(known, ()):
            if step not in plan.network.layers and set(plan.full.inputs[step]) <= set(found):
                found += [own for own in step.outputs if own not in found]
    return [own for own in found[1:] if plan.network.layers.keys().isdisjoint(readers.get(own, ()))]


def _affordable(plan: Plan, gains: Mapping[_Place, float]) -> list[_Place]:
    network = plan.network
    values = sum(prod(network.shapes[name]) for name in plan.full.sources)
    left = _MOST_TIME * (values + sum(multiply_adds(network, step) for step in plan.work) / _MULTIPLY_ADDS_FOR_A_VALUE)
    sizes, chosen = {place: max(1, prod(network.shapes[place.tensor])) for place in gains}, []
    for place in sorted(gains, key=lambda place: -gains[place] / sizes[place]):
        if left > 0:
            chosen.append(place)
            left -= sizes[place]
    return chosen


def _with_factors(plan: Plan, axes: Mapping[str, int]) -> Model:
    """A layer's result gets its factors before all of its readers, and any other tensor only before the layers."""
    network, index = plan.network, Index(editable_copy(plan.network.model))
    graph = index.root
    for name, axis in axes.items():
        readers, shape = network.readers(name), network.shapes[name]
        if (plan.full.written.get(name) or network.flow.producers.get(name)) not in network.layers:
            readers = [step for step in readers if step in network.layers and step in plan.full.bits]
        served = {step.outputs[0] for step in readers}
        if uses := [(node, at) for node, at in graph.uses(name) if node.graph is graph and node.output in served]:
            ones = InMemory(np.ones((shape[axis], *[1] * (len(shape) - 1 - axis)), np.float32), FLOAT)
            factors, scaled = graph.add_constant(ones, name, "factors"), index.derived(name, "scaled")
            graph.insert_before(
                min(node for node, _ in uses), NodeProto(op_type="Mul", input=[name, factors], output=[scaled])
            )
            for node, at in uses:
                graph.set_input(node, at, scaled)
    index.commit()
    return index.model
