"""Pairs that share no names, constants that point at an input, and rewrites that are right as a whole."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnfold
from tests.helpers.int8 import normal, quantized
from tests.helpers.nets import build, constants
from tests.helpers.pairs import anonymous, copied, fused, input_of, renamed, scaled, verified, without_any_name


def deep(n, between=lambda n, x: n.Relu(x)):
    x = n.input(1, 8, 10, 10)
    for _ in range(8):
        x = between(n, n.padded_conv(x, channels=(8, 8)))
    n.GlobalAveragePool(x)
    n.nodes[-1].output[0] = "y"
    return "y"


def convs(model):
    return [node for node in model.graph.node if node.op_type == "Conv"]


def edited(model, name, edit):
    model = copied(model)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(edit(constants(model)[name])), name))
    return model


def with_channels(model, choose):
    """Every layer but the last keeps the chosen channels, in their order, and the next one reads them so."""
    for number, (first, second) in enumerate(zip(convs(model), convs(model)[1:], strict=False)):
        kept = choose(np.random.default_rng(number))
        for name in first.input[1:]:
            model = edited(model, name, lambda values, kept=kept: values[kept])
        model = edited(model, second.input[1], lambda values, kept=kept: values[:, kept])
    return model


def with_a_dead_channel(model):
    for conv in convs(model)[:-1]:
        model = scaled(scaled(model, conv.input[1], 7, 0), conv.input[2], 7, 0)
    return model


def channels_last(n, x):
    return n.Transpose(n.Relu(n.Transpose(x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])


TOOLS = {
    "renames": lambda model: model,
    "runs channels last": lambda model: with_a_dead_channel(build(lambda n: deep(n, channels_last))),
    "reorders channels": lambda model: with_channels(model, lambda rng: rng.permutation(8)),
    "prunes": lambda model: with_channels(model, lambda _: np.arange(7)),
    "equalizes": lambda model: fused(model, equalize=True),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_small_fault_is_named_in_both_models(tool):
    model = with_a_dead_channel(build(deep))
    other = without_any_name(TOOLS[tool](model))
    assert verified(model, other).ok
    result = verified(model, scaled(other, input_of(other, "Conv", nth=3), (2, slice(4)), 1.01))
    found, names = result.first_difference, [convs(version)[3].name for version in (other, model)]
    assert [found.node, found.original_node] == names and all(name in result.message for name in names)


def test_the_layers_after_a_large_fault_are_judged_too():
    model = build(deep)
    other = without_any_name(model)
    for nth in (2, 5):
        other = edited(other, input_of(other, "Conv", nth=nth), lambda values: -values.transpose(1, 0, 3, 2))
    failed = [change.node for change in verified(model, other).changes if not change.passed]
    assert [name for name in failed if "conv" in name] == [convs(other)[nth].name for nth in (2, 5)]


def test_a_fault_is_located_among_numbers_that_shifted():
    def numbered(model):
        return renamed(model, {node.output[0]: f"t{at}" for at, node in enumerate(model.graph.node[:-1])})

    model = build(lambda n: deep(n, lambda n, x: n.Relu(n.bn(x, 8))))
    other = numbered(fused(model))
    assert verified(numbered(model), other).ok
    wrong = scaled(other, input_of(other, "Conv", nth=4), 2, 1.01)
    assert verified(numbered(model), wrong).first_difference.node == convs(model)[4].name


def test_compare_pairs_layers_without_names():
    model, x = build(deep), normal(1, 8, 10, 10)
    other = without_any_name(
        scaled(fused(model, equalize=True), input_of(fused(model, equalize=True), "Conv", nth=3), (..., 0), 1.3)
    )
    layers = bnfold.compare(model, quantized(other, x), inputs=x).layers
    assert len(layers) >= 7 and layers[0].node == convs(other)[3].name


def pair(make, first, second):
    model, other = (build(lambda n, value=value: make(n, value)) for value in (first, second))
    other.graph.output[0].CopyFrom(model.graph.output[0])
    other.graph.node[-1].output[0] = model.graph.output[0].name
    return model, other


def detector(n, threshold, bias=-6.0):
    x = n.input(1, 20, 6)
    scores = n.Transpose(n.Sigmoid(n.Add(n.MatMul(x, n.normal(6, 1)), bias)), perm=[0, 2, 1])
    return n.NonMaxSuppression(n.MatMul(x, n.normal(6, 4)), scores, [30], [1.0], [threshold])


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (detector, 0.25, 0.2501),
        (lambda n, value: n.Greater(n.input(4), value), 77.0, 77.5),
        (lambda n, value: n.Equal(n.Cast(n.input(1, 8, dtype=np.int32), to=7), value), 50256, 50257),
        (lambda n, value: n.Slice(n.input(1, "T", 4), [0], [value], [1]), 512, 1024),
        (lambda n, value: n.Slice(n.input("T", 4), [-value], [1 << 40], [0]), 300, 1 << 40),
    ],
)
def test_a_changed_constant_is_tried_on_both_sides(make, first, second):
    model, other = pair(make, first, second)
    assert verified(model, anonymous(other)).status == "mismatch"
    assert verified(model, anonymous(model)).ok


def test_a_threshold_that_the_values_cannot_reach_is_no_fault():
    assert verified(*pair(lambda n, value: n.Greater(n.Tanh(n.input(4)), value), 2.0, 3.0)).ok


def test_an_operator_that_selected_nothing_is_no_evidence():
    def count(n, value):
        return n.Size(n.NonZero(n.Cast(n.Mul(n.Cast(n.input(4, dtype=bool), to=1), value), to=7)))

    model, other = pair(count, 0.5, 0.25)
    result = verified(model, anonymous(other))
    assert result.status == "unverified" and "selects nothing" in result.message


def decoder(n, is_causal):
    x, past = n.input(1, "steps", 8), n.input(1, "past", 8)
    n.inputs.append(onnx.helper.make_tensor_value_info("attention_mask", onnx.TensorProto.FLOAT, [1, "total"]))
    keys = n.Concat(past, n.MatMul(x, n.normal(8, 8)), axis=1)
    scores = n.Add(n.MatMul(x, n.Transpose(keys, perm=[0, 2, 1])), "attention_mask")
    offset = n.Squeeze(n.Shape(past, start=1, end=2))
    return n.MatMul(n.Trilu(scores, offset, upper=0) if is_causal else n.Identity(scores), keys)


def test_a_decoder_runs_with_a_past():
    result = verified(*pair(decoder, True, False))
    assert result.status == "mismatch"
    assert result.input_shapes == {"x1": (1, 5, 8), "x2": (1, 3, 8), "attention_mask": (1, 8)}


@pytest.mark.parametrize("others", [0, 2])
def test_the_users_data_is_not_excused_by_a_discontinuity(tmp_path, others):
    def make(n, value):
        x = n.input(1, 3, 4, 4)
        flag = n.ReduceMax(n.Cast(n.Equal(n.Abs(x), 200.0), to=1))
        return n.Add(n.conv(x, channels=(3, 4)), n.Mul(flag, value))

    x = normal(1 + others, 3, 4, 4)
    x[-1, 0, 0, 0] = 200
    np.save(tmp_path / "x.npy", x)
    model, other = pair(make, 0.0, 100.0)
    assert verified(model, anonymous(other), inputs=tmp_path / "x.npy").status == "mismatch"


def test_rounding_that_is_measured_still_excuses_the_users_data(tmp_path):
    model = build(lambda n: n.Mod(n.Floor(n.Mul(n.Abs(n.bn(n.padded_conv())), 1e7)), 2.0, fmod=1))
    np.save(tmp_path / "x.npy", normal(2, 4, 4, 4))
    result = verified(model, fused(model), inputs=tmp_path / "x.npy")
    assert result.ok and result.outputs[0].error > 0.1 and "rounding" in result.outputs[0].note


def attention(n, value):
    x = n.input(6, 8)
    scores = n.Tanh(n.MatMul(n.MatMul(x, n.normal(8, 8)), n.Transpose(x)))
    return n.MatMul(n.Softmax(n.Add(scores, np.triu(np.full((6, 6), value, np.float32), 1))), x)


def padded_attention(n, value):
    x = n.input(6, 8)
    n.inputs.append(onnx.helper.make_tensor_value_info("attention_mask", onnx.TensorProto.INT64, [1, 6]))
    mask = n.Mul(n.Sub(1.0, n.Cast("attention_mask", to=1)), value)
    for _ in range(2):
        x = n.MatMul(n.Softmax(n.Add(n.Tanh(n.MatMul(x, n.Transpose(x))), mask)), x)
    return x


def shifted_logits(n, value):
    return n.Softmax(n.Add(n.MatMul(n.input(6, 8), n.normal(8, 8)), value))


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("make", "first", "second", "status"),
    [
        (attention, LOWEST, -1e4, "ok"),
        (attention, -np.inf, -1e4, "ok"),
        (attention, LOWEST, -5.0, "mismatch"),
        (padded_attention, LOWEST, -1e4, "ok"),
        (padded_attention, LOWEST, -5.0, "mismatch"),
        (shifted_logits, 0.0, 2.0, "ok"),
        (shifted_logits, np.zeros(8, np.float32), np.float32([2] * 7 + [2.1]), "mismatch"),
    ],
)
@pytest.mark.parametrize("rename", [copied, anonymous])
def test_a_difference_is_judged_where_it_ends(make, first, second, status, rename):
    model, other = pair(make, first, second)
    result = verified(model, rename(other))
    assert result.status == status, result.message


@pytest.mark.parametrize(
    ("function", "status"), [("Sigmoid", "ok"), ("Tanh", "ok"), ("Exp", "ok"), ("Abs", "mismatch")]
)
@pytest.mark.parametrize("rename", [copied, anonymous])
def test_a_function_may_move_across_a_top_k_if_it_keeps_the_order(function, status, rename):
    def make(n, is_first):
        x = n.MatMul(n.input(4, 8), n.normal(8, 30))
        values, indices = n.TopK(getattr(n, function)(x) if is_first else x, [5], outputs=2)
        values = values if is_first else getattr(n, function)(values)
        return n.Concat(values, n.Cast(indices, to=1), axis=1)

    model, other = pair(make, True, False)
    top, later = (next(node for node in version.graph.node if node.op_type == "TopK") for version in (model, other))
    names = dict(zip(later.output, top.output, strict=True)) | {other.graph.node[2].output[0]: "moved"}
    result = verified(model, rename(renamed(other, names)))
    assert result.status == status, result.message
