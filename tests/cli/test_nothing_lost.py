"""No file is written over, no result is lost, and no model is skipped in silence."""

import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bnfold
from bnfold.fusion import steps
from bnfold.report.html import page
from bnfold.runtime.process import Child
from tests.helpers.nets import build
from tests.helpers.pairs import fused, input_of, scaled

MODEL = build(lambda n: n.bn(n.conv()))
posix = pytest.mark.skipif(os.name == "nt", reason="needs links and signals")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "target"),
    [
        ("fuse model.onnx --inputs data/x.npy -o data/x.npy", None),
        ("fuse model.onnx --inputs data -o data/x.npy", None),
        ("quantize model.onnx --inputs data -o ./data/../data/x.npy", None),
        ("fuse model.onnx --report link.md", "model.onnx"),
        ("fuse . --report link.md", "model.onnx"),
        ("fuse model.onnx --report link.md", "model.onnx.data"),
        ("verify model.onnx model.onnx --inputs data --report link.md", "data/x.npy"),
        ("compare model.onnx --inputs data --outputs y.npy --report link.md", "y.npy"),
        ("fuse model.onnx --report link.md --no-such-flag", "model.onnx"),
        ("fuse model.onnx -o old.md --report old.md", None),
    ],
)
def test_a_file_that_is_read_or_written_twice_is_refused(command, save, line, target, link):
    save(MODEL, external=True), Path("data").mkdir(), Path("old.md").write_text("earlier")
    for name in ("data/x.npy", "y.npy"):
        np.save(name, np.ones((2, 4, 4, 4), np.float32))
    if target:
        link(target, "link.md")
    before, ran = contents(), command(*line.split())
    assert (ran.code, contents()) == (2, before)
    assert ("--no-such-flag" if "--no-such-flag" in line else "is the same file as") in ran.err


@pytest.mark.parametrize(
    "line",
    [
        "fuse model.onnx -o locked/out.onnx",
        "fuse model.onnx other.onnx -o locked",
        "quantize model.onnx --inputs x.npy -o locked/out.onnx",
        "fuse model.onnx --report locked/r.md",
        "inspect model.onnx --report locked/r.md",
        "verify model.onnx other.onnx --report locked/r.html",
        "compare model.onnx other.onnx --report locked/r.md",
        "quantize model.onnx --inputs x.npy --report locked/r.md",
    ],
)
def test_a_read_only_folder_is_refused_before_any_work(command, save, monkeypatch, line):
    def guarded_open(path, *settings, opens=os.open, **options):  # permission bits don't stop root
        if Path(path).parent.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return opens(path, *settings, **options)

    save(MODEL), save(MODEL, "other.onnx"), Path("locked").mkdir(), np.save("x.npy", np.ones((2, 4, 4, 4), np.float32))
    monkeypatch.setattr(os, "open", guarded_open)
    monkeypatch.setattr(steps, "fold_model", lambda *_, **__: pytest.fail("folded"))
    monkeypatch.setattr(Child, "call", lambda *_: pytest.fail("ran a model"))
    before, ran = contents(), command(*line.split())
    assert (ran.code, contents()) == (2, before)
    assert re.match(r"error: .*cannot write .*locked.*: Permission denied; choose another", ran.err)


def test_python_refuses_it_too(save, tmp_path):
    np.save(data := tmp_path / "x.npy", np.ones((2, 4, 4, 4), np.float32))
    for model in (save(MODEL), MODEL):
        with pytest.raises(bnfold.InputError, match="same file"):
            bnfold.fuse(model, data, inputs=data)
    assert np.load(data).shape == (2, 4, 4, 4)


@pytest.mark.parametrize(("factor", "code", "status"), [(1, 2, "error"), (2, 1, "mismatch")])
def test_a_report_that_fails_loses_nothing_else(command, save, monkeypatch, factor, code, status):
    def full_disk(_):
        yield "half a page"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(page, "render", full_disk)
    save(MODEL), save(scaled(fused(MODEL), input_of(fused(MODEL), "Conv"), 0, factor), "model.fused.onnx")
    Path("r.html").touch()
    ran = command("verify", "model.onnx", "--json", "--report", "r.html", "--report", "r.md")
    verdict = "ok" if factor == 1 else "mismatch"
    assert (ran.code, ran.json["status"], ran.json["pairs"][0]["status"]) == (code, status, verdict)
    assert Path("r.html").read_text() == "" and f"verify: {verdict}" in Path("r.md").read_text()
    assert "No space left" in ran.err and not list(Path().glob(".bnfold*"))


def test_an_interrupted_folder_run_lists_what_it_finished(command, save, monkeypatch):
    def fold(model, *arguments, **keywords):
        if model.path.name == "b.onnx":
            raise KeyboardInterrupt
        return fold_model(model, *arguments, **keywords)

    fold_model = steps.fold_model
    monkeypatch.setattr(steps, "fold_model", fold)
    for name in "abc":
        save(MODEL, f"{name}.onnx")
    ran = command("fuse", ".", "--json", "--report", "r.md")
    assert (ran.code, [entry["status"] for entry in ran.json["models"]]) == (130, ["ok", "interrupted"])
    assert "not started: `c.onnx`" in Path("r.md").read_text() and "1 of 3 models finished" in ran.err


