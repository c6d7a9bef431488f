"""Finds the tensors that a model in operator form, with nodes such as QLinearConv, holds only as integers."""

from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.operators import REARRANGING
from bnfold.graph.dtypes import FLOATS
from bnfold.paths import before_equalizing

# In operator form, onnxruntime's quantizer gives this suffix to the integers that stand for a tensor.
QUANTIZED = "_quantized"


class IntegerTensor(NamedTuple):
    name: str
    scale: float
    zero_point: int
    is_rescaled: bool

    def as_floats(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return (value.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


def integer_tensors(original: Dataflow, other: Dataflow, paired: set[str]) -> dict[str, IntegerTensor]:
    """By the original's names."""
    found = {}
    for name in other.producers:
        if not (isinstance(name, str) and name.endswith(QUANTIZED) and (parameters := _parameters(other, name))):
            continue
        own = name.removesuffix(QUANTIZED)
        source = own if own in original.producers else before_equalizing(own)
        if source not in original.producers:
            continue
        # The range of the integers does the work of a Relu that the quantizer dropped.
        activation = _sole_activation(original, source)
        if activation and not _is_computed(other, activation):
            source = activation
        if source not in paired:
            found[source] = IntegerTensor(name, *parameters, is_rescaled=own not in original.producers)
    return found


def _parameters(flow: Dataflow, name: str) -> tuple[float, int] | None:
    """Every quantized operator takes a tensor's scale and zero point right after the tensor."""
    pending = [name]
    while pending:
        for step in flow.consumers.get(tensor := pending.pop(), ()):
            at = step.reads.index(tensor)
            stored = [flow.stored[read] for read in step.reads[at + 1 : at + 3] if read in flow.stored]
            if len(stored) == 2 and stored[0].data_type in FLOATS:
                scale, zero_point = (flow.model.tensor(proto) for proto in stored)
                if scale and zero_point and scale.array().size == 1:
                    return float(scale.array().item()), int(zero_point.array().item())
            elif step.op in REARRANGING | {"MaxPool"}:
                pending.append(step.outputs[0])
    return None


def _sole_activation(flow: Dataflow, name: str) -> str | None:
    steps = flow.consumers.get(name, [])
    return steps[0].outputs[0] if len(steps) == 1 and steps[0].op in ("Clip", "Relu") else None


def _is_computed(flow: Dataflow, name: str) -> bool:
    """Whether the model has an activation of its own for this tensor."""
    return any(spelling in flow.producers for spelling in (name, f"{name}{QUANTIZED}"))
