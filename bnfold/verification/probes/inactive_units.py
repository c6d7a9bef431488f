"""Tests the weights of units (neurons) that an activation such as Relu holds at zero, where any two models would agree.

Both regions run with a slope added below zero, as in a LeakyRelu, so that every unit affects the result. If they then
differ, a counterexample is searched for among inputs that turn rarely active units on.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bnfold.graph.analysis.dataflow import Region, Step
from bnfold.graph.analysis.operators import LAYERS
from bnfold.graph.dtypes import is_float
from bnfold.graph.proto import NodeProto, attribute, copied, set_attribute
from bnfold.measuring.pairing.change import Change
from bnfold.runtime.engine import Values

# Activations that are constant for all inputs below some value.
_RECTIFIERS = {"Clip", "HardSigmoid", "HardSwish", "Relu", "ThresholdedRelu"}
# The slope is a power of two, so that it adds no rounding error.
_SLOPE = 0.25
# The number of sparse inputs to try. If one of a unit's 64 weights is positive, about one input in 170 turns it on, and
# the chance that this many all miss is 1 in 400.
SEARCHED_INPUTS = 1024


def may_hide_units(change: Change) -> bool:
    """Whether both regions have a node with weights, and equally many Relu-like activations to add the slope to."""
    return _rectifier_count(change.original) == _rectifier_count(change.other) > 0


def with_a_slope(step: Step) -> list[NodeProto]:
    """The nodes that replace a rectifier f(x) with f(x) + LeakyRelu(x) - Relu(x). Any other step stays as it is.

    The added term commutes with a positive factor and with reordering the channels, so equivalent regions still agree.
    """
    if not _rectifies(step):
        return [step.proto]
    result = step.outputs[0]
    nodes = [copied(step.proto)]
    data, plain, leaky, positive, negative = (f"{result} ({part})" for part in ("x", "f", "leaky", "relu", "negative"))
    nodes[0].output[0] = plain
    if step.op in _RECTIFIERS:
        data = step.reads[0]
    else:
        # A fused layer hides its activation's input, so a copy without the activation computes that.
        nodes.append(layer := copied(step.proto))
        layer.name = layer.domain = ""
        layer.op_type = layer.op_type.removeprefix("Fused")
        layer.output[0] = data
        for name in [setting.name for setting in layer.attribute if setting.name.startswith("activation")]:
            set_attribute(layer, name, None)
    nodes.append(NodeProto(op_type="LeakyRelu", input=[data], output=[leaky]))
    set_attribute(nodes[-1], "alpha", _SLOPE)
    return [
        *nodes,
        NodeProto(op_type="Relu", input=[data], output=[positive]),
        NodeProto(op_type="Sub", input=[leaky, positive], output=[negative]),
        NodeProto(op_type="Add", input=[plain, negative], output=[result]),
    ]


def sparse_versions(values: Values, zeros: Values, rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    """Yield a sparse version of each float tensor, by replacing random elements with those of `zeros`.

    The number of values kept is random, and ranges from about one to all of them.
    """
    for name, value in values.items():
        if is_float(value) and value.size:
            yield name, np.where(rng.random(value.shape) < value.size ** -rng.random(), value, zeros[name])


def _rectifies(step: Step) -> bool:
    """Whether a step is a rectifier, or a layer with one fused in."""
    return step.op in _RECTIFIERS or (
        step.proto.op_type in LAYERS and attribute(step.proto, "activation") in _RECTIFIERS
    )


def _rectifier_count(region: Region) -> int:
    """The number of rectifiers in a region, or 0 if it has no layer."""
    has_layer = any(step.proto.op_type in LAYERS for step in region.steps)
    return sum(map(_rectifies, region.steps)) if has_layer else 0
