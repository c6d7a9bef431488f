"""Each rule where it applies, and where it must refuse. Every axis has size 4, so that a wrong one raises no error."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import bnfold
from tests.helpers.blocks import POOL, channels, gelu
from tests.helpers.nets import BN, Net, build, fold, operators

MIXED = [1.0, -0.5, 0.0, 2.0]


def shared(n, *readers):
    raw = n.conv()
    return [n.Tanh(n.bn(raw)), *(reader(raw) for reader in readers)]


def twice(function, tensor):
    return function(tensor, tensor)


def dense_block(n, x, layers=3):
    parts = [x]
    for count in range(1, layers + 1):
        joined = n.Concat(*parts, axis=1)
        parts.append(n.conv(n.Relu(n.bn(joined, 4 * count)), (4 * count, 4)))
    return n.Relu(n.bn(n.Concat(*parts, axis=1), 4 * len(parts)))


def chunks(n, x):
    """As PyTorch's TorchScript exporter spells `chunk(2, dim=1)`."""
    half = n.Div(n.Add(n.Gather(n.Shape(x), [1]), [1]), [2])
    return n.Slice(x, [0], half, [1]), n.Slice(x, half, n.Mul(half, [2]), [1])


def recurrent(n, op_type, gates, x, bias=False):
    weights = [n.normal(2, 3 * gates, 4), n.normal(2, 3 * gates, 3), *[n.normal(2, 6 * gates)] * bias]
    options = {"linear_before_reset": 1} if op_type == "GRU" else {}
    return getattr(n, op_type)(x, *weights, hidden_size=3, direction="bidirectional", **options)


def over_time(n):
    return n.Transpose(n.bn(n.opaque(4, 4, 4)), perm=[2, 0, 1])


def standardized_weights(n):
    weights = n.const(n.normal(4, 4, 3, 3))
    standardized = n.bn(n.Reshape(weights, [1, 4, -1]), training_mode=1, outputs=3)[0]
    return n.Conv(n.input(2, 4, 4, 4), n.Reshape(standardized, n.Shape(weights)))


