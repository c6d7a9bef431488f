"""Each step of the method gains on a model that needs it, and leaves alone one that doesn't."""

import numpy as np
import pytest

from bnfold.measuring.trials import Trials
from bnfold.quantization.method.balancing import balance_channels
from bnfold.quantization.method.compensation import fit_layers
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.method.layer_inputs import _rows
from bnfold.quantization.method.range_search import narrow_ranges
from bnfold.quantization.method.token_scales import scale_tokens
from tests.helpers.int8 import normal
from tests.helpers.nets import build, constants, run
from tests.helpers.quantizing import in_int8

X, UNSEEN = normal(64, 4, 8, 8), normal(32, 4, 8, 8, seed=1)
SIZES = np.geomspace(0.02, 1, 8, dtype=np.float32)


def gain(step, model, data, unseen, **options):
    return in_int8(model, data, **options).snr_on(unseen) - in_int8(model, data, [step], **options).snr_on(unseen)


def uneven(n, x=None, size=1):
    """Eight channels, the largest fifty times the smallest."""
    return n.Conv(x or n.input("batch", 4, 8, 8), size * n.normal(8, 4, 1, 1, scale=0.3) * SIZES.reshape(8, 1, 1, 1))


def evened(n, x, copies=1):
    return n.Conv(x, n.normal(8 * copies, 1, 1, 1) ** 0 / np.tile(SIZES, copies).reshape(-1, 1, 1, 1), group=8 * copies)


def residual(n):
    x = n.input("batch", 4, 8, 8)
    return evened(n, n.Relu(n.Add(n.Relu(uneven(n, x)), uneven(n, x))))


def joined(n):
    x = n.input("batch", 4, 8, 8)
    return evened(n, n.MaxPool(n.Concat(uneven(n, x), uneven(n, x), axis=1), kernel_shape=[2, 2]), 2)


@pytest.mark.parametrize(
    "make", [lambda n: evened(n, n.Relu(uneven(n))), lambda n: evened(n, n.Clip(uneven(n), 0.0, 6.0)), residual, joined]
)
def test_balancing_crosses_clamps_sums_joins_and_pools_with_no_new_node(make):
    model = build(make)
    assert gain(balance_channels, model, X, UNSEEN) > 6
    assert not in_int8(model, X).nodes("Min")


def test_a_channel_that_reaches_the_ceiling_of_a_relu6_keeps_it():
    model = build(lambda n: evened(n, n.Clip(uneven(n, size=40), 0.0, 6.0)))
    assert in_int8(model, X).snr_on(UNSEEN) > 28


def test_balancing_leaves_room_for_a_channel_that_the_samples_hardly_excite():
    ones = np.ones((64, 1, 1, 1), np.float32)
    model = build(lambda n: n.Conv(n.Relu(n.Conv(n.input("batch", 64, 1, 1), ones, group=64)), ones, group=64))
    # Each sample has one large feature, so most channels show their peak in one sample or none.
    x = (normal(128, 64) / 50 + 5 * np.eye(64, dtype=np.float32)[np.random.default_rng(0).integers(0, 64, 128)])[
        ..., None, None
    ]
    assert in_int8(model, x[:64], [places_for_factors]).snr_on(x[64:]) > 25


def with_silu(n, x=None):
    x = uneven(n, x)
    return evened(n, n.Mul(x, n.Sigmoid(x)))


def with_loud_features(n):
    x = n.LayerNormalization(n.input("batch", 4, 8, 8), 1 / SIZES**1.5)
    return n.Add(n.MatMul(x, n.normal(8, 8) * SIZES[:, None] ** 1.5), n.Mul(n.Sin(x), 1e-3))


@pytest.mark.parametrize("make", [with_silu, with_loud_features])
def test_factors_let_balancing_cross_other_operators(make):
    assert gain(places_for_factors, build(make), X, UNSEEN) > 8


def test_factors_beside_layers_that_end_up_in_float_are_folded_into_those():
    def make(n):
        x = n.Tanh(n.padded_conv(n.Relu(n.padded_conv(n.input("batch", 4, 8, 8), channels=(4, 64))), channels=(64, 64)))
        return n.Add(with_silu(n, n.inputs[0].name), n.Div(n.conv(x, channels=(64, 8)), 1e5))

    model = build(make)
    all_in_int8, mixed = in_int8(model, X), in_int8(model, X, min_snr=60)
    assert mixed.result.int8_share > 0.9 and mixed.snr_on(UNSEEN) > 60
    # The one that stays is before the int8 branch.
    assert [node.input[0] for node in mixed.nodes("Mul") if node.input[1] in constants(mixed.model)] == ["x1"]
    assert sum(node.input[1] in constants(all_in_int8.model) for node in all_in_int8.nodes("Mul")) > 1


def test_with_one_scale_for_the_weights_a_relu6_gets_a_ceiling_for_each_channel():
    def saturated(n):
        gains = np.geomspace(3, 300, 8, dtype=np.float32).reshape(8, 1, 1, 1)
        clipped = n.Clip(n.Conv(n.input("batch", 4, 8, 8), n.normal(8, 4, 1, 1) * gains), 0.0, 6.0)
        return n.conv(clipped, channels=(8, 8))

    model = build(saturated)
    assert in_int8(model, X, per_tensor=True).nodes("Min") and not in_int8(model, X).nodes("Min")
    assert gain(balance_channels, model, X, UNSEEN, per_tensor=True) > 3


