"""An output's signal is what varies about each channel's mean. Each figure is checked in float64."""

import numpy as np
import pytest

import bnfold
from tests.helpers.int8 import normal, snr, snr_about_zero
from tests.helpers.nets import build


def measured(expected, actual, **options):
    """What `compare` says of an output that is its input."""
    model = build(lambda n: n.Identity(n.input("batch", *expected.shape[1:])))
    return bnfold.compare(model, inputs=np.float32(expected), outputs=np.float32(actual), **options).outputs[0]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((64, 1), 1), ((64, 5), 1), ((16, 3, 8, 8), 1), ((16, 8, 8, 3), 3), ((16, 20, 6), 2), ((16, 6, 20), 1)],
)
@pytest.mark.parametrize("offset", [7, -1000, -20000, 290])
def test_an_offset_in_any_channel_changes_no_figure(shape, axis, offset):
    x, error = normal(*shape), normal(*shape, seed=1) / 10
    offsets = offset * np.linspace(1, -0.5, shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    output = measured(x + offsets, x + offsets + error)
    assert output.snr_db == pytest.approx(snr(x, x + error, axis), abs=0.02) and not output.parts
    assert measured(x, x + error).snr_db == pytest.approx(output.snr_db, abs=0.1)


def test_a_bias_is_noise():
    x = normal(64, 5)
    assert measured(x, x + 0.1).snr_db == pytest.approx(snr(x, x + 0.1), abs=0.01)


def test_one_sample_has_one_mean_and_a_constant_output_none():
    x, error = normal(1, 100) - 7, normal(1, 100, seed=1) / 10
    assert measured(x, x + error).snr_db == pytest.approx(10 * np.log10(x.var() / np.square(error).mean()), abs=0.01)
    same = np.full((8, 4), 3.0)
    assert measured(same, same + 0.03).snr_db == pytest.approx(40, abs=0.01)


@pytest.mark.parametrize("mask", [-1e3, -1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e9])
@pytest.mark.parametrize("samples", [1, 64])
def test_a_mask_is_no_signal(mask, samples):
    x, error = normal(samples, 200), normal(samples, 200, seed=1) / 10
    is_masked = normal(samples, 200, seed=2) > 1
    output = measured(np.where(is_masked, mask, x), np.where(is_masked, mask, x + error))
    assert output.snr_db == pytest.approx(snr_about_zero(x[~is_masked], (x + error)[~is_masked]), abs=0.2)


@pytest.mark.parametrize(("other_mask", "passes"), [(-65504, True), (-np.inf, True), (-1e9 - 64, True), (0, False)])
def test_a_mask_may_be_converted_but_not_lost(other_mask, passes):
    x, is_masked = normal(64, 10), normal(64, 10, seed=2) > 1
    output = measured(np.where(is_masked, -1e9, x), np.where(is_masked, other_mask, x * 1.01))
    assert (output.snr_db > 35) == passes


@pytest.mark.parametrize(("mean", "deviation"), [(-900, 300), (-3e9, 1e9), (1e8, 5e7)])
def test_large_values_that_are_no_masks_count(mean, deviation):
    x = mean + deviation * np.float64(normal(64, 3))
    other = x + deviation * normal(64, 3, seed=1) / 10
    assert measured(x, other).snr_db == pytest.approx(snr(x, other), abs=0.01)


def test_class_numbers_with_no_tensor_before_them_count_as_one_hot_rows():
    model = build(lambda n: n.Identity(n.input("batch", 1, dtype=np.int64)))
    classes = 1000 + np.arange(400).reshape(-1, 1) % 40
    changed = np.where(np.arange(400).reshape(-1, 1) % 4, classes, classes + 1)
    (output,) = bnfold.compare(model, inputs=classes, outputs=changed).outputs
    one_hot = [np.eye(41)[values[:, 0] - 1000] for values in (classes, changed)]
    assert (output.snr_db, output.agreement) == (pytest.approx(snr(*one_hot)), 0.75)
