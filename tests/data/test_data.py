"""Data as people save it. Each test looks at the values that were read, or at a figure that follows from them."""

import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnfold
from tests.helpers.inputs import noise_in, read, taking
from tests.helpers.nets import build, elem_type

SAMPLES = np.random.default_rng(0).integers(1, 99, (5, 3, 4, 6)).astype(np.float32)
VARIANCE = SAMPLES.var((0, 2, 3)).mean()


def tensor(path, array, name=""):
    path.parent.mkdir(exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(array, name), path)
    return path


def saved(path, save, *arrays, **named):
    path.parent.mkdir(exist_ok=True, parents=True)
    with open(path, "wb") as file:
        save(file, *arrays, **named)
    return path


def folder_of(path, suffix, save):
    for number, sample in zip((1, 2, 9, 10, 11), SAMPLES, strict=True):
        saved(path / "data" / f"{number}{suffix}", save, sample)
    (path / "data" / "notes.txt").write_text("not data")
    (path / "data" / f"._1{suffix}").write_bytes(b"\0\5\x16\7")
    return path / "data"


def datasets(path):
    for number, sample in zip((0, 1, 2, 10, 11), SAMPLES, strict=True):
        tensor(path / f"test_data_set_{number}" / "input_0.pb", sample[None], "another name")
        tensor(path / f"test_data_set_{number}" / "output_0.pb", sample * 2)
    return path


