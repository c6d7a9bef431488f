"""Models that crash, never end or never stop growing, and streams that can't be written."""

import os
import signal
import subprocess
import sys
import traceback

import numpy as np
import pytest

import bnfold
from bnfold.options import RunOptions
from bnfold.runtime import limits, process
from tests.helpers.nets import ROOT, build
from tests.helpers.pairs import fused, input_of, scaled, verified

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and devices")


def endless(n, x, step=1.0):
    body = n.branch()
    _, going, state = body.input(dtype=np.int64), body.input(dtype=bool), body.input(2, 4, 4, 4)
    return n.Loop("", np.array(True), x, body=body.graph(body.Identity(going), body.Mul(state, step)))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "LOOP_SECONDS", 0.05)
    monkeypatch.setattr("bnfold.runtime.engine.BRIEF_LOOP_SECONDS", 0.05)


def test_the_changes_around_an_endless_loop_are_checked(impatient):
    model = build(lambda n: n.Tanh(n.bn(n.conv(endless(n, n.bn(n.conv()))))))
    result = verified(model, right := fused(model))
    assert (result.ok, len(result.changes), "does not end" in result.warnings[0]) == (True, 2, True)
    assert verified(model, scaled(right, input_of(right, "Conv", nth=1), 1, 1.001)).status == "mismatch"


def test_a_loop_that_only_one_model_ends_is_no_pass(impatient):
    def make(n, stop):
        body = n.branch()
        _, going, state = body.input(dtype=np.int64), body.input(dtype=bool), body.input(4)
        return n.Loop(stop, np.array(True), n.input(4), body=body.graph(body.Identity(going), body.Neg(state)))

    result = verified(*(build(lambda n, stop=stop: make(n, stop)) for stop in (3, 2**62)))
    assert (result.status, "does not end" in result.message) == ("unverified", True)


@linux_only
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_constant_that_doubles_forty_times(save, dtype):
    def make(n):
        constant = n.const(np.ones(4, dtype))
        for _ in range(40):
            constant = n.Concat(constant, constant, axis=0)
        y = n.bn(n.Flatten(n.bn(n.conv())), 64)  # which needs shape inference
        return n.Add(y, n.Cast(n.ReduceMax(constant), to=1))

    child = subprocess.Popen([sys.executable, "-m", "bnfold", "fuse", save(build(make))])
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert (child.returncode, usage.ru_maxrss < 2 * 2**20) == (0, True)


def crash_when(monkeypatch, should_crash):
    """Makes the child die, as onnxruntime would, in the calls that `should_crash(function, *arguments)` picks."""
    call = process.Child.call

    def crashing(child, function, *arguments):
        if should_crash(function, *arguments):
            child.start().send_signal(signal.SIGSEGV)
        return call(child, function, *arguments)

    monkeypatch.setattr(process.Child, "call", crashing)


@linux_only
def test_after_a_crash_the_reference_evaluator_decides(monkeypatch):
    crash_when(monkeypatch, lambda function, *arguments: arguments[-1] is not False)
    model = build(lambda n: n.bn(n.conv()), opset=13)
    result = bnfold.verify(model, right := fused(model))
    assert (result.ok, result.warnings[0], len(result.changes)) == (True, "onnxruntime crashed (SIGSEGV)", 1)
    assert bnfold.verify(model, scaled(right, input_of(right, "Conv"), 1, 1.001)).status == "mismatch"


@linux_only
def test_a_crash_on_the_second_model_alone_is_a_mismatch(monkeypatch, save):
    model = build(lambda n: n.bn(n.conv()))
    paths = save(model), save(fused(model), "other.onnx")
    crash_when(monkeypatch, lambda function, path, *_: path != paths[0])
    result = bnfold.verify(*paths)
    assert (result.status, "SIGSEGV" in result.message) == ("mismatch", True)


def test_a_model_on_which_onnxruntime_really_crashes(save):
    model = build(lambda n: n.bn(n.conv()), opset=13)
    model.graph.node[-1].output.extend([""] * 4)
    code = "from tests.helpers.nets import *; import sys; model = onnx.load(sys.argv[1]); run(model, feeds(model))"
    plain = subprocess.run([sys.executable, "-c", code, save(model)], cwd=ROOT, capture_output=True)
    if plain.returncode in (0, 1):
        pytest.skip("this onnxruntime doesn't crash on it")
    result = bnfold.fuse(model).verification
    assert (result.ok, "onnxruntime crashed" in result.warnings[0]) == (True, True)
    assert [change.error < 1e-6 for change in result.changes] == [True]


@linux_only
@pytest.mark.parametrize(
    ("words", "redirection", "code"),
    [
        ("verify model.onnx right.onnx", ">/dev/full", 2),
        ("verify model.onnx wrong.onnx --json", ">/dev/full", 2),
        ("verify model.onnx wrong.onnx", ">&-", 2),
        ("--help", ">/dev/full", 2),
        ("verify model.onnx wrong.onnx", "2>&-", 1),
        ("fuse model.onnx --equalize", "2>&- <&-", 0),
        ("fuse model.onnx --equalize", "2>/dev/full", 0),
    ],
)
def test_streams_that_cannot_be_written(save, tmp_path, words, redirection, code):
    save(model := build(lambda n: n.bn(n.conv())))
    save(right := fused(model), "right.onnx")
    save(scaled(right, input_of(right, "Conv"), 1, 2), "wrong.onnx")
    line = f'"$0" -m bnfold {words} {redirection}'
    ran = subprocess.run(["sh", "-c", line, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, len(ran.stderr.splitlines())) == (code, code == 2)
    assert ("stdout" in ran.stderr) if code == 2 else ("changed tensor" in ran.stdout)


def test_a_bug_in_the_child_process_is_called_one(command, sample, monkeypatch):
    path, pickled = sample(), RunOptions.__getstate__
    # The child gets a seed that passes for a number until NumPy reads it.
    monkeypatch.setattr(RunOptions, "__getstate__", lambda self: pickled(self) | {"seed": 0.5}, raising=False)
    with pytest.raises(bnfold.BnfoldError) as raised:
        command("verify", path, path)
    assert "in verify_files" in "".join(traceback.format_exception(raised.value))
    monkeypatch.delenv("BNFOLD_TRACEBACK")
    for words in (["fuse", path], ["verify", path, path], ["compare", path, path], ["bench", path, path]):
        ran = command(*words, "--json")
        assert (ran.code, ran.json["status"], len(ran.err.splitlines())) == (2, "error", 1)
        assert "a bug in bnfold (TypeError" in ran.err and "--inputs" not in ran.err
