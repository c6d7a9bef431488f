"""Tests the units that an activation holds at zero. Two models agree there whatever those units' weights are.

Both regions run with a slope added below zero, as in a LeakyRelu, so every unit reaches the result. If they then
differ, inputs that turn rare units on are searched for a counterexample.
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

# Constant for all inputs below some value.
_RECTIFIERS = {"Clip", "HardSigmoid", "HardSwish", "Relu", "ThresholdedRelu"}
# A power of two, which rounds nothing.
_SLOPE = 0.25
# With one positive weight among 64, about one sparse input in 170 turns a unit on. So many all miss once in 400 times.
SEARCHED_INPUTS = 1024


def may_hide_units(change: Change) -> bool:
    """Whether both regions rectify their layers' results, and equally often, so that the slope can be added to both."""
    return _rectified(change.original) == _rectified(change.other) > 0


def with_a_slope(step: Step) -> list[NodeProto]:
    """f(x) becomes f(x) + LeakyRelu(x) - Relu(x). A positive factor or another order of the channels passes through."""
    if not _rectifies(step):
        return [step.proto]
    result, nodes = step.outputs[0], [copied(step.proto)]
    data, plain, leaky, positive, negative = (f"{result} ({part})" for part in ("x", "f", "leaky", "relu", "negative"))
    nodes[0].output[0] = plain
    if step.op in _RECTIFIERS:
        data = step.reads[0]
    else:
        nodes.append(layer := copied(step.proto))
        layer.name, layer.domain, layer.op_type, layer.output[0] = "", "", layer.op_type.removeprefix("Fused"), data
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
    """Each tensor with a random share of its values kept, from all down to one, and the others as in `zeros`."""
    for name, value in values.items():
        if is_float(value) and value.size:
            yield name, np.where(rng.random(value.shape) < value.size ** -rng.random(), value, zeros[name])


def _rectifies(step: Step) -> bool:
    return step.op in _RECTIFIERS or (
        step.proto.op_type in LAYERS and attribute(step.proto, "activation") in _RECTIFIERS
    )


def _rectified(region: Region) -> int:
    has_layer = any(step.proto.op_type in LAYERS for step in region.steps)
    return sum(map(_rectifies, region.steps)) if has_layer else 0
