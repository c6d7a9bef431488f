"""Each target's file runs there, by a judge of the tests' own, and `compare --target` refuses what the target would."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.comparison.options import CompareOptions
from bnfold.comparison.steps import compare_files
from bnfold.comparison.target_run import with_loss_of
from bnfold.graph.io.read import load
from bnfold.measuring.result import OutputCloseness
from bnfold.options import RunOptions
from bnfold.quantization.measurer import Measurer
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.npu.attention_masks import with_mild_masks
from bnfold.quantization.search import Search
from bnfold.runtime.process import Child, CrashError
from bnfold.runtime.runners import FileRunner
from bnfold.runtime.sessions import brief
from bnfold.targets import TARGETS, TargetName
from bnfold.targets.qnn import Qnn
from tests.helpers.int8 import detector, normal, output_of, quantized, snr, snr_about_zero
from tests.helpers.nets import Net, build, constants, operators
from tests.helpers.quantizing import classifier, encoder, in_int8

X, UNSEEN = normal(64, 3, 8, 8), normal(8, 3, 8, 8, seed=1)
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")
needs_qnn = pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="Qualcomm's emulator is not installed")

RUNNERS = {
    "openvino": """
sys.modules["openvino_telemetry"] = None
import openvino
run = openvino.Core().compile_model("int8.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
""",
    "qnn": """
import onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
options = ort.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
options.add_provider_for_devices(devices, settings)
session = ort.InferenceSession("int8.onnx", options)
run = lambda x: session.run(None, {session.get_inputs()[0].name: x})
""",
}


def in_target(target, model, x, folder):
    onnx.save(model, folder / "int8.onnx")
    np.save(folder / "unseen.npy", x)
    saving = "np.save('y.npy', np.concatenate([run(x[None])[0] for x in np.load('unseen.npy')]))"
    code = f"import os, sys, numpy as np\nos.environ['ORT_DISABLE_TELEMETRY'] = '1'\n{RUNNERS[target]}\n{saving}"
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, capture_output=True)
    return np.load(folder / "y.npy")


def with_shape_arithmetic(n):
    x = n.Relu(n.padded_conv(n.input("batch", 3, "height", "width"), channels=(3, 8)))
    x = n.Mul(x, n.Sigmoid(x))
    return n.Reshape(n.conv(x, channels=(8, 4)), n.Concat(n.Shape(x, end=1), [4, -1], axis=0))


@pytest.mark.parametrize(
    "target", [pytest.param("openvino", marks=needs_openvino), pytest.param("qnn", marks=needs_qnn)]
)
@pytest.mark.parametrize(
    ("make", "shape", "part"),
    [
        (classifier, (3, 8, 8), ...),
        (detector, (3, 8, 8), np.s_[:, 4:]),
        (with_shape_arithmetic, (3, 8, 8), ...),
        (lambda n: encoder(n, n.input("batch", 6, 32)), (6, 32), ...),
    ],
    ids=["classifier", "detector", "shape arithmetic", "transformer"],
)
def test_the_file_meets_its_goal_in_the_target(target, make, shape, part, tmp_path):
    model, unseen = build(make), normal(8, *shape, seed=1)
    result = bnfold.quantize(model, inputs=normal(64, *shape), target=target, min_snr=24)
    assert snr(output_of(model, unseen)[part], in_target(target, result.model, unseen, tmp_path)[part]) > 22
    assert result.target == target and (result.latency is None) == (target == "qnn")
    assert ("Shape" in operators(result.model)) == (target == "openvino" and make is with_shape_arithmetic)


@needs_openvino
def test_openvino_gets_a_recurrent_layer_with_float_weights():
    def recurrent(n):
        steps = n.Transpose(n.Relu(n.conv(n.input("batch", 4, 6), (4, 16), (1,))), perm=[2, 0, 1])
        states = n.GRU(steps, n.normal(1, 24, 16, scale=0.2), n.normal(1, 24, 8, scale=0.2), hidden_size=8)
        return n.Transpose(states, perm=[2, 0, 1, 3])

    result = bnfold.quantize(build(recurrent), inputs=normal(64, 4, 6), target="openvino")
    assert [node.reason for node in result.float_nodes] == ["openvino takes it only with float weights"]


@needs_openvino
@pytest.mark.parametrize("side", [1, 8])
def test_openvino_gets_factors_only_on_more_than_one_pixel(side, tmp_path):
    def uneven(n):
        scales = np.geomspace(1, 100, 32, dtype=np.float32).reshape(32, 1, 1)
        x = n.Conv(n.input("batch", 32, side, side), n.normal(32, 32, 1, 1, scale=0.2) * scales[..., None])
        return n.Conv(n.Mul(x, n.Sigmoid(x)), n.normal(32, 32, 1, 1) / scales)

    made, unseen = in_int8(build(uneven), normal(64, 32, side, side), target="openvino"), normal(8, 32, side, side)
    assert snr(output_of(made.original, unseen), in_target("openvino", made.model, unseen, tmp_path)) > 10
    assert len(made.nodes("Mul")) == 1 + (side > 1)
    assert made.rounded.isdisjoint(layer.output[0] for layer in made.nodes("Conv"))


@needs_openvino
def test_an_operator_that_openvino_lacks_is_named():
    model = build(lambda n: n.Binarizer(classifier(n), domain="ai.onnx.ml"))
    with pytest.raises(bnfold.RejectedError, match=r"^OpenVINO can't load .*Binarizer; export"):
        bnfold.quantize(model, inputs=X, target="openvino")


@needs_openvino
def test_openvino_stores_nothing_for_its_telemetry(tmp_path, monkeypatch):
    for name in ("CI", "TF_BUILD", "JENKINS_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "openvino_telemetry.py").write_text("open(__file__ + '.imported', 'w')\nraise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    assert bnfold.compare(build(classifier), build(classifier), inputs=X, target="openvino").ok
    assert [path.name for path in tmp_path.iterdir()] == ["openvino_telemetry.py"]


@needs_qnn
def test_the_npu_gets_a_scale_for_each_column_of_a_matmul(tmp_path):
    model = build(lambda n: n.MatMul(n.input("batch", 6, 32), n.normal(32, 8) * np.float32([1] * 7 + [0.1])))
    result, unseen = bnfold.quantize(model, inputs=normal(64, 6, 32), target="qnn", min_snr=38), normal(8, 6, 32)
    assert snr(output_of(model, unseen)[..., 7], in_target("qnn", result.model, unseen, tmp_path)[..., 7]) > 35


@needs_qnn
@pytest.mark.parametrize(("shape", "order"), [((1, 32, 16), 1), ((32,), 1), ((16, 6), -1)])
def test_the_npu_multiplies_16_bits_by_a_constant_that_is_no_plain_weight(shape, order, tmp_path):
    model = build(lambda n: n.MatMul(*(n.conv(n.input("batch", 6, 32), (6, 6), (1,)), n.normal(*shape))[::order]))
    result, unseen = bnfold.quantize(model, inputs=normal(64, 6, 32), target="qnn", min_snr=39), normal(8, 6, 32)
    assert result.high_precision
    assert snr(output_of(model, unseen), in_target("qnn", result.model, unseen, tmp_path)) > 35


@needs_qnn
def test_the_npu_takes_a_16_bit_gemm_whose_constant_is_on_the_left():
    def product(n):
        return n.Gemm(n.normal(16, 6), n.Reshape(n.conv(n.input(1, 6, 32), (6, 6), (1,)), np.array([6, 32])))

    assert bnfold.quantize(build(product), inputs=normal(64, 6, 32), target="qnn", min_snr=39).high_precision


@needs_qnn
@pytest.mark.parametrize(("channels", "kernel"), [(256, [1, 1]), (257, [1, 3])])
def test_the_npu_compiles_a_wide_normalization_that_stays_in_16_bits(channels, kernel, tmp_path):
    loud = np.float32([100] + [1] * (channels - 1))

    def pre_activation(n):
        x = n.Relu(n.bn(n.Relu(n.input("batch", channels, 2, 3)), channels, gamma=1 / loud))
        return n.conv(x, channels=(channels, 4))

    samples, unseen = (normal(count, channels, 2, 3, seed=count) * loud.reshape(-1, 1, 1) for count in (128, 8))
    result = bnfold.quantize(model := build(pre_activation), inputs=samples, target="qnn", min_snr=26)
    assert [channels, 1, *kernel] in [list(tensor.dims) for tensor in result.model.graph.initializer]
    assert result.high_precision
    assert snr(output_of(model, unseen), in_target("qnn", result.model, unseen, tmp_path)) > 27


@needs_qnn
def test_the_npu_keeps_a_table_in_8_bits_when_its_rows_need_16():
    model = build(lambda n: n.MatMul(n.Gather(n.normal(500, 32), n.input("batch", 6, dtype=np.int64)), n.normal(32, 8)))
    tokens = np.random.default_rng(0).integers(500, size=(64, 6))
    with pytest.raises(bnfold.RejectedError) as rejected:
        bnfold.quantize(model, inputs=tokens, target="qnn", min_snr=50)
    best = rejected.value.result
    assert best.high_precision and best.bytes_after < 0.35 * best.bytes_before


PADDING = np.arange(6) > 3
MASKS = {
    "computed": lambda n, x: n.Add(x, n.Mul(n.Cast(n.Or(n.Less(x, -99.0), PADDING), to=1), np.finfo(np.float32).min)),
    "selected": lambda n, x: n.Where(PADDING, -np.inf, x),
    "causal": lambda n, x: n.Add(x, np.triu(np.full((6, 6), -1e4, np.float32), 1)),
}


@needs_qnn
@pytest.mark.parametrize("mask", MASKS)
def test_the_npu_gets_an_attention_mask_that_integers_can_hold(mask, tmp_path):
    def attention(n):
        x = n.input("batch", 6, 32)
        keys = n.Transpose(n.MatMul(x, n.normal(32, 32, scale=0.04)), perm=[0, 2, 1])
        weights = n.Softmax(MASKS[mask](n, n.MatMul(x, keys)))
        return n.MatMul(n.Where(n.IsNaN(weights), 0.0, weights), x)

    model, unseen = build(attention), normal(8, 6, 32, seed=1)
    result = bnfold.quantize(model, inputs=normal(64, 6, 32), target="qnn", min_snr=25)
    assert snr(output_of(model, unseen), in_target("qnn", result.model, unseen, tmp_path)) > 23
    assert any("1 attention mask" in step for step in result.preparation) and "IsNaN" not in operators(result.model)


@needs_qnn
def test_a_mask_works_on_the_npu_though_no_sample_had_padding(tmp_path):
    def attention(n):
        x = n.input("batch", 6, 32)
        keys = n.Transpose(n.MatMul(x, n.normal(32, 32, scale=0.04)), perm=[0, 2, 1])
        is_padding = n.Less(n.Transpose(n.Slice(x, [0], [1], [2]), perm=[0, 2, 1]), 0.0)
        return n.MatMul(n.Softmax(n.Add(n.MatMul(x, keys), n.Mul(n.Cast(is_padding, to=1), -1e9))), x)

    model, samples, padded = build(attention), normal(64, 6, 32), normal(8, 6, 32, seed=1)
    samples[..., 0], padded[..., 0] = 1, np.where(PADDING, -1, 1)
    result = bnfold.quantize(model, inputs=samples, target="qnn", min_snr=25)
    assert snr(output_of(model, padded), in_target("qnn", result.model, padded, tmp_path)) > 23


@pytest.mark.parametrize(("target", "cure"), [("qnn", "choose another --target"), ("onnxruntime", "check --inputs")])
def test_a_crash_names_the_target_if_that_was_run(monkeypatch, target, cure):
    def crash(*_, **__):
        raise CrashError("onnxruntime crashed (SIGSEGV)", in_runtime=True)

    monkeypatch.setattr(Child, "call", crash)
    with pytest.raises(bnfold.RejectedError, match=cure):
        bnfold.quantize(build(classifier), inputs=X, target=target)


def test_a_large_constant_and_a_test_for_nan_before_a_layer_are_no_part_of_an_attention_mask():
    def imputing(n):
        x = n.Add(n.input(2, 8), -2e4)
        return n.Softmax(n.MatMul(n.Where(n.IsNaN(x), 0.0, x), n.normal(8, 4)))

    model, masks = with_mild_masks(load(build(imputing)))
    assert (masks, operators(model.proto)["IsNaN"]) == (0, 1)


@needs_qnn
def test_the_npu_takes_its_sizes_from_the_flag_and_counts_16_bits_as_integer_work():
    result = bnfold.quantize(build(detector), inputs=X, target="qnn", shape={"batch": 2})
    sizes = [
        [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*result.model.graph.input, *result.model.graph.output)
    ]
    assert sizes == [[2, 3, 8, 8], [2, 10, 8, 8]] and result.high_precision and result.int8_share == 1


def with_silu(n):
    x = n.padded_conv(n.input("batch", 3, 8, 8), channels=(3, 32))
    return n.conv(n.Mul(x, n.Sigmoid(x)), channels=(32, 4))


@needs_qnn
def test_the_npu_computes_a_16_bit_silu_after_a_conv(tmp_path):
    made = in_int8(build(with_silu), X, target="qnn", min_snr=37)
    assert made.nodes("Sigmoid")[0].input[0] not in made.nodes("Mul")[0].input
    assert snr(output_of(made.original, UNSEEN), in_target("qnn", made.model, UNSEEN, tmp_path)) > 38


def with_silu_of_large_values(n):
    """The SiLU's input varies little about 100, so it has under 0 dB in 8 bits, and over 30 in 16."""
    x = n.Relu(n.padded_conv(n.input("batch", 3, 8, 8), channels=(3, 32)))
    x = n.Conv(x, n.normal(4, 32, 1, 1, scale=0.05), np.full(4, 100, np.float32))
    return n.conv(n.Mul(x, n.Sigmoid(x)), channels=(4, 4))


@pytest.mark.parametrize(
    ("make", "options", "integers"),
    [
        pytest.param(with_silu, {"target": "qnn", "min_snr": 10}, np.uint8, marks=needs_qnn),
        (with_silu_of_large_values, {"fallback": "int16", "min_snr": 15}, np.uint16),
    ],
    ids=["8 bits", "another target"],
)
def test_elsewhere_a_silu_reads_one_copy_of_its_input(make, options, integers):
    made = in_int8(build(make), X, without=[places_for_factors], **options)  # after factors, a SiLU runs in float
    (copy,) = (node for node in made.nodes("DequantizeLinear") if node.output == made.nodes("Sigmoid")[0].input)
    assert constants(made.model)[copy.input[2]].dtype == integers
    assert any(copy.output[0] in product.input for product in made.nodes("Mul"))


@needs_qnn
def test_the_npu_takes_an_instance_normalization_and_a_gelu_spelled_with_erf(tmp_path):
    def make(n):
        x = n.InstanceNormalization(n.conv(n.input("batch", 3, 8, 8), (3, 8)), n.positive(8), n.normal(8))
        return n.conv(n.Mul(n.Mul(x, n.Add(n.Erf(n.Div(x, 2**0.5)), 1.0)), 0.5), (8, 4))

    made = in_int8(build(make), X, target="qnn", fallback="none")
    assert snr(output_of(made.original, UNSEEN), in_target("qnn", made.model, UNSEEN, tmp_path)) > 25


@needs_qnn
@pytest.mark.parametrize("options", [{"min_snr": 40}, {"min_snr": 40, "chip": 35}, {"fallback": "none"}], ids=str)
def test_the_npu_gets_a_layer_normalization_with_an_8_bit_scale_and_a_32_bit_bias(options, tmp_path):
    def make(n):
        x = n.LayerNormalization(n.MatMul(n.input("batch", 6, 32), n.normal(32, 32)), n.positive(32), n.normal(32))
        return n.Add(x, n.normal(32))

    made, unseen = in_int8(build(make), normal(64, 6, 32), target="qnn", **options), normal(8, 6, 32, seed=1)
    (layer,) = made.nodes("LayerNormalization")
    assert [made.weights_of(layer, position).dtype for position in (1, 2)] == [np.uint8, np.int32]
    in_emulator = in_target("qnn", made.model, unseen, tmp_path)
    assert snr(output_of(made.original, unseen), in_emulator) > options.get("min_snr", 27) - 2


@needs_qnn
def test_the_compiler_checks_the_limits_of_the_chip(monkeypatch):
    model, samples = build(lambda n: encoder(n, n.input("batch", 6, 32))), normal(64, 6, 32)
    monkeypatch.setattr(Qnn, "input_copy", lambda *_: None)  # chip 35 takes no 16-bit scale in a LayerNormalization
    assert "for chip 57" in in_int8(model, samples, target="qnn", chip=57, min_snr=36).result.judged_in
    with pytest.raises(AssertionError, match="to the CPU: the LayerNormalization"):
        in_int8(model, samples, target="qnn", chip=35, min_snr=36)


@needs_qnn
@pytest.mark.parametrize("chip", [0, 9999, 10**12])
def test_a_chip_that_does_not_exist_is_refused_before_any_work(command, save, chip):
    np.save("x.npy", X[:2])
    ran = command("quantize", save(build(classifier)), "--inputs", "x.npy", "--target", "qnn", "--chip", chip)
    assert (ran.code, ran.err.count("\n"), "--chip" in ran.err) == (2, 1, True)


@needs_qnn
@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_the_npu_s_refusal_names_a_recurrent_layer(op, gates):
    def make(n):
        x = n.MatMul(n.input(1, 1, 16), n.normal(16, 16))
        return getattr(n, op)(x, n.normal(1, 8 * gates, 16), n.normal(1, 8 * gates, 8), hidden_size=8)

    with pytest.raises(bnfold.RejectedError, match=f"so the {op} `.*` must be unrolled"):
        bnfold.quantize(build(make), inputs=list(normal(64, 1, 1, 16)), target="qnn")


@needs_qnn
def test_the_npu_s_refusal_names_a_node_whose_layout_was_changed_for_it():
    def make(n):
        return n.GroupNormalization(n.conv(n.input(1, 3, 8, 8), (3, 4)), n.positive(4), n.normal(4), num_groups=2)

    model = build(make, opset=21)
    model.graph.node[-1].name = "groups"
    with pytest.raises(bnfold.RejectedError, match="to the CPU: the GroupNormalization `groups`;"):
        bnfold.quantize(model, inputs=X, target="qnn")


def test_a_long_error_is_cut_between_words():
    assert brief(RuntimeError("selected " * 30 + "by it.")) == "..." + "selected " * 21 + "by it"


@needs_qnn
def test_the_npu_takes_a_vocabulary_and_rows_that_the_samples_did_not_read(tmp_path):
    def make(n):
        table = n.normal(30000, 384)
        table[-1] *= 3
        return n.MatMul(n.Gather(table, n.input(1, 4, dtype=np.int64)), n.normal(384, 4))

    made, unseen = in_int8(build(make), np.arange(32).reshape(8, 4), target="qnn"), np.full((1, 4), 29999)
    assert snr_about_zero(output_of(made.original, unseen), in_target("qnn", made.model, unseen, tmp_path)) > 25


@needs_qnn
def test_the_npu_refuses_samples_of_unlike_sizes():
    with pytest.raises(bnfold.InputError, match="pad the samples to one size"):
        bnfold.quantize(build(with_shape_arithmetic), inputs=[X, normal(4, 3, 6, 6)], target="qnn")


@needs_qnn
@pytest.mark.parametrize(("batch", "said"), [("batch", "needs fixed shapes"), (1, "to the CPU: the Sinh")])
def test_compare_says_why_the_npu_refuses_a_file(batch, said):
    model = build(lambda n: n.Sinh(classifier(n, batch)))
    result = bnfold.compare(model, quantized(model, X[:1]), inputs=X[:8], target="qnn", min_snr=-20)
    assert result.status == "unverified" and said in result.message


def test_what_the_emulator_loses_on_a_few_samples_lowers_the_figure_of_all():
    whole, few, lower, higher = (OutputCloseness("y", level, 1, None) for level in (25, 30, 28, 31))
    assert (with_loss_of(whole, few, lower).snr_db, with_loss_of(whole, few, higher).snr_db) == (23, 25)


def test_an_output_without_numbers_in_the_emulator_hides_no_loss_of_another(monkeypatch, tmp_path):
    class Emulator(FileRunner):
        def outputs(self, feeds):
            return {name: values * 1.1 for name, values in super().outputs(feeds).items()}

    monkeypatch.setattr(Qnn, "package", None)
    monkeypatch.setattr(Qnn, "load", lambda _, model, custom_ops: Emulator(model, custom_ops, optimize=False))
    n = Net()
    x = n.input(1, 4)
    onnx.save(n.model(n.Sqrt(x), n.Neg(x)), path := tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4))
    result = compare_files(
        lambda *_: None, [path, path], tmp_path, CompareOptions(RunOptions(tmp_path / "x.npy"), target="qnn")
    )
    emulated = np.load(tmp_path / "x.npy")[:4]
    assert result.outputs[1].snr_db == pytest.approx(snr(emulated, 1.1 * emulated), abs=0.01)