BACKWARD = {
    "crop": lambda n: n.bn(n.Slice(n.conv(), [0], n.Add(n.Cast(n.opaque(1), to=7), [3]), [2])),
    "sliced channels": lambda n: n.bn(n.Slice(n.conv(channels=(4, 9)), [-1], [1], [1], [-2])),
    "split": lambda n: [
        n.bn(part, size) for part, size in zip(n.Split(n.conv(), [1, 3], axis=1, outputs=2), (1, 3), strict=True)
    ],
    "one part of a split": lambda n: [
        n.bn((parts := n.Split(n.conv(), axis=1, outputs=2))[1], 2, gamma=[0, 1]),
        parts[0],
    ],
    "both parts of a split": lambda n: n.bn(n.Concat(*n.Split(n.conv(), axis=2, outputs=2)[::-1], axis=3)),
    "chunks": lambda n: [n.bn(part, 2) for part in chunks(n, n.conv(n.input("N", 4, 4, 4)))],
    "gathered channels": lambda n: n.bn(n.Gather(n.conv(channels=(4, 6)), [5, -6, 2, 3], axis=1)),
    "one token": lambda n: n.bn(n.Gather(n.MatMul(n.input(4, 4, 4), n.normal(4, 4)), 0, axis=1)),
    "a table": lambda n: n.bn(n.Gather(n.normal(9, 4), n.Cast(n.opaque(4), to=7))),
    "depth to space": lambda n: n.bn(n.DepthToSpace(n.conv(channels=(4, 16)), blocksize=2)),
    "pixel shuffle": lambda n: n.bn(n.DepthToSpace(n.conv(channels=(4, 16)), blocksize=2, mode="CRD")),
    "prelu": lambda n: n.bn(n.PRelu(n.conv(), n.normal(4, 1, 1)), mean=0, beta=0),
    "reduce min": lambda n: n.bn(n.ReduceMin(n.conv(), axes=[2])),
    "conv": lambda n: n.bn(n.padded_conv(), gamma=MIXED),
    "conv without bias": lambda n: n.bn(n.conv(bias=False)),
    "conv with an empty bias name": lambda n: n.bn(n.Conv(n.input(2, 4, 4, 4), n.normal(4, 4, 1, 1), "")),
    "conv 1-D": lambda n: n.bn(n.conv(kernel=(3,))),
    "conv 3-D": lambda n: n.bn(n.conv(kernel=(1, 2, 3))),
    "depthwise": lambda n: n.bn(n.conv(channels=(4, 8), kernel=(3, 3), group=4), 8),
    "large conv": lambda n: n.bn(n.conv(channels=(200, 200), kernel=(3, 3), group=2), 200),
    "dead channel": lambda n: n.bn(n.conv(), var=[0, 1, 1, 1]),
    "conv transpose": lambda n: n.bn(n.ConvTranspose(n.input(2, 4, 4, 4), n.normal(4, 4, 2, 2), strides=[2, 2])),
    "grouped conv transpose": lambda n: n.bn(n.ConvTranspose(n.input(2, 4, 4, 4), n.normal(4, 2, 2, 2), group=2)),
    "large grouped conv transpose": lambda n: n.bn(
        n.ConvTranspose(n.input(1, 300, 2, 2), n.normal(300, 70, 3, 3), group=3), 210
    ),
    "gemm": lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4), n.normal(4), alpha=0.5, beta=2.0)),
    "gemm transposed": lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4), transA=1, transB=1)),
    "gemm with a column bias": lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4), n.normal(4, 1))),
    "gemm ignoring its bias": lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4), n.normal(), beta=0.0)),
    "matmul": lambda n: n.bn(n.MatMul(n.input(4, 4), n.normal(4, 4))),
    "matmul and add": lambda n: n.bn(n.Add(n.normal(4), n.MatMul(n.input(4, 4), n.normal(4, 4)))),
    "matmul from the left": lambda n: n.bn(n.MatMul(n.normal(4, 4), n.input(4, 4, 4))),
    "transposed weights": lambda n: n.bn(n.MatMul(n.input(4, 300), n.Transpose(n.normal(200, 300))), 200),
    "computed parameters": lambda n: n.bn(
        n.conv(), gamma=n.Sqrt(n.Constant(value_floats=[1.0, 2, 3, 4])), mean=n.ConstantOfShape([4])
    ),
    "bias typed by the data": lambda n: n.bn(
        n.Conv(x := n.opaque(), w := n.const(n.normal(4, 4, 1, 1)), n.Expand(n.CastLike(0.5, x), n.Shape(w, end=1)))
    ),
    "two in a row": lambda n: n.bn(n.bn(n.conv())),
    "identity and dropout": lambda n: n.bn(n.Dropout(n.Identity(n.conv()))),
    "transpose": lambda n: n.bn(n.Transpose(n.MatMul(n.input(4, 4, 4), n.normal(4, 4)), perm=[1, 2, 0])),
    "merged leading axes": lambda n: n.bn(n.Reshape(n.MatMul(n.input("N", 4, 4), n.normal(4, 4)), [-1, 4])),
    "merged free axes": lambda n: n.bn(n.Reshape(n.conv(n.input("N", 4, "H", "W")), [0, 4, -1])),
    "split channels": lambda n: n.bn(n.Reshape(n.Gemm(n.input(4, 4), n.normal(4, 64)), [-1, 4, 4, 4])),
    "channel shuffle": lambda n: n.bn(
        n.Reshape(n.Transpose(n.Reshape(n.conv(), [2, 2, 2, 4, 4]), perm=[0, 2, 1, 3, 4]), [2, 4, 4, 4])
    ),
    "squeeze": lambda n: n.bn(n.Squeeze(n.conv(n.Unsqueeze(n.input(4, 4, 4), [2])), [-2])),
    "unsqueeze": lambda n: n.bn(n.Unsqueeze(n.Gemm(n.input(4, 4), n.normal(4, 4)), [2, 3])),
    "cast": lambda n: n.Cast(n.bn(n.Cast(n.Cast(n.conv(), to=TensorProto.DOUBLE), to=TensorProto.FLOAT)), to=1),
    "max pool": lambda n: n.bn(n.MaxPool(n.conv(), **POOL)),
    "average pool": lambda n: n.bn(n.AveragePool(n.conv(), **POOL), gamma=MIXED),
    "whole windows": lambda n: n.bn(
        n.AveragePool(n.conv(), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1)
    ),
    "global pool": lambda n: n.bn(n.Flatten(n.GlobalAveragePool(n.conv()))),
    "reduce mean": lambda n: n.bn(n.ReduceMean(n.conv(), axes=[2, 3], keepdims=0)),
    "resize by scales": lambda n: n.bn(n.Resize(n.conv(), "", [1.0, 1, 2, 2], mode="cubic"), gamma=MIXED),
    "resize to sizes": lambda n: n.bn(n.Resize(n.conv(), "", "", [2, 4, 7, 7], mode="linear")),
    "reflecting pad": lambda n: n.bn(n.Pad(n.conv(), [0, 0, 1, 1] * 2, mode="reflect")),
    "concat": lambda n: n.bn(n.Concat(n.conv(), n.conv(channels=(4, 2)), n.normal(2, 1, 4, 4), axis=1), 7),
    "concat of rows": lambda n: n.bn(twice(lambda a, b: n.Concat(a, b, n.conv(), axis=2), n.conv())),
    "sum": lambda n: n.bn(n.Sum(n.conv(), n.conv(bias=False), n.conv())),
    "difference": lambda n: n.bn(n.Sub(n.Relu(n.conv()), n.conv())),
    "a tensor added to itself": lambda n: n.bn(twice(n.Add, n.conv())),
    "diamond": lambda n: n.bn(twice(lambda a, b: n.Sub(a, n.MaxPool(b, **POOL)), n.conv()), mean=0, beta=0),
    "no shift to stop at relu": lambda n: n.bn(n.Relu(n.conv()), mean=0, beta=0),
    "scalar factor": lambda n: n.bn(n.Div(n.Gemm(n.input(4, 4), n.normal(4, 4)), 3.0)),
    "spelled-out scale": lambda n: n.bn(n.Add(n.Mul(n.opaque(), channels(n)), channels(n))),
    "instance norm": lambda n: n.bn(n.InstanceNormalization(n.opaque(), n.normal(4), n.normal(4))),
    "layer norm": lambda n: n.bn(n.LayerNormalization(n.opaque(4, 4), n.normal(4))),
    "shape reader": lambda n: shared(n, n.Shape),
}

