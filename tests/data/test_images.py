"""Images as inputs. The expected values are worked out by hand from a picture of four colours."""

import numpy as np
import pytest
from PIL import Image

import bnfold
from tests.helpers.inputs import noise_in, read, taking
from tests.helpers.nets import build

CORNERS = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [51, 102, 153]]])
PIXELS = CORNERS.repeat(2, 0).repeat(3, 1)
FIRST = PIXELS.transpose(2, 0, 1)[None]


def picture(path, image=None, **options):
    path.parent.mkdir(exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **options)
    return path


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright, so a viewer turns the picture clockwise
    return picture(path / "a.png", Image.fromarray(np.rot90(PIXELS)), exif=exif)


FORMS = {
    "PNG": lambda path: picture(path / "a.PNG"),
    "BMP": lambda path: picture(path / "a.bmp"),
    "TIFF": lambda path: picture(path / "a.tif"),
    "WebP": lambda path: picture(path / "a.webp", lossless=True),
    "under another suffix": lambda path: picture(path / "a.jpg", format="PNG"),
    "a palette": lambda path: picture(path / "a.png", Image.fromarray(PIXELS).quantize(4), transparency=b"\xff\x80"),
    "RGBA": lambda path: picture(path / "a.png", Image.fromarray(PIXELS).convert("RGBA")),
    "turned": turned,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_values(form, tmp_path):
    ((values,),), assumed = read(taking((1, 3, 4, 6)), FORMS[form](tmp_path))
    assert np.array_equal(values, np.float32(FIRST / 255))
    assert assumed == "images are RGB, resized to 6 x 4, channels first, with pixels from 0 to 1 (--pixels unit)"


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ("raw", [51, 102, 153]),
        ("unit", [0.2, 0.4, 0.6]),
        ("signed", [-0.6, -0.2, 0.2]),
        ("imagenet", [-1.2445, -0.25, 0.8622]),
    ],
)
def test_the_ranges(pixels, expected, tmp_path):
    ((values,),), _ = read(taking(("n", "h", "w", 3)), picture(tmp_path / "a.png"), pixels=pixels)
    assert values.shape == (1, 4, 6, 3)
    np.testing.assert_allclose(values[0, -1, -1], expected, atol=1e-4)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 3, 4, 6), (1, 1, 4, 6), ("n", 4, 6), (4, 6, 1)])
def test_grey(shape, depth, tmp_path):
    grey = PIXELS[..., 1].astype(depth) * depth(np.iinfo(depth).max // 255)
    ((values,),), _ = read(taking(shape), picture(tmp_path / "a.png", Image.fromarray(grey)), pixels="raw")
    assert values.ndim == len(shape) and (values.reshape(-1, 4, 6) == PIXELS[..., 1]).all()


def test_an_integer_input_gets_the_pixels_as_they_are(tmp_path):
    ((values,),), _ = read(taking((1, 4, 6, 3), dtype=np.uint8), picture(tmp_path / "a.png"))
    assert values.dtype == np.uint8 and np.array_equal(values[0], PIXELS)


@pytest.mark.parametrize(
    ("shape", "settings"), [((1, 3, 8, 18), {}), (("n", "c", "h", "w"), {"shape": {"h": 8, "w": 18}})]
)
def test_it_is_resized_to_the_input(shape, settings, tmp_path):
    model = build(lambda n: n.conv(n.input(*shape), (3, 4)))
    ((values,),), _ = read(model, picture(tmp_path / "a.png"), pixels="raw", **settings)
    assert values.shape == (1, 3, 8, 18) and np.array_equal(values[0, :, ::7, ::17], CORNERS.transpose(2, 0, 1))


def test_a_folder_reaches_the_models_without_its_other_files(tmp_path):
    for name, level in (("a.jpg", 10), ("B.JPEG", 20), ("c.png", 70)):
        picture(tmp_path / name, Image.new("L", (50, 30), level))
    np.save(tmp_path / "labels.npy", [1, 2, 3])
    for name in ("Thumbs.db", "._a.jpg"):
        (tmp_path / name).write_bytes(b"junk")
    ratio, result = noise_in(tmp_path, batch=2, pixels="raw")
    assert ratio == pytest.approx(np.var([10, 20, 70])) and "skipped 2 other files in the folder" in result.assumed[0]


def damaged(path):
    path.write_bytes(picture(path, Image.effect_noise((64, 64), 50)).read_bytes()[:-900])
    return path.parent


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda path: damaged(path / "cut.png"), "cannot read the image .*cut.png"),
        (lambda path: (path / "text.jpg").write_text("hello") and path, "text.jpg: it is damaged, or is not an image"),
        (lambda path: picture(path / "a.png", Image.new("1", (12000, 12000))), "over 134,217,728 pixels"),
        (lambda path: picture(path / "a.png", Image.new("1", (20000, 20000))), "over 134,217,728 pixels"),
        (lambda path: picture(path / "a.tif", Image.new("F", (2, 2))), "range is unknown"),
    ],
)
def test_what_cannot_be_read_is_named(make, said, tmp_path):
    with pytest.raises(bnfold.InputError, match=said):
        read(taking((1, 3, 4, 6)), make(tmp_path))


