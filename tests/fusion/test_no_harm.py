"""Folds that are exact, but would harm the user's next step."""

import numpy as np
import pytest

import bnfold
from tests.helpers.int8 import standardizing
from tests.helpers.nets import build, constants, fold, operators


@pytest.mark.parametrize("spelling", ["Sub", "Mul", "BatchNormalization"])
def test_a_standardization_of_raw_features_stays_and_fails_no_gate(spelling):
    model = build(lambda n: standardizing(n, spelling))
    result = fold(model, max_kept=0, max_left=0)
    assert [(kept.code, kept.flag) for kept in result.kept] == [("hurts-int8", "--fold-input-scaling")]
    assert result.model.graph == model.graph and not result.warnings
    assert set(operators(fold(model, 1e-4, fold_input_scaling=True).model)) == {"Gemm", "Relu"}


def test_a_leftover_standardization_does_not_become_a_layer():
    sizes = np.float32([0.1, 1, 100, 1000])
    model = build(lambda n: n.conv(n.bn(n.input(2, 4, 4, 4), 4, 1, 0, 0, sizes**2)))
    assert operators(fold(model, leftover="conv").model)["Conv"] == 1


def integer_conv(n, x, dequantized):
    integers = n.Cast(n.rng.integers(-127, 128, (32, 32, 3, 3)).astype(np.int8), to=1)
    return n.Conv(x, dequantized(n, integers), n.normal(32))


@pytest.mark.parametrize(
    ("dequantized", "products"),
    [
        (lambda n, w: n.Mul(w, n.positive(32, 1, 1, 1) / 500), (1, 2)),
        (lambda n, w: n.Mul(0.002, n.Sub(w, 3.0)), (1, 1)),
        (lambda n, w: n.Div(w, 500.0), (1, 1)),
    ],
)
@pytest.mark.parametrize("forward", [False, True])
def test_weights_that_are_stored_as_integers_stay_so(dequantized, products, forward):
    def make(n):
        x = n.opaque(2, 32, 4, 4)
        return integer_conv(n, n.bn(x, 32), dequantized) if forward else n.bn(integer_conv(n, x, dequantized), 32)

    model = build(make)
    result = fold(model)
    assert not result.kept and result.after.bytes < result.before.bytes and not result.warnings
    assert operators(result.model)["Mul"] == products[forward]
    assert max(constants(result.model).values(), key=np.size).dtype == np.int8
    assert bnfold.verify(model, result.model).ok


def test_integer_weights_are_not_merged_with_a_branch():
    def make(n):
        x = n.opaque(2, 32, 4, 4)
        return n.Add(*(integer_conv(n, x, lambda n, w: n.Div(w, 500.0)) for _ in range(2)))

    assert not fold(build(make), merge_branches=True).folded


def test_an_exclude_must_match_in_one_of_the_models(command, save):
    for name in "ab":
        save(build(lambda n: n.bn(n.conv()), prefix=f"{name}/"), f"{name}.onnx")
    assert command("inspect", ".", "--exclude", "a/*", "--exclude", "b/*").code == 0
    for models in (["."], ["a.onnx"]):
        ran = command("fuse", *models, "--exclude", "a/*", "--exclude", "c/*")
        assert (ran.code, ran.out, "--exclude 'c/*' matches no node" in ran.err) == (2, "", True)