FORWARD = {
    "gemm transposed": lambda n: n.Gemm(n.Transpose(n.bn(n.opaque(4, 4))), n.normal(4, 4), transA=1),
    "split": lambda n: [n.conv(part, (2, 4)) for part in n.Split(n.bn(n.opaque()), axis=1, outputs=2)],
    "split rows": lambda n: [n.conv(part) for part in n.Split(n.bn(n.opaque()), axis=2, outputs=2)],
    "chunks": lambda n: [n.conv(part, (2, 4)) for part in chunks(n, n.bn(n.opaque("N", 4, 4, 4)))],
    "repeated channels": lambda n: n.conv(n.Gather(n.bn(n.opaque()), [3, 3, 0, -2], axis=1)),
    "space to depth": lambda n: n.conv(n.SpaceToDepth(n.bn(n.opaque()), blocksize=2), (16, 4)),
    "lstm": lambda n: recurrent(n, "LSTM", 4, over_time(n)),
    "gru": lambda n: recurrent(n, "GRU", 3, over_time(n), bias=True),
    "rnn": lambda n: recurrent(n, "RNN", 1, over_time(n), bias=True),
    "conv": lambda n: n.conv(n.bn(n.opaque(), gamma=MIXED), kernel=(3, 3), bias=False),
    "grouped conv": lambda n: n.conv(n.bn(n.opaque()), (4, 6), (2, 2), group=2, strides=[2, 2]),
    "large grouped conv": lambda n: n.conv(n.bn(n.opaque(1, 300, 4, 4), 300), (300, 210), (3, 3), group=3),
    "same padding of nothing": lambda n: n.conv(n.bn(n.opaque()), auto_pad="SAME_UPPER"),
    "padded conv, no shift": lambda n: n.padded_conv(n.bn(n.opaque(), mean=0, beta=0)),
    "pointwise conv transpose": lambda n: n.ConvTranspose(n.bn(n.opaque()), n.normal(4, 3, 1, 1), group=2),
    "two readers": lambda n: [n.conv(y := n.bn(n.opaque())), n.conv(y), n.Shape(y)],
    "flatten and gemm": lambda n: n.Gemm(
        n.Flatten(n.bn(n.opaque("N", 4, 4, 4))), n.normal(4, 64), n.normal(4), transB=1, alpha=0.5, beta=2.0
    ),
    "reshape to -1": lambda n: n.Gemm(n.Reshape(n.bn(n.opaque("N", 4, 2, 2)), [0, -1]), n.normal(16, 4)),
    "channels last": lambda n: n.MatMul(n.Flatten(n.Transpose(n.bn(n.opaque()), perm=[0, 2, 3, 1])), n.normal(64, 4)),
    "matmul and add": lambda n: n.Add(n.MatMul(n.bn(n.opaque(4, 4)), n.normal(4, 4)), n.normal(4)),
    "matmul from the left": lambda n: n.MatMul(n.normal(4, 4), n.bn(n.opaque(4, 4, 4))),
    "concat": lambda n: n.conv(n.Concat(n.opaque(), n.bn(n.opaque()), axis=1), (8, 4)),
    "concat with itself": lambda n: n.conv(twice(lambda a, b: n.Concat(a, b, axis=3), n.bn(n.opaque()))),
    "diamond": lambda n: n.conv(n.Sub(y := n.bn(n.opaque()), n.MaxPool(n.Add(y, y), **POOL))),
    "resize to computed sizes": lambda n: n.conv(n.Resize(n.bn(n.opaque()), "", "", n.Abs([2, 4, 8, 8]))),
    "pool and resize": lambda n: n.conv(n.Resize(n.MaxPool(n.bn(n.opaque()), **POOL), "", [1.0, 1, 2, 2])),
    "scalars": lambda n: n.conv(n.Sub(2.0, n.Mul(n.Add(n.bn(n.opaque()), 1.0), -3.0))),
}

