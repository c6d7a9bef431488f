"""Which tensors are quantized, and how they are stored. Each rule, where it applies and where it must not."""

import numpy as np
import pytest

from bnfold.quantization.method.factors import places_for_factors
from tests.helpers.int8 import features, normal, output_of, raw_features, standardizing
from tests.helpers.nets import build, constants
from tests.helpers.quantizing import classifier, encoder, in_int8

X, UNSEEN = normal(64, 3, 8, 8), normal(32, 3, 8, 8, seed=1)


def test_a_convolutional_network_runs_in_integer_kernels_from_end_to_end():
    made = in_int8(build(classifier), X)
    kernels = made.kernels
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"], kernels["QuantizeLinear"]) == (3, 1, 1, 1)
    assert not made.nodes("Relu") and made.result.int8_share == 1 and made.snr_on(UNSEEN) > 35


def test_only_dense_weights_are_limited_to_what_cannot_saturate():
    made = in_int8(build(classifier), X)
    largest = [np.abs(made.weights_of(layer)).max() for layer in made.nodes("Conv") + made.nodes("Gemm")]
    assert largest == [64, 64, 127, 64]


def test_in_a_transformer_only_the_inputs_of_matmuls_are_quantized():
    made = in_int8(build(lambda n: encoder(n, n.input("batch", 6, 32))), normal(64, 6, 32))
    assert len(made.rounded) == 4 and made.kernels["MatMulIntegerToFloat"] == 6
    assert [node.reason for node in made.result.float_nodes] == ["it multiplies two computed tensors"] * 2
    assert made.result.int8_share == pytest.approx(8 * 32 / (8 * 32 + 2 * 6))
    assert made.snr_on(normal(16, 6, 32, seed=1)) > 30


def test_what_comes_after_the_last_layer_stays_in_float():
    def boxes_and_scores(n):
        x = features(n)
        return n.Concat(n.Conv(x, n.normal(4, 8, 1, 1, scale=200)), n.Sigmoid(n.conv(x, channels=(8, 6))), axis=1)

    assert in_int8(build(boxes_and_scores), X).snr_on(UNSEEN, np.s_[:, 4:]) > 35


@pytest.mark.parametrize("spelling", ["Sub", "Mul", "BatchNormalization"])
def test_what_comes_before_the_first_layer_stays_in_float(spelling):
    made = in_int8(build(lambda n: standardizing(n, spelling)), raw_features(256))
    assert made.snr_on(raw_features(64, seed=1)) > 25 and made.original.graph.input[0].name not in made.rounded


def test_sizes_are_no_activations():
    def doubled(n):
        x = features(n)
        sizes = n.Mul(n.Cast(n.Shape(x), to=1), np.float32([1, 1, 40, 2]))
        return n.conv(n.Resize(x, "", "", n.Cast(sizes, to=7)), channels=(8, 4))

    assert in_int8(build(doubled), X).snr_on(UNSEEN) > 28


@pytest.mark.parametrize(("mode", "keeps_scale"), [("nearest", True), ("cubic", False)])
def test_an_operator_that_only_moves_values_keeps_its_inputs_scale(mode, keeps_scale):
    def resized(n):
        x = n.MaxPool(features(n), kernel_shape=[2, 2], strides=[2, 2])
        return n.conv(n.Resize(x, "", np.float32([1, 1, 2, 2]), mode=mode), channels=(8, 4))

    made = in_int8(build(resized), X)
    scales = {constants(made.model)[node.input[1]].item() for node in made.nodes("QuantizeLinear")}
    assert len(scales) == (4 if keeps_scale else 5) and made.snr_on(UNSEEN) > 28


def read_twice(n):
    before = n.conv(features(n), channels=(8, 8))
    return n.conv(n.Relu(before), channels=(8, 4)), before


def read_by_a_subgraph(n):
    before, inner = n.conv(features(n), channels=(8, 8)), [n.branch(), n.branch()]
    branches = {
        name: branch.graph(branch.Neg(before))
        for name, branch in zip(("then_branch", "else_branch"), inner, strict=True)
    }
    return n.conv(n.Relu(before), channels=(8, 4)), n.If(np.array(True), **branches)


@pytest.mark.parametrize(
    "make",
    [
        read_twice,
        read_by_a_subgraph,
        lambda n: n.conv(n.Clip(n.conv(features(n), channels=(8, 8)), 0.5, 1.0), channels=(8, 4)),
        lambda n: n.conv(n.Clip(n.conv(features(n), channels=(8, 8)), -2.0, -1.0), channels=(8, 4)),
    ],
)
def test_a_clamp_stays_where_no_range_does_its_work(make):
    made = in_int8(build(make), X)
    assert len(made.nodes("Relu") + made.nodes("Clip")) == 1
    assert all(made.snr_on(UNSEEN, output=at) > 25 for at in range(len(made.model.graph.output)))


def test_a_range_does_not_pass_the_ceiling_of_the_clip_that_it_replaces():
    model = build(lambda n: n.Clip(n.Conv(n.input("batch", 3, 8, 8), n.normal(1, 3, 1, 1, scale=0.3)), 0.0, 1.0))
    made = in_int8(model, X * np.linspace(0.1, 3, 64, dtype=np.float32).reshape(-1, 1, 1, 1))
    assert not made.nodes("Clip") and output_of(made.model, 100 * UNSEEN).max() == pytest.approx(1)


def test_a_channel_whose_weights_are_almost_zero_keeps_its_bias():
    def faded(n):
        weights = n.normal(4, 3, 1, 1) * np.float32([1e-12, 1, 1, 0]).reshape(4, 1, 1, 1)
        return n.Conv(n.input("batch", 3, 8, 8), weights, np.float32([3, 0, 0, -2]))

    assert in_int8(build(faded), X).snr_on(UNSEEN, np.s_[:, ::3]) > 30


