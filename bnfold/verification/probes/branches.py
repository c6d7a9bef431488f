"""Runs the branch that an If's condition does not take."""

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.proto import NodeProto, copied
from bnfold.measuring.pairing.change import Change


def can_swap_branches(change: Change) -> bool:
    """Whether both regions have If nodes, and the same number of them."""
    first, second = (sum(step.op == "If" for step in region.steps) for region in change.regions)
    return first == second > 0


def with_the_other_branch(step: Step) -> list[NodeProto]:
    """The nodes that replace a step so that an If takes its other branch. Any other step stays as it is."""
    if step.op != "If":
        return [step.proto]
    inverted = copied(step.proto)
    inverted.input[0] = f"{step.outputs[0]} (inverted condition)"
    return [NodeProto(op_type="Not", input=step.proto.input[:1], output=inverted.input[:1]), inverted]