# The model, and how many normalizations are left.
COMPENSATED = {
    "conv": (lambda n: shared(n, n.conv), 0),
    "pool and gemm": (lambda n: shared(n, lambda x: n.Gemm(n.Flatten(n.GlobalAveragePool(x)), n.normal(4, 4))), 0),
    "normalization": (lambda n: shared(n, lambda x: n.Tanh(n.bn(x))), 1),
    "a layer edited on both sides": (lambda n: n.Tanh(n.bn(n.Concat(a := n.conv(), n.conv(a), axis=1), 8)), 0),
    "dense block": (lambda n: dense_block(n, n.conv()), 3),
}

SPELLED_OUT = {
    "all four": lambda n: n.Sub(channels(n), n.Mul(channels(n), n.Div(n.Sub(n.conv(), channels(n)), channels(n)))),
    "scalars after a conv": lambda n: n.Add(n.Mul(n.conv(), 2.0), 1.0),
    "channels last": lambda n: n.Add(n.Mul(n.Transpose(n.conv(), perm=[0, 2, 3, 1]), n.normal(4)), n.normal(4)),
    "scale layer": lambda n: n.Add(n.Mul(n.bn(n.opaque()), channels(n)), channels(n)),
    "layer norm": lambda n: n.Add(n.Mul(n.LayerNormalization(n.opaque(), n.normal(4)), n.normal(4)), n.normal(4)),
}


