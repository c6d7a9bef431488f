"""The folds that a flag asks for, quantized weights, and folds inside subgraphs and functions."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import bnfold
from tests.helpers.blocks import (
    decomposed_norm,
    dense,
    inside_if,
    inside_loop,
    inside_scan,
    repvgg,
    with_functions,
)
from tests.helpers.nets import BN, ROOT, Net, assert_close, build, constants, feeds, fold, operators, run

SIGNS = [1.0, -0.5, 0.0, 2.0]


def parallel(n, *kinds):
    x = n.opaque(2, 4, 7, 7)
    return n.Sum(*(n.conv(x, **kind) for kind in kinds))


def rep_mixer(n, scales):
    x = n.opaque()
    difference = n.Sub(n.Add(n.bn(n.padded_conv(x, group=4)), n.bn(x)), n.bn(x))
    return n.Add(x, n.Mul(np.float32(scales).reshape(4, 1, 1), difference))


def two_groups(n):
    first, second = n.opaque(), n.input(2, 4, 4, 4)
    return n.Add(n.Add(n.Add(n.padded_conv(first), n.padded_conv(second)), n.conv(second)), n.conv(first))


def kernel(height, width, **attributes):
    return {"kernel": (height, width), "pads": [height // 2, width // 2] * 2} | attributes


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (repvgg, {"Conv": 1, "Relu": 1}),
        (lambda n: repvgg(n, group=4), {"Conv": 1, "Relu": 1}),
        (lambda n: parallel(n, kernel(1, 3), kernel(3, 3), kernel(3, 1), kernel(3, 3, group=2)), {"Conv": 1}),
        (lambda n: parallel(n, kernel(3, 3, strides=[2, 2]), kernel(1, 1, strides=[2, 2])), {"Conv": 1}),
        (lambda n: parallel(n, kernel(5, 5), kernel(3, 3, dilations=[2, 2], pads=[2] * 4)), {"Conv": 1}),
        (lambda n: parallel(n, kernel(5, 5), kernel(3, 3, dilations=[2, 2], pads=[2] * 4, group=2)), {"Conv": 1}),
        (lambda n: parallel(n, *[kernel(3, 3, dilations=[2, 2], pads=[2] * 4)] * 2), {"Conv": 1}),
        (lambda n: parallel(n, {"kernel": (2, 2), "auto_pad": "SAME_LOWER"}, kernel(1, 1)), {"Conv": 1}),
        (lambda n: n.Add(n.Add(n.conv(x := n.opaque()), n.input(2, 4, 4, 4)), n.padded_conv(x)), {"Conv": 1, "Add": 1}),
        (lambda n: n.Sum(n.conv(x := n.opaque()), n.padded_conv(x), n.input(2, 4, 4, 4)), {"Conv": 1, "Sum": 1}),
        (lambda n: n.bn(n.Add(n.padded_conv(x := n.opaque(), group=4), x)), {"Conv": 1}),
        (lambda n: n.Sub(x := n.opaque(), n.padded_conv(x)), {"Conv": 1}),
        (lambda n: n.Add(n.decomposed(x := n.opaque()), n.padded_conv(x)), {"Conv": 1}),
        (lambda n: rep_mixer(n, [1e-5, 0, -1, 2]), {"Conv": 1}),
        (lambda n: n.Add(n.Sub(x := n.opaque(), n.input(2, 4, 4, 4)), n.conv(x)), {"Conv": 1, "Neg": 1, "Add": 1}),
        (
            lambda n: n.Add(n.Mul(n.Add(n.conv(x := n.opaque()), n.input(4)), n.normal(4, 1, 1)), n.padded_conv(x)),
            {"Conv": 2, "Mul": 1, "Add": 2},
        ),
        (two_groups, {"Conv": 2, "Add": 1}),
        (lambda n: n.Add(n.conv(x := n.opaque(), (4, 1)), x), {"Conv": 1, "Add": 1}),
        (lambda n: n.Add(n.Mul(n.conv(x := n.opaque()), n.normal(4)), x), {"Conv": 1, "Mul": 1, "Add": 1}),
        (
            lambda n: parallel(n, kernel(3, 3, strides=[4, 4]), {"strides": [4, 4], "auto_pad": "SAME_UPPER"}),
            {"Conv": 2, "Sum": 1},
        ),
        # A merged kernel would be larger than any branch's, or a branch is not free to go.
        (lambda n: parallel(n, kernel(1, 3), kernel(3, 1)), {"Conv": 2, "Sum": 1}),
        (lambda n: parallel(n, kernel(3, 3), kernel(3, 3, dilations=[2, 2], pads=[2] * 4)), {"Conv": 2, "Sum": 1}),
        (lambda n: parallel(n, kernel(3, 3, group=4), kernel(1, 1)), {"Conv": 2, "Sum": 1}),
        (lambda n: [n.Add(y := n.conv(x := n.opaque()), n.padded_conv(x)), y], {"Conv": 2, "Add": 1}),
        (lambda n: n.Add(n.padded_conv(x := n.opaque()), n.bn(x, mean=500)), {"Conv": 1, "Add": 1, BN: 1}),
    ],
)
def test_merge_branches(make, left):
    assert operators(fold(build(make), merge_branches=True).model) == left | {"Tanh": 1}


@pytest.mark.parametrize(("second", "convs"), [(3e38, 2), (-3e38, 1)])
def test_branches_merge_unless_their_sum_overflows(second, convs):
    def make(n):
        x = n.opaque()
        return n.Add(*(n.Conv(x, np.full((4, 4, 1, 1), weight, np.float32)) for weight in (3e38, second)))

    assert operators(bnfold.fuse(build(make), merge_branches=True, verify=False).model)["Conv"] == convs


@pytest.mark.parametrize("verify", [False, True])
def test_a_flag_is_suggested_with_or_without_verifying(verify):
    assert [found.flag for found in bnfold.fuse(build(repvgg), verify=verify).suggestions] == ["--merge-branches"]


def test_a_run_that_fails_still_suggests_a_flag():
    with pytest.raises(bnfold.RejectedError) as rejected:
        bnfold.fuse(build(repvgg), max_left=0)
    assert [found.flag for found in rejected.value.result.suggestions] == ["--merge-branches"]


def test_a_surviving_branch_names_the_flag():
    result = fold(build(repvgg))
    assert [(kept.code, kept.flag) for kept in result.kept] == [("branches", "--merge-branches")]
    assert operators(result.model)["Conv"] == 2


@pytest.mark.parametrize(
    ("shape", "leftover", "dtype", "made"),
    [
        ((2, 4, 4, 4), "conv", np.float32, {"Conv": 1}),
        ((2, 4, 4), "conv", np.float32, {"Conv": 1}),
        ((4, 4), "conv", np.float32, {"Mul": 1, "Add": 1}),
        ((2, 4, 4), "conv", np.float64, {"Mul": 1, "Add": 1}),
        ((4, 4, 4, 4), "mul-add", np.float32, {"Mul": 1, "Add": 1}),
    ],
)
def test_leftover(shape, leftover, dtype, made):
    model = build(lambda n: n.bn(n.input(*shape), gamma=SIGNS), dtype=dtype)
    assert operators(fold(model, leftover=leftover).model) == made


def test_leftover_of_unknown_rank():
    model = build(lambda n: n.bn(n.input(4, 4, 4)))
    values = feeds(model)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    fused = bnfold.fuse(model, leftover="conv", verify=False).model
    assert operators(fused)[BN] == 0
    assert_close(run(fused, values)[0], run(model, values)[0], 1e-6)


def test_leftover_keeps_what_it_cannot_rewrite():
    model = build(
        lambda n: [n.bn(n.opaque(), training_mode=1, outputs=3)[0], n.bn(n.opaque(), var=-1), n.bn(n.opaque())]
    )
    assert [kept.code for kept in bnfold.fuse(model, leftover="conv").kept] == ["training", "invalid-parameters"]


def gemm(n):
    return n.Gemm(n.input(4, 4), n.normal(4, 4))


@pytest.mark.parametrize(
    ("make", "options", "name", "merged"),
    [
        (lambda n: n.Relu(n.bn(n.conv())), {}, "Relu", "FusedConv"),
        (lambda n: n.Clip(n.bn(n.conv()), 0.0, 0.5), {}, "bounded Relu", "FusedConv"),
        (lambda n: n.Clip(n.bn(n.conv()), min=-1.0, max=0.5), {"opset": 10}, "lower-upper bounded Relu", "FusedConv"),
        (lambda n: n.Clip(n.bn(n.conv()), "", 0.5), {}, "lower-upper bounded Relu", "FusedConv"),
        (lambda n: n.HardSigmoid(n.bn(n.conv()), alpha=0.4), {}, "HardSigmoid", "FusedConv"),
        (lambda n: n.LeakyRelu(n.bn(gemm(n))), {}, "LeakyRelu", "FusedGemm"),
        (lambda n: n.Relu(n.bn(gemm(n))), {}, "Relu", "FusedGemm"),
        (lambda n: n.Clip(n.bn(gemm(n)), 0.0, 6.0), {}, "bounded Relu", None),
        (lambda n: n.Clip(n.bn(n.conv()), 1.0, -1.0), {}, "Clip", None),
        (lambda n: n.Clip(n.bn(n.conv()), n.input()), {}, "Clip", None),
        (lambda n: [n.Relu(y := n.bn(n.conv())), y], {}, "Relu", None),
        (lambda n: n.Relu(n.bn(n.conv())), {"dtype": np.float16}, "Relu", None),
    ],
)
def test_activations(make, options, name, merged):
    model = build(make, **options)
    tolerance = 3e-3 if "dtype" in options else 2e-5
    standard, lowered = fold(model, tolerance), fold(model, tolerance, target="onnxruntime")
    assert standard.model.opset_import == model.opset_import
    assert [(folded.activation, folded.activation_merged) for folded in standard.folded] == [(name, False)]
    assert [(folded.activation, folded.activation_merged) for folded in lowered.folded] == [(name, bool(merged))]
    assert operators(lowered.model) == ({merged: 1} if merged else operators(standard.model))


def test_a_leftover_and_its_clip_become_one_node():
    model = build(lambda n: n.Clip(n.bn(n.input(2, 4, 4, 4)), 0.0, 1.0))
    assert operators(fold(model, leftover="conv", target="onnxruntime").model) == {"FusedConv": 1}


def layer_norm(n):
    return n.LayerNormalization(n.input(4, 4, 4), n.normal(4), n.normal(4))


@pytest.mark.parametrize(
    ("make", "opset", "nodes_saved"),
    [
        (lambda n: [dense(n, y := decomposed_norm(n)), dense(n, y), dense(n, y)], 17, 2),
        (lambda n: n.MatMul(decomposed_norm(n), n.normal(4, 4)), 17, 1),
        (lambda n: n.MatMul(decomposed_norm(n, rms=True), n.normal(4, 4)), 17, 1),
        (lambda n: dense(n, layer_norm(n)), 17, 0),
        (lambda n: n.Gemm(n.Reshape(layer_norm(n), [-1, 4]), n.normal(4, 4), transB=1), 17, 0),
        (lambda n: n.MatMul(n.RMSNormalization(n.input(4, 4, 4), n.normal(4)), n.normal(4, 4)), 23, 0),
    ],
)
def test_layer_norm_moves_only_on_request(make, opset, nodes_saved):
    model = build(make, opset=opset, ir=10)
    assert bnfold.fuse(model).model == model
    result = fold(model, layer_norm=True)
    assert [folded.kind for folded in result.folded] == ["layer-norm"]
    assert result.before.nodes - result.after.nodes == nodes_saved
    for node in result.model.graph.node:
        if node.op_type.endswith("Normalization"):
            assert [constants(result.model)[name].tolist() for name in node.input[1:]] == [[1] * 4]


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda n: n.Add(dense(n, y := layer_norm(n)), y), "no-layer"),
        (lambda n: n.MatMul(layer_norm(n), n.normal(4, 4)), "cost"),
        (lambda n: dense(n, n.Transpose(layer_norm(n))), "axis"),
        (lambda n: [dense(n, y := decomposed_norm(n)), y], "graph-output"),
    ],
)
def test_layer_norm_stays(make, code):
    model = build(make)
    result = bnfold.fuse(model, layer_norm=True)
    assert (result.model, [kept.code for kept in result.kept]) == (model, [code])
    assert bnfold.fuse(model, layer_norm=True, leftover="conv").model == model
    assert "--leftover" not in result.kept[0].cure


def after_a_computed_reshape(n):
    """As attention joins its heads."""
    x = n.input("batch", "tokens", 2, 2)
    shape = n.Concat(n.Gather(n.Shape(x), [0, 1]), [4], axis=0)
    return decomposed_norm(n, x=n.Reshape(x, shape))


@pytest.mark.parametrize("opset", [11, 13, 17])
def test_layer_norm_after_a_reshape_to_a_computed_shape(opset):
    pre_norm = build(lambda n: dense(n, after_a_computed_reshape(n)), opset=opset)
    assert [folded.kind for folded in fold(pre_norm, layer_norm=True).folded] == ["layer-norm"]
    post_norm = build(lambda n: n.Add(dense(n, y := after_a_computed_reshape(n)), y), opset=opset)
    assert [kept.code for kept in bnfold.fuse(post_norm, layer_norm=True).kept] == ["no-layer"]


def quantized_weights(n, low=-127, zero=(0, 0, 0, 0), dtype=np.int8, axis=0):
    integers = n.rng.integers(low, low + 255, (4, 4, 3, 3)).astype(dtype)
    integers[:, 0, 0, 0] = low
    if axis is None:
        return n.DequantizeLinear(integers, 0.01)
    return n.DequantizeLinear(integers, n.positive(4) / 100, np.array(zero, dtype), axis=axis)


def quantized_conv(n, **options):
    return n.bn(n.Conv(n.input(2, 4, 4, 4), quantized_weights(n, **options)), gamma=SIGNS)


@pytest.mark.parametrize("options", [{}, {"low": 0, "zero": (100, 30, 128, 7), "dtype": np.uint8}])
def test_quantized_weights_stay_quantized(options):
    fused = fold(build(lambda n: quantized_conv(n, **options))).model
    assert operators(fused) == {"DequantizeLinear": 1, "Conv": 1}
    integers, scales, _ = (constants(fused)[name] for name in fused.graph.node[0].input)
    assert (integers.dtype, scales.shape, bool(scales.min() > 0)) == (options.get("dtype", np.int8), (4,), True)


def test_a_shared_dequantizer_is_copied():
    def make(n):
        x, weights = n.input(2, 4, 4, 4), quantized_weights(n)
        return [n.bn(n.Conv(x, weights), gamma=SIGNS), n.Conv(x, weights)]

    assert operators(fold(build(make)).model) == {"DequantizeLinear": 2, "Conv": 2}


@pytest.mark.parametrize("options", [{"low": -128}, {"axis": None}, {"axis": 1}])
def test_quantized_weights_that_cannot_take_it(options):
    assert [kept.code for kept in bnfold.fuse(build(lambda n: quantized_conv(n, **options))).kept] == ["quantized"]


def fake_quantized(n, weights, steps, zero):
    steps, zero = n.const(steps), n.const(zero)
    return n.DequantizeLinear(n.QuantizeLinear(weights, steps, zero, axis=0), steps, zero, axis=0)


def integers_of(model):
    (node,) = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    zero = constants(model)[node.input[2]].astype(int).reshape(-1, 1, 1, 1)
    return run(model, feeds(model), [node.output[0]])[0] - zero


@pytest.mark.parametrize("zero", [np.zeros(4, np.int8), np.uint8([127, 100, 30, 140])])
def test_fake_quantized_weights_keep_their_integers(zero):
    def make(n):
        # Each lies in the middle between two integers, where the least error would move it, or past the last one.
        steps, halves = n.positive(4) / 100, n.rng.integers(-127, 150, (4, 4, 3, 3)) + 0.5
        weights = (halves * steps.reshape(4, 1, 1, 1)).astype(np.float32)
        return n.bn(n.Conv(n.input(2, 4, 4, 4), fake_quantized(n, weights, steps, zero)), gamma=SIGNS)

    fused = fold(model := build(make)).model
    quantize, dequantize, _ = fused.graph.node
    assert quantize.input[1:] == dequantize.input[1:]
    assert np.array_equal(integers_of(fused), integers_of(model) * np.sign(SIGNS).reshape(4, 1, 1, 1))


def trained_conv_bn(n, error=1.0, bias=True, low=-100):
    """As PyTorch trains a Conv and its normalization, with one scale for all the weights."""
    gamma, var = np.float32([1, -0.5, 0.3, 2]), n.positive(4)
    factors = gamma / np.sqrt(var + np.float32(1e-5)) * np.float32(error)
    weights = fake_quantized(n, n.rng.uniform(low, 100, (4, 4, 3, 3)).astype(np.float32), np.float32(1), np.int8(0))
    y = n.Div(n.Conv(n.input(2, 4, 4, 4), weights), factors.reshape(1, 4, 1, 1))
    return n.bn(n.Add(y, n.normal(1, 4, 1, 1)) if bias else y, gamma=gamma, var=var)


@pytest.mark.parametrize("options", [{}, {"bias": False, "low": -300}, {"error": 3.0}])
def test_scales_that_cancel_need_no_scale_per_channel(options):
    result = fold(model := build(lambda n: trained_conv_bn(n, **options)))
    assert operators(result.model) == {"QuantizeLinear": 1, "DequantizeLinear": 1, "Conv": 1}
    assert (result.before.normalizations, len(result.folded)) == (1, 1)
    assert np.array_equal(integers_of(result.model), integers_of(model))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: trained_conv_bn(n, error=[1, 1, 1, 1.00001]),
        lambda n: n.bn(
            n.Conv(n.opaque(), fake_quantized(n, n.normal(4, 4, 3, 3), n.positive(4) / 1e3, np.zeros(4, np.int8))),
            gamma=SIGNS,
        ),
    ],
)
def test_advice_suits_a_model_that_was_trained_with_quantization(make):
    (kept,) = bnfold.fuse(build(make)).kept
    assert (kept.code, "train with" in kept.reason, "float model" in kept.reason) == ("quantized", True, False)


def test_nothing_folds_after_a_quantized_activation(tmp_path):
    class Images(quantization.CalibrationDataReader):
        batches = iter([{"image": np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(ROOT / "sample_models/resnet.onnx", tmp_path / "int8.onnx", Images(), per_channel=True)
    result = bnfold.fuse(tmp_path / "int8.onnx")
    assert not result.folded
    assert len(result.kept) == 9
    assert all(kept.code == "quantized" and "fuse the float model first" in kept.reason for kept in result.kept)


@pytest.mark.parametrize(("make", "ir"), [(inside_if, 8), (inside_if, 3), (inside_loop, 8), (inside_scan, 8)])
def test_folds_inside_subgraphs(make, ir):
    model = build(make, ir=ir)
    assert operators(fold(model).model)[BN] == 0
    assert bnfold.fuse(model).verification.changes


def test_inlines_only_the_calls_that_fold():
    result = fold(build(lambda n: n.Norm(with_functions(n), *n.positive(4, 4), domain="local"), ir=10))
    assert [node.op_type for node in result.model.graph.node] == ["Conv", "Squash", "Norm"]
    assert [function.name for function in result.model.functions] == ["Norm", "Squash"]
    assert [kept.code for kept in result.kept] == ["no-layer"]


def test_a_fold_crosses_into_a_call():
    fused = fold(build(lambda n: n.Norm(n.conv(with_functions(n)), *n.positive(4, 4), domain="local"), ir=10)).model
    assert operators(fused) == {"Conv": 2, "Squash": 1, "Tanh": 1}


def test_a_function_of_another_opset_stays():
    model = build(lambda n: with_functions(n, opset=15), ir=10)
    result = bnfold.fuse(model)
    assert (result.model, [kept.code for kept in result.kept]) == (model, ["function"])


def test_a_conv_outside_the_subgraph_is_not_touched():
    net = Net()
    raw = net.conv()
    branches = {name: (sub := net.branch()).graph(sub.bn(raw)) for name in ("then_branch", "else_branch")}
    result = bnfold.fuse(net.model(net.If(net.input(dtype=bool), **branches)))
    assert [kept.code for kept in result.kept] == ["subgraph"] * 2


def test_bfloat16_through_a_mean():
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
    model = build(lambda n: n.bn(n.ReduceMean(n.conv(), [2, 3], keepdims=0)), dtype=dtype, opset=22, ir=10)
    assert bnfold.fuse(model).verification.outputs[0].error < 0.02


@pytest.mark.parametrize("to", [TensorProto.DOUBLE, TensorProto.BFLOAT16])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_types_that_onnxruntime_lacks(to, op_type):
    dtype = helper.tensor_dtype_to_np_dtype(to)
    shape = (4, 2, 3, 3)
    model = build(
        lambda n: n.bn(getattr(n, op_type)(n.input(2, 4, 5, 5), n.normal(*shape), group=2)),
        dtype=dtype,
        opset=22,
        ir=10,
    )
    result = bnfold.fuse(model)
    assert any("reference evaluator" in warning for warning in result.verification.warnings) == (
        to == TensorProto.DOUBLE
    )
    weights, gamma, beta, mean, var = (values.astype(np.float64) for values in constants(model).values())
    scale = gamma / np.sqrt(var + np.float32(1e-5))
    spread = scale.reshape(4, 1, 1, 1) if op_type == "Conv" else scale.reshape(2, 2).repeat(2, 0).reshape(4, 2, 1, 1)
    for actual, expected in zip(constants(result.model).values(), (weights * spread, beta - mean * scale), strict=True):
        assert_close(actual, expected.astype(dtype), 1e-15)
