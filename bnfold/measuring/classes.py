"""Detects which outputs hold class scores or class numbers, and reads the predicted classes from them."""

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
# These operators turn scores into scores and embeddings into embeddings, if only one of their inputs is computed.
_KEEP_THE_KIND = (
    REARRANGING | QUANTIZERS | POOLS | GLOBAL_POOLS | ARITHMETIC | {"BatchNormalization", "Cast", "Dropout"}
)
_KEEP_THE_KIND |= {"ReduceMax", "ReduceMean", "ReduceSum"}
# Div is checked here only if both of its inputs are computed. It then divides by a norm or by the number of tokens.
_NORMALIZING = LAYER_NORMS | {"Div", "LpNormalization"}


def kind_of(flow: Dataflow, output: str) -> Kind:
    """Guess whether an output holds class scores or an embedding.

    The guess goes by the output's name if possible. Otherwise it goes by the operator that computes the output,
    skipping those that only move, pool or scale values.
    """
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
    """Whether the type is one used for class numbers. Narrower integers are taken for pixels or quantized values."""
    return values.dtype in (np.int32, np.int64, np.bool_)


def top_classes(values: Array, sample_axis: int | None, samples: int) -> Array | None:
    """The predicted classes: class numbers unchanged, or else the argmax of each sample's scores.

    A sample with a NaN gives -1. Returns None unless each sample has exactly one row of scores.
    """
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