UNTOUCHED = {
    "along the width": lambda n: n.Mul(n.conv(), n.normal(4)),
    "constant over conv": lambda n: n.Div(channels(n), n.conv()),
    "broadcast over channels": lambda n: n.Mul(n.conv(channels=(4, 1)), channels(n)),
    "broadcast to a higher rank": lambda n: n.Mul(n.conv(), n.positive(1, 1, 4, 1, 1)),
    "bias of a matmul": lambda n: n.Add(n.MatMul(n.input(4, 4), n.normal(4, 4)), n.normal(4)),
    "bias after a reshape": lambda n: n.Add(n.Reshape(n.MatMul(n.input(4, 4), n.normal(4, 4)), [2, 2, 4]), n.normal(4)),
    "gelu": lambda n: n.conv(gelu(n, n.conv())),
    "hard swish": lambda n: n.conv(n.Div(n.Mul(x := n.conv(), n.Clip(n.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    "attention scaling": lambda n: n.Mul(n.Add(n.MatMul(n.input(4, 4), n.normal(4, 4)), n.normal(4)), 0.125),
    "scale before a conv": lambda n: n.conv(n.Mul(n.opaque(), channels(n))),
    "scale with another reader": lambda n: [n.Mul(x := n.conv(), channels(n)), n.conv(x)],
    "zeros added to a sum": lambda n: n.Add(n.Add(n.opaque(), n.opaque()), np.zeros((4, 1, 1), np.float32)),
    "division by zero": lambda n: n.Tanh(n.Div(n.conv(), np.zeros((4, 1, 1), np.float32))),
}


def read_in_a_branch(n, x):
    branches = {name: (sub := n.branch()).graph(sub.Tanh(x)) for name in ("then_branch", "else_branch")}
    return n.If(n.input(dtype=bool), **branches)


KEPT = [
    ("axis", "Gemm", lambda n: n.Gemm(n.bn(n.opaque(4, 4)), n.normal(4, 4), transA=1)),
    ("axis", "LSTM", lambda n: recurrent(n, "LSTM", 4, n.bn(n.opaque(4, 4, 4)))),
    ("axis", "mixes channels", lambda n: n.bn(n.Gather(n.conv(), [0, 1, 1, 2], axis=1))),
    ("axis", "mixes channels", lambda n: n.bn(n.SpaceToDepth(n.conv(), blocksize=2), 16)),
    ("axis", "mixes channels", lambda n: n.conv(n.DepthToSpace(n.bn(n.opaque()), blocksize=2), (1, 4))),
    ("axis", "not known", lambda n: n.conv(n.Gather(n.bn(n.opaque()), n.input(4, dtype=np.int64), axis=1))),
    ("cancellation", "float16", lambda n: n.conv(n.Cast(n.Cast(n.bn(n.opaque(), mean=20), to=10), to=1))),
    (
        "no-layer",
        "Tanh",
        lambda n: [n.conv((parts := n.Split(n.bn(n.opaque()), axis=1, outputs=2))[0], (2, 4)), n.Tanh(parts[1])],
    ),
    ("shared", "other results", lambda n: n.bn(n.Split(n.conv(), axis=2, outputs=2)[0])),
    ("axis", "runtimes disagree", lambda n: n.bn(n.Slice(n.conv(), [3], [2**63 - 1], [1], [-1]))),
    ("shared", "all of its outputs", lambda n: [n.bn((parts := n.Split(n.conv(), axis=2, outputs=2))[0]), parts[1]]),
    ("shared", "Tanh", lambda n: [n.bn(n.Slice(x := n.conv(), [0], [2], [1]), 2), n.Tanh(n.Slice(x, [1], [4], [1]))]),
    (
        "unknown-shape",
        "bounds",
        lambda n: n.conv(n.Slice(y := n.bn(n.opaque("N", 4, 4, 4)), [0], n.Shape(y, end=1), [1])),
    ),
    ("axis", "MatMul", lambda n: n.bn(n.MatMul(n.input(4, 4, 4), n.normal(4, 4)))),
    ("axis", "Conv", lambda n: n.bn(n.Transpose(n.conv(), perm=[0, 2, 1, 3]))),
    ("axis", "Conv", lambda n: n.bn(n.Flatten(n.conv()), 64)),
    ("axis", "Conv", lambda n: n.bn(n.Reshape(n.conv(n.input(4, 4, 4, 4)), [16, 4, 4]))),
    (
        "axis",
        "MaxPool",
        lambda n: n.MatMul(n.MaxPool(n.Transpose(n.bn(n.opaque()), perm=[0, 2, 3, 1]), **POOL), n.normal(4, 4)),
    ),
    ("axis", "Resize", lambda n: n.bn(n.Resize(n.conv(), "", [1.0, 1.2, 1, 1]))),
    ("axis", "ReduceMean", lambda n: n.conv(n.ReduceMean(n.bn(n.opaque()), axes=[1]), (1, 4))),
    ("axis", "Concat", lambda n: n.conv(n.Concat(n.bn(n.opaque()), n.opaque(), axis=2))),
    ("axis", "Conv", lambda n: n.bn(n.Add(n.conv(), n.conv(channels=(4, 1))))),
    ("axis", "LayerNormalization", lambda n: n.bn(n.LayerNormalization(n.opaque(), n.normal(4)))),
    ("axis", "Add", lambda n: n.bn(n.Add(n.conv(), n.normal(4, 4)))),
    ("cancellation", "300", lambda n: n.conv(n.bn(n.opaque(), mean=300, var=1))),
    (
        "cost",
        "add 2 nodes",
        lambda n: [n.MatMul(y := n.bn(n.opaque(4, 4)), n.normal(4, 4)), n.MatMul(y, n.normal(4, 4))],
    ),
    ("graph-output", "conv", lambda n: shared(n, lambda x: x)),
    ("ill-conditioned", "undoing", lambda n: [n.Tanh(n.bn(x := n.conv(), gamma=[1, 1, 1e-4, 1], beta=1)), n.conv(x)]),
    ("ill-conditioned", "undoing", lambda n: [n.Tanh(n.bn(x := n.conv(), gamma=MIXED, beta=0)), n.conv(x)]),
    ("invalid-parameters", "negative", lambda n: n.bn(n.conv(), var=[1, 1, -1, 1])),
    ("invalid-parameters", "NaN", lambda n: n.bn(n.conv(), beta=[1, np.nan, 1, 1])),
    ("invalid-parameters", "epsilon", lambda n: n.bn(n.conv(), var=0, epsilon=0.0)),
    ("invalid-parameters", "weight", lambda n: n.bn(n.Gemm(n.input(4, 4), np.full((4, 4), np.nan, np.float32)))),
    ("negative-scale", "MaxPool", lambda n: n.bn(n.MaxPool(n.conv(), **POOL), gamma=MIXED)),
    ("negative-scale", "ReduceMax", lambda n: n.bn(n.ReduceMax(n.conv(), axes=[2]), gamma=MIXED)),
    ("negative-scale", "Relu", lambda n: n.bn(n.Relu(n.conv()), gamma=MIXED, mean=0, beta=0)),
    ("no-layer", "Tanh", lambda n: n.bn(n.opaque())),
    ("no-layer", "combines", lambda n: n.conv(n.Add(n.bn(n.opaque()), n.opaque()))),
    ("no-layer", "a graph input", lambda n: n.bn(n.Add(n.conv(), n.input(2, 4, 4, 4)))),
    ("no-layer", "Conv", lambda n: n.bn(n.Conv(n.input(2, 4, 4, 4), n.normal(4, 4, 1, 1), domain="vendor"))),
    (
        "no-layer",
        "as a parameter",
        lambda n: n.MaxPool(n.Resize(n.opaque(), "", n.Reshape(n.bn(n.opaque(1, 4)), [4])), **POOL),
    ),
    ("nonlinear", "Relu", lambda n: n.bn(n.Relu(n.conv()))),
    ("nonlinear", "Cast", lambda n: n.bn(n.Cast(n.Cast(n.conv(), to=TensorProto.INT32), to=TensorProto.FLOAT))),
    ("nonlinear", "Mul", lambda n: n.bn(gelu(n, n.conv()))),
    ("not-constant", "x2", lambda n: n.bn(n.Conv(n.input(2, 4, 4, 4), n.input(4, 4, 1, 1)))),
    ("not-constant", "x", lambda n: n.bn(n.conv(), gamma=n.input(4))),
    ("overflow", "float32", lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4, scale=1e30)), gamma=1e10, var=1e10)),
    ("padding", "pads with zeros", lambda n: n.padded_conv(n.bn(n.opaque()))),
    ("padding", "pads with zeros", lambda n: n.conv(n.bn(n.opaque()), kernel=(2, 2), auto_pad="SAME_LOWER")),
    ("padding", "Pad", lambda n: n.bn(n.Pad(n.conv(), [0, 0, 1, 1] * 2))),
    ("padding", "Pad", lambda n: n.bn(n.Pad(n.conv(), [0, 0, 1, 1] * 2, 2.0), mean=0, beta=0)),
    ("padding", "AveragePool", lambda n: n.bn(n.AveragePool(n.conv(), count_include_pad=1, **POOL))),
    (
        "padding",
        "overhang",
        lambda n: n.bn(n.AveragePool(n.conv(), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1)),
    ),
    ("padding", "ConvTranspose", lambda n: n.ConvTranspose(n.bn(n.opaque()), n.normal(4, 4, 1, 1), strides=[2, 2])),
    (
        "padding",
        "crop",
        lambda n: n.bn(
            n.Resize(
                n.conv(),
                [0.0] * 4 + [1.0, 1, 2, 2],
                "",
                [2, 4, 4, 4],
                coordinate_transformation_mode="tf_crop_and_resize",
            )
        ),
    ),
    ("padding", "another consumer", lambda n: shared(n, n.padded_conv)),
    ("shared", "Sigmoid", lambda n: shared(n, n.Sigmoid)),
    ("shared", "two paths", lambda n: n.bn(twice(lambda a, b: n.Concat(a, b, axis=1), n.conv()), 8)),
    ("shared", "two paths", lambda n: n.bn(twice(n.Sub, n.conv()))),
    ("shared", "indices", lambda n: n.bn(n.MaxPool(n.conv(), outputs=2, **POOL)[0])),
    ("subgraph", "Tanh", lambda n: shared(n, lambda x: read_in_a_branch(n, x))),
    ("too-large", "too large", lambda n: n.bn(n.MatMul(n.input(4, "K"), n.Expand(n.normal(4), [10**12, 4])))),
    ("training", "training", lambda n: n.bn(n.conv(), training_mode=1, outputs=3)[0]),
    ("training", "Dropout", lambda n: n.bn(n.Dropout(n.conv(), 0.5, True))),
    ("unknown-shape", "Reshape", lambda n: n.Gemm(n.Reshape(n.bn(n.opaque("N", 4, "L")), [-1, 16]), n.normal(16, 4))),
    (
        "unknown-shape",
        "Reshape",
        lambda n: n.bn(n.Reshape(n.conv(n.input("?", 4, "?", "?")), n.input(3, dtype=np.int64))),
    ),
]


@pytest.mark.parametrize("name", BACKWARD)
def test_folds_backward(name):
    result = fold(build(BACKWARD[name]))
    assert operators(result.model)[BN] == 0
    assert {folded.kind for folded in result.folded} == {"backward"}


@pytest.mark.parametrize("name", FORWARD)
def test_folds_forward(name):
    result = fold(build(FORWARD[name]))
    assert operators(result.model)[BN] == 0
    assert [folded.kind for folded in result.folded] == ["forward"]


@pytest.mark.parametrize("name", COMPENSATED)
def test_compensates_other_readers(name):
    make, left = COMPENSATED[name]
    result = fold(build(make))
    assert operators(result.model)[BN] == left
    assert [folded.kind for folded in result.folded] == ["compensated"]


@pytest.mark.parametrize("name", SPELLED_OUT)
def test_folds_spelled_out_normalization(name):
    assert not {"Add", "Sub", "Mul", "Div"} & operators(fold(build(SPELLED_OUT[name])).model).keys()


def test_a_dead_end_for_some_channels_is_none_for_others():
    def make(n):
        stuck, free = n.Split(n.Identity(n.Concat(n.bn(n.opaque()), n.bn(n.opaque()), axis=1)), axis=1, outputs=2)
        return [n.Tanh(stuck), n.conv(free)]

    assert [kept.code for kept in fold(build(make)).kept] == ["no-layer"]


@pytest.mark.parametrize("then", [lambda n, y: y, Net.bn])
def test_a_normalization_of_constants_is_a_constant(then):
    result = fold(build(lambda n: then(n, standardized_weights(n))))
    assert (operators(result.model), result.folded[0].kind) == ({"Conv": 1}, "constant")


@pytest.mark.parametrize(
    ("opset", "make"),
    [
        (21, lambda n: n.bn(n.GroupNormalization(n.opaque(), n.normal(4), n.normal(4), num_groups=2))),
        (9, lambda n: n.bn(n.Upsample(n.conv(), [1.0, 1, 2, 2]))),
        (9, lambda n: n.bn(n.Slice(n.conv(channels=(4, 6)), starts=[0, 2], ends=[9, 9]))),
        (11, lambda n: n.bn(n.Split(n.conv(channels=(4, 6)), split=[4, 2], axis=-3, outputs=2)[0])),
        (18, lambda n: n.bn(n.Split(n.conv(channels=(4, 7)), num_outputs=2, axis=1, outputs=2)[0])),
    ],
)
def test_operators_of_other_opsets(opset, make):
    assert not fold(build(make, opset=opset, ir=10)).kept


def test_a_matmul_keeps_one_bias_vector():
    def make(n):
        centred = n.Sub(n.MatMul(n.input(4, 4, 4), n.normal(4, 4)), n.normal(4))
        return n.Add(n.Mul(centred, n.normal(1, 1, 4)), n.normal(4))

    model = fold(build(make)).model
    assert len(model.graph.node) == 2
    assert sorted(list(tensor.dims) for tensor in model.graph.initializer) == [[4], [4, 4]]


@pytest.mark.parametrize("name", UNTOUCHED)
def test_leaves_other_arithmetic_alone(name):
    model = build(UNTOUCHED[name])
    assert bnfold.fuse(model).model == model


@pytest.mark.parametrize(("code", "obstacle", "make"), KEPT)
def test_keeps_with_a_reason(code, obstacle, make):
    model = build(make)
    result = bnfold.fuse(model)
    assert result.model == model
    assert [kept.code for kept in result.kept] == [code]
    assert obstacle in result.kept[0].reason


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 14, 15, 21])
@pytest.mark.parametrize("ir", [3, 8])
def test_every_opset_and_ir(opset, ir):
    assert fold(build(lambda n: n.Relu(n.bn(n.conv(bias=False))), opset=opset, ir=ir)).after.batch_normalizations == 0


