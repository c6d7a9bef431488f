"""--outputs, in the forms in which other runtimes dump their results."""

import numpy as np
import pytest

import bnfold
from tests.helpers.int8 import features, normal, snr
from tests.helpers.nets import build, run
from tests.helpers.pairs import input_of, scaled

X = normal(8, 3, 8, 8)
MODEL = build(lambda n: n.conv(features(n), channels=(8, 4)), prefix="/net/a:")
NAMES = [node.output[0] for node in MODEL.graph.node]
FEEDS = {MODEL.graph.input[0].name: X}
DEVICE = dict(zip(NAMES, run(scaled(MODEL, input_of(MODEL, "Conv", nth=1), 0, 1.5), FEEDS, NAMES), strict=True))
Y = DEVICE[NAMES[-1]]


def file_name(name):
    return name.replace("/", "_").replace(":", "_")


@pytest.mark.parametrize(
    "files",
    [
        {"results": Y},
        {"results": Y.reshape(-1)},
        {"results": Y.reshape(8, -1)},
        {"results": Y.transpose(0, 2, 3, 1)},
        {"results": Y.transpose(0, 2, 3, 1).reshape(-1)},
        {f"sample{8 + at}": row for at, row in enumerate(Y)},
        {file_name(NAMES[-1]): Y, "labels": np.arange(8)},
    ],
)
def test_every_form_gives_the_same_figure(tmp_path, files):
    for name, values in files.items():
        np.save(tmp_path / f"{name}.npy", values)
    result = bnfold.compare(MODEL, inputs=X, outputs=tmp_path)
    assert result.outputs[0].snr_db == pytest.approx(snr(run(MODEL, FEEDS)[0], Y), abs=0.01)


def test_inner_tensors_locate_the_first_bad_layer(command, save, tmp_path):
    (tmp_path / "dump").mkdir()
    for name, values in DEVICE.items():
        np.save(f"dump/{file_name(name)}.npy", values.transpose(0, 2, 3, 1))
    np.save("x.npy", X)
    ran = command("compare", save(MODEL), "--inputs", "x.npy", "--outputs", "dump", "--min-snr", 40, "--json")
    assert (ran.code, ran.json["layers"][0]["tensor"], len(ran.json["layers"])) == (1, NAMES[2], len(NAMES))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (Y[:5], "fewer values"),
        (np.concatenate([Y, Y]), "more values"),
        (Y.astype(np.int8), "dequantize"),
        (Y.reshape(8, 2, 16, 8), "has the shape"),
    ],
)
def test_what_does_not_fit_is_an_error_that_names_the_file(tmp_path, values, words):
    np.save(tmp_path / "device.npy", values)
    with pytest.raises(bnfold.InputError, match=f"device.npy .*{words}"):
        bnfold.compare(MODEL, inputs=X, outputs=tmp_path / "device.npy")


def test_a_name_that_fits_two_tensors_is_an_error(tmp_path):
    model = build(lambda n: n.Neg(n.Abs(n.Relu(n.input(2, 3)))))
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "a/b"
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "a:b"
    np.save(tmp_path / "a_b.npy", normal(2, 3))
    with pytest.raises(bnfold.InputError, match=r"a_b\.npy could be"):
        bnfold.compare(model, inputs=normal(2, 3), outputs=tmp_path)


@pytest.mark.parametrize(
    "flags", [[], ["--outputs", "y.npy"], ["model.onnx", "--outputs", "y.npy", "--inputs", "x.npy"]]
)
def test_it_needs_one_second_side_and_its_inputs(command, save, flags):
    ran = command("compare", save(MODEL), *flags)
    assert (ran.code, "--outputs" in ran.err) == (2, True)
