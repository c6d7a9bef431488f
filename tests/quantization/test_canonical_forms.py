"""Activations get their standard operators, and nothing else does."""

import numpy as np
import pytest

from bnfold.fusion.driver import apply_passes
from bnfold.graph.io.read import load
from bnfold.quantization.npu.rewrites import GELUS, LEFT_CONSTANTS
from bnfold.quantization.preparation.canonical_forms import CLAMPS, HARD_SWISHES, MEANS, PADDED_CONVS
from tests.helpers.nets import assert_close, build, constants, feeds, operators, run


def gate(n, x, shift=3.0):
    return n.Clip(n.Add(x, shift), 0.0, 6.0)


def read_twice(n, x):
    low = n.Max(x, -1.0)
    return n.Add(n.Min(low, 1.0), low)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda n, x: n.Max(0.0, x), ["Relu"]),
        (lambda n, x: n.Min(n.Max(x, 0.0), 6.0), ["Clip"]),
        (lambda n, x: n.Max(n.Min(x, 1.0), -1.0), ["Clip"]),
        (lambda n, x: n.Min(n.Relu(x), 6.0), ["Clip"]),
        (lambda n, x: n.Where(n.Greater(x, 0.0), x, 0.0), ["Relu"]),
        (lambda n, x: n.Div(n.Mul(x, gate(n, x)), 6.0), ["HardSigmoid", "Mul"]),
        (lambda n, x: n.Mul(n.Mul(gate(n, x), 1 / 6), x), ["HardSigmoid", "Mul"]),
        (read_twice, ["Add", "Clip", "Clip"]),
        (lambda n, x: n.Min(n.Max(x, 2.0), 1.0), ["Clip", "Clip"]),
        (lambda n, x: n.Max(x, n.normal(4)), ["Max"]),
        (lambda n, x: n.Max(x, np.zeros((1, 1, 1), np.float32)), ["Max"]),
        (lambda n, x: n.Where(n.Greater(x, 1.0), x, 0.0), ["Greater", "Where"]),
        (lambda n, x: n.Div(n.Mul(x, gate(n, x, 2.0)), 6.0), ["Add", "Clip", "Div", "Mul"]),
        (lambda n, x: n.Div(n.Mul(x, gate(n, x)), 5.0), ["Add", "Clip", "Div", "Mul"]),
        (lambda n, x: n.Mul(x, gate(n, x)), ["Add", "Clip", "Mul"]),
    ],
)
def test_respelling_keeps_the_values(activation, expected):
    original = build(lambda n: activation(n, n.input(50, 4)))
    apply_passes(model := load(original), [CLAMPS, HARD_SWISHES])
    values = {name: 4 * value for name, value in feeds(original).items()}
    assert sorted(operators(model.proto).elements()) == expected
    assert_close(run(model.proto, values)[0], run(original, values)[0], 1e-6)


def erf_gate(n, x, divisor=2**0.5, shift=1.0):
    return n.Add(n.Erf(n.Div(x, divisor)), shift)


@pytest.mark.parametrize(
    ("activation", "is_gelu"),
    [
        (lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x)), 0.5), True),
        (lambda n, x: n.Mul(n.Mul(x, 0.5), erf_gate(n, x)), True),
        (lambda n, x: n.Mul(n.Div(n.Add(1.0, n.Erf(n.Mul(0.5**0.5, x))), 2.0), x), True),
        (lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x)), 0.4), False),
        (lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x, divisor=1.414)), 0.5), False),
        (lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x, shift=2.0)), 0.5), False),
        (lambda n, x: n.Mul(n.Mul(n.Neg(x), erf_gate(n, x)), 0.5), False),
        (lambda n, x: n.Mul(n.Div(x, erf_gate(n, x)), 0.5), False),
        (lambda n, x: n.Div(2.0, n.Mul(x, erf_gate(n, x))), False),
    ],
)
def test_only_the_exact_formula_becomes_a_gelu(activation, is_gelu):
    original = build(lambda n: activation(n, n.input(50, 4)), opset=21)
    apply_passes(model := load(original), [GELUS])
    assert operators(model.proto) == ({"Gelu": 1} if is_gelu else operators(original))
    assert_close(run(model.proto, feeds(original))[0], run(original, feeds(original))[0], 1e-6)