@pytest.mark.parametrize(
    ("code", "opset", "make"),
    [
        ("old-opset", 6, lambda n: n.bn(n.conv(), is_test=1)),
        (
            "axis",
            11,
            lambda n: n.bn(
                n.Resize(
                    n.conv(),
                    n.normal(0),
                    [1.0, 1, 2, 2],
                    coordinate_transformation_mode="tf_half_pixel_for_nn",
                    nearest_mode="ceil",
                )
            ),
        ),
        ("training", 9, lambda n: n.bn(n.conv(), outputs=5)[0]),
        ("axis", 7, lambda n: n.bn(n.conv(), (4, 4, 4), spatial=0)),
    ],
)
def test_old_opsets_that_must_stay(code, opset, make):
    assert [kept.code for kept in bnfold.fuse(build(make, opset=opset)).kept] == [code]


HALF_KEPT = [
    ("overflow", lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4, scale=2000)), gamma=100, var=0.01)),
    ("underflow", lambda n: n.bn(n.Gemm(n.input(4, 4), n.normal(4, 4, scale=1e-3)), gamma=0.1, var=6e4)),
    ("cancellation", lambda n: n.conv(n.bn(n.opaque(), mean=10))),
    ("overflow", lambda n: n.BatchNormalization(n.Cast(n.conv(), to=1), *np.full((4, 4), 3000, np.float32))),
]


