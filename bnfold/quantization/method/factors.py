"""Adds per-channel Mul nodes ("factors") next to noisy tensors whose channels can't be balanced otherwise.

Balancing rescales a channel in one layer and undoes that in the next, which is impossible if SiLU, hard-swish, GELU or
a normalization lies between them. A Mul gives it another place to do so: between the layer and that operator. The
factors start as ones, and balancing sets them.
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
from bnfold.quantization.method.channels import traced_channels
from bnfold.quantization.network import Weight
from bnfold.quantization.noise import Item, NoiseOf
from bnfold.quantization.plan import Plan

# Balancing a tensor's channels removes about this share of its noise.
_NOISE_REMOVED = 0.75
# Adding factors means calibrating again, which is worthwhile only if it removes this share of the noise (0.5 dB).
_LEAST_GAIN = 0.1
# Networks with SiLU or hard-swish start up to 15 dB short of a usable figure.
_USUAL_ALLOWED_SHARE = 0.03


class Place(NamedTuple):
    """Where factors can be added: a layer's input or output, and its channel axis."""

    tensor: str
    axis: int


def places_for_factors(
    float_plan: Plan, plan: Plan, noise_of: NoiseOf, allowed_share: float | None
) -> tuple[Place, ...]:
    """Choose where to add factors to `float_plan`, from the noise in `plan`, which is its calibrated version.

    A Mul is worth adding if it lowers the product of the final noise and the run time. `allowed_share` is the noise
    that the goal allows, divided by the current noise. No more are added once the predicted noise is that low.
    """
    helped: dict[Place, dict[Item, None]] = defaultdict(dict)
    # On a target without float nodes, the Mul's unbalanced side would be quantized too, and nothing would be gained.
    if plan.options.rules.runs_float_nodes:
        for place, item in _places(float_plan, plan):
            helped[place][item] = None
    if not helped:
        return ()
    noise = noise_of(str) | (noise_of(Weight) if plan.options.per_tensor else {})
    total = float(sum(by_part.sum() for by_part in noise.values()))
    gains = {
        place: _NOISE_REMOVED * sum(noise[item].sum() for item in helped[place] if item in noise) for place in helped
    }
    costs = float_plan.elementwise_node_cost(place.tensor for place in helped)
    # The final noise: what the goal allows or, without a goal in dB, what a goal would be likely to allow.
    allowed = total * (_USUAL_ALLOWED_SHARE if allowed_share is None else allowed_share)
    excess = total - allowed
    chosen = []
    removed = 0.0
    for place in sorted(helped, key=lambda place: -gains[place] / costs[place.tensor]):
        if removed < excess and gains[place] > allowed * costs[place.tensor] / (1 + costs[place.tensor]):
            chosen.append(place)
            removed += gains[place]
    return tuple(chosen) if removed > min(_LEAST_GAIN * total, excess) else ()


def _places(float_plan: Plan, plan: Plan) -> Iterator[tuple[Place, Item]]:
    """Yield (place, tensor) pairs: a place for factors in `float_plan`, and a tensor of `plan` that they would help.

    The two plans have the same layers, but their tensors may have different names. Weights are included only with
    --per-tensor, since per-channel weights gain little.
    """
    network = float_plan.network
    readers = plan.all_int8.readers()
    channels = traced_channels(network)[1]
    for layer, calibrated in zip(network.layers.values(), plan.network.layers.values(), strict=True):
        step = layer.step
        if step not in float_plan.all_int8.bits or attribute(step.proto, "transA"):
            continue
        result = _result_of(plan, calibrated.step)
        for name, rounded in (
            (layer.data, [calibrated.data]),
            (_result_of(float_plan, step), [result, *_within_the_activation(plan, readers, result)]),
        ):
            shape = network.shapes[name]
            axis = 1 if step.op == "Conv" else len(shape) - 1
            can_be_balanced = name in channels.tensors and channels.scale_of[channels.tensors[name]].all()
            if (
                plan.options.rules.takes_factors(step.op, shape)
                and not can_be_balanced
                and axis >= 0
                and shape[axis] > 1
            ):
                items: list[Item] = [
                    plan.all_int8.sources[tensor] for tensor in rounded if tensor in plan.all_int8.sources
                ]
                items += [calibrated.weight] if plan.options.per_tensor else []
                yield from ((Place(name, axis), item) for item in items)


def _result_of(plan: Plan, layer: Step) -> str:
    return plan.all_int8.absorbed.get(layer, layer).outputs[0]


def _within_the_activation(plan: Plan, readers: Mapping[str, list[Step]], name: str) -> list[str]:
    """The intermediate tensors of the activation function that follows `name`, such as Sigmoid(x) in x * Sigmoid(x).

    Once factors are added at `name`, these tensors are no longer quantized.
    """
    found = [name]
    for known in found:
        for step in readers.get(known, ()):
            if step not in plan.network.layers and set(plan.all_int8.inputs[step]) <= set(found):
                found += [tensor for tensor in step.outputs if tensor not in found]
    return [tensor for tensor in found[1:] if plan.network.layers.keys().isdisjoint(readers.get(tensor, ()))]


def with_factors(plan: Plan, places: Sequence[Place]) -> Plan:
    """Insert a Mul by ones at each place.

    If the tensor is a layer's output, all of its readers are rewired to the Mul. Otherwise only the quantized layers
    among its readers are.
    """
    if not places:
        return plan
    network = plan.network
    index = Index(network.model.editable_copy())
    graph = index.root
    for name, axis in dict(places).items():
        readers = network.readers(name)
        shape = network.shapes[name]
        if (plan.all_int8.written.get(name) or network.flow.producers.get(name)) not in network.layers:
            readers = [step for step in readers if step in network.layers and step in plan.all_int8.bits]
        served = {step.outputs[0] for step in readers}
        if uses := [
            (node, position) for node, position in graph.uses(name) if node.graph is graph and node.output in served
        ]:
            ones = InMemory(np.ones((shape[axis], *[1] * (len(shape) - 1 - axis)), np.float32), FLOAT)
            factors = graph.add_constant(ones, name, "factors")
            scaled = index.derived(name, "scaled")
            graph.insert_before(
                min(node for node, _ in uses), NodeProto(op_type="Mul", input=[name, factors], output=[scaled])
            )
            for node, position in uses:
                graph.set_input(node, position, scaled)
    index.commit()
    return Plan(network.with_model(index.model), plan.options)
