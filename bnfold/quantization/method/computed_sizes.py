"""Finds the tensors whose values decide the size of a later layer's input, as a speech model's durations do.

The smallest error in such a tensor may add or drop a frame, and then the result no longer lines up.
"""

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.operators import SHAPE_INPUTS
from bnfold.measuring.ends import steps_after_the_layers

# The inputs, by position, whose values give the size of the result.
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Slice": (1, 2),
    "Tile": (1,),
}


def deciding_a_size(flow: Dataflow) -> dict[str, str]:
    """Each such tensor, with the reason why it stays in float. What follows the last layer is measured before it."""
    after_the_layers, reasons = set(steps_after_the_layers(flow)), dict[str, str]()
    for step in reversed(flow.steps):
        inputs = {at: name for at, name in enumerate(step.proto.input) if (step.op, at) not in SHAPE_INPUTS}
        if reason := next((reasons[name] for name in step.outputs if name in reasons), None):
            reasons |= dict.fromkeys(inputs.values(), reason)
        elif step not in after_the_layers:
            sizes = [name for at, name in inputs.items() if at in _SIZE_INPUTS.get(step.op, ())]
            reasons |= dict.fromkeys(sizes, f"its result decides the size of {step}, which rounding would change")
    return reasons
