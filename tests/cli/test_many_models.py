"""The commands on several files or a folder."""

import os
import re
import subprocess

import onnx
import pytest

from bnfold.fusion import steps
from tests.helpers.nets import BN, build, operators

FOLDS, STAYS = build(lambda n: n.bn(n.conv())), build(lambda n: n.bn(n.opaque()))


@pytest.fixture
def folder(save, tmp_path):
    for name, model in (("b.onnx", STAYS), ("c.ONNX", FOLDS), ("old.FUSED.onnx", FOLDS)):
        save(model, f"models/{name}")
    for name in ("a.onnx", "._c.onnx", "notes.txt"):
        (tmp_path / "models" / name).write_text("junk")
    return "models"


def test_a_folder_goes_on_past_a_failure_and_ends_with_the_worst(command, folder):
    ran = command("fuse", folder, "--max-kept", 0, "--json")
    found = [(os.path.basename(entry["original"]), entry["schema"], entry["status"]) for entry in ran.json["models"]]
    assert found == [("a.onnx", 1, "error"), ("b.onnx", 1, "gate-failed"), ("c.ONNX", 1, "ok")]
    assert (ran.code, ran.json["status"], ran.json["skipped"]) == (
        1,
        "gate-failed",
        [os.path.join(folder, "old.FUSED.onnx")],
    )
    assert not operators(onnx.load("models/c.fused.onnx"))[BN] and not os.path.exists("models/b.fused.onnx")
    assert [line.split()[1] for line in ran.err.splitlines()] == [
        os.path.join(folder, name) for name in ("a.onnx", "b.onnx:")
    ]


def test_it_ends_with_one_table(command, folder):
    ran = command("inspect", folder, "--report", "r.md")
    assert ran.code == 2
    assert [line.replace("\\", "/").split() for line in ran.out.splitlines()[-4:-1]] == [
        ["error", "models/a.onnx"],
        ["ok", "1", "->", "1", "2", "->", "2", "models/b.onnx"],
        ["ok", "1", "->", "0", "2", "->", "1", "models/c.ONNX"],
    ]
    with open("r.md", encoding="utf-8") as report:
        assert "3 models: 2 ok, 1 error" in report.read()


def test_a_second_run_with_a_shell_s_glob_skips_the_outputs(command, save):
    paths = [save(FOLDS, name) for name in ("a.onnx", "b.onnx")]
    outputs = [entry["output"] for entry in command("fuse", *paths, "--no-verify", "--json").json["models"]]
    again = command("fuse", *paths, *outputs, "a.onnx", "--no-verify", "--json").json
    assert ([entry["output"] and os.path.abspath(entry["output"]) for entry in again["models"]], again["skipped"]) == (
        outputs,
        outputs,
    )
    assert "models" not in command("inspect", outputs[0], "--json").json
    assert "besides earlier outputs" in command("inspect", *outputs).err


def test_outputs_go_to_a_folder_and_never_over_each_other(command, save):
    paths = save(FOLDS, "one/m.onnx"), save(STAYS, "two/m.onnx")
    assert "is not a folder" in command("fuse", *paths, "-o", "out.onnx").err
    ran = command("fuse", *paths, "-o", "out", "--no-verify")
    assert (ran.code, "another model's output" in ran.err) == (2, True)
    assert operators(onnx.load("out/m.fused.onnx")) == {"Conv": 1}


def test_a_bad_flag_is_said_once(command, folder):
    ran = command("fuse", folder, "--runs", 0)
    assert (ran.code, ran.out, ran.err) == (2, "", "error: --runs is 0; give 1 or more\n")


def test_an_unexpected_error_stops_one_model_alone(command, folder, monkeypatch):
    real = steps.fold_model
    monkeypatch.delenv("BNFOLD_TRACEBACK")
    monkeypatch.setattr(
        steps, "fold_model", lambda model, *rest, **more: real(model, *rest, **more) if "c." in model.name else 1 / 0
    )
    models = command("inspect", folder, "--json").json["models"]
    assert ("bug in bnfold (ZeroDivisionError" in models[1]["message"], models[2]["status"]) == (True, "ok")


def test_verify_pairs_an_output_whose_suffix_has_another_case(command, save):
    save(FOLDS, "m.ONNX"), save(FOLDS, "m.FUSED.ONNX")
    assert [pair["fused"] for pair in command("verify", "--json").json["pairs"]] == ["m.FUSED.ONNX"]


def test_one_child_process_serves_a_whole_folder(command, save, monkeypatch):
    for number in range(3):
        save(build(lambda n: n.bn(n.conv()), seed=number), f"models/{number}.onnx")
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *words, **keys: started.append(popen(*words, **keys)) or started[-1]
    )
    assert (command("fuse", "models").code, command("verify", "models").code) == (0, 0)
    assert [child.poll() is not None for child in started] == [True, True]


def test_an_int8_output_is_not_fused_and_needs_no_partner(command, save):
    save(FOLDS, "m.onnx"), save(FOLDS, "m.int8.onnx")
    fused = command("fuse", ".", "--json").json
    assert ([run["original"] for run in fused["models"]], fused["skipped"]) == (["m.onnx"], ["m.int8.onnx"])
    assert command("verify", "--json").json["unpaired"] == []


def test_compare_takes_a_folder_of_pairs_and_goes_on_past_a_failure(command, save):
    other_weights = build(lambda n: n.bn(n.conv()), seed=5)
    for name in ("a", "b", "c", "c.INT8", "c.fused", "alone", "orphan.int8", "more/d", "more/d.int8"):
        save(FOLDS, f"{name}.onnx")
    save(other_weights, "b.int8.onnx").with_name("a.int8.onnx").write_text("junk")
    ran = command("compare", ".", "--min-snr", 20, "--json")
    found = [(pair["original"], pair["other"], pair["status"]) for pair in ran.json["pairs"]]
    assert found == [
        ("a.onnx", "a.int8.onnx", "error"),
        ("b.onnx", "b.int8.onnx", "gate-failed"),
        ("c.onnx", "c.INT8.onnx", "ok"),
    ]
    assert (ran.code, ran.json["unpaired"], ran.json["left_out"]) == (1, ["alone.onnx", "orphan.int8.onnx"], ["more"])
    assert "error: b.int8.onnx: " in ran.err
    shown = command("compare", ".", "--recursive", "--report", "r.md").out.splitlines()
    assert shown[-2].strip() == "4 models: 3 ok, 1 error" and shown[-1].startswith("No partner")
    assert re.fullmatch(r"ok +-?[\d.]+ dB +b.onnx", shown[-5])
    with open("r.md", encoding="utf-8") as report:
        assert "has no partner, and was not compared" in report.read()


def test_compare_says_how_to_get_a_pair(command, save):
    save(FOLDS, "m.onnx"), save(FOLDS, "m.fused.onnx")
    ran = command("compare", ".")
    assert ran.code == 2
    assert ran.err.endswith("X.int8.onnx pair (without a partner: m.onnx); run `bnfold quantize` first\n")
