"""`quantize`, judged by onnxruntime on data that it never saw."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from tests.helpers.int8 import (
    detector,
    features,
    layers_in_int8,
    normal,
    output_of,
    quantized,
    raw_features,
    snr,
    standardizing,
)
from tests.helpers.nets import ROOT, build, constants, operators
from tests.helpers.pairs import in_float16

X, UNSEEN = normal(64, 3, 8, 8), normal(64, 3, 8, 8, seed=1)


def classifier(n):
    return n.Gemm(n.Flatten(n.GlobalAveragePool(n.Relu(n.bn(n.conv(features(n), channels=(8, 8)), 8)))), n.normal(8, 5))


def on_unseen(model, result, x=UNSEEN, part=...):
    onnx.checker.check_model(result.model, full_check=True)
    return snr(output_of(model, x)[part], output_of(result.model, x)[part])


def test_the_command_writes_a_model_with_the_same_interface_and_metadata(command, save):
    model = build(classifier, opset=11, ir=6)
    model.producer_name, model.doc_string = "exporter", "about"
    onnx.helper.set_model_props(model, {"classes": "a,b"})
    np.save("x.npy", X)
    ran = command("quantize", save(model), "--inputs", "x.npy", "--json", "--report", "r.md")
    made = onnx.load("model.int8.onnx")
    assert (ran.code, Path(ran.json["output"]).name, ran.json["int8_share"]) == (0, "model.int8.onnx", 1)
    for field in ("producer_name", "doc_string", "metadata_props"):
        assert getattr(made, field) == getattr(model, field)
    assert (made.graph.input, made.graph.output) == (model.graph.input, model.graph.output)
    assert len(layers_in_int8(made)) == 4 and "BatchNormalization" not in operators(made)
    assert "raised the opset from 11 to 13" in ran.json["preparation"][0]
    assert ran.json["bytes_after"] == Path("model.int8.onnx").stat().st_size
    figure = ran.json["comparison"]["outputs"][0]["snr_db"]
    assert figure == pytest.approx(snr(output_of(model, UNSEEN), output_of(made, UNSEEN)), abs=5) and figure > 30
    assert (ran.json["calibration_samples"], ran.json["comparison"]["samples"]) == (48, 16)
    assert "of the multiply-adds in int8" in Path("r.md").read_text()


def test_held_out_samples_have_no_effect_on_the_model():
    model, changed = build(classifier), X.copy()
    changed[1] *= 50
    first, second = (bnfold.quantize(model, inputs=each) for each in (X, changed))
    assert constants(first.model).keys() == constants(second.model).keys()
    assert all(np.array_equal(values, constants(second.model)[name]) for name, values in constants(first.model).items())
    assert second.comparison.outputs[0].snr_db < 10 and any("hardly works" in each for each in second.warnings)


@pytest.mark.parametrize("fallback", ["float", "int16"])
def test_a_target_is_met_with_the_one_tensor_that_needs_it(fallback):
    model = build(detector)
    result = bnfold.quantize(model, inputs=X, min_snr=25, fallback=fallback)
    assert [each.tensor for each in result.high_precision] == [model.graph.output[0].name]
    assert result.nodes_to_exclude == (model.graph.node[-1].name,) and result.int8_share == 1
    assert on_unseen(model, result, part=np.s_[:, 4:]) > 25
    assert any(each.dtype == np.uint16 for each in constants(result.model).values()) == (fallback == "int16")


def heavy_tail(n):
    """The first layer has little of the work, and one channel a thousand times as wide as the others."""
    factors = np.float32([1000] + [1] * 7).reshape(8, 1, 1, 1)
    wide = n.Relu(n.Conv(n.input("batch", 3, 8, 8), n.normal(8, 3, 1, 1) * factors, n.normal(8)))
    return n.padded_conv(n.Tanh(wide), channels=(8, 8))


@pytest.mark.parametrize("fallback", ["float", "int16"])
def test_the_int8_share_counts_multiply_adds_and_a_relu_is_not_lost(fallback):
    model = build(heavy_tail)
    result = bnfold.quantize(model, inputs=X, min_snr=20, fallback=fallback)
    assert layers_in_int8(result.model) == {model.graph.node[-1].name}
    assert result.int8_share == pytest.approx(8 * 9 / (8 * 9 + 3))
    assert on_unseen(model, result) > 20


def test_a_target_out_of_reach_is_exit_1_and_writes_nothing(command, save):
    np.save("x.npy", X)
    ran = command("quantize", save(build(classifier)), "--inputs", "x.npy", "--min-snr", 90, "--json")
    assert (ran.code, ran.json["status"], ran.json["output"]) == (1, "gate-failed", None)
    assert "the best found is" in ran.err and ran.json["int8_share"] >= 0.5
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.npy"]


def test_a_target_that_is_met_only_in_float_is_not_met():
    with pytest.raises(bnfold.RejectedError, match="at least half"):
        bnfold.quantize(build(classifier), inputs=X, min_snr=10, keep_float="conv*")


def test_the_flags_shape_the_model():
    model = build(classifier)
    result = bnfold.quantize(model, inputs=X, per_tensor=True, activations="int8", keep_float=["gemm*", "nothing"])
    stored = constants(result.model)
    assert all(values.size == 1 for name, values in stored.items() if name.endswith("_scale"))
    assert not any(each.dtype == np.uint8 for each in stored.values())
    gemm = next(node for node in result.model.graph.node if node.op_type == "Gemm")
    assert stored[gemm.input[1]].dtype == np.float32 and result.nodes_to_exclude == (gemm.name,)
    assert "'nothing' matches no node" in result.warnings[0] and on_unseen(model, result) > 25


def test_it_beats_the_plain_quantizer_and_takes_the_candidate_that_measures_best():
    model, x = onnx.load(ROOT / "sample_models" / "mobilenet.onnx"), normal(96, 3, 32, 32)
    result = bnfold.quantize(model, inputs=x[:64], per_tensor=True)
    plain = quantized(bnfold.fuse(model, verify=False).model, x[:64])
    assert on_unseen(model, result, x[64:]) > snr(output_of(model, x[64:]), output_of(plain, x[64:]))
    (chosen,) = [each for each in result.choices if each.chosen]
    assert chosen.snr_db >= max(each.snr_db for each in result.choices if each.seven_bit_input_layers)
    assert {each.equalized for each in result.choices} == {False, True}


def test_biases_are_corrected_for_weights_that_all_round_the_same_way():
    weights = np.full((32, 4), 0.45 / 127, np.float32)
    weights[0] = 1
    model, x = build(lambda n: n.Gemm(n.input("batch", 32), weights)), 1 + normal(128, 32) / 20
    result = bnfold.quantize(model, inputs=x[:64])
    assert on_unseen(model, result, x[64:]) > 15 + snr(output_of(model, x), output_of(quantized(model, x), x))


def test_a_small_output_is_not_clipped_on_other_data():
    model = build(classifier)
    expected, actual = output_of(model, UNSEEN), output_of(bnfold.quantize(model, inputs=X).model, UNSEEN)
    seen = output_of(model, X)
    assert expected.max() > seen.max() or expected.min() < seen.min()
    assert np.abs(actual - expected).max() < np.ptp(seen) / 6


def test_the_first_convolution_cannot_saturate():
    result = bnfold.quantize(build(classifier), inputs=X)
    nodes = {name: node for node in result.model.graph.node for name in node.output}
    first, second = (
        nodes[node.input[1]].input[0]
        for node in result.model.graph.node[:-1]
        if node.op_type == "Conv" and node.name.startswith(("conv4", "conv8"))
    )
    assert [np.abs(constants(result.model)[name]).max() for name in (first, second)] == [64, 127]


@pytest.mark.parametrize("spelling", ["Sub", "Mul", "BatchNormalization"])
def test_standardization_stays_in_float(spelling):
    model = build(lambda n: standardizing(n, spelling))
    result = bnfold.quantize(model, inputs=raw_features(256))
    assert on_unseen(model, result, raw_features(64, seed=1)) > 25 and result.int8_share == 1
    assert "standardizes" in result.float_nodes[0].reason


def test_fuse_does_not_warn_of_the_normalization_of_pictures():
    mean, std = (np.float32(each).reshape(3, 1, 1) for each in ([124, 116, 104], [58, 57, 57]))
    model = build(lambda n: n.conv(n.Div(n.Sub(n.input(1, 3, 8, 8), mean), std), channels=(3, 4)))
    result = bnfold.fuse(model, verify=False)
    assert result.folded and not result.warnings


def test_a_mask_of_minus_infinity_stays_in_float():
    mask = np.triu(np.full((8, 8), -np.inf, np.float32), 1)
    model = build(
        lambda n: n.MatMul(n.Softmax(n.Add(n.MatMul(n.input("batch", 8, 8), n.normal(8, 8)), mask)), n.normal(8, 4))
    )
    result = bnfold.quantize(model, inputs=normal(64, 8, 8))
    assert on_unseen(model, result, normal(16, 8, 8, seed=1)) > 20 and "infinite" in result.float_nodes[0].reason


def test_weights_in_constant_nodes_and_nodes_without_names_are_quantized():
    model = build(classifier)
    nodes = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes += model.graph.node
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.node.extend(nodes)
    for node in model.graph.node:
        node.name = ""
    result = bnfold.quantize(model, inputs=X)
    assert len(layers_in_int8(result.model)) == 4 and on_unseen(model, result) > 28


def test_few_samples_get_a_warning_and_a_folder_a_table(command, save):
    for name in ("a.onnx", "b.onnx", "old.int8.onnx"):
        save(build(classifier), f"models/{name}")
    np.save("x.npy", X[:8])
    ran = command("quantize", "models", "--inputs", "x.npy")
    assert (ran.code, "only 2 held-out samples" in ran.err) == (0, True)
    assert "2 models: 2 ok; 1 earlier output skipped" in ran.out and "int8 share" in ran.out


@pytest.mark.parametrize(
    ("make", "data", "words"),
    [
        (lambda: build(classifier), None, "--inputs"),
        (lambda: build(classifier), X[:1], "only one sample"),
        (lambda: build(classifier), np.where(np.arange(64).reshape(-1, 1, 1, 1) == 50, np.nan, X), "NaN"),
        (lambda: build(lambda n: n.Sqrt(classifier(n))), X, "gives NaN"),
        (lambda: quantized(build(classifier), X), X, "quantized already"),
        (lambda: bnfold.fuse(build(classifier), target="onnxruntime", verify=False).model, X, "refuses the FusedConv"),
        (lambda: build(lambda n: n.Relu(n.input("batch", 3, 8, 8))), X, "no Conv"),
        (lambda: in_float16(build(classifier)), X, "in float32"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(command, save, make, data, words):
    np.save("x.npy", X if data is None else data)
    ran = command("quantize", save(make()), *([] if data is None else ["--inputs", "x.npy"]))
    assert (ran.code, ran.err.count("\n"), words in ran.err) == (2, 1, True), ran.err
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.npy"]


def flat(n):
    return n.Flatten(n.GlobalAveragePool(features(n)))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n.ConvTranspose(features(n), n.normal(8, 2, 2, 2), n.normal(8), group=4),
        lambda n: n.Gemm(flat(n), n.normal(8, 5), np.float32(0.5)),
        lambda n: n.Gemm(flat(n), n.normal(8, 5), n.normal(1, 5)),
        lambda n: n.conv(n.Relu(n.Gelu(features(n), domain="com.microsoft")), channels=(8, 4)),
        lambda n: n.Gemm(n.Reshape(flat(n), [8, 8]), n.normal(8, 5)),
    ],
    ids=["grouped ConvTranspose", "scalar bias", "bias of one row", "no shape inference", "one batch size"],
)
def test_models_that_the_quantizer_alone_refuses(make):
    model = build(make)
    result = bnfold.quantize(model, inputs=np.split(X, 8))
    assert result.int8_share == 1 and snr(output_of(model, UNSEEN[:8]), output_of(result.model, UNSEEN[:8])) > 25


def test_a_row_that_is_no_bias_keeps_its_shape():
    # bnfold doesn't compute an Einsum of constants, so the node stays, and needs both axes of its row.
    model = build(lambda n: n.Gemm(flat(n), n.normal(8, 5), n.Einsum(n.normal(1, 5), equation="ij->j")))
    result = bnfold.quantize(model, inputs=X)
    assert snr(output_of(model, UNSEEN), output_of(result.model, UNSEEN)) > 25
