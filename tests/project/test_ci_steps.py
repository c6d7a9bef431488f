"""Runs the action, the hook and the jobs of docs/ci.md. The first two install bnfold, so they need a package index."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import yaml

from bnfold.targets import TARGETS
from tests.helpers.manual import blocks, page
from tests.helpers.nets import ROOT

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the steps run in bash")

ACTION = yaml.safe_load(page("action.yml"))
WORKFLOW, GITLAB, PRE_COMMIT = blocks("docs/ci.md", "yaml")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's project, with a model whose normalizations all fold."""
    (tmp_path / "models").mkdir()
    shutil.copy(ROOT / "sample_models" / "resnet.onnx", tmp_path / "models")
    monkeypatch.chdir(tmp_path)


def add_a_model_that_keeps_some(name="speech.onnx"):
    shutil.copy(ROOT / "sample_models" / "speech.onnx", Path("models", name))


def run_action(temporary, **given):
    """As a runner would. Returns the exit code, the outputs, the summary and the log."""
    (step,) = ACTION["runs"]["steps"]
    inputs = (
        {name: declared.get("default") for name, declared in ACTION["inputs"].items()}
        | {"python": sys.executable}
        | given
    )
    files = {name: temporary / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    for path in files.values():
        path.write_text("")
    environment = {
        name: inputs[re.fullmatch(r"\${{ inputs\.(\w+) }}", value)[1]] for name, value in step["env"].items()
    }
    environment |= {
        name: str(path) for name, path in (files | {"RUNNER_TEMP": temporary, "GITHUB_ACTION_PATH": ROOT}).items()
    }
    assert "${{" not in step["run"]
    ran = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", step["run"]], env=os.environ | environment, capture_output=True, text=True
    )
    outputs = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
    assert {f"${{{{ steps.run.outputs.{name} }}}}" for name in outputs} == {
        output["value"] for output in ACTION["outputs"].values()
    }
    return ran.returncode, outputs, files["GITHUB_STEP_SUMMARY"].read_text(encoding="utf-8"), ran.stdout


def test_the_action(tmp_path_factory):
    temporary = tmp_path_factory.mktemp("runner")
    documented = yaml.safe_load(WORKFLOW)["jobs"]["models"]["steps"][1]["with"]
    # The project's own files must not stand in for the modules that the action runs.
    for name in ("bnfold.py", "pip.py"):
        Path(name).write_text("open('ran', 'w')")
    code, outputs, summary, _ = run_action(temporary, **documented)
    assert (code, outputs["status"], summary.splitlines()[0]) == (0, "ok", "## bnfold fuse: ok")
    assert Path("models/resnet.fused.onnx").exists() and "<svg" in Path("bnfold-report.html").read_text(
        encoding="utf-8"
    )

    add_a_model_that_keeps_some(name := "$(touch ran); `touch ran` ##[error]'\".onnx")
    code, outputs, _, log = run_action(
        temporary, models=f"models/{name}\n--help\n", flags="--max-kept 0 --report '$(touch ran) *.md'"
    )
    statuses = {
        entry["original"]: entry["status"] for entry in json.loads(Path(outputs["json"]).read_bytes())["models"]
    }
    assert (code, outputs["status"], statuses) == (
        1,
        "gate-failed",
        {f"models/{name}": "gate-failed", "--help": "error"},
    )
    assert re.fullmatch(r"::stop-commands::(\w+)\n.*##\[error\].*\n::\1::\n", log, re.DOTALL)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("given", "said"), [({"command": "fuse; touch ran"}, "choose one of"), ({"flags": "'"}, "not closed")]
)
def test_the_action_refuses_bad_inputs_before_it_installs(tmp_path, given, said):
    code, outputs, summary, _ = run_action(tmp_path, models="models", **given)
    assert (code, outputs["status"], said in summary, Path("ran").exists(), Path("bnfold").exists()) == (
        2,
        "error",
        True,
        False,
        False,
    )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
@pytest.mark.parametrize(
    ("uses", "key", "code"), [("OWNER/bnfold@main", "flags", 0), ("./", "flags", 0), ("./", "flag", 1)]
)
def test_the_workflow(uses, key, code):
    """actionlint checks an action's inputs only if the action is in the same repository."""
    subprocess.run(["git", "init", "-q"], check=True)
    shutil.copy(ROOT / "action.yml", ".")
    (folder := Path(".github/workflows")).mkdir(parents=True)
    (folder / "models.yml").write_text(WORKFLOW.replace("OWNER/bnfold@main", uses).replace("flags:", f"{key}:"))
    assert subprocess.run(["actionlint"]).returncode == code


