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
    """An integer tensor that stands for one of the original's float tensors, with its scale and zero point."""

    name: str
    scale: float
    zero_point: int
    is_rescaled: bool

    def as_floats(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return (value.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


def integer_tensors(original: Dataflow, other: Dataflow, paired: set[str]) -> dict[str, IntegerTensor]:
    """Find the second model's integer tensors, keyed by the names of the original's tensors that they stand for."""
    found = {}
    for name in other.producers:
        if not (isinstance(name, str) and name.endswith(QUANTIZED) and (parameters := _parameters(other, name))):
            continue
        float_name = name.removesuffix(QUANTIZED)
        source = float_name if float_name in original.producers else before_equalizing(float_name)
        if source not in original.producers:
            continue
        # If the quantizer dropped a Relu or Clip, the integer range does the clipping, so the tensor stands for the
        # activation's output.
        activation = _sole_activation(original, source)
        if activation and not _is_computed(other, activation):
            source = activation
        if source not in paired:
            found[source] = IntegerTensor(name, *parameters, is_rescaled=float_name not in original.producers)
    return found


def _parameters(flow: Dataflow, name: str) -> tuple[float, int] | None:
    """Find an integer tensor's scale and zero point, which every quantized operator takes right after the tensor."""
    pending = [name]
    while pending:
        for step in flow.consumers.get(tensor := pending.pop(), ()):
            index = step.reads.index(tensor)
            stored = [flow.stored[read] for read in step.reads[index + 1 : index + 3] if read in flow.stored]
            if len(stored) == 2 and stored[0].data_type in FLOATS:
                scale, zero_point = (flow.model.tensor(proto) for proto in stored)
                if scale and zero_point and scale.array().size == 1:
                    return float(scale.array().item()), int(zero_point.array().item())
            elif step.op in REARRANGING | {"MaxPool"}:
                pending.append(step.outputs[0])
    return None


def _sole_activation(flow: Dataflow, name: str) -> str | None:
    """The output of the Relu or Clip that is a tensor's only reader, or None."""
    steps = flow.consumers.get(name, [])
    return steps[0].outputs[0] if len(steps) == 1 and steps[0].op in ("Clip", "Relu") else None


def _is_computed(flow: Dataflow, name: str) -> bool:
    """Whether the model computes this tensor, in float or in integers."""
    return any(candidate in flow.producers for candidate in (name, f"{name}{QUANTIZED}"))
