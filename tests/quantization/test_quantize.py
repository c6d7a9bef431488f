"""`quantize` as a whole, judged by onnxruntime on data that it never saw."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers.int8 import normal, output_of, quantized, snr
from tests.helpers.nets import ROOT, Net, build, operators
from tests.helpers.pairs import in_float16
from tests.helpers.quantizing import classifier, in_int8
from tests.helpers.random_graphs import OPSETS, SIZE, random_step

X, UNSEEN = normal(64, 3, 8, 8), normal(64, 3, 8, 8, seed=1)


def test_the_command_writes_a_model_with_the_same_interface_and_metadata(command, save):
    model = build(classifier, opset=11, ir=6)
    model.producer_name, model.doc_string = "exporter", "about"
    onnx.helper.set_model_props(model, {"classes": "a,b"})
    np.save("x.npy", X)
    ran = command("quantize", save(model), "--inputs", "x.npy", "--fallback", "none", "--json")
    made, result = onnx.load("model.int8.onnx"), ran.json
    assert (ran.code, Path(result["output"]).name, result["int8_share"]) == (0, "model.int8.onnx", 1)
    for field in ("producer_name", "doc_string", "metadata_props"):
        assert getattr(made, field) == getattr(model, field)
    assert (made.graph.input, made.graph.output) == (model.graph.input, model.graph.output)
    assert "BatchNormalization" not in operators(made) and "raised the opset from 11 to 13" in result["preparation"][0]
    assert result["bytes_after"] == Path("model.int8.onnx").stat().st_size
    assert result["comparison"]["gates"] == [{"flag": "--min-snr", "limit": 20, "passed": True}]
    assert result["comparison"]["outputs"][0]["snr_db"] == pytest.approx(
        snr(output_of(model, UNSEEN), output_of(made, UNSEEN)), abs=3
    )
    assert result["target"] == "onnxruntime" and min(result["latency"].values()) > 0 and not result["warnings"]


def test_the_product_does_not_import_onnxruntimes_quantizer():
    code = "import sys, bnfold.quantization.steps; sys.exit('onnxruntime.quantization' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_gives_a_valid_file_and_about_the_printed_figure(seed):
    n = Net(seed=seed, opset=OPSETS[seed % len(OPSETS)], ir=10)
    tensors = [n.conv(n.input(*[SIZE] * 4))]
    for _ in range(5):
        tensors.append(random_step(n, tensors[-1], lambda: tensors[n.rng.integers(len(tensors))]))
    model, x = n.model(n.conv(tensors[-1])), normal(48, *[SIZE] * 4, seed=seed)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    options = [{}, {"per_tensor": True}, {"activations": "int8"}, {"min_snr": -20, "fallback": "int16"}][seed % 4]
    made = in_int8(model, x[:32].reshape(-1, *[SIZE] * 3), **options)
    assert (made.model.graph.input, made.model.graph.output) == (model.graph.input, model.graph.output)
    fresh = -10 * np.log10(np.mean([10 ** (-made.snr_on(batch) / 10) for batch in x[32:]]))
    assert fresh > made.result.comparison.worst_snr_db - 4 and fresh > 15


def one_noisy_tensor(n):
    """The first layer has little of the work, and a range so wide that 8 bits are too few for the Sin."""
    x = n.input("batch", 3, 8, 8)
    wide = n.Conv(x, np.float32([128, 0, 0]).reshape(1, 3, 1, 1))
    return n.padded_conv(n.Relu(n.padded_conv(n.Sin(wide), channels=(1, 8))), channels=(8, 8))


@pytest.mark.parametrize("fallback", ["float", "int16"])
def test_a_goal_is_met_in_either_higher_precision(fallback):
    model = build(one_noisy_tensor)
    assert in_int8(model, X).snr_on(UNSEEN) < 17
    made = in_int8(model, X, min_snr=25, fallback=fallback)
    assert made.snr_on(UNSEEN) > 25 and 0.85 < made.result.int8_share < 1
    assert any(tensor.data_type == onnx.TensorProto.UINT16 for tensor in made.model.graph.initializer) == (
        fallback == "int16"
    )


def test_below_the_default_goal_nothing_is_written_unless_no_goal_is_asked_for(command, save):
    np.save("x.npy", X)
    words = "quantize", save(build(one_noisy_tensor)), "--inputs", "x.npy", "--fallback", "none"
    assert command(*words).code == 1 and not Path("model.int8.onnx").exists()
    assert command(*words, "--min-snr", "none").code == 0 and Path("model.int8.onnx").exists()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_float16_model_keeps_its_types(dtype):
    model = build(classifier, dtype=dtype) if dtype == np.float16 else in_float16(build(classifier))
    made = in_int8(model, X.astype(dtype))
    assert made.model.graph.input == model.graph.input and made.snr_on(UNSEEN.astype(dtype)) > 30


def test_weights_in_constant_nodes_and_nodes_without_names_are_quantized():
    model = build(classifier)
    nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in model.graph.initializer]
    nodes += model.graph.node
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.node.extend(nodes)
    for node in model.graph.node:
        node.name = ""
    made = in_int8(model, X)
    assert len(made.stored(np.int8)) == 4 and made.snr_on(UNSEEN) > 30


def test_few_samples_get_a_warning_and_a_folder_a_table(command, save):
    for name in ("a.onnx", "b.onnx", "old.int8.onnx"):
        save(build(classifier), f"models/{name}")
    np.save("x.npy", X[:8])
    ran = command("quantize", "models", "--inputs", "x.npy")
    assert (ran.code, "only 2 test samples" in ran.err) == (0, True)
    assert "2 models: 2 ok; 1 earlier output skipped" in ran.out and "int8 share" in ran.out


@pytest.mark.parametrize(
    ("make", "data", "words"),
    [
        (lambda: build(classifier), None, "--inputs"),
        (lambda: build(classifier), X[:1], "only one sample"),
        (lambda: build(classifier), np.where(np.arange(64).reshape(-1, 1, 1, 1) == 50, np.nan, X), "NaN"),
        (lambda: build(lambda n: n.Sqrt(classifier(n))), X, "gives NaN"),
        (lambda: quantized(build(classifier), X), X, "quantized already"),
        (lambda: build(lambda n: n.FusedConv(classifier(n), X, domain="com.microsoft")), X, "has no int8 form"),
        (lambda: build(lambda n: n.Relu(n.input("batch", 3, 8, 8))), X, "no Conv"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(command, save, make, data, words):
    np.save("x.npy", X if data is None else data)
    ran = command("quantize", save(make()), *([] if data is None else ["--inputs", "x.npy"]))
    assert (ran.code, ran.err.count("\n"), words in ran.err) == (2, 1, True), ran.err
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.npy"]
