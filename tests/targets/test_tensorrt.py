"""NVIDIA's builder, or else TensorRT's documented rules, judge whether a file loads."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import bnfold
from bnfold.comparison.options import CompareOptions
from bnfold.comparison.steps import compare_files
from bnfold.measuring.options import Goals
from bnfold.options import RunOptions
from tests.helpers.int8 import normal, output_of, quantized, snr
from tests.helpers.nets import build, constants
from tests.helpers.quantizing import classifier, in_int8

X, UNSEEN, ROWS = normal(64, 3, 8, 8), normal(8, 3, 8, 8, seed=1), normal(16, 128)
needs_builder = pytest.mark.skipif(not find_spec("tensorrt_rtx_bindings"), reason="NVIDIA's builder is not installed")


@pytest.fixture
def without_builder(monkeypatch):
    monkeypatch.setattr("bnfold.targets.tensorrt.find_spec", lambda _: None)


@pytest.fixture(params=["rules", pytest.param("builder", marks=needs_builder)])
def either_judge(request):
    if request.param == "rules":
        request.getfixturevalue("without_builder")


def compared(original, other, data):
    """In this process, so that a test can take the builder away."""
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, "original.onnx"), Path(name, "other.onnx")]
        onnx.save(original, paths[0]), onnx.save(other, paths[1])
        np.savez(inputs := Path(name, "data.npz"), **(data if isinstance(data, dict) else {"x": data}))
        options = CompareOptions(RunOptions(inputs), Goals(-20), "tensorrt", input_check=False)
        return compare_files(lambda *_: None, paths, Path(name), options)


def parsed(text, **stored):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in stored.items())
    return model


def test_a_file_for_tensorrt_follows_its_rules():
    made = in_int8(build(classifier), X, target="tensorrt")
    stored = constants(made.model)
    zero_points = [stored[node.input[2]] for node in made.nodes("QuantizeLinear") + made.nodes("DequantizeLinear")]
    assert all(values.dtype == np.int8 and not values.any() for values in zero_points)
    assert all(stored[layer.input[2]].dtype == np.float16 for layer in made.nodes("Conv"))
    assert len(made.rounded) == 4 and made.rounded.isdisjoint(layer.output[0] for layer in made.nodes("Conv"))
    (residual,) = made.nodes("Add")
    assert {node.output[0] for node in made.nodes("DequantizeLinear")} & set(residual.input)
    assert np.abs(made.weights_of(made.nodes("Conv")[0])).max() == 127
    assert snr(output_of(made.original, UNSEEN), output_of(made.model, UNSEEN)) > 25
    assert "not run in TensorRT" in made.result.judged_in


def edited(model, op_type, position, change):
    node = next(node for node in model.graph.node if node.op_type == op_type)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[position])
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(onnx.numpy_helper.to_array(tensor))), tensor.name))
    return model


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda model: model, None),
        (lambda model: edited(model, "QuantizeLinear", 2, lambda zero: zero + np.int8(1)), "zero point that is not 0"),
        (lambda _: quantized(build(classifier), X), "not int8"),
        (lambda model: edited(model, "QuantizeLinear", 1, np.negative), "not positive"),
        (
            lambda model: edited(
                edited(model, "QuantizeLinear", 1, lambda v: v.repeat(3)), "QuantizeLinear", 2, lambda v: v.repeat(3)
            ),
            "each channel of an activation",
        ),
        (lambda _: quantized(build(classifier), X, quant_format=0), "not int8"),
    ],
)
def test_without_the_builder_a_file_is_held_against_the_rules(spoil, said, without_builder):
    model = build(classifier)
    result = compared(model, spoil(in_int8(model, X, target="tensorrt").model), X)
    assert (result.status, said in result.message) == ("unverified", True) if said else result.ok
    assert bool(said) or "only TensorRT's documented rules were checked" in result.message


WEIGHTS = normal(128, 64, seed=2)
PRODUCT = parsed("(float[N, 128] x) => (float[N, 64] y) {y = MatMul(x, W)}", W=WEIGHTS)


def in_type(dtype, zero_point=0):
    """PRODUCT, with its input and its weights in that type."""
    nodes = "q = QuantizeLinear(x, s, z)\n d = DequantizeLinear(q, s, z)\n w = DequantizeLinear(W, s, z)"
    text = f"(float[N, 128] x) => (float[N, 64] y) {{{nodes}\n y = MatMul(d, w)}}"
    return parsed(text, W=(WEIGHTS * 2).clip(-7, 7).astype(dtype), s=np.float32(0.5), z=np.array(zero_point, dtype))


def in_blocks(dtype):
    nodes = "w = DequantizeLinear<axis=0, block_size=64>(W, s)\n y = MatMul(x, w)"
    integers = np.rint(WEIGHTS * 2).clip(-8, 7).astype(np.int8).astype(dtype)
    return parsed(f"(float[N, 128] x) => (float[N, 64] y) {{{nodes}}}", W=integers, s=np.full((2, 64), 0.5, np.float32))


@pytest.mark.parametrize("other", [in_type(ml_dtypes.float8_e4m3fn), in_blocks(ml_dtypes.int4)], ids=["FP8", "INT4"])
def test_compare_takes_the_other_formats_that_tensorrt_has(other, either_judge):
    result = compared(PRODUCT, other, ROWS)
    assert result.ok and result.outputs[0].snr_db == pytest.approx(snr(ROWS @ WEIGHTS, output_of(other, ROWS)), abs=1)


@pytest.mark.parametrize(
    "other",
    [
        in_type(ml_dtypes.float8_e5m2),
        in_type(ml_dtypes.int4, zero_point=1),
        in_type(np.int16),
        in_blocks(ml_dtypes.uint4),
    ],
    ids=["E5M2", "zero point", "int16", "uint4"],
)
def test_compare_refuses_the_formats_that_it_lacks(other, either_judge):
    result = compared(PRODUCT, other, ROWS)
    assert result.status == "unverified" and "uantizeLinear `" in result.message


@needs_builder
@pytest.mark.parametrize(
    ("nodes", "said"),
    [
        ("s = Reshape(a, square)\n y = Det(s)", "its parser refuses the Det `y`: it has no such operator;"),
        ("y, i = TopK(a, k)", "its builder refuses the TopK `y`: K exceeds the maximum value allowed (3840);"),
        (
            "q = QuantizeLinear(a, one, z)\n y = DequantizeLinear(q, one, z)",
            "its parser refuses the QuantizeLinear `q`: Non-zero zero point is not supported.",
        ),
    ],
)
def test_nvidias_refusal_names_the_node(nodes, said):
    stored = {"square": [-1, 2, 2], "k": [4000], "one": np.float32(1), "z": np.int8(1)}
    model = parsed(f"(float[N, 4096] x) => (float[?, ?] y) {{a = Neg(x)\n {nodes}}}", **stored)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = compared(model, model, normal(8, 4096))
    assert result.status == "unverified" and said in result.message


@needs_builder
def test_quantize_writes_nothing_that_the_builder_refuses(tmp_path):
    model = build(lambda n: n.Binarizer(classifier(n), domain="ai.onnx.ml"))
    with pytest.raises(bnfold.RejectedError, match="its parser refuses the Binarizer"):
        bnfold.quantize(model, tmp_path / "int8.onnx", inputs=X, target="tensorrt")
    assert not list(tmp_path.iterdir())


@needs_builder
def test_the_builder_gets_the_values_of_an_input_that_is_a_shape():
    model = parsed("(float[4, 4] x, int64[2] sizes) => (float[?, ?] y) {y = Reshape(x, sizes)}")
    result = bnfold.compare(model, model, inputs={"x": normal(4, 4), "sizes": np.array([2, 8])}, target="tensorrt")
    assert "NVIDIA's builder accepts it" in result.message


@needs_builder
@pytest.mark.parametrize(("scoring", "status"), [("Identity(x)", "ok"), ("Det(s)", "unverified")])
def test_a_model_is_built_up_to_an_operator_that_only_the_full_tensorrt_has(scoring, status):
    nodes = f"s = Reshape(x, square)\n a = {scoring}\n b = Relu(a)\n c = NonZero(b)\n y = Cast<to=1>(c)"
    model = parsed(
        f"(float[N, 128] x) => (float[?, ?] y, float[N, 128] z) {{{nodes}\n z = Neg(x)}}", square=[-1, 4, 2, 2]
    )
    result = compared(model, model, ROWS)
    assert result.status == status and any("can't check the NonZero `c`" in note for note in result.assumed)


def test_an_output_that_is_an_empty_constant_does_not_stop_the_opset_from_being_raised():
    text = "(float[N, 128] x) => (float[N, 64] y, float[0, 6] cache) {y = MatMul(x, W) cache = Identity(empty)}"
    model = parsed(text, W=WEIGHTS, empty=np.zeros((0, 6), np.float32))
    model.opset_import[0].version = 17
    assert in_int8(model, normal(64, 128), target="tensorrt").result.verification.ok
