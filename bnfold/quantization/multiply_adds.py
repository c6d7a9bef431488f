"""Counts the work of each layer."""

from math import prod

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import LINEAR, RECURRENT
from bnfold.graph.proto import attribute
from bnfold.quantization.network import Network


def shares_of_work(network: Network) -> dict[Step, float]:
    """Each step's share of the multiply-adds. In a subgraph, whose sizes are unknown, each weight counts once."""
    work = {step: count for step in network.flow.steps if (count := multiply_adds(network, step))}
    total = sum(work.values())
    return {step: count / total for step, count in work.items()}


def multiply_adds(network: Network, step: Step) -> int:
    weights = sum(prod(network.shapes[weight.name]) for weight in network.stored_weights.get(step, ()))
    if step.op not in LINEAR | RECURRENT or not network.shapes.keys() >= {*step.proto.input[:2]}:
        return 0 if step.op == "Gather" else weights
    data, kernel = (network.shapes[name] for name in step.proto.input[:2])
    if step.op in RECURRENT:
        return prod(data[:2]) * (prod(kernel) + prod(network.shapes.get(step.proto.input[2], ())))
    if step.op == "ConvTranspose":
        return prod(data) * prod(kernel[1:])
    depth = prod(kernel[1:]) if step.op == "Conv" else data[0 if attribute(step.proto, "transA") else -1]
    return prod(network.shapes.get(step.outputs[0], (0,))) * depth