@pytest.mark.parametrize(("code", "make"), HALF_KEPT)
def test_float16_is_refused_sooner(code, make):
    assert [kept.code for kept in bnfold.fuse(build(make, dtype=np.float16)).kept] == [code]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n.bn(n.conv(), var=[0, 1, 1, 1], gamma=1e-3, epsilon=1e-8),
        lambda n: n.bn(n.conv(), gamma=[1e-7, 1, 1, 1]),
        lambda n: n.BatchNormalization(n.Cast(n.conv(), to=1), *n.positive(4, 4).astype(np.float32)),
        lambda n: n.conv(n.bn(n.opaque())),
    ],
)
def test_float16_folds(make):
    assert fold(build(make, dtype=np.float16), tolerance=3e-3).after.batch_normalizations == 0


def test_overridable_initializers_need_the_flag():
    net = Net()
    model = net.model(net.bn(net.conv()), list_initializers=True)
    assert [(kept.code, kept.flag) for kept in bnfold.fuse(model).kept] == [("overridable", "--freeze-initializers")]
    fused = fold(model, freeze_initializers=True).model
    assert (operators(fused)[BN], len(fused.graph.input)) == (0, 1)


def test_shared_weights_are_copied():
    def make(n):
        x, weights, bias = n.input(2, 4, 4, 4), n.const(n.normal(4, 4, 1, 1)), n.const(n.normal(4))
        return [n.bn(n.Conv(x, weights, bias)), n.bn(n.Conv(x, n.Identity(weights), bias)), n.Conv(x, weights, bias)]

    assert operators(fold(build(make)).model) == {"Conv": 3}


