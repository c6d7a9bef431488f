"""Adds a node beside the noisiest tensors whose channels could not be balanced otherwise.

A scale can't cross SiLU, hard-swish, GELU or a normalization. A Mul by one factor for each channel, which starts as
ones, can take the scale off before such an operator, or put one on after it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import NodeProto, attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.channels import followed_channels
from bnfold.quantization.method.ranges import measure_ranges
from bnfold.quantization.method.weights import round_weights
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan

# About this share of a tensor's noise goes when its channels are balanced.
_REMOVED = 0.75


class _Place(NamedTuple):
    """A layer's input or result, and the axis of its channels."""

    tensor: str
    axis: int


def add_factors(plan: Plan, calibration: Calibration) -> Plan:
    """A node is added if it lowers the noise by a larger factor than it raises the time."""
    if not plan.options.rules.runs_float_nodes:  # the Mul's other side would be rounded too
        return plan
    helped: dict[_Place, dict[Item, None]] = defaultdict(dict)
    for place, item in _places(plan):
        helped[place][item] = None
    if not helped:
        return plan
    rounded = round_weights(measure_ranges(plan, calibration.part(0, 0.2)), calibration)
    trials = PlanTrials(rounded, calibration.part(0.2, 1))
    noise = trials.noise_of_each(list(dict.fromkeys(item for items in helped.values() for item in items)))
    left = float(trials.noise_of_all(list(dict.fromkeys((*rounded.ranges, *noise)))).sum())
    gains = {place: _REMOVED * sum(noise[item].sum() for item in helped[place] if item in noise) for place in helped}
    costs, time, axes = plan.time_of_a_node(place.tensor for place in helped), 1.0, {}
    for place in sorted(helped, key=lambda place: -gains[place] / costs[place.tensor]):
        after = max(left - gains[place], (1 - _REMOVED) * left), time + costs[place.tensor]
        if prod(after) < left * time:
            axes[place.tensor], (left, time) = place.axis, after
    return Plan(plan.network.with_model(_with_factors(plan, axes)), plan.options) if axes else plan


def _places(plan: Plan) -> Iterator[tuple[_Place, Item]]:
    """Each with a tensor whose noise it would lower. Weights gain much only if they have one scale."""
    network, full, readers = plan.network, plan.full, plan.full.readers()
    channels = followed_channels(network)[1]
    for step, layer in network.layers.items():
        if step not in full.bits or attribute(step.proto, "transA"):
            continue
        for name in (layer.data, result := full.absorbed.get(step, step).outputs[0]):
            axis = 1 if step.op == "Conv" else len(network.shapes[name]) - 1
            is_free = name in channels.tensors and channels.scale_of[channels.tensors[name]].all()
            if not plan.options.rules.takes_factors(step.op, network.shapes[name]):
                continue
            if not is_free and axis >= 0 and network.shapes[name][axis] > 1:
                names = [name, *(_within_the_activation(plan, readers, name) if name == result else ())]
                items: list[Item] = [full.sources[own] for own in names if own in full.sources]
                yield from ((_Place(name, axis), item) for item in items + [layer.weight] * plan.options.per_tensor)


def _within_the_activation(plan: Plan, readers: Mapping[str, list[Step]], name: str) -> list[str]:
    """What is computed from a layer's result alone, and read by no layer. After a Mul, that is no longer rounded."""
    found = [name]
    for known in found:
        for step in readers.get(known, ()):
            if step not in plan.network.layers and set(plan.full.inputs[step]) <= set(found):
                found += [own for own in step.outputs if own not in found]
    return [own for own in found[1:] if plan.network.layers.keys().isdisjoint(readers.get(own, ()))]


def _with_factors(plan: Plan, axes: Mapping[str, int]) -> Model:
    """A layer's result gets its factors before all of its readers, and any other tensor only before the layers."""
    network, index = plan.network, Index(plan.network.model.editable_copy())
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
