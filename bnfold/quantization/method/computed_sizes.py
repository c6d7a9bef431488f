"""Finds the tensors whose values decide the shape of a later layer's input, such as durations in text-to-speech.

The smallest error in such a tensor may add or drop a frame, and then the output no longer lines up with the original's.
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
    """Map each tensor whose values decide a later shape to the reason why it stays in float, for the report.

    Shapes that are computed after the last layer are ignored, since accuracy is measured before those nodes.
    """
    after_the_layers = set(steps_after_the_layers(flow))
    reasons: dict[str, str] = {}
    for step in reversed(flow.steps):
        inputs = {
            position: name for position, name in enumerate(step.proto.input) if (step.op, position) not in SHAPE_INPUTS
        }
        if reason := next((reasons[name] for name in step.outputs if name in reasons), None):
            reasons |= dict.fromkeys(inputs.values(), reason)
        elif step not in after_the_layers:
            sizes = [name for position, name in inputs.items() if position in _SIZE_INPUTS.get(step.op, ())]
            reasons |= dict.fromkeys(sizes, f"its result decides the size of {step}, which rounding would change")
    return reasons
