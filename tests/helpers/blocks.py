"""Parts of networks that several tests build."""

import numpy as np
import onnx
from onnx import helper

from tests.helpers.nets import BN

POOL = {"kernel_shape": [3, 3], "pads": [1] * 4}


def channels(n):
    return n.positive(4, 1, 1)


def gelu(n, x):
    return n.Mul(n.Mul(x, n.Add(n.Erf(n.Div(x, 1.4142)), 1.0)), 0.5)


UNEVEN = np.array([4, 1, 0.1, 0.02])


def uneven(n, x=None, **attributes):
    """Adds a Conv and a normalization, whose channels have very different ranges once they are folded."""
    return n.bn(n.conv(x, **attributes), gamma=UNEVEN, beta=UNEVEN / 2)


def reader(n, x, **attributes):
    """Adds a Conv to follow `uneven`, whose weights make the small channels matter as much as the large ones."""
    return n.Conv(x, n.normal(4, 4, 1, 1) / UNEVEN[:, None, None].astype(n.dtype), **attributes)


def clip(n, x):
    return n.Clip(x, 0.0, 6.0)


def repvgg(n, group=1):
    x = n.opaque()
    branches = n.bn(n.conv(x, group=group)), n.bn(n.padded_conv(x, bias=False, group=group))
    return n.Relu(n.Add(n.Add(*branches), n.bn(x)))


def decomposed_norm(n, rms=False, x=None):
    x = x or n.input(4, 4, 4)
    centred = x if rms else n.Sub(x, n.ReduceMean(x, axes=[-1]))
    std = n.Sqrt(n.Add(n.ReduceMean(n.Pow(centred, 2.0), axes=[-1]), 1e-5))
    if rms:
        return n.Mul(n.normal(4), n.Mul(centred, n.Reciprocal(std)))
    return n.Add(n.Mul(n.Div(centred, std), n.normal(4)), n.normal(4))


def dense(n, x):
    return n.Add(n.MatMul(x, n.normal(4, 4)), n.normal(4))


def inside_if(n):
    x, weights = n.input(2, 4, 4, 4), n.const(n.normal(4, 4, 1, 1))
    branches = {}
    for name in ("then_branch", "else_branch"):
        sub = n.branch()
        branches[name] = sub.graph(sub.bn(sub.Conv(x, weights)))
        if n.ir < 4:
            n.initializers += sub.initializers
            branches[name].ClearField("initializer")
    return n.If(n.input(dtype=bool), **branches)


def inside_loop(n):
    body = n.branch()
    _, going, state = body.input(dtype=np.int64), body.input(dtype=bool), body.input(2, 4, 4, 4)
    graph = body.graph(body.Identity(going), body.Tanh(body.bn(body.conv(state))))
    return n.Loop(3, "", n.input(2, 4, 4, 4), body=graph)


def inside_scan(n):
    body = n.branch()
    return n.Scan(n.input(3, 2, 4, 4, 4), body=body.graph(body.bn(body.conv())), num_scan_inputs=1)


def define(n, name, inputs, nodes, opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    n.functions.append(helper.make_function("local", name, inputs, ["y"], nodes, opsets, **options))


def with_functions(n, opset=17):
    norm = helper.make_node(BN, ["x", "g", "b", "m", "v"], ["y"])
    norm.attribute.add(name="epsilon", ref_attr_name="eps", type=onnx.AttributeProto.FLOAT)
    define(n, "Norm", list("xgbmv"), [norm], opset, attribute_protos=[helper.make_attribute("eps", 0.5)])
    define(n, "Squash", ["x"], [helper.make_node("Tanh", ["x"], ["y"])])
    call = helper.make_node("Norm", list("tgbmv"), ["u"], domain="local", eps=0.25)
    squash = helper.make_node("Squash", ["u"], ["y"], domain="local")
    define(n, "Block", list("xwgbmv"), [helper.make_node("Conv", ["x", "w"], ["t"]), call, squash])
    return n.Block(n.input(2, 4, 4, 4), n.normal(4, 4, 1, 1), *n.positive(4, 4), domain="local")
