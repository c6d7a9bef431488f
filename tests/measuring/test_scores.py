"""--max-drop and --metric."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import bnfold
from bnfold.comparison import steps
from bnfold.comparison.options import CompareOptions
from bnfold.graph.io.read import load
from bnfold.measuring.options import Goals
from bnfold.options import RunOptions
from bnfold.runtime.runners import FileRunner
from tests.helpers.classifiers import answering, labelled, passing_on
from tests.helpers.int8 import normal
from tests.helpers.manual import blocks
from tests.helpers.nets import build


def compared(data, **options):
    return bnfold.compare(passing_on(), answering(), inputs=data, **options)


def accuracy(outputs, reference, labels):
    return np.mean(
        [values.argmax() == label for entry, label in zip(outputs, labels, strict=True) for values in entry.values()]
    )


def test_the_drop_has_agresti_and_mins_interval():
    """(64 -+ 1.96 * sqrt(150 + 86 + 1 - 64^2 / 1602)) / 1602"""
    result = compared(labelled(1600, lost=150, gained=86), max_drop=4)
    metric = result.metric
    assert (metric.original, metric.other, metric.samples) == (1514 / 1600, 1450 / 1600, 1600)
    assert (metric.drop, *metric.drop_interval) == pytest.approx((4, 2.12, 5.87), abs=0.01)
    assert result.ok
    assert "may reach 5.87 points" in result.warnings[0]


@pytest.mark.parametrize(("lost", "code"), [(2, 0), (30, 1)])
def test_the_gate_and_the_json(command, save, lost, code):
    np.savez("data.npz", **labelled(1000, lost))
    ran = command(
        "compare", save(passing_on()), save(answering(), "b.onnx"), "--inputs=data.npz", "--max-drop=1", "--json"
    )
    assert (ran.code, ran.json["gates"]) == (code, [{"flag": "--max-drop", "limit": 1, "passed": not code}])
    assert (ran.json["metric"]["drop"], ran.json["warnings"]) == (lost / 10, [])
    assert ("falls by 3.00 points, over --max-drop 1" in ran.err) == bool(code)


@pytest.mark.parametrize(("count", "changed"), [(100, 0), (200, 6)])
def test_too_few_samples_say_how_many_are_enough(count, changed):
    with pytest.raises(bnfold.InputError, match="can't tell whether --max-drop 1 holds") as raised:
        compared(labelled(count, changed, changed), max_drop=1)
    needed = int(re.search(r"at least (\d+) samples", str(raised.value))[1])
    changed = changed * needed // count
    result = compared(labelled(needed, changed, changed), max_drop=1)
    assert result.ok
    assert 0.9 < result.metric.drop_interval[1] < 1.05


def test_few_samples_can_show_a_large_drop():
    assert compared(labelled(40, lost=20), max_drop=1).status == "gate-failed"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda labels: np.random.default_rng(0).permutation(labels), "near chance"),
        (lambda labels: np.array([1, 0, 2, 3])[labels], "mistakes class 0 for 1, 1 for 0"),
        (lambda labels: labels + 1, "run from 1 to 4, but .* has 4 classes"),
        (lambda labels: labels / 3, "not class numbers"),
        (lambda labels: labels[1:], "399 labels for 400 samples"),
    ],
)
def test_labels_that_dont_fit_are_refused(change, said):
    data = labelled(400)
    with pytest.raises(bnfold.InputError, match=said):
        compared(data | {"labels": change(data["labels"])}, max_drop=5)


def test_a_class_that_is_always_taken_for_another_is_no_wrong_order():
    data = labelled(400)
    data["x1"][data["labels"] == 0] += [0, 2, 0, 0]
    assert compared(data, max_drop=5).metric.original == 0.75


def test_data_on_which_half_of_the_classes_are_never_found_is_refused():
    data = labelled(400)
    data["x1"][data["labels"] < 2] += [0, 0, 2, 0]
    with pytest.raises(bnfold.InputError, match="hardly ever on the classes 0, 1"):
        compared(data, max_drop=5)


def test_the_gate_judges_the_larger_drop_of_the_file_and_the_target(save, tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", **labelled(400, lost=40))
    target = FileRunner(load(save(answering(), "as the target runs it.onnx")), (), optimize=True)
    monkeypatch.setattr(steps, "loaded_in_target", lambda *_: target)
    options = CompareOptions(RunOptions(tmp_path / "data.npz"), Goals(max_drop=5))
    result = steps.compare_files(lambda *_: None, [save(passing_on())] * 2, tmp_path, options)
    assert (result.status, result.metric.drop) == ("gate-failed", 10)


def test_top_1_needs_labels_and_classes():
    with pytest.raises(bnfold.InputError, match="has no labels"):
        compared(labelled(400)["x1"], max_drop=5)
    model = build(lambda n: n.ReduceSum(n.input("batch", 4), [1]))
    with pytest.raises(bnfold.InputError, match="needs --metric"):
        bnfold.compare(model, model, inputs=labelled(400), max_drop=5)


def test_of_several_outputs_the_one_with_the_classes_is_scored():
    model = build(lambda n: [n.MatMul(x := n.input("batch", 4), n.normal(4, 16)), n.Identity(x)])
    assert bnfold.compare(model, model, inputs=labelled(400), max_drop=5).metric.original == 1


def test_saved_outputs_and_a_fixed_batch_are_scored():
    data = labelled(402, lost=4)
    saved = data["x1"].copy()
    saved[-4:] *= -1
    assert bnfold.compare(passing_on(), inputs=data, outputs=saved, max_drop=5).metric.other == 398 / 402
    metric = bnfold.compare(passing_on(batch=8), answering(batch=8), inputs=data, max_drop=5).metric
    assert (metric.samples, metric.other) == (402, 398 / 402)


def test_a_metric_runs_in_this_process_on_copies_of_each_samples_outputs():
    calls, data = [], labelled(400, lost=20, gained=8)

    def recorded(outputs, reference, labels):
        calls.append(([dict(entry) for entry in reference], labels))
        assert all(values.max() > 0.5 for entry in outputs for values in entry.values())
        score = accuracy(outputs, reference, labels)
        for entry in outputs:
            for values in entry.values():
                values *= -1
        return score

    metric, top_1 = compared(data, metric=recorded).metric, compared(data, max_drop=5).metric
    reference, labels = calls[0]
    assert np.array_equal([values for entry in reference for values in entry.values()], data["x1"])
    assert labels == data["labels"].tolist()
    assert (metric.name, metric.original, metric.drop) == ("recorded", top_1.original, pytest.approx(3))


def test_the_jackknife_of_a_mean_is_students_interval():
    x = np.random.default_rng(0).uniform(0.5, 1, (10, 1)).astype(np.float32)
    first, second = (build(lambda n, factor=factor: n.Mul(n.input("batch", 1), factor)) for factor in (1.0, 0.9))

    def mean(outputs, reference, labels):
        assert labels is None
        return np.mean([[*entry.values()] for entry in outputs])

    metric, drops = bnfold.compare(first, second, inputs=x, metric=mean).metric, 10 * np.float64(x)
    reach = 2.262 * drops.std(ddof=1) / 10**0.5
    assert metric.drop_interval == pytest.approx((drops.mean() - reach, drops.mean() + reach), abs=2e-3)


def test_a_score_that_never_moves_on_few_samples_gets_a_warning():
    assert "may reach 15.00 points" in compared(labelled(20), metric=accuracy, max_drop=1).warnings[0]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def score(outputs, reference, labels):\n    return 85", "returned 85; return a score from 0 to 1"),
        ("def score(outputs, reference, labels):\n    return 0", "gives the original a score of 0"),
        ("def score(outputs, reference, labels):\n    return outputs[0]['no']", "at line 2 of m.py (KeyError"),
        ("def score(outputs):\n    return 1", "TypeError"),
        ("def score(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("score = 1", "has no function score"),
        (None, "does not exist"),
    ],
)
def test_a_bad_metric_gets_one_line(command, save, tmp_path, source, said):
    if source:
        (tmp_path / "m.py").write_text(source)
    ran = command("compare", save(passing_on()), "model.onnx", "--metric", "m.py:score")
    assert (ran.code, ran.err.count("\n")) == (2, 1)
    assert said in ran.err


def test_a_metrics_file_may_print_and_import_its_neighbours(command, save, tmp_path):
    (tmp_path / "metrics").mkdir()
    (tmp_path / "metrics/neighbour_of_m.py").write_text("HALF = 0.5")
    (tmp_path / "metrics/m.py").write_text(
        "from neighbour_of_m import HALF\ndef f(*_):\n    print('hi')\n    return HALF"
    )
    ran = command("compare", save(passing_on()), "model.onnx", "--metric", "metrics/m.py:f", "--json")
    assert (ran.code, ran.json["metric"]["other"]) == (0, 0.5)


@pytest.mark.parametrize(
    "printing",
    [
        "subprocess.run([sys.executable, '-c', 'print(\"noise\")'])",
        "sys.__stdout__.write('noise')",
        "ctypes.CDLL('ucrtbase' if os.name == 'nt' else None).puts(b'noise')",
    ],
)
def test_what_a_metric_prints_in_any_way_goes_to_stderr(printing, save, tmp_path):
    """It prints once as it is loaded, and once for each model."""
    metric, model = tmp_path / "m.py", save(passing_on(batch=1))
    metric.write_text(f"import ctypes, os, subprocess, sys\n{printing}\ndef f(*_):\n    {printing}\n    return 0.5")
    line = [sys.executable, "-m", "bnfold", "compare", model, model, "--metric", f"{metric}:f", "--json"]
    ran = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (json.loads(ran.stdout)["metric"]["other"], ran.stderr.count("noise")) == (0.5, 3)


@pytest.fixture
def by_the_manual(command, save, tmp_path):
    (tmp_path / "score.py").write_text("\n".join(blocks("docs/comparing.md", "python")))

    def scored(name, make, output, changes, **data):
        for file, change in zip("ab", changes, strict=True):
            model = build(lambda n, change=change: make(n, change))
            model.graph.node[-1].output[0] = model.graph.output[0].name = output
            save(model, f"{file}.onnx")
        np.savez("data.npz", **data)
        return command("compare", "a.onnx", "b.onnx", "--inputs=data.npz", f"--metric=score.py:{name}", "--json").json

    return lambda *arguments, **data: scored(*arguments, **data)["metric"]


def test_the_manuals_metric_for_detections(by_the_manual):
    """Of three boxes, suppression leaves two. The second model loses the one that is barely over the threshold."""
    boxes = np.float32([[20, 20, 10, 10, 0.9, 0], [21, 20, 10, 10, 0.8, 0], [60, 60, 10, 10, 0, 0.26]]).T
    metric = by_the_manual(
        "matched_detections",
        lambda n, factor: n.Mul(n.input("batch", 6, 3), factor),
        "output0",
        (1.0, 0.95),
        x1=np.stack([boxes] * 4),
    )
    assert (metric["original"], metric["other"]) == (1, pytest.approx(2 / 3))


def test_the_manuals_metric_for_embeddings_leaves_padding_out(by_the_manual):
    def encoder(n, shift):
        n.input("batch", 5, dtype=np.int64)
        n.inputs[0].name = "attention_mask"
        return n.Add(n.input("batch", 5, 8), shift)

    x, mask = normal(6, 5, 8), np.tile(np.int64([1, 1, 1, 0, 0]), (6, 1))
    metric = by_the_manual("embedding_cosine", encoder, "last_hidden_state", (0.0, 0.2), x2=x, attention_mask=mask)
    old = np.float64(x[:, :3]).mean(1)
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(old, old + 0.2, strict=True)]
    assert metric["other"] == pytest.approx(np.mean(cosines), abs=1e-5)
