"""The goals of `quantize`: which samples decide, where the search stops, and what happens when a goal is missed."""

import re
import shlex
import subprocess
import sys
from functools import partial
from itertools import product
from math import floor
from operator import le
from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.data.batching import BatchSizer
from bnfold.data.dataset import Dataset
from bnfold.data.inputs import Inputs
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.io.read import load
from bnfold.measuring.goals import Figures, budget_used
from bnfold.measuring.options import Goals
from bnfold.measuring.result import MetricDrop, OutputCloseness
from bnfold.options import RunOptions
from bnfold.quantization import samples, search, steps
from bnfold.quantization.method.factors import places_for_factors
from bnfold.quantization.method.range_search import narrow_ranges
from bnfold.quantization.options import QuantizeOptions
from bnfold.runtime.runners import runner_for
from tests.helpers.classifiers import pictures
from tests.helpers.int8 import normal, output_of, snr
from tests.helpers.nets import build
from tests.helpers.quantizing import without_steps


def with_one_bad_tensor(n, batch="batch"):
    """The last layer, which does 3% of the work, reads a large term that its weights cancel. No scale helps there."""
    x = source = n.input(batch, 32)
    for _ in range(4):
        x = n.Tanh(n.MatMul(x, n.normal(32, 32, scale=32**-0.5)))
    weights = n.normal(32, 4)
    loud = n.Add(x, n.Mul(n.ReduceMean(source, axes=[1]), 30.0), name="loud")
    return n.MatMul(loud, weights - weights.mean(0))


MODEL = build(with_one_bad_tensor)
X = normal(256, 32)


def labelled(count):
    return {"x1": (x := normal(count, 32)), "labels": output_of(MODEL, x).argmax(1)}


def roles_of(x, tmp_path, model=MODEL, needs_validation=True):
    np.save(tmp_path / "roles.npy", x)
    run = RunOptions(tmp_path / "roles.npy")
    runner = runner_for([Dataflow.of(load(model))], run)
    inputs = Inputs(runner.flow, run, BatchSizer(runner))
    split = samples.Split(
        inputs, Dataset(inputs.reader, runner, keeps_near_copies=False), runner.flow, needs_validation
    )
    roles = "calibration", "validation", "test"
    return [[number for piece in split.batches(role) for number in piece.numbers] for role in roles]


def in_this_process(tmp_path, model, goals, **arrays):
    onnx.save(model, tmp_path / "float.onnx")
    np.savez(tmp_path / "data.npz", **arrays)
    options = QuantizeOptions(RunOptions(tmp_path / "data.npz"), goals)
    return steps.quantize_file(lambda *_: None, tmp_path / "float.onnx", tmp_path / "int8.onnx", options)


@pytest.mark.parametrize(
    ("count", "batch", "needs_validation", "expected"),
    [
        (2, "batch", True, [1, 0, 1]),
        (64, "batch", True, [32, 16, 16]),
        (64, "batch", False, [48, 0, 16]),
        (1000, "batch", True, [256, 372, 372]),
        (6000, "batch", True, [256, 2048, 3696]),
        (64, 8, True, [32, 16, 16]),
        (16, 8, True, [8, 4, 4]),
    ],
)
def test_each_sample_has_one_role(tmp_path, count, batch, needs_validation, expected):
    model = build(lambda n: with_one_bad_tensor(n, batch))
    roles = roles_of(normal(count, 32), tmp_path, model, needs_validation)
    assert [len(numbers) for numbers in roles] == expected
    assert sorted(number for numbers in roles for number in numbers) == list(range(count))


