"""Adds a node beside the noisiest tensors whose channels could not be balanced otherwise.

A scale can't cross SiLU, hard-swish, GELU or a normalization. A Mul by one factor for each channel, which starts as
ones, can take the scale off before such an operator, or put one on after it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.index import Index
from bnfold.graph.proto import NodeProto, attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.method.channels import followed_channels
from bnfold.quantization.network import Weight
from bnfold.quantization.noise import Item, NoiseOf
from bnfold.quantization.plan import Plan

# About this share of a tensor's noise goes when its channels are balanced.
_REMOVED = 0.75
# Factors need another calibration, which is not worth less than this share of the noise, or half a decibel.
_LEAST_GAIN = 0.1


class Place(NamedTuple):
    """A layer's input or result, and the axis of its channels."""

    tensor: str
    axis: int


def places_for_factors(float_plan: Plan, plan: Plan, noise_of: NoiseOf, may_stay: float | None) -> tuple[Place, ...]:
    """Where `float_plan` should get factors, judged by the noise in `plan`, which was calibrated from it.

    A node is worth adding if it lowers the final noise by a larger factor than it raises the time. `may_stay` is the
    share of the noise that a goal allows, and no node is added once that is reached.
    """
    helped: dict[Place, dict[Item, None]] = defaultdict(dict)
    # Without float nodes, the Mul's other side would be rounded too.
    if plan.options.rules.runs_float_nodes:
        for place, item in _places(float_plan, plan):
            helped[place][item] = None
    if not helped:
        return ()
    noise = noise_of(str) | (noise_of(Weight) if plan.options.per_tensor else {})
    total = float(sum(by_part.sum() for by_part in noise.values()))
    gains = {place: _REMOVED * sum(noise[item].sum() for item in helped[place] if item in noise) for place in helped}
    costs = float_plan.time_of_a_node(place.tensor for place in helped)
    # With a goal, later steps bring the noise down to what it allows. Without one, factors everywhere would leave this.
    allowed = total * (1 - _REMOVED if may_stay is None else may_stay)
    excess = total - allowed
    chosen, removed = [], 0.0
    for place in sorted(helped, key=lambda place: -gains[place] / costs[place.tensor]):
        if removed < excess and gains[place] > allowed * costs[place.tensor] / (1 + costs[place.tensor]):
            chosen.append(place)
            removed += gains[place]
    return tuple(chosen) if removed > min(_LEAST_GAIN * total, excess) else ()


def _places(float_plan: Plan, plan: Plan) -> Iterator[tuple[Place, Item]]:
    """Each place in `float_plan`, with each tensor of `plan` whose noise it would lower.

    The two plans have the same layers, and may have other names for their tensors. Weights gain much only if they have
    one scale.
    """
    network, readers = float_plan.network, plan.full.readers()
    channels = followed_channels(network)[1]
    for layer, calibrated in zip(network.layers.values(), plan.network.layers.values(), strict=True):
        step = layer.step
        if step not in float_plan.full.bits or attribute(step.proto, "transA"):
            continue
        result = _result_of(plan, calibrated.step)
        for name, rounded in (
            (layer.data, [calibrated.data]),
            (_result_of(float_plan, step), [result, *_within_the_activation(plan, readers, result)]),
        ):
            shape = network.shapes[name]
            axis = 1 if step.op == "Conv" else len(shape) - 1
            is_free = name in channels.tensors and channels.scale_of[channels.tensors[name]].all()
            if plan.options.rules.takes_factors(step.op, shape) and not is_free and axis >= 0 and shape[axis] > 1:
                items: list[Item] = [plan.full.sources[tensor] for tensor in rounded if tensor in plan.full.sources]
                items += [calibrated.weight] if plan.options.per_tensor else []
                yield from ((Place(name, axis), item) for item in items)


def _result_of(plan: Plan, layer: Step) -> str:
    return plan.full.absorbed.get(layer, layer).outputs[0]


def _within_the_activation(plan: Plan, readers: Mapping[str, list[Step]], name: str) -> list[str]:
    """What is computed from a layer's result alone, and read by no layer. After a Mul, that is no longer rounded."""
    found = [name]
    for known in found:
        for step in readers.get(known, ()):
            if step not in plan.network.layers and set(plan.full.inputs[step]) <= set(found):
                found += [own for own in step.outputs if own not in found]
    return [own for own in found[1:] if plan.network.layers.keys().isdisjoint(readers.get(own, ()))]


def with_factors(plan: Plan, places: Sequence[Place]) -> Plan:
    """A layer's result gets its factors before all of its readers, and any other tensor only before the layers."""
    if not places:
        return plan
    network, index = plan.network, Index(plan.network.model.editable_copy())
    graph = index.root
    for name, axis in dict(places).items():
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
    return Plan(network.with_model(index.model), plan.options)
