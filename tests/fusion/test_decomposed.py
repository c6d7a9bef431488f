"""Normalizations that are spelled as arithmetic, preprocessing, and what is said about them."""

import numpy as np
import onnx
import pytest

import bnfold
from tests.helpers.blocks import POOL, channels, decomposed_norm, dense, gelu, repvgg
from tests.helpers.nets import BN, ROOT, Net, build, fold, operators

ML = {"domain": "ai.onnx.ml"}


def standardized(n, x, mean=None):
    return n.Div(n.Sub(n.Div(x, 2.0), channels(n) if mean is None else np.float32(mean)), channels(n))


def scaler(n, x=None, **attributes):
    return n.Scaler(x or n.input("N", 4), **{"offset": [1.0, 2, 3, 4], "scale": [0.5, 2, -1, 3]} | attributes, **ML)


def residual_stage(n):
    trunk = n.conv()
    for _ in range(2):
        trunk = n.Add(trunk, n.conv(n.Relu(n.decomposed(trunk))))
    return n.Relu(n.decomposed(trunk))


def group_norm(n):
    grouped = n.InstanceNormalization(n.Reshape(n.opaque(), [0, 2, -1]), [1.0, 1], [0.0, 0])
    return n.decomposed(n.Reshape(grouped, [2, 4, 4, 4]))


# The model, the operators that are left, and the normalizations before and after.
FOLDS = {
    "forward": (lambda n: n.conv(n.MaxPool(n.decomposed(n.opaque()), **POOL)), "Tanh MaxPool Conv", (1, 0)),
    "dense": (
        lambda n: dense(n, n.decomposed(n.Relu(dense(n, n.input("N", 4))), (4,))),
        "MatMul Add Relu MatMul Add",
        (1, 0),
    ),
    "five steps": (
        lambda n: n.conv(n.Sub(channels(n), n.Mul(channels(n), standardized(n, n.decomposed(n.opaque()))))),
        "Tanh Conv",
        (1, 0),
    ),
    "a zero scale": (
        lambda n: n.conv(n.Mul(n.Sub(n.opaque(), channels(n)), np.float32([1, 0, 2, 3]).reshape(4, 1, 1))),
        "Tanh Conv",
        (1, 0),
    ),
    "through a relu's scale": (lambda n: n.decomposed(n.Sub(n.Relu(n.conv()), n.conv())), "Conv Relu Conv Sub", (1, 0)),
    "compensated": (lambda n: [n.Tanh(n.decomposed(x := n.conv())), n.conv(x)], "Conv Tanh Conv", (1, 0)),
    "by one another": (residual_stage, "Conv Mul Add Relu Conv Add Mul Add Relu Conv Add Relu", (3, 2)),
    "by a shift first": (
        lambda n: [n.Tanh(n.bn(x := n.conv())), n.Tanh(n.Div(n.Sub(channels(n), x), channels(n)))],
        "Conv Tanh Sub Div Tanh",
        (2, 1),
    ),
    "after a gelu": (lambda n: n.conv(n.decomposed(gelu(n, n.opaque()))), "Tanh Div Erf Add Mul Mul Conv", (1, 0)),
    "before a hard sigmoid": (
        lambda n: n.Clip(n.Add(n.decomposed(n.Transpose(n.conv(), perm=[0, 2, 3, 1]), (4,)), 3.0), 0.0, 6.0),
        "Conv Transpose Add Clip",
        (1, 0),
    ),
    "after a layer norm's own": (
        lambda n: n.decomposed(decomposed_norm(n), (4,)),
        "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add",
        (1, 0),
    ),
    "preprocessing": (lambda n: n.conv(standardized(n, n.input(2, 4, 4, 4))), "Conv", (1, 0)),
    "before padding": (lambda n: n.padded_conv(standardized(n, n.input(2, 4, 4, 4))), "Sub Conv", (1, 0)),
    "a large mean": (lambda n: n.conv(n.Mul(n.Sub(n.input(2, 4, 4, 4), 1000.0), 2.0)), "Sub Conv", (0, 0)),
    "scalars on pixels": (
        lambda n: n.padded_conv(n.Sub(n.Div(n.Cast(n.input(2, 4, 4, 4, dtype=np.uint8), to=1), 127.5), 1.0)),
        "Cast Sub Conv",
        (0, 0),
    ),
    "a scale alone": (lambda n: n.padded_conv(n.Mul(n.input(2, 4, 4, 4), 0.25)), "Conv", (0, 0)),
    "scaler": (lambda n: dense(n, scaler(n)), "MatMul Add", (1, 0)),
    "scaler of one value": (lambda n: dense(n, scaler(n, offset=[1.0], scale=[2.0])), "MatMul Add", (1, 0)),
    "regressor": (lambda n: n.LinearRegressor(scaler(n), coefficients=[1.0, 2, 3, 4], **ML), "LinearRegressor", (1, 0)),
}