def test_the_search_aims_higher_by_what_the_emulator_loses(monkeypatch):
    monkeypatch.setattr("bnfold.targets.target._this_platform", lambda: ("darwin", "arm64"))
    assert not in_int8(build(classifier), X, target="qnn", min_snr=10).result.high_precision
    monkeypatch.setattr(Measurer, "emulator_loss_db", lambda *_: 40)
    assert in_int8(build(classifier), X, target="qnn", min_snr=10).result.high_precision
    with pytest.raises(AssertionError, match="Qualcomm's NPU emulator loses 40 dB more"):
        monkeypatch.setattr(Search, "meets", lambda *_: True)
        in_int8(build(classifier), X, target="qnn", min_snr=90)


@pytest.mark.parametrize(
    "flags",
    [
        ["--target", "openvino", "--fallback", "int16"],
        ["--target", "tensorrt", "--fallback", "int16"],
        ["--target", "tensorrt", "--activations", "uint8"],
        ["--target", "tensorrt", "--chip", "57"],
        ["--target", "qnn", "--fallback", "float"],
        ["--target", "qnn", "--keep-float", "conv*"],
    ],
)
def test_a_flag_that_contradicts_the_target_is_refused(command, save, flags):
    np.save("x.npy", X)
    ran = command("quantize", save(build(classifier)), "--inputs", "x.npy", *flags)
    assert (ran.code, ran.err.count("\n"), flags[2] in ran.err) == (2, 1, True) and not Path("model.int8.onnx").exists()