def test_the_gitlab_job():
    job = yaml.safe_load(GITLAB)["models"]
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    for code in (0, 1):
        assert subprocess.run(job["script"][1], shell=True, env=environment).returncode == code
        assert all(list(Path().glob(pattern)) for pattern in job["artifacts"]["paths"])
        add_a_model_that_keeps_some()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="pre-commit clones the repository")
def test_the_hook():
    (hook,) = yaml.safe_load(PRE_COMMIT)["repos"][0]["hooks"]
    add_a_model_that_keeps_some("speech.ONNX")
    for name in ("junk.fused.onnx", "junk.int8.onnx"):
        Path("models", name).write_text("an earlier output is not looked at")
    for words in (["init", "-q"], ["add", "models"]):
        subprocess.run(["git", *words], check=True)
    ran = subprocess.run(
        [sys.executable, "-m", "pre_commit", "try-repo", ROOT, hook["id"]], capture_output=True, text=True
    )
    assert ran.returncode == 1
    assert re.findall(r"^(ok|gate-failed|error) .* (\S+)$", ran.stdout, re.MULTILINE) == [
        ("ok", "models/resnet.onnx"),
        ("gate-failed", "models/speech.ONNX"),
    ]


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_the_action_passes_on_a_cancel_and_links_python(tmp_path, monkeypatch):
    action = runpy.run_path(str(ROOT / "action" / "run.py"))
    child = "import os, signal, time; signal.signal(15, lambda *_: exit(print('cleaned up')))"
    child += "; time.sleep(0.2); os.kill(os.getppid(), 2); time.sleep(20)"
    handlers = {number: signal.getsignal(number) for number in action["STOP_SIGNALS"]}
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        assert action["run"]([sys.executable, "-c", child], subprocess.PIPE).stdout == b"cleaned up\n"
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    monkeypatch.setitem(action["installed"].__globals__, "run", lambda words: subprocess.CompletedProcess(words, 0))
    assert action["installed"](tmp_path / "environment", []).is_symlink()


def requirement_for(flags, report, monkeypatch, folder):
    """What the action asks pip for."""
    action, asked = runpy.run_path(str(ROOT / "action" / "run.py"))["main"], []
    given = {"COMMAND": "quantize", "MODELS": "--target=qnn", "FLAGS": flags, "REPORT": report}
    for name, value in given.items():
        monkeypatch.setenv(f"BNFOLD_{name}", value)
    for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
        monkeypatch.setenv(name, str(folder / name))
    monkeypatch.setenv("RUNNER_TEMP", str(folder))
    monkeypatch.setattr("venv.create", lambda *_, **__: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    failure = subprocess.CompletedProcess([], 1)
    monkeypatch.setitem(action.__globals__, "run", lambda words: asked.append(words[-1]) or failure)
    assert action() == 2
    return asked[0].removeprefix(str(ROOT))


@pytest.mark.parametrize(
    ("flags", "report", "extras"),
    [
        ("--target openvino", "r.html", "[openvino,report]"),
        ("--inputs qnn --target=openvino", "r.md", "[openvino]"),
        ("--target onnxruntime", "", ""),
        ("--report R.HTML", "", "[report]"),
    ],
)
def test_the_action_installs_the_extras_that_its_flags_need(flags, report, extras, monkeypatch, tmp_path):
    assert requirement_for(flags, report, monkeypatch, tmp_path) == extras


@pytest.mark.parametrize("target", TARGETS)
def test_the_action_installs_each_extra_that_a_target_has(target, monkeypatch, tmp_path):
    extras = tomllib.loads(page("pyproject.toml"))["project"]["optional-dependencies"]
    expected = f"[{target}]" if target in extras else ""
    assert requirement_for(f"--target {target}", "", monkeypatch, tmp_path) == expected


@pytest.mark.parametrize(
    ("system", "words"),
    [("win32", [r"data\a#1", r"\\host\my data", "b c"]), ("linux", ["dataa#1", r"\host\my data", "b c"])],
)
def test_the_action_keeps_backslashes_on_windows(system, words, monkeypatch):
    split = runpy.run_path(str(ROOT / "action" / "run.py"))["split"]
    monkeypatch.setattr(sys, "platform", system)
    assert split(r"""data\a#1 "\\host\my data" 'b c'""") == words
