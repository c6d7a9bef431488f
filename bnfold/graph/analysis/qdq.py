"""Reads QuantizeLinear and DequantizeLinear nodes. Whatever looks through them does so here."""

from collections.abc import Iterable

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import QUANTIZERS
from bnfold.graph.proto import NodeProto, text

# The name of every operator that computes on quantized values holds one of these.
_WORDS = ("uantize", "QLinear", "QGemm", "NBits", "Integer", "Bnb4")
# An exporter may narrow the integers, as to 4 bits, between the two nodes.
_ON_INTEGERS = ("Cast", "Clip", "Identity")


def quantized_nodes(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    return [node for node in nodes if any(word in text(node.op_type) for word in _WORDS)]


def is_dequantize(step: Step) -> bool:
    return step.op in QUANTIZERS and step.proto.op_type == "DequantizeLinear"


def rounding_steps(flow: Dataflow, name: str) -> list[Step]:
    """The steps from a QuantizeLinear to the DequantizeLinear that gives `name`. Empty if there are no such."""
    step = flow.step_of(name)
    steps = [step] if step and is_dequantize(step) else []
    while steps and (step := flow.step_of(steps[0].reads[0])):
        steps.insert(0, step)
        if step.op not in _ON_INTEGERS:
            return steps if step.proto.op_type == "QuantizeLinear" else []
    return []


def before_rounding(flow: Dataflow, name: str) -> str:
    """The tensor that `name` is a rounded copy of, or else `name`."""
    while steps := rounding_steps(flow, name):
        name = steps[0].reads[0]
    return name


def after_rounding(flow: Dataflow, names: Iterable[str]) -> dict[str, str]:
    """Each tensor as the next layers get it: after its quantization, which may also do the work of its Relu."""
    rounded = {steps[0].reads[0]: name for name in reversed(flow.producers) if (steps := rounding_steps(flow, name))}
    own, outputs = dict.fromkeys(names), set(flow.outputs)
    return {name: name if name in outputs or rounded.get(name, name) in own else rounded[name] for name in own}


def computing_step(flow: Dataflow, name: str) -> Step | None:
    """The step that computes a tensor, and doesn't only quantize or dequantize it."""
    step = flow.producers.get(before_rounding(flow, name))
    return flow.producers.get(step.reads[0], step) if step and step.op in QUANTIZERS else step