def test_a_tensor_that_causes_no_noise_gets_no_factors():
    def with_a_faint_branch(n):
        x = n.input("batch", 4, 8, 8)
        faint = n.Tanh(n.conv(n.Tanh(n.conv(x, name="faint"))))
        wide = n.Relu(n.padded_conv(n.Relu(n.conv(x, channels=(4, 64))), channels=(64, 64)))
        return n.Add(n.conv(wide, channels=(64, 4)), n.Div(faint, 1e4))

    made = in_int8(build(with_a_faint_branch), X)
    (faint,) = (node for node in made.nodes("Conv") if node.name == "faint")
    assert made.nodes("Mul") and not any(node.input[0].startswith(faint.output[0]) for node in made.nodes("Mul"))


def tokens(count, seed, first=1.0):
    x = normal(count, 12, 32, seed=seed)
    x[:, 0] *= first
    return x


def by_token(n):
    return n.LayerNormalization(n.MatMul(n.input("batch", 12, 32), n.normal(32, 32)), n.positive(32))


@pytest.mark.parametrize("opset", [17, 18])
def test_each_token_gets_its_own_scale_where_one_is_much_larger(opset):
    model = build(by_token, opset=opset)
    assert gain(scale_tokens, model, tokens(64, 0, 50), tokens(16, 1, 50)) > 6
    made = in_int8(model, tokens(64, 0, 50))
    assert np.isfinite(run(made.model, {"x1": tokens(2, 1, 0)}, list(made.rounded))).all()


def test_padding_does_not_count_as_data():
    model = build(lambda n: [by_token(n), n.input("batch", 12, dtype=np.int64)][0])
    x, mask = model.graph.input[0].name, "attention_mask"
    model.graph.input[1].name = mask
    is_real = (np.arange(12) < 4 + np.arange(64)[:, None] % 8).astype(np.int64)
    quiet, loud = (
        in_int8(model, {x: np.where(is_real[..., None], tokens(64, 0), pad), mask: is_real})
        for pad in np.float32([0, 1e4])
    )
    assert constants(quiet.model).keys() == constants(loud.model).keys()
    assert all(np.array_equal(values, constants(loud.model)[name]) for name, values in constants(quiet.model).items())


def spiked(count, seed):
    x = normal(count, 4, 8, 8, seed=seed)
    x[:, :, 0, 0] *= 100
    return x


def test_a_range_is_narrowed_only_if_the_outputs_gain():
    cut_off_later, passed_on = (
        build(lambda n: n.Tanh(n.Conv(n.input("batch", 4, 8, 8), np.ones((4, 1, 1, 1), np.float32), group=4))),
        build(lambda n: n.GlobalAveragePool(n.conv(n.input("batch", 4, 8, 8)))),
    )
    assert gain(narrow_ranges, cut_off_later, spiked(64, 0), spiked(32, 1)) > 10
    assert gain(narrow_ranges, passed_on, spiked(64, 0), spiked(1000, 1)) > -1


def test_a_goal_that_the_first_plan_meets_gets_no_trial_and_no_factor(monkeypatch):
    model, trials, run_all = build(with_silu), [], Trials.run_all
    monkeypatch.setattr(Trials, "run_all", lambda *given: trials.append(given) or run_all(*given))
    assert len(in_int8(model, X, min_snr=5).nodes("Mul")) == 1 and not trials
    made = in_int8(model, X, min_snr=25)
    assert len(made.nodes("Mul")) > 1 and trials and made.result.int8_share == 1 and made.snr_on(UNSEEN) > 25


def test_a_noisy_layer_that_does_almost_no_work_stays_in_float_in_place_of_factors():
    def make(n):
        x = n.input("batch", 4, 8, 8)
        wide = n.conv(n.Relu(n.padded_conv(n.Relu(n.conv(x, channels=(4, 64))), channels=(64, 64))), channels=(64, 8))
        return n.Add(with_silu(n, x), n.Div(wide, 1e5))

    made = in_int8(build(make), X, min_snr=27)
    assert made.result.high_precision and 0.98 < made.result.int8_share < 1 and made.snr_on(UNSEEN) > 27
    assert not any("factors" in tensor.name for tensor in made.model.graph.initializer)


def test_a_goal_that_narrowing_meets_gets_no_factor():
    def make(n):
        x = n.Tanh(n.conv(n.input("batch", 4, 8, 8), channels=(4, 8)))
        return n.conv(x, channels=(8, 8))

    model, x = build(make), np.sinh(1.5 * X)
    first = in_int8(model, x, min_snr=-20).result.trade_offs[0].snr_db
    made = in_int8(model, x, min_snr=first + 1)
    assert made.result.int8_share == 1 and not made.nodes("Mul") and made.snr_on(np.sinh(1.5 * UNSEEN)) > first + 1


