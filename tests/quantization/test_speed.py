"""--max-time, and the cause that is given for a slow model. The timing is replaced, so no test depends on a clock."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.graph.io.read import load
from bnfold.measuring.options import Goals
from bnfold.options import RunOptions
from bnfold.quantization import steps
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import LatencyRatio
from bnfold.quantization.speed import changes_in_words
from bnfold.targets import TARGETS
from bnfold.targets.target import Kernel
from tests.helpers.int8 import normal
from tests.helpers.nets import build
from tests.helpers.quantizing import classifier

X = normal(32, 3, 8, 8)


@pytest.fixture
def timed_at(monkeypatch, tmp_path):
    def result(latency, **options):
        monkeypatch.setattr(steps, "latency_of", lambda *_: latency)
        onnx.save(build(classifier), tmp_path / "float.onnx")
        np.save(tmp_path / "x.npy", X)
        asked = QuantizeOptions(RunOptions(tmp_path / "x.npy"), Goals(10), input_check=False, **options)
        return steps.quantize_file(lambda *_: None, tmp_path / "float.onnx", tmp_path / "int8.onnx", asked)

    return result


@pytest.mark.parametrize(
    ("ratio", "max_time", "status", "start"),
    [
        (0.5, 0.6, "ok", None),
        (0.7, 0.6, "gate-failed", "--max-time 0.6 can't be met: it takes 0.70 times the original's time (the layers"),
        (1.2, None, "ok", "it takes 1.20 times the original's time (the layers"),
        (1.2, 1.5, "ok", "it takes 1.20 times"),
    ],
)
def test_the_time_decides_the_verdict_and_comes_first(timed_at, ratio, max_time, status, start):
    result = timed_at(LatencyRatio(10, 10 * ratio, ratio), max_time=max_time)
    assert result.status == status and (result.latency_cause is None) == (start is None)
    assert result.message.startswith(start) if start else "time" not in result.message
    gates = [(gate.limit, gate.passed) for gate in result.comparison.gates if gate.flag == "--max-time"]
    assert gates == ([(max_time, status == "ok")] if max_time else [])


def test_a_goal_that_could_not_be_timed_is_not_met(timed_at):
    assert (timed_at(None, max_time=2).status, timed_at(None).status) == ("unverified", "ok")


def test_the_cause_names_a_tiny_model_and_the_layers_in_float(timed_at):
    first_conv = build(classifier).graph.node[0].name
    cause = timed_at(LatencyRatio(0.02, 0.03, 1.5), keep_float=[first_conv]).latency_cause
    assert "too small to gain" in cause and f"of the multiply-adds run in float, at `{first_conv}`" in cause


def test_the_cause_is_what_each_group_of_kernels_adds():
    original = [Kernel("", "Conv", "float layer", 8), Kernel("", "Resize", "other", 2)]
    quantized = [
        Kernel("", "QLinearConv", "integer layer", 50),
        Kernel("", "Resize", "other", 21),
        Kernel("", "Mul", "other", 9),
        Kernel("", "QLinearMul", "other", 10),
        Kernel("", "QuantizeLinear", "conversion", 10),
        Kernel("", "DequantizeLinear", "conversion", 20),
    ]
    assert changes_in_words(original, quantized, ratio=1.2) == (
        "the layers save 30% of the original's time, but converting to and from int8 adds 30%, Mul adds 19%"
    )
    assert changes_in_words(original[:1], quantized[:1], ratio=1.1) == "the layers add 10% of the original's time"


def test_a_profile_has_each_kernel_of_one_run_once(tmp_path):
    def make(n):
        x, inner = n.Sin(n.input(2, 4), name='a "name'), [n.branch(), n.branch()]
        then, otherwise = (net.graph(net.MatMul(x, net.normal(4, 4))) for net in inner)
        return n.If(n.input(dtype=bool), then_branch=then, else_branch=otherwise)

    onnx.save(model := build(make), tmp_path / "model.onnx")
    feeds = dict(zip((value.name for value in model.graph.input), (normal(2, 4), np.array(True)), strict=True))
    kernels = TARGETS["onnxruntime"].kernels(load(tmp_path / "model.onnx"), (), feeds, runs=3)
    assert [(kernel.op, kernel.kind) for kernel in kernels] == [("Sin", "other"), ("MatMul", "float layer")]


def test_a_missed_time_writes_nothing_and_the_goal_does_not_change_the_file(command, save):
    np.save("x.npy", X)
    words = "quantize", save(model := build(classifier)), "--inputs", "x.npy", "--no-input-check"
    ran = command(*words, "--max-time", 1e-6, "--json")
    assert ran.code == 1 and not Path("model.int8.onnx").exists()
    assert [gate["flag"] for gate in ran.json["comparison"]["gates"]] == ["--min-snr", "--max-time"]
    assert command(*words).code == 0
    assert onnx.load("model.int8.onnx") == bnfold.quantize(model, inputs=X, input_check=False, max_time=1e6).model


@pytest.mark.parametrize("flags", [["0"], ["nan"], ["0.8", "--target", "tensorrt"]])
def test_a_time_that_cannot_be_judged_is_refused(command, save, flags):
    np.save("x.npy", X)
    ran = command("quantize", save(build(classifier)), "--inputs", "x.npy", "--max-time", *flags)
    assert (ran.code, ran.err.count("\n"), "--max-time" in ran.err) == (2, 1, True)