SIGNALLED_IMPORT = """
import os, signal, sys, time
from bnfold.__main__ import main

class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[-1].removesuffix(".html") and self in sys.meta_path:
            sys.meta_path.remove(self)
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(5)
            except KeyboardInterrupt:
                os.kill(os.getpid(), signal.SIGINT)
                if name == "typer":
                    raise RuntimeError("as an extension module does") from None
                if name == "markupsafe":
                    raise ImportError("as another does") from None
            time.sleep(5)

sys.meta_path.insert(0, Finder())
main()
"""


@posix
@pytest.mark.parametrize("module", ["typer", "markupsafe", "jinja2"])
def test_signals_that_an_import_converts_or_swallows_still_give_130(save, tmp_path, module):
    words = [sys.executable, "-c", SIGNALLED_IMPORT, "fuse", save(MODEL), "--report", f"{module}.html"]
    ran = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, "Traceback" in ran.stderr) == (130, False)
    assert not (tmp_path / "model.fused.onnx").exists()


def test_subfolders_are_taken_or_named(command, save):
    for name in ("models/a.onnx", "models/more/a.onnx", "models/.hidden/a.onnx"):
        save(MODEL, name)
    for name in ("fuse", "verify"):
        ran = command(name, "models", "--json")
        assert (ran.code, ran.json["left_out"], "--recursive" in ran.err) == (0, [str(Path("models/more"))], True)
    ran = command("fuse", "models", "--recursive", "-o", "new/out")
    assert (ran.code, ran.err) == (0, "")
    assert sorted(Path("new").rglob("*.onnx")) == [Path("new/out/a.fused.onnx"), Path("new/out/more/a.fused.onnx")]
    assert "add --recursive" in command("inspect", ".").err
    command("fuse", "models/more")
    assert len(command("verify", "models", "--recursive", "--json").json["pairs"]) == 2


def test_a_pattern_that_the_shell_left_is_expanded(command, save):
    for name in ("a.onnx", "b.onnx", "[a].onnx"):
        save(MODEL, name)
    assert len(command("inspect", "?.onnx", "--json").json["models"]) == 2
    assert command("inspect", "[a].onnx", "--json").json["original"] == "[a].onnx"
    assert "c*.onnx does not exist" in command("inspect", "c*.onnx").err


def test_a_path_object_in_sys_path_does_no_harm(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert bnfold.fuse(MODEL).verification.ok


def test_quantize_does_not_replace_the_float_model(command, save):
    path = save(MODEL)
    np.save("x.npy", np.ones((16, 4, 4, 4), np.float32))
    before, ran = contents(), command("quantize", "model.onnx", "-o", path, "--inputs", "x.npy")
    assert (ran.code, contents(), "same file as the model" in ran.err) == (2, before, True)
    with pytest.raises(bnfold.InputError, match="same file"):
        bnfold.quantize(path, path, inputs="x.npy")


@pytest.mark.parametrize("copy", ["v1.onnx", "v1.onnx.bak"])
def test_a_copy_of_an_output_keeps_its_data(command, save, copy):
    models = [build(lambda n: n.bn(n.conv(channels=(32, 32)), 32), seed=seed) for seed in (0, 1)]
    save(models[0], external=True)
    command("fuse", "model.onnx", "--no-verify")
    shutil.copy("model.fused.onnx", copy)
    weights = Path("model.fused.onnx.data").read_bytes()
    save(models[1], "new.onnx", external=True)
    for _ in range(2):
        assert command("fuse", "new.onnx", "-o", "model.fused.onnx", "--no-verify").code == 0
        assert Path("model.fused.onnx.data").read_bytes() == weights
    Path("model.fused.onnx.data").unlink()
    command("fuse", "new.onnx", "-o", "model.fused.onnx", "--no-verify")
    assert not Path("model.fused.onnx.data").exists() and len(list(Path().glob("model.fused.onnx*.data"))) == 1


@pytest.mark.parametrize("name", ["README.md", "index.html"])
@pytest.mark.parametrize("flags", [[], ["--no-such-flag"]])
def test_a_report_replaces_only_a_report_or_an_empty_file(command, save, name, flags):
    save(MODEL), Path(name).write_text("## bnfold: my notes\n")
    assert command("inspect", "model.onnx", "--report", name, *flags).code == 2
    assert Path(name).read_text() == "## bnfold: my notes\n"
    Path(name).write_text("")
    assert [command("inspect", "model.onnx", "--report", name).code for _ in range(2)] == [0, 0]


def test_a_job_summary_is_added_to_and_stays_within_its_limit(command, save, monkeypatch):
    for number in range(40):
        save(build(lambda n: [n.bn(n.opaque()) for _ in range(20)], prefix="long" * 150), f"{number}.onnx")
    (summary := Path("step_summary_1")).write_text("Earlier text\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary.absolute()))
    assert command("inspect", ".", "--report", summary).code == 0
    assert summary.read_text().startswith("Earlier text\n\n## bnfold inspect: ok")
    assert 900_000 < summary.stat().st_size < 1 << 20 and "The report ends here" in summary.read_text()


@posix
@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644)])
def test_outputs_are_no_more_readable_than_the_model(command, save, mode, expected):
    save(MODEL, external=True).chmod(mode), Path("model.onnx.data").chmod(0o644), Path("old.md").touch(0o644)
    umask = os.umask(0o022)
    try:
        command("fuse", "model.onnx", "--no-verify", "--report", "new.md", "--report", "old.md")
    finally:
        os.umask(umask)
    written = ["model.fused.onnx", "model.fused.onnx.data", "new.md", "old.md"]
    assert {Path(name).stat().st_mode & 0o777 for name in written} == {expected}