@pytest.mark.parametrize("name", FOLDS)
def test_folds_as_one(name):
    make, left, counts = FOLDS[name]
    result = fold(build(make))
    assert [node.op_type for node in result.model.graph.node] == left.split()
    assert (result.before.normalizations, result.after.normalizations, len(result.kept)) == (*counts, counts[1])
    assert len(result.folded) == 1


@pytest.mark.parametrize(
    ("code", "make"),
    [
        ("padding", lambda n: n.padded_conv(n.decomposed(n.opaque()))),
        ("padding", lambda n: n.Tanh(n.decomposed(n.Pad(n.conv(), [0, 0, 1, 1] * 2)))),
        ("nonlinear", lambda n: n.Relu(n.decomposed(n.Relu(n.conv())))),
        ("axis", lambda n: n.conv(n.decomposed(n.opaque(), (4,)))),
        ("axis", lambda n: n.conv(n.decomposed(n.Abs(n.opaque(2, 1, 4, 4))))),
        ("unknown-shape", lambda n: n.conv(n.decomposed(n.Abs(n.opaque(2, "C", 4, 4))))),
        ("cancellation", lambda n: n.conv(n.Mul(n.Sub(n.opaque(), channels(n) * 1000), channels(n)))),
        ("invalid-parameters", lambda n: n.decomposed(n.conv(), scale=[1, np.inf, 1, 1])),
        ("ill-conditioned", lambda n: [n.Tanh(n.decomposed(x := n.conv(), scale=[1, 0, 1, 1])), n.conv(x)]),
        ("nonlinear", lambda n: dense(n, scaler(n, n.input("N", 4, dtype=np.float64)))),
        ("axis", lambda n: dense(n, scaler(n, n.input(4, 4, 4)))),
        ("invalid-parameters", lambda n: dense(n, scaler(n, offset=[1.0]))),
        ("invalid-parameters", lambda n: n.LinearRegressor(scaler(n), coefficients=[1.0] * 4, targets=3, **ML)),
    ],
)
def test_stays_whole_with_a_reason(code, make):
    result = bnfold.fuse(model := build(make))
    assert (result.model, [kept.code for kept in result.kept], result.after.normalizations) == (model, [code], 1)


