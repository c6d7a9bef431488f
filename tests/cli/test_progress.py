"""Where stderr is no terminal, a long run prints its steps, and an interrupted run says which one it was in."""

import re
import threading

import numpy as np
import pytest

from bnfold.cli import progress, terminal
from bnfold.fusion import steps
from tests.helpers.int8 import features, normal
from tests.helpers.nets import build


@pytest.fixture
def files(save):
    np.save("x.npy", normal(64, 3, 8, 8))
    return save(build(features)), "--inputs=x.npy"


def test_a_long_run_prints_each_step_once_and_leaves_stdout_alone(command, files, monkeypatch):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 3600)
    short = command("quantize", *files, "--json")
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0)
    long = command("quantize", *files, "--json")
    names = re.findall(r"(?m)^progress: \[\d+ s\] ([^:\n]+)", long.err)
    assert "progress" not in short.err and long.json["comparison"] == short.json["comparison"]
    assert names[-1] == "testing" and {"measuring ranges", "checking the goals"} < set(names)
    assert len(names) == len(set(names))


def test_a_step_that_reports_nothing_more_is_printed_again(monkeypatch):
    lines, has_three = [], threading.Event()
    monkeypatch.setattr(terminal, "tell", lambda _, line: lines.append(line) or (lines[2:] and has_three.set()))
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0), monkeypatch.setattr(progress, "_REPEAT_SECONDS", 0.01)
    with progress.shown((1, 3)) as report:
        report("comparing: file 2 of 9")
        assert has_three.wait(60)
    assert lines[-1].endswith(" s] model 2 of 3, comparing: file 2 of 9")


@pytest.mark.parametrize(
    ("named", "said"), [("model.onnx", "interrupted while folding\n"), (".", "interrupted while folding, with 0 of")]
)
def test_an_interrupted_run_names_its_step(command, files, monkeypatch, named, said):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "fold_model", interrupt)
    ran = command("fuse", named)
    assert ran.code == 130 and said in ran.err
