"""No file is written over, no result is lost, and no model is skipped in silence."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bnfold
from bnfold.fusion import steps
from bnfold.report.html import page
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
    assert "is the same file as" in ran.err or "--no-such-flag" in line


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
    Path("r.html").write_text("earlier")
    ran = command("verify", "model.onnx", "--json", "--report", "r.html", "--report", "r.md")
    verdict = "ok" if factor == 1 else "mismatch"
    assert (ran.code, ran.json["status"], ran.json["pairs"][0]["status"]) == (code, status, verdict)
    assert Path("r.html").read_text() == "earlier" and f"verify: {verdict}" in Path("r.md").read_text()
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
    assert (ran.code, [each["status"] for each in ran.json["models"]]) == (130, ["ok", "interrupted"])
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
                if name == "pygal":
                    raise ImportError("as another does") from None
            time.sleep(5)

sys.meta_path.insert(0, Finder())
main()
"""


@posix
@pytest.mark.parametrize("module", ["typer", "pygal", "jinja2"])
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
