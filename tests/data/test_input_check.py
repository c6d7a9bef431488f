"""Data that doesn't fit the model is refused."""

import shlex

import numpy as np
import pytest

import bnfold
from tests.helpers.classifiers import pictures, trained_on
from tests.helpers.int8 import normal
from tests.helpers.nets import build

X = normal(32, 3, 8, 8)
BYTES = np.rint(X * 50 + 128).clip(0, 255)
MEAN, STD = (np.float32(values).reshape(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def untrained(n):
    return n.conv(n.bn(n.conv(n.input("batch", 3, 8, 8), (3, 4)), mean=0, var=1))


@pytest.mark.parametrize(("factor", "fits"), [(0.38, False), (0.42, True), (2.4, True), (2.6, False)])
def test_data_may_be_off_by_two_and_a_half(factor, fits):
    model = trained_on(X)
    if fits:
        assert bnfold.compare(model, model, inputs=X * factor, min_snr=20).ok
    else:
        with pytest.raises(bnfold.InputError, match=f"is {factor} times the training data's.*--no-input-check"):
            bnfold.compare(model, model, inputs=X * factor, min_snr=20)


def test_compare_checks_only_for_a_goal():
    model = trained_on(X)
    assert bnfold.compare(model, model, inputs=BYTES).ok
    assert bnfold.compare(model, model, inputs=BYTES, min_snr=20, input_check=False).ok


def test_quantize_refuses_unscaled_bytes(command, save, tmp_path):
    np.save("x.npy", BYTES.astype(np.uint8))
    words = "quantize", save(trained_on(X)), "--inputs=x.npy"
    ran = command(*words)
    assert (ran.code, ran.err.count("\n"), (tmp_path / "model.int8.onnx").exists()) == (2, 1, False)
    assert "unscaled bytes" in ran.err
    assert command(*words, "--no-input-check").code == 0


@pytest.mark.parametrize(("x", "warns"), [(BYTES, True), (BYTES / 255, False)])
def test_without_trained_statistics_bytes_get_a_warning(x, warns):
    result = bnfold.quantize(build(untrained), inputs=x, min_snr=10)
    assert any("unscaled bytes" in warning for warning in result.warnings) == warns


def test_a_few_values_show_no_deviation():
    model = build(lambda n: n.MatMul(n.bn(n.input("batch", 4)), n.normal(4, 4)))
    assert bnfold.quantize(model, inputs=np.float32([[1, 1, 1, 1], [1, 1, 1, 1.001]]), min_snr="none").ok


@pytest.mark.parametrize(
    ("channels", "scaled", "flags"),
    [
        (3, lambda x: x, "--pixels raw"),
        (3, lambda x: x / 255, "--pixels unit"),
        (3, lambda x: x / 127.5 - 1, "--pixels signed"),
        (3, lambda x: (x / 255 - MEAN) / STD, "--pixels imagenet"),
        (1, lambda x: (x - x.mean()) / x.std(), "--mean 0.39 --std 0.23"),
    ],
)
def test_quantize_suggests_a_scaling_and_never_guesses_one(command, save, tmp_path, channels, scaled, flags):
    words = "quantize", save(trained_on(scaled(pictures(tmp_path / "photos", channels)))), "--inputs=photos"
    ran = command(*words, "--no-input-check")
    assert ran.code == 2
    assert ran.err.endswith(f"; {flags} fits its statistics best\n")
    ran = command(*words, *shlex.split(flags))
    assert (ran.code, "statistics" in ran.err) == (0, False)


def test_the_means_tell_the_scaling_of_pictures_with_little_contrast(tmp_path):
    unit = pictures(tmp_path / "photos") / 255
    with pytest.raises(bnfold.InputError, match="--pixels unit fits"):
        bnfold.quantize(trained_on((unit - unit.mean()) * 1.6 + unit.mean()), inputs=tmp_path / "photos")


def test_a_wrong_scaling_is_refused_and_a_slightly_wrong_one_gets_a_warning(command, save, tmp_path):
    words = "quantize", save(trained_on(pictures(tmp_path / "photos") / 255)), "--inputs=photos", "--pixels"
    for pixels, code in (("raw", 2), ("signed", 0)):
        ran = command(*words, pixels)
        assert (ran.code, "--pixels unit fits" in ran.err) == (code, True)


def test_a_mean_for_bytes_needs_raw_pixels(tmp_path):
    pictures(tmp_path / "photos")
    given = {"inputs": tmp_path / "photos", "mean": 100, "std": 58}
    with pytest.raises(bnfold.InputError, match="add --pixels raw"):
        bnfold.quantize(build(untrained), **given)
    assert bnfold.quantize(build(untrained), **given, pixels="raw").ok


def test_only_an_input_of_integers_needs_no_scaling(tmp_path):
    pixels = pictures(tmp_path / "photos")
    assert bnfold.quantize(trained_on(pixels, np.uint8), inputs=tmp_path / "photos").ok
    with pytest.raises(bnfold.InputError, match=r"--pixels .* --mean and --std; the model has no BatchNorm"):
        bnfold.quantize(build(untrained), inputs=tmp_path / "photos")


@pytest.mark.parametrize(
    ("imgsz", "options", "size", "warns"),
    [
        ("[12, 16]", {}, "12, 16", False),
        ("16", {"shape": {"x1": (1, 3, 4, 4)}}, "4, 4", True),
        ("big", {}, "8, 8", False),
    ],
)
def test_a_dynamic_size_comes_from_the_metadata_and_is_named(tmp_path, imgsz, options, size, warns):
    model = build(lambda n: n.conv(n.input("batch", 3, "height", "width"), (3, 4)))
    model.metadata_props.add(key="imgsz", value=imgsz)
    pictures(tmp_path / "photos")
    result = bnfold.quantize(model, inputs=tmp_path / "photos", pixels="unit", **options)
    assert f"calibrated at the size [1, 3, {size}]" in result.comparison.assumed[-1]
    assert any("has imgsz [16, 16]" in warning for warning in result.warnings) == warns
