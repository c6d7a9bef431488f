"""What the terminal, the JSON and the reports say of `quantize`, of a metric, and of `bench`."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bnfold.comparison.result import Gate, Sensitivity
from bnfold.errors import RejectedError
from bnfold.measuring.result import MetricDrop
from bnfold.quantization.result import FloatNode, LatencyRatio, OtherSize, PreciseLayer
from bnfold.verification.result import VerifyResult
from tests.helpers.int8 import normal
from tests.helpers.nets import build
from tests.helpers.reports import BOTH, QUANTIZED, html_source, markdown, pages, words

METRIC = MetricDrop("top-1 accuracy", 0.85, 0.846, 0.4, (-0.12, 0.92), 500)
FLOAT_LAYER = (FloatNode("upsample", "onnxruntime has no integer kernel for it"),)


@pytest.fixture
def shown(command, sample, monkeypatch):
    """What each form says of a result that is made by hand, without the backticks around names."""

    def forms(*flags, **fields):
        result = replace(QUANTIZED, **fields)

        def quantize(*_):
            if result.ok:
                return result
            raise RejectedError(result.message, result)

        monkeypatch.setattr("bnfold.quantization.job.quantize", quantize)
        np.save("x.npy", np.zeros(1))
        ran = command("quantize", sample(), "--inputs", "x.npy", *BOTH, *flags)
        return ran.json if "--json" in flags else [(ran.out + ran.err).replace("`", ""), *pages()]

    return forms


def test_every_form_has_the_verdict_the_target_and_the_figures(shown):
    comparison = replace(QUANTIZED.comparison, metric=METRIC)
    for text in shown(comparison=comparison, float_nodes=FLOAT_LAYER):
        for fact in (
            "--min-snr 20 met",
            "judged in a default onnxruntime session",
            "93.0% of the multiply-adds in int8",
            "may differ by 1.3 dB",
            "20 ms -> 8 ms",
            "0.40 times the original's time",
            "85.00% -> 84.60% on 500 samples: a drop of 0.40 points (95% confidence: -0.12 to 0.92)",
            "no integer kernel for it",
            "in int8 it causes 61.0% of the noise",
            "keeps the nodes next to it out of int8",
        ):
            assert fact in text
        assert "no faster" not in text and "VNNI" not in text
    assert all(page.index("-0.12 to 0.92") < page.index("Command") for page in pages())
    document = shown("--json", comparison=comparison)
    assert document["latency"] == {"original_ms": 20, "quantized_ms": 8, "ratio": 0.4}
    assert (document["target"], document["comparison"]["metric"]["drop_interval"]) == ("onnxruntime", [-0.12, 0.92])


def test_a_slower_model_says_so_first_and_why(shown):
    for text in shown(latency=LatencyRatio(10, 12, 1.2), latency_cause="Mul adds 30%"):
        assert text.index("20% slower than the original here: Mul adds 30%") < text.index(" dB")


def test_a_goal_for_the_time_alone_does_not_judge_the_accuracy(shown):
    for text in shown(comparison=replace(QUANTIZED.comparison, gates=(Gate("--max-time", 0.5, True),))):
        assert "--max-time 0.5 met; the accuracy was not judged" in text and "meets" not in text


def test_a_target_that_was_not_timed_gets_no_ratio(shown):
    for text in shown(target="tensorrt", latency=None):
        assert "--target tensorrt cannot be timed" in text and "original's time" not in text
    assert shown("--json", latency=None)["latency"] is None


def test_a_verdict_says_that_the_target_was_not_run(command, sample):
    np.save("x.npy", np.random.default_rng(0).standard_normal((8, 3, 32, 32), np.float32))
    flags = ("--inputs", "x.npy", "--no-input-check", "--target", "tensorrt", "--min-snr", 1, *BOTH)
    for words_before in (["quantize", sample()], ["compare", "resnet.onnx", "resnet.int8.onnx"]):
        assert "not run in TensorRT" in command(*words_before, *flags).out
        assert all(page.index("not run in TensorRT") < page.index("Command") for page in pages())


def test_no_goal_is_not_called_met(shown):
    for text in shown(comparison=replace(QUANTIZED.comparison, gates=())):
        assert "not judged" in text and "meets" not in text


def test_a_missed_goal_is_named_beside_one_that_was_met(shown):
    gates = (Gate("--min-snr", 20, True), Gate("--max-drop", 0.5, False))
    comparison = replace(QUANTIZED.comparison, status="gate-failed", gates=gates)
    for text in shown(status="gate-failed", comparison=comparison, output=None):
        assert "--min-snr 20 met, --max-drop 0.5 missed" in text and "best" in text.lower() and "meets" not in text


def test_the_command_that_a_report_suggests_runs_as_typed(command, sample):
    model = Path(sample("mobilenet")).rename("it's `a` *model*.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((16, 3, 32, 32), np.float32))
    assert command("quantize", model, "--inputs", "x.npy", "--min-snr", 90, *BOTH).code == 1
    suggested = {page.partition("To accept a lower goal, run")[2].strip().splitlines()[0] for page in pages()}
    assert len(suggested) == 1 and "No model was written" in words(markdown())
    assert command(*shlex.split(suggested.pop())[1:]).code == 0


def test_compare_gives_a_metric_s_drop(command, sample, monkeypatch):
    monkeypatch.setattr("bnfold.comparison.job.compare", lambda *_, **__: replace(QUANTIZED.comparison, metric=METRIC))
    for text in (command("compare", sample(), "resnet.onnx", *BOTH).out, *pages()):
        assert "top-1 accuracy 85.00% -> 84.60%" in text and "-0.12 to 0.92" in text


def test_bench_does_not_call_the_second_model_fused(command, sample):
    text = command("bench", sample(), "resnet.onnx", "--runs", 1).out
    assert "other / original" in text and "fused" not in text


def test_the_plot_has_the_goal_and_tells_the_result_from_the_search_s_figures(shown):
    page = shown()[2]
    heights = {
        label: float(y) for y, label in re.findall(r'<rect [^>]* y="([\d.]+)"[^>]*><title>(.*?) with', html_source())
    }
    goal = float(re.search(r'class="goal"><line [^>]*y1="([\d.]+)"', html_source())[1])
    assert heights["the model written: 24.5 dB"] < heights["tried: 23.2 dB"] < goal < heights["tried: 9.1 dB"]
    assert "goal: 20 dB" in page and "chosen" not in page
    assert "goal: 20 dB" in shown(trade_offs=QUANTIZED.trade_offs[1:2])[2]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("line", ["fuse", "quantize --inputs x.npy --min-snr 5"])
def test_the_file_that_holds_the_weights_is_named(command, save, line, external):
    save(build(lambda n: n.bn(n.conv(n.input(1, 32, 4, 4), (32, 32)), 32)), external=external)
    np.save("x.npy", normal(16, 32, 4, 4)), Path("out.onnx.data").write_text("this name is taken")
    arguments = *line.split(), "model.onnx", "-o", "out.onnx"
    for text in (command(*arguments, *BOTH).out, *pages()):
        named = re.search(r"(?i)wrote:? +(.*)", text)[1]
        assert named == ("out.onnx, with its weights in out.onnx.1.data" if external else "out.onnx")
    assert command(*arguments, "--json").json["output_data"] == ("out.onnx.2.data" if external else None)


def test_a_failed_run_reports_the_target_and_the_fallback_that_were_asked_for(command, save):
    model = build(lambda n: n.MatMul(n.Gather(n.normal(8, 8), n.input(1, 3, dtype=np.int64)), n.normal(8, 4)))
    np.save("x.npy", np.arange(48).reshape(16, 3))  # past the table's last row
    ran = command("quantize", save(model), "--inputs=x.npy", "--target=tensorrt", "--fallback=none", "--json")
    assert (ran.code, ran.json["target"], ran.json["fallback"]) == (3, "tensorrt", "none")


def test_every_form_says_that_the_prepared_model_was_verified(shown):
    for text in shown(preparation=("folded 2 of 2 normalizations",), verification=VerifyResult("ok", "")):
        assert re.search("Verified:? +the prepared float model computes the same", text)


def test_a_model_that_missed_its_goal_was_never_timed_and_nothing_says_that_timing_failed(shown):
    for text in shown(status="gate-failed", latency=None, output=None):
        assert "Best found" in text and "timed" not in text


def test_a_report_has_each_line_of_the_terminal(command, sample):
    np.save("x.npy", normal(16, 3, 32, 32))
    for line in ("fuse resnet.onnx --equalize", "quantize resnet.onnx --inputs x.npy --min-snr none"):
        sample()
        printed = command(*line.split(), *BOTH).out.replace("`", "").splitlines()
        assert len(printed) > 4 and all(row[12:] in page for row in printed for page in pages())


def test_the_layers_in_float_are_listed_each_with_the_tensor_that_keeps_it_there(shown):
    blamed = (Sensitivity("made_in_int8_out", "made_in_int8", "activation", 0.6),)
    layers = (PreciseLayer("reader", "made_in_int8_out"),)
    terminal, *reports = shown(high_precision=blamed, high_precision_layers=layers, nodes_to_exclude=("reader",))
    assert "layer reader, because of made_in_int8_out" in terminal
    assert all(re.search(r"reader\s*made_in_int8_out", page.partition("What is not in int8")[2]) for page in reports)
    assert not any(re.search("made_in_int8(?!_out)", text) for text in (terminal, *reports))


@pytest.mark.parametrize(
    ("ratio", "banner", "start"),
    [(1.21, "caution", "is 21% slower than"), (1.0, "caution", "is no faster than"), (0.5, "ok", "meets --min-snr 20")],
)
def test_a_model_that_is_no_faster_gets_no_green_banner(shown, ratio, banner, start):
    for page in shown(latency=LatencyRatio(10, 10 * ratio, ratio))[1:]:
        assert re.search(rf"bnfold quantize: ok\s+(Verdict: )?The int8 model for onnxruntime {start}", page)
    assert re.search(r'<header [^>]*class="(\w+)"', html_source())[1] == banner


def test_a_summary_counts_the_models_that_are_no_faster(shown, sample):
    for page in shown(sample("mobilenet"), latency=LatencyRatio(10, 12, 1.2), output=None)[1:]:
        assert "2 models: 2 ok; 2 are no faster than the original." in page
    assert re.search(r'<header [^>]*class="caution"', html_source())


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        ({"ids": (1, 8)}, "input ids [1, 8]"),
        ({"ids": (1, 8), "mask": (1, 8)}, "inputs ids and mask [1, 8]"),
        ({"ids": (1, 8), "past": (1, 2), "mask": (1, 8)}, "inputs ids and mask [1, 8], past [1, 2]"),
    ],
)
def test_another_size_gives_each_shape_once(shown, shapes, said):
    assert all(f"21.0 dB with {said}\n" in text for text in shown(other_sizes=(OtherSize(shapes, 21, True),)))


def test_a_missed_goal_has_its_cause_and_its_cure_as_fields(command, sample):
    """The model's name holds the words that join the two in the message."""
    model = Path(sample("mobilenet")).rename("a; to accept less, b.onnx")
    np.save("x.npy", normal(16, 3, 32, 32)), Path("out.onnx").write_text("earlier")
    found = command("quantize", model, "--inputs", "x.npy", "--min-snr", 90, "-o", "out.onnx", "--json", *BOTH).json
    earlier = "(nothing was written: out.onnx is from an earlier run)"
    assert found["message"] == f"{found['cause']} {earlier}; to accept less, run: {found['accepting_command']}"
    assert shlex.split(found["accepting_command"])[2] == model.name
    assert all("out.onnx is from an earlier run" in page for page in pages())
