import inspect
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.fusion import steps
from tests.helpers.faults import planted
from tests.helpers.nets import BN, Net, build, operators


def test_fuse_then_verify(command, sample, tmp_path):
    sample("mobilenet")
    ran = command("fuse", "mobilenet.onnx")
    assert (ran.code, operators(onnx.load("mobilenet.fused.onnx"))[BN]) == (0, 0)
    assert "13 BatchNormalization nodes into Conv (9 Clip activations kept)" in ran.out
    assert all(word in ran.out for word in ("58 -> 45 nodes", "tolerance", "mobilenet.fused.onnx"))
    assert sorted(os.listdir(tmp_path)) == ["mobilenet.fused.onnx", "mobilenet.onnx"]
    assert command("verify", "mobilenet.onnx").code == 0


def test_the_same_input_gives_the_same_bytes(sample, tmp_path):
    path = sample("speech")
    for seed in "12":
        words = [sys.executable, "-m", "bnfold", "fuse", path, "--no-verify", "-o", tmp_path / seed]
        subprocess.run(words, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_nothing_to_fold_copies_without_running(command, save):
    path = save(build(lambda n: n.Mystery(n.input(4), domain="vendor")))
    ran = command("fuse", path)
    assert (ran.code, "exporters often fold" in ran.out) == (0, True)
    assert path.with_name("model.fused.onnx").read_bytes() == path.read_bytes()


def test_inspect_writes_nothing_and_agrees_with_fuse(command, sample, tmp_path):
    path = sample("speech")
    planned = command("inspect", path, "--json").json
    assert os.listdir(tmp_path) == ["speech.onnx"]
    done = command("fuse", path, "--json").json
    assert all(planned[key] == done[key] for key in ("schema", "status", "folded", "kept", "before", "after"))
    assert done["after"]["bytes"] == os.path.getsize(done["output"])
    assert [kept["code"] for kept in done["kept"]] == ["padding"] * 2


def test_nodes_that_stay_for_one_reason_each_get_their_own_cure(command, save):
    def both_before_a_relu(n):
        x = n.Relu(n.input(2, 4, 4))
        return n.Relu(n.bn(x, 4)), n.Relu(n.LayerNormalization(x, n.positive(4), n.normal(4)))

    printed = command("inspect", save(build(both_before_a_relu)), "--layer-norm").out
    assert printed.count("1 normalization, reason `nonlinear`") == 2
    assert "--leftover" in printed
    assert "No flag helps" in printed


def test_the_report_fits_one_screen_and_verbose_lists_all(command, save):
    path = save(build(lambda n: [n.bn(n.Relu(n.bn(n.conv(), name=f"gone{i}")), name=f"stays{i}") for i in range(40)]))
    assert len(command("inspect", path).out.splitlines()) < 10
    listed = command("inspect", path, "-v").out
    assert all(f"`gone{i}`" in listed and f"`stays{i}`" in listed for i in range(40))


@pytest.mark.parametrize("name", ["fuse", "inspect"])
def test_max_left(command, sample, name):
    path = sample("speech")
    ran = command(name, path, "--max-left", 1, "--json")
    assert (ran.code, ran.json["status"], os.path.exists("speech.fused.onnx")) == (1, "gate-failed", False)
    assert command(name, path, "--max-left", 2).code == 0
    assert command(name, path, "--max-left", 1, "--exclude", ran.json["kept"][0]["node"]).code == 0


def test_a_failed_run_leaves_the_earlier_output_and_says_so(command, sample, tmp_path):
    path, output = sample(), tmp_path / "resnet.fused.onnx"
    output.write_bytes(b"earlier")
    ran = command("fuse", path, "--tolerance", "0", "--json")
    assert (ran.code, ran.json["status"], ran.json["output"], output.read_bytes()) == (1, "mismatch", None, b"earlier")
    assert "from an earlier run" in ran.err
    assert len(os.listdir(tmp_path)) == 2


def test_an_input_too_large_to_generate(command, save):
    ran = command("fuse", save(build(lambda n: n.bn(n.conv(n.input(1, 4, 10**6, 10**6))))), "--json")
    assert (ran.code, ran.json["status"]) == (3, "unverified")
    assert "too large to generate" in ran.err
    assert not os.path.exists("model.fused.onnx")


def test_verify_a_folder(command, sample, save, tmp_path):
    assert command("verify", "--json").code == 2
    for name in ("resnet", "speech"):
        command("fuse", sample(name), "--no-verify")
    sample("mobilenet")
    ran = command("verify")
    assert (ran.code, ran.out.count("Verified"), "mobilenet.onnx" in ran.out) == (0, 2, True)
    save(planted(onnx.load("resnet.onnx"), "nan", last=False)[0], "resnet.fused.onnx")
    (tmp_path / "speech.fused.onnx").write_bytes(b"")
    ran = command("verify", tmp_path, "--json")
    assert (ran.code, [pair["status"] for pair in ran.json["pairs"]]) == (1, ["mismatch", "error"])
    assert ran.json["pairs"][0]["changes"][0]["error"] is None
    assert ran.json["unpaired"] == [str(tmp_path / "mobilenet.onnx")]


def test_bench(command, sample):
    command("fuse", sample(), "--no-verify")
    result = command("bench", "resnet.onnx", "--runs", 3, "--shape", "image=1,3,8,8", "--json").json
    assert [timing["optimized"] for timing in result["timings"]] == [False, True]
    assert result["input_shapes"] == {"image": [1, 3, 8, 8]}
    assert command("bench", "resnet.onnx", "--runs", 1).out.count("within the noise") == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "no command"),
        (["fuse"], "MODEL"),
        (["fuse", "resnet.onnx", "--target", "tensorrt"], "tensorrt"),
        (["fuse", "resnet.onnx", "--shape", "image"], "NAME=1,3,224,224"),
        (["fuse", "resnet.onnx", "--shape", "picture=1,3,8,8"], "`image` float32[batch, 3, height, width]"),
        (["fuse", "resnet.onnx", "--shape", "image=1,4,8,8"], "that input is float32"),
        (["fuse", "resnet.onnx", "--shape", "batch=0"], "positive"),
        (["fuse", "resnet.onnx", "--runs", "0"], "--runs"),
        (["fuse", "resnet.onnx", "--tolerance", "nan"], "--tolerance"),
        (["fuse", "resnet.onnx", "--inputs", "resnet.onnx"], "doesn't read"),
        (["fuse", "resnet.onnx", "--custom-ops", "absent.so"], "does not exist"),
        (["fuse", "resnet.onnx", "--custom-ops", "resnet.onnx"], "cannot load --custom-ops"),
        (["fuse", "resnet.onnx", "-o", "resnet.onnx/out.onnx"], "cannot write"),
        (["fuse", "resnet.onnx", "-o", "."], "is a folder"),
        (["verify", "resnet.onnx"], "run `bnfold fuse`"),
    ],
)
def test_usage_errors(command, sample, tmp_path, words, said):
    sample()
    ran = command(*words)
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (2, "", 1)
    assert said in ran.err
    assert os.listdir(tmp_path) == ["resnet.onnx"]
    assert command(*words, "--json").json["status"] == "error"


