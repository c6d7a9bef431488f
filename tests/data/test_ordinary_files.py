"""Folders and pictures as people have them."""

import shlex

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

import bnfold
from tests.helpers.inputs import read, taking
from tests.helpers.nets import build

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
ANY_SIZE = taking((1, 1, "h", "w"))


def pixels(path):
    return read(ANY_SIZE, path, pixels="raw")[0][0][0][0, 0]


@pytest.mark.parametrize("stray", ["cover.png", "labels.npy", "data.npy"])
def test_a_stray_file_does_not_hide_the_folders_of_classes(tmp_path, stray):
    for name in ("cats", "dogs"):
        (tmp_path / name).mkdir()
        for number in range(2):
            Image.fromarray(GREY).save(tmp_path / name / f"{number}.png")
    Image.fromarray(GREY).save(tmp_path / stray) if stray.endswith("png") else np.save(tmp_path / stray, np.arange(4))
    batches, assumed = read(ANY_SIZE, tmp_path)
    assert len(batches) == 4 and f"`{stray}`" in assumed


def test_labels_beside_arrays_and_a_small_subfolder_are_skipped_and_named(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("a", "b", "old/c"):
        np.save(tmp_path / f"{name}.npy", GREY[None, None])
    np.save(tmp_path / "val_labels.npy", np.arange(2))
    batches, assumed = read(ANY_SIZE, tmp_path)
    assert len(batches) == 2 and "val_labels.npy" in assumed and "c.npy" in assumed


def test_a_folder_of_numbered_tensors_is_a_sample_each(tmp_path):
    for number in range(3):
        onnx.save_tensor(
            onnx.numpy_helper.from_array(np.full((1, 1, 2, 2), number, np.float32)), tmp_path / f"{number}.pb"
        )
    assert [batch[0].max() for batch in read(ANY_SIZE, tmp_path)[0]] == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(tmp_path, suffix, orientation):
    image = Image.fromarray(GREY)
    image.getexif()[274] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    assert np.array_equal(pixels(tmp_path / f"a.{suffix}"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("largest", [65535, 4095])
def test_a_deep_pgm_has_its_own_range(tmp_path, largest):
    values = np.rint(GREY / 255 * largest).astype(">u2")
    (tmp_path / "a.pgm").write_bytes(b"P5 6 4 %d\n" % largest + values.tobytes())
    assert np.array_equal(pixels(tmp_path / "a.pgm"), GREY)


def test_damaged_exif_data_never_stops_a_run(tmp_path):
    image, rng = Image.fromarray(GREY), np.random.default_rng(0)
    image.getexif().update({274: 6, 271: "maker", 282: 72.0, 306: "2020:01:01 00:00:00"})
    for _ in range(150):
        exif = bytearray(image.getexif().tobytes())
        for at in rng.integers(6, len(exif), 3):
            exif[at] = rng.integers(13)
        for suffix in ("png", "jpg"):
            image.save(tmp_path / f"a.{suffix}", exif=bytes(exif))
            assert sorted(pixels(tmp_path / f"a.{suffix}").shape) == [4, 6]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("photo.HEIC", b"\0\0\0\x18ftypheic", "HEIC format"),
        ("photo.jpg", b"\0\0\0\x18ftypheic", "HEIC format"),
        ("table.csv", b"1,2,3\n4,5,6\n", "kind that bnfold doesn't read"),
    ],
)
def test_a_format_that_is_not_read_is_called_by_its_name(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, tmp_path)[: 1 if name.endswith("csv") else 2]:
        with pytest.raises(bnfold.InputError, match=words):
            read(ANY_SIZE, path)


def test_an_empty_array_is_called_empty():
    model = taking(("batch", 3))
    with pytest.raises(bnfold.InputError, match="an empty array"):
        bnfold.compare(model, model, inputs=np.zeros((0, 3), np.float32))


def u_net(n, halvings):
    x = y = n.bn(n.conv(n.input(1, 1, "h", "w"), channels=(1, 4)))
    for _ in range(halvings):
        y = n.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])
    return n.Add(x, n.Resize(y, "", np.float32([1, 1, 2**halvings, 2**halvings])))


@pytest.mark.parametrize(("halvings", "shape"), [(0, (1, 1, 70, 101)), (3, (1, 1, 72, 104)), (5, (1, 1, 64, 96))])
def test_pictures_are_fitted_to_the_networks_stride(command, save, halvings, shape):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 101), np.uint8)).save("a.png")
    check = bnfold.fuse(path := save(build(lambda n: u_net(n, halvings))), inputs="a.png").verification
    assert [*check.input_shapes.values()] == [shape]
    assert (f"multiples of {2**halvings} pixels" in check.assumed[0]) == bool(halvings)
    assert command("bench", path, "--inputs", "a.png", "--runs", 1).code == 0


def test_a_huge_photo_gets_a_hint_that_runs(command, save):
    Image.new("L", (3000, 2000), 9).save("a.png")
    words = ["compare", path := save(ANY_SIZE), path, "--inputs", "a.png", "--json"]
    flag = command(*words).json["assumed"][0].split("shrink them with ")[1]
    assert command(*words, *shlex.split(flag)).json["input_shapes"] == {"x1": [1, 1, 640, 640]}
