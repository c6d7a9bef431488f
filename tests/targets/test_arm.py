"""The target `arm`, and OpenVINO on Arm."""

import shutil
import subprocess
from collections import Counter
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import bnfold
from bnfold.graph.io.read import load
from bnfold.targets import TARGETS
from bnfold.targets.openvino import OpenVino
from tests.helpers.int8 import normal, quantized, snr
from tests.helpers.nets import build, constants, run
from tests.helpers.quantizing import classifier, encoder, in_int8

X = normal(32, 3, 8, 8)
ON_ARM = """
import numpy as np, onnxruntime, platform
assert platform.machine() == "aarch64"
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = "optimized.onnx"
session = onnxruntime.InferenceSession("int8.onnx", options, providers=["CPUExecutionProvider"])
np.save("y.npy", session.run(None, {session.get_inputs()[0].name: np.load("x.npy")})[0])
"""


def on_host(monkeypatch, processor):
    monkeypatch.setattr("bnfold.targets.target._this_platform", lambda: ("linux", processor))


def test_a_file_has_signed_activations_and_weights_of_8_bits():
    made = in_int8(build(classifier), X, target="arm")
    assert {constants(made.model)[node.input[2]].dtype.name for node in made.nodes("QuantizeLinear")} == {"int8"}
    assert {np.abs(made.weights_of(layer)).max() for layer in made.nodes("Conv") + made.nodes("Gemm")} == {127}
    assert made.result.int8_share == 1 and not any("XNNPACK" in warning for warning in made.result.warnings)


def test_only_the_timing_depends_on_the_host(monkeypatch):
    found = []
    for processor in ("x86_64", "aarch64"):
        on_host(monkeypatch, processor)
        made = in_int8(build(classifier), X, target="arm")
        found.append((made.model, made.result))
        assert TARGETS["arm"].is_timed == (processor == "aarch64")
    assert found[0] == found[1]


def both_kinds_of_layer(n):
    x = n.Relu(n.padded_conv(n.input("batch", 3, 8, 8), channels=(3, 32)))
    x = n.Add(x, n.conv(n.Relu(n.padded_conv(x, channels=(32, 32), group=32)), channels=(32, 32)))
    tokens = encoder(n, n.Transpose(n.Reshape(n.conv(x, channels=(32, 32)), [-1, 32, 64]), perm=[0, 2, 1]))
    return n.Gemm(n.Flatten(tokens), n.normal(64 * 32, 16, scale=0.02), n.normal(16))


@pytest.mark.skipif(not shutil.which("aarch64-python"), reason="run .ci/install-arm-python, and add it to the PATH")
def test_the_arm_wheel_has_the_values_and_the_kernels_that_were_reported(tmp_path):
    made, unseen = in_int8(build(both_kinds_of_layer), X, target="arm"), normal(8, 3, 8, 8, seed=1)
    onnx.save(made.model, tmp_path / "int8.onnx")
    np.save(tmp_path / "x.npy", unseen)
    subprocess.run(["aarch64-python", "-c", ON_ARM], cwd=tmp_path, check=True)
    feeds, on_arm = {made.model.graph.input[0].name: unseen}, np.load(tmp_path / "y.npy")
    exact, spelled = (run(model, feeds)[0] for model in (made.original, made.model))
    assert snr(exact, on_arm) == pytest.approx(snr(exact, spelled), abs=1) and snr(spelled, on_arm) > snr(
        exact, spelled
    )
    kernels = TARGETS["arm"].kernels(load(tmp_path / "int8.onnx"), (), feeds, runs=1)
    layers = Counter(kernel.op for kernel in kernels if kernel.kind == "integer layer")
    chosen = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert layers == {op: chosen[op] for op in layers} and layers.total() == 11
    assert [node.reason for node in made.result.float_nodes] == ["it multiplies two computed tensors"] * 2


@pytest.mark.parametrize(
    ("make", "shape", "said"),
    [
        (lambda n: n.conv(n.input("batch", 4, 8, 8), auto_pad="SAME_UPPER"), (4, 8, 8), None),
        (lambda n: n.conv(n.input("batch", 4, 8, 8), auto_pad="SAME_LOWER"), (4, 8, 8), "SAME_LOWER"),
        (lambda n: n.conv(n.input("batch", 4, "height", 8)), (4, 8, 8), "known height"),
        (lambda n: n.conv(n.input("batch", 4, 8), kernel=(1,)), (4, 8), "only 2-D"),
    ],
)
def test_quantize_warns_of_a_conv_that_xnnpack_leaves(make, shape, said):
    warnings = in_int8(build(make), normal(32, *shape), target="arm").result.warnings
    assert [said in warning for warning in warnings if "XNNPACK leaves 1 Conv" in warning] == ([True] if said else [])


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda model: model, None),
        (lambda model: in_int8(model, X).model, "int8 activations"),
        (lambda model: quantized(model, X, weight_type=QuantType.QUInt8, per_channel=False), None),
        (lambda model: quantized(model, X, weight_type=QuantType.QUInt8, per_channel=True), "int8 activations"),
        (lambda model: quantized(model, X, quant_format=0), "int8 activations"),
    ],
)
def test_compare_holds_any_file_against_xnnpacks_conditions(make, said):
    result = bnfold.compare(
        model := build(classifier), make(model), inputs=X, target="arm", min_snr=-20, input_check=False
    )
    assert result.ok and [said in warning for warning in result.warnings] == ([True] if said else [])


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")
def test_convs_that_openvino_runs_in_float_on_arm_leave_the_share(monkeypatch):
    def with_float_convs(*arguments, **keywords):
        kernels = real(*arguments, **keywords)
        return [kernel._replace(kind="float layer") if kernel.op == "Convolution" else kernel for kernel in kernels]

    real = OpenVino.kernels
    monkeypatch.setattr(OpenVino, "kernels", with_float_convs)
    on_host(monkeypatch, "aarch64")
    result = in_int8(build(classifier), X, target="openvino").result
    assert result.int8_share < 0.01 and ["try --target arm" in node.reason for node in result.float_nodes] == [True] * 3