@pytest.mark.parametrize(
    ("model", "pixels", "said"),
    [
        (taking((1, 10)), "unit", "not known to be an image.*give arrays"),
        (taking(("n", "c", "h", "w")), "unit", "--shape x1="),
        (taking((1, 3, 4, 6), (1, 2)), "unit", "takes 2 inputs"),
        (taking((1, 1, 4, 6)), "imagenet", "needs 3 channels"),
        (taking((1, 3, 4, 6), dtype=np.uint8), "signed", "can't hold the values"),
    ],
)
def test_a_model_that_takes_no_such_image(model, pixels, said, tmp_path):
    with pytest.raises(bnfold.InputError, match=said):
        read(model, picture(tmp_path / "a.png"), pixels=pixels)


def test_mean_and_std_are_in_rgb_order_and_bgr_swaps_last(command, save, tmp_path):
    path = picture(tmp_path / "a.png")
    ((values,),), assumed = read(
        taking((1, 4, 6, 3)),
        path,
        pixels="raw",
        mean=(
            1,
            2,
            3,
        ),
        std=(
            10,
            20,
            50,
        ),
        bgr=True,
    )
    np.testing.assert_allclose(values[0, -1, -1], [3, 5, 5])
    assert "BGR" in assumed and "minus 1,2,3, divided by 10,20,50" in assumed
    model = save(taking((1, 4, 6, 3)))
    flags = ["--pixels", "raw", "--mean", "1,2,3", "--std", "10, 20, 50", "--bgr", "--json"]
    assert command("compare", model, model, "--inputs", path, *flags).json["assumed"] == [assumed]


def test_crop_keeps_the_centre_and_letterbox_centres_on_grey(tmp_path):
    wide = np.zeros((4, 12, 3), np.uint8)
    wide[:, 3:9] = 200
    path = picture(tmp_path / "a.png", Image.fromarray(wide))
    ((cropped,),), _ = read(taking((1, 4, 4, 3)), path, pixels="raw", resize="crop")
    ((boxed,),), _ = read(taking((1, 12, 12, 3)), path, pixels="raw", resize="letterbox")
    assert (cropped == 200).all()
    assert np.array_equal(boxed[0], np.pad(wide, ((4, 4), (0, 0), (0, 0)), constant_values=114))
    ((grey,),), _ = read(taking((1, 1, 5, 1)), path, pixels="raw", resize="letterbox")
    assert grey.ravel()[[0, 1, 3, 4]].tolist() == [114] * 4


@pytest.mark.parametrize(
    ("channels", "dtype", "flags", "words"),
    [
        (3, np.float32, ["--mean", "red"], "write three numbers"),
        (3, np.float32, ["--mean", "1,2"], "three finite numbers"),
        (3, np.float32, ["--std", "0"], "positive"),
        (1, np.float32, ["--mean", "1,2,3"], "is grey"),
        (3, np.uint8, ["--std", "2"], "takes integers"),
    ],
)
def test_a_preparation_that_cannot_apply(command, save, tmp_path, channels, dtype, flags, words):
    model = save(taking((1, channels, 4, 6), dtype=dtype))
    ran = command("compare", model, model, "--inputs", picture(tmp_path / "a.png"), *flags)
    assert (ran.code, words in ran.err) == (2, True)
