"""Data that could be taken for other data gives the clean result, or an error that names the cause."""

import os

import numpy as np
import pytest
from PIL import Image

import bnfold
from tests.helpers.inputs import read, taking
from tests.helpers.int8 import normal, snr
from tests.helpers.nets import build, run
from tests.helpers.pairs import input_of, scaled

PICTURES = taking((1, 3, 4, 4))


def pictures(folder, *names, value=200):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (4, 4), (value,) * 3).save(folder / f"{name}.png")


def values_read(folder):
    return [round(float(batch[0].mean()) * 255) for batch in read(PICTURES, folder)[0]]


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_a_class_folder_may_be_a_link(tmp_path):
    pictures(tmp_path / "data" / "cats", "a"), pictures(tmp_path / "elsewhere", "b", value=100)
    (tmp_path / "data" / "dogs").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "loop").symlink_to(tmp_path)
    assert values_read(tmp_path / "data") == [200, 100]
    (tmp_path / "data" / "birds").symlink_to(tmp_path / "gone")
    with pytest.raises(bnfold.InputError, match=r"birds.*does not exist"):
        values_read(tmp_path / "data")


@pytest.mark.parametrize("plots", ["", "plots"])
def test_plots_do_not_take_the_place_of_an_array(tmp_path, plots):
    pictures(tmp_path / plots, "loss", "accuracy")
    np.save(tmp_path / "calibration.npy", np.zeros((3, 3, 4, 4), np.float32))
    assert values_read(tmp_path) == [0, 0, 0]
    np.save(tmp_path / "calibration.npy", np.zeros((1, 3, 4, 4), np.float32))
    with pytest.raises(bnfold.InputError, match="holds 2 images, and also arrays"):
        values_read(tmp_path)
    np.save(tmp_path / "calibration.npy", np.zeros((9, 7), np.float32))
    assert values_read(tmp_path) == [200, 200]


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("images", "masks", "ab"),
        ("JPEGImages", "SegmentationClass", "cd"),
        ("rgb", "normals", "ab"),
        ("", "", ["a_mask"]),
    ],
)
def test_masks_are_not_pictures(tmp_path, first, second, names):
    pictures(tmp_path / first, *"ab"), pictures(tmp_path / second, *names, value=0)
    assert values_read(tmp_path) == [200, 200]


def test_a_folder_of_masks_may_be_a_class(tmp_path):
    pictures(tmp_path / "mask", *"ab"), pictures(tmp_path / "hat", *"cd"), pictures(tmp_path / "cap", *"cd")
    assert len(values_read(tmp_path)) == 6
    pictures(tmp_path / "hat", *"ab")
    with pytest.raises(bnfold.InputError, match="may hold the masks"):
        values_read(tmp_path)


def recurrent(n, *sizes):
    return n.LSTM(n.Relu(n.input(*sizes, 4)), n.normal(1, 12, 4), n.normal(1, 12, 3), hidden_size=3)


def running_sum(n, *sizes):
    return n.MatMul(n.CumSum(n.input(*sizes, 4), 0), n.normal(4, 3))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(recurrent, ("a", "b_")), (recurrent, (50, 1)), (running_sum, ("T", "B")), (running_sum, (None, None))],
)
def test_time_steps_are_not_samples(make, sizes):
    model, x = build(lambda n: make(n, *sizes)), normal(50, 6, 4)
    other = scaled(model, input_of(model, model.graph.node[-1].op_type), 0, 1.1)
    result = bnfold.compare(model, other, inputs=x)
    expected, actual = ([run(version, {"x1": x[:, [at]]})[0] for at in range(6)] for version in (model, other))
    assert result.samples == 6 and result.outputs[0].snr_db == pytest.approx(snr(expected, actual, axis=-1), abs=0.01)
    assert "second axis" in " ".join(result.assumed)


def test_a_batch_of_sequences_keeps_its_first_axis():
    model = build(lambda n: n.CumSum(n.input(None, None, 4), 1))
    assert bnfold.compare(model, model, inputs=normal(50, 6, 4)).samples == 50


def test_twelve_bits_in_sixteen_are_refused_but_one_dark_picture_is_not(tmp_path):
    Image.fromarray(np.full((4, 4), 4095, np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(bnfold.InputError, match="16 bits, but no value over 4095"):
        values_read(tmp_path)
    Image.fromarray(np.full((4, 4), 65535, np.uint16)).save(tmp_path / "b.png")
    assert values_read(tmp_path) == [16, 255]


def test_one_array_may_have_any_name(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.ones((1, 3, 4, 4), np.float32), labels=[3])
    assert values_read(tmp_path / "data.npz") == [255]


def test_ragged_rows_are_called_so(tmp_path):
    model, rows = taking(("batch", "length"), dtype=np.int64), [[1, 2, 3], [4]]
    np.save(tmp_path / "ids.npy", np.array(rows, object)), np.savez(tmp_path / "ids.npz", x1=np.array(rows, object))
    for data in (tmp_path / "ids.npy", tmp_path / "ids.npz", {"x1": rows}, np.array(rows, object)):
        with pytest.raises(bnfold.InputError, match="rows of different lengths; pad them"):
            bnfold.compare(model, model, inputs=data)


@pytest.mark.parametrize(("second", "rows"), [("batch", 1), ("batch", 5), (None, 5)])
def test_unlike_numbers_of_samples_are_named(second, rows):
    model = build(lambda n: n.Add(n.input("batch", 4), n.input(second, 4)))
    with pytest.raises(bnfold.InputError, match=f"8 for `x1`, {rows} for `x2`"):
        bnfold.compare(model, model, inputs={"x1": normal(8, 4), "x2": normal(rows, 4)})


def test_inputs_may_have_first_axes_of_their_own():
    model = build(lambda n: n.Gemm(n.input("queries", 4), n.input("documents", 4), transB=1))
    assert bnfold.compare(model, model, inputs={"x1": normal(8, 4), "x2": normal(5, 4)}).ok