FORMS = {
    "stacked": lambda path: saved(path / "x.npy", np.save, SAMPLES),
    "stacked batches": lambda path: saved(path / "x.npy", np.save, SAMPLES[:, None]),
    "float64": lambda path: saved(path / "x.NPY", np.save, np.float64(SAMPLES)),
    "uint8": lambda path: saved(path / "x.npy", np.save, np.uint8(SAMPLES)),
    "big-endian, by columns": lambda path: saved(path / "x.npy", np.save, np.asfortranarray(SAMPLES, ">f4")),
    "no names": lambda path: saved(path / "x.npz", np.savez, SAMPLES),
    "no names, with labels": lambda path: saved(path / "x.npz", np.savez_compressed, SAMPLES, np.arange(5)),
    "an extra label": lambda path: saved(path / "x.npz", np.savez, label=np.array([{}] * 5), x1=SAMPLES),
    "a folder of .npy": lambda path: folder_of(path, ".npy", np.save),
    "a folder of .npz": lambda path: folder_of(path, ".NPZ", np.savez),
    "a folder within": lambda path: folder_of(path / "all", ".npy", np.save).parent,
    "a lone .pb": lambda path: tensor(path / "input_0.pb", SAMPLES),
    "test data sets": datasets,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_values(form, tmp_path):
    batches, _ = read(taking((1, 3, 4, 6)), FORMS[form](tmp_path))
    assert np.array_equal(batches, SAMPLES[:, None, None])
    assert all(array.dtype == "=f4" and array.flags.c_contiguous for (array,) in batches)


@pytest.mark.parametrize(
    "inputs",
    [SAMPLES, {"x1": SAMPLES, "file": [1]}, list(np.float64(SAMPLES)), ({"x1": sample[None]} for sample in SAMPLES)],
    ids=["an array", "a dict", "a list", "a generator"],
)
def test_data_from_python_reaches_the_models(inputs):
    assert noise_in(inputs)[0] == pytest.approx(VARIANCE)


@pytest.mark.parametrize("form", ["stacked", "a folder of .npy"])
def test_a_fixed_batch_is_filled_and_no_sample_counts_twice(form, tmp_path):
    ratio, result = noise_in(FORMS[form](tmp_path), batch=2)
    assert (result.batches, ratio) == (3, pytest.approx(VARIANCE))
    assert "filled with repeats" in result.assumed[-1]


def test_a_fault_that_only_the_last_sample_shows():
    def with_a_bump(n, height):
        distance = n.Sub(x := n.input(1, 2), 7777.0)
        return n.Add(x, n.Mul(n.Exp(n.Neg(n.Mul(distance, distance))), height))

    first, second = (build(lambda n, height=height: with_a_bump(n, height)) for height in (1.0, 100.0))
    result = bnfold.verify(first, second, inputs=np.float64([[1, 2], [3, 4], [5, 7777]]))
    assert "item 1 of inputs, batch 3" in result.message


def test_a_large_array_is_fed_in_parts(tmp_path):
    values = np.arange(5 << 20, dtype=np.float32).reshape(5, -1)
    batches, _ = read(taking(("n", 1 << 20)), saved(tmp_path / "x.npy", np.save, values))
    assert [len(batch) for (batch,) in batches] == [2, 2, 1]
    assert np.array_equal(np.concatenate([batch for (batch,) in batches]), values)


def test_grey_samples_without_a_channel_axis(tmp_path):
    path = saved(tmp_path / "x.npy", np.save, SAMPLES[:, 0])
    assert np.array_equal(read(taking(("n", 1, 4, 6)), path)[0], [[SAMPLES[:, :1]]])
    assert np.array_equal(read(taking(("n", 4, 6, 1)), path)[0], [[SAMPLES[:, 0, :, :, None]]])


@pytest.mark.parametrize("form", ["by position", "named .npy", ".pb by position", ".pb by name"])
def test_several_inputs_keep_their_samples_together(form, tmp_path):
    arrays = {"x1": SAMPLES, "x3": SAMPLES[:, 0, 0], "x5": np.float32(7).reshape(())}
    path = tmp_path / "data"
    for position, (name, array) in enumerate(arrays.items()):
        if form == "by position":
            path = saved(tmp_path / "x.npz", np.savez, *arrays.values())
        elif form == "named .npy":
            saved(path / f"{name}.npy", np.save, array)
        elif form == ".pb by position":
            tensor(path / f"input_{position}.pb", array, f"data_{position}")
        else:
            tensor(path / f"input_{2 - position}.pb", array, name)
    batches, _ = read(taking((1, 3, 4, 6), ("n", 6), ()), path)
    assert [[array.tolist() for array in batch] for batch in batches] == [
        [[x.tolist()], [x[0, 0].tolist()], 7] for x in SAMPLES
    ]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("form", ["pb", "npy", "plain npy", "Python"])
def test_low_bit_types(dtype, form, tmp_path):
    values = np.array([[1, 7, 3]]).astype(dtype)
    inputs = {
        "pb": lambda: tensor(tmp_path / "input_0.pb", values),
        "npy": lambda: saved(tmp_path / "x.npy", np.save, values),
        "plain npy": lambda: saved(tmp_path / "x.npy", np.save, [[1, 7, 3]]),
        "Python": lambda: values,
    }[form]()

    def model(term):
        return build(lambda n: n.Add(n.Cast(n.input(1, 3, dtype=dtype), to=1), term), opset=21, ir=10)

    assert bnfold.compare(model(0.0), model(1.0), inputs=inputs).outputs[0].snr_db == pytest.approx(
        10 * np.log10(np.var([1, 7, 3]))
    )


@pytest.mark.parametrize("form", ["pb", "npy", "bytes", "Python"])
def test_strings(form, tmp_path):
    values = np.array(["1.5", "3"], object)
    inputs = {
        "pb": lambda: tensor(tmp_path / "input_0.pb", values),
        "npy": lambda: saved(tmp_path / "x.npy", np.save, values.astype(str)),
        "bytes": lambda: saved(tmp_path / "x.npy", np.save, values.astype(bytes)),
        "Python": lambda: values,
    }[form]()
    first, second = (
        build(lambda n, term=term: n.Add(n.Cast(n.input(2, dtype=object), to=1), term)) for term in (0.0, 1.0)
    )
    assert bnfold.compare(first, second, inputs=inputs).outputs[0].snr_db == pytest.approx(
        10 * np.log10(np.var([1.5, 3]))
    )


@pytest.mark.parametrize(
    ("values", "dtype", "said"),
    [
        ([1.0, 2.0], np.int64, None),
        ([0, 1], np.bool_, None),
        ([0.1, np.nan], np.float16, None),
        ([1.0, 2.5], np.int64, "holds 2.5"),
        ([1, -1], np.uint8, "holds -1"),
        ([1, -1], np.uint64, "holds -1"),
        ([1, 2], np.bool_, "holds 2"),
        ([1, 2**24 + 1], np.float32, "holds 16777217"),
        ([1.0, 1e5], np.float16, "holds 100000.0"),
        ([1j, 0], np.float32, "is complex128, but"),
        (["1", "2"], np.float32, "but the model takes float32"),
    ],
)
def test_a_cast_must_keep_the_values(values, dtype, said, tmp_path):
    model, path = taking((2,), dtype=dtype), saved(tmp_path / "x.npy", np.save, values)
    if said:
        with pytest.raises(bnfold.InputError, match=said):
            read(model, path)
    else:
        ((array,),), assumed = read(model, path)
        assert np.array_equal(array, np.array(values, dtype), equal_nan=True) and "was cast" in assumed


LAST = SAMPLES.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("shape", "array", "said"),
    [
        (("n", 3, "h", "w"), LAST, r"channels last, but the model takes them first.*moveaxis\(x, -1, -3\)"),
        ((1, 3, 4, 6), LAST[0], "channels last"),
        (("n", "c", "h", "w"), LAST, "channels last"),
        (("n", 3, 5, 6), SAMPLES, r"is float32\[5, 3, 4, 6\], but the model takes float32\[n, 3, 5, 6\]"),
    ],
)
def test_another_layout_is_named(shape, array, said, tmp_path):
    with pytest.raises(bnfold.InputError, match=said):
        read(build(lambda n: n.conv(n.input(*shape), (3, 4))), saved(tmp_path / "x.npy", np.save, array))