def test_a_range_keeps_what_only_one_sample_needs():
    """Of four neighbouring samples, three calibrate and one is held out."""
    model, fitted, held_out = build(lambda n: n.Gemm(n.input("batch", 16), n.normal(16, 4))), [], []
    for loud_sample in range(4):
        x = normal(64, 16)
        x[loud_sample] *= 20
        made = in_int8(model, x, [places_for_factors])
        fitted.append(made.snr_on(x[loud_sample, None]) > 25)
        held_out.append(made.result.comparison.worst_snr_db < 10)
    assert sum(fitted) == 3
    assert held_out == [not is_fitted for is_fitted in fitted]


def test_a_tensor_that_causes_little_noise_gets_room_for_larger_values():
    def make(n):
        quiet, noisy = n.input("batch", 512), n.input("batch", 512)
        return n.Add(n.MatMul(quiet, n.normal(512, 4, scale=0.01)), n.MatMul(noisy, n.normal(512, 4)))

    model, rng = build(make), np.random.default_rng(0)
    names = [value.name for value in model.graph.input]
    made = in_int8(model, {name: rng.random((64, 512), np.float32) for name in names}, [places_for_factors])
    scales = {node.input[0]: constants(made.model)[node.input[1]] for node in made.nodes("QuantizeLinear")}
    assert [255 * scales[name] for name in names] == pytest.approx([1.43, 1], abs=0.05)


@pytest.mark.parametrize("has_a_tail", [True, False])
def test_a_tensor_whose_peaks_matter_most_gets_room_unless_they_have_a_limit(has_a_tail):
    model, rng = build(lambda n: n.MatMul(n.input("batch", 4096), n.normal(4096, 4))), np.random.default_rng(0)
    x = rng.random((64, 4096), np.float32) / 8
    x[:, :8] = 1 + has_a_tail * rng.exponential(0.1, (64, 1))
    wide, plain = (in_int8(model, x, [places_for_factors, *skipped]) for skipped in ([], [narrow_ranges]))
    new, old = (constants(made.model)[made.nodes("QuantizeLinear")[0].input[1]] for made in (wide, plain))
    assert 255 * new > x.max() > 255 * old if has_a_tail else new == old


def test_zeros_do_not_take_room_from_a_range():
    """They are rounded exactly, so a wider range adds no noise to them."""
    scales, values = [], np.abs(normal(64, 16))
    for x in (values, np.pad(values, [(0, 0), (0, 4080)])):
        model = build(lambda n, x=x: n.MatMul(n.input("batch", x.shape[1]), n.normal(x.shape[1], 4)))
        made = in_int8(model, x, [places_for_factors, narrow_ranges])
        scales.append(constants(made.model)[made.nodes("QuantizeLinear")[0].input[1]])
    assert scales[1] == pytest.approx(scales[0])


def test_a_range_has_room_for_what_other_samples_show():
    model, x = build(lambda n: n.Gemm(n.input("batch", 1), n.normal(1, 4))), normal(4096, 1)
    assert np.abs(x).max() > 1.3 * np.abs(x[:64]).max() and in_int8(model, x[:64]).snr_on(x) > 30


@pytest.mark.parametrize("depth", [64, 1201])
def test_rounding_errors_are_compensated_where_the_inputs_are_correlated(depth):
    model, x = (
        build(lambda n: n.MatMul(n.input("batch", 32, depth), n.normal(depth, 16) ** 3)),
        normal(96, 32, 4) @ normal(4, depth),
    )
    assert gain(fit_layers, model, x[:64], x[64:]) > 4


def test_a_bias_takes_the_error_of_weights_that_all_round_the_same_way():
    weights = np.full((32, 4), 0.45 / 64, np.float32)
    weights[0] = 1
    model, x = build(lambda n: n.Gemm(n.input("batch", 32), weights)), 1 + normal(128, 32) / 20
    assert gain(fit_layers, model, x[:64], x[64:]) > 15


@pytest.mark.parametrize(
    ("sizes", "kernel", "attributes"),
    [
        ((7, 6), (3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((7, 6), (3, 3), {"dilations": [2, 1], "group": 2}),
        ((8, 7), (2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        ((8, 7), (2, 3), {"auto_pad": "SAME_UPPER", "strides": [3, 2]}),
        ((9,), (4,), {"auto_pad": "VALID"}),
        ((4, 4, 4), (2, 2, 2), {}),
    ],
)
def test_the_rows_of_a_conv_times_its_weights_give_its_results(sizes, kernel, attributes):
    model = build(lambda n: n.conv(n.input(2, 4, *sizes), (4, 6), kernel, bias=False, **attributes))
    (weights,), x = constants(model).values(), normal(2, 4, *sizes)
    rows = _rows(model.graph.node[0], weights.shape, x, 10**6, np.random.default_rng(0))
    (expected,) = run(model, {"x1": x})
    actual = weights.reshape(len(rows), -1, rows.shape[1]) @ rows
    np.testing.assert_allclose(actual.reshape(6, -1), expected.swapaxes(0, 1).reshape(6, -1), atol=1e-5)
