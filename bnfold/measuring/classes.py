"""Tells which outputs hold class scores or class numbers, and counts how often two models choose the same class."""

import re
from typing import Literal

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.operators import (
    ARITHMETIC,
    GLOBAL_POOLS,
    LAYER_NORMS,
    LAYERS,
    POOLS,
    QUANTIZERS,
    REARRANGING,
)
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text

Kind = Literal["scores", "embedding", "unknown"]

PROBABILITIES = {"LogSoftmax", "Sigmoid", "Softmax"}
_NAMES: dict[Kind, re.Pattern[str]] = {
    "scores": re.compile(r"logit|prob|score", re.IGNORECASE),
    "embedding": re.compile(r"embed|feature|hidden|latent|pooler", re.IGNORECASE),
}
# With one computed input, their result is of that input's kind.
_KEEP_THE_KIND = (
    REARRANGING | QUANTIZERS | POOLS | GLOBAL_POOLS | ARITHMETIC | {"BatchNormalization", "Cast", "Dropout"}
)
_KEEP_THE_KIND |= {"ReduceMax", "ReduceMean", "ReduceSum"}
# The Div has two computed inputs here: it divides by a norm, or by the number of tokens.
_NORMALIZING = LAYER_NORMS | {"Div", "LpNormalization"}


def kind_of(flow: Dataflow, output: str) -> Kind:
    """By the output's name, or else by the last operator that does more than move, pool or scale its values."""
    for kind, pattern in _NAMES.items():
        if pattern.search(text(output)):
            return kind
    step = flow.producers.get(output)
    while step and step.op in _KEEP_THE_KIND:
        computed = [name for name in step.reads if not flow.is_constant(name)]
        if not computed or (step.op in ARITHMETIC and computed[1:]):
            break
        step = flow.producers.get(computed[0])
    if step and (step.proto.op_type in LAYERS | PROBABILITIES or step.op == "ai.onnx.ml::ZipMap"):
        return "scores"
    return "embedding" if step and step.op in _NORMALIZING else "unknown"


def holds_class_numbers(values: Array) -> bool:
    """Narrower integers are pixels or quantized values."""
    return values.dtype in (np.int32, np.int64, np.bool_)


def top_classes(values: Array, sample_axis: int | None, samples: int) -> Array | None:
    """Class numbers as they are, or the top class of each sample's one row of scores. A row with a NaN gives -1."""
    if holds_class_numbers(values):
        return values
    if sample_axis is not None:
        rows = np.moveaxis(values, sample_axis, 0)
    elif values.ndim > 1 or samples == 1:
        rows = np.atleast_2d(values)
    else:
        return None
    if not rows.size or sum(size > 1 for size in rows.shape[1:]) != 1:
        return None
    scores = rows.reshape(len(rows), -1).astype(np.float64)
    return np.where(np.isnan(scores).any(1), -1, scores.argmax(1))