PATTERNS = {
    "layer norm": lambda n: dense(n, decomposed_norm(n)),
    "group norm": lambda n: n.conv(group_norm(n)),
    "scalars": lambda n: n.conv(n.Add(n.Mul(n.opaque(), 0.2), 0.5)),
    "a broadcast": lambda n: n.conv(n.decomposed(n.opaque(2, 1, 4, 4))),
    "positions": lambda n: dense(n, n.decomposed(n.input(4, 4, 4), (4, 4))),
    "a gelu on an input": lambda n: n.conv(gelu(n, n.input(2, 4, 4, 4))),
    "an embedding": lambda n: n.Add(n.Gather(n.normal(9, 4), n.input(4, 4, dtype=np.int64)), n.normal(4)),
    "a shift before padding": lambda n: n.padded_conv(n.Sub(n.input(2, 4, 4, 4), channels(n))),
    "integers": lambda n: n.Add(n.Mul(n.input(4, 4, dtype=np.int32), np.int32([1, 2, 3, 4])), np.int32([1, 2, 3, 4])),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_other_patterns_stay_and_are_no_survivors(name):
    result = bnfold.fuse(model := build(PATTERNS[name]))
    assert (result.model, result.kept, result.before.normalizations) == (model, (), 0)


@pytest.mark.parametrize(
    ("make", "leftover", "left"),
    [
        (lambda n: n.decomposed(n.opaque()), "conv", "Conv"),
        (lambda n: n.decomposed(n.opaque()), "mul-add", "Mul Add"),
        (lambda n: n.decomposed(n.opaque(), (4,)), "conv", "Mul Add"),
        (lambda n: n.Div(n.Sub(n.opaque(), channels(n)), channels(n)), "mul-add", "Mul Add"),
        (lambda n: n.Div(n.Sub(n.opaque(), channels(n) * 1000), channels(n)), "conv", "Sub Conv"),
        (lambda n: n.bn(n.Div(n.opaque(), channels(n))), "mul-add", "Mul Add"),
        (lambda n: scaler(n, n.opaque(4, 4)), "conv", "Mul Add"),
    ],
)
def test_leftover(make, leftover, left):
    assert [node.op_type for node in fold(build(make), leftover=leftover).model.graph.node][1:] == left.split()


def test_each_channel_of_an_input_may_have_its_own_preprocessing():
    def make(n):
        x = n.input(2, 4, 4, 4)
        planes = [n.Add(n.Mul(n.Unsqueeze(n.Gather(x, at, axis=1), [1]), 0.5 + at), 0.1) for at in range(4)]
        return n.conv(n.Concat(*planes, axis=1))

    assert operators(fold(build(make)).model).keys() == {"Gather", "Unsqueeze", "Concat", "Conv"}


def test_a_group_norm_is_no_layer_norm():
    assert bnfold.fuse(build(lambda n: n.conv(group_norm(n))), layer_norm=True).kept == ()


def test_excluding_one_of_its_nodes_keeps_it_whole():
    model = build(lambda n: n.Add(n.Mul(n.conv(), channels(n), name="scale"), channels(n), name="shift"))
    result = bnfold.fuse(model, exclude="shift", max_kept=0)
    assert (result.model, [(kept.node, kept.code) for kept in result.kept]) == (model, [("scale", "excluded")])


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--max-left 1", 0),
        ("--max-kept 2", 0),
        ("--max-kept 1", 1),
        ("--max-kept 0 --leftover conv", 0),
        ("--max-kept 1 --leftover mul-add", 1),
        ("--max-kept -1", 2),
    ],
)
def test_max_kept_counts_both_spellings(command, save, flags, code):
    path = save(build(lambda n: [n.bn(n.opaque()), n.decomposed(n.opaque())]))
    assert command("inspect", path, *flags.split()).code == code


def test_the_keras_sample(command):
    ran = command("fuse", ROOT / "sample_models/keras.onnx", "-o", "out.onnx", "--max-kept", 0)
    assert (ran.code, operators(onnx.load("out.onnx"))["Mul"]) == (0, 0)
    assert all(words in ran.out for words in ("decomposed normalizations (Mul + Add)", "3 -> 0 normalizations"))


def overridable():
    net = Net()
    return net.model(net.bn(net.conv()), net.decomposed(net.conv()), list_initializers=True)


@pytest.mark.parametrize(
    ("model", "flag", "said"),
    [
        (overridable(), "--freeze-initializers", "would fold 2 more normalizations and save 3 nodes"),
        (build(repvgg), "--merge-branches", "would fold 1 more normalization and save 4 nodes"),
        (build(lambda n: n.Add(n.conv(x := n.opaque()), x)), "--merge-branches", "would save 1 node"),
        (
            build(lambda n: dense(n, decomposed_norm(n))),
            "--layer-norm",
            "would fold 1 more normalization and save 2 nodes",
        ),
    ],
)
def test_names_each_flag_that_would_gain(command, save, model, flag, said):
    path = save(model)
    ran = command("inspect", path)
    assert (ran.out.splitlines()[-1].split(maxsplit=1), "to fold" in ran.out and "fold " in said) == (
        ["Try", f"{flag} {said}"],
        False,
    )
    without, with_flag = (command("inspect", path, "--json", *words).json for words in ([], [flag]))
    (gain,) = without["suggestions"]
    assert (gain["flag"], gain["nodes"]) == (flag, without["after"]["nodes"] - with_flag["after"]["nodes"])
    assert with_flag["suggestions"] == []
    assert ("Try" in command("fuse", path, "--no-verify").out) == bool(without["kept"])


def test_a_flag_that_would_gain_nothing_is_not_named():
    net = Net()
    model = net.model(net.bn(net.opaque()), net.Tanh(decomposed_norm(net)), list_initializers=True)
    result = bnfold.fuse(model, dry_run=True)
    assert ([kept.op_type for kept in result.kept], result.suggestions) == ([BN], ())