def test_a_tensor_that_is_zero_on_all_samples_gets_a_range():
    def dead(n):
        x = n.input("batch", 3, 8, 8)
        silent = n.Relu(n.Conv(x, n.normal(4, 3, 1, 1), np.full(4, -1000, np.float32)))
        return n.Add(n.conv(silent), n.conv(x, channels=(3, 4)))

    made = in_int8(build(dead), X)
    scales = [constants(made.model)[node.input[1]] for node in made.nodes("QuantizeLinear")]
    assert min(scales) > 1e-6 and made.snr_on(UNSEEN) > 30


def test_a_mask_of_minus_infinity_stays_in_float():
    def masked(n):
        scores = n.Add(
            n.MatMul(n.input("batch", 8, 8), n.normal(8, 8)), np.triu(np.full((8, 8), -np.inf, np.float32), 1)
        )
        return n.MatMul(n.Softmax(scores), n.normal(8, 4))

    assert in_int8(build(masked), normal(64, 8, 8)).snr_on(normal(16, 8, 8, seed=1)) > 25


def shared(n):
    weights = n.const(n.normal(32, 32, scale=0.2))
    return n.MatMul(n.Relu(n.MatMul(n.input("batch", 4, 32), weights)), weights)


def within_a_branch(n):
    x, inner = n.input("batch", 4, 32), [n.branch(), n.branch()]
    graphs = [branch.graph(branch.MatMul(x, branch.normal(32, 32))) for branch in inner]
    return n.If(n.Greater(n.ReduceMax(x, keepdims=0), 0.0), then_branch=graphs[0], else_branch=graphs[1])


def recurrent(n):
    steps = n.Transpose(n.input("batch", 4, 32), perm=[1, 0, 2])
    states = n.LSTM(steps, n.normal(1, 32, 32, scale=0.2), n.normal(1, 32, 8, scale=0.2), hidden_size=8)
    return n.Transpose(states, perm=[2, 0, 1, 3])


@pytest.mark.parametrize(("make", "matrices"), [(shared, 1), (within_a_branch, 2), (recurrent, 2)])
def test_every_weight_is_stored_once_and_in_int8(make, matrices):
    made = in_int8(build(make), normal(64, 4, 32))
    assert (len(made.stored(np.int8)), made.stored(np.float32)) == (matrices, [])
    assert made.snr_on(normal(16, 4, 32, seed=1)) > 28


@pytest.mark.parametrize(("shape", "is_int8"), [((100, 16), True), ((2, 16), False), ((100, 2), False)])
def test_an_embedding_is_stored_in_int8_unless_it_is_tiny(shape, is_int8):
    def embedded(n):
        rows = n.Gather(n.normal(*shape) * n.positive(shape[0], 1), n.input("batch", 5, dtype=np.int64))
        return n.MatMul(rows, n.normal(shape[1], 4))

    tokens = np.random.default_rng(0).integers(0, shape[0], (96, 5))
    made = in_int8(build(embedded), tokens[:64])
    assert (shape in [values.shape for values in made.stored(np.int8)]) == is_int8 and made.snr_on(tokens[64:]) > 28


def test_a_kept_layer_stays_in_float_when_onnxruntime_loads_the_file():
    def three(n):
        x = n.Relu(n.conv(n.input("batch", 3, 8, 8), channels=(3, 4)))
        return n.conv(n.Relu(n.conv(x, name="middle")))

    made = in_int8(build(three), X, keep_float=["middle"], without=[places_for_factors])
    assert made.kernels["QLinearConv"] == 1 and "middle" in made.result.nodes_to_exclude
    assert made.result.int8_share == pytest.approx(16 / (12 + 16 + 16))


def flat(n):
    return n.Flatten(n.GlobalAveragePool(features(n)))


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda n: n.Gemm(flat(n), n.normal(8, 5), np.float32(0.5), alpha=2.0, beta=3.0), "QGemm"),
        (lambda n: n.Gemm(flat(n), n.normal(5, 8), n.normal(1, 5), transB=1), "QGemm"),
        (lambda n: n.Gemm(n.Transpose(flat(n)), n.normal(8, 5), transA=1), "QGemm"),
        (lambda n: n.ConvTranspose(features(n), n.normal(8, 2, 2, 2), n.normal(8), group=4), "ConvTranspose"),
        (lambda n: n.conv(n.Gelu(features(n), domain="com.microsoft"), channels=(8, 4)), "QLinearConv"),
        (lambda n: n.conv(n.Pad(features(n), [1, 1], "", [2]), channels=(8, 4)), "QLinearConv"),
    ],
)
def test_the_int8_share_is_what_the_runtime_runs_in_integer_kernels(make, kernel):
    made = in_int8(build(make, opset=18), X)
    assert made.kernels[kernel] and (made.result.int8_share == 1) == (kernel != "ConvTranspose")
    assert made.snr_on(UNSEEN) > 25


def test_flags_choose_one_scale_for_each_layer_and_signed_activations():
    made = in_int8(build(classifier), X, per_tensor=True, activations="int8")
    scales = [constants(made.model)[node.input[1]] for node in made.nodes("DequantizeLinear")]
    assert {values.size for values in scales} == {1} and made.snr_on(UNSEEN) > 30
    assert np.dtype(np.uint8) not in {values.dtype for values in constants(made.model).values()}
    work = np.array([3 * 8 * 9 * 64, 8 * 8 * 9 * 64, 8 * 9 * 64, 8 * 5])
    in_float = 3 - made.kernels["QLinearConv"]
    assert (
        made.result.int8_share == pytest.approx(work[in_float:].sum() / work.sum())
        and len(made.result.float_nodes) == in_float
    )
