"""Each sample gets its own label, however the user keeps them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bnfold
from bnfold.analysis.dataflow import Dataflow
from bnfold.inputs.generated import Inputs
from bnfold.model.io.read import load
from bnfold.options.running import RunOptions
from tests.helpers.inputs import taking

X, Y = np.arange(12, dtype=np.float32).reshape(6, 2), np.array([2, 0, 1, 1, 0, 2])


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def labels_in(path="data", classes=None, shapes=(("batch", 2),)):
    inputs = Inputs(Dataflow.of(load(taking(*shapes))), RunOptions(Path(path)))
    labels = inputs.labels
    numbers = [number for sample in inputs.samples({}) for number in sample.numbers]
    return labels and np.array(labels.of(numbers, classes)).tolist()


@pytest.mark.parametrize(
    "save",
    [
        lambda: np.savez("data/all.npz", x1=X, classes=["a", "b", "c"], labels=Y),
        lambda: np.savez("data/all.npz", images=X, Targets=Y),
        lambda: np.savez("data/all.npz", x1=X, y=Y),
        lambda: np.savez("data/all.npz", X, Y),
        lambda: [np.savez(f"data/{5 * at}.npz", x1=X[at], label=Y[at]) for at in range(6)],
        lambda: [*(np.save(f"data/{5 * at}.npy", X[at]) for at in range(6)), np.save("data/labels.npy", Y)],
        lambda: [np.save("data/x.npy", X), np.save("data/labels.npy", Y), np.save("data/classes.npy", ["a", "b", "c"])],
        lambda: [
            (np.save(f"data/{at}.npy", X[at : at + 3]), np.save(f"data/{at}_labels.npy", Y[at : at + 3]))
            for at in (0, 3)
        ],
    ],
)
def test_arrays_of_labels(save):
    save()
    assert labels_in() == Y.tolist()


def test_labels_beside_an_array_for_each_input():
    for name, array in (("x1", X), ("x3", X), ("labels", Y)):
        np.save(f"data/{name}.npy", array)
    assert labels_in(shapes=[("batch", 2)] * 2) == Y.tolist()


def test_a_file_of_one_sample_may_have_any_array_as_its_label():
    np.savez("data/0.npz", x1=X[0], labels=np.ones((3, 4)))
    assert np.shape(labels_in()) == (1, 3, 4)


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (["b", "Z", "a10", "a9"], 4, {"Z": 0, "a10": 1, "a9": 2, "b": 3}),
        (["0_z", "2_b", "10_a"], 11, {"0_z": 0, "2_b": 2, "10_a": 10}),
        (["1.z", "2.b", "3.a"], 3, {"1.z": 0, "2.b": 1, "3.a": 2}),
        (["4x4", "7up", "50s"], 3, {"4x4": 0, "50s": 1, "7up": 2}),
        (["a", "empty", "z"], 3, {"a": 0, "z": 2}),
    ],
)
def test_a_folder_for_each_class(folders, classes, expected):
    for name in folders:
        Path("data", name, "images").mkdir(parents=True) if name in expected else Path("data", name).mkdir()
    for name, label in expected.items():
        Image.new("L", (2, 2), label).save(Path("data", name, "images", f"{label}.png"))
    np.save("data/classes.npy", folders)
    inputs = Inputs(Dataflow.of(load(taking((1, 1, 2, 2), dtype=np.uint8))), RunOptions(Path("data")))
    samples = list(inputs.samples({}))
    found = inputs.labels.of([sample.numbers[0] for sample in samples], classes)
    assert found == [sample.feeds["x1"].max() for sample in samples]
    assert len(found) == len(expected)
    assert any("the labels are the folders" in line for line in inputs.assumed)


def test_one_folder_or_one_array_has_no_labels():
    Path("data/only").mkdir()
    np.save("data/only/x.npy", X)
    np.savez("y.npz", y=X)
    assert labels_in() is None
    assert labels_in("y.npz") is None


def test_another_number_of_labels_is_refused():
    for at in range(2):
        np.save(f"data/{at}.npy", X)
    np.save("data/labels.npy", Y)
    with pytest.raises(bnfold.InputError, match=r"labels\.npy holds 6 labels for 12 samples"):
        labels_in()
