"""For TensorRT, what is not in int8 is in float16, unless float16 can't hold it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import bnfold
from bnfold.graph.io.read import load
from bnfold.quantization.method.balancing import balance_channels
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.method.token_scales import scale_tokens
from bnfold.targets import TARGETS
from bnfold.targets.runners import quick_runner
from tests.helpers.int8 import normal, output_of, snr
from tests.helpers.nets import build, constants
from tests.helpers.quantizing import as_feeds, classifier, encoder, in_int8

X, UNSEEN = normal(64, 16), normal(64, 16, seed=1)
F16, F32 = TensorProto.FLOAT16, TensorProto.FLOAT


def for_tensorrt(make, data=X, **options):
    return in_int8(
        build(make), data, without=[places_for_factors, balance_channels, scale_tokens], target="tensorrt", **options
    )


def types(made, op_type):
    """What each such node writes."""
    graph = onnx.shape_inference.infer_shapes(made.model, strict_mode=True).graph
    found = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [found[node.output[0]] for node in made.nodes(op_type)]


def in_true_float16(made, data):
    """NumPy rounds each float16 result, which onnxruntime doesn't."""
    return ReferenceEvaluator(made.model).run(None, as_feeds(made.model, data))[0]


def dense(n, x, scale=0.25):
    return n.MatMul(x, n.normal(16, 16, scale=scale))


@pytest.mark.parametrize(
    ("make", "shape"), [(classifier, (3, 8, 8)), (lambda n: encoder(n, n.input("batch", 6, 32)), (6, 32))]
)
def test_an_ordinary_network_has_a_cast_only_at_each_end(make, shape):
    made, unseen = for_tensorrt(make, normal(64, *shape)), normal(8, *shape, seed=1)
    assert types(made, "Cast") == [F16, F32]
    assert {*types(made, "Conv"), *types(made, "Gemm"), *types(made, "MatMul")} == {F16}
    assert not made.stored(np.float32) and made.model.graph.input == made.original.graph.input
    assert made.snr_on(unseen) > 25


def test_other_targets_keep_float32():
    assert not in_int8(build(classifier), normal(64, 3, 8, 8)).nodes("Cast")


@pytest.mark.parametrize(("size", "expected"), [(100, F16), (3000, F32), (1e-3, F32)], ids=str)
def test_a_tensor_or_its_scale_out_of_range_keeps_its_nodes_in_float32(size, expected):
    def make(n):
        x = n.Max(n.Mul(n.Tanh(dense(n, n.input("batch", 16))), float(size)), -float(size))
        return dense(n, n.Tanh(n.Div(n.Abs(dense(n, x)), float(size))))

    made = for_tensorrt(make)
    assert types(made, "MatMul") == [F16, expected, F16]
    assert snr(output_of(made.original, UNSEEN), in_true_float16(made, UNSEEN)) > 25


@pytest.mark.parametrize(("offset", "expected"), [(1.0, F16), (1000.0, F32)])
def test_small_changes_about_a_large_offset_stay_in_float32(offset, expected):
    def regressor(n):
        x = n.Relu(dense(n, n.input("batch", 16)))
        return n.Gemm(x, n.normal(16, 1, scale=0.25), np.float32([offset]))

    made = for_tensorrt(regressor)
    assert types(made, "MatMul") + types(made, "Gemm") == [F16, expected]
    assert ("except for 1 node" in made.result.preparation[-1]) == (expected == F32)
    assert snr(output_of(made.original, UNSEEN), in_true_float16(made, UNSEEN)) > 28


def test_float16_leaves_room_for_a_goal_that_takes_layers_out_of_int8():
    def make(n):
        given = n.input("batch", 16)
        x = n.Tanh(n.MatMul(given, n.normal(16, 256, scale=0.25)))
        quiet = n.Mul(n.ReduceMean(n.MatMul(x, n.normal(256, 16)), axes=[1]), 1e-3)
        return n.Add(n.Add(n.Tanh(dense(n, n.Sin(given))), quiet), 4.0)

    made = for_tensorrt(make, min_snr=58)
    assert made.result.high_precision and snr(output_of(made.original, UNSEEN), in_true_float16(made, UNSEEN)) > 58


@pytest.mark.parametrize(("gain", "expected"), [(1, F16), (1e5, F32)], ids=["dead", "amplified"])
def test_a_tiny_scale_of_a_weight_is_raised_only_if_its_channel_does_not_matter(gain, expected):
    def make(n):
        x = n.MatMul(n.input("batch", 16), n.normal(16, 16, scale=0.25) * np.float32([1e-5] + [1] * 15))
        factors = np.float32([gain**0.5] + [1] * 15)
        return n.ReduceSum(n.Mul(n.Abs(n.Mul(n.Abs(x), factors)), factors), [1])

    made = for_tensorrt(make)
    scales = constants(made.model)[made.nodes("DequantizeLinear")[-1].input[1]]
    assert types(made, "MatMul") == [expected] and (scales.min() >= 2**-14) == (expected == F16)
    assert snr(output_of(made.original, UNSEEN), in_true_float16(made, UNSEEN)) > 30