SIDES = [0, 0, 0, 1, 0, 0, 2, 1]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n, x: n.padded_conv(n.Pad(x, SIDES)), ["Conv"]),
        (lambda n, x: n.conv(n.Pad(x, SIDES, 0.0), auto_pad="VALID"), ["Conv"]),
        (lambda n, x: n.conv(n.Pad(x, SIDES), kernel=(3, 3), auto_pad="SAME_UPPER"), ["Conv", "Pad"]),
        (lambda n, x: n.conv(n.Pad(x, SIDES, 1.0)), ["Conv", "Pad"]),
        (lambda n, x: n.conv(n.Pad(x, SIDES, mode="edge")), ["Conv", "Pad"]),
        (lambda n, x: n.conv(n.Pad(x, [0, 0, -1, 0, 0, 0, 0, 0])), ["Conv", "Pad"]),
        (lambda n, x: n.conv(n.Pad(x, [0, 1, 0, 0, 0, 0, 0, 0]), (5, 4)), ["Conv", "Pad"]),
        (lambda n, x: n.ReduceMean(x, axes=[-1, 2]), ["GlobalAveragePool"]),
        (lambda n, x: n.ReduceMean(x, axes=[2, 3], keepdims=0), ["Flatten", "GlobalAveragePool"]),
        (lambda n, x: n.ReduceMean(x, axes=[1, 2]), ["ReduceMean"]),
        (lambda n, x: n.ReduceMean(x), ["ReduceMean"]),
    ],
)
def test_padding_and_pooling_take_the_forms_that_have_integer_kernels(make, expected):
    original = build(lambda n: make(n, n.input(2, 4, 5, 5)))
    apply_passes(model := load(original), [PADDED_CONVS, MEANS])
    assert sorted(operators(model.proto).elements()) == expected
    assert_close(run(model.proto, feeds(original))[0], run(original, feeds(original))[0], 1e-6)


@pytest.mark.parametrize(
    ("product", "rewrites"),
    [
        (lambda n: n.MatMul(n.normal(5, 4), n.input(2, 4, 3)), 1),
        (lambda n: n.MatMul(n.normal(6, 1, 5, 4), n.input(2, 4, 3)), 1),
        (lambda n: n.MatMul(n.normal(4), n.input(2, 4, 3)), 1),
        (lambda n: n.MatMul(n.normal(2, 5, 4), n.input(4)), 1),
        (lambda n: n.Gemm(n.normal(4, 4), n.input(4, 4), n.normal(4), alpha=2.0, beta=3.0), 1),
        (lambda n: n.Gemm(n.normal(4, 5), n.input(3, 4), n.normal(5, 1), transA=1, transB=1), 1),
        (lambda n: n.Gemm(n.normal(5, 4), n.input(4, 3), n.input(3)), 0),
        (lambda n: n.MatMul(n.input(2, 4), n.normal(4, 3)), 0),
        (lambda n: n.MatMul(n.input(2, 4), n.input(4, 3)), 0),
    ],
)
def test_a_constant_on_the_left_of_a_product_moves_to_the_right(product, rewrites):
    model = load(original := build(product))
    assert apply_passes(model, [LEFT_CONSTANTS]) == rewrites
    rewritten, values = model.filled(model.proto), feeds(original)
    np.testing.assert_allclose(run(rewritten, values)[0], run(original, values)[0], atol=1e-5, strict=True)
    (layer,) = (node for node in rewritten.graph.node if node.op_type in ("Gemm", "MatMul"))
    if rewrites:
        assert layer.input[1] in constants(rewritten)
