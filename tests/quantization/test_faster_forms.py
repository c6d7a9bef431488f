"""Channels of zeros, and hard-swish on integers. Neither may change a result by more than a rounding."""

import numpy as np
import pytest

import bnfold
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.method.range_search import narrow_ranges
from bnfold.targets.onnxruntime import OnnxRuntime
from tests.helpers.int8 import normal, output_of
from tests.helpers.nets import build
from tests.helpers.quantizing import float_layers, in_int8

X, UNSEEN = normal(32, 4, 8, 8), normal(8, 4, 8, 8, seed=1)
SLOW_STEPS = [places_for_factors, narrow_ranges]


def block(n, between=lambda n, x: n.Relu(x), channels=24, outputs=4, kernel=(1, 1)):
    x = n.Relu(n.conv(n.input("batch", 4, 8, 8), channels=(4, channels)))
    x = between(n, n.padded_conv(x, channels=(channels, channels), group=channels))
    return n.conv(x, channels=(channels, outputs), kernel=kernel)


def squeeze_and_excite(n, x):
    squeezed = n.Relu(n.conv(n.GlobalAveragePool(x), channels=(24, 6), bias=False))
    return n.Mul(x, n.HardSigmoid(n.conv(squeezed, channels=(6, 24))))


def with_shared_weights(n, x):
    weights = n.const(n.normal(24, 24, 1, 1, scale=0.2))
    return n.Conv(n.Conv(x, weights), weights)


def padded_and_plain(model, data, monkeypatch, **options):
    """The model with padding. It must compute what the one without does."""
    padded = in_int8(model, data, without=SLOW_STEPS, **options)
    monkeypatch.setattr(OnnxRuntime, "pads_channels", False)
    plain = in_int8(model, data, without=SLOW_STEPS, **options)
    np.testing.assert_allclose(output_of(padded.model, data[:4]), output_of(plain.model, data[:4]), atol=1e-5)
    assert padded.result.int8_share == plain.result.int8_share
    return padded


@pytest.mark.parametrize(
    ("make", "groups"),
    [
        (block, 32),
        (lambda n: block(n, lambda n, x: n.HardSwish(x)), 32),
        (lambda n: block(n, squeeze_and_excite), 32),
        (lambda n: block(n, lambda n, x: n.Add(n.Mul(n.Tanh(x), n.normal(24, 1, 1)), n.normal(8))), 32),
        (lambda n: block(n, channels=16), 16),
        (lambda n: block(n, outputs=128, kernel=(3, 3)), 24),
        (lambda n: block(n, lambda n, x: n.Softmax(x, axis=1)), 24),
        (lambda n: block(n, lambda n, x: n.Mul(x, n.conv(x, channels=(24, 1)))), 24),
        (lambda n: block(n, with_shared_weights), 24),
        (lambda n: n.padded_conv(n.conv(n.input("batch", 4, 8, 8), (4, 24)), channels=(24, 24), group=24), 24),
        (lambda n: n.conv(n.padded_conv(n.input("batch", 4, 8, 8), group=4)), 4),
    ],
)
def test_a_depthwise_conv_gets_more_channels_where_every_reader_can_ignore_them(make, groups, monkeypatch):
    made = padded_and_plain(build(make), X, monkeypatch)
    found = [setting.i for node in made.nodes("Conv") for setting in node.attribute if setting.name == "group"]
    assert found == [groups] and float_layers(made.model) == []


@pytest.mark.parametrize("options", [{"per_tensor": True}, {"keep_float": ["tanh*"]}])
def test_padding_suits_one_scale_and_float_nodes(options, monkeypatch):
    made = padded_and_plain(build(lambda n: block(n, lambda n, x: n.Tanh(x))), X, monkeypatch, **options)
    assert made.weights_of(made.nodes("Conv")[1]).shape == (32, 1, 3, 3)


def test_a_conv_that_a_goal_keeps_in_float_is_padded_too(monkeypatch):
    def make(n):
        angles = n.Conv(n.input("batch", 4, 8, 8), n.normal(24, 4, 1, 1, scale=100), n.normal(24))
        x = n.padded_conv(n.Tanh(angles), channels=(24, 24), group=24)
        return n.conv(x, channels=(24, 8))

    made = padded_and_plain(build(make), normal(64, 4, 8, 8), monkeypatch, min_snr=25)
    assert [values.shape for values in made.stored(np.float32)] == [(32, 4, 1, 1)]


@pytest.mark.parametrize(
    ("side", "channels", "kernel", "inputs"),
    [(32, (3, 16), 3, 4), (32, (1, 16), 3, 4), (16, (3, 16), 3, 3), (32, (3, 8), 3, 3), (32, (3, 16), 8, 3)],
)
def test_a_first_conv_gets_four_input_channels_where_that_is_faster(side, channels, kernel, inputs, monkeypatch):
    model = build(lambda n: n.conv(n.input("batch", channels[0], side, side), channels, (kernel, kernel)))
    made = padded_and_plain(model, normal(16, channels[0], side, side), monkeypatch)
    assert made.weights_of(made.nodes("Conv")[0]).shape[1] == inputs


@pytest.mark.parametrize(
    ("activation", "is_integer"),
    [
        (lambda n, x: n.HardSwish(x), True),
        (lambda n, x: n.Div(n.Mul(x, n.Clip(n.Add(x, 3.0), 0.0, 6.0)), 6.0), True),
        (lambda n, x: n.HardSigmoid(x, alpha=0.5, beta=0.25), True),
        (lambda n, x: n.HardSigmoid(x, alpha=-0.5), False),
        (lambda n, x: n.HardSigmoid(x, beta=-0.25), False),
        (lambda n, x: n.Relu(n.HardSigmoid(n.Mul(x, 0.4))), False),
    ],
)
def test_a_hard_sigmoid_between_convs_runs_on_integers(activation, is_integer):
    model = build(lambda n: n.conv(activation(n, n.Conv(n.input("batch", 4, 8, 8), n.normal(4, 4, 1, 1)))))
    made = in_int8(model, X, without=SLOW_STEPS)
    assert (made.kernels["QLinearAdd"], made.kernels["HardSigmoid"]) == (is_integer, not is_integer)
    assert made.kernels["QuantizeLinear"] == 2 - is_integer and made.snr_on(UNSEEN) > 28


def test_compare_finds_the_float_model_behind_an_integer_hard_swish():
    model = build(lambda n: n.conv(n.HardSwish(n.Conv(n.input("batch", 4, 8, 8), n.normal(4, 4, 1, 1, scale=2)))))
    made = in_int8(model, X, without=SLOW_STEPS)
    result = bnfold.compare(model, made.model, inputs=X, sensitivity=True)
    assert result.worst_snr_db < result.float_trials[-1].snr_db
    assert max(entry.share for entry in result.sensitivity) < 0.8
