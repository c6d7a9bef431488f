"""Each sample gets its own label, however the user keeps them."""

import re
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

import bnfold
from bnfold.data.inputs import Inputs
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.io.read import load
from bnfold.options import RunOptions
from tests.helpers.inputs import read, taking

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
        lambda: [np.save("data/x.npy", X), np.save("data/y.npy", Y)],
        lambda: [np.save("data/X_test.npy", X), np.save("data/y_test.npy", Y), np.save("data/y_train.npy", Y[::-1])],
        lambda: [
            (np.save(f"data/x_{split}.npy", X[at : at + 3]), np.save(f"data/{letter}_{split}.npy", Y[at : at + 3]))
            for letter, split, at in (("y", "test", 0), ("Y", "train", 3))
        ],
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
        (["0", "1", "2"], 10, {"0": 0, "1": 1, "2": 2}),
        (["00", "02", "10"], 12, {"00": 0, "02": 2, "10": 10}),
        (["bus", "train"], 2, {"bus": 0, "train": 1}),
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


def test_a_named_x_file_takes_its_own_y_file():
    for split, labels in (("test", Y), ("train", Y[::-1])):
        np.save(f"data/X_{split}.npy", X), np.save(f"data/y_{split}.npy", labels)
    assert labels_in("data/X_test.npy") == Y.tolist()
    assert labels_in("data/X_train.npy") == Y[::-1].tolist()
    Path("data/y_test.npy").unlink()
    assert labels_in("data/X_test.npy") is None
    with pytest.raises(bnfold.InputError, match=r"X_test\.npy has no file of labels"):
        labels_in()


def test_a_y_file_with_no_x_file_is_data():
    np.save("data/a.npy", X), np.save("data/y.npy", X)
    assert len(read(taking(("batch", 2)), Path("data"))[0]) == 2


def samples(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path("data", name), X[:1])


