"""Each spelling of a dense layer gets an integer kernel, and a scale for each of its tokens."""

import numpy as np
import pytest

from bnfold.fusion.driver import apply_passes
from bnfold.graph.io.read import load
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.preparation.dense_layers import EINSUMS, LEADING_ONES
from tests.helpers.int8 import normal
from tests.helpers.nets import Net, assert_close, build, constants, feeds, operators, run
from tests.helpers.quantizing import float_layers, in_int8


def rewritten(original, passes):
    """Also checks that the values and the shape stay."""
    count, values = apply_passes(model := load(original), passes), feeds(original)
    actual, expected = run(model.filled(model.proto), values)[0], run(original, values)[0]
    assert actual.shape == expected.shape
    assert_close(actual, expected, 1e-5)
    return count, operators(model.proto)


@pytest.mark.parametrize(
    ("equation", "data", "weights", "is_dense"),
    [
        ("abc,cd->abd", (2, 3, 4), (4, 5), True),
        ("abc,cde->abde", (2, 3, 4), (4, 5, 6), True),
        ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 6), True),
        ("bchw, oc -> bohw", (2, 3, 4, 5), (6, 3), True),
        ("abcd,edbf->face", (2, 3, 3, 3), (3, 3, 3, 3), True),
        ("...c,dc->...d", (2, 3, 4), (5, 4), True),
        ("z...c,cb", (2, 3, 6, 4), (4, 5), True),
        ("c,cd->d", (4,), (4, 5), True),
        ("abc,bcd->abd", (2, 3, 4), (3, 4, 5), False),
        ("abc,cd->ad", (2, 3, 4), (4, 5), False),
        ("abc,cd->ab", (2, 3, 4), (4, 5), False),
        ("aac,cd->ad", (3, 3, 4), (4, 5), False),
        ("ab,cd->abcd", (2, 3), (4, 5), False),
        ("abc,cd->abd", (2, 3, 1), (4, 5), False),
        ("...c,...cd->...d", (2, 4), (2, 4, 5), False),
    ],
)
@pytest.mark.parametrize("weights_first", [False, True])
def test_an_einsum_that_is_a_dense_layer_becomes_a_matmul(equation, data, weights, is_dense, weights_first):
    order = -1 if weights_first else 1
    terms, arrow, result = equation.partition("->")
    equation = ",".join(terms.split(",")[::order]) + arrow + result
    original = build(lambda n: n.Einsum(*(n.input(*data), n.normal(*weights))[::order], equation=equation))
    count, found = rewritten(original, [EINSUMS])
    assert (count, found["MatMul"], found["Einsum"]) == (is_dense, is_dense, not is_dense)


@pytest.mark.parametrize(
    ("data", "weights", "is_dense"),
    [
        ((2, 3, 6, 4), (1, 1, 4, 5), True),
        ((6, 4), (1, 1, 4, 5), True),
        ((4,), (1, 4, 5), True),
        ((2, 6, 4), (2, 4, 5), False),
        ((2, 6, 4), (4, 5), False),
    ],
)
def test_weights_lose_their_leading_ones(data, weights, is_dense):
    assert rewritten(build(lambda n: n.MatMul(n.input(*data), n.normal(*weights))), [LEADING_ONES])[0] == is_dense


def test_both_spellings_get_integer_kernels_and_keep_their_names():
    def make(n):
        heads = n.Einsum(n.input("batch", 6, 16), n.normal(16, 2, 8), equation="abc,cde->abde", name="heads")
        return n.MatMul(n.Tanh(n.Mul(heads, 0.2)), n.normal(1, 1, 8, 4))

    made = in_int8(build(make), normal(32, 6, 16))
    assert (made.result.int8_share, float_layers(made.model)) == (1, []) and made.snr_on(normal(8, 6, 16, seed=1)) > 28
    assert in_int8(build(make), normal(32, 6, 16), keep_float=["heads"]).result.float_nodes[0].node == "heads"


@pytest.mark.parametrize(
    ("equation", "work"), [("bqd,bkd->bqk", 6 * 6 * 8), ("...qd,...kd", 6 * 6 * 8), ("bqd,bqd->bqd", 0)]
)
def test_an_einsum_of_two_computed_tensors_counts_as_float_work(equation, work):
    def make(n):
        x = n.MatMul(n.input("batch", 6, 16), n.normal(16, 8))
        return n.Einsum(x, n.Tanh(x), equation=equation)

    assert in_int8(build(make), normal(32, 6, 16)).result.int8_share == pytest.approx(768 / (768 + work))


TOKENS = np.random.default_rng(0).integers(0, 300, (48, 5))


def language_model(n, head):
    table = n.const(n.normal(300, 32))
    rows = n.Gather(n.Identity(table), n.input("batch", "tokens", dtype=np.int64))
    return head(n, n.MatMul(rows, n.normal(32, 32, scale=0.2)), table)