@pytest.mark.parametrize(("value", "expected"), [(-1e9, F32), (-65504.0, F32), (-1e4, F16)])
def test_a_mask_that_no_sample_shows_stays_in_float32_up_to_its_softmax(value, expected):
    def attention(n):
        x = n.input("batch", 16)
        mask = n.Mul(n.Cast(n.Less(x, -50.0), to=F32), value)
        return dense(n, n.Softmax(n.Add(dense(n, x), mask)))

    made = for_tensorrt(attention)
    assert (types(made, "MatMul"), types(made, "Softmax")) == ([F16, F16], [expected])
    assert np.isfinite(in_true_float16(made, np.full((1, 16), -60, np.float32))).all()


@pytest.mark.parametrize(("epsilon", "expected"), [(1e-12, F32), (1e-3, F16)])
def test_an_epsilon_stays_in_float32_up_to_its_division(epsilon, expected):
    def normalized(n):
        x = dense(n, n.input("batch", 16))
        return dense(n, n.Div(x, n.Sqrt(n.Add(n.ReduceSumSquare(x, axes=[1]), epsilon))))

    made = for_tensorrt(normalized)
    assert (types(made, "Div"), types(made, "MatMul")) == ([expected], [F16, F16])
    assert not in_true_float16(made, np.zeros((1, 16), np.float32)).any()


def test_what_follows_from_the_inputs_alone_stays_in_float32():
    made = for_tensorrt(lambda n: n.Cos(dense(n, n.Sin(n.input("batch", 16)))))
    assert types(made, "Sin") + types(made, "Cos") == [F32, F16]


@pytest.mark.parametrize(("length", "expected"), [("length", F32), (6, F16)])
def test_a_sum_over_a_size_that_is_free_stays_in_float32(length, expected):
    def make(n):
        return dense(n, n.ReduceSum(n.Relu(dense(n, n.input("batch", length, 16))), [1], keepdims=0))

    assert types(for_tensorrt(make, normal(64, 6, 16)), "ReduceSum") == [expected]


def test_readers_of_both_types_each_get_their_own_dequantized_copy():
    def make(n):
        x = n.Tanh(dense(n, n.input("batch", 16)))
        return n.Add(dense(n, x), n.Div(n.Abs(dense(n, x, scale=1e4)), 4e4))

    made = for_tensorrt(make)
    dequantized = {node.output[0] for node in made.nodes("DequantizeLinear")}
    assert sorted(types(made, "MatMul")) == [F32, F16, F16]
    assert all(dequantized.issuperset(layer.input) for layer in made.nodes("MatMul"))
    assert made.snr_on(UNSEEN) > 25


def test_settings_and_steps_keep_float32():
    def make(n):
        x = n.conv(n.input("batch", 3, 4, 4), channels=(3, 8))
        x = n.conv(n.Resize(x, "", np.float32([1, 1, 2, 2])), channels=(8, 4))
        return n.Add(x, n.Floor(n.Mul(n.Sigmoid(x), 0.5)))

    made = for_tensorrt(make, normal(64, 3, 4, 4))
    assert types(made, "Resize") + types(made, "Floor") == [F16, F32]
    assert constants(made.model)[made.nodes("Resize")[0].input[2]].dtype == np.float32


def shifted(dtype):
    """Adds 1000 and takes it off again, which leaves steps of 0.5 in float16."""

    def make(n):
        x = n.Cast(n.input("batch", 16), to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return n.Cast(n.Sub(n.Add(x, np.array(1000, dtype)), np.array(1000, dtype)), to=F32)

    return build(make)


def test_the_verdict_and_the_search_include_the_rounding_of_each_tensor(save):
    rounded = (X.astype(np.float16) + np.float16(1000) - np.float16(1000)).astype(np.float32)
    result = bnfold.compare(shifted(np.float32), shifted(np.float16), inputs=X, target="tensorrt")
    assert result.outputs[0].snr_db == pytest.approx(snr(X, rounded), abs=0.1) and snr(X, rounded) < 20
    (searched,) = quick_runner(TARGETS["tensorrt"], load(save(shifted(np.float16))), ()).outputs({"x1": X}).values()
    assert np.array_equal(searched, rounded)