def test_every_name_has_its_target():
    assert tuple(TARGETS) == get_args(TargetName)


def test_reading_the_rules_imports_no_runtime():
    reading = "[(target.judged_in, target.rewrites(True)) for target in TARGETS.values()]"
    absent = "assert not {'numpy', 'onnx', 'onnxruntime', 'openvino'} & set(sys.modules)"
    code = f"import sys; from bnfold.targets import TARGETS; {reading}; {absent}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setattr("bnfold.targets.target.find_spec", lambda _: None)
    monkeypatch.setattr("bnfold.targets.target._this_platform", lambda: ("linux", "x86_64"))
    with pytest.raises(bnfold.InputError, match=r"pip install 'bnfold\[qnn\]'"):
        in_int8(build(classifier), X, target="qnn")


def test_where_a_target_does_not_exist_the_file_is_written_by_its_rules(monkeypatch):
    monkeypatch.setattr("bnfold.targets.target.find_spec", lambda _: None)
    monkeypatch.setattr("bnfold.targets.target._this_platform", lambda: ("darwin", "arm64"))
    made = in_int8(build(classifier), X, target="qnn", min_snr=20)
    assert "it was not run in Qualcomm's NPU emulator" in made.result.judged_in and made.snr_on(UNSEEN[:1]) > 25