def truncated(path):
    path.write_bytes(path.read_bytes()[:-40])
    return path.parent


def bomb(path):
    """Its header alone says how large it is."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x1.npy", b"")
        archive.filelist[0].file_size = 3 << 30
    return path


def external(path):
    proto = helper.make_tensor("x1", elem_type(np.float32), [1], [0])
    proto.data_location = onnx.TensorProto.EXTERNAL
    proto.external_data.add(key="location", value="secret")
    path.write_bytes(proto.SerializeToString())
    return path


REFUSED = {
    "several unnamed samples": (lambda path: saved(path / "x.npz", np.savez, *SAMPLES), "stack the samples"),
    "a pickle": (lambda path: saved(path / "x.npy", np.save, np.array([{}])), "pickled"),
    "a short .npy": (lambda path: truncated(folder_of(path, ".npy", np.save) / "10.npy"), "10.npy"),
    "a short .npz": (lambda path: truncated(folder_of(path, ".npz", np.savez) / "9.npz"), "9.npz"),
    "a short .pb": (lambda path: truncated(tensor(path / "input_0.pb", SAMPLES)), "input_0.pb"),
    "a .pb that points elsewhere": (lambda path: external(path / "x.pb"), "no tensor of its own"),
    "a bomb": (lambda path: bomb(path / "x.npz"), "would unpack to 3.0 GiB, over the limit of 2"),
    "an empty folder": (lambda path: path, "holds no data"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_read_is_named(case, tmp_path):
    make, said = REFUSED[case]
    with pytest.raises(bnfold.InputError, match=said):
        read(taking((1, 3, 4, 6)), make(tmp_path))


@pytest.mark.parametrize(
    ("inputs", "said"),
    [([], "empty"), (3, "of type int"), ([None], "other objects"), ([(SAMPLES, 1)], "different lengths")],
)
def test_what_is_no_data_in_python(inputs, said):
    with pytest.raises(bnfold.InputError, match=said):
        noise_in(inputs)


def test_progress_counts_the_files_and_the_report_says_what_was_assumed(command, save, tmp_path):
    path, steps = save(build(lambda n: n.bn(n.conv(n.input(1, 3, 4, 6), (3, 4))))), []
    data = folder_of(tmp_path, ".npy", np.save)
    bnfold.fuse(path, inputs=data, progress=steps.append)
    assert any("file 4 of 5" in step for step in steps)
    for name in ("fuse", "verify", "bench"):
        out = command(name, path, "--inputs", data, "--runs", 1).out
        assert "Assumed     skipped 1 other file" in out and "without its batch axis" in out
