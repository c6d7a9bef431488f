"""Recognizes QuantizeLinear and DequantizeLinear pairs, and finds the tensors on either side of them."""

from collections.abc import Iterable

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import QUANTIZERS
from bnfold.graph.proto import NodeProto, text

# The op_type of every operator that works on quantized values contains one of these strings.
_WORDS = ("uantize", "QLinear", "QGemm", "NBits", "Integer", "Bnb4")
# These may stand between the two nodes of a pair, for example where an exporter narrows the integers to 4 bits.
_ON_INTEGERS = ("Cast", "Clip", "Identity")


def quantized_nodes(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    return [node for node in nodes if any(word in text(node.op_type) for word in _WORDS)]


def is_dequantize(step: Step) -> bool:
    return step.op in QUANTIZERS and step.proto.op_type == "DequantizeLinear"


def rounding_steps(flow: Dataflow, name: str) -> list[Step]:
    """The steps from a QuantizeLinear to the DequantizeLinear that produces `name`, or none if it has no such pair."""
    step = flow.step_of(name)
    steps = [step] if step and is_dequantize(step) else []
    while steps and (step := flow.step_of(steps[0].reads[0])):
        steps.insert(0, step)
        if step.op not in _ON_INTEGERS:
            return steps if step.proto.op_type == "QuantizeLinear" else []
    return []


def before_rounding(flow: Dataflow, name: str) -> str:
    """The tensor that was quantized and dequantized to give `name`, or `name` itself if there is none."""
    while steps := rounding_steps(flow, name):
        name = steps[0].reads[0]
    return name


def after_rounding(flow: Dataflow, names: Iterable[str]) -> dict[str, str]:
    """Map each tensor to its quantized and dequantized copy, which is what the next layers read.

    The copy may lack the negative values, since quantizers drop a Relu and let the quantization range clip at 0. A
    tensor maps to itself if it has no such copy, if it is a graph output, or if its copy is among `names` too.
    """
    rounded = {steps[0].reads[0]: name for name in reversed(flow.producers) if (steps := rounding_steps(flow, name))}
    wanted = dict.fromkeys(names)
    outputs = set(flow.outputs)
    return {name: name if name in outputs or rounded.get(name, name) in wanted else rounded[name] for name in wanted}


def computing_step(flow: Dataflow, name: str) -> Step | None:
    """The step that computes a tensor's values, looking through QuantizeLinear and DequantizeLinear."""
    step = flow.producers.get(before_rounding(flow, name))
    return flow.producers.get(step.reads[0], step) if step and step.op in QUANTIZERS else step
