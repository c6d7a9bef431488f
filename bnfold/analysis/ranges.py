"""The values that an inner tensor can take, judging by the operators that make it."""

from math import inf, sqrt

from bnfold.analysis.dataflow import Flow, Step
from bnfold.analysis.hints import VALUE_KEEPING
from bnfold.model.proto import attribute

Range = tuple[float, float]

ANY: Range = (-inf, inf)
_FIXED: dict[str, Range] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization"), ANY),
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Softplus"), (0, inf)),
    **dict.fromkeys(("Cos", "Erf", "LpNormalization", "Sin", "Softsign", "Tanh"), (-1, 1)),
    "LogSoftmax": (-inf, 0),
}
_WITHIN_INPUT = VALUE_KEEPING | {
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("DepthToSpace", "Dropout", "Gather", "SpaceToDepth", "Split", "Tile"),
}
_LOOK_BACK = 6


def value_range(flow: Flow, name: str, depth: int = _LOOK_BACK) -> Range | None:
    """Bounds that hold for every input of the model; None if the tensor may well have bounds that are not known."""
    if flow.is_constant(name):
        value = _scalar(flow, name)
        return None if value is None else (value, value)
    step = flow.producers.get(name)
    if step is None:
        return ANY if flow.graph is flow.model.proto.graph else None
    if step.op in _FIXED or not depth or not step.proto.input:
        return _FIXED.get(step.op)
    first = value_range(flow, step.proto.input[0], depth - 1)
    low, high = first or ANY
    if step.op in _WITHIN_INPUT:
        return first
    if step.op in ("Relu", "Clip"):
        floor, ceiling = (0, inf) if step.op == "Relu" else _clip_bounds(flow, step)
        return min(max(low, floor), ceiling), min(max(high, floor), ceiling)
    if step.op == "Sqrt":
        return sqrt(max(low, 0)), sqrt(max(high, 0))
    if step.op == "Mul" and len(set(step.reads)) == 1:
        return 0, inf
    second = (
        value_range(flow, step.reads[1], depth - 1) if step.op in ("Add", "Max", "Min") and step.reads[1:] else None
    )
    if first is None or second is None:
        return None
    if step.op == "Add":
        return low + second[0], high + second[1]
    choose = max if step.op == "Max" else min
    return choose(low, second[0]), choose(high, second[1])


def _clip_bounds(flow: Flow, step: Step) -> Range:
    given = [_scalar(flow, name) for name in (*step.proto.input, "", "")[1:3]]
    return (
        attribute(step.proto, "min", -inf) if given[0] is None else given[0],
        attribute(step.proto, "max", inf) if given[1] is None else given[1],
    )


def _scalar(flow: Flow, name: str) -> float | None:
    stored = flow.stored_behind(name)
    tensor = flow.model.tensor(stored) if stored is not None and set(stored.dims) <= {1} else None
    return float(tensor.array().reshape(())) if tensor else None