def test_ctrl_c_has_a_status(command, sample, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "fold_model", interrupted)
    ran = command("fuse", sample(), "--json")
    assert (ran.code, ran.json["status"]) == (130, "interrupted")


@pytest.mark.parametrize("name", ["fuse", "verify", "compare", "quantize"])
def test_the_keywords_in_python_mirror_the_flags(command, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "200")
    shown = command(name, "--help").out
    flags = {flag.replace("-", "_") for flag in re.findall(r"^\W+--(?:no-)?([a-z-]+)  ", shown, re.MULTILINE)}
    keywords = set(inspect.signature(getattr(bnfold, name)).parameters)
    assert flags - keywords <= {"help", "json", "recursive", "verbose"}
    assert keywords - flags <= {"dry_run", "fused", "model", "original", "other", "progress"}
    assert ("runs" in flags, "bool" in shown) == (name != "quantize", False)


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(command, save, monkeypatch, terminal):
    name = "[bold]层[/x]:smile:\x1b[2J\n"
    path = save(build(lambda n: n.bn(n.opaque(), name=name)))
    assert command("inspect", path, "--json").json["kept"][0]["node"] == name
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert r"`[bold]层[/x]:smile:\x1b[2J\n`" in command("inspect", path).out


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from bnfold.cli.app import run; run(['--help']); run(['fuse', '--help']); run(['--version'])",
            "onnx onnxruntime numpy PIL jinja2 matplotlib bnfold.fusion.result",
        ),
        ("import bnfold.kernels", "onnx onnxruntime google.protobuf"),
        ("import bnfold, sys; bnfold.fuse(sys.argv[1])", "onnx onnxruntime PIL jinja2 matplotlib"),
        (
            "from bnfold.cli.app import run; import sys; run(['fuse', sys.argv[1]])",
            "PIL jinja2 bnfold.fusion.equalization bnfold.measuring.options",
        ),
        ("import bnfold.verification.steps, bnfold.comparison.steps, bnfold.report.markdown", "PIL jinja2 matplotlib"),
    ],
)
def test_slow_imports_are_avoided(sample, code, absent):
    check = f"{code}; import sys; assert not set({absent.split()}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check, sample()], check=True)


def test_protos_are_onnxs_own_even_if_onnx_is_imported_later(sample):
    code = (
        "from bnfold import fuse; import onnx, sys; assert type(fuse(onnx.load(sys.argv[1])).model) is onnx.ModelProto"
    )
    subprocess.run([sys.executable, "-c", code, sample()], check=True)


def test_a_module_beside_the_model_is_not_imported(command, sample, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert command("fuse", sample()).code == 0


def test_the_api_is_silent_and_leaves_its_argument_alone(capfd, tmp_path):
    net = Net()
    model = net.model(net.bn(net.conv(channels=(64, 64), kernel=(3, 3)), 64))
    before = model.SerializeToString()
    result = bnfold.fuse(model, tmp_path / "out.onnx")
    assert (model.SerializeToString(), capfd.readouterr()) == (before, ("", ""))
    assert onnx.load(result.output) == result.model
    assert result.before.bytes == len(before)
    with pytest.raises(bnfold.InputError, match="choose one of"):
        bnfold.fuse(model, leftover="drop")
    with pytest.raises(bnfold.InputError, match="expected a path"):
        bnfold.fuse(np.zeros(3))