def test_each_role_gets_every_kind_of_sorted_or_alternating_data(tmp_path):
    for numbers in roles_of(X[:64], tmp_path):
        assert {number % 4 for number in numbers} == {number // 16 for number in numbers} == {0, 1, 2, 3}


@pytest.mark.parametrize(("x", "said"), [(X[:1], "only one sample"), (X[[0] * 9], "all alike")])
def test_data_that_shows_no_ranges_is_refused(x, said):
    with pytest.raises(bnfold.InputError, match=said):
        bnfold.quantize(MODEL, inputs=x, min_snr="none")


def test_the_search_keeps_no_more_in_float_than_the_goal_needs():
    result, fresh = bnfold.quantize(MODEL, inputs=X), normal(1000, 32, seed=1)
    assert [tensor.node for tensor in result.high_precision] == ["loud"]
    (layer,), (*_, loud, last) = result.high_precision_layers, MODEL.graph.node
    assert (layer.node, layer.tensor) == (last.name, loud.output[0])
    assert result.int8_share > 0.96
    assert snr(output_of(MODEL, fresh), output_of(result.model, fresh)) > 20
    assert bnfold.quantize(MODEL, inputs=X, min_snr=-5).int8_share == 1


def test_the_test_samples_do_not_steer_the_search(tmp_path):
    """Samples far outside the calibrated ranges fail any int8 model. Only as validation samples do they steer."""
    _, validation, test = roles_of(X, tmp_path)
    plain, results = bnfold.quantize(MODEL, inputs=X), []
    for numbers in (validation, test):
        x = X.copy()
        x[numbers] *= 30
        results.append(in_this_process(tmp_path, MODEL, Goals(20), x1=x))
    assert results[0].trade_offs != plain.trade_offs == results[1].trade_offs
    assert results[1].status == "gate-failed"
    assert "held on the validation samples but not on the test samples" in results[1].message


@pytest.mark.parametrize(
    ("goals", "measured", "holds"),
    [
        (Goals(min_snr=20), {"noise": 0.008, "error": 0.05}, True),
        (Goals(min_snr=20), {"noise": 0.008, "error": 0.1}, False),
        (Goals(min_snr=20), {"noise": 0.0049, "error": 1}, True),
        (Goals(min_agreement=0.9), {"agreement": 0.96}, True),
        (Goals(min_agreement=0.9), {"agreement": 0.92}, False),
        (Goals(min_agreement=1), {"agreement": 1}, True),
        (Goals(max_drop=1), {"drop": 0.8, "reach": 0.1}, True),
        (Goals(max_drop=1), {"drop": 0.8, "reach": 0.2}, False),
        (Goals(min_snr=20, max_drop=1), {"noise": 0.02}, False),
    ],
)
def test_the_margin_follows_the_spread_up_to_half_of_what_is_allowed(goals, measured, holds):
    def used(noise=0, error=0, agreement=1, drop=0, reach=0):
        metric = MetricDrop("", 1, 1, drop, (drop - reach, drop + reach), 100)
        output = OutputCloseness("y", -10 * np.log10(noise) if noise else np.inf, 1, agreement)
        return budget_used(Figures([output], metric, 100), goals, 100, {"`y`": 10 * error})

    assert (used(**measured) <= 1) == holds


@pytest.mark.parametrize(("goal", "loose", "strict"), [("max_drop", 60, 12), ("min_agreement", 0.4, 0.88)])
def test_the_users_measure_decides_where_the_search_stops(goal, loose, strict):
    data, fresh = labelled(600), normal(2000, 32, seed=1)
    results = [bnfold.quantize(MODEL, inputs=data, **{goal: limit}) for limit in (loose, strict)]
    assert [[tensor.node for tensor in result.high_precision] for result in results] == [[], ["loud"]]
    assert [gate.flag for gate in results[1].comparison.gates] == [f"--{goal.replace('_', '-')}"]
    assert np.mean(output_of(MODEL, fresh).argmax(1) == output_of(results[1].model, fresh).argmax(1)) > 0.95


def test_a_metric_steers_the_search():
    def closeness(outputs, reference, labels):
        new, old = (np.array([[*entry.values()] for entry in side]) for side in (outputs, reference))
        return 1 / (1 + np.square(new - old).sum() / np.square(old).sum())

    result = bnfold.quantize(MODEL, inputs=X, metric=closeness, max_drop=1)
    assert [tensor.node for tensor in result.high_precision] == ["loud"]
    assert (result.comparison.metric.name, result.comparison.metric.samples) == ("closeness", 64)


def test_answers_are_counted_on_samples_that_dont_stay_in_memory(tmp_path, monkeypatch):
    counted, figures = [], steps.Measurer.figures
    monkeypatch.setattr(samples, "_KEPT_BYTES", 2000)
    monkeypatch.setattr(steps.Measurer, "figures", lambda *given: counted.append(figures(*given)) or counted[-1])
    in_this_process(tmp_path, MODEL, Goals(max_drop=60), **labelled(400))
    assert counted[0].samples == counted[0].metric.samples == 100
    in_this_process(tmp_path, MODEL, Goals(min_snr=-20), **labelled(400))
    assert counted[-1].samples < 20


def test_too_few_samples_for_a_drop_say_how_many_to_give():
    with pytest.raises(bnfold.InputError, match="16 of the 64 distinct samples are test samples") as raised:
        bnfold.quantize(MODEL, inputs=labelled(64), max_drop=8)
    needed = int(re.search(r"at least (\d+) samples", str(raised.value))[1])
    with pytest.raises(bnfold.InputError, match="are test samples"):
        bnfold.quantize(MODEL, inputs=labelled(needed - 1), max_drop=8)
    assert bnfold.quantize(MODEL, inputs=labelled(needed), max_drop=8).ok


def test_labels_near_chance_stop_the_run_before_any_work(tmp_path):
    data, steps_seen = labelled(400), []
    with pytest.raises(bnfold.InputError, match="near chance"):
        bnfold.quantize(
            MODEL,
            tmp_path / "out.onnx",
            inputs=data | {"labels": np.arange(400) % 4},
            max_drop=5,
            progress=steps_seen.append,
        )
    assert (len(steps_seen), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize(
    "flags", [[], ["--fallback", "none"], ["--fallback=int16", "--per-tensor", "-o", "an output.onnx"]]
)
def test_the_command_after_a_missed_goal_runs_as_typed(command, save, tmp_path, flags):
    def make(n):
        x = n.Relu(n.conv(n.input("batch", 3, "height", "width"), (3, 8), name="it's first"))
        return n.conv(n.Tanh(n.conv(x, (8, 8))), (8, 8))

    save(build(make), "-a model's.onnx"), pictures(tmp_path / "my photos")
    data = "--inputs", "my photos", "--mean=-0.5,0.25,1", "--bgr", "--shape", "x1=1,3,6,6", "--no-input-check"
    output = tmp_path / (flags[3:] or ["-a model's.int8.onnx"])[0]
    output.write_text("an earlier output")
    ran = command(
        "quantize", *data, "--min-snr=140", "--keep-float", "it's*", *flags, "--json", "--", "-a model's.onnx"
    )
    assert (ran.code, output.read_text()) == (1, "an earlier output")
    program, *words = shlex.split(ran.json["message"].rpartition("run: ")[2])
    again = command(*words, "--json")
    assert (program, again.code, bool(onnx.load(output).graph.node)) == ("bnfold", 0, True)
    assert again.json["comparison"]["assumed"] == ran.json["comparison"]["assumed"]
    assert again.json["float_nodes"] == ran.json["float_nodes"] != []


def test_tensors_and_nodes_have_the_originals_names():
    def make(n):
        x = n.input("batch", 3, 8, 8)
        for channels in ((3, 16), (16, 16), (16, 16), (16, 16)):
            x = n.bn(n.conv(x, channels), 16, gamma=np.geomspace(0.05, 5, 16))
            x = n.Mul(x, n.Sigmoid(x))
        return n.padded_conv(x, channels=(16, 16))

    with pytest.raises(bnfold.RejectedError) as raised:
        bnfold.quantize(model := build(make), inputs=normal(64, 3, 8, 8), min_snr=100, input_check=False)
    result, nodes = raised.value.result, model.graph.node
    tensors = {*re.findall("`(.*?)`", result.message), *(entry.tensor for entry in result.high_precision)}
    assert len(tensors) > 3
    assert tensors <= {name for node in nodes for name in (*node.input, *node.output)}
    assert {*result.nodes_to_exclude, *(entry.node for entry in result.high_precision)} <= {node.name for node in nodes}


def test_a_lower_goal_is_suggested_until_its_own_model_passes(tmp_path):
    """A goal that the best model meets may choose a faster one, which the test samples then fail.

    Those are twice as large as the others here, so each tensor in int8 clips them.
    """
    model = build(lambda n: n.MatMul(n.Relu(n.MatMul(n.input("batch", 32), n.normal(32, 64))), n.normal(64, 4)))
    x = X.copy()
    x[roles_of(X, tmp_path)[2]] *= 2
    best = in_this_process(tmp_path, model, Goals(100), x1=x)
    faster = in_this_process(tmp_path, model, Goals(floor(best.comparison.worst_snr_db)), x1=x)
    assert best.high_precision and not faster.high_precision and not faster.ok
    assert best.accepts_min_snr == floor(faster.comparison.worst_snr_db)
    assert in_this_process(tmp_path, model, Goals(best.accepts_min_snr), x1=x).ok


@pytest.mark.parametrize(("gain", "in_float"), [(1, []), (10, ["loud"])])
def test_the_calibration_samples_may_show_a_spread_that_the_validation_ones_lack(tmp_path, gain, in_float):
    """The noise of one calibration sample is multiplied by `gain`. The third input supplies nearly all the signal."""
    model = build(lambda n: n.Add(n.Mul(with_one_bad_tensor(n), n.input("batch", 1)), n.input("batch", 4)))
    x, gains = normal(512, 32), np.ones((512, 1), np.float32)
    gains[roles_of(x, tmp_path)[0][0]] = gain
    names = (value.name for value in model.graph.input)
    data = dict(zip(names, (x, gains, 20 * normal(512, 4, seed=1)), strict=True))
    (all_in_int8,) = in_this_process(tmp_path, model, Goals(0), **data).trade_offs
    # Samples that are alike need a margin of about 1 dB, and the largest margin is 3 dB.
    result = in_this_process(tmp_path, model, Goals(all_in_int8.snr_db - 2.3), **data)
    assert [tensor.node for tensor in result.high_precision] == in_float


def with_three_noisy_tensors(n):
    """In float, a table costs none of the work, `needless` a hundredth of it, and `decisive` a third."""
    x = source = n.input("batch", 32)
    for _ in range(4):
        x = n.Tanh(n.MatMul(x, n.normal(32, 32, scale=32**-0.5)))

    def branch(name, loudness, width):
        weights = n.normal(32, width, scale=32**-0.5)
        loud = n.Add(x, n.Mul(n.ReduceMean(source, axes=[1]), loudness), name=name)
        return n.MatMul(loud, weights - weights.mean(0))

    rows = n.Gather(n.normal(8, 8) + 100, n.input("batch", dtype=np.int64), name="free")
    terms = branch("needless", 130.0, 2), branch("decisive", 200.0, 72), rows
    return n.Sum(*(n.Slice(term, [0], [2], [1]) for term in terms))


def test_a_costly_tensor_that_a_later_one_makes_needless_returns_to_int8(tmp_path):
    model = build(with_three_noisy_tensors)
    with without_steps([narrow_ranges, places_for_factors]):
        result = in_this_process(tmp_path, model, Goals(11), x1=X, **{model.graph.input[1].name: np.arange(256) % 8})
    assert {tensor.node for tensor in result.high_precision} == {"free", "decisive"}
    # The two cheap tensors come first, and leave too little margin.
    assert any(tried.tensors == 2 and tried.int8_share > 0.9 and tried.snr_db < 13 for tried in result.trade_offs)


def test_the_search_finds_the_smallest_count_from_any_guess():
    for most, smallest, guess in product(range(12), range(1, 14), range(1, 14)):
        found = search._smallest_sufficient(partial(le, smallest), guess, most)
        assert found == (smallest if smallest <= most else None)


def test_a_prepared_model_that_differs_stops_the_run(tmp_path, monkeypatch):
    wrong = load(build(with_one_bad_tensor, seed=1))
    monkeypatch.setattr(steps, "prepared", lambda *_: (wrong, ["changed the weights"]))
    result = in_this_process(tmp_path, MODEL, Goals(), x1=X)
    assert (result.status, result.ok, (tmp_path / "int8.onnx").exists()) == ("mismatch", False, False)


LIMITED = """
import resource, sys
from bnfold.__main__ import main
from bnfold.runtime.process import Child

# A process that has started keeps the limit that it had.
start = Child.start
def limited(child):
    process = start(child) if sys.argv[-1] == "parent.onnx" else None
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return process or start(child)
Child.start = limited
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs setrlimit")
@pytest.mark.parametrize("output", ["child.onnx", "parent.onnx"])
def test_a_full_disk_gets_one_line_and_loses_nothing(save, tmp_path, monkeypatch, output):
    """The child process writes temporary models, and the parent the output."""
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("TMPDIR", str(tmp_path))
    save(MODEL), np.save("x.npy", X), Path(output).write_text("an earlier output")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    words = [sys.executable, "-c", LIMITED, "quantize", "model.onnx", "--inputs=x.npy", "-o", output]
    ran = subprocess.run(words, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert re.search(f"cannot write .*free some space, or .*{'TMPDIR' if output == 'child.onnx' else '-o'}", ran.stderr)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