def write(name, text):
    Path("data", name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\nc\u00e9.npy,1\nb b.npy,0\na.npy,2\n",
        "c\u00e9.npy,1\nb b.npy,0\na.npy,2",
        "\ufeffa.npy;2.0\r\nb b.npy;0\r\n\r\nce\u0301.npy;1\r\n;\r\n",
        "file;label;score\na.npy;2;0,5\nb b.npy;0;0,7\nc\u00e9.npy;1;0,1\n",
        "Set: test\nDate: May\nBy: us\na.npy,2\nb b.npy,0\nc\u00e9.npy,1\n",
        "2\ta\n0\tb b\n1\tc\u00e9\n",
        "a.npy 2\nb b.npy   0 \nc\u00e9.npy 1\n",
        "2 a.npy\n0 b b.npy\n1 c\u00e9.npy\n",
        'Test set\nfile, kind\n"a.npy", "dog, big"\n"b b.npy", "ant"\n"c\u00e9.npy", "cat"\n',
        ",width,Class,path\n0,7,2,./a.npy\n1,8,0,data/b b.npy\n2,9,1,c\u00e9.npy\n",
        "file,class_name,class_id\na.npy,ant,2\nb b.npy,bee,0\nc\u00e9.npy,cow,1\n",
        "C:\\old\\a.npy,2\nC:\\old\\b b.npy,0\nC:\\old\\c\u00e9.npy,1\n",
        "a.npy,2\nabsent.npy,zebra\na.npy,2\nb b.npy,0\nc\u00e9.npy,1\n",
        "other/a.npy,1\ndata/a.npy,2\ndata/b b.npy,0\ndata/c\u00e9.npy,1\n",
    ],
)
@pytest.mark.parametrize("name", ["labels.csv", "labels.txt"])
def test_a_table_in_any_ordinary_form(name, text):
    samples("a.npy", "b b.npy", "c\u00e9.npy"), write(name, text)
    assert labels_in(classes=3) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a.npy,0\nb.npy,1\n", "labels.csv has no row for 1 file in --inputs: .*c.npy; add a row"),
        ("a.npy,0\nb.npy,1\nc.npy,1\na.npy,1\n", "line 4 of .* gives a.npy the class `1`, and line 1 of .* `0`"),
        ("a.npy,0\nb.npy,\nc.npy,1\n", "line 2 of .* has no class for `b.npy`"),
        ("file,x\na.npy,\nb.npy,\nc.npy,\n", "line 2 of .* has a file name and no class"),
        ("a.npy,0\nb.npy,N/A\nc.npy,1\n", "line 2 of .* has the class `N/A`, so the table mixes"),
        ("a.npy,0,5\nb.npy,1,6\nc.npy,1,7\n", "on line 1 of .*, the class may be `0` or `5`; .* `label`"),
        ("file,label,target\na.npy,0,1\nb.npy,1,1\nc.npy,1,0\n", "on line 2 of .*, the class may be `0` or `1`"),
        ("file,label\na.npy,dog, big\nb.npy,cat\nc.npy,cat\n", "line 2 of .* has more cells than the header"),
        ("a.npy,b.npy,0\nb.npy,c.npy,1\nc.npy,a.npy,1\n", "both column 1 and column 2 of .* may hold the file names"),
        ("a.npy,cat\nb.npy,cat\nc.npy,cat\n", "1 class name, and the model has 2 classes; list .*classes.txt"),
        ("a.npy,Cat\nb.npy,cat\nc.npy,dog\n", "3 class names, .* spelling, first that of `Cat` on line 1"),
        ("a.npy,0\nb.npy,1\nc.npy,1\n".encode("utf-16"), "is not UTF-8 text; save it as UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused(text, said):
    samples("a.npy", "b.npy", "c.npy"), write("labels.csv", text)
    with pytest.raises(bnfold.InputError, match=said):
        labels_in(classes=2)


def test_a_table_goes_before_folders_and_tells_files_apart_by_their_paths():
    samples("day/1.npy", "night/1.npy"), write("labels.csv", "night/1.npy,0\nday/1,1\n")
    assert labels_in() == [1, 0]
    write("labels.csv", "1.npy,0\n")
    with pytest.raises(bnfold.InputError, match=r"`1.npy`, on line 1 of .*, may be .*day.* or .*night"):
        labels_in()


def test_a_path_from_the_tables_folder_goes_before_the_end_of_a_longer_one():
    samples("day/1.npy", "old/day/1.npy"), write("labels.csv", "old/day/1.npy,0\nday/1.npy,1\n")
    assert labels_in() == [1, 0]


def test_a_table_in_each_split_labels_only_its_own_files():
    samples("train/1.npy", "val/1.npy"), write("train/labels.csv", "1.npy,1"), write("val/labels.csv", "1.npy,0")
    assert labels_in() == [1, 0]


def test_a_table_of_numbered_names_needs_only_some_of_the_classes():
    samples("a.npy", "b.npy"), write("labels.csv", "a.npy,3_dress\nb.npy,1_trouser\n")
    assert labels_in(classes=10) == [3, 1]


def test_row_numbers_are_not_taken_for_file_names():
    samples("0.npy", "1.npy", "2.npy"), write("labels.csv", ",file,label\n0,2.npy,1\n1,0.npy,2\n2,1.npy,0\n")
    assert labels_in() == [2, 0, 1]


@pytest.mark.parametrize("text", ["dog\nbee\ncat\n", "class\ndog\nbee\ncat", "2 cat\n0 dog\n1 bee\n"])
@pytest.mark.parametrize("has_table", [False, True])
def test_a_list_of_the_classes_gives_their_order(text, has_table):
    if has_table:
        samples("a.npy", "b.npy"), write("labels.csv", "a.npy,cat\nb.npy,dog\n")
    else:
        samples("cat/0.npy", "dog/0.npy")
    write("labels.txt", text)
    assert labels_in(classes=3) == [2, 0]


@pytest.mark.parametrize(
    ("text", "said"),
    [("dog\ncats\n", "lists classes, but not `cat`"), ("dog\ncat\ndog", "line 3 of"), ("cat\ndog", "different orders")],
)
def test_a_list_that_does_not_fit_the_folders_is_refused(text, said):
    samples("cat/a.npy", "dog/a.npy"), write("classes.txt", text), write("labels.txt", "dog\ncat")
    with pytest.raises(bnfold.InputError, match=said):
        labels_in()


def test_a_list_of_other_names_is_ignored():
    samples("n02/a.npy", "n01/a.npy"), write("labels.txt", "tench\ngoldfish\n")
    assert labels_in() == [0, 1]


@pytest.mark.parametrize(
    ("folders", "classes"), [(["1", "2", "10"], 3), (["1", "2", "10"], None), (["0", "2"], 11), (["2_b", "10_a"], 2)]
)
def test_numbered_folders_that_torchvision_sorts_otherwise_need_a_list(folders, classes):
    samples(*(f"{folder}/a.npy" for folder in folders))
    with pytest.raises(bnfold.InputError, match=r"10 before 2; list .*classes.txt"):
        labels_in(classes=classes)
    write("classes.txt", "\n".join(order := sorted({"0", "1", "10", *folders})))
    assert labels_in(classes=classes) == [order.index(folder) for folder in folders]


@pytest.mark.parametrize(
    ("files", "other", "path", "said"),
    [
        (["a.npy"], "labels.json", "data", "bnfold reads none from data/labels.json; put"),
        (["a.npy", "b.npy"], "answers.pt", "data", "bnfold reads none from data/answers.pt; put"),
        (
            ["a.npy"],
            "labels.txt",
            "data",
            "no row of data/labels.txt has a class and the name of a file such as `a.npy`",
        ),
        (["a.npy"], "labels.csv", "data/a.npy", "data/labels.csv is not part of it"),
        (
            ["train/cat/a.npy", "val/cat/a.npy"],
            "notes.md",
            "data",
            "are splits and not classes; name one, such as .*val",
        ),
    ],
)
def test_the_message_of_no_labels_names_what_was_not_read(files, other, path, said):
    samples(*files), write(other, "cat\ndog\n")
    with pytest.raises(bnfold.InputError) as refused:
        bnfold.compare(model := taking(("batch", 2)), model, inputs=path, max_drop=1)
    assert re.search(said, str(refused.value).replace("\\", "/"))


@pytest.mark.parametrize("path", ["data", "data/x.pt"])
def test_a_pytorch_file_is_named_as_one_that_is_not_read(path):
    with ZipFile("data/x.pt", "w") as archive:
        archive.writestr("x/data.pkl", b"")
    with pytest.raises(bnfold.InputError, match=r"reads, only `x.pt`|x.pt is of a kind that bnfold doesn't read"):
        labels_in(path)