def test_exclude():
    model = build(lambda n: [n.bn(n.conv(name=f"conv[{i}]"), name=f"head/bn{i}") for i in range(3)])
    result = fold(model, exclude=["*/bn0", "conv[1]"])
    assert [(kept.node, kept.code) for kept in result.kept] == [
        ("head/bn0", "excluded"),
        ("head/bn1", "neighbour-excluded"),
    ]
    assert list(result.model.graph.node)[:4] == list(model.graph.node)[:4]


def test_nothing_else_changes():
    model = build(lambda n: [n.Sigmoid(n.Relu(n.bn(n.conv(name="conv")), name="relu"), name="sigmoid"), n.opaque()])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3), "unused"))
    model.graph.node.append(onnx.helper.make_node("Neg", ["unused"], ["dead"], name="dead"))
    model = onnx.shape_inference.infer_shapes(model)
    model.doc_string, model.graph.doc_string, model.graph.node[0].doc_string = "model", "graph", "node"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    fused = fold(model).model
    assert list(fused.graph.node)[1:] == list(model.graph.node)[2:]
    assert (fused.graph.node[0].name, fused.graph.node[0].doc_string) == ("conv", "node")
    assert list(fused.graph.value_info) == list(model.graph.value_info)[1:]
    assert "unused" in [tensor.name for tensor in fused.graph.initializer]
    for version in (model, fused):
        for field in ("node", "initializer", "value_info"):
            version.graph.ClearField(field)
    assert fused == model


def test_an_unsorted_graph_comes_out_stably_sorted():
    model = build(lambda n: [n.Relu(n.bn(n.conv(name="conv")), name="relu"), n.Neg(n.input(4), name="neg")])
    conv, bn, relu, neg = model.graph.node
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in (relu, neg, bn, conv)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    assert [node.name for node in fold(model).model.graph.node] == ["neg", "conv", "relu"]


def test_fresh_names_avoid_existing_ones():
    model = build(lambda n: n.bn(n.conv()))
    taken = f"{model.graph.node[0].input[1]}_bnfold"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3), taken))
    assert fold(model).model.graph.node[0].input[1] != taken


def test_a_long_chain_meets_no_recursion_limit():
    def make(n):
        y, gamma = n.conv(), n.const(n.positive(4))
        for _ in range(3000):
            y, gamma = n.Identity(y), n.Neg(gamma)
        return n.bn(y, gamma=gamma)

    result = bnfold.fuse(build(make))
    assert (result.after.nodes, result.verification.ok) == (3001, True)


def test_warns_once_when_channel_ranges_spread():
    def make(gamma):
        return build(lambda n: [n.bn(n.padded_conv(name=name), gamma=gamma) for name in ("first", "second")])

    (warning,) = fold(make([1, 1, 1, 100])).warnings
    assert all(word in warning for word in ("`first`", "`second`", "per channel"))
    assert not fold(make(1)).warnings
