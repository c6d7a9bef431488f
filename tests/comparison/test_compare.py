"""`compare`, against figures worked out from plain onnxruntime runs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantFormat
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold
from tests.helpers.int8 import features, normal, quantized, snr, snr_about_zero
from tests.helpers.nets import ROOT, build, operators, run
from tests.helpers.pairs import fused, input_of, renamed, scaled

IMAGES = np.random.default_rng(0).standard_normal((24, 3, 32, 32), np.float32)


def datasets(folder, batches):
    for number, batch in enumerate(batches):
        (folder / f"test_data_set_{number}").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(batch), folder / f"test_data_set_{number}" / "input_0.pb")
    return folder


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    folder, original = tmp_path_factory.mktemp("int8"), ROOT / "sample_models" / "resnet.onnx"
    equalized = bnfold.fuse(original, folder / "equalized.onnx", equalize=True, verify=False).output
    onnx.save(quantized(onnx.load(equalized), IMAGES), folder / "int8.onnx")
    return original, folder / "int8.onnx", datasets(folder / "data", np.split(IMAGES, [4, 10]))


def chain(n):
    return n.conv(n.Relu(n.conv(n.Relu(n.conv(n.Relu(n.conv()))))))


def test_the_figures_are_sums_over_all_batches(command, int8):
    original, other, data = int8
    expected, actual = (np.float64(run(onnx.load(path), {"image": IMAGES})[0]) for path in (original, other))
    ran = command("compare", original, other, "--inputs", data, "--json")
    (output,) = ran.json["outputs"]
    assert (ran.code, ran.json["batches"], ran.json["samples"]) == (0, 3, 24)
    assert output["snr_db"] == pytest.approx(snr(expected, actual), abs=0.05)
    assert output["cosine"] == pytest.approx(
        np.vdot(expected, actual) / np.linalg.norm(expected) / np.linalg.norm(actual)
    )
    assert output["agreement"] == np.mean(expected.argmax(1) == actual.argmax(1))


def test_layers_are_read_behind_their_rounding_and_at_their_own_scale(int8):
    result = bnfold.compare(*int8[:2], inputs=int8[2])
    convs = {node.name for node in onnx.load(int8[1]).graph.node if node.op_type == "Conv"}
    assert convs <= {layer.node for layer in result.layers}
    assert all(20 < layer.snr_db < 60 for layer in result.layers)
    assert [layer.drop_db for layer in result.layers] == sorted(
        (layer.drop_db for layer in result.layers), reverse=True
    )


def test_the_damaged_layer_comes_first(tmp_path):
    model, x = build(chain), np.random.default_rng(0).standard_normal((2, 4, 4, 4), np.float32)
    other = scaled(model, input_of(model, "Conv", nth=2), (1, 2), 1.3)
    np.save(tmp_path / "x.npy", x)
    first, *others = bnfold.compare(model, other, inputs=tmp_path / "x.npy").layers
    node = model.graph.node[4]
    assert (first.node, first.tensor, first.depth) == (node.name, node.output[0], 4)
    assert first.snr_db == pytest.approx(
        snr_about_zero(*(run(version, {"x1": x}, node.output)[0] for version in (model, other)))
    )
    assert sorted(layer.depth for layer in others if layer.snr_db == np.inf) == [0, 1, 2, 3]


@pytest.mark.parametrize(("is_read_elsewhere", "is_a_drop"), [(False, False), (True, True)])
def test_a_range_that_ends_where_the_activation_is_flat_is_no_drop(is_read_elsewhere, is_a_drop):
    def with_silu(n, step=None):
        x = n.MatMul(n.input(16, 8), 4 * n.normal(8, 8), name="layer")
        if step:  # the range is -8 to 56
            n.nodes[-1].output[0] = "exact"
            n.nodes.append(onnx.helper.make_node("QuantizeLinear", ["exact", step, "zero"], ["integers"]))
            n.nodes.append(onnx.helper.make_node("DequantizeLinear", ["integers", step, "zero"], [x]))
        silu = n.Mul(x, n.Sigmoid(x))
        return n.Add(silu, x) if is_read_elsewhere else silu

    other = build(lambda n: with_silu(n, "step"))
    stored = {"step": np.float32(0.25), "zero": np.uint8(32)}
    other.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in stored.items())
    layers = bnfold.compare(build(with_silu), other).layers
    (layer,) = (layer for layer in layers if layer.node == "layer")
    assert layer.snr_db < 15
    assert (layer.drop_db > 25, layer.drop_db < 3) == (is_a_drop, not is_a_drop)


def test_equal_values_and_noise_are_said(command, save):
    path = save(build(chain))
    ran = command("compare", path, path, "--json", "--min-snr", 200)
    equal = {"tensor": "conv16", "snr_db": None, "cosine": 1, "agreement": None, "parts": [], "problem": None}
    assert ran.json["outputs"] == [equal | {"measured_at": None}]
    assert ran.code == 0 and "random inputs" in ran.err and "random inputs" in ran.json["warnings"][0]
    assert "`conv16`: equal" in command("compare", path, path).out


def test_the_gates(command, save):
    model = build(lambda n: n.Gemm(n.input(200, 8), n.normal(8, 5)))
    paths = save(model), save(scaled(model, input_of(model, "Gemm"), 0, 0.3), "other.onnx")
    (output,) = bnfold.compare(*paths).outputs
    assert 0.5 < output.agreement < 0.98
    for flag, figure, step in (("--min-snr", output.snr_db, 0.01), ("--min-agreement", output.agreement, 0.001)):
        assert command("compare", *paths, flag, figure).code == 0
        ran = command("compare", *paths, flag, figure + step, "--json")
        assert (ran.code, ran.json["status"], flag in ran.err) == (1, "gate-failed", True)
    assert not bnfold.compare(*paths, min_snr=99)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--min-agreement", 0.9], "no output holds class scores"),
        (["--min-agreement", 98], "from 0 to 1"),
        (["--min-snr", "nan"], "finite"),
    ],
)
def test_a_gate_that_cannot_apply_is_an_error(command, save, flags, words):
    ran = command("compare", path := save(build(chain)), path, *flags)
    assert (ran.code, words in ran.err) == (2, True)


def test_a_nan_is_not_taken_for_equal(command, save):
    model = build(lambda n: n.Gemm(n.input(4, 8), n.normal(8, 5)))
    ran = command(
        "compare",
        save(model),
        save(scaled(model, input_of(model, "Gemm"), 0, np.nan), "b.onnx"),
        "--json",
        "--min-snr",
        -50,
    )
    assert (ran.code, ran.json["outputs"][0]["snr_db"], ran.json["outputs"][0]["agreement"]) == (1, -999, 0)


def test_a_float16_model_takes_the_same_inputs():
    model = build(chain)
    result = bnfold.compare(model, convert_float_to_float16(fused(model)))
    assert 40 < result.outputs[0].snr_db < 80


def test_models_that_do_not_match_or_run_get_no_figures():
    model = build(chain)
    with pytest.raises(bnfold.InputError, match="only one of the models has the output"):
        bnfold.compare(model, build(lambda n: n.conv()))
    other = fused(model)
    other.graph.node[1].op_type, other.graph.node[1].domain = "Unknown", "custom"
    other.opset_import.add(domain="custom", version=1)
    result = bnfold.compare(model, other, min_snr=0)
    assert (result.status, result.outputs, "second model can't be run" in result.message) == ("unverified", (), True)


def test_verify_points_here_for_a_quantized_model_alone(int8):
    assert "bnfold compare" in bnfold.verify(*int8[:2]).message
    model = build(chain)
    assert "compare" not in bnfold.verify(model, scaled(model, input_of(model, "Conv"), 0, 2)).message


@pytest.mark.parametrize(("factor", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_value_that_is_not_finite_fails_with_no_gate(command, save, factor, word):
    model = build(lambda n: n.Mul(n.Abs(n.input(4, 8)), n.positive(8)))
    ran = command("compare", save(model), save(scaled(model, input_of(model, "Mul"), 0, factor), "b.onnx"), "--json")
    assert (ran.code, ran.json["status"], ran.json["outputs"][0]["problem"]) == (1, "mismatch", word)
    assert word in ran.json["message"]


def test_a_nan_in_both_models_is_no_fault():
    model = build(lambda n: n.Sqrt(n.input(4, 16)))
    assert bnfold.compare(model, model, inputs=normal(8, 16), min_snr=100)


def test_the_text_says_which_gates_were_set(command, save):
    path = save(build(chain))
    assert "none was set" in command("compare", path, path).out
    assert "--min-snr 20 passed" in command("compare", path, path, "--min-snr", 20).out


def test_one_score_for_each_sample_is_not_a_row_of_classes():
    first, second = (
        build(lambda n, term=term: n.Add(n.ReduceSum(n.input("batch", 4), [1], keepdims=0), term))
        for term in (0.0, 1.0)
    )
    with pytest.raises(bnfold.InputError, match="no output holds class scores"):
        bnfold.compare(first, second, inputs=normal(30, 4), min_agreement=0.99)


def test_layers_in_operator_form_pair_with_their_float_layers():
    model, x = build(lambda n: n.conv(features(n), channels=(8, 4))), normal(16, 3, 8, 8)
    other = quantized(model, x, quant_format=QuantFormat.QOperator)
    layers = bnfold.compare(model, other, inputs=x).layers
    assert len(layers) >= operators(other)["QLinearConv"] == 3
    assert all(25 < layer.snr_db < 50 for layer in layers)


def test_the_first_quantized_layer_is_not_blamed_for_its_exact_input():
    model, x = build(lambda n: n.conv(features(n), channels=(8, 4))), normal(16, 3, 8, 8)
    other = quantized(scaled(model, input_of(model, "Conv", nth=2), 0, 1.2), x)
    assert bnfold.compare(model, other, inputs=x).layers[0].node == model.graph.node[-1].name


def test_a_scale_fitted_on_one_value_is_no_evidence():
    model = build(lambda n: n.Gemm(n.Relu(n.Gemm(n.input(1, 8), n.positive(8, 8))), n.normal(8, 5)))
    name = model.graph.node[0].output[0]
    other = renamed(scaled(model, input_of(model, "Gemm"), 0, 3), {name: f"{name}_equalized"})
    assert name not in [layer.tensor for layer in bnfold.compare(model, other, inputs=np.abs(normal(1, 8))).layers]
    (found,) = [e for e in bnfold.compare(model, other, inputs=np.abs(normal(40, 8))).layers if e.tensor == name]
    assert found.snr_db < 25


def test_optimized_gives_the_figure_of_a_default_session(int8):
    session = onnxruntime.InferenceSession(int8[1])
    expected = snr(run(onnx.load(int8[0]), {"image": IMAGES})[0], session.run(None, {"image": IMAGES})[0])
    result = bnfold.compare(*int8[:2], inputs=IMAGES, optimized=True)
    assert result.outputs[0].snr_db == pytest.approx(expected, abs=0.05)
    assert "default onnxruntime session" in result.message


def test_there_is_a_warning_exactly_where_a_default_session_saturates():
    model = build(lambda n: n.Conv(n.input("batch", 16, 4, 4), np.ones((8, 16, 3, 3), np.float32)))
    x = np.abs(normal(8, 16, 4, 4)).clip(0.5, 1)
    other = quantized(model, x)
    exact, unoptimized = (run(version, {"x1": x})[0] for version in (model, other))
    deployed = onnxruntime.InferenceSession(other.SerializeToString()).run(None, {"x1": x})[0]
    warnings = bnfold.compare(model, other, inputs=x).warnings
    assert any("default onnxruntime session" in warning for warning in warnings) == (
        snr(exact, deployed) < snr(exact, unoptimized) - 3
    )


def dense(n):
    return n.Gemm(n.Relu(n.Gemm(n.input("batch", 8), n.normal(8, 8))), n.normal(8, 5))


@pytest.mark.parametrize("places", [np.s_[1:], np.s_[1:, 0]])
def test_samples_of_nan_are_not_counted_and_pass_no_gate(places):
    model, x = build(lambda n: n.Gemm(n.input("batch", 8), n.normal(8, 5))), normal(64, 8)
    x[places] = np.nan
    result = bnfold.compare(model, model, inputs=x)
    assert (result.status, result.samples) == ("ok", 1) and "63 of 64 samples" in result.warnings[0]
    for gate in ({"min_snr": 20}, {"min_agreement": 0.9}):
        result = bnfold.compare(model, model, inputs=x, **gate)
        assert (result.status, result.gates[0].passed) == ("unverified", False) and "63 of 64" in result.message


def test_an_output_of_nan_passes_no_gate():
    model = build(lambda n: [y := dense(n), n.Sqrt(n.Sub(-1.0, n.Abs(y)))])
    result = bnfold.compare(model, model, inputs=normal(8, 8), min_snr=20)
    assert result.status == "unverified" and model.graph.output[1].name in result.message


def test_another_shape_fails_with_no_gate():
    model, other = (build(lambda n, end=end: n.Slice(dense(n), [0], [end], [1])) for end in (5, 4))
    result = bnfold.compare(model, other, inputs=normal(8, 8))
    assert result.status == "mismatch" and "another shape" in result.message


def test_labels_that_are_strings_are_judged():
    def labelled(names):
        return build(lambda n: n.Gather(np.array(list(names), object), n.ArgMax(dense(n), axis=1, keepdims=0)))

    assert bnfold.compare(labelled("abcde"), labelled("abcde"), inputs=normal(32, 8), min_agreement=1).ok
    assert bnfold.compare(labelled("abcde"), labelled("bcdea"), inputs=normal(32, 8)).outputs[0].agreement == 0


def test_a_gate_judges_a_default_session_where_that_is_worse():
    # A default session gives a float weight between quantized tensors one int8 scale, which loses the small weights.
    def make(n, rounded=lambda n, x: x):
        weights = n.normal(8, 5, scale=0.3)
        weights[0, 0] = 300
        return n.Identity(rounded(n, n.Gemm(rounded(n, n.input("batch", 8)), weights)))

    def rounded(n, x):
        return n.DequantizeLinear(n.QuantizeLinear(x, 0.03, np.uint8(128)), 0.03, np.uint8(128))

    model, other, x = build(make), build(lambda n: make(n, rounded)), normal(64, 8).clip(-3, 3)
    x[:, 0] = 0
    other = renamed(other, {other.graph.output[0].name: model.graph.output[0].name})
    other.graph.output[0].name = model.graph.output[0].name
    exact, unoptimized = (run(version, {"x1": x})[0] for version in (model, other))
    deployed = onnxruntime.InferenceSession(other.SerializeToString()).run(None, {"x1": x})[0]
    assert snr(exact, unoptimized) > 30 > 10 > snr(exact, deployed)
    assert bnfold.compare(model, other, inputs=x).outputs[0].snr_db == pytest.approx(snr(exact, unoptimized), abs=0.01)
    result = bnfold.compare(model, other, inputs=x, min_snr=20)
    assert result.status == "gate-failed" and "default onnxruntime session" in result.message
    assert result.outputs[0].snr_db == pytest.approx(snr(exact, deployed), abs=0.01)


def test_a_gate_on_classes_is_refused_after_one_batch():
    model, steps = build(lambda n: n.conv(n.input(1, 4, 4, 4))), []
    with pytest.raises(bnfold.InputError, match="no output holds class scores"):
        bnfold.compare(model, model, inputs=normal(20, 4, 4, 4), min_agreement=0.9, progress=steps.append)
    assert sum(step.startswith("comparing") for step in steps) == 1