@pytest.mark.parametrize(
    "head",
    [
        lambda n, x, table: n.MatMul(x, n.Transpose(table)),
        lambda n, x, table: n.MatMul(n.Mul(x, 0.25), n.Transpose(n.Identity(table), perm=[1, 0])),
        lambda n, x, table: n.Add(n.MatMul(x, n.Transpose(table)), n.normal(300)),
        lambda n, x, table: n.Einsum(x, table, equation="btd,vd->btv"),
    ],
)
def test_a_table_that_is_also_read_transposed_is_stored_once(head):
    made = in_int8(build(lambda n: language_model(n, head)), TOKENS[:32])
    assert sorted(values.shape for values in made.stored(np.int8)) == [(32, 32), (300, 32)]
    assert (made.stored(np.float32), float_layers(made.model)) == ([], []) and made.snr_on(TOKENS[32:, :3]) > 28


def test_the_branches_of_a_merged_decoder_share_one_table():
    n = Net()
    table, ids = n.const(n.normal(300, 32)), n.input("batch", 5, dtype=np.int64)
    then, otherwise = (
        inner.graph(inner.MatMul(inner.Tanh(inner.Gather(table, ids)), inner.Transpose(table)))
        for inner in (n.branch(), n.branch())
    )
    is_even = n.Equal(n.Mod(n.ReduceSum(ids, keepdims=0), 2), 0)
    made = in_int8(n.model(n.If(is_even, then_branch=then, else_branch=otherwise)), TOKENS[:32])
    assert ([values.shape for values in made.stored(np.int8)], made.stored(np.float32)) == ([(300, 32)], [])
    assert made.snr_on(TOKENS[32:]) > 30


def test_a_table_whose_layer_stays_in_float_is_stored_only_in_float():
    model = build(lambda n: language_model(n, lambda n, x, table: n.MatMul(x, n.Transpose(table), name="head")))
    made = in_int8(model, TOKENS[:32], keep_float=["head"])
    assert [[values.shape for values in made.stored(dtype)] for dtype in (np.int8, np.float32)] == [
        [(32, 32)],
        [(300, 32)],
    ]


def test_a_transposed_weight_that_is_no_table_stays_with_its_matmul():
    model = build(lambda n: n.MatMul(n.input("batch", 6, 32), n.Transpose(n.normal(16, 32))))
    assert not in_int8(model, normal(32, 6, 32)).nodes("Gemm")


def flattened(n, x):
    rows = n.Gemm(n.Reshape(x, [-1, 32]), n.normal(32, 32), n.normal(32))
    return n.Reshape(rows, n.Shape(x))


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("layer", [lambda n, x: n.MatMul(x, n.normal(32, 32)), flattened])
def test_a_token_far_larger_than_any_that_calibration_saw_is_not_clipped(layer, tokens, opset):
    model, unseen = build(lambda n: layer(n, n.input("batch", tokens, 32)), opset=opset), normal(8, tokens, 32, seed=1)
    made = in_int8(model, normal(64, tokens, 32))
    unseen[0, 0], unseen[1, 0] = 50 * unseen[0, 0], 0
    assert made.snr_on(unseen, np.s_[0, 0]) > 30 and made.snr_on(unseen, np.s_[1:]) > 30
    assert float_layers(made.model) == []
    assert constants(made.model)[made.nodes("QuantizeLinear")[0].input[1]] <= np.float32(2 / 255)


def test_rows_may_grow_with_the_length():
    def make(n):
        return n.MatMul(n.CumSum(n.Abs(n.input("batch", "tokens", 32)), 1), n.normal(32, 32))

    made = in_int8(build(make), normal(64, 6, 32))
    assert made.result.int8_share == 1 and made.snr_on(normal(4, 100, 32, seed=1)) > 30


def test_rows_that_are_whole_samples_get_no_scales():
    model = build(
        lambda n: n.MatMul(n.Tanh(n.Gemm(n.Flatten(n.input("batch", 4, 8)), n.normal(32, 8))), n.normal(8, 4))
    )
    assert not in_int8(model, normal(32, 4, 8)).nodes("ReduceMax")


def test_a_layer_that_a_goal_keeps_in_float_loses_its_scales():
    def make(n):
        angles = n.MatMul(n.input("batch", 6, 4), n.normal(4, 16, scale=100))
        return n.MatMul(n.Sin(angles), n.normal(16, 64))

    made = in_int8(build(make), normal(64, 6, 4), min_snr=25, without=[places_for_factors])
    assert len(made.result.high_precision_layers) == len(made.nodes("ReduceMax")) == 1
    assert made.snr_on(normal(8, 6, 4, seed=1)) > 25


@pytest.mark.parametrize(("outputs", "is_cheap"), [(8, False), (4096, True)])
def test_loud_channels_before_row_scales_get_factors_for_any_goal_if_those_are_cheap(outputs, is_cheap):
    loudness = np.geomspace(1, 100, 16, dtype=np.float32)
    model = build(lambda n: n.MatMul(n.Abs(n.input("batch", 2, 16)), n.normal(16, outputs) / loudness[:, None]))
    made = in_int8(model, normal(64, 2, 16) * loudness, min_snr=0)
    assert len(made.nodes("Mul")) == 2 + is_cheap
    assert (made.snr_on(normal(8, 2, 16, seed=1) * loudness) > 30) == is_cheap
